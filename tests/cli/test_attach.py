import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from tests.cli.conftest import Rvp
from tests.sdk.scripted import Scripted, end, event, events, job, output, reply
from tests.support.platform import RVP, until


def attempt(number: int, reason: str | None = None) -> dict[str, object]:
    return {
        "task": 0,
        "number": number,
        "machine_id": f"m{number}",
        "isolation": "gvisor",
        "state": "running",
        "reason": reason,
        "price_per_hour": "0.25",
        "run_seconds": 0,
        "cost": "0",
        **dict.fromkeys(("fault", "detail", "exit_code", "ended_at")),
        "placed_at": "2030-01-01T00:00:00Z",
    }


@contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([*RVP, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("state", "reason", "code", "status"),
    [
        ("succeeded", "exited", 0, 0),
        ("failed", "exited", 3, 3),
        ("failed", "crashed", 139, 139),
        ("failed", "start_failed", 126, 126),
        ("failed", "start_failed", 127, 127),
        ("failed", "start_failed", None, 125),
        ("failed", "out_of_memory", 1, 137),
        ("failed", "timed_out", 0, 125),
        ("cancelled", "cancelled", 143, 125),
        ("failed", "exited", 256, 125),
        ("failed", "a_new_reason", 7, 125),
    ],
)
def test_run_and_wait_exit_alike(
    rvp: Rvp, scripted: Scripted, state: str, reason: str, code: int, status: int
):
    ending = {"reason": reason, "exit_code": code}
    scripted.will(reply(job()), events(end(state, **ending)), reply(job(state, **ending)))
    for result in (rvp("run", "a"), rvp("job", "wait", "job_1")):
        assert (result.status, result.out) == (status, "")
        assert [reason in line for line in result.err.splitlines()] == ([True] if status else [])


def test_notices_tell_once_why_a_job_waits_where_it_runs_and_that_it_moved(rvp: Rvp, scripted: Scripted):
    lost = attempt(1, "host_lost")
    log = events(
        event("state", job("queued", waiting={"no_machines": 1})),
        event("state", job("queued", waiting={"memory": 2})),
        event("state", job("queued", waiting={"memory": 3})),
        *[event("state", job(attempts=[attempt(1)]))] * 2,
        output("50%", stream="stderr"),
        event("state", job(attempts=[lost, attempt(2)])),
        end(attempts=[lost, attempt(2, "exited")]),
    )
    scripted.will(reply(job()), log, reply(job()), log)
    assert rvp("run", "a").err.splitlines() == [
        "rvp: job job_1 is waiting; no machine is online.",
        "rvp: job job_1 is waiting; machines ruled out by memory (2).",
        "rvp: job job_1 runs on machine m1 (gvisor) at 0.25 USD an hour.",
        "50%",
        "rvp: attempt 1 ended (host_lost).",
        "rvp: job job_1 moved to machine m2 (gvisor) at 0.25 USD an hour.",
    ]
    assert rvp("run", "--quiet", "a").err == "50%"


@pytest.mark.usefixtures("impatient")
def test_a_lost_connection_leaves_the_job_running_and_prints_its_id(rvp: Rvp, scripted: Scripted):
    scripted.will(reply(job()), events(output("begun\n", "1"), cut_short=True))
    result = rvp("run", "a")
    assert (result.status, result.out) == (125, "begun\n")
    assert "Job job_1 was left running" in result.err
    assert not any("cancel" in request.path for request in scripted.seen)


def test_a_closed_pipe_leaves_the_job_running_and_prints_its_id(scripted: Scripted):
    closed = threading.Event()
    scripted.will(reply(job(), after=closed), events(output("unread\n"), end()))
    with running("run", "a") as process:
        process.stdout.close()
        closed.set()
        assert b"Job job_1 was left running" in process.stderr.read()
        assert process.wait() == 125


def test_ctrl_c_during_the_submission_still_cancels_the_job(scripted: Scripted):
    interrupted = threading.Event()
    scripted.will(reply(job(), after=interrupted), reply(job("cancelled", reason="cancelled")))
    with running("run", "-d", "a") as process:
        until(lambda: scripted.seen)
        process.send_signal(signal.SIGINT)
        assert b"cancelling" in process.stderr.readline()
        interrupted.set()
        assert process.wait() == 125
    assert [request.path for request in scripted.seen] == ["/jobs", "/jobs/job_1/cancel"]


def test_a_second_ctrl_c_leaves_although_the_server_hangs(scripted: Scripted):
    released = threading.Event()
    scripted.will(reply(job()), *[reply(job(), after=released)] * 2)
    try:
        with running("run", "a") as process:
            for requests in (2, 3):
                until(lambda requests=requests: len(scripted.seen) == requests)
                process.send_signal(signal.SIGINT)
            assert process.wait() == 130
            assert b"rvp job show job_1" in process.stderr.read()
    finally:
        released.set()
