"""Tokens, redirects and bad connections, against a front that can misbehave."""

import asyncio
import random
import ssl

import pytest
from aiohttp import web

from rvp.core import oci
from rvp.sandbox.images import ImageError, ImageFetchError, PlatformSource, RegistrySource, fetch, transport
from tests.images.front import begin
from tests.support.images import TestImage, layer

CONTENT = random.Random(2).randbytes(600_000)
IMAGE = TestImage([layer({"data": CONTENT})])
LAYER, BLOB = IMAGE.layer_digests[0], IMAGE.layer_blobs[0]


def answering(status, **headers):
    async def hook(request):
        return web.Response(status=status, headers=headers)

    return hook


def challenge(realm):
    header = f'Bearer realm="{realm}",service="the,registry",scope="repository:app:pull"'
    return web.Response(status=401, headers={"WWW-Authenticate": header})


async def test_a_token_goes_to_the_registry_and_never_to_its_storage(front, new_front, pull):
    tokens, storage = await new_front(), await new_front()
    storage.add(IMAGE)
    valid = "first"

    async def issue(request):
        assert dict(request.query) == {"service": "the,registry", "scope": "repository:app:pull"}
        return web.json_response({"token" if valid == "first" else "access_token": valid})

    async def guard(request):
        nonlocal valid
        if LAYER in request.path:
            valid = "second"  # The first has expired.
        if request.headers.get("Authorization") != f"Bearer {valid}":
            return challenge(f"http://{tokens.host}/token")
        if "/blobs/" in request.path:
            return web.Response(
                status=307, headers={"Location": f"http://{storage.host}{request.path}?s=a%2Fb"}
            )
        return None

    tokens.hook, front.hook = issue, guard
    assert ((await pull(IMAGE)).rootfs / "data").read_bytes() == CONTENT
    assert len(tokens.seen) == len(storage.seen) == 2
    assert all("Authorization" not in seen.headers for seen in storage.seen + tokens.seen)
    assert all(seen.target.endswith("?s=a%2Fb") for seen in storage.seen)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b'{"token": "refused"}', "denied access"),
        (b"<html>", "no usable"),
        (b'{"token": "a\\nb"}', "no usable"),
    ],
)
async def test_a_token_that_does_not_help_is_final(front, pull, reply, cause):
    async def hook(request):
        return web.Response(body=reply) if request.path == "/token" else challenge("/token")

    front.hook = hook
    with pytest.raises(ImageError, match=cause):
        await pull(IMAGE)
    assert len(front.downloads("/token")) == 1


@pytest.mark.parametrize(
    ("hook", "error", "cause", "requests"),
    [
        (answering(401), ImageError, "private or does not exist", 1),
        (answering(403), ImageError, "rvp image push", 1),
        (answering(418), ImageError, "HTTP 418", 1),
        (answering(429), ImageFetchError, "rate-limiting", 1),
        (answering(503), ImageFetchError, "HTTP 503", fetch.MAX_TRIES),
        (answering(302, Location="/again"), ImageError, "redirects more", transport.MAX_REDIRECTS + 1),
        (answering(302), ImageError, "not a valid address", 1),
        (answering(302, Location="http://127.0.0.1:port/"), ImageError, "not a valid address", 1),
        (answering(302, Location="ftp://127.0.0.1/a"), ImageError, "only HTTPS", 1),
    ],
)
async def test_each_refusal_is_blamed_on_the_right_party(front, pull, hook, error, cause, requests):
    front.hook = hook
    with pytest.raises(error, match=f"Image {front.host}/app:latest: .*{cause}"):
        await pull(IMAGE)
    assert len(front.seen) == requests


async def test_a_registry_that_is_down_may_work_later(new_front, pull):
    gone = await new_front()
    await gone.stop()
    with pytest.raises(ImageFetchError, match="cannot be reached"):
        await pull(gone.add(IMAGE))


async def test_an_oversized_or_substituted_manifest_is_refused(front, pull):
    front.content = {"latest": b" " * (oci.MAX_MANIFEST_BYTES + 1), IMAGE.digest: TestImage([]).manifest}
    with pytest.raises(ImageError, match="over the limit"):
        await pull(f"{front.host}/app")
    with pytest.raises(ImageError, match="does not match its digest"):
        await pull(f"{front.host}/app@{IMAGE.digest}")


@pytest.mark.parametrize("honours_range", [True, False])
async def test_a_broken_download_carries_on(front, pull, honours_range):
    async def hook(request):
        if LAYER not in request.path:
            return None
        if len(front.downloads(LAYER)) > 1:
            return None if honours_range else web.Response(body=BLOB)
        return await begin(request, BLOB[:200_000], None)

    front.hook = hook
    assert ((await pull(IMAGE)).rootfs / "data").read_bytes() == CONTENT
    assert [seen.headers.get("Range") for seen in front.downloads(LAYER)] == [None, "bytes=200000-"]


async def test_a_dropped_connection_is_tried_again(front, pull):
    async def hook(request):
        if LAYER not in request.path or len(front.downloads(LAYER)) > 1:
            return None
        response = await begin(request, BLOB[:200_000], len(BLOB))
        request.transport.close()
        return response

    front.hook = hook
    assert ((await pull(IMAGE)).rootfs / "data").read_bytes() == CONTENT


async def test_a_stalled_download_is_given_up(front, store, pull, monkeypatch):
    await store.resolve(RegistrySource(pinned := f"{front.add(IMAGE)}@{IMAGE.digest}"))
    monkeypatch.setattr(fetch, "STALL_TIMEOUT_S", 0.05)

    async def hook(request):
        await begin(request, b"", len(BLOB))
        await asyncio.Event().wait()

    front.hook = hook
    with pytest.raises(ImageFetchError, match="stalled"):
        await pull(pinned)


async def test_a_layer_may_not_run_past_its_stated_size(front, pull):
    async def hook(request):
        return await begin(request, BLOB * 2, None) if LAYER in request.path else None

    front.hook = hook
    with pytest.raises(ImageError, match="longer than the manifest says"):
        await pull(IMAGE)


async def test_resolving_again_costs_one_head_on_the_same_connection(front, store):
    source = RegistrySource(front.add(IMAGE))
    assert await store.resolve(source) == await store.resolve(source)
    assert [seen.method for seen in front.seen] == ["GET", "GET", "HEAD"]
    assert len({seen.client_port for seen in front.seen}) == 1


async def test_https_needs_a_trusted_certificate(front, tls_front, new_store, certificate, monkeypatch):
    async def hook(request):
        return web.Response(status=308, headers={"Location": f"https://{tls_front.host}{request.path}"})

    front.hook = hook
    tls_front.add(IMAGE)
    with pytest.raises(ImageFetchError, match=r"certificate of 127\.0\.0\.1 is refused"):
        await new_store("wary").resolve(RegistrySource(f"{front.host}/app"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert (await new_store("trusting").resolve(RegistrySource(f"{front.host}/app"))).digest == IMAGE.digest


async def test_the_platform_is_reached_at_any_address_with_its_token(tls_front, certificate, new_store, pull):
    async def hook(request):
        return None if request.headers["Authorization"] == "Bearer good" else web.Response(status=401)

    def source(token):
        trust = ssl.create_default_context(cafile=certificate)
        return PlatformSource(
            "rvp://app", f"https://{tls_front.host}/agent", IMAGE.digest, token, trust, "ann"
        )

    tls_front.hook = hook
    tls_front.add(IMAGE)
    strict = new_store(allow_loopback=False)
    with pytest.raises(ImageFetchError, match=r"rvp://app: .*token"):
        await pull(source("old"), strict)
    assert ((await pull(source("good"), strict)).rootfs / "data").read_bytes() == CONTENT
    assert {seen.target for seen in tls_front.seen} == {f"/agent/blobs/{name}" for name in IMAGE.blobs}
