"""A task's recipe is how it makes its outputs: its action, params, env, setup and software, but no resource or place.

This module turns a recipe into digests, once for all the tasks of a rule where they agree. The digests are stored, so
the text that enters them must never change.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError, from_user_code
from pwflow.frontends.workflowfile.commands.command import Templates
from pwflow.frontends.workflowfile.commands.filling import at_home, fill_value, filled_setup, map_texts
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, Declaration
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.remote.files.stamps import digest
from pwflow.remote.view import Values
from pwflow.state.records import Label

if TYPE_CHECKING:
    from pwflow.cluster.spec import PoolSpec
    from pwflow.frontends.workflowfile.python.fingerprint import Fingerprint, Fingerprinter
    from pwflow.frontends.workflowfile.software import SoftwareEnvs
    from pwflow.software.spec import SoftwareEnv

_MOST_COMMANDS = 1000
_SHORTEST_SECRET = 6  # a shorter value is a part of many a path by chance
_SCALARS = (str, int, float, bool, type(None))


class RecipeDigests(NamedTuple):
    identity: str
    """Text for the digest test, which differs whenever one of the other two would."""
    action: str
    settings: dict[str, str]
    """These two are as in `Success`."""


class Recipes:
    """The recipes of a plan's tasks. Its methods raise PwflowError for a value that cannot be compared."""

    def __init__(self, plan: Plan, settings: Settings, templates: Templates) -> None:
        self._plan = plan
        self._settings = settings
        self.hosts_file = settings.hosts
        self.templates = templates
        self._root = root = plan.root
        self.plain = None if settings.software or settings.container_rules else DEFAULTS
        """The properties of a task whose command is its whole recipe, if there can be such a task."""
        self._root_text = root if root != "/" else "\0"
        self._params: dict[Task, dict[str, Any]] = {}
        self._at_home: dict[int, dict[str, Any]] = {}  # by the id of a declaration's params
        self._fixed: dict[Declaration, dict[str, str]] = {}
        self._fills: dict[Declaration, bool] = {}
        self._fixed_identities: dict[Declaration, str] = {}
        self.identities: dict[Declaration | str, str] = {}
        self.shared: dict[Declaration, RecipeDigests] = {}
        """These two hold what a rule's tasks agree on, except for a task with named inputs or with `needs`.

        The `file` declarations that have one command and nothing else share an identity too, under that command.
        """
        self._last_command: tuple[str | None, str] = None, ""
        """The command that was digested last, with its digest."""
        self._orders: dict[object, dict[str, str]] = {}

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        from pwflow.frontends.workflowfile.python.fingerprint import Fingerprinter

        return Fingerprinter(self._root, self._plan.registry.sources)

    @cached_property
    def software_envs(self) -> SoftwareEnvs:
        from pwflow.frontends.workflowfile.software import SoftwareEnvs

        return SoftwareEnvs(self._plan, self._settings, self.templates)

    @cached_property
    def service(self) -> PoolSpec | None:
        """The hosts file's `vertex` section."""
        from pwflow.cluster.choice import cluster_for

        return cluster_for(self._settings).service if self._settings.hosts else None

    def service_of(self, task: Task) -> PoolSpec | None:
        return None if task.declaration.properties.vertex is None else self.service

    def save_versions(self) -> None:
        """Note the images and environments that the plan has seen, since results that are up to date stand for them."""
        if "software_envs" in vars(self):
            self.software_envs.versions.save()

    def may_have_software(self, task: Task) -> bool:
        properties = task.declaration.properties
        return properties is not self.plain and bool(
            self.plain is None or properties.software or properties.container or properties.caches
        )

    def software_of(self, task: Task) -> SoftwareEnv | None:
        return self.software_envs.of(task) if self.may_have_software(task) else None

    def user_code_ran(self) -> None:
        """Call after a `later` function, which may have changed the values that actions use."""
        if "fingerprinter" in vars(self):
            self.fingerprinter.forget_values()

    def of(self, task: Task) -> RecipeDigests:
        declaration = task.declaration
        settings = self.settings(task) | self.orders(task)
        recipe = RecipeDigests(self.identity(task), self.action(task), settings)
        if declaration in self.identities and task.has_wildcards and not self._fills_wildcards(task):
            if not any(label.startswith((Label.WILDCARD, Label.SHAPE)) for label in settings):
                self.shared[declaration] = recipe
        return recipe

    def identity(self, task: Task) -> str:
        """`RecipeDigests.identity` alone, which is much cheaper than the rest."""
        declaration = task.declaration
        run, properties = declaration.run, declaration.properties
        is_shaped = task.spans or len(task.reads) != len(task.input)
        if properties is self.plain and not task.has_wildcards and type(run) is str and self._root not in run:
            if len(self.identities) < _MOST_COMMANDS:
                self.identities[run] = run
            return run + _shape(task) if is_shaped or declaration.output_spans else run
        text = self._fixed_identities.get(declaration) or self._fixed_identity(task)
        has_software = self.may_have_software(task)
        if callable(properties.params):
            text += str(self._digest_params(self._written_params(task), task)) + self.written_orders(task)
        if has_software:
            text += str(self.software_envs.digests(task) or "")
        text += _shape(task)
        if task.has_wildcards and not (is_shaped or has_software or callable(properties.params)):
            self.identities[declaration] = text
        return text

    def _fixed_identity(self, task: Task) -> str:
        """The part of the identity that all tasks of a declaration share."""
        declaration, properties = task.declaration, task.declaration.properties
        text = self.action(task) + str(self._fixed_settings(task))
        if task.has_wildcards:
            text += self.portable(str(declaration.output))
        if properties.untracked:
            text += str(properties.untracked)
        if not callable(properties.params):
            text += self.written_orders(task)
        self._fixed_identities[declaration] = text
        return text

    def orders(self, task: Task) -> dict[str, str]:
        """For the dicts that a Python action uses, digests of their order and of how that order is written."""
        run = task.declaration.run
        if not callable(run):
            return {}
        params = self._written_params(task)
        key = (task.declaration, *params) if all(map(_is_flat, params.values())) else None
        orders = self._orders.get(key)
        if orders is None:
            found = sorted(self.fingerprinter.orders(run, params).items())
            orders = {Label.ORDER + label: " ".join(digests) for label, digests in found}
            if key and task.has_wildcards:
                self._orders[key] = orders
        return orders

    def written_orders(self, task: Task) -> str:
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
        declaration, wildcards = task.declaration, task.wildcards
        settings = {} if declaration.properties is DEFAULTS else dict(self._fixed_settings(task))
        if callable(declaration.properties.params):
            settings |= self._digest_params(self._written_params(task), task)
        if wildcards and self._fills_wildcards(task):
            env = fill_value(declaration.properties.env or {}, wildcards)
            settings |= self._digest_settings(task, self._written_params(task), env, filled_setup(task))
        if self.may_have_software(task):
            settings |= self.software_envs.digests(task)
        if wildcards:
            used = self.templates.of(task).uses if isinstance(declaration.run, str) else wildcards
            for name, value in wildcards.items():
                if name in used:
                    settings[Label.WILDCARD + name] = digest(self.portable(value))
        if shape := _shape(task):
            settings[Label.SHAPE] = digest(shape)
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
        """The settings as the declaration spells them, with no wildcard filled in."""
        settings = self._fixed.get(task.declaration)
        if settings is None:
            properties = task.declaration.properties
            params = {} if callable(properties.params) else properties.params or {}
            settings = self._digest_settings(task, params, properties.env or {}, properties.setup or "")
            if properties.replicas:
                settings[Label.REPLICAS] = digest(self.portable((properties.first or {}).get("run", "")))
            if properties.vertex is not None and (programs := self._programs_of_pools(properties.vertex)):
                settings[Label.WORKER_POOLS] = digest(self.portable(programs))
            self._fixed[task.declaration] = settings
        return settings

    def _programs_of_pools(self, options: dict[str, Any]) -> str:
        """What `worker_pool_specs` run. Their machines are resources."""
        import json

        from pwflow.config.vertex import PROGRAM_SPECS

        pools = {**(self.service.own if self.service else {}), **options}.get("worker_pool_specs", ())
        programs = [pool[key] for pool in pools for key in PROGRAM_SPECS if key in pool]
        return json.dumps(programs, sort_keys=True, default=str) if programs else ""

    def _digest_settings(self, task: Task, params: dict[str, Any], env: dict[str, str], setup: str) -> dict[str, str]:
        settings = self._digest_params(params, task)
        for name, text in sorted(env.items()):
            settings[Label.ENV + name] = digest(self.portable(text))
        if setup:
            settings[Label.SETUP] = digest(self.portable(setup))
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
            digests[Label.PARAM + name] = found
        return digests

    def credentials(self, task: Task) -> list[str]:
        """The values of the variables and params that are named like passwords, and that a command may hold."""
        from pwflow.frontends.workflowfile.discovery.process import credentials_in

        own = credentials_in(self.params(task))
        return self._common_credentials + [value for _, value in own if len(value) >= _SHORTEST_SECRET]

    @cached_property
    def _common_credentials(self) -> list[str]:
        from pwflow.frontends.workflowfile.discovery.process import credentials_in

        given = {name: value if isinstance(value, str) else value.plain() for name, value in self._settings.params}
        return [value for _, value in credentials_in({**os.environ, **given}) if len(value) >= _SHORTEST_SECRET]

    def portable(self, text: str, root: str | None = None) -> str:
        """The text without the project's path, since moving the project is no reason to run."""
        root = root or self._root_text
        # /data/run is no part of /data/run2.
        return re.sub(rf"{re.escape(root)}(?![\w.-])", "\0", text) if root in text else text

    def params(self, task: Task) -> dict[str, Any]:
        """A task's params as its action gets them. Digests are of them as written, whoever's home `~/` is."""
        given = self._written_params(task)
        if given is not task.declaration.properties.params:
            return given and map_texts(given, at_home)
        return self._at_home.get(id(given)) or self._at_home.setdefault(id(given), map_texts(given, at_home))

    def _written_params(self, task: Task) -> dict[str, Any]:
        """With the wildcards filled in. A function that gives them is called only once."""
        given = task.declaration.properties.params
        if not callable(given):
            if given and task.has_wildcards and self._fills_wildcards(task):
                given = fill_value(given, task.wildcards or {})
            return given or {}
        if task not in self._params:
            try:
                values = given(Values(task.wildcards or {}))
            except Exception as error:
                raise from_user_code(error, f"while finding the params of {task.name}", task.place) from None
            if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
                raise PwflowError(f"params: the function must return a dict of names, not {values!r}", task.place)
            self._params[task] = dict(values)
        return self._params[task]


def _is_flat(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is list and all(type(item) in _SCALARS for item in value))


def _shape(task: Task) -> str:
    """Text for the names in a task's inputs and outputs and the number of its `needs`. Empty if it has neither."""
    if not (task.spans or task.declaration.output_spans or len(task.reads) != len(task.input)):
        return ""
    spans = sorted((task.spans or {}).items()), sorted((task.declaration.output_spans or {}).items())
    return f"\0{len(task.reads) - len(task.input)}{spans}"
