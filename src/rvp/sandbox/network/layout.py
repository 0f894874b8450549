"""Addresses and devices between a job and the host.

    job: eth0 ──veth── holder: job1, job2, … ─(rules, NAT)─ tap0 ── slirp4netns ── the host's own sockets

None of it exists in the host's namespace, so it cannot clash with the owner's networks.
"""

from dataclasses import dataclass
from ipaddress import IPv4Address

TAP = "tap0"
TAP_ADDRESS = "10.0.2.100"
SLIRP_GATEWAY = "10.0.2.2"
RESOLVER = "10.0.2.3"  # slirp4netns relays its port 53 to the host's resolver.
RESOLV_CONF = f"nameserver {RESOLVER}\noptions edns0\n"
MTU = 65520  # slirp4netns pays by the packet, and stalls uploads at 1500.
MAX_JOBS = 4096

_FIRST_LINK = IPv4Address("10.1.0.0")


@dataclass(frozen=True)
class Slot:
    """One job's place in the holder. The number, from 1, also names its rules, queue and log group."""

    number: int

    @property
    def device(self) -> str:
        return f"job{self.number}"

    @property
    def gateway(self) -> IPv4Address:
        return _FIRST_LINK + 4 * self.number + 1

    @property
    def address(self) -> IPv4Address:
        return self.gateway + 1

    @property
    def traffic_class(self) -> str:
        return f"1:{self.number:x}"
