"""Sizes and durations as people write them. Bad text raises ValueError with the cause."""

from __future__ import annotations

import re
from typing import TypeGuard

_SIZE_LETTERS = "BKMGTP"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"


def parse_size(value: object) -> int:
    """Bytes in `8G`, `1.5 GiB`, `512mb` or a plain number of bytes. Units are powers of 1024."""
    size = value
    if isinstance(value, str) and (found := re.fullmatch(_NUMBER + r"\s*(?:([KMGTP])I?)?B?", value.strip().upper())):
        size = float(found[1]) * 1024 ** _SIZE_LETTERS.index(found[2] or "B")
    if _is_amount(size):
        return int(size)
    raise ValueError(f"{value!r} is not a size; write it like '512M' or '8G'")


def parse_duration(value: object) -> float:
    """Seconds in `90`, `10m`, `1h30m`, `2d` or `1:30:00`."""
    seconds = value
    if isinstance(value, str):
        text = value.lower().replace(" ", "")
        part = _NUMBER + "(ms|sec|min|s|m|h|d)"
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
            seconds = float(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
        elif re.fullmatch(f"(?:{part})+", text):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    if _is_amount(seconds):
        return float(seconds)
    raise ValueError(f"{value!r} is not a duration; write it like '90s', '10m' or '1h30m'")


def _is_amount(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e24


def show_size(size: float) -> str:
    for letter in _SIZE_LETTERS:
        if size < 1024 or letter == _SIZE_LETTERS[-1]:
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + letter


def show_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g}s" if seconds >= 0.01 else "0s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m" if minutes else f"{hours}h"
    if minutes:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    return f"{rest}s"


def count(number: int, noun: str) -> str:
    """Writes a number with its noun, as in `1 task` or `2,000 tasks`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
