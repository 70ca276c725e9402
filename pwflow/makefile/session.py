"""One make from start to end: its flags, its readings of the makefiles, and its exit status."""

from __future__ import annotations

import gc
import signal
import sys
from collections.abc import Callable

from pwflow.makefile.build import Aborted, Build
from pwflow.makefile.building.remaking import FAILED
from pwflow.makefile.context import Context
from pwflow.makefile.loading import Loaded
from pwflow.makefile.options import Options
from pwflow.makefile.reading.reader import LARGEST_MAKEFILE
from pwflow.makefile.voice import Stop

_MOST_READINGS = 1000

Look = Callable[[Loaded, Build], int]
"""What is done in place of making the goals."""


def make(context: Context, options: Options, check: Callable[[Build], object], look: Look | None = None) -> int:
    """`check` sees each reading of the makefiles before anything is made."""
    # Makefiles loop by recursive calls. Before 3.11 each Python call takes room on the C stack.
    sys.setrecursionlimit(200_000 if sys.version_info >= (3, 11) else 12_000)
    gc.disable()  # millions of objects, and next to no garbage
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, children have no status
    session = _Session(context, options)
    status, outcome = FAILED, "failed"
    try:
        status = session.run(check, look)
        outcome = "failed" if status else "done"
    except (Stop, RecursionError) as error:
        context.voice.report(error)
    except Aborted:
        pass
    except KeyboardInterrupt:
        outcome = "interrupted"
        raise
    finally:
        session.end_reading(is_interrupted=outcome == "interrupted")
        context.close(outcome)
        context.voice.leave()
    if context.voice.lost_output:
        context.voice.complain("write error: stdout")
        return status or 1
    return status


class _Session:
    def __init__(self, context: Context, options: Options) -> None:
        self._context = context
        self._options = options
        self._loaded: Loaded | None = None
        self._build: Build | None = None

    def run(self, check: Callable[[Build], object], look: Look | None) -> int:
        if self._options.files.count("-") > 1:
            raise Stop("Makefile from standard input specified twice.")
        standard_input = b""
        if "-" in self._options.files:
            with open(0, "rb", closefd=False) as file:
                standard_input = file.read(LARGEST_MAKEFILE + 1)
        for restarts in range(_MOST_READINGS):
            self._loaded = loaded = Loaded(self._context, self._options.copy(), restarts, standard_input)
            self._build = build = Build(self._context, loaded)
            check(build)
            if not build.remake_makefiles(is_first_reading=not restarts):
                return look(loaded, build) if look else build.make_goals()
            self.end_reading(is_interrupted=False)
            gc.collect()
        raise Stop(f"the makefiles have been remade {_MOST_READINGS:,} times, and are still out of date")

    def end_reading(self, is_interrupted: bool) -> None:
        loaded, build, self._loaded, self._build = self._loaded, self._build, None, None
        if loaded and build and build.remaker.intermediates:
            from pwflow.makefile.running.leftovers import remove_intermediates

            voice = self._context.voice
            remove_intermediates(build.remaker.intermediates, loaded.database, loaded.options, voice, is_interrupted)
        if loaded and loaded.options.print_database:
            from pwflow.makefile.listing import describe_database

            self._context.voice.print("\n".join(describe_database(loaded)))
