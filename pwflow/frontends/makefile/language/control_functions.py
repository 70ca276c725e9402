"""The functions that steer expansion, look at variables, or speak."""

from __future__ import annotations

from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.syntax import Function
from pwflow.frontends.makefile.language.variables import AUTOMATIC, ORIGINS, Scope, Variable
from pwflow.frontends.makefile.text import SPACE
from pwflow.frontends.makefile.voice import Stop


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


def _first_word(text: str) -> str:
    return "".join(text.split(None, 1)[:1])


class _Bindings(dict[str, Variable]):
    """The variables of the calls and loops in progress."""


def _with_bindings(scope: Scope, variables: dict[str, Variable]) -> Scope:
    """Nested ones share a scope, so that a lookup takes no longer deep in a recursion."""
    if isinstance(scope.table, _Bindings):
        return Scope(_Bindings(scope.table, **variables), scope.outer)
    return Scope(_Bindings(variables), scope)


def _foreach(expander: Expander, arguments: list[str]) -> str:
    name, words, body = _first_word(expander.expand(arguments[0])), expander.expand(arguments[1]), arguments[2]
    variable, outer, results = Variable("", AUTOMATIC), expander.scope, []
    expander.scope = _with_bindings(outer, {name: variable})
    try:
        for variable.value in words.split():
            results.append(expander.expand(body))
    finally:
        expander.scope = outer
    return " ".join(results)


def _call(expander: Expander, arguments: list[str]) -> str:
    name = _first_word(arguments[0])
    if function := expander.functions.get(name):
        given = arguments[1 : function.most + 1 if function.most else None]
        if given and name in ("info", "warning", "error"):
            given = [", ".join(arguments[1:])]
        return expander.call(name, given) if given or function.least > 1 else ""
    variable = expander.lookup(name)
    if variable is None:
        return expander.value(name) if name else ""  # for the warning
    outer = expander.scope, expander.arguments_bound
    values = [name, *arguments[1:]]
    values += [""] * (expander.arguments_bound - len(values))  # those of the calls around this one are not to be seen
    expander.scope = _with_bindings(outer[0], {str(n): Variable(value, AUTOMATIC) for n, value in enumerate(values)})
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
    return ORIGINS[variable.origin] if variable else "undefined"


def _flavor(expander: Expander, arguments: list[str]) -> str:
    variable = expander.lookup(arguments[0])
    return "undefined" if variable is None else "recursive" if variable.recursive else "simple"


def _eval(expander: Expander, arguments: list[str]) -> str:
    expander.evaluate(arguments[0])
    return ""


def _info(expander: Expander, arguments: list[str]) -> str:
    expander.voice.print(arguments[0])
    return ""


def _warning(expander: Expander, arguments: list[str]) -> str:
    expander.voice.complain(arguments[0], expander.place)
    return ""


def _error(expander: Expander, arguments: list[str]) -> str:
    raise Stop(arguments[0], expander.place)


def _guile(expander: Expander, arguments: list[str]) -> str:
    raise expander.mistake("pwflow does not support the 'guile' function")


CONTROL_FUNCTIONS = {
    "if": Function(_if, 2, 3, is_lazy=True),
    "or": Function(_or, 1, 0, is_lazy=True),
    "and": Function(_and, 1, 0, is_lazy=True),
    "foreach": Function(_foreach, 3, 3, is_lazy=True),
    "call": Function(_call, 1, 0),
    "value": Function(_value, 1, 1),
    "origin": Function(_origin, 1, 1),
    "flavor": Function(_flavor, 1, 1),
    "eval": Function(_eval, 1, 1),
    "info": Function(_info, 1, 1),
    "warning": Function(_warning, 1, 1),
    "error": Function(_error, 1, 1),
    "guile": Function(_guile, 1, 1, is_lazy=True),
}
