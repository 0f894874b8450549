from typing import Annotated

from fastapi import APIRouter, Header, Request

from rvp.protocol import api
from rvp.protocol.requests import ImageRequest
from rvp.server.api.dependencies import Pages, Parts, Renter, TextPath
from rvp.server.api.idempotency import Once
from rvp.server.storage import images, uploads

router = APIRouter(tags=["images"])


@router.get("/blobs/{digest}")
async def find_blob(digest: TextPath, caller: Renter, platform: Parts) -> api.Blob:
    async with platform.begin() as tx:
        return await images.find_blob(tx, caller.account_id, digest)


@router.put("/blobs/{digest}")
async def upload_blob(
    digest: TextPath,
    caller: Renter,
    platform: Parts,
    request: Request,
    content_length: Annotated[int | None, Header(ge=0)] = None,
) -> api.Blob:
    """The body is the blob itself."""
    size = await uploads.receive(
        platform, caller.account_id, caller.account_id, digest, content_length, request.stream()
    )
    return api.Blob(digest=digest, size=size)


@router.post("/images", status_code=201)
async def register_image(body: ImageRequest, caller: Renter, platform: Parts, once: Once) -> api.Image:
    name = images.parse_name(body.name)
    manifest = await images.read_manifest(platform, caller.account_id, body.digest)
    return await once(
        api.Image, lambda tx: images.register(tx, caller.account_id, name, body.digest, manifest)
    )


@router.get("/images")
async def list_images(caller: Renter, platform: Parts, paging: Pages) -> api.Page[api.Image]:
    async with platform.begin() as tx:
        return await images.list_images(tx, caller.account_id, paging)


@router.delete("/images/{name:path}", status_code=204)
async def remove_image(name: TextPath, caller: Renter, platform: Parts) -> None:
    async with platform.begin() as tx:
        await images.remove(tx, caller.account_id, images.parse_name(name))
