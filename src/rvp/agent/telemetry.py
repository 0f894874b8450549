"""How loaded the machine is, and how much of that is the owner's own doing."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from rvp.protocol.link import Telemetry

SAMPLE_EVERY_S = 5


class Gauges:
    def __init__(self, folder: Path, jobs_cpu_ms: Callable[[], Mapping[str, int]]) -> None:
        self._folder = folder
        self._jobs_cpu_ms = jobs_cpu_ms
        self._sampled_at = time.monotonic()
        self._cpu_ms: Mapping[str, int] = {}
        self._cpu = self._owner_cpu = 0.0
        psutil.cpu_percent()  # Starts the first interval.

    def _sample_cpu(self) -> None:
        elapsed_s = time.monotonic() - self._sampled_at
        if elapsed_s < SAMPLE_EVERY_S:
            return
        before, self._cpu_ms, self._sampled_at = self._cpu_ms, self._jobs_cpu_ms(), time.monotonic()
        jobs_s = sum(max(used - before.get(job, 0), 0) for job, used in self._cpu_ms.items()) / 1000
        self._cpu = min(psutil.cpu_percent() / 100, 1.0)
        self._owner_cpu = max(self._cpu - jobs_s / elapsed_s / (psutil.cpu_count() or 1), 0.0)

    def read(self, download_bps: int | None) -> Telemetry:
        self._sample_cpu()
        memory = psutil.virtual_memory()
        return Telemetry(
            cpu=round(self._cpu, 3),
            owner_cpu=round(self._owner_cpu, 3),
            memory_used_bytes=memory.total - memory.available,
            disk_free_bytes=shutil.disk_usage(self._folder).free,
            download_bps=download_bps,
        )
