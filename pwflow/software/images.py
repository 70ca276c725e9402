"""Which rule chooses a task's image, and what an image is known by."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from hashlib import blake2b

from pwflow.containers import ContainerRule
from pwflow.remote.engines import file_of
from pwflow.software.checkout import Checkout
from pwflow.software.spec import Spec

_ENDS = 1 << 20


class Chooser:
    def __init__(self, rules: Sequence[ContainerRule]) -> None:
        self._rules = rules
        self._checkout = Checkout()
        self._required: dict[tuple[str, Spec | None], bool] = {}

    def choose(self, task: str, programs: Callable[[], Sequence[str]], spec: Spec | None) -> ContainerRule | None:
        for rule in self._rules:
            if not self.objection(rule, task, programs, spec):
                return rule
        return None

    def objection(
        self, rule: ContainerRule, task: str, programs: Callable[[], Sequence[str]], spec: Spec | None
    ) -> str:
        """The first of its conditions that does not hold, if any."""
        for name, pattern in rule.patterns:
            texts = [task] if name == "task" else programs() if name == "program" else [getattr(self._checkout, name)]
            if not any(map(pattern.search, texts)):
                return name
        if rule.requirements and (rule.label, spec) not in self._required:
            self._required[rule.label, spec] = spec is not None and all(_has(spec, *one) for one in rule.requirements)
        return "requirements" if rule.requirements and not self._required[rule.label, spec] else ""


def _has(spec: Spec, name: str, specifier: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    name = canonicalize_name(name)
    if not specifier:
        return name in spec.packages
    try:
        return SpecifierSet(specifier).contains(Version(spec.packages.get(name) or ""), prereleases=True)
    except InvalidVersion:
        return False


def image_digest(image: str) -> str:
    """Of its name, or of a file's size and both ends: those hold its id or its manifest. Raises OSError."""
    hasher, path = blake2b(digest_size=8), file_of(image)
    if path is None or not os.path.isfile(path):
        hasher.update(os.fsencode(image))
        return hasher.hexdigest()
    with open(path, "rb") as file:
        hasher.update(file.read(_ENDS))
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ENDS))
        hasher.update(b"%s%d" % (file.read(), size))
    return hasher.hexdigest()
