"""The command line for a Makefile: make's flags, with pwflow's own among them."""

from __future__ import annotations

import gc
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

from pwflow.cli.arguments import OPTIONS, WITH_VALUE, UserRequest, parse_arguments
from pwflow.cli.config import COMMAND_LINE, DEFAULT, load_settings, show_config
from pwflow.cluster.choice import cluster_for, has_other_machines
from pwflow.config.settings import Settings, names_hosts_file
from pwflow.errors import PwflowError
from pwflow.frontends.makefile import DISPATCHER, MAKE_PROGRAMS, OVERRIDES, REQUESTS, SUBMAKE
from pwflow.frontends.makefile.commands import find_program
from pwflow.frontends.makefile.context import Dispatch, MakeContext, directory_to_announce
from pwflow.frontends.makefile.loading import LoadedMakefiles, version_text
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import MakeError, Printer
from pwflow.frontends.makefile.session import Hooks, MakeBuild, make
from pwflow.frontends.makefile.text import from_system, to_system
from pwflow.remote.machine import is_nested, own_job, usable_cores
from pwflow.state import LINGER

if TYPE_CHECKING:
    from pwflow.cluster.spec import Cluster
    from pwflow.state.terminal import Terminal

_FAILED = 2
_DEPENDS_ON_THE_LANGUAGE = ("run", "tasks", "prerequisites", "why", "graph", "show_config")
_REFUSED_MODES = dict.fromkeys(("build_software", "clean_software", "how", "prune"), "") | {
    "simulate": "; --run gives it an earlier run of a Makefile",
    "clean": "; a Makefile's files are removed by its own target, such as 'clean'",
}
_FOR_WORKFLOWFILES = ("params", "speculate", "archive")
_PLAIN_REQUEST = parse_arguments([])  # once, and not in each forked make


class _Misread(Exception):
    """The word after -j was taken for the wrong thing, so the command starts again."""


class _WordAfterJobs:
    """`-j conf.yaml` names a hosts file, or a goal as it would for make. Only the makefiles can tell which.

    The likelier reading is tried first, so that they are seldom read twice.
    """

    word: str | None = None
    is_goal: bool | None = None
    leaving: Terminal | None = None  # with --detach, a command that starts again has forked already
    _is_sure = False

    def names_hosts(self, word: str, folder: str) -> bool:
        path = os.path.join(folder, os.path.expanduser(to_system(word)))
        if os.path.basename(word).startswith("hosts"):
            return True
        if self.is_goal is None:
            from pwflow.cluster.backends.base import BACKENDS
            from pwflow.cluster.hosts_file import read_hosts
            from pwflow.config.yamlfile import read_text

            self.word = word
            try:
                self._is_sure = bool(re.search(rf"(?im)^(hosts|{'|'.join(BACKENDS)}) *:", read_text(path)))
                self.is_goal = not (self._is_sure or read_hosts(path))
            except PwflowError:
                self.is_goal = True
        return not self.is_goal

    def check(self, build: MakeBuild) -> None:
        if self.word and not self._is_sure:
            self._is_sure = True
            if build.has_rule(self.word) != self.is_goal:
                self.is_goal = not self.is_goal
                raise _Misread


def run_make(program: str, argv: list[str], fallback: Callable[[UserRequest], int]) -> int:
    """Run the command for a Makefile. `fallback` serves the requests that have nothing to do with the Makefile."""
    _undo_locale_coercion()
    after_jobs, folder = _WordAfterJobs(), "."
    with suppress(OSError):  # with -C, the current folder may have been deleted
        folder = os.getcwd()
    try:
        return _run(program, argv, fallback, after_jobs)
    except _Misread:
        os.chdir(folder)
        return _run(program, argv, fallback, after_jobs)


@cache  # a forked make's locale is as its recipe has set it
def _undo_locale_coercion() -> None:
    """Where no locale is set, Python exports an LC_CTYPE of its own, and `grep` or `wc` would read text otherwise."""
    if os.environ.get("LC_CTYPE") != "C.UTF-8":
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        del os.environb[b"LC_CTYPE"]
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _forked_main() -> NoReturn:
    from pwflow.cli.main import is_for_make, main

    if not is_for_make(sys.argv[0], sys.argv[1:]):
        os.execv(sys.argv[0], sys.argv)  # a Workflowfile is run by a Python that nothing else has used
    main()


def _run(program: str, argv: list[str], fallback: Callable[[UserRequest], int], after_jobs: _WordAfterJobs) -> int:
    is_called_by_make = os.environ.pop(SUBMAKE, None) or ({"MAKE", "MAKELEVEL"} <= os.environ.keys())
    digits = re.match("[0-9]{1,9}", os.environ.get("MAKELEVEL", ""))
    level = int(digits[0]) if digits else 0
    name, program = _names(program)
    printer, options = Printer(name, level), MakeOptions()
    try:
        request, has_own_jobs = _parse(options, argv, after_jobs)
    except PwflowError as error:
        printer.complain(from_system(f"{error}; see {name} --help"))
        return _FAILED
    if options.version and (name in MAKE_PROGRAMS or is_called_by_make) and not options.help:
        printer.print(version_text())
        return printer.final_status(0)
    if options.help or options.version:
        request = request._replace(mode="help" if options.help else "version")
    for folder in options.directories:
        try:
            os.chdir(os.path.expanduser(folder))
        except OSError as error:
            printer.directory = directory_to_announce(options, level) if request.mode == "run" else None
            printer.report(MakeError(f"{folder}: {error.strerror}"))
            printer.leave()
            return _FAILED
    if request.mode in _REFUSED_MODES and not (request.mode == "simulate" and request.replays):
        raise PwflowError(f"--{request.mode.replace('_', '-')} is for Workflowfiles{_REFUSED_MODES[request.mode]}")
    if request.mode not in _DEPENDS_ON_THE_LANGUAGE:
        gc.enable()
        return fallback(request)
    settings, origins = load_settings(request.flags)
    for key in _FOR_WORKFLOWFILES if request.mode == "run" and not (level or is_nested()) else ():
        if getattr(settings, key):
            raise PwflowError(f"the setting '{key}' ({origins[key]}) is for Workflowfiles")
    settings = _for_make(settings, origins, options, has_own_jobs, is_submake=bool(level))
    if request.mode == "show_config":
        print(_configuration(settings, origins, options, has_own_jobs), end="")
        return 0
    if settings.rules or OVERRIDES in os.environ:
        from pwflow.frontends.makefile.properties import share_overrides

        settings = settings._replace(rules=share_overrides(settings.rules))
    if request.detach and not after_jobs.leaving:
        from pwflow.state.runlog import new_run_id
        from pwflow.state.terminal import Terminal

        if options.is_pretending or level or is_nested():
            raise PwflowError("--detach starts a run, so it goes neither with -n, -q or -t, nor in a recipe")
        after_jobs.leaving = Terminal()
        if (status := after_jobs.leaving.fork(new_run_id())) is not None:
            return status
    cluster, is_limited = _cluster(settings, options, has_own_jobs) if request.mode == "run" else (None, False)
    dispatch = _dispatch(cluster, is_limited, settings, options, after_jobs.leaving) if cluster else None
    is_own_run = request.mode == "run" and not (level or is_nested() or options.is_pretending)
    if is_own_run and not dispatch and _needs_workers(settings, request.detach):
        dispatch = _dispatch_here(settings, options, True, after_jobs.leaving)
    context = MakeContext(program, printer, options, settings, dispatch)
    if request.mode != "run":
        from pwflow.cli.make_listings import show_listing

        options.goals += map(from_system, request.why)
        return make(context, options, Hooks(after_jobs.check, _describe, partial(show_listing, request)))
    context.leaving = after_jobs.leaving
    context.announces_directory, context.main = True, _forked_main
    context.dispatch_here = partial(_dispatch_here, settings, options, context.is_outermost, context.leaving)
    context.settle_directory(options)
    context.join_jobserver(options, has_own_jobs)
    try:
        hooks = Hooks(after_jobs.check, _describe)
        if options.dry and (cluster or REQUESTS in os.environ):
            return _dry_run(cluster, settings, partial(make, context, options), hooks)
        return make(context, options, hooks)
    except KeyboardInterrupt as interrupt:
        if name != "pwflow" or level:  # a make is expected to die of the signal, not to report it
            number = getattr(interrupt, "signal", signal.SIGINT)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise


def _describe(loaded: LoadedMakefiles) -> str:
    from pwflow.cli.make_listings import describe_database

    return "\n".join(describe_database(loaded))


def _names(path: str) -> tuple[str, str]:
    """The program's name in messages, and the value of $(MAKE).

    A script is not told how it was typed, so a path that PATH leads to is taken to have been a bare name.
    """
    name = os.path.basename(path)
    if name == "__main__.py":
        return "pwflow", from_system(f"{sys.executable} -m pwflow")
    if not path.startswith("/"):
        return from_system(name), from_system(os.path.join(os.getcwd(), path))
    return from_system(name), from_system(name if _is_on_path(path, os.environ.get("PATH", "")) else path)


@cache  # a forked make need not search again
def _is_on_path(path: str, folders: str) -> bool:
    with suppress(OSError):
        found = os.fsdecode(find_program(os.fsencode(os.path.basename(path)), {b"PATH": os.fsencode(folders)}))
        return path in (found, found.replace("//", "/"))
    return False


def makefile_targets(settings: Settings) -> list[str]:
    """The targets' names for shell completion. No makefile is remade."""
    from pwflow.cli.make_listings import target_names

    options = MakeOptions()
    options.files += [from_system(settings.file)] if settings.file else []
    context = MakeContext("pwflow", Printer("pwflow", 0), options, settings, None)
    return target_names(LoadedMakefiles(context, options, 0, b""))


def _parse(options: MakeOptions, argv: list[str], after_jobs: _WordAfterJobs) -> tuple[UserRequest, bool]:
    """Fill `options` with make's flags. Returns pwflow's own, and whether the command line itself has a -j."""
    for variable in ("GNUMAKEFLAGS", "MAKEFLAGS"):
        options.take_makeflags(from_system(os.environ.get(variable, "")).replace("$$", "$"))
    inherited_jobs, options.jobs = options.jobs, None
    ours: list[str] = []

    def take_ours(word: str, rest: list[str]) -> bool:
        if word.startswith("-j"):
            given = word[2:] or (rest[-1] if rest and "=" not in rest[-1] else "")
            folder = os.path.join("", *options.directories)
            if names_hosts_file(to_system(given), folder) and (word[2:] or after_jobs.names_hosts(given, folder)):
                ours.extend(["--hosts", word[2:] or rest.pop()])
                return True
            return False
        spelling = word.partition("=")[0].replace("_", "-") if word.startswith("--") else word[:2]
        if spelling not in OPTIONS:
            return False
        if spelling == "--force":
            raise PwflowError("--force is for Workflowfiles; -B and -W redo a Makefile's targets")
        ours.append(word)
        if OPTIONS[spelling] in WITH_VALUE - {"speculate"} and len(word) == len(spelling) and rest:
            ours.append(rest.pop())
        return True

    options.take_arguments(list(map(from_system, argv)), take_ours)
    request = parse_arguments(list(map(to_system, ours))) if ours else _PLAIN_REQUEST
    has_own_jobs = options.jobs is not None or "hosts" in request.flags
    options.jobs = options.jobs if has_own_jobs else inherited_jobs
    return request, has_own_jobs


def _for_make(
    settings: Settings, origins: dict[str, str], options: MakeOptions, has_own_jobs: bool, is_submake: bool
) -> Settings:
    """Merge the settings and `options`. Where `pwflow.yml` and the flags say nothing, make's defaults hold."""
    if origins["failed_target"] == DEFAULT:
        settings = settings._replace(failed_target="leave")
    if origins["hosts"] != COMMAND_LINE and (has_own_jobs or is_submake):
        settings = settings._replace(hosts=None)
    elif options.jobs is None and not is_submake:
        options.jobs = settings.jobs
    if settings.file and not options.files and not is_submake:
        options.files.append(from_system(settings.file))
    for switch, is_set in (("keep_going", settings.on_failure == "continue"), ("silent", settings.silent)):
        if is_set:
            options.set_flag(switch)
    return settings._replace(retry=settings.retry or 0)


def _configuration(settings: Settings, origins: dict[str, str], options: MakeOptions, has_own_jobs: bool) -> str:
    files = to_system(", ".join(options.files)) or "(the Makefile)"
    settings = settings._replace(file=files, jobs=1 if options.jobs is None else options.jobs or None)
    return show_config(settings, origins | ({"jobs": COMMAND_LINE} if has_own_jobs else {}))


def _dispatch_here(settings: Settings, options: MakeOptions, is_outermost: bool, leaving: Terminal | None) -> Dispatch:
    """The dispatcher to fork for a run on this machine. Make's own slots say how many jobs run at once."""
    from pwflow.dispatching import serve

    def serve_here(listener: int) -> int:
        own = settings._replace(jobs=max(options.jobs or 1, usable_cores()))  # by now, the makefiles may have set -j
        if not is_outermost:
            own = own._replace(software=None, container_rules=())
        return serve(cluster_for(own), own, options, leaving, listener)

    return Dispatch(serve_here, True)


def _needs_workers(settings: Settings, detaches: bool) -> bool:
    """Only the recipes of a worker can outlive their make, and only a dispatcher can take them over."""
    if detaches or not os.path.exists(LINGER):
        return detaches and bool(settings.linger)
    from pwflow.state.runs import has_orphaned_recipes

    return has_orphaned_recipes()


def _cluster(settings: Settings, options: MakeOptions, has_own_jobs: bool) -> tuple[Cluster | None, bool]:
    """The hosts, or None for a run on this machine, and whether -j limits the recipes that run on them."""
    is_asked = settings.hosts or (settings.listen and "MAKELEVEL" not in os.environ)
    may_take = has_own_jobs and DISPATCHER not in os.environ and own_job()
    is_limited = bool(may_take and not is_asked and (options.jobs or 0) > 1 and has_other_machines())
    takes_allocation = is_limited or (may_take and options.jobs == 0)
    if not (is_asked or takes_allocation):
        return None, False
    from pwflow.dispatching import check_cluster

    try:
        cluster = cluster_for(settings._replace(jobs=None if takes_allocation or settings.hosts else options.jobs or 1))
    except PwflowError:
        if is_limited and not settings.launcher:  # the variables may be left over from an old job, as in tmux
            return None, False
        raise
    check_cluster(cluster, settings)
    return cluster, is_limited


def _dry_run(cluster: Cluster | None, settings: Settings, make_with: Callable[[Hooks], int], hooks: Hooks) -> int:
    """-n on a cluster, which only the make that names it knows. It warns of the recipes that could not run there."""
    from pwflow.cli.unmet_requests import checking_makes, make_and_note

    with checking_makes(cluster, settings) if cluster else nullcontext():
        return make_with(hooks._replace(instead_of_goals=make_and_note))


def _dispatch(
    cluster: Cluster, is_limited: bool, settings: Settings, options: MakeOptions, leaving: Terminal | None
) -> Dispatch | None:
    """The dispatcher to fork for a run on a cluster. None if no recipe is to run."""
    from pwflow.dispatching import serve

    if options.is_pretending:
        options.jobs = None
        return None
    if not is_limited:  # the slots are only for what runs on this machine
        options.jobs = max(2, usable_cores(), sum(spec.cores or 0 for spec in cluster.hosts if spec.job))
    return Dispatch(partial(serve, cluster, settings, options, leaving), is_limited)
