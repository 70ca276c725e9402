"""A place that keeps files by name: a folder, or a URL that fsspec knows. A file appears there whole or not at all."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cached_property
from typing import Any

from pwflow.config.checkout import without_password
from pwflow.errors import PwflowError

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PATIENCE = 20.0  # how many seconds a server may be silent


def open_object_store(where: str, setting: str) -> ObjectStore:
    """Contacts no server yet. `setting` names the option in messages. Raises PwflowError if a package is missing."""
    if "://" not in where or where.startswith("file://"):
        return ObjectStore(os.path.abspath(where.removeprefix("file://")), where)
    scheme = where.partition("://")[0].rpartition("::")[2]
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        packages = f"fsspec {_PACKAGES.get(scheme, '')}".strip()
        more = "" if scheme in _PACKAGES or error.name == "fsspec" else f" ({error})"
        raise PwflowError(f"{setting}: {scheme}:// needs more packages: pip install {packages}{more}") from None
    except ValueError:
        raise PwflowError(f"{setting}: fsspec knows no {scheme}://") from None
    return _RemoteObjectStore(where.rstrip("/"), without_password(where))


class ObjectStore:
    """An object store that is a folder. Its methods may take long, and raise OSError."""

    def __init__(self, top: str, name: str) -> None:
        self._top = top
        self.name = name.rstrip("/")

    def start_of(self, name: str, size: int) -> bytes | None:
        """Returns the first bytes of a file, or None if there is no such file."""
        with suppress(FileNotFoundError), open(os.path.join(self._top, name), "rb") as file:
            return file.read(size)
        return None

    def fetch(self, name: str, spare: str) -> str:
        """Returns a path at which the file can be read. If it has to be downloaded, that path is `spare`."""
        return os.path.join(self._top, name)

    def put(self, source: str, name: str) -> None:
        path = os.path.join(self._top, name)
        draft = os.path.join(os.path.dirname(path), f".pwflow-{os.urandom(6).hex()}")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            # Nobody may read the copy who could not read the file.
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT, os.stat(source).st_mode & 0o777 | 0o600))
            shutil.copyfile(source, draft)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.unlink(draft)


class _RemoteObjectStore(ObjectStore):
    """An object store behind an fsspec URL."""

    _silent_at = float("-inf")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import logging

        import fsspec

        # gcsfs logs each failed try with a traceback, which Python prints if nothing else takes it.
        logging.getLogger("gcsfs").addHandler(logging.NullHandler())
        system, top = fsspec.core.url_to_fs(self._top, use_listings_cache=False)
        return system, top

    def _do(self, name: str, work: Callable[[Any, str], Any]) -> Any:
        """A client may try a silent server for many minutes, so slow work goes on only while the server answers."""
        if time.monotonic() - self._silent_at > _PATIENCE * 4:
            task = self._begin(name, work)
            while wait([task], _PATIENCE / 4).not_done:
                if "_opened" in vars(self) and self._opened[0].async_impl:  # other clients have just one connection
                    probe = self._begin(name, lambda system, path: system.cat_file(path, start=0, end=1))
                    if not wait([task, probe], _PATIENCE, FIRST_COMPLETED).done:
                        self._silent_at = time.monotonic()
                        break
            else:
                return task.result()
        raise OSError(f"its server has not answered for {_PATIENCE:g} s")

    def _begin(self, name: str, work: Callable[[Any, str], Any]) -> Future[Any]:
        """Starts `work` on a thread that does not keep the process from ending."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(work(self._opened[0], f"{self._opened[1]}/{name}"))
            except FileNotFoundError as error:  # gcsfs gives only a URL
                future.set_exception(error if error.errno else FileNotFoundError(f"no such bucket or file ({error})"))
            except OSError as error:
                future.set_exception(error)
            except Exception as error:  # each service's client has errors of its own
                future.set_exception(OSError(str(error) or type(error).__name__))

        threading.Thread(target=run, daemon=True).start()
        return future

    def start_of(self, name: str, size: int) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._do(name, lambda system, path: system.cat_file(path, start=0, end=size)))
        return None

    def fetch(self, name: str, spare: str) -> str:
        self._do(name, lambda system, path: system.get_file(path, spare))
        return spare

    def put(self, source: str, name: str) -> None:
        def upload(system: Any, path: str) -> None:
            if system.async_impl:  # an object store has no folders, and shows an object only when it is whole
                system.put_file(source, path)
            else:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.put_file(source, path + ".part")
                system.mv(path + ".part", path)

        self._do(name, upload)
