"""How a word names a named task: through the namespaces around it, and with arguments as in `name[1,2]`."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.workflow.declaring.declaration import Declaration


def full_name(word: str, scope: str, named: dict[str, Declaration]) -> str | None:
    """From the innermost namespace that has the task. None if the word names no task."""
    bare = word.partition("[")[0] if word[-1] == "]" else word
    while scope + bare not in named:
        if not scope:
            return None
        scope = "".join(scope[:-1].rpartition(":")[:2])
    return scope + word


def read_call(name: str, named: dict[str, Declaration]) -> tuple[Declaration, dict[str, str] | None]:
    """The declaration behind a full name, and the arguments that the name gives it."""
    bare, _, listed = name[:-1].partition("[") if name[-1] == "]" else (name, "", "")
    declaration = named[bare]
    names = declaration.properties.args
    values = [value.strip() for value in listed.split(",")] if listed else []
    if len(values) != len(names):
        usage = f"{bare}[{','.join(names)}]" if names else f"{bare}, with no arguments"
        raise PwflowError(f"'{name}' does not fit this task, which is called as {usage}", declaration.site.place)
    return declaration, dict(zip(names, values, strict=True)) or None
