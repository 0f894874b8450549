"""A file's bytes on their way through: counted, hashed, and perhaps written."""

import hashlib
import os

CHUNK_BYTES = 256 * 1024


class Content:
    def __init__(self, descriptor: int | None = None) -> None:
        """Writes to the empty file behind `descriptor`, if there is one."""
        self.size_bytes = 0
        self._descriptor = descriptor
        self._hash = hashlib.sha256()

    def add(self, chunk: bytes) -> None:
        if self._descriptor is not None:
            if chunk == bytes(len(chunk)):  # A sparse file stays sparse.
                os.ftruncate(self._descriptor, self.size_bytes + len(chunk))
            else:
                written = 0
                while written < len(chunk):
                    written += os.pwrite(self._descriptor, chunk[written:], self.size_bytes + written)
        self._hash.update(chunk)
        self.size_bytes += len(chunk)

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"
