"""Starting real sandboxes from tests, and reading what they did."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rvp.core.kinds import Isolation, Stream
from rvp.sandbox.host import SandboxHost
from rvp.sandbox.layout import PROBE_PREFIX
from rvp.sandbox.sandbox import Sandbox
from rvp.sandbox.spec import Command, Exit, ImageDefaults, Limits, SandboxSpec

MIB = 1024 * 1024
LIMITS = Limits(millicores=2000, memory_bytes=256 * MIB, disk_bytes=128 * MIB, log_bytes=16 * MIB)


@dataclass(frozen=True)
class Finished:
    exit: Exit
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        """The standard output of a job that must have succeeded."""
        assert self.exit.code == 0, self
        return self.stdout.decode().strip()


@asynccontextmanager
async def sandbox_host(root: Path, **options: Any) -> AsyncIterator[SandboxHost]:
    """A host that leaves nothing behind, however the test ends."""
    host = SandboxHost(root, **options)
    try:
        yield host
    finally:
        await host.purge()
        await host.close()


def job(rootfs: Path, isolation: Isolation, script: str = "true", **changes: Any) -> SandboxSpec:
    """A job that runs a shell script. `changes` name fields of SandboxSpec, Command or Limits.

    Unless given an `id` it counts as a probe, which differs only in that a busy machine does not starve it.
    """

    def taken(kind: type) -> dict[str, Any]:
        return {name: changes.pop(name) for name in list(changes) if name in kind.__dataclass_fields__}

    command = replace(Command(args=("sh", "-c", script)), **taken(Command))
    limits = replace(LIMITS, **taken(Limits))
    spec = SandboxSpec(
        PROBE_PREFIX + secrets.token_hex(6), isolation, rootfs, ImageDefaults(), command, limits
    )
    return replace(spec, **changes)


async def finish(sandbox: Sandbox, cursor: int = 0) -> Finished:
    """Wait for the job's end, and read its output from `cursor` on."""
    exit = await sandbox.wait()
    streams = dict.fromkeys(Stream, b"")
    while True:
        outputs, cursor = await sandbox.read_output(cursor, MIB)
        if not outputs:
            return Finished(exit, streams[Stream.STDOUT], streams[Stream.STDERR])
        for output in outputs:
            streams[output.stream] += output.data


async def run(host: SandboxHost, spec: SandboxSpec) -> Finished:
    sandbox = await host.start(spec)
    try:
        return await finish(sandbox)
    finally:
        await sandbox.destroy()


async def until_printed(sandbox: Sandbox, marker: bytes) -> int:
    """Wait until the job has written `marker` to either stream. Returns the cursor after that read."""
    seen, cursor = b"", 0
    while marker not in seen:
        await sandbox.wait_output(cursor)
        outputs, cursor = await sandbox.read_output(cursor, MIB)
        assert outputs, f"the job ended without printing {marker!r}: {seen!r}, {await sandbox.wait()}"
        seen += b"".join(output.data for output in outputs)
    return cursor
