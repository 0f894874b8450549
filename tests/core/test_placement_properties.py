"""Placement over columns, against a plain reading of the rules one machine and one set of cards at a time."""

import random
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from itertools import combinations

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from rvp.core.gpus import model_of, nominal_memory, parse_model
from rvp.core.kinds import Isolation, Network
from rvp.core.placement.facts import History, Standing
from rvp.core.placement.picking import GPU_GUARD_PATIENCE
from rvp.core.placement.planner import plan, quote
from rvp.core.policy import Claim, Policy
from rvp.core.pricing import least_price, price_of
from rvp.core.schedule import window_of
from rvp.core.units import GIB
from tests.support.fleets import BOTH_TIERS, HOUR, NOW, PRICES, card, fleet_of, machine, shape, task

CARDS = [("RTX 4090", 24564), ("RTX 3060", 12288), ("NVIDIA A10G", 23028), ("Graphics Device", None)]
TIERS = [BOTH_TIERS, BOTH_TIERS, BOTH_TIERS[:1], BOTH_TIERS[1:]]

# Drawing every field from Hypothesis would make most tasks fit nowhere, and each example slow.
worlds = st.integers(0, 2**32).map(random.Random)
examples = settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.too_slow])


def rarely(rng, value, otherwise):
    return value if rng.random() < 0.15 else otherwise


def any_machine(rng, id):
    tiers = rng.choice(TIERS)
    gpus = [
        card(index, *rng.choice(CARDS), rng.choice(["11.8", "12.10"]), rng.choice([tiers, tiers[-1:]]))
        for index in range(rng.choice([0, 1, 2, 4]))
    ]
    policy = Policy(
        country=rng.choice(["DE", "KZ", None]),
        min_core_price_micros=rarely(rng, rng.randrange(30_000), 0),
        min_gpu_price_micros=rarely(rng, rng.randrange(400_000), 0),
        schedule=rarely(rng, rng.choice(["23:00-07:00", "09:00-17:00"]), None),
    )
    taken = tuple(gpu.uuid for gpu in gpus if rng.random() < 0.3)
    return machine(
        id,
        rng.choice([2, 6, 16]),
        rng.choice([8, 32, 64]),
        gpus,
        rarely(rng, () if not gpus else tiers, tiers),
        rarely(rng, False, True),
        policy=policy,
        used=Claim(rng.randrange(2500), rng.randrange(9) * GIB, rng.randrange(400) * GIB, taken),
        arch=rarely(rng, "arm64", "amd64"),
        download_bps=rng.choice([None, 10**7, 10**9]),
        history=History(rng.uniform(0, 1e6), rng.randrange(30)),
    )


def any_shape(rng):
    gpu = {
        "gpu_count": rng.choice([1, 1, 2]),
        "gpu_models": rarely(rng, ("4090", "a10g"), ()),
        "gpu_memory_bytes": rarely(rng, 24 * GIB, 0),
        "cuda": rarely(rng, "12.4", None),
    }
    return shape(
        rng.choice([0.333, 1, 4]),
        rng.choice([1, 4, 12]),
        disk_bytes=rng.choice([10, 150]) * GIB,
        countries=rarely(rng, frozenset({"DE"}), frozenset()),
        isolation=rarely(rng, Isolation.GVISOR, Isolation.CONTAINER),
        network=rng.choice(list(Network)),
        bandwidth_bps=rarely(rng, 10**8, 0),
        max_price_micros=rng.choice([None, 150_000, 10**6]),
        **rng.choice([gpu, {}]),
    )


def any_world(rng):
    hosts = [any_machine(rng, f"m{number}") for number in range(rng.randint(1, 6))]
    shapes = [any_shape(rng) for _ in range(rng.randint(1, 4))]
    waits = rng.choice([[GPU_GUARD_PATIENCE], [timedelta(), HOUR]])
    queue = [
        task(n, rng.choice(shapes), rng.choice("abc"), rng.choice(waits)) for n in range(rng.randint(1, 25))
    ]
    return hosts, queue


def card_suits(gpu, wanted, tier):
    return (
        tier in gpu.tiers
        and any(parse_model(name).includes(model_of(gpu)) for name in wanted.gpu_models or [gpu.name])
        and nominal_memory(gpu.memory_bytes) >= wanted.gpu_memory_bytes
        and [*map(int, gpu.cuda.split("."))] >= [*map(int, (wanted.cuda or "0").split("."))]
    )


def lawful_terms(host, claims, wanted):
    """Every claim, tier and price that the rules allow, strongest tier first."""
    if not (
        host.arch == wanted.arch
        and (not wanted.countries or host.policy.country in wanted.countries)
        and (host.download_bps or 0) >= wanted.bandwidth_bps
        and window_of(host.policy, NOW).open
    ):
        return
    for tier in Isolation:
        if not (tier.satisfies(wanted.isolation) and host.offer.permits(tier, wanted.network)):
            continue
        for gpus in combinations(
            [g for g in host.offer.gpus if card_suits(g, wanted, tier)], wanted.gpu_count
        ):
            claim = Claim(
                wanted.millicores, wanted.memory_bytes, wanted.disk_bytes, tuple(g.uuid for g in gpus)
            )
            price = price_of(PRICES, host.policy, wanted, gpus)
            limit = wanted.max_price_micros or 2 * price_of(PRICES, Policy(), wanted, gpus)
            if price <= limit and host.offer.covers([host.used, *claims, claim]):
                yield claim, tier, price


@examples
@given(worlds)
def test_a_plan_gives_only_what_the_rules_allow_and_leaves_no_task_that_had_a_place(rng):
    hosts, queue = any_world(rng)
    by_id, claims = {host.id: host for host in hosts}, defaultdict(list)
    result = plan(fleet_of(*hosts), queue, {}, NOW)
    for each in result.placements:
        wanted = queue[each.task_id].shape
        lawful = list(lawful_terms(by_id[each.machine_id], claims[each.machine_id], wanted))
        claim = structs.replace(each.claim, gpu_uuids=tuple(sorted(each.claim.gpu_uuids)))
        assert (claim, each.isolation, each.price_micros) in lawful
        assert each.isolation is lawful[0][1]
        if wanted.max_price_micros or by_id[each.machine_id].policy.min_gpu_price_micros == 0:
            assert each.price_micros == min(price for _, tier, price in lawful if tier is each.isolation)
        assert each.price_micros >= least_price(PRICES, wanted)
        claims[each.machine_id].append(each.claim)
    assert sorted([*result.waiting, *(each.task_id for each in result.placements)]) == list(range(len(queue)))
    for task_id, why in result.waiting.items():
        assert sum(why.values()) == len(hosts)
        with_room = [host for host in hosts if any(lawful_terms(host, claims[host.id], queue[task_id].shape))]
        assert len(with_room) <= why.get("reserved", 0) + why.get("kept_for_gpu", 0)
        assert "failed_here" not in why


@examples
@given(worlds)
def test_quotes_list_exactly_the_machines_that_the_rules_allow(rng):
    hosts, queue = any_world(rng)
    wanted = queue[0].shape
    quoted = {each.machine_id for each in quote(fleet_of(*hosts), wanted, NOW, len(hosts))}
    assert quoted == {host.id for host in hosts if any(lawful_terms(host, [], wanted))}


@settings(examples, max_examples=100)
@given(worlds)
def test_a_plan_depends_on_neither_the_order_of_the_machines_nor_that_of_the_queue(rng):
    hosts, queue = any_world(rng)
    standings = {"a": Standing(recent_usage=50_000, gpus_left=2)}
    first = plan(fleet_of(*hosts), queue, standings, NOW)
    copies = [replace(each, shape=replace(each.shape)) for each in reversed(queue)]
    assert plan(fleet_of(*reversed(hosts)), copies, standings, NOW) == first


@settings(examples, max_examples=30)
@given(worlds)
def test_a_batch_chooses_as_its_tasks_would_one_at_a_time(rng):
    hosts = [any_machine(rng, f"m{number}") for number in range(rng.choice([5, 300]))]
    wanted = any_shape(rng)
    queue = [task(number, wanted, waited=GPU_GUARD_PATIENCE) for number in range(20)]
    fleet = fleet_of(*hosts)
    singly = [placement for each in queue for placement in plan(fleet, [each], {}, NOW).placements]
    assert plan(fleet_of(*hosts), queue, {}, NOW).placements == singly
