"""What the platform keeps about its users, and the limits that it and its admin put on them."""

from datetime import timedelta

from rvp.core.lifecycle import Reason
from rvp.server.accounts import passwords
from tests.server.people import IMAGE
from tests.server.scripted_agent import Agent

LOGIN = {"email": "new@example.com", "password": "a long password"}


async def change(site, person, **changes):
    await (await site.admin()).call("PATCH", f"/admin/users/{person.email}", changes)
    await site.settle()


async def test_passwords_and_tokens_are_stored_only_as_hashes(site):
    stranger = site.bearing(None)
    await stranger.post("/accounts", LOGIN)
    token = (await stranger.post("/sessions", LOGIN))["token"]
    assert (await site.bearing(token).get("/me"))["email"] == LOGIN["email"]

    stored = await site.database.fetchval("SELECT (users.*)::text || (tokens.*)::text FROM users, tokens")
    assert "$argon2id$" in stored
    for secret in (LOGIN["password"], token[-16:]):
        assert secret not in stored and secret.encode().hex() not in stored


async def test_guessing_is_held_up_for_a_minute(site, monkeypatch):
    monkeypatch.setattr(passwords, "TRIES_PER_WINDOW", 2)

    async def guess():
        return (await site.bearing(None).ask("POST", "/sessions", LOGIN)).status

    assert [await guess() for _ in range(3)] == [401, 401, 429]
    site.now += timedelta(minutes=1)
    assert await guess() == 401


async def test_a_join_token_works_once_and_for_a_day(site):
    owner = await site.provider()
    used, late = [(await owner.post("/machines"))["token"] for _ in range(2)]
    assert (await Agent(site, owner).enrol(used)).status == 200
    assert 400 <= (await Agent(site, owner).enrol(used)).status < 500
    site.now += timedelta(hours=24, seconds=1)
    assert 400 <= (await Agent(site, owner).enrol(late)).status < 500


async def test_quotas_refuse_what_could_never_run_and_hold_back_the_rest(site, renter, agent):
    await change(site, renter, quota_jobs=2, quota_cpus=1)
    too_large = await renter.refusal("POST", "/jobs", {"image": IMAGE, "resources": {"cpus": 2}})
    assert "over_quota: your quota is 1 cores" in too_large

    await renter.run()
    second = await renter.run()
    assert list(await second.waiting()) == ["quota"]
    assert "2 unfinished jobs" in await renter.refusal("POST", "/jobs", {"image": IMAGE})
    await change(site, renter, quota_cpus=2)
    assert await second.state() == "running"


async def test_blocking_a_renter_stops_their_jobs_and_tokens(site, renter, agent):
    await renter.run()
    await change(site, renter, blocked=True)
    assert agent.attempt.order.stop is Reason.ABUSE
    assert (await renter.ask("GET", "/jobs")).status == 401


async def test_blocking_a_provider_moves_their_jobs_and_gives_them_no_more(site, renter, agent):
    job = await renter.run()
    await change(site, agent.owner, blocked=True)
    await agent.attempt.obey()
    assert (await job.attempts("reason"), await job.state()) == (["evicted"], "queued")


async def test_an_attempt_can_be_traced_for_90_days(site, renter, agent):
    async def traced():
        found = await (await site.admin()).items("/admin/traces", address="127.0.0.1", at=at)
        return [trace["job_id"] for trace in found]

    job, at = await renter.run(), site.now.isoformat()
    await agent.attempt.end()
    await site.keep_house(days=90, seconds=-1)
    assert await traced() == [job.id]
    await site.keep_house(seconds=2)
    assert await traced() == []
