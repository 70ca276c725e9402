"""The search's fast path, for the plain cases that make up most of a large workflow.

It finds a source, or a task with one output whose few inputs are sources or known already. No search goes on from
there, so the bounds on a rule in its own chain do not apply. It is one function because each further call shows in a
run with nothing to do.
"""

from __future__ import annotations

from typing import Any

from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.declaring.properties import DEFAULTS
from pwflow.workflow.declaring.registry import Registry
from pwflow.workflow.planning.known import Known
from pwflow.workflow.planning.spellings import Spellings
from pwflow.workflow.planning.task import FILE, NO_DEPS, Task

NOT_PLAIN: Any = object()


def shortcut(key: str, registry: Registry, known: Known, spellings: Spellings) -> Any:
    """A task, None for a source, or NOT_PLAIN. Only for a workflow with no directory outputs."""
    files, rules, producers = registry.files, registry.rules, known.producers
    plain = spellings.plain
    if key[: key.rfind("/") + 1] not in plain and len(spellings.of(key)) > 1:
        return NOT_PLAIN
    declaration = files.get(key)
    if declaration is not None:
        input, output, properties, wildcards = declaration.input, declaration.output, declaration.properties, None
        if len(output) > 1 or (properties is not DEFAULTS and (properties.needs or properties.after)):
            return NOT_PLAIN
    else:
        matches = rules.matches(key)
        if not matches:
            return None if known.add_source(key) else NOT_PLAIN
        pattern, rule, wildcards = matches[0]
        if len(matches) > 1 or not rule.is_plain or (len(wildcards) > 1 and pattern.is_in_doubt([key])):
            return NOT_PLAIN
        declaration, output = rule.declaration, (key,)
        input = rule.fill_inputs(wildcards)
    if declaration.run is None or declaration.scope or len(input) > LONG_LIST:
        return NOT_PLAIN

    deps = NO_DEPS
    for path in input:
        if type(path) is not str or not path or path in registry.named or key_of(path, registry.root) is not path:
            return NOT_PLAIN
        if path not in producers:
            if path[: path.rfind("/") + 1] not in plain and len(spellings.of(path)) > 1:
                return NOT_PLAIN
            if path in files or (rules.all and rules.matches(path)) or not known.add_source(path):
                return NOT_PLAIN
        elif found := producers[path]:
            if found.role is not FILE:
                return NOT_PLAIN
            deps = [*deps, found]
        if path in known.directories:
            deps = [*deps, known.directories[path]]

    makes = output if output[0] is key else (key,)
    task = Task(key, FILE, declaration, wildcards, output, makes, input, declaration.input_spans, input, deps)
    producers[key] = task
    return task
