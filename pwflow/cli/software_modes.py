"""`--build-software` and `--clean-software`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.paths import key_of, show_name
from pwflow.hosts.choice import cluster_for
from pwflow.master.software.rounds import Round
from pwflow.remote.engines import file_of
from pwflow.settings import Settings
from pwflow.software.outfit import Outfit
from pwflow.store.folder import StateFolder
from pwflow.units import count
from pwflow.views.console import Console
from pwflow.views.failures import plain_text
from pwflow.views.progress import Progress
from pwflow.workflow.study import Study

Say = Callable[[str], object]


def build_software(study: Study, say: Say) -> int:
    parcels = {outfit.parcel["id"]: outfit.parcel for outfit in _outfits(study, say)}
    if not parcels:
        say("no task asks for software")
        return 0
    done = _go_round(study.settings, say, lambda round: round.build(list(parcels.values())))
    if not (done.has_failed or study.settings.silent):
        say(f"the software of {count(sum(task.has_action for task in study.plan.tasks), 'task')} is ready")
    return 2 if done.has_failed else 0


def _outfits(study: Study, say: Say) -> list[Outfit]:
    outfits, plan = study.recipes.outfits, study.plan
    found = [outfit for task in plan.tasks if task.has_action and (outfit := outfits.of(task))]
    if plan.open_gates:
        found += outfits.declared()
        say("tasks that a `later` has yet to declare may need more")
    ready = []
    for outfit in dict.fromkeys(found):
        path = file_of(outfit.container.image or "") if outfit.container else None
        if path and plan.producers.get(key_of(path, plan.root)):
            say(f"the image {show_name(path)} is left to the task that makes it")
        else:
            ready.append(outfit)
    return ready


def clean_software(study: Study, dry: bool, say: Say) -> int:
    try:
        keep = study.recipes.outfits.all_digests()
    except OSError as error:
        raise PwflowError(f"cannot read {error.filename}: {error.strerror}") from None
    done = _go_round(study.settings, say, lambda round: round.clean(keep, dry))
    for host, folder, name, user in done.unused.values():
        shown = show_name(f"{key_of(folder, study.plan.root)} ({name})") + f" on {host}" * (host != "localhost")
        if user:
            say(f"{shown} stays: {show_name(user)} has used it too")
        elif dry or not study.settings.silent:
            print("would remove" if dry else "removed", shown)
    return 2 if done.has_failed else 0


def _go_round(settings: Settings, say: Say, work: Callable[[Round], object]) -> Round:
    progress = Progress(Console(), settings.silent)

    def emit(event: str, **details: Any) -> None:
        progress.show({"event": event, **details})

    with StateFolder(settings.heartbeat, say) as folder:
        work(done := Round(cluster_for(settings), settings, folder, emit))
    for host, problem in dict.fromkeys(done.problems):
        say(f"{host}: " + plain_text(problem).replace("\n", "\n    "))
    return done
