import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from rvp.cli.main import main
from tests.sdk.conftest import impatient, own_settings, scripted

__all__ = ["impatient", "own_settings", "scripted"]


@dataclass
class Result:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self) -> str:
        return self.stdout.decode()

    @property
    def err(self) -> str:
        return self.stderr.decode(errors="replace")

    def json(self, status: int = 0) -> Any:
        assert self.status == status, self.err
        return json.loads(self.stdout)

    def error(self, status: int = 1) -> str:
        """The message of a failure, which must be short and alone."""
        assert (self.status, self.stdout) == (status, b""), self.err
        assert self.err.startswith("error: "), self.err
        assert self.err.count("\n") <= 2, self.err
        return self.err.removeprefix("error: ").strip()


Rvp = Callable[..., Result]


@pytest.fixture
def rvp(monkeypatch: pytest.MonkeyPatch, capsysbinary: pytest.CaptureFixture[bytes]) -> Rvp:
    """Runs the command in this process, which saves starting Python each time."""

    def run(*arguments: object, stdin: bytes = b"") -> Result:
        monkeypatch.setattr(sys, "argv", ["rvp", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stopped:
            main()
        result = Result(int(stopped.value.code or 0), *capsysbinary.readouterr())
        assert "This is a bug" not in result.err, result.err
        return result

    return run
