"""A job reduced to its namespaces. The test opens sockets in it, with more rights than any real job has."""

from __future__ import annotations

import asyncio
import socket
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

from rvp.sandbox.network import JobNetwork, Uplink
from rvp.sandbox.network.namespace import Namespace
from rvp.sandbox.network.records import Records

PATIENCE_S = 60
REFUSED = "refused"


class Machine:
    """Whatever has a network namespace and can connect from it."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._sockets: list[socket.socket] = []

    def open_socket(
        self, kind: int = socket.SOCK_STREAM, protocol: int = 0, *, ipv6: bool = False
    ) -> socket.socket:
        with self.namespace.entered():
            opened = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, kind, protocol)
        opened.setblocking(False)
        self._sockets.append(opened)
        return opened

    async def connect(self, address: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
        opened = self.open_socket(kind, ipv6=":" in address)
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(opened, (address, port)), PATIENCE_S)
        return opened

    async def ask(self, address: str, port: int = 80, kind: int = socket.SOCK_STREAM) -> str:
        """The name of the lab node that answers, or REFUSED. A hang is an error."""
        try:
            with await self.connect(address, port, kind) as opened:
                return (await say(opened, b"hello\n")).decode().strip()
        except TimeoutError:
            raise
        except OSError:
            return REFUSED

    def close(self) -> None:
        for opened in self._sockets:
            opened.close()


class BareJob(Machine):
    network: JobNetwork

    def __init__(self, sandbox_id: str) -> None:
        self.id = sandbox_id
        # `cat` ends with the test run, however that ends.
        self._process = subprocess.Popen(
            ["unshare", "--map-root-user", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"\n"
        self.pid = self._process.pid
        super().__init__(Namespace(f"/proc/{self.pid}/ns/net"))

    async def address(self) -> str:
        return (await self.connect("203.0.113.1", 7, socket.SOCK_DGRAM)).getsockname()[0]

    def close(self) -> None:
        super().close()
        self.namespace.close()
        if self._process.returncode is None:
            self._process.communicate()


class BareJobs:
    def __init__(self) -> None:
        self._machines: list[Machine] = []

    def unattached(self) -> BareJob:
        job = BareJob(f"job-{len(self._machines)}")
        self._machines.append(job)
        return job

    async def start(self, uplink: Uplink, bandwidth_bps: int | None = None) -> BareJob:
        job = self.unattached()
        job.network = await uplink.attach(job.id, job.pid, bandwidth_bps=bandwidth_bps)
        return job

    def close(self) -> None:
        for machine in self._machines:
            machine.close()


async def say(opened: socket.socket, data: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(opened, data)
    return await asyncio.wait_for(loop.sock_recv(opened, 4096), PATIENCE_S)


async def until(condition: Callable[[], Awaitable[object] | object]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while not (await held if asyncio.iscoroutine(held := condition()) else held):
            await asyncio.sleep(0.02)


def slirp_pid(root: Path) -> int:
    return Records(root / "uplink").holder().slirp.pid


def holder_namespace(root: Path) -> Namespace:
    record = Records(root / "uplink").holder()
    return Namespace(f"/proc/{record.slirp.pid}/fd/{record.namespace_fd}")


async def remove_guard(root: Path) -> None:
    """For controls: leaves the same links, NAT and slirp4netns, with nothing filtered."""
    with holder_namespace(root) as holder:
        await holder.nft(
            "flush chain ip rvp forward\nadd rule ip rvp forward accept\n"
            "flush chain ip rvp input\nadd rule ip rvp input accept\n"
        )
