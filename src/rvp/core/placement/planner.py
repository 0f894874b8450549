"""One pass over the queue, and the same rules for a renter who only asks."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from rvp.core.placement import reservations, scoring
from rvp.core.placement.facts import Placement, Plan, QueuedTask, Quote, Shape, Standing
from rvp.core.placement.fair_share import Accounts, age_order, turns
from rvp.core.placement.fleet import Fleet
from rvp.core.placement.picking import Batch, Survey


def plan(fleet: Fleet, queue: Sequence[QueuedTask], standings: Mapping[str, Standing], now: datetime) -> Plan:
    """Deducts its placements from the fleet, and ends the reservations of tasks that have left the queue.

    Time alone can change the answer, so call it every few seconds while tasks wait. It is fastest when tasks
    of equal shape share one `Shape` object.
    """
    state = fleet.reservations
    holders = [task for task in queue if task.id in state.task_ids] if state.task_ids else []
    state.task_ids, state.holds, state.held_at = set(), {}, now
    if not fleet:
        return Plan([], {task.id: {"no_machines": 1} for task in queue})

    survey, accounts = Survey(fleet, now), Accounts(standings)
    state.favoured = {
        account_id: before
        for account_id, before in state.favoured.items()
        if accounts[account_id].running_price_micros > before
    }
    batches, batch_of = _batches(survey, queue)
    placed: dict[int, Placement] = {}

    def place(task: QueuedTask) -> bool:
        batch, account = batch_of[id(task.shape)], accounts[task.account_id]
        if not batch.has_room or not account.allows(task.shape) or (terms := batch.pick(task)) is None:
            return False
        fleet.deduct(terms.row, terms.claim)
        account.charge(task.shape, terms.price_micros)
        machine_id = fleet.machines[terms.row].id
        placed[task.id] = Placement(task.id, machine_id, terms.claim, terms.isolation, terms.price_micros)
        return True

    for task in sorted(holders, key=age_order):
        before = accounts[task.account_id].running_price_micros
        if place(task):
            state.favoured[task.account_id] = before
        elif accounts[task.account_id].allows(task.shape):
            reservations.hold(survey, task)
    reservations.reserve(survey, accounts, batches, (task for task in holders if task.id in state.task_ids))

    # Twice, because a CPU task that had to spare a card may find it taken by the end of the first round.
    for _ in range(2):
        ready = (task for batch in batches if batch.has_room for task in batch.tasks if task.id not in placed)
        for task in turns(accounts, (task for task in ready if accounts[task.account_id].allows(task.shape))):
            place(task)
    return Plan(list(placed.values()), _waiting(fleet, accounts, batches, placed))


def quote(fleet: Fleet, shape: Shape, now: datetime, limit: int) -> list[Quote]:
    """Best first. Machines where a CPU task would strand a GPU come last."""
    if not fleet:
        return []
    reservations.lapse(fleet, now)
    survey = Survey(fleet, now)
    ranking = survey.ranking(shape)
    rows = ranking.rows[ranking.best(max(limit, 0))]
    forecast = scoring.forecast(fleet, shape, rows, survey.now_s)
    quotes = []
    for position, row in enumerate(rows.tolist()):
        terms = survey.terms(shape, row)
        assert terms, "a ranked machine has room"
        left_s = fleet.columns.closes_at.item(terms.row) - survey.now_s
        cost = round(terms.price_micros * forecast.paid_s.item(position) / 3600)
        quotes.append(
            Quote(
                machine_id=fleet.machines[terms.row].id,
                claim=terms.claim,
                isolation=terms.isolation,
                price_micros=terms.price_micros,
                reliability=forecast.survival.item(position),
                time_left=timedelta(seconds=left_s) if left_s < math.inf else None,
                expected_cost_micros=cost if shape.duration else None,
            )
        )
    return quotes


def explain(fleet: Fleet, shape: Shape, now: datetime) -> dict[str, int]:
    """How many machines each requirement rules out for a new task of this shape."""
    if not fleet:
        return {"no_machines": 1}
    reservations.lapse(fleet, now)
    ranking = Survey(fleet, now).ranking(shape)
    return {**ranking.ruled_out, **({"kept_for_gpu": ranking.stranding} if ranking.stranding else {})}


def _batches(survey: Survey, queue: Sequence[QueuedTask]) -> tuple[list[Batch], dict[int, Batch]]:
    """The batches, and each by the `id` of its tasks' shapes: hashing a shape for every task is slow."""
    by_shape: dict[Shape, list[QueuedTask]] = {}
    by_id: dict[int, list[QueuedTask]] = {}
    for task in queue:
        if (tasks := by_id.get(id(task.shape))) is None:
            tasks = by_id[id(task.shape)] = by_shape.setdefault(task.shape, [])
        tasks.append(task)
    batches = {id(tasks): Batch(survey, shape, tasks) for shape, tasks in by_shape.items()}
    return list(batches.values()), {key: batches[id(tasks)] for key, tasks in by_id.items()}


def _waiting(
    fleet: Fleet, accounts: Accounts, batches: list[Batch], placed: Mapping[int, Placement]
) -> dict[int, Mapping[str, int]]:
    waiting: dict[int, Mapping[str, int]] = {}
    over_quota = {"quota": len(fleet)}
    for batch in batches:
        left = [task for task in batch.tasks if task.id not in placed] if placed else batch.tasks
        why = {
            account_id: batch.waiting() if accounts[account_id].allows(batch.shape) else over_quota
            for account_id in {task.account_id for task in left}
        }
        waiting.update({task.id: why[task.account_id] for task in left})
    return waiting
