"""Machines as their owner, or an admin, sees them."""

from datetime import datetime

from sqlalchemy import ColumnElement, func, select

from rvp.core.policy_rules import describe_policy
from rvp.core.reliability import survival
from rvp.protocol import api
from rvp.server.jobs.tables import attempts, is_live
from rvp.server.machines.records import MACHINES, history_of, policy_of, state_of
from rvp.server.machines.tables import machines
from rvp.server.paging import Paging, page_of
from rvp.server.platform import Record, Transaction
from rvp.server.refusals import NotFound

_RUNNING = select(func.count()).where(attempts.c.machine_id == machines.c.id, is_live).scalar_subquery()
_MACHINES = MACHINES.add_columns(_RUNNING.label("running"))


def visible_to(account_id: str | None) -> ColumnElement[bool]:
    """None stands for an admin."""
    present = machines.c.revoked_at.is_(None)
    return present if account_id is None else present & (machines.c.account_id == account_id)


def no_such_machine(machine_id: str) -> NotFound:
    return NotFound(f"you have no machine {machine_id}; see `rvp machine ls`")


def _view(row: Record, now: datetime) -> api.Machine:
    state, detail = state_of(row, now)
    uptime_s = (now - row.online_since).total_seconds() if row.link_id else 0
    return api.Machine(
        id=row.id,
        name=row.name or row.id,
        state=state,
        detail=detail,
        hardware=row.hardware,
        policy=dict(describe_policy(policy_of(row))),
        telemetry=row.telemetry,
        reliability=round(survival(history_of(row), uptime_s, 3600), 3),
        running=row.running,
        agent_version=row.agent_version,
        last_seen_at=row.last_seen_at,
        created_at=row.created_at,
    )


async def show_machine(tx: Transaction, account_id: str, machine_id: str) -> api.Machine:
    if row := await tx.first(_MACHINES.where(machines.c.id == machine_id, visible_to(account_id))):
        return _view(row, tx.now)
    raise no_such_machine(machine_id)


async def list_machines(tx: Transaction, account_id: str | None, paging: Paging) -> api.Page[api.Machine]:
    query = _MACHINES.where(visible_to(account_id))
    return await page_of(tx, query, machines.c.seq, paging, lambda row: _view(row, tx.now))
