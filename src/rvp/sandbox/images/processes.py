"""The store's child processes. None outlives the call that started it."""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import msgspec

from rvp.sandbox.images.errors import ImageError, ImageFetchError
from rvp.sandbox.images.orders import MAX_WORKER_CPU_S, Order, Report


async def run_worker(order: Order) -> Report:
    command = [sys.executable, "-P", "-X", "utf8", "-m", "rvp.sandbox.images.worker"]
    status, output, errors = await _run(command, msgspec.json.encode(order))
    if status == -signal.SIGXCPU:
        raise ImageError(f"It takes over {MAX_WORKER_CPU_S} s of processor time to {order.task}.")
    if status != 0:
        raise ImageFetchError(f"This machine failed to {order.task} it ({_cause(status, errors)}).")
    return msgspec.json.decode(output, type=Report)


async def remove_trees(paths: Sequence[Path]) -> None:
    status, _, errors = await _run(["rm", "-rf", "--", *map(str, paths)], b"")
    if status != 0:
        raise ImageFetchError(f"This machine cannot clear its image cache ({_cause(status, errors)}).")


async def _run(command: list[str], given: bytes) -> tuple[int, bytes, bytes]:
    # Only what it takes to find the program and its libraries: the agent's variables may hold secrets.
    environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment, start_new_session=True
    )
    try:
        output, errors = await process.communicate(given)
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
        raise
    return await process.wait(), output, errors


def _cause(status: int, errors: bytes) -> str:
    return errors.decode(errors="replace").strip().rpartition("\n")[2][:200] or f"exit status {status}"
