"""Whether a job's last changes are trusted, by how it ended."""

import signal

import pytest

from rvp.agent.checkpoints.ending import AtNotice, left_whole
from rvp.agent.checkpoints.listing import Item
from rvp.sandbox.spec import Exit


def version(number):
    return Item("file", 1, number, number, 0o644, 0, 0, 1)


BEFORE = {b"weights": version(1)}
CHANGED = {b"weights": version(2)}
RENAMED = {b"final": version(2)}
RESTING, BUSY = AtNotice(BEFORE, [], quiet=True), AtNotice(BEFORE, [], quiet=False)
HOLDING, WRITING = AtNotice(BEFORE, [b"weights"], quiet=True), AtNotice(BEFORE, [b"weights"], quiet=False)

CASES = {
    "finished": (0, None, CHANGED, True),
    "crashed": (139, None, CHANGED, False),
    "sandbox lost": (None, None, CHANGED, False),
    "killed by a signal that we did not send": (143, None, CHANGED, False),
    "saved on the notice": (0, BUSY, CHANGED, True),
    "saved on the notice, and gave the signal's status": (143, RESTING, CHANGED, True),
    "may have begun a write as the signal killed it": (143, BUSY, CHANGED, False),
    "the signal killed it between writes": (143, BUSY, BEFORE, True),
    "the signal killed it in a write": (143, HOLDING, CHANGED, False),
    "killed at rest": (137, RESTING, BEFORE, True),
    "killed while it saved": (137, RESTING, CHANGED, False),
    "killed between two files": (137, BUSY, BEFORE, False),
    "killed with a file open": (137, HOLDING, BEFORE, False),
    "flushed a file that it kept open": (0, HOLDING, CHANGED, True),
    "left a file that it kept open": (0, HOLDING, BEFORE, False),
    "exited in a write": (0, WRITING, CHANGED, False),
    "finished a write and renamed it": (0, WRITING, RENAMED, True),
}


@pytest.mark.parametrize(("code", "notice", "now", "trusted"), CASES.values(), ids=CASES)
def test_only_an_end_that_tore_nothing_is_trusted(code, notice, now, trusted):
    assert left_whole(Exit(code, False, 1), signal.SIGTERM, notice, now) is trusted
