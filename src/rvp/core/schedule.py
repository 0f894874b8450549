"""The owner's weekly schedule. It is open whenever the owner's wall clock is inside one of its ranges."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from rvp.core.errors import InvalidInputError
from rvp.core.policy import Policy

MAX_SCHEDULE_CHARS = 2000
MAX_RANGES = 50
MAX_TIMEZONE_CHARS = 64

_DAY_S = 86_400
_WEEK_S = 7 * _DAY_S
_EXAMPLE = "mon-fri 23:00-07:00; sat,sun 00:00-24:00"
_DAY_NAMES = [
    names.split()
    for names in (
        "mon monday mo пн пон понедельник",
        "tue tuesday tu tues вт вто вторник",
        "wed wednesday we ср сре среда среду",
        "thu thursday th thur thurs чт чет четверг",
        "fri friday fr пт пят пятница пятницу",
        "sat saturday sa сб суб суббота субботу",
        "sun sunday su вс вск вос воскресенье",
    )
]
_DAYS = {name: day for day, names in enumerate(_DAY_NAMES) for name in names}
_DAY_GROUPS = {
    **dict.fromkeys(("daily", "everyday", "ежедневно"), range(7)),
    **dict.fromkeys(("weekdays", "будни"), range(5)),
    **dict.fromkeys(("weekend", "weekends", "выходные"), range(5, 7)),
}
_DASH = re.compile(r"\s*[-\u2010-\u2015\u2212]+\s*")
_TIME = re.compile(r"([0-9]{1,2})(?:[:.]([0-5][0-9]))?")
_ZONE = re.compile(r"[A-Z][A-Za-z0-9_+-]*(/[A-Za-z0-9_+-]+){0,2}")

_Range = tuple[int, int, int]  # Its day (Monday is 0), and its start and end in seconds after midnight.


@dataclass(frozen=True)
class Window:
    open: bool
    until: datetime | None  # When that changes; None when it never does.


@dataclass(frozen=True)
class Schedule:
    ranges: frozenset[_Range]
    zone: ZoneInfo

    def __str__(self) -> str:
        days_of: dict[tuple[int, int], list[int]] = defaultdict(list)
        for day, start_s, end_s in sorted(self.ranges):
            days_of[start_s, end_s].append(day)
        times_of: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for (start_s, end_s), days in sorted(days_of.items()):
            times_of[tuple(days)].append(f"{_format_time(start_s)}-{_format_time(end_s)}")
        rules = (f"{_format_days(days)} {','.join(times)}" for days, times in sorted(times_of.items()))
        return "; ".join(rule.strip() for rule in rules)

    @cached_property
    def longest(self) -> timedelta | None:
        """Its longest window in a week with no clock change; None when it never closes."""
        if self._edges == [0, _WEEK_S]:
            return None
        lengths = [end - start for start, end in zip(self._edges[::2], self._edges[1::2], strict=True)]
        if self._edges[0] == 0 and self._edges[-1] == _WEEK_S:
            lengths.append(lengths[0] + lengths[-1])
        return timedelta(seconds=max(lengths))

    def window(self, now: datetime) -> Window:
        if self.longest is None:
            return Window(open=True, until=None)
        at_s = int(now.timestamp())
        was_open = self._is_open(at_s)
        while self._is_open(at_s) == was_open:
            at_s = self._next_stop(at_s)
        return Window(was_open, datetime.fromtimestamp(at_s, UTC))

    @cached_property
    def _edges(self) -> list[int]:
        """The seconds of the week at which it opens and closes, in turn."""
        spans = []
        for day, start_s, end_s in self.ranges:
            opens, closes = day * _DAY_S + start_s, (day + (end_s < start_s)) * _DAY_S + end_s
            spans.append((opens, min(closes, _WEEK_S)))
            if closes > _WEEK_S:
                spans.append((0, closes - _WEEK_S))
        edges: list[int] = []
        for opens, closes in sorted(spans):
            if edges and opens <= edges[-1]:
                edges[-1] = max(edges[-1], closes)
            else:
                edges += (opens, closes)
        return edges

    def _wall_s(self, at_s: int) -> int:
        wall = datetime.fromtimestamp(at_s, self.zone)
        return wall.weekday() * _DAY_S + wall.hour * 3600 + wall.minute * 60 + wall.second

    def _is_open(self, at_s: int) -> bool:
        return bisect_right(self._edges, self._wall_s(at_s)) % 2 == 1

    def _next_stop(self, at_s: int) -> int:
        """The next edge or midnight, or the clock change that comes before it."""
        wall_s = self._wall_s(at_s)
        ahead = self._edges[bisect_right(self._edges, wall_s) :]
        step_s = min([*ahead[:1], wall_s - wall_s % _DAY_S + _DAY_S]) - wall_s

        def clock_changed(after_s: int) -> bool:
            return self._wall_s(at_s + after_s) != (wall_s + after_s) % _WEEK_S

        if clock_changed(step_s):
            step_s = bisect_right(range(step_s), False, key=clock_changed)
        return at_s + step_s


def window_of(policy: Policy, now: datetime) -> Window:
    """By the schedule alone: a pause is a separate matter."""
    if policy.schedule is None:
        return Window(open=True, until=None)
    return parse_schedule(policy.schedule, policy.timezone).window(now)


@lru_cache(maxsize=4096)
def parse_schedule(text: str, timezone: str) -> Schedule:
    if len(text) > MAX_SCHEDULE_CHARS:
        raise InvalidInputError(f"a schedule may be {MAX_SCHEDULE_CHARS} characters long at most")
    ranges = frozenset(each for rule in re.split(r"[;\n]", text.lower()) for each in _parse_rule(rule))
    if not ranges:
        raise InvalidInputError(f"the schedule is empty; write one such as {_EXAMPLE!r}")
    if len({each[1:] for each in ranges}) > MAX_RANGES:
        raise InvalidInputError(f"a schedule may have {MAX_RANGES} different time ranges at most")
    return Schedule(ranges, parse_timezone(timezone))


def parse_timezone(text: str) -> ZoneInfo:
    """An IANA name, in any case. The result's `key` is its proper spelling."""
    name = text.strip().replace(" ", "_")
    if len(name) <= MAX_TIMEZONE_CHARS:
        # The exact spelling comes first, because listing the zones reads every one of their files.
        if _ZONE.fullmatch(name):
            with suppress(KeyError, ValueError, OSError):
                return ZoneInfo(name)
        if proper := _zone_names().get(name.lower()):
            return ZoneInfo(proper)
    raise InvalidInputError(f"{text[:MAX_TIMEZONE_CHARS]!r} is not a time zone, such as Europe/Moscow or UTC")


@cache
def _zone_names() -> dict[str, str]:
    # The pattern leaves out "localtime", which would mean one zone on the server and another on the PC.
    return {name.lower(): name for name in available_timezones() if _ZONE.fullmatch(name)}


def _parse_rule(rule: str) -> Iterator[_Range]:
    """Days, then their times. More days after those begin a new rule, since people also write a comma."""
    days: set[int] = set()
    timed = dangling = False
    for word in re.findall(r"[^\s,]+", _DASH.sub("-", rule)):
        if word[0].isdigit():
            times = _parse_times(word)
            yield from ((day, *times) for day in days or range(7))
            timed, dangling = True, False
        else:
            if timed and not dangling:
                days, dangling = set(), True
            days.update(_parse_days(word))
    if dangling:
        raise InvalidInputError(f"{rule.strip()[:60]!r} ends with days; put them first, as in {_EXAMPLE!r}")
    if not timed:
        yield from ((day, 0, _DAY_S) for day in days)


def _parse_days(word: str) -> Iterable[int]:
    names = [name.rstrip(".:") for name in word.split("-")]
    if len(names) == 1 and names[0] in _DAY_GROUPS:
        return _DAY_GROUPS[names[0]]
    if len(names) > 2 or not all(name in _DAYS for name in names):
        raise InvalidInputError(f"{word[:40]!r} is not a day or a range of days, such as sat or mon-fri")
    first, last = _DAYS[names[0]], _DAYS[names[-1]]
    return [(first + offset) % 7 for offset in range((last - first) % 7 + 1)]


def _parse_times(word: str) -> tuple[int, int]:
    parts = word.split("-")
    if len(parts) != 2 or not all(parts):
        raise InvalidInputError(f"{word[:40]!r} is not a range of times, such as 23:00-07:00")
    start_s, end_s = map(_parse_time, parts)
    if start_s == _DAY_S:
        raise InvalidInputError(f"{word!r} starts when its day is over; start at 00:00 of the next day")
    if start_s == end_s:
        raise InvalidInputError(f"{word!r} ends when it starts; for a whole day, write 00:00-24:00")
    return start_s, end_s or _DAY_S


def _parse_time(text: str) -> int:
    match = _TIME.fullmatch(text)
    if not match or (seconds := int(match[1]) * 3600 + int(match[2] or 0) * 60) > _DAY_S:
        raise InvalidInputError(f"{text[:40]!r} is not a time between 00:00 and 24:00")
    return seconds


def _format_time(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}"


def _format_days(days: tuple[int, ...]) -> str:
    if len(days) == 7:
        return ""
    runs: list[list[str]] = []
    for day in days:
        if day - 1 not in days:
            runs.append([])
        runs[-1].append(_DAY_NAMES[day][0])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)
