"""An attempt's care of its outputs, cut short where no real kill can be aimed."""

import os
import shutil
from pathlib import Path

import pytest

from pwflow.remote.outputs import Outputs


def attempt(**order):
    outputs = Outputs({"out": ["d/"], **order}, 1 << 20, "rename")
    outputs.prepare()
    for name in "ab":
        Path("d", name).write_text(name)
    return outputs.accept()


def test_an_old_directory_that_was_half_dropped_is_not_left_behind(tmp_path, monkeypatch):
    def die_halfway(folder):
        os.unlink(f"{folder}/a")
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    ours = {"d": attempt()["stamps"][0]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", die_halfway)
        attempt(ours=ours)
    attempt(ours=ours, debris={"d": None})
    assert sorted(os.listdir()) == ["d", "d._fail_"]
