"""Gives each function that is declared in a loop the values that its variables had in that iteration.

Python looks a global or a closure variable up when the function runs, so all tasks of a loop would get its last value.
Any other variable behaves as in Python: a name may be bound, or a table filled, after the declaration.
"""

from __future__ import annotations

import dis
import sys
from functools import lru_cache, partial
from operator import getitem
from pathlib import PurePath
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.python import functions
from pwflow.remote.python.isolation import is_users

_UNBOUND: Any = object()
_SMALL = 32  # items; a larger container is a table, which is neither searched for functions nor compared
_SCALARS = (str, int, float, PurePath)
_OF_MODULE = ("__name__", "__file__", "__package__", "__builtins__")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_MOST_STACKS = 1000


class _Variable:
    """A global or a closure variable. All declarations that use one variable share one of these objects."""

    def __init__(self, name: str, holder: dict[str, Any] | CellType) -> None:
        self.name = name
        self._holder = holder
        self.scalar: object = _UNBOUND
        self.is_reused = False
        """True if the variable has held different scalars at different declarations."""

    @property
    def value(self) -> Any:
        if isinstance(self._holder, dict):
            return self._holder.get(self.name, _UNBOUND)
        try:
            return self._holder.cell_contents
        except ValueError:
            return _UNBOUND


_variables: WeakValueDictionary[tuple[int, str], _Variable] = WeakValueDictionary()
_latest: WeakValueDictionary[object, Declared] = WeakValueDictionary()
"""The latest declaration of each function's code from each chain of calls."""


class _Loop(NamedTuple):
    """A `for` loop in bytecode, between two offsets."""

    start: int
    end: int
    assigned: dict[str, int]  # where each name is first assigned
    words: frozenset[object]  # the constants and attributes that it mentions


class _Stack:
    """What the loops around one chain of calls assign. Every iteration has the same, so it is worked out once."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._codes = [frame.f_code for frame in frames]  # held, since their ids are in keys
        users = [(depth, frame) for depth, frame in enumerate(frames) if is_users(frame.f_globals)]
        loops = [(depth, frame, loop) for depth, frame in users for loop in _loops_around(frame)]
        self.calls = ascii([(id(frame.f_code), frame.f_lasti) for _, frame in users])
        self.words = {word for _, _, loop in loops for word in loop.words}
        self.assigned = {name for _, _, loop in loops for name in loop.assigned}
        self.assigned_above = {
            name for _, frame, loop in loops for name, offset in loop.assigned.items() if offset < frame.f_lasti
        }
        self.globals = [
            (depth, name)
            for depth, frame, loop in loops
            if frame.f_code.co_name == "<module>"
            for name in loop.assigned
        ]
        """Each global that a loop assigns, with the depth of its frame. A helper defined further down may use it."""


_stacks: dict[tuple[tuple[int, int], ...], _Stack] = {}


class Declared:
    """A user's function with the values that its variables had when it was declared. It can be called likewise."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function
        self.__doc__ = function.__doc__
        self._next: Declared | None = None
        self._copier: _Copier | None = None
        stack, frames = _current_stack()
        self._values = values = _reach(function)
        self._entries = {
            variable: _entries(value, stack.words)
            for variable, value in values.items()
            if stack.words and value is not _UNBOUND and type(value) not in _SCALARS
        }
        self._looped = {variable for variable in values if variable.name in stack.assigned}
        """The variables whose values at the declaration count."""
        for depth, name in stack.globals:
            namespace = frames[depth].f_globals
            self._looped.add(variable := _variable(name, namespace))
            values[variable] = namespace.get(name, _UNBOUND)
        site = id(getattr(functions.innermost(function), "__code__", None)), stack.calls
        earlier, _latest[site] = _latest.get(site), self
        self._bound_later: set[_Variable] = {
            each
            for each in self._looped
            if each.name not in stack.assigned_above
            and (values[each] is _UNBOUND or (earlier and each in earlier._bound_later))
        }
        """Those of them that the loop assigns only below the declaration."""
        if earlier:
            self._follow(earlier)
        for variable, value in self._values.items():
            if isinstance(value, _SCALARS):
                variable.is_reused |= variable.scalar is not _UNBOUND and variable.scalar != value
                variable.scalar = value

    def _follow(self, earlier: Declared) -> None:
        """Compare with the previous declaration from the same line, which shows the variables of any kind of loop."""
        earlier._next = self
        for variable, value in self._values.items():
            before = earlier._values.get(variable, _UNBOUND)
            if before is not value and before is not _UNBOUND:
                self._looped.add(variable)
                earlier._looped.add(variable)
            elif before is value:
                entries = self._entries.get(variable, {})
                for key, entry in earlier._entries.get(variable, {}).items():
                    if entries.get(key, entry) != entry:
                        raise PwflowError(
                            f"this loop changes {key!r} in {variable.name} for each task, but all would see its last "
                            f"value; make a new {variable.name} in each turn, or pass the value in `params`"
                        )

    def value_of(self, variable: _Variable) -> Any:
        """The value that the function is to see in this variable."""
        value = self._values.get(variable, _UNBOUND)
        if variable in self._bound_later:  # the next iteration's declaration has seen this iteration's value
            value = self._next._values.get(variable, _UNBOUND) if self._next else _UNBOUND
        elif variable not in self._looped and not (variable.is_reused and isinstance(value, _SCALARS)):
            value = _UNBOUND
        return variable.value if value is _UNBOUND else value

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return resolve(self)(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unwrap(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @property
    def resolved(self) -> Any:
        return resolve(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([resolve(self)], 0)


def unwrap(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, Declared) else function


def resolve(function: Any) -> Any:
    """The user's own function if its variables still have their values, else a copy that has the declared ones."""
    if not isinstance(function, Declared):
        return function
    original = function.__wrapped__
    if all(function.value_of(variable) is variable.value for variable in function._values):
        return original
    copier = function._copier
    if not copier or any(function.value_of(variable) is not value for variable, value in copier.read.items()):
        copier = _Copier(function)
    copy = copier.copy(original)
    function._copier = copier
    return copy if any(value is not variable.value for variable, value in copier.read.items()) else original


class _Copier:
    """Copies a function and the helpers that it calls. The copies share new globals, which hold the loop's values."""

    def __init__(self, declared: Declared) -> None:
        self._declared = declared
        self._copies: dict[int, Any] = {}
        self.read: dict[_Variable, object] = {}

    def copy(self, thing: Any) -> Any:
        if id(thing) not in self._copies:
            self._copies[id(thing)] = thing  # ends the recursion for a container that holds itself
            self._copies[id(thing)] = self._copy(thing)
        return self._copies[id(thing)]

    def _copy(self, thing: Any) -> Any:
        parts = _parts(thing)
        if type(thing) is FunctionType and _is_copied(thing):
            return self._function(thing)
        changed = [each for each, value in _reach(thing).items() if self._declared.value_of(each) is not value]
        if not changed:
            return thing
        if type(thing) is partial:
            keywords = {name: self.copy(value) for name, value in thing.keywords.items()}
            return partial(self.copy(thing.func), *map(self.copy, thing.args), **keywords)
        if type(thing) is functions.CachedFunction:
            return lru_cache(**thing.cache_parameters())(self.copy(thing.__wrapped__))
        if type(thing) is dict:
            return dict(zip(thing, map(self.copy, parts), strict=True))
        if type(thing) in (list, tuple):
            return type(thing)(map(self.copy, parts))
        name = changed[0].name
        code = getattr(functions.innermost(self._declared.__wrapped__), "__code__", None)
        raise PwflowError(
            f"a method of a class uses {name}, which has another value by the time it runs; pass {name} as an argument",
            (code.co_filename, code.co_firstlineno) if code else None,
        )

    def _function(self, function: FunctionType) -> FunctionType:
        code, namespace = function.__code__, function.__globals__
        if id(namespace) not in self._copies:
            self._copies[id(namespace)] = {name: namespace[name] for name in _OF_MODULE if name in namespace}
        own, cells = self._copies[id(namespace)], function.__closure__ or ()
        closure = tuple(self._copies.setdefault(id(cell), CellType()) for cell in cells)
        copy = self._copies[id(function)] = FunctionType(code, own, function.__name__, None, closure)
        for name in functions.names_in(code).globals:
            if (value := self._value(_variable(name, namespace))) is not _UNBOUND:
                own[name] = value
        for name, cell, new in zip(code.co_freevars, cells, closure, strict=True):
            if (value := self._value(_variable(name, cell))) is not _UNBOUND:
                new.cell_contents = value
        copy.__defaults__, copy.__kwdefaults__ = self.copy(function.__defaults__), self.copy(function.__kwdefaults__)
        copy.__qualname__, copy.__module__, copy.__doc__ = function.__qualname__, function.__module__, function.__doc__
        copy.__annotations__ = functions.annotations_of(function)
        vars(copy).update({name: self.copy(value) for name, value in vars(function).items()})
        return copy

    def _value(self, variable: _Variable) -> Any:
        value = self.read[variable] = self._declared.value_of(variable)
        return self.copy(value)


def _variable(name: str, holder: dict[str, Any] | CellType) -> _Variable:
    key = id(holder), name
    return _variables.get(key) or _variables.setdefault(key, _Variable(name, holder))


def _is_copied(thing: Any) -> bool:
    """Whether a function or class goes to a host by value."""
    return not functions.is_master_only(thing) and not functions.is_importable(thing)


def _reach(thing: Any) -> dict[_Variable, Any]:
    """The variables that calling `thing` may read, with their present values."""
    values: dict[_Variable, Any] = {}
    pending, seen = [thing], {id(None), id(_UNBOUND)}
    while pending:
        thing = pending.pop()
        if id(thing) in seen or isinstance(thing, _SCALARS):
            continue
        seen.add(id(thing))
        if type(thing) is FunctionType and _is_copied(thing):
            code, namespace = thing.__code__, thing.__globals__
            pending += thing.__defaults__, thing.__kwdefaults__
            for name, cell in zip(code.co_freevars, thing.__closure__, strict=True) if thing.__closure__ else ():
                variable = _variable(name, cell)
                values[variable] = value = variable.value
                pending.append(value)
            for name in functions.names_in(code).globals if is_users(namespace) else ():
                values[_variable(name, namespace)] = value = namespace.get(name, _UNBOUND)
                pending.append(value)
        else:
            pending += _parts(thing)
    return values


def _parts(thing: Any) -> list[Any]:
    """The parts of a container, wrapper, class or object that may be or hold functions."""
    kind = type(thing)
    if kind in (list, tuple, dict):
        return list(thing.values() if kind is dict else thing) if len(thing) <= _SMALL else []
    if kind is partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if kind is MethodType:
        return [thing.__func__, thing.__self__]
    if kind in (staticmethod, classmethod, functions.CachedFunction):
        return [thing.__wrapped__]
    if kind is property:
        return [thing.fget]
    if issubclass(kind, type):
        is_own = thing.__module__ != "builtins" and _is_copied(thing)
        return [*thing.__bases__, *vars(thing).values()] if is_own else []
    return [] if kind.__module__ == "builtins" else [kind]


def _entries(value: Any, words: set[object]) -> dict[object, object]:
    """The scalar items or attributes of a value whose names are among `words`."""
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(entries, dict) or isinstance(value, ModuleType | type) or callable(value):
        return {}
    return {key: entries[key] for key in words if key in entries and isinstance(entries[key], _SCALARS)}


def _current_stack() -> tuple[_Stack, list[FrameType]]:
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    key = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
    if (stack := _stacks.get(key)) is None:
        if len(_stacks) == _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Stack(frames)
    return stack, frames


_loops: dict[int, tuple[CodeType, list[_Loop]]] = {}
"""The loops of each code object, by its id, since hashing the code of a long file would be slow."""


def _loops_around(frame: FrameType) -> list[_Loop]:
    code = frame.f_code
    if id(code) not in _loops:
        steps, loops = list(dis.get_instructions(code)), []
        for index, first in enumerate(steps):
            if first.opname == "FOR_ITER":
                inside = steps[index : index + (first.argval - first.offset) // 2]
                inside = [step for step in inside if step.offset < first.argval]
                assigned = {step.argval: step.offset for step in reversed(inside) if step.opname in _STORES}
                named = [step.argval for step in inside if step.opname in ("LOAD_CONST", "STORE_ATTR")]
                named += [code.co_consts[step.arg or 0] for step in inside if step.opname == "KW_NAMES"]
                words = [word for each in named for word in (each if type(each) is tuple else [each])]
                loops.append(_Loop(first.offset, first.argval, assigned, frozenset(w for w in words if type(w) is str)))
        _loops[id(code)] = code, loops
    return [loop for loop in _loops[id(code)][1] if loop.start <= frame.f_lasti < loop.end]
