"""Reads `uv.lock` and `pylock.toml` as their tools write them: the packages that they pin, and the local ones."""

from __future__ import annotations

import os
import re

from pwflow.errors import Place, PwflowError
from pwflow.software.requirements import note_package
from pwflow.software.spec import Spec
from pwflow.yamlfile import read_text

_PACKAGE = re.compile(r"(?m)^(?=\[\[packages?\]\])")
_PINNED = re.compile(r"""\S+\s+name *= *["']([^"']+)["'](?:\s+version *= *["']([^"']+)["'])?""")
_FILE = re.compile(r'\bpath *= *"([^"]+\.(?:whl|tar\.gz|zip))"')
_FOLDER = re.compile(
    r"(?m)^(?:source *= *\{ *(?:directory|editable)|(?:directory *= *\{|\[packages\.directory\])[^}\[]*?\bpath)"
    r' *= *"([^"]+)"'
)
_MEMBERS = re.compile(r"(?m)^members *= *\[([^\]]*)")


def read_lock(path: str, kind: str, place: Place | None) -> Spec:
    spec = Spec(path, kind)
    spec.start = os.path.dirname(spec.file)
    head, *packages = _PACKAGE.split(read_text(path))
    members = re.findall(r'"([^"]+)"', "".join(_MEMBERS.findall(head)))
    text, local = head, []
    for package in packages:
        pinned, folder = _PINNED.match(package), _FOLDER.search(package)
        is_the_project = folder and (os.path.normpath(folder[1]) == "." or (pinned and pinned[1] in members))
        if pinned and pinned[2]:
            note_package(spec, pinned[1], pinned[2])
        if folder and not is_the_project:
            local.append(folder[1])
        local += _FILE.findall(package)
        if kind == "uv.lock":  # there, uv's own flags do what follows
            text += package
        elif not is_the_project:
            text += re.sub(r"\beditable *= *true", "editable = false", package)
    spec.add_text(path, text, text)
    for name in dict.fromkeys(local):
        if os.path.exists(spec.from_start(name)):
            spec.add_package(name, place)
    if kind == "uv.lock":
        project = os.path.join(os.path.dirname(path), "pyproject.toml")
        if not os.path.isfile(project):
            raise PwflowError(f"software: {path} needs its pyproject.toml beside it", place)
        spec.add_text(project, read_text(project), "")  # whatever it says of packages is in the lock
    return spec
