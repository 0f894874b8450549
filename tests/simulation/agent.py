"""The agent without asyncio or sandboxes. It follows `rvp.agent`: its link, machine and attempt."""

from dataclasses import dataclass

from msgspec import structs

from rvp.core import deadlines, hours, leases, lifecycle, policy
from rvp.core.leases import Phase
from rvp.core.lifecycle import Reason
from rvp.core.units import to_ms
from rvp.protocol import link
from rvp.protocol.link import Assignment, AttemptStatus, Desired, Hello, Report, Telemetry, Welcome
from tests.simulation.network import Link
from tests.simulation.timeline import MINUTE, SECOND
from tests.simulation.truth import Container

FIRST_BACKOFF_MS = 500
HANDSHAKE_MS = 20 * SECOND
RULES_EVERY_MS = 10 * SECOND
BUSY_MS, IDLE_MS = to_ms(leases.BUSY_HEARTBEAT), to_ms(leases.IDLE_HEARTBEAT)


@dataclass
class Entry:
    assignment: Assignment
    funded_ms: int
    pulled_at_ms: int
    container: Container | None = None
    stop: Reason | None = None
    warned_ms: int = 0
    saved_ms: int = 0
    handed_in_at_ms: int | None = None
    result: AttemptStatus | None = None
    clung_to: bool = False  # A dishonest agent never admits that this one has ended.


class Agent:
    """Its timers run on the PC's monotonic clock."""

    def __init__(self, pc):
        self.pc, self._world, self._time = pc, pc.world, pc.time
        self._alive, self._leaving = True, False
        self._unread = []
        self._link, self._welcomed = None, False
        self._backoff_ms = FIRST_BACKOFF_MS
        self._link_due_ms = self._rules_due_ms = 0  # The link is due to be dialled, given up or reported on.
        self._alarm = 0
        self._act()

    def when_running(self, action, *args):
        if self._alive and self.pc.suspended:
            self._unread.append((action, args))
        elif self._alive:
            action(*args)

    def resume(self):
        unread, self._unread = self._unread, []
        for action, args in unread:
            self.when_running(action, *args)
        self.when_running(self._act)

    def die(self, *, closing_link):
        self._alive = False
        if self._link and closing_link:
            self._link.to_server(None)

    def leave(self):
        self._leaving, self._rules_due_ms = True, 0
        self._report_soon()
        self._act()

    def link_broke(self, broken):
        if broken is self._link:
            self._link, self._welcomed = None, False
            self._link_due_ms = self.pc.monotonic_ms() + self._time.random.randint(1, self._backoff_ms)
            self._backoff_ms = min(2 * self._backoff_ms, to_ms(leases.MAX_RECONNECT_DELAY))

    def receive(self, source, message):
        if source is not self._link:
            return
        match message:
            case None:
                self.link_broke(source)
            case Welcome():
                self._welcomed, self._backoff_ms = True, FIRST_BACKOFF_MS
                self._report_soon()
            case Desired():
                self._obey(message)
        self._act()

    def _obey(self, desired):
        pc, journal = self.pc, self.pc.journal
        pc.policy, self._rules_due_ms = desired.policy, 0
        self._world.invariants.watch(pc)
        wanted = {order.id for order in desired.orders}
        for unwanted in [key for key in journal if key not in wanted]:
            entry = journal.pop(unwanted)
            if entry.container and entry.container.running:
                self._time.tell(entry.assignment.job_id, "replaced attempt killed", unwanted)
                entry.container.sigkill()
        for order in desired.orders:
            if order.id not in journal and order.assignment:
                pulled_at_ms = pc.monotonic_ms() + self._time.between(100, 30 * SECOND)
                assignment = link.decode(order.assignment.payload, type=Assignment)
                journal[order.id] = Entry(assignment, order.funded_ms, pulled_at_ms, clung_to=pc.clings)
                self._report_soon()
            if entry := journal.get(order.id):
                entry.funded_ms = order.funded_ms
                if order.stop:
                    self._stop(entry, order.stop)

    def _act(self):
        """Does all that is due, and sets an alarm for the next thing."""
        now_ms = self.pc.monotonic_ms()
        if now_ms >= self._rules_due_ms:
            self._apply_rules()
        waits = [self._advance(entry, now_ms) for entry in self.pc.journal.values() if not entry.result]
        if now_ms >= self._link_due_ms:
            self._use_link(now_ms)
        self._alarm += 1
        wait_ms = min(self._link_due_ms - now_ms, self._rules_due_ms - now_ms, *filter(None, waits))
        self._time.after(wait_ms, self._ring, self._alarm)

    def _ring(self, alarm):
        if alarm == self._alarm and self._alive and not self.pc.suspended:
            self._act()

    def _report_soon(self):
        if self._welcomed:
            self._link_due_ms = 0

    def _use_link(self, now_ms):
        if self._welcomed:
            self._link_due_ms = now_ms + (BUSY_MS if self.pc.journal else IDLE_MS)
            statuses = [self._status(entry) for entry in self.pc.journal.values()]
            self._link.to_server(Report(statuses, Telemetry(), self._leaving))
        elif self._link:
            self._link.to_server(None)
            self.link_broke(self._link)
        else:
            self._link, self._link_due_ms = Link(self._world, self), now_ms + HANDSHAKE_MS
            self._link.to_server(Hello(link.VERSION, self.pc.id, b"", "simulated", self.pc.hardware))

    def _status(self, entry):
        key = entry.assignment.id
        if not entry.container:
            return entry.result or AttemptStatus(key, Phase.PREPARING)
        running = AttemptStatus(key, Phase.RUNNING, entry.container.run_ms())
        status = running if entry.clung_to else entry.result or running
        if self.pc.overstates or entry.clung_to:
            self._world.truth.lied_about.add(key)
        return structs.replace(status, run_ms=3 * status.run_ms + MINUTE) if self.pc.overstates else status

    def _apply_rules(self):
        pc = self.pc
        self._rules_due_ms = pc.monotonic_ms() + RULES_EVERY_MS
        tenants = {
            key: policy.Tenant(entry.assignment.claim, entry.assignment.isolation, entry.assignment.network)
            for key, entry in pc.journal.items()
            if not entry.result and not entry.stop
        }
        if tenants and not self._leaving and hours.working_hours(pc.policy, pc.wall_clock()).open:
            tenants = policy.unwelcome(policy.offer_of(pc.hardware, pc.policy), tenants)
        for key in tenants:
            self._stop(pc.journal[key], Reason.EVICTED)

    def _stop(self, entry, reason):
        container = entry.container
        if not entry.stop and (not container or container.running):
            entry.stop = reason
            self._time.tell(entry.assignment.job_id, "given notice", f"{entry.assignment.id}, {reason}")
            if container:
                entry.warned_ms = container.run_ms()
                container.sigterm()

    def _advance(self, entry, now_ms):
        """Returns how soon the attempt needs another look, if time alone can bring that about."""
        if not entry.container:
            if now_ms < entry.pulled_at_ms and not entry.stop:
                return entry.pulled_at_ms - now_ms
            self._start(entry)
        if not (container := entry.container):
            return None
        if container.running and (wait_ms := self._enforce(entry, container)):
            self._checkpoint(entry, container)
            return min(wait_ms, container.left_ms())
        return self._hand_in(entry, container, now_ms)

    def _start(self, entry):
        self._apply_rules()
        image = self._world.truth.programs[entry.assignment.job_id].image
        if entry.stop:
            self._finish(entry, entry.stop)
        elif image == "missing" or (image == "flaky" and self._time.chance(0.5)):
            self._finish(entry, Reason.IMAGE_UNAVAILABLE, transient=image == "flaky")
        elif self.pc.sandbox_broken:
            self._finish(entry, Reason.SANDBOX_FAILED)
        elif image == "unstartable":
            self._finish(entry, Reason.START_FAILED, exit_code=127)
        else:
            entry.container = self.pc.start_container(entry.assignment)
            self._report_soon()

    def _enforce(self, entry, container):
        run_ms = container.run_ms()
        if not entry.stop:
            due = deadlines.deadline(timeout_ms=entry.assignment.timeout_ms, funded_ms=entry.funded_ms)
            if run_ms < due.warn_ms:
                return due.warn_ms - run_ms
            self._stop(entry, due.reason)
        if not (left_ms := deadlines.notice_left_ms(entry.stop, entry.warned_ms, run_ms, entry.funded_ms)):
            container.sigkill()
        return left_ms

    def _can_upload(self):
        return self._welcomed and not self.pc.cut_off and self._world.server.running

    def _checkpoint(self, entry, container):
        every_ms, run_ms = container.program.checkpoint_every_ms, container.run_ms()
        if every_ms and run_ms - entry.saved_ms >= every_ms and self._can_upload():
            entry.saved_ms = run_ms
            self._world.server.save_checkpoint(entry.assignment.id, run_ms, container.done_ms + run_ms)

    def _hand_in(self, entry, container, now_ms):
        """Its log must be with the platform before its end is reported."""
        if not self._can_upload():
            entry.handed_in_at_ms = None
            return None
        entry.handed_in_at_ms = entry.handed_in_at_ms or now_ms + self._time.between(20, 20 * SECOND)
        if now_ms < entry.handed_in_at_ms:
            return entry.handed_in_at_ms - now_ms
        if container.lost_power:
            return self._finish(entry, Reason.HOST_LOST)
        reason = lifecycle.reason_for_exit(
            container.exit_code, out_of_memory=container.out_of_memory, stopped_for=entry.stop
        )
        return self._finish(entry, reason, run_ms=container.run_ms(), exit_code=container.exit_code)

    def _finish(self, entry, reason, **facts):
        entry.result = AttemptStatus(entry.assignment.id, Phase.ENDED, reason=reason, **facts)
        self._report_soon()
