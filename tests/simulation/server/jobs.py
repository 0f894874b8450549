"""Jobs and attempts: their progress, their stops and their ends."""

from dataclasses import replace

from rvp.core import conduct, funding, leases, lifecycle
from rvp.core.leases import Phase
from rvp.core.lifecycle import Fault, Reason, State
from rvp.core.money import to_micros
from rvp.core.placement.shapes import shape_of
from rvp.core.units import to_ms
from rvp.protocol.link import AttemptStatus
from tests.simulation.server import billing
from tests.simulation.server.store import Job


def submit(server, account, spec):
    store, now, number = server.store, server.time.now, len(server.store.jobs)
    budget = None if spec.budget is None else to_micros(spec.budget)
    server.wake_scheduler()
    job = Job(f"job_{number}", number, account, spec, shape_of(spec, {}), budget, now, now)
    return store.insert(job, store.jobs)


def confirm(server, attempt, status, at):
    if not attempt.reason:
        server.store.update(attempt, lease=leases.confirm(attempt.lease, status.phase, status.run_ms, at))
        if attempt.lease.phase is Phase.RUNNING:
            server.store.update(attempt.job, state=State.RUNNING)


def ask_to_stop(server, attempt, reason):
    if not attempt.reason and not attempt.stop_reason:
        now = server.time.now
        lease = replace(attempt.lease, stop_at=now, funded_ms=leases.funded_after_stop(attempt.lease, now))
        server.store.update(attempt, lease=lease, stop_reason=reason, top_up_at=None)
        server.time.tell(attempt.job.id, "told to stop", f"{attempt.id}, {reason}")
        server.wake_link(attempt.machine)


def stop_job(server, job, reason):
    if job.reason or job.stop_reason:
        return
    server.store.update(job, stop_reason=reason)
    if job.state is State.QUEUED:
        _conclude(server, job, lifecycle.stopped_state(reason), reason)
    else:
        ask_to_stop(server, job.attempts[-1], reason)


def end_as_reported(server, attempt, status):
    if attempt.reason:
        return
    confirm(server, attempt, status, server.time.now)
    reason = lifecycle.accepted_reason(status.reason, status.exit_code, asked=attempt.stop_reason)
    if reason is Reason.FUNDS_EXHAUSTED:
        missed = funding.missed_top_up(funded_ms=attempt.lease.funded_ms, run_ms=status.run_ms)
        reason = (
            attempt.stop_reason
            or (missed and Reason.EVICTED)
            or funding.reason_out_of_funds(
                billing.purse(attempt.job),
                price_per_hour=attempt.terms.price_micros,
                funded_ms=attempt.lease.funded_ms,
                increment=server.increment,
            )
        )
    _end(server, attempt, reason, status)


def end_unreported(server, attempt, reason):
    if not attempt.reason:
        _end(server, attempt, reason, AttemptStatus(attempt.id, Phase.ENDED, transient=True))


def _end(server, attempt, reason, status):
    store, job, confirmed_ms = server.store, attempt.job, attempt.lease.confirmed_ms
    billing.settle(server, attempt, final=True)
    store.update(attempt, reason=reason, exit_code=status.exit_code, reported=status.reason is not None)
    del store.live[attempt.id]
    server.time.tell(
        job.id, f"attempt {reason}", f"{attempt.id}, code {status.exit_code}, {confirmed_ms} ms confirmed"
    )
    outcome = lifecycle.after_attempt(
        reason,
        status.exit_code,
        failures=job.failures,
        max_attempts=job.spec.retry.attempts,
        on_error=job.spec.retry.on_error,
        job_stopped_for=job.stop_reason,
        transient=status.transient,
        time_left=to_ms(job.spec.timeout) > job.run_ms + confirmed_ms,
    )
    _judge_machines(server, attempt, succeeded=outcome.state is State.SUCCEEDED)
    store.update(
        job,
        state=outcome.state,
        failures=outcome.failures,
        run_ms=job.run_ms + confirmed_ms,
        not_before=server.time.now + outcome.delay,
        avoid=job.avoid | {attempt.machine.id} if outcome.avoid_machine else job.avoid,
    )
    if outcome.reason:
        _conclude(server, job, outcome.state, outcome.reason)
    server.wake_scheduler()
    server.wake_link(attempt.machine)


def _judge_machines(server, attempt, *, succeeded):
    store, now, machine, lease = server.store, server.time.now, attempt.machine, attempt.lease
    refused = attempt.reason is Reason.EVICTED and not lease.stop_at and not lease.confirmed_ms
    after = conduct.after_ending(
        machine.conduct,
        attempt.reason,
        succeeded=succeeded,
        refused=refused,
        placed_at=lease.placed_at,
        now=now,
    )
    if after != machine.conduct and after.faults_in_a_row >= conduct.FAULTS_BEFORE_REST:
        server.time.tell(machine.id, "set aside", f"for {after.resting_until - now}")
    store.update(machine, conduct=after)
    for other in sorted(attempt.job.avoid - {machine.id}) if succeeded else ():
        suspect = store.machines[other]
        store.update(suspect, conduct=conduct.after_success_elsewhere(suspect.conduct, now))


def _conclude(server, job, state, reason):
    if lifecycle.fault_of(reason) is Fault.RENTER:
        billing.round_job(server, job)
    server.store.update(job, state=state, reason=reason)
    server.time.tell(job.id, f"job {state}, {reason}", f"charged {job.charged}")
