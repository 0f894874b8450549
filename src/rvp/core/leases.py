"""The server's rules for a live attempt: what a report may claim, and when silence ends it."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum

from rvp.core.lifecycle import Reason
from rvp.core.units import to_ms

BUSY_HEARTBEAT = timedelta(seconds=2)
IDLE_HEARTBEAT = timedelta(seconds=10)
MISSED_HEARTBEATS = 3
ACK_TIMEOUT = timedelta(seconds=3)
MIN_GRACE = BUSY_HEARTBEAT * MISSED_HEARTBEATS
MAX_GRACE = timedelta(minutes=5)
STOP_NOTICE = timedelta(seconds=30)  # From SIGTERM to SIGKILL.
WIND_DOWN = timedelta(minutes=15)  # Unbilled, for a stopped attempt to hand in its log and checkpoint.
MAX_SETUP = timedelta(hours=2)

MAX_RECONNECT_DELAY = timedelta(seconds=15)
RETURN_TIME = 4 * MAX_RECONNECT_DELAY  # How long agents get to come back after an outage.
MASS_FAILURE_FLEET = 10

FAULTS_BEFORE_REST = 3
FIRST_REST = timedelta(minutes=1)
MAX_REST = timedelta(hours=6)


class Phase(StrEnum):
    ASSIGNED = "assigned"
    PREPARING = "preparing"
    RUNNING = "running"
    ENDED = "ended"

    def follows(self, other: "Phase") -> bool:
        order = list(Phase)
        return order.index(self) > order.index(other)


@dataclass(frozen=True)
class Lease:
    phase: Phase
    placed_at: datetime
    heard_at: datetime
    meter_from: datetime  # When it was last known not to have started.
    confirmed_ms: int
    funded_ms: int
    timeout_ms: int
    saved_ms: int = 0  # Run time at its last whole checkpoint.
    stop_at: datetime | None = None  # When it was told to stop.
    grace: timedelta | None = None  # The renter's override.


def silence_limit(*, busy: bool) -> timedelta:
    """How long a link may be silent before its machine leaves the pool."""
    return (BUSY_HEARTBEAT if busy else IDLE_HEARTBEAT) * MISSED_HEARTBEATS


def confirm(lease: Lease, phase: Phase, run_ms: int, now: datetime) -> Lease:
    """Takes an agent's word, but for no more time than passed here or was paid for, and never backwards."""
    if lease.phase.follows(phase):
        return replace(lease, heard_at=now)
    if not phase.follows(Phase.PREPARING):
        return replace(lease, phase=phase, heard_at=now, meter_from=max(lease.meter_from, now))
    credible_ms = min(run_ms, to_ms(now - lease.meter_from), lease.funded_ms)
    return replace(lease, phase=phase, heard_at=now, confirmed_ms=max(lease.confirmed_ms, credible_ms))


def funded_after_stop(lease: Lease, now: datetime) -> int:
    """A stopped attempt is paid through its notice and no further, whether or not the stop arrives."""
    ran_ms = lease.confirmed_ms + max(to_ms(now - lease.heard_at), 0)
    return min(lease.funded_ms, ran_ms + to_ms(STOP_NOTICE))


def failover_grace(lease: Lease) -> timedelta:
    """How long to wait for a silent machine: the more work a move would lose, the longer."""
    at_risk = timedelta(milliseconds=lease.confirmed_ms - lease.saved_ms) + (
        lease.meter_from - lease.placed_at
    )
    return lease.grace or min(max(at_risk / 10, MIN_GRACE), MAX_GRACE)


def expiry(lease: Lease, now: datetime, *, online: bool, braking: bool) -> Reason | None:
    """Why the server must now end this attempt without its agent's word, if it must."""
    if braking:
        return None
    if lease.phase is Phase.ASSIGNED:
        return Reason.WITHDRAWN if now - lease.placed_at >= ACK_TIMEOUT else None
    if not online:
        return Reason.HOST_LOST if now - lease.heard_at >= failover_grace(lease) else None
    # The agent answers but does not let go. It is not paid beyond this, and must not keep the task either.
    if lease.phase is Phase.PREPARING:
        deadline = lease.placed_at + MAX_SETUP
    else:
        deadline = lease.meter_from + timedelta(milliseconds=lease.funded_ms)
    return Reason.HOST_LOST if now >= min(deadline, lease.stop_at or deadline) + WIND_DOWN else None


def is_mass_failure(*, online: int, just_lost: int) -> bool:
    """When most of a fleet falls silent together, the fault is more likely ours than theirs."""
    return online + just_lost >= MASS_FAILURE_FLEET and just_lost > online


def rest_after(faults_in_a_row: int) -> timedelta:
    """How long a machine that keeps failing jobs is set aside. One good attempt clears the count."""
    if faults_in_a_row < FAULTS_BEFORE_REST:
        return timedelta()
    return min(FIRST_REST * (1 << min(faults_in_a_row - FAULTS_BEFORE_REST, 20)), MAX_REST)
