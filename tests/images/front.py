"""A loopback server that plays a registry, its token service, its storage or the platform, well or badly."""

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from tests.support.images import TestImage, digest

# Answers a request in the front's place, or returns None to let it through.
Hook = Callable[[web.BaseRequest], Awaitable[web.StreamResponse | None]]


@dataclass(frozen=True)
class Seen:
    method: str
    target: str
    headers: dict[str, str]
    client_port: int


class Front:
    """Every repository holds the same content. The last part of the path picks it."""

    def __init__(self) -> None:
        self.content: dict[str, bytes] = {}
        self.seen: list[Seen] = []
        self.hook: Hook | None = None
        self.host = ""
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True))

    async def start(self, tls: ssl.SSLContext | None = None) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.host = f"127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    def add(self, image: TestImage, tag: str = "latest") -> str:
        self.content |= {**image.blobs, tag: image.manifest}
        return f"{self.host}/app:{tag}"

    def downloads(self, name: str) -> list[Seen]:
        return [seen for seen in self.seen if seen.method == "GET" and name in seen.target]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        port = request.transport.get_extra_info("peername")[1]
        self.seen.append(Seen(request.method, request.raw_path, dict(request.headers), port))
        if self.hook and (response := await self.hook(request)) is not None:
            return response
        data = self.content.get(request.path.rpartition("/")[2])
        if data is None:
            return web.Response(status=404)
        if start := request.http_range.start:
            span = f"bytes {start}-{len(data) - 1}/{len(data)}"
            return web.Response(status=206, body=data[start:], headers={"Content-Range": span})
        return web.Response(body=data, headers={"Docker-Content-Digest": digest(data)})


async def begin(request: web.BaseRequest, data: bytes, announced_bytes: int | None) -> web.StreamResponse:
    """Send the start of an answer."""
    response = web.StreamResponse()
    response.content_length = announced_bytes
    await response.prepare(request)
    await response.write(data)
    return response
