from sqlalchemy import Column, Index, LargeBinary, Table, Text

from rvp.server.infra.schema import Moment, metadata, required

# Things fixed or set for the whole platform: its currency, its identity, the admin's scan rules.
facts = Table("facts", metadata, Column("name", Text, primary_key=True), required("value", Text))

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    required("request", LargeBinary),
    Column("reply", LargeBinary),
    required("created_at", Moment),
    Index("idempotency_keys_by_age", "created_at"),
)
