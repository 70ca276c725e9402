"""The dispatcher's life: it takes the folder's lock, lets makes in at the door, and ends with the first of them."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pwflow.dispatching.clients import Client
from pwflow.dispatching.recipes import NO_STAGING, Recipe, Recipes
from pwflow.errors import PwflowError
from pwflow.hosts.spec import Cluster
from pwflow.master.master import Master
from pwflow.settings import Settings
from pwflow.store.folder import StateFolder, hide_from_git
from pwflow.views.console import Console
from pwflow.views.failures import cause_of
from pwflow.views.progress import Progress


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
        self._recipes: list[Recipe] = []
        """By the numbers of their nodes."""
        self._arrived: list[Recipe] = []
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
            master.run([], [], more=True)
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
                self._master.feed([], more=False)

    def submit(self, recipe: Recipe) -> None:
        if not self._arrived:
            self._master.loop.post(self._feed)
        self._arrived.append(recipe)
        self._recipes.append(recipe)

    def _feed(self) -> None:
        arrived, self._arrived = self._arrived, []
        if arrived:
            self._master.feed(arrived, more=self._first in self._clients)

    def call_off(self, recipes: list[Recipe], kill: bool) -> None:
        self._feed()
        self._master.call_off(recipes, kill)

    def client_gone(self, client: Client) -> None:
        self._clients.remove(client)
        if client is self._first:
            for nested in self._clients:
                nested.withdraw(kill=True)
            self._master.feed([], more=False)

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
        if event == "attempt_started" and self._recipes[details["node"]].credentials:
            self._credentials[details["id"]] = self._recipes[details["node"]].credentials
        if "run" in details:
            details["run"] = self._recipes[details["node"]].by_hand
        credentials = self._credentials.get(details.get("id"))
        if event == "output" and details["id"] in self._front.running:  # it may come before the attempt's start
            credentials = self._front.running[details["id"]].credentials
        self._log.write(details | {"secrets": details.get("secrets", {}) | credentials} if credentials else details)
        if event == "interrupted":
            self._interrupt_make(details["signal"])
        if event == "attempt_ended" and not details.get("again", True) and "command" in details:
            self._last_failures[details["task"]] = f" on {details['host']}: {cause_of(details)}"
        elif event == "task_failed":
            recipe, how = self._recipes[details["node"]], self._last_failures.pop(details["task"], None)
            recipe.client.say(recipe, "failed" + (how or f": {details['cause'] or 'it was stopped'}"))
        elif event != "run_ended":
            self._progress.show(details)
