"""The command's own remarks, on standard error."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    sys.stdout.flush()  # so that the two keep their order in one file
    with suppress(OSError):  # the terminal has closed, and there may be tasks to hand back
        print("pwflow: " + text, file=sys.stderr)
