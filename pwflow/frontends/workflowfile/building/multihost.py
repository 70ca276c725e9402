"""What only a run on several hosts needs of a Workflowfile's tasks. A host is no more than a name here.

That is where inputs were written, which new files a host has yet to see, which files travel under staged storage, and
each host's part in a multi-node task.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from pwflow.frontends.workflowfile.actions import Actions, Respell, TaskAction
from pwflow.frontends.workflowfile.commands.filling import filled_setup
from pwflow.frontends.workflowfile.freshness.side_files import side_files_of
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.lists import PerList
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.frontend import ExpectedFile, Read, ResourceGrant, StagedFile, TaskSpec
from pwflow.model.paths import folder_of, key_of
from pwflow.remote.files.outputs import OUTSIDE
from pwflow.remote.worker.member import FOLDER_PREFIX, HYDRA_HOSTS, OPEN_MPI_HOSTS
from pwflow.remote.worker.spawning import THREAD_COUNTS
from pwflow.state.records import Label

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, Command

_MASTER = ""
"""The master's machine, as `ResourceGrant.remote_host` has it."""
_MOST_RESULTS = 1000
_FOR_EVER = ["sleep", str(2**31 - 1)]
_MPIRUN = r"(?:\$\{\w+\}|[\w/.+$~-])*\bmpi(?:run|exec)(?:\.(?:mpich|hydra|openmpi))?(?=\s)"
_is_every_hosts_own = re.compile(r"/(dev/(?!shm/)|proc/|sys/)").match


class InputLocations:
    """A task's inputs as placement needs them: their sizes, and the hosts that wrote them in earlier runs."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self._writers: dict[Task, str | None] = {}
        self._long_lists: PerList[list[Read]] = PerList()

    def of(self, task: Task) -> list[Read]:
        each = self._long_lists.each(task.reads, self._describe)
        return each[0] if len(each) == 1 else list(chain.from_iterable(each))

    def _describe(self, keys: Sequence[str]) -> list[Read]:
        state, producers = self._loaded.stat_cache.state, self._loaded.plan.producers
        return [(key, state(key)[0], self._writer(key, producers.get(key))) for key in keys]

    def _writer(self, key: str, producer: Task | None) -> str | None:
        if producer is None or (producer in self._loaded.freshness.remade and key in producer.makes):
            return None  # the master knows who wrote it
        if producer not in self._writers:
            record = self._loaded.records.success(producer.makes)
            self._writers[producer] = record.host if record else None
        return self._writers[producer]


class Visibility:
    """Which host wrote what in this run, and who has seen it since. A shared file system may show a new file late."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._plan = loaded.plan
        self._stat_cache = loaded.stat_cache
        self.writers: dict[Task, str] = {}
        """The host that has made each task, the latest last."""
        self._seen_on: dict[Task, set[str]] = {}
        """The hosts besides the writer that have seen a task's outputs."""
        self._read: set[Task] = set()
        self._deleted: set[Task] = set()
        self._hosts: set[str] = set()

    def note_written(self, task: Task, host: str) -> None:
        if task.deps:
            self._note_seen(task.file_deps(), host)
        if self.writers.pop(task, None) is not None:
            self._seen_on.pop(task, None)
            self._read.discard(task)
            self._deleted.discard(task)
        self.writers[task] = host
        self._hosts.add(host)

    def note_checked(self, task: Task) -> None:
        if self._has_other_writers(_MASTER):
            self._note_seen(self._looked_into(task), _MASTER)

    def note_deleted(self, task: Task) -> None:
        if task in self.writers and not task.is_partly_temp:
            self._deleted.add(task)
            self._seen_on.pop(task, None)

    def before_deletion(self, task: Task) -> list[ExpectedFile]:
        """The temps that the master has to see first, or it could not delete them."""
        return self._unseen([task], _MASTER, task.temps)

    def before_check(self, task: Task) -> list[ExpectedFile]:
        """The files that the master has to see before it checks this task."""
        return self._unseen(self._looked_into(task), _MASTER, task.reads) if self._has_other_writers(_MASTER) else []

    def before_attempt(self, task: Task, host: str) -> list[ExpectedFile]:
        """The files that a host has to see before it runs this task."""
        return self._unseen(task.file_deps(), host, task.reads) if self._has_other_writers(host) else []

    def results(self) -> list[ExpectedFile]:
        """The last files that other hosts wrote and no task has read. A task may have moved what it read."""
        theirs = (task for task in reversed(self.writers) if self.writers[task] != _MASTER)
        unread = (task for task in theirs if not (task in self._read or task.declaration.properties.temp))
        return self._unseen(list(islice(unread, _MOST_RESULTS))[::-1], _MASTER)

    def _has_other_writers(self, host: str) -> bool:
        return len(self._hosts) > (host in self._hosts)

    def _looked_into(self, task: Task) -> list[Task]:
        """The tasks whose outputs a check reads itself. It knows all others from their records."""
        plan, stat_cache = self._plan, self._stat_cache
        if task in plan.unexpanded:
            return task.file_deps()
        if not (task.has_action and (plan.registry.has_directories or plan.directories)):
            return []
        plan.flatten(task)
        if not plan.directories.keys().isdisjoint(task.reads):
            return task.file_deps()
        inside = (key for key in task.reads if key not in stat_cache.tokens and stat_cache.is_source(key))
        return list({producer: None for key in inside if (producer := plan.producers.get(key))})

    def _unseen(self, tasks: list[Task], host: str, reads: Sequence[str] = ()) -> list[ExpectedFile]:
        """The temporary ones among a task's outputs may be gone already, unless they are in `reads`."""
        return [
            (key + ("/" if path[-1] == "/" else ""), *self._stat_cache.state(key)[:2])
            for task in tasks
            if self.writers.get(task, host) != host
            and not (task in self._deleted or host in self._seen_on.get(task, ()))
            for path, key in zip(task.output, task.makes, strict=True)
            if not (task.is_partly_temp and key in task.temps) or any(read.startswith(key) for read in reads)
        ]

    def _note_seen(self, tasks: list[Task], host: str) -> None:
        for task in tasks:
            if task in self.writers and task not in self._deleted:
                if host != self.writers[task] and not task.is_partly_temp:
                    self._seen_on.setdefault(task, set()).add(host)
                self._read.add(task)


class StagedInputs:
    """Implements `StagedPaths`. A work folder mirrors the project's, with all else under `.pwflow/outside/`."""

    def __init__(self, loaded: LoadedWorkflow, tasks: list[Task]) -> None:
        self._tasks = tasks
        self._loaded = loaded
        self._plan = loaded.plan
        self._modules: dict[int, list[StagedFile]] = {}
        self._beside: dict[str, dict[str, Sequence[Any]]] = {}
        """By a task's record, the stamps of the side files that it lists."""

    def name_on_hosts(self, key: str) -> str:
        if not (key + "/").startswith(("/", "../")) or _is_every_hosts_own(key):
            return key
        return OUTSIDE + os.path.normpath(os.path.join(self._plan.root, key))

    def respell(self, paths: Sequence[str]) -> tuple[str, ...]:
        """Turn paths as the user wrote them into those for a command on a host."""
        return tuple(
            self.name_on_hosts(key_of(path, self._plan.root)) + "/" * path.endswith("/")
            if path[0] == "/" or ".." in path.split("/")
            else path
            for path in paths
        )

    def inputs(self, spec: TaskSpec) -> list[StagedFile]:
        return self.of_task(self._tasks[spec.id])

    def of_task(self, task: Task) -> list[StagedFile]:
        state, undeclared = self._loaded.stat_cache.state, self._loaded.freshness.undeclared
        sizes = [(key, state(key)[0]) for key in task.reads if not _is_every_hosts_own(key)]
        named = self._loaded.freshness.mentions.of(task)
        for key in undeclared.expected(task, self._loaded.records.success(task.makes), named):
            if self._plan.producers.get(key) in task.deps:
                sizes.append((key, state(key)[0]))
            elif os.path.isfile(key) and not undeclared.is_written(key):
                sizes.append((key, os.path.getsize(key)))
        for dep in task.file_deps():  # a program expects an index beside its file
            sizes += [(key, made[0]) for key, made in self._made_beside(dep).items() if os.path.exists(key)]
        files = [StagedFile(key, self.name_on_hosts(key), size) for key, size in dict(sizes).items()]
        if callable(run := task.declaration.run):
            if id(run) not in self._modules:
                self._modules[id(run)] = self._find_modules(run)
            files += self._modules[id(run)]
        return files

    def checkpoint(self, spec: TaskSpec) -> StagedFile | None:
        path = self._loaded.actions.checkpoint(self._tasks[spec.id])
        if not path or path[0] == "/" or ".." in path.split("/"):  # outside the project, it is each host's own
            return None
        key = key_of(path, self._plan.root)
        return StagedFile(key, key, os.path.getsize(key) if os.path.exists(key) else -1)

    def _made_beside(self, task: Task) -> dict[str, Sequence[Any]]:
        text = self._loaded.records.done.get(task.name, "")
        if text not in self._beside:
            record, folders = self._loaded.records.success(task.makes), set(map(folder_of, task.makes))
            written = {key: left.split() for key, left in record.written.items() if left[0].isdigit()} if record else {}
            self._beside[text] = {
                **{key: [*map(int, left), "", ""] for key, left in written.items() if folder_of(key) in folders},
                **(record.side_files if record else {}),
            }
        return self._beside[text]

    def side_files(self, spec: TaskSpec, result: AttemptResult) -> list[str]:
        return list(side_files_of(self._loaded, self._tasks[spec.id], result, True)) if "beside" in result else []

    def arrived(self, key: str) -> None:
        with suppress(OSError):
            self._loaded.stat_cache.fetched_at[key] = os.stat(key).st_ctime_ns

    def replaceable(self, spec: TaskSpec) -> dict[str, Sequence[Any]]:
        return self._made_beside(self._tasks[spec.id])

    def needed_on_master(self, spec: TaskSpec) -> list[str]:
        """These are a `later` function's inputs, what tasks have put in a directory input, and side files."""
        task = self._tasks[spec.id]
        if spec.kept:
            return list(task.makes)
        if task in self._plan.unexpanded:
            return [key for dep in task.file_deps() for key in dep.makes]
        if not (task.has_action and task.deps):
            return []
        self._plan.flatten(task)
        reads = set(task.reads)  # side files are sources to a check, which looks at them itself
        deps = [
            dep
            for dep in task.file_deps()
            if self._made_beside(dep) or (not dep.is_temp and reads.isdisjoint(dep.makes))
        ]
        return [key for dep in deps for key in dep.makes]

    @cached_property
    def _loaded_modules(self) -> list[str]:
        """All of the project's modules that are loaded, since params, too, may hold objects of its classes."""
        from pwflow.frontends.workflowfile.python.project import Project

        root = self._plan.root
        project = Project(root, Project(root).folders_outside(self._plan.registry.sources))
        return [project.label(name) for name in list(sys.modules) if project.file_of(name)]

    def _find_modules(self, action: Any) -> list[StagedFile]:
        """The project's modules, each under its name below the project, or below the folder that it is from."""
        parts = self._loaded.recipes.fingerprinter.action(action).parts
        used = [label.removeprefix(Label.MODULE) for label in parts if label.startswith(Label.MODULE)]
        found = []
        for name in dict.fromkeys(used + self._loaded_modules):
            paths = (os.path.join(folder, name) for folder in (self._plan.root, *sys.path))
            if path := next(filter(os.path.isfile, paths), None):
                found.append(StagedFile(key_of(path, self._plan.root), name, os.path.getsize(path)))
        return found


class MemberAction(TaskAction):
    """The action for one host of a multi-node task. The first member looks after the outputs."""

    def __init__(
        self, actions: Actions, task: Task, grant: ResourceGrant, run: str, timeout: float | None, respell: Respell
    ) -> None:
        properties = task.declaration.properties
        folder = FOLDER_PREFIX + os.urandom(8).hex()
        self._hostfile = f"{folder}/{OPEN_MPI_HOSTS}"
        self._is_first_command = not grant.rank and "run" in (properties.first or ())
        super().__init__(actions, task, grant, run, timeout, respell)
        holds = bool(grant.rank) and not properties.replicas
        work, action = self.work, self.work["action"]
        if holds:
            work["action"] = {"command": _FOR_EVER, "env": action["env"]} if "env" in action else {"command": _FOR_EVER}
            self.attachments = [attachment for attachment in self.attachments if attachment["op"] == "software"]
            work["outputs"] = {"paths": ()}
        elif "command" in action:
            uses = actions.templates.of(task, self._is_first_command).uses
            if "mpirun" in uses:  # there is a rank on each core
                action["env"] = dict.fromkeys(THREAD_COUNTS, "1") | action.get("env", {})
            if "mpirun" in uses or "hostfile" in uses:
                self._fit_hostfile(action, folder)
        if grant.rank:
            work["outputs"]["paths"] = ()
            work["outputs"].pop("private", None)
        work["member"] = {"rank": grant.rank, "folder": folder, "holds": holds, "replica": properties.replicas}

    def _fit_hostfile(self, action: Command, folder: str) -> None:
        """Have the command choose its host file, since which MPI it has is known only after its set-up lines."""
        command, setup = action["command"], filled_setup(self.task)
        script = command if isinstance(command, str) else shlex.join(command)
        before = setup + "\n" if setup and script.startswith(setup + "\n") else ""
        script = script.removeprefix(before)
        mpirun = found[0] if (found := re.search(_MPIRUN, script)) else "mpirun"
        replace = f"cp {folder}/{HYDRA_HOSTS} {self._hostfile}"
        action["command"] = f"{before}case $({mpirun} --version 2>&1) in *HYDRA*) {replace} ;; esac; {script}"
