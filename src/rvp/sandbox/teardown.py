"""Removing a sandbox, whole or half-made. Every step may be repeated."""

import asyncio
import shutil

from rvp.sandbox.cgroups import Cgroup
from rvp.sandbox.disk import unmount_root
from rvp.sandbox.ids import release_range
from rvp.sandbox.layout import Place
from rvp.sandbox.monitor import monitor_cgroup
from rvp.sandbox.network import Uplink
from rvp.sandbox.record import forget_record
from rvp.sandbox.spec import SandboxError


async def tear_down(place: Place, uplink: Uplink) -> None:
    try:
        await asyncio.to_thread(_end_processes, place)
        try:
            await uplink.detach(place.id)
        finally:
            await asyncio.to_thread(_remove_files, place)
    except OSError as error:
        raise SandboxError(f"Could not remove the sandbox {place.id}: {error}. Restart the agent.") from error


def _end_processes(place: Place) -> None:
    # The runtimes' own `delete` is not needed: all they made is in these groups and in the bundle.
    forget_record(place)
    job, monitor = Cgroup(place.name), monitor_cgroup(place)
    job.kill()
    monitor.remove()  # First, or a runtime that is still creating could make the job's group again.
    job.remove()


def _remove_files(place: Place) -> None:
    unmount_root(place)
    release_range(place.name)
    for folder in (place.bundle, place.home):
        if folder.exists():
            shutil.rmtree(folder)
