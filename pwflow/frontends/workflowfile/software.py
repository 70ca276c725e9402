"""Each task's environment and container: what it sets itself, else the workflow's default or the first rule's."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from glob import escape, glob
from typing import TYPE_CHECKING

from pwflow.config.containers import Container, ContainerRule
from pwflow.config.settings import Settings
from pwflow.errors import Place, PwflowError
from pwflow.frontends.workflowfile.commands.command import Templates
from pwflow.frontends.workflowfile.commands.filling import filled_setup
from pwflow.frontends.workflowfile.declaring.declaration import Declaration
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import NAMED, Task
from pwflow.model.paths import key_of
from pwflow.remote.files.stamps import digest
from pwflow.remote.machine import job_id
from pwflow.remote.patterns import Pattern
from pwflow.remote.software.engines import engines_for, file_of, image_digest, image_key, name_digest
from pwflow.software.spec import ImageChooser, SoftwareEnv
from pwflow.software.versions import Versions, local_engine, local_versions, revision
from pwflow.state.records import Label

if TYPE_CHECKING:
    from pwflow.software.spec import Spec

_NOTHING = Container()


class SoftwareEnvs:
    """Finds the software environment of each task. Its methods raise PwflowError for a mistake in a declaration."""

    def __init__(self, plan: Plan, settings: Settings, templates: Templates) -> None:
        self._plan = plan
        self._settings = settings
        self._templates = templates
        self._chooser = ImageChooser(settings.container_rules)
        self._specs: dict[str, Spec] = {}
        self._images = cache(image_digest)
        self.versions = Versions()
        self._versions_of = cache(self.versions.of)
        self._revision = cache(lambda asked_for: revision(self._versions_of(asked_for)))
        self._content = cache(self._other_content)
        self._looked_up: set[str] = set()
        self._programs: dict[str, list[str]] = {}
        self._patterns: dict[str, Pattern] = {}
        self._software_envs: dict[object, SoftwareEnv] = {}

    def of(self, task: Task) -> SoftwareEnv | None:
        properties, spec = task.declaration.properties, self._spec_of(task)
        container = self._container_of(task, spec)[0]
        if not (spec or container or properties.caches):
            return None
        key = spec, container, properties.caches, (setup := filled_setup(task))
        if key not in self._software_envs:
            if container and not setup:  # set-up lines may bring another engine, or another store
                self._look_up(container)
            given = spec, container, dict(key[2]), setup
            self._software_envs[key] = SoftwareEnv(*given, self._settings, self._images, self._versions_of)
        return self._software_envs[key]

    def _look_up(self, container: Container) -> None:
        """A run on this machine alone sees a moved tag now. Other hosts are asked only when they have a task."""
        if container.image in self._looked_up or self._settings.hosts is not None or job_id():
            return
        if not (engine := self._local_engine(container)):
            return
        # An engine is slow to start, so one call also serves the other images that have been used before.
        declared = {each.properties.container for each in self._declarations() if not each.properties.setup}
        others = filter(None, declared | {rule.container for rule in self._settings.container_rules})
        used = [each for each in others if each.image and self.versions.of(name_digest(each.image))]
        images = {each.image or "" for each in (container, *used) if self._local_engine(each) == engine}
        for image, version in local_versions(engine, sorted(images - self._looked_up)).items():
            self.versions.note(image_key(name_digest(image), engine), version, "localhost")
        self._looked_up |= images

    def _local_engine(self, container: Container) -> str | None:
        return local_engine(container.image or "", container.engine or self._settings.container_engine)

    def digests(self, task: Task) -> dict[str, str]:
        """The settings that a task's software adds to its recipe."""
        software_env, found = self.of(task), {}
        if software_env and software_env.spec:
            found[Label.SOFTWARE] = asked_for = software_env.spec.digest
            if later := self._revision(asked_for):
                found[Label.PACKAGE_VERSIONS] = later
        if software_env and software_env.container:
            asked_for = self._image_digest(task, software_env.container)
            found[Label.CONTAINER] = digest(f"{asked_for}{software_env.container.args or ''}")
            if later := self._revision(asked_for) + self._content(software_env.container.image or "", asked_for):
                found[Label.IMAGE] = later
        return found

    def _other_content(self, image: str, asked_for: str) -> str:
        """An image file may have been rebuilt with its size and both ends as they were."""
        path = file_of(image)
        if not (path and os.path.isfile(path)) or self._plan.producers.get(key_of(path, self._plan.root)):
            return ""
        return self.versions.other_content(asked_for, path)

    def known_versions(self, task: Task) -> dict[str, str]:
        """The versions of a task's environment and image that this project has seen so far, by their keys."""
        software_env, asked_for = self.of(task), []
        if software_env and software_env.spec:
            asked_for.append(software_env.spec.digest)
        if software_env and software_env.container:
            asked_for.append(self._image_digest(task, software_env.container))
        entries = (versions.of(each) for versions in (Versions(), self.versions) for each in asked_for)
        return {key: entry["now"] for found in entries for key, entry in found.items()}

    def check(self, task: Task) -> None:
        properties, software_env = task.declaration.properties, self.of(task)
        if software_env and software_env.container and (image := software_env.container.image):
            self._image_digest(task, software_env.container)
            engine = software_env.container.engine or self._settings.container_engine
            if engine and engine not in engines_for(image):
                raise PwflowError(f"container: {engine} cannot run the image {image}", task.place)
            if (properties.nodes or 1) > 1 and not properties.replicas:
                message = "the ranks that this task starts on other hosts would not be in its container"
                raise PwflowError(f"{message}; give it container=False, and start the engine in each rank", task.place)

    def explain(self, task: Task) -> Iterator[str]:
        """Lines for `--why` that say where a task's environment and container come from."""
        spec = self._spec_of(task)
        container, rule = self._container_of(task, spec)
        if spec:
            yield f"software: {spec.name}" + ", the workflow's default" * (not task.declaration.properties.software)
        if container:
            yield f"container: {container.image}, " + (f"by {rule.label} of container_rules" if rule else "its own")
        if (own := task.declaration.properties.container) is not False and not (own and own.image):
            for other in self._settings.container_rules:
                if other is rule:
                    break
                name = self._chooser.objection(other, task.name, partial(self._programs_of, task), spec)
                yield f"container: not by {other.label}, whose '{name}' does not match"

    def _spec_of(self, task: Task) -> Spec | None:
        own = task.declaration.properties.software
        path = self._settings.software if own is None else own and self._filled(own, task)
        if not path:
            return None
        return self._specs.get(path) or self._read_spec(path, task.place if own else None)

    def _read_spec(self, path: str, place: Place | None) -> Spec:
        from pwflow.software.reading import read_spec

        if self._plan.producers.get(key_of(path, self._plan.root)):
            message = f"software: {path} is made by a task of this run, but is read before any; make it in a run before"
            raise PwflowError(message, place)
        spec = self._specs[path] = read_spec(os.path.expanduser(path), place)
        if spec.filled_in:
            values = digest(ascii([os.environ.get(name) for name in sorted(spec.filled_in)]))
            self.versions.note(f"variables of {spec.digest}-", values, "localhost")
            if later := revision(self.versions.of(f"variables of {spec.digest}")):
                spec.add_to_digest(later)
        return spec

    def _filled(self, text: str, task: Task) -> str:
        if not (task.wildcards and "{" in text):
            return text
        try:
            return (self._patterns.get(text) or self._patterns.setdefault(text, Pattern(text))).fill(task.wildcards)
        except (KeyError, ValueError) as error:
            cause = f"{text} has the wildcard {error}, which is not in the output" if type(error) is KeyError else error
            raise PwflowError(str(cause), task.place) from None

    def _container_of(self, task: Task, spec: Spec | None) -> tuple[Container | None, ContainerRule | None]:
        own = task.declaration.properties.container
        if own is False:
            return None, None
        if own and own.image:
            return own._replace(image=self._filled(own.image, task)), None
        rule = self._chooser.choose(task.name, partial(self._programs_of, task), spec)
        if rule is None and own:
            raise PwflowError("container: it names no image, and no rule gives this task one", task.place)
        if rule is None:
            return None, None
        own = own or _NOTHING
        args = rule.container.args if own.args is None else own.args
        return Container(rule.container.image, args, own.engine or rule.container.engine), rule

    def _programs_of(self, task: Task) -> Sequence[str]:
        run = task.declaration.run
        if not isinstance(run, str):
            return ["python3"]
        if run not in self._programs:
            self._programs[run] = self._templates.of(task).programs()
        return self._programs[run]

    def _image_digest(self, task: Task, container: Container) -> str:
        image = container.image or ""
        path = file_of(image)
        if path and self._plan.producers.get(key := key_of(path, self._plan.root)):
            self._plan.flatten(task)
            if key not in task.reads:
                raise PwflowError(f"container: a task makes {path}, so add needs={path!r}", task.place)
            return key  # as an input, it is watched already
        try:
            found = self._images(image)
            if path and not os.path.isabs(path) and found == name_digest(image):  # others may be on the hosts alone
                os.stat(path)
        except OSError as error:
            raise PwflowError(f"container: cannot read {path}: {error.strerror}", task.place) from None
        return found

    def _declarations(self) -> list[Declaration]:
        registry = self._plan.registry
        return [*registry.files.values(), *registry.named.values(), *(rule.declaration for rule in registry.rules.all)]

    def declared(self) -> list[SoftwareEnv]:
        """The environments of all declarations that need no wildcard to name theirs, planned or not."""
        found = []
        for each in self._declarations():
            with suppress(PwflowError):  # a run will say so, if it comes to that
                if each.run is not None and not (each.properties.container and "{" in str(each.properties.container)):
                    found.append(self.of(Task(each.output[0], NAMED, each, None, (), (), (), None, (), [])))
        return list(filter(None, found))

    def all_digests(self) -> set[str]:
        """The digest of each environment and image that the workflow names anywhere, whatever the targets are."""
        properties = {each.properties for each in self._declarations()}
        paths = {self._settings.software, *(each.software for each in properties)}
        containers = [each.container for each in properties] + [r.container for r in self._settings.container_rules]
        images = {container.image for container in containers if container}
        for software_env in filter(None, (self.of(task) for task in self._plan.tasks if task.has_action)):
            paths.add(software_env.spec and software_env.spec.name)
            images.add(software_env.container and software_env.container.image)
        specs = [self._specs.get(path) or self._read_spec(path, None) for text in paths for path in _matches(text)]
        return {spec.digest for spec in specs} | {image_digest(image) for image in images if image}


def _matches(text: str | bool | None) -> list[str]:
    """The files that a `software` may stand for."""
    if not isinstance(text, str):
        return []
    if os.path.exists(os.path.expanduser(text)) or "{" not in text:
        return [text]
    return glob("*".join(map(escape, Pattern(os.path.expanduser(text)).literals)))
