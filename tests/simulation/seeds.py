"""From a seed to a whole run: a fleet, a workload and a choice of faults."""

import random
from dataclasses import dataclass

from rvp.core.metering import Increment
from rvp.core.money import MICROS
from rvp.core.policy import Share
from tests.simulation.faults import FAULTS
from tests.simulation.pc import hardware_with
from tests.simulation.timeline import HOUR, MINUTE, SECOND
from tests.simulation.truth import KILLED, TERMINATED, Program
from tests.simulation.world import World

MAX_STORY_LINES = 150


@dataclass(frozen=True)
class Scale:
    pcs: int
    jobs: int
    faults: int
    period_ms: int  # In which jobs arrive and faults begin.
    work_ms: tuple[int, int]
    longest_fault_ms: int
    longest_grace_ms: int
    patience_ms: int


# Enough PCs for a mass failure; or enough time for top-ups, hourly bills and holds that run out.
STORM = Scale(12, 40, 30, 4 * MINUTE, (5 * SECOND, 4 * MINUTE), 2 * MINUTE, 2 * MINUTE, 10 * MINUTE)
MARATHON = Scale(2, 8, 12, HOUR, (10 * MINUTE, 90 * MINUTE), 2 * HOUR, HOUR, 4 * HOUR)


class SeedFailedError(AssertionError):
    def __init__(self, seed, world, error):
        story = world.story_of(getattr(error, "subject", "platform"))[-MAX_STORY_LINES:]
        lines = [*map(str, story), f"Seed {seed} failed at step {world.time.steps}. {error}"]
        super().__init__("\n".join(["", *lines, f"Replay it with: scripts/simulate --seed {seed}"]))


def simulate(seed):
    """Returns the world once every job has ended. Every fifth seed is a marathon."""
    scale, pick = MARATHON if seed % 5 == 0 else STORM, random.Random(f"settings {seed}").choice
    world = World(seed, pick([*Increment, Increment.MINUTE]), fee_bp=pick((0, 1500, 1500, 3333, 9000)))
    try:
        _add_fleet(world, scale)
        _plan_jobs(world, scale)
        world.run_for(_plan_faults(world, scale))
        world.run_out(scale.patience_ms)
    except Exception as error:
        raise SeedFailedError(seed, world, error) from error
    return world


def _add_fleet(world, scale):
    """The first PC can take any job and never goes for good, so that every job can end."""
    pick = world.time.random.choice
    world.add_pc(hardware_with(16, ["RTX 4090", "RTX 3090"]))
    for _ in range(1, scale.pcs):
        world.add_pc(
            hardware_with(pick((4, 4, 8)), pick(([], [], ["RTX 3090"], ["RTX 3090", "RTX 4090"]))),
            cpus=Share(percent=pick((50, 75, 100))),
            min_core_price_micros=pick((0, 0, 1000, 11_111)),
            min_gpu_price_micros=pick((0, 0, 20_000, 177_777)),
        )


def _plan_jobs(world, scale):
    time = world.time
    a_job = 30_000 * max(scale.work_ms[1], world.increment.ms) // HOUR  # About what one costs.
    renters = [
        world.add_renter(funds) for funds in (1000 * MICROS, 1000 * MICROS, time.between(a_job, 9 * a_job))
    ]
    for _ in range(2):
        when_ms, amount = time.random.randrange(scale.period_ms), time.between(a_job // 10, 2 * a_job)
        time.after(when_ms, _request_once, world, world.credit, renters[-1], amount)
    for _ in range(scale.jobs):
        when_ms = time.random.randrange(scale.period_ms)
        time.after(when_ms, _request_once, world, _submit, world, scale, time.random.choice(renters), a_job)


def _request_once(world, action, *args):
    """An idempotency key, which is no rule of `core`, keeps the real API from doing these twice."""
    world.request("platform", action, *args, repeatable=False)


def _submit(world, scale, renter, a_job):
    time, pick = world.time, world.time.random.choice
    work_ms = time.between(*scale.work_ms)
    quirks = [
        {"exit_code": 3},
        {"exit_code": KILLED, "out_of_memory": True},
        {"crash_chance": 0.5},
        {"crash_chance": 1.0},
        {"image": pick(("missing", "flaky", "unstartable"))},
    ]
    program = Program(
        work_ms,
        on_sigterm=pick((TERMINATED, 0, None)),
        checkpoint_every_ms=pick((None, work_ms // 5)),
        **(pick(quirks) if time.chance(0.3) else {}),
    )
    resources = {"cpus": pick((0.5, 2, 2, 3)), "memory": f"{pick((1, 2, 6))}GB", "disk": "10GB"}
    spec = {"resources": resources, "retry": {"attempts": pick((1, 2, 3)), "on_error": time.chance(0.3)}}
    if time.chance(0.2):
        resources["gpu"] = {"count": pick((1, 1, 2))}
    if time.chance(0.3):
        spec["retry"]["grace"] = (
            f"{time.between(scale.longest_grace_ms // 20, scale.longest_grace_ms) // SECOND}s"
        )
    if time.chance(0.3):
        spec["timeout"] = f"{time.between(work_ms // 3, 3 * work_ms) // SECOND}s"
    if time.chance(0.3):
        spec["duration"] = f"{work_ms // SECOND}s"
    if time.chance(0.25):
        spec["budget"] = f"{time.between(a_job // 5, 3 * a_job) / MICROS:.6f}"
    job = world.submit(renter, program, **spec)
    if time.chance(0.15):
        time.after(time.between(10, 2 * work_ms), world.request, job.id, world.cancel, job)


def _plan_faults(world, scale):
    """Each seed has only some kinds, so that the others do not drown them. Returns when the last ends."""
    time, pcs, calm_ms = world.time, list(world.pcs.values()), scale.period_ms
    kinds = [fault for fault in FAULTS.values() if fault.name != "agent clings" or scale is MARATHON]
    kinds = time.random.sample(kinds, time.random.randint(3, len(kinds)))
    for _ in range(scale.faults):
        fault, begins_ms = time.random.choice(kinds), time.random.randrange(scale.period_ms)
        shortest_ms = time.random.choice((SECOND, scale.longest_fault_ms // 10))
        lasts_ms, pc = time.between(shortest_ms, scale.longest_fault_ms), time.random.choice(pcs)
        calm_ms = max(calm_ms, begins_ms + lasts_ms)
        if fault.name == "gone for good":
            pc, lasts_ms = time.random.choice(pcs[1:]), None
        time.after(begins_ms, world.strike, fault.name, None if fault.on_platform else pc, lasts_ms)
    return calm_ms
