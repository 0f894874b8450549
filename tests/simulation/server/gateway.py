"""One agent's link, and its machine's comings and goings."""

from rvp.core import attendance, hours, leases, policy
from rvp.core.leases import Phase
from rvp.core.lifecycle import Reason
from rvp.core.units import to_ms
from rvp.protocol.link import Assignment, Desired, Order, Signed, Welcome, encode
from tests.simulation.server import jobs
from tests.simulation.timeline import SECOND

RECHECK_MS = 30 * SECOND
TELEMETRY_EVERY_MS = 30 * SECOND
SILENCE_MS = {busy: to_ms(leases.silence_limit(busy=busy)) for busy in (False, True)}


class Session:
    def __init__(self, server, link, machine):
        self.id, self.machine, self.closed = server.time.steps, machine, False
        self.seen_at, self.leaving = server.time.now, False
        self._server, self._link, self._time = server, link, server.time
        self._phases = {}  # Of the machine's live attempts, as of the last push.
        self._pushed_ms = self._recorded_ms = self._time.now_ms
        self._silent_at_ms = self._look_at_ms = None
        self._connect()
        link.to_agent(Welcome("192.0.2.1", ""))
        self._expect(busy=False)

    def _connect(self):
        server, machine, now = self._server, self.machine, self._time.now
        record = machine.attendance or attendance.Attendance(now)
        if machine.last_seen_at and not machine.link_id:
            record = attendance.after_absence(
                record, machine.last_seen_at, now, excused=machine.excused, gave_notice=machine.leaving
            )
        server.store.update(
            machine, attendance=record, link_id=self.id, last_seen_at=now, leaving=False, excused=False
        )
        self._time.tell(machine.id, "connected")
        evict_unwelcome(server, machine)

    def close(self):
        if not self.closed:
            self.closed = True
            self._link.to_agent(None)
            self._server.departed(self)

    def record_departure(self):
        machine, now = self.machine, self._time.now
        if machine.link_id == self.id:
            gave_notice = self.leaving or not hours.working_hours(machine.policy, now).open
            excused = gave_notice or attendance.noticed_late(self.seen_at, now)
            self._server.store.update(
                machine, link_id=None, last_seen_at=self.seen_at, leaving=gave_notice, excused=excused
            )
            self._time.tell(machine.id, "out of the pool")

    def _expect(self, *, busy):
        self._silent_at_ms = self._time.now_ms + SILENCE_MS[busy]
        if self._look_at_ms is None or self._silent_at_ms < self._look_at_ms:
            self._look(self._look_at_ms)

    def _look(self, planned_ms):
        if self.closed or planned_ms != self._look_at_ms:
            return
        if self._time.now_ms >= self._silent_at_ms:
            self.close()
        else:
            self._look_at_ms = self._silent_at_ms
            self._server.after(self._look_at_ms - self._time.now_ms, self._look, self._look_at_ms)

    def push(self):
        if self.closed or self.machine.link_id != self.id:
            self.close()
            return
        live = self._server.store.live_on(self.machine)
        if live and not self._phases:
            self._expect(busy=True)
        self._phases = {attempt: attempt.lease.phase for attempt in live}
        self._pushed_ms = self._time.now_ms
        self._link.to_agent(Desired([_order(attempt) for attempt in live], self.machine.policy))

    def take(self, report):
        server, time = self._server, self._time
        if time.now_ms >= self._silent_at_ms:  # After a stall, the timeout fires before the socket is read.
            self.close()
        if (self._phases or report.attempts) and time.now_ms - self._pushed_ms > RECHECK_MS:
            self.push()
        if self.closed:
            return
        self._expect(busy=bool(report.attempts))
        news = report.leaving != self.leaving or time.now_ms - self._recorded_ms >= TELEMETRY_EVERY_MS
        self.seen_at, self.leaving = time.now, report.leaving
        if news and self.machine.link_id == self.id:
            self._recorded_ms = time.now_ms
            server.store.update(self.machine, last_seen_at=time.now, leaving=report.leaving)
        statuses = {status.id: status for status in report.attempts}
        for attempt, known in list(self._phases.items()):
            if not (status := statuses.get(attempt.id)):
                if leases.is_abandoned(known):
                    time.tell(attempt.job.id, "missing from a report", attempt.id)
                    jobs.end_unreported(server, attempt, Reason.HOST_LOST)
                    del self._phases[attempt]
            elif status.phase.follows(known):
                self._phases[attempt] = status.phase
                if status.phase is Phase.ENDED:
                    jobs.end_as_reported(server, attempt, status)
                else:
                    jobs.confirm(server, attempt, status, time.now)
            else:
                server.heard[attempt] = status, time.now


def evict_unwelcome(server, machine):
    tenants = {
        attempt.id: policy.Tenant(attempt.terms.claim, attempt.terms.isolation, attempt.job.spec.network)
        for attempt in server.store.live_on(machine)
        if not attempt.stop_reason
    }
    if hours.working_hours(machine.policy, server.time.now).open:
        tenants = policy.unwelcome(policy.offer_of(machine.hardware, machine.policy), tenants)
    for key in tenants:
        jobs.ask_to_stop(server, server.store.live[key], Reason.EVICTED)
    server.wake_link(machine)
    server.wake_scheduler()


def _order(attempt):
    job, signed = attempt.job, None
    if attempt.lease.phase is Phase.ASSIGNED:
        assignment = Assignment(
            id=attempt.id,
            machine_id=attempt.machine.id,
            job_id=job.id,
            account_id=job.account.id,
            task_index=0,
            number=len(job.attempts),
            token="",
            image=job.spec.image,
            image_key=job.spec.image,
            pushed_digest=None,
            entrypoint=None,
            command=None,
            env={},
            workdir=None,
            user=None,
            claim=attempt.terms.claim,
            shm_bytes=None,
            log_bytes=0,
            isolation=attempt.terms.isolation,
            network=job.spec.network,
            timeout_ms=attempt.timeout_ms,
            has_checkpoint=job.saved_work_ms > 0,
        )
        signed = Signed(encode(assignment), b"")
    return Order(attempt.id, attempt.lease.funded_ms, attempt.stop_reason, signed)
