"""Packs Python actions and params into text that `pwflow.remote.python.runner` loads, on any Python from 3.8 on."""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from pwflow.errors import Place, PwflowError
from pwflow.frontends.workflowfile.python import classes, functions
from pwflow.frontends.workflowfile.python.loop_values import resolve
from pwflow.remote.python import isolation
from pwflow.remote.python.script import PythonScript
from pwflow.remote.python.unpacking import PROTOCOL, encode

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.python.pickler import PickleCache


class Packer:
    """Packs for one run. `workflow_files` are the Workflowfile and what it includes.

    `search_path` lists the project's folders for the hosts' `sys.path`, absolute or from the working folder.
    """

    def __init__(self, search_path: list[str], workflow_files: Iterable[str] = ()) -> None:
        self._workflow_files = workflow_files
        self._search_path = list(search_path)
        self._packed: dict[int, tuple[object, tuple[str, str]]] = {}  # holds each function, so its id stays its own

    def library(self) -> str:
        """What a runner needs once, before any action: cloudpickle's source and the search path."""
        return self._library

    def pack(self, function: Callable[..., object]) -> tuple[str, str]:
        """Return a short id and the packed action, with its values as they are at the first call."""
        if id(function) not in self._packed:
            action = resolve(function)
            takes_task = _takes_task(action)
            try:
                data = self._dump((action, takes_task))
            except PwflowError:
                raise
            except Exception as error:
                raise self._explain(action, error) from None
            name = "-".join(blake2b(text.encode(), digest_size=10).hexdigest() for text in (_place(action), data))
            self._packed[id(function)] = function, (name, data)
        return self._packed[id(function)][1]

    def pack_values(self, values: dict[str, Any]) -> str:
        """Pack a task's params. Plain ones do without cloudpickle, which is slow to import."""
        values = dict(values)
        try:
            file = io.BytesIO()
            _PlainPickler(file, PROTOCOL).dump(values)
            return encode(file.getvalue())
        except (_NotPlainError, RecursionError):
            pass
        try:
            return self._dump(values)
        except PwflowError:
            raise
        except Exception as error:
            names = ", ".join(f"params.{name}" for name, value in values.items() if self._failure(value))
            raise PwflowError(f"{names or 'params'} cannot be sent to a host: {error}") from None

    @functools.cached_property
    def _library(self) -> str:
        import inspect

        from cloudpickle import cloudpickle

        parts = inspect.getsource(cloudpickle), self._search_path, self._from_pythonpath(), sorted(isolation.reserved)
        return encode(pickle.dumps(parts, PROTOCOL))

    def _from_pythonpath(self) -> tuple[str | None, list[str]]:
        """The value of PYTHONPATH, and the folders that are on the search path only because of it."""
        value = os.environ.get("PYTHONPATH")
        named = {os.path.abspath(folder) for folder in value.split(":")} - {os.getcwd()} if value else set()
        path = self._search_path
        return value, [folder for folder in path if os.path.abspath(folder) in named and path.count(folder) == 1]

    @functools.cached_property
    def _cache(self) -> PickleCache:
        from pwflow.frontends.workflowfile.python.pickler import PickleCache

        return PickleCache(self._workflow_files)

    def _dump(self, thing: object) -> str:
        from pwflow.frontends.workflowfile.python.pickler import Pickler

        pickler = Pickler(self._cache)
        native = pickler.dumps(thing)
        return encode(native, Pickler(self._cache, portable=True).dumps(thing) if pickler.has_classes else None)

    def _failure(self, thing: object) -> Exception | None:
        """The error that pickling `thing` gives, if any."""
        try:
            self._dump(thing)
        except Exception as error:
            return error
        return None

    def _explain(self, action: object, error: Exception) -> PwflowError:
        """Name the variable that cannot be pickled, by following the failing ones from the action down."""
        seen = {id(action)}
        pending: list[tuple[object, list[str], Place | None, Exception]] = [(action, [], None, error)]
        while pending:
            thing, path, place, error = pending.pop()
            if isinstance(thing, FunctionType) and not functions.is_master_only(thing):
                place = (thing.__code__.co_filename, thing.__code__.co_firstlineno)
            failures = [
                (name, value, failure) for name, value in _variables(thing) if (failure := self._failure(value))
            ]
            if path and not failures:
                break
            for name, value, failure in reversed(failures):
                if id(value) not in seen:
                    seen.add(id(value))
                    pending.append((value, path + [name] if name else path, place, failure))
        if not path:
            return PwflowError(f"the action cannot be sent to a host: {error}", place)
        through = f" (through {', '.join(path[:-1])})" if path[1:] else ""
        return PwflowError(f"the action uses {path[-1]}{through}, which cannot be sent to a host: {error}", place)


def _place(action: object) -> str:
    """A key that all actions from one `def` share. Hosts take such actions to import the same libraries."""
    function = functions.innermost(action)
    code = getattr(function, "__code__", None)
    script = function.path if isinstance(function, PythonScript) else None
    return ascii((code.co_filename, code.co_firstlineno, code.co_names) if code else (type(function), script))


class _NotPlainError(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """Pickles numbers, strings and the built-in containers, for which pickle never asks `reducer_override`."""

    def reducer_override(self, thing: object) -> Any:
        raise _NotPlainError


def _variables(thing: Any) -> Iterator[tuple[str, object]]:
    """What is pickled with `thing`, by the names that the user knows. A part with no such name has ""."""
    if functions.is_master_only(thing):
        return
    if isinstance(thing, FunctionType):
        yield from (functions.used_globals(thing) | functions.own_variables(thing)).items()
    elif isinstance(thing, functools.partial):
        yield "", thing.func
        yield from ((f"argument {number}", value) for number, value in enumerate(thing.args, 1))
        yield from thing.keywords.items()
    elif isinstance(thing, MethodType):
        yield from (("", thing.__self__), ("", thing.__func__))
    elif isinstance(thing, type):
        yield from classes.describe(thing).attributes.items()
    elif classes.is_written_in_python(type(thing)) and not functions.is_importable(type(thing)):
        yield "", type(thing)
        yield from getattr(thing, "__dict__", {}).items()


def _takes_task(function: Any) -> bool:
    """Whether to pass `t`. In `lambda sample=sample: ...` the parameter holds a value, and is not there for `t`."""
    import inspect

    options: dict[str, Any] = {"follow_wrapped": False}
    if sys.version_info >= (3, 14):  # an annotation may name what was never imported
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    try:
        first = next(iter(inspect.signature(function, **options).parameters.values()), None)
    except (TypeError, ValueError):
        return _takes_task(function.__wrapped__) if hasattr(function, "__wrapped__") else True
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    if first.kind is first.VAR_POSITIONAL:
        inner = getattr(function, "__wrapped__", None)
        if inner and isinstance(function, MethodType):
            inner = MethodType(inner, function.__self__)
        return _takes_task(inner) if inner else True
    return first.default is first.empty or first.name in ("t", "task")
