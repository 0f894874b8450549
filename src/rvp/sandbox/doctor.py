"""Whether this machine really keeps the sandbox's promises, told by running probe jobs on it."""

import asyncio
import shutil
from collections.abc import Awaitable, Sequence
from pathlib import Path

from rvp.core.errors import RvpError
from rvp.core.kinds import Isolation
from rvp.sandbox.busybox import make_busybox_rootfs
from rvp.sandbox.events import to_the_end
from rvp.sandbox.findings import Finding
from rvp.sandbox.host import SandboxHost, check_machine
from rvp.sandbox.network.probe import network_findings
from rvp.sandbox.probes import Prober

__all__ = ["Finding", "examine"]

CAN_RUN = "A job can run"
PROBE_TIMEOUT_S = 120


async def examine(host: SandboxHost, tiers: Sequence[Isolation], *, internet: bool = True) -> list[Finding]:
    """Findings for each tier, in order. What is wrong with the machine is a finding, never an exception.

    A tier is fit for `network: none` jobs when all its findings but the `internet_only` ones held.
    `internet=False` leaves those out, for an owner who allows no network.
    """
    rootfs = host.root / "doctor"
    try:
        check_machine()
        await to_the_end(asyncio.to_thread(_make_rootfs, rootfs))
        async with asyncio.TaskGroup() as group:
            examinations = [group.create_task(_examine_tier(host, tier, rootfs)) for tier in tiers]
            if internet:
                examinations.append(group.create_task(network_findings(host.root, tiers, rootfs)))
    except (RvpError, OSError) as error:
        return [_failure(tier, error) for tier in tiers]
    finally:
        await to_the_end(asyncio.to_thread(shutil.rmtree, rootfs, ignore_errors=True))
    findings = [finding for examination in examinations for finding in examination.result()]
    return sorted(findings, key=lambda finding: tiers.index(finding.isolation))


def _make_rootfs(rootfs: Path) -> None:
    shutil.rmtree(rootfs, ignore_errors=True)
    rootfs.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    make_busybox_rootfs(rootfs)


async def _examine_tier(host: SandboxHost, tier: Isolation, rootfs: Path) -> list[Finding]:
    prober = Prober(host, tier, rootfs)
    async with asyncio.TaskGroup() as group:
        probes = [
            group.create_task(_guarded(tier, probe())) for probe in (prober.survey, prober.memory, prober.cpu)
        ]
    findings = [finding for probe in probes for finding in probe.result()]
    failures = [finding for finding in findings if finding.guarantee == CAN_RUN]
    others = [finding for finding in findings if finding.guarantee != CAN_RUN]
    return [failures[0] if failures else Finding(tier, CAN_RUN, True, "three probe jobs ran"), *others]


async def _guarded(tier: Isolation, probe: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            return await probe
    except (RvpError, OSError) as error:
        return [_failure(tier, error)]


def _failure(tier: Isolation, error: Exception) -> Finding:
    # Our errors end with their remedy, which here cannot be to run the doctor.
    text = (
        str(error).removesuffix(" Run `rvp agent doctor`.") or f"A probe job took over {PROBE_TIMEOUT_S} s."
    )
    cause, _, remedy = text.rpartition(". ")
    if cause and isinstance(error, RvpError) and text == str(error):
        return Finding(tier, CAN_RUN, False, f"{cause}.", remedy)
    fallback = "Run the agent as root on the host itself, with free disk space, on Linux 5.19 or newer."
    return Finding(tier, CAN_RUN, False, text, fallback)
