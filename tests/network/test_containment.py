"""Real jobs in both tiers, on the lab's home PC."""

import asyncio
import time
from collections.abc import AsyncIterator
from ipaddress import ip_address
from pathlib import Path

import pytest

from rvp.core.kinds import Isolation, Network
from rvp.sandbox.host import SandboxHost
from rvp.sandbox.network import layout, rules
from tests.network.bare_job import PATIENCE_S, remove_guard, slirp_pid
from tests.support import netlab
from tests.support.netlab import INTERNET
from tests.support.sandboxes import finish, job, run, sandbox_host, until_printed

# Prints the targets that take a connection.
REACH = "for t in {}; do nc ${{t%/*}} ${{t#*/}} </dev/null >/dev/null 2>&1 && echo $t; done; true"
CONTROL = f"{INTERNET}/80"


@pytest.fixture
async def host(lab, root) -> AsyncIterator[SandboxHost]:
    async with sandbox_host(root) as host:
        yield host


@pytest.fixture(params=list(Isolation))
def online(request, rootfs):
    def spec(script: str, network: Network = Network.INTERNET, **changes):
        return job(rootfs, request.param, script, network=network, **changes)

    return spec


def reach(*targets: str) -> str:
    return REACH.format(" ".join(targets))


async def test_a_job_fetches_by_name_with_no_settings_unless_it_has_no_network(host, online):
    fetch = "wget -qO- http://internet.test/"
    assert (await run(host, online(fetch))).text == "internet"
    assert (await run(host, online(reach(CONTROL), Network.NONE))).text == ""


async def test_a_job_reaches_nothing_local_and_no_mail_port(lab, host, online):
    host.uplink.forbid([ip_address(netlab.ROUTER_OUTSIDE)])
    other = await host.start(online("httpd -p 80; ip -4 -o address show eth0; echo listening; sleep 600"))
    await until_printed(other, b"listening")
    outputs, _ = await other.read_output(0, 4096)
    other_address = b"".join(o.data for o in outputs).decode().split("inet ")[1].split("/")[0]
    addresses = [
        *(netlab.HOME, netlab.HOME_PUBLIC, netlab.ROUTER, netlab.ROUTER_PUBLIC, netlab.ROUTER_OUTSIDE),
        *(netlab.NEIGHBOUR, netlab.NEIGHBOUR_PUBLIC, netlab.NEIGHBOUR_LINK_LOCAL, "neighbour.test"),
        *(*netlab.PROVIDER_PRIVATE, other_address),
    ]
    guarded = [*(f"{address}/80" for address in addresses), *(f"{INTERNET}/{p}" for p in rules.MAIL_PORTS)]
    # These have no path at all, with the rules or without.
    pathless = ("127.0.0.1", layout.SLIRP_GATEWAY, layout.RESOLVER, netlab.HOME_V6, netlab.NEIGHBOUR_V6)
    script = reach(CONTROL, *guarded, *(f"{address}/80" for address in pathless))

    assert (await run(host, online(script))).text.split() == [CONTROL]
    assert [(node.name, visit.port) for node in lab.nodes for visit in node.visits if visit.port != 53] == [
        ("internet", 80)
    ]
    await remove_guard(host.root)
    assert (await run(host, online(reach(CONTROL, *guarded)))).text.split() == [CONTROL, *guarded]


async def test_bandwidth_is_limited_both_ways(host, online):
    size_bytes, limit_bps = 2_000_000, 16_000_000
    head = f"POST / HTTP/1.1\\r\\nContent-Length: {size_bytes}\\r\\n\\r\\n"
    scripts = [
        f"wget -qO/dev/null http://{INTERNET}/bytes/{size_bytes}",
        f"(printf '{head}'; head -c {size_bytes} /dev/zero) | nc {INTERNET} 80 | grep -q 200",
    ]

    async def moved(script: str) -> tuple[int, int]:
        sandbox = await host.start(online(script, bandwidth_bps=limit_bps))
        finished = await finish(sandbox)
        assert finished.exit.code == 0, finished
        assert 8 * size_bytes / (finished.exit.run_ms / 1000) < 1.5 * limit_bps
        return sandbox.network.traffic()

    (_, received), (sent, _) = await asyncio.gather(*map(moved, scripts))
    assert min(received, sent) > size_bytes


async def test_mining_and_scanning_are_told_apart(host, online):
    mining = f"""echo '{{"id":1,"method":"mining.subscribe","params":[]}}' | nc {INTERNET} 443; sleep 600"""
    scanning = f"for port in $(seq 1000 1109); do nc {INTERNET} $port; done 2>/dev/null; sleep 600"
    sandboxes = await asyncio.gather(host.start(online(mining)), host.start(online(scanning)))
    found = await asyncio.wait_for(asyncio.gather(*(s.network.wait_abuse() for s in sandboxes)), PATIENCE_S)
    assert [abuse.kind for abuse in found] == ["mining", "port_scan"]


async def test_the_record_outlives_the_agent_and_the_job(host, online, root, monkeypatch):
    wait = "until nslookup -type=a go.test >/dev/null; do sleep 0.05; done"
    started = time.time()
    await host.start(online(f"{wait}; {reach(CONTROL, f'{netlab.NEIGHBOUR}/80')}"))
    await host.close()
    monkeypatch.setitem(netlab.NAMES, "go.test", INTERNET)

    async with sandbox_host(root) as restarted:
        (sandbox,) = await restarted.recover()
        assert (await finish(sandbox)).text == CONTROL
        await sandbox.destroy()
        places = await sandbox.network.destinations()
        # slirp4netns started while the job's disk was mounted, and must not keep it in use.
        assert sandbox.id not in Path(f"/proc/{slirp_pid(root)}/mountinfo").read_text()
    assert {(place.address, place.blocked) for place in places} == {
        (INTERNET, False),
        (netlab.NEIGHBOUR, True),
    }
    assert all(place.first_seen >= started - 2 for place in places)
