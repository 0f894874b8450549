"""Holds and charges."""

from dataclasses import replace

from rvp.core import deadlines, funding, metering
from rvp.core.placement.fair_share import decayed
from tests.simulation.server.store import Transfer


def credit(server, account, amount):
    entries = {("outside", None): -amount, ("funds", account.id): amount}
    server.store.insert(Transfer("credit", account, entries))
    server.store.update(account, funds=account.funds + amount)


def purse(job):
    spent = job.charged + sum(attempt.hold for attempt in job.attempts)
    return funding.Purse(
        job.account.funds - job.account.held, None if job.budget is None else job.budget - spent
    )


def keep_funded(server):
    for attempt in server.store.live.values():
        if attempt.top_up_at and attempt.top_up_at <= server.time.now:
            _top_up(server, attempt)
        if attempt.lease.confirmed_ms - attempt.billed_ms >= metering.HOUR_MS:
            server.time.tell(attempt.job.id, "hour journalled", attempt.id)
            settle(server, attempt, final=False)


def _top_up(server, attempt):
    job, lease, price = attempt.job, attempt.lease, attempt.terms.price_micros
    funded_ms = metering.fund(
        price_per_hour=price,
        funded_ms=lease.funded_ms,
        confirmed_ms=lease.confirmed_ms,
        limit_ms=deadlines.funding_limit_ms(attempt.timeout_ms),
        spendable=purse(job).spendable,
        earlier_ms=job.billed_ms - attempt.billed_ms,
        increment=server.increment,
    )
    more = metering.cost_of(price, funded_ms) - metering.cost_of(price, lease.funded_ms)
    again = funding.next_top_up(
        server.time.now, funded_ms=funded_ms, confirmed_ms=lease.confirmed_ms, timeout_ms=attempt.timeout_ms
    )
    server.store.update(job.account, held=job.account.held + more)
    server.store.update(
        attempt, lease=replace(lease, funded_ms=funded_ms), hold=attempt.hold + more, top_up_at=again
    )
    if funded_ms > lease.funded_ms:
        server.time.tell(job.id, "topped up", f"{attempt.id} to {funded_ms} ms")
        server.wake_link(attempt.machine)


def settle(server, attempt, *, final):
    job, confirmed_ms = attempt.job, attempt.lease.confirmed_ms
    due = metering.settle(attempt.terms.price_micros, server.prices.fee_bp, attempt.billed_ms, confirmed_ms)
    entries = {
        ("funds", job.account.id): -due.charge,
        ("earnings", attempt.machine.id): due.earning,
        ("fees", None): due.fee,
    }
    server.store.insert(Transfer("usage", attempt, entries))
    released = attempt.hold if final else due.charge
    _debit(server, job, due.charge, confirmed_ms - attempt.billed_ms, released)
    server.store.update(attempt, hold=attempt.hold - released, billed_ms=confirmed_ms)


def round_job(server, job):
    if not (last := next((attempt for attempt in reversed(job.attempts) if attempt.billed_ms), None)):
        return
    full = metering.rounding_charge(last.terms.price_micros, last.billed_ms, job.billed_ms, server.increment)
    charge = min(full, purse(job).spendable)
    entries = {("funds", job.account.id): -charge, ("rounding", None): charge}
    server.store.insert(Transfer("rounding", job, entries))
    _debit(server, job, charge, server.increment.round_up(job.billed_ms) - job.billed_ms, 0)


def _debit(server, job, charge, run_ms, released):
    account, now = job.account, server.time.now
    usage = decayed(account.recent_usage, now - account.usage_at) + charge
    server.store.update(
        account, funds=account.funds - charge, held=account.held - released, recent_usage=usage, usage_at=now
    )
    server.store.update(job, charged=job.charged + charge, billed_ms=job.billed_ms + run_ms)
