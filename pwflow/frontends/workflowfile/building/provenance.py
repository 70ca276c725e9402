"""Notes how each task was run, for `--how`. The note is part of the task's record, and holds no secret.

What the tasks of a rule have in common is stored once for each run, so a short task adds little but its command.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from time import time
from types import CodeType
from typing import TYPE_CHECKING, Any

from pwflow.errors import show_place
from pwflow.frontends.workflowfile.commands.filling import filled_env, filled_setup
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import credentials_in, is_credential
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow, secrets_of
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of
from pwflow.remote.wire.protocol import to_json
from pwflow.state.runlog import Mask, plain_data
from pwflow.version import __version__

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.actions import TaskAction
    from pwflow.software.spec import SoftwareEnv
    from pwflow.state.records import Provenance, SharedProvenance

_LONGEST_TEXT = 30_000
_LONGEST_UNSHARED = 200
_MOST_LONG_COMMANDS = 100  # of one rule
_PLAIN = re.compile(r"[\w@%+=:,./-]+")  # words that need no quotes


class ProvenanceWriter:
    """`parameters` are what `param` has returned."""

    def __init__(self, loaded: LoadedWorkflow, run: str, parameters: Mapping[str, object]) -> None:
        self._loaded = loaded
        self._run = run
        self._mask = Mask(os.environ, [*secrets_of(loaded.plan), *credentials_in(parameters)])
        self._shared: dict[object, str] = {}
        self._long_commands: Counter[str] = Counter()
        self._fixed_params: dict[object, tuple[Any, list[tuple[str, str]]]] = {}
        """For the declarations whose tasks all have the same params, what `_params` returns."""

    def of(self, action: TaskAction) -> Provenance:
        """Call when the attempt has succeeded."""
        task, work = action.task, action.work
        declaration, command = task.declaration, work["action"].get("command")
        if declaration.properties is not DEFAULTS:  # what was sent may have set-up lines, private paths or a proxy
            command = None if callable(declaration.run) else action.show()
        software = self._loaded.recipes.software_of(task) if "software" in work else None
        function = (_code_of(declaration.run) or action.show()) if command is None else None
        scope = declaration.scope if self._loaded.plan.registry.parts else ""  # a part may be included twice
        key = declaration.site, declaration.name, scope, software, function
        shared = self._shared.get(key) or self._shared.setdefault(key, self._share(task, software, function))
        how: Provenance = {"shared": shared, "ended": int(time())}
        if action.grant.attempt_id < 0:
            how["cached"] = True
        masks = [self._mask]
        if declaration.properties is not DEFAULTS:
            masks += self._add_properties(how, action)
        if isinstance(command, list):
            is_plain = all(command) and _PLAIN.fullmatch("".join(command))
            command = " ".join(command) if is_plain else action.show()
        if isinstance(command, str):
            if len(task.input) > LONG_LIST:  # many tasks may read one long list, which the record holds only once
                self._long_commands[shared] += 1
                if self._long_commands[shared] > _MOST_LONG_COMMANDS:
                    command = command.replace(" ".join(task.input[1:]), "...")
            how["command"] = _hidden(command, masks, task)
        elif task.wildcards:
            how["wildcards"] = task.wildcards
        return how

    def _add_properties(self, how: Provenance, action: TaskAction) -> list[Mask]:
        """Returns a mask for the task's own secrets, if it has any."""
        task, properties = action.task, action.task.declaration.properties
        secrets: list[tuple[str, str]] = []
        if properties.env:
            how["env"] = list(properties.env)
            secrets += filled_env(task).items()
        if properties.params:
            how["params"], credentials = self._params(task, secrets)
            secrets += credentials
        masks = [Mask({}, secrets)] if secrets else []
        if properties.setup:
            how["setup"] = _hidden(filled_setup(task), [self._mask, *masks], task)
        if properties.keep:
            how["keep"] = True
        if action.grant.cores != 1:
            how["cores"] = action.grant.cores
        return masks

    def _params(self, task: Task, secrets: list[tuple[str, str]]) -> tuple[Any, list[tuple[str, str]]]:
        """The params as they are stored, and the credentials among them."""
        if task.declaration in self._fixed_params:
            return self._fixed_params[task.declaration]
        params = self._loaded.recipes.params(task)
        credentials = list(credentials_in(params))
        masks = [self._mask, Mask({}, secrets + credentials)]
        stored = plain_data(params, lambda text: _hidden(text, masks, task), is_credential)
        if len(to_json(stored)) > _LONGEST_UNSHARED:
            stored = self._loaded.records.share(stored)
        if task.wildcards and params is task.declaration.properties.params:
            self._fixed_params[task.declaration] = stored, credentials
        return stored, credentials

    def _share(self, task: Task, software: SoftwareEnv | None, function: CodeType | str | None) -> str:
        def hide(text: str) -> str:
            return _hidden(text, [self._mask], None)

        declaration, plan = task.declaration, self._loaded.plan
        words = [word for word in plan.asked if isinstance(word, str) and word not in plan.selections]
        keys = {key_of(word, plan.root): word for word in words if plan.registry.sources}
        parameters: dict[str, object] = {}
        for scope, values in plan.registry.parameters.items():
            parameters |= values if declaration.scope.startswith(scope) else {}
        facts: SharedProvenance = {
            "run": self._run,
            "pwflow": __version__,
            "workflow": [*plan.registry.sources, sys.argv[0]][0],
            "targets": [key if key in plan.producers else hide(word) for key, word in keys.items()],
            "given": [name for name, _ in self._loaded.settings.params],
            "rule": declaration.name or (declaration.output[0] if task.wildcards else ""),
            "place": show_place(task.place),
            "parameters": plain_data(parameters, hide, is_credential),
        }
        if isinstance(function, CodeType):
            facts["function"], facts["source"] = function.co_name, hide(_source_of(function))
        elif function:
            facts["function"] = function
        if software:
            facts["software"] = plain_data(_describe(software), hide)
        return self._loaded.records.share(facts)


def _hidden(text: str, masks: list[Mask], task: Task | None) -> str:
    """A value that is a part of the task's paths stays, since the record has those paths anyway."""
    for mask in masks:
        if values := mask.values_in(text):
            paths = "\0".join(task.makes + task.reads) if task else ""
            text = mask.hide_exactly(text, [value for value in values if value not in paths])
    if "@" in text:
        from pwflow.config.checkout import without_password

        text = without_password(text)
    if "\0" in text:
        text = re.sub(r"\0([^\0*]*)\*?\0", r"${\1}", text)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + " ..."


def _code_of(run: object) -> CodeType | None:
    from pwflow.frontends.workflowfile.python.functions import innermost

    return getattr(innermost(run), "__code__", None)


def _source_of(code: CodeType) -> str:
    import inspect
    import textwrap

    try:
        return textwrap.dedent(inspect.getsource(code)).rstrip()
    except (OSError, SyntaxError):
        return ""


def _describe(software: SoftwareEnv) -> dict[str, object]:
    from pwflow.software.versions import Versions

    versions, facts = Versions(), dict[str, object]()  # read anew, since this run may have built the environment
    if spec := software.spec:
        packages = [entry["now"] for entry in versions.of(spec.digest).values()]
        facts |= {"environment": spec.name, "digest": spec.digest, "packages": "\n".join(packages)}
    if image := software.attachment["container"]:
        contents = [entry["now"] for entry in versions.of(image["digest"]).values()]
        facts |= {"container": image["image"], "image": " ".join(contents) or image["digest"]}
    return facts
