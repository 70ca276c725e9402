"""One run of a Workflowfile, from the lock to the summary. The command and `Workflow.run` both come through here.

A run with nothing to do never imports the master. If a file changes during a run and outdates results, another pass
follows, with a lock, a console and a run log of its own.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.choice import cluster_for
from pwflow.config.logins import hide_logins
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration
from pwflow.errors import Interrupted, Place, PwflowError, Warn, from_user_code, show_place
from pwflow.frontends.workflowfile.declaring.declaration import bound_to
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow, Passes, secrets_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import DORMANT, FILE, FRESH, Task
from pwflow.state.folder import StateFolder
from pwflow.views.console import Console, PlanningDisplay
from pwflow.views.progress import Progress

if TYPE_CHECKING:
    from pwflow.state.events import RunEndedEvent
    from pwflow.state.terminal import Terminal
    from pwflow.views.archive import Archiver


class Result(NamedTuple):
    """What a run did. Tasks are named by their first output, or by their name."""

    ran: tuple[str, ...]
    """The tasks that ran and succeeded, in the order in which they ended."""
    up_to_date: int
    failed: tuple[str, ...] = ()
    optional_failed: tuple[str, ...] = ()
    cached: tuple[str, ...] = ()
    """The tasks that the result cache stood in for."""


class RunFailed(PwflowError):
    """Tasks failed. What each of them printed has been shown."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"{count(len(result.failed), 'task')} failed: {', '.join(result.failed[:10])}")
        self.result = result


class Run:
    """Make it before planning, so that mistakes in the settings show first. Then call `build` once."""

    def __init__(
        self, settings: Settings, confirm: Callable[[], bool] | None = None, terminal: Terminal | None = None
    ) -> None:
        """`confirm` asks the user whether to go on with a costly redo. Only the command has a `terminal`."""
        self._settings = settings
        self._confirm = confirm
        self._terminal = terminal
        self._owns_process = owns_process = terminal is not None
        name = terminal.run if terminal and terminal.is_leaving else None
        self._folder = StateFolder(settings.heartbeat, self._say, may_share=True, run=name)
        self._cluster = cluster_for(settings)
        self._console = Console()
        self._progress = Progress(self._console, settings.silent, live=owns_process and not (terminal and terminal.run))
        self.planning = PlanningDisplay(self._console, settings.silent or not owns_process)
        self._began = time.monotonic()
        self._finished: list[Task] = []
        """The tasks that the master has run or found up to date."""
        self._passes = Passes()
        self._results: list[Result] = []
        """Those of the passes that did work, or failed to."""
        self._folder.keeps_lock = True
        self._closings = ExitStack()
        self._next_pass: Run | None = None
        self._has_ended = self._has_hooks = False
        self._archiver: Archiver | None = None
        if settings.archive:
            from pwflow.views import archive

            self._archiver = archive.Archiver(settings, self._say)
        if settings.software_cache:
            from pwflow.data.object_store import open_object_store

            open_object_store(settings.software_cache, "software_cache")  # names a missing package before any work

    def _say(self, text: str) -> None:
        self._console.say("pwflow: " + text)

    def build(self, plan: Plan, forcing: Forcing, parameters: Mapping[str, object]) -> Result:
        """Call this right after planning, since that is when the sources were stamped."""
        self._last_pass = self
        try:
            return self._build_and_call_hooks(plan, forcing, parameters)
        finally:
            self._last_pass._let_go()

    def _let_go(self) -> None:
        """Those who wait for the run learn of its end from this."""
        self._closings.close()
        self._folder.lock.release()

    def _build_and_call_hooks(self, plan: Plan, forcing: Forcing, parameters: Mapping[str, object]) -> Result:
        try:
            result = self._all_passes(plan, forcing, parameters)
        except PwflowError:
            if self._results:
                ran = tuple(dict.fromkeys(name for result in self._results for name in result.ran))
                if error := _call_hooks(plan, "failure", self._results[-1]._replace(ran=ran)):
                    print(f"pwflow: {error}", file=sys.stderr)
            raise
        if self._results and (error := _call_hooks(plan, "success", result)):
            last = self._last_pass
            last._log.listener = None
            last._end(result, 0, "failed", error)
            raise error
        return result

    def _all_passes(self, plan: Plan, forcing: Forcing, parameters: Mapping[str, object]) -> Result:
        run, result = self, self._one_pass(lambda: (plan, forcing), parameters)
        while later := run._next_pass:
            again = partial(_planned_again, run._plan)
            run._let_go()
            run._next_pass, later._passes, later._results = None, self._passes, self._results
            run = self._last_pass = later
            earlier, result = result, run._one_pass(again, parameters)
            ran = tuple(dict.fromkeys(earlier.ran + result.ran))
            result = result._replace(cached=tuple(dict.fromkeys(earlier.cached + result.cached)))
            result = result._replace(ran=ran, up_to_date=max(0, result.up_to_date + len(result.ran) - len(ran)))
        return result

    def _one_pass(self, planned: Callable[[], tuple[Plan, Forcing]], parameters: Mapping[str, object]) -> Result:
        self._parameters = parameters
        patience, folder = None, self._folder
        try:
            folder.announce()
            with self._logged():
                plan, forcing = planned()
                self._has_hooks = bool(plan.registry.hooks)
                self._plan, self._log.secrets = plan, lambda: secrets_of(plan)
                arguments = [hide_logins(word) for word in sys.argv[1:]] if self._owns_process else []
                self._log.start([target.name for target in plan.targets[:100]], arguments, {})
                self._log.flush()
                self.planning.stage("taking the folder's lock and reading the journal")
                with self._noted_for_archive(plan, parameters, folder.run):
                    result = self._build(plan, forcing, self._exits.enter_context(folder))
        except KeyboardInterrupt:
            patience = 2.0
            raise
        finally:
            if self._next_pass and sys.exc_info()[0]:
                self._next_pass._folder.lock.release()
            self.planning.stop()
            self._progress.close()
            if self._archiver:
                self._archiver.store()
            if not self._has_hooks:
                self._let_go()  # a stalled terminal may keep this process for long
            self._console.close(patience)
        self._console.check_output()
        return result

    @contextmanager
    def _logged(self) -> Iterator[None]:
        """The log gets its last event however the pass ends, and before the lock goes, for those who wait for it."""
        log = self._log = self._folder.open_log(self._settings.keep_runs)
        log.listener = self._progress.show
        self._closings.callback(log.close)
        with ExitStack() as self._exits:
            try:
                yield
            except (PwflowError, KeyboardInterrupt) as cause:
                if not self._has_ended:
                    log.listener, error = None, cause if isinstance(cause, PwflowError) else None
                    self._end(Result((), 0), 0, "failed" if error else "interrupted", error)
                raise
            finally:
                log.flush()

    @contextmanager
    def _noted_for_archive(self, plan: Plan, parameters: Mapping[str, object], run: str) -> Iterator[None]:
        if self._archiver is None:
            yield
            return
        self._archiver.begin(run, plan, parameters)
        outcome, error = "done", None
        try:
            yield
        except BaseException as cause:
            outcome, error = ("interrupted", None) if isinstance(cause, KeyboardInterrupt) else ("failed", cause)
            raise
        finally:
            self._archiver.end(outcome, plan, parameters, _done_tasks(plan, self._finished), error)

    def _note(self, text: str) -> None:
        self._log.emit({"event": "note", "text": text})

    def _build(self, plan: Plan, forcing: Forcing, folder: StateFolder) -> Result:
        emit = self._log.emit
        self.planning.stage("checking what is up to date", plan.tasks, "tasks")
        with collector_paused():
            warn = warning_once(lambda text: emit({"event": "warning", "text": text}))
            loaded = LoadedWorkflow(plan, folder.records, self._settings, forcing, warn, self._passes)
        loaded.refuse_stale_tables()
        loaded.recipes.save_versions()
        self.planning.stop()
        hosts = [host.name for host in self._cluster.hosts]
        emit({"event": "planned", "to_check": len(loaded.unsettled), "hosts": hosts})
        if not (loaded.unsettled or folder.lingering_runs):
            self._passes.delete_held_temps(folder)
            result = self._end(Result((), plan.count_actions()), 0, "done")
            self._log.flush()
            self._leave_terminal()
            return result
        return self._run_master(loaded, folder)

    def _leave_terminal(self) -> None:
        if self._terminal:
            self._terminal.leave()
            self._terminal.release_parent()

    def _announce_redo(self, loaded: LoadedWorkflow) -> bool:
        from pwflow.frontends.workflowfile.preview import costly_redo

        if (redo := costly_redo(loaded)) and not (self._settings.cache and _begins_in_cache(loaded, redo[0])):
            tasks, seconds, example = redo
            work = f"{show_duration(seconds)} of recorded work in {count(len(tasks), 'task')}"
            self._note(
                f"about to redo {work}, only because an action, a parameter or an undeclared file changed ({example})"
            )
        return bool(redo)

    def _run_master(self, loaded: LoadedWorkflow, folder: StateFolder) -> Result:
        from pwflow.frontends.workflowfile.building.frontend import WorkflowFrontEnd
        from pwflow.master.master import Master

        is_costly = folder.records.done and self._announce_redo(loaded)
        self._look_for_terminal()
        cache, log = None, self._log
        if self._settings.cache:
            from pwflow.frontends.workflowfile.caching.results import CachedResults

            cache = CachedResults(loaded, log.emit, self._cluster.storage == "staged")
        front = WorkflowFrontEnd(loaded, folder, self._note, self._parameters, log.emit, cache)
        if folder.lock.rivals:
            folder.declare_needs(list(front.needs()))
            folder.give_turn()  # they must not have to wait for the user's answer
        if is_costly and self._confirm and not self._settings.yes and not self._confirm():
            raise PwflowError("nothing was run; -n lists the reasons, and -t accepts the existing outputs")
        log.flush()
        self._leave_terminal()
        self._console.detach()
        self._progress.start_display(folder.run)
        master = Master(front, self._cluster, self._settings, folder, self._console, log.emit, self._keep_up, front)
        if cache and self._cluster.shares_with_others:
            cache.lookup.digests.ask_a_host = master.open_digests().ask
        if self._owns_process:
            gc.disable()
            master.loop.post(_resume_collector)
        if self._terminal:
            self._terminal.outlast()
        try:
            ran, failed, excused, due, is_lost, signal, error = master.run()
        finally:
            self._finished = list(map(front.tasks.__getitem__, master.done_tasks()))
            unsent = front.finish_transfers(is_interrupted=bool(master.report().signal or sys.exc_info()[0]))
        error = error or unsent
        cached = tuple(cache.saved) if cache else ()
        loaded.recipes.save_versions()  # a later() may have brought more software
        if not error:
            try:
                folder.await_turn(0 if signal else inf)
                if reason := front.end_pass(
                    _done_tasks(loaded.plan, self._finished), [*ran, *cached], not (signal or is_lost)
                ):
                    self._note(reason)
                    self._next_pass = Run(self._settings, self._confirm, self._terminal)
                    self._next_pass._folder.announce()
            except PwflowError as refusal:
                error = refusal
        if is_lost and not failed:  # through a later(), a target came to need what had failed as optional
            failed, excused = excused, ()
        outcome = "interrupted" if signal else "failed" if error or is_lost else "done"
        repeats = len(ran) - len(set(ran))  # of tasks whose files were lost, or needed once more
        up_to_date = max(0, loaded.plan.count_actions() - due + repeats - len(cached))
        result = self._end(Result(tuple(ran), up_to_date, tuple(failed), tuple(excused), cached), due, outcome, error)
        if ran or cached or excused or outcome == "failed":
            self._results.append(result)
        if signal:
            raise Interrupted(signal)
        if error:
            raise error
        if is_lost:
            raise RunFailed(result)
        return result

    def _keep_up(self) -> None:
        """The master calls this several times a second."""
        self._log.flush()
        self._console.pass_over_stalls()
        self._look_for_terminal()

    def _look_for_terminal(self) -> None:
        if self._terminal and not self._folder.is_detached and (self._terminal.run or self._terminal.look()):
            self._folder.is_detached = True
            self._log.emit({"event": "detached"})

    def _end(self, result: Result, due: int, outcome: str, error: PwflowError | None = None) -> Result:
        event: RunEndedEvent = {
            "event": "run_ended",
            "outcome": outcome,
            "seconds": round(time.monotonic() - self._began, 3),
            "ran": len(result.ran),
            "up_to_date": result.up_to_date,
            "not_run": max(0, due - len(result.ran) - len(result.failed) - len(result.optional_failed)),
            "failed": result.failed,
            "optional_failed": result.optional_failed,
        }
        if error:
            event["error"] = str(error)
        elif self._next_pass:
            event["next"] = self._next_pass._folder.run
        self._has_ended = True
        self._log.emit(event)
        return result


def _call_hooks(plan: Plan, event: str, result: Result) -> PwflowError | None:
    """Call each `@on(event)` function, and return the first error."""
    errors = []
    for hook in [function for its_event, function in plan.registry.hooks if its_event == event]:
        try:
            bound_to(hook, result)()
        except (Exception, SystemExit) as error:
            errors.append(from_user_code(error, f"in the function for on({event!r})"))
    return errors[0] if errors else None


def _planned_again(plan: Plan) -> tuple[Plan, Forcing]:
    plan = plan.again()
    return plan, Forcing(plan)


def _begins_in_cache(loaded: LoadedWorkflow, redone: list[Task]) -> bool:
    """Whether the cache has the tasks with which a redo begins, as it does after going back to an earlier parameter."""
    from pwflow.frontends.workflowfile.caching.lookup import CacheLookup
    from pwflow.frontends.workflowfile.steps import run_now

    lookup, is_first = CacheLookup(loaded), set(redone).isdisjoint
    return all(run_now(lookup.find(task)) for task in redone if is_first(task.file_deps()))


def warning_once(show: Callable[[str], object]) -> Warn:
    """A function that shows each warning only the first time."""
    shown: set[object] = set()

    def warn(message: str, place: Place | None) -> None:
        if (message, place) not in shown:
            shown.add((message, place))
            show(f"{show_place(place)}: {message}" if place else message)

    return warn


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes millions of objects and no garbage; looking for some would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _resume_collector() -> None:
    """Call once the master has the graph. That holds no garbage, and the collector would walk it again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()


def _done_tasks(plan: Plan, finished: list[Task]) -> list[Task]:
    """The file tasks that have run or were found up to date."""
    checked = set(finished)
    return [task for task in plan.tasks if task.role is FILE and (task.status in (FRESH, DORMANT) or task in checked)]
