"""What the server needs of its ports and its database."""

import socket

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rvp.core.errors import RvpError
from rvp.server.infra.database import external_url, open_database
from rvp.server.infra.schema import metadata


@pytest.mark.parametrize(("setting", "flag"), [("port", "--port"), ("gateway_port", "--gateway-port")])
async def test_a_port_in_use_is_named_with_its_flag(unstarted, setting, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(RvpError, match=f"port {port}: address already in use; .* another {flag}$"):
            await unstarted.start(**{setting: port})


async def test_the_migrations_make_the_schema_that_the_code_expects(postgres_url):
    async with open_database(external_url(postgres_url)) as engine, engine.connect() as connection:
        drift = await connection.run_sync(
            lambda plain: compare_metadata(MigrationContext.configure(plain), metadata)
        )
    assert drift == []


async def test_a_database_from_a_newer_release_is_refused(unstarted, database):
    await database.execute("UPDATE alembic_version SET version_num = 'x' || version_num")
    try:
        with pytest.raises(RvpError, match="written by a newer RVP"):
            await unstarted.start()
    finally:
        await database.execute("UPDATE alembic_version SET version_num = substr(version_num, 2)")
