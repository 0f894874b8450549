"""Whose task goes next: that of the account that has lately had the least, within its quota."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from rvp.core.placement.facts import QueuedTask, Shape, Standing

HALF_LIFE = timedelta(days=1)


def decayed(usage: float, elapsed: timedelta) -> float:
    """What spending of `usage` millionths still counts for, that much later."""
    return float(usage * 0.5 ** max(elapsed / HALF_LIFE, 0.0))


def age_order(task: QueuedTask) -> tuple[datetime, int]:
    return task.queued_at, task.id


@dataclass(slots=True)
class Account:
    """A standing, kept up to date through one pass."""

    recent_usage: float
    running_price_micros: int
    millicores_left: int
    gpus_left: int
    placed: int = 0

    @property
    def usage(self) -> float:
        """What runs counts as its next hour, or one pass would give a whole idle fleet to one account."""
        return self.recent_usage + self.running_price_micros

    def allows(self, shape: Shape) -> bool:
        return shape.millicores <= self.millicores_left and shape.gpu_count <= max(self.gpus_left, 0)

    def charge(self, shape: Shape, price_micros: int) -> None:
        self.running_price_micros += price_micros
        self.millicores_left -= shape.millicores
        self.gpus_left -= shape.gpu_count
        self.placed += 1


class Accounts(dict[str, Account]):
    def __init__(self, standings: Mapping[str, Standing]) -> None:
        self._standings = standings

    def __missing__(self, account_id: str) -> Account:
        was = self._standings.get(account_id) or Standing()
        self[account_id] = Account(
            was.recent_usage, was.running_price_micros, was.millicores_left, was.gpus_left
        )
        return self[account_id]


def turns(accounts: Accounts, tasks: Iterable[QueuedTask]) -> Iterator[QueuedTask]:
    """Every task once, each account's oldest first. What is charged between two turns counts at once."""
    queues: dict[str, list[QueuedTask]] = defaultdict(list)
    for task in sorted(tasks, key=age_order, reverse=True):
        queues[task.account_id].append(task)

    def rank(account_id: str) -> tuple[float, int, tuple[datetime, int], str]:
        account = accounts[account_id]
        return account.usage, account.placed, age_order(queues[account_id][-1]), account_id

    heap = sorted(map(rank, queues))
    while heap:
        _, placed, _, account_id = heapq.heappop(heap)
        queue = queues[account_id]
        while queue and accounts[account_id].placed == placed:
            yield queue.pop()
        if queue:
            heapq.heappush(heap, rank(account_id))
