"""Which GPUs each tier can hand to a job."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from rvp.core.kinds import Isolation
from rvp.sandbox.gpu import Gpu, detect_gpus
from rvp.sandbox.gpu_cdi import CDI_FOLDERS, Cdi, Passthrough
from rvp.sandbox.runtimes import nvproxy_drivers
from rvp.sandbox.spec import SandboxError


class GpuAccess:
    """Keeps nothing between calls, so a driver installed or updated later is seen."""

    def __init__(
        self, detect: Callable[[], list[Gpu]] = detect_gpus, cdi_folders: Sequence[Path] = CDI_FOLDERS
    ) -> None:
        self._detect = detect
        self._cdi_folders = cdi_folders

    async def obstacles(self, isolation: Isolation) -> dict[str, str | None]:
        gpus = await asyncio.to_thread(self._detect)
        if not gpus:
            return {}
        cdi = await asyncio.to_thread(Cdi, self._cdi_folders)
        answer: dict[str, str | None] = {}
        for gpu in gpus:
            try:
                await _check_driver(isolation, gpu)
                await asyncio.to_thread(cdi.passthrough, [gpu])
                answer[gpu.uuid] = None
            except SandboxError as error:
                answer[gpu.uuid] = str(error)
        return answer

    async def passthrough(self, isolation: Isolation, uuids: Sequence[str]) -> Passthrough:
        if not uuids:
            return Passthrough()
        present = {gpu.uuid: gpu for gpu in await asyncio.to_thread(self._detect)}
        for uuid in uuids:
            if uuid not in present:
                raise SandboxError(f"This machine has no GPU {uuid}. Check its driver with `nvidia-smi`.")
        await _check_driver(isolation, present[uuids[0]])
        cdi = await asyncio.to_thread(Cdi, self._cdi_folders)
        return await asyncio.to_thread(cdi.passthrough, [present[uuid] for uuid in uuids])


async def _check_driver(isolation: Isolation, gpu: Gpu) -> None:
    if isolation is Isolation.GVISOR and gpu.driver not in await nvproxy_drivers():
        raise SandboxError(
            f"gVisor does not support NVIDIA driver {gpu.driver or 'of unknown version'}. Install one that "
            "`runsc nvproxy list-supported-drivers` names, or allow the container tier."
        )
