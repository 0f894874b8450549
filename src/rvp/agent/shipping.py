"""Sending the platform what a job wrote, and where it connected. The sandbox keeps both until then."""

import asyncio
import time
from contextlib import suppress

from rvp.agent.gateway import NETWORK_ERRORS, AttemptRoutes
from rvp.core.errors import RvpError
from rvp.protocol import transfer
from rvp.protocol.transfer import MAX_DESTINATIONS, MAX_LOG_BATCH_BYTES, LogBatch, LogCursor
from rvp.sandbox.network import Destination, JobNetwork
from rvp.sandbox.sandbox import Sandbox

LOG_PACE_S = 0.05  # Lets a chatty job's lines share a request.
DESTINATIONS_EVERY_S = 15


async def ship_log(sandbox: Sandbox, routes: AttemptRoutes) -> None:
    """Returns when the job has ended and the platform has it all. The platform says where to go on from."""
    cursor = 0
    while True:
        await sandbox.wait_output(cursor)
        output, next_cursor = await sandbox.read_output(cursor, MAX_LOG_BATCH_BYTES // 4)
        if next_cursor == cursor:
            return
        batch = LogBatch(cursor, next_cursor, [transfer.Output(item.stream, item.data) for item in output])
        cursor = (await routes.call("POST", "/log", batch, LogCursor)).cursor
        if sandbox.running and sum(len(item.data) for item in output) < MAX_LOG_BATCH_BYTES // 8:
            with suppress(TimeoutError):
                await asyncio.wait_for(sandbox.wait(), LOG_PACE_S)


class DestinationReporter:
    def __init__(self, network: JobNetwork, routes: AttemptRoutes) -> None:
        self._network = network
        self._routes = routes
        self._sent: set[Destination] = set()

    async def send_once(self) -> None:
        seen, now = (await self._network.destinations())[:MAX_DESTINATIONS], time.time()
        news = [
            transfer.Destination(
                item.address,
                item.port,
                item.protocol,
                item.connections,
                item.blocked,
                first_age_s=min(max(now - item.first_seen, 0), transfer.MAX_AGE_S),
                last_age_s=min(max(now - item.last_seen, 0), transfer.MAX_AGE_S),
            )
            for item in seen
            if item not in self._sent
        ]
        if news:
            await self._routes.call_once("POST", "/destinations", transfer.Destinations(news), type(None))
            self._sent = set(seen)

    async def keep_sending(self) -> None:
        while True:
            await asyncio.sleep(DESTINATIONS_EVERY_S)
            with suppress(*NETWORK_ERRORS, RvpError):  # The next round sends these too.
                await self.send_once()
