"""How a task makes its outputs, as digests: its action, params, env, setup and software, but no resource or place."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.remote.stamps import digest
from pwflow.remote.view import Values
from pwflow.settings import Settings
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.properties import DEFAULTS
from pwflow.workflow.declaring.user_code import explain
from pwflow.workflow.filling import fill_value, filled_env, filled_setup
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.templates import Templates

if TYPE_CHECKING:
    from pwflow.workflow.outfits import Outfits
    from pwflow.workflow.python.fingerprint import Fingerprint, Fingerprinter

SHAPE = "the names of its inputs and outputs"
ORDER = "the order of the keys in "
_SCALARS = (str, int, float, bool, type(None))


class Recipes:
    def __init__(self, plan: Plan, settings: Settings, templates: Templates) -> None:
        self._plan = plan
        self._settings = settings
        self._templates = templates
        self._root = root = plan.root
        self.plain = None if settings.software or settings.container_rules else DEFAULTS
        """The properties of a task whose command is its whole recipe, if there can be such a task."""
        self._root_text = root if root != "/" else "\0"
        self._params: dict[Task, dict[str, Any]] = {}
        self._fixed: dict[Declaration, dict[str, str]] = {}
        self._fills: dict[Declaration, bool] = {}
        self._identities: dict[Declaration, str] = {}
        self._last_command: tuple[str | None, str] = None, ""
        """With its digest."""
        self._orders: dict[object, dict[str, str]] = {}

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        from pwflow.workflow.python.fingerprint import Fingerprinter

        return Fingerprinter(self._root, self._plan.registry.sources)

    @cached_property
    def outfits(self) -> Outfits:
        from pwflow.workflow.outfits import Outfits

        return Outfits(self._plan, self._settings, self._templates)

    def save_versions(self) -> None:
        """Note the images and environments that the plan has seen, since results that are up to date stand for them."""
        if "outfits" in vars(self):
            self.outfits.versions.save()

    def may_have_outfit(self, task: Task) -> bool:
        properties = task.declaration.properties
        return properties is not self.plain and bool(
            self.plain is None or properties.software or properties.container or properties.caches
        )

    def user_code_ran(self) -> None:
        if "fingerprinter" in vars(self):
            self.fingerprinter.forget_values()

    def identity(self, task: Task) -> str:
        """Text that differs whenever `action` or `settings` would. It is on the path of every up-to-date task."""
        declaration = task.declaration
        run = declaration.run
        if declaration.properties is self.plain and not task.wildcards and type(run) is str and self._root not in run:
            text = run
        else:
            text = self._identities.get(declaration, "")
            if not text:
                patterns = self.portable(str(declaration.output)) if task.wildcards else ""
                text = self._identities[declaration] = self.action(task) + str(self._fixed_settings(task)) + patterns
                if declaration.properties.untracked:
                    text = self._identities[declaration] = text + str(declaration.properties.untracked)
                if callable(run) and not callable(declaration.properties.params):
                    text = self._identities[declaration] = text + self._written_orders(task)
            if callable(declaration.properties.params):
                text += str(self._digest_params(self.params(task), task)) + (
                    self._written_orders(task) if callable(run) else ""
                )
            if self.may_have_outfit(task):
                text += str(self.outfits.digests(task) or "")
        if task.spans or declaration.output_spans or len(task.reads) != len(task.input):
            return text + _shape(task)
        return text

    def orders(self, task: Task) -> dict[str, str]:
        """Kept with `settings`, but compared by `is_reordered`. No command can tell the order of a dict."""
        run = task.declaration.run
        if not callable(run):
            return {}
        params = self.params(task)
        key = (task.declaration, *params) if all(map(_is_flat, params.values())) else None
        orders = self._orders.get(key)
        if orders is None:
            found = sorted(self.fingerprinter.orders(run, params).items())
            orders = {ORDER + label: " ".join(digests) for label, digests in found}
            if key and task.wildcards:
                self._orders[key] = orders
        return orders

    def _written_orders(self, task: Task) -> str:
        return "".join([pair.split()[1] for pair in self.orders(task).values()])

    def action(self, task: Task) -> str:
        run = task.declaration.run
        if not isinstance(run, str):
            return self.fingerprint(task).digest
        if run is not self._last_command[0]:
            self._last_command = run, digest(self.portable(run))
        return self._last_command[1]

    def fingerprint(self, task: Task) -> Fingerprint:
        run: Any = task.declaration.run
        fingerprint = self.fingerprinter.action(run)
        if fingerprint.incomparable:
            raise PwflowError(
                f"this action uses {fingerprint.incomparable[0]}, which cannot be compared between runs, so a change "
                "to it would go unnoticed; make it inside the action, or in a module that the action imports",
                task.place,
            )
        return fingerprint

    def settings(self, task: Task) -> dict[str, str]:
        declaration = task.declaration
        settings = {} if declaration.properties is DEFAULTS else dict(self._fixed_settings(task))
        if callable(declaration.properties.params):
            settings |= self._digest_params(self.params(task), task)
        if task.wildcards and self._fills_wildcards(task):
            settings |= self._digest_settings(task, self.params(task), filled_env(task), filled_setup(task))
        if self.may_have_outfit(task):
            settings |= self.outfits.digests(task)
        if task.wildcards:
            used = self._templates.of(task).uses if isinstance(declaration.run, str) else task.wildcards
            for name, value in task.wildcards.items():
                if name in used:
                    settings[f"the wildcard {name}"] = digest(self.portable(value))
        if shape := _shape(task):
            settings[SHAPE] = digest(shape)
        return settings

    def _fills_wildcards(self, task: Task) -> bool:
        """Whether the `params`, `env` or `setup` of this task's rule hold any of its wildcards."""
        declaration = task.declaration
        if declaration not in self._fills:
            properties = declaration.properties
            texts = [properties.params, properties.env, properties.setup]
            self._fills[declaration] = fill_value(texts, task.wildcards or {}) is not texts
        return self._fills[declaration]

    def _fixed_settings(self, task: Task) -> dict[str, str]:
        """As the declaration spells them, with no wildcard filled in."""
        settings = self._fixed.get(task.declaration)
        if settings is None:
            properties = task.declaration.properties
            params = {} if callable(properties.params) else properties.params or {}
            settings = self._digest_settings(task, params, properties.env or {}, properties.setup or "")
            if properties.replicas:
                settings["its replicas"] = digest(self.portable((properties.first or {}).get("run", "")))
            self._fixed[task.declaration] = settings
        return settings

    def _digest_settings(self, task: Task, params: dict[str, Any], env: dict[str, str], setup: str) -> dict[str, str]:
        settings = self._digest_params(params, task)
        for name, text in sorted(env.items()):
            settings[f"env.{name}"] = digest(self.portable(text))
        if setup:
            settings["its setup"] = digest(self.portable(setup))
        return settings

    def _digest_params(self, params: dict[str, Any], task: Task) -> dict[str, str]:
        digests = {}
        for name, value in sorted(params.items()):
            if _is_flat(value):
                found: str | None = digest(self.portable(ascii(value), ascii(self._root_text)[1:-1]))
            else:
                found = self.fingerprinter.value(value)
            if found is None:
                message = f"params.{name} cannot be compared between runs, so a change to it would go unnoticed; "
                raise PwflowError(message + "give `params` plain values, or name a file in `needs`", task.place)
            digests[f"params.{name}"] = found
        return digests

    def portable(self, text: str, root: str | None = None) -> str:
        """Moving the project is no reason to run."""
        root = root or self._root_text
        # /data/run is no part of /data/run2.
        return re.sub(rf"{re.escape(root)}(?![\w.-])", "\0", text) if root in text else text

    def params(self, task: Task) -> dict[str, Any]:
        given = task.declaration.properties.params
        if not callable(given):
            if given and task.wildcards and self._fills_wildcards(task):
                given = fill_value(given, task.wildcards)
            return given or {}
        if task not in self._params:
            try:
                values = given(Values(task.wildcards or {}))
            except Exception as error:
                raise explain(error, f"while finding the params of {task.name}", task.place) from None
            if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
                raise PwflowError(f"params: the function must return a dict of names, not {values!r}", task.place)
            self._params[task] = dict(values)
        return self._params[task]


def _is_flat(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is list and all(type(item) in _SCALARS for item in value))


def is_reordered(recorded: str | None, present: str) -> bool:
    """Both the order and the way it is written have to differ. A record that has no order stands."""
    return recorded is not None and set(recorded.split()).isdisjoint(present.split())


def _shape(task: Task) -> str:
    """Empty for a task with no named parts and no `needs`."""
    if not (task.spans or task.declaration.output_spans or len(task.reads) != len(task.input)):
        return ""
    spans = sorted((task.spans or {}).items()), sorted((task.declaration.output_spans or {}).items())
    return f"\0{len(task.reads) - len(task.input)}{spans}"
