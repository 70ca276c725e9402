"""`--simulate`: reads its options, and compares or trains."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Mapping
from itertools import groupby, product
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pwflow.cli.arguments import UserRequest
from pwflow.cli.output import ending_of, save, say
from pwflow.cluster.spec import HostSpec
from pwflow.config.copy_table import show_table
from pwflow.config.settings import Settings, words
from pwflow.config.units import count, parse_size
from pwflow.errors import PwflowError
from pwflow.simulate import comparison, simulator
from pwflow.simulate.comparison import Case, compare
from pwflow.simulate.workload import PastRun, Workload, parts_of, read_trace, read_workflow
from pwflow.state.runs import choose_run

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
    from pwflow.frontends.workflowfile.preview import Preview

T = TypeVar("T")
_SEEDS = range(1, 21)


def simulate(request: UserRequest, settings: Settings, workflow: tuple[LoadedWorkflow, Preview] | None) -> int:
    options = _Options(request.simulation)
    plot, table = options.last("plot", str, ""), options.last("train", str, "")
    for path, endings, flag in ((plot, (".html", ".htm"), "--plot"), (table, (".yml", ".yaml"), "--train")):
        if path:
            ending_of(path, endings, flag)
    if table and (plot or request.as_json):
        raise PwflowError("--train compares nothing, so it goes with neither --plot nor --json")
    workload = _workload(request, options, workflow)
    actions = sum(task.seconds > 0 for task in workload.tasks)
    if not actions:
        raise PwflowError(f"{workload.origin} has no task that takes any time")
    cases, seeds = _cases(options, settings, workload), options.last("seeds", simulator.read_seeds, _SEEDS)
    gc.freeze()
    gc.enable()
    if table:
        from pwflow.simulate.training import train

        _check_copies_could_pay(workload, cases)
        learned = show_table(train(workload, [case.scenario for case in cases], len(seeds)))
        save(table, learned)
        print(learned, end="")
        return 0
    seeds = seeds if cases[0].scenario.is_random else seeds[:1]
    title = f"{count(actions, 'task')} of {workload.origin}" + f", {len(seeds):,} seeds" * (len(seeds) > 1)
    if not settings.silent:
        say("simulating " + title)
    findings = compare(workload, cases, seeds)
    print(comparison.to_json(findings, seeds) if request.as_json else comparison.to_table(findings))
    if plot:
        save(plot, comparison.to_page(findings, title))
    return 0


def _check_copies_could_pay(workload: Workload, cases: list[Case]) -> None:
    """Refuses to train where the table would hold only noise."""
    if not any(task.may_copy and task.seconds for task in workload.tasks):
        raise PwflowError("no task is atomic, so none would be copied and there is nothing to learn")
    if all(len(case.scenario.hosts) < 2 for case in cases):
        raise PwflowError("a copy needs a second host, so there is nothing to learn; give --cluster 8x16 or the like")
    if cases[0].scenario.slowdown == simulator.Slowdown() and not cases[0].scenario.failure_rate:
        raise PwflowError("no attempt would be slow, so there is nothing to learn; give --slowdown or --failure-rate")


class _Options(NamedTuple):
    """The simulation's options, each read by a function whose ValueError becomes a message that names the option."""

    given: Mapping[str, list[str]]

    def last(self, name: str, read: Callable[[str], T], default: T) -> T:
        return self._read(name, read, self.given[name][-1]) if name in self.given else default

    def each(self, name: str, read: Callable[[str], T]) -> dict[str, T]:
        return {text: self._read(name, read, text) for text in words(self.given.get(name, []))}

    def _read(self, name: str, read: Callable[[str], T], text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise PwflowError(f"--{name.replace('_', '-')}: {error}") from None


def _workload(request: UserRequest, options: _Options, workflow: tuple[LoadedWorkflow, Preview] | None) -> Workload:
    if workflow:
        return read_workflow(*workflow, lambda text: say("warning: " + text))
    if request.targets or request.params or (request.run is not None and "from_trace" in request.simulation):
        raise PwflowError("--simulate takes one of: targets of the workflow, --run, and --from-trace")
    if request.run is None:
        return read_trace(options.last("from_trace", str, ""))
    return PastRun(choose_run(request.run)).workload()


def _cases(options: _Options, settings: Settings, workload: Workload) -> list[Case]:
    clusters = options.each("cluster", simulator.read_cluster) or {_shape(workload.hosts): workload.hosts}
    if not all(clusters.values()):
        raise PwflowError("it is not known how many cores the hosts have; give --cluster, as in --cluster 8x16")
    own = settings.queue + f"+{settings.speculate}" * bool(settings.speculate)
    policies = options.each("policy", lambda text: simulator.read_policy(text, settings))
    loads = options.each("arrivals", lambda text: simulator.read_number(text, 0.001, 10))
    if loads and len(parts_of(workload.tasks)) < 2:
        raise PwflowError(f"--arrivals needs parts that are independent, and all tasks of {workload.origin} are joined")
    common = simulator.Scenario(
        (),
        bandwidth=options.last("bandwidth", _bandwidth, math.inf),
        failure_rate=options.last("failure_rate", lambda text: simulator.read_number(text, 0, 0.9), 0.0),
        slowdown=options.last("slowdown", simulator.read_slowdown, simulator.Slowdown()),
        partition=settings.partition and settings.affinity,
    )
    policies = policies or {own: simulator.read_policy("", settings)}
    return [
        Case(cluster, policy, common._replace(hosts=clusters[cluster], policy=policies[policy], load=load))
        for cluster, load, policy in product(clusters, [*loads.values()] if loads else [None], policies)
    ]


def _bandwidth(text: str) -> float:
    if size := parse_size(text.removesuffix("/s")):
        return size
    raise ValueError("it must be more than 0")


def _shape(hosts: tuple[HostSpec, ...]) -> str:
    return "+".join(f"{len(list(alike))}x{cores}" for cores, alike in groupby(sorted(h.cores or 0 for h in hosts)))
