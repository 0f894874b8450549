from sqlalchemy import BigInteger, CheckConstraint, Column, Double, ForeignKey, Index, Table, Text, text

from rvp.server.infra.schema import Moment, counter, metadata, required, serial

# Triggers keep the two journal tables append-only, and each transfer's entries summing to zero.
transfers = Table(
    "transfers",
    metadata,
    serial("id"),
    required("key", Text, unique=True),  # Names the event, so that none is recorded twice.
    required("kind", Text),
    Column("job_id", Text),
    Column("attempt_id", Text),
    Column("actor_id", Text),
    Column("note", Text),
    required("created_at", Moment),
)

entries = Table(
    "entries",
    metadata,
    Column("transfer_id", ForeignKey("transfers.id"), primary_key=True),
    Column("book", Text, primary_key=True),
    Column("account_id", ForeignKey("accounts.id")),  # Null in the platform's own books.
    required("amount", BigInteger),
    required("created_at", Moment),
    Index("entries_by_account", "account_id", "book", "created_at"),
)

# The running total of an account's `funds` book. Its row lock serialises all that the account's jobs do.
balances = Table(
    "balances",
    metadata,
    Column("account_id", ForeignKey("accounts.id"), primary_key=True),
    counter("funds"),
    counter("held"),
    required("recent_usage", Double, server_default="0"),  # Decayed spending, for the fair share.
    required("usage_at", Moment),
    CheckConstraint("0 <= held AND held <= funds", name="no_overdraft"),
)

holds = Table(
    "holds",
    metadata,
    Column("attempt_id", ForeignKey("attempts.id"), primary_key=True),
    required("account_id", Text),
    required("job_id", Text),
    required("amount", BigInteger),
    Column("resolved_at", Moment),
    CheckConstraint("amount >= 0", name="not_negative"),
    Index("holds_open_by_job", "job_id", postgresql_where=text("resolved_at IS NULL")),
)
