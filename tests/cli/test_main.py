import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import Rvp
from tests.sdk.scripted import Scripted, job, problem, reply

HOSTILE = "[bold]x[/]\x1b]0;title\x07\x9b2J\u202e\r"


def python(code: str, *arguments: str, **options) -> subprocess.CompletedProcess[str]:
    program = f"import sys, atexit\n{code}\nfrom rvp.cli.main import main\nmain()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", program, *arguments], text=True, **options)


def test_help_lists_the_commands_without_importing_them():
    result = python("atexit.register(lambda: print(*sys.modules, file=sys.stderr))", "--help")
    assert result.returncode == 0
    assert all(f"\n  {name} " in result.stdout for name in ("run", "job", "agent", "server", "dev"))
    assert "typer" in result.stderr.split()
    assert not {"pydantic", "httpx", "rich", "rvp.server", "rvp.agent"} & set(result.stderr.split())


@pytest.mark.parametrize(
    "command",
    [
        "run",
        "job",
        "offers",
        "image",
        "balance",
        "machine",
        "earnings",
        "register",
        "login",
        "logout",
        "whoami",
        "token",
        "admin",
    ],
)
def test_each_command_has_help(rvp: Rvp, command: str):
    result = rvp(command, "--help")
    assert (result.status, result.out.split()[:3]) == (0, ["Usage:", "rvp", command])


def test_the_agent_loads_none_of_the_clients_libraries(tmp_path: Path):
    result = python(
        "atexit.register(lambda: print(*sys.modules))", "agent", "run", "--data-dir", str(tmp_path)
    )
    assert "no machine has joined" in result.stderr
    assert "rvp.agent.service" in result.stdout.split()
    assert not {"pydantic", "httpx", "rich"} & set(result.stdout.split())


def test_a_renter_needs_neither_the_server_extra_nor_unix_modules():
    hide = "sys.modules.update(dict.fromkeys('uvloop fastapi numpy sqlalchemy fcntl pwd grp yara_x'.split()))"
    assert python(hide, "run", "--dry-run", "a").returncode == 0
    assert python(hide, "admin", "--help").returncode == 0
    assert "pip install 'rvp-platform[server]'" in python(hide, "server").stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("balance", 1), ("job ls", 1), ("job wait a", 125), ("job rerun a", 125), ("job wait", 125), ("jbo", 2)],
)
def test_failures_exit_with_125_only_where_other_statuses_are_the_jobs(rvp: Rvp, arguments: str, status: int):
    assert rvp(*arguments.split()).error(status)


def test_a_closed_pipe_ends_quietly_and_a_full_disk_is_named():
    read_end, write_end = os.pipe()
    os.close(read_end)
    closed = python("", "--version", stdout=write_end)
    os.close(write_end)
    assert (closed.returncode, closed.stderr) == (1, "")
    with open("/dev/full", "w") as device:  # noqa: PTH123
        full = python("", "--version", stdout=device)
    assert (full.returncode, full.stderr) == (1, "error: No space left on device.\n")


def test_what_others_wrote_cannot_act_on_the_terminal(rvp: Rvp, scripted: Scripted):
    named = job("failed", name=HOSTILE + "\n", detail=HOSTILE + "\n")
    scripted.will(reply({"items": [named]}), reply(named), reply(named), problem(403, HOSTILE), reply(named))
    for arguments in ("job ls", "job show a", "job wait a", "balance", "job show a --json"):
        result = rvp(*arguments.split())
        assert "[bold]x[/]\\" in result.out + result.err
        assert (result.out + result.err).replace("\n", "").isprintable()
    assert json.loads(result.out)["name"] == HOSTILE + "\n"


def test_columns_line_up_around_wide_characters(rvp: Rvp, scripted: Scripted):
    scripted.will(reply({"items": [job(name="学习学习"), job(name="abcdefgh")]}))
    _, wide, narrow = rvp("job", "ls").out.splitlines()
    assert wide.replace("学习学习", "abcdefgh") == narrow


@pytest.mark.parametrize(
    "time",
    [
        *("2030-01-31T15:00:00+03:00", "2030-01-31 15:00 +0300"),
        *("Thu, 31 Jan 2030 15:00:00 +0300", "[31/Jan/2030:15:00:00 +0300]"),
    ],
)
def test_a_trace_takes_times_as_complaints_give_them(rvp: Rvp, scripted: Scripted, time: str):
    scripted.will(reply({"items": []}))
    assert rvp("admin", "trace", "192.0.2.1", "--at", time, "--json").json() == []
    assert "at=2030-01-31T15%3A00%3A00%2B03%3A00" in scripted.seen[0].path


def test_a_trace_refuses_a_time_without_a_zone(rvp: Rvp):
    assert "with its zone" in rvp("admin", "trace", "192.0.2.1", "--at", "2030-01-31 15:00").error()


def test_an_audit_with_violations_exits_with_1(rvp: Rvp, scripted: Scripted):
    scripted.will(*[reply({"ok": False, "violations": ["off by 1"], "currency": "USD", "books": {}})] * 2)
    assert rvp("admin", "audit", "--json").json(status=1)["violations"] == ["off by 1"]
    result = rvp("admin", "audit")
    assert (result.status, result.out) == (1, "violation:  off by 1\n")
