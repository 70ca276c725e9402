"""Files at URLs and their local copies: what each server has, and how a copy is fetched or sent.

A note beside the copies says which version each one equals. So a copy is whole and current, or it is not used.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple, TypeVar

from pwflow.data.object_store import ObjectStore, Stored, open_object_store
from pwflow.errors import PwflowError
from pwflow.model.paths import COPIES, PIN, addresses, folder_of, folders_above, is_web, key_of_url, show_url
from pwflow.remote.files.aside import OLD, make_folders, numbered, remove, sync_paths
from pwflow.remote.files.stamps import digest, stamp

AT_ONCE = 8
_T = TypeVar("_T")
_NOTES = COPIES + ".notes/"
_PAUSES = (0.25, 0.5, 1.0, 2.0)  # after each try in a row that has brought nothing
_ASKED_BEFORE_LISTING = 24
_LISTING_PATIENCE = 15.0
_BY_CONTENT = "sha256 "


class Note(NamedTuple):
    version: str
    stamp: list[int]  # the copy's size and mtime; empty while only a part has come
    is_ours: bool = False  # this project has sent that version


class UrlFiles:
    """The files at a run's URLs, by their keys. Methods may take long, and raise PwflowError with the URL's name."""

    def __init__(self) -> None:
        self._stores: dict[str, ObjectStore] = {}
        self._stored: dict[str, Stored | None] = {}
        self._folders: dict[str, dict[str, Stored]] = {}
        """The files of each input that is a folder."""
        self._asked: Counter[tuple[ObjectStore, str]] = Counter()
        self._listings: dict[tuple[ObjectStore, str], dict[str, Stored]] = {}
        self._unlistable: set[ObjectStore] = set()
        self.fetched_bytes: Counter[str] = Counter()

    def _locate(self, address: str) -> tuple[ObjectStore, str]:
        scheme, _, rest = address.partition(PIN)[0].partition("://")
        server, _, name = rest.partition("/")
        if (top := f"{scheme}://{server}/") not in self._stores:
            self._stores[top] = open_object_store(top, show_url(key_of_url(top) or ""))
        return self._stores[top], name

    def list(self, folder: str, deep: bool) -> list[str]:
        """The URLs of the files in a folder, for `glob` and `match`."""
        store, name = self._locate(folder)
        with _errors_about(key_of_url(folder) or "", "list"):
            return [folder + inner for inner in _retrying(lambda: store.list(name, deep))]

    def stat(self, key: str) -> Stored | None:
        """None only if its server says that there is no such file. A URL with a digest is not asked about."""
        if key not in self._stored:
            with _errors_about(key, "look at"):
                self._stored[key] = self._look(key)
        return self._stored[key]

    def look_ahead(self, keys: Iterable[str]) -> None:
        """A web server has no listing, so ask it about many files at once. An error shows when its file is needed."""

        def look(key: str) -> None:
            with suppress(OSError):
                if not failed:
                    self._stored[key] = self._look(key)
                    return
            failed.append(key)

        failed: list[str] = []
        with ThreadPoolExecutor(AT_ONCE) as threads:
            threads.map(look, [key for key in keys if is_web(addresses.get(key, "")) and key not in self._stored])

    def _look(self, key: str) -> Stored | None:
        if pin := addresses[key].partition(PIN)[2]:
            return Stored(-1, 0, pin)
        store, name = self._locate(addresses[key])
        if is_web(addresses[key]):
            stored = _retrying(lambda: store.stat(name))
        elif name.endswith("/") or not name:
            files = self._folders[key] = _retrying(lambda: store.list(name, deep=True))
            size, mtime = sum(file.size for file in files.values()), max([0, *(file.mtime for file in files.values())])
            versions = sorted((inner, file.version) for inner, file in files.items())
            return Stored(size, mtime, digest(ascii(versions))) if files else None
        else:
            stored = self._from_listing(store, name)
        if stored and not stored.version:  # only its content can tell whether it has changed
            return stored._replace(etag=_BY_CONTENT + _retrying(lambda: _sha256(store.pieces(name, 0, stored))))
        return stored

    def _from_listing(self, store: ObjectStore, name: str) -> Stored | None:
        """Once many files in a folder have been asked about, one listing of it answers for the rest."""
        places = [(store, folder) for folder in folders_above(folder_of(name))]
        for place in places:
            self._asked[place] += 1
            if self._asked[place] == _ASKED_BEFORE_LISTING and not self._listings.keys() & places:
                self._list(*place)
            if place in self._listings:
                return self._listings[place].get(name[len(place[1]) :])
        return _retrying(lambda: store.stat(name))

    def _list(self, store: ObjectStore, folder: str) -> None:
        """Tries to list a folder. If it is closed, or holds millions of files, each file is asked about after all."""

        def look() -> None:
            with suppress(OSError):
                self._listings[store, folder] = store.list(folder, deep=True)

        if not (store.has_modes or store in self._unlistable):  # a disk answers for single files as quickly
            (thread := threading.Thread(target=look, daemon=True)).start()
            thread.join(_LISTING_PATIENCE)
        if (store, folder) not in self._listings:
            self._unlistable.add(store)
        for outer in folders_above(folder):  # these requests must not count towards listing the folders above
            self._asked[store, outer] -= (_ASKED_BEFORE_LISTING - 1) * (outer != folder)

    def state(self, key: str) -> tuple[int, int, str, int]:
        """An input's size, mtime, version and ctime, as records hold them."""
        stored = self._stored[key]
        assert stored
        size = stored.size if stored.size >= 0 else sum(_stamp_of(key)[:1])
        return size, int(stored.mtime * 1e9), digest(stored.version), 0

    def is_pinned(self, key: str) -> bool:
        return PIN in addresses[key]

    def is_here(self, key: str) -> bool:
        """Whether the local copy equals the file at the URL."""
        stored, note = self.stat(key), _read_note(key)
        return stored is not None and bool(note.stamp) and note[:2] == (stored.version, _stamp_of(key))

    def can_come_back(self, key: str) -> bool:
        """Whether an output whose local copy is gone is at its URL, and is not known to have been altered there."""
        stored = None if os.path.lexists(key) else self.stat(key)
        return stored is not None and _read_note(key).version in ("", stored.version)

    def fetch(self, key: str) -> None:
        with _errors_about(key, "fetch"), _locked(key):
            if self.is_here(key):
                return
            if key not in self._folders:
                self._stored[key] = self._fetch_file(key, key, addresses[key], self.stat(key))
                return
            files = self._folders[key]
            for inner, stored in files.items():
                if not {"", ".", ".."}.isdisjoint(inner.split("/")):
                    raise OSError(f"no local file can have the name {inner!r}")
                if _read_note(path := f"{key}/{inner}")[:2] != (stored.version, _stamp_of(path)):
                    self._fetch_file(key, path, addresses[key] + inner, stored)
            for folder, _, names in os.walk(key, topdown=False):
                for path in [f"{folder}/{name}" for name in names]:
                    if path[len(key) + 1 :] not in files:
                        os.unlink(path)
                with suppress(OSError):
                    os.rmdir(folder)
            _write_note(key, Note((self.stat(key) or Stored(0, 0)).version, _stamp_of(key)))

    def _fetch_file(self, key: str, path: str, address: str, known: Stored | None) -> Stored:
        """Returns what has been fetched, which is newer than `known` if the file has changed meanwhile."""
        (store, name), pin = self._locate(address), address.partition(PIN)[2]
        part, earlier = _note_path(path) + ".part", _read_note(path)
        stored = _retrying(lambda: store.stat(name)) if pin else known
        for _ in _PAUSES:
            if stored is None:
                raise FileNotFoundError("its server has no such file")
            if _read_note(path)[:2] != (stored.version, []) or not stored.version:
                remove(part)
                _write_note(path, Note(stored.version, []))
            is_one_answer = self._download(key, store, name, stored, part)
            is_whole = stored.size in (-1, os.path.getsize(part))
            now = stored if is_one_answer and is_whole else _retrying(lambda: store.stat(name))
            if is_whole and now and now.version in ("", stored.version):
                break
            remove(part)
            stored = now
        else:
            raise OSError("it keeps changing, or its server sends another size than it has said")
        if pin and (found := _sha256(ObjectStore("", "").pieces(part, 0, stored))) != pin:
            remove(part)
            raise OSError(f"its sha256 is {found}, not {pin}")
        stored = known if known and (pin or not stored.version) else stored
        is_back = earlier.stamp and earlier.version == stored.version
        if mtime := earlier.stamp[1] if is_back else int(stored.mtime * 1e9):
            os.utime(part, ns=(mtime, mtime))
        sync_paths([part])
        make_folders(os.path.dirname(path))
        os.replace(part, path)
        _write_note(path, Note(stored.version, _stamp_of(path), bool(is_back) and earlier.is_ours))
        return stored

    def _download(self, key: str, store: ObjectStore, name: str, stored: Stored, part: str) -> bool:
        """Go on from where `part` ends. Returns whether all came in one answer, and so cannot mix two versions."""
        with open(part, "ab") as file:
            self.fetched_bytes[key] += file.tell()
            starts = []

            def go_on() -> None:
                if not stored.version or stored.etag.startswith(_BY_CONTENT):  # nothing would show a mixture
                    file.truncate(0)
                    file.seek(0)
                starts.append(file.tell())
                for piece in store.pieces(name, file.tell(), stored) if file.tell() != stored.size else ():
                    self.fetched_bytes[key] += file.write(piece)

            _retrying(go_on, file.tell)
        return starts == [0] and stored.size <= store.largest_single_read

    def send(self, key: str) -> None:
        """A file at the URL that this project has not put there is kept, as `NAME._old_`."""
        with _errors_about(key, "write"), _locked(key):
            store, name = self._locate(addresses[key])
            present, note, made = _retrying(lambda: store.stat(name)), _read_note(key), _stamp_of(key)
            if present and note[:2] == (present.version, made):
                return
            if present and not (note.is_ours and note.version in ("", present.version)):
                store.copy(name, next(old for old in numbered(name + OLD) if not store.stat(old)))
            _write_note(key, Note("", [], is_ours=True))  # a kill may come just after the file has arrived
            _retrying(lambda: store.put(key, name))
            self._stored[key] = stored = _retrying(lambda: store.stat(name))
            _write_note(key, Note(stored.version if stored else "", made, is_ours=True))

    def is_ours(self, key: str) -> bool:
        stored, note = self.stat(key), _read_note(key)
        return stored is not None and note.is_ours and note.version == stored.version

    def remove(self, key: str) -> None:
        with _errors_about(key, "remove"):
            store, name = self._locate(addresses[key])
            store.remove([name])


def _retrying(work: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
    """Try again after a break, for as long as tries bring `progress`."""
    failures, reached = count(), 0
    while True:
        try:
            return work()
        except OSError as error:
            if progress() > reached:
                failures, reached = count(), progress()
            elif isinstance(error, TimeoutError):
                raise
            if isinstance(error, FileNotFoundError | PermissionError) or (number := next(failures)) == len(_PAUSES):
                raise
            time.sleep(_PAUSES[number])


@contextmanager
def _errors_about(key: str, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PwflowError(f"cannot {verb} {show_url(key)}: {error.strerror or error}") from None


@contextmanager
def _locked(key: str) -> Iterator[None]:
    """Locks a local copy, since several runs may share the project's folder."""
    make_folders(_NOTES)
    with open(_note_path(key) + ".lock", "a") as file:
        with suppress(OSError):  # the file system has no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _sha256(pieces: Iterator[bytes]) -> str:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def _stamp_of(path: str) -> list[int]:
    return list((stamp(path, -1) or ())[:2])


def _note_path(key: str) -> str:
    return _NOTES + digest(key)


def _read_note(key: str) -> Note:
    with suppress(OSError, ValueError, TypeError), open(_note_path(key)) as file:
        return Note(*json.load(file))
    return Note("", [])


def _write_note(key: str, note: Note) -> None:
    with open(_note_path(key) + ".new", "w") as file:
        json.dump(note, file)
    os.replace(file.name, _note_path(key))
