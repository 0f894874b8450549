"""A home PC: its clocks, its line, its disk and its containers, all of which outlive its agent."""

from rvp.core.hardware import Gpu, Hardware
from rvp.core.kinds import Isolation
from rvp.core.policy import Policy
from rvp.core.units import GIB
from tests.simulation.agent import Agent
from tests.simulation.timeline import moment
from tests.simulation.truth import Container

TIERS = tuple(Isolation)


def hardware_with(cores, cards=()):
    gpus = tuple(Gpu(f"GPU-{index}", index, name, 24 * GIB, tiers=TIERS) for index, name in enumerate(cards))
    return Hardware("amd64", "simulated", cores, 4 * cores * GIB, 500 * GIB, gpus, TIERS, guards_network=True)


class PC:
    def __init__(self, world, id, hardware, usual_rules):
        self.usual_rules = usual_rules  # What its owner returns to.
        self.world, self.time, self.id, self.hardware = world, world.time, id, hardware
        self.latency_ms = self.time.between(5, 150)
        self.journal = {}  # The agent's attempts, oldest first.
        self.policy = Policy()  # As the agent last heard it.
        self.containers = []
        self.agent = None

        # What faults switch.
        self.cut_off = self.garbled = self.hung = self.sandbox_broken = False
        self.overstates = self.clings = False
        self.clock_error_ms = 0
        self.troubles = 0
        self._untroubled_from_ms = None
        self._asleep_at_ms, self._slept_ms = None, 0

    @property
    def suspended(self):
        return self.hung or self._asleep_at_ms is not None

    def monotonic_ms(self):
        return (self.time.now_ms if self._asleep_at_ms is None else self._asleep_at_ms) - self._slept_ms

    def wall_clock(self):
        return moment(self.time.now_ms + self.clock_error_ms)

    def trouble_ended(self):
        self.troubles -= 1
        self._untroubled_from_ms = self.time.now_ms

    def troubled_since(self, at_ms):
        ended_ms = self._untroubled_from_ms
        return self.troubles > 0 or (ended_ms is not None and ended_ms >= at_ms)

    def sleep(self):
        self._asleep_at_ms = self.time.now_ms

    def wake(self):
        self._slept_ms += self.time.now_ms - self._asleep_at_ms
        self._asleep_at_ms = None
        self.agent.resume()

    def start_agent(self):
        self.agent = Agent(self)

    def lose_power(self):
        self.agent.die(closing_link=False)
        for container in self.containers:
            container.sigkill()
            container.lost_power = True

    def start_container(self, assignment):
        world = self.world
        done_ms = world.store.jobs[assignment.job_id].saved_work_ms
        container = Container(self, assignment, world.truth.programs[assignment.job_id], done_ms)
        self.containers = [*(other for other in self.containers if other.running), container]
        world.truth.containers[assignment.id].append(container)
        world.invariants.watch(self)
        self.time.tell(assignment.job_id, "container started", f"{assignment.id} on {self.id}")
        return container
