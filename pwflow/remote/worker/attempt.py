"""One attempt on a worker, from waiting for its inputs, through its processes, to the stamps of its outputs.

An attempt starts nothing and moves no file without a lease, and it reports only when all its processes are gone.
Its steps are generators, which yield whenever they have to wait, and look again each time that they are woken.
"""

from __future__ import annotations

import errno
import os
import signal
from contextlib import suppress
from functools import partial
from time import monotonic

from pwflow.remote import processes
from pwflow.remote.files.aside import make_folders, remove
from pwflow.remote.files.caching import MAY_LAG, is_on_fuse, refresh_folders
from pwflow.remote.files.outputs import MissingOutput, OutputError, Outputs, sync_outputs
from pwflow.remote.files.stamps import is_visible, same_time, stamp
from pwflow.remote.machine import TOO_FEW_PROCESSES, memory_kills
from pwflow.remote.wire.loop import Stepper
from pwflow.remote.worker.usage import Meter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pwflow.remote.python.pool import Runner
    from pwflow.remote.software.activation import ActivatedEnv
    from pwflow.remote.software.containers import ContainerCall
    from pwflow.remote.substitutions import Substitutions
    from pwflow.remote.wire import messages as wire
    from pwflow.remote.wire.loop import Steps
    from pwflow.remote.worker.context import WorkerContext
    from pwflow.remote.worker.log_file import LogFile
    from pwflow.remote.worker.member import Member

    OnEnd = Callable[[wire.RunTask, wire.AttemptResult], object]
    Action = wire.Command | wire.PythonCall

_FUSE_WAIT = 10  # shorter than `file_wait`, since every output that is really missing costs it
_DEFER_AFTER = 0.1  # how long an attempt keeps its cores while an input does not show
_NOTICE_WAIT = 0.5  # the longest wait, in a batch job, for a notice that would explain an attempt's end
_STRAGGLER_PATIENCE = 2.0  # how long processes that an action left behind may idle before they are killed


class _EndedEarly(Exception):
    """The attempt ends while it waits for its inputs, its software or its outputs."""

    def __init__(self, cause: wire.Cause) -> None:
        self.cause = cause


class RunningAttempt:
    """Carries out a RunTask, once it is woken, and calls `on_end` with the result."""

    has_succeeded: bool | None = None  # how its action has ended, once it waits for a verdict or for other members
    verdict: wire.PublishVerdict | None = None
    _member: Member | None = None
    _log: LogFile | None = None

    def __init__(self, context: WorkerContext, task: wire.RunTask, on_end: OnEnd) -> None:
        self._context = context
        self.message = task
        self._on_end = on_end
        self._id = task["attempt"]["id"]
        settings, staged_as = context.settings, task["staging"].get("outputs") if "staging" in task else None
        self._outputs = Outputs(task["outputs"], settings["hash_limit"], settings["failed_target"], staged_as)
        self._result: wire.AttemptResult = {"op": "ended", "id": self._id, "cause": "ok", "seconds": 0}
        self._stepper = Stepper(context.loop)
        self.execution = Execution(context, task, self._result, self._stepper, self._outputs.written)
        if "member" in task:
            from pwflow.remote.worker import member

            self._member = member.Member(task, context.send, self.execution.is_stopped)
        self._stepper.steps = self._run()
        self.wake = self._stepper.wake

    def stop(self, cause: wire.Cause, grace: float) -> None:
        self.execution.stop(cause, grace)
        self._context.loop.post(self.wake)  # it may be waiting for its inputs, or for other members

    @property
    def needs_master(self) -> bool:
        """Whether the attempt cannot begin without a word from the master."""
        lacks_software = "software" in self.message and not self.execution.activated
        return lacks_software or bool(self._member and not self._member.is_assembled)

    def on_proceed(self, message: wire.GangProceed) -> None:
        if self._member and "over" in message and not self._member.is_first:
            self.stop("ok", self._context.settings["grace"])
        elif self._member:
            self._member.proceed = message
            self.wake()

    def on_verdict(self, verdict: wire.PublishVerdict) -> None:
        self.verdict = verdict
        if verdict["may_publish"]:
            self.wake()
        else:
            self.stop("cancelled", 0)

    def _run(self) -> Steps:
        """The whole attempt: wait, set old outputs aside, run the action, accept or reject what it wrote, report."""
        result, outputs, execution, lease = self._result, self._outputs, self.execution, self._context.lease
        member, owns_outputs, needs_verdict = self._member, False, "speculative" in self.message["attempt"]
        try:
            yield from self._get_ready()
            yield from lease.renewed() if outputs.is_atomic else lease.held()
            if MAY_LAG:
                yield from self._refresh("", *self.message.get("folders", ()))
            yield from self._stepper.do(partial(outputs.prepare, needs_verdict), outputs.is_slow)
            owns_outputs = True
            if "log" in self.message or "scratch" in self.message:
                yield from self._make_log_and_scratch()
            if member:
                member.prepared()
            yield from lease.held()
            if not execution.stopped_for:
                yield from self._run_in_job() if self._context.job else execution.run()
            if execution.stopped_for:  # even if the action made a clean exit of it
                result["cause"] = execution.stopped_for
            if member and member.is_first:
                self.has_succeeded = result["cause"] == "ok"
                yield from member.await_others(self.has_succeeded)
                if result["cause"] == "ok":
                    result["cause"] = execution.stopped_for or "ok"
            if MAY_LAG:  # the action may have had another machine write the outputs
                yield from self._refresh()
            if needs_verdict and result["cause"] == "ok":
                yield from self._once_outputs_show(outputs.verify)
                needs_verdict = False
                owns_outputs = yield from self._await_verdict()
            if result["cause"] == "ok":
                result.update((yield from self._once_outputs_show(outputs.accept)))
                if unsynced := outputs.needing_sync(result):
                    yield from self._stepper.do(partial(sync_outputs, unsynced))
        except _EndedEarly as error:
            result["cause"] = error.cause
        except OutputError as error:
            result["cause"], result["detail"] = "output", str(error)
        except (OSError, ValueError) as error:
            result["cause"] = "too_long" if getattr(error, "errno", 0) == errno.E2BIG else "error"
            result["detail"] = str(error) + f"; {TOO_FEW_PROCESSES}" * isinstance(error, BlockingIOError)
        if result["cause"] != "ok" and owns_outputs:
            yield from self._reject_outputs(needs_verdict)
        if watched := self.message["outputs"].get("watched"):
            result["watched"] = {
                path: stamp(path, -1) if os.path.isfile(path) else None for path in filter(os.path.lexists, watched)
            }
        if self._log and (tail := (yield from self._log.end())):
            result["tail"] = result.get("tail", "") + tail
        if scratch := self.message.get("scratch"):
            with suppress(OSError):  # what cannot be removed now goes with the worker
                yield from self._stepper.do(lambda: remove(scratch))
        if member:
            member.clean_up()
        if outputs.kept:
            result["kept"] = outputs.kept
        self._stepper.cancel_timers()
        self._on_end(self.message, result)

    def _make_log_and_scratch(self) -> Steps:
        task, context = self.message, self._context
        if "log" in task:
            from pwflow.remote.worker.log_file import LogFile

            log = LogFile(task["log"], self._id, context.relay, self._stepper)
            yield from log.begin()
            self._log = log
        if "scratch" in task:
            context.make_scratch(task["scratch"])

    def _get_ready(self) -> Steps:
        """Wait for the inputs, the software and the other members of a multi-node task."""
        task, context, execution, member = self.message, self._context, self.execution, self._member
        if "staging" in task:
            own = task["outputs"].get("checkpoint"), task["log"]["path"] if "log" in task else None
            context.storage.accounted.update(map(os.path.normpath, filter(None, own)))
            yield from context.storage.await_inputs(self._id, self._stepper, execution.is_stopped)
        if "awaited" in task and not self._outputs.is_staged:
            yield from self._await_inputs([(path, size, mtime) for path, size, mtime in task["awaited"]])
        if "software" in task and not execution.stopped_for:
            execution.activated = yield from context.activator.activate(task, self._stepper, execution.is_stopped)
            if execution.activated is None:
                raise _EndedEarly(execution.stopped_for or "late")
        if member:
            prefix = execution.activated.prefix if execution.activated else ""
            location = yield from self._stepper.do(partial(member.locate, execution.variables[processes.MARK], prefix))
            execution.variables = {**(yield from member.assemble(location)), **execution.variables}
            if execution.stopped_for and member.is_first:
                raise _EndedEarly(execution.stopped_for)

    def _await_inputs(self, unseen: list[wire.WrittenFile]) -> Steps:
        """Inputs that another host has just written may take a while to show on this one."""
        patience, late_files = self._context.settings["file_wait"], self._context.late_files

        def look() -> list[wire.WrittenFile]:
            return [file for file in unseen if not is_visible(*file)]

        while not self.execution.stopped_for:
            is_slow = len(unseen) > 64 or any(path[-1] == "/" for path, _, _ in unseen)
            unseen = yield from self._stepper.do(look, is_slow)
            if not unseen:
                return
            waited = late_files.waited(unseen)
            if waited > patience:
                for path, _, mtime in unseen:
                    seen = stamp(path, -1)
                    # A newer file was changed, not delayed, unless it is the replaced one, stamped by a fast clock.
                    is_replaced = seen and same_time(seen[1], self.message.get("replaced", {}).get(path, 0))
                    if seen is None or path[-1] == "/" or seen[1] < mtime or is_replaced:
                        raise OSError(f"after {patience:g} s this host still does not see {path} as it was written")
                return
            if waited > _DEFER_AFTER and "may_defer" in self.message["slot"]:
                late_files.watch(self._id, unseen)
                raise _EndedEarly("late")
            yield from self._stepper.sleep(min(0.01 + waited / 4, 1.0))

    def _run_in_job(self) -> Steps:
        """Run the action in a batch job, where its end is not believed at once.

        A batch system signals a job's processes one by one. So a task may die of that, or save half its work and exit
        with 0, before its worker is told. A failure always waits for the notice. A success waits only as long as there
        is reason to, since most tasks cannot exit with 0 on a signal, and a short one must not be slowed.
        """
        from pwflow.remote.worker.inspection import SignalHandlers

        handlers = SignalHandlers(self._stepper, lambda: self.execution.group, _NOTICE_WAIT)
        yield from self.execution.run()
        if self._result["cause"] == "ok":
            is_forewarned = monotonic() - self._context.continued_at < 2 * _NOTICE_WAIT
            if wait := _NOTICE_WAIT if is_forewarned else handlers.wait_after(self._result["seconds"]):
                yield from self._await_notice(wait)

    def _await_notice(self, seconds: float) -> Steps:
        """The notice may also come from the master, if that was signalled before this worker."""
        until = monotonic() + seconds
        while not self.execution.stopped_for and monotonic() < until:
            yield from self._stepper.sleep(until - monotonic())
        self._result["cause"] = self.execution.stopped_for or self._result["cause"]

    def _refresh(self, *others: str) -> Steps:
        """Have this host see what is now in the outputs' folders, and in `others`."""
        paths = (*self._outputs.written, *self.message["outputs"].get("watched", ()))
        folders = {*others, *map(os.path.dirname, paths)}
        if not self._outputs.is_staged:
            yield from self._stepper.do(partial(refresh_folders, folders), len(folders) > 16)

    def _once_outputs_show(self, step: Callable[[], object]) -> Steps:
        """Returns the result of a step that needs the outputs.

        If another machine wrote them, this one may still remember that they were missing before the action. On NFS
        `_refresh` has ended that; FUSE can only be waited for.
        """
        outputs, lease, began = self._outputs, self._context.lease, monotonic()
        while True:
            yield from lease.renewed() if outputs.is_atomic else lease.held()
            try:
                return (yield from self._stepper.do(step, outputs.is_slow))
            except MissingOutput:
                patience = self._context.settings["file_wait"]
                if not (self._member and self._member.has_others):
                    patience = min(patience, _FUSE_WAIT) if any(map(is_on_fuse, outputs.written)) else 0
                if monotonic() - began >= patience:
                    raise
            yield from self._stepper.sleep(0.1)
            if self.execution.stopped_for:
                raise _EndedEarly(self.execution.stopped_for)
            yield from self._refresh()

    def _await_verdict(self) -> Steps:
        """Returns whether this attempt, of all its task's, is the one that deals with the outputs."""
        result, outputs = self._result, self._outputs
        if self.verdict is None:
            self.has_succeeded = result["cause"] == "ok"
            self._context.send({"op": "finished", "id": self._id, "succeeded": self.has_succeeded})
        while self.verdict is None:
            yield
        if not self.verdict["may_publish"]:
            result["cause"] = "cancelled" if result["cause"] == "ok" else result["cause"]
            yield from self._stepper.do(lambda: outputs.discard(self.message["outputs"]["private"]))
            return False
        yield from self._context.lease.renewed()
        folders = self.verdict["folders"]
        yield from self._stepper.do(lambda: outputs.take_over(folders))
        return True

    def _reject_outputs(self, needs_verdict: bool) -> Steps:
        outputs = self._outputs
        if self._context.job:
            yield from self._await_notice(_NOTICE_WAIT)
        yield from self._context.lease.held()
        with suppress(OSError, OutputError):  # the master still knows the outputs as unfinished
            if not needs_verdict or (yield from self._await_verdict()):
                self._result.update((yield from self._stepper.do(outputs.reject, outputs.is_slow or outputs.is_atomic)))


class Execution:
    """The processes of one attempt: their start, their timeout, and the wait until the last of them is gone."""

    group: int | None = None
    stopped_for: wire.Cause | None = None
    """Why the attempt was told to stop, which may be before any process has started."""
    activated: ActivatedEnv | None = None
    _container: ContainerCall | None = None
    _substitutions: Substitutions | None = None
    _exit: wire.ActionExit | None = None
    _killing = False

    def __init__(
        self,
        context: WorkerContext,
        task: wire.RunTask,
        result: wire.AttemptResult,
        stepper: Stepper,
        written: list[str],
    ) -> None:
        """`result` is told how the processes ended. `written` are the paths that they are to write."""
        self._context = context
        self._task = task
        self._result = result
        self._stepper = stepper
        self._written = written
        self._mark = f"{context.mark}{result['id']}."
        self._scratch: list[str] = []
        self.variables = context.spawner.own_variables(task["attempt"])

    def is_stopped(self) -> bool:
        return self.stopped_for is not None

    def run(self) -> Steps:
        context, task, result = self._context, self._task, self._result
        checkpoint = task["outputs"].get("checkpoint")
        before = checkpoint and (yield from self._stepper.do(lambda: stamp(checkpoint, -1)))
        action = (yield from self._in_software(self.activated)) if self.activated else self._guarded(task["action"])
        meter = Meter()  # first, or its start plus `seconds` could lie after the next start
        began = context.lease.working_time()
        if "timeout" in action:
            self._watch_clock(began + action["timeout"])
        # A member of a multi-node task has variables of its own, which a library may read as it is imported.
        cores, may_preload = task["slot"]["cores"], "member" not in task
        runner = context.runners.take(action, cores, may_preload) if "function" in action else None
        pipes = runner.pipes if runner else context.relay.take()
        pipes.attempt = result["id"]
        try:
            if "function" in action:
                assert runner
                self.group = runner.pid
                runner.call(action, self.variables, may_preload, self._on_exit)
            else:
                if "log" in task:
                    pipes.log = task["log"]["path"]
                if "input_list" in action:
                    self._write_list(*action["input_list"])
                if "after" in task["slot"]:  # the attempt before it may have made a program
                    context.spawner.programs.clear()
                self.group = context.spawner.start_command(
                    action, cores, self.variables, pipes, self._scratch, self._on_command_exit
                )
            context.spawner.meters.follow(self.group, meter)
            if self.stopped_for:  # while the action was being prepared
                self._kill()
            yield from self._await_processes(self.group, runner)
        finally:
            self.group = None
            # Never 0, so that the time to redo the task is over an `ask_over` of 0.
            result["seconds"] = round(context.lease.working_time() - began, 4) or 0.0001
            result["usage"] = context.spawner.meters.end(meter, self._exit.get("totals") if self._exit else None)
            tail = pipes.finish()
            if runner:
                # What a process holds on a GPU stays held, and that GPU is about to be leased again.
                had_gpus = action.get("env", {}).get("CUDA_VISIBLE_DEVICES")
                context.runners.give_back(runner, reusable=not (had_gpus or self.stopped_for))
            else:
                context.relay.give_back(pipes)
            for path in self._scratch:
                remove(path)
        if self._container and self._is_detached:
            del result["usage"]  # it is that of the engine's client
        if tail:
            result["tail"] = tail
        if checkpoint and (result["cause"] != "ok" or self.stopped_for):
            after = yield from self._stepper.do(lambda: stamp(checkpoint, -1))
            result["advanced"] = after not in (None, before)

    def _in_software(self, activated: ActivatedEnv) -> Steps:
        """Returns the action that runs the task's own action in its software environment."""
        context, task = self._context, self._task
        if not activated.engine:
            # A member that only holds cores needs the software just for the ranks that mpirun starts here.
            holds = "member" in task and task["member"]["holds"]
            return self._guarded(task["action"] if holds else activated.on_the_host(task["action"]))
        from pwflow.remote.software.containers import ContainerCall

        action = self._guarded(task["action"], activated.scratch_folder)
        paths = [*task["software"].get("mounts", ()), *([task["member"]["folder"]] if "member" in task else ())]
        paths += filter(None, [task.get("scratch"), "log" in task and task["log"]["path"]])
        call = partial(ContainerCall, activated, context.runners, context.settings["umask"], action, self.variables)
        self._container = container = yield from self._stepper.do(lambda: call(paths, self._written, self._scratch))
        yield from context.lease.held()
        return container.command

    def _guarded(self, action: Action, folder: str | None = None) -> Action:
        """The action with a script that fails if a `<(...)` or `>(...)` in it does."""
        script = action.get("setup") if "function" in action else action["command"]
        if not isinstance(script, str) or not ("<(" in script or ">(" in script):
            return action
        from pwflow.remote.substitutions import Substitutions, watched

        if "function" in action:  # the set-up shell goes on as a runner, for other attempts too
            return {**action, "setup": watched(script)}
        self._substitutions = Substitutions(script, folder)
        self._scratch.append(self._substitutions.notes)
        return {**action, "command": self._substitutions.script}

    def _write_list(self, path: str, inputs: Sequence[str]) -> None:
        make_folders(os.path.dirname(path))
        with open(path, "wb") as file:
            file.writelines(os.fsencode(name) + b"\n" for name in inputs)
        self._scratch.append(path)

    @property
    def _is_detached(self) -> bool:
        """Whether the container's processes belong to an engine's daemon, and are not our descendants."""
        return bool(self.activated and self.activated.engine and self.activated.engine.is_detached)

    def _on_command_exit(self, status: int) -> None:
        self._on_exit(self._container.outcome(status) if self._container else {"status": status})

    def _on_exit(self, outcome: wire.ActionExit) -> None:
        self._exit = outcome
        self._stepper.wake()

    def _await_processes(self, group: int, runner: Runner | None) -> Steps:
        while (outcome := self._exit) is None:
            yield
        self._note_exit(outcome)
        if "accesses" in outcome:
            self._result.update(outcome["accesses"])  # type: ignore[typeddict-item]
        if outcome["status"] or self.stopped_for:
            if runner:
                runner.kill()  # with whatever the action left running
            if self._container and self._is_detached:
                yield from self._stepper.do(self._container.remove)
            # Also outside the group, where `timeout` puts a command: the next attempt must have the files alone.
            yield from self._await_stragglers(self._all_processes)
        elif runner:
            if outcome.get("started"):  # else the action has run no program, and looking is not free
                yield from self._await_stragglers(lambda: [pid for pid in processes.find(group=group) if pid != group])
        elif processes.group_exists(group):
            yield from self._await_stragglers(lambda: processes.find(group=group))
        if self._substitutions and (failure := self._substitutions.failure()):
            self._note_exit({"status": failure[0], "error": failure[1]})

    def _note_exit(self, outcome: wire.ActionExit) -> None:
        if status := outcome["status"]:
            self._result.update({"cause": "exit", "status": status, "detail": outcome.get("error", "")})
            if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or outcome.get("memory"):
                kills = memory_kills()
                self._result.update({"cause": "memory", "confirmed": kills != self._context.memory_kills})
                self._context.memory_kills = kills

    def _await_stragglers(self, find: Callable[[], list[int]]) -> Steps:
        """A process that the command left behind, as `> >(gzip > out)` does, may still be writing."""
        lease = self._context.lease
        began = busy_at = lease.working_time()
        late_writers = None
        while left := (self._all_processes if self.stopped_for else find)():
            now = lease.working_time()
            if not late_writers and now - busy_at > _STRAGGLER_PATIENCE / 4:
                from pwflow.remote.worker.inspection import LateWriters

                late_writers = LateWriters(self._written or self._task["outputs"].get("watched", ()))
            if self._killing:
                processes.send(left, signal.SIGKILL)
            elif self.stopped_for or (
                self._result["cause"] == "ok"
                and (self._is_still_writing() or (late_writers and late_writers.are_among(left)))
            ):
                busy_at = lease.working_time()
            elif now - busy_at > _STRAGGLER_PATIENCE:
                self._result["stragglers"] = len(left)
                self._killing = True
                continue
            yield from self._stepper.sleep(min(0.002 + (now - began) / 4, 0.5) if lease.is_held else 0.5)

    def _is_still_writing(self) -> bool:
        # The process ids that a script notes inside a container may be the container's own.
        if self._substitutions and not self._container and self._substitutions.is_reading():
            return True
        written = [os.path.realpath(path) for path in self._written]
        return any(processes.is_writing(pid, written) for pid in processes.find(group=self.group) if pid != self.group)

    def _all_processes(self) -> list[int]:
        return processes.find(self._mark, group=self.group)

    def _watch_clock(self, deadline: float) -> None:
        left = deadline - self._context.lease.working_time()
        if left > 0:
            self._stepper.after(max(left, 0.05), lambda: self._watch_clock(deadline))
        elif self.group:
            self.stop("timeout", self._context.settings["grace"])

    def stop(self, cause: wire.Cause, grace: float) -> None:
        """Send TERM now, and KILL after the grace period."""
        if grace and not self.stopped_for:
            self._signal(signal.SIGTERM)
        self.stopped_for = self.stopped_for or cause
        self._stepper.after(grace, self._kill)

    def _kill(self) -> None:
        self._killing = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.group:
            processes.signal_attempt(number, self._mark, self.group, has_group=True)
