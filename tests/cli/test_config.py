"""`pwflow.yml` under the flags."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pwflow
from pwflow.cli.arguments import parse_arguments
from pwflow.cli.config import load_settings, show_config
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, line=""):
        (tmp_path / "pwflow.yml").write_text(text)
        return load_settings(parse_arguments(line.split()).flags)

    return load


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("# nothing\n", "", Settings()),
        ("Host-Failures: '010'\nretry:\nyes: on", "", Settings(host_failures=10, yes=True)),
        ("retry: 3\ngrace: 1m", "--retry 0", Settings(retry=0, grace=60)),
        ("jobs: c.yml", "", Settings(hosts="c.yml")),
        ("hosts: c.yml", "-j2", Settings(jobs=2)),
        ("hosts: c.yml", "-j", Settings()),
        ("jobs: 2", "-j c.yml", Settings(hosts="c.yml")),
        ("limit: {a: 1, B: 2}", "--limit a=5", Settings(limit=(("B", 2), ("a", 5)))),
    ],
)
def test_a_flag_wins_over_the_file(load, text, line, expected):
    assert load(text, line)[0] == expected


def test_show_config_gives_each_value_and_its_origin(load):
    shown = show_config(*load("\nheartbeat: 12.5\nlimit: {a: 1}\nhash_limit: 1025", "-k --limit b=2"))
    rows = {name: rest for name, *rest in (re.split("  +", line) for line in shown.splitlines())}
    assert list(rows) == list(Settings._fields)
    assert rows["heartbeat"] == ["12.5s", "pwflow.yml:2"]
    assert rows["hash_limit"] == ["1025", "pwflow.yml:4"]
    assert rows["on_failure"] == ["continue", "command line"]
    assert rows["limit"] == ["a=1, b=2", "command line and pwflow.yml:3"]
    assert rows["ask_over"] == ["1h", "default"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("retry: 1\nhartbeat: 2", "pwflow.yml:2: unknown setting 'hartbeat' (did you mean 'heartbeat'?)"),
        ("\n\nretry: many", "pwflow.yml:3: retry: 'many' is not a whole number"),
        ("jobs: 2\nhosts: h", "pwflow.yml:2: give 'jobs' or 'hosts', not both"),
        ("hosts: [a, b]", "pwflow.yml:1: hosts: give the path of a hosts file"),
        ("retry = 1", "pwflow.yml:1: expected 'key: value' pairs"),
    ],
)
def test_a_mistake_names_its_line(load, text, cause):
    with pytest.raises(PwflowError, match=re.escape(cause)):
        load(text)


def test_a_plain_start_imports_nothing_slow(tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(Path(pwflow.__file__).parents[1])!r})
from pwflow.cli.arguments import parse_arguments
from pwflow.cli.config import load_settings
from pwflow.cluster.hosts_file import read_hosts
load_settings(parse_arguments(["-kj4", "all"]).flags)
read_hosts("hosts")
print(*sys.modules)
"""
    (tmp_path / "hosts").write_text("node[1-2] 4\n")
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, text=True).split()
    assert not {"yaml", "argparse", "dataclasses", "logging", "pathlib", "difflib"}.intersection(loaded)
