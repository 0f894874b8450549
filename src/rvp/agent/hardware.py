"""What this machine has, and which isolation tiers really work on it."""

import asyncio
import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from rvp.core.hardware import Gpu, Hardware, printable
from rvp.core.kinds import Isolation
from rvp.sandbox.doctor import Finding
from rvp.sandbox.gpu import detect_gpus
from rvp.sandbox.host import SandboxHost

MAX_PROBLEMS = 32
GPU_PROBLEM = "GPU under "
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _cpu_model() -> str:
    named = re.search(
        r"^model name\s*:(.*)$", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE
    )
    return printable(named[1] if named else platform.machine(), 200)


async def _gpus(host: SandboxHost, tiers: Sequence[Isolation]) -> tuple[list[Gpu], list[str]]:
    found = await asyncio.to_thread(detect_gpus)
    obstacles = {tier: await host.usable_gpus(tier) for tier in tiers} if found else {}
    gpus = [
        Gpu(
            uuid=printable(gpu.uuid, 200),
            index=gpu.index,
            name=printable(gpu.name or "unknown GPU", 200),
            memory_bytes=gpu.memory_bytes,
            driver=gpu.driver and printable(gpu.driver, 200),
            cuda=gpu.cuda_version,
            tiers=tuple(tier for tier in tiers if obstacles[tier].get(gpu.uuid, "") is None),
        )
        for gpu in found
    ]
    return gpus, [
        f"{GPU_PROBLEM}{tier}: {why}" for tier, by_gpu in obstacles.items() for why in by_gpu.values() if why
    ]


def _fit_tiers(findings: Sequence[Finding]) -> tuple[tuple[Isolation, ...], bool]:
    """The tiers that may be offered, and whether those may also be given the internet."""
    failed = [finding for finding in findings if not finding.held]
    examined = dict.fromkeys(finding.isolation for finding in findings)
    whole = tuple(tier for tier in examined if all(finding.isolation is not tier for finding in failed))
    offline = tuple(
        tier
        for tier in examined
        if all(finding.internet_only or finding.isolation is not tier for finding in failed)
    )
    return whole or offline, bool(whole)


async def describe(host: SandboxHost, findings: Sequence[Finding], *, disk_bytes: int | None) -> Hardware:
    """Give `disk_bytes` while jobs hold part of the disk, so that the offer does not shrink under them."""
    fit, guards_network = _fit_tiers(findings)
    gpus, gpu_problems = await _gpus(host, fit)
    problems = [f"{item.isolation}: {item.detail} {item.remedy}" for item in findings if not item.held]
    return Hardware(
        arch=_ARCHITECTURES.get(platform.machine(), platform.machine()),
        cpu_model=_cpu_model(),
        cores=len(psutil.Process().cpu_affinity()),
        memory_bytes=psutil.virtual_memory().total,
        disk_bytes=disk_bytes or shutil.disk_usage(host.root.parent).free,
        gpus=tuple(gpus),
        tiers=fit,
        guards_network=guards_network,
        problems=tuple(dict.fromkeys(printable(text, 1000) for text in problems + gpu_problems))[
            :MAX_PROBLEMS
        ],
    )
