"""Reads pip's requirements as far as the master has to: which files they bring in, and which packages they name."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pwflow.errors import Place, PwflowError
from pwflow.software.spec import Spec
from pwflow.yamlfile import read_text

_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links))[\s=]*(.*)")
_LOCAL_URL = re.compile(r"(?:[^@/]+@\s*(?=[./]|file:)|(?=file://))(?:file:(?://)?)?([^#]+).*")
"""As in `name @ file:///path`, which is what `pip freeze` writes."""
_PACKAGE_FILES = (".whl", ".tar.gz", ".zip", ".tar.bz2")


def add_requirements(spec: Spec, path: str, constrains: bool = False, within: tuple[str, ...] = ()) -> None:
    text = read_text(path)
    lines = list(_logical_lines(text))
    spec.add_text(path, text, "\n".join(" ".join(line.split()) for _, line in lines))
    for number, line in lines:
        add_line(spec, line, (path, number), constrains, (*within, os.path.realpath(path)))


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


def add_line(spec: Spec, line: str, place: Place, constrains: bool = False, within: tuple[str, ...] = ()) -> None:
    spec.filled_in.update(re.findall(r"\$\{([A-Z0-9_]+)\}", re.sub(r"\S*://\S*?(?=@[^/@]*$|\s|$)", "", line)))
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
    if letter == "f":  # it is an index, and no more a part of the key than any other
        folder = path if os.path.exists(path) else spec.from_start(value)
        if not os.path.isabs(value):
            spec.links[os.path.abspath(folder)] = folder
    elif os.path.realpath(path) in within:
        raise PwflowError(f"{value} includes itself", place)
    elif not os.path.isfile(path):
        raise PwflowError(f"there is no file {path}", place)
    else:
        add_requirements(spec, path, constrains or letter == "c", within)


def _add_package(spec: Spec, text: str, place: Place, constrains: bool) -> None:
    path = re.sub(r"\[.*\]$", "", text.partition(";")[0].strip())
    if (url := _LOCAL_URL.fullmatch(path)) and os.path.exists(spec.from_start(local := unquote(url[1]))):
        spec.add_package(local, place)
    if "://" in path and not re.match(r"[\w.\[\],-]+\s*@", path):
        return
    if path.startswith(".") or ("@" not in path and ("/" in path or path.endswith(_PACKAGE_FILES))):
        spec.add_package(path, place)
        try:
            name, version, *_ = parse_wheel_filename(os.path.basename(path))
        except (InvalidWheelFilename, InvalidVersion):
            return
        note_package(spec, name, str(version))
        return
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        if "${" in text:  # pip fills it in
            return
        raise PwflowError(f"this is not a requirement: {str(error).splitlines()[0]}", place) from None
    if not constrains or canonicalize_name(requirement.name) in spec.packages:
        note_package(spec, requirement.name, lowest_version(requirement.specifier))


def note_package(spec: Spec, name: str, version: str | None) -> None:
    name = canonicalize_name(name)
    spec.packages[name] = version or spec.packages.get(name)


def lowest_version(specifiers: SpecifierSet) -> str | None:
    bounds = []
    for specifier in specifiers:
        if specifier.operator in ("==", "===", "~=", ">=", ">"):
            try:
                bounds.append(Version(specifier.version.removesuffix(".*")))
            except InvalidVersion:
                pass
    return str(max(bounds)) if bounds else None
