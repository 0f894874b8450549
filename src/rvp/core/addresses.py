"""Which addresses a job, or a fetch made for a job, may never reach."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Address = IPv4Address | IPv6Address
Subnet = IPv4Network | IPv6Network

# The documentation ranges are absent on purpose: no router carries them, and a network that borrows one
# is caught as the host's own subnet, like any other public range.
NEVER_REACHABLE: dict[Subnet, str] = {
    ip_network(subnet): reason
    for reason, subnets in {
        "a loopback address": ("127.0.0.0/8", "::1/128"),
        "an unspecified address": ("0.0.0.0/8", "::/128"),
        "a private address": (
            *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
            *("fc00::/7", "fec0::/10", "64:ff9b:1::/48"),
        ),
        "a link-local address": ("169.254.0.0/16", "fe80::/10"),
        "a multicast address": ("224.0.0.0/4", "ff00::/8"),
        "a reserved address": (
            *("192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15", "240.0.0.0/4"),
            "2001::/23",  # Includes Teredo, which tunnels to any IPv4 address.
        ),
    }.items()
    for subnet in subnets
}

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_HOME_PREFIX_BITS = 56
_WIDEST_LOCAL_ROUTE_BITS = {4: 16, 6: 32}


@dataclass(frozen=True)
class HostNetworks:
    """What is local to one machine, whether or not its addresses are public."""

    addresses: frozenset[Address] = frozenset()
    subnets: frozenset[Subnet] = frozenset()
    routers: frozenset[Address] = frozenset()  # Gateways, and the addresses that the internet sees.


def home_subnet(subnet: Subnet) -> Subnet:
    """Providers give a home an IPv6 /56, so the /64s next to the host's are the same family's."""
    if subnet.version == 6 and subnet.prefixlen > _HOME_PREFIX_BITS:
        return subnet.supernet(new_prefix=_HOME_PREFIX_BITS)
    return subnet


def is_local_route(destination: Subnet) -> bool:
    """Whether a route with no gateway names a local network. A wider one is a VPN's way to the internet."""
    return destination.prefixlen >= _WIDEST_LOCAL_ROUTE_BITS[destination.version]


def why_forbidden(address: Address, host: HostNetworks) -> str | None:
    """A phrase that completes "ADDRESS is ...", or None for an ordinary internet address."""
    if isinstance(address, IPv6Address):
        address = IPv6Address(int(address))  # A zone would defeat the comparisons.
        if address.ipv4_mapped is not None:
            return why_forbidden(address.ipv4_mapped, host)
        if address in _NAT64:
            return why_forbidden(IPv4Address(address.packed[-4:]), host)
        if address.sixtofour is not None and (reason := why_forbidden(address.sixtofour, host)):
            return reason
    for subnet, reason in NEVER_REACHABLE.items():
        if address in subnet:
            return reason
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return "a reserved address"
    if address in host.addresses:
        return "this machine's own address"
    if address in host.routers:
        return "the address of this machine's router"
    if any(address in subnet for subnet in host.subnets):
        return "on this machine's local network"
    return None


def forbidden_ipv4(host: HostNetworks) -> frozenset[IPv4Network]:
    """The same decision as `why_forbidden`, as ranges for a firewall."""
    ranges = [*NEVER_REACHABLE, *host.subnets, *map(ip_network, host.addresses | host.routers)]
    return frozenset(subnet for subnet in ranges if isinstance(subnet, IPv4Network))
