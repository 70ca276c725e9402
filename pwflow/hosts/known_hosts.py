"""The keys that `known_hosts` files vouch for, with hashed names, patterns and `@revoked`, which paramiko skips."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
from collections.abc import Iterator
from typing import NamedTuple

from pwflow.hosts.ssh_config import HostConfig, matches


class KnownKey(NamedTuple):
    marker: str
    kind: str
    blob: bytes
    place: str


class KnownHost:
    """What is on record for one host."""

    def __init__(self, config: HostConfig) -> None:
        self.files = config.paths("userknownhostsfile", ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"))
        self.files += config.paths("globalknownhostsfile", ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"))
        alias = config.get("hostkeyalias").lower()
        plain = alias or config.hostname
        self.name = plain if alias or config.port == 22 else f"[{plain}]:{config.port}"
        self.keys = list(self._find(self.name))
        if self.name != plain and all(key.marker for key in self.keys):  # as OpenSSH does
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
