"""What really happened, which the server can know only by hearsay. No production rule is used here."""

from collections import defaultdict
from dataclasses import dataclass

from tests.simulation.timeline import SECOND

KILLED, SEGFAULT, TERMINATED = 137, 139, 143


@dataclass(frozen=True)
class Program:
    """What a job's image does when it is run."""

    work_ms: int
    exit_code: int = 0
    out_of_memory: bool = False
    crash_chance: float = 0.0
    image: str = "good"  # Or missing, flaky or unstartable.
    on_sigterm: int | None = TERMINATED  # The code that it quits with, half done; None ignores the signal.
    checkpoint_every_ms: int | None = None


class Container:
    """It runs for as long as its PC is awake, with or without an agent."""

    def __init__(self, pc, assignment, program, done_ms):
        self.pc, self.assignment, self.program = pc, assignment, program
        self.done_ms = done_ms  # The work in the checkpoint that it began from.
        self.under_notice = False
        self.lost_power = False
        self._started_ms = pc.monotonic_ms()
        self._lasts_ms, self.exit_code = max(program.work_ms - done_ms, SECOND), program.exit_code
        self.out_of_memory, self._whole = program.out_of_memory, True
        if pc.time.chance(program.crash_chance):
            self._end_in(pc.time.random.randrange(self._lasts_ms), SEGFAULT)

    def run_ms(self):
        return min(self.pc.monotonic_ms() - self._started_ms, self._lasts_ms)

    def left_ms(self):
        return self._lasts_ms - self.run_ms()

    @property
    def running(self):
        return self.left_ms() > 0

    @property
    def did_its_work(self):
        return self._whole and not self.running

    def sigterm(self):
        self.under_notice = True
        if self.program.on_sigterm is not None:
            self._end_in(self.pc.time.between(10, 20 * SECOND), self.program.on_sigterm)

    def sigkill(self):
        self._end_in(0, KILLED)

    def _end_in(self, delay_ms, exit_code):
        if delay_ms < self.left_ms():
            self._lasts_ms = self.run_ms() + delay_ms
            self.exit_code, self.out_of_memory, self._whole = exit_code, False, False


class Truth:
    def __init__(self, time):
        self._time = time
        self.programs = {}  # By job: every one that a renter was told is accepted.
        self.cancelled = set()
        self.paid_in = defaultdict(int)  # By renter.
        # All by attempt. A stale order can start an attempt a second time.
        self.containers = defaultdict(list)
        self.claimed_ms = defaultdict(int)  # The most that any report which reached the server said.
        self.last_claim_at_ms = {}
        self.lied_about = set()

    def delivered(self, report):
        for status in report.attempts:
            self.claimed_ms[status.id] = max(self.claimed_ms[status.id], status.run_ms)
            self.last_claim_at_ms[status.id] = self._time.now_ms

    def ran_ms(self, attempt_id):
        return sum(container.run_ms() for container in self.containers[attempt_id])
