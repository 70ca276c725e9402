"""Which version of each image and environment the project's results are made with.

A tag may come to name another image, and an unpinned requirement another release, while the workflow stays as it is.
So `.pwflow/versions.json` has an entry under each key, with the version that holds `now`, the `host` that had it, and
a digest of the `first`. Tasks depend only on versions that are not the first, so a record that is older than any entry
stays valid.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.remote.files.stamps import content_digest, digest, times_of
from pwflow.remote.machine import APPTAINERS, find_program
from pwflow.remote.software.engines import CONTENT_FORMAT, engines_for, file_of, source_for
from pwflow.remote.software.environments import versions_in
from pwflow.state import FOLDER
from pwflow.state.folder import cannot_write

if TYPE_CHECKING:
    from pwflow.state.events import Emit

_MOST_SHOWN = 3
_ENGINE_PATIENCE = 5
_PATH = os.path.join(FOLDER, "versions.json")
_FIELDS = ("first", "now", "host")
_NOT_AS_EARLIER = (
    "{} on {} is not what earlier results were made with on {}{}; "
    "repeat the command to make them again with this one, or put the other back"
)

Entries = dict[str, dict[str, str]]


class Versions:
    """The content of `versions.json`. Its methods raise PwflowError."""

    def __init__(self) -> None:
        self._entries = _read()
        self._unsaved: Entries = {}

    def of(self, asked_for: str) -> Entries:
        """Returns the entries of one image or environment, by its digest. There is one for each platform."""
        return {key: entry for key, entry in self._entries.items() if key.startswith(asked_for + "-")}

    def note(self, key: str, version: str, host: str) -> None:
        entry = self._entries.get(key)
        if not entry or entry["now"] != version:
            self._entries[key] = {"first": entry["first"] if entry else digest(version), "now": version, "host": host}
            self._unsaved[key] = self._entries[key]

    def other_content(self, asked_for: str, path: str) -> str:
        """Returns a digest of an image file, unless it is the first that was seen with the size and ends `asked_for`.

        The file is read only when its times have moved.
        """
        times, key = times_of(path) or (0, 0, 0), f"file {path}"
        known, _, content = self._entries.get(key, {}).get("now", "").rpartition(" ")
        if known != str(times) or not content:
            content = content_digest(path, times[0])
            self.note(key, f"{times} {content}", "localhost")
        self.note(key := f"content of {asked_for}", content, "localhost")
        return revision({key: self._entries[key]})

    def save(self) -> None:
        """The caller holds the folder's lock."""
        if not self._unsaved:
            return
        try:
            with open(_PATH + ".new", "w") as file:
                json.dump(_read() | self._unsaved, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            os.replace(_PATH + ".new", _PATH)
        except OSError as error:
            raise cannot_write(error) from None
        self._unsaved = {}


def _read() -> Entries:
    try:
        with open(_PATH, "rb") as file:
            return {key: {f: str(entry[f]) for f in _FIELDS} for key, entry in json.load(file).items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise PwflowError(f"cannot read this file: {error.strerror}", (_PATH, 0)) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        advice = "remove it to take the present images and environments for those of the existing results"
        raise PwflowError(f"this file is damaged; {advice}", (_PATH, 0)) from None


def revision(entries: Entries) -> str:
    """Returns the digest that tasks depend on. It is empty while each entry has its first version."""
    later = sorted((key, entry["now"]) for key, entry in entries.items() if digest(entry["now"]) != entry["first"])
    return digest(ascii(later)) if later else ""


class VersionCheck:
    """Keeps all tasks of a run to one version of each key: the version that their records will stand for."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._expected: Entries = {}
        self._confirmed_by: dict[str, str] = {}

    def pins_for(self, key: str, version: str, planned: Entries) -> str:
        """Returns the packages that other results were made with, on any platform, if these conflict with them."""
        self._expected = planned | self._expected
        return " ".join(entry["now"] for entry in self._conflicts(key, version).values())

    def _conflicts(self, key: str, version: str) -> Entries:
        """The entries of the same software in which one of these packages has another version."""
        same = key.partition("-")[0]
        return {k: e for k, e in self._expected.items() if k.startswith(same) and _changed_packages(e["now"], version)}

    def objection(self, key: str, name: str, version: str, host: str, planned: Entries, is_unlocked: bool) -> str:
        """Returns why a host may not use the version that it has, if it may not. `planned` is what the plan went by.

        A new version that no host contradicts is noted for the next run. This run cannot take it, since it may have
        found results of the old one up to date.
        """
        self._expected = planned | self._expected
        others = {other: entry for other, entry in self._conflicts(key, version).items() if other != key}
        if others and is_unlocked:
            return self._objection_across_platforms(key, name, version, host, others)
        if others and key not in self._expected:  # the user's lock file asks for this
            entry = next(iter(others.values()))
            text = f"{name} has other versions on {host} than for the system or Python of {entry['host']}"
            self._emit({"event": "warning", "text": text + _changed_packages(entry["now"], version)})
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
        return _NOT_AS_EARLIER.format(name, host, expected["host"], changes)

    def _objection_across_platforms(self, key: str, name: str, version: str, host: str, others: Entries) -> str:
        for other, entry in others.items():
            if witness := self._confirmed_by.get(other):
                return (
                    f"{name} cannot have the same versions on {host} as on {witness}, whose system or Python differs"
                    f"{_changed_packages(entry['now'], version)}; pin versions that both can have, or use a lock file"
                )
        try:
            versions, here = Versions(), versions_in(version)
            for other, entry in self._conflicts(key, version).items():
                pins = [f"{package}=={here.get(package, old)}" for package, old in versions_in(entry["now"]).items()]
                versions.note(other, " ".join(pins), host)
            versions.save()
        except PwflowError as error:
            return str(error)
        return _NOT_AS_EARLIER.format(name, host, entry["host"], _changed_packages(entry["now"], version))


def _changed_packages(before: str, after: str) -> str:
    old, new = versions_in(before), versions_in(after)
    changes = [f"{name} {new[name]} for {old[name]}" for name in old if new.get(name, old[name]) != old[name]]
    return f" ({', '.join(changes[:_MOST_SHOWN])})" if changes else ""


def local_engine(image: str, chosen: str | None) -> str | None:
    """Returns the engine that this machine would use, if that engine keeps images under their names."""
    name = chosen or next(filter(find_program, engines_for(image)), None)
    return None if name in APPTAINERS or file_of(image) else name


def local_versions(engine: str, images: Sequence[str]) -> dict[str, str]:
    """Returns the versions of the images that an engine has. It asks no registry, and leaves errors to the tasks."""
    argv = [engine, "image", "inspect", "--format", CONTENT_FORMAT, *(source_for(engine, image) for image in images)]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ENGINE_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = [line for line in os.fsdecode(done.stdout).split("\n") if line]
    if len(lines) == len(images):
        return dict(zip(images, map(digest, lines), strict=True))
    # The lines do not say which images are missing.
    singly = (local_versions(engine, [image]) for image in images if 0 < len(lines) < len(images))
    return {image: version for found in singly for image, version in found.items()}
