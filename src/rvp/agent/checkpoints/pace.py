"""How much checkpoints use the owner's line."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    """Keeps transfers that run side by side under one rate."""

    def __init__(self, bandwidth_bps: int | None) -> None:
        self._bandwidth_bps = bandwidth_bps
        self._free_at = 0.0

    async def take(self, size_bytes: int) -> None:
        if self._bandwidth_bps:
            now = time.monotonic()
            turn = max(self._free_at, now)
            self._free_at = turn + 8 * size_bytes / self._bandwidth_bps
            await asyncio.sleep(turn - now)


class Stopwatch:
    """Runs while anyone is inside `running`."""

    def __init__(self) -> None:
        self._users = 0
        self._since = self._earlier_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._earlier_s + (time.monotonic() - self._since if self._users else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, users: int) -> None:
        self._earlier_s, self._since = self.elapsed_s, time.monotonic()
        self._users += users
