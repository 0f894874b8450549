"""Waiting on events, with a timer behind them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

log = logging.getLogger(__name__)


async def woken(event: asyncio.Event, timeout_s: float | None) -> bool:
    """Waits for the event or the time, says which came, and clears the event for the next wait."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


async def repeat(
    step: Callable[[], Awaitable[object]], every_s: float, wake: asyncio.Event | None = None
) -> None:
    """Runs `step` until cancelled. A failure is logged, and the step is tried again after a pause."""
    while True:
        try:
            await step()
        except Exception:
            log.exception("%s failed and will be tried again", getattr(step, "func", step).__qualname__)
            await asyncio.sleep(1)
        else:
            await woken(wake or asyncio.Event(), every_s)


async def first_of(*work: Awaitable[object]) -> None:
    """Runs all until one ends, then cancels the rest and waits for them. That one's error is raised as is."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
