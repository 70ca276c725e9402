"""Tells which variables count for code that goes through the whole environment, on the master and on hosts alike."""

from __future__ import annotations

import fnmatch
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_PART_OF_NAME = r"\b(?:_?[A-Z][A-Z0-9_]+|[a-z][a-z0-9_]*_)\b"
_LONGEST_TEXT = 200  # a longer string is prose or data


def variables_sought(texts: Iterable[str]) -> list[str]:
    """What code with these strings may pick out: patterns such as `APP_*` and `*_DIR`, then the names that fit.

    The other variables cannot count, since some of them differ at each login.
    """
    words = {word.upper() for text in texts if len(text) < _LONGEST_TEXT for word in re.findall(_PART_OF_NAME, text)}
    patterns = ["*" + word if word[0] == "_" else word + "*" for word in sorted(words)]
    return patterns + [name for pattern in patterns for name in fnmatch.filter(os.environ, pattern)]
