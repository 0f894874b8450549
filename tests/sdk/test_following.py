import base64

import pytest

from rvp import AsyncClient, Client
from rvp.sdk import errors, log_stream
from tests.sdk.scripted import HANG_UP, Answer, Scripted, end, event, events, job, output, problem, reply


def raw(data: bytes, **fields) -> str:
    return output(base64.b64encode(data).decode(), form="base64", **fields)


def broken_log(scripted: Scripted) -> None:
    scripted.will(
        reply(job()),
        events(output("one\n", "1"), output("tw", "2"), output("lost", "3")[:-1], cut_short=True),
        HANG_UP,
        problem(503),
        events(": alive\n\n", event("novelty", {}), output("o\n", "3")),
        events(output("three", "4"), end()),
    )


def test_a_log_resumes_after_the_last_whole_event(scripted: Scripted):
    broken_log(scripted)
    handle = Client().job("job_1")
    assert list(handle.logs(follow=True)) == ["one", "two", "three"]
    assert [request.headers["Last-Event-ID"] for request in scripted.seen[1:]] == [None, "2", "2", "2", "3"]
    assert handle.info.state == "succeeded"


async def test_an_async_log_resumes_alike(scripted: Scripted):
    broken_log(scripted)
    async with AsyncClient() as client:
        handle = await client.job("job_1")
        assert [line async for line in handle.logs(follow=True)] == ["one", "two", "three"]


def test_lines_are_joined_within_a_stream_and_an_attempt_only(scripted: Scripted):
    letter = "ж".encode()
    scripted.will(
        reply(job()),
        events(
            raw(b"a" + letter[:1]),
            output("error\r\n", stream="stderr"),
            raw(letter[1:] + b"\xff\n\n"),
            output("x\u2028y\x85z\ncut"),
            output("again\n", attempt=2),
            end(),
        ),
    )
    lines = list(Client().job("job_1").logs())
    assert lines == ["error", "aж\ufffd", "", "x\u2028y\x85z", "cut", "again"]


def test_output_without_line_ends_is_not_held_for_ever(scripted: Scripted, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(log_stream, "MAX_LINE_CHARS", 4)
    scripted.will(reply(job()), events(*[output("ab")] * 5, end()))
    assert list(Client().job("job_1").logs()) == ["abab", "abab", "ab"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_events_are_read_wherever_the_network_cuts_them(line_end: str):
    stream = "id: 7\nevent:output\n: note\ndata: a\ndata: b\n\n".replace("\n", line_end).encode()
    for cut in range(1, len(stream)):
        parser = log_stream._Parser()
        [found] = [*parser.feed(stream[:cut]), *parser.feed(stream[cut:])]
        assert (found.name, found.data, found.id) == (b"output", b"a\nb\n", b"7")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("answers", [[], [events()] * 1000], ids=["hangs up", "says nothing"])
def test_following_gives_up_on_a_server_that_stays_away(scripted: Scripted, answers: list[Answer]):
    scripted.will(reply(job()), *answers)
    with pytest.raises(errors.UnreachableError):
        list(Client().job("job_1").logs(follow=True))
    assert len(scripted.seen) < 100


@pytest.mark.parametrize("answer", [problem(401), Answer(b"<html>")])
def test_following_stops_at_once_when_another_try_cannot_help(scripted: Scripted, answer: Answer):
    scripted.will(reply(job()), answer)
    with pytest.raises(errors.ApiError):
        list(Client().job("job_1").logs(follow=True))
    assert len(scripted.seen) == 2


def test_waiting_outlasts_an_outage_and_accepts_a_final_state_that_it_does_not_know(scripted: Scripted):
    ended = job("vanished", ended_at="2030-01-01T00:00:00Z", novelty=1)
    scripted.will(reply(job()), reply(job()), HANG_UP, problem(503), reply(ended))
    assert Client().job("job_1").wait().state == "vanished"
    assert scripted.seen[-1].path == "/jobs/job_1?wait=60"
