"""A job as one bash script, for a host that has neither make nor pwflow. It echoes and complains as we would."""

from __future__ import annotations

from shlex import join, quote

from pwflow.frontends.makefile import SUBMAKE
from pwflow.frontends.makefile.building.jobs import Job
from pwflow.frontends.makefile.text import to_system
from pwflow.remote.processes import MARK

# Whatever the job starts shares the cores that it was given.
_JOBSERVER = """\
exec 8<> <(:) 9>&8
printf '%*s' "$((${PWFLOW_CORES:-1} - 1))" '' | tr ' ' + >&9
flags="-j${PWFLOW_CORES:-1} --jobserver-auth=8,9"
before=${MAKEFLAGS%% -- *}
export MAKEFLAGS="$before $flags${MAKEFLAGS:${#before}}"\
"""


def script_of(job: Job, marks: str, speaker: str, is_silent: bool) -> str:
    lines = [f'export {MARK}="${MARK} "{quote(marks)}']
    if any(command.recursive for command in job.commands):
        lines.append(_JOBSERVER)
    for command in job.commands:
        if command.echo is not None:
            lines.append(f"printf '%s\\n' {quote(command.echo)}")
        if not command.argv:
            continue
        # With `exec`, a word is the program and never bash's own.
        run = f"({f'{SUBMAKE}=1 ' * (command.recursive and job.runs_make)}exec -- {join(command.argv)})"
        where = command.describe(job.target.name)
        if command.may_fail:
            lines.append(f"{run} || " + (":" if is_silent else _complaint(f"{speaker}: {where}", "$? (ignored)")))
        elif job.is_optional:
            lines.append(run)
        else:
            lines.append(f"{run} || {{ status=$?; {_complaint(f'{speaker}: *** {where}', '$status')}; exit $status; }}")
    return "\n".join(lines)


def by_hand(job: Job) -> str:
    """Only its commands, for someone who wants to repeat them."""
    lines = [join(command.argv) + " || true" * command.may_fail for command in job.commands if command.argv]
    return to_system("\n".join(lines))


def _complaint(text: str, status: str) -> str:
    return f"""printf '%s Error %s\\n' {quote(text)} "{status}" >&2"""
