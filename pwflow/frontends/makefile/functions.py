"""make's built-in functions, from `$(subst)` to `$(shell)`. `FUNCTIONS`, at the end, lists them all."""

from __future__ import annotations

import os
import re
from itertools import zip_longest

from pwflow.frontends.makefile.expansion import ArgumentError, Expander, MakeFunction, Origin, Scope, Variable
from pwflow.frontends.makefile.names import existing_names
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.text import SPACE, decode, encode, from_system, parse_pattern, replace_matching

_LARGEST = 2**63 - 1


def _subst(old: str, new: str, text: str) -> str:
    return text.replace(old, new) if old else text + new


def _patsubst(old: str, new: str, text: str) -> str:
    pattern, replacement = parse_pattern(old), parse_pattern(new)
    if pattern[1] is not None:
        return replace_matching(pattern[0], pattern[1], replacement, text)
    whole = "%".join(part for part in replacement if part is not None)
    if not pattern[0]:
        return text + whole if not text or text[-1] in SPACE else text
    return re.sub(f"(?<![^{SPACE}]){re.escape(pattern[0])}(?![^{SPACE}])", lambda _: whole, text)


def _filter(patterns: str, text: str, keep: bool = True) -> str:
    literals, wild = set(), []
    for before, after in map(parse_pattern, patterns.split()):
        if after is None:
            literals.add(before)
        else:
            wild.append((before, after, len(before) + len(after)))
    words = text.split()
    for before, after, least in wild:
        literals.update([w for w in words if w.endswith(after) and w.startswith(before) and len(w) >= least])
    return " ".join([word for word in words if (word in literals) is keep])


def _sort(text: str) -> str:
    words = sorted(set(text.split()))
    if not text.isascii():  # make puts first the words that begin beyond ASCII
        words.sort(key=lambda word: word[0].isascii())
    return " ".join(words)


def _integer(text: str, complaint: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,4000}", text.strip(SPACE)):
        raise ArgumentError(f"{complaint}: '{text}'" if text.strip(SPACE) else f"{complaint}: empty value")
    return int(text)


def _position(text: str, which: str, function: str, least: int = -_LARGEST) -> int:
    complaint = f"invalid {which} argument to '{function}' function"
    number = _integer(text, complaint)
    if abs(number) > _LARGEST:
        raise ArgumentError(f"{complaint}: '{text}' out of range")
    if number < least:
        raise ArgumentError(f"{complaint}: '{number}'")
    return number


def _word(position: str, text: str) -> str:
    number = _position(position, "first", "word")
    if number < 1:
        raise ArgumentError("first argument to 'word' function must be greater than 0")
    return "".join(text.split(None, number)[number - 1 : number])


def _wordlist(first: str, last: str, text: str) -> str:
    start, end = _position(first, "first", "wordlist", least=1), _position(last, "second", "wordlist", least=0)
    # The blanks between the chosen words stay as they are.
    rest = "".join(text.split(None, start - 1)[start - 1 :]) if end >= start else ""
    beyond = "".join(rest.split(None, end - start + 1)[end - start + 1 :])
    return rest[: len(rest) - len(beyond)].rstrip(SPACE)


def _first_word(text: str) -> str:
    return "".join(text.split(None, 1)[:1])


def _ending_at(word: str) -> int:
    dot = word.rfind(".")
    return dot if dot > word.rfind("/") else len(word)


def _if(expander: Expander, arguments: list[str]) -> str:
    chosen = 1 if expander.expand(arguments[0].strip(SPACE)) else 2
    return expander.expand(arguments[chosen]) if chosen < len(arguments) else ""


def _or(expander: Expander, arguments: list[str]) -> str:
    for argument in arguments:
        if value := expander.expand(argument.strip(SPACE)):
            return value
    return ""


def _and(expander: Expander, arguments: list[str]) -> str:
    value = ""
    for argument in arguments:
        if not (value := expander.expand(argument.strip(SPACE))):
            break
    return value


def _intcmp(expander: Expander, arguments: list[str]) -> str:
    left, right = (
        _integer(expander.expand(text), f"non-numeric {which} argument to 'intcmp' function")
        for text, which in zip(arguments, ("first", "second"), strict=False)
    )
    if len(arguments) == 2:
        return str(left) if left == right else ""
    less, equal, greater = [*arguments[2:], *(arguments[3:] or ["", ""])][:3]
    return expander.expand(less if left < right else equal if left == right else greater)


class _Bindings(dict[str, Variable]):
    """The variables of the calls and loops in progress."""


def _with_bindings(scope: Scope, variables: dict[str, Variable]) -> Scope:
    """A scope with these variables added. Nested calls share one, so a lookup takes no longer deep in a recursion."""
    if isinstance(scope.table, _Bindings):
        return Scope(_Bindings(scope.table, **variables), scope.outer)
    return Scope(_Bindings(variables), scope)


def _foreach(expander: Expander, arguments: list[str]) -> str:
    name, words, body = _first_word(expander.expand(arguments[0])), expander.expand(arguments[1]), arguments[2]
    variable, outer, results = Variable("", Origin.AUTOMATIC), expander.scope, []
    expander.scope = _with_bindings(outer, {name: variable})
    try:
        for variable.value in words.split():
            results.append(expander.expand(body))
    finally:
        expander.scope = outer
    return " ".join(results)


def _let(expander: Expander, arguments: list[str]) -> str:
    names = expander.expand(arguments[0]).split()
    values = expander.expand(arguments[1]).split(None, len(names) - 1) + [""] * len(names)
    bindings = {name: Variable(value, Origin.AUTOMATIC) for name, value in zip(names, values, strict=False)}
    return expander.expand_in(_with_bindings(expander.scope, bindings), arguments[2], expander.place)


def _call(expander: Expander, arguments: list[str]) -> str:
    name = _first_word(arguments[0])
    if function := expander.functions.get(name):
        given = arguments[1 : function.most + 1 if function.most else None]
        return expander.call(name, given) if given or function.least > 1 else ""
    variable = expander.lookup(name)
    if variable is None:
        return expander.value(name) if name else ""  # the lookup warns of the undefined variable
    outer = expander.scope, expander.arguments_bound
    values = [name, *arguments[1:]]
    values += [""] * (expander.arguments_bound - len(values))  # the arguments of outer calls must be hidden
    bindings = {str(number): Variable(value, Origin.AUTOMATIC) for number, value in enumerate(values)}
    expander.scope = _with_bindings(expander.scope, bindings)
    expander.arguments_bound = len(values)
    try:
        return expander.expand_variable(name, variable, may_recurse=True)
    finally:
        expander.scope, expander.arguments_bound = outer


def _value(expander: Expander, arguments: list[str]) -> str:
    variable = expander.lookup(arguments[0])
    return variable.value if variable else ""


def _origin(expander: Expander, arguments: list[str]) -> str:
    variable = expander.lookup(arguments[0])
    return variable.origin.describe() if variable else "undefined"


def _flavor(expander: Expander, arguments: list[str]) -> str:
    variable = expander.lookup(arguments[0])
    return "undefined" if variable is None else "recursive" if variable.recursive else "simple"


def _eval(expander: Expander, arguments: list[str]) -> str:
    expander.evaluate(arguments[0])
    return ""


def _info(expander: Expander, arguments: list[str]) -> str:
    expander.printer.print(arguments[0])
    return ""


def _warning(expander: Expander, arguments: list[str]) -> str:
    expander.printer.complain(arguments[0], expander.place)
    return ""


def _error(expander: Expander, arguments: list[str]) -> str:
    raise MakeError(arguments[0], expander.place)


def _guile(expander: Expander, arguments: list[str]) -> str:
    raise expander.error("pwflow does not support the 'guile' function")


def _shell(expander: Expander, arguments: list[str]) -> str:
    return expander.shell_output(arguments[0]).rstrip("\n").replace("\n", " ")


def _file(expander: Expander, arguments: list[str]) -> str:
    operation, *text = arguments
    sign = next((sign for sign in (">>", ">", "<") if operation.startswith(sign)), None)
    if sign is None:
        raise expander.error(f"file: invalid file operation: {operation}")
    path = operation[len(sign) :].strip(SPACE)
    if not path:
        raise expander.error("file: missing filename")
    if sign == "<" and text:
        raise expander.error("file: too many arguments")
    step = "open"
    try:
        with open(path, {">>": "ab", ">": "wb", "<": "rb"}[sign]) as file:
            step = "read" if sign == "<" else "write"
            if sign == "<":
                content = decode(file.read())
                return content.removesuffix("\r\n" if content.endswith("\r\n") else "\n")
            if text:
                file.write(encode(text[0].removesuffix("\n") + "\n"))
    except OSError as error:
        if not (sign == "<" and isinstance(error, FileNotFoundError)):
            raise MakeError(f"{step}: {path}: {error.strerror}", expander.place) from None
    return ""


def _realpath(text: str) -> str:
    return " ".join([from_system(os.path.realpath(word)) for word in text.split() if os.path.exists(word)])


def _abspath(text: str) -> str:
    here = from_system(os.getcwd())
    return " ".join(["/" + os.path.normpath(os.path.join(here, word)).lstrip("/") for word in text.split()])


_PURE = [
    ("subst", 3, _subst),
    ("patsubst", 3, _patsubst),
    ("strip", 1, lambda text: " ".join(text.split())),
    ("findstring", 2, lambda wanted, text: wanted if wanted in text else ""),
    ("filter", 2, _filter),
    ("filter-out", 2, lambda patterns, text: _filter(patterns, text, keep=False)),
    ("sort", 1, _sort),
    ("word", 2, _word),
    ("wordlist", 3, _wordlist),
    ("words", 1, lambda text: str(len(text.split()))),
    ("firstword", 1, _first_word),
    ("lastword", 1, lambda text: "".join(text.rsplit(None, 1)[-1:])),
    ("dir", 1, lambda text: " ".join([word[: word.rfind("/") + 1] or "./" for word in text.split()])),
    ("notdir", 1, lambda text: " ".join([word[word.rfind("/") + 1 :] for word in text.split()])),
    ("suffix", 1, lambda text: " ".join(filter(None, [word[_ending_at(word) :] for word in text.split()]))),
    ("basename", 1, lambda text: " ".join([word[: _ending_at(word)] for word in text.split()])),
    ("addsuffix", 2, lambda suffix, text: " ".join([word + suffix for word in text.split()])),
    ("addprefix", 2, lambda prefix, text: " ".join([prefix + word for word in text.split()])),
    ("join", 2, lambda heads, tails: " ".join(map("".join, zip_longest(heads.split(), tails.split(), fillvalue="")))),
    ("wildcard", 1, lambda text: " ".join(existing_names(text))),
    ("realpath", 1, _realpath),
    ("abspath", 1, _abspath),
]
FUNCTIONS = {
    **{name: MakeFunction(run, count, count, is_pure=True) for name, count, run in _PURE},
    "shell": MakeFunction(_shell, 1, 1),
    "file": MakeFunction(_file, 1, 2),
    "if": MakeFunction(_if, 2, 3, is_lazy=True),
    "or": MakeFunction(_or, 1, 0, is_lazy=True),
    "and": MakeFunction(_and, 1, 0, is_lazy=True),
    "foreach": MakeFunction(_foreach, 3, 3, is_lazy=True),
    "let": MakeFunction(_let, 3, 3, is_lazy=True),
    "intcmp": MakeFunction(_intcmp, 2, 5, is_lazy=True),
    "call": MakeFunction(_call, 1, 0),
    "value": MakeFunction(_value, 1, 1),
    "origin": MakeFunction(_origin, 1, 1),
    "flavor": MakeFunction(_flavor, 1, 1),
    "eval": MakeFunction(_eval, 1, 1),
    "info": MakeFunction(_info, 1, 1),
    "warning": MakeFunction(_warning, 1, 1),
    "error": MakeFunction(_error, 1, 1),
    "guile": MakeFunction(_guile, 1, 1, is_lazy=True),
}
