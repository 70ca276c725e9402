"""Keeps the passwords, tokens and signatures that URLs spell out from being shown or stored."""

from __future__ import annotations

import re

URL_SECRET = "${URL_SECRET}"
_LOGIN = r"(://[^/:@]*:|https?://(?=[^/:@]+@))([^/]+)(?=@)"  # a web address may have a token in place of a user
_IN_QUERY = r"""(?i)([?&][\w-]*(?:token|secret|pass|password|pwd|key|credential|auth|sig|signature)=)([^&#"';)]+)"""


def hide_logins(text: str, stand_in: str | None = None) -> str:
    """Drops each URL's login, and a web address's query.

    A command has to stay readable, so with a `stand_in` just the secrets are replaced, unless they name a variable.
    """

    def hide(found: re.Match[str]) -> str:
        pieces = found[2].split("\0")  # every other one is a name that a mask has put there
        is_spelt = any(re.sub(r"""\$\{?\w+\}?|["']""", "", piece) for piece in pieces[::2])
        return f"{found[1]}{stand_in}" if is_spelt else found[0]

    def in_url(url: re.Match[str]) -> str:
        if stand_in:
            return re.sub(_IN_QUERY, hide, re.sub(_LOGIN, hide, url[0]))
        return re.sub(r"(?i)(https?://[^?]*)\?[^\"']*", r"\1", re.sub(r"(?<=://)[^/]*@", "", url[0]))

    return re.sub(r"(?<!\w)\w+://\S+", in_url, text) if "://" in text else text
