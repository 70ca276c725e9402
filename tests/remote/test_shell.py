"""`sh`, as a Python action uses it."""

import os
import pickle
from pathlib import Path

import pytest

from pwflow.remote.shell import CommandError, sh
from pwflow.remote.view import Paths


def failure(command, **options):
    with pytest.raises(CommandError) as caught:
        sh(command, **options)
    return caught.value


def test_output_passes_through_unless_captured(capfd):
    assert sh("echo shown") == ""
    assert sh("echo kept; echo noise >&2", capture=True) == "kept\n"
    assert capfd.readouterr() == ("shown\n", "noise\n")


@pytest.mark.parametrize("script", ["(exit 3); echo on", "(exit 3) | cat"])
def test_a_string_stops_at_any_failure(script):
    error = failure("echo so far; " + script, capture=True)
    assert (error.status, error.output) == (3, "so far\n")
    assert script in str(error)


def test_a_list_arrives_word_for_word():
    odd = os.fsdecode(b"\xff $HOME 'x'\r")
    words = [odd, Path("p"), 3, 0.5, b"raw", Paths(["a b"]), Paths(["c", "d"]), Paths()]
    assert sh(["printf", "%s|", *words], capture=True) == f"{odd}|p|3|0.5|raw|a b|c|d|"


def test_what_is_no_command_is_refused():
    with pytest.raises(TypeError, match="not None"):
        sh(["echo", None])
    with pytest.raises(ValueError, match="empty"):
        sh([])


def test_a_very_long_script_runs_under_the_same_rules():
    error = failure(f"echo {'x' * 3_000_000} | wc -c; false | cat; echo on", capture=True)
    assert (error.status, error.output.strip()) == (1, "3000001")
    assert len(str(error)) < 300


@pytest.mark.parametrize(
    ("command", "status", "explanation"),
    [
        ("no-such-program", 127, "not found"),
        (["no-such-program"], 127, "no-such-program was not found"),
        ([__file__], 126, "Permission denied"),
        (["true", "x" * 3_000_000], 126, "write the paths to a file"),
        ("yes | head -1", 141, "set +o pipefail"),
        ("kill -KILL $$", 137, "memory"),
        ("kill -TERM $$", 143, "signal 15"),
    ],
)
def test_statuses_are_explained(command, status, explanation):
    error = failure(command)
    assert error.status == status
    assert explanation in str(error)


def test_the_error_can_come_back_from_a_process_pool():
    error = failure(["no-such-program"])
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
