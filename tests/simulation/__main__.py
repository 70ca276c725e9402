"""python -m tests.simulation --seeds 100000"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.history import History, replay, simulate
from tests.simulation.sharing import SharedHistory

_BATCH = 100
_FAILURES_SHOWN = 5
_VALIDATE_EVERY = 10


def run_batch(validate_every: int, kind: type[History], seeds: range) -> tuple[Counter[str], list[str], float]:
    reached: Counter[str] = Counter()
    failures = []
    began = time.process_time()
    for seed in seeds:
        try:
            reached.update(list(simulate(seed, validate_every, kind)))
        except AssertionError as error:
            failures.append(str(error))
        gc.collect(0)
    gc.collect()
    return reached, failures, time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Simulate runs with faults.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many (default 1000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default 0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    parser.add_argument("--thorough", action="store_true", help="check the invariants after each event, not each tenth")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that happens under one seed")
    parser.add_argument("--sharing", action="store_true", help="rival runs, and masters that are killed and taken over")
    options = parser.parse_args()
    kind = SharedHistory if options.sharing else History
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.replay is not None:
        log, failure = replay(options.replay, kind=kind)
        print(*log, failure or "passed", sep="\n")
        return bool(failure)
    seeds = range(options.first, options.first + options.seeds)
    reached: Counter[str] = Counter()
    failed, busy, began = 0, 0.0, time.monotonic()
    gc.freeze()
    gc.disable()  # one collection after each seed costs least
    # From Python 3.14 the default does not fork, and its processes cannot import a package's __main__.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
        for counts, failures, seconds in pool.map(
            partial(run_batch, 1 if options.thorough else _VALIDATE_EVERY, kind), batches
        ):
            reached += counts
            busy += seconds
            for failure in failures:
                failed += 1
                print(failure if failed <= _FAILURES_SHOWN else failure.splitlines()[0], flush=True)
    print("seeds that reached each path:", *(f"{reached[path]:9,}  {path}" for path in sorted(reached)), sep="\n")
    elapsed = time.monotonic() - began
    print(f"{len(seeds):,} seeds, {failed} failed, in {elapsed:.0f} s; {busy / len(seeds) * 1e3:.1f} ms of CPU a seed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
