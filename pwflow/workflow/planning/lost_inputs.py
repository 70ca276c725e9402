"""Notices that a file which a rule has made has lost an input, so that it is no source and no other rule's output."""

from __future__ import annotations

import os

from pwflow.errors import PwflowError, show_place
from pwflow.graph.paths import show_name
from pwflow.remote.patterns import Pattern
from pwflow.store.records import Records
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.rules import Rule
from pwflow.workflow.planning.missing import Missing
from pwflow.workflow.planning.task import Task


def refuse_as_source(spellings: list[str], missing: Missing, records: Records) -> PwflowError | None:
    """For a file that exists, and whose rules all lack an input."""
    tried = [(rule, lacked) for rule, lacked in missing.tried if not lacked.circular]
    key = next(filter(records.knows, spellings), None)
    if not (tried and key):
        return None
    read = _recorded_inputs(key, records)
    rule, lacked = next((pair for pair in tried if pair[1].name in read), tried[0])
    return _error(key, rule, lacked, f"To use it as it is, declare it with no action: file({key!r})")


def refuse_fallback(
    key: str, task: Task, rule: Rule, wildcards: dict[str, str], lacked: Missing, is_general: bool, records: Records
) -> PwflowError | None:
    """For a file that `task` would make because `rule` lacks an input.

    `is_general` says that the task's own rule is the less specific. One that is as specific may take over if it has an
    input of its own, as when a.fq has become a.fq.gz, or if the file is gone.
    """
    if lacked.circular or not (is_general or os.path.exists(key)):
        return None
    if records.success([key]):
        read = _recorded_inputs(key, records)
        is_loss = lacked.name in read and (is_general or (not task.parts and read.issuperset(task.reads)))
    else:  # the rule's other inputs for this very file are the sign that it was meant
        own = [entry.fill(wildcards) for entry in rule.declaration.input if isinstance(entry, Pattern)]
        is_loss = is_general and os.path.exists(key) and any(map(os.path.exists, own))
    remedy = "declare it with `file`" if is_general else "delete it"
    advice = f"To make it as the rule at {show_place(task.place)} would, {remedy}"
    return _error(key, rule.declaration, lacked, advice) if is_loss else None


def _recorded_inputs(key: str, records: Records) -> set[str]:
    record = records.success([key])
    return {entry[0] for entry in records.load_inputs(record.inputs)} if record else set()


def _error(key: str, rule: Declaration, lacked: Missing, advice: str) -> PwflowError:
    lost = f"'{show_name(lacked.name)}', which does not exist" + " and cannot be made" * bool(lacked.tried)
    message = f"'{show_name(key)}' is made from {lost}. {advice}"
    return PwflowError(message, rule.site.place)
