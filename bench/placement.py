"""What placement costs, beside a plain Python loop. Run: .venv/bin/python -m bench.placement

Times are this process's CPU time, the median of several passes.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from rvp.core.gpus import model_of, parse_model
from rvp.core.hardware import Gpu
from rvp.core.kinds import Isolation
from rvp.core.placement.facts import Download, History, MachineFacts, QueuedTask, Shape
from rvp.core.placement.fleet import Fleet
from rvp.core.placement.planner import plan
from rvp.core.policy import Claim, Offer, Policy
from rvp.core.pricing import DEFAULT_GPU_PRICES, PriceList
from rvp.core.reliability import survival
from rvp.core.units import GIB

NOW = datetime(2026, 1, 7, 12, tzinfo=UTC)
PRICES = PriceList(10_000, 1000, DEFAULT_GPU_PRICES, 8000, 1500)
CARDS = {"RTX 3060": 12, "RTX 3080": 10, "RTX 3090": 24, "RTX 4070": 12, "RTX 4090": 24, "RTX 5090": 32}
IMAGE = Download("image-0", 3 * GIB)
CPU_JOB = Shape(1000, GIB, 10 * GIB, duration=timedelta(hours=2), downloads=(IMAGE,))
GPU_JOB = replace(
    CPU_JOB, millicores=4000, memory_bytes=12 * GIB, gpu_count=1, gpu_models=("RTX 4090", "RTX 3090")
)
BACKLOG = 5000


def any_machine(rng: random.Random, number: int) -> MachineFacts:
    tiers, cuda = tuple(Isolation), rng.choice(["12.2", "12.4", "12.8"])
    names = rng.choices(list(CARDS), k=rng.choice([0, 1, 1, 1, 2]))
    gpus = tuple(
        Gpu(f"GPU-{i}", i, name, CARDS[name] * GIB, cuda=cuda, tiers=tiers) for i, name in enumerate(names)
    )
    return MachineFacts(
        id=f"machine-{number}",
        offer=Offer(
            rng.choice([6, 12, 24]) * 1000, rng.choice([12, 24, 48]) * GIB, 400 * GIB, gpus, tiers, True
        ),
        policy=Policy(
            min_core_price_micros=rng.choice([0, 0, rng.randrange(15_000)]),
            min_gpu_price_micros=rng.choice([0, 0, rng.randrange(400_000)]),
            schedule=rng.choice([None, None, None, "23:00-07:00"]),
            timezone=rng.choice(["Europe/Moscow", "America/Los_Angeles", "Asia/Tokyo"]),
        ),
        used=Claim(rng.randrange(3) * 1000),
        online_since=NOW - timedelta(hours=rng.expovariate(0.1)),
        history=History(rng.uniform(0, 3e6), rng.randrange(80)),
        load=rng.random() / 4,
        download_bps=rng.randrange(10**7, 10**9),
        latency_ms=rng.uniform(5, 200),
        cached=frozenset(f"image-{rng.randrange(50)}" for _ in range(3)),
    )


def plain_choice(machines: Sequence[MachineFacts], shape: Shape) -> str:
    """It does less than `plan`: room, card model, list price and survival only."""
    models = [parse_model(name) for name in shape.gpu_models]
    card_prices: dict[str, int | None] = {}
    best = (math.inf, "")
    for each in machines:
        offer, used = each.offer, each.used
        if (
            offer.millicores - used.millicores < shape.millicores
            or offer.memory_bytes - used.memory_bytes < shape.memory_bytes
            or offer.disk_bytes - used.disk_bytes < shape.disk_bytes
        ):
            continue
        price = max(PRICES.core_micros, each.policy.min_core_price_micros) * shape.millicores // 1000
        if shape.gpu_count:
            for gpu in offer.gpus:
                if gpu.name not in card_prices:
                    suits = any(model.includes(model_of(gpu)) for model in models)
                    card_prices[gpu.name] = PRICES.of_gpu(model_of(gpu)) if suits else None
            cards = sorted(filter(None, (card_prices[gpu.name] for gpu in offer.gpus)))[: shape.gpu_count]
            if len(cards) < shape.gpu_count:
                continue
            price += sum(cards)
        chance = survival(each.history, (NOW - each.online_since).total_seconds(), 7200)
        best = min(best, (price / chance, each.id))
    return best[1]


def cpu_s(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def pass_s(fleet: Fleet, facts: dict[str, MachineFacts], queue: list[QueuedTask], placements: int) -> float:
    samples = []
    for _ in range(15):
        started = time.process_time()
        result = plan(fleet, queue, {}, NOW)
        samples.append(time.process_time() - started)
        if len(result.placements) != placements:
            raise SystemExit(f"expected {placements} placements, got {len(result.placements)}")
        for each in result.placements:
            fleet.upsert(facts[each.machine_id])
    return statistics.median(samples)


def queue_of(shapes: Sequence[Shape], count: int) -> list[QueuedTask]:
    return [QueuedTask(n, f"account-{n % 21}", shapes[n % len(shapes)], NOW) for n in range(count)]


def measure(size: int) -> None:
    rng = random.Random(size)
    machines = [any_machine(rng, number) for number in range(size)]
    facts, fleet = {each.id: each for each in machines}, Fleet(PRICES)
    upsert_s = cpu_s(lambda: [fleet.upsert(each) for each in machines]) / size
    print(f"\n{size:,} machines (an upsert takes {upsert_s * 1e6:.0f} µs)")
    print(f"  {'µs a task':<10}{'plain loop':>12}{'singly':>20}{'in batches of 100':>22}")
    for name, shape in (("CPU job", CPU_JOB), ("GPU job", GPU_JOB)):
        plain = statistics.median(cpu_s(lambda shape=shape: plain_choice(machines, shape)) for _ in range(3))
        costs = [pass_s(fleet, facts, queue_of([shape], count), count) / count for count in (1, 100)]
        cells = [f"{cost * 1e6:,.0f} ({plain / cost:,.0f}x)" for cost in costs]
        print(f"  {name:<10}{plain * 1e6:>12,.0f}{cells[0]:>20}{cells[1]:>22}")
    for each in machines:
        fleet.upsert(replace(each, used=Claim(each.offer.millicores)))
    shapes = [CPU_JOB, replace(CPU_JOB, millicores=4000), GPU_JOB, replace(GPU_JOB, gpu_models=())]
    full_s = pass_s(fleet, facts, queue_of(shapes, BACKLOG), 0)
    print(
        f"  a pass over {BACKLOG:,} tasks of {len(shapes)} shapes, every machine full: {full_s * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, nargs="+", default=[1000, 100_000])
    for machine_count in parser.parse_args().machines:
        measure(machine_count)
