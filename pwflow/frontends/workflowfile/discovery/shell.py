"""Follows a bash script once, in order and down every branch, with the values that its variables may have."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from pwflow.frontends.workflowfile.commands.shell_quoting import Document, Quoting, Slot
from pwflow.frontends.workflowfile.commands.shell_syntax import NextWord, ScriptScanner
from pwflow.frontends.workflowfile.discovery import programs
from pwflow.frontends.workflowfile.discovery.facts import replaced
from pwflow.frontends.workflowfile.discovery.process import (
    INPUT,
    MOST_VALUES,
    UNKNOWN,
    Process,
    Strings,
    joined,
    language_of_suffix,
)


class Bare(NamedTuple):
    """Text outside quotes that holds a glob, braces or a tilde."""

    text: str


class Parameter(NamedTuple):
    """`$name` or `${name...}`."""

    name: str
    quoted: bool
    operator: str = ""  # such as `:-` or `%`
    operand: Word = ""


class Substitution(NamedTuple):
    """`$(...)`, backticks or `<(...)`."""

    commands: list[ShellCommand]
    quoted: bool


Piece = str | Bare | Parameter | Substitution
Word = str | list[Piece]


class Assignment(NamedTuple):
    name: str  # with a + at its end if it is appended to
    words: list[Word]
    is_array: bool = False


class ShellCommand:
    """A simple command, a subshell, or a keyword by itself."""

    __slots__ = ("assignments", "body", "is_conditional", "is_piped", "redirections", "words")

    def __init__(self, *words: Word) -> None:
        self.assignments: list[Assignment] = []
        self.words = list(words)
        self.redirections: list[tuple[str, Word]] = []  # a here-document is a `<<<`
        self.body: list[ShellCommand] | None = None  # of a subshell
        self.is_piped = False
        self.is_conditional = False  # it follows && or ||


_KEYWORDS = frozenset("! { } if then elif else fi while until do done case esac time -p coproc".split())
_SPECIAL = re.compile(r"""[\\'"$`*?\[{~(]""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=", re.ASCII)
_TOKEN = re.compile(r"""\\(?P<escaped>.)|\$(?P<name>[A-Za-z_]\w*|[-0-9@*#?$!])|[^\\'"$`<>]+|.""", re.DOTALL | re.ASCII)
_SINGLE_QUOTED = re.compile(r"'([^']*)'|\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BRACED = re.compile(r"\$\{([#!]?)(\w+|.)(?:\[[^\]]*\])?(:?[-=+?]|##?|%%?|//?|[^}]?)", re.ASCII)
_IN_ARITHMETIC = re.compile(r"\b([A-Za-z_]\w*)(\s*=(?!=))?", re.ASCII)


def parse(text: str) -> list[ShellCommand]:
    """Parse a script. After a syntax error, return what came before it, since bash runs that much too."""
    parser = _Parser(text.replace("\0", ""))
    commands = parser.block
    try:
        parser.scan()
    except (ValueError, RecursionError):
        pass
    return commands


class _Parser(ScriptScanner):
    """Builds commands and words by hooking into the scanner that places a command's placeholders."""

    def __init__(self, text: str) -> None:
        super().__init__(text, [])
        self.block: list[ShellCommand] = []
        self._command: ShellCommand | None = None
        self._redirection = ""
        self._is_conditional = False
        self._inner: list[ShellCommand] = []  # what the latest nested sequence held
        self._nesting = 0  # of words, within the current sequence
        self._expansions: dict[int, tuple[int, Piece]] = {}  # by start: the end, and what stands there
        self._readers: dict[int, ShellCommand] = {}  # of each open here-document, by its id

    def _current(self) -> ShellCommand:
        if self._command is None:
            self._command = ShellCommand()
            self._command.is_conditional, self._is_conditional = self._is_conditional, False
            self.block.append(self._command)
        return self._command

    def _alone(self, *words: Word) -> None:
        self.block.append(ShellCommand(*words))
        self._command = None

    def sequence(self, expect: NextWord, nested: bool = True) -> None:
        if not nested:
            return super().sequence(expect, nested)
        outer = self.block, self._command, self._nesting
        self.block, self._command, self._nesting = [], None, 0
        super().sequence(expect, nested)
        self._inner = self.block
        self.block, self._command, self._nesting = outer
        if self._nesting:
            return
        if self._inner:
            self._current().body = self._inner
        elif self._command and len(self._command.words) == 1:  # `name()`
            self._command.words.insert(0, "function")

    def operator(self, found: re.Match[str], expect: NextWord) -> NextWord:
        operator = found[0].lstrip("0123456789")
        if not found["redirect"]:
            if operator in "&|" and self.text[self.at - 1] == operator:  # the scanner takes them one at a time
                self._is_conditional = True
            elif operator == "|" and self._command and not self.text.startswith("||", self.at):
                self._command.is_piped = True
            elif operator.startswith((";;", ";&")):
                self._alone("else")
            self._command = None
        elif operator not in ("<<", "<<-"):
            self._redirection = operator
        return super().operator(found, expect)

    def word(self, expect: NextWord) -> tuple[str, list[Slot]]:
        start, redirection, self._redirection = self.at, self._redirection, ""
        self._nesting += 1
        typed, slots = super().word(expect)
        self._nesting -= 1
        assignment = _ASSIGNMENT.match(self.text, start, self.at)
        if redirection:
            self._current().redirections.append((redirection, self._word(start, self.at)))
        elif assignment and expect in (NextWord.COMMAND, NextWord.DECLARED):
            if is_array := self.text.startswith("(", assignment.end()):
                values = [word for command in self._inner for word in command.words]
            else:
                values = [self._word(assignment.end(), self.at)]
            name = assignment[1] + ("+" if assignment[2] or assignment[3] else "")
            self._current().assignments.append(Assignment(name, values, is_array))
        elif typed in _KEYWORDS and (expect is NextWord.COMMAND or (expect, typed) == (NextWord.PATTERN, "esac")):
            self._alone(typed)
        elif expect in (NextWord.SUBJECT, NextWord.IN, NextWord.PATTERN):
            self._alone(":", self._word(start, self.at))
        else:
            self._current().words.append(self._word(start, self.at))
        return typed, slots

    def open_document(self, length: int) -> None:
        super().open_document(length)
        self._readers[id(self.documents[-1])] = self._current()

    def document(self, document: Document) -> None:
        start = self.at
        super().document(document)
        text = self.text[start : self.at].removesuffix("\n").removesuffix(document.delimiter)
        text = re.sub(r"(?m)^\t+", "", text) if document.strips_tabs else text
        body: Word = text
        if not document.literal:
            inner = _Parser(text)
            inner.quoted("", Quoting.DOCUMENT, [])
            body = inner._pieces(0, len(text), in_document=True)
        self._readers[id(document)].redirections.append(("<<<", body))

    def substitution(self) -> None:
        start = self.at - 2
        self._nesting += 1
        super().substitution()
        self._nesting -= 1
        self._expansions[start] = self.at, Substitution(self._inner, False)

    def backticks(self, in_double_quotes: bool) -> None:
        start = self.at
        super().backticks(in_double_quotes)
        inner = re.sub(r"\\([$`\\])", r"\1", self.text[start + 1 : self.at - 1])
        self._expansions[start] = self.at, Substitution(parse(inner), False)

    def parameter(self, in_quotes: bool, slots: list[Slot]) -> None:
        start = self.at
        super().parameter(in_quotes, slots)
        if found := _BRACED.match(self.text, start, self.at):
            operator = {"#": "length", "!": "names" if found[3] in ("@", "*") else "indirect"}.get(found[1], found[3])
            operand = self._pieces(found.end(), self.at - 1)
            self._expansions[start] = self.at, Parameter(found[2], False, operator, operand)

    def double_parentheses(self) -> bool:
        start = self.at
        if not super().double_parentheses():
            return False
        # Here a variable needs no dollar sign.
        command = ShellCommand(":")
        for piece in self._pieces(start, self.at, in_document=True):
            if not isinstance(piece, str):
                command.words.append([piece])
                continue
            for name, assigns in _IN_ARITHMETIC.findall(piece):
                if assigns:
                    self.block.append(counter := ShellCommand())
                    counter.assignments.append(Assignment(name, [UNKNOWN]))
                else:
                    command.words.append([Parameter(name, True)])
        if self.text[start - 1 : start] == "$":
            self._expansions[start - 1] = self.at, Substitution([command], False)
        else:
            self.block.append(command)
        return True

    def _word(self, start: int, end: int) -> Word:
        return self._pieces(start, end) if _SPECIAL.search(self.text, start, end) else self.text[start:end]

    def _pieces(self, at: int, end: int, in_document: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        quoted = in_document
        while at < end:
            if at in self._expansions and self._expansions[at][0] <= end:
                at, piece = self._expansions[at]
                pieces.append(piece._replace(quoted=quoted) if isinstance(piece, Parameter | Substitution) else piece)
                continue
            if not quoted and (single := _SINGLE_QUOTED.match(self.text, at, end)):
                pieces.append(single[1] or single[2] or "")
                at = single.end()
                continue
            token = _TOKEN.match(self.text, at, end)
            assert token
            at = token.end()
            if token["name"]:
                pieces.append(Parameter(token["name"], quoted))
            elif escaped := token["escaped"]:
                stays = quoted and escaped not in ("$`\\\n" if in_document else '$`\\\n"')
                pieces.append(token[0] if stays else escaped.strip("\n"))
            elif token[0] == '"' and not in_document:
                quoted = not quoted
            else:
                pieces.append(Bare(token[0]) if not quoted and _SPECIAL.search(token[0]) else token[0])
        return pieces


_DECLARERS = frozenset("export declare local readonly typeset".split())
_SYNTAX = frozenset("! { } then while until do done time -p coproc".split())
_LISTS_VARIABLES = ("env", "env -0", "printenv", "set", "export", "export -p", "compgen -e", "compgen -v")
_BRACES = re.compile(r"\{(?:([^{},]*(?:,[^{},]*)+)|(\d{1,9})\.\.(\d{1,9}))\}")
_GLOB = re.compile(r"[*?]|\[.+\]")
_MOST_TURNS = 30
"""A loop over more values than this is followed once, with all of them at a time."""
_LONGEST_VALUE = 4000
_LONGEST_LIST = 1 << 16
_MOST_REPEATS = 5
"""The most calls to follow of one function with the same arguments. Nested calls would otherwise multiply."""


class Shell:
    """Evaluates parsed commands in a process. `tree_of` gives the commands of a file, for `source`."""

    def __init__(
        self, process: Process, tree_of: Callable[[str], list[ShellCommand]], arguments: Sequence[str]
    ) -> None:
        self._process = process
        self._tree_of = tree_of
        self._variables: dict[str, Strings] = {}
        self._functions: dict[str, list[ShellCommand]] = {}
        self._arguments = arguments
        self._folders: list[str] = []  # where `cd -` and `popd` go back to
        self._branches: list[list[dict[str, Strings]]] = []  # for each open `if`: before it, then after each branch
        self._hidden: dict[str, dict[str, Strings | None]] = {}  # for each running call: what its `local`s hide
        self._calls: Counter[tuple[str, ...]] = Counter()
        self._patterns: list[str] = []  # the globs of the current command
        self._printed: Strings = (UNKNOWN,)  # by the latest command

    def run_script(self, key: str) -> None:
        self._variables["0"] = self._variables["BASH_SOURCE"] = (self._process.disk.path(key),)
        self.run(self._tree_of(key))

    def run(self, commands: list[ShellCommand]) -> None:
        index, source = 0, None
        while index < len(commands):
            command = commands[index]
            index += 1
            if command.words[:1] == ["function"]:
                end = _end_of_block(commands, index, "{", "}")
                self._functions[str(command.words[-1])], index = commands[index:end], end
            elif command.words[:1] in (["for"], ["select"]) and command.words[1:]:
                end = _end_of_block(commands, index, "do", "done")
                self._loop(command, commands[index:end])
                index = end
            elif command.words == ["while"] and index < len(commands) and commands[index].words[:1] == ["read"]:
                end = _end_of_block(commands, index, "do", "done")
                paths: list[str] = source[1:] if source and source[0] == "cat" else []
                for operator, word in commands[end].redirections if end < len(commands) else ():
                    paths += self._expand(word, split=False) if operator == "<" and not commands[end].words else ()
                self._read_lines(commands[index], paths, commands[index + 1 : end])
                index, source = end, None
            elif self._process.languages.may_go_on():
                argv = self._command(command, source)
                source = (source if argv == ["sort"] else argv) if command.is_piped else None

    def _loop(self, head: ShellCommand, body: list[ShellCommand]) -> None:
        words = self._command(ShellCommand("echo", *head.words[3:]), None)[1:] if head.words[2:] else self._arguments
        values = tuple(words) or (UNKNOWN,)
        for turn in [(value,) for value in values] if len(values) <= _MOST_TURNS else [values]:
            self._variables[str(head.words[1])] = turn
            self.run(body)

    def _read_lines(self, head: ShellCommand, paths: list[str], body: list[ShellCommand]) -> None:
        """Follow `while read`, once and with all the lines at a time."""
        names = [word for word in self._command(head, None)[1:] if word.isidentifier()]
        separators = [text for each in head.assignments for word in each.words for text in self._expand(word)]
        between = "[,;]" if separators in ([","], [";"]) else r"\s+"
        lines = [line.strip() for path in paths for line in self._list_in(path).splitlines()]
        rows = [re.split(between, line, maxsplit=len(names) - 1) if names[1:] else [line] for line in lines if line]
        for at, name in enumerate(names):
            self._assign(name, tuple(row[at] for row in rows if at < len(row)) or (UNKNOWN,), False)
        self.run(body)

    def _branch(self, keyword: str) -> None:
        """Each branch starts from the same variables. Afterwards, they have the values of all branches."""
        if keyword in ("if", "case"):
            self._branches.append([dict(self._variables)])
        elif self._branches and keyword in ("elif", "else"):
            self._branches[-1].append(self._variables)
            self._variables = dict(self._branches[-1][0])
        elif self._branches:
            for variables in self._branches.pop():
                for name, values in variables.items():
                    if values != self._variables.get(name):
                        self._assign(name, _either(self._variables.get(name, ()), values), False)

    def _command(self, command: ShellCommand, source: list[str] | None) -> list[str]:
        """Follow one command, and return its words. `source` is the command that is piped into it."""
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

    def _redirect(self, command: ShellCommand, argv: list[str], source: list[str] | None) -> str | None:
        """Note a command's redirections. Returns the text on its standard input, where that is known and matters."""
        process = self._process
        texts, paths = [], []
        if source and source[0] in ("echo", "printf"):
            texts.append(" ".join(source[1:]).replace("\\n", "\n"))
        elif source and source[0] == "cat":
            paths += source[1:]
        elif source and " ".join(source) in _LISTS_VARIABLES:
            process.search_variables(argv)
        for operator, word in command.redirections:
            for text in self._expand(word, split=False):
                if operator == "<<<":
                    texts.append(text)
                elif operator == "<":
                    process.read(text)
                    paths.append(text)
                elif not (operator.endswith("&") and (text.isdigit() or text == "-")):
                    process.write(text, appends=operator.endswith(">>"))
        if paths and programs.runs_its_input(argv):
            keys = filter(None, map(process.key, paths))
            texts += [os.fsdecode(process.disk.content(key)).replace("\0", "") for key in keys]
        return "\n".join(texts) if texts else None

    def _start(self, argv: list[str], stdin: str | None) -> None:
        process = self._process
        name, *arguments = argv
        if name in ("while", "until", "do"):
            process.is_waiting = name != "do"
        if name in _SYNTAX:
            return
        if name in ("if", "case", "elif", "else", "fi", "esac"):
            self._branch(name)
        elif name in self._functions:
            self._call(name, self._functions[name], arguments)
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
            for other in filter(language_of_suffix, arguments[1:]):  # a variable with several values
                self._source(other, ())
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(name, [word for word in arguments if word not in ("--", "-P", "-L")])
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

    def _output(self, name: str, operands: list[str]) -> Strings:
        """What a command prints, for the few with which scripts find their own folder or their files."""
        process = self._process
        if name == "pwd":
            return (process.folder,)
        if name == "dirname":
            return tuple(map(process.disk.parent, operands))
        if name == "basename" and 0 < len(operands) < 3:
            if INPUT in operands[0]:
                return (UNKNOWN,)
            return (os.path.basename(operands[0]).removesuffix("".join(operands[1:])),)
        if name in ("realpath", "readlink"):
            return tuple(process.disk.resolve(os.path.join(process.folder, word)) for word in operands)
        if name == "cat" and len(operands) == 1:
            return (" ".join(self._list_in(operands[0]).split()),)
        if name == "seq" and 0 < len(operands) < 3 and all(re.fullmatch("[0-9]{1,9}", word) for word in operands):
            return (" ".join(_numbers(*["1", *operands][-2:])),)
        if name in ("echo", "ls"):
            return tuple(operands)
        return (process.disk.root,) if [name, *operands] == ["git", "rev-parse"] else (UNKNOWN,)

    def _list_in(self, path: str) -> str:
        """The text of a file that may be a list of files."""
        text = os.fsdecode(self._process.disk.content(self._process.key(path) or ".", _LONGEST_LIST))
        return text if 0 < len(text) < _LONGEST_LIST and "\0" not in text else UNKNOWN

    def _call(self, name: str, commands: list[ShellCommand], arguments: Sequence[str]) -> None:
        call = (name, *arguments)
        self._calls[call] += 1
        if name not in self._hidden and self._calls[call] <= _MOST_REPEATS:
            outer, self._arguments = self._arguments, arguments
            self._hidden[name] = {}
            self.run(commands)
            for variable, values in self._hidden.pop(name).items():
                if values is None:
                    self._variables.pop(variable, None)
                else:
                    self._variables[variable] = values
            self._arguments = outer

    def _source(self, path: str, arguments: Sequence[str]) -> None:
        process = self._process
        if "/" not in path:  # bash looks in PATH first
            keys = [f"{folder}/{path}" for folder in process.folders_in("PATH")]
            path = next(map(process.disk.path, filter(process.disk.is_file, keys)), path)
        if path.endswith(INPUT):
            process.run(path, "shell")
        elif key := process.read(path):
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

    def _declare(self, argv: list[str], command: ShellCommand) -> None:
        exports = argv[0] == "export" or "-x" in argv
        if argv[0] == "local" and self._hidden:
            hidden = self._hidden[next(reversed(self._hidden))]
            for name in [*argv[1:], *(assignment.name for assignment in command.assignments)]:
                hidden.setdefault(name, self._variables.get(name))
        for name, words, is_array in command.assignments:
            values = tuple(text for word in words for text in self._expand(word, split=is_array))
            if not is_array and len(words) == 1 and not isinstance(words[0], str) and len(words[0]) > 1:
                values = values[:_MOST_TURNS]
            if name.endswith("+"):
                name = name[:-1]
                values = tuple(dict.fromkeys(self._variables.get(name, ()) + values))
            elif command.is_conditional and not command.words:
                values = _either(values, self._variables.get(name, ()))
            self._assign(name, values, exports)
        for name in filter(str.isidentifier, argv[1:]):
            if name in self._functions:
                self._call(name, self._functions[name], (UNKNOWN,))
            elif name in self._variables or not exports:
                self._assign(name, self._variables.get(name, ()), exports)

    def _assign(self, name: str, values: Strings, exports: bool) -> None:
        process = self._process
        self._variables[name] = values = tuple(value if len(value) < _LONGEST_VALUE else UNKNOWN for value in values)
        if exports or name in process.exported or name in os.environ:
            process.export(name, values)
        if exports and not name.endswith("PATH"):  # any program may read it, and open the file that it names
            for value in values:
                process.mention(value)

    def _subshell(self, commands: list[ShellCommand]) -> None:
        outer = self._process, self._variables, self._folders
        self._process, self._variables, self._folders = self._process.child(), dict(self._variables), []
        self.run(commands)
        self._process, self._variables, self._folders = outer

    def _expand(self, word: Word, split: bool = True) -> Sequence[str]:
        """The words that one word may expand to, all possibilities in one list."""
        if isinstance(word, str):
            return (word,)
        texts, is_bare = [""], False
        for piece in word:
            values = self._piece(piece)
            if not isinstance(piece, str) and (isinstance(piece, Bare) or not piece.quoted):
                is_bare = True
                if split and not isinstance(piece, Bare):  # NUL marks where the word is split
                    values = tuple("\0".join(value.split()) for value in values)
            texts = list(joined([tuple(texts), values or ("",)]))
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

    def _piece(self, piece: Piece) -> Strings:
        if isinstance(piece, str):
            return (piece,)
        if isinstance(piece, Bare):
            return tuple(_expand_braces(os.path.expanduser(piece.text) if piece.text[:2] == "~/" else piece.text))
        if isinstance(piece, Substitution):
            self._subshell(piece.commands)
            return self._printed
        return self._parameter(piece)

    def _parameter(self, parameter: Parameter) -> Strings:
        name, _, operator, word = parameter
        if operator == "names":
            self._process.search_variables([name])
            return (UNKNOWN,)
        values = self._value(name)
        if not operator:
            return values
        if operator == "indirect":
            return tuple(value for other in values for value in self._value(other))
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
        if operator[0] == "/" and operand and not re.search(r"^[#%/]|[*?[\\\x01]", operand[0]):
            old, _, new = operand[0].partition("/")
            return replaced(values, old, new, -1 if operator == "//" else 1)
        return values if operator[-1] == "?" else (UNKNOWN,)

    def _value(self, name: str) -> Strings:
        if name in self._variables:
            return self._variables[name]
        if name.isidentifier():
            return self._process.variable(name)
        if name in ("@", "*"):
            return tuple(self._arguments)
        if re.fullmatch("[1-9][0-9]?", name) and self._arguments != (UNKNOWN,):
            return tuple(self._arguments[int(name) - 1 : int(name)])
        return (UNKNOWN,)


def _either(one: Strings, other: Strings) -> Strings:
    """The values of both, up to a limit, since each `if` that adds to a variable doubles them."""
    return tuple(dict.fromkeys(one + other))[: max(_MOST_TURNS, len(one), len(other))]


def _end_of_block(commands: list[ShellCommand], start: int, opener: str, closer: str) -> int:
    depth = 0
    for index in range(start, len(commands)):
        depth += (commands[index].words == [opener]) - (commands[index].words == [closer])
        if depth <= 0 and (closer == "}" or commands[index].words == [closer]):  # a function may be one subshell
            return index + 1
    return len(commands)


def _expand_braces(text: str) -> list[str]:
    texts = [text]
    while len(texts) < MOST_VALUES and (found := _BRACES.search(texts[0])):
        first = texts.pop(0)
        choices = found[1].split(",") if found[1] else _numbers(found[2], found[3])
        texts += [first[: found.start()] + choice + first[found.end() :] for choice in choices]
    return texts


def _numbers(first: str, last: str) -> Strings:
    """`{first..last}`, or what `seq` prints."""
    numbers = range(int(first), int(last) + 1)
    width = len(first) if first.startswith("0") else 0
    return tuple(str(number).zfill(width) for number in numbers) if 0 < len(numbers) <= MOST_VALUES else (UNKNOWN,)


def _trim(value: str, operator: str, pattern: str) -> str:
    """`${x#pattern}` and its three relatives."""
    if UNKNOWN in value + pattern or INPUT in value or len(value) > 1000:
        return UNKNOWN
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        removed, kept = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
        if fnmatchcase(removed, pattern):
            return kept
    return value
