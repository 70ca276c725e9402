"""Slurm's ways of writing many nodes and their counts. Errors are ValueError."""

from __future__ import annotations

import re
from itertools import product

from pwflow.hosts.ranges import MAX_HOSTS, check_name, expand_names

_RANGES = re.compile(r"(\[[^\]]*\])")


def expand_nodelist(text: str) -> list[str]:
    """In the order of `scontrol show hostnames`, which the counts follow."""
    names: list[str] = []
    for member in re.findall(r"(?:\[[^\]]*\]?|[^,\s\[])+", text):
        expanded = expand_names(member)  # it also refuses what is malformed or too much
        if len(names) + len(expanded) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
        names += expanded if member.count("[") < 3 else _in_slurms_order(member)
    return names


def _in_slurms_order(member: str) -> list[str]:
    """The last range changes fastest, but of the others the first does."""
    start, *pieces = _RANGES.split(member)
    *leading, last = [
        [value + text for value in expand_names(group)] for group, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return [check_name(start + "".join(parts[::-1]) + end) for parts in product(*leading[::-1]) for end in last]


def expand_counts(text: str) -> list[int]:
    """`32(x2),8` is 32, 32 and 8."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,5})(?:\(x([0-9]{1,6})\))?", part.strip())
        if not found:
            raise ValueError(f"{part[:80]!r} is not a count like 8 or 32(x2)")
        counts += [int(found[1])] * int(found[2] or 1)
        if len(counts) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
    return counts
