"""The check, at the end of a run, of the outputs of a host that was lost."""

from pathlib import Path
from time import monotonic
from types import SimpleNamespace

import pytest

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.master.context import OutputDisk
from pwflow.master.safeguards import Safeguards
from pwflow.model.frontend import RuleSpec, TaskSpec
from pwflow.remote.wire.loop import Loop
from pwflow.state.folder import StateFolder
from pwflow.state.records import NEVER_FRESH, Output, Success, Unfinished

TASK = TaskSpec(0, "out", RuleSpec(("Workflowfile", 1), "family"), outputs=["out"])


@pytest.fixture
def after_a_loss(tmp_path, monkeypatch):
    """`out` was made on a host that was then lost, and is not as that host left it."""
    monkeypatch.chdir(tmp_path)
    Path("out").write_text("half")
    loop = Loop()
    with StateFolder(15, print) as folder:
        made = Output("out", 100, 1, "", "", "1", True)
        folder.records.put_success(NEVER_FRESH, Success("", {}, [], [made], {}, 1.0, "node"))
        context = SimpleNamespace(folder=folder, loop=loop, clock=monotonic, disk=OutputDisk(), settings=Settings())
        context.is_one_host = False
        safeguards = Safeguards(context)
        safeguards.accepted.append((SimpleNamespace(task=TASK, host=1), {"outputs": {"paths": ["out"]}}, {}))
        safeguards.take_accepted()
        safeguards.host_lost(1, is_out_of_reach=True)
        yield folder.records, lambda: safeguards.check_outputs_at_risk(lambda _: [TASK], ["out"])
    loop.close()


def test_a_changed_output_is_distrusted(after_a_loss):
    records, check = after_a_loss
    with pytest.raises(PwflowError, match="out changed after it was made"):
        check()
    assert records.unfinished(["out"]).state == "ended"


def test_a_task_that_was_started_again_keeps_its_start_record(after_a_loss):
    records, check = after_a_loss
    records.put_unfinished(Unfinished("this run", "node", ["out"], {}, [], "started"))
    check()
    assert records.unfinished(["out"]).state == "started"
