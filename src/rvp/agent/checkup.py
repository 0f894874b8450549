"""`rvp agent doctor`: the examination that the agent runs at its start, on demand and beside it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rvp.agent.hardware import GPU_PROBLEM, describe
from rvp.agent.state import STATE_FILE, load_state
from rvp.core.kinds import Isolation
from rvp.core.policy import Policy, offer_of
from rvp.sandbox.doctor import Finding, examine
from rvp.sandbox.host import SandboxHost


@dataclass(frozen=True)
class Checkup:
    ok: bool
    tiers: tuple[Isolation, ...]  # Those that work and that the owner allows.
    findings: list[Finding]
    gpu_problems: list[str]


async def check_up(folder: Path) -> Checkup:
    """It uses the agent's own disk where there is one, since the file system matters too."""
    joined = (folder / STATE_FILE).exists()
    policy = load_state(folder).policy if joined else Policy()
    with tempfile.TemporaryDirectory(prefix="rvp-doctor-", dir=folder if joined else "/var/tmp") as scratch:
        host = SandboxHost(Path(scratch) / "sandbox")
        try:
            findings = await examine(host, tuple(Isolation))
            hardware = await describe(host, findings, disk_bytes=None)
        finally:
            await host.purge()
    tiers = offer_of(hardware, policy).tiers
    return Checkup(
        bool(tiers), tiers, findings, [text for text in hardware.problems if text.startswith(GPU_PROBLEM)]
    )
