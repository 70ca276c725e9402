"""A task's action and resources: checked for mistakes before anything runs, and filled in for each attempt."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError, from_user_code
from pwflow.frontends.workflowfile.commands.filling import filled_env, filled_path, filled_setup
from pwflow.frontends.workflowfile.declaring.declaration import (
    DEFAULTS,
    LONG_LIST,
    Declaration,
    Properties,
    ScriptCommand,
)
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.stat_cache import StatCache
from pwflow.frontends.workflowfile.planning.lists import Named, PerList
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import key_of, parents_of
from pwflow.model.resources import PROXY_IMAGE, Request, core_range, read_property, whole_mib
from pwflow.remote.python.script import PythonScript
from pwflow.remote.view import Paths, TaskView, Values
from pwflow.state.folder import LISTS

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.commands.command import Template
    from pwflow.frontends.workflowfile.python.packing import Packer
    from pwflow.model.frontend import ResourceGrant
    from pwflow.remote.wire.messages import Attachment, Command, OutputPolicy, PythonCall, TaskWork
    from pwflow.software.spec import SoftwareEnv

Respell = Callable[[Sequence[str]], tuple[str, ...]] | None
"""Under staged storage, a function that gives paths the names that they have on a host."""

_LONGEST_REDIRECTED = 4000  # such a command travels twice, as words and as a script
_NAMES_SCRATCH = re.compile(r"""[."']scratch\b""")


class Actions:
    """What the actions of one run share. Its methods raise PwflowError for a mistake in the workflow."""

    def __init__(self, plan: Plan, recipes: Recipes, stat_cache: StatCache) -> None:
        self._plan = plan
        self.recipes = recipes
        self.stat_cache = stat_cache
        self.registry = plan.registry
        self.templates = recipes.templates
        self._requests: dict[Properties, Request] = {DEFAULTS: Request()} if recipes.plain else {}
        # Only bash can run an exported function, or what the file in BASH_ENV defines.
        self.shell_functions = {name[10:-2] for name in os.environ if name.startswith("BASH_FUNC_")}
        self.has_bash_env = bool(os.environ.get("BASH_ENV"))
        self._logs: dict[str, Task] = {}
        self._uses_scratch: dict[int, bool] = {}
        self._is_plain: PerList[bool] = PerList()

    @cached_property
    def packer(self) -> Packer:
        from pwflow.frontends.workflowfile.python.packing import Packer

        installed = tuple({prefix + os.sep for prefix in (sys.prefix, sys.base_prefix)})
        folders = [os.path.abspath(folder) for folder in sys.path]
        own = [folder for folder in folders if not folder.startswith(installed) and "-packages" not in folder]
        search_path = [key_of(folder, self._plan.root) for folder in own if os.path.isdir(folder)]
        return Packer(search_path, self._plan.registry.sources)

    def inputs(self, task: Task) -> Sequence[str]:
        """A task's inputs as operands. A long list, which many tasks may share, is searched once and not copied."""
        paths = task.input
        if len(paths) > LONG_LIST and all(self._is_plain.each(paths, lambda each: as_operands(each) == each)):
            return paths
        return as_operands(paths)

    def values(
        self,
        task: Task,
        template: Template,
        cores: int,
        mem: int,
        input_list: str,
        hostfile: str = "HOSTFILE",
        paths: tuple[Sequence[str], Sequence[str]] | None = None,
        on_host: dict[str, object] | None = None,
    ) -> dict[str, object]:
        """What a command's placeholders stand for. `paths` and `on_host` hold the paths of one attempt."""
        uses, output_spans = template.uses, task.declaration.output_spans
        input, output = paths or (self.inputs(task), as_operands(task.output))
        if isinstance(task.declaration.run, ScriptCommand) and "input" in uses:  # a script is told every path
            input = Paths(input, task.spans) if task.spans else tuple(input)
        elif task.spans and "input" in uses:
            input = Named(input, task.spans)
        values: dict[str, object] = {
            "input": input,
            "output": Paths(output, output_spans) if output_spans else output,
            "task": task.name,
            "cores": cores,
            "mem_mb": mem and whole_mib(mem),
            "input_list": input_list,
        }
        if task.declaration.properties.nodes:
            values.update(hostfile=hostfile, mpirun=["mpirun", "--hostfile", hostfile])
        if "log" in uses or "scratch" in uses:
            values.update(log=as_operands((filled_path(task, "log") or "LOG",))[0], scratch="SCRATCH")
            values.update(on_host or ())
        if not uses.isdisjoint(template.names):
            values.update(task.wildcards or ())
        if "params" in uses:
            values["params"] = self.recipes.params(task)
        if "checkpoint" in uses:
            path = self.checkpoint(task)
            values["checkpoint"] = path and as_operands((path,))[0]
        return values

    def checkpoint(self, task: Task) -> str | None:
        """The path of a task's checkpoint, with its wildcards filled in."""
        path = filled_path(task, "checkpoint")
        if path and (key := key_of(path, self._plan.root)) and (key in self._plan.producers or key in (".", "/")):
            raise PwflowError(f"checkpoint: {path} is also an input or output; give it a path of its own", task.place)
        return path

    def _check_log(self, task: Task) -> None:
        """Each attempt empties the log, so it must be no other file of the workflow."""
        path, plan = filled_path(task, "log") or os.devnull, self._plan
        key = key_of(path, plan.root)
        read = *map(os.path.normpath, self.registry.sources), *self.registry.tables
        is_taken = key in plan.producers and plan.known.logs.get(key) is not task
        if is_taken or key in self.registry.files or key in read:
            raise PwflowError(f"log: {path} is also an input or output; give it a path of its own", task.place)
        if path[-1] == "/" or any(plan.producers.get(folder) for folder in parents_of(key)):
            raise PwflowError(f"log: {path} must be a file, outside any directory that a task makes", task.place)
        if path != os.devnull and (other := self._logs.setdefault(key, task)) is not task:
            raise PwflowError(f"log: {path} is also the log of {other.name}; give each task its own", task.place)

    def uses_scratch(self, run: Callable[..., object]) -> bool:
        """Whether a Python action may read `t.scratch`: the files that it comes from hold that word."""
        if id(run) not in self._uses_scratch:
            from linecache import getlines

            from pwflow.frontends.workflowfile.python.functions import innermost
            from pwflow.frontends.workflowfile.python.loop_values import resolve

            code = getattr(innermost(resolve(run)), "__code__", None)
            files = {*self.registry.sources, *self.recipes.fingerprinter.files(run), code.co_filename if code else ""}
            texts = ["".join(getlines(file)) for file in files] + [
                f".{name}" for name in (code.co_names if code else ())
            ]
            self._uses_scratch[id(run)] = isinstance(run, PythonScript) or any(map(_NAMES_SCRATCH.search, texts))
        return self._uses_scratch[id(run)]

    def request(self, task: Task, attempt: int) -> Request:
        properties = task.declaration.properties
        request = self._requests.get(properties)
        if self.registry.uses_vertex and (service := self.recipes.service_of(task)):
            return Request(uses=properties.uses, allow=(service.kind,), local=True, image=PROXY_IMAGE)
        if request is None:
            cores, most_cores = core_range(self.computed(task, "cores", attempt))
            request = Request(
                cores,
                self.computed(task, "mem", attempt),
                self.computed(task, "gpus", attempt),
                properties.uses,
                properties.exclusive,
                properties.reserve,
                properties.allow,
                properties.deny,
                frozenset(properties.labels),
                properties.local,
                time=0 if callable(properties.time) else properties.time or 0,
                resumes=bool(properties.checkpoint),
                most_cores=most_cores,
            )
            if properties.nodes:
                request = _on_nodes(request, properties.nodes, properties.first or {})
            if self.recipes.may_have_software(task):  # which may depend on its wildcards
                return _with_software(request, self.recipes.software_envs.of(task), bool(properties.nodes))
            if task.has_wildcards and not any(map(callable, (properties.cores, properties.mem, properties.gpus))):
                self._requests[properties] = request
        return request

    def computed(self, task: Task, name: str, attempt: int) -> Any:
        """The value of a property that may be a function of `t`."""
        declaration = task.declaration
        value = getattr(declaration.properties, name)
        if not callable(value):
            return value
        wildcards = Values(task.wildcards or {})
        view = TaskView(
            task.name,
            Paths(task.input, task.spans),
            Paths(task.output, declaration.output_spans),
            wildcards,
            Values(self.recipes.params(task)),
            wildcards if declaration.properties.args else Values(),
            self.stat_cache.total_size(task),
            attempt,
        )
        try:
            result = value(view)
        except Exception as error:
            raise from_user_code(error, f"while finding the {name} of {task.name}", task.place) from None
        try:
            return getattr(DEFAULTS, name) if result is None else read_property(name, result)
        except ValueError as error:
            raise PwflowError(str(error), task.place) from None

    def validate_all(self, tasks: list[Task]) -> None:
        passed: dict[Declaration, int] = {}  # for a rule, the number of inputs with which any ASCII names will do
        for task in tasks:
            is_vouched_for = passed.get(task.declaration) == len(task.input) and not task.parts
            if task.has_action and not (is_vouched_for and "".join([*task.input, *task.output]).isascii()):
                self.validate(task, inputs_are_known=not task.parts)
                if task.has_wildcards and self._stands_for_its_rule(task):
                    passed[task.declaration] = len(task.input)

    def _stands_for_its_rule(self, task: Task) -> bool:
        """Whether a valid task shows that the others of its rule are valid too, if their names are plain."""
        properties = task.declaration.properties
        if task.role is not FILE or task.parts or callable(task.declaration.run):
            return False
        if properties.checkpoint or properties.log or properties.nodes or self.recipes.may_have_software(task):
            return False
        return bool(self.templates.of(task).show_plain(task.input, task.output, task.wildcards or {}))

    def validate(self, task: Task, inputs_are_known: bool = True) -> None:
        """Raise PwflowError for a mistake in a task's action."""
        run, properties = task.declaration.run, task.declaration.properties
        if properties.checkpoint:
            self.checkpoint(task)
        if properties.log:
            self._check_log(task)
        if self.recipes.may_have_software(task):
            self.recipes.software_envs.check(task)
        if callable(run):
            try:
                self.packer.pack(run)
                self.packer.pack_values(self.recipes.params(task))
            except PwflowError as error:
                raise PwflowError(error.message, error.place or task.place) from None
        elif "{" in str(run) or properties.atomic or isinstance(run, ScriptCommand):
            self._check_command(task, inputs_are_known)
        if properties.first and "run" in properties.first:
            self._check_command(task, inputs_are_known, first=True)

    def _check_command(self, task: Task, inputs_are_known: bool, first: bool = False) -> None:
        properties, template = task.declaration.properties, self.templates.of(task, first)
        if properties.atomic and "output" not in template.uses and (first or "run" not in (properties.first or ())):
            raise PwflowError("an atomic command must write to {output}, which names a private path", task.place)
        if "checkpoint" in template.uses and not properties.checkpoint:
            raise PwflowError("the command uses {checkpoint}, but the task has no checkpoint", task.place)
        if "mem_mb" in template.uses and not (properties.mem or (first and (properties.first or {}).get("mem"))):
            raise PwflowError("the command uses {mem_mb}, but the task has no mem", task.place)
        if inputs_are_known:
            if "input_list" in template.uses and any("\n" in path for path in task.input):
                raise PwflowError("{input_list} has a path a line, and an input's name holds a newline", task.place)
            try:
                template.check(self.values(task, template, 1, 1, "list"))
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None


class TaskAction:
    """What a worker is to do in one attempt: the command or Python call, with its paths and environment."""

    _hostfile = ""
    _is_first_command = False
    """These two are for a member of a multi-node task."""
    _shown_log = ""
    _log: str | None = None
    _scratch: str | None = None
    """These two are paths on the host. The second is set only if the action uses it."""

    def __init__(
        self, actions: Actions, task: Task, grant: ResourceGrant, run: str, timeout: float | None, respell: Respell
    ) -> None:
        self._actions = actions
        self.task = task
        self.grant = grant
        self._respell = respell
        self.token = f"{run[-9:]}-{grant.attempt_id}"
        """Short text for file names and versions, unlike that of any other attempt in any run."""
        self._input = task.input and (as_operands(respell(task.input)) if respell else actions.inputs(task))
        self._output = as_operands(respell(task.output) if respell else task.output)
        self.attachments: Sequence[Attachment] = ()
        policy: OutputPolicy = {"paths": task.makes}
        if task.output != task.makes:
            policy["paths"] = [key + "/" * (path[-1] == "/") for path, key in zip(task.output, task.makes, strict=True)]
        declaration, software = task.declaration, None
        has_properties = declaration.properties is not actions.recipes.plain
        if has_properties:
            software = self._take_properties(policy)
        is_call = callable(declaration.run) and not self._is_first_command
        action = self._call(policy.get("checkpoint")) if is_call else self._command(software is not None)
        self.work: TaskWork = {"action": action, "outputs": policy}
        if timeout:
            action["timeout"] = timeout
        if has_properties or actions.registry.uses_gpus:
            self._add_surroundings(software)
        if self._scratch:
            self.work["scratch"] = self._scratch

    def _take_properties(self, policy: OutputPolicy) -> SoftwareEnv | None:
        """Settle what the command or call depends on. Returns the task's software environment."""
        task, properties = self.task, self.task.declaration.properties
        if properties.atomic:
            from pwflow.remote.files.outputs import private_path

            policy["private"] = private = f".pwflow-{self.token}"
            self._output = tuple(private_path(path, private) for path in self._output)
        if checkpoint := properties.checkpoint and self._actions.checkpoint(task):
            policy["checkpoint"] = checkpoint
        if log := properties.log and filled_path(task, "log"):
            self._log, self._shown_log = self._on_host(log), log
        if software := self._actions.recipes.software_of(task):
            self.attachments = [software.attachment]
        return software or None

    def _add_surroundings(self, software: SoftwareEnv | None) -> None:
        """Add the variables, the log and the software to `work`."""
        task, grant, work, respell = self.task, self.grant, self.work, self._respell
        # Where some tasks lease GPUs, the others must not help themselves to one.
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if self._actions.registry.uses_gpus else {}
        if (env := task.declaration.properties.env) or environment:
            resources: dict[str, object] = {"cores": grant.cores, "mem_mb": whole_mib(grant.mem)}
            if "{scratch}" in str(env):
                resources["scratch"] = self._take_scratch()
            work["action"]["env"] = environment | filled_env(task, resources)
        if self._log:
            work["log"] = {"path": self._log, "shown": self._shown_log}
            if grant.rank or grant.original:
                work["log"]["shared"] = True
            elif respell and self._shown_log != os.devnull:
                work["log"]["on_master"] = True
        if software:
            work["software"] = {"id": software.attachment["id"]}
            if software.container:
                needs, checkpoint = task.reads[len(task.input) :], work["outputs"].get("checkpoint")
                mounts = [*self._input, *(respell(needs) if respell else needs)]
                work["software"]["mounts"] = [*mounts, checkpoint] if checkpoint else mounts

    def _on_host(self, path: str) -> str:
        return as_operands(self._respell((path,)) if self._respell else (path,))[0]

    def _take_scratch(self) -> str:
        self._scratch = f"{self.grant.scratch}/{self.grant.attempt_id}"
        return self._scratch

    def _values(self, template: Template, input: Sequence[str], output: Sequence[str]) -> dict[str, object]:
        grant = self.grant
        input_list = ""
        if "input_list" in template.uses:
            input_list = f"{LISTS}/{self.token}.{grant.rank}" if grant.rank else f"{LISTS}/{self.token}"
        on_host: dict[str, object] | None = {"log": self._log} if self._log else None
        if "scratch" in template.uses and "scratch" not in (self.task.wildcards or ()):
            on_host = {"log": self._log, "scratch": self._take_scratch()}
            if isinstance(run := self.task.declaration.run, ScriptCommand):
                on_host["its script"] = self._on_host(run.path)
        paths, hostfile = (input, output), self._hostfile
        return self._actions.values(self.task, template, grant.cores, grant.mem, input_list, hostfile, paths, on_host)

    def _command(self, has_software: bool) -> Command:
        task, properties = self.task, self.task.declaration.properties
        template = self._actions.templates.to_run(task, self._is_first_command)
        values = self._values(template, self._input, self._output) if template.uses else {}
        action: Command
        if has_software:  # a software environment has the set-up lines itself
            action = {"command": template.script(values)}
        elif properties.setup:
            action = {"command": filled_setup(task) + "\n" + template.script(values)}
        elif type(command := template.render(values)) is list:
            action = {"command": template.script(values) if self._needs_bash(command[0]) else command}
        else:
            action = {"command": command}
            if len(command) < _LONGEST_REDIRECTED and not properties.nodes:
                if (redirected := template.redirected(values)) and not self._needs_bash(redirected[0][0]):
                    action["redirected"] = redirected
        if "input_list" in template.uses:
            action["input_list"] = str(values["input_list"]), tuple(self._input)
        return action

    def _needs_bash(self, program: str) -> bool:
        env = self.task.declaration.properties.env
        if env and not {"PATH", "BASH_ENV"}.isdisjoint(env):
            return True
        return program in self._actions.shell_functions or self._actions.has_bash_env

    def _call(self, checkpoint: str | None) -> PythonCall:
        task, grant, actions = self.task, self.grant, self._actions
        declaration, packer, params = task.declaration, actions.packer, actions.recipes.params(task)
        run = declaration.run
        assert callable(run)
        scratch = self._take_scratch() if actions.uses_scratch(run) else None
        if self._respell and isinstance(run, PythonScript):
            from pwflow.frontends.workflowfile.commands.scripts import python_script

            run = python_script(self._on_host(run.path))
        function, data = packer.pack(run)
        self.attachments = [
            *self.attachments,
            {"op": "library", "id": "", "data": packer.library()},
            {"op": "action", "id": function, "data": data},
        ]
        call: PythonCall = {
            "function": function,
            "view": {
                "name": task.name,
                "input": tuple(self._input),
                "input_spans": task.spans or {},
                "output": self._output,
                "output_spans": declaration.output_spans or {},
                "wildcards": task.wildcards or {},
                "params": packer.pack_values(params) if params else None,
                "args": (task.wildcards or {}) if declaration.properties.args else {},
                "input_bytes": actions.stat_cache.total_size(task),
                "attempt": grant.number,
                "cores": grant.cores,
                "mem_mb": whole_mib(grant.mem) or None,
                "host": grant.host,
                "checkpoint": checkpoint,
                "log": self._log,
                "scratch": scratch,
            },
        }
        if declaration.properties.setup:
            call["setup"] = filled_setup(task)
        return call

    def show(self) -> str:
        """The action as the user would write it, with the project's own paths."""
        task = self.task
        if callable(run := task.declaration.run) and not self._is_first_command:
            name = getattr(run, "__name__", type(run).__name__)
            return f"the Python script {run.path}" if isinstance(run, PythonScript) else f"the Python function {name}"
        template = self._actions.templates.to_run(task, self._is_first_command)
        return template.show(self._values(template, self._actions.inputs(task), as_operands(task.output)))


def as_operands(paths: Sequence[str]) -> tuple[str, ...]:
    """The paths, with `./` before each that a program would read as an option."""
    if "\0-" not in "\0" + "\0".join(paths):
        return tuple(paths)
    return tuple(["./" + path if path[0] == "-" else path for path in paths])


def _with_software(request: Request, software: SoftwareEnv | None, is_on_nodes: bool) -> Request:
    if software is None:
        return request
    first = request.first and request.first._replace(image=software.image)
    return request._replace(software_env="" if is_on_nodes else software.kind, image=software.image, first=first)


def _on_nodes(request: Request, nodes: int, first: dict[str, Any]) -> Request:
    """The request of a multi-node task, whose first host may ask for other resources."""
    own: dict[str, Any] = {name: frozenset(value) if name == "labels" else value for name, value in first.items()}
    own.pop("run", None)
    head = request._replace(**own)
    return head if nodes == 1 else request._replace(nodes=nodes, first=head._replace(time=0) if own else None)
