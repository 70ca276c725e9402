"""Reads the `ssh` section of a hosts file, and refuses options that would skip the host key or break a login."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable

from pwflow.config.yamlfile import Node
from pwflow.errors import suggest

SSH_KEYS = ("options", "transport")
TRANSPORTS = ("openssh", "paramiko")

ALWAYS = {  # every login sets these, whatever the user's ssh config says
    "BatchMode": "yes",
    "StrictHostKeyChecking": "yes",
    "NoHostAuthenticationForLocalhost": "no",
    "ClearAllForwardings": "yes",
    "PermitLocalCommand": "no",
    "RequestTTY": "no",
    "Tunnel": "no",
}
ALWAYS_IF_KNOWN = {  # and these, unless its OpenSSH is too old to know the keyword
    "RemoteCommand": "none",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
}
_WITH_VALUE = "BbcDEeFIiJLlmOoPpQRSWw"
_WITHOUT_VALUE = "46AaCfGgKkMNnqsTtVvXxYy"
_BREAKING = "DfGLMNnOQRstVWw"
_FORCED = {keyword.lower(): value for keyword, value in (ALWAYS | ALWAYS_IF_KNOWN).items()}
_HOST_KEY_KEYWORDS = ("stricthostkeychecking", "nohostauthenticationforlocalhost")
_SYNONYMS = {"true": "yes", "ask": "yes", "false": "no", "off": "no"}


def read_ssh_section(node: Node) -> tuple[tuple[str, ...], str | None]:
    """Returns the options, with each flag and each value as a word of its own, and the transport."""
    fields = node.fields(SSH_KEYS, "ssh key")
    transport = None
    if (field := fields.get("transport")) and not field.is_null:
        transport = field.text("transport").strip().lower()
        if transport not in TRANSPORTS:
            raise field.error(f"transport must be openssh or paramiko{suggest(transport[:80], TRANSPORTS)}")
    field = fields.get("options")
    return (_read_options(field) if field and not field.is_null else ()), transport


def _read_options(field: Node) -> tuple[str, ...]:
    options: list[str] = []
    current = field

    def words() -> Iterable[str]:
        nonlocal current
        if not isinstance(field.value, list):
            yield from shlex.split(field.text("options"))
            return
        for item in field.value:
            current = item
            yield item.text("an ssh option")

    try:
        for flag, value in split_options(words()):
            _check(flag, value)
            if flag in ("-F", "-i") and value and value != "none":
                value = _find_file(flag, value, field.place[0])
            if flag != "-q":  # -q would hide why a login failed
                options += [flag] if value is None else [flag, value]
    except ValueError as error:
        raise current.error(f"ssh options: {error}") from None
    return tuple(options)


def split_options(words: Iterable[str]) -> Iterable[tuple[str, str | None]]:
    """Each of ssh's flags with its value, from words such as `-4C`, `-p22` or `-o`, `Port=22`."""
    rest = iter(words)
    for word in rest:
        if not re.match("-[^-]", word):
            raise ValueError(f"{word[:80]!r} is not an option; a keyword of ssh's config goes after -o")
        for end, letter in enumerate(word[1:], 2):
            if letter in _WITH_VALUE:
                value = word[end:].strip() or next(rest, "")
                if not value or not value.isprintable():
                    raise ValueError(f"-{letter} needs a value, on one line")
                yield f"-{letter}", value
                break
            if letter not in _WITHOUT_VALUE:
                raise ValueError(f"ssh has no option -{letter} (in {word[:80]!r})")
            yield f"-{letter}", None


def split_keyword(line: str) -> tuple[str, str]:
    """Splits `Port=22` or `Port 22` into the keyword in lower case and the rest."""
    found = re.fullmatch(r"\s*(\w+)(?:\s*=|\s)(.+)", line.rstrip())
    if not found:
        raise ValueError(f"{line.strip()[:80]!r} is not a keyword with a value, like Port=22")
    return found[1].lower(), found[2].strip()


def _check(flag: str, value: str | None) -> None:
    if flag[1] in _BREAKING:
        raise ValueError(f"{flag} cannot be used: pwflow needs a plain connection to its own command")
    if flag != "-o" or value is None:
        return
    keyword, setting = split_keyword(value)
    setting = setting.strip("\"'").lower()
    if keyword in _FORCED and _SYNONYMS.get(setting, setting) != _FORCED[keyword]:
        if keyword in _HOST_KEY_KEYWORDS:
            raise ValueError(f"'{value}' is refused: host keys are always checked. Add the keys to known_hosts")
        raise ValueError(f"'{value}' cannot be used: pwflow needs it to be '{_FORCED[keyword]}'")


def _find_file(flag: str, path: str, hosts_file: str) -> str:
    """Makes the path absolute, since a branch runs ssh from another folder."""
    if flag == "-i" and path.startswith(("~", "%", "$")):  # ssh expands these, on whichever machine it runs
        return path
    for folder in ("", os.path.dirname(hosts_file)):
        if os.path.exists(found := os.path.join(folder, os.path.expanduser(path))):
            return os.path.abspath(found)
    if flag == "-F":
        raise ValueError(f"the ssh config '{path}' does not exist")
    return path
