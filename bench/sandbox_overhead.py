"""How fast a CPU-bound numpy job runs in each tier, as a ratio of its native speed.

    sudo .venv/bin/python -m bench.sandbox_overhead [--pairs N]

Both sides run the same interpreter and libraries from one Debian tree, on one thread: the native side under
chroot. The job times its own computation, so start-up and imports are shown apart. Jobs yield to every other
program, so the ratios mean something only on a quiet machine.
"""

import argparse
import asyncio
import os
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rvp.core.kinds import Isolation
from rvp.sandbox.host import SandboxHost
from tests.support.rootfs import debian_rootfs
from tests.support.sandboxes import MIB, job, run, sandbox_host

TARGETS = {Isolation.CONTAINER: 0.95, Isolation.GVISOR: 0.85}
ENV = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}

# Gradient descent on a small two-layer network, written as a user would, temporaries included.
WORK = """
import time, numpy as np
random = np.random.default_rng(0)
x, y = random.normal(size=(512, 256)), random.normal(size=(512, 16))
w1, w2 = random.normal(size=(256, 256)) / 16, random.normal(size=(256, 16)) / 16
began = time.perf_counter()
for _ in range(40):
    hidden = np.tanh(x @ w1)
    error = hidden @ w2 - y
    w1 -= 1e-4 * x.T @ ((error @ w2.T) * (1 - hidden**2))
    w2 -= 1e-4 * hidden.T @ error
print(time.perf_counter() - began)
"""
COMMAND = ("/usr/bin/python3", "-c", WORK)


async def native_s(rootfs: Path) -> tuple[float, float]:
    """Seconds of computation, and seconds in all."""
    began = time.perf_counter()
    env = {**ENV, "PATH": os.environ["PATH"]}
    process = await asyncio.create_subprocess_exec(
        "chroot", rootfs, *COMMAND, env=env, stdout=asyncio.subprocess.PIPE
    )
    printed, _ = await process.communicate()
    return float(printed), time.perf_counter() - began


async def sandboxed_s(host: SandboxHost, rootfs: Path, tier: Isolation) -> tuple[float, float]:
    began = time.perf_counter()
    spec = job(
        rootfs, tier, id=secrets.token_hex(6), args=COMMAND, env=ENV, millicores=1000, memory_bytes=1024 * MIB
    )
    return float((await run(host, spec)).text), time.perf_counter() - began


async def measure(host: SandboxHost, rootfs: Path, tier: Isolation, pairs: int) -> bool:
    ratios, extras_s = [], []
    for pair in range(-1, pairs):  # The first pair warms the caches.
        if pair % 2:
            native, sandboxed = await native_s(rootfs), await sandboxed_s(host, rootfs, tier)
        else:
            sandboxed, native = await sandboxed_s(host, rootfs, tier), await native_s(rootfs)
        if pair >= 0:
            ratios.append(native[0] / sandboxed[0])
            extras_s.append((sandboxed[1] - sandboxed[0]) - (native[1] - native[0]))
    ratio = statistics.median(ratios)
    print(
        f"{tier:<10} {ratio:.3f} of native speed (target {TARGETS[tier]}; {pairs} pairs, "
        f"{min(ratios):.2f} to {max(ratios):.2f}); "
        f"start, imports and removal add {statistics.median(extras_s) * 1000:.0f} ms"
    )
    return ratio >= TARGETS[tier]


async def main(pairs: int) -> bool:
    rootfs = debian_rootfs()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        async with sandbox_host(Path(folder)) as host:
            met = [await measure(host, rootfs, tier, pairs) for tier in TARGETS]
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exits with 1 if a tier misses its target.")
    parser.add_argument("--pairs", type=int, default=20, choices=range(1, 1001), metavar="N")
    sys.exit(0 if asyncio.run(main(parser.parse_args().pairs)) else 1)
