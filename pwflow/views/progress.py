"""A run's events on standard error: plain lines, and on a terminal the live display. Standard output is the tasks'."""

from __future__ import annotations

from collections import Counter, deque
from functools import cached_property
from typing import TYPE_CHECKING

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.paths import show_name
from pwflow.state.runlog import Event
from pwflow.views.console import Console, has_terminal_alone
from pwflow.views.copies import Copies

if TYPE_CHECKING:
    from pwflow.views.failures import FailureGroups
    from pwflow.views.live import Live

_MOST_REPORTS = 20
_REPORTS_A_GROUP = 3
_MOST_ALIKE = 20
_MOST_GROUPS = 8
_FEW_TASKS = 20
_MOST_NAMES = 10


def show_locality(local_bytes: int, input_bytes: int) -> str:
    return f"{local_bytes / input_bytes:.0%} of {show_size(input_bytes)} read locally"


class Progress:
    def __init__(self, console: Console, silent: bool, live: bool = False) -> None:
        """`live` allows the display, where the terminal is fit for it."""
        self._console = console
        self._silent = silent
        self._name_hosts = False
        self._begun = 0
        self._unfinished: set[str] = set()
        self._reports = 0
        self._said: set[object] = set()
        self._alike: Counter[object] = Counter()
        self._input_bytes = self._local_bytes = 0
        self._copies = Copies()
        self._for_display: deque[Event] | None = deque() if live and not silent and has_terminal_alone() else None
        self._display: Live | None = None
        self._handlers = {name[4:]: getattr(self, name) for name in vars(Progress) if name.startswith("_on_")}

    @cached_property
    def _failures(self) -> FailureGroups:
        from pwflow.views.failures import FailureGroups

        return FailureGroups()

    def start_display(self, run: str) -> None:
        """Call once no question will be asked on the terminal any more."""
        if self._for_display is not None:
            from pwflow.views.live import Live

            self._display = Live(self._console, run, self._for_display)

    def close(self) -> None:
        if self._display:
            self._display.close()
        self._display = None

    def show(self, event: Event) -> None:
        if self._for_display is not None and event["event"] not in ("output", "located"):
            self._for_display.append(event)
        if handler := self._handlers.get(event["event"]):
            handler(event)

    def _say(self, text: str, once: object = None) -> None:
        if once not in self._said:
            self._console.say("pwflow: " + text)
        if once:
            self._said.add(once)

    def _say_unless_common(self, kind: object, text: str) -> None:
        self._alike[kind] += 1
        most = _REPORTS_A_GROUP if self._display else _MOST_ALIKE
        if self._alike[kind] <= most:
            self._say(text + " (more like this are not shown)" * (self._alike[kind] == most))

    def _on_planned(self, event: Event) -> None:
        self._name_hosts = event["hosts"] != ["localhost"]

    def _on_attempt_started(self, event: Event) -> None:
        if "input_bytes" in event:
            self._input_bytes += event["input_bytes"]
            self._local_bytes += event["local_bytes"]
        if "copy" in event:
            self._copies.started.add(event["id"])
        if self._silent or (self._display and event["total"] > _FEW_TASKS):
            return
        if event["task"] not in self._unfinished:
            self._unfinished.add(event["task"])
            self._begun += 1
        line = f"[{self._begun}/{max(self._begun, event['total'])}] {show_name(event['task'])}"
        if self._name_hosts:
            line += f" on {event['host']}"
        if "copy" in event:
            line += " (a copy)"
        elif event["attempt"] > 1:
            line += f" (attempt {event['attempt']})"
        self._console.say(line, may_drop=True)

    def _on_attempt_ended(self, event: Event) -> None:
        name = show_name(event["task"])
        for copy in event.get("kept", ()):
            self._say(f"{name}: what was there before is kept as {show_name(copy)}")
        if "stragglers" in event:
            self._say(f"warning: {name} left processes running in the background, and they were killed")
        if event["cause"] == "ok":
            self._unfinished.discard(event["task"])
            if "saved" in event:
                self._copies.ended(event)
        elif "dismissed" in event:
            self._copies.ended(event)
            if "failure" in event:
                from pwflow.views.failures import cause_of

                text = f"{name} failed on {event['host']}, and goes on elsewhere: {cause_of(event['failure'])}"
                self._say_unless_common("copy", text)
        elif event.get("evicted"):
            then = ", and will start again" * event["again"]
            self._say_unless_common(
                "evicted", f"{name} was cut short as {event.get('member', event['host'])} left{then}"
            )
        elif event["cause"] not in ("lost", "cancelled"):
            from pwflow.views.failures import cause_of, failed_on

            if not event["again"]:
                self._failures.note_attempt(event)
            elif event["advanced"]:
                self._say(f"{name} goes on from its checkpoint ({cause_of(event)})")
            else:
                text = f"{name} failed on {failed_on(event)}, and will be tried again: {cause_of(event)}"
                self._say_unless_common((event["place"], event["cause"]), text)

    def _on_task_failed(self, event: Event) -> None:
        from pwflow.views.failures import cause_of, report

        group, attempt = self._failures.add(event)
        if len(group.tasks) <= (1 if self._display else _REPORTS_A_GROUP) and self._reports < _MOST_REPORTS:
            self._reports += 1
            self._console.say(report(event, attempt))
        elif not self._display:
            cause = cause_of(attempt) if attempt else event["cause"]
            self._say_unless_common(group, f"{show_name(event['task'])} failed: {cause}")

    def _on_task_fenced(self, event: Event) -> None:
        self._say(
            f"an earlier run may have left tasks running on {event['host']}; they are redone once they have been "
            f"ended there, or in {show_duration(event['seconds'])} at the latest",
            once=("fenced", event["host"]),
        )

    def _on_host_up(self, event: Event) -> None:
        self._name_hosts |= event["host"] != "localhost"
        if event["again"]:
            self._say(f"{event['host']} answers, and joins the run")
        if not (event["shared"] or event.get("staged") or ("apart", event["host"]) in self._said):
            self._said.add(("apart", event["host"]))
            folder = show_name(event["workdir"])
            self._say_unless_common("apart", f"warning: {folder} on {event['host']} is not the master's working folder")

    def _on_host_lost(self, event: Event) -> None:
        if not event["again"]:
            what = "is lost" if event["was_up"] else "is left out"
            self._say(f"warning: {event['host']} {what}: {event['cause']}")

    def _on_host_draining(self, event: Event) -> None:
        if event["cause"] != "it is idle":
            self._say_unless_common(event["cause"], f"{event['host']} is leaving the run, since {event['cause']}")

    def _on_host_retired(self, event: Event) -> None:
        self._say(f"warning: {event['host']} is retired: {count(event['failures'], 'task')} in a row failed only there")

    def _on_software(self, event: Event) -> None:
        if not self._silent:
            where = f" on {event['host']}" * (event["host"] != "localhost" and event["did"] != "stored")
            took = f" in {show_duration(event['seconds'])}" if "seconds" in event else ""
            text = f"{event['did']} {show_name(event['name'])}{where}{took}"
            self._say_unless_common((event["key"], event["did"]), text)

    def _on_savings(self, event: Event) -> None:
        self._copies.estimate = event

    def _on_interrupted(self, event: Event) -> None:
        if event["grace"]:
            self._say(f"interrupted; tasks have {show_duration(event['grace'])} to stop (Ctrl-C again kills them now)")

    def _on_warning(self, event: Event) -> None:
        self._say("warning: " + event["text"])

    def _on_note(self, event: Event) -> None:
        self._say(event["text"])

    def _sum_up_failures(self) -> None:
        from pwflow.views.task_log import quote

        groups = self._failures.largest_first()
        lines = "".join(f"\n  {line}" for line in self._failures.lines(_MOST_GROUPS, self._name_hosts))
        hint = f"\n  For more on a task: pwflow --log {show_name(quote(groups[0].tasks[0]))}"
        self._say(f"the failures, by cause:{lines}{hint}")

    def _on_run_ended(self, event: Event) -> None:
        self.close()
        if self._reports and len(event["failed"]) + len(event["optional_failed"]) > 1:
            self._sum_up_failures()
        if self._copies.started and not self._silent:
            self._say(self._copies.summary())
        done = f"{count(event['ran'], 'task')} done in {show_duration(event['seconds'])}"
        if event["up_to_date"]:
            done += f", {event['up_to_date']:,} up to date"
        if self._input_bytes:
            done += ", " + show_locality(self._local_bytes, self._input_bytes)
        if event["optional_failed"]:
            done += f", {len(event['optional_failed']):,} optional failed"
        if event["outcome"] != "done":
            failed = event["failed"]
            most = _MOST_NAMES if len(failed) <= _MOST_NAMES else 1  # the groups have named more
            names = ", ".join(map(show_name, failed[:most])) + ", ..." * (len(failed) > most)
            done += f", {event['not_run']:,} not run" * bool(event["not_run"])
            self._say(f"{done}; {len(failed):,} failed: {names}" if failed else f"stopped with {done}")
        elif not self._silent:
            self._say(done if event["ran"] or event["optional_failed"] else "nothing to do")
