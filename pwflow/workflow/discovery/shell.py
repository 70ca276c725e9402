"""Goes through a bash script once, in order and down every branch, with the values that its variables may have."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from pwflow.workflow.discovery import programs
from pwflow.workflow.discovery.disk import UNKNOWN
from pwflow.workflow.discovery.process import MOST_VALUES, Process, Values
from pwflow.workflow.discovery.shell_tree import Bare, Command, Parameter, Piece, Substitution, Word, parse

_DECLARERS = frozenset("export declare local readonly typeset".split())
_BRANCHES = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_SYNTAX = frozenset("! { } then elif else while until do done time -p coproc".split())
_BRACES = re.compile(r"\{([^{},]*(?:,[^{},]*)+)\}")
_GLOB = re.compile(r"[*?]|\[.+\]")
_MOST_CALLS = 2000
"""Of functions and sourced files in one shell. Calls that nest can otherwise multiply without end."""


class Shell:
    def __init__(self, process: Process, tree_of: Callable[[str], list[Command]], arguments: Sequence[str]) -> None:
        self._process = process
        self._tree_of = tree_of
        self._variables: dict[str, Values] = {}
        self._functions: dict[str, list[Command]] = {}
        self._arguments = arguments
        self._folders: list[str] = []  # where `cd -` and `popd` go back to
        self._branches = 0
        self._active: list[str] = []  # the functions and sourced files that are running
        self._calls = 0
        self._patterns: list[str] = []  # the globs of the current command
        self._printed: Values = (UNKNOWN,)  # by the latest command

    def run_script(self, key: str) -> None:
        self._variables["0"] = self._variables["BASH_SOURCE"] = (self._process.disk.path(key),)
        self.run(self._tree_of(key))

    def run(self, commands: list[Command]) -> None:
        index, source = 0, None
        while index < len(commands):
            command = commands[index]
            index += 1
            if command.words[:1] == ["function"]:
                end = _end_of_function(commands, index)
                self._functions[str(command.words[-1])], index = commands[index:end], end
            else:
                argv = self._command(command, source)
                source = argv if command.is_piped else None

    def _command(self, command: Command, source: list[str] | None) -> list[str]:
        """`source` is the command that is piped into this one."""
        outer_patterns, self._patterns = self._patterns, []
        argv = [text for word in command.words for text in self._expand(word)]
        stdin = self._redirect(command, argv, source) if command.redirections or source else None
        self._printed = (UNKNOWN,)
        if command.body:
            self._subshell(command.body)
        if argv and argv[0] in _DECLARERS:
            self._declare(argv, command)
        elif argv and command.assignments:
            outer = self._process.exported, dict(self._variables)
            self._declare(["export"], command)
            self._start(argv, stdin)
            if argv[0] not in ("read", "source", "."):
                self._process.exported, self._variables = outer
        elif argv:
            self._start(argv, stdin)
        else:
            self._declare(["declare"], command)
        if self._patterns and programs.reads_operands(argv):
            self._process.found.globs.update(self._patterns)
        self._patterns = outer_patterns
        return argv if stdin is None or argv != ["cat"] else ["echo", stdin]

    def _redirect(self, command: Command, argv: list[str], source: list[str] | None) -> str | None:
        """Return the text on its standard input, where that is known and matters."""
        process = self._process
        texts, paths = [], []
        if source and source[0] in ("echo", "printf"):
            texts.append(" ".join(source[1:]).replace("\\n", "\n"))
        elif source and source[0] == "cat":
            paths += source[1:]
        for operator, word in command.redirections:
            for text in self._expand(word, split=False):
                if operator == "<<<":
                    texts.append(text)
                elif operator == "<":
                    process.read(text)
                    paths.append(text)
                elif not (operator.endswith("&") and (text.isdigit() or text == "-")):
                    process.write(text)
        if paths and programs.runs_its_input(argv):
            keys = filter(None, map(process.key, paths))
            texts += [os.fsdecode(process.disk.content(key)).replace("\0", "") for key in keys]
        return "\n".join(texts) if texts else None

    def _start(self, argv: list[str], stdin: str | None) -> None:
        process = self._process
        name, *arguments = argv
        if name in _SYNTAX:
            return
        if name in _BRANCHES:
            self._branches += _BRANCHES[name]
        elif name in self._functions:
            self._call(name, self._functions[name], arguments)
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(name, [word for word in arguments if word not in ("--", "-P", "-L")])
        elif name in ("for", "select") and arguments:
            self._variables[arguments[0]] = tuple(arguments[2:] if arguments[1:] else self._arguments)[:MOST_VALUES]
        elif name in ("read", "mapfile", "readarray", "getopts", "unset") or argv[:2] == ["printf", "-v"]:
            for word in filter(str.isidentifier, arguments):
                self._assign(word, () if name == "unset" else (UNKNOWN,), name == "unset")
        elif name == "shift" or (name == "set" and "--" in arguments):
            self._arguments = (UNKNOWN,)
        elif name in ("eval", "trap"):
            self._call(name, parse(" ".join(arguments if name == "eval" else arguments[:1])), self._arguments)
        else:
            programs.run(process, argv, stdin)
            # A function may be handed to another program, or be chosen by a name that is not known.
            for function in [each for each in self._functions if each in arguments or name.endswith(UNKNOWN)]:
                self._call(function, self._functions[function], (UNKNOWN,))
            self._printed = self._output(name, [word for word in arguments if not word.startswith("-")])

    def _output(self, name: str, operands: list[str]) -> Values:
        """What the commands print with which scripts find their own folder."""
        process = self._process
        if name == "pwd":
            return (process.folder,)
        if name == "dirname":
            return tuple(map(process.disk.parent, operands))
        if name == "basename" and 0 < len(operands) < 3:
            return (os.path.basename(operands[0]).removesuffix("".join(operands[1:])),)
        if name in ("realpath", "readlink"):
            return tuple(process.disk.resolve(os.path.join(process.folder, word)) for word in operands)
        if name in ("echo", "ls"):
            return tuple(operands)
        return (process.disk.root,) if [name, *operands] == ["git", "rev-parse"] else (UNKNOWN,)

    def _call(self, name: str, commands: list[Command], arguments: Sequence[str]) -> None:
        self._calls += 1
        if name not in self._active and self._calls < _MOST_CALLS:
            outer, self._arguments = self._arguments, arguments
            self._active.append(name)
            self.run(commands)
            self._active.pop()
            self._arguments = outer

    def _source(self, path: str, arguments: Sequence[str]) -> None:
        process = self._process
        if "/" not in path:  # bash looks in PATH first
            keys = [f"{folder}/{path}" for folder in process.folders_in("PATH")]
            path = next(map(process.disk.path, filter(process.disk.is_file, keys)), path)
        if key := process.read(path):
            outer = self._variables.get("BASH_SOURCE", ())
            self._variables["BASH_SOURCE"] = (process.disk.path(key),)
            self._call("/" + key, self._tree_of(key), arguments or self._arguments)
            self._variables["BASH_SOURCE"] = outer

    def _change_folder(self, name: str, operands: list[str]) -> None:
        process = self._process
        if name == "popd" or operands == ["-"]:
            process.folder = self._folders.pop() if self._folders else process.folder
        elif operands:
            self._folders.append(process.folder)
            self._variables["OLDPWD"] = (process.folder,)
            process.change_folder(operands[0])

    def _declare(self, argv: list[str], command: Command) -> None:
        exports = argv[0] == "export" or "-x" in argv
        for name, words, is_array in command.assignments:
            values = tuple(text for word in words for text in self._expand(word, split=is_array))
            if name.endswith("+"):
                name = name[:-1]
                values = self._variables.get(name, ()) + values
            self._assign(name, values, exports)
        for name in filter(str.isidentifier, argv[1:]):
            if name in self._functions:
                self._call(name, self._functions[name], (UNKNOWN,))
            elif name in self._variables or not exports:
                self._assign(name, self._variables.get(name, ()), exports)

    def _assign(self, name: str, values: Values, exports: bool) -> None:
        process = self._process
        if self._branches > 0:  # the branch may not be taken
            values = tuple(dict.fromkeys(values + self._variables.get(name, ())))
        self._variables[name] = values = values[:MOST_VALUES]
        if exports or name in process.exported or name in os.environ:
            process.export(name, values)
        if exports and not name.endswith("PATH"):  # any program may read it, and open the file that it names
            for value in values:
                process.mention(value)

    def _subshell(self, commands: list[Command]) -> None:
        outer = self._process, self._variables, self._folders
        self._process, self._variables, self._folders = self._process.child(), dict(self._variables), []
        self.run(commands)
        self._process, self._variables, self._folders = outer

    def _expand(self, word: Word, split: bool = True) -> Sequence[str]:
        """The words that it may become, one after the other."""
        if isinstance(word, str):
            return (word,)
        texts, is_bare = [""], False
        for piece in word:
            values = self._piece(piece)
            if not isinstance(piece, str) and (isinstance(piece, Bare) or not piece.quoted):
                is_bare = True
                if split and not isinstance(piece, Bare):  # NUL marks where the word is split
                    values = tuple("\0".join(value.split()) for value in values)
            texts = [text + value for text in texts for value in values or ("",)][:MOST_VALUES]
        if not (is_bare and split):
            return texts
        words: list[str] = []
        for text in filter(None, "\0".join(texts).split("\0")):
            if _GLOB.search(text) and (key := self._process.pattern_key(text)):
                self._patterns.append(key)
                words += self._process.matches(text) or [text]
            else:
                words.append(text)
        return words

    def _piece(self, piece: Piece) -> Values:
        if isinstance(piece, str):
            return (piece,)
        if isinstance(piece, Bare):
            return tuple(_expand_braces(os.path.expanduser(piece.text)))
        if isinstance(piece, Substitution):
            self._subshell(piece.commands)
            return self._printed
        return self._parameter(piece)

    def _parameter(self, parameter: Parameter) -> Values:
        name, _, operator, word = parameter
        values = self._value(name)
        if not operator:
            return values
        operand = tuple(self._expand(word, split=False))
        if operator[-1] in "-=":
            if UNKNOWN in values or not any(values):
                values = operand + tuple(filter(None, values))
            if operator[-1] == "=":
                self._variables[name] = values
            return values
        if operator[-1] == "+":
            return operand if any(values) else ()
        if operator[0] in "#%":
            return tuple(_trim(value, operator, operand[0]) for value in values)
        return values if operator[-1] == "?" else (UNKNOWN,)

    def _value(self, name: str) -> Values:
        if name in self._variables:
            return self._variables[name]
        if name.isidentifier():
            return self._process.variable(name)
        if name in "@*":
            return tuple(self._arguments)
        if name.isdigit() and name != "0" and self._arguments != (UNKNOWN,):
            return tuple(self._arguments[int(name) - 1 : int(name)])
        return (UNKNOWN,)


def _end_of_function(commands: list[Command], start: int) -> int:
    depth = 0
    for index in range(start, len(commands)):
        depth += (commands[index].words == ["{"]) - (commands[index].words == ["}"])
        if depth <= 0:
            return index + 1
    return len(commands)


def _expand_braces(text: str) -> list[str]:
    texts = [text]
    while len(texts) < MOST_VALUES and (found := _BRACES.search(texts[0])):
        first = texts.pop(0)
        texts += [first[: found.start()] + choice + first[found.end() :] for choice in found[1].split(",")]
    return texts


def _trim(value: str, operator: str, pattern: str) -> str:
    """`${x#pattern}` and its three relatives."""
    if UNKNOWN in value + pattern or len(value) > 1000:
        return UNKNOWN
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        removed, kept = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
        if fnmatchcase(removed, pattern):
            return kept
    return value
