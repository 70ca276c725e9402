"""Rules out pattern rules for a whole folder at once.

The built-in rules ask some three hundred questions about each source file: is there a `NAME.c`, a `RCS/NAME.y,v`?
Here they are asked about a *shape*, all names with one head and one tail, and the answer serves every file of that
shape. It errs only towards "perhaps".
"""

from __future__ import annotations

from functools import cached_property

from pwflow.makefile.rules.database import Database
from pwflow.makefile.rules.files import Files
from pwflow.makefile.rules.targets import PatternRule
from pwflow.makefile.wildcards import is_wild

Option = tuple[PatternRule, tuple[str, str]]
"""A rule with one of its target patterns."""

_LONGEST_CHAIN = 6


class Prospects:
    def __init__(self, database: Database, files: Files) -> None:
        self._database = database
        self._files = files
        self.options: list[Option] = [
            (rule, pattern)
            for rule in database.pattern_rules.values()
            if rule.recipe or not (rule.needs or rule.deferred)  # the others only cancel a rule
            for pattern in rule.targets
        ]
        self._by_kind: dict[tuple[str, str], tuple[list[Option], list[Option]]] = {}
        self._obtainable: dict[tuple[str, str], bool] = {}
        self._names: dict[str, str] = {}

    def for_name(self, name: str) -> tuple[list[Option], list[Option]]:
        """The options that may fit the name, and those of them that may also find their prerequisites."""
        cut = name.rfind("/") + 1
        dot = name.rfind(".", cut)
        kind = name[:cut], name[dot:] if dot >= 0 else ""
        found = self._by_kind.get(kind)
        if found is None:
            fitting = [option for option in self.options if _stem_shape(option[1], *kind)]
            found = self._by_kind[kind] = fitting, [option for option in fitting if self._may_apply(option, *kind, 0)]
        return found

    def _may_apply(self, option: Option, head: str, tail: str, depth: int) -> bool:
        rule, pattern = option
        shape = _stem_shape(pattern, head, tail)
        if shape is None or rule.recipe is None:
            return False
        folder, stem_head, stem_tail = shape
        if "/" in pattern[1] or pattern[0].removeprefix(head).count("/"):
            return True
        for need, _ in rule.needs:
            before, percent, after = need.partition("%")
            need_head, need_tail = folder + before + stem_head, stem_tail + after
            if percent and not is_wild(need) and not self._may_exist(need_head, need_tail):
                if rule.terminal or not self._may_be_made(need_head, need_tail, depth + 1):
                    return False
        return True

    def _may_be_made(self, head: str, tail: str, depth: int) -> bool:
        if (head, tail) not in self._obtainable:
            self._obtainable[head, tail] = True  # for a chain that comes back to this shape
            self._obtainable[head, tail] = depth > _LONGEST_CHAIN or any(
                self._may_apply(option, head, tail, depth)
                for option in self.options
                if option[0].terminal or option[1] != ("", "")
            )
        return self._obtainable[head, tail]

    def _may_exist(self, head: str, tail: str) -> bool:
        if "/" in tail or tail.endswith(")"):
            return True
        for start in (head, *(f"{folder.rstrip('/')}/{head}" for folder in self._files.search_folders)):
            cut = start.rfind("/") + 1
            names = self._names_in(start[:cut])
            if "\n" + start[cut:] in names and tail + "\n" in names:
                return True
        return False

    def _names_in(self, folder: str) -> str:
        """Those on disk and those in the makefiles, each between two newlines."""
        if folder not in self._names:
            names = [*self._files.listing(folder), *self._mentioned.get(folder.removeprefix("./"), ())]
            self._names[folder] = "\n" + "\n".join(names) + "\n" if names else ""
        return self._names[folder]

    @cached_property
    def _mentioned(self) -> dict[str, list[str]]:
        suffixes = {suffix.name for suffix, _ in self._database.enter(".SUFFIXES").edges}
        by_folder: dict[str, list[str]] = {}
        for name, target in self._database.targets.items():
            if name not in suffixes and not (target.recipe and target.recipe.place is None and not target.label):
                cut = name.rfind("/") + 1
                by_folder.setdefault(name[:cut], []).append(name[cut:])
        return by_folder


def _stem_shape(pattern: tuple[str, str], head: str, tail: str) -> tuple[str, str, str] | None:
    """If names of this shape can fit: the folder that goes before prerequisites, and the stem's own head and tail."""
    before, after = pattern
    folder = "" if "/" in before + after else head[: head.rfind("/") + 1]
    head = head[len(folder) :]
    if not (head.startswith(before) or before.startswith(head)) or not (tail.endswith(after) or after.endswith(tail)):
        return None
    return folder, head[len(before) :], tail[: max(0, len(tail) - len(after))]
