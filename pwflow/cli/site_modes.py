"""The modes that need no workflow, since they act on a site's hosts, result cache or archive."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pwflow.cli.arguments import UserRequest
from pwflow.cli.output import say
from pwflow.cluster.choice import cluster_for
from pwflow.config.settings import Settings
from pwflow.config.units import count, parse_size, show_size
from pwflow.errors import PwflowError

if TYPE_CHECKING:
    from pwflow.cluster.probe import HostFinding

_HEADINGS = ("host", "reach", "python", "cores", "mem", "gpus", "clock", "working folder")


def perform(request: UserRequest, settings: Settings) -> int:
    if request.mode == "cache_trim":
        return _trim_cache(request, settings)
    if request.mode == "archive_pending":
        from pwflow.views.archive import archive_pending

        return 0 if archive_pending(settings, say) else 2
    if request.mode == "check_hosts":
        return _check_hosts(settings)
    if request.mode == "clear_mounts":
        from pwflow.cluster.probe import clear_mounts

        lines, is_clear = clear_mounts(settings)
        print(*lines, sep="\n")
        return 0 if is_clear else 2
    if request.mode == "join":
        from pwflow.cluster.launchers.joiner import join

        if "hosts" in request.flags:
            raise PwflowError("--join adds this machine alone, so -j can only give its number of cores")
        # `jobs` in the project's pwflow.yml is meant for the master's machine.
        join(request.subject, settings if "jobs" in request.flags else settings._replace(jobs=None), say)
    else:
        from pwflow.cluster.provisioning import ask_to_drain

        ask_to_drain(request.subject, settings.connect_timeout, say)
    return 0


def _check_hosts(settings: Settings) -> int:
    from pwflow.cluster.probe import probe, try_pool

    cluster = cluster_for(settings)
    if cluster.origin:
        print(cluster.origin)
    findings, remarks = probe(cluster, settings)
    if findings:
        print(_hosts_table(findings), flush=True)
    for remark in remarks:
        say(remark)
    trials = [try_pool(pool) for pool in (*cluster.pools, cluster.service) if pool]
    for trial in trials:
        print(trial.line)
    if settings.listen:
        print("workers that join are checked when they come")
    return 2 if any(finding.problem for finding in findings) or not all(trial.is_usable for trial in trials) else 0


def _hosts_table(findings: list[HostFinding]) -> str:
    rows = [_HEADINGS, *map(_row, findings)]
    widths = [max(len(row[column]) for row in rows if column < len(row) - 1) for column in range(len(_HEADINGS) - 1)]
    lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in rows]
    usable = [finding for finding in findings if finding.problem is None]
    cores = count(sum(finding.cores for finding in usable), "core")
    return "\n".join([*lines, f"{len(usable)} of {count(len(findings), 'host')} usable, with {cores}"])


def _row(finding: HostFinding) -> tuple[str, ...]:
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


def _trim_cache(request: UserRequest, settings: Settings) -> int:
    from pwflow.data.result_cache import ResultCache

    try:
        size = parse_size(request.subject)
    except ValueError as error:
        raise PwflowError(f"--cache-trim: {error}") from None
    if not settings.cache:
        raise PwflowError("--cache-trim: no cache is set; name it with --cache, or with 'cache' in pwflow.yml")
    cache = ResultCache(settings.cache)
    try:
        dropped, kept, problem = cache.trim(size, request.dry)
    except OSError as error:
        raise PwflowError(f"cannot trim the cache {cache.name}: {error.strerror or error}") from None
    verb, total = "would drop" if request.dry else "dropped", len(dropped) + len(kept)
    say(f"{verb} {len(dropped):,} of {total:,} entries ({show_size(sum(dropped))}), leaving {show_size(sum(kept))}")
    if problem and sum(kept) > size:
        raise PwflowError(f"the rest of {cache.name} is not this user's to drop: {problem.strerror or problem}")
    return 0
