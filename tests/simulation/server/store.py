"""The database. It survives a restart, and records each write for the invariants to look at."""

from dataclasses import dataclass
from datetime import datetime

from rvp.core.attendance import Attendance
from rvp.core.conduct import Conduct
from rvp.core.hardware import Hardware
from rvp.core.leases import Lease
from rvp.core.lifecycle import Reason, State
from rvp.core.placement.facts import Placement, Shape
from rvp.core.policy import Policy
from rvp.core.spec import JobSpec

row = dataclass(frozen=True, eq=False)  # Only `Store.update` changes one.


@row
class Account:
    id: str
    usage_at: datetime
    funds: int = 0
    held: int = 0
    recent_usage: float = 0.0


@row
class Machine:
    id: str
    hardware: Hardware
    policy: Policy
    attendance: Attendance | None = None
    conduct: Conduct = Conduct()
    link_id: int | None = None
    last_seen_at: datetime | None = None
    leaving: bool = False
    excused: bool = False


@row
class Job:
    """With its one task."""

    id: str
    number: int
    account: Account
    spec: JobSpec
    shape: Shape
    budget: int | None
    queued_at: datetime
    not_before: datetime
    state: State = State.QUEUED
    reason: Reason | None = None
    stop_reason: Reason | None = None
    attempts: tuple["Attempt", ...] = ()
    failures: int = 0
    run_ms: int = 0
    avoid: frozenset[str] = frozenset()
    saved_work_ms: int = 0
    charged: int = 0
    billed_ms: int = 0
    last_price: int = 0  # Of the last machine that was proposed for it.


@row
class Attempt:
    id: str
    job: Job
    machine: Machine
    terms: Placement
    lease: Lease
    timeout_ms: int
    hold: int
    top_up_at: datetime | None
    billed_ms: int = 0
    stop_reason: Reason | None = None
    reason: Reason | None = None  # Set when it has ended.
    exit_code: int | None = None
    reported: bool = False  # Its agent told of its end.


@row
class Transfer:
    kind: str
    subject: Account | Job | Attempt
    entries: dict[tuple[str, str | None], int]  # By book and owner.


class Store:
    def __init__(self):
        self.accounts, self.machines, self.jobs, self.attempts = {}, {}, {}, {}
        self.live = {}  # The attempts that have not ended, oldest first.
        self.writes = []  # Each is a row and its former values, or None for a new row.

    def insert(self, new, *tables):
        for table in tables:
            table[new.id] = new
        self.writes.append((new, None))
        return new

    def update(self, old, **values):
        if former := {name: getattr(old, name) for name in values if getattr(old, name) != values[name]}:
            vars(old).update(values)
            self.writes.append((old, former))

    def live_on(self, machine):
        return [attempt for attempt in self.live.values() if attempt.machine is machine]
