"""Opening sockets and running programs in another network namespace."""

import asyncio
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rvp.sandbox.spec import SandboxError

TOOL_TIMEOUT_S = 30

_CLONE_NEWNET = 0x40000000
_PACKAGES = {"nft": "nftables", "ip": "iproute2", "tc": "iproute2"}


class Namespace:
    """A network namespace, kept in being for as long as this is open."""

    def __init__(self, path: str = "/proc/thread-self/ns/net") -> None:
        self.fd = os.open(path, os.O_RDONLY)
        self.inode = os.fstat(self.fd).st_ino

    @classmethod
    def create(cls) -> "Namespace":
        with _returning():
            _call("unshare", _CLONE_NEWNET)
            return cls()

    @property
    def path(self) -> str:
        """Its name for other programs."""
        return f"/proc/{os.getpid()}/fd/{self.fd}"

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread in. Never await inside: every other task would run there too."""
        with _returning():
            _call("setns", self.fd, _CLONE_NEWNET)
            yield

    def configure(self, settings: dict[str, int]) -> None:
        with self.entered():
            for name, value in settings.items():
                Path("/proc/sys/net", name).write_text(str(value))

    async def run(self, tool: str, *args: str, script: str = "") -> bytes:
        """Runs a tool inside, with `script` as its input, and returns its output."""
        with (
            os.fdopen(os.memfd_create("script"), "w+b") as given,
            os.fdopen(os.memfd_create("output"), "w+b") as output,
            os.fdopen(os.memfd_create("errors"), "w+b") as errors,
        ):
            given.write(script.encode())
            given.seek(0)
            with self.entered():
                process = subprocess.Popen(
                    [find_tool(tool), *args], stdin=given, stdout=output, stderr=errors
                )
            pidfd = os.pidfd_open(process.pid)
            try:
                await asyncio.wait_for(readable(pidfd), TOOL_TIMEOUT_S)
            except TimeoutError:
                raise SandboxError(f"{tool} did not finish in {TOOL_TIMEOUT_S} s.") from None
            finally:
                os.close(pidfd)
                process.kill()
                process.wait()
            if process.returncode:
                errors.seek(0)
                reason = errors.readline(300).decode(errors="replace").strip()
                raise SandboxError(f"{tool} failed on the job network: {reason}. Run `rvp agent doctor`.")
            output.seek(0)
            return output.read()

    async def ip(self, script: str) -> None:
        await self.run("ip", "-batch", "-", script=script)

    async def tc(self, script: str) -> None:
        await self.run("tc", "-batch", "-", script=script)

    async def nft(self, script: str) -> None:
        await self.run("nft", "-f", "-", script=script)


def find_tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/bin:/sbin:/bin")
    if path is None:
        raise SandboxError(f"A job's network needs {name}. Install the {_PACKAGES.get(name, name)} package.")
    return path


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


@contextmanager
def _returning() -> Iterator[None]:
    with Namespace() as origin:
        try:
            yield
        finally:
            _call("setns", origin.fd, _CLONE_NEWNET)


def _call(function: str, *args: int) -> None:
    # Python has os.setns and os.unshare only from 3.12.
    if getattr(_libc(), function)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
