"""The job's root: its image, under a writable layer on a filesystem of fixed size.

That filesystem is ext4 in a sparse file, so the cap holds on any host filesystem, without quotas.
"""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rvp.sandbox import kernel
from rvp.sandbox.ids import IdMap
from rvp.sandbox.layout import Place
from rvp.sandbox.spec import SandboxError
from rvp.sandbox.tools import find_tool, run_tool

MIN_DISK_BYTES = 1024 * 1024
SCRATCH_FOLDERS = ("tmp", "outputs", "checkpoint")
KERNEL_FOLDERS = ("proc", "sys", "dev")

# Nothing on it outlives a crash, so it needs no journal, spare superblocks or flushes.
_MKFS_OPTIONS = (
    *("-q", "-F", "-m", "0", "-b", "4096", "-i", "16384", "-I", "256"),
    *("-O", "^has_journal,^resize_inode,sparse_super2"),
    *("-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"),
)
_EXT4_OPTIONS = "noinit_itable,nobarrier,errors=remount-ro"
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LOOP_AUTOCLEAR, _LOOP_DIRECT_IO = 0x4, 0x10
_LOOP_CONFIG = struct.Struct("=II52xI240x")  # struct loop_config: the file, the block size, lo_flags.
_LOOP_TRIES = 100


def _image_file(place: Place) -> Path:
    return place.home / "disk.img"


async def format_disk(place: Place, size_bytes: int) -> None:
    mkfs = find_tool("mkfs.ext4", package="e2fsprogs")
    with _image_file(place).open("xb") as file:
        file.truncate(size_bytes)
    status, output = await run_tool([mkfs, "-t", "ext4", *_MKFS_OPTIONS, str(_image_file(place))])
    if status != 0:
        raise SandboxError(f"Could not make the job's disk: {output.strip()}. Is the host's disk full?")


def mount_root(place: Place, image: Path, ids: IdMap) -> None:
    lower, disk = place.private / "lower", place.private / "disk"
    for folder in (lower, disk, place.rootfs):
        folder.mkdir()
    flags = kernel.MS_NOSUID | kernel.MS_NODEV | kernel.MS_NOATIME
    try:
        kernel.mount_shifted(image, lower, ids.for_kernel(), ids.for_kernel())
    except OSError as error:
        raise SandboxError(
            f"Could not mount the image with shifted owners ({error.strerror}). That takes root, "
            "Linux 5.19 or newer, and the agent's folder on ext4, XFS or Btrfs."
        ) from error
    with _loop_device(_image_file(place)) as device:
        kernel.mount(device, disk, "ext4", flags, _EXT4_OPTIONS)
    _make_upper(disk / "upper", ids.first_host_id)
    (disk / "work").mkdir()
    layers = f"lowerdir={lower},upperdir={disk}/upper,workdir={disk}/work"
    kernel.mount("overlay", place.rootfs, "overlay", flags, f"{layers},index=off,metacopy=off,volatile")
    # Not through the overlay, which hides from the agent that a file is mapped for writing.
    _make_folder(disk / "checkpoint", ids.first_host_id, 0o1777)
    kernel.mount(str(disk / "checkpoint"), place.checkpoint, "none", kernel.MS_BIND, "")
    # The overlay holds its layers by itself.
    kernel.unmount(lower)
    kernel.unmount(disk)
    os.chown(place.bundle, 0, ids.first_host_id)
    place.bundle.chmod(0o710)


def unmount_root(place: Place) -> None:
    """The loop device goes with the last mount."""
    for folder in (place.rootfs, place.private / "disk", place.private / "lower"):
        kernel.unmount(folder)
        if folder.exists():
            folder.rmdir()  # Fails if it is still a mount, before anything deletes through it.


def used_bytes(place: Place) -> int:
    if not os.path.ismount(place.rootfs):
        return 0
    status = os.statvfs(place.rootfs)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def _make_upper(upper: Path, owner: int) -> None:
    """A folder here merges with the image's folder of that name, and hides a link or file of that name."""
    modes = {"": 0o755} | dict.fromkeys(KERNEL_FOLDERS, 0o755) | dict.fromkeys(SCRATCH_FOLDERS, 0o1777)
    for name, mode in modes.items():
        _make_folder(upper / name, owner, mode)


def _make_folder(folder: Path, owner: int, mode: int) -> None:
    folder.mkdir()
    os.chown(folder, owner, owner)
    folder.chmod(mode)


@contextmanager
def _loop_device(file: Path) -> Iterator[str]:
    with file.open("r+b") as backing, Path("/dev/loop-control").open("r+b", buffering=0) as control:
        # Direct I/O keeps the host from caching every block a second time.
        config = _LOOP_CONFIG.pack(backing.fileno(), 4096, _LOOP_AUTOCLEAR | _LOOP_DIRECT_IO)
        for _ in range(_LOOP_TRIES):
            path = f"/dev/loop{kernel.call('ioctl', control.fileno(), _LOOP_CTL_GET_FREE)}"
            device = os.open(path, os.O_RDWR)
            try:
                try:
                    kernel.call("ioctl", device, _LOOP_CONFIGURE, config)
                except OSError as error:
                    if error.errno == errno.EBUSY:  # Another process took it first.
                        continue
                    raise
                yield path
                return
            finally:
                os.close(device)
    raise SandboxError("No loop device came free for the job's disk. See what holds them with `losetup`.")
