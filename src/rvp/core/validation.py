"""Pydantic's errors as one line for a person. The input is never quoted here: it may be a password."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rvp.core.errors import InvalidInputError

MAX_ERRORS_SHOWN = 3
MAX_KEY_CHARS = 60
MAX_PROBLEM_CHARS = 400

M = TypeVar("M", bound=BaseModel)

_REQUEST_PARTS = ("body", "query", "path", "header")  # FastAPI puts one of these first.
_WORDING = {
    "missing": "is required",
    "model_type model_attributes_type dict_type": "must be keys with values",
    "list_type": "must be a list",
    "string_type": "must be a text",
    "string_unicode": "must be valid Unicode",
    "int_type int_parsing int_from_float": "must be a whole number",
    "bool_type bool_parsing": "must be true or false",
    "string_too_short": "is too short: the least length is {min_length}",
    "string_too_long": "must have at most {max_length} characters",
    "too_long": "must have at most {max_length} entries",
    "enum literal_error": "must be {expected}",
    "timezone_aware": "needs a time zone, as in 2030-01-31T12:00:00Z",
    "ip_any_address": "must be an IP address",
    "recursion_loop": "is nested too deeply",
}
_PROBLEMS = {kind: text for kinds, text in _WORDING.items() for kind in kinds.split()}


def validated(model: type[M], data: object) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidInputError(describe_errors(error.errors())) from None


def describe_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Takes what `errors()` gives, on pydantic's exception or FastAPI's."""
    lines = list(dict.fromkeys(map(_describe, errors)))
    hidden = len(lines) - MAX_ERRORS_SHOWN
    return "; ".join(lines[:MAX_ERRORS_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")


def _describe(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid":
        return "the body is not valid JSON"
    location = [part for part in error.get("loc", ()) if part != "[key]"]
    if len(location) > 1 and location[0] in _REQUEST_PARTS:
        del location[0]
    path = "".join(
        f"[{part}]" if isinstance(part, int) else f".{_escaped(part, MAX_KEY_CHARS)}" for part in location
    ).removeprefix(".")
    if wording := _PROBLEMS.get(error["type"]):
        return (
            f"{path or 'the input'} {_escaped(wording.format_map(error.get('ctx', {})), MAX_PROBLEM_CHARS)}"
        )
    problem = _escaped(error["msg"].removeprefix("Value error, ").removesuffix("."), MAX_PROBLEM_CHARS)
    return problem if path in ("", "body") else f"{path}: {problem}"


def _escaped(text: str, max_chars: int) -> str:
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:max_chars])
    return shown + ("..." if len(text) > max_chars else "")
