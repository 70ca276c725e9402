"""What `--check-hosts` prints."""

from __future__ import annotations

from pwflow.master.probe import Finding
from pwflow.units import count, show_size

_HEADINGS = ("host", "reach", "python", "cores", "mem", "gpus", "clock", "working folder")


def hosts_table(findings: list[Finding]) -> str:
    rows = [_HEADINGS, *map(_row, findings)]
    widths = [max(len(row[column]) for row in rows if column < len(row) - 1) for column in range(len(_HEADINGS) - 1)]
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows]
    usable = [finding for finding in findings if finding.problem is None]
    cores = count(sum(finding.cores for finding in usable), "core")
    return "\n".join([*lines, f"{len(usable)} of {count(len(findings), 'host')} usable, with {cores}"])


def _row(finding: Finding) -> tuple[str, ...]:
    spec = finding.spec
    if finding.problem:
        return spec.name, "FAILED: " + finding.problem
    return (
        spec.name,
        f"ok in {finding.seconds:.1f}s" + (f" via {spec.branch}" if spec.branch else ""),
        finding.python,
        str(finding.cores) + f" (has {finding.found_cores})" * (finding.cores != finding.found_cores),
        show_size(finding.mem),
        str(finding.gpus),
        f"{round(finding.clock_offset, 1) + 0.0:+.1f}s",
        finding.workdir + " (NOT shared with the master)" * (not finding.shared),
    )
