"""One entry for the admin about each attempt that was stopped for abuse."""

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from rvp.protocol import api
from rvp.server.abuse.tables import abuse_cases
from rvp.server.accounts.tables import accounts
from rvp.server.jobs.tables import attempts
from rvp.server.paging import Paging, page_of
from rvp.server.platform import Transaction


async def open_case(tx: Transaction, attempt_id: str, kind: str, detail: str) -> None:
    case = insert(abuse_cases).values(attempt_id=attempt_id, kind=kind, detail=detail, at=tx.now)
    await tx.run(case.on_conflict_do_nothing())


async def list_cases(tx: Transaction, paging: Paging) -> api.Page[api.AbuseCase]:
    query = select(
        abuse_cases, attempts.c.job_id, attempts.c.number, attempts.c.machine_id, accounts.c.name
    ).select_from(abuse_cases.join(attempts).join(accounts, accounts.c.id == attempts.c.account_id))
    return await page_of(
        tx,
        query,
        abuse_cases.c.id,
        paging,
        lambda row: api.AbuseCase(
            id=row.id,
            at=row.at,
            kind=row.kind,
            detail=row.detail,
            job_id=row.job_id,
            attempt=row.number,
            machine_id=row.machine_id,
            renter=row.name,
        ),
    )
