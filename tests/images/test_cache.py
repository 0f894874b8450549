import asyncio
import random
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from rvp.sandbox.images import (
    ImageError,
    ImageFetchError,
    ImageRejectedError,
    PlatformSource,
    ScanRules,
    cache,
)
from rvp.sandbox.images import layer as layers
from rvp.sandbox.images.orders import Order
from tests.images.front import begin
from tests.support.images import TestImage, layer

MB = 1024**2
SMALL = TestImage([layer({"a": "private marker"})])


def image_of(seed, size_bytes=4 * MB):
    return TestImage([layer({"data": random.Random(seed).randbytes(size_bytes)})], compression="none")


def disk_bytes(path):
    return int(subprocess.check_output(["du", "-sB1", path]).split()[0])


def owned_by(owner, front, image):
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return PlatformSource("rvp://app", f"http://{front.host}", image.digest, "token", trust, owner)


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        try:
            found += [child] if "rvp.sandbox.images.worker" in child.cmdline() else []
        except psutil.NoSuchProcess:
            continue
    return found


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.002)
    return result


async def test_an_image_is_stored_once_and_the_least_recently_used_goes(new_store, pull, front, tmp_path):
    store = new_store(max_bytes=10 * MB)
    a, b, c = map(image_of, "abc")

    async def run(*images):
        for image in images:
            await pull(image, store)
            store.release("job")
            assert disk_bytes(tmp_path / "other") <= 10 * MB

    await run(a, a, b)
    assert store.cached_digests() == [b.digest, a.digest]
    assert len(front.downloads(a.layer_digests[0])) == 1
    await run(c)
    assert store.cached_digests() == [c.digest, b.digest]
    await run(b, a)
    assert store.cached_digests() == [a.digest, b.digest]


async def test_holds_and_verdicts_survive_a_restart(new_store, pull, orders):
    a, b, c = map(image_of, "abc")
    before = new_store(max_bytes=10 * MB)
    held = await pull(a, before, holder="../job/1")
    await pull(b, before, holder="two")
    await before.close()
    orders.clear()
    after = new_store(max_bytes=10 * MB)
    assert after.cached_digests() == [b.digest, a.digest]
    await pull(b, after, holder="two")
    assert orders == []
    with pytest.raises(ImageFetchError, match="cache can spare"):
        await pull(c, after)
    after.keep_only({"../job/1"})
    await pull(c, after)
    assert after.cached_digests() == [c.digest, a.digest]
    assert (held.rootfs / "data").stat().st_size == 4 * MB


async def test_too_little_room_is_the_machines_fault(new_store, pull, tmp_path, monkeypatch):
    zeros = TestImage([layer({"zeros": bytes(2 * MB)})])
    with pytest.raises(ImageFetchError, match="expands past the 1048576 bytes"):
        await pull(zeros, new_store(max_bytes=MB))
    monkeypatch.setattr(cache, "MIN_FREE_DISK_BYTES", shutil.disk_usage(tmp_path).total)
    with pytest.raises(ImageFetchError, match="can spare 0"):
        await pull(zeros)


async def test_concurrent_callers_share_the_work_and_later_ones_start_no_process(pull, front, orders):
    images = await asyncio.gather(*(pull(SMALL, holder=f"job{n}") for n in range(5)))
    images.append(await pull(TestImage(SMALL.layers, {"User": "1000"})))
    assert len({image.rootfs for image in images}) == 1
    assert (images[0].defaults.user, images[-1].defaults.user) == ("", "1000")
    assert len(front.downloads(SMALL.layer_digests[0])) == 1
    assert sorted(order.task for order in orders) == ["scan", "unpack"]


@pytest.mark.parametrize("stage", ["download", "worker"])
async def test_cancelling_one_caller_leaves_the_other_unharmed(pull, front, tmp_path, monkeypatch, stage):
    stuck = asyncio.Event()
    spawn = asyncio.create_subprocess_exec

    async def hang_the_first_download(request):
        if SMALL.layer_digests[0] in request.path and not stuck.is_set():
            await begin(request, b"", len(SMALL.layer_blobs[0]))
            stuck.set()
            await asyncio.Event().wait()

    async def freeze_the_first_worker(*command, **options):
        process = await spawn(*command, **options)
        if command[0] == sys.executable and not stuck.is_set():
            process.send_signal(signal.SIGSTOP)
            stuck.set()
        return process

    if stage == "download":
        front.hook = hang_the_first_download
    else:
        monkeypatch.setattr(asyncio, "create_subprocess_exec", freeze_the_first_worker)
    first, second = (asyncio.create_task(pull(SMALL, holder=name)) for name in ("first", "second"))
    await stuck.wait()
    first.cancel()
    assert ((await second).rootfs / "a").read_text() == "private marker"
    assert first.cancelled() and workers() == []
    assert [path.name for path in tmp_path.glob("store/holds/*")] == ["second"]
    assert not [*tmp_path.glob("store/work/*"), *tmp_path.glob("store/trash/*")]


PULLER = """
import asyncio, pathlib, sys
from rvp.sandbox.images import ImageStore, RegistrySource, ScanRules
async def main():
    store = ImageStore(pathlib.Path(sys.argv[1]), max_bytes=10**9, allow_loopback=True)
    resolved = await store.resolve(RegistrySource(sys.argv[2]))
    await store.acquire(resolved, holder="a", rules=ScanRules("0", ""))
asyncio.run(main())
"""


async def test_a_killed_agent_leaves_no_worker_and_nothing_half_made(new_store, pull, front, tmp_path):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    built = TestImage([layer({str(n): "" for n in range(3000)})])
    agent = subprocess.Popen([sys.executable, "-c", PULLER, tmp_path / "other", front.add(built)])
    orphans = []
    try:
        await until(lambda: agent.poll() is not None or any(tmp_path.glob("other/work/*/rootfs/0")))
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            orphans = workers(agent.pid)
            for worker in orphans:
                if Path(f"/proc/{worker.pid}/root/0").exists():
                    worker.suspend()  # So that it cannot end by finishing.
        agent.kill()
        await until(lambda: all(map(is_gone, orphans)))
    finally:
        agent.kill()
        agent.wait()
        for worker in orphans:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    image = await pull(built, store := new_store())
    await store.close()
    assert len(list(image.rootfs.iterdir())) == 3000
    assert list(tmp_path.glob("other/trees/*/rootfs")) == [image.rootfs]
    assert not [*tmp_path.glob("other/work/*"), *tmp_path.glob("other/trash/*")]


async def test_a_layer_damaged_on_this_disk_is_fetched_again(pull, tmp_path):
    await pull(SMALL)
    (stored,) = tmp_path.glob("store/layers/*/data")
    stored.write_bytes(stored.read_bytes()[:-9])
    larger = TestImage([*SMALL.layers, layer({"b": ""})])
    with pytest.raises(ImageFetchError, match="damaged on its disk"):
        await pull(larger)
    assert ((await pull(larger)).rootfs / "a").exists()


async def test_knowing_a_private_digest_grants_nothing(pull, front, new_front, orders):
    platform, secret = await new_front(), SMALL.layer_digests[0]
    platform.add(SMALL)
    private = await pull(owned_by("ann", platform, SMALL))
    del platform.content[secret]
    assert await pull(owned_by("ann", platform, SMALL)) == private
    with pytest.raises(ImageError, match="not found"):
        await pull(owned_by("bob", platform, SMALL))

    # A registry that names the layer and says that it has it; then one that names only its diff id.
    reference = front.add(SMALL)
    front.content[secret] = bytes(len(SMALL.layer_blobs[0]))
    with pytest.raises(ImageError, match="corrupt"):
        await pull(reference)
    with pytest.raises(ImageError, match="not what the image's config lists"):
        await pull(TestImage([layer({})], diff_ids=SMALL.diff_ids))

    orders.clear()
    assert (await pull(SMALL)).rootfs == private.rootfs  # Whoever really has the bytes shares the copy.
    assert orders == []


async def test_a_verdict_tells_a_stranger_nothing_about_a_private_layer(pull, front):
    rules = ScanRules("1", 'rule marked { strings: $a = "private marker" condition: $a }')
    front.add(SMALL)
    with pytest.raises(ImageRejectedError):
        await pull(owned_by("ann", front, SMALL), rules=rules)
    del front.content[SMALL.layer_digests[0]]
    with pytest.raises(ImageError, match="not found"):
        await pull(owned_by("bob", front, SMALL), rules=rules)


async def test_a_registry_vouches_only_for_layers_that_it_has_served(pull, front, new_front):
    await pull(SMALL)
    await pull(f"{front.host}/another/repository")
    assert len(front.downloads(SMALL.layer_digests[0])) == 1
    elsewhere = await new_front()
    await pull(elsewhere.add(SMALL))
    assert len(elsewhere.downloads(SMALL.layer_digests[0])) == 1
    del front.content[SMALL.layer_digests[0]]
    with pytest.raises(ImageError, match="not found"):
        await pull(f"{front.host}/a/third")


async def test_a_folder_in_use_or_of_a_newer_format_is_refused(new_store, tmp_path):
    first = new_store()
    with pytest.raises(ImageFetchError, match="Another agent"):
        new_store()
    await first.close()
    (tmp_path / "other/format").write_text("2\n")
    with pytest.raises(ImageFetchError, match="newer RVP"):
        new_store()


def test_layers_that_a_pull_still_needs_leave_no_room_for_the_next(tmp_path):
    with closing(cache.Cache(tmp_path / "cache", 10 * MB)) as kept:
        with kept.pinned(["layers/a"]):
            with kept.reserved(9 * MB), kept.workspace() as folder:
                kept.publish("layers/a", folder, cache.Record(9 * MB, [], []))
            with pytest.raises(ImageFetchError, match="cache can spare"), kept.reserved(9 * MB):
                pass
        with kept.reserved(9 * MB):
            assert kept.record("layers/a") is None


async def test_empty_files_count_against_the_cache(new_store, pull):
    image = TestImage([layer({f"empty{number}": "" for number in range(1000)})])
    with pytest.raises(ImageFetchError, match="cache can spare"):
        await pull(image, new_store(max_bytes=10 * MB))


def test_a_worker_stops_when_others_have_taken_the_disk_that_it_was_promised(monkeypatch):
    budget = layers.Budget(Order("unpack", "/", [], 100 * MB, 100 * MB, 100, 0, ""))
    budget.add_read(MB)
    monkeypatch.setattr(layers, "MIN_FREE_DISK_BYTES", shutil.disk_usage("/").total + 1)
    with pytest.raises(ImageFetchError, match="disk can spare"):
        budget.add_read(MB)
