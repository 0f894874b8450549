"""The doctor passes a sound machine, and notices each guard that is taken away."""

import os
import sys
from dataclasses import replace

import pytest

from rvp.core.kinds import Isolation
from rvp.sandbox import disk, launch, runtimes
from rvp.sandbox.cgroups import Cgroup
from rvp.sandbox.doctor import CAN_RUN, Finding, examine
from rvp.sandbox.spec import SandboxError
from tests.support.sandboxes import MIB

CONTAINER = [Isolation.CONTAINER]


def broken(findings: list[Finding]) -> set[str]:
    assert all(bool(finding.remedy) != finding.held for finding in findings)
    return {finding.guarantee for finding in findings if not finding.held}


async def test_every_guarantee_holds_here_and_nothing_is_left(host):
    findings = await examine(host, list(Isolation))
    assert [finding.detail for finding in findings if not finding.held] == []
    for tier in Isolation:
        kinds = [finding.internet_only for finding in findings if finding.isolation is tier]
        assert kinds.count(False) == 15
        assert True in kinds
    assert [path.name for path in host.root.rglob("*")] == ["sandboxes"]


async def test_missing_isolation_is_noticed(host, weakened):
    probe_root = str(host.root / "doctor")

    def weaken(config):
        config["linux"].pop("seccomp")
        config["process"]["noNewPrivileges"] = False
        config["process"]["env"].append("OWNERS_TOKEN=private")
        for source, destination in (("/usr/share", probe_root), ("/dev/null", "/dev/video0")):
            config["mounts"].append(
                {"type": "bind", "source": source, "destination": destination, "options": ["rbind"]}
            )

    with weakened(weaken):
        assert broken(await examine(host, CONTAINER, internet=False)) == {
            "System calls are filtered",
            "The job gains no privileges",
            "The host's variables are hidden",
            "The host's files are out of reach",
            "The host's devices are hidden",
        }


async def test_limits_that_do_not_hold_are_noticed(host, monkeypatch):
    limit, format_disk = Cgroup.limit, disk.format_disk
    monkeypatch.setattr(
        Cgroup, "limit", lambda self, limits, _: limit(self, replace(limits, memory_bytes=512 * MIB), 500)
    )
    monkeypatch.setattr(disk, "format_disk", lambda place, _: format_disk(place, 64 * MIB))
    monkeypatch.setattr(launch, "log_cap_bytes", lambda _: 8 * MIB)
    monkeypatch.setattr(Cgroup, "cpu_ms", lambda _: 0)
    assert broken(await examine(host, CONTAINER, internet=False)) == {
        "Memory is limited",
        "Processes are limited",
        "Disk is limited",
        "The log is limited",
        "CPU is limited",
    }


async def test_a_missing_runtime_fails_only_its_own_tier(host, monkeypatch):
    find_tool = runtimes.find_tool
    monkeypatch.setattr(
        runtimes, "find_tool", lambda name, **hints: find_tool(name.replace("runsc", "runsc-absent"), **hints)
    )
    findings = await examine(host, list(Isolation), internet=False)
    (failure,) = [finding for finding in findings if not finding.held]
    assert (failure.isolation, failure.guarantee) == (Isolation.GVISOR, CAN_RUN)
    assert failure.detail == "runsc-absent is not installed."
    assert failure.remedy.startswith("Install gVisor")


async def test_a_broken_network_is_told_apart_from_a_broken_sandbox(host, monkeypatch):
    async def refuse(*_, **__):
        raise SandboxError("nft is not installed. Install nftables.")

    monkeypatch.setattr(type(host.uplink), "attach", refuse)
    failures = [finding for finding in await examine(host, CONTAINER) if not finding.held]
    assert failures
    assert all(failure.internet_only for failure in failures)


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [(os, "geteuid", lambda: 1000, "root"), (sys, "platform", "darwin", "Linux")],
)
async def test_a_machine_that_cannot_host_gets_findings_not_a_crash(
    host, monkeypatch, owner, name, value, words
):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        findings = await examine(host, list(Isolation))
    assert [(finding.isolation, finding.held) for finding in findings] == [
        (tier, False) for tier in Isolation
    ]
    assert all(words in finding.detail and finding.remedy for finding in findings)
