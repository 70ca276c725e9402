"""A run's events as plain lines on standard error. Tasks keep standard output to themselves."""

from __future__ import annotations

from pwflow.graph.paths import show_name
from pwflow.store.runlog import Event
from pwflow.units import count, show_duration
from pwflow.views.console import Console

_MOST_REPORTS = 20
_MOST_NAMES = 10


class Progress:
    def __init__(self, console: Console, silent: bool) -> None:
        self._console = console
        self._silent = silent
        self._name_hosts = False
        self._begun = 0
        self._unfinished: set[str] = set()
        self._last_attempt: dict[str, Event] = {}
        self._reports = 0
        self._said: set[object] = set()

    def show(self, event: Event) -> None:
        handler = getattr(self, "_on_" + event["event"], None)
        if handler:
            handler(event)

    def _say(self, text: str, once: object = None) -> None:
        if once not in self._said:
            self._console.say("pwflow: " + text)
        if once:
            self._said.add(once)

    def _on_planned(self, event: Event) -> None:
        self._name_hosts = event["hosts"] != ["localhost"]

    def _on_attempt_started(self, event: Event) -> None:
        if self._silent:
            return
        if event["task"] not in self._unfinished:
            self._unfinished.add(event["task"])
            self._begun += 1
        line = f"[{self._begun}/{max(self._begun, event['total'])}] {show_name(event['task'])}"
        if self._name_hosts:
            line += f" on {event['host']}"
        if event["attempt"] > 1:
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
        elif event["cause"] not in ("lost", "cancelled"):
            from pwflow.views.failures import cause_of

            if not event["again"]:
                self._last_attempt[event["task"]] = event
            elif event["advanced"]:
                self._say(f"{name} goes on from its checkpoint ({cause_of(event)})")
            else:
                self._say(f"{name} failed on {event['host']}, and will be tried again: {cause_of(event)}")

    def _on_task_failed(self, event: Event) -> None:
        from pwflow.views.failures import cause_of, report

        attempt = self._last_attempt.pop(event["task"], None)
        self._reports += 1
        if self._reports <= _MOST_REPORTS:
            self._console.say(report(event, attempt))
        else:
            cause = cause_of(attempt) if attempt else event["cause"]
            self._console.say(f"pwflow: {show_name(event['task'])} failed: {cause}", may_drop=True)

    def _on_task_fenced(self, event: Event) -> None:
        self._say(
            f"an earlier run may have left tasks running on {event['host']}; they are redone once they have been "
            f"ended there, or in {show_duration(event['seconds'])} at the latest",
            once=("fenced", event["host"]),
        )

    def _on_host_up(self, event: Event) -> None:
        if event["again"]:
            self._say(f"{event['host']} answers, and joins the run")
        if not event["shared"]:
            folder = show_name(event["workdir"])
            self._say(
                f"warning: {folder} on {event['host']} is not the master's working folder", ("apart", event["host"])
            )

    def _on_host_lost(self, event: Event) -> None:
        if not event["again"]:
            what = "is lost" if event["was_up"] else "is left out"
            self._say(f"warning: {event['host']} {what}: {event['cause']}")

    def _on_host_retired(self, event: Event) -> None:
        self._say(f"warning: {event['host']} is retired: {count(event['failures'], 'task')} in a row failed only there")

    def _on_interrupted(self, event: Event) -> None:
        if event["grace"]:
            self._say(f"interrupted; tasks have {show_duration(event['grace'])} to stop (Ctrl-C again kills them now)")

    def _on_warning(self, event: Event) -> None:
        self._say("warning: " + event["text"])

    def _on_note(self, event: Event) -> None:
        self._say(event["text"])

    def _on_run_ended(self, event: Event) -> None:
        done = f"{count(event['ran'], 'task')} done in {show_duration(event['seconds'])}"
        if event["up_to_date"]:
            done += f", {event['up_to_date']:,} up to date"
        if event["optional_failed"]:
            done += f", {len(event['optional_failed']):,} optional failed"
        if event["outcome"] != "done":
            failed = event["failed"]
            names = ", ".join(map(show_name, failed[:_MOST_NAMES])) + ", ..." * (len(failed) > _MOST_NAMES)
            done += f", {event['not_run']:,} not run" * bool(event["not_run"])
            self._say(f"{done}; {len(failed):,} failed: {names}" if failed else f"stopped with {done}")
        elif not self._silent:
            self._say(done if event["ran"] or event["optional_failed"] else "nothing to do")
