"""What this machine's own networks are right now, and so what may not be reached from it."""

import socket
import struct
from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network

from rvp.core.addresses import Address, HostNetworks, Subnet, home_subnet, is_local_route, why_forbidden
from rvp.sandbox.network import netlink

MAX_OUTSIDE_ADDRESSES = 16

_GET_ADDRESSES, _GET_ROUTES = 22, 26
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_RTA_DST, _RTA_GATEWAY, _RTA_MULTIPATH = 1, 5, 9
_RTN_UNICAST, _RTN_LOCAL = 1, 2
_IPV4_ADDRESS_AND_ROUTE_EVENTS = 0x10 | 0x40

_outside: tuple[Address, ...] = ()


def forbidden_reason(address: Address) -> str | None:
    """Why nothing may connect there for a job, as a phrase after "ADDRESS is"; None when it may."""
    return why_forbidden(address, HostNetworks()) or why_forbidden(address, host_networks())


def forbid(addresses: Iterable[Address]) -> None:
    """Adds addresses that the internet sees this machine as, for this process. The newest few are kept."""
    global _outside
    added = dict.fromkeys(getattr(address, "ipv4_mapped", None) or address for address in addresses)
    _outside = (*(old for old in _outside if old not in added), *added)[-MAX_OUTSIDE_ADDRESSES:]


def outside_addresses() -> tuple[Address, ...]:
    return _outside


def host_networks() -> HostNetworks:
    """Asks the kernel each time: that is cheap, and a cache would be wrong just after a change."""
    addresses: set[Address] = set()
    subnets: set[Subnet] = set()
    routers = set(_outside)
    with netlink.connect(netlink.ROUTE) as channel:
        for reply in _dump(channel, _GET_ADDRESSES, header_bytes=8):
            fields = netlink.attributes(reply[8:])
            # On a point-to-point link the first is the peer's, and only the second is ours.
            on_link = fields.get(_IFA_ADDRESS) or fields[_IFA_LOCAL]
            addresses.add(ip_address(fields.get(_IFA_LOCAL, on_link)))
            subnets.add(home_subnet(ip_network((on_link, reply[1]), strict=False)))
        for reply in _dump(channel, _GET_ROUTES, header_bytes=12):
            fields = netlink.attributes(reply[12:])
            gateways = list(_gateways(fields))
            routers.update(gateways)
            if not gateways and _RTA_DST in fields and reply[7] in (_RTN_UNICAST, _RTN_LOCAL):
                destination = ip_network((fields[_RTA_DST], reply[1]), strict=False)
                if reply[7] == _RTN_LOCAL or is_local_route(destination):
                    subnets.add(destination)
    return HostNetworks(frozenset(addresses), frozenset(subnets), frozenset(routers))


def change_notices() -> socket.socket:
    """Becomes readable when an IPv4 address or route of this machine changes."""
    channel = netlink.connect(netlink.ROUTE, _IPV4_ADDRESS_AND_ROUTE_EVENTS)
    channel.setblocking(False)
    return channel


def _dump(channel: socket.socket, kind: int, header_bytes: int) -> list[bytes]:
    replies = netlink.ask(channel, kind, bytes(header_bytes), netlink.DUMP)
    return [reply for reply in replies if reply[0] in (socket.AF_INET, socket.AF_INET6)]


def _gateways(route: dict[int, bytes]) -> Iterator[Address]:
    if _RTA_GATEWAY in route:
        yield ip_address(route[_RTA_GATEWAY])
    hops = route.get(_RTA_MULTIPATH, b"")
    while hops:
        (length,) = struct.unpack_from("=H", hops)
        yield from _gateways(netlink.attributes(hops[8:length]))
        hops = hops[length:]
