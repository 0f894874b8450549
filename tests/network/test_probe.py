import re

import psutil

from rvp.core.kinds import Isolation
from rvp.sandbox.network import probe, rules
from rvp.sandbox.network.probe import network_findings

TIERS = list(Isolation)


def failed(findings) -> set[str]:
    assert all(finding.internet_only and finding.held != bool(finding.remedy) for finding in findings)
    return {finding.guarantee for finding in findings if not finding.held}


async def test_it_passes_on_a_host_with_no_route_and_leaves_nothing(lab, root, rootfs):
    lab.home.ip("link delete eth0")
    children = psutil.Process().children()
    findings = await network_findings(root, TIERS, rootfs)
    assert failed(findings) == set(), findings
    assert [finding.isolation for finding in findings] == [tier for tier in TIERS for _ in range(5)]
    assert psutil.Process().children() == children
    assert list(root.iterdir()) == []


async def test_it_reports_a_broken_guard_and_still_sends_nothing_off_the_machine(
    lab, root, rootfs, monkeypatch
):
    lenient = re.sub(rf".* meta mark set {rules.BLOCKED}\n", "", rules.base())
    monkeypatch.setattr(rules, "base", lambda: lenient)
    lab.home.run(
        "nft",
        "add table ip seen; add chain ip seen out { type filter hook output priority 0; }; "
        "add rule ip seen out counter",
    )
    assert failed(await network_findings(root, [Isolation.CONTAINER], rootfs)) >= {
        "A job cannot reach the host",
        "A job cannot reach the local network",
        "A job cannot send mail",
    }
    assert "packets 0 " in lab.home.run("nft", "list table ip seen")


async def test_it_reports_a_blind_watch(lab, root, rootfs, monkeypatch):
    monkeypatch.setattr(rules, "_STARTS_WITH_BRACE", "@th,160,8 0")
    monkeypatch.setattr(probe, "VERDICT_TIMEOUT_S", 0.1)
    assert failed(await network_findings(root, [Isolation.CONTAINER], rootfs)) == {probe.WATCHED}


async def test_a_machine_that_cannot_make_the_rules_gets_a_finding(lab, root, rootfs, monkeypatch):
    monkeypatch.setattr(rules, "base", lambda: "nonsense")
    (finding,) = await network_findings(root, [Isolation.CONTAINER], rootfs)
    assert failed([finding]) == {probe.CONNECTS}
    assert finding.detail.startswith("nft failed")
