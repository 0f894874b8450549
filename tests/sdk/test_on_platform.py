"""The client against real processes."""

import asyncio
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rvp import AsyncClient, Client
from rvp.core.errors import InvalidInputError
from rvp.sdk import errors, session
from tests.support.images import TestImage, busybox_layer, layer
from tests.support.platform import SMALL, Dev, running_dev, running_server, until

IMAGE = "rvp://busybox"


@pytest.fixture(scope="module")
def dev(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Dev]:
    folder = tmp_path_factory.mktemp("sdk")
    with running_dev(folder, "--agents=1", "--isolation=container") as dev:
        dev.client().push_image(
            "busybox", TestImage([busybox_layer()]).write_oci_archive(folder / "image.tar")
        )
        yield dev


def test_the_documented_example_runs(dev: Dev, monkeypatch: pytest.MonkeyPatch):
    for name, value in dev.env().items():
        monkeypatch.setenv(name, value)
    job = Client().run(IMAGE, ["sh", "-c", "echo $((6 * 7))"], budget="0.10", **SMALL)
    assert list(job.logs(follow=True)) == ["42"]
    assert job.wait().state == "succeeded"


async def test_the_async_client_pushes_runs_and_reruns(dev: Dev, tmp_path: Path):
    archive = TestImage([busybox_layer(), layer({"note": "hello\n"})]).write_docker_archive(
        tmp_path / "a.tar"
    )
    async with AsyncClient(dev.url, dev.tokens["renter"], dev.ca_file) as client:
        image = await client.push_image("team/note:1", archive)
        first = await client.run(image.reference, "cat /note", **SMALL)
        lines, ended = await asyncio.gather(_lines(first), first.wait())
        assert (lines, ended.exit_code) == (["hello"], 0)
        second = await first.rerun({"command": ["echo", "again"]})
        assert await _lines(second) == ["again"]
        assert [job.id async for job in client.jobs()][:2] == [second.id, first.id]


async def _lines(job) -> list[str]:
    return [line async for line in job.logs(follow=True)]


def test_a_wait_that_times_out_leaves_the_job_running(dev: Dev):
    job = dev.client().run(IMAGE, ["sh", "-c", "trap exit TERM; echo up; sleep 600 & wait"], **SMALL)
    assert next(job.output(follow=True)).data == b"up\n"
    with pytest.raises(TimeoutError, match=job.id):
        job.wait(timeout=0.1)
    assert job.refresh().ended_at is None
    job.cancel()
    assert job.wait().state == "cancelled"


def test_a_push_sends_only_what_is_missing(dev: Dev, tmp_path: Path):
    image = TestImage([busybox_layer(), layer({"new": os.urandom(100)})])
    archive, progress = image.write_oci_archive(tmp_path / "a.tar"), []
    for _ in range(2):
        pushed = dev.client().push_image("more", archive, progress=lambda *counts: progress.append(counts))
    new_bytes = sum(map(len, (image.config, image.layer_blobs[1], image.manifest)))
    assert (pushed.digest, len(progress), progress[-1]) == (image.digest, 3, (new_bytes, new_bytes))


def test_a_corrupt_layer_is_named_and_pushes_nothing(dev: Dev, tmp_path: Path):
    archive = TestImage([layer({"a": "intact"})], compression="none").write_oci_archive(tmp_path / "a.tar")
    archive.write_bytes(archive.read_bytes().replace(b"intact", b"broken"))
    with pytest.raises(InvalidInputError, match="corrupt"):
        dev.client().push_image("corrupt", archive)
    assert not any("corrupt" in image.reference for image in dev.client().images())


def test_lists_go_on_past_the_first_page(dev: Dev, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(session, "MAX_PAGE_SIZE", 2)
    client = dev.client("provider")
    made = [client.create_token(f"t{number}").id for number in range(5)]
    assert [token.id for token in client.tokens()][:5] == made[::-1]


async def test_a_certificate_from_an_unknown_authority_is_refused(dev: Dev):
    with pytest.raises(errors.UnreachableError, match=r"not trusted.*RVP_CA_FILE"):
        Client(dev.url, dev.tokens["renter"]).me()
    async with AsyncClient(dev.url, dev.tokens["renter"]) as client:
        with pytest.raises(errors.UnreachableError, match="not trusted"):
            await client.me()


def test_following_and_waiting_survive_the_server_being_killed(tmp_path: Path):
    with ThreadPoolExecutor() as threads, running_server(tmp_path) as server:
        client = server.add_user("renter", funds="1")
        client.push_image("empty", TestImage([layer({"a": ""})]).write_oci_archive(tmp_path / "a.tar"))
        job = client.run("rvp://empty", "true")  # With no machine, it stays queued.
        waited, events = threads.submit(client.job(job.id).wait), job.events(follow=True)
        assert next(events).state == "queued"
        followed = threads.submit(list, events)
        until(lambda: waited.running() and followed.running())
        server.daemon.stop(signal.SIGKILL)
        server.start()
        job.cancel()
        assert (waited.result().state, followed.result()[-1].state) == ("cancelled", "cancelled")
