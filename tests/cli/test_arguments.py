"""The command line, and the help that describes it."""

import re

import pytest

from pwflow.cli.arguments import OPTIONS, parse_arguments
from pwflow.cli.help import help_text
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.frontends.makefile.options import SPELLINGS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "hosts").mkdir()
    for name in ("hosts.txt", "nodes.txt", "a/b/hosts_inner"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)


def parse(line):
    return parse_arguments(line.split())


@pytest.mark.parametrize(
    ("line", "flags", "targets"),
    [
        *((line, {"jobs": 4}, []) for line in ("-j4", "-j 4", "--jobs=4", "--jobs 4", "-nj4", "-F x -Bj 4")),
        ("-j 4 5", {"jobs": 4}, ["5"]),
        ("-j all", {"jobs": None}, ["all"]),
        ("-j -n 4", {"jobs": None}, ["4"]),
        ("-j -- 4", {"jobs": None}, ["4"]),
        ("-j sheet=s.yml", {"jobs": None}, []),
        ("-j2 -j absent.yaml x", {"hosts": "absent.yaml"}, ["x"]),
        ("-j hosts.txt", {"hosts": "hosts.txt"}, []),
        ("-j hosts", {"jobs": None}, ["hosts"]),
        ("-j nodes.txt", {"jobs": None}, ["nodes.txt"]),
        ("-F nodes.txt", {"hosts": "nodes.txt"}, []),
        ("-j hosts_inner -C a -Cb", {"hosts": "hosts_inner"}, []),
        ("-j a/b/hosts_inner", {"hosts": "a/b/hosts_inner"}, []),
        ("-C a -j hosts.txt", {"jobs": None}, ["hosts.txt"]),
        ("x -ksfW y", {"on_failure": "continue", "silent": True, "file": "W"}, ["x", "y"]),
        ("-k --on-failure kill --quiet --no-silent", {"on_failure": "kill", "silent": False}, []),
        ("--limit a=1 --limit=b=2 --limit a=3", {"limit": (("a", 3), ("b", 2))}, []),
        ("--pass-env A,B --pass_env C", {"pass_env": ("A", "B", "C")}, []),
        ("--heartbeat 1m -- -n a=b", {"heartbeat": 60}, ["-n", "a=b"]),
    ],
)
def test_flags_and_targets(line, flags, targets):
    request = parse(line)
    assert (request.flags, request.targets) == (flags, targets)


def test_the_rest_of_a_request():
    request = parse("-C a --directory=b n=1 out/k=3 t[x=1] e= q=a=b -B --force -W i --new-file j")
    assert request.params == {"n": "1", "e": "", "q": "a=b"}
    assert request.targets == ["out/k=3", "t[x=1]"]
    assert (request.directory, request.always, request.force, request.what_if) == ("a/b", True, True, ["i", "j"])
    assert parse("--why a --why=b").why == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "mode", "dry"),
    [
        ("", "run", False),
        ("-nk", "dry", True),
        ("--recon -n", "dry", True),
        ("-n --clean", "clean", True),
        ("-tn", "touch", True),
        ("-q", "question", False),
        ("-T", "tasks", False),
        ("-P", "prerequisites", False),
        ("--why x", "why", False),
        ("--check-hosts", "check_hosts", False),
        ("--show-config", "show_config", False),
        ("-q -T --help", "help", False),
        ("--version", "version", False),
    ],
)
def test_modes(line, mode, dry):
    assert (parse(line).mode, parse(line).dry) == (mode, dry)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dryrun", "did you mean '--dry-run'"),
        ("--check", "did you mean '--check-hosts'"),
        ("-clean", "'-c' in '-clean' (did you mean '--clean'"),
        ("-x", "unknown option '-x'; see"),
        ("-T --clean", "-T and --clean cannot be used together"),
        ("-nq", "cannot be used together"),
        ("-f", "-f needs a value"),
        ("--why -n", "--why needs a value"),
        ("--clean=yes", "takes no value"),
        ("-j 0", "-j: '0' is not a whole number"),
        ("--jobs=nodes.txt", "-F takes a hosts file of any name"),
        ("--limit licence", "like licence=4"),
        ("--force", "none is named"),
        ("-f a -f b", "given twice"),
    ],
)
def test_mistakes(line, cause):
    with pytest.raises(PwflowError, match=re.escape(cause)):
        parse(line)


def test_help_fits_80_columns_and_has_each_setting_and_only_real_options():
    named = set(re.findall(r"(?<![\w-])--?[a-zA-Z][a-z-]*", help_text(everything=True)))
    assert max(map(len, help_text(everything=True).splitlines())) <= 80
    short = help_text(everything=False)
    assert len(short.splitlines()) < 24 and max(map(len, short.splitlines())) <= 80
    assert set(re.findall(r"(?<![\w-])--?[a-zA-Z][a-z-]*", short)) <= OPTIONS.keys()
    assert named <= OPTIONS.keys() | SPELLINGS.keys()
    assert {OPTIONS.get(spelling, "").removeprefix("no_") for spelling in named} >= set(Settings._fields) - {
        "rules",
        "container_rules",
    }
