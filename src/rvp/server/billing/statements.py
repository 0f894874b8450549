"""What an account has, and what it has earned."""

from sqlalchemy import select

from rvp.core import metering
from rvp.core.money import from_micros
from rvp.protocol import api
from rvp.server.billing.ledger import Book
from rvp.server.billing.tables import balances, entries
from rvp.server.infra.schema import total
from rvp.server.jobs.tables import attempts, is_live
from rvp.server.platform import Transaction


async def _unsettled(tx: Transaction, party: str, account_id: str) -> list[metering.Settlement]:
    """Confirmed use that the journal has not caught up with."""
    meters = select(attempts.c.price, attempts.c.fee_bp, attempts.c.billed_ms, attempts.c.confirmed_ms)
    return [
        metering.settle(*row) for row in await tx.all(meters.where(is_live, attempts.c[party] == account_id))
    ]


async def balance_of(tx: Transaction, account_id: str) -> api.Balance:
    row = await tx.one(select(balances).where(balances.c.account_id == account_id))
    spent = sum(due.charge for due in await _unsettled(tx, "account_id", account_id))
    return api.Balance(
        currency=tx.settings.currency,
        available=from_micros(row.funds - row.held),
        held=from_micros(row.held - spent),
    )


async def earnings_of(tx: Transaction, account_id: str) -> api.Earnings:
    earned = select(total(entries.c.amount)).where(
        entries.c.account_id == account_id, entries.c.book == Book.EARNINGS
    )
    journalled = await tx.value(earned)
    payable = await tx.value(earned.where(entries.c.created_at <= tx.now - tx.settings.holding_period))
    accruing = sum(due.earning for due in await _unsettled(tx, "provider_id", account_id))
    return api.Earnings(
        currency=tx.settings.currency,
        total=from_micros(journalled + accruing),
        pending=from_micros(journalled + accruing - payable),
        payable=from_micros(payable),
        next_payout_at=None,
    )
