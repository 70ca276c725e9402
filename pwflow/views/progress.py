"""What a run shows on its own standard error: a line for each event that matters, the live display, and the summary.

Standard output is the tasks'. Whatever only a failure or a terminal needs is imported when it comes up.
"""

from __future__ import annotations

import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.paths import show_first, show_name
from pwflow.views.console import ERASE, Console, has_terminal_alone, is_in_front, size_of

if TYPE_CHECKING:
    from pwflow.state import events
    from pwflow.views.failures import FailureGroups

_MOST_REPORTS = 20  # full accounts of failed tasks
_MOST_REPORTS_PER_GROUP = 3
_MOST_ALIKE = 20  # remarks of one kind
_MOST_GROUPS = 8
_FEW_TASKS = 20  # up to this many are announced one by one even above the live display
_MOST_NAMES = 10
_MOST_BACKLOG = 10_000  # while more pieces wait for standard error, the lines that announce tasks are dropped

_DELAY = 0.5  # the seconds before the live display appears; a run that is over by then never imports rich
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 1.0
_PAUSE_FACTOR = 100  # the live display pauses this many times as long as it took to draw
_MOST_LINES = 24
_STANDARD_ERROR = 2

_SAMPLING_GAP = 1.0  # a killed attempt's CPU time is as of its last sample, which may be this old
_CPU_NOISE = 0.2  # the share by which the same work may differ in CPU time


def show_locality(local_bytes: int, input_bytes: int) -> str:
    return f"{local_bytes / input_bytes:.0%} of {show_size(input_bytes)} read locally"


class Progress:
    """Listens to the run log. `show` hands each event to the method named `_on_` and its kind, if there is one."""

    def __init__(self, console: Console, silent: bool, live: bool = False) -> None:
        """`live` allows the display, where the terminal is fit for it."""
        self._console = console
        self._silent = silent
        self._name_hosts = False
        self._begun = 0
        self._names: dict[int | None, str] = {}  # of the rules that have one, by their numbers
        self._rule_of: list[int | None] = []
        self._unfinished: set[str] = set()
        self._reports = 0
        self._remarks: Counter[object] = Counter()  # how many of each kind have come up
        self._fenced_hosts: set[str] = set()
        self._unshared_hosts: set[str] = set()
        self._input_bytes = self._local_bytes = 0
        self._saved: dict[str, float] = {}  # by the cache, for each task
        self._speculation = SpeculationSummary()
        self._wants_display = live and not silent and has_terminal_alone()
        self._for_display: deque[events.LogEvent] = deque()
        self._display: LiveDisplay | None = None
        self._handlers: dict[str, Callable[[Any], None]] = {
            name[4:]: getattr(self, name) for name in vars(Progress) if name.startswith("_on_")
        }

    @cached_property
    def _failures(self) -> FailureGroups:
        from pwflow.views.failures import FailureGroups

        return FailureGroups()

    def start_display(self, run: str) -> None:
        """Call once no question will be asked on the terminal any more."""
        if self._wants_display:
            self._display = LiveDisplay(self._console, run, self._for_display)

    def close(self) -> None:
        if self._display:
            self._display.close()
        self._display = None

    def show(self, event: events.LogEvent) -> None:
        if self._wants_display and event["event"] not in ("output", "located"):
            self._for_display.append(event)
        if handler := self._handlers.get(event["event"]):
            handler(event)

    def _say(self, text: str) -> None:
        self._console.say("pwflow: " + text)

    def _say_first_few(self, kind: object, text: str) -> None:
        self._remarks[kind] += 1
        most = _MOST_REPORTS_PER_GROUP if self._display else _MOST_ALIKE
        if self._remarks[kind] <= most:
            self._say(text + " (more like this are not shown)" * (self._remarks[kind] == most))

    def _on_planned(self, event: events.PlannedEvent) -> None:
        self._name_hosts = event["hosts"] != ["localhost"]

    def _on_rule(self, event: events.RuleEvent) -> None:
        if event.get("named"):
            self._names[event["rule"]] = event["label"]

    def _on_tasks(self, event: events.TasksEvent) -> None:
        self._rule_of += event["rules"]

    def _on_attempt_started(self, event: events.AttemptStartedEvent) -> None:
        if "input_bytes" in event:
            self._input_bytes += event["input_bytes"]
            self._local_bytes += event["local_bytes"]
        if "copy" in event:
            self._speculation.started.add(event["id"])
        if self._silent or (self._display and event["total"] > _FEW_TASKS):
            return
        task = event["task"]
        if task not in self._unfinished:
            self._unfinished.add(task)
            self._begun += 1
        name = task if task.isprintable() and task[:1] != "." else show_name(task)  # most need no call
        line = f"[{self._begun}/{max(self._begun, event['total'])}] {name}"
        if self._name_hosts:
            line += f" on {event['host']}"
        if self._names and (rule := self._names.get(self._rule_of[event["node"]])):
            line += f" ({rule})"
        if "copy" in event:
            line += " (a copy)"
        elif "taken_from" in event:
            line += " (taken over)"
        elif event["attempt"] > 1:
            line += f" (attempt {event['attempt']})"
        if self._console.stderr.backlog() <= _MOST_BACKLOG:
            self._console.stderr.put(line)

    def _tell_kept(self, event: events.AttemptEndedEvent | events.CachedEvent) -> None:
        for path in event.get("kept", ()):
            self._say(f"{show_name(event['task'])}: what was there before is kept as {show_name(path)}")

    def _on_url(self, event: events.UrlEvent) -> None:
        sizes = " of ".join(show_size(size) for size in (event["done"], event["bytes"]) if size)
        text = f"{event['did']} {show_name(event['url'])}" + f" ({sizes})" * bool(sizes)
        if not self._silent:
            self._say(text) if event["done"] else self._say_first_few(event["did"], text)

    def _on_cached(self, event: events.CachedEvent) -> None:
        self._saved[event["task"]] = event["saved"]
        if event["fetched"] and not self._silent:
            self._say_first_few("cached", f"{show_name(event['task'])} is taken from the cache")
        self._tell_kept(event)

    def _on_attempt_ended(self, event: events.AttemptEndedEvent) -> None:
        if "kept" in event:
            self._tell_kept(event)
        if "stragglers" in event:
            name = show_name(event["task"])
            self._say(f"warning: {name} left processes running in the background, and they were killed")
        if event["cause"] != "ok":
            self._tell_why_unsuccessful(event)
            return
        self._unfinished.discard(event["task"])
        if "saved" in event:
            self._speculation.ended(event)

    def _tell_why_unsuccessful(self, event: events.AttemptEndedEvent) -> None:
        from pwflow.views.failures import cause_of, failed_on

        name = show_name(event["task"])
        if "dismissed" in event:
            self._speculation.ended(event)
            if "failure" in event:
                text = f"{name} failed on {event['host']}, and goes on elsewhere: {cause_of(event['failure'])}"
                self._say_first_few("copy", text)
        elif event.get("evicted"):
            then = ", and will start again" * event["again"]
            self._say_first_few("evicted", f"{name} was cut short as {failed_on(event)} left{then}")
        elif event["cause"] not in ("lost", "cancelled"):
            if not event["again"]:
                self._failures.note_attempt(event)
            elif event["advanced"]:
                self._say(f"{name} goes on from its checkpoint ({cause_of(event)})")
            else:
                text = f"{name} failed on {failed_on(event)}, and will be tried again: {cause_of(event)}"
                self._say_first_few((event["place"], event["cause"]), text)

    def _on_task_failed(self, event: events.TaskFailedEvent) -> None:
        from pwflow.views.failures import cause_of, report

        group, attempt = self._failures.add(event)
        if len(group.tasks) <= (1 if self._display else _MOST_REPORTS_PER_GROUP) and self._reports < _MOST_REPORTS:
            self._reports += 1
            rule = self._names.get(self._rule_of[event["node"]], "") if self._names else ""
            self._console.say(report(event, attempt, rule))
        elif not self._display:
            cause = cause_of(attempt) if attempt else event["cause"]
            self._say_first_few(group, f"{show_name(event['task'])} failed: {cause}")

    def _on_task_fenced(self, event: events.TaskFencedEvent) -> None:
        if event["host"] not in self._fenced_hosts:
            self._fenced_hosts.add(event["host"])
            when = f"once they have been ended there, or in {show_duration(event['seconds'])} at the latest"
            self._say(f"an earlier run may have left tasks running on {event['host']}; they are redone {when}")

    def _on_task_waits(self, event: events.TaskWaitsEvent) -> None:
        self._say_first_few(event["run"], event["text"])

    def _on_host_up(self, event: events.HostUpEvent) -> None:
        self._name_hosts |= event["host"] != "localhost"
        if event["again"]:
            self._say(f"{event['host']} answers, and joins the run")
        if not (event["shared"] or event.get("staged") or event["host"] in self._unshared_hosts):
            self._unshared_hosts.add(event["host"])
            folder = show_name(event["workdir"])
            self._say_first_few("apart", f"warning: {folder} on {event['host']} is not the master's working folder")

    def _on_host_lost(self, event: events.HostLostEvent) -> None:
        if not event["again"]:
            what = "is lost" if event["was_up"] else "is left out"
            self._say(f"warning: {event['host']} {what}: {event['cause']}")

    def _on_host_draining(self, event: events.HostDrainingEvent) -> None:
        if event["cause"] != "it is idle":
            self._say_first_few(event["cause"], f"{event['host']} is leaving the run, since {event['cause']}")

    def _on_host_retired(self, event: events.HostRetiredEvent) -> None:
        self._say(f"warning: {event['host']} is retired: {count(event['failures'], 'task')} in a row failed only there")

    def _on_software(self, event: events.SoftwareEvent) -> None:
        if not self._silent:
            where = f" on {event['host']}" * (event["host"] != "localhost" and event["did"] != "stored")
            took = f" in {show_duration(event['seconds'])}" if "seconds" in event else ""
            text = f"{event['did']} {show_name(event['name'])}{where}{took}"
            self._say_first_few((event["key"], event["did"]), text)

    def _on_savings(self, event: events.SavingsEvent) -> None:
        self._speculation.estimate = event

    def _on_interrupted(self, event: events.InterruptedEvent) -> None:
        if event["grace"]:
            self._say(f"interrupted; tasks have {show_duration(event['grace'])} to stop (Ctrl-C again kills them now)")

    def _on_warning(self, event: events.WarningEvent) -> None:
        self._say("warning: " + event["text"])

    def _on_note(self, event: events.NoteEvent) -> None:
        self._say(event["text"])

    def _sum_up_failures(self) -> None:
        from pwflow.views.failures import quote

        groups = self._failures.largest_first()
        lines = "".join(f"\n  {line}" for line in self._failures.lines(_MOST_GROUPS, self._name_hosts))
        hint = f"\n  For more on a task: pwflow --log {show_name(quote(groups[0].tasks[0]))}"
        self._say(f"the failures, by cause:{lines}{hint}")

    def _on_run_ended(self, event: events.RunEndedEvent) -> None:
        self.close()
        if self._reports and len(event["failed"]) + len(event["optional_failed"]) > 1:
            self._sum_up_failures()
        if self._speculation.started and not self._silent:
            self._say(self._speculation.summary())
        done = f"{count(event['ran'], 'task')} done in {show_duration(event['seconds'])}"
        if self._saved:
            done += f", {len(self._saved):,} from the cache (saving {show_duration(sum(self._saved.values()))})"
        if event["up_to_date"]:
            done += f", {event['up_to_date']:,} up to date"
        if self._input_bytes:
            done += ", " + show_locality(self._local_bytes, self._input_bytes)
        if event["optional_failed"]:
            done += f", {len(event['optional_failed']):,} optional failed"
        if event["outcome"] != "done":
            failed = event["failed"]
            names = show_first(failed, _MOST_NAMES if len(failed) <= _MOST_NAMES else 1)  # the groups have named more
            done += f", {event['not_run']:,} not run" * bool(event["not_run"])
            self._say(f"{done}; {len(failed):,} failed: {names}" if failed else f"stopped with {done}")
        elif not self._silent:
            self._say(done if event["ran"] or event["optional_failed"] or self._saved else "nothing to do")


class LiveDisplay:
    """Keeps the panel in the footer up to date, on a thread. The master only appends events to `queued`."""

    def __init__(self, console: Console, run: str, queued: deque[events.LogEvent]) -> None:
        import threading

        self._console = console
        self._run = run
        self._queued = queued
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self._sees_ctrl_z = signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
        if self._sees_ctrl_z:
            signal.signal(signal.SIGTSTP, self._suspend)

    def _suspend(self, *_: object) -> None:
        """Erases the footer at Ctrl-Z, or the shell's prompt would land among its lines."""
        self._console.forget_footer()
        if is_in_front(_STANDARD_ERROR):
            with suppress(OSError):
                os.write(_STANDARD_ERROR, ERASE)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)

    def close(self) -> None:
        """Leaves the bars, as they ended, among the printed lines."""
        self._over.set()
        self._thread.join()
        if self._sees_ctrl_z:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def _serve(self) -> None:
        if self._over.wait(_DELAY):
            return
        from pwflow.views.panel import Painter, panel, rule_lines
        from pwflow.views.tally import Tally, TimeLeft

        tally, painter = Tally(self._run), Painter(is_terminal=True)
        estimate = TimeLeft(tally)
        pause = 0.0
        try:
            while True:
                is_over = self._over.wait(pause)
                began = time.thread_time()
                for _ in range(len(self._queued)):
                    tally.take(self._queued.popleft())
                width, height = size_of(_STANDARD_ERROR)
                height = min(_MOST_LINES, height * 2 // 3)
                if is_over:
                    break
                now = time.time()
                lines = panel(tally, now, estimate.seconds_left(now), width, height)
                self._console.set_footer(painter.paint(lines, width) if is_in_front(_STANDARD_ERROR) else None)
                pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_FACTOR * (time.thread_time() - began)))
        finally:
            self._console.set_footer([])
        if tally.end and (lines := rule_lines(tally, width, height)):
            self._console.say("\n".join(["", *painter.paint(lines, width)]))


class SpeculationSummary:
    """The summary's line on speculation: how many copies won, what that saved, and what it cost."""

    def __init__(self) -> None:
        self.started: set[int] = set()
        self.estimate: events.SavingsEvent | None = None
        self._won = 0
        self._wasted = self._least_saved = 0.0
        # A copy that won, or the first attempt that it beat. Either may end first.
        self._unpaired: dict[tuple[str, int], events.AttemptEndedEvent] = {}

    def ended(self, event: events.AttemptEndedEvent) -> None:
        """Call for a copy that won, and for any attempt that was dismissed."""
        has_won = "saved" in event
        self._won += has_won
        self._wasted += event.get("wasted", 0)
        if has_won or (event["dismissed"] == "cancelled" and event["id"] not in self.started):
            key = event["task"], event["attempt"]
            if (other := self._unpaired.pop(key, None)) is None:
                self._unpaired[key] = event
            elif has_won != ("saved" in other):
                self._least_saved += _surely_saved(event, other) if has_won else _surely_saved(other, event)

    def summary(self) -> str:
        return (
            f"speculation: {self._won:,} of {len(self.started):,} copies won, which saved {self._saved()}; "
            f"{show_duration(self._wasted)} of core time was wasted"
        )

    def _saved(self) -> str:
        if not self._won:
            return "no time"
        estimate = self.estimate or {"event": "savings", "seconds": 0, "margin": None, "unjudged": self._won}
        seconds, margin, unjudged = estimate["seconds"], estimate["margin"], estimate["unjudged"]
        if self._least_saved > seconds:
            return f"their tasks at least {show_duration(self._least_saved)}, by the CPU time that the losers lacked"
        if unjudged >= self._won:
            return "an unknown time, as the losers' hosts ran too few tasks of those rules without a copy"
        text = f"their tasks an estimated {show_duration(seconds)}" if seconds else "no more time than chance could"
        if margin and margin >= 0.01:
            text += f" (+-{show_duration(margin)})"
        return text + f", not counting {count(unjudged, 'win')} with nothing to compare" * bool(unjudged)


def _surely_saved(winner: events.AttemptEndedEvent, loser: events.AttemptEndedEvent) -> float:
    """The time in which the winner did the computing that the loser had not done yet."""
    if "cpu_us" not in winner or "cpu_us" not in loser or not winner["seconds"]:
        return 0.0
    cpu, done = winner["cpu_us"] / 1e6, loser["cpu_us"] / 1e6
    cores = max(1.0, cpu / winner["seconds"])
    return max(0.0, (cpu * (1 - _CPU_NOISE) - done) / cores - _SAMPLING_GAP)
