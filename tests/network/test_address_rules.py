from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rvp.core.addresses import HostNetworks, forbidden_ipv4, why_forbidden
from rvp.sandbox.network.addresses import MAX_OUTSIDE_ADDRESSES, forbid, forbidden_reason
from tests.support import netlab

HOST = HostNetworks(
    addresses=frozenset({ip_address("198.51.100.10"), ip_address("2001:db8:1::10")}),
    subnets=frozenset({ip_network("198.51.100.0/26"), ip_network("2001:db8:1::/56")}),
    routers=frozenset({ip_address("203.0.113.9")}),
)


def reason(address: str) -> str | None:
    return forbidden_reason(ip_address(address))


@pytest.mark.parametrize(
    ("word", "addresses"),
    [
        ("loopback", "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1"),
        ("unspecified", "0.0.0.0 0.1.2.3 ::"),
        ("private", "10.0.0.1 172.31.255.255 192.168.0.1 100.64.0.1 fd00::1 fec0::1 64:ff9b:1::808:808"),
        ("private", "::ffff:10.0.0.1 64:ff9b::192.168.0.1 2002:c0a8:101::1"),
        ("link-local", "169.254.7.20 fe80::1 fe80::1%eth0"),
        ("multicast", "224.0.0.251 239.255.255.250 ff02::1"),
        ("reserved", "255.255.255.255 198.18.0.1 192.0.0.8 2001::1 ::10.0.0.1 ::ffff:0:10.0.0.1 100::1"),
        ("own address", "198.51.100.10 2001:db8:1::10 2001:db8:1::10%eth0 ::ffff:198.51.100.10"),
        ("local network", "198.51.100.63 2001:db8:1:ff::1 64:ff9b::198.51.100.20 2002:c633:6414::1"),
        ("router", "203.0.113.9 64:ff9b::203.0.113.9"),
    ],
)
def test_each_forbidden_address_is_named_for_what_it_is(word, addresses):
    for address in addresses.split():
        assert word in (why_forbidden(ip_address(address), HOST) or ""), address


@pytest.mark.parametrize(
    "address",
    ["9.255.255.255", "11.0.0.0", "172.32.0.0", "100.128.0.0", "198.51.100.64", "2001:db8:1:100::1"],
)
def test_addresses_just_outside_a_range_are_allowed(address):
    assert why_forbidden(ip_address(address), HOST) is None


@settings(deadline=None)
@given(st.ip_addresses(v=4) | st.ip_addresses(network="198.51.100.0/24"))
def test_the_firewall_and_every_ipv6_form_agree_with_the_decision(address: IPv4Address):
    forbidden = why_forbidden(address, HOST) is not None
    assert any(address in subnet for subnet in forbidden_ipv4(HOST)) == forbidden
    for form in (f"::ffff:{address}", f"64:ff9b::{address}", 0x2002 << 112 | int(address) << 80):
        assert (why_forbidden(IPv6Address(form), HOST) is not None) == forbidden


def test_the_hosts_public_networks_are_read_from_the_kernel(lab):
    assert reason(netlab.HOME_PUBLIC) == reason(netlab.HOME_V6) == "this machine's own address"
    assert reason(netlab.NEIGHBOUR_PUBLIC) == reason(netlab.NEIGHBOUR_V6) == "on this machine's local network"
    assert reason("2001:db8:1:7::1") == "on this machine's local network"
    assert reason(netlab.ROUTER_V6) == "the address of this machine's router"
    assert reason(netlab.INTERNET) is reason(netlab.INTERNET_V6) is None


@pytest.mark.parametrize(
    "change",
    [
        "address add 203.0.113.81/28 dev eth0",
        "address add 198.51.100.200 peer 203.0.113.80 dev eth0",
        "route add 203.0.113.0/24 dev eth0 table 7",
        "route add local 203.0.113.0/24 dev lo",
        "route add 10.5.0.0/16 via 203.0.113.80 dev eth0 onlink",
        "route add 10.5.0.0/16 nexthop via 192.168.1.1 nexthop via 203.0.113.80 dev eth0 onlink",
    ],
)
def test_a_new_subnet_peer_or_gateway_counts_at_once(lab, change):
    assert reason(netlab.INTERNET) is None
    lab.home.ip(change)
    assert reason(netlab.INTERNET) is not None


def test_a_vpn_that_carries_everything_does_not_make_the_internet_local(lab):
    lab.home.ip("route add 128.0.0.0/1 dev eth0", "route add 2000::/3 dev eth0")
    assert reason(netlab.INTERNET) is reason(netlab.INTERNET_V6) is None


def test_the_newest_outside_addresses_are_forbidden(lab):
    assert reason(netlab.ROUTER_OUTSIDE) is None
    forbid([ip_address(f"::ffff:{netlab.ROUTER_OUTSIDE}")])
    forbid(map(ip_address, netlab.INTERNET_HOSTS[: MAX_OUTSIDE_ADDRESSES - 1]))
    assert reason(netlab.ROUTER_OUTSIDE) == "the address of this machine's router"
    forbid([ip_address(netlab.INTERNET)])
    assert reason(netlab.ROUTER_OUTSIDE) is None
