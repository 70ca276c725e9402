"""Reads make's flags from the command line and from MAKEFLAGS, and writes them to MAKEFLAGS for nested makes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator

from pwflow.errors import PwflowError
from pwflow.frontends.makefile.expansion import parse_assignment
from pwflow.frontends.makefile.text import to_system

_NONE, _REQUIRED, _OPTIONAL = range(3)
# The attribute of `MakeOptions` ("not" turns it off), the spellings, and whether the flag takes a value.
_FLAGS = [
    ("ignored", "b m", _NONE),
    ("always_make", "B always-make", _NONE),
    ("directories", "C directory", _REQUIRED),
    ("debug_all", "d", _NONE),
    ("debug_levels", "debug", _OPTIONAL),
    ("environment_overrides", "e environment-overrides", _NONE),
    ("evaluations", "E eval", _REQUIRED),
    ("files", "f file makefile", _REQUIRED),
    ("help", "h help", _NONE),
    ("ignore_errors", "i ignore-errors", _NONE),
    ("include_folders", "I include-dir", _REQUIRED),
    ("jobs", "j jobs", _OPTIONAL),
    ("jobserver", "jobserver-auth jobserver-fds", _REQUIRED),
    ("jobserver_style", "jobserver-style", _REQUIRED),
    ("keep_going", "k keep-going", _NONE),
    ("load", "l load-average max-load", _OPTIONAL),
    ("symlink_times", "L check-symlink-times", _NONE),
    ("dry", "n just-print dry-run recon", _NONE),
    ("old_files", "o old-file assume-old", _REQUIRED),
    ("output_sync", "O output-sync", _OPTIONAL),
    ("print_database", "p print-data-base", _NONE),
    ("question", "q question", _NONE),
    ("no_rules", "r no-builtin-rules", _NONE),
    ("no_variables", "R no-builtin-variables", _NONE),
    ("silent", "s silent quiet", _NONE),
    ("not keep_going", "S no-keep-going stop", _NONE),
    ("touch", "t touch", _NONE),
    ("trace", "trace", _NONE),
    ("version", "v version", _NONE),
    ("print_directory", "w print-directory", _NONE),
    ("not print_directory", "no-print-directory", _NONE),
    ("new_files", "W what-if new-file assume-new", _REQUIRED),
    ("warn_undefined", "warn-undefined-variables", _NONE),
    ("not silent", "no-silent", _NONE),
    ("shuffle", "shuffle", _OPTIONAL),
    ("ignored", "sync-mutex", _REQUIRED),
]
SPELLINGS = {"-" * min(len(word), 2) + word: (name, takes) for name, words, takes in _FLAGS for word in words.split()}
_NOT_HANDED_DOWN = ("directories", "files", "old_files", "new_files", "help", "version")
_SWITCHES = {name: words.split()[0] for name, words, takes in _FLAGS if takes == _NONE and name not in _NOT_HANDED_DOWN}
_DEBUG_LEVELS = {"a": "bjpw", "b": "b", "i": "b", "j": "j", "m": "b", "n": "", "p": "p", "v": "b", "w": "w"}
_SYNC_KINDS = ("none", "line", "target", "recurse")

_Flags = Iterator[tuple[str, str | None]]  # names with their values
TakeOwnFlag = Callable[[str, list[str]], bool]
"""Gets a word and the later ones, last first. For a flag of pwflow's own, it pops any value and returns True."""


class MakeOptions:
    always_make = debug_all = environment_overrides = help = ignore_errors = keep_going = symlink_times = dry = False
    print_database = question = no_rules = no_variables = silent = touch = trace = version = False
    print_directory = warn_undefined = False
    jobs: int | None = None  # the value of -j, which is 0 for no limit
    jobserver: str | None = None
    jobserver_style: str | None = None
    shuffle: str | None = None  # "reverse", "identity" or a seed
    _debugging = ""
    load: float | None = None
    output_sync: str | None = None

    def __init__(self) -> None:
        self.directories: list[str] = []  # -C
        self.evaluations: list[str] = []  # -E
        self.files: list[str] = []  # -f
        self.include_folders: list[str] = []  # -I
        self.old_files: list[str] = []  # -o
        self.new_files: list[str] = []  # -W
        self.assignments: list[str] = []
        self.goals: list[str] = []
        self.debug_levels: list[str] = []
        self.switches: list[str] = []  # the flags without a value that are in force, "not ..." ones too

    @property
    def is_pretending(self) -> bool:
        """Whether -n, -t or -q is given, under which only recursive commands run."""
        return self.dry or self.touch or self.question

    @property
    def holds_output(self) -> bool:
        return self.output_sync not in (None, "none") and self.jobs not in (None, 1)

    def shows(self, level: str) -> bool:
        """Whether debugging output of this kind is wanted: basic, jobs, print or why, by its first letter."""
        return self.debug_all or level in self._debugging

    def assigned_values(self) -> dict[str, str]:
        """The command line's variables, which are exported, and so are masked in the run log."""
        pairs = (to_system(text).partition("=") for text in self.assignments)
        return {name.strip(":+?! "): value for name, _, value in pairs}

    def copy(self) -> MakeOptions:
        other = MakeOptions()
        vars(other).update({name: value[:] if type(value) is list else value for name, value in vars(self).items()})
        return other

    def take_arguments(self, argv: list[str], take_own: TakeOwnFlag) -> None:
        """Read the command line. Raises PwflowError."""
        for name, value in _scan(argv[::-1], take_own):
            self.set_flag(name, value)
        self.imply_no_rules()

    def imply_no_rules(self) -> None:
        if self.no_variables:
            self.set_flag("no_rules")

    def take_makeflags(self, text: str, standing: Collection[str] = ()) -> None:
        """Read the value of MAKEFLAGS, which cannot reverse the `standing` switches.

        What is not understood may be meant for another make, and is passed over.
        """
        if not text:
            return
        words = [re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?:\\.|[^ \t])+", text.strip(), re.DOTALL)]
        if words and words[0][0] != "-" and "=" not in words[0]:
            words[0] = "-" + words[0]
        rest = words[::-1]
        while rest:
            try:
                for name, value in _scan(rest, lambda *_: False):
                    is_refused = name in _NOT_HANDED_DOWN or _opposite(name) in standing
                    if not is_refused and (name != "word" or parse_assignment(value or "")):
                        self.set_flag(name, value)
            except PwflowError:
                pass

    def set_flag(self, name: str, value: str | None = None) -> None:
        if name == "word":
            if value:
                (self.assignments if parse_assignment(value) else self.goals).append(value)
        elif name == "jobs":
            if value is not None and not (value.isdigit() and value.isascii() and int(value)):
                raise PwflowError("the '-j' option requires a positive integer argument")
            self.jobs = int(value or 0)
        elif name == "load":
            number = re.match(r"[0-9]*\.?[0-9]+", value or "")
            self.load = float(number[0]) if number else None
        elif name == "output_sync":
            if (value or "target") not in _SYNC_KINDS:
                raise PwflowError(f"unknown output-sync type '{value}'")
            self.output_sync = value or "target"
        elif name in ("jobserver", "jobserver_style"):
            setattr(self, name, value)
        elif name == "shuffle":
            mode = (value or "random").lower()
            if not re.fullmatch("random|reverse|identity|none|[0-9]+", mode):
                raise PwflowError(f"invalid shuffle mode: '{value}'")
            self.shuffle = {"random": str(int.from_bytes(os.urandom(4), "big")), "none": None}.get(mode, mode)
        elif name == "debug_levels":
            self._debug(value or "basic")
        elif type(values := getattr(self, name, None)) is list:
            if name != "include_folders" or value not in values:
                values.append(value)
        elif name != "ignored":
            setattr(self, name.removeprefix("not "), not name.startswith("not "))
            if name not in self.switches:
                self.switches = [other for other in self.switches if other != _opposite(name)] + [name]
                self._debugging += "pw" * (name == "trace")

    def _debug(self, levels: str) -> None:
        if levels in self.debug_levels:
            return
        for level in re.findall(r"[^, ]+", levels.lower()):
            if level[0] not in _DEBUG_LEVELS:
                raise PwflowError(f"unknown debug level specification '{level}'")
            self._debugging = self._debugging + _DEBUG_LEVELS[level[0]] if level[0] != "n" else ""
        self.debug_levels.append(levels)

    def as_flags(self) -> tuple[str, str]:
        """For MAKEFLAGS: the one-letter switches, and the other flags."""
        switches = [word for name, word in _SWITCHES.items() if name in self.switches and getattr(self, name, True)]
        others = ["-I" + escaped(folder) for folder in self.include_folders]
        others += [] if self.jobs is None else [f"-j{self.jobs or ''}"]
        others += [] if self.load is None else [f"-l{self.load:g}"]
        others += ["-O" + self.output_sync] if self.output_sync else []
        others += ["--debug=" + escaped(levels) for levels in self.debug_levels]
        others += ["--jobserver-auth=" + escaped(self.jobserver)] if self.jobserver else []
        others += ["--" + word for word in switches if len(word) > 1]
        others += ["--shuffle=" + self.shuffle] if self.shuffle else []
        return "".join([word for word in switches if len(word) == 1]), "".join([" " + word for word in others])


def _opposite(switch: str) -> str:
    return switch.removeprefix("not ") if switch.startswith("not ") else "not " + switch


def escaped(text: str) -> str:
    return re.sub(r"[ \t\\]", r"\\\g<0>", text).replace("$", "$$")


def _scan(rest: list[str], take_own: TakeOwnFlag) -> _Flags:
    """Yield each flag's name and value, popping the words from the end of `rest`. A goal or assignment is a "word"."""
    while rest:
        word = rest.pop()
        if word == "--":
            while rest:
                yield "word", rest.pop()
        elif word.startswith("--"):
            spelling, equals, value = word.partition("=")
            if spelling in SPELLINGS or not take_own(word, rest):
                yield from _option(_completed(spelling), value if equals else None, rest, take_own)
        elif word.startswith("-"):
            for end, letter in enumerate(word[1:], 2):
                if "-" + letter not in SPELLINGS:
                    if not take_own("-" + word[end - 1 :], rest):
                        raise PwflowError(f"invalid option -- '{letter}'")
                    break
                takes_rest = SPELLINGS["-" + letter][1] != _NONE
                yield from _option("-" + letter, word[end:] or None if takes_rest else None, rest, take_own)
                if takes_rest:
                    break
        else:
            yield "word", word


def _completed(spelling: str) -> str:
    """The full spelling of a long option, which may have been abbreviated."""
    if spelling in SPELLINGS:
        return spelling
    meant = {SPELLINGS[known]: known for known in SPELLINGS if known.startswith(spelling)}
    if len(meant) != 1:
        raise PwflowError(f"option '{spelling}' is ambiguous" if meant else f"unrecognized option '{spelling}'")
    return next(iter(meant.values()))


def _option(spelling: str, value: str | None, rest: list[str], take_own: TakeOwnFlag) -> _Flags:
    name, takes = SPELLINGS[spelling]
    if takes == _NONE and value is not None:
        raise PwflowError(f"option '{spelling}' doesn't allow an argument")
    if takes == _REQUIRED and value is None:
        if not rest:
            raise PwflowError(f"option '{spelling}' requires an argument")
        value = rest.pop()
    if takes == _REQUIRED and not value:
        raise PwflowError(f"the '{spelling}' option requires a non-empty string argument")
    if name == "jobs" and take_own("-j" + (value or ""), rest):
        return
    if value is None and rest and name in ("jobs", "load"):
        if re.fullmatch("[0-9]+" if name == "jobs" else "[0-9.].*", rest[-1]):
            value = rest.pop()
    yield name, value
