"""Says which files and variables a command, a value or a script names, through scripts at any depth."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.frontends.workflowfile.commands.command import split_redirected, split_words, starts_program
from pwflow.frontends.workflowfile.discovery import programs
from pwflow.frontends.workflowfile.discovery.process import (
    INPUT,
    OUTPUT,
    UNKNOWN,
    Disk,
    Found,
    Process,
    Run,
    counts,
    may_be_script,
)

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.discovery.facts import Facts
    from pwflow.frontends.workflowfile.discovery.shell import Command

__all__ = ["INPUT", "OUTPUT", "Named", "Scanner", "counts"]

_MOST_STEPS = 20_000
"""Commands and scripts, for one task. Loops and calls that nest could otherwise be followed for hours."""
_APPENDING = re.compile(r"""[,=(]\s*["'](?:a[bt+]*|>>)["']|append\s*=\s*T|(?i:sqlite)|FileHandler|basicConfig""")
_LONGEST_NOTEBOOK = 2**27


class Named(NamedTuple):
    files: frozenset[str]  # keys of the project's paths that it may read, whether or not they exist now
    written: frozenset[str]  # those that it plainly writes, appends to or removes
    variables: frozenset[str]  # inherited variables that it names and that count
    globs: frozenset[str] = frozenset()  # patterns, as keys, whose matches it reads
    changes_status: bool = False  # it runs chmod, ln or the like, which move the ctime of a file
    runs: frozenset[Run] = frozenset()  # how it starts `INPUT` as a script, for `Scanner.script`
    appended: frozenset[str] = frozenset()  # those of `written` that it appends to
    is_opaque: bool = False  # it runs code that may write files besides those in `written`
    appends_unseen: bool = False  # that code appends to some file, or uses a database


_NOTHING = Named(frozenset(), frozenset(), frozenset())


class Scanner:
    """`output_at` gives the key of the task's output that a path is or leads to, if any. That key is named for it."""

    def __init__(self, root: str, output_at: Callable[[str], str | None] = lambda _: None) -> None:
        self._disk = Disk(root, output_at)
        self._languages = _Languages(self._disk)
        self.looked_at, self.patterns = self._disk.looked_at, self._disk.patterns

    def command(self, command: str | Sequence[str], env: Mapping[str, str]) -> Named:
        """For bash text or an argv. `env` is the task's own, which lies over the inherited environment."""
        if isinstance(command, str):
            return self._scan(env, lambda process: self._languages.run_text(process, "shell", command))
        argv = [word.replace("\0", UNKNOWN) for word in command]
        return self._scan(env, lambda process: programs.run(process, argv)) if argv else _NOTHING

    def value(self, text: str) -> Named:
        """For a string from `params` or `env`, which may be a path or hold some."""

        def mention(process: Process) -> None:
            process.mention(text)
            if 1 < len(words := text.split()) < 100:
                programs.run(process, ["", *(word.strip("\"'") for word in words)])

        return _NOTHING if "\0" in text else self._scan({}, mention)

    def script(self, key: str, runs: Iterable[Run] = ()) -> Named:
        """For a declared input: what it names, if it is a script. `runs` comes from the task's command."""
        if not may_be_script(key) or key.startswith("/") or not (language := self._disk.language(key)):
            return _NOTHING

        def start(process: Process) -> None:
            ways = [run for run in runs if run.language in (None, language)]
            for _, process.folder, exported in ways or [Run(None, self._disk.root, ())]:
                process.exported = dict(exported)
                self._languages.run_file(process, language, key, (UNKNOWN,))

        return self._scan({}, start)

    def forget(self, key: str) -> bool:
        """The file has been made anew. Return whether an earlier answer may depend on it."""
        was_looked_at = self._disk.forget(key)
        if was_looked_at:
            self._languages.forget(key)
        return was_looked_at

    def _scan(self, env: Mapping[str, str], start: Callable[[Process], None]) -> Named:
        process = Process(self._disk, self._languages, {name: (value,) for name, value in env.items()})
        self._languages.begin()
        try:
            start(process)
        except RecursionError:  # text nested hundreds deep; what was found until then still holds
            pass
        found = process.found
        files = frozenset(self._disk.output_at(key) or key for key in found.files - found.globs)
        written, variables = frozenset(found.written), frozenset(found.variables)
        globs, runs, appended = frozenset(found.globs), frozenset(found.runs), frozenset(found.appended)
        return Named(
            files,
            written,
            variables,
            globs,
            found.changes_status,
            runs,
            appended,
            found.is_opaque,
            found.appends_unseen,
        )


def _note_code(process: Process, text: str) -> None:
    """For a language other than the shell's, whose code may write to paths that it computes."""
    process.found.is_opaque = True
    process.found.appends_unseen |= bool(_APPENDING.search(text))


class _Languages:
    """Hands code to the reader of its language, and keeps what each file gave. The readers are imported late."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._trees: dict[str, list[Command]] = {}
        self._facts: dict[str, dict[str, Facts]] = {}  # by key, then by how the file is read
        self._runs: dict[object, Found] = {}
        self.begin()

    def begin(self) -> None:
        self._active: list[str] = []
        self._skipped = 0
        self._steps = 0

    def may_go_on(self) -> bool:
        self._steps += 1
        return self._steps <= _MOST_STEPS

    def forget(self, key: str) -> None:
        self._trees.pop(key, None)
        self._facts.pop(key, None)
        self._runs.clear()

    def run_text(self, process: Process, language: str, text: str, arguments: Sequence[str] = ()) -> None:
        if language != "shell":
            facts = self._read(language, text, UNKNOWN)
            _note_code(process, text)
            return self._run_facts(process.child(), language, facts, process.key("."))
        # Most commands are plain words, which need no parser.
        text = text.replace("\0", "")
        words, target = split_redirected(text, []) if ">" in text else (split_words(text, []), [])
        argv = [str(word) for word in words]
        if starts_program(argv) or argv[:1] == ["echo"]:
            for word in target:
                process.write(str(word))
            return programs.run(process, argv)
        from pwflow.frontends.workflowfile.discovery.shell import Shell, parse

        Shell(process.child(), self._tree, arguments).run(parse(text))

    def run_file(self, process: Process, language: str, key: str, arguments: Sequence[str]) -> None:
        def start(child: Process) -> None:
            child.script_folder = self._disk.parent(self._disk.path(key))
            if language == "shell":
                from pwflow.frontends.workflowfile.discovery.shell import Shell

                Shell(child, self._tree, arguments).run_script(key)
            else:  # Python looks for modules beside the file that a link leads to
                folder = os.path.dirname(self._disk.target(key)) or "."
                _note_code(child, self._text(key))
                self._run_facts(child, language, self._facts_of(key, language), folder)

        self._once(process, key, (language, tuple(arguments) if language == "shell" else ()), start)

    def run_module(self, process: Process, name: str) -> None:
        from pwflow.frontends.workflowfile.discovery.python import Interpreter

        process.found.is_opaque = True
        if re.fullmatch(r"[\w.-]+", name):
            self._once(
                process, name, "-m", lambda child: Interpreter(child, self._module, child.key(".")).run_module(name)
            )

    def _once(self, process: Process, name: str, how: object, start: Callable[[Process], None]) -> None:
        """Follow a script, unless it was followed before in the same circumstances."""
        circumstances = (name, how, process.folder, *process.exported.items())
        found = self._runs.get(circumstances)
        if found is None:
            if name in self._active or not self.may_go_on():
                self._skipped += 1
                return
            child, skipped = process.child(), self._skipped
            child.found = found = Found()
            self._active.append(name)
            start(child)
            self._active.pop()
            # Inside a circle of scripts, or once the steps are used up, the findings are partial.
            if not self._active or (self._skipped == skipped and self.may_go_on()):
                self._runs[circumstances] = found
        process.found.add(found)

    def _run_facts(self, process: Process, language: str, facts: Facts, folder: str | None) -> None:
        if language == "python":
            from pwflow.frontends.workflowfile.discovery.python import Interpreter

            Interpreter(process, self._module, folder).run(facts, folder or ".")
        else:
            from pwflow.frontends.workflowfile.discovery import facts as others

            others.run(process, facts, lambda key: self._facts_of(key, language))

    def _tree(self, key: str) -> list[Command]:
        from pwflow.frontends.workflowfile.discovery.shell import parse

        if key not in self._trees:
            self._trees[key] = parse(self._text(key))
        return self._trees[key]

    def _text(self, key: str) -> str:
        return self._disk.content(key).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")

    def _module(self, key: str, is_main: bool) -> Facts:
        return self._facts_of(key, "python" if is_main else "module")

    def _facts_of(self, key: str, language: str) -> Facts:
        known = self._facts.setdefault(key, {})
        if language not in known:
            if key.endswith(".ipynb"):  # its code lies between its outputs
                source: str | bytes = self._disk.content(key, _LONGEST_NOTEBOOK)
            else:
                source = self._disk.content(key) if language in ("python", "module") else self._text(key)
            known[language] = self._read(language, source, self._disk.path(key))
        return known[language]

    def _read(self, language: str, source: str | bytes, file: str) -> Facts:
        if language in ("python", "module"):
            from pwflow.frontends.workflowfile.discovery import python

            return python.facts_in(source, file, self._disk, is_main=language == "python")
        from pwflow.frontends.workflowfile.discovery import facts as others

        return others.facts_in(os.fsdecode(source), file, self._disk)
