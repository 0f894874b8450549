"""When a machine may run jobs, by its owner's pause and schedule."""

from datetime import datetime

from rvp.core.leases import STOP_NOTICE
from rvp.core.policy import Policy
from rvp.core.schedule import Window, window_of


def working_hours(policy: Policy, now: datetime) -> Window:
    """They end a notice period before the owner's window does, so that the PC is free when it closes."""
    if policy.paused:
        return Window(False, None)
    window = window_of(policy, now)
    if not window.open or window.until is None:
        return window
    last_call = window.until - STOP_NOTICE
    return Window(True, last_call) if now < last_call else Window(False, window.until)
