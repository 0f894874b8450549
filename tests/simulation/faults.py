"""What goes wrong. Each fault is a generator: it does its harm, yields while that lasts, then mends it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from msgspec import structs

from rvp.core.policy import Share
from tests.simulation.server import gateway
from tests.simulation.timeline import HOUR, SECOND

DAY = 24 * HOUR


@dataclass(frozen=True)
class Fault:
    name: str
    part: str  # Two faults of one part do not overlap on one PC.
    happen: Callable
    blameless: bool  # It gives the platform no cause to think a PC lost.

    @property
    def on_platform(self):
        return self.part in ("server", "internet")


FAULTS = {}


def fault(name, part, *, blameless=False):
    return lambda happen: FAULTS.setdefault(name, Fault(name, part, happen, blameless))


def _switch(name, part, flag, **options):
    @fault(name, part, **options)
    def switched(pc):
        setattr(pc, flag, True)
        yield
        setattr(pc, flag, False)


_switch("line cut", "line", "cut_off")
_switch("line garbled", "line", "garbled")
_switch("sandbox broken", "sandbox", "sandbox_broken", blameless=True)
_switch("agent overstates", "honesty", "overstates", blameless=True)
_switch("agent clings", "honesty", "clings", blameless=True)


@fault("power cut", "agent")
def _power_cut(pc):
    pc.lose_power()
    yield
    pc.start_agent()


@fault("disk wiped", "agent")
def _disk_wiped(pc):
    pc.lose_power()
    pc.journal.clear()
    yield
    pc.start_agent()


@fault("gone for good", "agent")
def _gone(pc):
    pc.lose_power()
    pc.journal.clear()
    yield


@fault("sleep", "agent")
def _sleep(pc):
    pc.sleep()
    yield
    pc.wake()


@fault("agent hung", "agent")
def _hang(pc):
    pc.hung = True
    yield
    pc.hung = False
    pc.agent.resume()


@fault("agent killed", "agent")
def _kill_agent(pc):
    pc.agent.die(closing_link=True)
    yield
    pc.start_agent()


@fault("agent stopped by its owner", "agent")
def _stop_agent(pc):
    agent = pc.agent
    agent.leave()
    pc.time.after(60 * SECOND, agent.when_running, lambda: agent.die(closing_link=True))
    yield
    agent.die(closing_link=True)
    pc.start_agent()


@fault("clock jump", "clock", blameless=True)
def _clock_jump(pc):
    pc.clock_error_ms = pc.time.random.choice((-1, 1)) * pc.time.between(SECOND, 30 * DAY)
    yield
    pc.clock_error_ms = 0


def _rules_changed(pc, **changes):
    world, machine = pc.world, pc.world.store.machines[pc.id]
    usual = pc.usual_rules

    def set_rules(rules):
        world.store.update(machine, policy=rules)
        gateway.evict_unwelcome(world.server, machine)

    world.request(pc.id, set_rules, structs.replace(usual, **changes))
    yield
    world.request(pc.id, set_rules, usual)


@fault("owner pauses", "rules", blameless=True)
def _pause(pc):
    yield from _rules_changed(pc, paused=True)


@fault("owner offers less", "rules", blameless=True)
def _offer_less(pc):
    yield from _rules_changed(pc, cpus=Share(percent=pc.time.random.choice((10, 25, 50))), gpu_ids=(1,))


@fault("owner's window closes", "rules", blameless=True)
def _window_closes(pc):
    closes = pc.time.now + pc.time.random.randint(1, 5) * timedelta(minutes=1)
    yield from _rules_changed(pc, schedule=f"{closes - timedelta(hours=2):%H:%M}-{closes:%H:%M}")


@fault("server killed", "server")
def _kill_server(world):
    world.server.kill()
    yield
    world.start_server()


@fault("server stalled", "server")
def _stall_server(world):
    # A known gap: a stall that follows another with no sweep between can cost a machine one loss.
    if stalls := world.time.now_ms - world.server.resumed_ms >= SECOND:
        world.server.stall()
    yield
    if stalls:
        world.server.resume()


@fault("mass outage", "internet")
def _mass_outage(world):
    struck = [pc for pc in world.pcs.values() if world.time.chance(0.9)]
    mends = [world.begin(FAULTS["line cut"], pc) for pc in struck]
    yield
    for mend in filter(None, mends):
        mend()
