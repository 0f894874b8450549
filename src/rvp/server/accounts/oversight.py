"""What an admin does to a user: roles, quotas and blocking."""

from sqlalchemy import delete, update

from rvp.core.kinds import Role
from rvp.core.lifecycle import Reason
from rvp.protocol import api
from rvp.protocol.requests import UserChange
from rvp.server.accounts.tables import accounts, tokens, users
from rvp.server.accounts.tokens import Caller
from rvp.server.accounts.users import existing_user, show_user
from rvp.server.billing.ledger import lock_balances
from rvp.server.infra.bus import FLEET, QUEUE
from rvp.server.jobs.stopping import evict, renters_of, stop_jobs
from rvp.server.jobs.tables import attempts, jobs
from rvp.server.machines.records import lock_machines
from rvp.server.machines.tables import machines
from rvp.server.platform import Transaction
from rvp.server.refusals import Conflict


async def change_user(tx: Transaction, admin: Caller, email: str, change: UserChange) -> api.User:
    user = await existing_user(tx, email)
    demoted = change.roles is not None and Role.ADMIN not in change.roles
    if user.id == admin.user_id and (change.blocked or demoted):
        raise Conflict("you cannot block or demote yourself; ask another admin")
    hosted = attempts.c.provider_id == user.account_id
    if change.blocked is not None:
        for machine in await lock_machines(tx, machines.c.account_id == user.account_id):
            tx.hint(FLEET, machine.id)
    await lock_balances(tx, {user.account_id, *(await renters_of(tx, hosted) if change.blocked else ())})
    if change.roles is not None:
        await tx.run(update(users).where(users.c.id == user.id).values(roles=sorted(set(change.roles))))
    account = update(accounts).where(accounts.c.id == user.account_id)
    millicores = None if change.quota_cpus is None else round(change.quota_cpus * 1000)
    quotas = {
        "quota_jobs": change.quota_jobs,
        "quota_millicores": millicores,
        "quota_gpus": change.quota_gpus,
    }
    if given := {column: value for column, value in quotas.items() if value is not None}:
        await tx.run(account.values(given))
        tx.hint(QUEUE)
    if change.blocked is not None:
        await tx.run(account.values(blocked_at=tx.now if change.blocked else None))
    if change.blocked:
        await tx.run(delete(tokens).where(tokens.c.user_id == user.id))
        await stop_jobs(
            tx, [user.account_id], jobs.c.id.is_not(None), Reason.ABUSE, "an admin blocked the account"
        )
        await evict(tx, hosted)
    return await show_user(tx, email)
