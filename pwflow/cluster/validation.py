"""Checks what workers send, so that no later code has to distrust it. Every check raises ProtocolError.

`check` holds a message to its declaration in `remote/wire/messages.py`. `check_against` holds a result to what is
possible, and to the RunTask that it answers.
"""

from __future__ import annotations

import os
import re
from functools import cache, lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pwflow.remote.files.stamps import same_time
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.state import FOLDER

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, Hello, OutputPolicy, RunTask

_Shape = dict[type, Any]
"""The types that a JSON value may have, each with what else must hold: None for nothing, a frozenset of the allowed
values, a number's bound, a tuple of the types in a list of fixed length, or the _Shape of a list's or dict's items."""

_LARGEST = 1e30
_MOST_FORMS = 64
_MOST_CORES = 1 << 20
_MOST_GPUS = 1024
_LONGEST_PATH = 4096
_LONGEST_TEXT = 20_000
_LONGEST_EVIDENCE = 200
_LONGEST_PUBLISHING = 60 * 10**9
_USUAL_FIELDS = frozenset(("op", "id", "cause", "seconds", "usage", "stamps", "evidence"))
_is_digest = re.compile("[0-9a-f]{0,64}").fullmatch


def check(message: Any) -> None:
    """Once this returns, a decoded message is a FromWorker."""
    op = message["op"]
    for key, rule in _rules_for(op, *message, *map(type, message.values())):
        pending = [(message[key], rule)]
        for value, rule in pending:
            if (kind := type(rule)) is dict:
                for item in value if type(value) is list else value.values():
                    if (inner := rule.get(type(item), False)) is not None:
                        pending.append((item, inner))
            elif not (
                (kind is tuple and tuple(map(type, value)) == rule)
                or (kind is frozenset and value in rule)
                or (kind is float and -rule < value < rule)
            ):
                raise ProtocolError(f"a bad {key[:40]!r} in a message {op!r}")
    if op == "returned" and len(set(message["ids"])) != len(message["ids"]):
        raise ProtocolError("the same attempt back twice")
    if op == "digested" and not _is_digest(message["digest"]):
        raise ProtocolError("a bad digest")
    if op == "hello" and not _is_possible(message):
        raise ProtocolError("a greeting with impossible resources")


@lru_cache(_MOST_FORMS)
def _rules_for(op: str, *form: Any) -> list[tuple[str, Any]]:
    """Checks a message's keys and the types of its values, which `form` lists in turn. Returns what else must hold."""
    types = dict(zip(form, form[len(form) // 2 :], strict=False))
    required, shapes = declared_fields().get(op, (None, {}))
    if required is None or not types.keys() >= required:
        raise ProtocolError(f"an unknown or incomplete message: {op[:40]!r}")
    rules = [(key, shapes.get(key, {}).get(kind, False)) for key, kind in types.items()]
    if bad := [key for key, rule in rules if rule is False]:
        raise ProtocolError(f"a bad {bad[0][:40]!r} in a message {op!r}")
    return [(key, rule) for key, rule in rules if rule is not None]


class _NotRequired:
    """Stands for `typing.NotRequired`, which Python 3.10 lacks."""

    def __class_getitem__(cls, hint: Any) -> Any:
        return Annotated[hint, cls]


@cache
def declared_fields() -> dict[str, tuple[set[str], dict[str, _Shape]]]:
    """For each op, its required fields and the shape of every field. The first call takes some milliseconds."""
    from pwflow.remote.wire.messages import FromWorker

    found = {}
    for declaration in get_args(FromWorker):
        hints = get_type_hints(declaration, localns={"NotRequired": _NotRequired}, include_extras=True)
        required = {key for key in declaration.__required_keys__ if get_origin(hints[key]) is not Annotated}
        for op in get_args(hints["op"]):
            found[op] = required, {key: _shape_of(str if key == "op" else hint) for key, hint in hints.items()}
    return found


def _shape_of(hint: Any) -> _Shape:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _shape_of(parts[0])
    if origin in (Union, UnionType):
        return {kind: rule for part in parts for kind, rule in _shape_of(part).items()}
    if origin is Literal:
        return {type(parts[0]): frozenset(parts)}
    if origin is tuple:
        return {list: parts}
    if origin in (list, dict):
        return {origin: _shape_of(parts[-1])}
    if hint is float:
        return {int: _LARGEST, float: _LARGEST}
    assert hint in (str, int, bool, type(None)), f"a worker's message cannot be checked for {hint}"
    return {hint: None}


def check_against(task: RunTask, result: AttemptResult) -> None:
    """For a result that has passed `check`. It also cuts long texts, and takes out claims that cannot be true."""
    policy, succeeded = task["outputs"], result["cause"] == "ok"
    stamps = made = result.get("stamps", [])
    if "side" in result or "watched" in result:
        watched = [(*stamp, "") for stamp in result.get("watched", {}).values() if stamp]
        stamps = [*made, *result.get("side", {}).values(), *watched]
    is_bad = result["seconds"] < 0
    for size, mtime, content, link in stamps:
        is_bad |= not (0 <= size < _LARGEST and abs(mtime) < _LARGEST and _is_digest(content))
        is_bad |= link != "" and not _is_path(link)
    if is_bad:
        raise ProtocolError("a bad result")
    if "usage" in result and not (min(result["usage"]) >= -1 and max(result["usage"]) < _LARGEST):
        raise ProtocolError("impossible figures of usage")
    if succeeded and len(made) != len(policy["paths"]):
        raise ProtocolError("a result with the wrong number of outputs")
    if succeeded and (evidence := result.get("evidence")) is not None:
        if len(evidence) != len(made) or (evidence and max(map(len, evidence)) > _LONGEST_EVIDENCE):
            raise ProtocolError("a result with bad evidence of its outputs")
    if result["cause"] == "late" and "may_defer" not in task["slot"]:
        raise ProtocolError("a task back that it had to wait for")
    if _USUAL_FIELDS.issuperset(result):
        return
    if "advanced" in result and "checkpoint" not in policy:
        del result["advanced"]  # it would earn free attempts without end
    for key in ("tail", "detail"):
        if key in result and len(result[key]) > _LONGEST_TEXT:
            result[key] = "..." + result[key][-_LONGEST_TEXT:]
    if "opened" in result or "wrote" in result or "variables" in result or "commands" in result:
        _check_accesses(result)
    if "outside" in result and not all(path[:1] == "/" and _is_path(path) for path in result["outside"]):
        raise ProtocolError("an impossible path")
    if "digests" in result and not all(
        len(found) == len(made) and all(map(_is_digest, found))
        for found in (result["digests"], result.get("modes", ()))
    ):
        raise ProtocolError("a result with bad digests of its outputs")
    for path in result.get("beside", ()):
        if not (
            _lies_in({os.path.dirname(output.rstrip("/")) for output in policy["paths"]}, path) or _is_inside(path)
        ):
            raise ProtocolError(f"a file that is not beside the task's outputs: {path[:80]!r}")
    if "side" in result or "kept" in result:
        _check_other_files(policy, result, is_staged=bool(task.get("staging")))


def _check_accesses(result: AttemptResult) -> None:
    """Checks what a Python action is said to have used. The limit on a message's size bounds these lists."""
    for path in (*result.get("opened", ()), *result.get("wrote", ())):
        if not _is_inside(path):
            raise ProtocolError(f"a path that is not in the project: {path[:80]!r}")
    if not all(map(_is_path, result.get("variables", ()))):
        raise ProtocolError("an impossible name of a variable")
    for command in result.get("commands", ()):
        if not _is_encodable("".join(command)):
            raise ProtocolError("an impossible command")


def _check_other_files(policy: OutputPolicy, result: AttemptResult, is_staged: bool) -> None:
    """Side files are the only paths that a worker can add to the records, and `--clean` and `temp` delete those."""
    side, outputs = result.get("side", {}), policy["paths"]
    if side and "private" not in policy:
        raise ProtocolError("side files for a task that is not atomic")
    folders = {os.path.dirname(path.rstrip("/")) for path in outputs}
    for path in (*side, *result.get("kept", ())):
        if not _lies_in(folders, path):
            raise ProtocolError(f"a file that is not beside the task's outputs: {path[:80]!r}")
    # A staged side file has yet to come, and whatever has its name here will be set aside.
    ours = (
        [path for path in side if not os.path.basename(path).startswith(FOLDER)]
        if is_staged
        else policy.get("ours", ())
    )
    result["side"] = {path: made for path, made in side.items() if path in ours or _may_be_new(path, outputs[0])}


def _is_inside(path: str) -> bool:
    return _is_path(path) and path == os.path.normpath(path) and path.partition("/")[0] not in ("", ".", "..")


def _lies_in(folders: set[str], path: str) -> bool:
    folder, name = os.path.split(path)
    return _is_path(path) and folder in folders and name not in ("", ".", "..") and os.path.join(folder, name) == path


def _may_be_new(path: str, output: str) -> bool:
    """Whether this run may have published the file, which sets its ctime. The run began when its log was made."""
    if os.path.basename(path).startswith(FOLDER):
        return False
    try:
        changed, began = os.lstat(path).st_ctime_ns, os.stat(os.path.join(FOLDER, "runs")).st_mtime_ns
        published = os.lstat(output.rstrip("/")).st_ctime_ns
    except OSError:
        return True  # not yet visible here
    if published < began and not same_time(published, began):  # each host stamps files by its own clock here
        began = published - _LONGEST_PUBLISHING
    return changed >= began or same_time(changed, began)


def _is_path(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and _is_encodable(text)


def _is_encodable(text: str) -> bool:
    # Of the surrogates, only those that stand for a byte can be in a file's name or an argument.
    return not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)


def _is_possible(hello: Hello) -> bool:
    words = [hello["python"], *hello["gpus"]]
    return (
        0 < hello["cores"] < _MOST_CORES
        and 0 <= hello["mem"] < _LARGEST
        and len(hello["gpus"]) <= _MOST_GPUS
        and len(set(hello["gpus"])) == len(hello["gpus"])
        and all(len(word) < 200 and word.isprintable() for word in words)
        and _is_path(hello["workdir"])
        and _is_path(hello.get("scratch", ""))
    )
