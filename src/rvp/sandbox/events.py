"""Waiting on the kernel without polling, and without being cut short."""

import asyncio
import os
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rvp.sandbox import kernel

T = TypeVar("T")

_IN_MODIFY, _IN_ONESHOT, _IN_Q_OVERFLOW = 0x2, 0x80000000, 0x4000
_EVENT = struct.Struct("iIII")  # Events of a watch on a file carry no name.


async def until_readable(*descriptors: int) -> None:
    """Returns when any of them is. A pidfd is readable once its process has ended."""
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    for descriptor in descriptors:
        loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)


async def to_the_end(work: Awaitable[T]) -> T:
    """Holds a cancellation back until the work is over, so that clearing up never races with it."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


class FileWatcher:
    """One inotify instance for all of an agent's sandboxes: a user may have only 128."""

    def __init__(self) -> None:
        self._inotify: int | None = None
        self._callbacks: dict[int, Callable[[], None]] = {}

    def on_next_write(self, file: Path, callback: Callable[[], None]) -> None:
        """Once only, so a job that floods its log wakes the agent no more often than the agent reads."""
        if self._inotify is None:
            self._inotify = kernel.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
            asyncio.get_running_loop().add_reader(self._inotify, self._dispatch, self._inotify)
        watch = kernel.call("inotify_add_watch", self._inotify, bytes(file), _IN_MODIFY | _IN_ONESHOT)
        self._callbacks[watch] = callback

    def close(self) -> None:
        if self._inotify is not None:
            asyncio.get_running_loop().remove_reader(self._inotify)
            os.close(self._inotify)
            self._inotify = None
            self._callbacks.clear()

    def _dispatch(self, inotify: int) -> None:
        with suppress(BlockingIOError):
            for watch, mask, _, _ in _EVENT.iter_unpack(os.read(inotify, 256 * _EVENT.size)):
                for each in list(self._callbacks) if mask & _IN_Q_OVERFLOW else [watch]:
                    if callback := self._callbacks.pop(each, None):
                        callback()
