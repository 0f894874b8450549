"""A range of host user and group ids for each job, shared with nothing else on the machine."""

import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rvp.sandbox.layout import RUN_DIR
from rvp.sandbox.spec import SandboxError

# Above the ranges that systemd and SSSD hand out, and below 2**31, which some programs take as negative.
FIRST_HOST_ID = 0x7800_0000
ORDINARY_IDS = 65_536
RANGE_SIZE = 2 * ORDINARY_IDS  # The upper half is for a USER whose ids are larger than the ordinary.
MAX_RANGES = 1023
CLAIMS_DIR = RUN_DIR / "ids"
DELEGATION_FILES = (Path("/etc/subuid"), Path("/etc/subgid"))


@dataclass(frozen=True)
class IdMap:
    """Job ids 0-65535, and the few larger ones that its user needs, as host ids."""

    first_host_id: int
    large_ids: tuple[int, ...] = ()

    @classmethod
    def covering(cls, first_host_id: int, ids: Iterable[int]) -> "IdMap":
        return cls(first_host_id, tuple(sorted({each for each in ids if each >= ORDINARY_IDS})))

    def extents(self) -> list[tuple[int, int, int]]:
        """(first id in the job, first id on the host, count)"""
        spare = self.first_host_id + ORDINARY_IDS
        large = [(job_id, spare + index, 1) for index, job_id in enumerate(self.large_ids)]
        return [(0, self.first_host_id, ORDINARY_IDS), *large]

    def to_host(self, job_id: int) -> int:
        """An id that this job does not have becomes its root."""
        found = (host + job_id - job for job, host, count in self.extents() if 0 <= job_id - job < count)
        return next(found, self.first_host_id)

    def to_job(self, host_id: int) -> int:
        found = (job + host_id - host for job, host, count in self.extents() if 0 <= host_id - host < count)
        return next(found, 0)

    def for_kernel(self) -> str:
        return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in self.extents())


def claim_range(owner: str, delegation_files: Sequence[Path] = DELEGATION_FILES) -> int:
    """The first host id of a free range. The claim is a symlink: made atomically, it names its owner."""
    CLAIMS_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
    delegated = _delegated_ranges(delegation_files)
    for slot in random.sample(range(MAX_RANGES), MAX_RANGES):
        first = FIRST_HOST_ID + slot * RANGE_SIZE
        if any(taken.start < first + RANGE_SIZE and first < taken.stop for taken in delegated):
            continue
        with suppress(FileExistsError):
            (CLAIMS_DIR / str(first)).symlink_to(owner)
            return first
    raise SandboxError(
        f"No range of user ids from {FIRST_HOST_ID} up is free. "
        "Run fewer jobs, or narrow the ranges in /etc/subuid and /etc/subgid."
    )


def release_range(owner: str) -> None:
    for claim in CLAIMS_DIR.glob("*"):
        with suppress(FileNotFoundError):  # Other sandboxes are releasing theirs.
            if claim.readlink().name == owner:
                claim.unlink()


def _delegated_ranges(files: Sequence[Path]) -> list[range]:
    ranges = []
    for file in files:
        with suppress(FileNotFoundError):
            for line in file.read_text(errors="replace").splitlines():
                with suppress(ValueError):
                    _, first, count = line.split(":")
                    ranges.append(range(int(first), int(first) + int(count)))
    return ranges
