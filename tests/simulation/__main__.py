"""Runs many seeds, or replays one."""

import argparse
import sys
from collections import Counter

from tests.simulation.seeds import SeedFailedError, simulate
from tests.simulation.timeline import HOUR


def _count(text):
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 18 digits")
    return int(text)


def _replay(seed, subject):
    world = simulate(seed)
    if subject and subject not in {line.subject for line in world.time.story}:
        sys.exit(f"seed {seed} has no {subject!r}; name a job or a PC, such as job_0 or pc_0")
    print(*(world.story_of(subject) if subject else world.time.story), sep="\n")
    print(f"Seed {seed} passed: {world.time.steps} steps, trace {world.time.trace.hexdigest()[:16]}")


def _survey(seeds):
    seen, steps, simulated_ms, failed = Counter(), 0, 0, []
    for seed in seeds:
        try:
            time = simulate(seed).time
        except SeedFailedError as failure:
            print(failure, flush=True)
            failed.append(seed)
        else:
            seen, steps, simulated_ms = seen + time.seen, steps + time.steps, simulated_ms + time.now_ms
    print(*(f"{count:9}  {kind}" for kind, count in sorted(seen.items())), sep="\n")
    print(
        f"{len(seeds) - len(failed)} seeds passed: {steps} steps, {simulated_ms / HOUR:.0f} simulated hours"
    )
    if failed:
        sys.exit(f"{len(failed)} failed: {' '.join(map(str, failed))}")


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument(
        "--seeds", type=_count, default=100, metavar="N", help="how many to run (default 100)"
    )
    parser.add_argument("--first", type=_count, default=0, metavar="SEED", help="where to begin (default 0)")
    parser.add_argument("--seed", type=_count, help="replay this one and print its story")
    parser.add_argument("--about", metavar="ID", help="with --seed: only what concerns this job or PC")
    options = parser.parse_args()
    if options.seed is not None:
        try:
            _replay(options.seed, options.about)
        except SeedFailedError as failure:
            sys.exit(str(failure))
    elif options.about or not options.seeds:
        parser.error("--about needs --seed" if options.about else "--seeds must be 1 or more")
    else:
        _survey(range(options.first, options.first + options.seeds))


if __name__ == "__main__":
    main()
