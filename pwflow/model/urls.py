"""An input or output that is a URL has a local copy, and the path of that copy is its key."""

from __future__ import annotations

import re

from pwflow.model.paths import COPIES, addresses
from pwflow.remote.files.stamps import digest

PIN = "#sha256="
_URL = re.compile(r"(?s)([A-Za-z][A-Za-z0-9+.-]*)://(?:[^/]*@)?([^/?#]*)(.*)")


def is_web(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def key_of_url(address: str) -> str | None:
    """None if it is no URL. The copy has the URL's own name, since programs go by a file's ending."""
    found = _URL.fullmatch(address)
    if not found:
        return None
    scheme, server, path = found.groups()
    path, _, pin = path.partition(PIN)
    path, query = path.partition("#")[0].partition("?")[::2] if is_web(address) else (path, "")
    *folders, name = ["%" + step if step in ("", ".", "..") else step for step in path.strip("/").split("/")]
    if query or pin or path[-1:] == "/":
        folders.append("~" + digest(f"{query} {pin}"))
    key = COPIES + "/".join([scheme.lower(), server.replace(":", "+") or "%", *folders, name])
    addresses[key] = address
    return key


def show_url(key: str) -> str:
    """The URL of a local copy, without what may be secret in it."""
    scheme, server, path = [*key.removeprefix(COPIES).split("/", 2), "", ""][:3]
    path = re.sub(r"(?<![^/])(~[0-9a-f]{16}/|%(?=\.{0,2}(/|$)))", "", path)
    return f"{scheme}://{server.replace('+', ':').strip('%')}/{path}"


def pinned(address: str, sha256: str | None) -> str:
    """The address with its digest as the fragment. Raises ValueError."""
    if not (isinstance(address, str) and _URL.fullmatch(address)):
        raise ValueError("url: the address must start with a scheme, such as https://")
    if sha256 is None:
        return address
    if not (isinstance(sha256, str) and re.fullmatch(r"[0-9a-fA-F]{64}", sha256.strip())):
        raise ValueError(f"url: sha256 must be 64 hexadecimal digits, not {sha256!r}")
    if address.endswith("/") and not is_web(address):
        raise ValueError("url: sha256 is for one file, and this is a folder")
    return address + PIN + sha256.strip().lower()


def check_output(address: str, is_temp: bool) -> None:
    """Raises ValueError for a URL that no task can make."""
    if key := key_of_url(address):
        if is_web(address) or PIN in address:
            raise ValueError(f"{show_url(key)} can only be read; an output needs a URL such as s3://")
        if address.endswith("/"):
            raise ValueError(
                f"{show_url(key)}/ is a folder, which cannot appear all at once; list its files, or pack it"
            )
        if is_temp:
            raise ValueError(f"{show_url(key)} is a URL, so it cannot be 'temp'")
