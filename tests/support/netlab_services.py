"""The servers of the network lab, all on one thread of the test process.

TCP ports: `GET /bytes/N` returns N bytes; any other HTTP request has its body read and returns the node's
name; a line that is not HTTP is answered with the node's name, and the connection stays open.
"""

import asyncio
import re
import resource
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

ECHO_PORT = 7
MAX_BODY_BYTES = 1 << 30

_Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@dataclass(frozen=True)
class Visit:
    protocol: str
    port: int
    data: bytes = b""  # Of a datagram.


class Services:
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._sockets: list[socket.socket] = []
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self) -> "Services":
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Tests hold over 1024 connections.
        self._thread.start()
        self._started.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        for opened in self._sockets:
            opened.close()

    def serve(self, name: str, visits: list[Visit], tcp_ports: Iterable[int]) -> None:
        """Listens on every address of the calling thread's network namespace."""
        handlers: dict[int, _Handler] = {port: partial(_answer, name) for port in tcp_ports}
        for port, handler in {**handlers, 53: self._resolve_stream}.items():
            listener = self._bind(socket.SOCK_STREAM, port)
            accept = partial(_accept, handler, visits, port)
            starting = asyncio.start_server(accept, sock=listener, backlog=4096)
            asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        for port, reply in ((ECHO_PORT, lambda _: name.encode()), (53, self._resolve)):
            endpoint = self._bind(socket.SOCK_DGRAM, port)
            endpoint.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            self._loop.call_soon_threadsafe(self._loop.add_reader, endpoint, _reply, endpoint, reply, visits)

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        self._started.set()
        await self._stop.wait()

    def _bind(self, kind: int, port: int) -> socket.socket:
        opened = socket.socket(socket.AF_INET6, kind)
        self._sockets.append(opened)
        opened.setblocking(False)
        opened.bind(("::", port))
        return opened

    def _resolve(self, query: bytes) -> bytes:
        labels, end = [], 12
        while query[end]:
            labels.append(query[end + 1 : end + 1 + query[end]].decode())
            end += 1 + query[end]
        address = self._names.get(".".join(labels).lower())
        answer = b""
        if address and query[end + 1 : end + 3] == b"\0\1":
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
        header = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
        return header + query[12 : end + 5] + answer

    async def _resolve_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            reply = self._resolve(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
            writer.write(len(reply).to_bytes(2) + reply)


async def _accept(
    handler: _Handler,
    visits: list[Visit],
    port: int,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    visits.append(Visit("tcp", port))
    with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
        await handler(reader, writer)
    writer.close()


async def _answer(name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while b" HTTP/1." not in (request := await reader.readuntil(b"\n")):
        writer.write(f"{name}\n".encode())
        await writer.drain()
    while not request.endswith(b"\r\n\r\n"):
        request += await reader.readuntil(b"\n")
    if length := re.search(rb"content-length: (\d+)", request.lower()):
        await reader.readexactly(min(int(length[1]), MAX_BODY_BYTES))
    wanted = re.match(rb"GET /bytes/(\d+)", request)
    body = bytes(min(int(wanted[1]), MAX_BODY_BYTES)) if wanted else f"{name}\n".encode()
    writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
    await writer.drain()


def _reply(endpoint: socket.socket, reply: Callable[[bytes], bytes], visits: list[Visit]) -> None:
    with suppress(OSError, IndexError):
        # Passing the packet information back answers from the address that was asked.
        data, packet_info, _, peer = endpoint.recvmsg(65536, 256)
        visits.append(Visit("udp", endpoint.getsockname()[1], data[:64]))
        endpoint.sendmsg([reply(data)], packet_info, 0, peer)
