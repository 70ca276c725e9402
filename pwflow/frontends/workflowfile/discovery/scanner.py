"""Says which files and variables a command, a value or a script names, through scripts at any depth."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import product, starmap
from os import PathLike, fspath
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, NamedTuple

from pwflow.frontends.workflowfile.commands.command import split_redirected, split_words, starts_program
from pwflow.frontends.workflowfile.discovery import programs
from pwflow.frontends.workflowfile.discovery.process import (
    COMPILED,
    MOST_VALUES,
    UNKNOWN,
    Findings,
    Invocation,
    Process,
    ProjectFiles,
    has_stand_in,
    in_folder,
    may_be_script,
)

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.discovery.facts import Facts
    from pwflow.frontends.workflowfile.discovery.shell import ShellCommand
    from pwflow.frontends.workflowfile.python.source import Sources

_MOST_STEPS = 20_000
"""The most commands and scripts to follow for one task. Nested loops and calls could otherwise take hours."""
_APPENDING = re.compile(r"""[,=(]\s*["'](?:a[bt+]*|>>)["']|append\s*=\s*T|(?i:sqlite)|FileHandler|basicConfig""")
_LONGEST_NOTEBOOK = 2**27

Keys = frozenset[str]


class References(NamedTuple):
    """What one command, value or script refers to."""

    files: frozenset[str]  # keys of the project's paths that it may read, whether or not they exist now
    written: frozenset[str]  # those that it plainly writes, appends to or removes
    variables: frozenset[str]  # the inherited variables that it names, if they can affect a result
    globs: frozenset[str] = frozenset()  # patterns, as keys, whose matches it reads or tests for
    changes_status: bool = False  # it runs chmod, ln or the like, which move the ctime of a file
    runs: frozenset[Invocation] = frozenset()  # how it starts `INPUT` as a script, for `Scanner.script`
    appended: frozenset[str] = frozenset()  # those of `written` that it appends to
    is_opaque: bool = False  # it runs code that may write files besides those in `written`
    appends_unseen: bool = False  # that code appends to some file, or uses a database
    opens_unknown: bool = False  # it opens paths that only the running task knows, and may take them from a list
    circumstances: frozenset[str] = frozenset()  # the keys that it tests for, and `$USER` and the like
    guessed: frozenset[tuple[str, str]] = frozenset()  # places that a script is given, with one of `globs` or ""
    computed: frozenset[str] = frozenset()  # keys that it reads, with a `*` for each part that it computes
    in_any_folder: frozenset[str] = frozenset()  # what it reads in a folder that it is told of, for `in_folder`
    given: frozenset[str] = frozenset()  # folders and starts of names, for code that may read or write what they hold
    sure_places: frozenset[str] = frozenset()  # those of `given` that no option announces as a format or the like
    first_words: frozenset[str] = frozenset()  # those of `given` that may be subcommands
    worked_out: frozenset[tuple[str, str]] = frozenset()
    """Those of `computed` with a part that is counted or looked up, each also spelled with UNKNOWN for such parts."""
    pieces: frozenset[tuple[str, bool]] = frozenset()  # what follows a path's unknown start, and whether more does
    gathered: frozenset[str] = frozenset()  # the places, as `Places` has them, in which it may read any file
    lists: frozenset[Keys] = frozenset()  # more that it may read, in sets that are looked at once for all their readers


NOTHING = References(frozenset(), frozenset(), frozenset())


class Scanner:
    """Scans for one project. `output_at` gives the key of the output that a path is or leads to, if there is one."""

    def __init__(
        self,
        root: str,
        output_at: Callable[[str], str | None] = lambda _: None,
        disk: type[ProjectFiles] = ProjectFiles,
    ) -> None:
        self.disk = disk(root, output_at)
        self._languages = _Languages(self.disk)
        self.looked_at, self.patterns = self.disk.looked_at, self.disk.patterns

    def command(self, command: str | Sequence[str], env: Mapping[str, str]) -> References:
        """Scan a script for bash, or a list of arguments. `env` is the task's own, on top of the inherited one."""
        if isinstance(command, str):
            return self._scan(env, lambda process: self._languages.run_text(process, "shell", command))
        argv = [word.replace("\0", UNKNOWN) for word in command]
        return self._scan(env, lambda process: programs.run(process, argv)) if argv else NOTHING

    def value(self, text: str) -> References:
        """Scan a string from `params` or `env`, which may be a path or hold some."""

        def mention(process: Process) -> None:
            process.mention(text)
            if 1 < len(words := text.split()) < 100:
                programs.run(process, ["", *(word.strip("\"'") for word in words)])

        return NOTHING if "\0" in text else self._scan({}, mention)

    def script(self, key: str, runs: Iterable[Invocation] = ()) -> References:
        """Scan a declared input, if it is a script. `runs` says how the task's command starts it."""
        language = self.disk.language(key) if may_be_script(key) and key[0] != "/" else None
        for run in runs:
            if run.language in COMPILED and COMPILED[run.language](key):
                language = run.language
        if not language or key[0] == "/":
            return NOTHING

        def start(process: Process) -> None:
            ways = [run for run in runs if run.language in (None, language)]
            for _, process.folder, exported in ways or [Invocation(None, self.disk.root, ())]:
                process.exported = dict(exported)
                self._languages.run_file(process, language, key, (UNKNOWN,))

        return self._scan({}, start)

    def forget(self, key: str) -> bool:
        """Forget a file that has been made anew. Returns whether an earlier answer may depend on it."""
        was_looked_at = self.disk.forget(key)
        if was_looked_at:
            self._languages.forget(key)
        return was_looked_at

    def _scan(self, env: Mapping[str, str], start: Callable[[Process], None]) -> References:
        process = Process(self.disk, self._languages, {name: (value,) for name, value in env.items()})
        self._languages.begin()
        try:
            start(process)
        except RecursionError:  # text nested hundreds deep; what was found until then still holds
            pass
        found = process.found
        files = frozenset(self.disk.output_at(key) or key for key in found.files - found.globs)
        written, variables = frozenset(found.written), frozenset(found.variables)
        runs, appended = frozenset(found.runs), frozenset(found.appended)
        first_words = frozenset(found.first_words - found.given)
        guessed = self._read_in_folders(found)
        # A glob with one possible match tells whether that exists, even if it is a folder.
        globs = frozenset([*found.globs, *map(glob.escape, found.tested - found.folders - found.written)])
        rest = (
            found.is_opaque or any(starmap(_may_overlap, product(found.filled, found.globs))),
            found.appends_unseen,
            found.opens_unknown,
            frozenset(found.circumstances),
            frozenset(guessed),
            frozenset(found.computed - found.filled),
            frozenset(found.in_any_folder),
            frozenset((found.given | found.first_words) - found.folders),
            frozenset(found.sure_places - first_words),
            first_words,
            frozenset(found.worked_out),
            frozenset(found.pieces),
        )
        return References(files, written, variables, globs, found.changes_status, runs, appended, *rest)

    def _read_in_folders(self, found: Findings) -> set[tuple[str, str]]:
        """Code that reads in a folder which it does not name may do so in any that it is told of. Returns `guessed`.

        If the script has no such code, it may pass the folder to a library, so the whole folder counts.
        """
        if not (found.in_any_folder or any(pattern.startswith("*/") for pattern in found.filled)):
            found.given |= found.handed - found.written
        handed = {key for key in found.handed if has_stand_in(key) or os.path.isdir(self.disk.path(key))}
        guessed = {(key, "") for key in found.handed if found.in_any_folder}
        for tail in found.in_any_folder:
            is_also_written = "*" + tail.replace(UNKNOWN, "*") in found.filled
            for key in (handed if is_also_written else handed | found.passed) - found.folders:
                kind, pattern = in_folder(key, tail)
                if kind == "computed":
                    found.computed.add(pattern)
                elif pattern not in found.globs:
                    guessed.add((key, pattern))
        found.globs.update(pattern for _, pattern in guessed if pattern)
        return guessed


def text_of(action: object, sources: Sources) -> str:
    """Turn a Python action into a script for the scanner, so that its files are known before it has run.

    The script has the strings and paths that the function uses, its body, and the bodies of its helpers in that file.
    """
    from pwflow.frontends.workflowfile.python.loop_values import resolve

    constants, bodies = ["import os"], []
    pending, seen = [getattr(called := resolve(action), "func", called)], set()
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            body, names = _body(function.__code__, sources)
            bodies.append(body)
            for name in names:
                value = function.__globals__.get(name)
                if isinstance(value, str | PathLike):
                    constants.append(f"{name} = {fspath(value)[:4096]!r}")
                elif isinstance(value, dict):
                    constants += [f"use({path!r})" for path in _settings_used(value, body)]
                elif isinstance(value, FunctionType) and value.__code__.co_filename == function.__code__.co_filename:
                    pending.append(value)
    return "\n".join(constants + bodies)


def _settings_used(settings: dict[object, object], code: str, depth: int = 4) -> Iterator[str]:
    """The strings in a dict, such as a loaded config file, under the keys that the code spells out."""
    for name in dict.fromkeys(re.findall(r"'([\w.-]+)'", code)) if depth else ():
        value = dict.get(settings, name)
        for each in value[:MOST_VALUES] if isinstance(value, list) else [value]:
            if isinstance(each, str | PathLike):
                yield str(fspath(each))[:4096]
            elif isinstance(each, dict):
                yield from _settings_used(each, code, depth - 1)


@cache
def _body(code: CodeType, sources: Sources) -> tuple[str, list[str]]:
    """The text of a function's body, and the names in it."""
    import ast

    definition = sources.find(code)
    if definition is None:
        return "", []
    body = definition.node.body
    parts = body if isinstance(body, list) else [body]
    names = {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}
    return "\n".join(map(ast.unparse, parts)), sorted(names)


def _may_overlap(one: str, other: str) -> bool:
    """Whether two globs may match the same file."""
    return os.path.dirname(one) == os.path.dirname(other) or fnmatchcase(one, other) or fnmatchcase(other, one)


def _note_code(process: Process, text: str) -> None:
    """Note that the process runs code other than the shell's, which may write to paths that it computes."""
    process.found.is_opaque = True
    process.found.appends_unseen |= bool(_APPENDING.search(text))


class _Languages:
    """Hands code to the reader of its language, and caches what each file gave. The readers are imported late."""

    def __init__(self, disk: ProjectFiles) -> None:
        self._disk = disk
        self._trees: dict[str, list[ShellCommand]] = {}
        self._facts: dict[str, dict[str, Facts]] = {}  # by key, then by how the file is read
        self._runs: dict[object, Findings] = {}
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
            elif language in COMPILED:
                from pwflow.frontends.workflowfile.discovery.other_languages import follow_includes

                follow_includes(child, language, key)
            else:  # Python looks for modules beside the file that a link leads to
                folder = os.path.dirname(self._disk.target(key)) or "."
                _note_code(child, self._disk.text(key))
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
            child.found = found = Findings()
            self._active.append(name)
            start(child)
            self._active.pop()
            # Inside a cycle of scripts, or once the steps are used up, the findings are partial.
            if not self._active or (self._skipped == skipped and self.may_go_on()):
                if len(self._runs) > _MOST_STEPS:  # each task of a rule may give a script other arguments
                    self._runs.clear()
                self._runs[circumstances] = found
        process.found.add(found)

    def _run_facts(self, process: Process, language: str, facts: Facts, folder: str | None) -> None:
        if language == "python":
            from pwflow.frontends.workflowfile.discovery.python import Interpreter

            Interpreter(process, self._module, folder).run(facts, folder or ".")
        else:
            from pwflow.frontends.workflowfile.discovery import other_languages

            other_languages.run(process, facts, lambda key: self._facts_of(key, language))

    def _tree(self, key: str) -> list[ShellCommand]:
        from pwflow.frontends.workflowfile.discovery.shell import parse

        if key not in self._trees:
            self._trees[key] = parse(self._disk.text(key))
        return self._trees[key]

    def _module(self, key: str, is_main: bool) -> Facts:
        return self._facts_of(key, "python" if is_main else "module")

    def _facts_of(self, key: str, language: str) -> Facts:
        known = self._facts.setdefault(key, {})
        if language not in known:
            if key.endswith(".ipynb"):  # its code lies between its outputs
                source: str | bytes = self._disk.content(key, _LONGEST_NOTEBOOK)
            else:
                source = self._disk.content(key) if language in ("python", "module") else self._disk.text(key)
            known[language] = self._read(language, source, self._disk.path(key))
        return known[language]

    def _read(self, language: str, source: str | bytes, file: str) -> Facts:
        if language in ("python", "module"):
            from pwflow.frontends.workflowfile.discovery import python

            return python.facts_in(source, file, self._disk, is_main=language == "python")
        from pwflow.frontends.workflowfile.discovery import other_languages

        return other_languages.facts_in(os.fsdecode(source), file, self._disk, language)
