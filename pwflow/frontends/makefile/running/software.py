"""Each job's environment and container: what its `# pwflow:` comment names, else the settings' default or rule."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import TYPE_CHECKING

from pwflow.config.containers import Container
from pwflow.config.settings import Settings
from pwflow.errors import Place, PwflowError
from pwflow.remote.files.stamps import digest
from pwflow.remote.software.engines import file_of, image_digest
from pwflow.software.reading import read_spec
from pwflow.software.spec import ImageChooser, SoftwareEnv, Spec
from pwflow.software.versions import Versions

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.frontend import SubmittedJob

_PROGRAM = re.compile(r"""(?:^|[;&|(\n]|\s-e?c\s+')\s*(?:\w+=\S*\s+)*([^\s;&|()<>'"]+)""")


class JobSoftware:
    """A file is read when the first job that names it is ready, so a prerequisite's recipe may make it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chooser = ImageChooser(settings.container_rules)
        self._lookups = cache(image_digest), cache(Versions().of)
        self._specs: dict[str, Spec] = {}
        self._found: dict[tuple[Spec | None, Container | None], SoftwareEnv] = {}

    def of(self, job: SubmittedJob) -> SoftwareEnv | None:
        """Raises PwflowError."""
        own, place = job.properties, job.spec.rule.place
        path = self._settings.software if own.software is None else own.software and _from(job.folder, own.software)
        spec = self._spec(path, place) if path else None
        container = own.container or None
        if own.container is None:
            rule = self._chooser.choose(job.spec.name, lambda: _programs(job.by_hand), spec)
            container = rule.container if rule else None
        elif container and container.image and (file := file_of(container.image)):
            container = container._replace(image=container.image.replace(file, _from(job.folder, file)))
        if not (spec or container):
            return None
        if (spec, container) not in self._found:
            found = SoftwareEnv(spec, container, {}, "", self._settings, *self._lookups)
            try:
                found.attachment  # noqa: B018 (it reads the image)
            except OSError as error:
                raise PwflowError(f"container: cannot read {error.filename}: {error.strerror}", place) from None
            self._found[spec, container] = found
        return self._found[spec, container]

    def _spec(self, path: str, place: Place) -> Spec:
        if path not in self._specs:
            spec = self._specs[path] = read_spec(os.path.expanduser(path), place)
            if spec.filled_in:
                spec.add_to_digest(digest(ascii([os.environ.get(name) for name in sorted(spec.filled_in)])))
        return self._specs[path]


def _from(folder: str, path: str) -> str:
    """A path of a nested make's, from the dispatcher's folder."""
    return path if folder == "." or path[0] == "~" else os.path.join(folder, path)


def _programs(commands: str) -> list[str]:
    return list(map(os.path.basename, _PROGRAM.findall(commands)))
