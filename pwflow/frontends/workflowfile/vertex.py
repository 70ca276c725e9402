"""Turns a task with `vertex=` into the request for its CustomJob, and into the proxy that stands for it in the run.

Vertex AI mounts each bucket under /gcs. So a job works in a folder of the bucket that mirrors the project's, as a work
folder does under staged storage, and its image needs nothing but a shell.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from copy import deepcopy
from math import ceil
from typing import TYPE_CHECKING, Any

from pwflow.cluster.backends.vertex import TASK_LABEL, VARIABLES, parse_request
from pwflow.cluster.spec import PoolSpec, child_command
from pwflow.config.vertex import PROGRAM_SPECS
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.actions import TaskAction, as_operands
from pwflow.frontends.workflowfile.building.multihost import StagedInputs
from pwflow.frontends.workflowfile.commands.command import Template
from pwflow.frontends.workflowfile.commands.filling import fill_text, filled_env, filled_setup
from pwflow.frontends.workflowfile.commands.placeholders import HOLE, cut_out
from pwflow.frontends.workflowfile.declaring.declaration import ScriptCommand
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.resources import core_range, whole_cores, whole_mib
from pwflow.remote.files.outputs import private_path
from pwflow.remote.files.stamps import digest
from pwflow.remote.software.engines import engines_for
from pwflow.state.folder import LISTS

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.loaded import LoadedWorkflow

Json = dict[str, Any]

_MACHINE_TYPE = "n1-standard-4"
_LONGEST_ARGUMENT = 20_000
_BEFORE_SCRIPT = re.compile(r"[ /](ba|da|z)?sh( -\w+| pipefail)* -[a-z]*c[a-z]*$")
_SCRATCH = "/tmp/pwflow-scratch"
_SCRIPT, _INPUT_LIST = ".pwflow-command", ".pwflow-inputs"
# Runs the script $1 in the job's folder $0. A file shows in the bucket only when it is closed, so the log is copied.
_WRAPPER = """mkdir -p "$0/log" && cd "$0/work" && t=$(mktemp -d) || exit
shell="sh -e"; (set -o pipefail) 2>/dev/null && shell="sh -e -o pipefail"
command -v bash >/dev/null && shell="bash -e -o pipefail"
save() { for n in 1 2; do [ ! -s $t/$n ] || cp $t/$n "$0/log/${t##*/}.$n"; done; }
(s=0 due=2; until [ -e $t/over ]; do sleep 1; s=$((s+1)); [ $s -lt $due ] || { save; due=$((s+2+s/10)); }; done; save) &
{ { $shell -c "$1" 3>&-; echo $? > $t/status; } 2>&1 >&3 | tee $t/2 >&2; } 3>&1 | tee $t/1
: > $t/over; wait; read status < $t/status; exit $status"""


class VertexJob:
    """The job of one attempt. `token` names its folder. Raises PwflowError for a mistake in the task."""

    def __init__(self, loaded: LoadedWorkflow, pool: PoolSpec, task: Task, token: str, attempt: int) -> None:
        self._loaded, self._task, self._attempt = loaded, task, attempt
        self._properties = task.declaration.properties
        self._options: Json = {**pool.own, **self._properties.vertex}
        self._paths = StagedInputs(loaded, [])
        self._texts: dict[str, str] = {}  # files to write in the job's work folder
        named = [name[1:] for name in loaded.freshness.undeclared.names(task) if name[0] == "$"]
        self._env = {name: os.environ[name] for name in named if name in os.environ}
        try:
            if "output_uri_prefix" not in self._options:
                raise ValueError("it needs an output_uri_prefix, here or in the hosts file")
            if self._properties.nodes or self._properties.local:
                raise ValueError("a job cannot have `nodes` or be `local`; replica_count gives it more machines")
            name = re.sub(r"[^\w.-]+", "_", task.name, flags=re.ASCII).strip("._")[-60:]
            self._folder = f"{self._options['output_uri_prefix']}/{name}-{token}"
            self.request = self._request()
            parse_request(self.request)
        except ValueError as error:
            raise PwflowError(f"vertex: {error}", task.place) from None

    def _request(self) -> Json:
        options, task = self._options, self._task
        timeout = self._computed("timeout") or options.get("timeout")
        restarts = options.get("restart_job_on_worker_restart")
        spec = _given(
            workerPoolSpecs=self._own_pools() if "worker_pool_specs" in options else self._generated_pools(),
            scheduling=_given(timeout=timeout and f"{ceil(timeout)}s", restartJobOnWorkerRestart=restarts),
            serviceAccount=options.get("service_account"),
            network=options.get("network"),
            baseOutputDirectory={"outputUriPrefix": self._folder},
        )
        name = fill_text(options["display_name"], task.wildcards) if "display_name" in options else task.name
        labels = {TASK_LABEL: "t" + digest(ascii((self._loaded.plan.root, os.getuid(), task.name)))}
        return {"displayName": os.fsencode(name).decode(errors="replace")[:128], "labels": labels, "jobSpec": spec}

    def _generated_pools(self) -> list[Json]:
        options, task, software = self._options, self._task, self._loaded.recipes.software_of(self._task)
        if not isinstance(task.declaration.run, str):
            raise ValueError("a job runs a command, not a Python action")
        if not (software and software.image) or "docker" not in engines_for(software.image):
            raise ValueError("a job needs the task's `container`, as the name of an image in a registry")
        if software.spec:
            raise ValueError("a job has only what its image has; give the task software=False")
        count = options.get("accelerator_count", self._computed("gpus") or int("accelerator_type" in options))
        if count and "accelerator_type" not in options:
            raise ValueError("accelerators need an accelerator_type, like NVIDIA_TESLA_T4")
        template = self._loaded.templates.to_run(task)
        script = template.script(self._values(template, ""))
        scratch = f"mkdir -p {_SCRATCH}" * ("scratch" in template.uses or "{scratch}" in str(self._properties.env))
        script = "\n".join(filter(None, (self._exports(self._variables()), scratch, filled_setup(task), script)))
        # The service may read `$$` and `$(NAME)` in an argument as its own.
        if len(script) > _LONGEST_ARGUMENT or re.search(r"\$\$|\$\([A-Z_]\w*\)|[\ud800-\udfff]", script):
            self._texts[_SCRIPT], script = script, f". ./{_SCRIPT}"
        command = {"command": ["sh", "-c", _WRAPPER, self._mounted], "args": [script]}
        pool = _given(
            machineSpec=_given(
                machineType=options.get("machine_type", _MACHINE_TYPE),
                acceleratorType=count and options["accelerator_type"],
                acceleratorCount=count,
            ),
            diskSpec=_given(
                bootDiskType=options.get("boot_disk_type"), bootDiskSizeGb=options.get("boot_disk_size_gb")
            ),
            containerSpec=_given(imageUri=software.image, **command),
        )
        return [pool | {"replicaCount": replicas} for replicas in (1, options.get("replica_count", 1) - 1) if replicas]

    def _own_pools(self) -> list[Json]:
        """These commands start in their images' own folders, so they are given whole paths."""
        pools: list[Json] = deepcopy(self._options["worker_pool_specs"])
        for pool in filter(None, pools):
            pool.setdefault("replicaCount", 1)
            pool.setdefault("machineSpec", {"machineType": self._options.get("machine_type", _MACHINE_TYPE)})
            spec = next(pool[key] for key in PROGRAM_SPECS if key in pool)
            before = ""
            for key in filter(spec.get, ("command", "args")):
                texts, spec[key] = spec[key], []
                for text in map(str, texts):
                    spec[key] += self._filled(text, is_for_shell=bool(_BEFORE_SCRIPT.search(before)))
                    before += " " + text
            given = [entry.get("name") for entry in spec.get("env", ()) if isinstance(entry, dict)]
            if names := [name for name in self._variables() if name not in given]:
                if not spec.get("command"):
                    raise ValueError(
                        f"only a containerSpec with a command can be given ${names[0]} in private; if all who view "
                        "the project may see its value, put it in the spec's own env"
                    )
                spec["command"][:0] = ["sh", "-ec", self._exports(names) + '\nexec "$@"', "sh"]
        return pools

    def _filled(self, text: str, is_for_shell: bool) -> list[str]:
        """A placeholder that stands alone becomes an argument for each of its values. A script's are quoted."""
        names = tuple(self._task.wildcards or ())
        template, (masked, placeholders) = Template(text if is_for_shell else "", names), cut_out(text, names)
        template.uses = frozenset(each.name for each in placeholders)
        values = self._values(template, self._mounted + "/work/")
        if masked == HOLE:
            return list(placeholders[0].words(values))
        if is_for_shell and placeholders:
            return [template.script(values)]
        words = [" ".join(each.words(values)) for each in placeholders]
        return ["".join(piece + word for piece, word in zip(masked.split(HOLE), [*words, ""], strict=True))]

    def _values(self, template: Template, top: str) -> dict[str, object]:
        task = self._task
        input, output = (
            as_operands(tuple(top + path for path in self._paths.respell(each))) for each in (task.input, task.output)
        )
        if "input_list" in template.uses:
            self._texts[_INPUT_LIST] = "".join(path + "\n" for path in input)
        on_host: dict[str, object] = {"log": "/dev/stdout", "scratch": "/tmp" if top else _SCRATCH}
        if isinstance(run := task.declaration.run, ScriptCommand):
            on_host["its script"] = self._paths.respell((run.path,))[0]
        size, paths = self._size(), (input, output)
        values = self._loaded.actions.values(task, template, *size, top + _INPUT_LIST, paths=paths, on_host=on_host)
        if values.get("checkpoint"):
            values["checkpoint"] = top + self._paths.respell((str(values["checkpoint"]),))[0]
        return values

    def _size(self) -> tuple[int, int]:
        """The cores and memory that the command is told of. A machine type's name mostly ends in its cores."""
        found = re.search(r"-([0-9]+)$", self._options.get("machine_type", _MACHINE_TYPE))
        own = core_range(self._computed("cores"))[0] if "cores" in vars(self._properties) else 0
        return whole_cores(own) if own > 0 else int(found[1]) if found else 1, self._computed("mem")

    def _computed(self, name: str) -> Any:
        return self._loaded.actions.computed(self._task, name, self._attempt)

    @property
    def _mounted(self) -> str:
        return "/gcs/" + self._folder.removeprefix("gs://")

    def _variables(self) -> list[str]:
        cores, mem = self._size()
        self._env |= filled_env(self._task, {"cores": cores, "mem_mb": whole_mib(mem), "scratch": _SCRATCH})
        if odd := [name for name in self._env if not (name.isidentifier() and name.isascii())]:
            raise ValueError(f"a job's shell cannot set a variable named {odd[0]!r}")
        return list(self._env)

    def _exports(self, names: list[str]) -> str:
        """Google keeps a request and shows it to all viewers of the project, so the values come from a file."""
        lines = [f'export {name}="$_pwflow_{name}"' for name in names]
        return "\n".join([". " + shlex.quote(f"{self._mounted}/{VARIABLES}"), *lines]) if names else ""

    def show(self) -> str:
        return json.dumps(self.request, indent=2, ensure_ascii=False)

    def put_proxy_in(self, action: TaskAction) -> None:
        """The worker and the records take the proxy for the task's own command."""
        task, policy = self._task, action.work["outputs"]
        unfinished, checkpoint = self._loaded.records.unfinished(task.makes), self._loaded.actions.checkpoint(task)
        written = (
            [private_path(path, policy["private"]) for path in task.output] if "private" in policy else task.output
        )
        order = {
            "pool": {key: self._options[key] for key in self._options.keys() & {"project", "location", "endpoint"}},
            "request": self.request,
            "token": action.token,
            "texts": self._texts,
            "variables": list(self._env),
            "inputs": {file.name: file.path for file in self._paths.of_task(task)},
            "outputs": dict(zip(self._paths.respell(task.output), written, strict=True)),
            "checkpoint": {self._paths.respell((checkpoint,))[0]: checkpoint} if checkpoint else {},
            "was_cut_off": bool(unfinished and unfinished.state == "started"),
        }
        path = f"{LISTS}/{action.token}"
        action.work["action"] = {
            "command": [*child_command("pwflow.master.vertex_proxy"), path],
            "input_list": (path, [json.dumps(order)]),
            "env": {f"_pwflow_{name}": self._env[name] for name in self._properties.env or ()},
            "is_proxy": True,
        }
        cores, mem = self._size()
        action.grant = action.grant._replace(cores=cores, mem=mem)  # for the command as it is shown
        action.work.pop("software", None)
        action.attachments = ()


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
