"""How soon a young job runs on another machine after its host goes silent.

    scripts/isolated .venv/bin/python -m bench.failover [--rounds N]

The agent is frozen with SIGSTOP, so its connection stays open and only missed heartbeats give it away. The
clock runs from that signal until the renter reads the job's first line from the other machine, which has to
fetch the image and start a sandbox of the default tier with the default network.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rvp.core.leases import BUSY_HEARTBEAT
from rvp.sdk.log_stream import Output
from tests.support.images import TestImage, busybox_layer
from tests.support.platform import Dev, running_dev

TARGET_S = 8
SCRIPT = 'echo up; [ "$RVP_ATTEMPT" != 1 ] || sleep 1000'


def one_move_s(dev: Dev, after_s: float) -> float:
    job = dev.client().run("rvp://busybox", ["sh", "-c", SCRIPT], cpus=0.5, memory="256MB", disk="256MB")
    lines = (event for event in job.events(follow=True) if isinstance(event, Output))
    next(lines)
    machine = job.refresh().attempts[-1].machine_id
    time.sleep(after_s)

    began = time.perf_counter()
    dev.signal_agent(machine, signal.SIGSTOP)
    try:
        next(lines)
        taken_s = time.perf_counter() - began
    finally:
        dev.signal_agent(machine, signal.SIGCONT)

    ended = job.wait()
    assert [attempt.reason for attempt in ended.attempts] == ["host_lost", "exited"], ended
    dev.client("provider").pause_machine(machine)  # Lost again and again, it would be set aside.
    return taken_s


def main(rounds: int) -> bool:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder, running_dev(folder, f"--agents={rounds + 1}") as dev:
        archive = TestImage([busybox_layer()]).write_docker_archive(Path(folder) / "busybox.tar")
        dev.client().push_image("busybox", archive)
        # Spread over the heartbeat's period; the worst moment is just after one.
        times_s = [one_move_s(dev, BUSY_HEARTBEAT.total_seconds() * turn / rounds) for turn in range(rounds)]
        dev.assert_sound()
    print(
        f"median {statistics.median(times_s):.2f} s, slowest {max(times_s):.2f} s of {rounds}: "
        f"{max(times_s) / TARGET_S:.2f} of the {TARGET_S} s target"
    )
    return max(times_s) <= TARGET_S


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exits with 1 if any move misses the target.")
    parser.add_argument("--rounds", type=int, default=10, choices=range(1, 21), metavar="N")
    sys.exit(0 if main(parser.parse_args().rounds) else 1)
