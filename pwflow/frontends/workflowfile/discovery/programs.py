"""What a command line does with its arguments: which it reads, which it writes, and which are code to follow."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile

from pwflow.frontends.workflowfile.discovery.process import (
    COMPILED,
    INPUT,
    UNKNOWN,
    Process,
    affects_result,
    has_stand_in,
    language_of_interpreter,
)

_PRINTERS = frozenset(
    """echo printf : true false exit return sleep seq expr basename dirname mkdir rmdir mktemp date hostname tr set
    shopt wait kill umask ulimit which type hash module logger yes break continue test [ [[""".split()
)
_WRITERS = frozenset("rm touch tee mv unlink truncate shred mkfifo sponge".split())
_COMPRESSORS = frozenset("gzip gunzip pigz bgzip bzip2 bunzip2 xz unxz".split())
_KEEPS = re.compile(r"-[a-zA-Z0-9]*[cklt]|--(?:stdout|to-stdout|keep|list|test)")
_APPENDS = re.compile(r"-[a-z]*a[a-z]*|--append")
_RECURSIVE = re.compile(r"-[a-zA-Z]*[rR]|--recursive")
_STATUS_CHANGERS = frozenset("chmod chown chgrp setfacl setfattr link".split())
_COPIERS = frozenset("cp ln install rsync scp".split())
_AWKS = frozenset("awk gawk mawk".split())
# These read a script as data, so its imports do not matter. Their -o names no output.
_READERS = frozenset(
    """cat wc head tail grep egrep fgrep rg cut paste join diff cmp comm md5sum sha1sum sha256sum cksum ls stat du od
    strings tar zip unzip zcat sed realpath readlink ps""".split()
)
# These write no file that their command line does not show.
_FILTERS = frozenset("sort uniq bc tac rev nl fold column shuf base64 gzip bzip2 xz ps nproc id pwd".split())
# The first argument of these is never a path.
_WITH_SUBCOMMANDS = frozenset("samtools bcftools bedtools seqkit seqtk sambamba bwa gatk kallisto salmon git".split())
# These start another program, which is one of their arguments.
_WRAPPERS = frozenset(
    """command builtin env exec nice ionice nohup setsid stdbuf time timeout xargs parallel flock taskset numactl chrt
    mpirun mpiexec srun sbatch salloc qsub bsub jsrun aprun ibrun conda mamba micromamba pixi poetry uv pipenv find ssh
    apptainer singularity docker podman xvfb-run watch strace valgrind torchrun accelerate coverage""".split()
)
_COMPILER = re.compile(
    r"(?P<tex>(?:pdf|xe|lua)?(?:la)?tex|latexmk|tectonic)"
    r"|(?:g?cc|[cg]\+\+|cpp|clang(?:\+\+)?|nvcc|hipcc|ic(?:p?[cx])|gfortran|if(?:ort|x)|ftn|mpi(?:cc|cxx|c\+\+|f\w+))(?:-\d+)?"
)
_SOURCE_ENDINGS = "[cCfFhH] [ch]pp [ch]xx c[cu] [fF][09][0-9] tex bib mk".split()
_OUTPUT_OPTION = re.compile(r"-o|--?(?:out|output|log)(?:[-_]?(?:file|path))?|of")
is_to_fill = re.compile(
    r"-o$|-*(?i:(?:out(?:put)?|log|dest(?:ination)?|save|te?mp|work(?:ing|space)?|cache|scratch)s?)"
    r"(?:(?i:[-_.]|dir|folder|path|file|prefix|name|$)|(?<=[a-z])[A-Z])"
).match
"""Whether an option, a setting or a variable gives a folder to write in, as `--outdir` does and `--outgroup` not."""
_TAKES_LABEL = re.compile(
    r"(?i)(?:(?:format|fmt|type|mode|method|tool|module|aligner|caller|step|stage|title|suffix)s?|label|split|tag|kind)$"
)
_TAKES_FORMAT = re.compile(r"-[OfFt]|--(?:to|from)")
_FORMAT = re.compile(r"(?i)[bs]am|cram|[bv]cf|bed|f(?:ast)?[aq]|g[ft]f|[ct]sv|json|html|pdf|png|svg|te?xt")
SETTINGS_ENDINGS = "ya?ml|toml|ini|cfg|conf|opts?"
is_settings_file = re.compile(rf"\.(?:{SETTINGS_ENDINGS}|py|sh|R)$").search
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# For each language: the options that give it code in place of a file, and those that take another value.
_OPTIONS = {
    "shell": (re.compile(r"-[a-z]*c[a-z]*"), re.compile(r"[-+][a-z]*[oO]")),
    "python": (re.compile(r"-[A-Za-z]*c"), re.compile(r"-[WX]")),
    "r": (re.compile(r"-e"), re.compile(r"CMD")),
    "perl": (re.compile(r"-[a-z0-9]*[eE]"), re.compile(r"-I")),
    "octave": (re.compile(r"--eval|-batch|-r"), re.compile(r"-p|--path")),
    "other": (re.compile(r"-[a-z]*[eE]|--eval"), re.compile(r"-[tpIr]|--threads")),
}


def is_label(option: str, word: str) -> bool:
    """Whether an option or a setting shows that its value is no folder to read, although one may have that name."""
    if word in ("tmp", "temp", "scratch"):
        return option == "-T"
    return bool(_TAKES_LABEL.search(option) or (_TAKES_FORMAT.fullmatch(option) and _FORMAT.fullmatch(word)))


def run(process: Process, argv: Sequence[str], stdin: str | None = None) -> None:
    """Follow one command line. `stdin` is the text that the program is fed, if that is known."""
    program, *arguments = argv
    name = program.rpartition("/")[2]
    if "/" in program:
        process.found.is_opaque = True
        process.run(program, None, arguments)
        _read_given_folders(process, arguments)
    else:
        _run_from_path(process, program, arguments)
    if name in ("test", "[", "[["):
        for option, word in pairwise(arguments):
            if re.fullmatch("-[defhLrswx]|-[no]t", option):
                process.look_for(word)
            elif word in ("-nt", "-ot"):
                process.look_for(option)
    elif name == "mkdir":
        for word in _operands(arguments):
            process.make_folder(word)
    elif name in ("whoami", "logname", "id"):
        process.variable("USER")
    elif name == "mktemp":
        folders = [word.partition("=")[2] for word in arguments if word.startswith("--tmpdir=")]
        for path in [f"{each}/XXX" for each in [*folders, _value_of("-p", arguments)] if each] or _operands(arguments):
            process.write(re.sub("XXX+", UNKNOWN, path))
    if name in _PRINTERS:
        return
    if name in _STATUS_CHANGERS:
        process.found.changes_status = True
    elif name in _WRITERS or (name in _COMPRESSORS and not any(map(_KEEPS.match, arguments))):
        for word in _operands(arguments):
            if name not in ("touch", "truncate") or word != _value_of("-r", arguments):
                process.write(word, appends=name == "tee" and any(map(_APPENDS.fullmatch, arguments)))
    elif language := language_of_interpreter(name):
        _interpret(process, language, arguments, stdin)
    elif name in _COPIERS:
        process.found.changes_status |= _makes_hard_links(name, arguments)
        _copy(process, name, arguments)
    elif name in _AWKS:
        _awk(process, arguments)
    elif name in _READERS:
        _read(process, name, arguments)
    elif name in _WRAPPERS:
        process.found.is_opaque = True
        if name == "find":
            _find(process, arguments)
        _wrap(process.child(), name, arguments, stdin)
    elif compiler := _COMPILER.fullmatch(name):
        _compile(process.child(), "tex" if compiler["tex"] else "c", arguments)
    elif name == "jq":
        for variable in re.findall(r"(?:\$ENV|\benv)\.(\w+)", " ".join(arguments)):
            process.variable(variable)
        _pass(process, arguments)
    elif name == "printenv":
        for word in _operands(arguments):
            process.variable(word)
    elif name == "envsubst":
        for variable in re.findall(r"\$\{?([A-Za-z_]\w*)", " ".join(arguments) or stdin or ""):
            process.variable(variable)
    elif name in ("make", "gmake"):
        _make(process.child(), arguments)
    else:
        process.found.is_opaque |= name not in _FILTERS
        if name not in _FILTERS:
            _give(process, arguments[name in _WITH_SUBCOMMANDS :], name not in _WITH_SUBCOMMANDS)
        _pass(process, arguments, stdin)


def reads_operands(argv: Sequence[str]) -> bool:
    """False for a command that only tests, removes or changes the files that it is given."""
    name = argv[0].rpartition("/")[2] if argv else ""
    return name not in _WRITERS and name not in _STATUS_CHANGERS and name not in ("test", "[", "[[", ":")


def runs_its_input(argv: Sequence[str]) -> bool:
    """Whether the text on a command's standard input may be code, or names of files."""
    names = [word.rpartition("/")[2] for word in argv]
    return any(language_of_interpreter(name) or name in ("xargs", "parallel", "envsubst") for name in names)


def _run_from_path(process: Process, program: str, arguments: Sequence[str]) -> None:
    for folder in process.folders_in("PATH"):
        path = process.disk.path(f"{folder}/{program}")
        if (key := process.key(path)) and process.disk.is_file(key):
            return process.run(path, None, arguments)
        if folder != "." and program not in _PRINTERS:
            process.read(path)
    if module := process.disk.entry_points.get(program):
        process.languages.run_module(process, module)


def _operands(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("-")]


def _value_of(option: str, arguments: Sequence[str]) -> str | None:
    return arguments[arguments.index(option) + 1] if option in arguments[:-1] else None


def _pass(process: Process, arguments: Sequence[str], stdin: str | None = None) -> None:
    """Follow the arguments of an unknown program. It may be a wrapper, if an interpreter is among them."""
    previous = ""
    for index, word in enumerate(arguments):
        option, equals, value = word.partition("=")
        if equals and _is_output(option, value):
            process.write(value)
        elif previous.startswith("-") and _is_output(previous, word):
            process.write(word)
        elif language_of_interpreter(word.rpartition("/")[2]) and (stdin or index + 1 < len(arguments)):
            return run(process, arguments[index:], stdin)
        else:
            process.mention(word)
        previous = word


def _places_to_read(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The arguments and the values of options, each after its option, except where that gives a place to write."""
    for previous, word in pairwise(["", *arguments]):
        option, _, path = word.rpartition("=")
        option = option or previous * previous.startswith("-")
        if not (path.startswith("-") or is_to_fill(option)):
            yield option, path


def _give(process: Process, arguments: Sequence[str], may_have_subcommand: bool = True) -> None:
    """An unknown program may read in the folders that its arguments or its variables give, and in its own."""
    found = process.found
    if may_have_subcommand and arguments[1:] and re.fullmatch(r"\w[\w-]*", arguments[0]):
        process.note_place(arguments[0], found.first_words)
        arguments = arguments[1:]
    exported = [(name, each) for name, values in process.exported.items() if _may_give_place(name) for each in values]
    glued = [("", word[2:]) for word in arguments if word[:1] == "-" and os.path.isdir(process.key(word[2:]) or "")]
    for name, word in (*_places_to_read(arguments), *exported, *glued):
        for path in {word, *re.split("[,:]", word)} if "://" not in word else ():
            if process.key(path) not in found.written:  # a folder that an earlier command removes holds no input
                _note_place(process, name, path, found.given)
    operands = [path for option, path in _places_to_read(arguments) if re.fullmatch("|-[fqv]|--force", option)]
    if operands and process.key(operands[0]) == "." and not any(map(has_stand_in, arguments)):
        found.given.add(".")  # a folder to write in would come last
    if process.key(".") not in found.written:
        process.note_place(".", found.given)
        if not any(map(_names_data, arguments)):  # else it is told which file there to read
            process.note_place(".", found.sure_places)


def _names_data(word: str) -> bool:
    return bool(has_stand_in(word) or re.search(r"\.[a-z]\w*$", word)) and not is_settings_file(word)


def _note_place(process: Process, option: str, path: str, places: set[str]) -> None:
    """Also notes whether the word is meant as a path."""
    process.note_place(path, places)
    if "/" in path or not is_label(option, path):
        process.note_place(path, process.found.sure_places)


def _may_give_place(variable: str) -> bool:
    return affects_result(variable) and not is_to_fill(variable)


def _read_given_folders(process: Process, arguments: Sequence[str]) -> None:
    """Note the folders among a script's arguments in which it may read."""
    found = process.found
    fills_folder = any(pattern.startswith("*/") for pattern in found.filled)
    if fills_folder and arguments[1:] and not any(word.startswith("-") for word in arguments):
        arguments = arguments[:-1]  # as with cp, the last one is where the results go
    for option, path in _places_to_read(arguments):
        _note_place(process, option, path, found.handed)
        if process.key(path) == ".":
            found.passed.add(".")


def _is_output(option: str, value: str) -> bool:
    """Whether an option names an output. In doubt it does not, since a written file counts as no task's input."""
    if not _OUTPUT_OPTION.fullmatch(option) or value.startswith("-") or is_settings_file(value):
        return False
    return option != "--log" or bool(re.search(r"log|\.(?:err|out)$", value))  # it may ask for a logarithm


def _compile(process: Process, language: str, arguments: Sequence[str]) -> None:
    process.found.is_opaque = True
    folders = [word[2:] or after for word, after in pairwise([*arguments, ""]) if word.startswith("-I")]
    process.export("CPATH", (*folders, *process.variable("CPATH")))
    _pass(process, arguments)
    for word in _operands(arguments):
        if language == "tex" and "." not in word:
            word += ".tex"
        if word.endswith(INPUT) or COMPILED[language](word):
            process.run(word, language)


def _make(process: Process, arguments: Sequence[str]) -> None:
    """Make finds sources by rules and variables, so all those under its folder count."""
    process.found.is_opaque = True
    for folder in re.findall(r"(?:^|\0)(?:-C\0?|--directory[=\0])([^\0]+)", "\0".join(arguments)):
        process.change_folder(folder)
    for name in () if "-f" in arguments else ("GNUmakefile", "makefile", "Makefile"):
        process.read(name)
    for ending in _SOURCE_ENDINGS:
        _read_trees(process, ["."], "/**/*." + ending)
    _pass(process, arguments)


def _read(process: Process, name: str, arguments: Sequence[str]) -> None:
    if name == "sed" and any(re.match(r"-[a-zE]*i|--in-place", word) for word in arguments):
        for word in _operands(arguments)[1:]:
            process.write(word)
    elif name == "tar" and len(arguments) > 1 and re.fullmatch(r"-?[a-zA-Z]*[cru][a-zA-Z]*f", arguments[0]):
        process.write(arguments[1])
    elif name in ("grep", "egrep", "fgrep", "rg") and not any(re.match(r"-\w*[ef]|--file", word) for word in arguments):
        is_recursive = name == "rg" or any(map(_RECURSIVE.match, arguments))
        arguments = _operands(arguments)[1:]  # the first is the pattern
        _read_trees(process, arguments if is_recursive else ())
    elif name in ("tar", "unzip"):  # it unpacks, or writes to a pipe
        process.found.is_opaque = True
    elif name == "du" or (name == "ls" and any(re.match(r"-\w*[ld]", word) for word in arguments)):  # for people
        if _operands(arguments) in ([], ["."]):
            process.may_open("./?*")
    elif name == "diff" and any(map(_RECURSIVE.match, arguments)):
        _read_trees(process, _operands(arguments))
    elif name == "ls":
        _read_trees(process, _operands(arguments) or ["."], "/*", may_appear=True)
    folder = _value_of("-C", arguments) if name == "tar" else None
    rest = [word for word in arguments if word not in ("-C", folder)] if folder else arguments
    if name == "zip" or (name == "tar" and rest and re.fullmatch(r"-?[a-zA-Z]*[cru][a-zA-Z]*|--create", rest[0])):
        listed = _value_of("-T", [part for word in rest for part in word.replace("--files-from", "-T").split("=", 1)])
        for word in _operands(rest[name == "tar" :])[name == "zip" :] + _lines_in(process, listed or ""):
            _read_trees(process, [path := os.path.join(folder or "", word)])
            process.mention(path, follow=False)
    for word in arguments:
        process.mention(word, follow=False)


def _find(process: Process, arguments: Sequence[str]) -> None:
    folders = [*takewhile(lambda word: word[:1] not in "-(!", arguments)] or ["."]
    names = [word for option, word in pairwise(arguments) if option == "-name"]
    is_narrowed = names and {"!", "-not", "-prune", "-iname", "-path", "-regex"}.isdisjoint(arguments)
    for pattern in ["/**/" + name for name in names] if is_narrowed else ["/**"]:
        _read_trees(process, () if "-delete" in arguments else folders, pattern, may_appear=True)


def _read_trees(process: Process, words: Iterable[str], pattern: str = "/**", may_appear: bool = False) -> None:
    """Note all files under those of the words that are folders of the project, or `may_appear` as such."""
    for word in words:
        if (key := process.key(word)) == "..":
            process.may_open(word + "/?*")
        elif key and (os.path.isdir(path := process.disk.path(key)) or (may_appear and not os.path.lexists(path))):
            process.read_matches(glob.escape(word.rstrip("/")) + pattern)


def _copy(process: Process, name: str, arguments: Sequence[str]) -> None:
    sources = _operands(arguments)
    folder = None if name == "rsync" else _value_of("-t", arguments)
    target = folder or (sources.pop() if len(sources) > 1 else ".")
    process.write(target)
    for word in arguments:
        if re.match(r"--[\w-]+-from=", word):
            process.read(word.partition("=")[2])
    if listed := _value_of("--files-from", [part for word in arguments for part in word.split("=", 1)]):
        sources = [os.path.join(sources[-1], line.lstrip("/")) for line in _lines_in(process, listed) if sources]
    _read_trees(process, sources if name != "ln" else ())
    for word in sources:
        process.mention(word, follow=False)
        copy = os.path.join(target, os.path.basename(word))
        if process.key(copy) != process.key(word):
            process.write(copy)


def _lines_in(process: Process, path: str) -> list[str]:
    """The names in a list of files."""
    key = process.read(path)
    return [*filter(None, process.disk.text(key).splitlines())] if key else []


def _makes_hard_links(name: str, arguments: Sequence[str]) -> bool:
    if name == "ln":
        return not any(re.match(r"-[a-zA-Z]*s|--symbolic", word) for word in arguments)
    return any(re.match(r"-[a-zA-Z]*l|--link", word) for word in arguments)


def _awk(process: Process, arguments: Sequence[str]) -> None:
    for word in arguments:
        if '"' in word:
            process.languages.run_text(process, "other", word)
        else:
            process.mention(word)


def _wrap(process: Process, name: str, arguments: Sequence[str], stdin: str | None) -> None:
    """Follow a wrapper. Each has its own options, so every word is tried as the program until one is known to be."""
    if name in ("xargs", "parallel") and stdin:
        arguments, stdin = [*arguments, *stdin.split()], None
    previous = ""
    for index, word in enumerate(arguments):
        option, _, value = word.partition("=")
        program = word.rpartition("/")[2]
        if previous in ("--chdir", "--cwd", "--directory", "-wdir") or (name, previous) == ("env", "-C"):
            process.change_folder(word)
        elif option in ("--chdir", "--cwd", "--directory"):
            process.change_folder(value or ".")
        elif name == "env" and _ASSIGNMENT.match(word):
            process.export(option, (value,))
            process.mention(word)
        elif name != "find" and previous.startswith("-") and _is_output(previous, word):
            process.write(word)
        elif name == "flock" and index == len(arguments) - len(_from_first_operand(arguments)):
            process.write(word)  # the lock
        elif previous == "-m" and name in ("uv", "torchrun", "accelerate", "coverage"):
            process.languages.run_module(process, word)
        elif " " in word and not process.disk.is_file(process.key(word) or "."):
            process.languages.run_text(process, "shell", value if option.startswith("--") else word)
        elif language_of_interpreter(program) or (_is_known(program) and not re.fullmatch("-n|--name", previous)):
            return run(process, arguments[index:], stdin)
        else:
            _pass(process, [word])
            is_environment = name.endswith(("conda", "mamba")) and previous in ("-n", "--name")
            if not (name == "find" or is_environment or re.fullmatch("-[Bvp]|--(?:bind|volume|pwd|prefix)", previous)):
                may_be_command = word[:1] != "-" and previous[:1] != "-" and not has_stand_in(previous)
                _give(process, [word, "-"] if may_be_command else [previous if previous[:1] == "-" else "-", word])
            if word.replace("-", "_").replace(".", "_").isidentifier() and word[0] != "-":
                _run_from_path(process, word, (UNKNOWN,))
        previous = word


def _from_first_operand(arguments: Sequence[str]) -> Sequence[str]:
    return next((arguments[at:] for at, word in enumerate(arguments) if word[:1] != "-" and not word.isdigit()), ())


def _is_known(name: str) -> bool:
    kinds = (("echo", "printf", "printenv", "env", "flock", "ln"), _WRITERS, _COMPRESSORS, _STATUS_CHANGERS, _AWKS)
    return any(name in kind for kind in (*kinds, _WITH_SUBCOMMANDS)) or bool(_COMPILER.fullmatch(name))


def _interpret(process: Process, language: str, arguments: Sequence[str], stdin: str | None) -> None:
    """Follow an interpreter's command line to the code, script or module that it runs."""
    inline, with_value = _OPTIONS[language]
    words = iter(arguments)
    has_code = False
    if language == "r" and process.disk.is_file(process.key(".Rprofile") or ".") and "--vanilla" not in arguments:
        process.run(".Rprofile", "r")
    if language == "r" and process.disk.is_file(process.key(".Renviron") or ".") and "--vanilla" not in arguments:
        process.read(".Renviron")
    for word in words:
        if inline.fullmatch(word):
            has_code = True
            code = next(words, "")
            if language in ("shell", "python"):
                rest = list(words)
                process.languages.run_text(process, language, code, rest[1:])
                return _pass(process, rest)
            process.languages.run_text(process, language, code)
        elif language == "python" and (module := re.fullmatch(r"-[bBdEiIOqsSuv]*m(.*)", word)):
            process.languages.run_module(process, module[1] or next(words, ""))
            return _pass(process, list(words))
        elif language == "perl" and re.match(r"-[lnpw]*i", word):  # edits in place
            process.write(arguments[-1])
        elif language == "perl" and word.startswith("-M"):
            process.languages.run_text(process, language, "use " + word[2:])
        elif language == "perl" and word.startswith("-I"):
            process = process.child()
            process.export("PERL5LIB", (word[2:] or next(words, ""), *process.variable("PERL5LIB")))
        elif with_value.fullmatch(word):
            next(words, "")
        elif word in ("-", "-s", "--args", "/dev/stdin"):
            break
        elif has_code or word.startswith("-"):
            process.mention(word)
        else:
            rest = list(words)
            if language == "python" and "." not in os.path.basename(word):
                if (main := process.key(word + "/__main__.py")) and process.disk.is_file(main):
                    word += "/__main__.py"
            process.run(word, language, rest)
            _read_given_folders(process, rest)
            return _pass(process, rest)
    rest = list(words)
    if stdin and not has_code:
        process.languages.run_text(process, language, stdin, rest)
    _pass(process, rest)
