"""Filling a new /checkpoint from a snapshot that a stranger's PC made.

Nothing else touches the folder yet, and every entry lies in a folder that this code made: so no path
passes through a link.
"""

import asyncio
import errno
import os
import stat
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from rvp.agent.checkpoints.capture import TICK_S, Capture
from rvp.agent.checkpoints.content import Content
from rvp.agent.checkpoints.listing import list_folder
from rvp.agent.checkpoints.remote import Remote, a_few_at_once
from rvp.protocol.snapshots import CheckpointError, check_entries, shown
from rvp.protocol.transfer import CheckpointEntry
from rvp.sandbox.events import to_the_end
from rvp.sandbox.ids import IdMap
from rvp.sandbox.spec import SandboxError, StartError

T = TypeVar("T")


async def restore(remote: Remote, folder: Path, ids: IdMap, disk_bytes: int) -> Capture:
    """After an error the folder is partial, and must be thrown away."""
    root = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        entries = await remote.latest()
        await _on_disk(check_entries, entries, disk_bytes)
        await _on_disk(_make_entries, root, entries)
        files = (entry for entry in entries if entry.kind == "file")
        await a_few_at_once(lambda entry: _fill(remote, root, entry), files)
        await _on_disk(_set_attributes, root, entries, ids)
        return Capture(await _on_disk(list_folder, folder, disk_bytes), entries)
    except CheckpointError as error:
        raise StartError(
            f"The checkpoint cannot be restored: {error}. `rvp run` starts the job without it."
        ) from None
    finally:
        os.close(root)


async def _on_disk(step: Callable[..., T], *arguments: object) -> T:
    try:
        return await to_the_end(asyncio.to_thread(step, *arguments))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise CheckpointError("it does not fit on the job's disk; ask for more") from None
        raise SandboxError(f"This machine could not write the checkpoint: {error.strerror}.") from error


def _make_entries(root: int, entries: Sequence[CheckpointEntry]) -> None:
    for entry in entries:
        if entry.kind == "folder":
            os.mkdir(entry.path, 0o700, dir_fd=root)
        elif entry.target:
            os.symlink(entry.target, entry.path, dir_fd=root)
        else:
            os.mknod(entry.path, stat.S_IFREG | 0o600, dir_fd=root)


async def _fill(remote: Remote, root: int, entry: CheckpointEntry) -> None:
    descriptor = os.open(entry.path, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=root)
    content = Content(descriptor)
    # It may have been damaged on the way, so another machine gets a try.
    damaged = SandboxError(f"The checkpoint's file {shown(entry.path)} arrived damaged.")

    async def receive(chunk: bytes) -> None:
        if content.size_bytes + len(chunk) > entry.size_bytes:
            raise damaged
        await _on_disk(content.add, chunk)

    try:
        if entry.size_bytes:
            await remote.download(str(entry.digest), receive)
    finally:
        os.close(descriptor)
    if (content.size_bytes, content.digest) != (entry.size_bytes, entry.digest):
        raise damaged


def _set_attributes(root: int, entries: Sequence[CheckpointEntry], ids: IdMap) -> None:
    for entry in entries:
        owner = ids.to_host(entry.uid), ids.to_host(entry.gid)
        os.chown(entry.path, *owner, dir_fd=root, follow_symlinks=False)
        if entry.kind != "symlink":
            # Set-id does nothing in a job. On a folder it only chooses the group of new files.
            barred = stat.S_ISUID | stat.S_ISGID if entry.kind == "file" else 0
            os.chmod(entry.path, entry.mode & ~barred, dir_fd=root)
        os.utime(entry.path, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=root, follow_symlinks=False)
    time.sleep(TICK_S)  # So that the job's first change shows in the file times.
