"""How a machine's comings and goings enter the history that its reliability is judged by."""

from dataclasses import dataclass, replace
from datetime import datetime

from rvp.core.leases import OUTAGE, RETURN_TIME, silence_limit


@dataclass(frozen=True)
class Attendance:
    online_since: datetime
    online_s: int = 0  # In all finished on-periods.
    losses: int = 0


def noticed_late(last_seen_at: datetime, now: datetime) -> bool:
    """A working server drops a silent link on time. If it did not, the silence may have been its own."""
    return now - last_seen_at > silence_limit(busy=False) + OUTAGE


def after_absence(
    before: Attendance, last_seen_at: datetime, now: datetime, *, excused: bool, gave_notice: bool
) -> Attendance:
    """A short absence does not end its time online, and an excused one is no loss."""
    absence = now - last_seen_at
    if absence <= RETURN_TIME:
        return before
    if excused and not gave_notice:
        # The platform was away, not the machine. Its time online goes on, or its rating would fall.
        return replace(before, online_since=before.online_since + absence)
    period_s = max(int((last_seen_at - before.online_since).total_seconds()), 0)
    return Attendance(now, before.online_s + period_s, before.losses + (not excused))
