"""A task's command: checked once, then filled in for each task as an argument list or as a script for bash.

A value reaches the task's shell as exactly its text, whatever it holds and wherever its placeholder stands. A command
of plain words and quotes is started without bash, which halves the cost of a short task; its arguments are those that
bash would pass. A workflow may hold 100,000 distinct commands, so each step of parsing, and the import of its module,
waits until it is needed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import dropwhile
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.commands.placeholders import HOLE, INERT, NODE_PLACEHOLDERS, Placeholder, cut_out
from pwflow.frontends.workflowfile.declaring.declaration import Declaration, ScriptCommand

if TYPE_CHECKING:
    from types import CodeType

    from pwflow.frontends.workflowfile.commands.shell_quoting import Part, Slot
    from pwflow.frontends.workflowfile.declaring.registry import Rule
    from pwflow.frontends.workflowfile.planning.task import Task


# Bash's builtins and keywords. The programs of the same name, where they exist, differ in small ways.
_NOT_PROGRAMS = frozenset(
    """. : [ alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs disown echo
    enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf
    pushd pwd read readarray readonly return set shift shopt source suspend test times trap true type typeset ulimit
    umask unalias unset wait case coproc do done elif else esac fi for function if in select then time until while
    """.split()
)
_PLAIN = re.compile(r"[\0 \t%+-:=@-Z^_a-z]*")
_PIECE = r"""[ \t]+|[^\x01-$&-*;<>?\[\\\]`{-\x7f]+|'[^']*'|"[^"$`\\]*\""""
# In a command without these characters every placeholder is filled in, and any single value is safe anywhere.
_INTRICATE = re.compile(r"""[\\'"$`#(\[]|<<""")
_NOTHING: frozenset[str] = frozenset()
_WRAPPERS = frozenset(
    {"command", "env", "exec", "nice", "nohup", "stdbuf", "time", "timeout", "xargs", "mpirun", "srun"}
)
_WRAPPER_ARGUMENT = re.compile(r"-.*|\w+=.*|[0-9.]+[smhd]?|", re.DOTALL)

Piece = str | tuple[Placeholder, bool]
"""Literal text, or a placeholder and whether it is in quotes."""
Word = str | Placeholder | list[Piece]


class Template:
    """A command with placeholders. `names` are the task's wildcards and arguments. Mistakes raise ValueError."""

    __slots__ = (
        "text",
        "names",
        "uses",
        "_masked",
        "_placeholders",
        "_words",
        "_redirected",
        "_parts",
        "_slots",
        "_plain",
    )

    def __init__(self, text: str, names: tuple[str, ...] = ()) -> None:
        if HOLE in text:
            raise ValueError("the command holds a NUL character")
        if "\\" in text and "<<" not in text and re.search(r" \\[ \t]+\n", text):
            raise ValueError("a line of the command has spaces after its \\, so it is not continued; remove them")
        self.text = self._masked = text
        self.names = names
        self.uses = _NOTHING
        """The names that `values` must hold."""
        self._placeholders: list[Placeholder] = []
        self._words: list[Word] | None = None
        self._redirected: tuple[list[Word], list[Word]] | None = None
        self._parts: list[Part] | None = None
        self._slots: list[Slot] = []
        self._plain: tuple[str, bool, bool] | None = None
        """For `show_plain`: a format string, and whether the command redirects to or from {input}, and {output}."""
        if "{" in text:
            self._masked, used = cut_out(text, names)
            self._placeholders = used
            if used and _INTRICATE.search(self._masked) and not self._split():
                self._scan()
                used = [slot.placeholder for slot in self._slots]
            self.uses = frozenset([placeholder.name for placeholder in used])

    def __repr__(self) -> str:
        return f"Template({self.text!r})"

    def check(self, values: Mapping[str, object]) -> None:
        """Raise what `render` would raise."""
        if self._parts is None:
            counts = {len(placeholder.words(values)) for placeholder in self._placeholders}
            if counts <= {1} or self._split():
                return
            self._scan()
        for slot in self._slots:
            slot.words(values)

    def render(self, values: Mapping[str, object]) -> list[str] | str:
        """The arguments of a program to start directly if the command is that simple, else its `script`."""
        argv = fill(self._words or self._split(), values)
        return argv if starts_program(argv) else self.script(values)

    def redirected(self, values: Mapping[str, object]) -> tuple[list[str], str] | None:
        """For a command of the form `program arguments > file`, its words and that file. None for any other."""
        if self._redirected is None:
            self._redirected = split_redirected(self._masked, self._placeholders)
        argv, paths = fill(self._redirected[0], values), fill(self._redirected[1], values)
        return (argv, paths[0]) if len(paths) == 1 and starts_program(argv) else None

    def script(self, values: Mapping[str, object]) -> str:
        """The command as a script for `bash -e -o pipefail -c`, simple or not."""
        script = self._masked
        if self._placeholders:
            from pwflow.frontends.workflowfile.commands.shell_quoting import write_script

            script = write_script(self._scan(), values)
        return " " + script if script.startswith(("-", "+")) else script  # or bash would take it for an option

    def show(self, values: Mapping[str, object]) -> str:
        """The command as a person could paste it into bash."""
        return self.script(values).strip("\n")

    def show_plain(self, input: Sequence[str], output: tuple[str, ...], wildcards: dict[str, str]) -> str | None:
        """The result of `show`, or None unless the command uses only these values and none of them needs quotes.

        One format string then serves all the tasks of a rule, which saves a third of the time of a large dry run.
        """
        if self._plain is None:
            text = self._as_format() if self.uses <= {"input", "output", *wildcards} else ""
            targets = {slot.placeholder.name for slot in self._slots if slot.redirected}
            self._plain = text, "input" in targets, "output" in targets
        text, needs_one_input, needs_one_output = self._plain
        values = (*input, *output, *wildcards.values()) if text else ()
        if not (text and all(values) and INERT.fullmatch("".join(values))):
            return None
        if any(value[0] == "-" for value in values):
            return None
        if (needs_one_input and len(input) != 1) or (needs_one_output and len(output) != 1):
            return None
        return text.format_map({**wildcards, "input": " ".join(input), "output": " ".join(output)})

    def _as_format(self) -> str:
        from pwflow.frontends.workflowfile.commands.shell_quoting import as_format

        try:
            text = as_format(self._scan() if self._placeholders else [self._masked])
        except ValueError:
            return ""  # `script` reports it
        return "" if text.startswith(("-", "+")) else text.strip("\n")

    def refuse_unfilled(self, names: tuple[str, ...], known: Callable[[], Collection[str]]) -> None:
        """Raise if text that is meant as a placeholder is none. `known` gives the workflow's other names for values."""
        if "{" in self._masked:
            from pwflow.frontends.workflowfile.commands.unfilled import refuse_unfilled

            refuse_unfilled(self.text, names, known)

    def programs(self) -> list[str]:
        """The names of the programs that the command is seen to start. A wrapper such as `time` is listed too."""
        programs = []
        for words in _commands(self._masked, self._placeholders):
            while words:
                programs.append(words[0].rpartition("/")[2])
                words = list(dropwhile(_WRAPPER_ARGUMENT.fullmatch, words[1:])) if programs[-1] in _WRAPPERS else []
        return [name for name in programs if name]

    def _split(self) -> list[Word]:
        if self._words is None:
            self._words = split_words(self._masked, self._placeholders)
        return self._words

    def _scan(self) -> list[Part]:
        if self._parts is None:
            from pwflow.frontends.workflowfile.commands.shell_quoting import slots_in
            from pwflow.frontends.workflowfile.commands.shell_syntax import ScriptScanner

            try:
                self._parts = ScriptScanner(self._masked, self._placeholders[::-1]).scan()
            except RecursionError:
                raise ValueError("the command is nested too deeply") from None
            self._slots = slots_in(self._parts)
        return self._parts


class Templates:
    """Each task's command as a `Template`, parsed once for all the tasks that share it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._by_text: dict[tuple[object, tuple[str, ...]], Template] = {}
        self.by_rule: dict[Declaration, Template] = {}

    def of(self, task: Task, first: bool = False) -> Template:
        """The template of a task's command. With `first`, that of a multi-node task's command for its first host."""
        if not first and (template := self.by_rule.get(task.declaration)):
            return template
        key = task.declaration.run, tuple(task.wildcards or ())
        if (properties := task.declaration.properties).nodes:
            key = properties.first["run"] if first and properties.first else key[0], key[1] + NODE_PLACEHOLDERS
        if properties.log:
            key = key[0], (*key[1], "log")
        if isinstance(key[0], ScriptCommand):
            from pwflow.frontends.workflowfile.commands.scripts import ScriptTemplate

            template = ScriptTemplate(key[0], tuple(task.wildcards or ()), properties)
        else:
            template = self._by_text.get(key)
        if template is None:
            try:
                template = Template(str(key[0]), key[1])
                template.refuse_unfilled(key[1], lambda: self._names_near(task))
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None
            if template.uses:  # a command with no placeholder is cheaper to parse again than to keep
                self._by_text[key] = template
        if task.has_wildcards and not first:
            self.by_rule[task.declaration] = template
        return template

    def to_run(self, task: Task, first: bool = False) -> Template:
        """The same, but with `./` before a path that starts with a wildcard whose value would make it an option."""
        template = (not first and self.by_rule.get(task.declaration)) or self.of(task, first)
        may_have_dash = "-" in task.name or task.output != task.makes  # or else the name holds every value
        for value in (task.wildcards or {}).values() if may_have_dash else ():
            if value[:1] == "-" and type(template) is Template:
                from pwflow.frontends.workflowfile.commands.operands import with_operands

                text = with_operands(template.text, task.wildcards or {}, (*task.input, *task.output))
                return Template(text, template.names)
        return template

    def _names_near(self, task: Task) -> set[str]:
        """The names that the author of the task's command may have taken for placeholders."""
        declaration, params = task.declaration, task.declaration.properties.params
        return {
            *(name for rule in self._rules for name in rule.names),
            *(task.spans or ()),
            *(declaration.output_spans or ()),
            *(() if callable(params) else params or ()),
            *_variables_of(declaration.site.code),
        }


@cache
def _variables_of(code: CodeType) -> set[str]:
    """The variables of the user's code. A command that names one has lost the `f` of its f-string."""
    import dis

    assigned = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME")
    return {*assigned, *code.co_varnames, *code.co_cellvars, *code.co_freevars}


def split_words(masked: str, placeholders: list[Placeholder]) -> list[Word]:
    """Split the result of `cut_out` into words. There are none if it has any syntax but words and quotes."""
    masked = masked.strip(" \t\n")
    if not _PLAIN.fullmatch(masked):
        return _split_quoted(masked, placeholders[::-1])
    words: list[Word] = masked.split()  # type: ignore[assignment]
    if placeholders:
        left = placeholders[::-1]
        for index, word in enumerate(masked.split()):
            if HOLE in word:
                words[index] = left.pop() if word == HOLE else _pieces(word, left, False)
    return words


def split_redirected(masked: str, placeholders: list[Placeholder]) -> tuple[list[Word], list[Word]]:
    """The words before and after the `>` of `program arguments > file`. Both lists are empty for any other command."""
    before, _, after = masked.rpartition(">")
    if before.endswith((" ", "\t")) and "\n" not in masked.strip():
        count = before.count(HOLE)
        words, target = split_words(before, placeholders[:count]), split_words(after, placeholders[count:])
        if words and len(target) == 1:
            return words, target
    return [], []


def _split_quoted(masked: str, left: list[Placeholder]) -> list[Word]:
    tokens = re.findall(_PIECE, masked)
    if sum(map(len, tokens)) != len(masked):
        return []
    words: list[list[Piece]] = [[]]
    for token in tokens:
        if token[0] in " \t":
            words.append([])
        elif token[0] in "'\"":
            words[-1] += ["", *_pieces(token[1:-1], left, True)]
        else:
            words[-1] += _pieces(token, left, False)
    return ["".join(map(str, word)) if all(type(piece) is str for piece in word) else word for word in words]


def _pieces(text: str, left: list[Placeholder], quoted: bool) -> list[Piece]:
    pieces: list[Piece] = []
    for index, literal in enumerate(text.split(HOLE)):
        if index:
            pieces.append((left.pop(), quoted))
        if literal:
            pieces.append(literal)
    return pieces


def fill(words: list[Word], values: Mapping[str, object]) -> list[str]:
    argv: list[str] = []
    for word in words:
        if isinstance(word, str):
            argv.append(word)
        elif isinstance(word, Placeholder):
            value = values.get(word.bare_name)
            if type(value) is tuple and len(value) == 1:
                value = value[0]
            if type(value) is str and value.isascii() and HOLE not in value:  # the usual case, spared a call
                argv.append(value)
            else:
                argv += word.words(values)
        else:
            argv += _glue(word, values)
    return argv


def starts_program(argv: list[str]) -> bool:
    """False if the first word is a builtin, a keyword or an assignment, which need bash."""
    program = argv[0] if argv else ""
    return bool(program) and program not in _NOT_PROGRAMS and "=" not in program and program[0] != "%"


def _glue(pieces: list[Piece], values: Mapping[str, object]) -> list[str]:
    """Fill in a word of several pieces. As in `a"$@"b`, text joins the first and the last item of an unquoted list."""
    glued: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            more = [piece]
        else:
            more = piece[0].words(values)
            if piece[1]:
                more = [" ".join(more)]
        if glued and more:
            glued[-1] += more.pop(0)
        glued += more
    return glued


def _commands(masked: str, placeholders: list[Placeholder]) -> list[list[str]]:
    """The words of each simple command in a script. A word that is not literal text is empty."""
    words = [word if isinstance(word, str) else "" for word in split_words(masked, placeholders)]
    if words and "=" not in words[0]:
        return [words]
    from pwflow.frontends.workflowfile.commands.shell_syntax import ScriptScanner

    scanner = ScriptScanner(masked, placeholders[::-1])
    try:
        scanner.scan()
    except (ValueError, RecursionError):
        return []  # bash will say what is wrong
    return [[_literal(word) for word in command] for command in scanner.commands]


def _literal(word: str) -> str:
    """The text of a word as typed, or nothing if it depends on a placeholder or on the shell."""
    if re.fullmatch(r"""(?:[^\0\\'"$`*?\[{~(]|'[^'\0]*'|"[^"$`\\\0]*")*""", word):
        return re.sub(r"""'([^']*)'|"([^"]*)\"""", r"\1\2", word)
    return ""
