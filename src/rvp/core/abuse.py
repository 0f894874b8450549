"""What in a job's traffic counts as mining or as a port scan.

A verdict stops a paying job, so each rule needs evidence that ordinary work does not give.
"""

import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeVar

SCAN_WINDOW_S = 60.0
ANSWER_WAIT_S = 5.0
SCAN_PORTS = 100  # Above the 90 that a traceroute tries.
SCAN_HOSTS = 100
SCAN_FAILED_SHARE = 0.8  # Old lists of URLs have many dead hosts, but not four in five.
MAX_REMEMBERED = 8192


@dataclass(frozen=True)
class Abuse:
    kind: Literal["mining", "port_scan"]
    detail: str


_STRATUM_METHOD = re.compile(
    rb'"method"\s*:\s*"(mining\.(?:subscribe|authorize|configure|hello|submit)|eth_submitLogin|login|submit)"'
)
# Monero's dialect names its calls "login" and "submit", as any API might; the fields tell it apart.
_REQUIRED_FIELDS = {
    b"login": (
        re.compile(rb'"login"\s*:'),
        re.compile(rb'"pass"\s*:'),
        re.compile(rb'"(?:agent|algo|rigid)"\s*:|"login"\s*:\s*"[48][1-9A-HJ-NP-Za-km-z]{94}'),
    ),
    b"submit": (re.compile(rb'"job_id"\s*:'), re.compile(rb'"nonce"\s*:'), re.compile(rb'"result"\s*:')),
}

# The pools' mining endpoints only: a crawler may well visit their web sites.
_POOL_ENDPOINT = re.compile(
    r"pool\.(?:supportxmr\.com|hashvault\.pro|minexmr\.com)"
    r"|gulf\.moneroocean\.stream"
    r"|(?:auto|mine)\.c3pool\.(?:com|org)"
    r"|(?:xmr|etc|rvn|ergo|cfx)-(?:eu|us|asia|jp|au)[a-z0-9-]*\.nanopool\.org"
    r"|[a-z0-9]+\.auto\.nicehash\.com"
    r"|(?:rx|kp|etchash|ethash|autolykos)(?:-[a-z]+)?\.unmineable\.com"
    r"|donate\.(?:v2|ssl)\.xmrig\.com"
)


def stratum_method(sent: bytes) -> str | None:
    """The mining call in bytes sent on a connection that began with JSON, and so is not HTTP."""
    for method in _STRATUM_METHOD.findall(sent):
        if all(field.search(sent) for field in _REQUIRED_FIELDS.get(method, ())):
            return str(method, "ascii")
    return None


def is_pool_endpoint(name: str) -> bool:
    return _POOL_ENDPOINT.fullmatch(name.lower()) is not None


class Outcome(Enum):
    WAITING = auto()
    ANSWERED = auto()
    FAILED = auto()  # Refused by the other end, or blocked here.


class ScanWindow:
    """The last minute of one job's attempts to connect."""

    def __init__(self) -> None:
        self._attempts: dict[tuple[str, str, int], tuple[float, Outcome]] = {}
        # Kept beyond the window: retrying known hosts while the line is down is no scan.
        self._answering_hosts: dict[str, None] = {}

    def note(self, address: str, protocol: str, port: int, outcome: Outcome, now_s: float) -> None:
        endpoint = (address, protocol, port)
        if outcome is Outcome.ANSWERED:
            _remember(self._answering_hosts, address, None)
        elif outcome is Outcome.WAITING and now_s - self._attempts.get(endpoint, _NEVER)[0] < SCAN_WINDOW_S:
            return  # A retry neither restarts the wait nor undoes an answer.
        _remember(self._attempts, endpoint, (now_s, outcome))

    def forget_waiting(self) -> None:
        """For when answers may have gone unseen."""
        self._attempts = {key: seen for key, seen in self._attempts.items() if seen[1] is not Outcome.WAITING}

    def is_undecided(self, now_s: float) -> bool:
        """Whether time alone may still change the verdict."""
        return any(
            outcome is Outcome.WAITING and now_s - at_s < ANSWER_WAIT_S
            for at_s, outcome in self._attempts.values()
        )

    def verdict(self, now_s: float) -> Abuse | None:
        tried: Counter[str] = Counter()
        failed: Counter[str] = Counter()
        for (address, _, _), (at_s, outcome) in self._attempts.items():
            if now_s - at_s >= SCAN_WINDOW_S or (outcome is Outcome.WAITING and now_s - at_s < ANSWER_WAIT_S):
                continue
            tried[address] += 1
            if outcome is not Outcome.ANSWERED:
                failed[address] += 1
        within = f"within {SCAN_WINDOW_S:.0f} s"
        for address, ports in failed.items():
            if ports >= SCAN_PORTS and ports >= SCAN_FAILED_SHARE * tried[address]:
                return Abuse("port_scan", f"tried {ports} closed or blocked ports of {address} {within}")
        silent = sum(address not in self._answering_hosts for address in failed)
        if silent >= SCAN_HOSTS and silent >= SCAN_FAILED_SHARE * len(tried):
            return Abuse("port_scan", f"tried {len(tried)} hosts {within}, {silent} unanswered or blocked")
        return None


_NEVER = (float("-inf"), Outcome.WAITING)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _remember(recent: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > MAX_REMEMBERED:
        del recent[next(iter(recent))]
