"""What the store asks of a worker process, and what the worker answers."""

from typing import Literal

import msgspec

MAX_EXPANDED_BYTES = 128 * 1024**3
MIN_FREE_DISK_BYTES = 512 * 1024**2
MAX_FILES = 2_000_000
MAX_WORKER_CPU_S = 3600
MAX_WORKER_MEMORY_BYTES = 2 * 1024**3


class Layer(msgspec.Struct, frozen=True):
    path: str
    digest: str
    diff_id: str


class Order(msgspec.Struct, frozen=True):
    task: Literal["unpack", "scan"]
    folder: str  # The only part of the file system that the worker sees.
    layers: list[Layer]
    room_bytes: int  # What this machine can spare, as opposed to what any image may take.
    max_bytes: int
    max_files: int
    parent_pid: int
    rules: str = ""


class Match(msgspec.Struct, frozen=True):
    rule: str
    path: str


class Report(msgspec.Struct):
    size_bytes: int = 0
    verdicts: dict[str, Match | None] = {}  # By layer digest; the scan stops at the first match.
    image_fault: str = ""
    machine_fault: str = ""
    damaged_layer: str = ""  # Its cached copy no longer has its digest.
