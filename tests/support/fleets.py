"""Short ways to write machines and tasks for placement."""

from datetime import UTC, datetime, timedelta

from rvp.core.hardware import Gpu
from rvp.core.kinds import Isolation
from rvp.core.placement.facts import MachineFacts, QueuedTask, Shape
from rvp.core.placement.fleet import Fleet
from rvp.core.placement.planner import plan
from rvp.core.policy import Claim, Offer, Policy
from rvp.core.pricing import PriceList
from rvp.core.units import GIB, MIB

NOW = datetime(2026, 1, 7, 12, tzinfo=UTC)  # A Wednesday.
HOUR = timedelta(hours=1)
BOTH_TIERS = tuple(Isolation)
CONTAINER_ONLY = (Isolation.CONTAINER,)
PRICES = PriceList(
    core_micros=10_000,
    memory_gib_micros=1000,
    gpu_micros={"RTX 4090": 300_000, "3060": 50_000, "A100": 700_000, "A100 80GB": 900_000},
    gpu_gib_micros=8000,
    fee_bp=1500,
)


def card(index=0, name="NVIDIA GeForce RTX 4090", mib=24564, cuda="12.4", tiers=BOTH_TIERS):
    return Gpu(f"GPU-{index}", index, name, mib and mib * MIB, cuda=cuda, tiers=tiers)


def machine(id="m", cores=8, gib=32, gpus=(), tiers=BOTH_TIERS, internet=True, **facts):
    offer = Offer(cores * 1000, gib * GIB, 500 * GIB, tuple(gpus), tiers, internet)
    return MachineFacts(
        id, offer, **{"policy": Policy(), "used": Claim(), "online_since": NOW - HOUR, **facts}
    )


def shape(cores=1, gib=1, **needs):
    return Shape(round(cores * 1000), gib * GIB, **{"disk_bytes": 10 * GIB, **needs})


def task(id, wanted=None, account="renter", waited=timedelta(), avoid=frozenset()):
    return QueuedTask(id, account, wanted or shape(), NOW - waited, avoid)


def fleet_of(*machines):
    fleet = Fleet(PRICES)
    for facts in machines:
        fleet.upsert(facts)
    return fleet


def where(fleet, wanted):
    """Places one new task, and names its machine."""
    return next((each.machine_id for each in plan(fleet, [task(0, wanted)], {}, NOW).placements), None)
