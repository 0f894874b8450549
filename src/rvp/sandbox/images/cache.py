"""The store's folder. An entry appears and disappears by one rename, so it is whole or absent.

format                 the layout's version
layers/HEX/data        a layer as it was downloaded
trees/HEX/rootfs/      an image's layers, flattened
*/HEX/record.json      the entry's size, and who may use it; the folder's mtime is its last use
verdicts/HEX           what the scanner found in a layer
holds/HOLDER           a symlink that names the tree which a job uses
work/, trash/          being made, and being removed
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from rvp.sandbox.images.errors import ImageFetchError
from rvp.sandbox.images.orders import MIN_FREE_DISK_BYTES, Match
from rvp.sandbox.images.processes import remove_trees

FORMAT = "1"
MAX_SCOPES = 64
MAX_MANIFESTS = 16
MAX_VERDICTS = 4
# A layer is of use only if another image shares it, so layers go first while they take more than this.
_LAYER_SHARE = 1 / 3
_REMOVALS_AT_ONCE = 500

Verdicts = dict[str, Match | None]  # By the fingerprint of the rules.


class Record(msgspec.Struct):
    size_bytes: int
    scopes: list[str]
    layers: list[str]
    manifests: list[str] = []


def layer_key(digest: str) -> str:
    return f"layers/{digest.removeprefix('sha256:')}"


class Cache:
    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root = root.absolute()
        self._max_bytes = max_bytes
        self._records: dict[str, Record] = {}  # Least recently used first.
        self._verdicts: dict[str, Verdicts] = {}
        self._holds: dict[str, str] = {}
        self._pins: Counter[str] = Counter()
        self._arriving_bytes = 0
        self._emptying = asyncio.Lock()
        self.root.mkdir(parents=True, exist_ok=True)
        self.root.chmod(0o700)
        self._lock = (self.root / "format").open("a+")
        try:
            self._claim()
            self._load()
        except BaseException:
            self._lock.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def record(self, key: str) -> Record | None:
        return self._records.get(key)

    def manifests(self) -> list[str]:
        """Most recently used first."""
        return [digest for record in reversed(self._records.values()) for digest in record.manifests[::-1]]

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A private folder, thrown away at the end unless it was published."""
        folder = self.root / "work" / secrets.token_hex(8)
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            if folder.exists():
                self._throw_away(folder)

    def publish(self, key: str, folder: Path, record: Record) -> None:
        if key not in self._records:
            (folder / "record.json").write_bytes(msgspec.json.encode(record))
            folder.rename(self.root / key)
            self._records[key] = record

    def use(self, key: str, scope: str, manifest: str | None = None) -> None:
        """Note that the entry was used just now, by a scope that has proved its right to it."""
        record = self._records[key] = self._records.pop(key)
        if scope not in record.scopes or (manifest and manifest not in record.manifests):
            record.scopes = _with_latest(record.scopes, scope, MAX_SCOPES)
            if manifest:
                record.manifests = _with_latest(record.manifests, manifest, MAX_MANIFESTS)
            self._replace(self.root / key / "record.json", record)
        now_ns = time.time_ns()  # The kernel's own stamp is too coarse to order two uses.
        os.utime(self.root / key, ns=(now_ns, now_ns))

    def discard(self, key: str) -> None:
        if key not in self._records:
            return
        self._throw_away(self.root / key)
        orphans = set(self._records.pop(key).layers)
        for record in self._records.values():
            orphans.difference_update(record.layers)
        for digest in orphans:
            if not self._pins[layer_key(digest)]:
                self._verdicts.pop(digest, None)
                self._verdict_path(digest).unlink(missing_ok=True)

    def verdicts(self, digest: str) -> Verdicts:
        return self._verdicts.get(digest, {})

    def add_verdict(self, digest: str, fingerprint: str, match: Match | None) -> None:
        kept = dict([*self.verdicts(digest).items(), (fingerprint, match)][-MAX_VERDICTS:])
        self._replace(self._verdict_path(digest), kept)
        self._verdicts[digest] = kept

    def hold(self, holder: str, key: str) -> None:
        link = self.root / "work" / secrets.token_hex(8)
        link.symlink_to(f"../{key}")
        link.rename(self._hold_path(holder))
        self._holds[holder] = key

    def release(self, holder: str) -> None:
        if self._holds.pop(holder, None):
            self._hold_path(holder).unlink(missing_ok=True)

    def holders(self) -> set[str]:
        return set(self._holds)

    @contextmanager
    def pinned(self, keys: Iterable[str]) -> Iterator[None]:
        """Keep these entries, present or to come, while an image is being prepared."""
        pins = Counter(keys)
        self._pins += pins
        try:
            yield
        finally:
            self._pins -= pins

    @contextmanager
    def reserved(self, size_bytes: int) -> Iterator[None]:
        """Make room for a download. The layers that pulls under way have fetched cannot be evicted."""
        fetched_bytes = self._size_bytes(key for key in self._pins if key.startswith("layers/"))
        self.check_room(fetched_bytes + self._arriving_bytes + size_bytes)
        self._arriving_bytes += size_bytes
        try:
            self.trim()
            yield
        finally:
            self._arriving_bytes -= size_bytes

    def room_bytes(self) -> int:
        """What one more image may take, were every image that no job holds evicted."""
        return max(0, self._capacity_bytes() - self._size_bytes(set(self._holds.values())))

    def check_room(self, size_bytes: int) -> None:
        if size_bytes > (room_bytes := self.room_bytes()):
            raise ImageFetchError(
                f"It needs {size_bytes} bytes, and this machine's cache can spare {room_bytes}."
            )

    def free_disk_bytes(self) -> int:
        return shutil.disk_usage(self.root).free - MIN_FREE_DISK_BYTES

    def trim(self, extra_bytes: int = 0) -> None:
        """Evict down to the bound, and until the disk has `extra_bytes` to spare."""
        capacity_bytes = self._capacity_bytes(extra_bytes)
        kept = {*self._holds.values(), *self._pins}
        while self._size_bytes(self._records) + self._arriving_bytes > capacity_bytes:
            layers = [key for key in self._records if key.startswith("layers/") and key not in kept]
            trees = [key for key in self._records if key.startswith("trees/") and key not in kept]
            layers_first = self._size_bytes(layers) > capacity_bytes * _LAYER_SHARE
            victims = layers if layers_first or not trees else trees
            if not victims:
                return
            self.discard(victims[0])

    async def empty_trash(self) -> None:
        async with self._emptying:
            while paths := list((self.root / "trash").iterdir()):
                await remove_trees(paths[:_REMOVALS_AT_ONCE])

    def _capacity_bytes(self, extra_bytes: int = 0) -> int:
        return min(self._max_bytes, self._size_bytes(self._records) + self.free_disk_bytes() - extra_bytes)

    def _size_bytes(self, keys: Iterable[str]) -> int:
        return sum(self._records[key].size_bytes for key in keys if key in self._records)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ImageFetchError(
                f"Another agent is using {self.root}: stop it, or use another folder."
            ) from None
        self._lock.seek(0)
        found = self._lock.read(64).strip()
        if not found:
            self._lock.write(f"{FORMAT}\n")
            self._lock.flush()
        elif found != FORMAT:
            raise ImageFetchError(f"{self.root} is from a newer RVP: upgrade, or delete that folder.")

    def _load(self) -> None:
        for name in ("layers", "trees", "verdicts", "holds", "work", "trash"):
            (self.root / name).mkdir(0o700, exist_ok=True)
        for leftover in (self.root / "work").iterdir():
            self._throw_away(leftover)
        for link in (self.root / "holds").iterdir():
            self._holds[unquote(link.name)] = str(link.readlink()).removeprefix("../")
        folders = [*(self.root / "layers").iterdir(), *(self.root / "trees").iterdir()]
        for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime_ns):
            try:
                record = msgspec.json.decode((folder / "record.json").read_bytes(), type=Record)
                self._records[str(folder.relative_to(self.root))] = record
            except (OSError, msgspec.DecodeError):
                self._throw_away(folder)  # Torn by a power cut, which also ended any job that used it.
        known = {digest for record in self._records.values() for digest in record.layers}
        for path in (self.root / "verdicts").iterdir():
            digest = f"sha256:{path.name}"
            with suppress(msgspec.DecodeError):
                if digest in known:
                    self._verdicts[digest] = msgspec.json.decode(path.read_bytes(), type=Verdicts)
            if digest not in self._verdicts:
                path.unlink()
        self.trim()

    def _replace(self, path: Path, value: object) -> None:
        draft = self.root / "work" / secrets.token_hex(8)
        draft.write_bytes(msgspec.json.encode(value))
        draft.rename(path)

    def _throw_away(self, path: Path) -> None:
        path.rename(self.root / "trash" / secrets.token_hex(8))

    def _verdict_path(self, digest: str) -> Path:
        return self.root / "verdicts" / digest.removeprefix("sha256:")

    def _hold_path(self, holder: str) -> Path:
        return self.root / "holds" / quote(holder, safe="").replace(".", "%2E")


def _with_latest(items: list[str], item: str, limit: int) -> list[str]:
    return [*(other for other in items if other != item), item][-limit:]
