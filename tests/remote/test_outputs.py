"""An attempt's care of its outputs, cut short where no real kill can be aimed."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from pwflow.remote.files.outputs import Outputs


def attempt(**policy):
    outputs = Outputs({"paths": ["d/"], **policy}, 1 << 20, "rename")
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
    attempt(ours=ours, partial_outputs={"d": None})
    assert sorted(os.listdir()) == ["d", "d._fail_"]


def test_an_old_copy_that_cannot_be_removed_fails_no_attempt_and_goes_later(tmp_path, monkeypatch):
    def refuse(folder):
        raise OSError(errno.ENOTEMPTY, "as on NFS, while a file in it is open")

    monkeypatch.chdir(tmp_path)
    made = attempt()["stamps"][0]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        for _ in range(2):
            made = attempt(ours={"d": made})["stamps"][0]
            assert [name for name in os.listdir() if not name.startswith(".pwflow")] == ["d"]
    attempt(ours={"d": made})
    assert os.listdir() == ["d"]
