"""What a worker is told for one attempt: the command or Python call, with its paths and environment."""

from __future__ import annotations

import os
from typing import Any

from pwflow.graph.frontend import Seat
from pwflow.graph.rounding import whole_mib
from pwflow.remote.outputs import private_path
from pwflow.remote.view import Paths
from pwflow.store.folder import LISTS
from pwflow.workflow.actions import as_operands
from pwflow.workflow.building.shipping import Shipping
from pwflow.workflow.commands.command import Template
from pwflow.workflow.filling import filled_env, filled_setup
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study

_LONGEST_REDIRECTED = 4000  # such a command travels twice, as words and as a script


class Common:
    """What the orders of one run share."""

    def __init__(self, study: Study, run: str) -> None:
        self.study = study
        self.run = run
        self.shipping: Shipping | None = None
        # Only bash can run an exported function, or what the file in BASH_ENV defines.
        self.shell_functions = {name[10:-2] for name in os.environ if name.startswith("BASH_FUNC_")}
        self.always_bash = bool(os.environ.get("BASH_ENV"))


class Order:
    _hostfile = ""
    _is_first_command = False
    """These two are for a member of a multi-node task."""

    def __init__(self, common: Common, task: Task, seat: Seat, timeout: float | None) -> None:
        self.common = common
        self._study = study = common.study
        self.task = task
        self.seat = seat
        self.token = f"{common.run[-9:]}-{seat.attempt_id}"
        """Unlike that of any other attempt, in any run."""
        self._shipping = shipping = None if seat.is_local else common.shipping
        self._input = as_operands(shipping.respell(task.input) if shipping else task.input)
        self._output = as_operands(shipping.respell(task.output) if shipping else task.output)
        self.parcels: list[dict[str, Any]] = []
        self.fields: dict[str, Any] = {"task": task.name, "try": seat.number, "cores": seat.cores}
        self.fields["out"] = task.makes if task.output == task.makes else _with_slashes(task)
        properties = task.declaration.properties
        if timeout:
            self.fields["timeout"] = timeout
        if properties.atomic:
            self.fields["private"] = private = f".pwflow-{self.token}"
            self._output = tuple(private_path(path, private) for path in self._output)
        # Where some tasks lease GPUs, the others must not help themselves to one.
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)} if study.plan.registry.uses_gpus else {}
        if environment or properties.env:
            self.fields["env"] = environment | filled_env(task, {"cores": seat.cores, "mem_mb": whole_mib(seat.mem)})
        if properties.checkpoint:
            self.fields["checkpoint"] = study.actions.checkpoint(task)
        if study.recipes.may_have_outfit(task) and (outfit := study.recipes.outfits.of(task)):
            self.fields["outfit"], self.parcels = outfit.parcel["id"], [outfit.parcel]
            if outfit.container:
                self.fields["paths"] = self._paths()
        if callable(task.declaration.run) and not self._is_first_command:
            self._add_call()
        else:
            self._add_command()

    def _paths(self) -> list[str]:
        """Those besides its outputs that have to lead somewhere in its container."""
        shipping = self._shipping
        needs = self.task.reads[len(self._input) :]
        paths = [*self._input, *(map(shipping.name_on_hosts, needs) if shipping else needs)]
        return paths + [self.fields["checkpoint"]] if "checkpoint" in self.fields else paths

    def _values(self, template: Template, output: tuple[str, ...]) -> dict[str, object]:
        seat = self.seat
        input_list = f"{LISTS}/{self.token}.{seat.rank}" if seat.rank else f"{LISTS}/{self.token}"
        values = self._study.actions.values(
            self.task, template, output, seat.cores, seat.mem, input_list, self._hostfile
        )
        if self._input is not self.task.input and output is self._output:
            values["input"] = Paths(self._input, self.task.spans)
        return values

    def _add_command(self) -> None:
        task, properties = self.task, self.task.declaration.properties
        template = self._study.templates.of(task, self._is_first_command)
        values = self._values(template, self._output) if template.uses else {}
        if "input_list" in template.uses:
            self.fields["input_list"] = values["input_list"], self._input
        if "outfit" in self.fields:  # which has its set-up lines
            self.fields["command"] = template.script(values)
            return
        if properties.setup:
            self.fields["command"] = filled_setup(task) + "\n" + template.script(values)
            return
        command = template.render(values)
        if type(command) is list:
            if self._needs_bash(command[0]):
                command = template.script(values)
        elif len(command) < _LONGEST_REDIRECTED and not properties.nodes:
            argv, path = template.redirected(values) or ([], "")
            if argv and not self._needs_bash(argv[0]):
                self.fields["redirected"] = argv, path
        self.fields["command"] = command

    def _needs_bash(self, program: str) -> bool:
        env = self.task.declaration.properties.env
        if env and not {"PATH", "BASH_ENV"}.isdisjoint(env):
            return True
        return program in self.common.shell_functions or self.common.always_bash

    def _add_call(self) -> None:
        task, seat, study = self.task, self.seat, self._study
        declaration, packer = task.declaration, study.actions.packer
        run: Any = declaration.run
        action, data = packer.pack(run)
        self.parcels += [
            {"op": "library", "id": "", "data": packer.library()},
            {"op": "action", "id": action, "data": data},
        ]
        params = study.recipes.params(task)
        self.fields["action"] = action
        self.fields["view"] = {
            "name": task.name,
            "input": self._input,
            "input_spans": task.spans or {},
            "output": self._output,
            "output_spans": declaration.output_spans or {},
            "wildcards": task.wildcards or {},
            "params": packer.pack_values(params) if params else None,
            "args": task.wildcards if declaration.properties.args else {},
            "input_bytes": study.freshness.stock.total_size(task),
            "attempt": seat.number,
            "cores": seat.cores,
            "mem_mb": whole_mib(seat.mem) or None,
            "host": seat.host,
            "checkpoint": self.fields.get("checkpoint"),
        }
        if declaration.properties.setup:
            self.fields["setup"] = filled_setup(task)

    def show(self) -> str:
        task = self.task
        if callable(run := task.declaration.run) and not self._is_first_command:
            return f"the Python function {getattr(run, '__name__', type(run).__name__)}"
        template = self._study.templates.of(task, self._is_first_command)
        return template.show(self._values(template, task.output))


def _with_slashes(task: Task) -> list[str]:
    """The keys of its outputs, with directories marked."""
    return [key + "/" if path[-1] == "/" else key for path, key in zip(task.output, task.makes, strict=True)]
