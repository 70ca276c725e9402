"""A task's command: checked when it is declared, and filled in as an argument list or as a script for bash.

To the task's own shell a value arrives as exactly its text, whatever it holds and wherever its placeholder stands.
A workflow may hold 100,000 distinct commands, so each step is put off until it is needed, and so is its module.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from pwflow.workflow.commands.placeholders import HOLE, INERT, Placeholder, cut_out
from pwflow.workflow.commands.simple_command import (
    Word,
    fill,
    split_redirected,
    split_words,
    starts_program,
)

if TYPE_CHECKING:
    from pwflow.workflow.commands.shell_quoting import Part, Slot


# Without these, every placeholder is filled in, and any single value is safe in each.
_INTRICATE = re.compile(r"""[\\'"$`#(\[]|<<""")
_NOTHING: frozenset[str] = frozenset()


class Template:
    """A command with placeholders. `names` are the task's wildcards and arguments. Mistakes raise ValueError."""

    __slots__ = ("text", "uses", "_masked", "_placeholders", "_words", "_redirected", "_parts", "_slots", "_plain")

    def __init__(self, text: str, names: tuple[str, ...] = ()) -> None:
        if HOLE in text:
            raise ValueError("the command holds a NUL character")
        self.text = self._masked = text
        self.uses = _NOTHING
        """The names that `values` must hold."""
        self._placeholders: list[Placeholder] = []
        self._words: list[Word] | None = None
        self._redirected: tuple[list[Word], list[Word]] | None = None
        self._parts: list[Part] | None = None
        self._slots: list[Slot] = []
        self._plain: tuple[str, bool, bool] | None = None
        """As a format, and whether it redirects from or to {input}, and {output}."""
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
        argv = fill(self._split(), values)
        return argv if starts_program(argv) else self.script(values)

    def redirected(self, values: Mapping[str, object]) -> tuple[list[str], str] | None:
        """A program's arguments and the file for its standard output, if the command is no more than that."""
        if self._redirected is None:
            self._redirected = split_redirected(self._masked, self._placeholders)
        argv, paths = fill(self._redirected[0], values), fill(self._redirected[1], values)
        return (argv, paths[0]) if len(paths) == 1 and starts_program(argv) else None

    def script(self, values: Mapping[str, object]) -> str:
        """The command as a script for `bash -e -o pipefail -c`, simple or not."""
        script = self._masked
        if self._placeholders:
            from pwflow.workflow.commands.shell_quoting import write_script

            script = write_script(self._scan(), values)
        return " " + script if script.startswith(("-", "+")) else script  # or bash would take it for an option

    def show(self, values: Mapping[str, object]) -> str:
        """The command as a person could paste it into bash."""
        return self.script(values).strip("\n")

    def show_plain(self, input: tuple[str, ...], output: tuple[str, ...], wildcards: dict[str, str]) -> str | None:
        """`show`, made quick for a rule's many tasks. None unless it uses only these values, and none needs quotes."""
        if self._plain is None:
            text = self._as_format() if self.uses <= {"input", "output", *wildcards} else ""
            targets = {slot.placeholder.name for slot in self._slots if slot.redirected}
            self._plain = text, "input" in targets, "output" in targets
        text, needs_one_input, needs_one_output = self._plain
        values = *input, *output, *wildcards.values()
        if not (text and all(values) and INERT.fullmatch("".join(values))):
            return None
        if any(path[0] == "-" for path in (*input, *output)):
            return None
        if (needs_one_input and len(input) != 1) or (needs_one_output and len(output) != 1):
            return None
        return text.format_map({**wildcards, "input": " ".join(input), "output": " ".join(output)})

    def _as_format(self) -> str:
        from pwflow.workflow.commands.shell_quoting import as_format

        try:
            text = as_format(self._scan() if self._placeholders else [self._masked])
        except ValueError:
            return ""  # `script` reports it
        return "" if text.startswith(("-", "+")) else text.strip("\n")

    def refuse_unfilled(self, names: tuple[str, ...], known: Callable[[], Collection[str]]) -> None:
        """Raise if text that is meant as a placeholder is none. `known` gives the workflow's other names for values."""
        if "{" in self._masked:
            from pwflow.workflow.commands.unfilled import refuse_unfilled

            refuse_unfilled(self.text, names, known)

    def programs(self) -> list[str]:
        """The name of each program that it is seen to start."""
        from pwflow.workflow.commands.program_names import programs_in

        return programs_in(self._masked, self._placeholders)

    def _split(self) -> list[Word]:
        if self._words is None:
            self._words = split_words(self._masked, self._placeholders)
        return self._words

    def _scan(self) -> list[Part]:
        if self._parts is None:
            from pwflow.workflow.commands.shell_quoting import slots_in
            from pwflow.workflow.commands.shell_syntax import Scanner

            try:
                self._parts = Scanner(self._masked, self._placeholders[::-1]).scan()
            except RecursionError:
                raise ValueError("the command is nested too deeply") from None
            self._slots = slots_in(self._parts)
        return self._parts
