"""The Linux system calls that the standard library lacks.

The C library is loaded on first use, so that this module imports on any system.
"""

import ctypes
import errno
import functools
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MS_NOSUID, MS_NODEV, MS_NOATIME, MS_BIND = 0x2, 0x4, 0x400, 0x1000

# These numbers are the same on every architecture that has the calls.
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 0x1, 0x4
_MOUNT_ATTR_RDONLY, _MOUNT_ATTR_IDMAP, _MS_PRIVATE = 0x1, 0x100000, 0x40000
_MNT_DETACH, _UMOUNT_NOFOLLOW = 0x2, 0x8
_CLONE_VM, _CLONE_FILES, _CLONE_VFORK, _CLONE_NEWUSER = 0x100, 0x400, 0x4000, 0x10000000
_WAIT_ALL = 0x40000000
_CHILD_STACK_BYTES = 64 * 1024


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call the C library; a failure is an OSError. Integers are passed at full register width."""
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc(), name)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def mount(source: str, target: Path, kind: str, flags: int, options: str) -> None:
    call("mount", source.encode(), bytes(target), kind.encode(), flags, options.encode())


def unmount(target: Path) -> None:
    """Detach whatever is mounted there, if anything is."""
    try:
        call("umount2", bytes(target), _MNT_DETACH | _UMOUNT_NOFOLLOW)
    except OSError as error:
        # One who may not unmount gets EPERM also where there is nothing to unmount.
        if error.errno not in (errno.EINVAL, errno.ENOENT) and os.path.ismount(target):
            raise


def mount_shifted(source: Path, target: Path, uid_map: str, gid_map: str) -> None:
    """Show `source` at `target`, read-only, with its owners shifted by the maps and nothing copied."""
    tree = call("syscall", _SYS_OPEN_TREE, _AT_FDCWD, bytes(source), _OPEN_TREE_CLONE | os.O_CLOEXEC)
    try:
        with _user_namespace(uid_map, gid_map) as namespace:
            change = struct.pack("4Q", _MOUNT_ATTR_RDONLY | _MOUNT_ATTR_IDMAP, 0, _MS_PRIVATE, namespace)
            call("syscall", _SYS_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, len(change))
        call("syscall", _SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, bytes(target), _MOVE_MOUNT_F_EMPTY_PATH)
    finally:
        os.close(tree)


@contextmanager
def _user_namespace(uid_map: str, gid_map: str) -> Iterator[int]:
    # Only a process can make a namespace. This one runs a single C function and is dead when clone
    # returns, yet keeps its namespace until it is reaped: no fork of the interpreter, and no exec.
    stack = ctypes.create_string_buffer(_CHILD_STACK_BYTES)
    stack_top = (ctypes.addressof(stack) + _CHILD_STACK_BYTES) & ~0xF
    flags = _CLONE_NEWUSER | _CLONE_VM | _CLONE_FILES | _CLONE_VFORK
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # It shares our handlers' memory.
    try:
        pid = call("clone", _libc().getpid, stack_top, flags, 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        Path(f"/proc/{pid}/uid_map").write_text(uid_map)
        Path(f"/proc/{pid}/gid_map").write_text(gid_map)
        namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.waitpid(pid, _WAIT_ALL)
    try:
        yield namespace
    finally:
        os.close(namespace)
