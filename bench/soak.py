"""Real jobs on real processes, while agents, the server and its database are killed at random.

    scripts/isolated .venv/bin/python -m bench.soak [--jobs N] [--minutes N] [--seed N]

It passes if every job succeeds once with its whole log, and the bills agree with the ledger, with the
prices, and with the run times that the agents wrote down for their owners. The seed fixes the order of the
faults, not their timing.
"""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import psutil

from rvp import Client
from rvp.agent import history
from rvp.protocol import api
from rvp.sdk.errors import UnavailableError, UnreachableError
from tests.support.images import TestImage, busybox_layer
from tests.support.platform import Daemon, Server, joined_agent, running_server, until

AGENTS = 4
FUNDS = Decimal(100)
MICRO = Decimal("0.000001")
LINES = 4
BETWEEN_FAULTS_S = (2, 12)
DOWN_FOR_S = (0, 12)  # On both sides of the shortest grace.
DRAIN_S = 1800
FAULTS = {"agent killed": 4, "agent hung": 3, "agent upgraded": 2, "server killed": 2, "database killed": 1}


def spec(number: int) -> dict[str, object]:
    script = f"for i in $(seq {LINES}); do echo {number}.$i; sleep {number % 10 / 10}; done"
    return {
        "name": str(number),
        "image": "rvp://busybox",
        "command": ["sh", "-c", script],
        "resources": {"cpus": 0.25, "memory": "128MB", "disk": "64MB"},
        "network": "internet" if number % 5 == 0 else "none",
    }


def submit_all(client: Client, jobs: int, seconds: float) -> list[str]:
    """The ids that the platform acknowledged. A submit that it never answered is made again."""
    began, ids = time.monotonic(), []
    while len(ids) < jobs and time.monotonic() < began + seconds + DRAIN_S:
        time.sleep(max(began + seconds * len(ids) / jobs - time.monotonic(), 0))
        with suppress(UnreachableError, UnavailableError):
            ids.append(client.submit(spec(len(ids))).id)
    return ids


def strike(fault: str, server: Server, agent: Daemon, down_s: float) -> None:
    if fault == "database killed":
        for database in psutil.Process(server.daemon.process.pid).children():
            database.kill()
    elif fault == "server killed":
        server.daemon.stop(signal.SIGKILL)
        time.sleep(down_s)
        server.start()
    elif fault == "agent hung":
        agent.process.send_signal(signal.SIGSTOP)
        time.sleep(down_s)
        agent.process.send_signal(signal.SIGCONT)
    else:
        agent.stop(signal.SIGKILL if fault == "agent killed" else signal.SIGTERM)
        time.sleep(down_s if fault == "agent killed" else 0)
        agent.start()


def wreak_havoc(server: Server, agents: list[Daemon], dice: random.Random, seconds: float) -> Counter[str]:
    done: Counter[str] = Counter()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(dice.uniform(*BETWEEN_FAULTS_S))
        [fault] = dice.choices(list(FAULTS), list(FAULTS.values()))
        strike(fault, server, dice.choice(agents), dice.uniform(*DOWN_FOR_S))
        done[fault] += 1
    return done


def wrongs_of(client: Client, job: api.Job, ran_s: Counter[str]) -> Iterator[str]:
    results = [attempt for attempt in job.attempts if attempt.reason == "exited"]
    if job.state != "succeeded" or len(results) != 1:
        yield f"is {job.state} ({job.reason}: {job.detail}) with {len(results)} results"
        return
    log = b"".join(part.data for part in client.job(job.id).output() if part.attempt == results[0].number)
    if log.decode().split() != [f"{job.name}.{line + 1}" for line in range(LINES)]:
        yield f"has the log {log!r}"
    if any(earlier.ended_at > later.placed_at for earlier, later in pairwise(job.attempts)):
        yield "had two attempts at once"
    billed_s = sum(attempt.run_seconds for attempt in job.attempts)
    if billed_s > ran_s[job.id] + 0.001:
        yield f"was billed for {billed_s} s but ran for {ran_s[job.id]} s"
    price = max(attempt.price_per_hour for attempt in job.attempts)
    if not 0 < job.cost <= price * math.ceil(round(billed_s, 3)) / 3600 + MICRO * len(job.attempts):
        yield f"cost {job.cost} for {billed_s} s at {price} an hour"


def verdict(server: Server, agents: list[Daemon], acknowledged: list[str]) -> list[str]:
    client = server.client()
    # A submit whose answer was lost may have made a job too. That one must also be sound.
    jobs = [client.job(each).refresh() for each in {*acknowledged, *(job.id for job in client.jobs())}]
    visits = {visit.attempt_id: visit for agent in agents for visit in history.read(agent.folder)}
    ran_s: Counter[str] = Counter()
    for visit in visits.values():
        ran_s[visit.job_id] += visit.run_seconds
    wrongs = [f"job {job.id} {wrong}" for job in jobs for wrong in wrongs_of(client, job, ran_s)]

    audit, balance, cost = server.client("admin").admin.audit(), client.balance(), sum(j.cost for j in jobs)
    paid_out = server.client("provider").earnings().total + audit.books["fees"] + audit.books["rounding"]
    if (balance.available, balance.held, paid_out) != (FUNDS - cost, 0, cost):
        wrongs.append(f"the jobs cost {cost}, but {paid_out} was paid out and the balance is {balance}")
    endings = Counter(attempt.reason for job in jobs for attempt in job.attempts)
    print(
        f"{len(acknowledged)} jobs acknowledged, {len(jobs)} made, {cost} charged; attempts: {dict(endings)}"
    )
    return wrongs + audit.violations


def soak(folder: Path, jobs: int, seconds: float, seed: int) -> list[str]:
    with running_server(folder, {"RVP_INCREMENT": "second"}) as server, ExitStack() as stack:
        archive = TestImage([busybox_layer()]).write_docker_archive(folder / "busybox.tar")
        server.add_user("renter", funds=FUNDS).push_image("busybox", archive)
        server.add_user("provider", ["provider"])
        agents = [
            stack.enter_context(joined_agent(server, folder / f"agent{number}", run_flags=[f"--tier={tier}"]))
            for number, tier in enumerate(["gvisor", "container"] * (AGENTS // 2))
        ]
        with ThreadPoolExecutor(1) as renter:
            submitting = renter.submit(submit_all, server.client(), jobs, seconds)
            print("faults:", dict(wreak_havoc(server, agents, random.Random(seed), seconds)), flush=True)
            acknowledged = submitting.result()
        client, deadline = server.client(), time.monotonic() + DRAIN_S
        for job in list(client.jobs()):
            client.job(job.id).wait(max(deadline - time.monotonic(), 1))
        until(lambda: not list(folder.glob("agent*/attempts/*.json")), "the agents to clear up")
        missing = [f"only {len(acknowledged)} jobs were taken"] if len(acknowledged) < jobs else []
        return missing + verdict(server, agents, acknowledged)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exits with 1, and keeps its folder, if anything is wrong.")
    parser.add_argument("--jobs", type=int, default=1000, choices=range(1, 10_001), metavar="N")
    parser.add_argument("--minutes", type=int, default=10, choices=range(1, 601), metavar="N")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    asked = parser.parse_args()
    work = Path(tempfile.mkdtemp(prefix="rvp-soak-"))
    print(f"seed {asked.seed}, in {work}", flush=True)
    found = soak(work, asked.jobs, 60 * asked.minutes, asked.seed)
    print(*found or ["None lost, none billed twice."], sep="\n")
    if not found:
        shutil.rmtree(work)
    sys.exit(1 if found else 0)
