"""What a worker is told for one attempt: the command or Python call, with its paths and environment."""

from __future__ import annotations

import os
import re
import shlex
from typing import TYPE_CHECKING, Any

from pwflow.frontends.workflowfile.actions import as_operands
from pwflow.frontends.workflowfile.building.shipping import Shipping
from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.frontends.workflowfile.freshness.recipes import filled_env, filled_setup
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.frontend import ResourceGrant
from pwflow.model.resources import whole_mib
from pwflow.remote.files.outputs import private_path
from pwflow.remote.view import Paths
from pwflow.remote.worker.member import FOLDER_PREFIX, HYDRA_HOSTS, OPEN_MPI_HOSTS
from pwflow.remote.worker.spawning import THREAD_COUNTS
from pwflow.state.folder import LISTS

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import Command, OutputPolicy, PythonCall, SoftwareUse, TaskWork

_LONGEST_REDIRECTED = 4000  # such a command travels twice, as words and as a script


class Common:
    """What the orders of one run share."""

    def __init__(self, loaded: LoadedWorkflow, run: str) -> None:
        self.loaded = loaded
        self.run = run
        self.shipping: Shipping | None = None
        # Only bash can run an exported function, or what the file in BASH_ENV defines.
        self.shell_functions = {name[10:-2] for name in os.environ if name.startswith("BASH_FUNC_")}
        self.always_bash = bool(os.environ.get("BASH_ENV"))


class Order:
    _hostfile = ""
    _is_first_command = False
    """These two are for a member of a multi-node task."""

    def __init__(self, common: Common, task: Task, grant: ResourceGrant, timeout: float | None) -> None:
        self.common = common
        self._loaded = loaded = common.loaded
        self.task = task
        self.grant = grant
        self.token = f"{common.run[-9:]}-{grant.attempt_id}"
        """Unlike that of any other attempt, in any run."""
        self._shipping = shipping = common.shipping if grant.remote_host else None
        self._input = as_operands(shipping.respell(task.input) if shipping else task.input)
        self._output = as_operands(shipping.respell(task.output) if shipping else task.output)
        self.attachments: list[dict[str, Any]] = []
        self._policy: OutputPolicy = {"paths": task.makes if task.output == task.makes else _with_slashes(task)}
        properties = task.declaration.properties
        if properties.atomic:
            self._policy["private"] = private = f".pwflow-{self.token}"
            self._output = tuple(private_path(path, private) for path in self._output)
        if properties.checkpoint:
            self._policy["checkpoint"] = str(loaded.actions.checkpoint(task))
        software: SoftwareUse | None = None
        if loaded.recipes.may_have_software(task) and (software_env := loaded.recipes.software_envs.of(task)):
            software, self.attachments = {"id": software_env.attachment["id"]}, [dict(software_env.attachment)]
            if software_env.container:
                software["mounts"] = self._paths()
        is_call = callable(task.declaration.run) and not self._is_first_command
        action = self._call() if is_call else self._command(bool(software))
        if timeout:
            action["timeout"] = timeout
        # Where some tasks lease GPUs, the others must not help themselves to one.
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if loaded.plan.registry.uses_gpus else {}
        if environment or properties.env:
            action["env"] = environment | filled_env(task, {"cores": grant.cores, "mem_mb": whole_mib(grant.mem)})
        self.work: TaskWork = {"action": action, "outputs": self._policy}
        if software:
            self.work["software"] = software

    def _paths(self) -> list[str]:
        """Those besides its outputs that have to lead somewhere in its container."""
        shipping = self._shipping
        needs = self.task.reads[len(self._input) :]
        paths = [*self._input, *(map(shipping.name_on_hosts, needs) if shipping else needs)]
        return paths + [self._policy["checkpoint"]] if "checkpoint" in self._policy else paths

    def _values(self, template: Template, output: tuple[str, ...]) -> dict[str, object]:
        grant = self.grant
        input_list = f"{LISTS}/{self.token}.{grant.rank}" if grant.rank else f"{LISTS}/{self.token}"
        values = self._loaded.actions.values(
            self.task, template, output, grant.cores, grant.mem, input_list, self._hostfile
        )
        if self._input is not self.task.input and output is self._output:
            values["input"] = Paths(self._input, self.task.spans)
        return values

    def _command(self, has_software: bool) -> Command:
        task, properties = self.task, self.task.declaration.properties
        template = self._loaded.templates.of(task, self._is_first_command)
        values = self._values(template, self._output) if template.uses else {}
        action: Command = {"command": ""}
        if "input_list" in template.uses:
            action["input_list"] = str(values["input_list"]), self._input
        if has_software:  # which has its set-up lines
            action["command"] = template.script(values)
            return action
        if properties.setup:
            action["command"] = filled_setup(task) + "\n" + template.script(values)
            return action
        command = template.render(values)
        if type(command) is list:
            if self._needs_bash(command[0]):
                command = template.script(values)
        elif len(command) < _LONGEST_REDIRECTED and not properties.nodes:
            argv, path = template.redirected(values) or ([], "")
            if argv and not self._needs_bash(argv[0]):
                action["redirected"] = argv, path
        action["command"] = command
        return action

    def _needs_bash(self, program: str) -> bool:
        env = self.task.declaration.properties.env
        if env and not {"PATH", "BASH_ENV"}.isdisjoint(env):
            return True
        return program in self.common.shell_functions or self.common.always_bash

    def _call(self) -> PythonCall:
        task, grant, loaded = self.task, self.grant, self._loaded
        declaration, packer = task.declaration, loaded.actions.packer
        run: Any = declaration.run
        action, data = packer.pack(run)
        self.attachments += [
            {"op": "library", "id": "", "data": packer.library()},
            {"op": "action", "id": action, "data": data},
        ]
        params = loaded.recipes.params(task)
        call: PythonCall = {
            "function": action,
            "view": {
                "name": task.name,
                "input": self._input,
                "input_spans": task.spans or {},
                "output": self._output,
                "output_spans": declaration.output_spans or {},
                "wildcards": task.wildcards or {},
                "params": packer.pack_values(params) if params else None,
                "args": (task.wildcards or {}) if declaration.properties.args else {},
                "input_bytes": loaded.freshness.stat_cache.total_size(task),
                "attempt": grant.number,
                "cores": grant.cores,
                "mem_mb": whole_mib(grant.mem) or None,
                "host": grant.host,
                "checkpoint": self._policy.get("checkpoint"),
            },
        }
        if declaration.properties.setup:
            call["setup"] = filled_setup(task)
        return call

    def show(self) -> str:
        task = self.task
        if callable(run := task.declaration.run) and not self._is_first_command:
            return f"the Python function {getattr(run, '__name__', type(run).__name__)}"
        template = self._loaded.templates.of(task, self._is_first_command)
        return template.show(self._values(template, task.output))


def _with_slashes(task: Task) -> list[str]:
    """The keys of its outputs, with directories marked."""
    return [key + "/" if path[-1] == "/" else key for path, key in zip(task.output, task.makes, strict=True)]


# The order for one host of a multi-node task. The first looks after the outputs.


_FOR_EVER = ["sleep", str(2**31 - 1)]
_MPIRUN = re.compile(r"(?:\$\{\w+\}|[\w/.+$~-])*\bmpi(?:run|exec)(?:\.(?:mpich|hydra|openmpi))?(?=\s)")


class MemberOrder(Order):
    def __init__(self, common: Common, task: Task, grant: ResourceGrant, timeout: float | None) -> None:
        properties = task.declaration.properties
        folder = FOLDER_PREFIX + os.urandom(8).hex()
        self._hostfile = f"{folder}/{OPEN_MPI_HOSTS}"
        self._is_first_command = not grant.rank and "run" in (properties.first or ())
        super().__init__(common, task, grant, timeout)
        holds = bool(grant.rank) and not properties.replicas
        work, action = self.work, self.work["action"]
        if holds:
            work["action"] = {"command": _FOR_EVER, "env": action["env"]} if "env" in action else {"command": _FOR_EVER}
            self.attachments = [attachment for attachment in self.attachments if attachment["op"] == "software"]
            work["outputs"] = {"paths": ()}
        elif "command" in action:
            uses = common.loaded.templates.of(task, self._is_first_command).uses
            if "mpirun" in uses:  # there is a rank on each core
                action["env"] = dict.fromkeys(THREAD_COUNTS, "1") | action.get("env", {})
            if "mpirun" in uses or "hostfile" in uses:
                self._fit_hostfile(action, folder)
        if grant.rank:
            work["outputs"]["paths"] = ()
            work["outputs"].pop("private", None)
        work["member"] = {"rank": grant.rank, "folder": folder, "holds": holds, "replica": properties.replicas}

    def _fit_hostfile(self, action: Command, folder: str) -> None:
        """Which MPI a command has is known only on its host, after its set-up lines."""
        command, setup = action["command"], filled_setup(self.task)
        script = command if isinstance(command, str) else shlex.join(command)
        before = setup + "\n" if setup and script.startswith(setup + "\n") else ""
        script = script.removeprefix(before)
        mpirun = found[0] if (found := _MPIRUN.search(script)) else "mpirun"
        replace = f"cp {folder}/{HYDRA_HOSTS} {self._hostfile}"
        action["command"] = f"{before}case $({mpirun} --version 2>&1) in *HYDRA*) {replace} ;; esac; {script}"
