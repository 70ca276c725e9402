"""`--build-software` and `--clean-software`, which act on every host and run no task."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.cli.output import say
from pwflow.cluster.choice import cluster_for
from pwflow.config.settings import Settings
from pwflow.config.units import count
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.model.paths import key_of, show_name
from pwflow.remote.software.engines import file_of
from pwflow.software.maintenance import SoftwareMaintenance
from pwflow.software.spec import SoftwareEnv
from pwflow.state.folder import StateFolder
from pwflow.views.console import Console
from pwflow.views.failures import plain_text
from pwflow.views.progress import Progress


def build_software(loaded: LoadedWorkflow) -> int:
    attachments = {software_env.attachment["id"]: software_env.attachment for software_env in _software_envs(loaded)}
    if not attachments:
        say("no task asks for software")
        return 0
    done = _on_every_host(loaded.settings, lambda hosts: hosts.build(list(attachments.values())))
    if not (done.has_failed or loaded.settings.silent):
        say(f"the software of {count(sum(task.has_action for task in loaded.plan.tasks), 'task')} is ready")
    return 2 if done.has_failed else 0


def _software_envs(loaded: LoadedWorkflow) -> list[SoftwareEnv]:
    software_envs, plan = loaded.recipes.software_envs, loaded.plan
    found = [software_env for task in plan.tasks if task.has_action and (software_env := software_envs.of(task))]
    if plan.unexpanded:
        found += software_envs.declared()
        say("tasks that a `later` has yet to declare may need more")
    ready = []
    for software_env in dict.fromkeys(found):
        path = file_of(software_env.container.image or "") if software_env.container else None
        if path and plan.producers.get(key_of(path, plan.root)):
            say(f"the image {show_name(path)} is left to the task that makes it")
        else:
            ready.append(software_env)
    return ready


def clean_software(loaded: LoadedWorkflow, dry: bool) -> int:
    try:
        keep = loaded.recipes.software_envs.all_digests()
    except OSError as error:
        raise PwflowError(f"cannot read {error.filename}: {error.strerror}") from None
    done = _on_every_host(loaded.settings, lambda hosts: hosts.clean(keep, dry))
    for host, folder, name, user in done.unused.values():
        shown = show_name(f"{key_of(folder, loaded.plan.root)} ({name})") + f" on {host}" * (host != "localhost")
        if user:
            say(f"{shown} stays: {show_name(user)} has used it too")
        elif dry or not loaded.settings.silent:
            print("would remove" if dry else "removed", shown)
    return 2 if done.has_failed else 0


def _on_every_host(settings: Settings, work: Callable[[SoftwareMaintenance], object]) -> SoftwareMaintenance:
    progress = Progress(Console(), settings.silent)
    with StateFolder(settings.heartbeat, say) as folder:
        work(done := SoftwareMaintenance(cluster_for(settings), settings, folder, progress.show))
    for host, problem in dict.fromkeys(done.problems):
        say(f"{host}: " + plain_text(problem).replace("\n", "\n    "))
    return done
