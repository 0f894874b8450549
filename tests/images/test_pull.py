"""Against Debian's docker-registry."""

import os
import subprocess
import sys

import pytest

from rvp.core import oci
from rvp.sandbox.images import ImageError, RegistrySource
from rvp.sandbox.spec import ImageDefaults
from tests.support.images import TestImage, busybox_layer, digest, index_of, layer


async def test_a_pulled_image_runs_and_states_its_defaults(registry, pull):
    config = {"Entrypoint": ["sh", "-c"], "Cmd": ["id"], "Env": ["A=b"], "WorkingDir": "/w", "User": "1000"}
    built = TestImage([busybox_layer()], config | {"StopSignal": "SIGINT"}, docker_types=True)
    image = await pull(built.push(registry, "a/b"))
    assert image.digest == built.digest
    assert image.defaults == ImageDefaults(("sh", "-c"), ("id",), ("A=b",), "/w", "1000", "SIGINT")
    assert subprocess.check_output([image.rootfs / "bin/echo", "hello"]) == b"hello\n"
    assert image.rootfs.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("compression", ["zstd", "none"])
async def test_layers_need_not_be_gzip(registry, pull, compression):
    image = await pull(
        TestImage([layer({"a": compression})], compression=compression).push(registry, "kinds")
    )
    assert (image.rootfs / "a").read_text() == compression


async def test_a_tag_follows_the_registry_and_a_digest_does_not(registry, store):
    old, new = (TestImage([layer({"version": version})]) for version in "12")
    reference = old.push(registry, "moving:tag")
    assert (await store.resolve(RegistrySource(reference))).digest == old.digest
    new.push(registry, "moving:tag")
    assert (await store.resolve(RegistrySource(reference))).digest == new.digest
    assert (await store.resolve(RegistrySource(f"{reference}@{old.digest}"))).digest == old.digest


async def test_an_index_gives_this_platform_and_every_digest_on_the_way(registry, store):
    arm, amd = (TestImage([layer({"cpu": name})], architecture=name) for name in ("arm64", "amd64"))
    arm.push(registry, "multi:arm")
    amd.push(registry, "multi:amd")
    registry.put_manifest("multi", "both", index_of([arm, amd]), oci.OCI_INDEX)
    registry.put_manifest("multi", "only-arm", index_of([arm]), oci.OCI_INDEX)
    resolved = await store.resolve(RegistrySource(f"{registry.host}/multi:both"))
    assert (resolved.digest, resolved.size_bytes) == (amd.digest, len(amd.layer_blobs[0]))
    assert resolved.digests == {digest(index_of([arm, amd])), *amd.blobs, *amd.diff_ids}
    for tag in ("arm", "only-arm"):
        with pytest.raises(ImageError, match=f"multi:{tag}: .*linux/arm64.*--platform linux/amd64"):
            await store.resolve(RegistrySource(f"{registry.host}/multi:{tag}"))


async def test_an_unknown_image_is_named(registry, pull):
    with pytest.raises(ImageError, match=f"Image {registry.host}/no/such:1: .*not found"):
        await pull(f"{registry.host}/no/such:1")


@pytest.mark.parametrize("part", ["layer", "config"])
@pytest.mark.parametrize("damage", ["flipped", "shorter", "longer"])
async def test_a_corrupt_blob_is_refused_and_not_kept(registry, store, pull, tmp_path, part, damage):
    built = TestImage([layer({"a": part + damage})])
    reference = built.push(registry, "corrupt")
    path = registry.blob_path(built.layer_digests[0] if part == "layer" else digest(built.config))
    data = path.read_bytes()
    path.write_bytes({"flipped": data[:-1] + b"?", "shorter": data[:-1], "longer": data + b" "}[damage])
    with pytest.raises(ImageError, match=f"Image {reference}: .*sha256:.* is corrupt"):
        await pull(reference)
    assert store.cached_digests() == [] and not list(tmp_path.glob("store/*/*"))


async def test_a_layer_must_be_what_the_config_lists(registry, pull):
    honest = TestImage([layer({"a": "1"})])
    await pull(honest.push(registry, "honest"))
    lying = TestImage(honest.layers, diff_ids=[digest(b"something else")])
    with pytest.raises(ImageError, match="not what the image's config lists"):
        await pull(lying.push(registry, "honest:lying"))


async def test_proxy_variables_are_ignored(registry, store, front, monkeypatch):
    for name in [name for name in os.environ if name.lower() == "no_proxy"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", f"http://{front.host}")
    built = TestImage([layer({"a": "proxy"})])
    assert (await store.resolve(RegistrySource(built.push(registry, "direct")))).digest == built.digest
    assert front.seen == []


def test_the_agent_does_not_load_what_only_workers_need():
    code = "import sys; from rvp.sandbox.images import ImageStore; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "aiohttp" in loaded and not loaded & {"yara_x", "zstandard", "pydantic", "httpx"}
