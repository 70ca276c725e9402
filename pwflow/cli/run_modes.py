"""The modes that look at a run, wait for it or cancel it. No workflow is loaded, and no lock is taken.

They reach a run through its folder alone, so they work from any machine that sees it.
"""

from __future__ import annotations

import gc
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from pwflow.cli.arguments import UserRequest, parse_arguments
from pwflow.cli.output import ending_of, save, say
from pwflow.config.units import count
from pwflow.errors import PwflowError, suggest
from pwflow.model.paths import key_of, show_name
from pwflow.state.lock import OtherRun, ask_to_cancel
from pwflow.state.runs import (
    BAD_VALUE,
    LogReader,
    choose_run,
    end_of,
    folder_of,
    going_runs,
    has_event,
    is_going,
    last_to_end,
    list_runs,
    mentions,
    signal_of,
    workers_of,
)
from pwflow.views import console
from pwflow.views.failures import quote
from pwflow.views.history import History
from pwflow.views.status import RunStatus, UnseenOutput, describe_run, read_history, runs_table
from pwflow.views.tally import Tally
from pwflow.views.task_log import TaskLog, repeat_command

_REFRESH = 0.5
_BETWEEN_LINES = 10.0
_MOST_CANDIDATES = 2000  # among more names than this, no near miss is looked for
_FAILED = 2
_PAUSE = 0.1


def look(request: UserRequest) -> int:
    if words := [*request.targets, *request.params]:
        raise PwflowError(f"--{request.mode} takes no target, but '{words[0]}' is given; --run chooses a run")
    runs = list_runs() if request.run is None else [choose_run(request.run)]
    going = going_runs() if request.run is None else []
    try:
        if request.mode == "cancel":
            return _cancel(None if request.run is None else runs[0])
        if request.mode == "wait" and runs:
            return _wait(going or [_with_orphans(runs) or last_to_end(runs)])
        if request.mode in ("status", "watch") and going:
            if len(going) > 1 and not request.as_json:
                say(f"{len(going)} runs are going; this is the newest, and --runs lists them")
            runs = going
        elif request.mode in ("status", "watch") and (killed := _with_orphans(runs)):
            runs = [killed]
        return _look_at(runs, request)
    except BAD_VALUE:  # a damaged value has got past the reader; if there is none, this is a bug
        for run in runs + ([] if request.compare is None else [choose_run(request.compare)]):
            LogReader(run).check_fields()
        raise


def _with_orphans(runs: list[str]) -> str | None:
    """The newest of these runs whose tasks still run without a master. A later run must not hide them."""
    killed = (run for run in runs if not end_of(run)) if workers_of(None) else ()
    return next((run for run in killed if RunStatus(Tally(run)).lingering), None)


def tell_how(request: UserRequest, hash_limit: int) -> int:
    from pwflow.state.folder import read_records
    from pwflow.views import how

    gc.disable()
    lineage = how.Lineage(read_records(), hash_limit)
    told = [lineage.of(path) for path in (request.subject, *request.targets)]
    print("\n".join(map(json.dumps, told)) if request.as_json else "\n\n".join("\n".join(how.lines(it)) for it in told))
    return 0


def _look_at(runs: list[str], request: UserRequest) -> int:
    if request.mode == "runs":
        summaries = [describe_run(run) for run in list_runs()]
        print(json.dumps([run._asdict() for run in summaries]) if request.as_json else "\n".join(runs_table(summaries)))
        return 0
    if not runs:
        raise PwflowError("no run has left a log in this folder")
    if request.mode == "watch":
        return _watch(runs[0], request.as_json)
    gc.disable()  # a log's events hold no cycles
    if request.mode == "log":
        _show_log(request.subject, runs, request.as_json)
    elif request.mode == "status":
        _show(RunStatus(Tally(runs[0])), request.as_json)
    elif request.mode == "report":
        ending_of(request.subject, (".html", ".htm"), "--report")
        other = None if request.compare is None else _history([choose_run(request.compare)])
        from pwflow.views.report import render

        save(request.subject, render(_history(runs), other))
    else:
        from pwflow.views.exports import FORMATS, to_wfformat

        convert = FORMATS[ending_of(request.subject, FORMATS, "--export")]
        history, _ = _history(runs, with_commands=convert is to_wfformat)
        if convert is to_wfformat and not history.successes():
            raise PwflowError(f"no task of run {history.run} has succeeded, and WfFormat needs at least one")
        save(request.subject, convert(history))
    return 0


def _warn_of_damage(reader: LogReader) -> None:
    if reader.damaged:
        lines = count(len(reader.damaged), "line")
        say(f"warning: {reader.path}:{reader.damaged[0]}: passed over {lines} of damage")


def _show(status: RunStatus, as_json: bool) -> None:
    _warn_of_damage(status.reader)
    if as_json:
        print(json.dumps(status.data()), flush=True)
        return
    from pwflow.views.panel import Painter

    print("\n".join(Painter(console.can_redraw(1)).paint(status.lines(console.size_of(1)[0]))), flush=True)


def _watch(run: str, as_json: bool) -> int:
    status, has_ended = RunStatus(Tally(run)), _watcher_of(run)
    unseen = None if as_json else UnseenOutput(run)

    def show_unseen() -> None:
        if unseen and (lines := unseen.read()):
            sys.stdout.buffer.write(console.ERASE * console.can_redraw(1))
            print(*lines, sep="\n", flush=True)

    def refresh() -> None:
        time.sleep(_REFRESH)
        status.is_over = has_ended()
        status.refresh()
        show_unseen()

    show_unseen()
    if console.can_redraw(1) and not as_json:
        _redraw_until_over(status, refresh)
    said, said_at = None, 0.0
    while status.is_going:
        now = status.state, status.tally.counts
        if now != said and (as_json or not said or status.now - said_at > _BETWEEN_LINES):
            said, said_at = now, status.now
            print(json.dumps(status.data()) if as_json else status.line(), flush=True)
        refresh()
    if status.tally.end and "next" in status.tally.end:
        return _watch(status.tally.end["next"], as_json)
    _show(status, as_json)
    return 0 if status.state == "done" else 2


def _redraw_until_over(status: RunStatus, refresh: Callable[[], object]) -> None:
    from pwflow.views.panel import Painter

    painter, screen = Painter(is_terminal=True), sys.stdout.buffer
    try:
        while status.is_going:
            if console.is_in_front(1):
                width, height = console.size_of(1)
                screen.write(console.draw(painter.paint(status.lines(width, max(4, height - 2)), width)))
                screen.flush()
            refresh()
    finally:
        screen.write(console.ERASE)


def _history(runs: list[str], with_commands: bool = False) -> tuple[History, RunStatus]:
    """The history of the newest of these runs that started a task."""
    run = next((run for run in runs if has_event(run, "attempt_started")), runs[0])
    if run != runs[0]:
        say(f"the last run started no task, so this is of {run}")
    history, status = read_history(run, with_commands)
    _warn_of_damage(status.reader)
    return history, status


def _show_log(name: str, runs: list[str], as_json: bool) -> None:
    log = _find(name, runs)
    _warn_of_damage(log.reader)
    goes_on = is_going(log.run)
    heading, command = _repetition(log)
    if as_json:
        print(json.dumps(log.data(goes_on) | {"repeat": command}))
    else:
        print("\n".join([*log.lines(goes_on), "", heading, "", command]))


def _find(name: str, runs: list[str]) -> TaskLog:
    """The task's log in the newest run that has the task."""
    names = {name, key_of(name or ".", os.getcwd())}
    others: set[str] = set()
    for run in runs:
        if not mentions(run, names) and (len(others) > _MOST_CANDIDATES or not has_event(run, "attempt_started")):
            continue  # it has neither the task nor a name worth suggesting
        log = TaskLog(run, names)
        if log.attempts or log.has_failed:
            return log
        if tasks := log.of_rule:
            task = next(filter(tasks.get, tasks), None) or list(tasks)[-1]
            which = "first that failed" if tasks[task] else "last"
            say(f"{name} started {count(len(tasks), 'task')}; this is the {which}")
            return TaskLog(run, {task})
        others |= log.others
    holding = sorted(other for other in others if name in other)
    near = f" (did you mean '{show_name(holding[0])}'?)" if holding else ""
    near = near or (suggest(name, others) if len(others) <= _MOST_CANDIDATES else "")
    where = f"run {runs[0]}" if len(runs) == 1 else f"any of the {len(runs)} runs that are kept"
    raise PwflowError(f"'{show_name(name)}' has not been started in {where}{near}")


def _repetition(log: TaskLog) -> tuple[str, str]:
    """A heading, and a command that repeats the last attempt or else has pwflow redo the task."""
    if log.attempts:
        attempt = list(log.attempts.values())[-1].started
        command = repeat_command(attempt, log.workdirs.get(attempt["host"], os.getcwd()))
        if command:
            host = f" on {attempt['host']}" if attempt["host"] in log.workdirs.keys() - {"localhost"} else ""
            variables = dict.fromkeys(re.findall(r'"\$\{(\w+)\?\}"', command))
            uses = "".join(f", with {_meaning(name, attempt.get('env', {}))}" for name in variables)
            return f"To repeat attempt {attempt['attempt']} by hand{host}{uses}:", command
    words = ["pwflow", *_workflow_arguments(log.arguments), "--force", "--", log.task]
    return "To run it again:", " ".join(map(quote, words))


def _meaning(variable: str, env: Mapping[str, str]) -> str:
    """Says what a variable in a repeated command must hold. The log has no value of `env`, so the user sets it."""
    name = variable.removeprefix("TASK_")
    if name != variable and env.get(name) == f"\0{variable}\0":
        return f"${variable} set to the task's {name}"
    return f"${variable} as it was"


def _workflow_arguments(arguments: Sequence[str]) -> list[str]:
    """Those of a run's arguments that say which workflow it is, and where it runs."""
    try:  # the parser looks at paths, which cannot hold the NULs that mark a masked value
        request = parse_arguments([word.replace("\0", "\1") for word in arguments])
    except PwflowError:
        return []
    words = [f"{name}={value}" for name, value in request.params.items()]
    words += ["-f", str(request.flags["file"])] if "file" in request.flags else []
    words += ["--profile", request.flags["profile"]] if "profile" in request.flags else []
    words += [word for path in request.flags.get("params", ()) for word in ("--params", path)]
    words += [f"--set={each.rule}.{each.key}={each.text}" for each in request.flags.get("rules", ())]
    words += ["-F", str(request.flags["hosts"])] if "hosts" in request.flags else []
    words += ["-j", str(request.flags["jobs"])] if request.flags.get("jobs") else []
    return [word.replace("\1", "\0") for word in words]


def _wait(runs: list[str]) -> int:
    """Returns the highest of the runs' exit statuses."""
    return max(map(_wait_for, runs))


def _wait_for(run: str) -> int:
    _await_end(run)
    while (end := end_of(run)) and "next" in end:
        _await_end(run := end["next"])
    if end and end["outcome"] == "done":
        return 0
    status = RunStatus(Tally(run), is_over=True)
    say("\n".join([f"run {run}: {status.state}; {status.summary()}", *status.notes()]))
    return 128 + (signal_of(run) or signal.SIGINT) if status.state == "interrupted" else _FAILED


def _watcher_of(run: str) -> Callable[[], bool]:
    """A function that tells whether the run's master is gone. It finds that out sooner than a single look can."""
    try:
        return OtherRun(folder_of(run), run).is_dead
    except (FileNotFoundError, ValueError):
        return lambda: True
    except OSError as error:
        raise PwflowError(f"cannot read {error.filename}: {error.strerror}") from None


def _await_end(run: str) -> None:
    has_ended = _watcher_of(run)
    while not has_ended():
        time.sleep(_PAUSE)


def _cancel(run: str | None) -> int:
    """Returns when the run has stopped. None stands for the only one that is going."""
    going = going_runs()
    if run is None and len(going) > 1:
        raise PwflowError(f"{len(going)} runs are going in this folder; name one with --run: {', '.join(going)}")
    run = run or next(iter(going), None)
    while run and (end := end_of(run)) and "next" in end:
        run = end["next"]
    if run is None or run not in going_runs():
        if not _stop_orphans(run):
            say(f"run {run} is not going" if run else "no run is going in this folder")
        return 0
    _stop(run)
    while (end := end_of(run)) and "next" in end:
        _stop(run := end["next"])
    if not end:  # its master turned out to be dead
        _stop_orphans(run)
    say(f"run {run} has stopped")
    return 0


def _stop_orphans(run: str | None) -> bool:
    """End the tasks that have outlived this run's master, or any master. Returns whether there were some."""
    if not (workers := [worker for worker in workers_of(None) if not worker.is_over]):
        return False
    from pwflow.state.lingering import ask_to_stop, run_of

    dead = {run_of(worker.name) for worker in workers}.difference(going_runs())
    if run:
        taken = {each.get("taken_from", "") for each in RunStatus(Tally(run), is_over=True).lingering}
        dead &= {run, *map(run_of, taken)}
    for each in dead:
        try:
            ask_to_stop(each)
        except OSError as error:
            raise _refusal(each, error) from None
    for worker in workers:
        while run_of(worker.name) in dead and not worker.is_over:
            time.sleep(_PAUSE)
            worker.refresh()
    if dead:
        say(f"the tasks that had outlived run {', '.join(sorted(dead))} have stopped")
    return bool(dead)


def _refusal(run: str, error: OSError) -> PwflowError:
    hint = "; only its owner can" * isinstance(error, PermissionError)
    return PwflowError(f"cannot cancel run {run}: {error.strerror}{hint}")


def _stop(run: str) -> None:
    try:
        request = ask_to_cancel(folder_of(run), run)
    except FileNotFoundError:
        return
    except OSError as error:
        raise _refusal(run, error) from None
    _await_end(run)
    with suppress(OSError):
        os.unlink(request)
