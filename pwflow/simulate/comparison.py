"""Compares scenarios: simulates each under each seed, on all cores, and shows the results as a table, JSON or plots."""

from __future__ import annotations

import json
import multiprocessing
import os
import signal
from collections.abc import Sequence
from html import escape
from itertools import cycle, product
from multiprocessing.connection import Connection
from statistics import fmean, stdev
from typing import NamedTuple

from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.remote.machine import is_nested, usable_cores
from pwflow.simulate.simulator import Metrics, Scenario, Simulator
from pwflow.simulate.workload import Workload

_BAR = 12
_HEADINGS = ("cluster", "load", "policy", "makespan", "+-", "/bound", "use", "slowdown", "+-", "")
_TEXT_COLUMNS = 3


class Case(NamedTuple):
    """A scenario, with its cluster and policy as the user named them."""

    cluster: str
    policy: str
    scenario: Scenario


class CaseResult(NamedTuple):
    case: Case
    outcomes: list[Metrics]

    @property
    def mean(self) -> Metrics:
        return Metrics(*map(fmean, zip(*self.outcomes, strict=True)))

    @property
    def ratio(self) -> float:
        return fmean(outcome.makespan / outcome.bound for outcome in self.outcomes)

    def spread(self, field: str) -> float:
        """The standard deviation between seeds."""
        return stdev(float(getattr(outcome, field)) for outcome in self.outcomes) if self.outcomes[1:] else 0.0


def compare(workload: Workload, cases: Sequence[Case], seeds: range) -> list[CaseResult]:
    jobs = list(product(cases, seeds))
    processes = min(len(jobs), int(os.environ["PWFLOW_CORES"]) if is_nested() else usable_cores())
    outcomes = _in_parallel(workload, jobs, processes) if processes > 1 else [_simulate(workload, *job) for job in jobs]
    return [CaseResult(case, outcomes[n * len(seeds) : (n + 1) * len(seeds)]) for n, case in enumerate(cases)]


def _simulate(workload: Workload, case: Case, seed: int) -> Metrics:
    try:
        return Simulator(workload, case.scenario, seed).run()
    except PwflowError as error:
        raise PwflowError(f"{case.cluster}: {error}") from None


def _in_parallel(workload: Workload, jobs: list[tuple[Case, int]], processes: int) -> list[Metrics]:
    """The processes are forked, since a workload need not pickle. A Pool would hang if one of them were killed."""
    context = multiprocessing.get_context("fork")
    children, readers = [], []
    try:
        for first in range(processes):
            reader, writer = context.Pipe(duplex=False)
            readers.append(reader)
            child = context.Process(target=_serve, args=(workload, jobs[first::processes], readers, writer))
            child.start()
            children.append(child)
            writer.close()
        return [_receive(reader) for _, reader in zip(jobs, cycle(readers))]
    finally:
        for child in children:
            child.kill()
            child.join()


def _serve(workload: Workload, jobs: list[tuple[Case, int]], readers: list[Connection], writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or a broken pipe does, if the parent was killed
    for reader in readers:
        reader.close()
    try:
        for job in jobs:
            writer.send(_simulate(workload, *job))
    except PwflowError as error:
        writer.send(str(error))


def _receive(reader: Connection) -> Metrics:
    try:
        answer: Metrics | str = reader.recv()
    except EOFError:
        answer = "a process of the simulation has died; if that was for lack of memory, allow fewer cores with taskset"
    if isinstance(answer, str):
        raise PwflowError(answer)
    return answer


def _load(result: CaseResult) -> str:
    return f"{result.case.scenario.load:g}" if result.case.scenario.load else ""


def to_table(results: Sequence[CaseResult]) -> str:
    """The bars are of the makespan. With arrivals that is mostly the time until the last, so they show the slowdown."""
    values = [result.mean.slowdown if result.case.scenario.load else result.mean.makespan for result in results]
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for result, value in zip(results, values, strict=True):
        mean = result.mean
        case = result.case.cluster, _load(result), result.case.policy
        makespan = _seconds(mean.makespan), _seconds(result.spread("makespan")) if result.outcomes[1:] else ""
        slowdown = (f"{number:,.{2 if number < 100 else 0}f}" for number in (mean.slowdown, mean.slowdown_deviation))
        bar = "#" * max(1, round(_BAR * value / max(values)))
        rows.append((*case, *makespan, f"{result.ratio:.2f}", f"{mean.use:.0%}", *slowdown, bar))
    columns = []
    for number, cells in enumerate(zip(*rows, strict=True)):
        if any(cells[1:]):
            align = str.rjust if _TEXT_COLUMNS <= number < len(_HEADINGS) - 1 else str.ljust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}s" if seconds < 100 else show_duration(seconds)


def to_json(results: Sequence[CaseResult], seeds: range) -> str:
    rows = [
        {
            "cluster": result.case.cluster,
            "cores": result.case.scenario.cores,
            "load": result.case.scenario.load,
            "policy": result.case.policy,
            **result.mean._asdict(),
            "ratio": result.ratio,
            "seeds": [{"seed": seed, **one._asdict()} for seed, one in zip(seeds, result.outcomes, strict=True)],
        }
        for result in results
    ]
    return json.dumps(rows)


def to_page(results: Sequence[CaseResult], title: str) -> str:
    """A page that works offline. Each policy has a line over the clusters or loads, with the spread of its seeds."""
    from plotly.colors import qualitative
    from plotly.graph_objects import Scatter
    from plotly.subplots import make_subplots

    panels = {"makespan": "Makespan, seconds", "use": "Share of cores in use", "slowdown": "Mean slowdown of tasks"}
    figure = make_subplots(cols=len(panels), subplot_titles=list(panels.values()))
    for number, policy in enumerate(dict.fromkeys(result.case.policy for result in results)):
        own = [result for result in results if result.case.policy == policy]
        for column, field in enumerate(panels, 1):
            line = Scatter(
                x=[escape(f"{each.case.cluster} at {_load(each)}".removesuffix(" at ")) for each in own],
                y=[getattr(each.mean, field) for each in own],
                error_y={"array": [each.spread(field) for each in own], "thickness": 1},
                name=escape(policy),
                legendgroup=policy,
                showlegend=column == 1,
                mode="lines+markers",
                line={"color": qualitative.D3[number % len(qualitative.D3)]},
            )
            figure.add_trace(line, row=1, col=column)
    figure.update_layout(title=escape(title), template="plotly_white").update_yaxes(rangemode="tozero")
    plots = figure.update_xaxes(type="category").to_html(full_html=False, div_id="plots", default_height="90vh")
    return f'<!doctype html>\n<!-- made by pwflow -->\n<meta charset="utf-8"><title>{escape(title)}</title>\n{plots}'
