from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, LargeBinary, Table, Text

from rvp.server.infra.schema import Moment, metadata, required, serial

# A blob can be named by its digest only in the scope that uploaded it, so knowing a digest grants nothing.
blobs = Table(
    "blobs",
    metadata,
    Column("key", Text, primary_key=True),
    required("account_id", ForeignKey("accounts.id")),
    required("scope", Text),
    required("digest", Text),
    required("size", BigInteger),
    required("ready", Boolean),
    required("expires_at", Moment),  # It is deleted after this, once nothing holds it.
    Index("blobs_by_scope", "scope", "digest"),
    Index("blobs_by_account", "account_id"),
)

blob_holds = Table(
    "blob_holds",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("key", ForeignKey("blobs.key"), primary_key=True),
    Index("blob_holds_by_key", "key"),
)

images = Table(
    "images",
    metadata,
    serial("id"),
    required("account_id", ForeignKey("accounts.id")),
    required("repository", Text),
    required("tag", Text),
    required("digest", Text),
    required("size", BigInteger),
    required("created_at", Moment),
    Index("images_by_name", "account_id", "repository", "tag", unique=True),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("task_id", ForeignKey("tasks.id"), primary_key=True),
    required("snapshot", LargeBinary),
    required("size", BigInteger),
    required("progress_ms", BigInteger),  # The run time that it preserves, over all attempts.
    Column("interval_ms", BigInteger),  # Run time since the snapshot before it.
    required("saved_at", Moment),
)
