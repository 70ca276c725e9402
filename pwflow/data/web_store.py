"""Files on a web server, which can only be read.

fsspec's own client does not serve here: it reports a server that is down as a missing file, and does not resume.
"""

from __future__ import annotations

import base64
import netrc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from pwflow.data import object_store
from pwflow.data.object_store import ObjectStore, Readers, Stored
from pwflow.version import __version__

_PIECE = 1 << 20
_PARTIAL = 206


class WebStore(ObjectStore):
    """A name is the rest of a URL, with its query."""

    has_modes = False

    def stat(self, name: str) -> Stored | None:
        # Many servers refuse HEAD, and a signed address is good for GET alone.
        with suppress(_Refused, FileNotFoundError, PermissionError), self._ask(name, "HEAD") as answer:
            return _stored(answer)
        with suppress(FileNotFoundError), self._ask(name) as answer:
            return _stored(answer)
        return None

    def list(self, folder: str, deep: bool = False) -> dict[str, Stored]:
        raise PermissionError("a web server's files cannot be listed")

    def start_of(self, name: str, size: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError), self._ask(name) as answer:
            return answer.read(size)
        return None

    def pieces(self, name: str, start: int, stored: Stored) -> Iterator[bytes]:
        with self._ask(name, start=start) as answer:
            unwanted = 0 if answer.status == _PARTIAL else start  # a server may ignore the range
            while piece := answer.read1(_PIECE):
                yield piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))
            if answer.length:
                raise ConnectionError("the connection broke")

    def fetch(self, name: str, spare: str) -> str:
        with open(spare, "wb") as file:
            file.writelines(self.pieces(name, 0, Stored(-1, 0)))
        return spare

    def _draft(self, name: str, mode: int, readers: Readers | None) -> AbstractContextManager[str]:  # type: ignore[override]
        raise PermissionError("a web server can only be read")

    @contextmanager
    def _ask(self, name: str, method: str = "GET", start: int = 0) -> Iterator[HTTPResponse]:
        try:
            parts = urlsplit(f"{self._top}/{name}")
            address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            request = Request(quote(address, safe="%/:=&?~#+!$,;'@()*[]"), method=method)
            request.add_header("User-Agent", f"pwflow/{__version__}")
            if start:
                request.add_header("Range", f"bytes={start}-")
            login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else _login(parts.hostname)
            if login:  # a redirect may lead to a server that must not see it
                request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
            with urlopen(request, timeout=object_store._PATIENCE) as answer:
                yield answer
        except HTTPError as error:
            kinds = {404: FileNotFoundError, 410: FileNotFoundError, 401: PermissionError, 403: PermissionError}
            raise kinds.get(error.code, _Refused)(f"its server answers {error.code} {error.reason}") from None
        except URLError as error:
            raise error.reason if isinstance(error.reason, OSError) else OSError(error.reason) from None
        except HTTPException as error:
            raise ConnectionError(f"the connection broke ({type(error).__name__})") from None
        except ValueError:
            raise PermissionError("it is not a valid address") from None


class _Refused(OSError):
    """The server has answered with an error that says nothing of the file."""


def _login(host: str | None) -> str:
    with suppress(OSError, netrc.NetrcParseError):
        if found := netrc.netrc().authenticators(host or ""):
            return f"{found[0]}:{found[2]}"
    return ""


def _stored(answer: HTTPResponse) -> Stored:
    length, date = answer.headers.get("Content-Length", ""), parsedate_tz(answer.headers.get("Last-Modified", ""))
    return Stored(
        int(length) if length.isdecimal() else -1, mktime_tz(date) if date else 0, answer.headers["ETag"] or ""
    )
