import json

import pytest

from rvp.core import abuse
from rvp.core.abuse import ANSWER_WAIT_S, SCAN_HOSTS, SCAN_PORTS, SCAN_WINDOW_S, Outcome, ScanWindow


def call(method: str, params: object) -> bytes:
    return json.dumps({"id": 1, "jsonrpc": "2.0", "method": method, "params": params}).encode() + b"\n"


def try_hosts(window: ScanWindow, numbers: range, outcome: Outcome, now_s: float = 0) -> ScanWindow:
    for number in numbers:
        window.note(f"host-{number}", "tcp", 443, outcome, now_s)
    return window


def try_ports(window: ScanWindow, ports: range, outcome: Outcome) -> ScanWindow:
    for port in ports:
        window.note("host", "tcp", port, outcome, 0)
    return window


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("mining.subscribe", ["miner/1.0"]),
        ("mining.authorize", ["worker", "x"]),
        ("eth_submitLogin", ["0x00"]),
        ("login", {"login": "wallet", "pass": "x", "agent": "miner/1.0"}),
        ("login", {"login": "4" + "A" * 94, "pass": "x"}),
        ("submit", {"id": "1", "job_id": "2", "nonce": "00", "result": "00"}),
    ],
)
def test_stratum_calls_are_recognised(method, params):
    assert abuse.stratum_method(call(method, params)) == method


@pytest.mark.parametrize(
    "sent",
    [
        call("login", {"login": "ann", "pass": "secret"}),
        call("login", {"user": "ann", "agent": "cli"}),
        call("submit", {"job_id": "7", "result": "done"}),
        call("eth_blockNumber", []),
        call("blockchain.headers.subscribe", []),
        call("search", {"text": '"method": "mining.subscribe"'}),
        b"{\xff\x00",
    ],
)
def test_other_json_is_not_mining(sent):
    assert abuse.stratum_method(sent) is None


def test_a_pools_endpoint_counts_and_its_web_site_does_not():
    assert abuse.is_pool_endpoint("Pool.SupportXMR.com")
    assert abuse.is_pool_endpoint("xmr-eu1.nanopool.org")
    for name in ("www.supportxmr.com", "xmr.nanopool.org", "pool.ntp.org", "pool.supportxmr.com.example"):
        assert not abuse.is_pool_endpoint(name)


def test_a_scan_starts_at_the_threshold():
    assert try_ports(ScanWindow(), range(SCAN_PORTS - 1), Outcome.FAILED).verdict(0) is None
    assert (
        "100 closed or blocked ports"
        in try_ports(ScanWindow(), range(SCAN_PORTS), Outcome.FAILED).verdict(0).detail
    )
    assert try_hosts(ScanWindow(), range(SCAN_HOSTS - 1), Outcome.FAILED).verdict(0) is None
    assert try_hosts(ScanWindow(), range(SCAN_HOSTS), Outcome.FAILED).verdict(0).kind == "port_scan"


def test_silence_counts_only_after_the_wait_which_retries_do_not_restart():
    window = try_hosts(ScanWindow(), range(500), Outcome.WAITING)
    try_hosts(window, range(500), Outcome.WAITING, ANSWER_WAIT_S - 1)
    assert window.verdict(ANSWER_WAIT_S - 1) is None
    assert window.is_undecided(ANSWER_WAIT_S - 1)
    assert window.verdict(ANSWER_WAIT_S).kind == "port_scan"
    assert not window.is_undecided(ANSWER_WAIT_S)


def test_a_list_of_urls_with_half_its_hosts_dead_is_no_scan():
    window = try_hosts(ScanWindow(), range(500), Outcome.ANSWERED)
    assert try_hosts(window, range(500, 1000), Outcome.WAITING).verdict(30) is None


def test_passive_ftp_is_no_scan():
    assert try_ports(ScanWindow(), range(1000), Outcome.ANSWERED).verdict(30) is None


def test_retrying_one_closed_port_is_no_scan():
    window = ScanWindow()
    for _ in range(1000):
        try_ports(window, range(1), Outcome.FAILED)
    assert window.verdict(0) is None


def test_retrying_known_hosts_during_an_outage_is_no_scan():
    window = try_hosts(ScanWindow(), range(500), Outcome.ANSWERED)
    assert try_hosts(window, range(500), Outcome.WAITING, 600).verdict(630) is None


def test_failures_do_not_add_up_beyond_the_window():
    window = try_hosts(ScanWindow(), range(60), Outcome.FAILED)
    assert try_hosts(window, range(60, 120), Outcome.FAILED, SCAN_WINDOW_S).verdict(SCAN_WINDOW_S) is None


def test_attempts_whose_answers_may_be_lost_do_not_count():
    window = try_hosts(ScanWindow(), range(500), Outcome.WAITING)
    window.forget_waiting()
    assert window.verdict(30) is None


def test_the_window_is_bounded():
    window = try_hosts(ScanWindow(), range(2 * abuse.MAX_REMEMBERED), Outcome.FAILED)
    assert f"tried {abuse.MAX_REMEMBERED} hosts" in window.verdict(0).detail
