import asyncio
import inspect
import json
import pickle
from datetime import timedelta
from decimal import Decimal

import pytest

from rvp import AsyncClient, Client
from rvp.core.errors import InvalidInputError
from rvp.core.spec import JobSpec
from rvp.sdk import errors, session
from tests.sdk.scripted import BALANCE, HANG_UP, Answer, Scripted, job, problem, reply


def test_a_post_keeps_its_key_over_retries_and_the_next_gets_another(scripted: Scripted):
    scripted.will(HANG_UP, problem(503, retry_after="0"), Answer(b"<html>", 502), reply(job()), reply(job()))
    client = Client()
    client.run("busybox")
    client.run("busybox")
    *tries, other = (request.headers["Idempotency-Key"] for request in scripted.seen)
    assert len(tries) == 4
    assert len(set(tries)) == 1
    assert other != tries[0]


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (401, errors.AuthenticationError),
        (402, errors.NoFundsError),
        (403, errors.ForbiddenError),
        (404, errors.NotFoundError),
        (409, errors.ConflictError),
        (413, errors.InvalidRequestError),
        (422, InvalidInputError),
        (418, errors.ApiError),
    ],
)
def test_a_refusal_is_typed_and_not_retried(scripted: Scripted, status: int, kind: type[Exception]):
    scripted.will(problem(status, "the cause"))
    with pytest.raises(kind) as caught:
        Client().balance()
    copy = pickle.loads(pickle.dumps(caught.value))  # As when it leaves a process pool.
    assert (str(copy), copy.status, copy.code) == ("the cause", status, f"code_{status}")
    assert len(scripted.seen) == 1


def test_a_retry_after_beyond_patience_is_raised_rather_than_slept(scripted: Scripted):
    scripted.will(problem(429, retry_after="3600"))
    with pytest.raises(errors.UnavailableError) as caught:
        Client().balance()
    assert (caught.value.retry_after_s, len(scripted.seen)) == (3600, 1)


def test_pauses_grow_with_jitter_up_to_a_cap_and_honour_the_server():
    backoff = session.Backoff(patience_s=10**6)
    pauses = [backoff.next_pause_s() for _ in range(20)]
    assert pauses[0] <= session.FIRST_PAUSE_S < pauses[-1] <= session.MAX_PAUSE_S
    assert len(set(pauses)) == len(pauses)
    assert backoff.next_pause_s(at_least_s=30) > 30


@pytest.mark.usefixtures("impatient")
def test_retries_end_and_say_when_a_change_may_have_been_made(scripted: Scripted):
    with pytest.raises(errors.UnreachableError, match="check the address"):
        Client().balance()
    with pytest.raises(errors.UnreachableError, match="whether the change was made"):
        Client().run("busybox")


def test_a_delete_whose_answer_was_lost_is_not_reported_as_missing(scripted: Scripted):
    scripted.will(HANG_UP, problem(404), problem(404))
    Client().remove_token("tok_1")
    with pytest.raises(errors.NotFoundError):
        Client().remove_token("tok_1")


@pytest.mark.parametrize(
    "answer", [Answer(b"<html>"), reply({}), Answer(status=302, headers={"Location": "/x"})]
)
def test_another_kind_of_server_is_named_and_not_followed(scripted: Scripted, answer: Answer):
    scripted.will(answer)
    with pytest.raises(errors.ApiError, match="check the address"):
        Client().balance()
    assert len(scripted.seen) == 1


def test_lists_fetch_pages_only_as_needed(scripted: Scripted):
    scripted.will(reply({"items": [job(id="a")], "next_cursor": "c 1"}), reply({"items": [job(id="b")]}))
    jobs = Client().jobs("running")
    assert (next(jobs).id, len(scripted.seen)) == ("a", 1)
    assert [each.id for each in jobs] == ["b"]
    assert scripted.seen[1].path == "/jobs?limit=500&state=running&cursor=c+1"


@pytest.mark.parametrize("name", ["", "..", "a/../../me", "a\nb", "\udcff"])
def test_an_id_cannot_name_another_route(scripted: Scripted, name: str):
    with pytest.raises(InvalidInputError, match="is not an id"):
        Client().remove_machine(name)
    assert scripted.seen == []


def test_keyword_options_become_the_job_file(scripted: Scripted):
    scripted.will(reply(job()))
    Client().run(
        "busybox",
        "echo 'a b'",
        gpu="4090:2, 3090",
        vram="24GB",
        cpus=0.5,
        budget=Decimal("0.10"),
        timeout=timedelta(minutes=90),
        env={"N": 3},
    )
    assert JobSpec.model_validate_json(scripted.seen[0].body) == JobSpec.model_validate(
        {
            "image": "busybox",
            "command": ["echo", "a b"],
            "resources": {"gpu": {"model": ["4090", "3090"], "count": 2, "memory": "24GB"}, "cpus": "0.5"},
            "env": {"N": "3"},
            "timeout": "1h30m",
            "budget": "0.1",
        }
    )
    assert json.loads(scripted.seen[0].body)["budget"] == "0.10"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": 1}, "did you mean 'cpus'"),
        ({"memory": 16}, "resources.memory: '16' needs a unit"),
        ({"gpu": 2}, "use `gpus`"),
        ({"gpu": "4090:2", "gpus": 3}, "given as 2 and as 3"),
        ({"budget": float("nan")}, "budget: "),
        ({"timeout": timedelta(seconds=-1)}, "timeout: must be between"),
    ],
)
def test_bad_options_are_refused_before_any_request(scripted: Scripted, options: dict, message: str):
    with pytest.raises(InvalidInputError, match=message):
        Client().run("busybox", **options)
    assert scripted.seen == []


def test_an_error_never_echoes_the_password(scripted: Scripted):
    with pytest.raises(InvalidInputError, match="password must have at most 1024") as caught:
        Client().login("a@example.com", "hunter2" * 200)
    assert "hunter2" not in str(caught.value)


def test_a_blocking_client_works_inside_an_event_loop_and_outlives_it(scripted: Scripted):
    scripted.will(reply(BALANCE), reply({"items": [job(id="a"), job(id="b")]}))
    client = Client()
    jobs = client.jobs()

    async def notebook_cell() -> tuple[Decimal, str]:
        return client.balance().available, next(jobs).id

    assert asyncio.run(notebook_cell()) == (Decimal("1.50"), "a")
    assert [each.id for each in jobs] == ["b"]


async def test_the_async_client_retries_too(scripted: Scripted):
    scripted.will(HANG_UP, problem(503), reply(BALANCE))
    async with AsyncClient() as client:
        assert (await client.balance()).available == Decimal("1.50")


def test_methods_keep_their_signatures_and_help(scripted: Scripted):
    assert list(inspect.signature(Client().run).parameters) == ["image", "command", "options"]
    assert "Submits a job" in Client.run.__doc__
