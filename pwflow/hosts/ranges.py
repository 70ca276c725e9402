"""Host names and their ranges. What leaves here is safe as a word of ssh's, or of a shell's. Errors are ValueError."""

from __future__ import annotations

import itertools
import re

MAX_HOSTS = 100_000

_MAX_NAME = 253
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# ssh takes more, but that would be a pattern to it, or syntax to the shell that runs a ProxyCommand.
_ALIAS = re.compile(r"\w[\w.+%=~^!#:/-]*")
_USER = re.compile(r"\w[\w.@+%=~^!#:/\\-]{0,255}(?<!\\)")
_GROUP = re.compile(r"\[\[([^\[\]]*)\]\]|\[([^\[\]]*)\]")
_MEMBER = re.compile(r"(?:\[[^\]]*\]?|[^,\[])+")


def check_name(name: str) -> str:
    """For a machine's own name."""
    if not _NAME.fullmatch(check_alias(name)) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits, '.', '_' and '-' (not '-' or '.' first)")
    return check_alias(name)


def check_alias(name: str) -> str:
    """For what is given to ssh."""
    if len(name) > _MAX_NAME:
        raise ValueError(f"the host name '{name[:20]}...' is longer than the limit of {_MAX_NAME} characters")
    if not _ALIAS.fullmatch(name) and not is_ipv6(name):
        raise ValueError(f"{name!r} is not a host name: use letters, digits and, after the first, any of ._-+%=~^!#:/")
    return "localhost" if name.lower() == "localhost" else name


def check_user(user: str) -> str:
    if not _USER.fullmatch(user):
        raise ValueError(
            f"{user[:80]!r} is not a user name: use letters, digits and, after the first, signs such as ._-+@"
        )
    return user


def is_ipv6(name: str) -> bool:
    if name.count(":") < 2 or not re.fullmatch(r"[0-9A-Fa-f:.]+(%\w+)?", name):
        return False
    import ipaddress

    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return True


def expand_names(pattern: str) -> list[str]:
    """The names in `node[01-16]`, `n[1-3,7]`, `r[a-c]n[1-2]`, Pwrake's `n[[01-16]]`, or several with commas between."""
    members = [member.strip() for member in _MEMBER.findall(pattern)] or [pattern]
    names: list[str] = []
    for member in members:
        if len(members) > 1 and member.isdigit():
            raise ValueError(f"is '{member}' a host or a number of cores? Put a space, not a comma, before cores")
        names += map(check_alias, _expand(member, MAX_HOSTS - len(names)))
    return names


def _expand(pattern: str, room: int) -> list[str]:
    pieces = _GROUP.split(pattern)  # text, then a double or a single group, then text again
    if any("[" in text or "]" in text for text in pieces[::3]):
        raise ValueError(f"the brackets in {pattern[:80]!r} do not pair up; write a range like node[01-16]")
    choices = [[pieces[0]]]
    total = 1
    for double, single, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        values: list[str] = []
        for part in (double or single or "").split(","):
            numbers, form = _span(part.strip())
            if total * (len(values) + numbers.stop - numbers.start) > room:
                raise ValueError(f"{pattern[:80]!r} expands to more than the limit of {MAX_HOSTS:,} hosts")
            values += (format(number, form) for number in numbers)
        total *= len(values)
        choices += values, [text]
    check_alias("".join(values[-1] for values in choices))  # before a long name is built many times over
    return ["".join(parts) for parts in itertools.product(*choices)]


def _span(part: str) -> tuple[range, str]:
    """The numbers in `01-16`, Ansible's `01:16`, `7` or `a-d`, and the format that writes one."""
    if found := re.fullmatch(r"([0-9]{1,20})(?: *[-:] *([0-9]{1,20}))?", part):
        first, last, form = int(found[1]), int(found[2] or found[1]), f"0{len(found[1])}d"
    elif re.fullmatch(r"[a-z]([-:][a-z])?|[A-Z]([-:][A-Z])?", part):
        first, last, form = ord(part[0]), ord(part[-1]), "c"
    else:
        raise ValueError(f"[{part[:80]}] is not a range; write it like [01-16], [1-3,7] or [a-d]")
    if first > last:
        raise ValueError(f"the range [{part}] runs backwards")
    return range(first, last + 1), form
