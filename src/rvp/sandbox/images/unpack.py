"""Applies layers to "/". It runs only in a worker whose root is the image, so no path can lead outside."""

import errno
import os
import posixpath
import shutil
import stat
import tarfile
from contextlib import suppress

from rvp.sandbox.images.errors import ImageError
from rvp.sandbox.images.layer import BLOCK_BYTES, Budget, LayerReader, xattrs

# Plain strings and os calls throughout: this runs for every file, and pathlib is slow.
# ruff: noqa: PTH101, PTH102, PTH108, PTH208, PTH211

MAX_ID = 65535
OVERFLOW_ID = 65534
MAX_PATH_DEPTH = 256

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_CAPABILITIES = "security.capability"
_RESERVED_XATTRS = ("user.overlay.", "user.fuseoverlayfs.", "user.gvisor.")
_BYTES_PER_INODE = 16 * 1024  # As ext4 has them by default.
_MAX_MTIME_S = 2**33


class Tree:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._real_folders: dict[str, str] = {}  # By the name in the layer, which may pass through symlinks.
        self._folder_mtimes_ns: dict[str, int] = {}
        self._written: set[str] = set()  # By the current layer, whose own whiteouts must spare them.

    def apply(self, layer: LayerReader) -> None:
        self._written = {"/"}
        for member in layer.members():
            try:
                self._apply_member(layer, member)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENOTSUP):
                    raise
                raise ImageError(f"cannot create {member.name[:200]!r} ({error.strerror})") from None
            except (ValueError, OverflowError, RecursionError):
                raise ImageError(f"has an invalid entry, {member.name[:200]!r}") from None

    def finish(self) -> int:
        """Give folders their times, which every change inside them has moved.

        Returns the bytes on disk, or more for a tree of empty files, which would use up the inodes first.
        """
        size_bytes, inodes = BLOCK_BYTES, 1
        linked: set[int] = set()
        folders = ["/"]
        while folders:
            folder = folders.pop()
            with os.scandir(folder) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)
                    elif status.st_ino in linked:
                        continue
                    elif status.st_nlink > 1:
                        linked.add(status.st_ino)
                    size_bytes += status.st_blocks * 512
                    inodes += 1
            mtime_ns = self._folder_mtimes_ns.get(folder, 0)
            os.utime(folder, ns=(mtime_ns, mtime_ns))
        return max(size_bytes, inodes * _BYTES_PER_INODE)

    def _apply_member(self, layer: LayerReader, member: tarfile.TarInfo) -> None:
        folder, name = posixpath.split(_absolute(member.name))
        if name.startswith(_WHITEOUT):
            self._white_out(posixpath.realpath(folder), name)
            return
        if not name and not member.isdir():
            raise ImageError("replaces the root folder with a file")
        path = posixpath.join(self._make_folder(folder), name)
        self._mark_written(path)
        if member.isdir():
            self._put_folder(path, member)
        elif member.islnk():
            self._put_hard_link(path, member)
        else:
            self._remove(path)
            if member.isreg():
                _write_file(path, member, layer)
            elif member.issym():
                os.symlink(member.linkname, path)
            elif member.isfifo():
                os.mkfifo(path, 0o600)
            elif member.ischr() or member.isblk():
                return
            else:
                raise ImageError(f"has an entry of an unknown kind, {member.name[:200]!r}")
            _set_attributes(path, member)

    def _put_folder(self, path: str, member: tarfile.TarInfo) -> None:
        if _is_real_folder(path):
            for name in filter(_is_kept_xattr, os.listxattr(path)):
                os.removexattr(path, name)
        else:
            self._remove(path)
            os.mkdir(path, 0o700)
        _set_attributes(path, member)
        self._folder_mtimes_ns[path] = _mtime_ns(member)

    def _put_hard_link(self, path: str, member: tarfile.TarInfo) -> None:
        folder, name = posixpath.split(_absolute(member.linkname))
        target = posixpath.join(posixpath.realpath(folder), name)
        if target != path:
            self._remove(path)
            os.link(target, path, follow_symlinks=False)

    def _make_folder(self, folder: str) -> str:
        if real := self._real_folders.get(folder):
            return real
        real = posixpath.realpath(folder)
        if real.count("/") >= MAX_PATH_DEPTH:
            raise ImageError(f"nests folders past the limit of {MAX_PATH_DEPTH}")
        missing = []
        ancestor = real
        while not _is_real_folder(ancestor):
            missing.append(ancestor)
            ancestor = posixpath.dirname(ancestor)
        for path in reversed(missing):
            self._budget.add_file(BLOCK_BYTES)
            os.mkdir(path)
            # A set-group-id parent would pass on its group and that bit.
            os.chown(path, 0, 0)
            os.chmod(path, 0o755)
            self._folder_mtimes_ns.pop(path, None)
        self._real_folders[folder] = real
        return real

    def _mark_written(self, path: str) -> None:
        while path not in self._written:
            self._written.add(path)
            path = posixpath.dirname(path)

    def _white_out(self, folder: str, name: str) -> None:
        hidden = name.removeprefix(_WHITEOUT)
        if hidden in ("", ".", ".."):
            raise ImageError(f"has an invalid whiteout, {name!r}")
        if not _is_real_folder(folder):
            return
        if name == _OPAQUE:
            self._mark_written(folder)
            self._remove_lower(folder)
        else:
            self._remove_lower(posixpath.join(folder, hidden))

    def _remove_lower(self, path: str) -> None:
        """A whiteout hides only earlier layers, wherever in its own layer it stands."""
        if path not in self._written:
            self._remove(path)
        elif _is_real_folder(path):
            for name in os.listdir(path):
                self._remove_lower(posixpath.join(path, name))

    def _remove(self, path: str) -> None:
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            return
        if stat.S_ISDIR(mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        if not stat.S_ISREG(mode):
            self._real_folders.clear()


def _absolute(name: str) -> str:
    relative = posixpath.normpath(name.lstrip("/"))
    if relative == ".." or relative.startswith("../"):
        raise ImageError(f"names a path outside the image, {name[:200]!r}")
    return "/" if relative == "." else f"/{relative}"


def _is_real_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _write_file(path: str, member: tarfile.TarInfo, layer: LayerReader) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        layer.copy(member, descriptor)
    finally:
        os.close(descriptor)


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    """In this order, because a change of owner clears set-id bits and capabilities."""
    uid, gid, mode = member.uid, member.gid, member.mode & 0o7777
    if not 0 <= uid <= MAX_ID:
        uid, mode = OVERFLOW_ID, mode & ~stat.S_ISUID
    if not 0 <= gid <= MAX_ID:
        gid, mode = OVERFLOW_ID, mode & ~stat.S_ISGID
    os.chown(path, uid, gid, follow_symlinks=False)
    if not member.issym():
        os.chmod(path, mode)
    if member.isreg() or member.isdir():
        for name, value in xattrs(member).items():
            if name == _CAPABILITIES:
                os.setxattr(path, name, value)
            elif _is_kept_xattr(name):
                with suppress(OSError):  # File systems differ in how much of these they hold.
                    os.setxattr(path, name, value)
    mtime_ns = _mtime_ns(member)
    os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def _is_kept_xattr(name: str) -> bool:
    return name == _CAPABILITIES or (name.startswith("user.") and not name.startswith(_RESERVED_XATTRS))


def _mtime_ns(member: tarfile.TarInfo) -> int:
    if not 0 <= member.mtime <= _MAX_MTIME_S:
        return 0
    # From the text where there is one: a float cannot hold nanoseconds.
    fraction = member.pax_headers.get("mtime", "").partition(".")[2][:9]
    if not fraction.isdecimal():
        return int(member.mtime) * 10**9
    return int(member.pax_headers["mtime"].partition(".")[0] or 0) * 10**9 + int(fraction.ljust(9, "0"))
