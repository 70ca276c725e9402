"""The dispatcher's life: it takes the folder's lock, lets makes in at the door, and ends with the first of them."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import time
from binascii import b2a_base64
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from shlex import quote
from typing import TYPE_CHECKING, Any

from pwflow.cluster.spec import Cluster
from pwflow.config.settings import Settings
from pwflow.errors import Place, PwflowError
from pwflow.frontends.makefile.reading.properties import properties_from
from pwflow.master.master import Master
from pwflow.model.frontend import (
    CheckRequest,
    CheckResult,
    Ending,
    ExpectedFile,
    Read,
    ResourceGrant,
    RuleSpec,
    Stale,
    TaskBatch,
    TaskSpec,
)
from pwflow.model.paths import show_name
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.processes import MARK
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import Channel
from pwflow.remote.worker.spawning import THREAD_COUNTS
from pwflow.state.claims import add_facts, clear_own
from pwflow.state.folder import FOLDER, StateFolder, hide_from_git
from pwflow.state.records import Unfinished
from pwflow.views.console import Console
from pwflow.views.failures import cause_of
from pwflow.views.progress import Progress

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import TaskWork

# Makes' jobs as a master's front end. Each is ready when it comes, and is known to be out of date.


_RECORD_PREFIX = "make:"
"""Keeps these records, which serve only to fence a dead master's attempts, apart from a Workflowfile's."""


class Recipe:
    has_begun = was_killed = had_orphan = False
    id: int

    def __init__(self, client: Client, message: dict[str, Any], deps: list[Recipe]) -> None:
        self.client = client
        self.number: int = message["id"]
        self.name: str = message["name"]
        self.label: str = message["label"]
        self.place: Place = tuple(message["place"])
        self.reason: str = message["reason"]
        self.makes: list[str] = message["makes"]
        self.reads: list[str] = message["reads"]
        self.credentials: dict[str, str] = message["credentials"]
        self.marks: list[tuple[str, str, bool]] = message["marks"]
        self.stops_its_make: bool = message["stops"]
        preamble = client.preamble(message["folder"])
        self.script: str = preamble + message["script"]
        self.by_hand: str = preamble + message["by_hand"]
        self.variables = client.variables
        self.properties = properties_from(message["properties"])
        self.deps = deps
        self.record = _RECORD_PREFIX + self.name


class Recipes:
    def __init__(
        self, folder: StateFolder, await_files: Callable[[list[ExpectedFile], Callable[..., object]], object]
    ) -> None:
        self.records = folder.records
        self.run = folder.run
        self.log = os.path.abspath(f"{FOLDER}/runs/{folder.run}.jsonl")
        self.running: dict[int, Recipe] = {}
        self._folder = folder
        self._await_files = await_files
        self._written: dict[str, tuple[ExpectedFile, str, set[str]]] = {}
        """Each file that this run has made, with the host that wrote it and those that have seen it."""
        self.tasks: list[Recipe] = []
        """By their ids."""
        self.expects_more = True
        self._planned = 0

    def add(self, recipe: Recipe) -> None:
        recipe.id = len(self.tasks)
        self.tasks.append(recipe)

    def plan(self) -> TaskBatch:
        new, self._planned = self.tasks[self._planned :], len(self.tasks)
        return TaskBatch([self._spec(task) for task in new], [task.id for task in new], self.expects_more)

    def _spec(self, task: Recipe) -> TaskSpec:
        own = task.properties
        rule = RuleSpec(
            task.place,
            task.place,
            task.label,
            priority=own.priority,
            retries=own.retry,
            steal=own.steal,
            is_timed=own.time is not None,
        )
        return TaskSpec(task.id, task.name, rule, [dep.id for dep in task.deps], task.makes, own.time or 1.0)

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        return [self._check(self.tasks[spec.id]) for spec, _, _ in requests]

    def _check(self, task: Recipe) -> Stale:
        earlier = self.records.unfinished([task.record]) if self._folder.dead_runs else None
        orphan = earlier and self._folder.orphan_of(earlier)
        task.had_orphan |= bool(earlier)
        return Stale(task.reason, task.properties.request, task.properties.time, orphan)

    def action(self, spec: TaskSpec, grant: ResourceGrant) -> _Attempt:
        task = self.tasks[spec.id]
        unseen = [self._written[path] for path in task.reads if path in self._written]
        # A later recipe may have changed or moved a file, and then there is nothing to wait for.
        awaited = [file for file, _, seen_on in unseen if grant.host not in seen_on and is_visible(*file)]
        return _Attempt(self, task, grant, awaited)

    def finished(self, action: _Attempt, ending: Ending, result: dict[str, Any] | None) -> None:
        if result:
            action.accept(result)
        elif ending == "withdrawn":
            action.withdraw()
        else:
            action.reject(gone=ending != "lost", cleared=False)

    def succeeded(self, task: Recipe, grant: ResourceGrant, watched: dict[str, Any]) -> None:
        """Its make hears of that once this machine sees the files, since it will go by their mtimes."""
        for path in task.reads:
            if path in self._written:
                self._written[path][2].add(grant.host)
        files = [(path, watched[path][0], watched[path][1]) for path in task.makes if watched.get(path)]
        self._written.update({file[0]: (file, grant.host, {grant.host}) for file in files})
        if not (grant.remote_host and files):
            task.client.ended(task, True)
        else:
            self._await_files(files, lambda unseen: task.client.sighted(task, unseen))

    def abandoned(self, spec: TaskSpec) -> None:
        task = self.tasks[spec.id]
        task.client.abandoned(task)

    def inputs(self, spec: TaskSpec) -> list[Read]:
        return [self._read(path) for path in self.tasks[spec.id].reads]

    def _read(self, path: str) -> Read:
        if path in self._written:
            (_, size, _), host, _ = self._written[path]
            return path, size, host
        return path, os.path.getsize(path) if os.path.isfile(path) else 0, None


NO_STAGING = "staged storage needs a Workflowfile, since a Makefile's recipes do not declare all their files"


class _Attempt:
    attachments = ()

    def __init__(self, front: Recipes, task: Recipe, grant: ResourceGrant, awaited: list[ExpectedFile]) -> None:
        self._front = front
        self._task = task
        self._grant = grant
        self._had_begun, task.has_begun = task.has_begun, True
        variables = task.variables | ({"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if grant.gpus else {})
        self.work: TaskWork = {
            "action": {"command": task.script, "env": variables},
            "outputs": {"paths": (), "watched": task.makes},
        }
        if awaited:
            self.work["awaited"] = awaited
        if task.properties.timeout:
            self.work["action"]["timeout"] = task.properties.timeout
        for path, file, is_cleared in task.marks:
            if is_cleared and (self._had_begun or task.had_orphan):
                clear_own(path, file)
            add_facts(path, {"host": grant.remote_host, "log": front.log})
        front.running[grant.attempt_id] = task
        front.records.put_unfinished(Unfinished(front.run, grant.remote_host, [task.record], {}, [], "started"))

    def show(self) -> str:
        return self._task.by_hand

    def accept(self, result: dict[str, Any]) -> None:
        self.reject(gone=True, cleared=False)
        self._front.succeeded(self._task, self._grant, result.get("watched", {}))

    def reject(self, gone: bool, cleared: bool) -> None:
        del self._front.running[self._grant.attempt_id]
        self._task.was_killed = gone and self._task.client.is_killing
        if gone:
            self._front.records.withdraw(self._task.record)
            for path, _, _ in self._task.marks:
                add_facts(path, {"host": None})

    def withdraw(self) -> None:
        self.reject(gone=True, cleared=False)
        self._task.has_begun = self._had_begun


# The dispatcher's side of its connection to one make.


_SET_BY_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


class Client:
    def __init__(self, loop: Loop, fd: int, dispatcher: Dispatcher) -> None:
        self._loop = loop
        self._dispatcher = dispatcher
        self._channel = Channel(loop, fd, os.dup(fd), protocol.DOWNWARD_LIMIT, self._heard, self._gone)
        self._known: dict[int, Recipe] = {}
        self._open: dict[int, Recipe] = {}
        self._withdrawn: set[Recipe] = set()
        self._unwritten: deque[Callable[[], object]] = deque()
        self._unset: list[str] = []
        self.variables: dict[str, str] = {}
        """What its jobs get beside the environment that hosts inherit from us, or in place of a worker's own values."""
        self.is_killing = False
        self.outcome = "failed"

    def preamble(self, folder: str) -> str:
        unset = f"unset -v {' '.join(self._unset)}\n" if self._unset else ""
        return unset + (f"cd -P {quote('./' + folder)}\n" if folder != "." else "")

    def _heard(self, line: bytes) -> None:
        message = protocol.decode(line)
        op = message["op"]
        if op == "submit":
            recipe = Recipe(self, message, [self._known[number] for number in message["needs"]])
            self._known[recipe.number] = self._open[recipe.number] = recipe
            self._dispatcher.submit(recipe)
        elif op == "written":
            self._unwritten.popleft()()
        elif op == "environment":
            wanted, given = message["variables"], {*message["given"], *THREAD_COUNTS}
            self._unset = [name for name in os.environ if name not in wanted and name.isidentifier() and name != MARK]
            self.variables = {
                name: value
                for name, value in wanted.items()
                if (os.environ.get(name) != value or name in given) and name not in _SET_BY_THE_SHELL
            }
        elif op == "withdraw":
            self.withdraw(message["kill"])
        elif op == "done":
            self.outcome = message["outcome"]

    def withdraw(self, kill: bool) -> None:
        self.is_killing |= kill
        self._withdrawn.update(self._open.values())
        self._dispatcher.call_off(list(self._open.values()), kill)

    def _gone(self, problem: str | None) -> None:
        while self._unwritten:
            self._unwritten.popleft()()
        self.withdraw(kill=True)
        self._dispatcher.client_gone(self)

    def write(self, recipe: Recipe, stream: int, data: bytes, done: Callable[[], object]) -> None:
        if self._channel.closed:
            done()
        else:
            self._unwritten.append(done)
            text = b2a_base64(data, newline=False).decode()
            self._channel.send(protocol.encode({"op": "output", "id": recipe.number, "stream": stream, "data": text}))

    def sighted(self, recipe: Recipe, unseen: list[ExpectedFile]) -> None:
        if unseen:
            self.say(recipe, f"failed: the master does not see {unseen[0][0]} as it was written")
        self.ended(recipe, not unseen)

    def say(self, recipe: Recipe, text: str) -> None:
        """After all that the job has printed."""
        self.write(recipe, 2, os.fsencode(f"pwflow: {show_name(recipe.name)} {text}\n"), lambda: None)

    def abandoned(self, recipe: Recipe) -> None:
        """The cause of a failure is told in the same turn, and is to reach the make before this."""
        has_failed = recipe.has_begun or recipe not in self._withdrawn
        if has_failed and recipe.stops_its_make and recipe not in self._withdrawn:
            self.withdraw(kill=False)  # at once, since the make may be busy
        self._loop.post(lambda: self.ended(recipe, False if has_failed else None))

    def ended(self, recipe: Recipe, succeeded: bool | None) -> None:
        if self._open.pop(recipe.number, None):
            message = {"op": "ended", "id": recipe.number, "succeeded": succeeded, "was_killed": recipe.was_killed}
            self._channel.send(protocol.encode(message))
        recipe.script, recipe.by_hand, recipe.reads = "", "", []

    def close(self) -> None:
        """The run is over, whatever it still waits for."""
        for recipe in list(self._open.values()):
            self.ended(recipe, False if recipe.has_begun else None)
        self._channel.flush()
        self._channel.close()


def check_cluster(cluster: Cluster, settings: Settings) -> None:
    if cluster.storage == "staged":
        raise PwflowError(NO_STAGING)
    if settings.partition:
        raise PwflowError("--partition needs a Workflowfile, since a Makefile's graph is found as the run goes")


def serve(cluster: Cluster, settings: Settings, goals: list[str], assigned: dict[str, str], door: int) -> int:
    gc.freeze()
    gc.enable()
    console = Console()
    try:
        with StateFolder(settings.heartbeat, lambda text: console.say("pwflow: " + text)) as folder:
            hide_from_git()
            Dispatcher(cluster, settings._replace(on_failure="continue"), folder, console).run(goals, assigned, door)
    except PwflowError as error:
        console.say(f"pwflow: {error}")
        return 2
    finally:
        console.close(2.0)
    return 0


class Dispatcher:
    def __init__(self, cluster: Cluster, settings: Settings, folder: StateFolder, console: Console) -> None:
        self._cluster = cluster
        self._console = console
        self._log = folder.open_log(settings.keep_runs)
        self._progress = Progress(console, silent=True)
        self._front = Recipes(folder, lambda files, then: self._master.checks.await_files(files, then))
        make_ignores_ctrl_c = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        self._master = Master(self._front, cluster, settings, folder, self, self._emit, self._log.flush)
        if make_ignores_ctrl_c:  # a master catches it even then, and would stop the jobs of a make that goes on
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._clients: list[Client] = []
        self._first: Client | None = None
        self._make = os.getppid()
        self._recipes = self._front.tasks
        self._last_failures: dict[str, str] = {}
        self._credentials: dict[int | None, dict[str, str]] = {}
        """By the ids of the attempts that have any."""

    def run(self, goals: list[str], assigned: dict[str, str], door: int) -> None:
        master, began = self._master, time.monotonic()
        self._console.detach()
        self._emit("run_started", targets=goals[:100], arguments=sys.argv[1:], secrets=assigned)
        self._emit("planned", to_check=0, hosts=[spec.name for spec in self._cluster.hosts])
        master.loop.on_readable(door, partial(self._let_in, socket.socket(fileno=door)))
        try:
            master.run()
            if master.error:
                raise master.error
        finally:
            for client in self._clients:
                client.close()
            outcome = "interrupted" if master.interrupts.signal else self._first.outcome if self._first else "failed"
            ran, failed = len(master.attempts.ran), master.failed
            counts = {"ran": ran, "up_to_date": 0, "not_run": max(0, master.log.total - ran - len(failed))}
            seconds = round(time.monotonic() - began, 3)
            self._emit("run_ended", outcome=outcome, seconds=seconds, failed=failed, optional_failed=[], **counts)
            self._log.close()

    def _let_in(self, door: socket.socket) -> None:
        knock, fds, _, _ = socket.recv_fds(door, 1, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
            self._clients.append(Client(self._master.loop, fd, self))
            self._first = self._first or self._clients[0]
        if not knock:
            self._master.loop.on_readable(door.fileno(), None)
            if self._first is None:
                self._front.expects_more = False

    def submit(self, recipe: Recipe) -> None:
        self._front.add(recipe)

    def call_off(self, recipes: list[Recipe], kill: bool) -> None:
        self._master.call_off([recipe.id for recipe in recipes], kill)

    def client_gone(self, client: Client) -> None:
        self._clients.remove(client)
        if client is self._first:
            for nested in self._clients:
                nested.withdraw(kill=True)
            self._front.expects_more = False

    def write(self, stream: int, data: bytes, source: Any, done: Callable[[], object] | None = None) -> None:
        """A job's output goes to its own make, which may have been redirected."""
        recipe = self._front.running.get(source[0])
        if recipe and done:
            recipe.client.write(recipe, stream, data, done)
        elif done:
            done()

    def _interrupt_make(self, number: int) -> None:
        """Only this process learns that the batch job is ending. A terminal signals both."""
        is_going = self._first in self._clients and os.getppid() == self._make
        if is_going and number not in (signal.SIGINT, signal.SIGHUP):
            os.kill(self._make, signal.SIGTERM)

    def _emit(self, event: str, **details: Any) -> None:
        """A recipe's script reports its own failure as make would, so only the host and other causes are added."""
        details = {"event": event, "time": round(time.time(), 4), **details}
        shown: Any = details
        if event == "attempt_started" and self._recipes[details["node"]].credentials:
            self._credentials[details["id"]] = self._recipes[details["node"]].credentials
        if "run" in details:
            details["run"] = self._recipes[details["node"]].by_hand
        credentials = self._credentials.get(details.get("id"))
        if event == "output" and details["id"] in self._front.running:  # it may come before the attempt's start
            credentials = self._front.running[details["id"]].credentials
        logged: Any = details | {"secrets": details.get("secrets", {}) | credentials} if credentials else details
        self._log.emit(logged)
        if event == "interrupted":
            self._interrupt_make(details["signal"])
        if event == "attempt_ended" and not details.get("again", True) and "command" in details:
            self._last_failures[details["task"]] = f" on {details['host']}: {cause_of(shown)}"
        elif event == "task_failed":
            recipe, how = self._recipes[details["node"]], self._last_failures.pop(details["task"], None)
            recipe.client.say(recipe, "failed" + (how or f": {details['cause'] or 'it was stopped'}"))
        elif event != "run_ended":
            self._progress.show(shown)
