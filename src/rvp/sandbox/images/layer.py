"""Reads a stranger's layer front to back, within limits. The scanner and the unpacker share this one view."""

import gzip
import hashlib
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

import zstandard

from rvp.core import oci
from rvp.sandbox.images.errors import ImageError, ImageFetchError
from rvp.sandbox.images.orders import MIN_FREE_DISK_BYTES, Order

MAX_HEADER_BYTES = 128 * 1024
BLOCK_BYTES = 4096
_CHUNK_BYTES = 1024**2
_MALFORMED = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError)


class Budget:
    """What all the layers of one image have used so far."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._files = self._stored_bytes = self._read_bytes = 0

    def add_file(self, size_bytes: int) -> None:
        self._files += 1
        self._stored_bytes += -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES
        if self._files > self._order.max_files:
            raise ImageError(f"takes the image past the limit of {self._order.max_files} files")
        self._check_size(self._stored_bytes)
        # The scanner keeps one file at a time.
        if (self._stored_bytes if self._order.task == "unpack" else size_bytes) > self._order.room_bytes:
            raise ImageFetchError(
                f"It expands past the {self._order.room_bytes} bytes that this machine's cache can spare."
            )

    def add_read(self, size_bytes: int) -> None:
        self._read_bytes += size_bytes
        self._check_size(self._read_bytes)
        # Other workers were promised the same room. The root is the folder that this one writes to.
        if shutil.disk_usage("/").free < MIN_FREE_DISK_BYTES:
            raise ImageFetchError("It expands past what this machine's disk can spare.")

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._order.max_bytes:
            raise ImageError(f"expands the image past the limit of {self._order.max_bytes} bytes")


class _Stream:
    """The decompressed bytes, as a file that only moves forwards."""

    def __init__(self, file: IO[bytes], budget: Budget) -> None:
        self._source = _decompressed(file)
        self._budget = budget
        self._buffer = b""
        self._start = self._position = 0
        self.hash = hashlib.sha256()
        self.last_read = b""
        self.header_allowance = 0

    def take(self, at_most: int) -> bytes:
        if self._start == len(self._buffer):
            try:
                self._buffer, self._start = self._source.read(_CHUNK_BYTES), 0
            except _MALFORMED as error:
                raise ImageError(f"is corrupt ({error})") from None
            self._budget.add_read(len(self._buffer))
            self.hash.update(self._buffer)
        data = self._buffer[self._start : self._start + at_most]
        self._start += len(data)
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        """Only tarfile calls this, for headers, which it would load whole whatever size they claim."""
        self.header_allowance -= size
        if size < 0 or self.header_allowance < 0:
            raise ImageError(f"has a tar header over the limit of {MAX_HEADER_BYTES} bytes")
        data = b""
        while len(data) < size and (more := self.take(size - len(data))):
            data += more
        self.last_read = data
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ImageError("is corrupt (its members overlap)")
        while self._position < position and self.take(position - self._position):
            pass


class LayerReader:
    def __init__(self, file: IO[bytes], budget: Budget) -> None:
        self._stream = _Stream(file, budget)
        self._budget = budget
        self._tar: tarfile.TarFile | None = None

    def members(self) -> Iterator[tarfile.TarInfo]:
        while member := self._next():
            if member.size < 0:
                raise ImageError("is corrupt (a negative size)")
            stored = member.size if member.isreg() else BLOCK_BYTES * (member.isdir() or member.issym())
            self._budget.add_file(stored + sum(map(len, xattrs(member).values())))
            yield member

    def pieces(self, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
        """The current file's content with the offset of each piece. A sparse file has gaps between them."""
        runs = cast("list[tuple[int, int]] | None", member.sparse)
        reached = 0
        for offset, length in [(0, member.size)] if runs is None else runs:
            if length == 0:
                continue
            if not reached <= offset <= offset + length <= member.size:
                raise ImageError("is corrupt (a sparse file's map is out of order)")
            reached = offset + length
            while offset < reached:
                data = self._stream.take(reached - offset)
                if not data:
                    raise ImageError("is corrupt (it ends inside a file)")
                yield offset, data
                offset += len(data)

    def copy(self, member: tarfile.TarInfo, descriptor: int) -> None:
        """Write the current file's content into an empty file."""
        for offset, data in self.pieces(member):
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)
        if member.issparse():
            os.ftruncate(descriptor, member.size)

    def diff_id(self) -> str:
        while self._stream.take(_CHUNK_BYTES):
            pass
        return f"sha256:{self._stream.hash.hexdigest()}"

    def _next(self) -> tarfile.TarInfo | None:
        stream = self._stream
        stream.header_allowance = MAX_HEADER_BYTES
        try:
            if self._tar is None:
                self._tar = tarfile.TarFile(fileobj=cast("IO[bytes]", stream), encoding="utf-8")
            else:
                stream.seek(self._tar.offset)
                if stream.tell() < self._tar.offset:
                    return None  # Some builders leave out the last file's padding, and Docker accepts that.
                # Both would grow with every member.
                self._tar.members.clear()  # type: ignore[attr-defined]
                self._tar.pax_headers = {}
            member = self._tar.next()
        except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
            if stream.tell() == 0:
                return None
            raise ImageError(f"is not a valid tar archive ({str(error)[:80]})") from None
        if member is None and stream.last_read.strip(b"\0"):
            raise ImageError("is corrupt (a bad tar header)")  # tarfile takes that for the end.
        return member


def xattrs(member: tarfile.TarInfo) -> dict[str, bytes]:
    prefix = "SCHILY.xattr."
    return {
        key.removeprefix(prefix): value.encode(errors="surrogateescape")
        for key, value in member.pax_headers.items()
        if key.startswith(prefix)
    }


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    # By content, as Docker does: media types are often wrong.
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(oci.GZIP_MAGIC):
        return cast("IO[bytes]", gzip.GzipFile(fileobj=file))
    is_skippable_frame = magic[1:] == b"\x2a\x4d\x18" and magic[0] >> 4 == 5
    if magic == oci.ZSTD_MAGIC or is_skippable_frame:
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False)
    return file
