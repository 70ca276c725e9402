"""Refuses text in a command that looks like a placeholder but is none, so that it cannot end up in a result.

Other languages use braces too. The more likely a place is to hold such code, the more evidence a refusal takes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from pwflow.errors import suggest
from pwflow.frontends.workflowfile.commands.placeholders import HOLE, NODE_PLACEHOLDERS, RESERVED, Placeholder, cut_out
from pwflow.frontends.workflowfile.commands.shell_quoting import Quoting, Slot, slots_in
from pwflow.frontends.workflowfile.commands.shell_syntax import ScriptScanner

# A name, perhaps with what Python's f-strings and our patterns let follow it. Braces that belong to something else are
# matched first and passed over: LaTeX's \a{b}, Perl's $a{b} and ->{b}, curl's %{a}, git's ^{a} and @{a}, bash's {a}>b.
_LOOKALIKE = re.compile(
    r"""(?:\\[A-Za-z]{2,}\*?(?:\[[^]]*\])?(?:\{[^{}]*\})*|\\.|\$\w+(?:\{\w+\})+|(?:[$%^@{]|->)\{|\{\w+\}[<>])
    | \{(?P<space>\ )?(?P<name>[A-Za-z_]\w*)
      (?P<rest>(?:\.\w+|\[[\w'":-]+\]|\([\w'".,\ ]*\))*(?:\ ?[-+*/]{1,2}\ ?[0-9]+)?(?:![rsa])?
      (?::(?:q|[-+#<>^,.0-9]+[a-zA-Z%]?|[\\\[][^{}\s]+))?)(?(space)\ )\}""",
    re.VERBOSE | re.ASCII,
)
# Advice for Snakemake's placeholders, and for those of pwflow that only some tasks have.
_ADVICE = {
    "log": "only a task with `log=` has it",
    "config": "put the value in `params` and write {params.NAME}",
    "resources": "there are {cores} and {mem_mb}; put any other value in `params`",
    "rule": "{task} is the task's name",
    "rules": "make the file an input, and write {input}",
    "workflow": "commands run in the project's folder, so a relative path will do",
    **dict.fromkeys(("jobid", "bench_iteration", "benchmark"), "pwflow has no such value"),
    **dict.fromkeys(NODE_PLACEHOLDERS, "only a task with `nodes` has it"),
}
_AWK_STATEMENTS = ("print", "printf", "next", "nextfile", "exit", "getline", "break", "continue")
_RUNS_CODE = re.compile(
    r"(?<![\w.-])(?:\w*awk|g?sed|[jy]q|jaq|perl|python[0-9.]*|R|Rscript|ruby|node|julia|lua|php|tclsh|mlr|mongo(?:sh)?"
    r"|gnuplot|octave|matlab|psql|duckdb|[ef]?grep|rg)(?![\w.=/-])"
)
_SHORTHAND_FOR_OBJECTS = re.compile(r"\b(?:[jy]q|jaq|node|mongo(?:sh)?)\b")
# Programs that fill in names of their own.
_OWN_NAMES = {
    "cutadapt": "name[12]?|id|header|comment|adapter_name|r[12n]|cut_(?:pre|suf)fix",
    "seqkit": "nr|kv|fb?ne?",
}
_DECLARES_NAME = r"(?:-[a-zA-Z0-9]*[IJi]|--replace|--rpl)[ =]?['\"]?"
_IN_PLAIN_QUOTES = (Quoting.SINGLE, Quoting.ANSI, Quoting.DOCUMENT)
_IN_QUOTES = (*_IN_PLAIN_QUOTES, Quoting.DOUBLE, Quoting.QUOTED_OPERAND, Quoting.LITERAL_DOCUMENT)


def refuse_unfilled(text: str, names: tuple[str, ...], known: Callable[[], Collection[str]]) -> None:
    """Raise ValueError for such text. `names` are the task's wildcards; `known` gives the workflow's other names."""
    found: list[Placeholder] = []

    def replace(braces: re.Match[str]) -> str:
        spelling, name = braces[0], braces["name"]
        if not name or name in _AWK_STATEMENTS or _is_ours(spelling, names):
            return spelling
        found.append(Placeholder(spelling, name))
        return HOLE

    masked = _LOOKALIKE.sub(replace, text)
    if not found:
        return
    try:
        slots = slots_in(ScriptScanner(masked, found[::-1]).scan())
    except (ValueError, RecursionError):
        return  # bash will say what is wrong, or the braces are in a place where only bash's own can be
    for slot in slots:
        if _is_meant_for_us(slot, masked, text, names, known):
            raise ValueError(_explain(slot.placeholder, names))


def _is_ours(spelling: str, names: tuple[str, ...]) -> bool:
    """True for a real placeholder."""
    try:
        return bool(cut_out(spelling, names)[1])
    except ValueError:
        return True  # a misspelling that the template has let pass, because it is inside ${...}


def _is_meant_for_us(
    slot: Slot, masked: str, text: str, names: tuple[str, ...], known: Callable[[], Collection[str]]
) -> bool:
    """True if the braces in this slot are more likely a failed placeholder than another program's syntax."""
    spelling, name, command = slot.placeholder.text, slot.placeholder.name, " ".join(slot.command)
    if re.search(_DECLARES_NAME + re.escape(spelling), text) and re.search(r"\b(xargs|parallel)\b", text):
        return False
    if any(program in command and re.fullmatch(own, name) for program, own in _OWN_NAMES.items()):
        return False
    if slot.quoting not in _IN_QUOTES:
        return True
    if name == "wildcards":
        return True
    is_familiar = name in RESERVED or name in names or name in _ADVICE or name == "threads"
    if _RUNS_CODE.search(command):
        # The code may have a variable of that name, and a single letter is a command of sed.
        if len(name) == 1 or _SHORTHAND_FOR_OBJECTS.search(command) or re.search(rf"(?<![\w{{.]){name}\b", masked):
            return False
        return is_familiar or name in known()
    if is_familiar:
        return not re.search(r":[-0-9]+ ?\}", spelling)  # as in JSON without its quotes
    if slot.quoting in _IN_PLAIN_QUOTES:
        return name in known()
    return (
        slot.quoting is not Quoting.LITERAL_DOCUMENT
        and re.fullmatch(r"\{[\w.]+(:[0-9.]+[df])?\}", spelling) is not None
    )


def _explain(placeholder: Placeholder, names: tuple[str, ...]) -> str:
    text, name = placeholder.text, placeholder.name
    wildcards = f"the task's wildcards are {', '.join(names)}" if names else "the task has no wildcards"
    if name in RESERVED or name in names or name == "threads":
        advice = "braces take a name, its parts and a format, but no spaces or expression; work it out in `params`"
    elif name in _ADVICE:
        advice = _ADVICE[name]
    elif name == "wildcards":
        advice = wildcards
    else:
        advice = f"{wildcards}{suggest(name, names)}, and a variable of Python needs an f-string or `params`"
    return f"{text} is no placeholder: {advice}. If it is plain text, write \\{text} outside quotes"
