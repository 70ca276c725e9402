"""The `pwflow` command: picks the front end and the mode, and turns their end into a message and an exit status.

Each mode's module is imported only when that mode is chosen, so that none pays for another's start-up.
"""

from __future__ import annotations

import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import NoReturn

from pwflow.cli.arguments import RUN_MODES, UserRequest, parse_arguments
from pwflow.config.settings import SETTINGS_FILES, WORKFLOW_FILES
from pwflow.errors import LostOutput, PwflowError
from pwflow.frontends.makefile import MAKE_PROGRAMS, SUBMAKE, USUAL_NAMES
from pwflow.remote.files.caching import refresh_folders
from pwflow.version import __version__

_REFUSED = 2
_LIKE_A_WORKFLOWFILE = r"(?i)workflowfile(\.\w+)?|.*\.py"
_LIKE_A_MAKEFILE = r"(?i)(gnu)?makefile([._-].*)?|.*\.(mk|mak|make|makefile)(\.\d+)?|-"
_DECLARATION = rb"(?m)^(@|\w+ *= *)?(file|rule|task|include|param)\(|^with namespace\(|^(from|import) pwflow\b"
_CALL_OR_IMPORT = rb"(?m)^\s*@?(\w+\.)?(file|rule|task)\(.*['\"]|^(from \S+ )?import \w"
_FOLDER_OR_FILE_FLAG = r"(?s)(--(?:directory|file|makefile)(?:=|$)|-[bBdeikLmnpqrRsStwyTP]*[Cf])(.*)"
_AT_A_LIMIT = "can't start new thread|Resource temporarily unavailable|failed to map segment"
_LOOKED_AT = 1 << 20  # the bytes by which a file's language is judged


def main() -> NoReturn:
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        # Workers take file names as UTF-8 whatever their locale, and the master has to name the same files.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _prepare_streams()
    try:
        if "--completion" not in sys.argv and is_for_make(sys.argv[0], sys.argv[1:]):
            gc.disable()  # a make has millions of objects, and next to no garbage
            from pwflow.cli.make_command import run_make

            re.compile(_FOLDER_OR_FILE_FLAG)  # once, and not in each forked make
            status = run_make(sys.argv[0], sys.argv[1:], _dispatch)
        else:
            status = _dispatch(parse_arguments(sys.argv[1:]))
        sys.stdout.flush()
    except PwflowError as error:
        status = _REFUSED
        _complain(error)
    except KeyboardInterrupt as interrupt:
        status = 128 + getattr(interrupt, "signal", signal.SIGINT)
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except (MemoryError, RuntimeError, BlockingIOError, ImportError) as error:
        if not (isinstance(error, MemoryError) or re.search(_AT_A_LIMIT, str(error))):
            raise
        status = _REFUSED
        cause = str(error) or "out of memory"
        _complain(PwflowError(f"{cause}; a limit on processes or memory is too low: see `ulimit -u` and `ulimit -v`"))
    # Python's own exit would free a large graph object by object, which takes a fifth as long as checking it.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, LostOutput):
            stream.flush()
    os._exit(status)


@cache  # a forked make inherits them
def _prepare_streams() -> None:
    _fill_closed_streams()
    _name_write_errors()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def _fill_closed_streams() -> None:
    """Opens /dev/null for each closed standard stream, or the journal could become descriptor 1 and be printed to."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w")
    sys.stderr = sys.stderr or open(os.devnull, "w")


def _name_write_errors() -> None:
    """Make every `print` that meets a full disk raise LostOutput, which no other file's OSError can be taken for."""
    file = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    write = file.write

    def checked_write(data: bytes) -> int:
        try:
            return write(data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise LostOutput(error) from None

    file.write = checked_write  # type: ignore[method-assign]


def _dispatch(request: UserRequest) -> int:
    if request.mode == "version":
        print(f"pwflow {__version__}")
        return 0
    if request.mode == "help":
        from pwflow.cli.help import help_text

        print(help_text(everything="all" in request.targets), end="")
        return 0
    if request.mode == "completion":
        from pwflow.cli.completion import complete

        return complete(request, _target_names)
    from pwflow.cli.config import load_settings, show_config

    try:
        os.chdir(request.directory or os.getcwd())
    except OSError as error:
        raise PwflowError(f"cannot change to {request.directory or 'the current folder'}: {error.strerror}") from None
    if request.mode in RUN_MODES:
        from pwflow.cli.run_modes import look

        return look(request)
    settings, origins = load_settings(request.flags, request.params)
    if request.mode == "how":
        from pwflow.cli.run_modes import tell_how

        return tell_how(request, settings.hash_limit)
    if request.mode == "show_config":
        print(show_config(settings, origins), end="")
        return 0
    if request.replays:
        from pwflow.cli.simulating import simulate

        return simulate(request, settings, None)
    if request.mode in ("check_hosts", "clear_mounts", "join", "drain", "cache_trim", "archive_pending"):
        from pwflow.cli import site_modes

        return site_modes.perform(request, settings)
    from pwflow.cli import workflow_modes

    return workflow_modes.perform(request, settings)


def _target_names(request: UserRequest) -> Iterable[str]:
    from pwflow.cli.config import load_settings

    if is_for_make(sys.argv[0], ["-f", str(request.flags["file"])] if "file" in request.flags else []):
        from pwflow.cli.make_command import makefile_targets

        return makefile_targets(load_settings(request.flags)[0])
    from pwflow.cli.workflow_modes import target_names

    return target_names(load_settings(request.flags, request.params)[0])


def _complain(error: PwflowError) -> None:
    import linecache

    text = f"pwflow: {error}"
    path, number = error.place or ("", 0)
    if number and not path.startswith(".pwflow") and (line := linecache.getline(path, number).strip()):
        line = "".join(letter if letter.isprintable() else " " for letter in line)
        first, _, rest = text.partition("\n")
        text = f"{first}\n    {line[:200]}\n{rest}".rstrip()
    with suppress(OSError):
        print(text, file=sys.stderr)


def is_for_make(program: str, argv: list[str]) -> bool:
    """Whether a Makefile is meant. This is settled before the line is parsed, since make has flags of its own."""
    folder, files = _folder_and_files(argv)
    refresh_folders([folder, os.path.join(folder, ".pwflow")])  # this is the command's first look at the project
    speaks_as_make = os.path.basename(program) in MAKE_PROGRAMS or SUBMAKE in os.environ
    if not files and not speaks_as_make:
        files = _file_in_settings(folder)
    if files:
        return _is_makefile(os.path.join(folder, os.path.expanduser(files[0])), speaks_as_make)
    if speaks_as_make:
        return True
    if any(os.path.lexists(os.path.join(folder, name)) for name in WORKFLOW_FILES):
        return False
    needs_no_file = any(re.match("--eval|-E|--print-data-base|-[a-zA-Z]*p[a-zA-Z]*$", word) for word in argv)
    return needs_no_file or any(os.path.lexists(os.path.join(folder, name)) for name in USUAL_NAMES)


def _folder_and_files(argv: list[str]) -> tuple[str, list[str]]:
    """The values of -C, joined, and those of -f."""
    given: dict[str, list[str]] = {"C": [], "f": []}
    words = iter(argv)
    for word in words:
        if word == "--":
            break
        if word[:1] == "-" and (found := re.fullmatch(_FOLDER_OR_FILE_FLAG, word)):
            letter = "C" if found[1].startswith("--d") or found[1][-1] == "C" else "f"
            given[letter].append(found[2] or next(words, ""))
    return os.path.join("", *map(os.path.expanduser, given["C"])), given["f"]


def _file_in_settings(folder: str) -> list[str]:
    for name in SETTINGS_FILES:
        if os.path.isfile(path := os.path.join(folder, name)):
            from pwflow.config.yamlfile import load_yaml

            try:
                settings = load_yaml(path).plain()
            except PwflowError:
                continue  # load_settings reports it
            if isinstance(settings, dict):
                return [value for key, value in settings.items() if key.lower() == "file" and isinstance(value, str)]
    return []


def _is_makefile(path: str, speaks_as_make: bool) -> bool:
    name = os.path.basename(path)
    if re.fullmatch(_LIKE_A_WORKFLOWFILE, name):
        return False
    if speaks_as_make or re.fullmatch(_LIKE_A_MAKEFILE, name) or path == "/dev/null":
        return True
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)  # a pipe can be read only once
    try:
        with open(path, "rb") as file:
            content = file.read(_LOOKED_AT).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return False
    if re.search(_DECLARATION, content) or b"\0" in content.partition(b"\n")[0]:
        return False
    return not _is_python(content) and bool(re.search(rb"(?m)^[^#\s][^\n]*[:=]|^[-s]?include |^\$[({]", content))


def _is_python(content: bytes) -> bool:
    """Whether this is Python that calls or imports something. `all: a` and `x = 1` parse too, but declare nothing."""
    if re.search(_CALL_OR_IMPORT, content) and b"$(" not in content:
        return True
    import ast

    try:
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError, RecursionError):
        return False
