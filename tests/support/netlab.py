"""A home network and a small internet, made of namespaces that have no route to the real machine.

    home ──┬── router (NAT) ── internet
    neighbour

    with NetLab() as lab:
        with lab.home.entered():         # this thread, and the threads and processes that it starts
            ...

Enter before starting an event loop: a thread pool made earlier stays on the real machine.
Every node serves HTTP on port 80, DNS on 53 and a UDP echo on 7; see `netlab_services`.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rvp.sandbox.network.namespace import Namespace, find_tool
from tests.support.netlab_services import Services, Visit

# The "public" addresses are from the documentation ranges, which no real router carries.
HOME, HOME_PUBLIC, HOME_V6 = "192.168.1.10", "198.51.100.10", "2001:db8:1::10"
NEIGHBOUR, NEIGHBOUR_PUBLIC, NEIGHBOUR_V6 = "192.168.1.20", "198.51.100.20", "2001:db8:1::20"
NEIGHBOUR_LINK_LOCAL, NEIGHBOUR_ULA = "169.254.7.20", "fd00:1::20"
NEIGHBOUR_ELSEWHERE = "198.51.100.100"  # In a /28 of the LAN in which the home PC has no address.
ROUTER, ROUTER_PUBLIC, ROUTER_V6 = "192.168.1.1", "198.51.100.1", "2001:db8:1::1"
ROUTER_OUTSIDE = "198.51.100.66"
INTERNET, INTERNET_V6 = "203.0.113.80", "2001:db8:ffff::80"
INTERNET_HOSTS = tuple(f"203.0.113.{n}" for n in range(1, 255))  # All answer.
SILENT_HOSTS = tuple(f"198.51.100.{n}" for n in range(129, 255))  # None answers.
PROVIDER_PRIVATE = ("10.9.9.9", "172.16.9.9", "100.64.9.9")  # Beyond the router, yet not the internet.
INTERNET_PORTS = (80, 443, 3333, 25, 465, 587, 2525)
NAMES = {"internet.test": INTERNET, "neighbour.test": NEIGHBOUR, "pool.supportxmr.com": INTERNET}

_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *args: int) -> None:
    if getattr(_libc, function)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


class Node:
    """One machine, with its own network and its own /etc/resolv.conf."""

    def __init__(self, name: str, stack: ExitStack, folder: Path) -> None:
        self.name = name
        self.visits: list[Visit] = []  # Every connection and datagram that its services took.
        self.network = stack.enter_context(Namespace.create())
        self._resolv_conf = folder / name
        self.use_resolver(ROUTER)
        with ThreadPoolExecutor(1) as thread:  # It is thrown away with the namespace that it moves to.
            self._mounts = thread.submit(self._make_mounts).result()
        stack.callback(os.close, self._mounts)
        self.network.configure({"ipv6/conf/default/accept_dad": 0, "ipv6/conf/all/accept_dad": 0})

    def use_resolver(self, address: str) -> None:
        self._resolv_conf.write_text(f"nameserver {address}\n")
        self._resolv_conf.chmod(0o644)

    @contextmanager
    def entered(self) -> Iterator[None]:
        outside = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
        try:
            _enter_mounts(self._mounts)
            with self.network.entered():
                yield
        finally:
            _enter_mounts(outside)
            os.close(outside)

    def run(self, tool: str, *args: str, script: str = "") -> str:
        with self.network.entered():
            done = subprocess.run([find_tool(tool), *args], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", script="\n".join(commands))

    def _make_mounts(self) -> int:
        _call("unshare", _CLONE_FS | _CLONE_NEWNS)
        subprocess.run(["mount", "--make-rslave", "/"], check=True)
        subprocess.run(["mount", "--bind", self._resolv_conf, "/etc/resolv.conf"], check=True)
        return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def _enter_mounts(fd: int) -> None:
    folder = Path.cwd()
    _call("unshare", _CLONE_FS)
    _call("setns", fd, _CLONE_NEWNS)
    os.chdir(folder)


class NetLab:
    """Has no process, file or mount of its own once closed, nor after the test run is killed."""

    def __enter__(self) -> "NetLab":
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="netlab-")))
            self.nodes = [Node(name, stack, folder) for name in ("home", "neighbour", "router", "internet")]
            self.home, self.neighbour, self.router, self.internet = self.nodes
            self._wire()
            services = stack.enter_context(Services(NAMES))
            for node in self.nodes:
                with node.network.entered():
                    services.serve(node.name, node.visits, INTERNET_PORTS if node is self.internet else (80,))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _wire(self) -> None:
        self.router.network.configure({"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1})
        self.router.ip(
            "link add lan up type bridge mcast_snooping 0",
            *(
                f"link add {node.name} up master lan type veth peer name eth0 netns {node.network.path}"
                for node in (self.home, self.neighbour)
            ),
            f"link add eth0 type veth peer name eth0 netns {self.internet.network.path}",
            *_addresses("lan", f"{ROUTER}/24", f"{ROUTER_PUBLIC}/26", "198.51.100.97/28", f"{ROUTER_V6}/64"),
            *_addresses("eth0", f"{ROUTER_OUTSIDE}/30", "2001:db8:fffe::2/64"),
            *_default_routes("198.51.100.65", "2001:db8:fffe::1"),
        )
        self.router.run(
            "nft",
            "add table ip nat; add chain ip nat out { type nat hook postrouting priority srcnat; }; "
            "add rule ip nat out oifname eth0 masquerade",
        )
        self.home.ip(
            *_addresses("eth0", f"{HOME}/24", f"{HOME_PUBLIC}/26", "169.254.7.10/24"),
            *_addresses("eth0", f"{HOME_V6}/64", "fd00:1::10/64"),
            *_default_routes(ROUTER, ROUTER_V6),
        )
        self.neighbour.ip(
            *_addresses("eth0", f"{NEIGHBOUR}/24", f"{NEIGHBOUR_PUBLIC}/26", f"{NEIGHBOUR_LINK_LOCAL}/24"),
            *_addresses("eth0", f"{NEIGHBOUR_ELSEWHERE}/28", f"{NEIGHBOUR_V6}/64", f"{NEIGHBOUR_ULA}/64"),
            *_default_routes(ROUTER, ROUTER_V6),
        )
        self.internet.ip(
            *_addresses("eth0", "198.51.100.65/30", "2001:db8:fffe::1/64", f"{INTERNET_V6}/128"),
            *_addresses("lo", "203.0.113.1/24", *(f"{address}/32" for address in PROVIDER_PRIVATE)),
            "route add 2001:db8:1::/48 via 2001:db8:fffe::2",
            "route add blackhole 198.51.100.128/25",
        )


def _addresses(device: str, *addresses: str) -> list[str]:
    adding = [f"address add {address} dev {device}{' nodad' * (':' in address)}" for address in addresses]
    return ["link set lo up", f"link set {device} up", *adding]


def _default_routes(*gateways: str) -> list[str]:
    return [f"route add default via {gateway}" for gateway in gateways]
