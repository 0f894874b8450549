"""Taking a snapshot of a live folder. All of it blocks, so it belongs in a thread."""

import os
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rvp.agent.checkpoints.content import CHUNK_BYTES, Content
from rvp.agent.checkpoints.listing import (
    Item,
    Listing,
    being_written,
    is_same,
    item_of,
    list_folder,
    open_file,
)
from rvp.agent.checkpoints.rules import UnsettledError, is_log
from rvp.protocol.transfer import CheckpointEntry
from rvp.sandbox.ids import IdMap

# Two changes within one tick of the kernel's clock, which is 10 ms at most, can leave the same file times.
TICK_S = 0.012


@dataclass(frozen=True)
class Capture:
    listing: Listing
    entries: list[CheckpointEntry]


class Reader:
    """Reads only the files that changed, and keeps copies of them, so the job may go on during the upload."""

    def __init__(self, folder: Path, ids: IdMap, disk_bytes: int, copies: Path) -> None:
        self._folder = folder
        self._ids = ids
        self._disk_bytes = disk_bytes
        self._copies = copies
        self._digests: dict[Item, str] = {}

    def look(self) -> Listing:
        return list_folder(self._folder, self._disk_bytes)

    def remember(self, capture: Capture) -> None:
        self._digests = {
            capture.listing[entry.path]: entry.digest for entry in capture.entries if entry.digest
        }

    def take(self, listing: Listing, room_bytes: int, cancelled: threading.Event) -> Capture:
        """Raises UnsettledError unless the folder is as listed from start to end, with no writer.

        Files that do not fit in `room_bytes` get no copy.
        """
        time.sleep(TICK_S)
        for path in being_written(self._folder, listing):
            raise UnsettledError(path)
        self._digests = {item: self._digests[item] for item in listing.values() if item in self._digests}
        room_bytes -= self._prune_copies()
        entries = []
        for path, item in listing.items():
            if item.kind == "file" and item not in self._digests:
                copied = item.size_bytes <= room_bytes
                room_bytes -= item.size_bytes if copied else 0
                self._digests[item] = self._read(path, item, copied, cancelled)
            if path:
                entries.append(self._entry(path, item))
        if not is_same(self.look(), listing):
            raise UnsettledError
        return Capture(listing, entries)

    def open(self, capture: Capture, entry: CheckpointEntry) -> int:
        """Its copy, or else the job's own file, which may have changed since."""
        try:
            return os.open(self._copies / str(entry.digest), os.O_RDONLY)
        except FileNotFoundError:
            return open_file(self._folder, entry.path, capture.listing[entry.path])

    def drop_copies(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)

    def _prune_copies(self) -> int:
        """Those from a try that the job disturbed may still serve. Returns their size."""
        wanted, kept_bytes = set(self._digests.values()), 0
        for copy in self._copies.glob("*"):
            if copy.name in wanted:
                kept_bytes += copy.stat().st_size
            else:
                copy.unlink()
        return kept_bytes

    def _read(self, path: bytes, item: Item, copied: bool, cancelled: threading.Event) -> str:
        """Never past the listed size, so a file that keeps growing has an end."""
        draft, may_grow = self._copies / "draft", is_log(path)
        with ExitStack() as stack:
            source = open_file(self._folder, path, item)
            stack.callback(os.close, source)
            content = Content()
            if copied:
                self._copies.mkdir(mode=0o700, exist_ok=True)
                content = Content(stack.enter_context(draft.open("wb", buffering=0)).fileno())
            while left_bytes := item.size_bytes - content.size_bytes:
                chunk = os.read(source, min(left_bytes, CHUNK_BYTES))
                if not chunk or cancelled.is_set() or not (may_grow or item_of(os.fstat(source)) == item):
                    raise UnsettledError(path)
                content.add(chunk)
        if copied:
            draft.replace(self._copies / content.digest)
        return content.digest

    def _entry(self, path: bytes, item: Item) -> CheckpointEntry:
        return CheckpointEntry(
            path,
            item.kind,
            item.mode,
            self._ids.to_job(item.host_uid),
            self._ids.to_job(item.host_gid),
            mtime_ns=min(max(item.mtime_ns, 0), 2**63 - 1),
            size_bytes=item.size_bytes,
            digest=self._digests.get(item),
            target=item.target,
        )
