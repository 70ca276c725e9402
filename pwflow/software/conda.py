"""Reads conda's `environment.yml`, and its lists of packages."""

from __future__ import annotations

import json
import os
import re

from pwflow.software.requirements import add_line, note_package
from pwflow.software.spec import Spec
from pwflow.yamlfile import Node, load_yaml, read_text

_MATCH = re.compile(r"(?:\S+::)?([\w.-]+)(?:(?:\s*[=>~]=?|\s)\s*([0-9][\w!+]*(?:\.\w+)*))?")
_PACKAGE_URL = re.compile(r".*/([^/]+)-([^/-]+)-[^/-]+\.(?:conda|tar\.bz2)(?:#.*)?")
_KEYS = ("name", "prefix", "channels", "dependencies", "variables", "platforms", "category")


def read_environment(path: str) -> Spec:
    spec, document = Spec(path, "conda"), load_yaml(path)
    spec.start = os.path.dirname(spec.file)  # conda runs pip there
    fields = document.fields(_KEYS, "key")
    dependencies = fields.get("dependencies", document)
    if not isinstance(dependencies.value, list):
        raise dependencies.error("a conda environment needs 'dependencies:', with a list of packages under it")
    for node in dependencies.value:
        if isinstance(node.value, dict):
            for line in _items(node.fields(("pip",), "kind of package")["pip"] if node.value else node):
                add_line(spec, line.text("a requirement"), line.place)
        elif found := _MATCH.match(node.text("a package")):
            note_package(spec, found[1], found[2])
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


def _items(node: Node) -> list[Node]:
    if not (isinstance(node.value, list) or node.is_null):
        raise node.error("pip: expected a list of requirements under it")
    return node.value if isinstance(node.value, list) else []


def read_package_list(path: str) -> Spec:
    """What `conda list --explicit` prints."""
    spec = Spec(path, "conda-list")
    lines = [line for line in map(str.strip, read_text(path).split("\n")) if line and not line.startswith("#")]
    spec.file += ".txt" * (not path.endswith(".txt"))
    spec.add_text(spec.file, "\n".join([*lines, ""]), "\n".join(lines))
    for found in filter(None, map(_PACKAGE_URL.fullmatch, lines)):
        note_package(spec, found[1], found[2])
    return spec
