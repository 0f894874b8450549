"""One server process: its timers, and what it forgets when it is killed."""

from dataclasses import replace

from tests.simulation.server import billing, jobs
from tests.simulation.server.gateway import Session
from tests.simulation.server.scheduler import Scheduler
from tests.simulation.server.sweeper import Sweeper
from tests.simulation.timeline import SECOND


class Server:
    def __init__(self, time, store, prices, increment):
        self.time, self.store, self.prices, self.increment = time, store, prices, increment
        self.alive, self.resumed_ms = True, -SECOND
        self.heard = {}  # The heartbeats that are not yet stored, by attempt.
        self._departures = []
        self._sessions = []
        self._backlog = None  # While it is stalled: all that came due.
        for machine in store.machines.values():
            if machine.link_id:
                store.update(machine, link_id=None, excused=True)
        self._scheduler = Scheduler(self)
        for every_ms, action in (
            (SECOND // 2, Sweeper(self).expire_leases),
            (SECOND, self.flush),
            (SECOND, lambda: billing.keep_funded(self)),
            (5 * SECOND, self._scheduler.propose),
        ):
            self.after(time.between(1, 50), self._repeat, every_ms, action)

    @property
    def running(self):
        return self.alive and self._backlog is None

    def after(self, delay_ms, action, *args):
        self.time.after(delay_ms, self.when_running, action, *args)

    def when_running(self, action, *args):
        if self.running:
            action(*args)
        elif self.alive:
            self._backlog.append((action, args))

    def _repeat(self, every_ms, action):
        action()
        self.after(every_ms + self.time.random.randrange(10), self._repeat, every_ms, action)

    def kill(self):
        self.alive = False
        for session in self._sessions:
            session.close()

    def stall(self):
        self._backlog = []

    def resume(self):
        backlog, self._backlog, self.resumed_ms = self._backlog, None, self.time.now_ms
        for action, args in backlog:
            self.after(0, action, *args)

    def accept(self, link, hello):
        self._sessions.append(Session(self, link, self.store.machines[hello.machine_id]))
        return self._sessions[-1]

    def departed(self, session):
        self._sessions = [other for other in self._sessions if other is not session]
        self._departures.append(session)
        self.after(self.time.between(1, 20), self.flush)

    def flush(self):
        for attempt, (status, at) in self.heard.items():
            jobs.confirm(self, attempt, status, at)
        for session in self._departures:
            session.record_departure()
        self.heard, self._departures = {}, []

    def wake_link(self, machine):
        self.after(self.time.between(1, 20), self._push, machine)

    def _push(self, machine):
        for session in self._sessions:
            if session.machine is machine:
                session.push()

    def wake_scheduler(self):
        self.after(self.time.between(1, 20), self._scheduler.propose)

    def save_checkpoint(self, attempt_id, run_ms, work_ms):
        if attempt := self.store.live.get(attempt_id):
            lease = attempt.lease
            saved_ms = max(min(run_ms, lease.funded_ms), lease.saved_ms)
            self.store.update(attempt, lease=replace(lease, saved_ms=saved_ms))
            self.store.update(attempt.job, saved_work_ms=work_ms)
            self.time.seen["checkpoint saved"] += 1
