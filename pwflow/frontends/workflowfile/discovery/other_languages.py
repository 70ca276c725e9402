"""Reads the facts from R, Perl, Julia, awk and the like, by their strings and the calls round them.

These languages have enough in common for one loose grammar: quoted strings, `#` comments, `name(arguments)`, and
`name = value` or `name <- value`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from pwflow.frontends.workflowfile.discovery.facts import (
    TARGET_KEYWORD,
    Facts,
    filled,
    replaced,
    unknown_result,
    value_of,
)
from pwflow.frontends.workflowfile.discovery.process import (
    MOST_VALUES,
    UNKNOWN,
    WORKED_OUT,
    Process,
    ProjectFiles,
    Strings,
    joined,
    may_be_script,
)

_TOKEN = re.compile(
    r"""(?<![$\\])\#.*|"(?:[^"\\]|\\.){0,2000}"|'(?:[^'\\\n]|\\.){0,2000}'|[$@]?[A-Za-z_][\w.]*|<<?-|[=!<>]=|>>|\n"""
    r"|(?:\|>|%>%)\s*|\S"
)
_ENVIRONMENT_VARIABLE = re.compile(
    r"""(?:\bENV(?:IRON)?|environ)[\[{]\s*["']?(\w+)|get\(ENV,\s*"(\w+)|process\.env\.(\w+)"""
)
_WHOLE_ENVIRONMENT = re.compile(r"Sys\.getenv\(\)|%ENV\b|(?:\bin |keys\()ENV(?:IRON)?\b|\bENV\.(?:each|keys|select)")
_PERL_MODULE = re.compile(r"(?m)(?:^|[;{])\s*(?:use|require)\s+([A-Z][\w:]*)")
_INCLUDES = frozenset(
    "source sys.source debugSource render knit include require require_relative do dofile import".split()
)
_RUNNERS = frozenset("system system2 pipe shell exec".split())
_PRINTERS = frozenset("print println printf say cat message warning stop stopifnot die warn puts error library".split())
_JOINERS = {
    "file.path": "/",
    "joinpath": "/",
    "path": "/",
    "catfile": "/",
    "fullfile": "/",
    "paste0": "",
    "string": "",
    "paste": " ",
}
_WITHOUT_PARENTHESES = _INCLUDES | _PRINTERS | {"open", "lib", "system", "load", "plot", "splot"}
_YIELD_THEIR_ARGUMENTS = frozenset("c list normalizePath abspath path.expand shQuote genpath function if for".split())
_SCRIPT_FOLDER = ("@__DIR__", "$Bin", "$RealBin", "__dir__", "__dirname", "this.dir")
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
# For each: how a source names another, the endings that may be left out, and the variable with more folders.
_INCLUDING = {
    "c": (r"""(?mi)^[ \t]*#?[ \t]*include[ \t]*["<']([^">'\n]+)""", ("",), "CPATH"),
    "tex": (
        r"\\(?:input|include\w*|subfile|bibliography\w*|addbibresource|usepackage|documentclass|lstinputlisting)"
        r"\*?(?:\[[^\]]*\])?\{([^{}]+)\}",
        ("", ".tex", ".bib", ".bst", ".sty", ".cls", ".pdf", ".png", ".jpg", ".eps"),
        "TEXINPUTS",
    ),
}
_GRAPHICS = re.compile(r"\\graphicspath\{\{(.*)\}\}")

Argument = tuple[str, Strings]
"""An argument's keyword, if it has one, and its possible values."""


def facts_in(text: str, file: str, disk: ProjectFiles, language: str = "other") -> Facts:
    if language == "octave":
        text = re.sub(r"(?m)^\s*%.*", "", text)
    if is_report := file.lower().endswith((".rmd", ".qmd")):
        children = [f"knit({paths})" for paths in re.findall(r"(?m)^```.*\bchild *= *(.*)\}", text)]
        text = "\n".join([*map("".join, re.findall(r"(?ms)^```+ *\{.*?\}$(.*?)^```|`r ([^`]+)`", text)), *children])
    reader = _Reader(text.replace("\0", ""), file, disk)
    try:
        reader.block()
    except RecursionError:  # brackets that never close; what came before them still holds
        pass
    facts = reader.facts
    if is_report:  # it is run in its own folder
        facts.folders.append(disk.parent(file))
    code = re.sub(r"(?m)^\s*#.*", "", text)
    facts.variables.update("".join(names) for names in _ENVIRONMENT_VARIABLE.findall(code))
    if language == "perl":
        facts.looked_for += re.findall(r"""(?<![\w)])-[defrs] *["']([^"'$@]+)["']""", code)
    if _WHOLE_ENVIRONMENT.search(code):
        facts.search_terms += re.findall(r"""["'/]\^?(\w+)""", code)
    facts.imports += [(name.replace("::", "/") + ".pm", (), 0) for name in _PERL_MODULE.findall(code)]
    for listed in re.findall(r"box::use\(([^()]*)\)", code):
        modules = re.findall(r"[\w.]+(?:/[\w.]+)+", listed)
        facts.imports += [(name + end, (), 0) for name in modules for end in (".R", ".r", "/__init__.R", "/__init__.r")]
    if language == "octave":  # any name may be that of a function with a file of its own
        names = sorted({*re.findall(r"\b[A-Za-z]\w*", code)})
        facts.imports += [(f"{folder}{name}.m", (), 0) for name in names for folder in ("", "private/")]
    return facts


def run(process: Process, facts: Facts, facts_of: Callable[[str], Facts]) -> None:
    """Apply a script's facts, and those of the files that it includes.

    R looks for these in the working folder, Julia and Ruby beside the script, and Perl in its libraries.
    """
    disk = process.disk
    pending, seen = [(facts, process.script_folder)], set()
    libraries = process.folders_in("PERL5LIB")
    for facts, folder in pending:  # the list grows meanwhile
        facts.apply(process)
        libraries += filter(None, map(process.key, filled(process, facts.search_path)))
        keys: list[str | None] = []
        for path in [*filled(process, facts.included), *(name for name, _, _ in facts.imports)]:
            places = [each.folder for each in facts.in_each_folder(process)] + [folder, *map(disk.path, libraries)]
            paths = [os.path.join(place, path + end) for place in places for end in ("", ".rb", ".js")]
            existing = [key for key in map(process.key, paths) if key and disk.is_file(key)]
            keys += existing or ([process.read(path)] if path in facts.included and "." in path else [])
        for key in filter(None, keys):
            if key not in seen:
                seen.add(key)
                process.found.files.add(key)
                if may_be_script(key):
                    pending.append((facts_of(key), disk.parent(disk.path(key))))


def follow_includes(process: Process, language: str, key: str) -> None:
    """Note what a compiler or TeX takes in with a source, at any depth. Both look in several places."""
    disk, (pattern, endings, variable) = process.disk, _INCLUDING[language]
    folders = [process.folder, disk.parent(disk.path(key)), *map(disk.path, process.folders_in(variable))]
    keys = [key]
    for key in keys:  # the list grows meanwhile
        text = re.sub(r"(?m)^\s*%.*", "", os.fsdecode(disk.content(key)))
        folders += [f"{process.folder}/{each}" for line in _GRAPHICS.findall(text) for each in line.split("}{")]
        for name in {name.strip() for names in re.findall(pattern, text) for name in names.split(",")}:
            places = [disk.parent(disk.path(key)), *folders]
            for found in (process.key(os.path.join(place, name + end)) for place in places for end in endings):
                if found and found not in keys and (disk.is_file(found) or disk.output_at(found)):
                    process.found.files.add(found)
                    keys += [found] * (not found.endswith((".pdf", ".png", ".jpg", ".eps")))


class _Reader:
    """Parses the loose grammar, and notes in `facts` what each call does with its strings."""

    def __init__(self, text: str, file: str, disk: ProjectFiles) -> None:
        self.facts = Facts()
        self._disk = disk
        self._tokens = [token for token in reversed(_TOKEN.findall(text)) if token[0] != "#"]
        self._names: dict[str, Strings] = dict.fromkeys(_SCRIPT_FOLDER, (disk.parent(file),))

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ")"

    def block(self) -> None:
        while self._tokens:
            self._arguments("{")

    def _arguments(self, opener: str) -> list[Argument]:
        """Read up to the closing bracket; or, with no opener, up to the end of the statement."""
        arguments: list[Argument] = []
        while (token := self._peek()) not in _CLOSERS and (opener or token not in (";", "\n")):
            if token in (",", ";", "\n"):
                self._tokens.pop()
                continue
            name, operator = (token, self._tokens[-2]) if len(self._tokens) > 2 else ("", "")
            if token in ("my", "our", "const", "local"):
                self._tokens.pop()
            elif operator in ("=", "<-", "<<-", "in"):
                del self._tokens[-2:]
                values = self._expression()
                if opener == "(" and operator == "=":
                    arguments.append((name, values))
                else:
                    self._names[name] = (*values, *self._names.get(name, ()))[:MOST_VALUES]
            else:
                arguments.append(("", self._expression()))
        if opener and self._tokens:
            self._tokens.pop()
        return arguments

    def _expression(self) -> Strings:
        values: list[str] = []
        previous = ""
        while (token := self._peek()) not in (",", ";", "\n", *_CLOSERS):
            if token.startswith(("|>", "%>%")):
                self._tokens.pop()
                values = list(self._piped(tuple(values) or (UNKNOWN,)))
                continue
            term = self._term(self._tokens.pop())
            if token[0] in "\"'" and previous in (">", ">>", "output"):
                self.facts.write(term)
            elif token[0] in "\"'" and previous == "<":
                self.facts.read += term
            elif (previous == ":" and token.isdigit()) or (token == ":" and previous.isdigit()):  # as in 1:n
                values.append(WORKED_OUT)
            elif previous in (".", "*", "+") and values:
                values = list(joined([tuple(values), term or (UNKNOWN,)]))
            else:
                values += term
            previous = token
        return tuple(values[:MOST_VALUES]) or (UNKNOWN,)

    def _piped(self, values: Strings) -> Strings:
        """Read the call after a pipe, which gets `values` as its first argument."""
        name = UNKNOWN
        while self._peek() == ":" or (name == UNKNOWN and self._peek()[0].isalpha()):  # as in readr::read_csv
            name = self._tokens.pop().replace(":", UNKNOWN)
        return self._call(name, [("", values), *(self._arguments(self._tokens.pop()) if self._peek() == "(" else ())])

    def _term(self, token: str) -> Strings:
        if token[0] in "\"'" and len(token) > 1:
            text = re.sub(r"""\\(["'\\])""", r"\1", token[1:-1])
            parts = re.split(r"(?:\$FindBin::|\$)\{?(\w+)\}?", text)
            return joined(self._interpolated(part) if at % 2 else (part,) for at, part in enumerate(parts))
        if token == "t" and self._peek() in ("$input", "$wildcards", "$params"):  # what others find in variables
            name = "PWFLOW"
            while self._peek()[0] == "$":
                name += "_" + re.sub(r"\W", "_", self._tokens.pop()[1:].upper())
            return (value_of(name),)
        if token in _OPENERS:
            values = tuple(value for _, each in self._arguments(token) for value in each)
            return values if token == "(" else ()
        if self._peek() == "(" and token[-1].isalnum():
            return self._call(token, self._arguments(self._tokens.pop()))
        if token in _WITHOUT_PARENTHESES and token not in self._names and self._peek()[0] not in ",)=<":
            return self._call(token, self._arguments(""))
        return self._names.get(token, ())

    def _evaluated(self, code: str) -> Strings:
        outer, self._tokens = self._tokens, _TOKEN.findall(code)[::-1]
        values = self._expression()
        self._tokens = outer
        return values

    def _interpolated(self, name: str) -> Strings:
        """The values of `$name` in a string: Perl's or Julia's variable if there is one, else the text, for a shell."""
        return self._names.get("$" + name) or self._names.get(name) or ("${" + name + "}",)

    def _call(self, name: str, arguments: list[Argument]) -> Strings:
        facts = self.facts
        plain = [values for keyword, values in arguments if not keyword]
        named = dict(arguments)
        first = plain[0] if plain else named.get("file", named.get("input", (UNKNOWN,)))
        everything = tuple(value for _, values in arguments for value in values)[:MOST_VALUES]
        if name in _JOINERS:
            return joined(plain, named.get("sep", (_JOINERS[name],))[0])
        if name == "here":
            return joined([(self._disk.root,), *plain], "/")
        if name == "sprintf" and plain:
            texts = re.split(r"%[-\d.]*[sdfi]", first[0])
            fields = [*plain[1:], *[(UNKNOWN,)] * len(texts)][: len(texts) - 1] + [("",)]
            return joined(part for text, field in zip(texts, fields, strict=True) for part in ((text,), field))
        if name in ("glue", "str_glue"):
            parts = re.split(r"\{([^{}]*)\}", first[0])
            return joined(self._evaluated(part) if at % 2 else (part,) for at, part in enumerate(parts))
        if name == "dirname":
            return tuple(UNKNOWN if UNKNOWN in path else self._disk.parent(path) for path in first)
        if name in ("sub", "gsub") and len(plain) > 2:
            return replaced((UNKNOWN,), "", plain[1][0])
        if name in ("str_replace", "str_replace_all") and len(plain) > 2:
            return replaced((UNKNOWN,), "", plain[2][0])
        if name in _YIELD_THEIR_ARGUMENTS:
            return everything
        if name in ("getwd", "pwd"):
            return (".",)
        if name in ("Sys.getenv", "getenv", "os.getenv", "os.environ.get"):
            names = [each for each in first if each.isidentifier()]
            facts.variables.update(names)
            return (*map(value_of, names), *everything[len(first) :])
        if name in ("list.files", "dir", "Sys.glob", "glob"):
            return self._listed(name, first if plain else (".",), named)
        facts.commands += [(command, ".") for command in named.get("cmd", ())]
        if name in _INCLUDES:
            facts.included += first
        elif name == "load_all":
            facts.included += self._listed("glob", ("R/*.[Rr]",), {})
        elif name in ("source_python", "py_run_file"):
            facts.commands += [(["python", path], ".") for path in first]
        elif name in ("lapply", "sapply", "walk", "map"):
            facts.included += [path for path in first if path.endswith((".R", ".r"))]
            facts.passed_to("", first)
        elif name in _RUNNERS:
            words = [" ".join(values) for values in [*plain, named.get("args", ())]]
            facts.commands.append((" ".join(words), "."))
        elif name in ("setwd", "chdir", "cd"):
            facts.folders += first
        elif name in ("lib", "addpath"):
            facts.search_path += everything
        elif name in _PRINTERS or name == "capture.output":
            facts.write(named.get("file", ()))
        elif name in ("open", "file", "gzfile"):
            writes = any(re.fullmatch(r"[wa][bt+]?|>.*", value) for value in everything)
            for _, values in arguments:
                facts.passed_to("write" if writes else "open", tuple(value.lstrip("<> ") for value in values))
        else:
            target = int(bool(re.match("write|save|fwrite", name)))  # R's writers take the data first
            for index, (keyword, values) in enumerate(arguments):
                facts.passed_to(name, values, bool(TARGET_KEYWORD.fullmatch(keyword)) if keyword else index == target)
        return unknown_result(name, everything)

    def _listed(self, name: str, first: Strings, named: dict[str, Strings]) -> Strings:
        """The files that a listing gives now, as in `for (f in list.files("R", full.names = TRUE)) source(f)`."""
        if name.endswith("glob"):
            self.facts.globs += (patterns := first)
        else:
            ending = re.search(r"(\w+)\$$", named.get("pattern", ("",))[0])
            pattern = ("/**/*" if "recursive" in named else "/*") + (ending[1] if ending else "")
            patterns = self.facts.listed(named.get("path", first), pattern)
        return tuple(key for each in patterns for key in self._disk.glob(each, self._disk.root)) or (UNKNOWN,)
