"""The lines of other tools' host lists, put into the form that `entries.read_line` reads."""

from __future__ import annotations

import re

from pwflow.errors import Place, PwflowError

MAX_CORES_AFTER_COLON = 1024  # more is a port

_SSH_FLAGS = {"-p": "port", "-l": "user"}
_ADDRESS = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]+"
_NO_OTHER_MACHINE = r"127\.|0\.|255\.|::1$|f[ef]0"
_WITH_NUMBER = re.compile(
    r"(?P<user>[^\s@]+@)?(?:\[(?P<v6>[0-9a-fA-F:]+)\]|(?P<name>[^\s:/]+)):(?P<number>[0-9]{1,9})"
    r"(?P<login> [a-z_][\w.-]*)?"
)


def gives_port(line: str) -> bool:
    """Whether this is pssh's `[user@]host:port [user]`, and not MPICH's `host:cores`."""
    found = _WITH_NUMBER.fullmatch(line)
    if not found:
        return False
    number = int(found["number"])
    return bool(number > MAX_CORES_AFTER_COLON or found["v6"] or found["login"] or (found["user"] and number == 22))


def own_lines(line: str, place: Place, has_ports: bool = False) -> list[str]:
    """One for each host that the line gives. `has_ports` says that another line of the file `gives_port`."""
    words = re.sub("^ssh:(?=[A-Za-z])", "", line).split()  # pdsh may name the way to log in
    line = " ".join(words)
    if (found := _WITH_NUMBER.fullmatch(line)) and (gives_port(line) or (has_ports and found["number"] == "22")):
        user = f" user={found['login'].strip()}" if found["login"] else ""
        return [f"{found['user'] or ''}{found['v6'] or found['name']} port={found['number']}{user}"]
    if re.match(r"@[\w+-]+/|[0-9]+/|:$|(\S*/)?ssh (?![0-9]+$|\w+=)", line):
        return [_of_gnu_parallel(line, place)]
    if len(words) in (3, 4) and words[1].isdigit() and "@" in words[2] and "=" not in words[2]:  # Grid Engine
        return [" ".join(words[:2])]
    if re.fullmatch(r"[0-9]+\*[^\s:*]+(:([0-9]+\*)?[^\s:*]+)*", line):  # as LSF's bjobs prints them
        return [f"{name} {cores or 1}" for cores, _, name in (part.rpartition("*") for part in line.split(":"))]
    if re.fullmatch(r"[A-Za-z][^\s=]* [0-9]+( [A-Za-z][^\s=]* [0-9]+)+", line):  # LSB_MCPU_HOSTS
        return [f"{name} {cores}" for name, cores in zip(words[::2], words[1::2], strict=True)]
    if re.fullmatch(rf"({_ADDRESS})( [A-Za-z][\w.-]*)+", line) and not re.match(_NO_OTHER_MACHINE, line):
        return [words[1]]  # as in /etc/hosts, though that file itself lists much that runs no task
    if any(word.startswith("np=") for word in words):  # Torque's list of nodes, whose other words are properties
        labels = [word for word in words[1:] if "=" not in word]
        return [" ".join(word for word in words if word not in labels) + f" labels={','.join(labels)}" * bool(labels)]
    if len(words) > 1 and "=" not in line and all(word[0].isalpha() for word in words):
        # Names side by side, as in LSB_HOSTS, are told from prose by differing only in their numbers.
        if len({re.sub("[0-9]+", "0", word) for word in words}) == 1:
            return words
    return [line]


def _of_gnu_parallel(line: str, place: Place) -> str:
    """`[@group+group/][cores/][ssh options] host`, where the host `:` is this machine."""
    groups, cores, login = re.fullmatch(r"(?:@([\w+-]+)/)?(?:([0-9]+)/)?(.*)", line).groups()  # type: ignore[union-attr]
    *command, name = re.sub(r" (-[pl])(?=\S)", r" \1 ", login).split() or [""]
    keys = {"cores": cores, "labels": groups and groups.replace("+", ",")}
    flags, values = command[1::2], command[2::2]
    if command and (command[0].rpartition("/")[2] != "ssh" or len(flags) != len(values) or {*flags} - {*_SSH_FLAGS}):
        raise PwflowError("only 'ssh' with -p and -l is understood here; put the rest in your ssh config", place)
    keys |= {_SSH_FLAGS[flag]: value for flag, value in zip(flags, values, strict=True)}
    if not command and re.fullmatch(r"[^:]+:[0-9]+", name):
        name, keys["port"] = name.split(":")
    return " ".join(["localhost" if name == ":" else name, *(f"{key}={value}" for key, value in keys.items() if value)])
