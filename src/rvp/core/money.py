"""Money is an integer count of millionths inside, and a decimal string outside."""

from decimal import Decimal

from rvp.core.errors import InvalidInputError
from rvp.core.units import parse_number

MICROS = 1_000_000
MAX_AMOUNT = Decimal(1_000_000_000)


def parse_amount(text: str) -> Decimal:
    amount = parse_number(text)
    if amount > MAX_AMOUNT:
        raise InvalidInputError(f"{text!r} is more than the largest amount, {MAX_AMOUNT}")
    if amount != round(amount, 6):
        raise InvalidInputError(f"{text!r} has more than 6 decimal places")
    return amount


def to_micros(amount: Decimal) -> int:
    return int(amount * MICROS)


def from_micros(micros: int) -> Decimal:
    return Decimal(micros).scaleb(-6)


def format_amount(amount: Decimal) -> str:
    """Exact, with at least two decimal places and never an exponent."""
    whole, _, fraction = f"{amount:.6f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"
