"""One attempt as the front end sees it: the order for the worker, and the records of its start and its end."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from pwflow.graph.frontend import Seat
from pwflow.graph.rounding import whole_mib
from pwflow.remote.aside import set_aside
from pwflow.remote.outputs import private_path
from pwflow.remote.stamps import last_written, stamp
from pwflow.remote.view import Paths
from pwflow.store.folder import LISTS
from pwflow.store.records import Output, Success, Unfinished
from pwflow.workflow.planning.task import FILE, Task

if TYPE_CHECKING:
    from pwflow.workflow.build import Build
    from pwflow.workflow.commands.command import Template

_OF_EARLIER_ATTEMPTS = ("ours", "failed_before", "debris", "litter")
_LONGEST_REDIRECTED = 4000  # such a command travels twice, as words and as a script


class Job:
    _record: Success | None
    _earlier: Unfinished | None
    _hostfile = ""
    _is_first_command = False
    """These two are for a member of a multi-node task."""

    def __init__(self, build: Build, task: Task, seat: Seat, timeout: float | None, same_again: bool) -> None:
        self._build = build
        self._task = task
        self._seat = seat
        self._same_again = same_again
        self._token = f"{build.run[-9:]}-{seat.attempt_id}"
        self._input, self._output = task.input, task.output
        if build.shipped and not seat.is_local:
            self._input, self._output = build.shipped.respell(task.input), build.shipped.respell(task.output)
        self._started: Unfinished | None = None
        self.parcels: list[dict[str, Any]] = []
        self.order: dict[str, Any] = {"task": task.name, "try": seat.number, "cores": seat.cores}
        self.order["out"] = task.makes if task.output == task.makes else _with_slashes(task)
        properties = task.declaration.properties
        if timeout:
            self.order["timeout"] = timeout
        if properties.atomic:
            self.order["private"] = private = f".pwflow-{self._token}"
            self._output = tuple(private_path(path, private) for path in self._output)
        # Where some tasks lease GPUs, the others must not help themselves to one.
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)} if build.plan.registry.uses_gpus else {}
        if environment or properties.env:
            self.order["env"] = environment | (properties.env or {})
        if properties.checkpoint:
            self._prepare_checkpoint()
        recipes = build.recipes
        if recipes.may_have_outfit(task) and (outfit := recipes.outfits.of(task)):
            self.order["outfit"], self.parcels = outfit.parcel["id"], [outfit.parcel]
            if outfit.container:
                self.order["paths"] = self._paths()
        if callable(task.declaration.run) and not self._is_first_command:
            self._order_call()
        else:
            self._order_command()
        self._race: list[Job] = []
        if isinstance(seat.rival, Job):
            self._record_copy(seat.rival)
        elif task.role is FILE:
            self._record_start()

    def _paths(self) -> list[str]:
        """Those besides its outputs that have to lead somewhere in its container."""
        shipped = None if self._seat.is_local else self._build.shipped
        needs = self._task.reads[len(self._input) :]
        paths = [*self._input, *(map(shipped.name_on_hosts, needs) if shipped else needs)]
        return paths + [self.order["checkpoint"]] if "checkpoint" in self.order else paths

    def _values(self, template: Template, output: tuple[str, ...]) -> dict[str, object]:
        seat = self._seat
        input_list = f"{LISTS}/{self._token}.{seat.rank}" if seat.rank else f"{LISTS}/{self._token}"
        values = self._build.actions.values(
            self._task, template, output, seat.cores, seat.mem, input_list, self._hostfile
        )
        if self._input is not self._task.input and output is self._output:
            values["input"] = Paths(self._input, self._task.spans)
        return values

    def _order_command(self) -> None:
        task, properties = self._task, self._task.declaration.properties
        template = self._build.recipes.template(task, self._is_first_command)
        values = self._values(template, self._output) if template.uses else {}
        if "input_list" in template.uses:
            self.order["input_list"] = values["input_list"], self._input
        if "outfit" in self.order:  # which has its set-up lines
            self.order["command"] = template.script(values)
            return
        if properties.setup:
            self.order["command"] = properties.setup + "\n" + template.script(values)
            return
        command = template.render(values)
        if type(command) is list:
            if self._needs_bash(command[0]):
                command = template.script(values)
        elif len(command) < _LONGEST_REDIRECTED and not properties.nodes:
            argv, path = template.redirected(values) or ([], "")
            if argv and not self._needs_bash(argv[0]):
                self.order.update({"echo": (argv[1:], path)} if argv[0] == "echo" else {"redirected": (argv, path)})
        self.order["command"] = command

    def _needs_bash(self, program: str) -> bool:
        env = self._task.declaration.properties.env
        if env and not {"PATH", "BASH_ENV"}.isdisjoint(env):
            return True
        return program in self._build.shell_functions or self._build.always_bash

    def _order_call(self) -> None:
        task, seat, build = self._task, self._seat, self._build
        declaration, packer = task.declaration, build.actions.packer
        run: Any = declaration.run
        action, data = packer.pack(run)
        self.parcels += [
            {"op": "library", "id": "", "data": packer.library()},
            {"op": "action", "id": action, "data": data},
        ]
        params = build.recipes.params(task)
        self.order["action"] = action
        self.order["view"] = {
            "name": task.name,
            "input": self._input,
            "input_spans": task.spans or {},
            "output": self._output,
            "output_spans": declaration.output_spans or {},
            "wildcards": task.wildcards or {},
            "params": packer.pack_values(params) if params else None,
            "args": task.wildcards if declaration.properties.args else {},
            "input_bytes": build.stock.total_size(task),
            "attempt": seat.number,
            "cores": seat.cores,
            "mem_mb": whole_mib(seat.mem) or None,
            "host": seat.host,
            "checkpoint": self.order.get("checkpoint"),
        }
        if declaration.properties.setup:
            self.order["setup"] = declaration.properties.setup

    def _prepare_checkpoint(self) -> None:
        """Set aside a checkpoint that another action, or other inputs, have led to."""
        task, build = self._task, self._build
        path = self.order["checkpoint"] = str(build.actions.checkpoint(task))
        basis = build.freshness.basis(task)
        recorded = build.records.checkpoint(task.name)[0]
        if recorded != basis:
            if os.path.exists(path):
                inputs = [last_written(key) for key in task.reads if os.path.exists(key)]
                if recorded or max(inputs, default=0) > last_written(path):
                    build.say(f"{task.name} starts anew; its checkpoint is now {set_aside(path.rstrip('/'))}")
            build.records.put_checkpoint(task.name, basis, ours=not os.path.exists(path))
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)

    def _record_start(self) -> None:
        task, records = self._task, self._build.records
        if task.reads:
            self._build.stock.read_sources(task.reads)
        self._record = record = records.success(task.makes)
        if record and not task.declaration.properties.keep:
            self.order["ours"] = record.made_files
        self._earlier = earlier = records.unfinished(task.makes)
        before, private = {}, []
        debris = earlier.outputs if earlier and earlier.has_debris else ()
        if earlier and not debris:
            self.order["failed_before"] = True
        elif earlier:
            self.order["debris"] = {path: earlier.before.get(path) for path in debris}
            self.order["litter"] = earlier.private
            before, private = dict(earlier.before), list(earlier.private)
        for key in task.makes:
            if key not in debris and (seen := stamp(key, -1)):
                before[key] = list(seen[:2])
        if "private" in self.order:
            private += self._private_folders()
        host = "" if self._seat.is_local else self._seat.host
        if self._seat.others:  # this names no host, since a sweep of one would not show that nothing writes any more
            host = f"{self._seat.host} and {len(self._seat.others)} more"
        self._started = Unfinished(self._build.run, host, task.makes, before, private, "started")
        records.put_unfinished(self._started)

    def _private_folders(self) -> list[str]:
        private = self.order["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self._task.makes))

    def _record_copy(self, rival: Job) -> None:
        """All attempts of a race share one record, and what was known before the first began."""
        assert rival._started
        self._record, self._earlier = rival._record, rival._earlier
        self._race = rival._race = rival._race or [rival]
        self.order.update({key: rival.order[key] for key in _OF_EARLIER_ATTEMPTS if key in rival.order})
        host = rival._started.host + "," + ("" if self._seat.is_local else self._seat.host)
        started = rival._started._replace(host=host, private=rival._started.private + self._private_folders())
        self._race.append(self)
        for job in self._race:
            job._started = started
        self._build.records.put_unfinished(started)

    def show(self) -> str:
        task = self._task
        if callable(run := task.declaration.run) and not self._is_first_command:
            return f"the Python function {getattr(run, '__name__', type(run).__name__)}"
        template = self._build.recipes.template(task, self._is_first_command)
        return template.show(self._values(template, task.output))

    def accept(self, result: dict[str, Any]) -> None:
        task, build = self._task, self._build
        if not self._started:
            return
        made = {output.path: output for output in self._record.outputs} if self._record else {}
        outputs = []
        for key, (size, mtime, content, link) in zip(task.makes, result["stamps"], strict=True):
            earlier = made.get(key)
            if earlier and (self._same_again or (size and content and content == earlier.content)):
                version = earlier.version
            else:  # an empty output is a marker, and a large one is not read: both count as changed
                version = content if size and content else self._token
            outputs.append(Output(key, size, mtime, content, link, version, True))
        side_files = result.get("side", {})
        if self._record and self._record.side_files:  # those that it no longer makes are still ours to clean
            side_files = self._record.side_files | side_files
        success = build.freshness.success(task, outputs, side_files, result["seconds"], self._seat.host)
        build.freshness.quick.record(task, success)
        build.note_made(task, outputs, self._seat, self._same_again)

    def reject(self, gone: bool, cleared: bool) -> None:
        if self._started and gone:
            self._build.records.put_unfinished(self._started._replace(state="cleared" if cleared else "ended"))

    def withdraw(self) -> None:
        if self._race:  # a rival has run, and its private folders may be left
            self.reject(gone=True, cleared=False)
        elif self._started and self._earlier:
            self._build.records.put_unfinished(self._earlier)
        elif self._started:
            self._build.records.withdraw(self._task.name)


def _with_slashes(task: Task) -> list[str]:
    """The keys of its outputs, with directories marked."""
    return [key + "/" if path[-1] == "/" else key for path, key in zip(task.output, task.makes, strict=True)]
