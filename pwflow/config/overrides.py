"""The entries of `rules:` and `--set`, which give a rule other resources without an edit of the workflow."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from pwflow.errors import Place, PwflowError


class Override(NamedTuple):
    """One property of one rule. Its value is text, as `--set` has it."""

    rule: str
    key: str
    text: str
    place: Place | None = None
    origin: str = ""  # for --show-config; empty for the command line

    @staticmethod
    def of(rule: object, key: object, value: object) -> Override:
        if isinstance(value, Mapping):
            value = [f"{name}:{units}" for name, units in value.items()]
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return Override(str(rule), str(key).strip().lower(), ",".join(map(str, items)).strip())

    def error(self, message: str) -> PwflowError:
        return PwflowError(f"{'rules' if self.place else '--set'}: {message}", self.place)


def read_overrides(value: object) -> tuple[Override, ...]:
    """From `rule.key=value`, or a dict of dicts. Of two for one property the last holds. Raises ValueError."""
    found: list[Override] = []
    for item in value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Override):
            found.append(item)
        elif isinstance(item, tuple) and isinstance(item[-1], Mapping):
            found += [Override.of(item[0], *pair) for pair in item[-1].items()]
        elif isinstance(item, str) and (parts := re.fullmatch(r"(?s)(.+)\.([A-Za-z_]+)=(.*)", item)):
            found.append(Override.of(*parts.groups()))
        else:
            raise ValueError(f"{item!r} is not a rule with a resource, like align.mem=64G")
    return tuple({override[:2]: override for override in found}.values())
