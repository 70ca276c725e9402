"""A place that keeps files by name: a folder, or a URL. A file appears there whole or not at all.

The result cache, URL inputs and outputs, archives and built environments all reach their storage through this module.
"""

from __future__ import annotations

import errno
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from stat import S_IMODE, S_ISDIR
from typing import Any, NamedTuple

from pwflow.config.logins import hide_logins
from pwflow.errors import PwflowError
from pwflow.remote.files.aside import make_folders
from pwflow.version import __version__

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_PATIENCE = 20.0  # how many seconds a server may be silent
_PIECE, _SMALLEST_PIECE = 16 << 20, 64 << 10
_MOST_TRIES = 100
_PARTIAL = 206  # the status of an answer that honours a range
_FICLONE = 0x40049409  # Linux's request for a reflink

Readers = tuple[int, int]
"""Who may read a file in a folder: its mode, and the group that the mode speaks of."""


class Stored(NamedTuple):
    """What a store says of one file."""

    size: int  # -1 if it does not say
    mtime: float  # 0 if it does not say
    etag: str = ""

    @property
    def version(self) -> str:
        """Text that changes whenever the file does. Empty if the store gives nothing to go by."""
        return self.etag or (f"{self.size} {self.mtime}" if self.mtime else "")


def open_object_store(where: str, setting: str) -> ObjectStore:
    """Contacts no server yet. `setting` names the option in messages. Raises PwflowError if a package is missing."""
    if "://" not in where or where.startswith("file://"):
        return ObjectStore(os.path.abspath(where.removeprefix("file://")), where)
    scheme = where.partition("://")[0].rpartition("::")[2]
    if where.lower().startswith(("http://", "https://")):
        return _WebStore(where.rstrip("/"), hide_logins(where))
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else error
        raise PwflowError(f"{setting}: {scheme}:// needs more packages: {remedy}") from None
    except ValueError:
        raise PwflowError(f"{setting}: fsspec knows no {scheme}://") from None
    return _RemoteObjectStore(where.removesuffix("/"), hide_logins(where))


class ObjectStore:
    """An object store that is a folder. Its methods may take long, and raise OSError. Any thread may call them."""

    has_modes = True
    """Whether `readers` means anything here. In a bucket, whoever may read one file may read all."""
    largest_single_read = float("inf")
    """Up to this size, `pieces` asks for a file just once."""

    def __init__(self, top: str, name: str) -> None:
        self._top = top
        self.name = name.rstrip("/")

    def stat(self, name: str) -> Stored | None:
        """None only if there surely is no such file."""
        with suppress(FileNotFoundError):
            status = os.stat(os.path.join(self._top, name))
            return None if S_ISDIR(status.st_mode) else Stored(status.st_size, status.st_mtime)
        return None

    def list(self, folder: str, deep: bool = False) -> dict[str, Stored]:
        """The files in a folder, or with `deep` under it, by their names from there. `folder` is empty or ends in /."""
        found = {}
        with suppress(FileNotFoundError), os.scandir(os.path.join(self._top, folder)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError, PermissionError):
                    if entry.is_file():
                        found[entry.name] = Stored(entry.stat().st_size, entry.stat().st_mtime)
                    elif deep and entry.is_dir(follow_symlinks=False):
                        inner = self.list(f"{folder}{entry.name}/", deep)
                        found |= {f"{entry.name}/{name}": stored for name, stored in inner.items()}
        return found

    def start_of(self, name: str, size: int | None = None) -> bytes | None:
        """Returns the first bytes of a file, or all of it. None if there is no such file."""
        with suppress(FileNotFoundError), open(os.path.join(self._top, name), "rb") as file:
            return file.read(size)
        return None

    def pieces(self, name: str, start: int, stored: Stored) -> Iterator[bytes]:
        """The content from `start` on, for a reader that goes on after a break."""
        with open(os.path.join(self._top, name), "rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(_PIECE), b"")

    def fetch(self, name: str, download_to: str) -> str:
        """Returns a path at which the file can be read. If it has to be downloaded, that path is `download_to`."""
        return os.path.join(self._top, name)

    def get(self, name: str, target: str) -> None:
        """Make `target` a copy of its own."""
        if (path := self.fetch(name, target)) != target:
            _copy(path, target)

    def put(self, source: str, name: str, readers: Readers | None = None) -> None:
        # Nobody may read the copy who could not read the file.
        with self._draft(name, os.stat(source).st_mode & 0o777 | 0o600, readers) as draft:
            _copy(source, draft)

    def write(self, name: str, data: bytes, readers: Readers | None = None) -> None:
        with self._draft(name, 0o666, readers) as draft, open(draft, "wb") as file:
            file.write(data)

    def copy(self, name: str, new_name: str) -> None:
        self.put(os.path.join(self._top, name), new_name)

    def remove(self, names: Sequence[str]) -> None:
        """Remove these files in their order, and the folders that this leaves empty."""
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self._top, name))
            with suppress(OSError):
                while name := os.path.dirname(name):
                    os.rmdir(os.path.join(self._top, name))

    @contextmanager
    def _draft(self, name: str, mode: int, readers: Readers | None) -> Iterator[str]:
        """Yields the path of an empty file, which then gets its name. With `readers`, the folder is a shared one."""
        path = os.path.join(self._top, name)
        draft = os.path.join(os.path.dirname(path), f".pwflow-{os.urandom(6).hex()}")
        # Until a folder holds a file, another writer may replace it with its own, and `remove` may take it away.
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                if readers:
                    self._make_shared_folder(os.path.dirname(name))
                else:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                os.close(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600 if readers else mode))
                break
            except OSError as error:
                if not (tries_left and error.errno in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ESTALE)):
                    raise
        try:
            yield draft
            if readers:  # only the result cache gives these, and it checks what it reads, so no sync is needed
                _open_to(draft, *readers)
            else:
                with open(draft, "rb") as file:
                    os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def _make_shared_folder(self, folder: str) -> None:
        """Whoever may add files to the store may add them to this folder, whatever this user's umask is."""
        path = os.path.join(self._top, folder)
        if not folder or os.path.isdir(path):
            return make_folders(path)
        self._make_shared_folder(os.path.dirname(folder))
        top, draft = os.stat(self._top), f"{path}.pwflow-{os.urandom(6).hex()}"
        os.mkdir(draft)  # under another name, since a kill must not leave a folder that is closed to the others
        with suppress(OSError):
            os.chown(draft, -1, top.st_gid)
        with suppress(OSError):
            os.chmod(draft, S_IMODE(top.st_mode))
        try:
            os.rename(draft, path)
        except OSError:
            os.rmdir(draft)
            if not os.path.isdir(path):
                raise


def _copy(source: str, target: str) -> None:
    """Copies by a reflink, which shares the blocks until either file is written, if the file system has those."""
    import fcntl

    with suppress(OSError), open(source, "rb") as old, open(target, "wb") as new:
        fcntl.ioctl(new, _FICLONE, old.fileno())
        return
    shutil.copyfile(source, target)


def _open_to(path: str, mode: int, group: int) -> None:
    """Gives a file this mode and group. If the group cannot be set, only its owner can read it."""
    with suppress(OSError):
        if not mode & 0o004:
            os.chown(path, -1, group)
            with suppress(OSError, AttributeError):  # the folder's default ACL would let others in; only Linux has it
                os.removexattr(path, "system.posix_acl_access")
        os.chmod(path, mode)


class _RemoteObjectStore(ObjectStore):
    """An object store behind an fsspec URL."""

    has_modes = False
    largest_single_read: float = _PIECE
    _silent_at = float("-inf")

    def __init__(self, top: str, name: str) -> None:
        super().__init__(top, name)
        self._piece_sizes: dict[str, int] = {}
        self._connection = threading.Lock()
        """Makes threads take turns on a client that has only one connection, such as SFTP's."""

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import logging

        import fsspec

        # gcsfs logs each failed try with a traceback, which Python prints if nothing else takes it.
        logging.getLogger("gcsfs").addHandler(logging.NullHandler())
        options: dict[str, Any] = {"use_listings_cache": False}
        if self._top.startswith(("s3://", "s3a://")):
            # Some servers send the whole object's checksum with a part of it, which the client takes for damage.
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"response_checksum_validation": "when_required", **own}
        system, top = fsspec.core.url_to_fs(self._top, **options)
        return system, top.rstrip("/")

    def _do(self, name: str, work: Callable[[Any, str], Any]) -> Any:
        """Returns `work(file system, path)`, or times out if the server is silent: a client would try for minutes."""
        if time.monotonic() - self._silent_at > _PATIENCE * 4:
            task = self._begin(name, work)
            while wait([task], _PATIENCE / 4).not_done:
                if "_opened" in vars(self) and self._opened[0].async_impl:
                    probe = self._begin(name or "probe", lambda system, path: system.cat_file(path, start=0, end=1))
                    if not wait([task, probe], _PATIENCE, FIRST_COMPLETED).done:
                        self._silent_at = time.monotonic()
                        break
            else:
                return task.result()
        raise TimeoutError(f"its server has not answered for {_PATIENCE:g} s")

    def _begin(self, name: str, work: Callable[[Any, str], Any]) -> Future[Any]:
        """Starts `work` on a thread that does not keep the process from ending."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                system, top = self._opened
                with nullcontext() if system.async_impl else self._connection:
                    future.set_result(work(system, f"{top}/{name}"))
            except FileNotFoundError as error:  # gcsfs gives only a URL
                future.set_exception(error if error.errno else FileNotFoundError(f"no such bucket or file ({error})"))
            except OSError as error:
                future.set_exception(error)
            except Exception as error:  # each service's client has errors of its own
                future.set_exception(OSError(hide_logins(str(error)) or type(error).__name__))

        threading.Thread(target=run, daemon=True).start()
        return future

    def stat(self, name: str) -> Stored | None:
        with suppress(FileNotFoundError):
            info = self._do(name, lambda system, path: system.info(path))
            return None if info["type"] == "directory" else _stored(info)
        return None

    def list(self, folder: str, deep: bool = False) -> dict[str, Stored]:
        def look(system: Any, path: str) -> dict[str, Stored]:
            infos = system.find(path, detail=True).values() if deep else system.ls(path, detail=True)
            start, files = path.lstrip("/"), {info["name"].lstrip("/"): info for info in infos}
            return {
                name[len(start) :]: _stored(info)
                for name, info in files.items()
                if name.startswith(start) and info["type"] != "directory" and not name.endswith("/")
            }

        with suppress(FileNotFoundError):
            return dict(self._do(folder, look))
        return {}

    def start_of(self, name: str, size: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._do(name, lambda system, path: system.cat_file(path, start=size and 0, end=size)))
        return None

    def pieces(self, name: str, start: int, stored: Stored) -> Iterator[bytes]:
        size = self._piece_sizes.get(name, _PIECE)

        def read(system: Any, path: str) -> Any:
            if not start and stored.size <= size:  # with no range, since the file may have grown
                return system.cat_file(path)
            return system.cat_file(path, start=start, end=min(start + size, stored.size))

        try:
            while start < stored.size and (piece := self._do(name, read)):
                start += len(piece)
                yield piece
        except OSError:  # a piece that breaks is lost whole, so smaller ones may get through
            self._piece_sizes[name] = max(min(size, stored.size) // 4, _SMALLEST_PIECE)
            raise

    def fetch(self, name: str, download_to: str) -> str:
        self._do(name, lambda system, path: system.get_file(path, download_to))
        return download_to

    def put(self, source: str, name: str, readers: Readers | None = None) -> None:
        self._create(name, lambda system, path: system.put_file(source, path))

    def write(self, name: str, data: bytes, readers: Readers | None = None) -> None:
        self._create(name, lambda system, path: system.pipe_file(path, data))

    def copy(self, name: str, new_name: str) -> None:
        self._create(new_name, lambda system, path: system.cp_file(f"{self._opened[1]}/{name}", path))

    def _create(self, name: str, write: Callable[[Any, str], object]) -> None:
        def upload(system: Any, path: str) -> None:
            if system.async_impl:  # an object store has no folders, and shows an object only when it is whole
                write(system, path)
            else:
                folder, draft = path.rpartition("/")[0], f".pwflow-{os.urandom(6).hex()}"
                system.makedirs(folder, exist_ok=True)
                write(system, f"{folder}/{draft}")
                system.mv(f"{folder}/{draft}", path)

        self._do(name, upload)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._do(name, lambda system, path: system.rm_file(path))


def _stored(info: dict[str, Any]) -> Stored:
    """Each of fsspec's file systems has its own names for a file's time and ETag."""
    from email.utils import mktime_tz, parsedate_tz

    when = next(filter(None, map(info.get, ("LastModified", "mtime", "last_modified"))), 0)
    if date := parsedate_tz(info.get("Last-Modified", "")):
        when = mktime_tz(date)
    etag = str(info.get("ETag") or info.get("etag") or "").strip('"')
    size = -1 if info["size"] is None else int(info["size"])
    return Stored(size, when.timestamp() if hasattr(when, "timestamp") else float(when), etag)


class _WebStore(_RemoteObjectStore):
    """Files on a web server, which can only be read. A name is the rest of a URL, with its query."""

    largest_single_read = float("inf")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import aiohttp
        import fsspec

        client = {
            "trust_env": True,  # for proxies and ~/.netrc
            "timeout": aiohttp.ClientTimeout(sock_connect=_PATIENCE, sock_read=_PATIENCE),
            "headers": {"User-Agent": f"pwflow/{__version__}", "Accept-Encoding": "identity"},
            "auto_decompress": False,  # some servers call a .gz file an encoding
            "requote_redirect_url": False,  # a signature holds only for the address as it is spelt
            "read_bufsize": _SMALLEST_PIECE,  # what is in the buffer at a break is lost
        }
        return fsspec.filesystem("http", encoded=True, client_kwargs=client), self._top

    def _do(self, name: str, work: Callable[[Any, str], Any]) -> Any:
        from urllib.parse import quote

        system, top = self._opened
        with _web_errors():
            return work(system, quote(f"{top}/{name}".partition("#")[0], safe="%/:=&?~+!$,;'@()*[]"))

    def pieces(self, name: str, start: int, stored: Stored) -> Iterator[bytes]:
        # With no block size the file is one streamed answer, and with any size it is not asked about first.
        stream = {"block_size": 0, "size": -1, "headers": {"Range": f"bytes={start}-"} if start else {}}
        with self._do(name, lambda system, url: system.open(url, **stream)) as file, _web_errors():
            unwanted = 0 if file.r.status == _PARTIAL else start  # a server may ignore the range
            while piece := file.read(_SMALLEST_PIECE):
                yield piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))

    def list(self, folder: str, deep: bool = False) -> dict[str, Stored]:
        raise PermissionError("a web server's files cannot be listed")

    def _create(self, name: str, write: Callable[[Any, str], object]) -> None:
        raise PermissionError("a web server can only be read")


@contextmanager
def _web_errors() -> Iterator[None]:
    """Raises an OSError that names the cause, and not the address, which may be signed."""
    import asyncio

    import aiohttp

    try:
        yield
    except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as raised:
        # fsspec calls a file missing whatever has gone wrong in asking about it.
        error = (isinstance(raised, FileNotFoundError) and raised.__cause__) or raised
        if isinstance(error, aiohttp.ClientResponseError):
            kinds = {404: FileNotFoundError, 410: FileNotFoundError, 401: PermissionError, 403: PermissionError}
            raise kinds.get(error.status, OSError)(f"its server answers {error.status} {error.message}") from None
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError("its server has no such file") from None
        if isinstance(error, asyncio.TimeoutError):
            raise TimeoutError(f"its server has not answered for {_PATIENCE:g} s") from None
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.__cause__ or error
            raise OSError("Connection refused" if isinstance(cause, ConnectionRefusedError) else str(cause)) from None
        if isinstance(error, ValueError):
            raise PermissionError("it is not a valid address") from None
        if isinstance(error, aiohttp.ClientError):
            raise ConnectionError(f"the connection broke ({type(error).__name__})") from None
        raise error from None
