from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rvp.core.errors import InvalidInputError
from rvp.core.gpus import parse_model
from rvp.core.metering import HOUR_MS, settle
from rvp.core.placement.fleet import Fleet
from rvp.core.placement.planner import quote
from rvp.core.policy import Policy
from rvp.core.pricing import DEFAULT_GPU_PRICES, MAX_FEE_BP, MAX_UNIT_PRICE_MICROS, least_price, price_of
from rvp.core.spec import MAX_GPUS
from rvp.core.units import GIB
from tests.support.fleets import NOW, PRICES, card, machine, shape


@pytest.mark.parametrize(
    ("name", "mib", "micros"),
    [
        ("NVIDIA GeForce RTX 4090", 24564, 300_000),
        ("NVIDIA A100-PCIE-40GB", 40960, 700_000),
        ("NVIDIA A100-SXM4-80GB", 81920, 900_000),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, 16 * 8000),
        ("Graphics Device", None, 2 * 8000),
    ],
)
def test_a_card_costs_its_closest_entry_or_else_by_its_memory(name, mib, micros):
    assert price_of(PRICES, Policy(), shape(cores=0.5, gib=2), [card(0, name, mib)]) == 7000 + micros


def test_only_a_price_below_the_owners_minimum_is_raised():
    policy = Policy(min_gpu_price_micros=170_000, min_core_price_micros=4000)
    cards = [card(0), card(1, "RTX 3060", 12288)]
    assert price_of(PRICES, policy, shape(), cards) == 11_000 + 300_000 + 200_000


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.integers(0, 10**7), st.integers(0, 10**6), st.integers(0, MAX_FEE_BP), st.integers(100, 64_000))
def test_the_provider_gets_their_minimum_after_the_fee(min_gpu, min_core, fee_bp, millicores):
    prices = replace(PRICES, fee_bp=fee_bp, memory_gib_micros=0)
    policy = Policy(min_gpu_price_micros=min_gpu, min_core_price_micros=min_core)
    price = price_of(prices, policy, shape(cores=millicores / 1000), [card(0), card(1)])
    assert 1000 * settle(price, fee_bp, 0, HOUR_MS).earning >= 2000 * min_gpu + min_core * millicores


@pytest.mark.parametrize(
    ("needs", "cards_micros"),
    [
        ({}, 0),
        ({"gpu_count": 2, "gpu_models": ("4090",)}, 600_000),
        ({"gpu_count": 1, "gpu_models": ("4090", "rtx3060")}, 50_000),
        ({"gpu_count": 1, "gpu_models": ("A100",)}, 700_000),
        ({"gpu_count": 1, "gpu_models": ("L40",), "gpu_memory_bytes": 48 * GIB}, 48 * 8000),
        ({"gpu_count": 1}, 2 * 8000),
    ],
)
def test_the_least_price_takes_the_cheapest_card_that_could_match(needs, cards_micros):
    assert least_price(PRICES, shape(**needs)) == 11_000 + cards_micros


def test_the_dearest_possible_job_is_priced_exactly_in_columns():
    most = MAX_UNIT_PRICE_MICROS
    prices = replace(PRICES, fee_bp=MAX_FEE_BP, memory_gib_micros=most)
    policy, cards = (
        Policy(min_gpu_price_micros=most, min_core_price_micros=most),
        list(map(card, range(MAX_GPUS))),
    )
    wanted = shape(cores=1024, gib=16 * 1024, gpu_count=MAX_GPUS)
    price = price_of(prices, policy, wanted, cards)
    fleet = Fleet(prices)
    fleet.upsert(machine(cores=1024, gib=16 * 1024, gpus=cards, policy=policy))
    assert quote(fleet, replace(wanted, max_price_micros=price), NOW, 1)[0].price_micros == price
    assert quote(fleet, replace(wanted, max_price_micros=price - 1), NOW, 1) == []


@pytest.mark.parametrize("change", [{"fee_bp": 10_000}, {"core_micros": -1}, {"gpu_micros": {"T4": 10**12}}])
def test_a_price_list_out_of_range_is_refused(change):
    with pytest.raises(InvalidInputError, match="must be between"):
        replace(PRICES, **change)


def test_each_default_entry_prices_its_own_model():
    prices = replace(PRICES, gpu_micros=DEFAULT_GPU_PRICES)
    assert {name: prices.of_gpu(parse_model(name)) for name in DEFAULT_GPU_PRICES} == DEFAULT_GPU_PRICES
