"""How a task makes its outputs, as digests: its action, params, env, setup and software, but no resource or place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from types import CodeType
from typing import TYPE_CHECKING, Any

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError, suggest
from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.frontends.workflowfile.commands.placeholders import OF_NODES, RESERVED
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, Declaration
from pwflow.frontends.workflowfile.declaring.registry import Rule
from pwflow.frontends.workflowfile.declaring.user_code import explain
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.sources import look_through_links, times_in
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of
from pwflow.remote.files.stamps import content_digest, digest
from pwflow.remote.view import Values

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.python.fingerprint import Fingerprint, Fingerprinter
    from pwflow.frontends.workflowfile.software import SoftwareEnvs


# Each task's command as a `Template`, parsed once for all the tasks that share it.


class Templates:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._by_text: dict[tuple[object, tuple[str, ...]], Template] = {}
        self._of_rules: dict[Declaration, Template] = {}

    def of(self, task: Task, first: bool = False) -> Template:
        """With `first`, of the command that a multi-node task has for its first host."""
        if not first and (template := self._of_rules.get(task.declaration)):
            return template
        key = task.declaration.run, tuple(task.wildcards or ())
        if (properties := task.declaration.properties).nodes:
            key = properties.first["run"] if first and properties.first else key[0], key[1] + OF_NODES
        template = self._by_text.get(key)
        if template is None:
            try:
                template = Template(str(key[0]), key[1])
                template.refuse_unfilled(key[1], lambda: self._names_near(task))
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None
            if template.uses:  # any other is cheaper to make again than to keep
                self._by_text[key] = template
        if task.wildcards and not first:
            self._of_rules[task.declaration] = template
        return template

    def _names_near(self, task: Task) -> set[str]:
        """The names that the author of its command may have taken for placeholders."""
        declaration, params = task.declaration, task.declaration.properties.params
        return {
            *(name for rule in self._rules for name in rule.names),
            *(task.spans or ()),
            *(declaration.output_spans or ()),
            *(() if callable(params) else params or ()),
            *_variables_of(declaration.site.code),
        }


@cache
def _variables_of(code: CodeType) -> set[str]:
    """A command that names one of these has lost the `f` of its f-string."""
    import dis

    assigned = (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME")
    return {*assigned, *code.co_varnames, *code.co_cellvars, *code.co_freevars}


# Fills a task's wildcards into its `params`, `env` and `setup`. Other braces there are plain text.


_BRACES = re.compile(r"(?<![${])(\{)?\{(?:wildcards\.)?(\w+)((?:\.\w+|\[-?\w+\])*)\}(?(1)\})")
_RESOURCES = ("cores", "mem_mb")


def fill_text(text: str, values: Mapping[str, object] | None) -> str:
    """`{name}` becomes its value, and `{{name}}` becomes `{name}`."""
    if not values or "{" not in text:
        return text

    def replace(found: re.Match[str]) -> str:
        if found[2] not in values or found[3]:
            return found[0]
        return found[0][1:-1] if found[1] else str(values[found[2]])

    return _BRACES.sub(replace, text)


def fill_value(value: Any, wildcards: Mapping[str, str]) -> Any:
    """The same object if there is nothing to fill in."""
    kind = type(value)
    if kind is str:
        filled = fill_text(value, wildcards)
        return value if filled == value else filled
    if kind in (list, tuple, dict):
        items = list(value.values()) if kind is dict else value
        new = [fill_value(item, wildcards) for item in items]
        if any(one is not other for one, other in zip(items, new, strict=True)):
            return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
    elif hasattr(value, "with_name") and (filled := fill_text(str(value), wildcards)) != str(value):  # a pathlib path
        return kind(filled)
    return value


def filled_env(task: Task, resources: Mapping[str, object] | None = None) -> dict[str, str]:
    """`resources` are `cores` and `mem_mb`, which are known only for an attempt."""
    env = task.declaration.properties.env
    if not env:
        return {}
    values = {**(resources or {}), **(task.wildcards or {})}
    return {name: fill_text(text, values) for name, text in env.items()}


def filled_setup(task: Task) -> str:
    """Values are quoted as in a command."""
    setup = task.declaration.properties.setup or ""
    if not task.wildcards or fill_text(setup, task.wildcards) == setup:
        return setup
    try:
        return Template(setup, tuple(task.wildcards)).script(task.wildcards)
    except ValueError as error:
        raise PwflowError(f"setup: {error}", task.place) from None


def refuse_unfilled(task: Task) -> None:
    """Raise for a placeholder of commands, such as `{output}`, in a place where nothing would fill it in."""
    properties = task.declaration.properties
    texts = [("setup", properties.setup or "")] + [
        (f"env.{name}", text) for name, text in (properties.env or {}).items()
    ]
    if isinstance(task.declaration.run, str) and isinstance(properties.params, dict):  # an action may format its own
        texts += [(f"params.{name}", text) for name, value in properties.params.items() for text in _texts(value)]
    for label, text in texts:
        for found in _BRACES.finditer(text):
            name = found[2]
            is_filled = name in (task.wildcards or ()) or (name in _RESOURCES and label.startswith("env."))
            if not (is_filled or found[1]) and len(name) > 3 and (hint := suggest(name, list(task.wildcards or ()))):
                raise PwflowError(f"{label} holds {found[0]}, which is no wildcard of this rule{hint}", task.place)
            if not (is_filled or found[1]) and (name in RESERVED or name == "threads" or "wildcards." in found[0]):
                raise PwflowError(
                    f"{label} holds {found[0]}, which is not filled in there; put it in the command", task.place
                )


def _texts(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _texts(item)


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
        from pwflow.frontends.workflowfile.python.fingerprint import Fingerprinter

        return Fingerprinter(self._root, self._plan.registry.sources)

    @cached_property
    def software_envs(self) -> SoftwareEnvs:
        from pwflow.frontends.workflowfile.software import SoftwareEnvs

        return SoftwareEnvs(self._plan, self._settings, self._templates)

    def save_versions(self) -> None:
        """Note the images and environments that the plan has seen, since results that are up to date stand for them."""
        if "software_envs" in vars(self):
            self.software_envs.versions.save()

    def may_have_software(self, task: Task) -> bool:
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
            if self.may_have_software(task):
                text += str(self.software_envs.digests(task) or "")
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
        if self.may_have_software(task):
            settings |= self.software_envs.digests(task)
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


# The project's modules behind each Python action, and whether any has been edited since its fingerprint was taken.


class Modules:
    def __init__(self, root: str, recipes: Recipes) -> None:
        self._root = root
        self._recipes = recipes
        self._by_action: dict[int, tuple[str, ...]] = {}
        self._seen: dict[str, tuple[str, str]] = {}
        """The token and the digest of each file."""

    def of(self, task: Task) -> tuple[str, ...]:
        """For a task with a Python action. The first call for an action notes the files as they are."""
        run = task.declaration.run
        assert callable(run)
        if id(run) not in self._by_action:
            files = self._recipes.fingerprinter.files(run)
            self._by_action[id(run)] = keys = tuple(key_of(path, self._root) for path in files)
            for key, token in look_through_links([key for key in keys if key not in self._seen]).items():
                self._seen[key] = token, _content(key, token)
        return self._by_action[id(run)]

    def edited(self, keys: Iterable[str] | None = None) -> list[str]:
        """Of `keys`, or of all modules seen so far."""
        now = look_through_links(self._seen if keys is None else filter(self._seen.__contains__, keys))
        touched = [key for key, token in now.items() if token != self._seen[key][0]]
        return [key for key in touched if _content(key, now[key]) != self._seen[key][1]]


def _content(key: str, token: str) -> str:
    return content_digest(key, times_in(token)[0])
