"""What the uplink keeps on disk, so that the next run of the agent finds the holder and its jobs."""

import re
from pathlib import Path
from typing import TypeVar

import msgspec

from rvp.sandbox.spec import SandboxError

FORMAT = 1  # Also covers the names in the holder's rules, which outlive the agent that made them.

_SANDBOX_ID = re.compile(r"[a-z0-9_-]{1,48}")


class Process(msgspec.Struct, frozen=True):
    """A process, told apart from any later one with its id."""

    pid: int
    boot_id: str
    start_ticks: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if fields[0] == b"Z" else cls(pid, boot_id, int(fields[19]))

    def is_alive(self) -> bool:
        return self == self.find(self.pid)


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class HolderRecord(_Versioned, frozen=True):
    holder_id: str
    slirp: Process
    namespace_fd: int  # In slirp4netns.


class JobRecord(_Versioned, frozen=True):
    holder_id: str
    slot: int
    process: Process
    bandwidth_bps: int | None


class _OutsideRecord(_Versioned, frozen=True):
    addresses: list[str]


_Record = TypeVar("_Record", bound=_Versioned)


class Records:
    """Nothing is synced: all that the files describe ends with a power cut too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def holder(self) -> HolderRecord | None:
        return self._read("holder.json", HolderRecord)

    def save_holder(self, record: HolderRecord) -> None:
        self._write("holder.json", record)

    def outside(self) -> list[str]:
        record = self._read("outside.json", _OutsideRecord)
        return record.addresses if record else []

    def save_outside(self, addresses: list[str]) -> None:
        self._write("outside.json", _OutsideRecord(addresses))

    def job(self, sandbox_id: str) -> JobRecord | None:
        return self._read(_job_file(sandbox_id), JobRecord)

    def jobs(self) -> list[JobRecord]:
        records = (self._read(path.name, JobRecord) for path in self._folder.glob("job-*.json"))
        return [record for record in records if record]

    def save_job(self, sandbox_id: str, record: JobRecord) -> None:
        self._write(_job_file(sandbox_id), record)

    def remove_job(self, sandbox_id: str) -> None:
        (self._folder / _job_file(sandbox_id)).unlink(missing_ok=True)

    def remove_all(self) -> None:
        if self._folder.is_dir():
            for path in self._folder.iterdir():
                path.unlink()
            self._folder.rmdir()

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        path = self._folder / name
        try:
            data = path.read_bytes()
            if msgspec.json.decode(data, type=_Versioned).format != FORMAT:
                raise SandboxError(f"{path} was written by a newer agent. Upgrade rvp, or delete the file.")
            return msgspec.json.decode(data, type=kind)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _write(self, name: str, record: _Versioned) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / "draft"
        draft.write_bytes(msgspec.json.encode(record))
        draft.replace(self._folder / name)


def _job_file(sandbox_id: str) -> str:
    if not _SANDBOX_ID.fullmatch(sandbox_id):
        raise SandboxError(f"{sandbox_id!r} is not a sandbox id: use up to 48 of a-z, 0-9, _ and -.")
    return f"job-{sandbox_id}.json"
