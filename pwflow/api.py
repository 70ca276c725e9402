"""The public names: `Workflow`, and its methods as plain functions for the workflow that is being loaded."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

from pwflow.config.settings import make_settings
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring import loading
from pwflow.frontends.workflowfile.declaring.declaration import Action, Declaration, Later, Optional
from pwflow.frontends.workflowfile.declaring.loading import REQUIRED, Parameters
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.remote import finding
from pwflow.remote.finding import glob, match
from pwflow.remote.patterns import expand
from pwflow.remote.shell import sh
from pwflow.running import Result, Run, collector_paused

T = TypeVar("T")
Hook = TypeVar("Hook", bound=Callable[..., object])
Path = str | os.PathLike[str]
_NAMES = "file rule task later optional param include namespace sh glob match expand url table script on".split()
_in_use: ContextVar[Workflow] = ContextVar("workflow")


class Workflow:
    """A set of declared tasks, for the folder that is current when it is made. `params` are what `param` reads."""

    sh = staticmethod(sh)
    glob = staticmethod(glob)
    match = staticmethod(match)
    expand = staticmethod(expand)

    def __init__(self, params: Mapping[str, object] | None = None) -> None:
        self._registry = Registry()
        self._parameters = Parameters(params or {})
        self._registry.parameters[""] = self._parameters.values
        self._module = self._new_module()
        self._including: list[str] = []
        self._included: set[tuple[str, str]] = set()

    def _new_module(self) -> ModuleType:
        module = ModuleType(loading.MODULE)
        vars(module).update({name: getattr(self, name) for name in _NAMES})
        return module

    def file(self, output: Any, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
        """Declare a task that makes one or more files. Without `run`, the result can decorate a function."""
        return self._registry.file(output, input, run, properties)

    def rule(self, output: Any, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
        """Declare a task for every path that fits the pattern `output`."""
        return self._registry.rule(output, input, run, properties)

    def task(self, name: str, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
        """Declare a named task, which runs whenever it is asked for. Declaring it again adds to its inputs."""
        return self._registry.task(name, input, run, properties)

    def later(self, after: Any, function: Callable[..., Any]) -> Later:
        """An input that is known only once `after` is built: the paths that `function` then returns."""
        return self._registry.later(after, function)

    @staticmethod
    def url(address: str, sha256: str | None = None) -> str:
        """An input that is checked against its SHA-256 when it is fetched, and then never asked for again."""
        from pwflow.model.paths import pinned

        return pinned(address, sha256)

    def optional(self, input: Any) -> Optional:
        """An input that is left out if its task fails."""
        return Optional(input)

    def param(self, name: str, default: T = REQUIRED) -> T:
        """The value of `name=value` on the command line, in the type of its default."""
        part = self._registry.part
        value: T = part.param(name, default) if part else self._parameters.read(name, default)
        return value

    def table(self, path: Path, key: str | Sequence[str] | None = None) -> Any:
        """The rows of a CSV or TSV file: a dict by the `key` column, or a list if there is no key."""
        from pwflow.frontends.workflowfile.declaring.tables import read_table
        from pwflow.model.paths import key_of

        path = os.path.expanduser(path)
        self._registry.tables.setdefault(key_of(path, self._registry.root), False)
        return read_table(path, key)

    def script(self, path: Path) -> Action:
        """An action in a file of its own. A relative path starts from the file that names it."""
        from pwflow.frontends.workflowfile.commands.scripts import script_action

        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals is globals():
            caller = caller.f_back
        path = os.path.expanduser(path)
        beside = os.path.join(os.path.dirname(caller.f_code.co_filename), path)
        return script_action(os.path.relpath(beside if os.path.exists(beside) else path, self._registry.root))

    def on(self, event: str) -> Callable[[Hook], Hook]:
        """Decorates a function to call with the `Result` when a run that did work ends in "success" or "failure"."""
        if event not in ("success", "failure"):
            raise PwflowError(f"on takes 'success' or 'failure', not {event!r}")

        def register(function: Hook) -> Hook:
            self._registry.hooks.append((event, function))
            return function

        return register

    def include(self, path: Path, prefix: Path | None = None, params: Mapping[str, object] | None = None) -> Any:
        """Run another Workflowfile, once for each namespace. A relative path starts from the including file.

        With `prefix` or `params` it is a part with variables of its own, and the result is its default target.
        """
        path = os.path.expanduser(path)
        if self._including:
            path = os.path.normpath(os.path.join(os.path.dirname(self._including[-1]), path))
        real = os.path.realpath(path)
        if real in map(os.path.realpath, self._including):
            raise PwflowError(f"{path} includes itself: {' -> '.join([*self._including, path])}")
        if prefix is not None or params is not None:
            return self._include_part(path, os.path.expanduser(prefix or ""), params or {})
        if (real, self._registry.scope) not in self._included:
            self._included.add((real, self._registry.scope))
            self._execute(path)
        return None

    def _include_part(self, path: str, prefix: str, params: Mapping[str, object]) -> Any:
        from pwflow.frontends.workflowfile.declaring.parts import Part

        part = Part(lambda: self._registry, self._new_module(), path, prefix, params, self._parameters)
        with part.declaring():
            self._execute(path)
        return part.finish()

    def _execute(self, path: str) -> None:
        part = self._registry.part
        self._registry.sources.append(path)
        self._including.append(path)
        try:
            with self._active(), collector_paused():
                loading.execute(path, part.module if part else self._module)
        finally:
            self._including.pop()

    @contextmanager
    def namespace(self, name: str) -> Iterator[None]:
        """Within this block, a task that is declared as `x` is called `name:x`."""
        if not isinstance(name, str) or not name:
            raise PwflowError(f"{name!r} cannot be the name of a namespace")
        outer = self._registry.scope
        self._registry.scope = f"{outer}{name}:"
        try:
            yield
        finally:
            self._registry.scope = outer

    def run(self, *targets: Any, **settings: Any) -> Result:
        """Build the targets. `settings` are those of `pwflow.yml`, such as `jobs=4` or `hosts="hosts.yml"`.

        Raises RunFailed if tasks fail, and PwflowError if the run is refused or cannot go on.
        """
        run = Run(make_settings(**settings))
        if os.getcwd() != self._registry.root:
            raise PwflowError(f"this workflow is for the folder {self._registry.root}; change back to it first")
        declared, self._registry = self._registry, self._registry.copy()
        try:
            with self._active():
                plan = self._plan(targets)
                return run.build(plan, Forcing(plan), self._parameters.values)
        finally:
            self._registry = declared
            if settings.get("rules"):
                from pwflow.frontends.workflowfile.declaring.overrides import undo_overrides

                undo_overrides(declared)

    def _plan(self, targets: Any, watch: Callable[[Sized], object] | None = None) -> Plan:
        self._registry.tables = dict.fromkeys(self._registry.tables, True)
        with collector_paused():
            plan = Plan(self._registry, targets, watch)
        self._parameters.check_all_read()
        if len(set(map(os.path.dirname, self._registry.sources))) > 1:
            from pwflow.frontends.workflowfile.python.project import refuse_ambiguous_imports

            refuse_ambiguous_imports(self._registry.root, self._registry.sources)
        return plan

    @contextmanager
    def _active(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def _fingerprint(self) -> object:
        """A constant, so that an action that mentions the workflow does not depend on all that it declares."""
        return "the workflow"

    def __reduce__(self) -> tuple[Any, ...]:
        """An action that calls `wf.sh(...)` is sent only the functions that work on a host."""
        return SimpleNamespace, (), {"sh": sh, "glob": glob, "match": match, "expand": expand}


def _list_urls(folder: str, deep: bool) -> list[str]:
    from pwflow.data.urls import UrlFiles

    return UrlFiles().list(folder, deep)


finding.list_urls = _list_urls
url = Workflow.url


def _current() -> Workflow:
    try:
        return _in_use.get()
    except LookupError:
        raise PwflowError(
            "no Workflowfile is being loaded; in a program, use the methods of a pwflow.Workflow()"
        ) from None


def file(output: Any, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
    return _current()._registry.file(output, input, run, properties)


def rule(output: Any, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
    return _current()._registry.rule(output, input, run, properties)


def task(name: str, input: Any = (), run: Action | None = None, **properties: Any) -> Declaration:
    return _current()._registry.task(name, input, run, properties)


def later(after: Any, function: Callable[..., Any]) -> Later:
    return _current()._registry.later(after, function)


def optional(input: Any) -> Optional:
    return Optional(input)


def param(name: str, default: T = REQUIRED) -> T:
    return _current().param(name, default)


def table(path: Path, key: str | Sequence[str] | None = None) -> Any:
    return _current().table(path, key)


def script(path: Path) -> Action:
    return _current().script(path)


def on(event: str) -> Callable[[Hook], Hook]:
    return _current().on(event)


def include(path: Path, prefix: Path | None = None, params: Mapping[str, object] | None = None) -> Any:
    return _current().include(path, prefix, params)


def namespace(name: str) -> AbstractContextManager[None]:
    return _current().namespace(name)


for _function in (file, rule, task, later, optional, param, table, script, on, include, namespace):
    _function.__doc__ = getattr(Workflow, _function.__name__).__doc__
