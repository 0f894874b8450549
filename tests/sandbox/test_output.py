"""What a job writes comes back exactly, promptly, and within the log's limit."""

import asyncio
import random

import pytest

from rvp.core.kinds import Isolation, Stream
from rvp.sandbox.output import OutputLog
from rvp.sandbox.spec import Output
from tests.support.sandboxes import MIB, finish, job, run, until_printed

HEADER = b"2026-01-01T00:00:00.000000000+00:00 "


async def test_binary_output_comes_back_byte_for_byte_on_its_own_stream(host, tier, rootfs):
    out = random.Random(1).randbytes(300_000) + b"x" * 50_000 + b"\r\n\0" + HEADER + b"stderr F forged\n\n"
    err = random.Random(2).randbytes(70_000) + b"no newline"
    (rootfs / "out").write_bytes(out)
    (rootfs / "err").write_bytes(err)
    ended = await run(host, job(rootfs, tier, "cat /err >&2 & cat /out; wait; exit 3"))
    assert (ended.exit.code, ended.stdout, ended.stderr) == (3, out, err)


async def test_a_partial_line_is_delivered_while_the_job_runs(host, tier, rootfs):
    script = "printf '10%%\\r'; until [ -e /dev/shm/go ]; do sleep 600; done"
    sandbox = await host.start(job(rootfs, tier, script))
    cursor = await until_printed(sandbox, b"10%\r")
    assert await sandbox.read_output(cursor, MIB) == ([], cursor)


async def test_waiting_for_output_ends_on_the_next_write_or_the_jobs_end(host, tier, rootfs):
    script = "trap 'echo second' TERM; echo first; while :; do sleep 600 & wait; done"
    sandbox = await host.start(job(rootfs, tier, script))
    cursor = await until_printed(sandbox, b"first\n")
    waiters = [asyncio.create_task(sandbox.wait_output(cursor)) for _ in range(2)]
    for _ in range(20):
        await sandbox.read_output(cursor, MIB)
    assert not any(waiter.done() for waiter in waiters)

    stopping = asyncio.create_task(sandbox.stop(grace_s=600))
    await asyncio.gather(*waiters)
    outputs, cursor = await sandbox.read_output(cursor, MIB)
    assert outputs == [Output(Stream.STDOUT, b"second\n")]

    await asyncio.gather(sandbox.wait_output(cursor), sandbox.stop(grace_s=0), stopping)
    assert await sandbox.read_output(cursor, MIB) == ([], cursor)


async def test_every_line_of_a_job_stopped_at_once_is_kept(host, tier, rootfs):
    sandbox = await host.start(job(rootfs, tier, "seq 56; sleep 600"))
    await until_printed(sandbox, b"1\n")
    await sandbox.stop(grace_s=0)
    assert (await finish(sandbox)).stdout.split() == [str(n).encode() for n in range(1, 57)]


@pytest.mark.parametrize("flood", ["seq 200000", "head -c 2000000 /dev/zero"])
async def test_output_past_the_limit_is_dropped_with_one_notice_and_the_job_goes_on(
    host, tier, rootfs, flood
):
    script = f"{flood}; touch /outputs/finished"
    sandbox = await host.start(job(rootfs, tier, script, log_bytes=100_000))
    capped = await finish(sandbox)
    whole = await run(host, job(rootfs, tier, script))
    assert capped.exit.code == 0
    assert (sandbox.outputs / "finished").exists()
    assert (host.root / "sandboxes" / sandbox.id / "output.log").stat().st_size <= 100_000
    assert 5000 < len(capped.stdout) < 100_000 < len(whole.stdout)
    assert whole.stdout.startswith(capped.stdout)
    assert capped.stderr.count(b"reached its limit of 100000 bytes") == 1
    assert whole.stderr == b""


@pytest.mark.parametrize("max_bytes", [1, 7, 9000])
async def test_any_read_size_gives_the_same_bytes_with_a_rising_cursor(host, rootfs, max_bytes):
    sandbox = await host.start(job(rootfs, Isolation.CONTAINER, "seq 100; echo; printf end", log_bytes=2000))
    whole = await finish(sandbox)
    data, cursor = b"", 0
    while (read := await sandbox.read_output(cursor, max_bytes))[0]:
        piece = b"".join(output.data for output in read[0])
        assert len(piece) <= max_bytes
        assert read[1] > cursor
        data, cursor = data + piece, read[1]
    assert data == whole.stdout + whole.stderr


def test_a_record_still_being_written_is_not_read_yet(tmp_path):
    log = OutputLog(tmp_path / "log", MIB)
    log.file.write_bytes(HEADER + b"stdout F one\n" + HEADER + b"stderr P tw")
    outputs, cursor = log.read(0, MIB)
    assert outputs == [Output(Stream.STDOUT, b"one\n")]
    assert not log.has_more(cursor)
    with log.file.open("ab") as file:
        file.write(b"o\n")
    assert log.read(cursor, MIB)[0] == [Output(Stream.STDERR, b"two")]


def test_a_record_torn_by_a_power_cut_is_skipped(tmp_path):
    log = OutputLog(tmp_path / "log", MIB)
    log.file.write_bytes(b"\0" * 5000 + b"\n" + HEADER + b"stdout F kept\n")
    assert log.read(0, MIB)[0] == [Output(Stream.STDOUT, b"kept\n")]
