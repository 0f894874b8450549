"""Ends the attempts whose leases have expired, unless the silence looks like the platform's own fault."""

from rvp.core import leases
from rvp.core.leases import JUST_SILENT, RETURN_TIME, Brake
from tests.simulation.server import jobs


class Sweeper:
    def __init__(self, server):
        self._server, self._store, self._time = server, server.store, server.time
        self._swept_at = self._trouble_began = self._time.now
        self._brake = Brake(self._swept_at)

    def expire_leases(self):
        now = self._time.now
        if now - self._swept_at > leases.OUTAGE:
            self._engage(Brake(now), self._swept_at, "brake after a stall")
        self._swept_at = now
        if self._is_mass_failure(now):
            self._engage(Brake(self._brake.since, now), now - JUST_SILENT[1], "brake on mass failure")
        if now - self._brake.latest < RETURN_TIME:
            self._excuse_absent(self._trouble_began - JUST_SILENT[1], self._brake.latest)
        for attempt in list(self._store.live.values()):
            online = bool(attempt.machine.link_id)
            if reason := leases.expiry(attempt.lease, now, online=online, brake=self._brake):
                self._time.tell(attempt.job.id, "lease expired" + " on a linked machine" * online, attempt.id)
                jobs.end_unreported(self._server, attempt, reason)

    def _engage(self, brake, began, kind):
        now = self._time.now
        if now - self._brake.latest > leases.OUTAGE:
            self._time.tell("platform", kind)
        if now - self._brake.latest > RETURN_TIME:
            self._trouble_began = began
        self._brake = brake

    def _is_mass_failure(self, now):
        newest, oldest = now - JUST_SILENT[0], now - JUST_SILENT[1]
        heard = {}
        for attempt in self._store.live.values():
            heard[attempt.machine] = max(
                attempt.lease.heard_at, heard.get(attempt.machine, attempt.lease.heard_at)
            )
        answering, silent = (
            sum(at > newest for at in heard.values()),
            sum(oldest <= at <= newest for at in heard.values()),
        )
        away = [machine for machine in self._store.machines.values() if not machine.link_id]
        lost = sum(
            not machine.leaving and machine.last_seen_at > oldest - JUST_SILENT[1]
            for machine in away
            if machine.last_seen_at
        )
        return leases.is_mass_failure(online=answering, just_lost=silent) or leases.is_mass_failure(
            online=len(self._store.machines) - len(away), just_lost=lost
        )

    def _excuse_absent(self, began, ended):
        for machine in self._store.machines.values():
            if not machine.link_id and machine.last_seen_at and began <= machine.last_seen_at <= ended:
                self._store.update(machine, excused=True)
