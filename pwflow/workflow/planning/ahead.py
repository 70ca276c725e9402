"""Looks at many files at once where each look proves slow, as on NFS. On a local disk threads would only slow it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import islice
from time import perf_counter

from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.entries import Entries
from pwflow.workflow.declaring.registry import Registry
from pwflow.workflow.planning.tokens import look_at_files

_SAMPLE = 9
_SLOW_SECONDS = 1e-4
_THREADS = 32
_STEPS_FOR_EACH = 64
_STEPS_WITH_NO_SOURCE = 1000


def look_ahead(keys: Iterator[str], tokens: dict[str, str]) -> bool:
    """Put the tokens of the first few files in `tokens`, and if that was slow, of all. Returns whether it was."""
    waits = []
    for key in islice(keys, _SAMPLE):
        began = perf_counter()
        look_at_files([key], tokens)
        waits.append(perf_counter() - began)
    if len(waits) < _SAMPLE or sorted(waits)[_SAMPLE // 2] < _SLOW_SECONDS:
        return False
    import threading

    rest, threads = iter(list(keys)), []
    for _ in range(_THREADS):
        thread = threading.Thread(target=look_at_files, args=(rest, tokens), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # a login node's limit; what is left is looked at when it is needed
            break
        threads.append(thread)
    for thread in threads:
        thread.join()
    return True


def likely_sources(entries: Entries, registry: Registry, known: Container[str]) -> Iterator[str]:
    """A guess at the sources behind the entries, which calls none of the user's functions."""
    pending, seen, has_found = list(entries[::-1]), set(), False
    for step in range(_STEPS_FOR_EACH * len(entries)):  # rules may lead on for ever
        if not pending or (step > _STEPS_WITH_NO_SOURCE and not has_found):
            return
        entry = pending.pop()
        if type(entry) is not str or not entry or (key := key_of(entry, registry.root)) in seen or key in known:
            continue
        seen.add(key)
        if declaration := registry.files.get(key) or registry.named.get(entry):
            pending += declaration.input
        elif matches := registry.rules.matches(key):
            _, rule, wildcards = matches[0]
            if not rule.computes_inputs:
                pending += rule.fill_inputs(wildcards)
        else:
            has_found = True
            yield key
