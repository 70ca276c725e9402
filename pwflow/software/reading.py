"""Tells which kind of environment a path stands for, and reads it."""

from __future__ import annotations

import os
import re

from pwflow.errors import Place, PwflowError
from pwflow.software.conda import read_environment, read_package_list
from pwflow.software.locks import read_lock
from pwflow.software.requirements import add_requirements
from pwflow.software.spec import Spec
from pwflow.yamlfile import read_text

_SCRIPT = "setup.sh"
_ADVICE = {
    "pyproject.toml": "run `uv lock`, and name uv.lock",
    "poetry.lock": "export it as a requirements file",
    "pipfile": "export it as a requirements file",
    "pipfile.lock": "export it as a requirements file",
    "pdm.lock": "export it as a requirements file",
    "pixi.lock": "export it as an environment.yml",
    "conda-lock.yml": "render it with `conda-lock render --kind explicit`",
    "renv.lock": f"put it in a folder with a {_SCRIPT} that restores it, and name that folder",
    _SCRIPT: "name the folder that it is in",
}


def read_spec(path: str, place: Place | None) -> Spec:
    """`place` is where it is asked for."""
    name = os.path.basename(path).lower()
    if os.path.isdir(path):
        return _read_folder(path, place)
    if not os.path.isfile(path):
        raise PwflowError(f"software: there is no file or folder {path}", place)
    if name in _ADVICE:
        raise PwflowError(f"software: pwflow cannot build from {path}; {_ADVICE[name]}", place)
    if name.endswith((".yml", ".yaml")):
        return read_environment(path)
    if name == "uv.lock" or re.fullmatch(r"pylock\.([^.]+\.)?toml", name):
        return read_lock(path, "uv.lock" if name == "uv.lock" else "pylock", place)
    if re.search(r"(?m)^\s*@EXPLICIT\s*$", read_text(path)):
        return read_package_list(path)
    spec = Spec(path, "requirements")
    add_requirements(spec, path)
    return spec


def _read_folder(path: str, place: Place | None) -> Spec:
    spec, script = Spec(path, "script"), os.path.join(path, _SCRIPT)
    if not os.path.isfile(script):
        raise PwflowError(f"software: the folder {path} needs a {_SCRIPT}, which installs into $PWFLOW_SOFTWARE", place)
    spec.start, spec.file = os.path.abspath(path), os.path.abspath(script)
    spec.add_files(path, place)
    for name in (spec.file, os.path.join(spec.start, "activate.sh")):
        if name in spec.files:  # a shell would take a byte-order mark or a carriage return for part of a word
            spec.files[name] = read_text(name).encode(), True
    return spec
