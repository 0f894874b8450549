"""Images that renters push. Their blobs are uploaded first, in the account's own scope."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from rvp.core import oci
from rvp.core.errors import InvalidInputError
from rvp.core.image_reference import PUSHED_PREFIX, ImageReference, check_digest, parse_reference
from rvp.protocol import api
from rvp.server.billing.ledger import lock_balance
from rvp.server.paging import Paging, page_of
from rvp.server.platform import Platform, Record, Transaction
from rvp.server.refusals import NotFound, OverQuota
from rvp.server.storage import holdings
from rvp.server.storage.tables import blobs, images
from rvp.server.storage.uploads import UNUSED_LIFE

MAX_IMAGES = 10_000


@dataclass(frozen=True)
class Pushed:
    digest: str
    size: int
    digests: list[str]  # Of its manifest, config and layers.


def _holder(image_id: int) -> str:
    return f"image_{image_id}"


def _view(row: Record) -> api.Image:
    reference = f"{PUSHED_PREFIX}{row.repository}:{row.tag}"
    return api.Image(reference=reference, digest=row.digest, size=row.size, created_at=row.created_at)


def parse_name(name: str) -> ImageReference:
    reference = parse_reference(PUSHED_PREFIX + name.removeprefix(PUSHED_PREFIX))
    if reference.digest:
        raise InvalidInputError(f"name the image as NAME or NAME:TAG, not {name!r}")
    return reference


def _named(account_id: str, reference: ImageReference) -> ColumnElement[bool]:
    version = images.c.digest == reference.digest if reference.digest else images.c.tag == reference.tag
    return (images.c.account_id == account_id) & (images.c.repository == reference.repository) & version


async def find_blob(tx: Transaction, account_id: str, digest: str) -> api.Blob:
    """A push that is told "already here" relies on it, so the blob is kept for a while longer."""
    await lock_balance(tx, account_id)
    mine = (blobs.c.scope == account_id) & (blobs.c.digest == check_digest(digest)) & blobs.c.ready
    if blob := await tx.first(
        update(blobs)
        .where(mine, holdings.is_kept(tx))
        .values(expires_at=tx.now + UNUSED_LIFE)
        .returning(blobs.c.size)
    ):
        return api.Blob(digest=digest, size=blob.size)
    raise NotFound(f"you have not uploaded {digest}")


async def _uploaded(tx: Transaction, account_id: str, digests: list[str]) -> dict[str, Record]:
    found = await holdings.usable(tx, blobs.c.scope == account_id, digests)
    if missing := [digest for digest in digests if digest not in found]:
        raise InvalidInputError(f"the image needs {missing[0]}, which you have not uploaded; push it again")
    return found


async def _document(platform: Platform, account_id: str, digest: str, limit_bytes: int) -> bytes:
    async with platform.begin() as tx:
        blob = (await _uploaded(tx, account_id, [digest]))[digest]
    if blob.size > limit_bytes:
        raise InvalidInputError(
            f"{digest} is too large for a manifest or config: the limit is {limit_bytes} bytes"
        )
    return await platform.blobs.read(blob.key)


async def read_manifest(platform: Platform, account_id: str, digest: str) -> oci.Manifest:
    manifest = oci.parse_manifest(
        await _document(platform, account_id, check_digest(digest), oci.MAX_MANIFEST_BYTES)
    )
    config = oci.parse_config(
        await _document(platform, account_id, manifest.config.digest, oci.MAX_CONFIG_BYTES)
    )
    oci.check_image(manifest, config)
    return manifest


async def register(
    tx: Transaction, account_id: str, name: ImageReference, digest: str, manifest: oci.Manifest
) -> api.Image:
    await lock_balance(tx, account_id)
    if await tx.value(select(func.count()).where(images.c.account_id == account_id)) >= MAX_IMAGES:
        raise OverQuota(f"you have {MAX_IMAGES} images; remove some with `rvp image rm`")
    parts = (manifest.config, *manifest.layers)
    found = await _uploaded(tx, account_id, [digest, *(part.digest for part in parts)])
    if wrong := [part.digest for part in parts if found[part.digest].size != part.size]:
        raise InvalidInputError(f"the manifest gives the wrong size for {wrong[0]}; save the image again")
    content = {"digest": digest, "size": sum(blob.size for blob in found.values()), "created_at": tx.now}
    image = await tx.one(
        insert(images)
        .values(account_id=account_id, repository=name.repository, tag=name.tag, **content)
        .on_conflict_do_update(index_elements=["account_id", "repository", "tag"], set_=content)
        .returning(images)
    )
    await holdings.hold(tx, _holder(image.id), found.values())
    return _view(image)


async def hold_for_job(tx: Transaction, account_id: str, reference: ImageReference, job_id: str) -> Pushed:
    """The job keeps the image as it is now, even if the tag is moved or removed."""
    if not (image := await tx.first(select(images).where(_named(account_id, reference)))):
        raise NotFound(f"you have pushed no image {reference}; see `rvp image ls` and `rvp image push`")
    found = await holdings.usable(tx, holdings.held_by(_holder(image.id)))
    await holdings.hold(tx, job_id, found.values())
    return Pushed(image.digest, image.size, list(found))


async def list_images(tx: Transaction, account_id: str, paging: Paging) -> api.Page[api.Image]:
    return await page_of(
        tx, select(images).where(images.c.account_id == account_id), images.c.id, paging, _view
    )


async def remove(tx: Transaction, account_id: str, name: ImageReference) -> None:
    await lock_balance(tx, account_id)
    if not (image := await tx.first(delete(images).where(_named(account_id, name)).returning(images.c.id))):
        raise NotFound(f"you have pushed no image {name}; see `rvp image ls`")
    await holdings.release(tx, _holder(image.id))
