"""Writes the records of one attempt: that it has started, and then how it ended and, for `--how`, how it was run."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from time import time, time_ns
from types import CodeType
from typing import TYPE_CHECKING, Any, cast

from pwflow.config.logins import URL_SECRET, hide_logins
from pwflow.errors import show_place
from pwflow.frontends.workflowfile.actions import TaskAction
from pwflow.frontends.workflowfile.building.watch import InputWatch, Reading
from pwflow.frontends.workflowfile.commands.filling import filled_env, filled_setup
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import credentials_in, is_credential
from pwflow.frontends.workflowfile.freshness.stat_cache import dependable_ctime
from pwflow.frontends.workflowfile.freshness.writes import LOG
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow, secrets_of
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.frontend import Ending
from pwflow.model.paths import folders_of, key_of
from pwflow.remote.files.stamps import is_visible, stamp
from pwflow.remote.wire.protocol import to_json
from pwflow.state.records import COMPANIONS, LEFT, Output, Provenance, Success, Unfinished, lasting_id
from pwflow.state.runlog import Mask, plain_data
from pwflow.version import __version__

if TYPE_CHECKING:
    from pwflow.data.result_cache import CacheEntry
    from pwflow.remote.wire.messages import AttemptResult, OutputStamp
    from pwflow.software.spec import SoftwareEnv
    from pwflow.state.records import SharedProvenance

_LONGEST_TEXT = 30_000
_LONGEST_UNSHARED = 200
_MOST_LONG_COMMANDS = 100  # of one rule
_PLAIN = re.compile(r"[\w@%+=:,./-]+")  # words that need no quotes


class RecordedAttempt:
    """An action together with its records. Making one writes the start record, and completes the output policy."""

    _is_taken_over = False
    _copies: Sequence[RecordedAttempt] = ()
    """For a task with speculative copies, all its attempts."""
    also_wrote: dict[str, str] | None = None
    """Undeclared files to record as written, which neither the task's text nor its result shows."""
    cached: CacheEntry | None = None
    """The entry that stands in for the attempt."""
    doubtful: Sequence[str] = ()
    """Files that changed beside the outputs, by this attempt or by someone else."""

    def __init__(self, loaded: LoadedWorkflow, watch: InputWatch, run: str | None, action: TaskAction) -> None:
        """With no `run`, the attempt is a dead master's, and `resume` follows."""
        self._loaded = loaded
        self._watch = watch
        self.action = action
        self._began = time_ns()
        self.task, self.grant = task, grant = action.task, action.grant
        self.work, self.attachments = action.work, action.attachments
        self.started: Unfinished | None = None
        """The start record. None for a named task, and for a member of a multi-node task other than the first."""
        self._record: Success | None = None  # the task's last success before this attempt
        self._earlier: Unfinished | None = None  # its last unfinished attempt before this one
        self._reading: Reading | None = None
        """None for a command that has no input and names nothing."""
        self._same_again = task in loaded.freshness.revived
        if run and grant.original:
            self._record_copy(run, cast("RecordedAttempt", grant.original))
        elif run and task.role is FILE and not grant.rank:
            self._record_start(run)

    def show(self) -> str:
        return self.action.show()

    def folders_read(self) -> list[str]:
        """The folders of the inputs and of the files that the task names. A long list of `needs` is left out."""
        reads = self.task.reads
        if not self._reading and not reads:
            return []
        declared = reads if len(reads) <= LONG_LIST else reads[: len(self.task.input)]
        return [*filter(None, folders_of([*declared, *(self._reading.snapshot if self._reading else ())]))]

    @property
    def earlier_written(self) -> dict[str, str]:
        return self._record.written if self._record else {}

    def saved(self) -> list[Any]:
        """The arguments with which a later master can `resume`."""
        return [self._began, self._same_again, self._reading and self._reading.saved()]

    def resume(self, started: Unfinished, began: int, same_again: bool, seen: dict[str, Any] | None) -> bool:
        """Returns False if what the attempt has read is out of date."""
        self._began, self._same_again, self._is_taken_over = began, same_again, True
        if self.task.role is FILE:
            self.started, self._record = started._replace(handover=None), self._loaded.records.success(self.task.makes)
        if seen is not None:
            self._reading = Reading(self._loaded, self._watch, self.task, self._record, began)
        return not self._reading or self._reading.resume(seen or {})

    def _record_start(self, run: str) -> None:
        task, grant, policy = self.task, self.grant, self.work["outputs"]
        records, freshness = self._loaded.records, self._loaded.freshness
        name = task.name
        if name in records.done or name in records.started or name in records.aliases or len(task.makes) > 1:
            self._record, self._earlier = records.success(task.makes), records.unfinished(task.makes)
        record, earlier = self._record, self._earlier
        if task.reads or task.declaration not in freshness.mentions.plain_rules:
            self._reading = Reading(self._loaded, self._watch, task, record, self._began)
            if sources := self._reading.begin():
                policy["sources"] = sources
        if record and not (task.declaration.properties.keep or task in freshness.irreplaceable):
            policy["ours"] = {key: made for key, made in record.made_files.items() if key not in freshness.altered_at}
        before, private = {}, []
        partial_outputs = earlier.outputs if earlier and earlier.has_partial_outputs else ()
        if earlier and partial_outputs:
            policy["partial_outputs"] = {path: earlier.before.get(path) for path in partial_outputs}
            policy["stale_folders"] = earlier.private
            before, private = dict(earlier.before), list(earlier.private)
        for key in task.makes:
            try:
                os.stat(key)  # most outputs are missing, and this is the cheapest test that raises other errors
            except (FileNotFoundError, NotADirectoryError):
                continue
            if key not in partial_outputs and (seen := stamp(key, -1)):
                before[key] = list(seen[:2])
        if "private" in policy:
            private += self._private_folders()
        # A multi-node task names no host, since a sweep of one would not show that nothing writes any more.
        host = f"{grant.host} and {len(grant.others)} more" if grant.others else grant.remote_host
        at_risk = policy.get("sources", ()) if private else ()
        ids = [lasting_id(run, number) for number in (grant.attempt_id, *grant.others)]
        self.started = Unfinished(run, host, task.makes, before, private, "started", at_risk, ids)
        records.put_unfinished(self.started)

    def _record_copy(self, run: str, original: RecordedAttempt) -> None:
        """All attempts of a task that run at once share one start record, and what was known before the first began."""
        assert original.started
        self._record, self._earlier, self._reading = original._record, original._earlier, original._reading
        self._began = original._began
        self.work["outputs"] = {**original.work["outputs"], "private": self.work["outputs"]["private"]}
        started = original.started._replace(
            host=f"{original.started.host},{self.grant.remote_host}",
            private=original.started.private + self._private_folders(),
            attempts=[*original.started.attempts, lasting_id(run, self.grant.attempt_id)],
        )
        copies = [*(original._copies or [original]), self]
        for attempt in copies:
            attempt.started, attempt._copies = started, copies
        self._loaded.records.put_unfinished(started)

    def _private_folders(self) -> list[str]:
        from pwflow.remote.files.outputs import private_path

        private = self.work["outputs"]["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self.task.makes))

    def record_success(self, result: AttemptResult, how: Provenance) -> list[Output]:
        task, record, freshness = self.task, self._record, self._loaded.freshness
        if self._is_taken_over:  # it may have ended long before this master came
            how["ended"] = min(how["ended"], int(self._began / 1e9 + result["seconds"]))
        made = {output.path: output for output in record.outputs} if record else {}
        evidence, digests, outputs = result.get("evidence"), result.get("digests"), []
        for at, reported in enumerate(result["stamps"]):
            key = task.makes[at]
            seen, whole = evidence[at] if evidence else "", digests[at] if digests else ""
            outputs.append(self._output(key, reported, seen, whole, made.get(key)))
        side_files: dict[str, Sequence[Any]] = dict(result["side"]) if "side" in result else {}
        if result.get("took_source"):  # these files may be its only copy, so they must never be deleted
            outputs, side_files = [output._replace(ours=False) for output in outputs], {}
        has_side_files = bool(side_files)
        if record and record.side_files:
            side_files = self._former_side_files(record, side_files, result) | side_files
        if not self._reading and task.declaration not in freshness.mentions.plain_rules:
            # A word of the command has become a file while the attempt ran.
            self._reading = Reading(self._loaded, self._watch, task, record, self._began)
        written, undeclared, disturbed = self._reading.end(result, self.cached) if self._reading else ({}, "", [])
        if made and self._reading and not self._same_again and freshness.mentions.has_hidden_results(task):
            outputs = [output._replace(version=self.action.token) for output in outputs]
        if self.also_wrote:
            written = self.also_wrote | written
            freshness.mentions.writes.note(task, written)
        if (written or has_side_files or undeclared or self.cached) and not self._same_again:
            ending = self._companions(result, written, undeclared)
            outputs = [output._replace(version=output.version + ending) for output in outputs]
        freshness.record(
            task, outputs, side_files, result["seconds"], self.grant.host, written, undeclared, how, disturbed
        )
        if not (
            self._same_again and all(new.path in made and new.version == made[new.path].version for new in outputs)
        ):
            freshness.remade.add(task)
            if task in freshness.revived:
                self._loaded.passes.held_temps[task.name] = task.makes
        return outputs

    def _former_side_files(
        self, record: Success, now: Container[str], result: AttemptResult
    ) -> dict[str, Sequence[Any]]:
        """Delete the side files that the task no longer writes. Returns those that stay, which are ours to clean."""
        properties, freshness = self.task.declaration.properties, self._loaded.freshness
        former = [key for key in record.side_files if key not in now]
        if properties.atomic and not (
            properties.keep or result.get("took_source") or self.task in freshness.irreplaceable
        ):
            # The attempt may have written one in place, with the same content.
            in_place = freshness.mentions.of(self.task).written if former else ()
            untouched = [key for key in former if key not in in_place and is_visible(key, *record.side_files[key][:2])]
            if unowned := [key for key in untouched if not freshness.mentions.is_made(key)]:
                record.delete_files(unowned)
        return {key: record.side_files[key] for key in former if os.path.lexists(key)}

    def _companions(self, result: AttemptResult, written: dict[str, str], undeclared: str) -> str:
        from pwflow.frontends.workflowfile.freshness.side_files import (
            companion_limit,
            companions_of,
            companions_of_entry,
        )

        if self.cached:
            return companions_of_entry(self._loaded, self.task, self.cached)
        keys = {key for key, left in written.items() if left not in (LOG, self.earlier_written.get(key))}
        keys.update(result.get("side", ()))
        # This machine may not yet see what a host has written.
        reported = {key: (size, content) for key, (size, _, _, content) in result.get("beside", {}).items()}
        reported |= {key: (size, content) for key, (size, _, content, _) in result.get("side", {}).items()}
        limit, files = companion_limit(self._loaded, len(keys)), []
        for key in keys:
            size, content = reported.get(key, (0, ""))
            if not content and size <= limit:
                size, _, content = stamp(key, limit) or (size, 0, "")
            files.append((key, size, content))
        read = self._loaded.freshness.undeclared.keys_in(undeclared) if undeclared else ()
        return companions_of(self._loaded, self.task, files, read)

    def _output(self, key: str, reported: OutputStamp, evidence: str, digest: str, earlier: Output | None) -> Output:
        """An output keeps its earlier version if it has come out the same, so that its readers need not run."""
        size, mtime, content, link = reported
        changed_at, _, sampled = evidence.partition(" ")
        has_same_sample = None
        if sampled and not content:
            has_same_sample = self._loaded.stat_cache.large.note(key, size, mtime, evidence)
        if earlier is None:
            is_same = False
        elif not self._same_again:  # an empty output is a marker, and a large one is not read: both count as changed
            is_same = bool(size and content) and content == earlier.content
        elif not earlier.mtime:  # the temp was gone before it had a record, so there is nothing to compare
            is_same = True
        elif earlier.content and (content or earlier.mtime == LEFT):
            is_same = (content or digest) == earlier.content
        else:
            is_same = size == earlier.size and has_same_sample is not False
        version = earlier.version if earlier and is_same else (size and (content or digest)) or self.action.token
        if earlier and is_same and not self._same_again:
            version = version.partition(COMPANIONS)[0]
        ctime = dependable_ctime(int(changed_at)) if changed_at.isdecimal() else 0
        return Output(key, size, mtime, content, link, version, True, ctime)

    def record_failure(self, ending: Ending) -> None:
        """A lost attempt may still be running, so its start record stays as it is."""
        assert self.started
        records = self._loaded.records
        if ending == "withdrawn" and not self._copies:  # otherwise a copy has run, and may have left private folders
            if self._earlier:
                records.put_unfinished(self._earlier)
            else:
                records.withdraw(self.task.name)
        elif ending != "lost":
            records.put_unfinished(self.started._replace(state="cleared" if ending == "cleared" else "ended"))


class ProvenanceWriter:
    """Notes how each task was run, with no secret. What the tasks of a rule have in common is stored once a run."""

    def __init__(self, loaded: LoadedWorkflow, run: str, parameters: Mapping[str, object]) -> None:
        """`parameters` are what `param` has returned."""
        self._loaded = loaded
        self._run = run
        self._mask = Mask(os.environ, [*secrets_of(loaded.plan), *credentials_in(parameters)])
        self._shared: dict[object, str] = {}
        self._of_rules: dict[object, str] = {}
        self._long_commands: Counter[str] = Counter()
        self._fixed_params: dict[object, tuple[Any, list[tuple[str, str]]]] = {}
        """For the declarations whose tasks all have the same params, what `_params` returns."""

    def of(self, action: TaskAction) -> Provenance:
        """Call when the attempt has succeeded."""
        task, work = action.task, action.work
        declaration, command = task.declaration, work["action"].get("command")
        has_properties = declaration.properties is not DEFAULTS
        if has_properties:  # what was sent may have set-up lines, private paths or a proxy
            command = None if callable(declaration.run) else action.show()
        shared = self._of_rules.get(declaration) or self._shared_by(action, is_call=command is None)
        how: Provenance = {"shared": shared, "ended": int(time())}
        if action.grant.attempt_id < 0:
            how["cached"] = True
        masks = [self._mask, *self._add_properties(how, action)] if has_properties else [self._mask]
        if type(command) is list:
            is_plain = all(command) and _PLAIN.fullmatch("".join(command))
            command = " ".join(command) if is_plain else action.show()
        if isinstance(command, str):
            if len(task.input) > LONG_LIST:  # many tasks may read one long list, which the record holds only once
                self._long_commands[shared] += 1
                if self._long_commands[shared] > _MOST_LONG_COMMANDS:
                    command = command.replace(" ".join(task.input[1:]), "...")
            how["command"] = _hidden(command, masks, task)
        elif wildcards := task.wildcards:
            how["wildcards"] = wildcards
        return how

    def _shared_by(self, action: TaskAction, is_call: bool) -> str:
        """The reference to what the task has in common with others."""
        task, declaration, recipes = action.task, action.task.declaration, self._loaded.recipes
        software = recipes.software_of(task) if "software" in action.work else None
        function = (_code_of(declaration.run) or action.show()) if is_call else None
        scope = declaration.scope if self._loaded.plan.registry.parts else ""  # a part may be included twice
        key = declaration.site, declaration.name, scope, software, function
        shared = self._shared.get(key) or self._shared.setdefault(key, self._share(task, software, function))
        if task.has_wildcards and not (callable(declaration.run) or recipes.may_have_software(task)):
            self._of_rules[declaration] = shared
        return shared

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
        if task.has_wildcards and params is task.declaration.properties.params:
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
            "rule": declaration.name or (declaration.output[0] if task.has_wildcards else ""),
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
            paths = "\0".join([*task.makes, *task.reads]) if task else ""
            text = mask.hide_exactly(text, [value for value in values if value not in paths])
    if "://" in text:
        text = hide_logins(text, URL_SECRET)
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
