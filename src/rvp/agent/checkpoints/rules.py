"""What counts as being written."""

from fnmatch import fnmatchcase

from rvp.core.errors import RvpError
from rvp.protocol.snapshots import shown

# Training tools keep these open beside their checkpoints for the whole run, and only append to them.
LOG_NAMES = (b"*.log", b"*.tfevents.*")


class UnsettledError(RvpError):
    """The job was writing. A later try may succeed."""

    def __init__(self, path: bytes = b"") -> None:
        super().__init__(f"{shown(path)} was being written")


def is_log(path: bytes) -> bool:
    return any(fnmatchcase(path.rpartition(b"/")[2], pattern) for pattern in LOG_NAMES)
