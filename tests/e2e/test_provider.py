"""A platform as its admin, a provider and a renter set it up by hand, with nothing of `rvp dev`."""

import json
import shlex
import shutil
import signal
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
import psutil
import pytest

from rvp.protocol.enrolment import parse_join_token
from tests.support.platform import RVP, SMALL, SMALL_FLAGS, joined_agent, running_server, rvp, until

STOPS_POLITELY = ["sh", "-c", "trap 'exit 0' TERM; echo up; sleep 1000 & wait"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, busybox_archive):
    with running_server(tmp_path_factory.mktemp("platform")) as running:
        running.add_user("provider", ["provider"])
        running.add_user("renter", funds="5").push_image("busybox", busybox_archive)
        yield running
        running.assert_sound()


def until_state(server, agent, state):
    provider = server.client("provider")
    until(lambda: provider.machine(agent.machine_id).state == state, f"the machine to be {state}")
    return provider.machine(agent.machine_id)


def test_a_new_machine_reports_itself_and_keeps_a_quarter_for_its_owner(server, tmp_path):
    with joined_agent(server, tmp_path / "agent", join_flags=()) as agent:
        machine = until_state(server, agent, "online")
        until(
            lambda: (server.client("provider").machine(agent.machine_id).telemetry or {}).get("download_bps")
        )
        [offer] = until(lambda: server.json("offers", "--bandwidth=1Mbit", *SMALL_FLAGS))
        done = server.rvp("run", *SMALL_FLAGS, "--json", "rvp://busybox", "true")
        [visit] = until(
            lambda: json.loads(rvp("agent", "history", "--data-dir", agent.folder, "--json").stdout)
        )
        listening = [
            each for each in psutil.Process(agent.process.pid).net_connections() if each.status == "LISTEN"
        ]

    cores, job = len(psutil.Process().cpu_affinity()), json.loads(done.stdout)
    assert (machine.hardware["cores"], machine.hardware["memory_bytes"]) == (
        cores,
        psutil.virtual_memory().total,
    )
    assert (offer["machine_id"], offer["free_cpus"], offer["isolation"]) == (
        machine.id,
        0.75 * cores,
        "gvisor",
    )
    assert (job["state"], job["billed_seconds"], Decimal(job["cost"])) == (
        "succeeded",
        60,
        Decimal("0.00005"),
    )
    assert (visit["job_id"], visit["image"], visit["reason"]) == (job["id"], "rvp://busybox:latest", "exited")
    assert listening == []
    assert (agent.folder / "machine.key").stat().st_mode & 0o777 == 0o600


def test_a_join_that_cannot_work_says_why(server, tmp_path):
    enrolment = server.json("machine", "add", who="provider")
    token = shlex.split(enrolment["command"])[-1]
    parsed = parse_join_token(token)

    def join(text, folder):
        done = rvp("agent", "join", text, "--data-dir", tmp_path / folder)
        return done.returncode, done.stderr

    for text, complaint in [
        (token[:-9], "not a whole enrolment token"),
        (msgspec.structs.replace(parsed, fingerprint=bytes(32)), "is not the platform that made this token"),
        (msgspec.structs.replace(parsed, gateway_url=server.url), "is not the platform that made this token"),
        (msgspec.structs.replace(parsed, secret=bytes(24)), "does not know this enrolment token"),
    ]:
        status, said = join(text, "first")
        assert (status, complaint in said, "Traceback" in said) == (1, True, False), said
    assert "no machine has joined" in rvp("agent", "run", "--data-dir", tmp_path / "first").stderr

    assert join(token, "first")[0] == 0
    assert "already joined" in join(token, "first")[1]
    assert "already used" in join(token, "second")[1]


def test_a_removed_machine_kills_its_job_and_cannot_return(server, tmp_path):
    with joined_agent(server, tmp_path / "agent") as agent:
        job = server.client().run("rvp://busybox", STOPS_POLITELY, **SMALL)
        until(lambda: list(job.logs()))
        assert "another agent" in rvp("agent", "run", "--data-dir", agent.folder).stderr

        assert server.rvp("machine", "rm", agent.machine_id, who="provider").returncode == 0

        assert agent.process.wait(60) == 1
        assert "was removed from the platform" in agent.said()
        assert not list(agent.folder.glob("sandbox/**/disk.img"))
        until(lambda: job.refresh().state == "queued")
        assert "was removed from the platform" in rvp("agent", "run", "--data-dir", agent.folder).stderr
    assert job.cancel().state == "cancelled"


def test_the_owners_rules_decide_what_runs(server, tmp_path):
    renter, provider = server.client(), server.client("provider")
    with joined_agent(server, tmp_path / "agent", join_flags=["--network=none"]) as agent:
        until_state(server, agent, "online")
        online = renter.run("rvp://busybox", ["true"], **SMALL | {"network": "internet"})
        assert until(lambda: online.refresh().waiting.get("network") if online.refresh().waiting else 0) == 1
        online.cancel()

        job = renter.run("rvp://busybox", STOPS_POLITELY, **SMALL)
        until(lambda: list(job.logs()))
        far_off = datetime.now(UTC) + timedelta(hours=12)
        provider.set_policy(agent.machine_id, {"schedule": f"{far_off:%H}:00-{far_off:%H}:30"})

        until(lambda: job.refresh().state == "queued")
        assert job.refresh().attempts[-1].reason == "evicted"
        until_state(server, agent, "off_schedule")
        provider.set_policy(agent.machine_id, unset=["schedule"])
        until(lambda: list(job.logs()) == ["up", "up"])
        job.cancel()
        assert job.wait().state == "cancelled"


def test_a_machine_that_cannot_isolate_takes_no_jobs_and_says_why(server, tmp_path):
    # Root as in an unprivileged container: it may make no mount, namespace or loop device.
    powerless = ("setpriv", "--bounding-set=-sys_admin,-net_admin,-mknod", *RVP)
    with joined_agent(server, tmp_path / "agent", powerless) as agent:
        machine = until_state(server, agent, "unfit")
        assert server.json("offers", *SMALL_FLAGS) == []
        doctor = rvp("agent", "doctor", "--data-dir", agent.folder, program=powerless)

    assert "rvp agent doctor" in machine.detail
    assert machine.hardware["problems"]
    assert (doctor.returncode, "NOT HELD" in doctor.stdout) == (1, True)


def test_the_doctor_finds_every_guarantee_held_here(tmp_path):
    done = rvp("agent", "doctor", "--data-dir", tmp_path, "--json")
    checkup = json.loads(done.stdout)
    assert [finding for finding in checkup["findings"] if not finding["held"]] == []
    assert {finding["isolation"] for finding in checkup["findings"]} == {"gvisor", "container"}
    assert (done.returncode, checkup["tiers"]) == (0, ["gvisor"])


def test_a_new_web_certificate_strands_no_agent(server, tmp_path):
    with joined_agent(server, tmp_path / "agent") as agent:
        until_state(server, agent, "online")
        old_authority = shutil.copy(server.ca_file, tmp_path / "old.pem")

        server.daemon.stop(signal.SIGTERM)
        (server.data_dir / "keys" / "web-authority.pem").unlink()
        server.start()

        assert "certificate" in rvp("balance", env=server.env() | {"RVP_CA_FILE": old_authority}).stderr
        assert server.rvp("run", *SMALL_FLAGS, "rvp://busybox", "echo", "still here").stdout == "still here\n"


def test_a_wrong_token_or_no_funds_is_explained(server):
    wrong = rvp("run", "rvp://busybox", env=server.env() | {"RVP_TOKEN": "rvp_wrong"})
    penniless = server.add_user("penniless")
    poor = server.rvp("run", "127.0.0.1:1/busybox", who="penniless")

    assert (wrong.returncode, "rvp login" in wrong.stderr) == (125, True)
    assert (poor.returncode, "not enough funds" in poor.stderr) == (125, True)
    assert list(penniless.jobs()) == []
