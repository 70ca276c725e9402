"""The model that every language's reader acts on: a process with its folder and variables, and the project's files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import islice, product
from typing import Any, NamedTuple, Protocol

from pwflow.model.paths import key_of, parents_of
from pwflow.remote.finding import Listings, starting_with
from pwflow.remote.variables import variables_sought

UNKNOWN = "\x01"
"""Stands for a piece of text that only the running task knows."""
WORKED_OUT = UNKNOWN * 2
"""Such a piece that comes from a count, a sum or a file's content, and so need not be any word of the task."""
VARIABLE_START, VARIABLE_END = "\x02", "\x03"
"""Enclose the name of a variable of the environment, where its value is still to be filled in."""

LEAD = "\x04"
"""Among `circumstances`, comes before a path or glob that may stand for files that are read."""
WRITTEN_IN = "\x05"
"""Among `circumstances`, comes before a folder or glob that may stand for files that are written."""

_LONGEST_SCRIPT = 2**20
"""Only this many bytes of a script are read. What follows is usually data, such as the archive in an installer."""
INPUT, OUTPUT = "pwflow-input.x", "pwflow-output.x"
"""Stand for the declared paths in a command, so that all the tasks of a rule have the same text."""
has_stand_in = re.compile(r"pwflow-input|pwflow_\d+_wild").search
"""Whether a path holds `INPUT` or the stand-in for a wildcard, so that only a task can say if it is a file."""
MOST_VALUES = 200
"""A variable or an expression keeps at most this many of the values that it may have."""
_LONGEST = 2**17

Strings = tuple[str, ...]
"""The values that a variable or an expression may have."""

_LIKE_A_PATH = re.compile(r"(?!-)[\w.+~/@%-]*(?:\.[A-Za-z]\w*|/[\w.+-]*[\w+-])")
_may_be_name = re.compile(r"(?!/)(?=.*[^\W\d])[\w ./+-]+").fullmatch
_NO_PATH = re.compile("[\0-\x1f\ud800-\udc7f\udd00-\udfff]|://")  # UNKNOWN is a control character too
_PARTLY_KNOWN = re.compile(rf"(?=.*\w)[\w.+/-][\w .+/{UNKNOWN}-]*").fullmatch
# An unknown start may be that of any path, so only one known piece can follow it.
_KNOWN_PIECE = re.compile(rf"{UNKNOWN}+((?=.*[^\W_])[\w.+/-]+)({UNKNOWN}*)").fullmatch
_PATH_IN_TEXT = re.compile(r"[\w./+-]*\.[A-Za-z]\w*")
_SEPARATORS = re.compile(r"[=,:@;]")
_GLUED_OPTION = re.compile(r"-[A-Za-z].")


_SUFFIXES = {
    **dict.fromkeys("sh bash zsh ksh sbatch slurm pbs".split(), "shell"),
    **dict.fromkeys("R r Rscript Rmd rmd qmd".split(), "r"),
    **dict.fromkeys("pl pm".split(), "perl"),
    **dict.fromkeys("jl rb js mjs lua awk gp gnuplot tcl".split(), "other"),
    **dict.fromkeys("py ipynb".split(), "python"),
    "m": "octave",
}
_INTERPRETERS = {
    **dict.fromkeys("bash sh dash zsh ksh".split(), "shell"),
    **dict.fromkeys("python pypy ipython".split(), "python"),
    **dict.fromkeys("Rscript R".split(), "r"),
    **dict.fromkeys("julia ruby node lua luajit gnuplot tclsh php csh tcsh".split(), "other"),
    **dict.fromkeys("octave octave-cli matlab".split(), "octave"),
    "perl": "perl",
}
# These are followed only where a compiler is given them, since tasks also write them as results.
COMPILED = {"c": re.compile(r"(?i)\.(?:[ch](?:pp|xx|c|u)?|f(?:or|\d\d)?)$").search, "tex": re.compile(r"\.tex$").search}
# Numbered files, such as o/123 or part-00017, come by the million and are data.
_COMMAND_NAME = re.compile(r"(?!.*[0-9]{3})[^\W0-9][\w+-]*")


# Patterns for the inherited variables that do not affect a result, even if its task names them.
_OF_THE_MACHINE = """
    HOME PATH USER USERNAME LOGNAME GROUPS? E?UID GID SHELL HOST HOSTNAME HOSTTYPE MACHTYPE OSTYPE PWD OLDPWD
    TMPDIR TMP TEMP TEMPDIR (LOCAL_?|P|C)?SCRATCH(_?DIR)? TERM COLORTERM NO_COLOR COLUMNS LINES DISPLAY EDITOR PAGER
    LANG LANGUAGE LC_(ALL|CTYPE|COLLATE|MESSAGES|NUMERIC|TIME|MONETARY|PAPER|NAME|ADDRESS|TELEPHONE|MEASUREMENT)
    XDG_.* SSH_.* DBUS_.* TMUX.* STY (LD|DYLD)_.* (LIBRARY_|C|MAN|PKG_CONFIG_|PYTHON|CLASS)PATH
    PERL5LIB R_LIBS.* (JAVA|CUDA|R)_HOME VIRTUAL_ENV _?CONDA_.* MAMBA_.* MODULEPATH MODULESHOME LOADEDMODULES LMOD_.*
    MAIL (?i:(HTTPS?|FTP|ALL|NO)_PROXY)
"""
_OF_THE_JOB = """
    (PWFLOW|SLURMD?|SBATCH|SRUN|SALLOC|PBS|SGE|LSB|LSF|_CONDOR|FLUX|OMPI|PMIX?|PRTE|I_MPI|HYDRA|NCCL|OMP|KMP)_.*
    JOB_ID JOB_NAME NSLOTS NHOSTS PE_HOSTFILE .*_VISIBLE_DEVICES CUDA_DEVICE_ORDER MAKEFLAGS MAKELEVEL
    (LOCAL|NODE)_RANK (LOCAL_)?WORLD_SIZE MASTER_ADDR MASTER_PORT (.*_)?(N|NUM|MAX)?(THREADS|CPUS|CORES|PROCS?)
"""
_OF_THE_SHELL = """
    _ BASH.* S?RANDOM SECONDS EPOCH(SECONDS|REALTIME) LINENO FUNCNAME PIPESTATUS PPID SHLVL SHELLOPTS IFS OPTARG OPTIND
    REPLY PS[0-4] ZSH_.*
"""
# Whole words only: AUTHOR, MAX_TOKENS and SORT_KEY are settings that change a result.
_CREDENTIALS = """
    (?i:(.*_)?(SECRETS?|CREDENTIALS?|CREDS|AUTH)(_.*)?)
    (?i:(?!(PAD|EOS|BOS|SEP|CLS|UNK|MASK|STOP)_TOKEN).*(TOKEN|PASSWORD|PASSWD|PASSPHRASE|APIKEY)(_FILE)?)
    .*_(PWD?|PAT) .*ACCESS_KEY_ID (?!(.*_)?(MIN|MAX|N|NUM|QC|FILTER|FIRST|SECOND|ONE|TWO|ONLY)_PASS).*_PASS SSHPASS
    (.*_)?(API|ACCESS|PRIVATE|SSH|GPG|SIGNING|ENCRYPTION|LICENSE|ACCOUNT|APP|MASTER|SESSION|SERVICE|DEPLOY)_KEY
    KRB5CCNAME
"""
lists_top_folder = re.compile(r"\*\*?|\*\*/\.?\*").fullmatch
"""Whether a glob gives the whole top folder. Only some of that is data, since the workflow lies there too."""
is_incidental = re.compile(
    r"(?<![^/])(?:__pycache__|\.ipynb_checkpoints|\.DS_Store|\.nfs\w+|\.[^/]+\.sw.)(?![^/])"
).search
"""Whether a path that a glob matches is one that Python, an editor or the system leaves about."""


class Process:
    """An imagined process. Its methods note in `found` what a real one would read, write or run."""

    def __init__(self, disk: ProjectFiles, languages: Languages, exported: dict[str, Strings]) -> None:
        self.disk = disk
        self.languages = languages
        self.found = Findings()
        self.folder = disk.root  # absolute, or with UNKNOWN in it
        self.script_folder = disk.root
        self.is_waiting = False  # it is in the condition of a loop, where a test for a file only passes the time
        self.constants: dict[str, Strings] = {}  # of the Python modules that it has imported
        self.exported = exported  # the variables set on top of the inherited ones; replaced, never changed in place

    def child(self) -> Process:
        """A process that adds to the same findings, but whose folder and variables are its own."""
        child = object.__new__(Process)
        vars(child).update(vars(self))
        return child

    def export(self, name: str, values: Strings) -> None:
        self.exported = {**self.exported, name: values}

    def variable(self, name: str) -> Strings:
        """The values that a variable may have, or none if it is unset. An inherited one is noted as used."""
        if name in self.exported:
            return self.exported[name]
        if name.startswith("PWFLOW_INPUT_") and name != "PWFLOW_INPUT_LIST":  # a named input of a `script`
            return self.variable("PWFLOW_INPUT")
        if name == "PWD":
            return (self.folder,)
        if name in ("USER", "LOGNAME", "USERNAME", "HOME") and self.disk.notes_circumstances:
            self.found.circumstances.add("$" + name)
        if affects_result(name):
            self.found.variables.add(name)
        elif name not in os.environ:  # the host or the job may set it
            return (UNKNOWN,)
        return (os.environ[name],) if name in os.environ else ()

    def search_variables(self, texts: Iterable[str]) -> None:
        """Note a pass over the whole environment, by code that has these strings."""
        for name in filter(affects_result, variables_sought(texts)):
            if name not in self.exported:
                self.found.variables.add(name)

    def folders_in(self, name: str) -> list[str]:
        """The project's folders in a variable such as PATH."""
        values = self.exported[name] if name in self.exported else (os.environ.get(name, ""),)
        return [key for value in values for key in self.disk.folders_in(value, self.folder)]

    def change_folder(self, path: str) -> None:
        is_unknown = INPUT in path or OUTPUT in path or _NO_PATH.search(path)
        self.folder = UNKNOWN if is_unknown else os.path.join(self.folder, path).removesuffix("/.")

    def key(self, path: str) -> str | None:
        if not path or _NO_PATH.search(path) or len(path) > 4000 or (UNKNOWN in self.folder and path[0] != "/"):
            return None
        return self.disk.key(path, self.folder)

    def write(self, path: str, appends: bool = False) -> None:
        if key := self.key(path):
            self.found.written.add(key)
            if appends:
                self.found.appended.add(key)
        elif appends and UNKNOWN in path + self.folder:
            self.found.is_opaque = self.found.appends_unseen = True
        elif key := self.key(re.sub(f"{UNKNOWN}+", "*", path)):
            self.found.filled.add(key)
        if key and not appends and self.disk.notes_circumstances:
            self.found.circumstances.add(WRITTEN_IN + key)

    def read(self, path: str) -> str | None:
        """Note a path that is certainly opened, and return its key."""
        if key := self.key(path) or self._guess(path):
            self.found.files.add(key)
        if UNKNOWN in path or UNKNOWN in self.folder:
            self.may_open(path)
            self.read_computed(path)
        return key

    def read_computed(self, path: str) -> None:
        """Note a path that is opened, if only a part of it is known. `Completions` guesses the rest for each task."""
        self.found.opens_unknown |= UNKNOWN in path
        if self.folder == UNKNOWN and looks_like_path(path) and path[0] not in "/~":
            path = f"{UNKNOWN}/{path}"
        if known := _KNOWN_PIECE(path):
            self.found.pieces.add((known[1], bool(known[2])))
        if UNKNOWN in path and (_PARTLY_KNOWN(path) or (known and not ("/" in path or known[2]))):
            if key := self.pattern_key(re.sub(f"{UNKNOWN}+", "*", path)):
                self.found.computed.add(key)
                if WORKED_OUT in path and not known:
                    parts = re.sub(f"{UNKNOWN}+", lambda part: UNKNOWN if part[0][1:] else "*", path)
                    self.found.worked_out.add((key, self.disk.key(parts, self.folder) or key))

    def may_open(self, word: str) -> None:
        """Note a word that may be a folder, the start of names, or a name with a computed part."""
        if self.disk.notes_circumstances and word:
            path = (word if word[:2] == "~/" else os.path.join(self.folder, word)).replace(UNKNOWN, "*")
            if len(path) < 4000 and not _NO_PATH.search(path) and (key := self.disk.key(path, self.disk.root)):
                self.found.circumstances.add(LEAD + key)

    def note_place(self, word: str, places: set[str]) -> None:
        """Add a word to a set of `found`, if it may be a folder or the start of names, as `index/hg38` may."""
        key = self.pattern_key(word)
        if key and _may_be_name(key) and not self.disk.is_file(key):
            places.add(key)

    def look_for(self, path: str) -> None:
        """Note a path of which only the existence is asked."""
        if key := self.key(path):
            if self.disk.notes_circumstances:
                self.found.circumstances.add(key)
            if not self.is_waiting and key[0] != "/" and key.strip("./") and key != INPUT:
                self.found.tested.add(key)
        elif UNKNOWN in path and not self.is_waiting:
            self.may_open(path)
            self.read_computed(path)

    def make_folder(self, path: str) -> None:
        """Note a folder that is made. A test for it only asks whether that is still to be done."""
        if key := self.key(path):
            self.found.folders.update([key, *parents_of(key)])

    def run(self, path: str, language: str | None = None, arguments: Sequence[str] = ()) -> None:
        """Note a script or a program, and follow it."""
        if path.endswith(INPUT):
            self.found.runs.add(Invocation(language, self.folder, tuple(self.exported.items())))
        elif (key := self.read(path)) and (language := language or self.disk.language(key, is_executed=True)):
            self.languages.run_file(self, language, key, arguments)

    def mention(self, word: str, follow: bool = True) -> None:
        """Note the paths in an argument, which may be anything: `x.yml`, `--config=x.yml`, `-fx.awk`, `a.txt,b.txt`."""
        if word in (INPUT, OUTPUT):
            return
        self.found.opens_unknown |= UNKNOWN in word
        if not follow or word[:1] == UNKNOWN:  # the program is known to read it, or it may be named after an input
            self.read_computed(word)
        if not word.startswith("-"):
            self._maybe_read(word, follow)
        elif _GLUED_OPTION.match(word) and "." in word:
            self._maybe_read(word[2:], follow)
        if _SEPARATORS.search(word) and "://" not in word:
            name, equals, value = word.partition("=")
            for part in {value, *_SEPARATORS.split(value if equals else name)}:
                self._maybe_read(part, follow)
        if follow and (" " in word or "(" in word):  # options for another program, or code in an unknown language
            for part in _PATH_IN_TEXT.findall(word[:1000]):
                if self.disk.is_file(self.key(part) or "."):
                    self._maybe_read(part, follow)

    def matches(self, pattern: str) -> list[str]:
        """The absolute paths that a glob gives now."""
        return list(map(self.disk.path, self.disk.glob(pattern, self.folder))) if self.key(pattern) else []

    def read_matches(self, pattern: str) -> None:
        if key := self.pattern_key(pattern):
            self.found.globs.add(key)
            if not lists_top_folder(key):
                self.found.files.update(self.disk.glob(pattern, self.folder))
            if key.endswith("/**"):  # what takes a whole folder takes its hidden files too
                self.read_matches(pattern + "/.*")

    def pattern_key(self, pattern: str) -> str | None:
        return None if INPUT in pattern or OUTPUT in pattern else self.key(pattern)

    def _maybe_read(self, word: str, follow: bool) -> None:
        self.may_open(word)
        key = self.key(word) or self._guess(word)
        if follow and (module := self.disk.module_file(word)):
            self.run(self.disk.path(module), "python", (UNKNOWN,))
        if key and (
            looks_like_path(word) or self.disk.is_file(key) or self.disk.output_at(key) or has_stand_in(self.folder)
        ):
            self.found.files.add(key)
            if follow and may_be_script(key) and (language := self.disk.language(key)):
                self.languages.run_file(self, language, key, (UNKNOWN,))
        elif "*" in word and "/" in word and looks_like_path(word.replace("*", "x")):  # the program expands it
            self.read_matches(word)

    def _guess(self, path: str) -> str | None:
        """Guess a path whose folder is unknown: a script of that name, or a file that `..` leads back to."""
        if UNKNOWN not in path and UNKNOWN not in self.folder:
            return None
        _, unknown, tail = os.path.join(self.folder, path).rpartition(UNKNOWN + "/")
        rest = re.sub(r"^(?:\.\.?/)+", "", tail)
        if unknown and looks_like_path(rest) and (tail.startswith("../") or language_of_suffix(rest)):
            for key in (self.disk.key(tail, self.script_folder), self.disk.key(rest, self.disk.root)):
                if key and not key.startswith("..") and self.disk.is_file(key):
                    return key
        return None


class Languages(Protocol):
    """Reads code on behalf of a process. Any language may start any other, so they meet only through this."""

    def run_file(self, process: Process, language: str, key: str, arguments: Sequence[str]) -> None: ...
    def run_text(self, process: Process, language: str, text: str, arguments: Sequence[str] = ()) -> None: ...
    def run_module(self, process: Process, name: str) -> None: ...
    def may_go_on(self) -> bool: ...


class Invocation(NamedTuple):
    """How a command starts one of its declared inputs."""

    language: str | None
    folder: str
    exported: tuple[tuple[str, Strings], ...]


class Findings:
    """What a scan has found so far. Most fields are those of `References` in scanner.py."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.written: set[str] = set()
        self.variables: set[str] = set()
        self.globs: set[str] = set()
        self.runs: set[Invocation] = set()
        self.appended: set[str] = set()
        self.circumstances: set[str] = set()
        self.computed: set[str] = set()
        self.worked_out: set[tuple[str, str]] = set()
        self.pieces: set[tuple[str, bool]] = set()
        self.given: set[str] = set()
        self.sure_places: set[str] = set()
        self.first_words: set[str] = set()
        self.tested: set[str] = set()  # the keys of which it asks whether they exist
        self.folders: set[str] = set()  # those that it makes
        self.filled: set[str] = set()  # globs for the computed names that it writes
        self.in_any_folder: set[str] = set()  # what it reads in a folder whose name it is given, for `in_folder`
        self.handed: set[str] = set()  # the places that a script is given, or gives to a function that reads
        self.passed: set[str] = set()  # those that it gives to any other function
        self.changes_status = self.is_opaque = self.appends_unseen = self.opens_unknown = False

    def add(self, other: Findings) -> None:
        self.files |= other.files
        self.written |= other.written
        self.variables |= other.variables
        self.globs |= other.globs
        self.runs |= other.runs
        self.appended |= other.appended
        self.circumstances |= other.circumstances
        self.handed |= other.handed
        self.passed |= other.passed
        self.computed |= other.computed
        self.worked_out |= other.worked_out
        self.pieces |= other.pieces
        self.given |= other.given
        self.sure_places |= other.sure_places
        self.first_words |= other.first_words
        self.tested |= other.tested
        self.folders |= other.folders
        self.filled |= other.filled
        self.in_any_folder |= other.in_any_folder
        self.changes_status |= other.changes_status
        self.is_opaque |= other.is_opaque
        self.appends_unseen |= other.appends_unseen
        self.opens_unknown |= other.opens_unknown


class ProjectFiles:
    """The scanner's cached view of the project's files. Each look is made once, until `forget` is called."""

    notes_circumstances = False  # only the result cache needs them

    def __init__(self, root: str, output_at: Callable[[str], str | None]) -> None:
        self.root = root
        self.output_at = cache(output_at)
        self._inside = root.rstrip("/") + "/"
        self._listings = Listings()
        self._is_file: dict[str, bool] = {}
        self._languages: dict[str, str | None] = {}
        self._plain_texts: set[str] = set()
        self._matches: dict[str, list[str]] = {}
        self._sorted: dict[str, list[str]] = {}
        self.looked_at, self.patterns = self._is_file.keys(), self._matches.keys()
        """Live views of the caches. While there is no pattern, `forget` does nothing for a file not looked at."""
        self._installed: dict[str, bool] = {}
        self._search_paths: dict[tuple[str, str], list[str]] = {}

    def forget(self, key: str) -> bool:
        """Forget a file. Returns whether anything that was found so far may depend on it."""
        patterns = [each for each, keys in self._matches.items() if fnmatchcase(key, each) and key not in keys]
        for pattern in patterns:
            del self._matches[pattern]
        self._languages.pop(key, None)
        self._plain_texts.discard(key)
        return self._is_file.pop(key, None) is not None or bool(patterns)

    def key(self, path: str, folder: str) -> str | None:
        """The key of a path from `folder`, or None if it is not the project's. One that starts with `..` still is."""
        if folder != self.root:
            path = os.path.join(folder, path)
        if path.startswith(self._inside):
            path = path[len(self._inside) :].lstrip("/")
        key = key_of(path or ".", self.root)
        if key.startswith(("/", ".pwflow/", ".git/")):
            return None
        return None if ("/bin" in key or "-packages" in key) and self._is_installed(key) else key

    def path(self, key: str) -> str:
        return self._inside + key

    def target(self, key: str) -> str:
        """The key of the file that a link leads to, if that is the project's too."""
        return self.key(os.path.realpath(self.path(key)), self.root) or key

    def resolve(self, path: str) -> str:
        """Follow the links of an absolute path in the project, and leave any other path as it is."""
        key = self.key(path, self.root) if path.startswith(self._inside) and path.isprintable() else None
        return self.path(self.target(key)) if key else path

    def parent(self, path: str) -> str:
        """Like `dirname`, but what lies above the project is spelled from its root, so that it gets a key."""
        path = path.removesuffix("/.").rstrip("/") or path
        if path.endswith((UNKNOWN, VARIABLE_END, INPUT)):
            return UNKNOWN
        return path + "/.." if path == self.root or path.endswith("/..") else os.path.dirname(path) or "."

    def is_file(self, key: str) -> bool:
        if key not in self._is_file:
            self._is_file[key] = os.path.isfile(self._inside + key)
        return self._is_file[key]

    def module_file(self, word: str) -> str | None:
        """The project's module that a dotted name such as `models.resnet` or `models.resnet.Net` leads to."""
        parts = word.split(".")
        if len(parts) < 2 or not all(map(str.isidentifier, parts)):
            return None
        stems = "/".join(parts), *(["/".join(parts[:-1])] if parts[2:] or parts[1][0].isupper() else ())
        return next(filter(os.path.isfile, (f"{top}{stem}.py" for stem in stems for top in ("", "src/"))), None)

    def with_endings(self, key: str) -> list[str]:
        """The files, other than scripts, whose names are this one with an ending."""
        folder = os.path.dirname(key)
        if folder not in self._sorted:
            self._sorted[folder] = sorted(self._listings.glob(os.path.join(glob.escape(folder), "*")))
        return [each for each in starting_with(self._sorted[folder], key + ".") if not language_of_suffix(each)]

    def forget_listings(self) -> None:
        self._sorted.clear()

    def glob(self, pattern: str, folder: str) -> list[str]:
        """The keys that match a pattern."""
        key = self.key(pattern, folder) if pattern.isprintable() else None
        if key is None:
            return []
        if key not in self._matches:
            self._matches[key] = [path for path in self._listings.glob(key) if not is_incidental(path)]
        return self._matches[key]

    def folders_in(self, search_path: str, folder: str) -> list[str]:
        """The keys of the project's folders in a list such as PATH."""
        if (search_path, folder) not in self._search_paths:
            keys = [self.key(entry, folder) for entry in search_path.split(":") if entry and entry.isprintable()]
            self._search_paths[search_path, folder] = [key for key in dict.fromkeys(keys) if key]
        return self._search_paths[search_path, folder]

    def language(self, key: str, is_executed: bool = False) -> str | None:
        """A script's language, by its `#!` line or else its extension. None for any other file, or a missing one."""
        if key not in self._languages:
            start = self.content(key, 200)
            names = re.findall(r"[\w.]+", start.partition(b"\n")[0].decode("latin-1")) if start[:2] == b"#!" else []
            by_line = next(filter(None, map(language_of_interpreter, reversed(names))), None)
            self._languages[key] = (by_line or language_of_suffix(key)) if start else None
            if start and start[:2] != b"#!" and b"\0" not in start:
                self._plain_texts.add(key)
        # Bash runs a program that has no `#!` line as a script of its own.
        return self._languages[key] or ("shell" if is_executed and key in self._plain_texts else None)

    def content(self, key: str, limit: int = _LONGEST_SCRIPT) -> bytes:
        """The start of a file. It is empty if the file cannot be read, which the task itself will report."""
        if not self.is_file(key):  # opening a named pipe would wait for a writer
            return b""
        try:
            with open(self._inside + key, "rb") as stream:
                return stream.read(limit)
        except OSError:
            return b""

    def text(self, key: str) -> str:
        return self.content(key).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")

    @cached_property
    def package(self) -> str:
        """The text of the project's own packaging files. Where there is one, `pip install -e .` is likely."""
        return os.fsdecode(b"\n".join(map(self.content, ("pyproject.toml", "setup.cfg", "setup.py"))))

    @cached_property
    def entry_points(self) -> dict[str, str]:
        """The module behind each command of that package. All three files write it as `name = module:function`."""
        return dict(re.findall(r"""([\w.-]+)"? *= *["']?([\w.]+):\w""", self.package))

    def _is_installed(self, key: str) -> bool:
        """Whether a file belongs to a virtual or conda environment that is kept in the project."""
        if key not in self._installed:
            from pwflow.frontends.workflowfile.python.project import Project

            self._installed[key] = not key.startswith("..") and not Project(self.root).owns(self.path(key))
        return self._installed[key]


def in_folder(key: str, tail: str) -> tuple[str, str]:
    """Joins a folder and one of `Findings.in_any_folder`, and says whether that is a "glob" or a "computed" name."""
    pattern = re.sub(f"{UNKNOWN}+", "*", tail)
    is_computed = UNKNOWN in tail and "*" not in tail
    path = ((key if is_computed else glob.escape(key)) + pattern).removeprefix("./")
    return "computed" if is_computed else "glob", path


def language_of_interpreter(name: str) -> str | None:
    return _INTERPRETERS.get(name.rstrip("0123456789."))


def language_of_suffix(key: str) -> str | None:
    """The language that a file's extension suggests."""
    return _SUFFIXES.get(key.rpartition(".")[2]) if "." in key else None


def may_be_script(key: str) -> bool:
    """Whether a file could be a script, judged by its name alone."""
    name = key.rpartition("/")[2]
    return name.rpartition(".")[2] in _SUFFIXES if "." in name else bool(_COMMAND_NAME.fullmatch(name))


@cache
def affects_result(variable: str) -> bool:
    """False for the variables of the machine, the job and the shell, for thread counts and for credentials."""
    patterns = (_OF_THE_MACHINE + _OF_THE_JOB + _OF_THE_SHELL + _CREDENTIALS).split()
    return not re.fullmatch("|".join(patterns), variable)


@cache
def is_credential(name: str) -> bool:
    return bool(re.fullmatch("|".join(_CREDENTIALS.split()), name.upper().replace("-", "_")))


def credentials_in(values: Mapping[Any, object]) -> Iterator[tuple[str, str]]:
    """The names and values, at any depth, of what is named like a password."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from credentials_in(value)
        elif is_credential(str(name)) and value is not None:
            yield str(name), str(value)


def looks_like_path(text: str) -> bool:
    return len(text) < 1000 and bool(_LIKE_A_PATH.fullmatch(text))


def joined(parts: Iterable[Strings], separator: str = "") -> Strings:
    """Every way to join one value of each part. With `/`, an absolute part starts the path anew."""
    texts: Strings | None = None
    for values in parts:
        if texts is None:
            texts = values
        else:
            pairs = islice(product(texts, values), max(MOST_VALUES, len(texts), len(values)))
            texts = tuple(b if separator == "/" and b[:1] == "/" else (a + separator + b)[:_LONGEST] for a, b in pairs)
    return ("",) if texts is None else texts
