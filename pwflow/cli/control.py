"""`--wait` and `--cancel`. They reach a run through its folder alone, so they work from any machine that sees it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from pwflow.cli.output import say
from pwflow.errors import PwflowError
from pwflow.state.lock import OtherRun, ask_to_cancel
from pwflow.state.runs import end_of, folder_of, going_runs, signal_of, workers_of
from pwflow.views.status import RunStatus
from pwflow.views.tally import Tally

_FAILED = 2
_PAUSE = 0.1


def wait(runs: list[str]) -> int:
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


def watcher_of(run: str) -> Callable[[], bool]:
    """A function that tells whether the run's master is gone. It finds that out sooner than a single look can."""
    try:
        return OtherRun(folder_of(run), run).is_dead
    except (FileNotFoundError, ValueError):
        return lambda: True
    except OSError as error:
        raise PwflowError(f"cannot read {error.filename}: {error.strerror}") from None


def _await_end(run: str) -> None:
    has_ended = watcher_of(run)
    while not has_ended():
        time.sleep(_PAUSE)


def cancel(run: str | None) -> int:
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
