"""It proposes from memory, and commits a moment later, when the world may have changed."""

from datetime import timedelta

from rvp.core import deadlines, funding, hours, metering, policy
from rvp.core.leases import Lease, Phase
from rvp.core.lifecycle import State
from rvp.core.placement import planner
from rvp.core.placement.facts import History, MachineFacts, QueuedTask, Standing
from rvp.core.placement.fair_share import decayed
from rvp.core.placement.fleet import Fleet
from rvp.core.units import to_ms
from tests.simulation.server import billing, jobs
from tests.simulation.server.store import Attempt

RETRY = timedelta(seconds=2)


class Scheduler:
    def __init__(self, server):
        self._server, self._store, self._time = server, server.store, server.time
        self._fleet = Fleet(server.prices)
        self._filed = {}
        self._committing = False

    def propose(self):
        now = self._time.now
        ready = [
            job for job in self._store.jobs.values() if job.state is State.QUEUED and job.not_before <= now
        ]
        if self._committing or not ready:
            return
        for machine in self._store.machines.values():
            if not (facts := self._facts(machine)):
                self._fleet.remove(machine.id)
            elif facts != self._filed.get(machine.id):
                self._fleet.upsert(facts)
            self._filed[machine.id] = facts
        queue = [QueuedTask(job.number, job.account.id, job.shape, job.queued_at, job.avoid) for job in ready]
        standings = {key: self._standing(account) for key, account in self._store.accounts.items()}
        if proposals := planner.plan(self._fleet, queue, standings, now).placements:
            self._committing = True
            self._server.after(self._time.between(1, 200), self._commit, proposals)

    def _facts(self, machine):
        resting_until, record = machine.conduct.resting_until, machine.attendance
        if not machine.link_id or machine.leaving or (resting_until and self._time.now < resting_until):
            return None
        used = sum((attempt.terms.claim for attempt in self._store.live_on(machine)), policy.Claim())
        offer, history = (
            policy.offer_of(machine.hardware, machine.policy),
            History(record.online_s, record.losses),
        )
        return MachineFacts(machine.id, offer, machine.policy, used, record.online_since, history)

    def _standing(self, account):
        running = [
            each.terms.price_micros for each in self._store.live.values() if each.job.account is account
        ]
        return Standing(decayed(account.recent_usage, self._time.now - account.usage_at), sum(running))

    def _commit(self, proposals):
        self._committing = False
        for terms in proposals:
            self._filed.pop(terms.machine_id, None)  # Planning took the claim out of the fleet.
            job, machine = self._store.jobs[f"job_{terms.task_id}"], self._store.machines[terms.machine_id]
            facts = self._facts(machine)
            if (
                job.state is State.QUEUED
                and facts
                and hours.working_hours(machine.policy, self._time.now).open
                and facts.offer.covers([facts.used, terms.claim])
                and facts.offer.permits(terms.isolation, job.spec.network)
            ):
                self._place(job, machine, terms)

    def _place(self, job, machine, terms):
        server, store, now, price = self._server, self._store, self._time.now, terms.price_micros
        timeout_ms, purse = to_ms(job.spec.timeout) - job.run_ms, billing.purse(job)
        store.update(job, last_price=price)
        money = {"price_per_hour": price, "earlier_ms": job.billed_ms, "increment": server.increment}
        limit_ms = deadlines.funding_limit_ms(timeout_ms)
        funded_ms = metering.fund(
            funded_ms=0, confirmed_ms=0, limit_ms=limit_ms, spendable=purse.spendable, **money
        )
        if not funded_ms:
            if reason := funding.reason_never_funded(
                funding.Purse(job.account.funds, purse.budget_left), **money
            ):
                jobs.stop_job(server, job, reason)
            else:
                self._time.seen["short of funds"] += 1
                store.update(job, not_before=now + RETRY)
            return
        attempt = Attempt(
            id=f"att_{job.number}_{len(job.attempts) + 1}",
            job=job,
            machine=machine,
            terms=terms,
            lease=Lease(Phase.ASSIGNED, now, now, now, 0, funded_ms, grace=job.spec.retry.grace),
            timeout_ms=timeout_ms,
            hold=metering.cost_of(price, funded_ms),
            top_up_at=funding.next_top_up(now, funded_ms=funded_ms, confirmed_ms=0, timeout_ms=timeout_ms),
        )
        store.insert(attempt, store.attempts, store.live)
        store.update(job.account, held=job.account.held + attempt.hold)
        store.update(job, state=State.STARTING, attempts=(*job.attempts, attempt))
        self._time.tell(
            job.id, "placed", f"{attempt.id} on {machine.id} at {price}, funded for {funded_ms} ms"
        )
        server.wake_link(machine)
