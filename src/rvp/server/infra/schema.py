"""What the features' tables share."""

import secrets
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    ColumnElement,
    DateTime,
    ForeignKey,
    Identity,
    MetaData,
    Text,
    any_,
    func,
    literal,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ck": "%(table_name)s_%(constraint_name)s",
    }
)

Moment = DateTime(timezone=True)


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def required(
    name: str, kind: type[TypeEngine[Any]] | TypeEngine[Any] | ForeignKey, **options: Any
) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def counter(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default="0")


def text_id() -> Column[str]:
    return Column("id", Text, primary_key=True)


def serial(name: str = "seq") -> Column[int]:
    """Orders a table's rows for paging. Named `id`, it is also the key."""
    return Column(name, BigInteger, Identity(), primary_key=name == "id", nullable=False)


def among(column: Column[Any], values: Iterable[Any]) -> ColumnElement[bool]:
    """`IN` with one array parameter: one prepared statement, and no limit on the count."""
    return column == any_(literal(list(values), ARRAY(column.type)))


def total(column: ColumnElement[Any]) -> ColumnElement[int]:
    return func.coalesce(func.sum(column), 0).cast(BigInteger)
