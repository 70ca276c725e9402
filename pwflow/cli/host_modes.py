"""What the command does with hosts and without a workflow: `--check-hosts`, `--join` and `--drain`."""

from __future__ import annotations

from pwflow.cli.arguments import UserRequest
from pwflow.cli.saying import say
from pwflow.errors import PwflowError
from pwflow.hosts.choice import cluster_for
from pwflow.settings import Settings


def perform(request: UserRequest, settings: Settings) -> int:
    if request.mode == "check_hosts":
        return _check_hosts(settings)
    if request.mode == "join":
        from pwflow.hosts.joining.joiner import join

        if "hosts" in request.flags:
            raise PwflowError("--join adds this machine alone, so -j can only give its number of cores")
        # The project's pwflow.yml speaks of the master's cores.
        join(request.subject, settings if "jobs" in request.flags else settings._replace(jobs=None), say)
    else:
        from pwflow.master.supply.drains import ask_to_drain

        ask_to_drain(request.subject, settings.connect_timeout, say)
    return 0


def _check_hosts(settings: Settings) -> int:
    from pwflow.hosts.batch.trial import try_pool
    from pwflow.master.probe import probe
    from pwflow.views.hosts_table import hosts_table

    cluster = cluster_for(settings)
    if cluster.origin:
        print(cluster.origin)
    findings = probe(cluster, settings) if cluster.hosts else []
    if findings:
        print(hosts_table(findings))
    trials = [try_pool(pool) for pool in cluster.pools]
    for trial in trials:
        print(trial.line)
    if settings.listen:
        print("workers that join are checked when they come")
    return 2 if any(finding.problem for finding in findings) or not all(trial.is_usable for trial in trials) else 0
