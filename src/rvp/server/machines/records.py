"""Reading machine rows as the values that the rules take."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

import msgspec
from sqlalchemy import ColumnElement, select

from rvp.core.conduct import Conduct
from rvp.core.hardware import Hardware
from rvp.core.hours import working_hours
from rvp.core.kinds import Isolation, Network
from rvp.core.placement.facts import History
from rvp.core.policy import Policy, Tenant, offer_of
from rvp.server.accounts.tables import accounts
from rvp.server.infra.schema import among
from rvp.server.jobs.records import claim_of
from rvp.server.jobs.tables import attempts, is_live
from rvp.server.machines.tables import machines
from rvp.server.platform import Record, Transaction

MACHINES = select(machines, accounts.c.blocked_at).join_from(machines, accounts)


def policy_of(machine: Record) -> Policy:
    return msgspec.convert(machine.policy, Policy)


def hardware_of(machine: Record) -> Hardware:
    return msgspec.convert(machine.hardware, Hardware)


def conduct_of(machine: Record) -> Conduct:
    return Conduct(machine.faults_in_a_row, machine.faulted_at, machine.resting_until)


def history_of(machine: Record) -> History:
    return History(machine.online_s, machine.losses)


def state_of(machine: Record, now: datetime) -> tuple[str, str | None]:
    """Its state, and why it takes no jobs unless that is `online`. The row is one of `MACHINES`."""
    if machine.revoked_at or machine.blocked_at:
        return "blocked", "it was removed" if machine.revoked_at else "its owner's account is blocked"
    if not machine.public_key:
        return "offline", "it has not joined yet; run the line from `rvp machine add` on the PC"
    if not machine.link_id or machine.leaving:
        return "offline", "its agent is not connected; start `rvp agent run` on the PC"
    policy, hardware = policy_of(machine), hardware_of(machine)
    if policy.paused:
        return "paused", "its owner paused it; see `rvp machine resume`"
    if not working_hours(policy, now).open:
        return "off_schedule", f"its schedule is {policy.schedule} ({policy.timezone})"
    if not offer_of(hardware, policy).tiers:
        return "unfit", "it cannot isolate jobs as its rules ask; run `rvp agent doctor`. " + " ".join(
            hardware.problems
        )
    if machine.resting_until and now < machine.resting_until:
        return (
            "resting",
            f"jobs failed on it; it is set aside until {machine.resting_until:%Y-%m-%d %H:%M:%S} UTC",
        )
    return "online", None


async def lock_machines(tx: Transaction, which: ColumnElement[bool]) -> list[Record]:
    return await tx.all(
        MACHINES.where(which).order_by(machines.c.id).with_for_update(of=machines, key_share=True)
    )


async def live_attempts_on(
    tx: Transaction, machine_ids: Iterable[str] | None
) -> defaultdict[str, list[Record]]:
    """By machine, oldest first. None asks for every machine."""
    query = select(attempts).where(is_live).order_by(attempts.c.seq)
    found = defaultdict(list)
    for attempt in await tx.all(
        query if machine_ids is None else query.where(among(attempts.c.machine_id, machine_ids))
    ):
        found[attempt.machine_id].append(attempt)
    return found


def tenants_of(live: Iterable[Record]) -> dict[str, Tenant]:
    """Leaves out the attempts that have been told to stop."""
    return {
        attempt.id: Tenant(claim_of(attempt), Isolation(attempt.isolation), Network(attempt.network))
        for attempt in live
        if not attempt.stop_at
    }
