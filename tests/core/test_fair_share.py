"""Who goes first: fair share, quotas and reservations."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta

import pytest

from rvp.core.placement.facts import Standing
from rvp.core.placement.fair_share import decayed
from rvp.core.placement.planner import explain, plan, quote
from rvp.core.placement.reservations import HOLD_LIFE, RESERVE_AFTER
from rvp.core.policy import Claim, Policy
from tests.support.fleets import HOUR, NOW, card, fleet_of, machine, shape, task

HEAVY = {"heavy": Standing(recent_usage=1e9)}


def placed(result):
    return [each.task_id for each in result.placements]


def test_usage_halves_each_day_and_never_grows_when_the_clock_steps_back():
    assert decayed(1000, timedelta(days=2)) == pytest.approx(250)
    assert decayed(1000, -HOUR) == 1000


def test_an_early_flood_from_one_account_takes_only_its_share():
    queue = [task(number, account="flood", waited=HOUR) for number in range(100)]
    queue += [task(100 + number, account="late") for number in range(100)]
    assert sorted(placed(plan(fleet_of(machine()), queue, {}, NOW))) == [0, 1, 2, 3, 100, 101, 102, 103]


def test_shares_are_equal_in_money_not_in_tasks():
    queue = [task(number, shape(cores=4, gib=4), "wide") for number in range(20)]
    queue += [task(100 + number, account="narrow") for number in range(20)]
    result = plan(fleet_of(machine(cores=16)), queue, {}, NOW)
    assert Counter(each.claim.millicores for each in result.placements) == {4000: 2, 1000: 8}


@pytest.mark.parametrize("standing", [Standing(recent_usage=1e6), Standing(running_price_micros=10**6)])
def test_the_account_that_has_had_less_goes_first_and_the_rest_is_not_left_idle(standing):
    queue = [task(1, account="a", waited=HOUR), task(2, account="a"), task(3, account="b")]
    assert placed(plan(fleet_of(machine(cores=2)), queue, {"a": standing}, NOW)) == [3, 1]


def test_an_accounts_tasks_go_oldest_first_but_one_that_cannot_run_holds_up_none():
    queue = [task(1), task(2, shape(gib=2), waited=HOUR), task(3, shape(cores=99), waited=2 * HOUR)]
    assert placed(plan(fleet_of(machine()), queue, {}, NOW)) == [2, 1]


def test_a_quota_counts_what_the_same_pass_places_and_binds_only_its_account():
    gpu = shape(gpu_count=1)
    queue = [task(1, gpu), task(2, gpu), task(3), task(4), task(5, gpu, "other")]
    standings = {"renter": Standing(millicores_left=2000, gpus_left=1)}
    fleet = fleet_of(machine(cores=32, gib=128, gpus=map(card, range(4))))
    result = plan(fleet, queue, standings, NOW)
    assert (sorted(placed(result)), result.waiting) == ([1, 3, 5], {2: {"quota": 1}, 4: {"quota": 1}})


def test_an_account_over_its_gpu_quota_still_runs_cpu_tasks():
    assert placed(plan(fleet_of(machine()), [task(1)], {"renter": Standing(gpus_left=-1)}, NOW)) == [1]


def large(id=0, cores=8, waited=RESERVE_AFTER, **more):
    return task(id, shape(cores=cores), "heavy", waited, **more)


def half_full(id="m"):
    return machine(id, used=Claim(millicores=4000))


def test_small_tasks_overtake_a_large_one_only_until_it_has_waited():
    assert placed(plan(fleet_of(half_full()), [large(waited=RESERVE_AFTER / 2), task(1)], HEAVY, NOW)) == [1]
    fleet = fleet_of(half_full())
    assert plan(fleet, [large(), task(1)], HEAVY, NOW).waiting == {0: {"busy": 1}, 1: {"reserved": 1}}
    assert explain(fleet, shape(), NOW) == {"reserved": 1}


def test_the_drained_machine_goes_to_the_task_it_was_drained_for():
    fleet, queue = fleet_of(half_full()), [large(), task(1)]
    plan(fleet, queue, HEAVY, NOW)
    fleet.upsert(machine())
    assert placed(plan(fleet, queue, HEAVY, NOW)) == [0]


def test_only_the_machine_nearest_to_free_is_drained():
    fleet = fleet_of(
        half_full("a"), machine("b", used=Claim(1000)), half_full("c"), machine("small", cores=4)
    )
    result = plan(fleet, [large(), *(task(number) for number in range(1, 30))], HEAVY, NOW)
    assert Counter(each.machine_id for each in result.placements) == {"a": 4, "c": 4, "small": 4}


def test_a_reserved_machine_still_gives_out_what_the_waiting_task_will_not_need():
    fleet = fleet_of(machine(gpus=[card()], used=Claim(2000, gpu_uuids=("GPU-0",))))
    queue = [task(0, shape(cores=4, gpu_count=1), "heavy", HOUR), task(1), task(2), task(3)]
    result = plan(fleet, queue, HEAVY, NOW)
    assert (placed(result), result.waiting[3]) == ([1, 2], {"reserved": 1})


def test_one_gpu_tasks_cannot_starve_a_task_that_needs_both_cards():
    fleet = fleet_of(machine(gpus=[card(0), card(1)], used=Claim(gpu_uuids=("GPU-0",))))
    queue = [task(0, shape(gpu_count=2), "heavy", HOUR), task(1, shape(gpu_count=1))]
    assert plan(fleet, queue, HEAVY, NOW).waiting[1] == {"reserved": 1}


@pytest.mark.parametrize(
    ("stuck", "standing"),
    [
        (large(cores=9), Standing()),
        (task(0, shape(cores=8, max_price_micros=1), "heavy", HOUR), Standing()),
        (task(0, shape(cores=8, duration=3 * HOUR), "heavy", HOUR), Standing()),
        (large(), Standing(millicores_left=7000)),
    ],
)
def test_a_task_that_an_empty_machine_would_not_help_reserves_nothing(stuck, standing):
    fleet = fleet_of(replace(half_full(), policy=Policy(schedule="06:00-14:00")))
    assert placed(plan(fleet, [stuck, task(1)], {"heavy": standing}, NOW)) == [1]


def test_a_reservation_ends_with_its_task_and_moves_when_its_machine_leaves():
    fleet = fleet_of(machine("first", used=Claim(1000)))
    plan(fleet, [large(), task(1)], HEAVY, NOW)
    fleet.remove("first")
    fleet.upsert(half_full("second"))
    assert plan(fleet, [large(), task(1)], HEAVY, NOW).waiting[1] == {"reserved": 1}
    assert placed(plan(fleet, [task(1)], HEAVY, NOW)) == [1]


def test_a_reserved_machine_is_offered_again_once_passes_stop():
    fleet = fleet_of(half_full())
    plan(fleet, [large(), task(1)], HEAVY, NOW)
    assert [len(quote(fleet, shape(), now, 1)) for now in (NOW, NOW + HOLD_LIFE)] == [0, 1]


def test_at_most_a_tenth_of_the_fleet_drains_and_one_machine_for_an_account():
    def reserved(accounts):
        fleet = fleet_of(*(half_full(f"m{number}") for number in range(30)))
        queue = [task(number, shape(cores=8), name, HOUR) for number, name in enumerate(accounts)]
        plan(fleet, [*queue, task(99)], {}, NOW)
        return explain(fleet, shape(), NOW)["reserved"]

    assert (reserved("abcdefg"), reserved("aaaaaab")) == (3, 2)


def test_a_backlog_of_equal_tasks_is_served_by_fair_share_not_by_reservations():
    fleet = fleet_of(machine(used=Claim(8000)))
    queue = [task(0, account="heavy", waited=HOUR), task(1)]
    plan(fleet, queue, HEAVY, NOW)
    fleet.upsert(machine(used=Claim(7000)))
    assert placed(plan(fleet, queue, HEAVY, NOW)) == [1]


@pytest.mark.parametrize("cores", [6, 8])
def test_endless_streams_of_large_and_small_tasks_both_make_progress(cores):
    """Small tasks end at different times, so without a drain the machine would never be empty."""
    fleet, running, started = fleet_of(), [], Counter()
    queue = {number: task(number) for number in range(300)}
    queue |= {1000 + number: large(1000 + number, cores) for number in range(50)}
    for minute in range(200):
        running = [entry for entry in running if entry[0] > minute]
        fleet.upsert(machine(used=sum((each.claim for _, each in running), Claim())))
        spending = sum(each.price_micros for _, each in running if each.task_id >= 1000)
        standings = {"heavy": Standing(recent_usage=1e9, running_price_micros=spending)}
        for each in plan(fleet, list(queue.values()), standings, NOW + minute * HOUR / 60).placements:
            started[queue.pop(each.task_id).account_id] += 1
            running.append((minute + (10 if each.task_id >= 1000 else 3 + each.task_id % 7), each))
    assert started["heavy"] >= 8
    assert started["renter"] >= 70
