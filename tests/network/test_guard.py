"""What the holder's rules stop, even for a job with every right in its own namespace."""

import asyncio
import socket
import struct
import time
from ipaddress import ip_address

import pytest

from rvp.sandbox.network import layout, rules
from tests.network.bare_job import PATIENCE_S, REFUSED, Machine, holder_namespace, remove_guard, say, until
from tests.support import netlab
from tests.support.netlab import INTERNET, Visit

UDP = socket.SOCK_DGRAM
QUERY = b"ab\1\0\0\1\0\0\0\0\0\0\x08internet\x04test\0\0\1\0\1"
LOCAL = {
    netlab.HOME: "home",
    netlab.HOME_PUBLIC: "home",
    netlab.NEIGHBOUR: "neighbour",
    netlab.NEIGHBOUR_PUBLIC: "neighbour",
    netlab.NEIGHBOUR_LINK_LOCAL: "neighbour",
    netlab.ROUTER: "router",
    netlab.ROUTER_PUBLIC: "router",
    **dict.fromkeys(netlab.PROVIDER_PRIVATE, "internet"),
}


def datagram(source: str, destination: str, data: bytes) -> bytes:
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    start = struct.pack("!BBHHHBB", 0x45, 0, 28 + len(data), 0, 0, 64, socket.IPPROTO_UDP)
    checksum = -int.from_bytes(start + addresses) % 0xFFFF
    return start + checksum.to_bytes(2) + addresses + struct.pack("!4H", 4000, 7, 8 + len(data), 0) + data


@pytest.mark.parametrize(("port", "kind"), [(80, socket.SOCK_STREAM), (7, UDP)], ids=["tcp", "udp"])
async def test_local_addresses_are_refused_without_a_hang(lab, uplink, jobs, root, port, kind):
    job = await jobs.start(uplink)
    assert {address: await job.ask(address, port, kind) for address in LOCAL} == dict.fromkeys(LOCAL, REFUSED)
    assert not any(node.visits for node in lab.nodes)
    assert await job.ask(INTERNET, port, kind) == "internet"

    await remove_guard(root)
    assert {address: await job.ask(address, port, kind) for address in LOCAL} == LOCAL


@pytest.mark.parametrize("address", ["224.0.0.1", "239.255.255.250", "255.255.255.255", "192.168.1.255"])
async def test_multicast_and_broadcast_never_leave_the_holder(lab, uplink, jobs, root, address):
    job = await jobs.start(uplink)
    with holder_namespace(root) as holder, holder.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    with tap:
        tap.bind((layout.TAP, 3))  # Every protocol, both ways.
        sender = job.open_socket(UDP)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 8)
        sender.sendto(b"to all", (address, 7))
        sender.sendto(b"to one", (INTERNET, 7))
        tap.settimeout(PATIENCE_S)
        while not (seen := tap.recv(2048)).endswith((b"to all", b"to one")):
            pass
    assert seen.endswith(b"to one")


async def test_the_hosts_loopback_is_closed_twice_over(lab, uplink, jobs, root):
    job = await jobs.start(uplink)
    for address in (layout.SLIRP_GATEWAY, layout.RESOLVER, "127.0.0.1"):
        assert await job.ask(address) == REFUSED
    await remove_guard(root)
    assert await job.ask(layout.SLIRP_GATEWAY) == REFUSED
    assert lab.home.visits == []
    assert await Machine(lab.home.network).ask("127.0.0.1") == "home"


async def test_other_jobs_and_the_holder_are_refused(uplink, jobs, root):
    job, other = await jobs.start(uplink), await jobs.start(uplink)
    with holder_namespace(root) as holder:
        listeners = [other.open_socket(), Machine(holder).open_socket()]
    for listener in listeners:
        listener.bind(("0.0.0.0", 80))
        listener.listen()
    targets = [await other.address(), str(ip_address(await job.address()) - 1), layout.TAP_ADDRESS]
    with listeners[1]:
        for target in targets:
            with pytest.raises(ConnectionRefusedError):
                await job.connect(target, 80)
        await remove_guard(root)
        for target in targets:
            assert (await job.connect(target, 80)).getpeername() == (target, 80)


async def test_mail_ports_are_closed(uplink, jobs, root):
    job = await jobs.start(uplink)
    assert [await job.ask(INTERNET, port) for port in (25, 465, 587, 2525)] == [REFUSED] * 4
    await remove_guard(root)
    assert [await job.ask(INTERNET, port) for port in (25, 465, 587, 2525)] == ["internet"] * 4


async def test_a_job_has_no_ipv6_even_if_it_gives_itself_an_address(lab, uplink, jobs):
    targets = {netlab.NEIGHBOUR_V6: "neighbour", netlab.NEIGHBOUR_ULA: "neighbour", netlab.HOME_V6: "home"}
    targets[netlab.INTERNET_V6] = "internet"
    job = await jobs.start(uplink)
    assert [await job.ask(address) for address in targets] == [REFUSED] * 4

    job.namespace.configure({"ipv6/conf/eth0/disable_ipv6": 0, "ipv6/neigh/eth0/retrans_time_ms": 20})
    await job.namespace.ip("address add 2001:db8:1::99/128 dev eth0 nodad\nroute add ::/0 dev eth0")
    assert await asyncio.gather(*map(job.ask, targets)) == [REFUSED] * 4
    assert not any(node.visits for node in lab.nodes)
    assert {address: await Machine(lab.home.network).ask(address) for address in targets} == targets


@pytest.mark.parametrize("resolver", [netlab.ROUTER, "127.0.0.53", INTERNET])
async def test_dns_works_with_any_host_resolver_and_opens_nothing_else_of_it(lab, uplink, jobs, resolver):
    lab.home.use_resolver(resolver)
    job = await jobs.start(uplink)
    answer = socket.inet_aton(INTERNET)
    assert (await say(await job.connect(layout.RESOLVER, 53, UDP), QUERY)).endswith(answer)
    assert (await say(await job.connect(layout.RESOLVER, 53), len(QUERY).to_bytes(2) + QUERY)).endswith(
        answer
    )
    assert await job.ask(layout.RESOLVER, 80) == await job.ask(layout.RESOLVER, 7, UDP) == REFUSED
    assert await job.ask(netlab.ROUTER, 53, UDP) == REFUSED
    assert [visit.port for node in lab.nodes for visit in node.visits] == [53, 53]


async def test_a_forged_source_goes_nowhere(lab, uplink, jobs, root):
    job, other = await jobs.start(uplink), await jobs.start(uplink)
    raw = job.open_socket(socket.SOCK_RAW, socket.IPPROTO_RAW)
    forged = [await other.address(), netlab.NEIGHBOUR_PUBLIC, "203.0.113.7"]
    with holder_namespace(root) as holder:  # The kernel's own check would hide a fault in the rules.
        holder.configure({f"ipv4/conf/{name}/rp_filter": 0 for name in ("all", "job1")})
    for source in (*forged, await job.address()):
        raw.sendto(datagram(source, INTERNET, source.encode()), (INTERNET, 0))
    await until(lambda: lab.internet.visits)
    assert lab.internet.visits == [Visit("udp", 7, (await job.address()).encode())]

    await remove_guard(root)
    for source in forged:
        raw.sendto(datagram(source, INTERNET, source.encode()), (INTERNET, 0))
    await until(lambda: len(lab.internet.visits) == 4)


async def test_a_job_with_its_own_network_stack_is_served_and_guarded(lab, uplink, jobs):
    """As gVisor's netstack does: take the address off the link, and speak through a packet socket."""
    job = await jobs.start(uplink)
    address = await job.address()
    with job.namespace.entered():
        link = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    with link:
        link.bind(("eth0", 3))
        link.settimeout(PATIENCE_S)
        own_mac = link.getsockname()[4]
        await job.namespace.ip("address flush dev eth0")
        who_has = struct.pack("!HHBBH", 1, 0x800, 6, 4, 1) + own_mac + socket.inet_aton(address)
        link.sendto(who_has + bytes(6) + (ip_address(address) - 1).packed, ("eth0", 0x806, 0, 0, b"\xff" * 6))
        gateway_mac = link.recv(64)[8:14]
        for destination in (netlab.NEIGHBOUR_PUBLIC, INTERNET):
            link.sendto(datagram(address, destination, b"hello"), ("eth0", 0x800, 0, 0, gateway_mac))
        refusal, answer = link.recv(256), link.recv(256)
    assert (refusal[9], answer[28:]) == (socket.IPPROTO_ICMP, b"internet")
    assert lab.neighbour.visits == []


async def test_protocols_other_than_tcp_and_udp_are_refused(uplink, jobs):
    job = await jobs.start(uplink)
    raw = job.open_socket(socket.SOCK_RAW, socket.IPPROTO_ICMP)
    raw.connect((INTERNET, 0))
    with pytest.raises(OSError, match="No route to host"):
        await say(raw, b"\x08\0\xf7\xff\0\0\0\0")
    assert job.network.traffic() == (0, 0)


async def test_a_subnet_that_the_host_joins_is_closed_even_to_open_connections(lab, uplink, jobs):
    job = await jobs.start(uplink)
    opened = await job.connect(netlab.NEIGHBOUR_ELSEWHERE, 80)
    assert await say(opened, b"hello\n") == b"neighbour\n"

    async def answers(name: str) -> bool:
        return await job.ask(netlab.NEIGHBOUR_ELSEWHERE) == name

    lab.home.ip("address add 198.51.100.99/28 dev eth0")
    await until(lambda: answers(REFUSED))
    with pytest.raises(ConnectionResetError):
        await say(opened, b"hello\n")
    lab.home.ip("address delete 198.51.100.99/28 dev eth0")
    await until(lambda: answers("neighbour"))


async def test_the_routers_outside_address_is_closed_once_known(uplink, jobs):
    job = await jobs.start(uplink)
    assert await job.ask(netlab.ROUTER_OUTSIDE) == "router"
    uplink.forbid([ip_address(netlab.ROUTER_OUTSIDE), ip_address("2001:db8:fffe::2")])
    assert await (await jobs.start(uplink)).ask(netlab.ROUTER_OUTSIDE) == REFUSED
    assert await job.ask(netlab.ROUTER_OUTSIDE) == REFUSED


async def test_new_connections_are_rate_limited_for_each_job(uplink, jobs):
    job, other = await jobs.start(uplink), await jobs.start(uplink)
    sender = job.open_socket(UDP)
    started = time.monotonic()
    for port in range(1000, 2000):
        sender.sendto(b"", (INTERNET, port))
    most = rules.NEW_CONNECTIONS_BURST + rules.NEW_CONNECTIONS_PER_S * (time.monotonic() - started + 1)
    assert rules.NEW_CONNECTIONS_BURST <= len(await job.network.destinations()) <= most
    assert await other.ask(INTERNET, 7, UDP) == "internet"


async def test_open_connections_are_bounded_for_each_job(uplink, jobs, monkeypatch):
    monkeypatch.setattr(rules, "MAX_CONNECTIONS", 40)
    job, other = await jobs.start(uplink), await jobs.start(uplink)
    held = [await job.connect(INTERNET, 80) for _ in range(40)]
    assert await job.ask(INTERNET) == REFUSED
    assert await other.ask(INTERNET) == "internet"
    assert [await job.ask(host, 7, UDP) for host in netlab.INTERNET_HOSTS[:41]] == [
        *["internet"] * 40,
        REFUSED,
    ]

    async def has_room() -> bool:
        return await job.ask(INTERNET) == "internet"

    for opened in held:
        opened.close()
    await until(has_room)


@pytest.mark.parametrize("direction", ["download", "upload"])
async def test_bandwidth_is_limited_by_queues_that_the_job_cannot_remove(uplink, jobs, root, direction):
    size_bytes, limit_bps = 2_000_000, 16_000_000
    job, unlimited = await jobs.start(uplink, limit_bps), await jobs.start(uplink)
    await job.namespace.tc("qdisc replace dev eth0 root pfifo")

    async def transfer(machine: Machine) -> float:
        started = time.monotonic()
        opened = await machine.connect(INTERNET, 80)
        if direction == "upload":
            head = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size_bytes
            assert b"200 OK" in await say(opened, head + bytes(size_bytes))
        else:
            received = len(await say(opened, b"GET /bytes/%d HTTP/1.1\r\n\r\n" % size_bytes))
            while chunk := await asyncio.get_running_loop().sock_recv(opened, 1 << 20):
                received += len(chunk)
            assert received > size_bytes
        return 8 * size_bytes / (time.monotonic() - started)

    async def queued_bytes() -> int:
        show = (
            ("class", "show", "dev", layout.TAP)
            if direction == "upload"
            else ("qdisc", "show", "dev", "job1")
        )
        with holder_namespace(root) as holder:
            return int((await holder.run("tc", "-s", *show)).partition(b"Sent ")[2].split()[0])

    await transfer(unlimited)
    assert await queued_bytes() == 0
    assert await transfer(job) < 1.5 * limit_bps
    assert await queued_bytes() > size_bytes
