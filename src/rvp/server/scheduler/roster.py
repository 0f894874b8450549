"""The scheduler's copy of the machines that can take work. The database stays the truth."""

import heapq
from collections.abc import Collection
from datetime import datetime

from rvp.core.hours import working_hours
from rvp.core.placement.facts import MachineFacts
from rvp.core.placement.fleet import Fleet
from rvp.core.policy import Claim, offer_of
from rvp.core.pricing import PriceList
from rvp.protocol.link import MAX_ATTEMPTS
from rvp.server.infra.schema import among
from rvp.server.jobs.records import claim_of
from rvp.server.machines.records import (
    MACHINES,
    hardware_of,
    history_of,
    live_attempts_on,
    policy_of,
    state_of,
)
from rvp.server.machines.tables import machines
from rvp.server.platform import Record, Transaction


def facts_of(machine: Record, live: list[Record], now: datetime) -> MachineFacts | None:
    """None when it takes no work now."""
    if state_of(machine, now)[0] != "online" or len(live) >= MAX_ATTEMPTS:
        return None
    policy, hardware, telemetry = policy_of(machine), hardware_of(machine), machine.telemetry or {}
    return MachineFacts(
        id=machine.id,
        offer=offer_of(hardware, policy),
        policy=policy,
        used=sum(map(claim_of, live), Claim()),
        online_since=machine.online_since,
        history=history_of(machine),
        arch=hardware.arch,
        load=telemetry.get("owner_cpu", 0.0),
        download_bps=telemetry.get("download_bps"),
        latency_ms=machine.latency_ms,
        cached=frozenset(machine.cached),
    )


class Roster:
    def __init__(self, prices: PriceList) -> None:
        self.fleet = Fleet(prices)
        self._reviews: list[tuple[datetime, str]] = []  # A heap of when time alone changes a machine's state.
        self._planned: set[tuple[datetime, str]] = set()

    def due(self, now: datetime) -> set[str]:
        ids = set()
        while self._reviews and self._reviews[0][0] <= now:
            review = heapq.heappop(self._reviews)
            self._planned.discard(review)
            ids.add(review[1])
        return ids

    async def refresh(self, tx: Transaction, ids: Collection[str] | None) -> None:
        """None reloads them all."""
        which = machines.c.link_id.is_not(None) if ids is None else among(machines.c.id, ids)
        rows, live = await tx.all(MACHINES.where(which)), await live_attempts_on(tx, ids)
        absent = set(self.fleet.ids() if ids is None else ids)
        for machine in rows:
            if facts := facts_of(machine, live[machine.id], tx.now):
                self.fleet.upsert(facts)
                absent.discard(machine.id)
            for moment in (machine.resting_until, working_hours(policy_of(machine), tx.now).until):
                if moment and moment > tx.now and (moment, machine.id) not in self._planned:
                    self._planned.add((moment, machine.id))
                    heapq.heappush(self._reviews, (moment, machine.id))
        for machine_id in absent:
            if machine_id in self.fleet:
                self.fleet.remove(machine_id)
