"""Reaching the platform's gateway, which is trusted by its pinned key and by nothing else."""

import asyncio
import io
import logging
import random
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp

from rvp.core.errors import RvpError
from rvp.core.hardware import printable
from rvp.core.leases import MAX_RECONNECT_DELAY
from rvp.protocol.link import PREFIX, decode, encode

log = logging.getLogger(__name__)

FIRST_DELAY_S = 0.5
UNACKNOWLEDGED_MS = 10_000  # The kernel gives up a connection whose data goes unanswered for this long.
TIMEOUT = aiohttp.ClientTimeout(connect=None, sock_connect=10, sock_read=60)
NETWORK_ERRORS = (aiohttp.ClientError, OSError)

T = TypeVar("T")


class RefusedError(RvpError):
    """The gateway answered no. Asking again will not change that."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(printable(text, 500))
        self.status = status


def delays_s() -> Iterator[float]:
    """Back-off with full jitter, so that a fleet does not return all at once."""
    ceiling_s = FIRST_DELAY_S
    while True:
        yield random.uniform(0, ceiling_s)
        ceiling_s = min(2 * ceiling_s, MAX_RECONNECT_DELAY.total_seconds())


def pinned_context(authority_pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority_pem)
    context.check_hostname = False  # This authority signs nothing but its gateways, whatever they are called.
    return context


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS)
    return made


class Gateway:
    def __init__(self, url: str, context: ssl.SSLContext) -> None:
        self.url = url + PREFIX
        self.context = context
        connector = aiohttp.TCPConnector(ssl=context, socket_factory=_socket, limit=0, ttl_dns_cache=10)
        self.session = aiohttp.ClientSession(connector=connector, timeout=TIMEOUT)
        self._reconnected = asyncio.Event()

    def is_back(self) -> None:
        """Cuts short the pauses of all requests that wait to be tried again."""
        self._reconnected.set()
        self._reconnected = asyncio.Event()

    @asynccontextmanager
    async def request(
        self, method: str, path: str, token: str = "", **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {token}", **options.pop("headers", {})}
        async with self.session.request(
            method, self.url + path, headers=headers, allow_redirects=False, **options
        ) as response:
            if 300 <= response.status < 500:
                raise RefusedError(response.status, await response.text(errors="replace"))
            response.raise_for_status()
            yield response

    async def call(self, method: str, path: str, body: object, reply: type[T], token: str = "") -> T:
        async with self.request(method, path, token, data=io.BytesIO(encode(body))) as response:
            return decode(await response.read(), type=reply)

    async def persist(self, step: Callable[[], Awaitable[T]]) -> T:
        """Repeats `step` until the gateway answers it, for as long as the caller cares to wait."""
        pauses = delays_s()
        while True:
            try:
                return await step()
            except NETWORK_ERRORS as error:
                log.debug("a request will be tried again: %r", error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._reconnected.wait(), next(pauses))


class AttemptRoutes:
    """The gateway as one attempt sees it."""

    def __init__(self, gateway: Gateway, attempt_id: str, token: str) -> None:
        self.gateway = gateway
        self.path = f"/attempts/{attempt_id}"
        self.token = token

    async def call_once(self, method: str, route: str, body: object, reply: type[T]) -> T:
        return await self.gateway.call(method, self.path + route, body, reply, self.token)

    async def call(self, method: str, route: str, body: object, reply: type[T]) -> T:
        return await self.gateway.persist(lambda: self.call_once(method, route, body, reply))
