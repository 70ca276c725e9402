"""Which version of each image and environment the project's results are made with.

A tag may come to name another image, and a requirement that is not pinned another release, while the workflow stays as
it is. So `.pwflow/versions.json` has an entry for each, under its key: the digest of what the workflow asks for, and
one of the platform. An entry has the version that holds `now`, the `host` that had it, and a digest of the `first`.
Tasks depend on the versions that are not the first, so a record that was made before any entry stands.
"""

from __future__ import annotations

import json
import os

from pwflow.errors import PwflowError
from pwflow.remote.stamps import digest
from pwflow.store.folder import FOLDER, cannot_write

_PATH = os.path.join(FOLDER, "versions.json")
_FIELDS = ("first", "now", "host")

Entries = dict[str, dict[str, str]]


class Versions:
    """Its methods raise PwflowError."""

    def __init__(self) -> None:
        self._entries = _read()
        self._unsaved: Entries = {}

    def of(self, asked_for: str) -> Entries:
        """Those of one image or environment, by its digest."""
        return {key: entry for key, entry in self._entries.items() if key.startswith(asked_for + "-")}

    def note(self, key: str, version: str, host: str) -> None:
        entry = self._entries.get(key)
        if not entry or entry["now"] != version:
            self._entries[key] = {"first": entry["first"] if entry else digest(version), "now": version, "host": host}
            self._unsaved[key] = self._entries[key]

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
    """What tasks depend on. It is empty while each entry has its first version."""
    later = sorted((key, entry["now"]) for key, entry in entries.items() if digest(entry["now"]) != entry["first"])
    return digest(ascii(later)) if later else ""
