import random
import statistics

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rvp.core.placement.facts import History
from rvp.core.placement.planner import quote
from rvp.core.reliability import survival
from tests.support.fleets import HOUR, NOW, fleet_of, machine, shape

HOUR_S = 3600
seconds = st.floats(0, 1e9)
histories = st.builds(History, seconds, st.integers(0, 100_000))


@pytest.mark.parametrize("uptime_h", [0, 1, 8])
def test_the_forecast_matches_how_often_a_volunteer_pc_lasts_another_hour(uptime_h):
    generator = random.Random(1)
    periods = [generator.weibullvariate(2.964 * HOUR_S, 0.393) for _ in range(40_000)]
    past, future = periods[:20_000], periods[20_000:]
    lasted = statistics.mean(each > (uptime_h + 1) * HOUR_S for each in future if each > uptime_h * HOUR_S)
    forecast = survival(History(sum(past), len(past)), uptime_h * HOUR_S, HOUR_S)
    assert forecast == pytest.approx(lasted, abs=0.02)


def test_a_new_machine_earns_its_rating_by_staying_up():
    assert survival(History(), 0, HOUR_S) == pytest.approx(2 / 3)
    assert survival(History(), 24 * HOUR_S, HOUR_S) > 0.98


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(histories, seconds, seconds, st.floats(1, 1e6))
def test_uptime_and_time_online_help_while_losses_and_a_longer_task_hurt(history, uptime_s, horizon_s, more):
    chance, slack = survival(history, uptime_s, horizon_s), 1e-9
    assert 0 <= chance <= 1
    assert survival(history, uptime_s + more, horizon_s) >= chance - slack
    assert survival(History(history.online_s + more, history.losses), uptime_s, horizon_s) >= chance - slack
    assert survival(history, uptime_s, horizon_s + more) <= chance + slack
    assert survival(History(history.online_s, history.losses + 1), uptime_s, horizon_s) <= chance + slack


def test_a_clock_that_stepped_back_counts_as_no_uptime():
    assert survival(History(), -60, HOUR_S) == survival(History(), 0, HOUR_S)


def test_placement_uses_the_same_chance():
    history = History(500 * HOUR_S, 40)
    fleet = fleet_of(machine(history=history, online_since=NOW - 3 * HOUR))
    (offer,) = quote(fleet, shape(duration=6 * HOUR), NOW, 1)
    assert offer.reliability == pytest.approx(survival(history, 3 * HOUR_S, 6 * HOUR_S))
