"""A comparison as a table, as JSON and as a page of plots."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape

from pwflow.simulate.comparison import Finding
from pwflow.units import show_duration

_BAR = 12
_HEADINGS = ("cluster", "load", "policy", "makespan", "+-", "/bound", "use", "slowdown", "+-", "")
_WORDS = 3


def _load(finding: Finding) -> str:
    return f"{finding.case.scenario.load:g}" if finding.case.scenario.load else ""


def _figure_that_counts(findings: Sequence[Finding]) -> str:
    """With arrivals, the makespan is mostly the time until the last of them."""
    return "slowdown" if findings[0].case.scenario.load else "makespan"


def to_table(findings: Sequence[Finding]) -> str:
    """The bars are of the makespan, or with arrivals of the mean slowdown."""
    values = [getattr(finding.mean, _figure_that_counts(findings)) for finding in findings]
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for finding, value in zip(findings, values, strict=True):
        mean = finding.mean
        rows.append(
            (
                finding.case.cluster,
                _load(finding),
                finding.case.policy,
                _seconds(mean.makespan),
                _seconds(finding.spread("makespan")) if finding.outcomes[1:] else "",
                f"{finding.ratio:.2f}",
                f"{mean.use:.0%}",
                *(f"{number:,.{2 if number < 100 else 0}f}" for number in (mean.slowdown, mean.slowdown_deviation)),
                "#" * max(1, round(_BAR * value / max(values))),
            )
        )
    columns = [
        [(str.rjust if _WORDS <= n < len(_HEADINGS) - 1 else str.ljust)(cell, max(map(len, cells))) for cell in cells]
        for n, cells in enumerate(zip(*rows, strict=True))
        if any(cells[1:])
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}s" if seconds < 100 else show_duration(seconds)


def to_json(findings: Sequence[Finding], seeds: range) -> str:
    return json.dumps(
        [
            {
                "cluster": finding.case.cluster,
                "cores": finding.case.scenario.cores,
                "load": finding.case.scenario.load,
                "policy": finding.case.policy,
                **finding.mean._asdict(),
                "ratio": finding.ratio,
                "seeds": [{"seed": seed, **one._asdict()} for seed, one in zip(seeds, finding.outcomes, strict=True)],
            }
            for finding in findings
        ]
    )


def to_page(findings: Sequence[Finding], title: str) -> str:
    """One file that works offline. Each policy has a line over the clusters or loads, with the spread of its seeds."""
    from plotly.colors import qualitative
    from plotly.graph_objects import Scatter
    from plotly.subplots import make_subplots

    panels = {"makespan": "Makespan, seconds", "use": "Share of cores in use", "slowdown": "Mean slowdown of tasks"}
    figure = make_subplots(cols=len(panels), subplot_titles=list(panels.values()))
    for number, policy in enumerate(dict.fromkeys(finding.case.policy for finding in findings)):
        own = [finding for finding in findings if finding.case.policy == policy]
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
