"""A small run of the churn simulation, and checks of its own bookkeeping."""

import math

import pytest

from bench.churn import SETUP_S, Simulation
from bench.churn_world import DAY_S, JOB_S, HostTrace, World, make_world
from rvp.core.policy import Policy


@pytest.fixture(scope="module")
def world():
    return make_world(seed=1, hosts=60, days=4, drain_days=7)


def run(world, *, cheapest_first=False, checkpoints=True):
    return Simulation(world, cheapest_first=cheapest_first, checkpoints=checkpoints).run()


def test_under_churn_every_job_finishes_and_nearly_all_paid_time_is_useful(world):
    result = run(world)
    assert (len(result.times_to_finish_s) > 100, result.moves > 10, result.unfinished) == (True, True, 0)
    assert result.useful_s / (result.paid_s + result.setup_s) >= 0.95
    assert run(world) == result


def test_without_checkpoints_less_paid_time_is_lost_than_by_taking_the_cheapest(world):
    ours, cheapest = (run(world, cheapest_first=flag, checkpoints=False) for flag in (False, True))
    assert cheapest.useful_s / cheapest.paid_s < ours.useful_s / ours.paid_s < 0.95


@pytest.mark.parametrize(("checkpoints", "lost_s"), [(True, 300), (False, 1500)])
def test_a_lost_host_costs_the_unsaved_work_the_grace_and_another_set_up(checkpoints, lost_s):
    hosts = [HostTrace(Policy(), [(0, 100 + SETUP_S + 1500)]), HostTrace(Policy(), [(200, math.inf)])]
    result = run(World(hosts, [100], 100, DAY_S), checkpoints=checkpoints)
    grace_s = (lost_s + SETUP_S) / 10
    assert result.times_to_finish_s == [JOB_S + lost_s + grace_s + 2 * SETUP_S]
    assert (result.useful_s, result.paid_s, result.moves) == (JOB_S, JOB_S + lost_s, 1)


def test_a_job_that_no_host_lasts_for_is_counted_as_unfinished():
    result = run(World([HostTrace(Policy(), [(0, 3700)])], [100], 100, DAY_S), checkpoints=False)
    assert (result.unfinished, result.useful_s, result.paid_s) == (1, 0, 3300)
