"""Digests of data. Equal values get equal digests in every process and on every version of Python.

These digests are stored, so any change to what is hashed here reruns users' finished work.
"""

from __future__ import annotations

import copyreg
import os
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from types import GenericAlias, MappingProxyType, UnionType
from typing import Any, NamedTuple

from pwflow.frontends.workflowfile.python.functions import is_master_only, package_of
from pwflow.frontends.workflowfile.python.project import Project
from pwflow.frontends.workflowfile.python.source import digest, utf8
from pwflow.remote.python.randomness import is_unseeded

_WORTH_KEEPING = 32  # items; smaller values are digested again, so that a million params are not held
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))

Order = tuple[bytes, frozenset[frozenset[object]]]
"""The `order` and `key_sets` of a Digest."""


class Digest(NamedTuple):
    """The digest of a value, with what the walk through it has found."""

    data: bytes
    uses: frozenset[Hashable] = frozenset()  # the code that it refers to by name, which is digested separately
    comparable: bool = True  # False if a change in the value could go unnoticed
    cyclic: bool = False  # if True, `data` depends on where the walk began
    size: int = 1  # a rough count of items, to tell whether it is worth caching
    order: bytes = b""  # a digest of the order of the keys in each dict within, which `data` leaves out
    key_sets: frozenset[frozenset[object]] = frozenset()  # the keys of each of those dicts


_CUT = Digest(b"cut", cyclic=True)
_TOO_TANGLED = Digest(b"tangled", comparable=False, cyclic=True)


class ValueDigester:
    """Digests data. `of_code` digests functions, classes and modules, and returns None for anything else."""

    def __init__(self, project: Project, of_code: Callable[[Any], Digest | None]) -> None:
        self._project = project
        self._of_code = of_code
        # Both are keyed by id, and hold the value so that its id is not used again.
        self._kept: dict[int, tuple[object, Digest]] = {}
        self._walked: dict[int, tuple[object, Digest]] = {}
        self._depth = 0

    def walk(self, value: object, without: object = None) -> Digest:
        """Digest a value and all that it holds, except the one object `without`."""
        self._walked, self._depth = {id(without): (without, _CUT)}, 0
        try:
            return self._visit(value)
        except RecursionError:
            return _TOO_TANGLED
        finally:
            self._walked = {}

    def scalar(self, value: Any) -> bytes | None:
        """The bytes to hash for a string, number or the like. None for any other value."""
        kind = type(value)
        if kind is str:
            return b"s" + utf8(self._project.without_root(value))
        if kind is int:
            return b"i%x" % value
        if kind is float or kind is bool or kind is complex or value is None or value is Ellipsis:
            return b"r" + repr(value).encode()
        return None

    def sequence(self, tag: str, values: Iterable[object], uses: Iterable[Hashable] = ()) -> Digest:
        pieces, all_uses, comparable, cyclic, size = [utf8(tag)], set(uses), True, False, 1
        ordered = []
        for value in values:
            piece = self.scalar(value)
            if piece is None:
                part = value if type(value) is Digest else self._visit(value)
                piece, size = b"d" + part.data, size + part.size
                all_uses |= part.uses
                comparable &= part.comparable
                cyclic |= part.cyclic
                if part.order:
                    ordered.append(part)
            pieces.append(piece)
            size += len(piece) >> 10
        return Digest(
            digest(*pieces), frozenset(all_uses), comparable, cyclic, size + len(pieces), *joint_order(ordered)
        )

    def _visit(self, value: object) -> Digest:
        if (piece := self.scalar(value)) is not None:
            return Digest(digest(piece), size=1 + (len(piece) >> 10))
        if known := self._kept.get(id(value)) or self._walked.get(id(value)):
            return known[1]
        self._depth += 1
        self._walked[id(value)] = value, Digest(b"back to %d" % self._depth, cyclic=True)
        result = self._container(value) or self._of_code(value) or self._object(value)
        self._depth -= 1
        self._walked[id(value)] = value, result
        if result.size >= _WORTH_KEEPING and not result.cyclic:
            self._kept[id(value)] = value, result
        return result

    def _container(self, value: Any) -> Digest | None:
        kind = type(value)
        if kind in (list, tuple, deque, *_VIEWS):
            return self.sequence(kind.__name__, value)
        if kind in (dict, MappingProxyType):
            return self._unordered("dict", value, value.values())
        if kind in (set, frozenset):
            return self._unordered("set", value)
        if kind in (bytes, bytearray):
            return _of_bytes(value)
        return None

    def _unordered(self, tag: str, keys: Iterable[object], values: Iterable[object] | None = None) -> Digest:
        """Digest a set or a dict. A dict's order is kept apart, since it may come from a set, and so be arbitrary."""
        parts = [self._visit(key) for key in keys]
        if len(parts) > 1 and any(part.cyclic for part in parts):
            return _TOO_TANGLED
        pairs = zip(parts, [None] * len(parts) if values is None else values, strict=True)
        whole = self.sequence(tag, [item for pair in sorted(pairs, key=lambda pair: pair[0].data) for item in pair])
        if values is None or len(parts) < 2:
            return whole
        order = digest(whole.order, b"".join([part.data for part in parts]))
        return whole._replace(order=order, key_sets=whole.key_sets | {frozenset(keys)})

    def _object(self, value: Any) -> Digest:
        try:
            contents = self._known_contents(value) or _buffer_contents(value) or _pickled_contents(value)
        except RecursionError:
            raise
        except Exception:
            return Digest(b"unknown", comparable=False)
        return self.sequence("object", contents)

    def _known_contents(self, value: Any) -> list[object] | None:
        """What to hash for an object whose pickle differs between versions or processes, or that has none."""
        kind = type(value)
        package = package_of(kind.__module__)
        if is_master_only(kind) and hasattr(kind, "_fingerprint"):
            return ["pwflow", value._fingerprint()]
        if is_unseeded(value):  # its state differs in every run, and each task gets a new one
            return ["unseeded", kind, type(getattr(value, "_bit_generator", None))]
        if isinstance(value, Enum):
            return [kind, value.value]
        if isinstance(value, re.Pattern):
            return [kind, value.pattern, value.flags]
        if package in ("pathlib", "fractions", "typing") or isinstance(value, GenericAlias | UnionType):
            return [package, str(value)]
        for name, thing in (("environ", os.environ), ("stdout", sys.stdout), ("stderr", sys.stderr)):
            if value is thing:
                return [name]
        attributes = getattr(value, "__dict__", None) or None
        if isinstance(value, dict):
            items = list(OrderedDict.items(value)) if isinstance(value, OrderedDict) else dict(dict.items(value))
            return [kind, items, attributes, value.default_factory if isinstance(value, defaultdict) else None]
        if isinstance(value, set | frozenset):
            return [kind, set(value), attributes]
        if isinstance(value, list | tuple):
            return [kind, list(value), attributes]
        if "__dataclass_fields__" in vars(kind) and "__slots__" in vars(kind):
            return [kind, {name: getattr(value, name, None) for name in kind.__dataclass_fields__}]
        return None


def joint_order(parts: list[Digest]) -> Order:
    if len(parts) < 2:
        return (parts[0].order, parts[0].key_sets) if parts else (b"", frozenset())
    return digest(*[part.order for part in parts]), frozenset().union(*[part.key_sets for part in parts])


def _of_bytes(data: bytes) -> Digest:
    return Digest(digest(b"bytes", data), size=1 + (len(data) >> 10))


def _buffer_contents(value: Any) -> list[object] | None:
    if hasattr(value, "__dict__"):
        return None  # a masked array, say, is more than its buffer
    try:
        view = memoryview(value)
    except (TypeError, ValueError, BufferError):
        return None
    with view:
        if "O" in view.format:
            return None  # the addresses of objects
        return [type(value), view.format, view.shape, _of_bytes(view.tobytes())]


def _pickled_contents(value: Any) -> list[object]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [type(value), reduced]
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return [type(value), arguments, state, list(items or ()), list(pairs or ())]
