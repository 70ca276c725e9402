"""`table`: the rows of a sample sheet, as a spreadsheet or a person saves it. Every value stays text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from pwflow.config.yamlfile import read_bytes
from pwflow.errors import PwflowError, suggest
from pwflow.remote.view import Values

_LARGEST = 256 << 20
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 1000
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # how .xlsx and .ods begin, and .xls
_TOTAL = r"(?i) *(?:total|sum):? [-+.,\d ]*"
_BLANK = " \t\r\n\x1a\xa0\u200b\u202f\ufeff"


class _Header(NamedTuple):
    keys_found: int
    width: int
    """The number of cells that are filled. A title has fewer than the header below it."""
    separator: str
    line: int
    names: list[str]


def read_table(path: str, key: str | Sequence[str] | None) -> Any:
    keys = [key] if isinstance(key, str) else list(key or ())
    text = _read(path)
    header = _find_header(text, path, keys)
    rows = list(_records(text, path, header))
    if rows and re.fullmatch(_TOTAL, " ".join(dict.values(rows[-1][1]))):
        raise PwflowError("this row looks like a total; remove it, or move it up if it is data", (path, rows[-1][0]))
    if not keys:
        return [row for _, row in rows]
    lines: dict[Any, int] = {}
    by_key = {}
    for line, row in rows:
        if empty := next((name for name in keys if not row[name]), None):
            raise PwflowError(f"this row has no {empty}", (path, line))
        value = row[key] if isinstance(key, str) else tuple(row[name] for name in keys)
        if lines.setdefault(value, line) != line:
            message = f"the {' and '.join(keys)} {value!r} is repeated, on lines {lines[value]} and {line}"
            raise PwflowError(message, (path, line))
        by_key[value] = row
    return by_key


def _read(path: str) -> str:
    try:
        data = read_bytes(path, _LARGEST)
    except OSError as error:
        raise PwflowError(f"cannot read the table {path}: {error.strerror}") from None
    if data.startswith(_WORKBOOKS):
        raise PwflowError("this is a workbook; save the sheet as CSV", (path, 0))
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PwflowError('this line is not UTF-8 text; save the sheet as "CSV UTF-8"', (path, line)) from None
    if "\0" in text:
        raise PwflowError("this is not a text file; save the sheet as CSV", (path, 0))
    return text


def _rows(text: str, path: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip(_BLANK) for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise PwflowError(f"the quotes in this row do not pair up, or a cell is huge ({error})", (path, line)) from None


def _find_header(text: str, path: str, keys: list[str]) -> _Header:
    """The header is the widest row that names the keys. With no keys, it is the first row of several cells."""
    found, comments = [], {}
    for separator in _SEPARATORS:
        with suppress(PwflowError):  # quotes make sense only with the right separator
            for line, cells in islice(_rows(text, path, separator), _MOST_TITLE_ROWS):
                names = cells if set(keys) <= set(cells) else [_as_key(cell, keys) for cell in cells]
                width, keys_found = sum(map(bool, names)), len(set(keys).intersection(names))
                width += len(names) == 2 and not names[0]  # pandas and R leave the column of row names unnamed
                if keys_found or not (cells[0].startswith("#") or "".join(cells).startswith("sep=")):
                    found.append(_Header(keys_found, width, separator, line, names))
                else:
                    comments[separator, line] = width
    if not found:
        next(_rows(text, path, ","), None)  # this raises if quotes are the cause
        raise PwflowError("this table is empty; its first row must name the columns", (path, 0))
    if keys:
        header = min(found, key=lambda row: (-row.keys_found, -row.width, row.line, -len(row.names)))
    else:
        header = min(found, key=lambda row: (row.width < 2, row.line, -row.width, -len(row.names)))
        if comments.get((header.separator, header.line - 1)) == header.width > 1:
            message = "this line may be the header or a comment; remove the # or the line, or name a column as key="
            raise PwflowError(message, (path, header.line - 1))
    if missing := next((name for name in keys if name not in header.names), None):
        known = ", ".join(filter(None, header.names))[:300]
        hint = suggest(missing, header.names) or f"; the columns are {known}"
        raise PwflowError(f"there is no column '{missing}'{hint}", (path, header.line))
    if twice := next((name for name in header.names if name and header.names.count(name) > 1), None):
        raise PwflowError(f"two columns are named '{twice}'", (path, header.line))
    return header


def _as_key(cell: str, keys: list[str]) -> str:
    """A key's column may be in other letter case, or start a header that is written as a comment: `#ID`."""
    return next((key for key in keys if key.casefold() == cell.lstrip("# ").casefold()), cell)


def _records(text: str, path: str, header: _Header) -> Iterator[tuple[int, Values]]:
    columns = {name: index for index, name in enumerate(header.names) if name}
    width, folded = max(columns.values()) + 1, list(map(str.casefold, header.names))
    first_lines: dict[bool, int] = {}  # of the rows that start with #, and of the others
    for line, cells in _rows(text, path, header.separator):
        has_hash = cells[0].startswith("#")
        if line <= header.line or (has_hash and (not any(cells[1:]) or cells[0].startswith(("# ", "##")))):
            continue
        first_lines.setdefault(has_hash, line)
        if len(first_lines) > 1:
            advice = "put a space after the # to leave it out, or put another column first"
            raise PwflowError(f"this row may be data or a comment; {advice}", (path, first_lines[True]))
        if list(map(str.casefold, cells)) == folded:
            raise PwflowError(f"this row repeats the header of line {header.line}", (path, line))
        if any(cells[width:]) or len(cells) < min(width, 2):
            advice = f"; put quotes round a value that holds {header.separator!r}" * (len(cells) > width)
            message = f"the header on line {header.line} has {width} columns, and this row has {len(cells)}{advice}"
            raise PwflowError(message, (path, line))
        cells += [""] * (width - len(cells))  # editors drop the separators at the end of a line
        yield line, Values({name: cells[index] for name, index in columns.items()})
