"""What an owner does to a machine: set its rules, pause it, remove it."""

from collections.abc import Callable

import msgspec
from sqlalchemy import update

from rvp.core.hardware import Hardware
from rvp.core.hours import working_hours
from rvp.core.policy import Policy, offer_of, unwelcome
from rvp.server.infra.bus import FLEET, machine_topic
from rvp.server.infra.schema import among
from rvp.server.jobs.stopping import evict
from rvp.server.jobs.tables import attempts
from rvp.server.machines.records import hardware_of, live_attempts_on, lock_machines, policy_of, tenants_of
from rvp.server.machines.tables import machines
from rvp.server.machines.views import no_such_machine, visible_to
from rvp.server.platform import Record, Transaction


async def _lock(tx: Transaction, account_id: str | None, machine_id: str) -> Record:
    if not (found := await lock_machines(tx, (machines.c.id == machine_id) & visible_to(account_id))):
        raise no_such_machine(machine_id)
    tx.hint(FLEET, machine_id)
    tx.hint(machine_topic(machine_id))
    return found[0]


async def evict_unwelcome(tx: Transaction, machine_id: str, hardware: Hardware, policy: Policy) -> None:
    """Needs the machine to be locked."""
    tenants = tenants_of((await live_attempts_on(tx, [machine_id]))[machine_id])
    leaving = (
        unwelcome(offer_of(hardware, policy), tenants) if working_hours(policy, tx.now).open else tenants
    )
    if leaving:
        await evict(tx, among(attempts.c.id, leaving))


async def change_rules(
    tx: Transaction, account_id: str, machine_id: str, change: Callable[[Policy], Policy]
) -> None:
    machine = await _lock(tx, account_id, machine_id)
    policy = change(policy_of(machine))
    await tx.run(
        update(machines).where(machines.c.id == machine_id).values(policy=msgspec.to_builtins(policy))
    )
    if machine.hardware:
        await evict_unwelcome(tx, machine_id, hardware_of(machine), policy)


async def revoke(tx: Transaction, account_id: str | None, machine_id: str) -> None:
    """Its key stops working at once, and its attempts end as lost. None stands for an admin."""
    await _lock(tx, account_id, machine_id)
    await tx.run(update(machines).where(machines.c.id == machine_id).values(revoked_at=tx.now, link_id=None))
