"""Draining a machine for a task that smaller ones keep overtaking."""

from collections.abc import Iterable
from datetime import datetime, timedelta

import numpy as np

from rvp.core.placement.cards import NO_FAULT
from rvp.core.placement.facts import QueuedTask
from rvp.core.placement.fair_share import Accounts, age_order
from rvp.core.placement.fleet import Bools, Fleet, Ints
from rvp.core.placement.picking import Batch, Survey

RESERVE_AFTER = timedelta(minutes=2)
HOLD_LIFE = timedelta(seconds=10)
MACHINES_PER_RESERVATION = 10  # At most a tenth of the fleet drains at once, but always one machine may.


def hold(survey: Survey, task: QueuedTask, contested: Bools | None = None) -> bool:
    """Reserves the machine that lacks the least, provided that the task could use one of those `contested`.

    The choice is made anew in every pass. What a reserved machine lacks never grows, so a change is a gain.
    """
    fleet = survey.fleet
    usable = survey.open(task.shape)
    if contested is not None and not (contested & usable.left).any():
        return False
    if not len(rows := usable.drop("reserved", [*fleet.reservations.holds, *survey.shunned(task)]).rows()):
        return False
    fleet.reservations.holds[_nearest(survey, task, rows)] = task.shape
    fleet.reservations.task_ids.add(task.id)
    return True


def reserve(survey: Survey, accounts: Accounts, batches: list[Batch], holders: Iterable[QueuedTask]) -> None:
    """Gives a reservation to tasks that have waited, and whose machines others are about to take."""
    state = survey.fleet.reservations
    limit = max(len(survey.fleet) // MACHINES_PER_RESERVATION, 1)
    if len(state.holds) >= limit or not any(batch.has_room for batch in batches):
        return
    if not (overdue := _overdue(survey, accounts, batches)):
        return
    contested = np.zeros(len(survey.fleet.columns.present), np.bool_)
    rivals: set[str] = set()
    for batch in batches:
        owners = {task.account_id for task in batch.tasks} if batch.has_room else set()
        if allowed := {owner for owner in owners if accounts[owner].allows(batch.shape)}:
            contested[batch.wanted_rows()] = True
            rivals |= allowed
    least_usage = min((accounts[rival].usage for rival in rivals), default=0.0)
    holding = {task.account_id for task in holders}
    hopeless: set[tuple[object, ...]] = set()
    for task in overdue if rivals else ():
        # An account that has had more than its share goes ahead of its turn with one task at a time.
        must_queue = task.account_id in state.favoured and accounts[task.account_id].usage > least_usage
        if must_queue or task.account_id in holding or (task.shape, task.avoid) in hopeless:
            continue
        if not hold(survey, task, contested):
            hopeless.add((task.shape, task.avoid))
            continue
        holding.add(task.account_id)
        if len(state.holds) >= limit:
            return


def lapse(fleet: Fleet, now: datetime) -> None:
    """When the queue empties, no pass may follow to end the holds. If one does, it makes its own."""
    state = fleet.reservations
    if state.held_at and abs(now - state.held_at) >= HOLD_LIFE:
        state.holds = {}


def _overdue(survey: Survey, accounts: Accounts, batches: list[Batch]) -> list[QueuedTask]:
    since = survey.now - RESERVE_AFTER
    tasks = (
        task
        for batch in batches
        if not batch.has_room and batch.waiting().keys() & {"busy", "reserved"}
        for task in batch.tasks
        if task.queued_at <= since and accounts[task.account_id].allows(batch.shape)
    )
    return sorted(tasks, key=age_order)


def _nearest(survey: Survey, task: QueuedTask, rows: Ints) -> int:
    columns, shape = survey.fleet.columns, task.shape
    lack = 1e-9 * columns.tie_break[rows]
    for free, needed in (
        (columns.free_millicores, shape.millicores),
        (columns.free_memory_bytes, shape.memory_bytes),
        (columns.free_disk_bytes, shape.disk_bytes),
        (columns.free_gpus, shape.gpu_count),
    ):
        lack += np.maximum(needed - free[rows], 0) / max(needed, 1)
    if shape.gpu_count:  # Its free cards may be of the wrong kind.
        lack += survey.fleet.rigs.verdicts(shape).fault[columns.free_rig[rows]] != NO_FAULT
    return int(rows[lack.argmin()])
