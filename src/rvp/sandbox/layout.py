"""Where one sandbox keeps its things. Every path follows from the agent's folder and the sandbox's id,
so a sandbox can be cleared whatever step its maker died at."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rvp.sandbox import kernel

# The agent's own folder will not do for mounts: the job's root, being nobody on the host, may not pass
# through it, and overlayfs, conmon and Unix sockets each choke on some character or length of path.
RUN_DIR = Path("/run/rvp")
JOBS_DIR = RUN_DIR / "jobs"
# Starts the id of a sandbox that runs our own brief probe, not a renter's job.
PROBE_PREFIX = "doctor-"
_LOCK_EXCLUSIVE = 2


@dataclass(frozen=True)
class Place:
    id: str
    name: str  # Unique on the machine.
    home: Path  # Under the agent's folder; survives a reboot.

    @property
    def bundle(self) -> Path:
        return JOBS_DIR / self.name

    @property
    def rootfs(self) -> Path:
        return self.bundle / "rootfs"

    @property
    def checkpoint(self) -> Path:
        return self.rootfs / "checkpoint"

    @property
    def private(self) -> Path:
        """The part of the bundle that the job's ids may not enter."""
        return self.bundle / "own"

    @property
    def home_link(self) -> Path:
        """`home`, by a path that any program can take as an argument."""
        return self.private / "home"


def is_probe(name: str) -> bool:
    return name.partition("-")[2].startswith(PROBE_PREFIX)


class Layout:
    """The places of one agent's sandboxes."""

    def __init__(self, root: Path) -> None:
        self._homes = root / "sandboxes"
        self._prefix = hashlib.sha256(os.fsencode(root)).hexdigest()[:12] + "-"

    def place(self, sandbox_id: str) -> Place:
        return Place(sandbox_id, self._prefix + sandbox_id, self._homes / sandbox_id)

    def existing(self) -> list[Place]:
        """Also those whose home is gone because someone deleted the agent's folder."""
        ids = {path.name for path in self._homes.glob("*")}
        ids |= {path.name.removeprefix(self._prefix) for path in JOBS_DIR.glob(self._prefix + "*")}
        return [self.place(sandbox_id) for sandbox_id in sorted(ids)]


def make_folders(place: Place) -> None:
    place.home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    place.home.mkdir(mode=0o700)
    for shared in (RUN_DIR, JOBS_DIR):
        shared.mkdir(exist_ok=True)
        shared.chmod(0o711)
    place.bundle.mkdir(mode=0o700)
    place.private.mkdir(mode=0o700)
    place.home_link.symlink_to(place.home)


@contextmanager
def machine_lock() -> Iterator[None]:
    """Keeps the agents of one machine from changing what they share at the same moment."""
    RUN_DIR.mkdir(mode=0o711, exist_ok=True)
    lock = os.open(RUN_DIR / "sandbox.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        kernel.call("flock", lock, _LOCK_EXCLUSIVE)
        yield
    finally:
        os.close(lock)
