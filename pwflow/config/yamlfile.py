"""Reads YAML and text files as people save them, within fixed limits.

Every value keeps its line, and every scalar stays text: `010`, `1e3` and `no` mean what the reader of that key decides.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pwflow.errors import Place, PwflowError, suggest
from pwflow.remote.files.caching import refresh_name

MAX_BYTES = 8 << 20
MAX_ALIAS_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUE = 32_768

_TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH} levels"
_VALUE_BYTES = 16  # each value counts for this much besides its text, so that aliases of empty values count too
_QUOTED = r"""(?<![^\s\[{,:])(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


class Node(NamedTuple):
    """A value and its place. In a mapping, a value has the place of its key."""

    value: str | list[Node] | dict[str, Node]
    place: Place
    is_null: bool = False
    is_quoted: bool = False

    def error(self, message: str) -> PwflowError:
        return PwflowError(message, self.place)

    def text(self, what: str) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{what} must be a single value, not a list or a mapping")
        if len(self.value) > MAX_VALUE:
            raise self.error(f"{what} is longer than the limit of {MAX_VALUE:,} characters")
        return self.value

    def fields(self, known: Collection[str], what: str) -> dict[str, Node]:
        """This mapping, with each key in its usual spelling. `what` is the noun that messages use for a key."""
        if self.is_null:
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"expected 'key: value' pairs here, each a {what}")
        found: dict[str, Node] = {}
        for written, node in self.value.items():
            key = usual_key(written)
            if key not in known:
                hint = suggest(key[:80], known) or f" (known: {', '.join(known)})"
                raise node.error(f"unknown {what} {written[:80]!r}{hint}")
            if key in found:
                raise _twice(written, found[key], node)
            found[key] = node
        return found

    def plain(self) -> object:
        """The value as lists, dicts, strings and None."""
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return None if self.is_null else self.text("this value")

    def typed(self) -> object:
        """The value for another program's schema, with numbers and booleans as YAML has them and no empty key."""
        if isinstance(self.value, list):
            return [item.typed() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.typed() for key, item in self.value.items() if not item.is_null}
        if self.is_quoted or not re.fullmatch(r"(?i)true|false|-?[0-9]{1,18}(\.[0-9]+)?", self.value):
            return self.plain()
        import yaml

        return yaml.safe_load(self.value.lower())


def usual_key(written: str) -> str:
    return re.sub("[- ]", "_", written.strip().lower())


def known_keys(mapping: Mapping[Any, object], known: Collection[str]) -> dict[str, object]:
    """As `Node.fields`, for a mapping that may also come from a program. Raises ValueError."""
    given = {usual_key(str(key)): value for key, value in mapping.items()}
    for key in given:
        if key not in known:
            raise ValueError(f"there is no key '{key}'{suggest(key, known)}; the keys are {', '.join(known)}")
    return given


def load_yaml(path: str) -> Node:
    return parse_yaml(read_text(path), path)


def read_bytes(path: str, limit: int) -> bytes:
    """The content of a file that the user has written. Raises OSError, or PwflowError if it is over the limit."""
    refresh_name(path)
    with open(path, "rb") as file:
        # `read` first reserves all that it is asked for, which a tight `ulimit -v` would refuse.
        data = file.read(-1 if 0 < os.fstat(file.fileno()).st_size <= limit else limit + 1)
    if len(data) > limit:
        raise PwflowError(f"this file is larger than the limit of {limit >> 20} MiB", (path, 0))
    return data


def read_text(path: str) -> str:
    """The file's text with plain line ends and spaces. Undecodable bytes become U+FFFD, which a comment may hold."""
    try:
        data = read_bytes(path, MAX_BYTES)
    except OSError as error:
        raise PwflowError(f"cannot read this file: {error.strerror}", (path, 0)) from None
    # JSON and YAML tell UTF-8, UTF-16 and UTF-32 apart by the same rule.
    text = data.decode(json.detect_encoding(data), "replace").removesuffix("\x1a")
    text = _as_spaces("\xa0\u202f\u3000", re.sub("[\ufeff\u200b]", "", text).replace("\f", " "))
    text = re.sub("\r{0,2}\n|[\r\x85\u2028\u2029]", "\n", text)
    if control := re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise PwflowError(f"this is not a text file: it holds the control character {control[0]!r}", (path, line))
    return text


def _as_spaces(blanks: str, text: str) -> str:
    """Between quotes, or between letters of other scripts as in a Japanese name, such a blank is part of a value."""
    if not any(blank in text for blank in blanks):
        return text
    kept = rf"{_QUOTED}|(?<=[^\W\0-\x7f])\u3000(?=[^\W\0-\x7f])"
    return re.sub(f"({kept})|[{blanks}]", lambda found: found[1] or " ", text)


def parse_yaml(text: str, path: str) -> Node:
    import yaml

    if "\t" in text:
        text = _without_tabs(text, path)
    try:
        return _NodeBuilder(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)), path).document()
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed at the end of the file; the line where it opened is more useful.
        mark = error.problem_mark
        if error.context_mark and (not mark or not text[mark.index :].strip()):
            mark = error.context_mark
        lines = text.rstrip().split("\n")
        line = min(mark.line if mark else 0, len(lines) - 1)
        # Some versions of libyaml look ahead, and reach a limit of their own first.
        message = _TOO_DEEP if "nesting depth" in str(error.problem) else f"this is not valid YAML: {error.problem}"
        if "flow" in (error.context or "") and re.search(r"\w\[", lines[line]):
            message += "; inside [...] or {...}, put quotes round a name that has a range"
        raise PwflowError(message, (path, line + 1)) from None
    except (yaml.YAMLError, ValueError) as error:
        raise PwflowError(f"this is not valid YAML: {error}", (path, 0)) from None


def _without_tabs(text: str, path: str) -> str:
    """YAML forbids tabs as indentation. Here a tab is as wide as `- `, and a line is refused if the width matters."""
    indent_above = line_above = ""
    for number, line in enumerate(text.split("\n"), 1):
        content = line.lstrip(" \t")
        if content and content[0] != "#":
            indent = line.removesuffix(content)
            is_mixed = not (indent.startswith(indent_above) or indent_above.startswith(indent))
            # One tab below `- key:` could start that key's value, or the next key.
            is_below_key = indent == indent_above + "\t" and re.fullmatch(r"- [^#]*:\s*(#.*)?", line_above)
            if is_mixed or (is_below_key and content[0] != "-"):
                raise PwflowError("the meaning depends on how wide a tab is; indent with spaces only", (path, number))
            indent_above, line_above = indent, content
    return _as_spaces("\t", re.sub(r"(?m)^[ \t-]+", lambda found: found[0].expandtabs(2), text))


def _twice(key: str, first: Node, second: Node) -> PwflowError:
    return second.error(f"{key[:80]!r} is given twice, here and on line {first.place[1]}")


class _NodeBuilder:
    """Turns the parser's events into nodes, so that a limit stops the reading at the moment it is passed."""

    def __init__(self, events: Iterator[Any], path: str) -> None:
        self.events = ((type(event).__name__.removesuffix("Event"), event) for event in events)
        self.path = path
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its size and its height
        self.size = self.aliased = self.deepest = 0

    def document(self) -> Node:
        nodes = [self.node(*next(self.events), 0) for kind, _ in self.events if kind == "DocumentStart"]
        nodes = [node for node in nodes if not node.is_null]
        if len(nodes) > 1:
            raise nodes[1].error("a second YAML document starts here; remove the '---' before it")
        return nodes[0] if nodes else Node("", (self.path, 0), True)

    def node(self, kind: str, event: Any, depth: int) -> Node:
        place = (self.path, event.start_mark.line + 1)
        if kind == "Alias":
            return self.alias(event.anchor, place, depth)
        size_before, deepest_before = self.size, self.deepest
        self.deepest = 0
        self.grow(_VALUE_BYTES, depth, place)
        if kind == "Scalar":
            if "\ufffd" in event.value:
                raise PwflowError("this line is not UTF-8; save the file as UTF-8", place)
            if not event.style and event.value and {event.value[0], event.value[-1]} <= {*_CURLY_QUOTES}:
                raise PwflowError("this value is in typographic quotes; type straight ones", place)
            self.size += len(event.value)
            is_null = not event.style and event.value.lower() in ("", "~", "null")
            node = Node(event.value, place, is_null, bool(event.style))
        else:
            children = []
            while not (child := next(self.events))[0].endswith("End"):
                children.append(self.node(*child, depth + 1))
            node = Node(children if kind == "SequenceStart" else _mapping(children), place)
        if event.anchor:
            self.anchors[event.anchor] = node, self.size - size_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, place: Place, depth: int) -> Node:
        if name not in self.anchors:
            raise PwflowError(f"no finished anchor '&{name}' comes before '*{name}'; quote it if it is text", place)
        node, size, height = self.anchors[name]
        self.aliased += size
        if self.aliased > MAX_ALIAS_BYTES:
            raise PwflowError(f"aliases expand to more than the limit of {MAX_ALIAS_BYTES >> 20} MiB", place)
        self.grow(size, depth + height, place)
        return node._replace(place=place)

    def grow(self, size: int, depth: int, place: Place) -> None:
        if depth > MAX_DEPTH:
            raise PwflowError(_TOO_DEEP, place)
        self.size += size
        self.deepest = max(self.deepest, depth)


def _mapping(children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    for key_node, node in zip(children[::2], children[1::2], strict=True):
        key = key_node.text("a key")
        if key in own:
            raise _twice(key, own[key], key_node)
        own[key] = node._replace(place=key_node.place)
    if merge := own.pop("<<", None):
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise merge.error("'<<' takes a mapping or a list of mappings")
            own |= {key: node for key, node in source.value.items() if key not in own}
    return own
