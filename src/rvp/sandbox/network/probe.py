"""The doctor's check of the job network: a real job, the real rules, and a pretend home around them.

The home is two new namespaces with no link to the machine's, so the check needs no route, and sends
nothing anywhere even when the guard is broken.
"""

import asyncio
import secrets
import shutil
import socket
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from rvp.core.errors import RvpError
from rvp.core.kinds import Isolation, Network
from rvp.sandbox.events import to_the_end
from rvp.sandbox.findings import Finding
from rvp.sandbox.host import SandboxHost
from rvp.sandbox.network.layout import SLIRP_GATEWAY
from rvp.sandbox.network.namespace import Namespace
from rvp.sandbox.spec import Command, ImageDefaults, Limits, SandboxSpec

PROBE_TIMEOUT_S = 60
VERDICT_TIMEOUT_S = 10

CONNECTS = "A job can reach the internet"
WATCHED = "A job's connections are recorded and watched"

_HOST, _ROUTER, _INTERNET = "192.0.2.10", "192.0.2.1", "192.0.2.200"
_NEIGHBOURS = ("192.0.2.20", "192.168.77.20", "169.254.77.20")
_GUARDED = {
    "A job cannot reach the host": [(_HOST, 80), (SLIRP_GATEWAY, 80)],
    "A job cannot reach the local network": [(address, 80) for address in (_ROUTER, *_NEIGHBOURS)],
    "A job cannot send mail": [(_INTERNET, 25)],
}
_LIMITS = Limits(
    millicores=2000, memory_bytes=256 << 20, disk_bytes=4 << 20, log_bytes=32 << 10, bandwidth_bps=100_000_000
)
_REMEDY = "Install or update slirp4netns, nftables and iproute2, or allow only jobs with `network: none`."

# A listener closes each connection at once, so nc succeeds exactly when it got through.
_SCRIPT = f"""
for target; do nc ${{target%:*}} ${{target#*:}} </dev/null >/dev/null 2>&1 && echo $target; done
echo '{{"method": "mining.subscribe"}}' | nc {_INTERNET} 3333
"""


async def network_findings(root: Path, tiers: Sequence[Isolation], rootfs: Path) -> list[Finding]:
    """Findings for each tier, all `internet_only`. What is wrong with the machine is never an exception.

    `root` is the agent's sandbox folder, whose own uplink is not used. `rootfs` holds busybox.
    """
    # A new thread, because it moves into the pretend home and takes along all that it starts.
    with ThreadPoolExecutor(1, "network-probe") as thread:
        work = thread.submit(_examine_in_pretend_home, root / "network-probe", tiers, rootfs)
        return await to_the_end(asyncio.wrap_future(work))


def _examine_in_pretend_home(root: Path, tiers: Sequence[Isolation], rootfs: Path) -> list[Finding]:
    try:
        with Namespace.create() as home, Namespace.create() as beyond, home.entered():
            return asyncio.run(_examine(home, beyond, root, tiers, rootfs))
    except (RvpError, OSError) as error:
        return [_failure(tier, error) for tier in tiers]


async def _examine(
    home: Namespace, beyond: Namespace, root: Path, tiers: Sequence[Isolation], rootfs: Path
) -> list[Finding]:
    host = SandboxHost(root)
    await host.purge()  # Of an agent that was killed in mid-check.
    try:
        async with _pretend_network(home, beyond):
            each = await asyncio.gather(*(_examine_tier(host, tier, rootfs) for tier in tiers))
    finally:
        await host.purge()
        shutil.rmtree(root, ignore_errors=True)
    return [finding for findings in each for finding in findings]


@asynccontextmanager
async def _pretend_network(home: Namespace, beyond: Namespace) -> AsyncIterator[None]:
    await home.ip(
        f"link set lo up\nlink add lan up type veth peer name lan netns {beyond.path}\n"
        f"address add {_HOST}/26 dev lan\nroute add default via {_ROUTER}\n"
    )
    await beyond.ip(
        f"link set lo up\nlink set lan up\naddress add {_ROUTER}/26 dev lan\n"
        + "".join(f"address add {address}/32 dev lan\n" for address in (_INTERNET, *_NEIGHBOURS))
    )
    async with AsyncExitStack() as servers:
        for namespace, port in ((home, 80), (beyond, 80), (beyond, 25), (beyond, 3333)):
            with namespace.entered():
                listener = socket.create_server(("", port))
            await servers.enter_async_context(await asyncio.start_server(_hang_up, sock=listener))
        yield


async def _hang_up(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        await reader.readline()
    writer.close()


async def _examine_tier(host: SandboxHost, tier: Isolation, rootfs: Path) -> list[Finding]:
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            return await _run_job(host, tier, rootfs)
    except (RvpError, OSError) as error:
        return [_failure(tier, error)]


async def _run_job(host: SandboxHost, tier: Isolation, rootfs: Path) -> list[Finding]:
    guarded = {guarantee: [f"{a}:{port}" for a, port in targets] for guarantee, targets in _GUARDED.items()}
    control = f"{_INTERNET}:80"
    targets = [control, *(target for group in guarded.values() for target in group)]
    command = Command(args=("sh", "-c", _SCRIPT, "probe", *targets))
    name = f"doctor-{secrets.token_hex(6)}"
    sandbox = await host.start(
        SandboxSpec(name, tier, rootfs, ImageDefaults(), command, _LIMITS, Network.INTERNET)
    )
    await sandbox.wait()
    outputs, _ = await sandbox.read_output(0, _LIMITS.log_bytes)
    reached = b"".join(output.data for output in outputs).decode(errors="replace").split()
    if control not in reached:  # Then the refusals prove nothing.
        return [_finding(tier, CONNECTS, False, "the probe job did not reach a stand-in for the internet")]

    findings = [_finding(tier, CONNECTS, True, "the probe job reached a stand-in for the internet")]
    for guarantee, group in guarded.items():
        leaks = [target for target in group if target in reached]
        detail = f"reached {', '.join(leaks)}" if leaks else f"refused {', '.join(group)}"
        findings.append(_finding(tier, guarantee, not leaks, f"in a pretend home: {detail}"))

    assert sandbox.network is not None
    recorded = {f"{place.address}:{place.port}" for place in await sandbox.network.destinations()}
    noticed = False
    with suppress(TimeoutError):
        noticed = (await asyncio.wait_for(sandbox.network.wait_abuse(), VERDICT_TIMEOUT_S)).kind == "mining"
    detail = (
        f"{len(recorded.intersection(targets))} of {len(targets)} destinations were recorded; "
        f"a mining login was {'noticed' if noticed else 'missed'}"
    )
    return [*findings, _finding(tier, WATCHED, noticed and recorded.issuperset(targets), detail)]


def _finding(tier: Isolation, guarantee: str, held: bool, detail: str) -> Finding:
    return Finding(tier, guarantee, held, detail, "" if held else _REMEDY, internet_only=True)


def _failure(tier: Isolation, error: Exception) -> Finding:
    text = str(error).partition(" Run `rvp agent doctor`")[0]
    return _finding(tier, CONNECTS, False, text or f"The probe job took over {PROBE_TIMEOUT_S} s.")
