"""Gives declarations the resources of `rules:` and `--set`, in place of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import copy

from pwflow.config.settings import Override
from pwflow.errors import Warn, suggest
from pwflow.frontends.workflowfile.declaring.declaration import Declaration, Properties
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.model.resources import read_override

_MOST_CANDIDATES = 2000


class Overrides:
    """Making one raises PwflowError for a rule, key or value that is wrong."""

    def __init__(self, overrides: Sequence[Override], registry: Registry, warn: Warn) -> None:
        self._registry = registry
        self._values = [(override, read_override(override)) for override in overrides]
        self._names = {override.rule for override in overrides}
        self._changed: dict[tuple[object, ...], Properties] = {}
        """The `file` declarations of a loop share their properties, and go on doing so."""
        known = {name: None for each in _declarations(registry) for name in (each.name, *each.output) if name}
        for override in overrides:
            if override.rule not in known:
                names = list(registry.rule_names())
                hint = suggest(override.rule, [*names, *list(known)[:_MOST_CANDIDATES]])
                if hint or not registry.has_later:
                    listed = f"; its rules are {', '.join(names[:20])}" * bool(names)
                    raise override.error(f"the workflow has no rule '{override.rule}'{hint or listed}")
                warn(f"the workflow has no rule '{override.rule}', unless a `later` declares it", override.place)

    def apply(self, declarations: Iterable[Declaration]) -> None:
        for declaration in declarations:
            called = self._names.intersection((declaration.name, *declaration.output))
            if called and not declaration.properties.declared:
                key = declaration.properties, *sorted(called)
                if key not in self._changed:
                    self._changed[key] = self._with_values(declaration.properties, called)
                declaration.properties = self._changed[key]

    def _with_values(self, declared: Properties, called: set[str]) -> Properties:
        properties = copy(declared)
        properties.declared = declared
        for override, value in self._values:
            if override.rule in called:
                setattr(properties, override.key, value)
                if properties.local and (properties.nodes or 1) > 1:
                    raise override.error(f"'{override.rule}' runs on several hosts, and only one is local")
        self._registry.uses_gpus |= bool(properties.gpus)
        return properties


def undo_overrides(registry: Registry) -> None:
    """A program may run its workflow again, with other settings."""
    for declaration in _declarations(registry):
        declaration.properties = declaration.properties.declared or declaration.properties


def _declarations(registry: Registry) -> Iterator[Declaration]:
    yield from (rule.declaration for rule in registry.rules.all)
    yield from registry.named.values()
    yield from registry.files.values()
