"""For `-n`: the tasks that no host or pool could run, as far as that is known with no login."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from pwflow.cli.output import say
from pwflow.cluster.choice import cluster_for
from pwflow.cluster.registry import HostRegistry, prospect_of
from pwflow.cluster.spec import Cluster
from pwflow.config.settings import Settings
from pwflow.config.units import count
from pwflow.errors import PwflowError
from pwflow.frontends.makefile import REQUESTS
from pwflow.model.paths import show_name
from pwflow.model.resources import Request
from pwflow.remote.machine import usable_cores, usable_gpus, usable_memory
from pwflow.scheduler import messages as m
from pwflow.scheduler.messages import policy_of
from pwflow.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from pwflow.frontends.makefile.session import MakeBuild


def warn_of_unmet(asking: Mapping[Request, list[str]], settings: Settings, cluster: Cluster | None = None) -> None:
    """`asking` has the tasks' names. Each cause gets a line, in the words with which a run would fail those tasks."""
    try:
        scheduler = _scheduler(cluster or cluster_for(settings), settings, any(request.gpus for request in asking))
    except PwflowError as error:
        say(f"warning: a run would stop, since {error}")
        return
    unfit: dict[str, list[str]] = {}
    for request, alike in asking.items():
        if cause := scheduler.why_unfit(request):
            unfit.setdefault(cause, []).extend(alike)
    for cause, (first, *others) in unfit.items():
        more = f" and {count(len(others), 'other task')}" if others else ""
        say(f"warning: {show_name(first)}{more} would fail: {cause}")


@contextmanager
def checking_makes(cluster: Cluster, settings: Settings) -> Iterator[None]:
    """Afterwards, warns once for the make that runs inside and for all that are nested in it."""
    from tempfile import NamedTemporaryFile

    from pwflow.frontends.makefile.properties import properties_from

    asking: dict[Request, list[str]] = {}
    with NamedTemporaryFile(prefix="pwflow-requests-") as notes:
        os.environ[REQUESTS] = notes.name
        try:
            yield
        finally:
            del os.environ[REQUESTS]
        for path, words in map(json.loads, notes):
            asking.setdefault(properties_from(words).request, []).append(os.path.relpath(path))
    warn_of_unmet(asking, settings, cluster)


def make_and_note(build: MakeBuild) -> int:
    """Prints the recipes as -n does, and notes for `checking_makes` what they ask for."""
    from pwflow.frontends.makefile.text import to_system

    jobs = build.remaker.asking = []
    try:
        return build.make_goals()
    finally:  # what is missing further on may be something that these recipes would have made
        with suppress(OSError), open(os.open(os.environ[REQUESTS], os.O_WRONLY | os.O_APPEND), "wb", 0) as notes:
            for job in jobs:
                if job.properties and job.commands:
                    note = os.path.abspath(to_system(job.target.name)), job.properties.words
                    notes.write(json.dumps(note).encode() + b"\n")


def _scheduler(cluster: Cluster, settings: Settings, counts_gpus: bool) -> Scheduler:
    """One that knows this machine's size, and what is declared of the other hosts."""
    registry = HostRegistry(cluster, lambda event: None, lambda event: None)
    shapes = registry.shapes
    for index, spec in enumerate(registry.specs):
        if spec.is_local:
            gpus = len(usable_gpus()) if counts_gpus and spec.gpus is None else spec.gpus
            cores, mem = spec.cores or usable_cores(), spec.mem or usable_memory()
            shapes[index] = shapes[index]._replace(cores=cores, mem=mem, gpus=gpus)
    scheduler = Scheduler(shapes, policy_of(settings))
    for pool in cluster.pools:  # a pool may start hosts for whichever image a task has
        scheduler.handle(m.Expect(prospect_of(pool, 0)._replace(images=None)))
    if settings.listen:
        scheduler.handle(m.Expect(m.Prospect("joiners", is_open=True)))
    return scheduler
