"""The owner's own record of what ran on this PC and where it connected: one JSON object a line."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import msgspec

from rvp.agent.journal import Entry
from rvp.agent.state import FORMAT
from rvp.sandbox.network import Destination

log = logging.getLogger(__name__)

FILE_BYTES = 16 * 1024 * 1024
FILES_KEPT = 8


class Visit(msgspec.Struct):
    attempt_id: str
    job_id: str
    renter_account: str
    image: str
    image_digest: str | None
    isolation: str
    network: str
    accepted_at: datetime
    ended_at: datetime
    run_seconds: float
    reason: str
    exit_code: int | None
    destinations: list[Destination]
    format: int = FORMAT


def visit_of(entry: Entry, run_ms: int, destinations: list[Destination], now: datetime) -> Visit:
    assignment, result = entry.assignment, entry.result
    return Visit(
        attempt_id=assignment.id,
        job_id=assignment.job_id,
        renter_account=assignment.account_id,
        image=assignment.image,
        image_digest=entry.image_digest,
        isolation=assignment.isolation,
        network=assignment.network,
        accepted_at=entry.accepted_at,
        ended_at=now,
        run_seconds=run_ms / 1000,
        reason=(result.reason if result else None) or "given_up",
        exit_code=result.exit_code if result else None,
        destinations=destinations,
    )


def _files(folder: Path) -> list[Path]:
    """Newest first."""
    return [folder / ("history.jsonl" + (f".{age}" if age else "")) for age in range(FILES_KEPT)]


def record(folder: Path, visit: Visit) -> None:
    files = _files(folder)
    try:
        if files[0].exists() and files[0].stat().st_size > FILE_BYTES:
            for newer, older in reversed(list(pairwise(files))):
                with suppress(FileNotFoundError):
                    newer.replace(older)
        with files[0].open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(visit))  # First, to end a line that a crash cut short.
    except OSError as error:
        log.warning("cannot add to the history: %s", error)


def read(folder: Path) -> Iterator[Visit]:
    """Newest first."""
    for path in filter(Path.exists, _files(folder)):
        for line in reversed(path.read_bytes().splitlines()):
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(line, type=Visit)
