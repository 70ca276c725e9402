"""The processes of one attempt: their start, their timeout, and the wait until the last of them is gone."""

from __future__ import annotations

import os
import re
import signal
from time import monotonic

from pwflow.remote import processes
from pwflow.remote.files.aside import make_folders, remove
from pwflow.remote.files.stamps import stamp
from pwflow.remote.machine import memory_kills
from pwflow.remote.processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.shell import Substitutions
    from pwflow.remote.software.activation import ActivatedEnv
    from pwflow.remote.software.containers import ContainerCall
    from pwflow.remote.wire.loop import Pace, Steps
    from pwflow.remote.wire.protocol import Message
    from pwflow.remote.worker.worker import Worker


_STRAGGLER_PATIENCE = 2.0


class Execution:
    group: int | None = None
    stopped_for: str | None = None
    """Set even if that was before it began."""
    activated: ActivatedEnv | None = None
    _contained: ContainerCall | None = None
    _substitutions: Substitutions | None = None
    _exit: Message | None = None
    _killing = False

    def __init__(self, worker: Worker, order: Message, result: Message, pace: Pace, written: list[str]) -> None:
        """It adds to `result` how the processes ended. `written` are the paths that they are to write."""
        self._worker = worker
        self._order = order
        self._result = result
        self._pace = pace
        self._written = written

    def stop(self, cause: str, grace: float) -> None:
        """TERM now, and KILL after the grace period."""
        if grace and not self.stopped_for:
            self._signal(signal.SIGTERM)
        self.stopped_for = self.stopped_for or cause
        self._pace.after(grace, self._kill)

    def _kill(self) -> None:
        self._killing = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.group:
            processes.signal_attempt(number, f"{self._worker.mark}{self._order['id']}.", self.group, has_group=True)

    def _processes(self) -> list[int]:
        return processes.find(f"{self._worker.mark}{self._order['id']}.", group=self.group)

    def _seconds_since(self, began: float) -> float:
        """Never 0, so that its redo is over an `ask_over` of 0."""
        return round(self._worker.lease.working_time() - began, 4) or 0.0001

    def run(self) -> Steps:
        worker, order, result = self._worker, self._order, self._result
        checkpoint = order.get("checkpoint")
        before = checkpoint and (yield from self._pace.do(lambda: stamp(checkpoint, -1), True))
        scratch: list[str] = []
        if self.activated and self.activated.engine:
            order = self._watch_substitutions(order, scratch, self.activated.scratch_folder)
            order = yield from self._in_container(self.activated, order, scratch)
        else:
            order = self._watch_substitutions(self.activated.on_the_host(order) if self.activated else order, scratch)
        meter = worker.spawner.meters.begin()  # first, or its start plus `seconds` could lie after the next start
        began = worker.lease.working_time()
        if "timeout" in order:
            self._watch_clock(began + order["timeout"])
        runner = worker.runners.take(order) if "action" in order else None
        pipes = runner.pipes if runner else worker.relay.take()
        pipes.attempt = order["id"]
        try:
            if runner:
                self.group = runner.pid
                runner.call(order, self._exited)
            else:
                if "input_list" in order:
                    scratch.append(_write_list(*order["input_list"]))
                self.group = worker.spawner.start_command(order, pipes, scratch, self._command_exited)
            meter.follow(self.group)
            if self.stopped_for:  # while it was being prepared
                self._kill()
            while self._exit is None:
                yield
            self._note_exit(self._exit)
            result.update(self._exit.get("accesses", ()))  # of a Python action, in a container too
            if self._exit["status"] or self.stopped_for:
                if runner:
                    runner.kill()  # with whatever the action left running
                if self._contained and self._is_detached:
                    yield from self._pace.do(self._contained.remove, True)
                # Also outside its group, where `timeout` puts a command: the next attempt must have the files alone.
                yield from self._outlast_stragglers(self._processes)
            elif runner:
                if self._exit.get("started"):  # else it has run no program, and looking is not free
                    yield from self._outlast_stragglers(
                        lambda: list({*processes.find(group=self.group)} - {runner.pid})
                    )
            elif processes.group_exists(self.group):
                yield from self._outlast_stragglers(lambda: processes.find(group=self.group))
            if self._substitutions and (failure := self._substitutions.failure()):
                self._note_exit({"status": failure[0], "error": failure[1]})
        finally:
            self.group = None
            result["seconds"] = self._seconds_since(began)
            result["usage"] = meter.end(self._exit.get("totals") if self._exit else None)
            tail = pipes.finish()
            if runner:
                # What a process holds on a GPU stays held, and that GPU is about to be leased again.
                had_gpus = order.get("env", {}).get("CUDA_VISIBLE_DEVICES")
                worker.runners.give_back(runner, reusable=not (had_gpus or self.stopped_for))
            else:
                worker.relay.give_back(pipes)
            for path in scratch:
                remove(path)
        if self._contained and self._is_detached:
            del result["usage"]  # it is that of the engine's command
        if tail:
            result["tail"] = tail
        if checkpoint and (result["cause"] != "ok" or self.stopped_for):
            result["advanced"] = (yield from self._pace.do(lambda: stamp(checkpoint, -1), True)) not in (None, before)

    def _watch_substitutions(self, order: Message, scratch: list[str], folder: str | None = None) -> Message:
        """The order with a script that fails if a `<(...)` or `>(...)` in it does."""
        key = "setup" if "action" in order else "command"
        script = order.get(key)
        if type(script) is not str or not ("<(" in script or ">(" in script):
            return order
        from pwflow.remote.shell import Substitutions, watched

        if key == "setup":  # which goes on as a runner, for other attempts too
            return {**order, key: watched(script)}
        self._substitutions = Substitutions(script, folder)
        scratch.append(self._substitutions.notes)
        return {**order, key: self._substitutions.script}

    def _in_container(self, activated: ActivatedEnv, order: Message, scratch: list[str]) -> Steps:
        """Returns the order that takes the place of the task's."""
        from pwflow.remote.software.containers import ContainerCall

        arguments = self._worker, activated, order, self._written, scratch
        self._contained = contained = yield from self._pace.do(lambda: ContainerCall(*arguments), True)
        yield from self._worker.lease.held()
        return contained.order

    @property
    def _is_detached(self) -> bool:
        return bool(self.activated and self.activated.engine and self.activated.engine.is_detached)

    def _command_exited(self, status: int) -> None:
        self._exited(self._contained.outcome(status) if self._contained else {"status": status})

    def _watch_clock(self, deadline: float) -> None:
        left = deadline - self._worker.lease.working_time()
        if left > 0:
            self._pace.after(max(left, 0.05), lambda: self._watch_clock(deadline))
        elif self.group:
            self.stop("timeout", self._worker.settings["grace"])

    def _exited(self, outcome: Message) -> None:
        self._exit = outcome
        self._pace.wake()

    def _note_exit(self, outcome: Message) -> None:
        status = outcome["status"]
        if status:
            self._result.update(cause="exit", status=status, detail=outcome.get("error", ""))
            if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or outcome.get("memory"):
                kills = memory_kills()
                self._result.update(cause="memory", confirmed=kills != self._worker.memory_kills)
                self._worker.memory_kills = kills

    def _writers(self) -> list[int]:
        """The processes of its group that have an output open."""
        written = [os.path.realpath(path) for path in self._written]
        others = set(processes.find(group=self.group)) - {self.group or 0}
        return [pid for pid in others if processes.is_writing(pid, written)]

    def _is_still_at_work(self) -> bool:
        # The process ids that a container notes may be its own.
        return bool(
            (self._substitutions and not self._contained and self._substitutions.is_reading()) or self._writers()
        )

    def _outlast_stragglers(self, find: Callable[[], list[int]]) -> Steps:
        """A process that the command left behind, as `> >(gzip > out)` does, may still be writing."""
        clock = self._worker.lease.working_time
        began = busy_at = clock()
        late_writers = None
        while left := (self._processes if self.stopped_for else find)():
            if not late_writers and clock() - busy_at > _STRAGGLER_PATIENCE / 4:
                late_writers = LateWriters(self._written or self._order.get("watched", []))
            if self._killing:
                processes.send(left, signal.SIGKILL)
            elif self.stopped_for or (self._result["cause"] == "ok" and self._is_still_at_work()):
                busy_at = clock()
            elif self._result["cause"] == "ok" and late_writers and late_writers.are_among(left):
                busy_at = clock()
            elif clock() - busy_at > _STRAGGLER_PATIENCE:
                self._result["stragglers"] = len(left)
                self._killing = True
                continue
            yield from self._pace.sleep(min(0.002 + (clock() - began) / 4, 0.5) if self._worker.lease.is_held else 0.5)


def _write_list(path: str, inputs: list[str]) -> str:
    make_folders(os.path.dirname(path))
    with open(path, "wb") as file:
        file.writelines(os.fsencode(name) + b"\n" for name in inputs)
    return path


# Tells background processes that have yet to write a task's output from those that would never end by themselves.


_TIMES = slice(11, 15)
"""In /proc/PID/stat, counted from the field after the program's name."""
_BUSY = 0.1 * os.sysconf("SC_CLK_TCK")
_MEASURED_OVER = 0.5
_BACKGROUND = re.compile(r"(?<![&|<>])&(?![&>])")
_ENDLESS = re.compile(r"\b(while|until|watch|infinity)\b|\btail\b[^;|&]* -[fF]")


class LateWriters:
    """For a command that has ended without a `wait`. Killing these would pass off part of an output as the whole."""

    def __init__(self, outputs: list[str]) -> None:
        names = "(" + "|".join(map(re.escape, outputs)) + r")(?![\w.-])" if outputs else "(?!)"
        self._names_output = re.compile(r"(?<![\w.-])" + names).search
        self._writes_output = re.compile(r"(>\s*|\b(tee|mv|cp|touch)\s([^;&|\n]*\s)?)['\"]?(\./)?" + names).search
        self._ticks: dict[int, int] = {}
        self._measured_at = monotonic()
        self._is_busy = False

    def are_among(self, pids: list[int]) -> bool:
        commands = [os.fsdecode(read_proc(pid, "cmdline")).split("\0") for pid in pids]
        if not any(self._names_output(word) for words in commands for word in words[1:]):
            return False
        scripts = {word for words in commands if "-c" in words for word in words[words.index("-c") + 1 :]}
        return self._are_busy(pids) or any(map(self._writes_in_background, scripts))

    def _are_busy(self, pids: list[int]) -> bool:
        if (seconds := monotonic() - self._measured_at) > _MEASURED_OVER:
            ticks = {pid: sum(map(int, read_proc(pid, "stat").rpartition(b")")[2].split()[_TIMES])) for pid in pids}
            used = sum(max(0, now - self._ticks.get(pid, 0)) for pid, now in ticks.items())
            self._ticks, self._measured_at, self._is_busy = ticks, monotonic(), used > _BUSY * seconds
        return self._is_busy

    def _writes_in_background(self, script: str) -> bool:
        """A subshell shows the whole script of its parent, so it may be running any of the background parts."""
        parts = [_command_before(script, found.start()) for found in _BACKGROUND.finditer(script)]
        return any(map(self._writes_output, parts)) and not any(map(_ENDLESS.search, parts))


def _command_before(script: str, end: int) -> str:
    depth = 0
    for token in reversed(list(re.finditer(r"[(){};\n]|\b(?:for|while|until|done)\b", script[:end]))):
        if token[0] in (")", "}", "done"):
            depth += 1
        elif not depth:
            return script[token.end() : end]
        elif token[0] not in (";", "\n"):
            depth -= 1
    return script[:end]
