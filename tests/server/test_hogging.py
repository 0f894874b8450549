"""One caller cannot take the server's memory, time or disk, or another's machine or quota."""

import asyncio
import shutil
from contextlib import suppress
from datetime import timedelta

from yarl import URL

from rvp.core import oci
from rvp.core.leases import Phase
from rvp.core.lifecycle import Reason
from rvp.server.storage import uploads
from tests.server.people import IMAGE


async def test_endless_headers_are_cut_off(site):
    url = URL(site.url)
    reader, writer = await asyncio.open_connection(url.host, url.port, ssl=site.trust)
    padding = b"".join(b"X-%d: %s\r\n" % (number, b"a" * 1000) for number in range(1000))
    writer.write(b"GET /api/v1/me HTTP/1.1\r\nHost: x\r\n" + padding + b"\r\n")
    answer = b""
    with suppress(ConnectionError):
        answer = await reader.readline()
    writer.transport.abort()
    assert answer in (b"", b"HTTP/1.1 400 Bad Request\r\n")


async def test_a_long_command_must_be_a_list(renter):
    word = "a" * 20_000
    assert "give a list" in await renter.refusal("POST", "/jobs", {"image": IMAGE, "command": word})
    assert await (await renter.queue(command=[word])).state() == "queued"


async def test_uploads_leave_room_for_the_database(renter, monkeypatch, tmp_path):
    await renter.upload(b"first")
    monkeypatch.setattr(uploads, "DISK_RESERVE_BYTES", shutil.disk_usage(tmp_path).total + 1)
    refusal = await renter.refusal("PUT", f"/blobs/{oci.digest_of(b'second')}", data=b"second")
    assert "the platform's storage is full" in refusal


async def test_a_machines_stray_uploads_count_against_the_renter_only_while_its_attempt_lives(unstarted):
    await (site := unstarted).start(storage_quota="1MB")
    renter, agent = await site.person("renter", funds="10"), await site.machine()
    await renter.run()
    stray, own = bytes(900_000), b"a" * 900_000
    assert (await agent.attempt.ask("PUT", f"/checkpoint/blobs/{oci.digest_of(stray)}", stray)).status == 200
    assert "over_quota" in await renter.refusal("PUT", f"/blobs/{oci.digest_of(own)}", data=own)

    await agent.attempt.end(Reason.EVICTED, 143)
    assert await renter.upload(own)


async def test_a_pull_that_never_ends_uses_up_the_jobs_tries_and_blames_no_machine(site, renter):
    await site.machine(takes_to=Phase.PREPARING)
    job = await renter.run(retry={"attempts": 2})
    await site.elapse(hours=6, step=timedelta(minutes=30))

    assert await job.attempts("reason", "fault") == [("image_unavailable", "nobody")] * 2
    assert (await job.state(), await job.cost()) == ("failed", 0)
