"""Results on standard output: one JSON value, or plain columns that `awk` can read."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel
from rich.cells import cell_len

from rvp.cli.notices import notice, printable
from rvp.core.money import format_amount
from rvp.core.units import format_size

M = TypeVar("M", bound=BaseModel)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def group(summary: str) -> typer.Typer:
    return typer.Typer(help=summary, no_args_is_help=True, add_completion=False, rich_markup_mode=None)


def print_json(value: BaseModel | Iterable[BaseModel]) -> None:
    """In ASCII, which every console can show and none obeys."""
    if isinstance(value, BaseModel):
        print(json.dumps(value.model_dump(mode="json"), indent=2))
    else:
        print(json.dumps([item.model_dump(mode="json") for item in value], indent=2))


def show_one(item: BaseModel, as_json: bool, fields: Mapping[str, object] | None = None) -> None:
    """Without `fields`, shows all of them."""
    if as_json:
        print_json(item)
    else:
        print_columns(_flattened(item.model_dump() if fields is None else fields))


def show_many(
    items: Iterable[M], as_json: bool, row: Callable[[M], Mapping[str, object]], when_empty: str
) -> None:
    if as_json:
        print_json(items)
    elif rows := [row(item) for item in items]:
        print_columns([[title.upper() for title in rows[0]], *(list(cells.values()) for cells in rows)])
    else:
        notice(when_empty)


def print_columns(rows: Sequence[Sequence[object]]) -> None:
    texts = [[cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def cell(value: object) -> str:
    match value:
        case None | "" | []:
            return "-"
        case bool():
            return "yes" if value else "no"
        case Decimal():
            return format_amount(value)
        case float():
            return f"{value:.3f}".rstrip("0").removesuffix(".")
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
        case list() | tuple():
            return ", ".join(map(cell, value))
    return printable(str(value))


def _flattened(fields: Mapping[str, object], prefix: str = "") -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = []
    for name, value in fields.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, int) and name.endswith("_bytes"):
            name, value = name.removesuffix("_bytes"), format_size(value)
        if isinstance(value, Mapping):
            rows += _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            rows.append((f"{prefix}{name}", value))
    return rows
