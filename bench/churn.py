"""8-hour jobs on hosts that come and go. Run: .venv/bin/python -m bench.churn

The production planner, grace and reliability rules decide, and are told only what has already happened.
A host that goes off loses its job, however soon it is back. An evicted job saves nothing on its way out.
"""

import argparse
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache

from bench.churn_world import HOUR_S, JOB_S, WARM_UP_S, World, make_world, moment, overlap_s
from rvp.core.hardware import Gpu
from rvp.core.kinds import Isolation
from rvp.core.leases import Lease, Phase, failover_grace
from rvp.core.placement.facts import History, MachineFacts, QueuedTask, Shape
from rvp.core.placement.fleet import Fleet
from rvp.core.placement.planner import plan
from rvp.core.policy import Claim, Offer, Policy
from rvp.core.pricing import DEFAULT_GPU_PRICES, PriceList, price_of
from rvp.core.units import GIB

SETUP_S = 300
CHECKPOINT_S = 600
PRICES = PriceList(10_000, 1000, DEFAULT_GPU_PRICES, 8000, 1500)
GPU = Gpu("GPU-0", 0, "RTX 4090", 24 * GIB, tiers=(Isolation.GVISOR,))
OFFER = Offer(4000, 12 * GIB, 50 * GIB, (GPU,), (Isolation.GVISOR,), internet=True)
WHOLE_HOST = Claim(4000, 12 * GIB, 50 * GIB, (GPU.uuid,))


@lru_cache
def shape_after(saved_s: int) -> Shape:
    """The scheduler learns that a job saves checkpoints only once it has saved one."""
    every = timedelta(seconds=CHECKPOINT_S) if saved_s else None
    left = timedelta(seconds=JOB_S - saved_s)
    return Shape(4000, 12 * GIB, 50 * GIB, gpu_count=1, duration=left, checkpoint_every=every)


@dataclass
class Job:
    id: int
    arrived_s: float
    saved_s: int = 0
    finished_s: float = math.inf


@dataclass(eq=False)
class Attempt:
    job: Job
    placed_s: float
    price_micros: int


@dataclass
class Host:
    id: str
    policy: Policy
    history: History = field(default_factory=History)
    online_since_s: float | None = None
    attempt: Attempt | None = None


@dataclass
class Result:
    times_to_finish_s: list[float] = field(default_factory=list)  # Infinite for a job that did not.
    useful_s: float = 0.0  # In finished jobs, and in the checkpoints of the others.
    paid_s: float = 0.0
    setup_s: float = 0.0
    cost_micros: float = 0.0
    moves: int = 0
    busy_s: float = 0.0  # These two only while jobs arrive.
    online_s: float = 0.0

    def __add__(self, other: "Result") -> "Result":
        return Result(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def unfinished(self) -> int:
        return self.times_to_finish_s.count(math.inf)

    def percentile_s(self, share: float) -> float:
        return sorted(self.times_to_finish_s)[math.ceil(share * len(self.times_to_finish_s)) - 1]


class Simulation:
    def __init__(self, world: World, *, cheapest_first: bool, checkpoints: bool) -> None:
        self.world, self.checkpoints = world, checkpoints
        self.choose = self._cheapest_first if cheapest_first else self._planned
        self.fleet, self.result, self.now_s = Fleet(PRICES), Result(), 0.0
        self.hosts = {
            f"h{number}": Host(f"h{number}", each.policy) for number, each in enumerate(world.hosts)
        }
        self.idle: dict[str, int] = {}  # Each with its price.
        self.jobs = [Job(number, at_s) for number, at_s in enumerate(world.arrivals_s)]
        self.queue: dict[int, QueuedTask] = {}
        self.left = len(self.jobs)
        self.events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self.sequence = itertools.count()

    def run(self) -> Result:
        for host, trace in zip(self.hosts.values(), self.world.hosts, strict=True):
            for period in trace.periods:
                self._at(period[0], self._come, host)
                self._at(period[1], self._go, host)
                self.result.online_s += overlap_s(period, WARM_UP_S, self.world.last_arrival_s)
        for job in self.jobs:
            self._at(job.arrived_s, self._enqueue, job)
        while self.left and self.events and self.events[0][0] <= self.world.end_s:
            self.now_s, _, happen, arguments = heapq.heappop(self.events)
            happen(*arguments)
            if self.queue and self.idle:
                for job_id, host_id, price_micros in self.choose():
                    self._start(self.jobs[job_id], self.hosts[host_id], price_micros)
        self.now_s = self.world.end_s
        for host in self.hosts.values():
            if host.attempt:
                self._end_attempt(host)
        self.result.times_to_finish_s = [job.finished_s - job.arrived_s for job in self.jobs]
        self.result.useful_s = sum(JOB_S if job.finished_s < math.inf else job.saved_s for job in self.jobs)
        return self.result

    def _planned(self) -> list[tuple[int, str, int]]:
        placements = plan(self.fleet, list(self.queue.values()), {}, moment(self.now_s)).placements
        return [(each.task_id, each.machine_id, each.price_micros) for each in placements]

    def _cheapest_first(self) -> list[tuple[int, str, int]]:
        hosts = sorted(self.idle, key=lambda host_id: (self.idle[host_id], host_id))
        pairs = zip(sorted(self.queue), hosts, strict=False)
        return [(job_id, host_id, self.idle[host_id]) for job_id, host_id in pairs]

    def _at(self, at_s: float, happen: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self.events, (at_s, next(self.sequence), happen, arguments))

    def _publish(self, host: Host) -> None:
        self.idle.pop(host.id, None)
        if host.online_since_s is None:
            self.fleet.remove(host.id)
            return
        used, since = WHOLE_HOST if host.attempt else Claim(), moment(host.online_since_s)
        self.fleet.upsert(MachineFacts(host.id, OFFER, host.policy, used, since, host.history))
        if not host.attempt:
            self.idle[host.id] = price_of(PRICES, host.policy, shape_after(0), [GPU])

    def _enqueue(self, job: Job) -> None:
        self.queue[job.id] = QueuedTask(job.id, "renter", shape_after(job.saved_s), moment(job.arrived_s))

    def _come(self, host: Host) -> None:
        host.online_since_s = self.now_s
        self._publish(host)

    def _go(self, host: Host) -> None:
        silently, was = host.policy.schedule is None, host.history
        host.history = History(was.online_s + self.now_s - host.online_since_s, was.losses + silently)
        host.online_since_s = None
        if attempt := host.attempt:
            lease = self._end_attempt(host)
            grace_s = failover_grace(lease).total_seconds() if silently else 0.0
            self._at(self.now_s + grace_s, self._enqueue, attempt.job)
            self.result.moves += 1
        self._publish(host)

    def _start(self, job: Job, host: Host, price_micros: int) -> None:
        assert host.id in self.idle, "a job was placed on a host that is busy or off"
        del self.queue[job.id]
        host.attempt = Attempt(job, self.now_s, price_micros)
        self._at(self.now_s + SETUP_S + JOB_S - job.saved_s, self._finish, host, host.attempt)
        self._publish(host)

    def _finish(self, host: Host, attempt: Attempt) -> None:
        if host.attempt is attempt:
            self._end_attempt(host)
            attempt.job.finished_s = self.now_s
            self.left -= 1
            self._publish(host)

    def _end_attempt(self, host: Host) -> Lease:
        """Books the attempt, and gives its lease as the server last saw it."""
        attempt, host.attempt, result = host.attempt, None, self.result
        started_s = min(attempt.placed_s + SETUP_S, self.now_s)
        ran_s = self.now_s - started_s
        saved_s = int(ran_s // CHECKPOINT_S) * CHECKPOINT_S if self.checkpoints else 0
        attempt.job.saved_s += saved_s
        result.paid_s += ran_s
        result.setup_s += started_s - attempt.placed_s
        result.cost_micros += attempt.price_micros * ran_s / HOUR_S
        result.busy_s += overlap_s((attempt.placed_s, self.now_s), WARM_UP_S, self.world.last_arrival_s)
        return Lease(
            phase=Phase.RUNNING if ran_s else Phase.PREPARING,
            placed_at=moment(attempt.placed_s),
            heard_at=moment(self.now_s),
            meter_from=moment(started_s),
            confirmed_ms=int(ran_s * 1000),
            funded_ms=JOB_S * 1000,
            saved_ms=saved_s * 1000,
        )


def _hours(seconds: float) -> str:
    return f"{seconds / HOUR_S:.1f} h" if seconds < math.inf else "never"


def _cells(result: Result) -> dict[str, str]:
    jobs = len(result.times_to_finish_s)
    return {
        "finished": f"{1 - result.unfinished / jobs:.1%}",
        "unfinished": f"{result.unfinished:,}",
        "useful share of paid time": f"{result.useful_s / result.paid_s:.1%}",
        "  if set-up were paid too": f"{result.useful_s / (result.paid_s + result.setup_s):.1%}",
        "median time to finish": _hours(result.percentile_s(0.5)),
        "p95 time to finish": _hours(result.percentile_s(0.95)),
        "moves a job": f"{result.moves / jobs:.2f}",
        "cost of 8 useful hours": f"{result.cost_micros / 1e6 * JOB_S / result.useful_s:.2f}",
        "hosts busy": f"{result.busy_s / result.online_s:.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=300)
    parser.add_argument("--days", type=float, default=14, help="for how long jobs arrive")
    parser.add_argument("--drain-days", type=float, default=7, help="how much longer they may take")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="the results are pooled"
    )
    args = parser.parse_args()
    worlds = [make_world(seed, args.hosts, args.days, args.drain_days) for seed in args.seeds]
    if not all(world.arrivals_s for world in worlds):
        parser.error("no job would arrive; give more hosts or days")
    print(
        f"{sum(len(world.arrivals_s) for world in worlds):,} jobs on {args.hosts} hosts, seeds {args.seeds}"
    )
    columns = []
    for checkpoints, cheapest in itertools.product((True, False), (False, True)):
        runs = (Simulation(world, cheapest_first=cheapest, checkpoints=checkpoints).run() for world in worlds)
        heading = {"checkpoints": "10 min" if checkpoints else "none"}
        heading["placement"] = "cheapest first" if cheapest else "RVP"
        columns.append(heading | _cells(sum(runs, Result())))
    for label in columns[0]:
        print(f"{label:<26}" + "".join(f"{column[label]:>16}" for column in columns))


if __name__ == "__main__":
    main()
