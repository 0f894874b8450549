"""Alembic's entry point. The server runs it, in one transaction, on a connection of its own."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
