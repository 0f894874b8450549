"""Sizes, durations, bit rates and core counts, read as people type them."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal

from rvp.core.errors import InvalidInputError

KIB, MIB, GIB, TIB = (1024**power for power in (1, 2, 3, 4))
MAX_QUANTITY_CHARS = 40

_NUMBER = r"[0-9.,]+"
_QUANTITY = re.compile(rf"({_NUMBER})\s*(\D*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_PLAIN = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")


def _spellings(table: Mapping[str, int]) -> dict[str, int]:
    return {word: factor for words, factor in table.items() for word in words.split()}


_BYTES = _spellings(
    {
        "b byte bytes б": 1,
        "k kb ki kib к кб киб": KIB,
        "m mb mi mib м мб миб": MIB,
        "g gb gi gib г гб гиб": GIB,
        "t tb ti tib т тб тиб": TIB,
    }
)
_BITS = _spellings(
    {
        "bit bps бит": 1,
        "kbit kbps кбит": 10**3,
        "mbit mbps мбит": 10**6,
        "gbit gbps гбит": 10**9,
    }
)
_SECONDS = _spellings(
    {
        "s sec secs second seconds с сек": 1,
        "m min mins minute minutes м мин": 60,
        "h hr hrs hour hours ч час часа часов": 3600,
        "d day days д дн день дня дней": 86400,
    }
)


def _tidy(text: str) -> str:
    if len(text) > MAX_QUANTITY_CHARS:
        raise InvalidInputError(f"{text[:20]!r}... is longer than {MAX_QUANTITY_CHARS} characters")
    return text.strip().lower()


def parse_number(text: str) -> Decimal:
    """A number of zero or more. A comma is a decimal point unless it could be a thousands mark."""
    tidy = _tidy(text)
    if _THOUSANDS.fullmatch(tidy):
        raise InvalidInputError(
            f"{tidy!r} is ambiguous: write {tidy.replace(',', '')} or {tidy.replace(',', '.')}"
        )
    if not _PLAIN.fullmatch(plain := tidy.replace(",", ".")):
        raise InvalidInputError(f"{text!r} is not a number of zero or more, such as 2 or 0.5")
    return Decimal(plain)


def _scaled(text: str, units: Mapping[str, int], what: str, example: str) -> Decimal:
    match = _QUANTITY.fullmatch(_tidy(text))
    if match and not match[2]:
        raise InvalidInputError(f"{text!r} needs a unit, as in {match[1]}{example}")
    if not match or match[2].strip() not in units:
        raise InvalidInputError(f"{text!r} is not {what}, such as 16{example}")
    return parse_number(match[1]) * units[match[2].strip()]


def parse_size(text: str) -> int:
    """Bytes. Units are binary however they are spelled, as in Docker."""
    return int(_scaled(text, _BYTES, "a size", "GB"))


def parse_bit_rate(text: str) -> int:
    """Bits a second. Units are decimal."""
    return int(_scaled(re.sub(r"/[sс]$", "", _tidy(text)), _BITS, "a bit rate", "Mbit"))


def parse_duration(text: str) -> timedelta:
    """One or more amounts with units, such as `90s` or `1h 30m`, to the millisecond."""
    parts = re.split(r"(?<=[^0-9.,\s])\s*(?=[0-9])", _tidy(text))
    seconds = sum(_scaled(part, _SECONDS, "a duration", "m") for part in parts)
    if seconds > timedelta.max.days:
        raise InvalidInputError(f"{text!r} is too long a time")
    return timedelta(milliseconds=int(seconds * 1000))


def parse_millicores(text: str) -> int:
    return int(parse_number(text) * 1000)


def to_ms(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)


def format_size(size_bytes: int) -> str:
    """For people: rounded, in the largest unit that fits."""
    for unit, factor in (("TB", TIB), ("GB", GIB), ("MB", MIB), ("KB", KIB)):
        if size_bytes >= factor:
            return f"{round(size_bytes / factor, 1):g} {unit}"
    return f"{size_bytes} B"


def format_bit_rate(bits_per_s: int) -> str:
    """Exact, so that `parse_bit_rate` reads it back."""
    for unit, factor in (("Gbit", 10**9), ("Mbit", 10**6), ("kbit", 10**3)):
        if bits_per_s and bits_per_s % factor == 0:
            return f"{bits_per_s // factor}{unit}"
    return f"{bits_per_s}bit"


def format_duration(duration: timedelta) -> str:
    """Exact, so that `parse_duration` reads it back."""
    hours, rest_ms = divmod(to_ms(duration), 3_600_000)
    minutes, rest_ms = divmod(rest_ms, 60_000)
    parts = ((hours, "h"), (minutes, "m"), (Decimal(rest_ms) / 1000, "s"))
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"
