"""The admin's blocklist of image digests and registries."""

from sqlalchemy import any_, delete, literal, select
from sqlalchemy.dialects.postgresql import insert

from rvp.core.image_reference import check_digest, normalise_registry
from rvp.core.lifecycle import Reason
from rvp.protocol import api
from rvp.protocol.requests import BlockRequest
from rvp.server.abuse.cases import open_case
from rvp.server.abuse.screening import why_blocked
from rvp.server.abuse.tables import blocklist
from rvp.server.infra.schema import among
from rvp.server.jobs.stopping import stop_jobs
from rvp.server.jobs.tables import attempts, is_live, jobs
from rvp.server.paging import Paging, page_of
from rvp.server.platform import Record, Transaction
from rvp.server.refusals import NotFound


def _view(row: Record) -> api.Block:
    return api.Block(id=row.id, kind=row.kind, value=row.value, note=row.note, created_at=row.created_at)


async def add_block(tx: Transaction, request: BlockRequest) -> api.Block:
    """Stops what runs it now. A queued job is stopped when a machine checks its image."""
    if request.kind == "digest":
        value = check_digest(request.value.strip().lower())
        uses_it = literal(value) == any_(attempts.c.image_digests)
    else:
        value = normalise_registry(request.value)
        uses_it = jobs.c.image.startswith(f"{value}/", autoescape=True)
    block = await tx.one(
        insert(blocklist)
        .values(kind=request.kind, value=value, note=request.note, created_at=tx.now)
        .on_conflict_do_update(index_elements=["kind", "value"], set_={"note": request.note})
        .returning(blocklist)
    )
    running = await tx.all(select(attempts).join_from(attempts, jobs).where(is_live, uses_it))
    their_jobs = among(jobs.c.id, [attempt.job_id for attempt in running])
    await stop_jobs(
        tx, {attempt.account_id for attempt in running}, their_jobs, Reason.ABUSE, why_blocked(block)
    )
    for attempt in running:
        await open_case(tx, attempt.id, "blocklist", why_blocked(block))
    return _view(block)


async def list_blocks(tx: Transaction, paging: Paging) -> api.Page[api.Block]:
    return await page_of(tx, select(blocklist), blocklist.c.id, paging, _view)


async def remove_block(tx: Transaction, block_id: int) -> None:
    if not await tx.first(delete(blocklist).where(blocklist.c.id == block_id).returning(blocklist.c.id)):
        raise NotFound(f"there is no block {block_id}; see `rvp admin blocklist ls`")
