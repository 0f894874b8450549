"""The namespace between the jobs and the host, and the slirp4netns process that is its only way out."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path

from rvp.sandbox.events import until_readable
from rvp.sandbox.ids import FIRST_HOST_ID
from rvp.sandbox.network import rules
from rvp.sandbox.network.layout import MTU, SLIRP_GATEWAY, TAP, TAP_ADDRESS
from rvp.sandbox.network.namespace import TOOL_TIMEOUT_S, Namespace, find_tool
from rvp.sandbox.network.records import HolderRecord, Process, Records
from rvp.sandbox.spec import SandboxError
from rvp.sandbox.tools import TOOL_ENV

MAX_SOCKETS = 65536
# slirp4netns parses the jobs' packets, and its own sandbox leaves it /etc and /run. As the host's root it
# could read the password hashes there and command the service manager, so it runs as an id that owns nothing.
SLIRP_HOST_ID = FIRST_HOST_ID - 1

# It gets a tun device of its own, because some hosts keep theirs for root.
_PREPARE = f"""
mount -t tmpfs -o mode=755 tun /dev/net
mknod -m 666 /dev/net/tun c 10 200
ulimit -n {MAX_SOCKETS} 2>/dev/null || ulimit -n "$(ulimit -Hn)"
exec nice "$@"
"""
_SETTINGS = {
    "ipv4/ip_forward": 1,
    "ipv4/conf/all/rp_filter": 1,
    "ipv4/conf/all/accept_source_route": 0,
    "ipv4/conf/all/accept_redirects": 0,
    "ipv4/icmp_ratemask": 0,  # Every refused datagram gets its error.
    "netfilter/nf_conntrack_tcp_loose": 0,  # Only a SYN opens a connection, so each one is counted.
    "netfilter/nf_conntrack_tcp_be_liberal": 1,
}


class Holder:
    """Both the agent and slirp4netns keep the namespace open, so it survives the death of either."""

    def __init__(self, records: Records, holder_id: str, namespace: Namespace) -> None:
        self.id = holder_id
        self.namespace = namespace
        self._records = records
        self._forbidden: frozenset[IPv4Network] | None = None
        self._pid = 0
        self._pidfd: int | None = None

    @classmethod
    def adopt(cls, records: Records) -> "Holder | None":
        """The holder that an earlier run of the agent left."""
        record = records.holder()
        if record is None or not record.slirp.is_alive():
            return None
        try:
            namespace = Namespace(f"/proc/{record.slirp.pid}/fd/{record.namespace_fd}")
        except FileNotFoundError:
            return None
        holder = cls(records, record.holder_id, namespace)
        with suppress(ProcessLookupError):
            holder._track(record.slirp.pid)
        return holder

    @classmethod
    async def create(cls, records: Records) -> "Holder":
        """A holder that lets nothing out until `set_forbidden` and `connect`."""
        namespace = await Namespace.create_owned_by(SLIRP_HOST_ID)
        try:
            with suppress(FileNotFoundError):
                namespace.configure({"ipv6/conf/default/disable_ipv6": 1})
            await namespace.nft(rules.base())
            namespace.configure(_SETTINGS)
            # A persistent tap keeps its routes and queues while slirp4netns is replaced.
            await namespace.ip(
                f"link set lo up\ntuntap add {TAP} mode tap\nlink set {TAP} mtu {MTU} up\n"
                f"address add {TAP_ADDRESS}/24 dev {TAP}\nroute add default via {SLIRP_GATEWAY}\n"
            )
            await namespace.tc(f"qdisc add dev {TAP} root handle 1: htb")
        except BaseException:
            namespace.close()
            raise
        return cls(records, os.urandom(8).hex(), namespace)

    async def set_forbidden(self, ranges: frozenset[IPv4Network]) -> None:
        if ranges != self._forbidden:
            self._forbidden = None
            await self.namespace.nft(rules.set_forbidden(ranges))
            self._forbidden = ranges

    async def connect(self, on_exit: Callable[[], None]) -> None:
        """Starts slirp4netns unless it runs."""
        if self._pidfd is None or Process.find(self._pid) is None:
            await self.disconnect()
            try:
                await self._start()
            except BaseException:
                await self.disconnect()
                raise
        loop = asyncio.get_running_loop()
        pidfd = self._pidfd
        assert pidfd is not None

        def exited() -> None:
            loop.remove_reader(pidfd)
            self._pid = 0  # The id is free for another process now.
            on_exit()

        loop.add_reader(pidfd, exited)

    async def disconnect(self) -> None:
        """Ends slirp4netns, and with it every job's connections."""
        if self._pidfd is None:
            return
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        await until_readable(self._pidfd)
        with suppress(ChildProcessError):
            os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        self._untrack()

    def open_sockets(self) -> int:
        try:
            return sum(1 for _ in Path(f"/proc/{self._pid}/fd").iterdir())
        except OSError:
            return 0

    def release(self) -> None:
        """Lets go without stopping anything."""
        self._untrack()
        self.namespace.close()

    def _track(self, pid: int) -> None:
        self._pid, self._pidfd = pid, os.pidfd_open(pid)

    def _untrack(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
        self._pid, self._pidfd = 0, None

    async def _start(self) -> None:
        ready_read, ready_write = os.pipe()
        errors_read, errors_write = os.pipe()
        with os.fdopen(ready_read, "rb", 0) as ready, os.fdopen(errors_read, "rb", 0) as errors:
            with os.fdopen(ready_write, "wb"), os.fdopen(errors_write, "wb"):
                self._spawn(ready_write, errors_write)
            with suppress(TimeoutError):
                await asyncio.wait_for(until_readable(ready_read), TOOL_TIMEOUT_S)
                if ready.read(1):
                    return
            await self.disconnect()
            os.set_blocking(errors_read, False)
            lines = (errors.read(4096) or b"").decode(errors="replace").splitlines()
        reason = next((line for line in lines if not line.startswith("WARNING")), "it gave no reason")
        raise SandboxError(f"slirp4netns did not start: {reason}. Install version 1.0 or newer.")

    def _spawn(self, ready_fd: int, errors_fd: int) -> None:
        with self.namespace.open_owner() as owner:
            process = subprocess.Popen(
                [
                    *(
                        find_tool("unshare"),
                        "--mount",
                        "--propagation=slave",
                        "/bin/sh",
                        "-ec",
                        _PREPARE,
                        "-",
                    ),
                    *(find_tool("nsenter"), f"--user=/proc/self/fd/{owner.fileno()}"),
                    find_tool("slirp4netns"),
                    *("--enable-sandbox", "--enable-seccomp", "--disable-host-loopback"),
                    *(f"--mtu={MTU}", f"--ready-fd={ready_fd}"),
                    *("--netns-type=path", f"/proc/self/fd/{self.namespace.fd}", TAP),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors_fd,
                pass_fds=(self.namespace.fd, owner.fileno(), ready_fd),
                cwd="/",
                env=TOOL_ENV,
                start_new_session=True,
                restore_signals=False,  # SIGPIPE stays ignored: nobody reads its errors once it has started.
            )
        self._track(process.pid)
        process.returncode = 0  # It may outlive us, and is reaped through the pidfd: Popen must not try.
        if slirp := Process.find(process.pid):
            self._records.save_holder(HolderRecord(self.id, slirp, self.namespace.fd))
