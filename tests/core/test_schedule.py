from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rvp.core.errors import InvalidInputError
from rvp.core.policy import Policy
from rvp.core.schedule import MAX_RANGES, MAX_SCHEDULE_CHARS, Window, parse_schedule, window_of

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("schedule", "zone", "now", "is_open", "until"),
    [
        ("23:00-06:00", "UTC", "2026-01-07 22:59", False, "2026-01-07 23:00"),
        ("23:00-06:00", "UTC", "2026-01-08 05:59:59.999", True, "2026-01-08 06:00"),
        ("23:00-06:00", "UTC", "2026-01-08 06:00", False, "2026-01-08 23:00"),
        ("23:00-06:00", "Europe/Moscow", "2026-01-07 20:00", True, "2026-01-08 03:00"),
        # An overnight window belongs to the day it starts. 2026-01-05 is a Monday.
        ("mon 23:00-07:00", "UTC", "2026-01-05 03:00", False, "2026-01-05 23:00"),
        ("sun 23:00-07:00", "UTC", "2026-01-05 03:00", True, "2026-01-05 07:00"),
        ("mon-fri 23:00-07:00; sat,sun 00:00-24:00", "UTC", "2026-01-09 23:30", True, "2026-01-12 00:00"),
        ("9-12, 12-15, 14-16", "UTC", "2026-01-05 09:00", True, "2026-01-05 16:00"),
        # The clocks go forward, then back.
        ("02:00-04:00", "America/New_York", "2019-03-10 00:00", False, "2019-03-10 07:00"),
        ("02:00-04:00", "America/New_York", "2019-03-10 07:00", True, "2019-03-10 08:00"),
        ("02:00-04:00", "America/New_York", "2019-03-10 08:00", False, "2019-03-11 06:00"),
        ("sun 02:10-02:50", "America/New_York", "2019-03-04 00:00", False, "2019-03-17 06:10"),
        ("23:00-07:00", "America/New_York", "2019-11-03 03:00", True, "2019-11-03 12:00"),
    ],
)
def test_the_window_at_a_moment(schedule, zone, now, is_open, until):
    assert window_of(Policy(schedule=schedule, timezone=zone), at(now)) == Window(is_open, at(until))


@pytest.mark.parametrize("schedule", [None, "00:00-24:00", "7-19; 19-7", "weekdays; weekends"])
def test_a_schedule_with_no_gap_never_closes(schedule):
    assert window_of(Policy(schedule=schedule), at("2026-01-11 23:59")) == Window(open=True, until=None)


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("mon-fri 23:00-07:00; sat,sun 00:00-24:00", "mon-fri 23:00-07:00; sat,sun 00:00-24:00"),
        (" Saturday, SUNDAY ;Mon – Fri  23:00 — 7:00;", "mon-fri 23:00-07:00; sat,sun 00:00-24:00"),
        ("Пн-Пт 23.00-7.00, сб, вс 0-24", "mon-fri 23:00-07:00; sat,sun 00:00-24:00"),
        ("будни 9:00-18:00", "mon-fri 09:00-18:00"),
        ("mon-fri: 9:00-18:00", "mon-fri 09:00-18:00"),
        ("daily 18-0 9-12", "09:00-12:00,18:00-24:00"),
        ("fri-mon 1:00-2:00", "mon,fri-sun 01:00-02:00"),
        ("tue 1-2\nmon 1-2", "mon,tue 01:00-02:00"),
    ],
)
def test_a_schedule_is_read_as_people_type_it(typed, canonical):
    assert str(parse_schedule(typed, "UTC")) == canonical


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("13:239-14:00", "'13:239' is not a time"),
        ("23:00-24:01", "'24:01' is not a time"),
        ("9am-5pm", "'9am' is not a time"),
        ("mon 9:00", "'9:00' is not a range"),
        ("mon-fry 9-17", "'mon-fry' is not a day"),
        ("9:00-9:00", "write 00:00-24:00"),
        ("24:00-07:00", "start at 00:00"),
        ("23:00-07:00 mon-fri", "put them first"),
        (" ; ", "empty"),
        ("1-2;" * MAX_SCHEDULE_CHARS, "characters"),
        (",".join(f"1:{minute:02}-3" for minute in range(MAX_RANGES + 1)), "ranges at most"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_schedule_names_its_bad_part(typed, named):
    with pytest.raises(InvalidInputError, match=named):
        parse_schedule(typed, "UTC")


@pytest.mark.parametrize(
    "zone", ["Mars/Base", "Europe", "UTC+3", "", "localtime", "../zoneinfo/UTC", "A" * 999]
)
def test_an_unknown_zone_is_named(zone):
    with pytest.raises(InvalidInputError, match="is not a time zone"):
        parse_schedule("9-17", zone)


@pytest.mark.parametrize(("text", "hours"), [("23-7", 8), ("sat,sun; mon 0-6; wed 1-2", 54)])
def test_the_longest_window_counts_across_midnights_and_the_end_of_the_week(text, hours):
    assert parse_schedule(text, "UTC").longest == timedelta(hours=hours)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.text("monfri0123459:.-–,; \nпт²٣", max_size=20))
def test_any_text_is_refused_clearly_or_reads_back_the_same(text):
    schedule = None
    with suppress(InvalidInputError):
        schedule = parse_schedule(text, "UTC")
    assert schedule is None or parse_schedule(str(schedule), "UTC") == schedule


# Each is within a day of a clock change: of an hour, of half an hour, at midnight, and of a whole day.
CHANGES = [
    ("America/New_York", "2019-03-10"),
    ("America/New_York", "2019-11-03"),
    ("Europe/Berlin", "2026-03-29"),
    ("Europe/Berlin", "2026-10-25"),
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Australia/Lord_Howe", "2024-10-06"),
    ("America/Santiago", "2024-04-07"),
    ("America/Havana", "2024-03-10"),
    ("Pacific/Apia", "2011-12-30"),
    ("Asia/Kathmandu", "1986-01-01"),
]
QUARTER = timedelta(minutes=15)
quarters = st.integers(0, 16) | st.integers(0, 95)
rules = st.tuples(st.sets(st.integers(0, 6), min_size=1), quarters, quarters).filter(lambda r: r[1] != r[2])


def on_the_wall(week, zone, moment):
    wall = moment.astimezone(ZoneInfo(zone))
    day, quarter = wall.weekday(), wall.hour * 4 + wall.minute // 15
    return any(
        (day in days and start <= quarter < end)
        if start < end
        else (day in days and quarter >= start) or ((day - 1) % 7 in days and quarter < end)
        for days, start, end in week
    )


@settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.lists(rules, min_size=1, max_size=3),
    st.sampled_from(CHANGES),
    st.integers(-96, 48),
    st.integers(0, 899),
)
def test_windows_follow_the_wall_clock_across_zones_and_clock_changes(week, change, offset, seconds):
    text = ";".join(
        f"{','.join(DAYS[day] for day in days)} {start // 4}:{start % 4 * 15:02}-{end // 4}:{end % 4 * 15:02}"
        for days, start, end in week
    )
    zone, start = change[0], at(change[1]) + offset * QUARTER
    is_open = on_the_wall(week, zone, start)
    later = (start + step * QUARTER for step in range(15 * 96))
    until = next((moment for moment in later if on_the_wall(week, zone, moment) != is_open), None)
    schedule = parse_schedule(text, zone)
    assert schedule.window(start + timedelta(seconds=seconds)) == Window(is_open, until)
    assert parse_schedule(str(schedule), zone) == schedule
