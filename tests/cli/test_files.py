import json
from collections.abc import Callable
from pathlib import Path

import pytest

from rvp.cli.text_file import MAX_FILE_BYTES
from tests.cli.conftest import Result, Rvp

Read = Callable[..., Result]

SAVED_AS: dict[str, Callable[[str], bytes]] = {
    "plain": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


@pytest.fixture
def job_file(rvp: Rvp, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Read:
    monkeypatch.chdir(tmp_path)

    def read(content: str | bytes, *flags: str) -> Result:
        Path("job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return rvp("run", "--dry-run", "-f", "job.yaml", *flags)

    return read


@pytest.fixture
def env_file(rvp: Rvp, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Read:
    monkeypatch.chdir(tmp_path)

    def read(content: str | bytes, *flags: str) -> Result:
        Path(".env").write_bytes(content.encode() if isinstance(content, str) else content)
        return rvp("run", "--dry-run", "--env-file", ".env", *flags, "busybox")

    return read


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_files_are_read_however_they_were_saved(
    job_file: Read, env_file: Read, saved: Callable[[str], bytes]
):
    expected = {"A": "привет", "B": "x y"}
    assert job_file(saved("image: a\nenv:\n  A: привет\n  B: x y\n")).json()["env"] == expected
    assert env_file(saved('A=привет\nB="x y"\n')).json()["env"] == expected


def test_yaml_never_changes_a_value(job_file: Read):
    typed = ["NO", "yes", "1.10", "007", "3e-4", "0x1F", "1_000", "12:30", "2030-01-01", "null", "~", "True"]
    variables = "".join(f"  V{index}: {value}\n" for index, value in enumerate(typed))
    spec = job_file(
        f"image: a\nname: 007\nregion: NO\ncommand: [{', '.join(typed)}]\nenv:\n{variables}  EMPTY:\n"
        "resources: {gpu: {cuda: 12.10, model: 4090}}\nretry: {on_error: yes}\n"
    ).json()
    assert spec["command"] == typed
    assert list(spec["env"].values()) == [*typed, ""]
    assert (spec["name"], spec["region"], spec["retry"]["on_error"]) == ("007", ["NO"], True)
    assert spec["resources"]["gpu"] == {"cuda": "12.10", "model": ["4090"], "count": 1, "memory": None}


@pytest.mark.parametrize("style", [{}, {"indent": "\t"}, {"ensure_ascii": False, "separators": (",", ":")}])
def test_json_is_read_as_json(job_file: Read, style: dict):
    text = "😀 \u2028 \x85 \x7f \t/"
    spec = job_file(json.dumps({"image": "a", "env": {"A": text}, "budget": 0.00005}, **style)).json()
    assert (spec["env"], spec["budget"]) == ({"A": text}, "0.00005")


def test_the_spec_as_understood_reads_back_unchanged(job_file: Read):
    first = job_file(
        "image: a\nresources: {gpu: {memory: 24GB}, bandwidth: 50Mbit}\nduration: 20h\nbudget: 5"
    )
    assert job_file(first.stdout).json() == first.json()


def test_a_job_file_can_come_from_standard_input(rvp: Rvp):
    assert rvp("run", "--dry-run", "-f", "-", stdin=b"image: a").json()["image"] == "a"


def test_anchors_and_merges_work(job_file: Read):
    spec = job_file("image: &i a\nname: *i\nenv:\n  <<: {A: 1, B: 2}\n  B: 3\n").json()
    assert (spec["name"], spec["env"]) == ("a", {"A": "1", "B": "3"})


def test_flags_win_over_the_file_key_by_key(job_file: Read):
    content = "image: a\ncommand: old\nenv: {A: 1, B: 2}\nresources: {cpus: 2, memory: bad, gpu: {model: T4}}"
    spec = job_file(content, "-e", "B=3", "--memory", "2g", "--gpus", "2", "b", "new").json()
    assert (spec["image"], spec["command"], spec["env"]) == ("b", ["new"], {"A": "1", "B": "3"})
    resources = spec["resources"]
    assert (resources["cpus"], resources["memory"], resources["gpu"]["model"]) == (2, 2 * 1024**3, ["T4"])


LAUGHS = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 6)}]\n" for level in range(1, 12)
)
BAD_JOB_FILES = {
    "image: a\nresources:\n  memroy: 1g": "line 3: resources: unknown key 'memroy'; did you mean 'memory'?",
    "image: a\nимя: b": "line 2: unknown key",
    "image: a\nname: b\nimage: c": "line 3: 'image' is already set on line 1",
    '{"image": "a",\n"image": "b"}': "line 2: 'image' is already set on line 1",
    "image: a\nresources:\n  memory: 16": "line 3: resources.memory: '16' needs a unit",
    "image: a\ncommand:\n  - ok\n  - a: b": "line 4: command[1]: must be a text",
    "image: a\nenv: {LR: 0,5}": "line 2: '5' has no ': ' after it",
    "image: a\nenv:\n\tA: b": "line 3: YAML does not allow this tab",
    "image: a\nenv:\n\xa0\xa0A: b": "line 3: replace the no-break spaces",
    "image:\xa0a\nname: b": "line 1: replace the no-break spaces",
    "```yaml\nimage: a\n```": "line 1: remove the ``` lines",
    "image: a\nname: 'open": "line 2: found unexpected end of stream",
    "image: a\nname: \x1b[0m": "line 2: remove the control character U+001B",
    'image: a\nname: "\\Uffffffff"': "an escape or a version that YAML cannot read",
    "image: a\n---\nimage: b": "line 2: a second document",
    "image: !!python/name:os.getcwd a": "line 1: YAML tags are not read",
    "image: &a [*a]": "line 1: this alias has no anchor",
    "[" * 100_000: "line 1: this is nested more than 10 deep",
    "name: &a b\ncommand: [" + "*a, " * 101 + "]": "line 2: a file may use at most 100 aliases",
    LAUGHS: "at most 10000 values",
    "#" * (MAX_FILE_BYTES + 1): "larger than the limit of 2 MB",
    "name: a": "job.yaml: image is required",
    "- image: a": "a job file is keys with values",
    "": "a job file is keys with values",
    "image: a\nname: имя".encode("cp1251"): "line 2: this is not UTF-8 text",
    b"PK\x03\x04\x00\x00": "line 1: this is not text",
}


@pytest.mark.parametrize(("content", "message"), BAD_JOB_FILES.items(), ids=BAD_JOB_FILES.values())
def test_a_bad_job_file_gets_its_line_and_cause(job_file: Read, content: str | bytes, message: str):
    error = job_file(content).error(125)
    assert error.startswith("job.yaml")
    assert message in error


def test_a_missing_file_is_named(rvp: Rvp, tmp_path: Path):
    assert "No such file" in rvp("run", "-f", tmp_path / "absent").error(125)
    assert f"Cannot read {tmp_path}" in rvp("run", "--env-file", tmp_path, "a").error(125)


def test_env_files_are_read_as_dotenv_writes_them(env_file: Read, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setenv("LOCAL", "mine")
    monkeypatch.delenv("ABSENT", raising=False)
    content = r"""
        # a comment
        export PLAIN = two words  # another
        URL=https://a.test/?b=c#d
        COLOUR=#fff
        EMPTY= # nothing
        SINGLE='C:\new $HOME # kept'
        DOUBLE="say \"hi\"\n\d" # gone
        APOSTROPHE=it's
        LINES="one
        two"
        LOCAL
        ABSENT
        OVERRIDDEN=file
    """
    result = env_file(content, "-e", "OVERRIDDEN=flag")
    assert result.json()["env"] == {
        "PLAIN": "two words",
        "URL": "https://a.test/?b=c#d",
        "COLOUR": "#fff",
        "EMPTY": "",
        "SINGLE": r"C:\new $HOME # kept",
        "DOUBLE": 'say "hi"\n\\d',
        "APOSTROPHE": "it's",
        "LINES": "one\n        two",
        "LOCAL": "mine",
        "OVERRIDDEN": "flag",
    }
    assert "ABSENT is not set here" in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("A=1\n\nKEY: hunter2", "line 3: write NAME=VALUE"),
        ("A=1\n=hunter2", "line 2: write NAME=VALUE"),
        ('A=1\nKEY="hunter2\n', "line 2: the value of KEY has no closing quote"),
        ('KEY="a"hunter2', "line 1: the value of KEY goes on after its closing quote"),
        ("KEY='a\nb'\nKEY=hunter2", "line 3: KEY is already set on line 1"),
    ],
)
def test_a_bad_env_file_gets_its_line_but_is_not_quoted(env_file: Read, content: str, message: str):
    error = env_file(content).error(125)
    assert error.startswith(f".env, {message}")
    assert "hunter2" not in error
