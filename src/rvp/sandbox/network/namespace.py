"""Opening sockets and running programs in another network namespace."""

import asyncio
import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

from rvp.sandbox import tools
from rvp.sandbox.events import until_readable
from rvp.sandbox.spec import SandboxError

TOOL_TIMEOUT_S = 30

_CLONE_NEWNET = 0x40000000
_NS_GET_USERNS = 0xB701
_PACKAGES = {"nft": "nftables", "ip": "iproute2", "tc": "iproute2", "slirp4netns": "slirp4netns"}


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

    @classmethod
    async def create_owned_by(cls, host_id: int) -> "Namespace":
        """One that belongs to a new user namespace, whose root is `host_id` on the host."""
        with subprocess.Popen(
            [find_tool("unshare"), "--user", "--net", "/bin/sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as maker:
            assert maker.stdout is not None
            await until_readable(maker.stdout.fileno())
            if (said := maker.stdout.readline()) != b"\n":
                reason = said.decode(errors="replace").strip()
                raise SandboxError(f"Cannot make the job network ({reason}). Turn on user namespaces.")
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{maker.pid}/{name}").write_text(f"0 {host_id} 1")
            return cls(f"/proc/{maker.pid}/ns/net")

    def open_owner(self) -> BinaryIO:
        """The user namespace that it belongs to."""
        import fcntl  # Only here, so that the package can be imported on Windows.

        return os.fdopen(fcntl.ioctl(self.fd, _NS_GET_USERNS), "rb")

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
                    [find_tool(tool), *args], stdin=given, stdout=output, stderr=errors, env=tools.TOOL_ENV
                )
            pidfd = os.pidfd_open(process.pid)
            try:
                await asyncio.wait_for(until_readable(pidfd), TOOL_TIMEOUT_S)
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
    return tools.find_tool(name, package=f"the {_PACKAGES.get(name, 'util-linux')} package")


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
