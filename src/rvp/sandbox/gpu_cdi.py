"""The device nodes and driver files of chosen GPUs, from the machine's CDI specification.

The specification's hooks are never run: they are host programs that would work on a stranger's root
filesystem. What they are for, letting the loader find the driver's libraries, is done with links here.
"""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from rvp.sandbox.gpu import Gpu
from rvp.sandbox.jobtree import JobTree
from rvp.sandbox.spec import SandboxError

CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))  # The later one wins.
KIND = "nvidia.com/gpu"
LIBRARY_FOLDER = "/usr/local/nvidia/lib64"  # Where CUDA images already look.
MAX_SPEC_BYTES = 4 * 1024 * 1024
_REMEDY = "Run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."


class _Node(msgspec.Struct, rename="camel"):
    path: str
    host_path: str = ""


class _Mount(msgspec.Struct, rename="camel"):
    host_path: str
    container_path: str


class _Edits(msgspec.Struct, rename="camel"):
    env: list[str] = []
    device_nodes: list[_Node] = []
    mounts: list[_Mount] = []


class _Device(msgspec.Struct, rename="camel"):
    name: str
    container_edits: _Edits


class _Spec(msgspec.Struct, rename="camel"):
    kind: str
    devices: list[_Device]
    container_edits: _Edits = msgspec.field(default_factory=_Edits)


@dataclass(frozen=True)
class DeviceNode:
    path: str
    host_path: Path
    major: int
    minor: int


@dataclass(frozen=True)
class DriverFile:
    path: str
    host_path: Path


@dataclass(frozen=True)
class Passthrough:
    """What a job gets so as to use its GPUs. Empty for a job without any."""

    devices: tuple[DeviceNode, ...] = ()
    files: tuple[DriverFile, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def environment(self, job_env: Mapping[str, str]) -> dict[str, str]:
        env = {**job_env, **self.env}
        folders = [folder for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
        if self.files and LIBRARY_FOLDER not in folders:
            env["LD_LIBRARY_PATH"] = ":".join([*folders, LIBRARY_FOLDER])
        return env

    def prepare(self, tree: JobTree) -> None:
        """Make the mount points, and give each library the names that it has on the host."""
        for file in self.files:
            if file.host_path.is_dir():
                tree.make_folder(file.path)
                continue
            tree.put_file(file.path, "")
            path = PurePosixPath(file.path)
            if ".so" in path.name:
                for name in {path.name, *_other_names(file.host_path)}:
                    for link in {path.parent / name, PurePosixPath(LIBRARY_FOLDER, name)} - {path}:
                        tree.put_link(str(link), file.path)


class Cdi:
    """The specifications as they were when this was made. That reads files: do it in a thread."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._specs: list[_Spec] = []
        self._unreadable: list[Path] = []
        for folder in reversed(folders):
            for file in sorted([*folder.glob("*.json"), *folder.glob("*.yaml")]):
                if (spec := _load(file)) is None:
                    self._unreadable.append(file)
                elif spec.kind == KIND:
                    self._specs.append(spec)

    def passthrough(self, gpus: Sequence[Gpu]) -> Passthrough:
        edits = [each for gpu in gpus for each in self._edits(gpu)]
        nodes = {node.path: Path(node.host_path or node.path) for each in edits for node in each.device_nodes}
        mounts = {mount.container_path: Path(mount.host_path) for each in edits for mount in each.mounts}
        for host_path in (*nodes.values(), *mounts.values()):
            # Sockets of the driver's daemons come and go, and are not passed in any case.
            if not host_path.exists() and host_path.name != "socket":
                raise SandboxError(f"The CDI specification names {host_path}, which is missing. {_REMEDY}")
        return Passthrough(
            devices=tuple(_device_node(path, host_path) for path, host_path in nodes.items()),
            files=tuple(DriverFile(path, host) for path, host in mounts.items() if _is_driver_file(host)),
            env=dict(entry.split("=", 1) for each in edits for entry in each.env if "=" in entry),
        )

    def _edits(self, gpu: Gpu) -> tuple[_Edits, _Edits]:
        # Never by index: the order of the cards may have changed since the specification was written.
        for spec in self._specs:
            named = [device for device in spec.devices if device.name == gpu.uuid]
            by_node = [device for device in spec.devices if _card_minors(device) == [gpu.minor]]
            for device in named or by_node:
                if gpu.minor is not None and _card_minors(device) not in ([], [gpu.minor]):
                    raise SandboxError(
                        f"The CDI specification gives {gpu.uuid} another card's node. {_REMEDY}"
                    )
                return spec.container_edits, device.container_edits
        unreadable = f" ({self._unreadable[0]} could not be read)" if self._unreadable else ""
        raise SandboxError(f"No CDI specification describes {gpu.uuid}{unreadable}. {_REMEDY}")


def _load(file: Path) -> _Spec | None:
    decode = msgspec.json.decode if file.suffix == ".json" else msgspec.yaml.decode
    try:
        return decode(file.read_bytes(), type=_Spec) if file.stat().st_size <= MAX_SPEC_BYTES else None
    except (OSError, msgspec.DecodeError):
        return None


def _card_minors(device: _Device) -> list[int]:
    cards = (re.fullmatch(r"/dev/nvidia([0-9]+)", node.path) for node in device.container_edits.device_nodes)
    return [int(card[1]) for card in cards if card]


def _device_node(path: str, host_path: Path) -> DeviceNode:
    status = host_path.stat()
    if not stat.S_ISCHR(status.st_mode):
        raise SandboxError(
            f"The CDI specification names {host_path}, which is no character device. {_REMEDY}"
        )
    return DeviceNode(path, host_path, os.major(status.st_rdev), os.minor(status.st_rdev))


def _is_driver_file(host_path: Path) -> bool:
    return host_path.is_file() or (host_path.is_dir() and not host_path.is_relative_to("/tmp"))


def _other_names(library: Path) -> list[str]:
    siblings = library.parent.glob(library.name.partition(".so")[0] + ".so*")
    return [path.name for path in siblings if path.is_symlink() and path.resolve() == library.resolve()]
