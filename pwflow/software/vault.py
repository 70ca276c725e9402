"""A place that keeps files by name: a folder, or a URL that fsspec knows. A file appears there whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from pwflow.errors import PwflowError
from pwflow.software.checkout import without_password

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def open_vault(where: str, setting: str) -> Vault:
    """It reaches out to nothing yet. Raises PwflowError if a package is missing."""
    if "://" not in where or where.startswith("file://"):
        return Vault(os.path.abspath(where.removeprefix("file://")), where)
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
    return _RemoteVault(where.rstrip("/"), without_password(where))


class Vault:
    """A folder. Its methods may take long, and raise OSError."""

    def __init__(self, top: str, name: str) -> None:
        self._top = top
        self.name = name.rstrip("/")

    def start_of(self, name: str, size: int) -> bytes | None:
        """None if there is no such file."""
        with suppress(FileNotFoundError), open(os.path.join(self._top, name), "rb") as file:
            return file.read(size)
        return None

    def fetch(self, name: str, spare: str) -> str:
        """A path to read it at, which may be `spare`."""
        return os.path.join(self._top, name)

    def put(self, source: str, name: str) -> None:
        path = os.path.join(self._top, name)
        draft = os.path.join(os.path.dirname(path), f".pwflow-{os.urandom(6).hex()}")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            shutil.copyfile(source, draft)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.unlink(draft)


class _RemoteVault(Vault):
    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        system, top = fsspec.core.url_to_fs(self._top, use_listings_cache=False)
        return system, top

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            yield self._opened[0], f"{self._opened[1]}/{name}"
        except OSError:
            raise
        except Exception as error:  # each service's client has errors of its own
            raise OSError(str(error) or type(error).__name__) from None

    def start_of(self, name: str, size: int) -> bytes | None:
        with suppress(FileNotFoundError), self._at(name) as (system, path):
            return bytes(system.cat_file(path, start=0, end=size))
        return None

    def fetch(self, name: str, spare: str) -> str:
        with self._at(name) as (system, path):
            system.get_file(path, spare)
        return spare

    def put(self, source: str, name: str) -> None:
        with self._at(name) as (system, path):
            if system.async_impl:  # an object store has no folders, and shows an object only when it is whole
                system.put_file(source, path)
            else:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.put_file(source, path + ".part")
                system.mv(path + ".part", path)
