"""Reads what OpenSSH's config and `known_hosts` files say about one host, for paramiko. Errors are ValueError.

paramiko's own readers have no `Include`, no comments after a value, no way to put `-o` options first, and they skip
patterns and `@revoked` among the known hosts.
"""

from __future__ import annotations

import base64
import getpass
import glob
import hashlib
import hmac
import os
import re
import shlex
import socket
import subprocess
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from pwflow.cluster.launchers.ssh_options import split_keyword

_MAX_INCLUDE_DEPTH = 16
_REPEATABLE = ("identityfile", "certificatefile", "sendenv")
_PROXIES = {"proxycommand", "proxyjump"}


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether some pattern fits and no `!pattern` does. Only `*` and `?` are special."""
    fitting = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!").replace("[", "[[]"))]
    return bool(fitting) and not any(pattern.startswith("!") for pattern in fitting)


class HostConfig:
    """The keywords that hold for `alias`, in lower case. The first value given for each one wins."""

    def __init__(self, alias: str, options: Iterable[tuple[str, str]], file: str | None) -> None:
        self.alias = alias
        self.file = file
        self.values: dict[str, list[str]] = {}
        self._wants_final_pass = self._is_final_pass = False
        for keyword, value in options:
            self._set(keyword, value)
        self._read_files()
        if self._wants_final_pass:
            self._is_final_pass = True
            self.values["hostname"] = [self.hostname]
            self._read_files()

    def words(self, keyword: str) -> list[str]:
        return self.values.get(keyword, [])

    def get(self, keyword: str, default: str = "") -> str:
        return next(iter(self.words(keyword)), default)

    def is_on(self, keyword: str, default: str = "no") -> bool:
        return self.get(keyword, default).lower() not in ("no", "false", "none")

    def number(self, keyword: str, default: int) -> int:
        """Reads a count, or a time in seconds."""
        text = self.get(keyword, "none").lower()
        if text == "none":
            return default
        if not re.fullmatch(r"([0-9]+[smh])*[0-9]*", text):
            raise ValueError(f"{keyword} is '{text}', which is not a number")
        return sum(int(n) * {"m": 60, "h": 3600}.get(unit, 1) for n, unit in re.findall("([0-9]+)(.?)", text))

    def paths(self, keyword: str, default: Iterable[str] = ()) -> list[str]:
        return [self.path(word) for word in self.words(keyword) or default if word.lower() != "none"]

    def path(self, word: str) -> str:
        return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], ""), self.expand(word)))

    @property
    def hostname(self) -> str:
        return self.get("hostname", "%h").replace("%h", self.alias).replace("%%", "%").lower()

    @property
    def port(self) -> int:
        return self.number("port", 22)

    @property
    def user(self) -> str:
        return self.get("user") or getpass.getuser()

    def expand(self, text: str) -> str:
        tokens = {
            "%": "%",
            "d": os.path.expanduser("~"),
            "h": self.hostname,
            "i": str(os.getuid()),
            "k": self.get("hostkeyalias", self.alias),
            "L": socket.gethostname().partition(".")[0],
            "l": socket.gethostname(),
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
        }

        def replace(token: re.Match[str]) -> str:
            if token[1] != "u" and token[1] not in tokens:
                raise ValueError(f"the paramiko transport cannot expand {token[0]} in '{text}'")
            return tokens.get(token[1]) or getpass.getuser()

        return re.sub("%(.)", replace, text)

    def _set(self, keyword: str, value: str) -> None:
        if keyword in _REPEATABLE:
            self.values[keyword] = list(dict.fromkeys(self.words(keyword) + _split(value)))
        elif keyword in _PROXIES:
            if not _PROXIES & self.values.keys():
                self.values[keyword] = [value] if keyword == "proxycommand" else _split(value)
        elif keyword not in ("remotecommand", "localcommand"):  # shell text, which need not split into words
            self.values.setdefault(keyword, _split(value))

    def _read_files(self) -> None:
        home = os.path.expanduser("~/.ssh")
        if self.file is None:
            for folder, name in ((home, "config"), ("/etc/ssh", "ssh_config")):
                if os.path.exists(path := os.path.join(folder, name)):
                    self._read(path, folder, 0)
        elif self.file != "none":
            self._read(self.file, home, 0)

    def _read(self, path: str, folder: str, depth: int) -> None:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = list(file)
        applies = True
        for number, line in enumerate(lines, 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            included = []
            try:
                keyword, value = split_keyword(line)
                if keyword == "host":
                    applies = matches(self.hostname if self._is_final_pass else self.alias, _split(value))
                elif keyword == "match":
                    applies = self._match(_split(value))
                elif applies and keyword == "include":
                    if depth == _MAX_INCLUDE_DEPTH:
                        raise ValueError(f"Include is nested deeper than the limit of {_MAX_INCLUDE_DEPTH}")
                    for pattern in _split(value):
                        included += sorted(glob.glob(os.path.join(folder, os.path.expanduser(pattern))))
                elif applies:
                    self._set(keyword, value)
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
            for other in filter(os.path.isfile, included):
                self._read(other, folder, depth + 1)

    def _match(self, words: list[str]) -> bool:
        names = {"host": self.hostname, "originalhost": self.alias, "user": self.user, "tagged": self.get("tag")}
        rest = iter(words)
        for word in rest:
            criterion, _, argument = word.removeprefix("!").partition("=")
            criterion = criterion.lower()
            if criterion in ("all", "final", "canonical"):
                self._wants_final_pass |= criterion == "final"
                holds = criterion == "all" or self._is_final_pass
            elif criterion == "exec":
                command = self.expand(argument or next(rest, "false"))
                holds = subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) == 0
            elif criterion in names or criterion == "localuser":
                name = names[criterion] if criterion in names else getpass.getuser()
                holds = matches(name, (argument or next(rest, "")).split(","))
            else:
                raise ValueError(f"the paramiko transport cannot honour 'Match {criterion}'")
            if holds == word.startswith("!"):
                return False
        return True


def _split(value: str) -> list[str]:
    """The words of a value. A comment starts only at the start of a word."""
    before_comment = re.match(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""", value)
    return shlex.split(before_comment[0] if before_comment else "")


class KnownKey(NamedTuple):
    marker: str
    kind: str
    blob: bytes
    place: str


class KnownHost:
    """The keys that the `known_hosts` files list for one host."""

    def __init__(self, config: HostConfig) -> None:
        self.files = config.paths("userknownhostsfile", ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"))
        self.files += config.paths("globalknownhostsfile", ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"))
        alias = config.get("hostkeyalias").lower()
        plain = alias or config.hostname
        self.name = plain if alias or config.port == 22 else f"[{plain}]:{config.port}"
        self.keys = list(self._find(self.name))
        if self.name != plain and all(key.marker for key in self.keys):  # OpenSSH also falls back on port 22
            self.keys += self._find(plain)

    def knows(self, algorithm: str) -> bool:
        kind = "ssh-rsa" if algorithm.startswith("rsa-sha2-") else algorithm
        return any(key.kind == kind and not key.marker for key in self.keys)

    def check(self, blob: bytes) -> None:
        """Raise ValueError unless this is a key of the host's."""
        trusted = [key for key in self.keys if not key.marker]
        if revoked := [key for key in self.keys if key.marker == "@revoked" and key.blob == blob]:
            cause = f"is revoked at {revoked[0].place}"
        elif any(key.blob == blob for key in trusted):
            return
        elif trusted:
            cause = f"has changed: it is not the one at {trusted[0].place}"
        elif any(key.marker == "@cert-authority" for key in self.keys):
            cause = "is known only through @cert-authority, which needs the openssh transport"
        else:
            cause = f"is unknown: it is not in {self.files[0] if self.files else 'any known_hosts file'}"
        fingerprint = base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
        raise ValueError(f"Host key verification failed. The key of {self.name} (SHA256:{fingerprint}) {cause}")

    def _find(self, name: str) -> Iterator[KnownKey]:
        for path in filter(os.path.isfile, self.files):
            with open(path, encoding="utf-8", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    fields = line.split()
                    marker = fields.pop(0) if fields and fields[0].startswith("@") else ""
                    try:
                        if len(fields) >= 3 and not fields[0].startswith("#") and _names(fields[0], name):
                            yield KnownKey(marker, fields[1], base64.b64decode(fields[2]), f"{path}:{number}")
                    except ValueError:
                        continue  # a damaged line vouches for nothing


def _names(field: str, name: str) -> bool:
    if field.startswith("|1|"):
        salt, digest = map(base64.b64decode, field[3:].split("|"))
        return hmac.digest(salt, name.encode(), "sha1") == digest
    if "*" in field or "?" in field or "!" in field:
        return matches(name, field.lower().split(","))
    return name in field.lower().split(",")
