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


def local_version(image: str, engine: str | None) -> tuple[str, str] | None:
    """The engine that this machine would use, and the version that it has under that name. No registry is asked."""
    name = engine or next(filter(find_program, engines_for(image)), None)
    if name is None or name in APPTAINERS or file_of(image):
        return None
    argv = [name, "image", "inspect", "--format", CONTENT_FORMAT, source_for(name, image)]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return None  # a task that needs the image will say what is wrong
    return None if done.returncode else (name, digest(os.fsdecode(done.stdout).strip()))
