"""Keeps all tasks of a run to one version of each image and environment: the one that their records will stand for."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.errors import PwflowError
from pwflow.software.versions import Entries, Versions

_MOST_SHOWN = 3


class Consistency:
    def __init__(self, emit: Callable[..., object]) -> None:
        self._emit = emit
        self._expected: Entries = {}
        self._confirmed_by: dict[str, str] = {}

    def objection(self, key: str, name: str, version: str, host: str, planned: Entries) -> str:
        """Why this host may not use the version that it has, if it may not. `planned` is what the plan went by.

        A new version that no host contradicts is noted for the next run. This run cannot take it, since it may have
        found results of the old one up to date.
        """
        self._expected = planned | self._expected
        if key not in self._expected:
            self._compare_platforms(key, name, version, host)
        expected = self._expected.setdefault(key, {"now": version, "host": host})
        is_expected, witness = version == expected["now"], self._confirmed_by.get(key)
        if not witness:
            try:
                versions = Versions()
                if not is_expected:  # else, with no entry on disk yet, the new version would count as the first
                    versions.note(key, expected["now"], expected["host"])
                versions.note(key, version, host)
                versions.save()
            except PwflowError as error:
                return str(error)
        if is_expected:
            self._confirmed_by.setdefault(key, host)
            return ""
        changes = _changed_packages(expected["now"], version)
        if witness == host:
            return f"{name} has changed on {host} during this run{changes}; repeat the command"
        if witness:
            return f"{name} is not the same on {host} as on {witness}{changes}; give all hosts the same one"
        return (
            f"{name} on {host} is not what earlier results were made with on {expected['host']}{changes}; "
            "repeat the command to make them again with this one, or put the other back"
        )

    def _compare_platforms(self, key: str, name: str, version: str, host: str) -> None:
        """Another system or Python may not be able to have the same packages."""
        for other, entry in self._expected.items():
            if other.startswith(key.partition("-")[0]) and (changes := _changed_packages(entry["now"], version)):
                text = f"{name} has other versions on {host} than for the system or Python of {entry['host']}{changes}"
                self._emit("warning", text=text + "; pin them")
                return


def _changed_packages(before: str, after: str) -> str:
    old, new = (dict(pin.split("==", 1) for pin in text.split() if "==" in pin) for text in (before, after))
    changes = [f"{name} {new[name]} for {old[name]}" for name in old if new.get(name, old[name]) != old[name]]
    return f" ({', '.join(changes[:_MOST_SHOWN])})" if changes else ""
