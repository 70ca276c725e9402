"""`--log TASK`."""

from __future__ import annotations

import json
import os

from pwflow.cli.arguments import parse_arguments
from pwflow.cli.looking import warn_of_damage
from pwflow.errors import PwflowError, suggest
from pwflow.graph.paths import key_of, show_name
from pwflow.store.runlog import Event
from pwflow.store.runs import first_event, is_going, mentions
from pwflow.views.by_hand import quote, repeat_command, variables_in
from pwflow.views.task_log import TaskLog

_MOST_CANDIDATES = 2000


def show_log(name: str, runs: list[str], as_json: bool) -> int:
    log = _find(name, runs)
    warn_of_damage(log.reader)
    goes_on = is_going(log.run)
    heading, command = _repetition(log)
    if as_json:
        print(json.dumps(log.data(goes_on) | {"repeat": command}))
    else:
        print("\n".join([*log.lines(goes_on), "", heading, "", command]))
    return 0


def _find(name: str, runs: list[str]) -> TaskLog:
    """In the newest run that has the task."""
    names = {name, key_of(name or ".", os.getcwd())}
    others: set[str] = set()
    for run in runs:
        if not mentions(run, names) and (len(others) > _MOST_CANDIDATES or not first_event(run, "attempt_started")):
            continue  # it has neither the task nor a name worth suggesting
        log = TaskLog(run, names)
        if log.attempts or log.failure:
            return log
        others |= log.others
    holding = sorted(other for other in others if name in other)
    near = f" (did you mean '{show_name(holding[0])}'?)" if holding else ""
    near = near or (suggest(name, others) if len(others) <= _MOST_CANDIDATES else "")
    where = f"run {runs[0]}" if len(runs) == 1 else f"any of the {len(runs)} runs that are kept"
    raise PwflowError(f"'{show_name(name)}' has not been started in {where}{near}")


def _repetition(log: TaskLog) -> tuple[str, str]:
    if log.attempts:
        attempt = list(log.attempts.values())[-1]
        command = repeat_command(attempt, log.workdirs.get(attempt["host"], os.getcwd()))
        if command:
            host = f" on {attempt['host']}" if attempt["host"] in log.workdirs.keys() - {"localhost"} else ""
            uses = "".join(f", with {_meaning(name, attempt)}" for name in variables_in(command))
            return f"To repeat attempt {attempt['attempt']} by hand{host}{uses}:", command
    words = ["pwflow", *_workflow_arguments(log.arguments), "--force", "--", log.task]
    return "To run it again:", " ".join(map(quote, words))


def _meaning(variable: str, attempt: Event) -> str:
    """The log holds no value of `env`, so the user has to set it."""
    name = variable.removeprefix("TASK_")
    if name != variable and attempt.get("env", {}).get(name) == f"\0{variable}\0":
        return f"${variable} set to the task's {name}"
    return f"${variable} as it was"


def _workflow_arguments(arguments: list[str]) -> list[str]:
    """Those that say which workflow it is, and where it runs. No path may hold the NULs that mark a hidden value."""
    try:
        request = parse_arguments([word.replace("\0", "\1") for word in arguments])
    except PwflowError:
        return []
    words = [f"{name}={value}" for name, value in request.params.items()]
    words += ["-f", str(request.flags["file"])] if "file" in request.flags else []
    words += ["-F", str(request.flags["hosts"])] if "hosts" in request.flags else []
    words += ["-j", str(request.flags["jobs"])] if request.flags.get("jobs") else []
    return [word.replace("\1", "\0") for word in words]
