"""Whether a job's first process can notice a signal. The kernel drops those that a PID 1 does not ask for."""

import os
import re
from pathlib import Path

_WANTED = re.compile(rb"^(?:SigCgt|SigBlk|SigIgn|SigPnd|ShdPnd):\s*([0-9a-f]+)$", re.MULTILINE)
_SIGWAIT_CALLS = {"x86_64": b"128", "aarch64": b"137"}  # rt_sigtimedwait


def heeds(pid: int, number: int) -> bool:
    """It handles, blocks, waits for or has chosen to ignore the signal. In doubt, it does."""
    try:
        sigwait = _SIGWAIT_CALLS[os.uname().machine]
        for thread in Path(f"/proc/{pid}/task").iterdir():
            masks = _WANTED.findall((thread / "status").read_bytes())
            if not masks or any(int(mask, 16) >> (number - 1) & 1 for mask in masks):
                return True
            # While a thread waits for signals, they are missing from its blocked set.
            if (thread / "syscall").read_bytes().partition(b" ")[0] == sigwait:
                return True
    except (KeyError, OSError):
        return True
    return False
