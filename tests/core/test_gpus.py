import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rvp.core.gpus import describe_gpu, model_of, nominal_memory, parse_model
from rvp.core.units import GIB, MIB
from tests.support.fleets import card

REPORTED = [
    ("NVIDIA A100-SXM4-80GB", 81920, "A100 SXM4 80 GB"),
    ("NVIDIA A10G", 23028, "A10G 24 GB"),
    ("Tesla T4", 15360, "T4 16 GB"),
    ("NVIDIA GeForce RTX 3060", 12288, "RTX 3060 12 GB"),
    ("NVIDIA GeForce RTX 3090", 24576, "RTX 3090 24 GB"),
    ("NVIDIA GeForce RTX 4090", 24564, "RTX 4090 24 GB"),
    ("NVIDIA GeForce RTX 2080 Ti", 11264, "RTX 2080 Ti 11 GB"),
    ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, "RTX 4090 Laptop 16 GB"),
    ("NVIDIA RTX 4000 SFF Ada Generation", 20475, "RTX 4000 SFF Ada 20 GB"),
    ("NVIDIA H100 80GB HBM3", 81559, "H100 HBM3 80 GB"),
    ("Quadro P400", 1998, "Quadro P400 2 GB"),
    ("Graphics Device", 5912, "Graphics Device 6 GB"),
    ("NVIDIA GeForce GT 710", 512, "GT 710 512 MB"),
    ("NVIDIA GeForce RTX 3070", None, "RTX 3070"),
]


def matches(typed, name, mib=24564):
    return parse_model(typed).includes(model_of(card(0, name, mib)))


@pytest.mark.parametrize(("name", "mib", "listed"), REPORTED)
def test_a_card_is_listed_as_it_is_sold_and_can_be_asked_for_by_either_name(name, mib, listed):
    assert describe_gpu(card(0, name, mib)) == listed
    assert matches(listed, name, mib)
    assert matches(name, name, mib)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *(
            (typed, "NVIDIA GeForce RTX 4090")
            for typed in ("4090", "rtx4090", "RTX 4090", "rtx-4090", "RTX_4090")
        ),
        ("4090 24gb", "NVIDIA GeForce RTX 4090"),
        ("GeForceRTX4090", "NVIDIA GeForce RTX 4090"),
        ("3090ti", "NVIDIA GeForce RTX 3090 Ti"),
        ("rtx4070tisuper", "NVIDIA GeForce RTX 4070 Ti SUPER"),
        ("4090 mobile", "NVIDIA GeForce RTX 4090 Laptop GPU"),
        ("4090d", "NVIDIA GeForce RTX 4090 D"),
        ("gt710", "NVIDIA GeForce GT 710"),
        ("a100", "NVIDIA A100-SXM4-80GB"),
        ("A100 SXM", "NVIDIA A100-SXM4-80GB"),
        ("t4", "Tesla T4"),
        ("rtxa5000", "NVIDIA RTX A5000"),
        ("titan rtx", "NVIDIA TITAN RTX"),
    ],
)
def test_a_model_matches_however_it_is_typed(typed, name):
    assert matches(typed, name)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "NVIDIA GeForce RTX 4090 Laptop GPU"),
        ("3090", "NVIDIA GeForce RTX 3090 Ti"),
        ("3090 Ti", "NVIDIA GeForce RTX 3090"),
        ("4070 Ti", "NVIDIA GeForce RTX 4070 Ti SUPER"),
        ("A10", "NVIDIA A100-SXM4-80GB"),
        ("A10", "NVIDIA A10G"),
        ("A100 PCIe", "NVIDIA A100-SXM4-80GB"),
        ("4090 48GB", "NVIDIA GeForce RTX 4090"),
        ("RTX 4000", "NVIDIA RTX A4000"),
        ("RTX 4000", "NVIDIA RTX 4000 SFF Ada Generation"),
        ("L40", "NVIDIA L40S"),
        ("titan rtx", "GeForce GTX TITAN"),
        ("409", "NVIDIA GeForce RTX 4090"),
    ],
)
def test_a_similar_name_is_another_model(typed, name):
    assert not matches(typed, name)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.integers(0, 2**41), st.integers(0, 4 * GIB))
def test_nominal_memory_is_near_the_reported_and_never_falls_as_that_grows(reported, more):
    assert reported - 52 * MIB <= nominal_memory(reported) <= max(reported * 1.09, reported + GIB)
    assert nominal_memory(reported) <= nominal_memory(reported + more)
