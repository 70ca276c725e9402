"""What the text of a script says, in any language but the shell's. These facts hold however the script is run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator

from pwflow.frontends.workflowfile.discovery import programs
from pwflow.frontends.workflowfile.discovery.process import (
    INPUT,
    UNKNOWN,
    VARIABLE_END,
    VARIABLE_START,
    WORKED_OUT,
    Process,
    Strings,
    has_stand_in,
    joined,
    looks_like_path,
)

_VARIABLE = re.compile(rf"{VARIABLE_START}([.\w]+){VARIABLE_END}")
_WRITES = re.compile(
    r"(?i)(?:write|save|dump|to_|ggsave|fwrite|imwrite|imsave).*|.*FileHandler|basicConfig"
    r"|sink|pdf|png|svg|jpeg|tiff|unlink|rmtree|touch|rename|move|file\.(?:remove|create|rename)|FileLock"
)
TARGET_KEYWORD = re.compile(r"(?i)file|file_?name|fname|path|path_or_buf|con|f|fp")
LOOKS = re.compile(r"(?:(?:file|dir)[._]|l)?exists?|is_?(?:file|dir|path|folder)|existsSync|access")
_MAKES_FOLDER = re.compile(r"mkdir|makedirs|mkpath|dir[._]create|mkdirSync")
_LISTS = dict.fromkeys(("listdir", "scandir", "iterdir", "readdir", "opendir", "readdirSync"), "/*")
_LISTS |= dict.fromkeys(("walk", "walkdir", "copytree", "list.dirs"), "/**")
_SHOWS = re.compile(r"print|cat|message|info|debug|warn(?:ing)?|error|get|getLogger|add_parser|set_\w+|[xy]?label")
_CHANGES_STATUS = re.compile(r"(?:Sys\.|file\.)?(?:l?chmod|l?chown|link|hardlink_to)")
_READS = re.compile(
    r"(?i).*(?:open|read|load|source).*|genfromtxt|fromfile|parse|scan|include|require|getsize|stat|from_pretrained|ImageFolder|dataset"
)


def value_of(variable: str) -> str:
    """A mark for the value of an environment variable, which `filled` replaces in any text of the facts."""
    return VARIABLE_START + variable + VARIABLE_END


def unknown_result(function: str, arguments: Iterable[str]) -> Strings:
    """What a function returns of which nothing else is known."""
    is_counted = function in ("range", "seq", "seq_len", "seq_along", "setdiff")
    is_read = _READS.fullmatch(function) and "parse" not in function and "arg" not in function
    return (WORKED_OUT if is_counted or is_read or WORKED_OUT in arguments else UNKNOWN,)


def replaced(texts: Strings, old: str, new: str, most: int = -1) -> Strings:
    """The texts with `old` replaced. In one that only a task knows, `new` may then stand anywhere."""
    anywhere = UNKNOWN + new + UNKNOWN if new else UNKNOWN
    return tuple(
        anywhere if _VARIABLE.sub("", text).strip(UNKNOWN) in ("", INPUT) and text else text.replace(old, new, most)
        for text in texts
    )


def constant(name: str) -> str:
    """A mark for the value of another module's constant."""
    return value_of("." + name)


class Facts:
    """What one script reads, writes, runs and imports. `apply` plays it out in a process."""

    def __init__(self) -> None:
        self.read: list[str] = []
        self.mentioned: list[str] = []  # strings passed to unknown functions, which count only if they are files
        self.passed: list[str] = []  # all such strings, since even a bare word may be a folder
        self.written: list[str] = []
        self.looked_for: list[str] = []
        self.made_folders: list[str] = []
        self.globs: list[str] = []
        self.included: list[str] = []  # code of the same language that the same process runs
        self.variables: set[str] = set()
        self.search_terms: list[str] = []  # its strings, if it goes through the whole environment
        self.assigned: dict[str, Strings] = {}  # the environment variables that it sets
        self.folders: list[str] = []  # the folders that it changes to
        self.commands: list[tuple[str | list[str], str]] = []  # each with its folder
        self.constants: dict[str, Strings] = {}  # for the modules that import this one
        self.changes_status = False
        self.search_path: list[str] = []
        self.imports: list[tuple[str, tuple[str, ...], int]] = []  # module, names after `import`, leading dots

    def write(self, values: Strings) -> None:
        """Note a written path, but only if it is certain, since a written file counts as no task's input."""
        if len(values) == 1:
            self.written += values

    def listed(self, folders: Strings, pattern: str) -> Strings:
        """Note a listing, and return its globs."""
        self.mentioned += folders
        if any(each.rstrip("/") in (UNKNOWN, WORKED_OUT) for each in folders):
            self.globs.append(UNKNOWN + pattern)
        patterns = tuple(each.rstrip("/") + pattern for each in folders if each and UNKNOWN not in each)
        self.globs += patterns
        return patterns

    def passed_to(self, function: str, values: Strings, is_target: bool = True) -> None:
        """Note an argument of a function, guessing from the function's name whether it is read or written.

        `is_target` says whether the argument stands where a function that writes has its path, and not its data.
        """
        if LOOKS.fullmatch(function):
            self.looked_for += values
        elif _MAKES_FOLDER.fullmatch(function):
            self.made_folders += values
        elif _CHANGES_STATUS.fullmatch(function):
            self.changes_status = True
        elif _WRITES.fullmatch(function):
            self.write(values if is_target else ())
        elif _READS.fullmatch(function):
            self.read += values
        elif function in _LISTS:
            self.listed(values if is_target else (), _LISTS[function])
        else:
            self.passed += () if _SHOWS.fullmatch(function) else values
            self.mentioned += [value for value in values if "." in value or "/" in value or VARIABLE_START in value]

    def apply(self, process: Process) -> None:
        """Note the facts in a process, except imports and included files, which each language finds in its own way."""
        process.found.changes_status |= self.changes_status
        for name in self.variables:
            process.variable(name)
        process.search_variables(self.search_terms)
        for name, values in self.assigned.items():
            process.export(name, tuple(filled(process, values)))
        for each in self.in_each_folder(process):
            for path in filled(each, self.written):
                each.write(path)
            for path in filled(each, self.looked_for):
                each.look_for(path)
            for path in filled(each, self.made_folders):
                each.make_folder(path)
            for path in filled(each, self.read):
                each.mention(path, follow=False)
                each.note_place(path, each.found.handed)
                each.note_place(path, each.found.sure_places)
            for path in filled(each, self.mentioned):
                each.may_open(path)
                if looks_like_path(path.replace(" ", "_")) and (key := each.key(path)):
                    if each.disk.is_file(key) or has_stand_in(key):
                        each.read(path)
            for path in filled(each, self.passed):
                if path.isprintable() and os.path.isdir(os.path.join(each.folder, path)):
                    each.note_place(path, each.found.passed)
            for pattern in filled(each, self.globs):
                each.read_matches(pattern)
                if UNKNOWN in pattern:
                    each.may_open(pattern)
            for path in filled(each, [*self.globs, *self.read]):
                if re.match(f"{UNKNOWN}+/", path) and path.replace(UNKNOWN, "").isprintable():
                    each.found.in_any_folder.add(path.lstrip(UNKNOWN))
            for command, folder in self.commands:
                child = each.child()
                child.change_folder(next(filled(each, [folder]), UNKNOWN))
                if isinstance(command, str):
                    for text in filled(each, [command]):
                        child.languages.run_text(child, "shell", text)
                elif argv := list(filled(each, command)):
                    programs.run(child, argv)

    def in_each_folder(self, process: Process) -> Iterator[Process]:
        """Yield a process for each folder that the script may be in, since the order of statements is not followed."""
        yield process
        for folder in filled(process, self.folders):
            child = process.child()
            child.change_folder(folder)
            yield child


def filled(process: Process, texts: Iterable[str], depth: int = 3) -> Iterator[str]:
    """Yield the texts with their marks replaced by each value that they may have in this process."""

    def values_of(name: str) -> Strings:
        if name[0] != ".":
            return process.variable(name)
        return tuple(filled(process, process.constants.get(name[1:], ()), depth - 1) if depth else ()) or (UNKNOWN,)

    for text in texts:
        text = text.replace("\0", UNKNOWN)
        if VARIABLE_START in text:
            parts = _VARIABLE.split(text)
            yield from joined(values_of(part) if at % 2 else (part,) for at, part in enumerate(parts))
        else:
            yield text
