"""Reads the file or folder that a task's `software` names into a Spec: its files, and the packages that it names.

It knows the files of pip, uv, conda, conda-lock and pixi, a folder with a `setup.sh`, and an environment that exists
already. It parses each only as far as the master needs; the installer on the host has the last word.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pwflow.config.yamlfile import Node, load_yaml, read_text
from pwflow.errors import Place, PwflowError
from pwflow.remote.software.environments import contents, versions_in
from pwflow.software.spec import Spec

_SCRIPT = "setup.sh"
_ADVICE = {
    "poetry.lock": "export it as a requirements file",
    "pipfile": "export it as a requirements file",
    "pipfile.lock": "export it as a requirements file",
    "pdm.lock": "export it as a requirements file",
    "renv.lock": f"put it in a folder with a {_SCRIPT} that restores it, and name that folder",
    _SCRIPT: "name the folder that it is in",
}


def read_spec(path: str, place: Place | None) -> Spec:
    """`place` is where the workflow asks for it. Raises PwflowError."""
    name = os.path.basename(path).lower()
    if os.path.isdir(path):
        return _read_folder(path, place)
    if not os.path.isfile(path):
        raise PwflowError(f"software: there is no file or folder {path}", place)
    if name in _ADVICE:
        raise PwflowError(f"software: pwflow cannot build from {path}; {_ADVICE[name]}", place)
    if name.endswith((".yml", ".yaml")):
        is_lock = re.search(r"(?m)^package:", read_text(path))
        return _read_conda_lock(path) if is_lock else _read_environment(path)
    if name in ("pyproject.toml", "pixi.toml", "pixi.lock"):
        return _read_project(path, place)
    if name == "uv.lock" or re.fullmatch(r"pylock\.([^.]+\.)?toml", name):
        return _read_lock(path, "uv.lock" if name == "uv.lock" else "pylock", place)
    if re.search(r"(?m)^\s*@EXPLICIT\s*$", read_text(path)):
        return _read_package_list(path)
    spec = Spec(path, "requirements")
    _add_requirements(spec, path)
    return spec


def _read_folder(path: str, place: Place | None) -> Spec:
    spec, script = Spec(path, "script"), os.path.join(path, _SCRIPT)
    if not os.path.isfile(script):
        return _read_existing(path, place)
    spec.start, spec.file = os.path.abspath(path), os.path.abspath(script)
    spec.add_files(path, place)
    for name in (spec.file, os.path.join(spec.start, "activate.sh")):
        if name in spec.files:  # a shell would take a byte-order mark or a carriage return for part of a word
            spec.files[name] = read_text(name).encode(), True
    return spec


def _read_existing(path: str, place: Place | None) -> Spec:
    signs = {"pyvenv.cfg": "existing venv", "conda-meta": "existing conda", "bin": "existing prefix"}
    kind = next((kind for sign, kind in signs.items() if os.path.exists(os.path.join(path, sign))), None)
    if kind is None:
        needs = f"a {_SCRIPT}, which installs into $PWFLOW_SOFTWARE, or the bin/ of an environment that exists"
        raise PwflowError(f"software: the folder {path} needs {needs}", place)
    spec, installed = Spec(path, kind), contents(kind, os.path.abspath(path))
    spec.add_text(path, installed, installed)
    for name, version in versions_in(installed).items():
        _note_package(spec, name.rpartition("/")[2], version)
    return spec


def _read_project(path: str, place: Place | None) -> Spec:
    """Reads a project of uv's or pixi's, given its manifest or pixi's lock."""
    beside = partial(os.path.join, os.path.dirname(path))
    if path.endswith(".lock"):
        manifest = next(filter(os.path.isfile, map(beside, ("pixi.toml", "pyproject.toml"))), None)
        if manifest is None:
            raise PwflowError(f"software: {path} needs its pixi.toml beside it", place)
        spec = _read_pixi(manifest, place)
    elif path.lower().endswith("pixi.toml"):
        spec = _read_pixi(path, place)
    elif os.path.isfile(beside("uv.lock")):
        spec = _read_lock(beside("uv.lock"), "uv.lock", place)
    elif re.search(r"(?m)^\[tool\.pixi\b", read_text(path)):
        spec = _read_pixi(path, place)
    else:
        raise PwflowError(f"software: {path} has no uv.lock beside it; run `uv lock`", place)
    spec.name = path
    return spec


# pip's requirements


_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links))[\s=]*(.*)")
_LOCAL_URL = re.compile(r"(?:[^@/]+@\s*(?=[./]|file:)|(?=file://))(?:file:(?://)?)?([^#]+).*")
"""Matches `name @ file:///path`, which is what `pip freeze` writes."""
_URL_BEFORE_REVISION = re.compile(r"\S*://\S*?(?=@[^/@]*$|\s|$)")
_PACKAGE_FILES = (".whl", ".tar.gz", ".zip", ".tar.bz2")


def _add_requirements(spec: Spec, path: str, constrains: bool = False, within: tuple[str, ...] = ()) -> None:
    """`constrains` is true of a `-c` file, which adds no package. `within` has the files that include this one."""
    text = read_text(path)
    lines = list(_logical_lines(text))
    spec.add_text(path, text, "\n".join(" ".join(line.split()) for _, line in lines))
    for number, line in lines:
        _add_line(spec, line, (path, number), constrains, (*within, os.path.realpath(path)))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    begun, start = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        start = start if begun else number
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if line.endswith("\\"):
            begun += line[:-1] + " "
        elif line := (begun + line).strip():
            begun = ""
            yield start, line


def _add_line(spec: Spec, line: str, place: Place, constrains: bool = False, within: tuple[str, ...] = ()) -> None:
    spec.filled_in.update(re.findall(r"\$\{([A-Z0-9_]+)\}", _URL_BEFORE_REVISION.sub("", line)))
    if option := _OPTION.fullmatch(line):
        _add_option(spec, option[1].lstrip("-")[0], option[2], place, constrains, within)
    elif not line.startswith("-"):
        _add_package(spec, re.split(r"\s+--", line)[0], place, constrains)
    elif line.startswith(("-i", "--index-url")):
        spec.names_index = True


def _add_option(spec: Spec, letter: str, text: str, place: Place, constrains: bool, within: tuple[str, ...]) -> None:
    try:
        [value, *_] = shlex.split(text)
    except ValueError:
        raise PwflowError(f"-{letter} needs a path or a URL", place) from None
    if "://" in value and not (letter == "e" and value.startswith("file:")):
        return
    path = os.path.normpath(os.path.join(os.path.dirname(place[0]), value))
    if letter == "e":
        message = "an editable package would change under a built environment; name its wheel or folder without -e"
        raise PwflowError(message + ", or import it from the project's folder", place)
    if letter == "f":  # this folder is an index, and no index is a part of the key
        folder = path if os.path.exists(path) else spec.from_start(value)
        if not os.path.isabs(value):
            spec.links[os.path.abspath(folder)] = folder
    elif os.path.realpath(path) in within:
        raise PwflowError(f"{value} includes itself", place)
    elif not os.path.isfile(path):
        raise PwflowError(f"there is no file {path}", place)
    else:
        _add_requirements(spec, path, constrains or letter == "c", within)


def _add_package(spec: Spec, text: str, place: Place, constrains: bool) -> None:
    path = re.sub(r"\[.*\]$", "", text.partition(";")[0].strip())
    if (url := _LOCAL_URL.fullmatch(path)) and os.path.exists(spec.from_start(local := unquote(url[1]))):
        spec.add_package(local, place)
    if "://" in path and not re.match(r"[\w.\[\],-]+\s*@", path):
        return
    if path.startswith(".") or ("@" not in path and ("/" in path or path.endswith(_PACKAGE_FILES))):
        spec.add_package(path, place)
        with suppress(InvalidWheelFilename, InvalidVersion):
            name, version, *_ = parse_wheel_filename(os.path.basename(path))
            _note_package(spec, name, str(version))
        return
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        if "${" in text:  # pip fills it in
            return
        raise PwflowError(f"this is not a requirement: {str(error).splitlines()[0]}", place) from None
    if not constrains or canonicalize_name(requirement.name) in spec.packages:
        _note_package(spec, requirement.name, _lowest_version(requirement.specifier))


def _note_package(spec: Spec, name: str, version: str | None) -> None:
    name = canonicalize_name(name)
    spec.packages[name] = version or spec.packages.get(name)


def _lowest_version(specifiers: SpecifierSet) -> str | None:
    bounds = []
    for specifier in specifiers:
        if specifier.operator in ("==", "===", "~=", ">=", ">"):
            with suppress(InvalidVersion):
                bounds.append(Version(specifier.version.removesuffix(".*")))
    return str(max(bounds)) if bounds else None


# conda's files


_CONDA_PACKAGE = re.compile(r"(?:\S+::)?([\w.-]+)(?:(?:\s*[=>~]=?|\s)\s*([0-9][\w!+]*(?:\.\w+)*))?")
_CONDA_URL = re.compile(r".*/([^/]+)-([^/-]+)-[^/-]+\.(?:conda|tar\.bz2)(?:#.*)?")
_CONDA_KEYS = ("name", "prefix", "channels", "dependencies", "variables", "platforms", "category")


def _read_environment(path: str) -> Spec:
    spec, document = Spec(path, "conda"), load_yaml(path)
    spec.start = os.path.dirname(spec.file)  # conda runs pip there
    fields = document.fields(_CONDA_KEYS, "key")
    dependencies = fields.get("dependencies", document)
    if not isinstance(dependencies.value, list):
        raise dependencies.error("a conda environment needs 'dependencies:', with a list of packages under it")
    for node in dependencies.value:
        if isinstance(node.value, dict):
            for line in _pip_lines(node):
                _add_line(spec, line.text("a requirement"), line.place)
        elif found := _CONDA_PACKAGE.match(node.text("a package")):
            _note_package(spec, found[1], found[2])
    if "variables" in fields and not fields["variables"].is_null:
        if not isinstance(variables := fields["variables"].value, dict):
            raise fields["variables"].error("variables: expected 'NAME: value' pairs")
        for name, node in variables.items():
            if not (name.isidentifier() and name.isascii()):
                raise node.error(f"{name!r} cannot be the name of a variable")
            spec.variables[name] = node.text(name)
    kept = {key: fields[key].plain() for key in ("channels", "dependencies") if key in fields}
    text = json.dumps({key: value for key, value in kept.items() if value}, indent=1, ensure_ascii=False)
    spec.file = os.path.splitext(spec.file)[0] + ".yml"
    spec.add_text(spec.file, text, f"{text}{spec.variables}")
    return spec


def _pip_lines(entry: Node) -> list[Node]:
    node = entry.fields(("pip",), "kind of package")["pip"] if entry.value else entry
    if not (isinstance(node.value, list) or node.is_null):
        raise node.error("pip: expected a list of requirements under it")
    return node.value if isinstance(node.value, list) else []


def _read_package_list(path: str) -> Spec:
    """Reads what `conda list --explicit` prints."""
    spec = Spec(path, "conda-list")
    lines = [line for line in map(str.strip, read_text(path).split("\n")) if line and not line.startswith("#")]
    if not path.endswith(".txt"):
        spec.file += ".txt"
    spec.add_text(spec.file, "\n".join([*lines, ""]), "\n".join(lines))
    for found in filter(None, map(_CONDA_URL.fullmatch, lines)):
        _note_package(spec, found[1], found[2])
    return spec


def _read_conda_lock(path: str) -> Spec:
    """Turns it into lists of URLs for each platform, which any conda and pip can install."""
    spec, packages = (
        Spec(path, "conda-lock"),
        load_yaml(path).fields(("version", "metadata", "package"), "key")["package"],
    )
    spec.start = os.path.dirname(spec.file)
    lists: dict[str, dict[str, tuple[str, list[str]]]] = {}
    for node in packages.value if isinstance(packages.value, list) else [packages]:
        try:
            entry: Any = node.plain()
            name, url, sums = entry["name"], entry["url"], entry.get("hash") or {}
            if entry["manager"] == "conda":
                file, line = entry["platform"] + ".txt", url + (f"#{sums['md5']}" if sums.get("md5") else "")
            else:
                is_summed = sums.get("sha256") and not url.startswith("git+")
                file, line = (
                    entry["platform"] + ".pip",
                    f"{name} @ {url}" + (f"#sha256={sums['sha256']}" if is_summed else ""),
                )
            if entry.get("category", "main") in ("main", "dev"):  # as `conda-lock install` does
                lists.setdefault(os.path.basename(file), {})[name] = line, list(entry.get("dependencies") or ())
                _note_package(spec, name, str(entry["version"]))
        except (LookupError, TypeError, AttributeError):
            raise node.error("a package of conda-lock needs a name, version, manager, platform and url") from None
    for file, listed in sorted(lists.items()):
        text = "\n".join(["@EXPLICIT"] * file.endswith(".txt") + [*_in_install_order(listed, sorted(listed)), ""])
        spec.add_text(os.path.join(spec.start, file), text, file + text)
    return spec


def _in_install_order(left: dict[str, tuple[str, list[str]]], names: list[str]) -> Iterator[str]:
    """Takes these packages out of `left`, and yields the line of each after those of its dependencies."""
    for name in names:
        if name in left:
            line, dependencies = left.pop(name)
            yield from _in_install_order(left, dependencies)
            yield line


# pixi's files


_PIXI_TASKS = re.compile(r"(?ms)^\[(?:[\w.-]+\.)?tasks[].].*?(?=^\[|\Z)")
_PIXI_LOCAL = re.compile(r"""(?m)^[\w.'"-]+ *= *\{[^}\n]*\bpath *= *["']([^"']+)["'].*""")
_PIXI_SCRIPTS = re.compile(r"(?m)^scripts *= *\[([^\]]*)")
_PIXI_PACKAGE = re.compile(r"""(?m)^["']?([\w.-]+)["']? *= *(?:\{ *version *= *)?["'](?:[=>~]*([0-9][\w.]*\w|\d))?""")


def _read_pixi(path: str, place: Place | None) -> Spec:
    lock = os.path.join(os.path.dirname(path), "pixi.lock")
    spec = Spec(path, "pixi.lock" if os.path.isfile(lock) else "pixi")
    spec.start = spec.variables["PIXI_PROJECT_ROOT"] = os.path.dirname(spec.file)
    text = read_text(path)
    named = [name for names in _PIXI_SCRIPTS.findall(text) for name in re.findall(r"""["']([^"']+)["']""", names)]
    for local in _PIXI_LOCAL.finditer(text):
        if os.path.normpath(local[1]) == ".":  # as under uv, the project itself is not installed
            text = text.replace(local[0], "")
        elif re.search(r"editable *= *true", local[0]):
            raise PwflowError(f"software: {local[1]} is editable in {path}, so it would change under a build", place)
        else:
            named.append(local[1])
    for name in named:
        if os.path.normpath(name).startswith(("..", "/")):
            raise PwflowError(f"software: {path} names {name}, which is not in its folder", place)
        spec.add_package(name, place)
    lines = [line.strip() for line in _PIXI_TASKS.sub("", text).split("\n")]
    spec.add_text(path, text, "\n".join(line for line in lines if line[:1] not in "#"))
    for table in re.findall(r"(?ms)^\[[\w.-]*dependencies\](.*?)(?=^\[|\Z)", text):
        for name, version in _PIXI_PACKAGE.findall(table):
            _note_package(spec, name, version)
    if spec.kind == "pixi.lock":
        spec.add_text(lock, locked := read_text(lock), locked)
    return spec


# Lock files, as their tools write them


_PACKAGE_START = re.compile(r"(?m)^(?=\[\[packages?\]\])")
_NAME_AND_VERSION = re.compile(r"""\S+\s+name *= *["']([^"']+)["'](?:\s+version *= *["']([^"']+)["'])?""")
_LOCAL_FILE = re.compile(r'\bpath *= *"([^"]+\.(?:whl|tar\.gz|zip))"')
_LOCAL_FOLDER = re.compile(
    r"(?m)^(?:source *= *\{ *(?:directory|editable)|(?:directory *= *\{|\[packages\.directory\])[^}\[]*?\bpath)"
    r' *= *"([^"]+)"'
)
_WORKSPACE_MEMBERS = re.compile(r"(?m)^members *= *\[([^\]]*)")


def _read_lock(path: str, kind: str, place: Place | None) -> Spec:
    spec = Spec(path, kind)
    spec.start = os.path.dirname(spec.file)
    head, *packages = _PACKAGE_START.split(read_text(path))
    members = re.findall(r'"([^"]+)"', "".join(_WORKSPACE_MEMBERS.findall(head)))
    text, local = head, []
    for package in packages:
        pinned, folder = _NAME_AND_VERSION.match(package), _LOCAL_FOLDER.search(package)
        is_the_project = folder and (os.path.normpath(folder[1]) == "." or (pinned and pinned[1] in members))
        if pinned and pinned[2]:
            _note_package(spec, pinned[1], pinned[2])
        if folder and not is_the_project:
            local.append(folder[1])
        local += _LOCAL_FILE.findall(package)
        if kind == "uv.lock":  # for uv.lock, uv's own flags leave out the project and turn off editing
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
