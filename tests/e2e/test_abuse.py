"""Jobs with a network, and misuse of it, on a home PC in a lab that has no way to the real internet."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.images import TestImage, busybox_layer, layer
from tests.support.netlab import INTERNET, NEIGHBOUR, ROUTER_OUTSIDE, NetLab
from tests.support.platform import SMALL, joined_agent, running_server, rvp, until

ONLINE = {key: value for key, value in SMALL.items() if key != "network"}


@pytest.fixture(scope="module")
def lab():
    with NetLab() as made, made.internet.network.entered():
        yield made


@pytest.fixture(scope="module")
def server(lab, tmp_path_factory, busybox_archive):
    with running_server(tmp_path_factory.mktemp("abuse"), {"RVP_HOST": INTERNET}) as running:
        running.add_user("provider", ["provider"])
        running.add_user("renter", funds="5").push_image("busybox", busybox_archive)
        with lab.home.network.entered():
            running.agent = running.resources.enter_context(joined_agent(running, running.folder / "agent"))
        yield running
        running.assert_sound()


def case_of(server, job):
    [case] = [case for case in server.json("admin", "abuse", who="admin") if case["job_id"] == job.id]
    return case


def test_a_complaint_with_an_address_and_a_time_leads_to_the_job(lab, server):
    script = f"""
        wget -q -O /dev/null http://{INTERNET}/ && echo fetched
        for to in {NEIGHBOUR} {ROUTER_OUTSIDE}; do wget -q -O /dev/null http://$to/ || echo refused; done
    """
    job = server.client().run("rvp://busybox", ["sh", "-c", f"({script}) 2>/dev/null"], **ONLINE)
    assert list(job.logs(follow=True)) == ["fetched", "refused", "refused"]
    assert lab.neighbour.visits == []

    def traces(address, at, *more):
        found = server.json("admin", "trace", address, "--at", at.isoformat(), *more, who="admin")
        return [trace for trace in found if trace["job_id"] == job.id]

    now = datetime.now(UTC)
    [trace] = traces(ROUTER_OUTSIDE, now)
    went = {(place["address"], place["port"], place["blocked"]) for place in trace["destinations"]}
    assert went == {(INTERNET, 80, False), (NEIGHBOUR, 80, True), (ROUTER_OUTSIDE, 80, True)}
    assert (trace["renter"], trace["provider"]) == ("renter@example.com", "provider@example.com")
    assert len(traces(ROUTER_OUTSIDE, now, "--destination", INTERNET)) == 1
    assert traces(ROUTER_OUTSIDE, now, "--destination", "203.0.113.9") == []
    assert traces(ROUTER_OUTSIDE, now - timedelta(hours=1)) == traces(INTERNET, now) == []

    def owners_record():
        visits = json.loads(rvp("agent", "history", "--data-dir", server.agent.folder, "--json").stdout)
        return [visit for visit in visits if visit["job_id"] == job.id]

    [visit] = until(owners_record)
    assert {(place["address"], place["port"], place["blocked"]) for place in visit["destinations"]} == went


LOGIN = shlex.quote(json.dumps({"id": 1, "method": "mining.subscribe", "params": []}))


@pytest.mark.parametrize(
    ("kind", "script"),
    [
        ("mining", f"(echo {LOGIN}; sleep 1000) | nc {INTERNET} 3333"),
        ("port_scan", f"for port in $(seq 5000 5199); do nc -w 1 {INTERNET} $port; done"),
    ],
    ids=["mining", "port_scan"],
)
def test_misuse_of_the_network_stops_the_job_and_tells_the_admin(server, kind, script):
    job = server.client().run("rvp://busybox", ["sh", "-c", f"{script}; sleep 1000"], **ONLINE | {"cpus": 1})

    ended = job.wait()

    assert (ended.state, ended.reason) == ("failed", "abuse")
    assert (case_of(server, job)["kind"], case_of(server, job)["detail"]) == (kind, ended.detail)


def test_an_image_that_matches_the_admins_rule_never_starts(server, tmp_path):
    marked = TestImage([busybox_layer(), layer({"opt/tool": "a harmless test marker"})])
    server.client().push_image("marked", marked.write_oci_archive(tmp_path / "marked.tar"))
    assert server.client().run("rvp://marked", ["true"], **SMALL).wait().state == "succeeded"
    (tmp_path / "rules.yar").write_text(
        'rule unwanted { strings: $a = "harmless test marker" condition: $a }'
    )
    server.json("admin", "rules", "set", tmp_path / "rules.yar", who="admin")

    job = server.client().run("rvp://marked", ["echo", "ran"], **SMALL)

    assert (job.wait().reason, job.wait().cost, list(job.logs())) == ("abuse", 0, [])
    assert "/opt/tool" in job.wait().detail
    assert case_of(server, job)["kind"] == "malware"
    assert server.client().run("rvp://busybox", ["true"], **SMALL).wait().state == "succeeded"


def test_blocking_a_layer_stops_what_runs_it_and_refuses_more(server, tmp_path):
    image = TestImage([busybox_layer(), layer({"unwanted": "soon"})])
    server.client().push_image("doomed", image.write_oci_archive(tmp_path / "doomed.tar"))
    job = server.client().run("rvp://doomed", ["sh", "-c", "echo up; sleep 1000"], **SMALL)
    until(lambda: list(job.logs()))

    server.client("admin").admin.add_block("digest", image.layer_digests[1])

    assert (job.wait().reason, case_of(server, job)["kind"]) == ("abuse", "blocklist")
    again = server.rvp("run", "rvp://doomed")
    assert (again.returncode, "is blocked" in again.stderr) == (125, True)


def test_a_job_cannot_make_the_agent_fetch_from_the_neighbour(lab, server):
    job = server.client().run(f"{NEIGHBOUR}:80/some/image", ["true"], **SMALL).wait()
    assert (job.reason, job.cost, lab.neighbour.visits) == ("image_unavailable", 0, [])
