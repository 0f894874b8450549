"""The hosts and jobs of the churn simulation. All of it is drawn before any scheduler runs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from rvp.core.policy import Policy
from rvp.core.schedule import window_of

EPOCH = datetime(2026, 1, 5, tzinfo=UTC)
HOUR_S, DAY_S = 3600, 86_400
JOB_S = 8 * HOUR_S
UTILISATION = 0.7
WARM_UP_S = 14 * DAY_S  # Hosts join this long before the first job, and earn a history.
ZONES = ("Europe/Berlin", "Europe/Moscow", "Asia/Yekaterinburg", "Asia/Novosibirsk")

Period = tuple[float, float]


@dataclass(frozen=True)
class HostTrace:
    policy: Policy
    periods: list[Period]  # When it is on. One with a schedule leaves with notice, any other without.


@dataclass(frozen=True)
class World:
    hosts: list[HostTrace]
    arrivals_s: list[float]
    last_arrival_s: float
    end_s: float  # A job that is not done by then counts as unfinished.


def moment(at_s: float) -> datetime:
    return EPOCH + timedelta(seconds=at_s)


def make_world(seed: int, hosts: int, days: float, drain_days: float) -> World:
    rng = random.Random(seed)
    last_arrival_s = WARM_UP_S + days * DAY_S
    end_s = last_arrival_s + drain_days * DAY_S
    traces = [_host(rng, number, end_s) for number in range(hosts)]
    online_s = sum(overlap_s(period, WARM_UP_S, last_arrival_s) for each in traces for period in each.periods)
    jobs = round(UTILISATION * online_s / JOB_S)
    arrivals_s = sorted(rng.uniform(WARM_UP_S, last_arrival_s) for _ in range(jobs))
    return World(traces, arrivals_s, last_arrival_s, end_s)


def overlap_s(period: Period, start_s: float, end_s: float) -> float:
    return max(min(period[1], end_s) - max(period[0], start_s), 0.0)


def _host(rng: random.Random, number: int, end_s: float) -> HostTrace:
    """Of every ten hosts, seven are volunteers, two nightly and one always on. Price says nothing of kind."""
    min_price = rng.randrange(230_000, 400_000)
    if number % 10 < 7:
        return HostTrace(Policy(min_gpu_price_micros=min_price), list(_volunteer(rng, end_s)))
    if number % 10 < 9:
        policy = Policy(min_gpu_price_micros=min_price, schedule="23:00-07:00", timezone=rng.choice(ZONES))
        return HostTrace(policy, list(_nights(policy, end_s)))
    return HostTrace(Policy(min_gpu_price_micros=min_price), [(0.0, math.inf)])


def _volunteer(rng: random.Random, end_s: float) -> Iterator[Period]:
    """On- and off-periods as fitted to SETI@home hosts."""
    at_s = 0.0
    while (at_s := at_s + rng.lognormvariate(-0.586, 2.844) * HOUR_S) < end_s:
        on_s = rng.weibullvariate(2.964, 0.393) * HOUR_S
        yield at_s, at_s + on_s
        at_s += on_s


def _nights(policy: Policy, end_s: float) -> Iterator[Period]:
    at_s = 0.0
    while at_s < end_s:
        window = window_of(policy, moment(at_s))
        until_s = (window.until - EPOCH).total_seconds()
        if window.open:
            yield at_s, until_s
        at_s = until_s
