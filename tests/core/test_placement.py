"""Filters, ranking and picking, each on a fleet small enough to check by eye."""

from collections import Counter
from dataclasses import replace

import pytest

from rvp.core.countries import DEFAULT_REGIONS
from rvp.core.kinds import Isolation, Network
from rvp.core.placement import filters
from rvp.core.placement.facts import Download, History
from rvp.core.placement.picking import GPU_GUARD_PATIENCE, SPARE_CANDIDATES
from rvp.core.placement.planner import explain, plan, quote
from rvp.core.placement.shapes import shape_of
from rvp.core.policy import Claim, Policy
from rvp.core.spec import Requirements
from rvp.core.units import GIB
from tests.support.fleets import CONTAINER_ONLY, HOUR, NOW, card, fleet_of, machine, shape, task, where

ONE_GPU = shape(cores=4, gib=12, gpu_count=1)
STEADY = History(online_s=1000 * 3600, losses=1)
FLAKY = History(online_s=100 * 3600, losses=100)


@pytest.mark.parametrize(
    ("key", "host", "wanted"),
    [
        ("gpu_count", machine(), ONE_GPU),
        ("gpu_count", machine(gpus=[card()]), shape(gpu_count=2)),
        ("gpu_count", machine(gpus=[card(), card(1, "RTX 3090")]), shape(gpu_count=2, gpu_models=("4090",))),
        ("gpu_model", machine(gpus=[card()]), shape(gpu_count=1, gpu_models=("3090", "A100"))),
        ("gpu_memory", machine(gpus=[card()]), shape(gpu_count=1, gpu_memory_bytes=25 * GIB)),
        ("gpu_memory", machine(gpus=[card(mib=None)]), shape(gpu_count=1, gpu_memory_bytes=GIB)),
        ("cuda", machine(gpus=[card(cuda="12.4")]), shape(gpu_count=1, cuda="12.10")),
        ("cuda", machine(gpus=[card(cuda=None)]), shape(gpu_count=1, cuda="11")),
        ("cpus", machine(cores=8), shape(cores=8.001)),
        ("memory", machine(gib=32), shape(gib=33)),
        ("disk", machine(), shape(disk_bytes=501 * GIB)),
        ("region", machine(policy=Policy(country="KZ")), shape(countries=frozenset({"DE"}))),
        ("region", machine(), shape(countries=frozenset({"DE"}))),
        ("isolation", machine(tiers=CONTAINER_ONLY), shape(isolation=Isolation.GVISOR)),
        ("isolation", machine(tiers=()), shape()),
        (
            "isolation",
            machine(gpus=[card(tiers=CONTAINER_ONLY)]),
            shape(gpu_count=1, isolation=Isolation.GVISOR),
        ),
        ("network", machine(internet=False), shape()),
        ("bandwidth", machine(download_bps=10**7), shape(bandwidth_bps=10**8)),
        (
            "bandwidth",
            machine(download_bps=10**9, policy=Policy(bandwidth_bps=10**7)),
            shape(bandwidth_bps=10**8),
        ),
        ("bandwidth", machine(), shape(bandwidth_bps=10**5)),
        ("arch", machine(arch="arm64"), shape()),
        ("price", machine(), shape(max_price_micros=10_999)),
        ("price", machine(policy=Policy(min_core_price_micros=20_000)), shape()),
        ("price", machine(gpus=[card()], policy=Policy(min_gpu_price_micros=600_000)), ONE_GPU),
        ("window", machine(policy=Policy(schedule="23:00-07:00")), shape()),
        ("window", machine(policy=Policy(schedule="06:00-13:00")), shape(duration=2 * HOUR)),
        ("window", machine(policy=Policy(paused=True)), shape(duration=HOUR)),
        ("busy", machine(cores=8, used=Claim(millicores=7500)), shape()),
        ("busy", machine(gpus=[card()], used=Claim(gpu_uuids=("GPU-0",))), ONE_GPU),
        ("busy", machine(used=Claim(gpu_uuids=("a card that is no longer offered",))), shape()),
        ("kept_for_gpu", machine(cores=4, gpus=[card()]), shape()),
    ],
)
def test_a_waiting_task_names_the_requirement_that_ruled_a_machine_out(key, host, wanted):
    fleet = fleet_of(host)
    result = plan(fleet, [task(1, wanted)], {}, NOW)
    assert (result.placements, result.waiting) == ([], {1: {key: 1}})
    assert explain(fleet, wanted, NOW) == {key: 1}


@pytest.mark.parametrize(
    ("host", "wanted"),
    [
        (machine(gpus=[card(0, "NVIDIA A10G", 23028)]), shape(gpu_count=1, gpu_memory_bytes=24 * GIB)),
        (machine(gpus=[card(cuda="12.10")]), shape(gpu_count=1, cuda="12.4", gpu_models=("3090", "rtx4090"))),
        (machine(cores=8, gib=32), shape(cores=8, gib=32, disk_bytes=500 * GIB)),
        (machine(internet=False), shape(network=Network.NONE)),
        (machine(policy=Policy(country="KZ")), shape(countries=frozenset({"DE", "KZ"}))),
        (machine(download_bps=10**8), shape(bandwidth_bps=10**8)),
        (machine(), shape(max_price_micros=11_000)),
        (machine(policy=Policy(min_core_price_micros=20_000)), shape(max_price_micros=30_000)),
        (machine(policy=Policy(schedule="06:00-13:00")), shape(duration=HOUR / 2)),
        (machine(load=float("nan"), latency_ms=float("inf"), download_bps=0), shape()),
    ],
)
def test_a_machine_that_just_meets_a_requirement_is_used(host, wanted):
    assert where(fleet_of(host), wanted) == "m"


def test_each_machine_counts_under_one_key():
    fleet = fleet_of(machine("a", cores=1, gib=1), machine("b", gib=1), machine("c", gib=1), machine("d"))
    result = plan(fleet, [task(1, shape(cores=8, gib=2)), task(2, shape(cores=8, gib=2))], {}, NOW)
    assert result.waiting == {2: {"cpus": 1, "memory": 2, "busy": 1}}


def test_an_empty_fleet_says_so():
    fleet = fleet_of(machine())
    fleet.remove("m")
    fleet.remove("m")
    assert (len(fleet), "m" in fleet, fleet.ids()) == (0, False, [])
    assert plan(fleet, [task(1)], {}, NOW).waiting == {1: {"no_machines": 1}}
    assert explain(fleet, shape(), NOW) == {"no_machines": 1}
    assert quote(fleet, shape(), NOW, 5) == []


def test_a_new_machine_inherits_nothing_from_the_row_of_a_removed_one():
    image = shape(downloads=(Download("image", 10 * GIB),))
    fleet = fleet_of(machine("old", cached=frozenset({"image"})), machine("near", latency_ms=1))
    assert quote(fleet, image, NOW, 1)[0].machine_id == "old"
    fleet.remove("old")
    fleet.upsert(machine("new"))
    assert where(fleet, image) == "near"


def test_an_upsert_replaces_what_a_plan_deducted():
    fleet = fleet_of(machine(gpus=[card()]))
    assert [where(fleet, ONE_GPU), where(fleet, ONE_GPU)] == ["m", None]
    fleet.upsert(machine(gpus=[card()]))
    assert where(fleet, ONE_GPU) == "m"


def test_a_machine_that_keeps_renaming_its_card_does_not_grow_the_fleet_without_end():
    fleet = fleet_of(machine("honest", gpus=[card()]))
    for number in range(1500):
        fleet.upsert(machine("restless", gpus=[card(0, f"X{number}")]))
    assert len(fleet.rigs) < 1100
    assert where(fleet, shape(gpu_count=1, gpu_models=("4090",))) == "honest"
    assert where(fleet, shape(gpu_count=1, gpu_models=("X1499",))) == "restless"


def test_mixed_cards_go_cheapest_first_and_each_only_once():
    fleet = fleet_of(machine(cores=16, gib=64, gpus=[card(0), card(1, "NVIDIA GeForce RTX 3060", 12288)]))
    result = plan(fleet, [task(number, ONE_GPU) for number in range(3)], {}, NOW)
    assert [(each.claim.gpu_uuids, each.price_micros) for each in result.placements] == [
        (("GPU-1",), 52_000 + 50_000),
        (("GPU-0",), 52_000 + 300_000),
    ]
    assert result.waiting == {2: {"busy": 1}}


def test_an_owners_minimum_that_prices_out_the_cheap_card_leaves_the_dear_one_on_offer():
    host = machine(gpus=[card(0, "RTX 3060", 12288), card(1)], policy=Policy(min_gpu_price_micros=250_000))
    (best,) = quote(fleet_of(host), ONE_GPU, NOW, 1)
    assert (best.claim.gpu_uuids, best.price_micros) == (("GPU-1",), 352_000)


def test_the_strongest_tier_that_works_is_used():
    host = machine(gpus=[card(0, "RTX 3060", 12288, tiers=CONTAINER_ONLY), card(1)])

    def terms(wanted):
        (best,) = quote(fleet_of(host), wanted, NOW, 1)
        return best.isolation, best.claim.gpu_uuids

    assert terms(shape()) == (Isolation.GVISOR, ())
    assert terms(ONE_GPU) == (Isolation.GVISOR, ("GPU-1",))
    assert terms(replace(ONE_GPU, max_price_micros=200_000)) == (Isolation.CONTAINER, ("GPU-0",))
    assert terms(shape(gpu_count=2)) == (Isolation.CONTAINER, ("GPU-0", "GPU-1"))


def test_a_window_opens_and_closes_with_no_upsert_also_when_the_clock_steps_back():
    fleet = fleet_of(machine(policy=Policy(schedule="16:00-18:00", timezone="Europe/Moscow")))
    found = [bool(quote(fleet, shape(), NOW + hours * HOUR, 1)) for hours in (0, 1, 3, 2, 0.5, 2.999)]
    assert found == [False, True, False, True, False, False]


def test_a_task_longer_than_every_window_takes_the_one_with_most_time_left():
    hosts = [machine(end, policy=Policy(schedule=f"08:00-{end}")) for end in ("12:05", "14:00", "16:00")]
    offers = quote(fleet_of(*hosts), shape(duration=30 * HOUR), NOW, 5)
    assert [(each.machine_id, each.time_left) for each in offers] == [
        ("16:00", 4 * HOUR),
        ("14:00", 2 * HOUR),
    ]


def test_a_task_as_long_as_the_window_is_not_left_waiting_for_its_first_second():
    assert where(fleet_of(machine(policy=Policy(schedule="11:59-19:59"))), shape(duration=8 * HOUR)) == "m"


def test_only_a_task_that_saves_checkpoints_settles_for_a_short_window_while_a_long_one_is_busy():
    fleet = fleet_of(machine("short", policy=Policy(schedule="08:00-16:00")), machine(used=Claim(8000)))
    assert explain(fleet, shape(duration=30 * HOUR), NOW) == {"window": 1, "busy": 1}
    assert where(fleet, shape(duration=30 * HOUR, checkpoint_every=HOUR / 6)) == "short"


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({}, {"policy": Policy(min_core_price_micros=10_000)}),
        ({"history": STEADY}, {"history": FLAKY}),
        ({"online_since": NOW - 8 * HOUR}, {"online_since": NOW}),
        ({"download_bps": 10**9}, {"download_bps": 10**7}),
        ({"latency_ms": 5}, {"latency_ms": 200}),
        ({"cached": frozenset({"image"})}, {"cached": frozenset({"other"})}),
        ({"load": 0.0}, {"load": 0.3}),
        ({}, {"used": Claim(millicores=1000)}),
        ({"used": Claim(millicores=7000)}, {"gpus": [card()]}),
    ],
)
def test_all_else_equal_the_better_machine_wins(better, worse):
    wanted = shape(duration=2 * HOUR, downloads=(Download("image", None),))
    for good, bad in ("ab", "ba"):
        assert where(fleet_of(machine(good, **better), machine(bad, **worse)), wanted) == good


def test_reliability_is_worth_a_higher_price_only_to_a_task_with_much_to_lose():
    dear = machine("steady", history=STEADY, policy=Policy(min_core_price_micros=12_000))
    hosts = (dear, machine("cheap", history=FLAKY, online_since=NOW - 2 * HOUR))
    assert where(fleet_of(*hosts), shape(duration=8 * HOUR)) == "steady"
    assert where(fleet_of(*hosts), shape(duration=8 * HOUR, checkpoint_every=HOUR / 6)) == "cheap"


def test_equal_machines_share_a_batch_evenly():
    fleet = fleet_of(*(machine(name) for name in "abcd"))
    result = plan(fleet, [task(number) for number in range(12)], {}, NOW)
    assert Counter(each.machine_id for each in result.placements) == dict.fromkeys("abcd", 3)


def test_a_much_cheaper_machine_fills_before_a_dear_one_is_used():
    fleet = fleet_of(machine("cheap"), machine("dear", policy=Policy(min_core_price_micros=15_000)))
    result = plan(fleet, [task(number) for number in range(9)], {}, NOW)
    assert [each.machine_id for each in result.placements] == ["cheap"] * 8 + ["dear"]


def test_a_batch_looks_again_when_others_took_its_whole_shortlist():
    count = 2 * SPARE_CANDIDATES
    fleet = fleet_of(*(machine(f"m{number}", cores=1) for number in range(count + 1)))
    queue = [*(task(number) for number in range(count)), task(count, shape(gib=2))]
    assert len(plan(fleet, queue, {}, NOW).placements) == count + 1


def test_cpu_tasks_leave_a_free_card_enough_for_a_default_gpu_job_until_they_have_waited():
    fleet, queue = fleet_of(machine(cores=6, gpus=[card()])), [task(number) for number in range(3)]
    first = plan(fleet, queue, {}, NOW)
    assert (len(first.placements), first.waiting) == (2, {2: {"kept_for_gpu": 1}})
    assert quote(fleet, ONE_GPU, NOW, 1)
    assert len(plan(fleet, queue[2:], {}, NOW + GPU_GUARD_PATIENCE).placements) == 1


def test_a_cpu_task_that_has_waited_still_pays_more_rather_than_strand_a_card():
    dear = machine("dear", policy=Policy(min_core_price_micros=16_000))
    (placed,) = plan(
        fleet_of(machine(cores=4, gpus=[card()]), dear), [task(1, waited=HOUR)], {}, NOW
    ).placements
    assert placed.machine_id == "dear"


def test_nothing_is_kept_for_a_card_that_is_taken_or_could_not_be_fed_anyway():
    assert where(fleet_of(machine(cores=2, gpus=[card()])), shape()) == "m"
    queue = [task(1, shape(cores=3)), task(2, shape(gpu_count=1))]
    assert len(plan(fleet_of(machine(cores=4, gpus=[card()])), queue, {}, NOW).placements) == 2


def test_a_task_waits_for_another_machine_than_the_one_it_failed_on():
    fleet = fleet_of(machine("failed"), machine("other", used=Claim(8000)))
    result = plan(fleet, [task(1, avoid=frozenset({"failed"})), task(2)], {}, NOW)
    assert [each.task_id for each in result.placements] == [2]
    assert result.waiting == {1: {"busy": 1, "failed_here": 1}}


def test_a_task_returns_to_the_machine_it_failed_on_when_no_other_could_ever_take_it():
    fleet = fleet_of(machine("failed"), machine("small", cores=1))
    (placed,) = plan(
        fleet, [task(1, shape(cores=2), avoid=frozenset({"failed", "gone"}))], {}, NOW
    ).placements
    assert placed.machine_id == "failed"


def test_quotes_come_best_first_and_take_nothing():
    fleet = fleet_of(machine("flaky", history=FLAKY), machine("steady", history=STEADY), machine("new"))
    steady, new = quote(fleet, shape(duration=4 * HOUR), NOW, 2)
    assert (steady.machine_id, new.machine_id, steady.time_left) == ("steady", "new", None)
    assert 0 < new.reliability < steady.reliability < 1
    assert 4 * 11_000 < steady.expected_cost_micros < new.expected_cost_micros
    assert [each.expected_cost_micros for each in quote(fleet, shape(cores=8), NOW, 9)] == [None] * 3


def test_a_shape_carries_all_that_the_renter_asked():
    gpu = {"model": "4090", "count": 2, "memory": "24GB", "cuda": "12.4"}
    asked = {"region": ["eaeu", "de"], "duration": "6h", "max_price": "0.6", "network": "none"}
    requirements = Requirements(resources={"gpu": gpu, "bandwidth": "100Mbit"}, isolation="gvisor", **asked)
    assert shape_of(requirements, DEFAULT_REGIONS) == shape(
        cores=8,
        gib=24,
        disk_bytes=100 * GIB,
        gpu_count=2,
        gpu_models=("4090",),
        gpu_memory_bytes=24 * GIB,
        cuda="12.4",
        bandwidth_bps=10**8,
        countries=frozenset({"AM", "BY", "KG", "KZ", "RU", "DE"}),
        isolation=Isolation.GVISOR,
        network=Network.NONE,
        max_price_micros=600_000,
        duration=6 * HOUR,
    )


def test_what_is_kept_for_a_card_is_what_a_default_gpu_job_asks():
    default = shape_of(Requirements(resources={"gpu": {}}), {})
    kept = (filters.CARD_MILLICORES, filters.CARD_MEMORY_BYTES, filters.CARD_DISK_BYTES)
    assert (default.millicores, default.memory_bytes, default.disk_bytes) == kept
