"""Holding an image against the blocklist: at submit, and again when a machine has resolved its tag."""

from collections.abc import Collection

from sqlalchemy import select, update

from rvp.core.image_reference import ImageReference, parse_reference
from rvp.core.lifecycle import Reason
from rvp.protocol.transfer import ImageCheck, ImageVerdict
from rvp.server.abuse.cases import open_case
from rvp.server.abuse.scan_rules import current_rules, rules_version
from rvp.server.abuse.tables import blocklist
from rvp.server.billing.ledger import lock_balance
from rvp.server.infra.schema import among
from rvp.server.jobs.records import lock_live_attempt
from rvp.server.jobs.stopping import stop_jobs
from rvp.server.jobs.tables import attempts, jobs
from rvp.server.platform import Record, Transaction
from rvp.server.refusals import Forbidden, NotFound


def why_blocked(block: Record) -> str:
    return f"the {block.kind} {block.value} is blocked on this platform"


async def _find_block(tx: Transaction, reference: ImageReference, digests: Collection[str]) -> Record | None:
    by_registry = (blocklist.c.kind == "registry") & (blocklist.c.value == reference.registry)
    by_digest = (blocklist.c.kind == "digest") & among(blocklist.c.value, [*digests, reference.digest or ""])
    return await tx.first(select(blocklist).where(by_registry | by_digest))


async def refuse_blocked(tx: Transaction, reference: ImageReference, digests: Collection[str]) -> None:
    if block := await _find_block(tx, reference, digests):
        raise Forbidden(f"{why_blocked(block)}; use another image")


async def check_image(tx: Transaction, attempt: Record, check: ImageCheck) -> ImageVerdict:
    """Also keeps the digests, so that blocking one later finds the attempts that run it."""
    await lock_balance(tx, attempt.account_id)
    if not await lock_live_attempt(tx, attempt.id):
        raise NotFound("the attempt has ended")
    await tx.run(update(attempts).where(attempts.c.id == attempt.id).values(image_digests=check.digests))
    sized = update(jobs).where(jobs.c.id == attempt.job_id).values(image_bytes=check.size_bytes)
    block = await _find_block(
        tx, parse_reference(await tx.value(sized.returning(jobs.c.image))), check.digests
    )
    if block:
        await stop_jobs(
            tx, [attempt.account_id], jobs.c.id == attempt.job_id, Reason.ABUSE, why_blocked(block)
        )
        await open_case(tx, attempt.id, "blocklist", why_blocked(block))
    if await rules_version(tx) == check.rules_version:
        return ImageVerdict(not block, check.rules_version, None)
    rules = await current_rules(tx)
    return ImageVerdict(not block, rules.version, rules.source)
