"""Failures that are alike: from one line of the workflow, for one cause, and with the same last words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from pwflow.graph.paths import show_name
from pwflow.store.runlog import Event
from pwflow.units import count
from pwflow.views.failures import cause_of, failed_on, plain_text

_MOST_GROUPS_A_CAUSE = 5
_MOST_EXAMPLES = 3
_MAKES_OWN = r"\S+: \*\*\* \[.*\] Error \d+"
"""What follows a failed recipe's own last words."""
_PARTICULAR = r"""\S*[\d/]\S*|'[^']*'|"[^"]*\""""


class Group:
    def __init__(self, place: str, cause: str, last_line: str, optional: bool, attempt: Event | None) -> None:
        self.place = place
        self.cause = cause
        self.last_line = last_line
        self.optional = optional
        self.attempt = attempt
        """The first task's last attempt."""
        self.tasks: list[str] = []
        self.hosts: Counter[str] = Counter()


class FailureGroups:
    def __init__(self) -> None:
        self._last_attempt: dict[str, Event] = {}
        self._groups: dict[tuple[object, ...], dict[str | None, Group]] = {}

    def note_attempt(self, ended: Event) -> None:
        if ended["cause"] not in ("ok", "lost", "cancelled") and not ended["again"]:
            self._last_attempt[ended["task"]] = ended

    def add(self, failure: Event) -> tuple[Group, Event | None]:
        """Returns the failure's group, and the attempt that it failed by."""
        task = failure["task"]
        attempt = self._last_attempt.pop(task, None)
        cause = cause_of(attempt) if attempt else failure["cause"] or "it was stopped"
        line = _last_line(attempt.get("tail", "")) if attempt else ""
        kind = attempt and (attempt["cause"], attempt.get("status"))
        alike = self._groups.setdefault((failure["place"], failure["optional"], kind), {})
        key: str | None = _likeness(f"{cause}\n{line}", task)
        if key not in alike and len(alike) >= _MOST_GROUPS_A_CAUSE:
            key, line = None, "(various)"
        group = alike.get(key) or Group(failure["place"], cause, line, failure["optional"], attempt)
        alike[key] = group
        group.tasks.append(task)
        if attempt:
            group.hosts[failed_on(attempt)] += 1
        return group, attempt

    def largest_first(self) -> list[Group]:
        groups = [group for alike in self._groups.values() for group in alike.values()]
        return sorted(groups, key=lambda group: (group.optional, -len(group.tasks)))

    def lines(self, most: int, name_hosts: bool) -> Iterator[str]:
        groups = self.largest_first()
        for group in groups[:most]:
            size = count(len(group.tasks), "optional task" if group.optional else "task")
            where = f", all on {next(iter(group.hosts))}" if name_hosts and _on_one_host(group) else ""
            yield f"{size} from {show_name(group.place)}{where}: {one_line(group.cause)}"
            if group.last_line:
                yield f"  > {group.last_line}"
            names = ", ".join(map(show_name, group.tasks[:_MOST_EXAMPLES]))
            yield f"  {names}" + ", ..." * (len(group.tasks) > _MOST_EXAMPLES)
        if rest := groups[most:]:
            yield f"and {count(sum(len(group.tasks) for group in rest), 'task')} in {count(len(rest), 'more group')}"


def _on_one_host(group: Group) -> bool:
    return len(group.hosts) == 1 and len(group.tasks) > 1


def one_line(text: str) -> str:
    text = " ".join(plain_text(text).split())
    return text if len(text) <= 200 else text[:197] + "..."


def _last_line(tail: str) -> str:
    before, _, last = plain_text(tail).rstrip().rpartition("\n")
    return one_line(before.rstrip().rpartition("\n")[2] if re.fullmatch(_MAKES_OWN, last) else last)


def _likeness(text: str, task: str) -> str:
    """The text without numbers, paths, quotations and the words of the task's own name."""
    own = set(re.findall(r"[^\W_]+", task))
    return " ".join("#" if word in own else word for word in re.findall(r"[^\W_]+|#", re.sub(_PARTICULAR, "#", text)))
