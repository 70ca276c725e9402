"""Which rule chooses a task's image, and which image a name stands for on this machine."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence

from pwflow.containers import ContainerRule
from pwflow.remote.engine_names import APPTAINERS
from pwflow.remote.engines import CONTENT_FORMAT, engines_for, file_of, source_for
from pwflow.remote.machine import find_program
from pwflow.remote.stamps import digest
from pwflow.software.checkout import Checkout
from pwflow.software.spec import Spec

_PATIENCE = 5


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


def local_engine(image: str, chosen: str | None) -> str | None:
    """The engine that this machine would use, if that keeps images under their names."""
    name = chosen or next(filter(find_program, engines_for(image)), None)
    return None if name in APPTAINERS or file_of(image) else name


def local_versions(engine: str, images: Sequence[str]) -> dict[str, str]:
    """Of those that it has. No registry is asked, and a task that needs an image will say what is wrong with it."""
    argv = [engine, "image", "inspect", "--format", CONTENT_FORMAT, *(source_for(engine, image) for image in images)]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = [line for line in os.fsdecode(done.stdout).split("\n") if line]
    if len(lines) == len(images):
        return dict(zip(images, map(digest, lines), strict=True))
    # The lines do not say which images are missing.
    singly = (local_versions(engine, [image]) for image in images if 0 < len(lines) < len(images))
    return {image: version for found in singly for image, version in found.items()}
