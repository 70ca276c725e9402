"""Finds an impossible value in a run log. That is too slow for every read, so it serves to explain a failed one."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.store.runlog import Event

_LATEST = 1e11


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_amount(value: object, most: float = 1e24) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < most


def _all(is_fit: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(map(is_fit, value))


_CHECKS: dict[str, Callable[[object], bool]] = {
    "task host member label place reason text tail command action workdir outcome": _is_text,
    "id attempt cores mem cpu_us clock_us peak_mem read written input_bytes local_bytes output_bytes bytes": _is_amount,
    "time seconds": lambda value: _is_amount(value, _LATEST) or isinstance(value, dict),
    "targets arguments outputs hosts": _all(_is_text),
    "ids host_cores": _all(_is_amount),
    "run": lambda value: _is_text(value) or _all(_is_text)(value),
    "cause detail": lambda value: value is None or _is_text(value),
    "env": lambda value: isinstance(value, dict) and all(map(_is_text, value.values())),
    "up_to_date": lambda value: _is_amount(value) or _all(_is_amount)(value),
}
_BY_FIELD = {field: is_fit for fields, is_fit in _CHECKS.items() for field in fields.split()}


def impossible_field(event: Event) -> str | None:
    return next((field for field, value in event.items() if field in _BY_FIELD and not _BY_FIELD[field](value)), None)
