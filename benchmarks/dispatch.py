"""The cost of one dispatch in the scheduler alone, and how it grows with the ready tasks and with the hosts.

python -m benchmarks.dispatch [--repeats N] [CASE ...]

A dispatch is one turn of a steady run: an attempt ends, a new task is planned, checked and queued, and one is placed.
"""

import gc
import statistics
import time
from collections import deque
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from benchmarks.measure import read_options
from pwflow.model.frontend import RuleSpec, TaskSpec
from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import READY
from pwflow.scheduler.messages import Policy
from pwflow.scheduler.scheduler import Scheduler

GB = 1 << 30
DISPATCHES = 2000
_CORES, _MEM = 8, 64 * GB
_RULES = [RuleSpec(("", 0), None, priority=priority) for priority in (0, 1)]

Asks = Callable[[Random], Request]


class Case(NamedTuple):
    title: str
    waiting: Asks
    moving: Asks | None = None
    """If given, half of each host is taken for good, and such tasks run one at a time, ahead of those that wait."""
    policy: Policy = Policy()
    has_inputs: bool = False
    """Each task's inputs lie on two of the hosts."""


def _one_core(_: Random) -> Request:
    return Request()


def _wide(random: Random) -> Request:
    return Request(cores=random.randint(5, _CORES) * CORE)


def _computed_mem(low: float, high: float) -> Asks:
    return lambda random: Request(mem=int(low * GB * (high / low) ** random.random()))


CASES = {
    "wide": Case("too wide for any free slot", _wide, _one_core),
    "wide-mem": Case("computed mem, too large for any free slot", _computed_mem(33, 64), _computed_mem(0.1, 8)),
    "mem": Case("computed mem from 0.1 to 64 GB, hosts full", _computed_mem(0.1, 64)),
    "plain": Case("one core each, hosts full", _one_core),
    "hrf": Case("the same under lifo-hrf", _one_core, policy=Policy("lifo-hrf")),
    "limit": Case("held by a named limit", lambda _: Request(uses=(("x", 1),)), policy=Policy(limits=(("x", 2),))),
    "near": Case("inputs on two hosts each", _one_core, has_inputs=True),
    "no-steal": Case("the same under --no-steal", _one_core, policy=Policy(steal=False), has_inputs=True),
    "pinned": Case("too wide, beside tasks for one host", _wide, lambda _: Request(allow=("node0",))),
}


class Bench:
    def __init__(self, case: Case, ready: int, hosts: int) -> None:
        self._case = case
        self._random = Random(0)
        self._scheduler = Scheduler([m.HostShape(f"node{number}") for number in range(hosts)], case.policy)
        self._running: deque[m.Start] = deque()
        self._planned = 0
        if case.moving:
            self._plan(lambda _: Request(cores=_CORES // 2 * CORE, mem=_MEM // 2 + 1), hosts)
            self._running.clear()
            self._plan(case.moving, 1, priority=1)
        while (missing := ready - self._scheduler.graph.count[READY]) > 0:
            self._plan(case.waiting, missing)

    def _plan(self, asks: Asks, number: int, priority: int = 0) -> None:
        first, rule = self._planned, _RULES[priority]
        ids, requests = range(first, first + number), [asks(self._random) for _ in range(number)]
        self._planned += number
        events: deque[m.Event] = deque([m.Planned([TaskSpec(each, "task", rule) for each in ids], ids)])
        while events:
            for action in self._scheduler.handle(events.popleft()):
                if type(action) is m.Check:
                    events.append(m.MustRun(action.task.id, requests[action.task.id - first], near=self._near()))
                elif type(action) is m.Connect:
                    events.append(m.HostUp(action.host, _CORES, _MEM, []))
        self._running += (action.start for action in self._scheduler.handle(m.Tick(0.0)) if type(action) is m.Began)

    def _near(self) -> tuple[tuple[int, int], ...]:
        if not self._case.has_inputs:
            return ()
        hosts = len(self._scheduler.hosts.by_id)
        first = self._random.randrange(hosts)
        return (first, 100), ((first + 1) % hosts, 60)

    def measure(self) -> float:
        """Microseconds of CPU time for each dispatch."""
        case = self._case
        began = time.process_time()
        for _ in range(DISPATCHES):
            self._scheduler.handle(m.Ended(self._running.popleft().id, "ok", 1.0))
            self._plan(case.moving or case.waiting, 1, priority=bool(case.moving))
        return (time.process_time() - began) / DISPATCHES * 1e6


def cost(case: Case, ready: int, hosts: int, repeats: int) -> float:
    gc.collect()
    bench = Bench(case, ready, hosts)
    return statistics.median(bench.measure() for _ in range(repeats))


def main() -> None:
    options = read_options(__doc__, CASES, repeats=3)
    gc.disable()  # its passes over all tasks would land on whichever dispatch happens to set them off
    print(f"{'microseconds a dispatch':44}{'100 ready':>10}{'100,000':>10}{'ratio':>7}{'1,000 hosts':>13}{'ratio':>7}")
    for name in options.cases:
        case = CASES[name]
        few, many, spread = (cost(case, *size, options.repeats) for size in ((100, 4), (100_000, 4), (100_000, 1000)))
        print(f"{case.title:44}{few:10.1f}{many:10.1f}{many / few:7.2f}{spread:13.1f}{spread / many:7.2f}", flush=True)


if __name__ == "__main__":
    main()
