"""The `project` fixture: a folder with a Workflowfile, driven through the installed `pwflow` command."""

import json
import os
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import psutil
import pytest

from pwflow.remote.files.stamps import digest
from pwflow.state.user_folder import user_folder
from tests.testbed import account
from tests.testbed.waiting import wait_for

PWFLOW = str(Path(sysconfig.get_path("scripts")) / "pwflow")
_STATE = (".pwflow/", ".pwflow-unfinished")


class Run:
    """One `pwflow` process, in a session of its own, with its output in files."""

    def __init__(self, project, args, prefix=(), env=None, **popen):
        self._project = project
        self._earlier_logs = {log.name for log in project.logs()}
        self._out, self._err = (project.scratch / f"{len(project.runs)}.{name}" for name in ("out", "err"))
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True} | popen
            self.process = subprocess.Popen(
                [*prefix, PWFLOW, *map(str, args)], cwd=project.path, env=project.env | (env or {}), **options
            )

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="surrogateescape")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="surrogateescape")

    def wait(self, status=0, timeout=120):
        """With `status=None`, any exit status will do."""
        try:
            self.status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"pwflow did not end:\n{self.err[-3000:]}")
        assert status in (None, self.status), f"exit status {self.status}:\n{self.out[-2000:]}\n{self.err[-4000:]}"
        assert "/pwflow/cli/main.py" not in self.err, self.err[-4000:]
        self._log = self._find_log()
        return self

    def _find_log(self):
        new = (log for log in self._project.logs() if log.name not in self._earlier_logs)
        return getattr(self, "_log", None) or next(new, None)

    def _read_log(self):
        return log.read_text() if (log := self._find_log()) else ""

    def events(self, kind=None, **fields):
        """From this run's event log, which lags a little while it runs."""
        events = [json.loads(line) for line in self._read_log().split("\n")[:-1]]
        return [e for e in events if kind in (None, e["event"]) and all(e.get(k) == v for k, v in fields.items())]

    @property
    def ran(self):
        """The tasks that succeeded, sorted."""
        return sorted(event["task"] for event in self.events("attempt_ended", cause="ok"))

    @property
    def started(self):
        """Every attempt's task, in the order of starting."""
        return [event["task"] for event in self.events("attempt_started")]

    @property
    def reasons(self):
        """For -n: each listed task with its reason."""
        return dict(line.split(": ", 1) for line in self.out.splitlines() if not line.startswith(" "))


class Project:
    def __init__(self, path, scratch):
        self.path = path
        self.scratch = scratch
        """A folder outside the project."""
        self.runs = []
        self._tag = str(scratch)
        self.env = os.environ | {"PWFLOW_TEST_PROJECT": self._tag}
        path.mkdir(parents=True, exist_ok=True)
        scratch.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.path / name

    def workflow(self, text):
        return self.write("Workflowfile", textwrap.dedent(text).lstrip("\n"))

    def write(self, name, text=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        return (self.path / name).read_text()

    def edit(self, old, new, name="Workflowfile"):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def append(self, text):
        self.write("Workflowfile", self.read("Workflowfile") + "\n" + text)

    def files(self):
        """Every file but the Workflowfile and pwflow's state, sorted."""
        names = (str(path.relative_to(self.path)) for path in self.path.rglob("*") if not path.is_dir())
        return sorted(name for name in names if name != "Workflowfile" and not name.startswith(_STATE))

    @property
    def make_logs(self):
        return Path(self._user_folder(), "makefiles", digest(os.path.realpath(self.path)), "runs")

    def logs(self):
        logs = [*(self.path / ".pwflow/runs").glob("*.jsonl"), *self.make_logs.glob("*.jsonl")]
        return sorted(logs, key=lambda log: log.name)

    def _user_folder(self):
        return user_folder()

    def start(self, *args, **options):
        self.runs.append(Run(self, args, **options))
        return self.runs[-1]

    def run(self, *args, status=0, **options):
        return self.start(*args, **options).wait(status)

    def await_file(self, name, text=""):
        path = self.path / name
        wait_for(lambda: path.exists() and text in path.read_text(), f"{name} to hold {text!r}")

    def processes(self):
        """What this project's runs have started and is still alive: masters, logins, workers and tasks."""
        marks = tuple(f"{log.stem}." for log in self.logs())
        found = []
        for process in psutil.process_iter():
            try:
                ours = process.environ().get("PWFLOW_TEST_PROJECT") == self._tag
                words = process.cmdline()
                if ours or (words[-2:-1] == ["pwflow-worker"] and words[-1].startswith(marks)):
                    found.append(process)
            except psutil.Error:
                pass
        return found

    def await_no_processes(self):
        wait_for(lambda: not self.processes(), "every process of the run to end")

    def close(self):
        for process in self.processes():
            try:
                process.kill()
            except psutil.Error:
                pass
        for run in self.runs:
            run.process.kill()
            run.process.wait()


class UserProject(Project):
    """A project of the user without privileges, on the namespace hosts. `prefix` runs a command as that user."""

    def __init__(self, hosts, name, prefix):
        self._home, self._folder, self._prefix = hosts.home, hosts.user_folder(), prefix
        super().__init__(self._folder / name, self._folder / "scratch")

    def _user_folder(self):
        return self._home / ".local/state/pwflow"

    def start(self, *args, prefix=None, **options):
        account.hand_over(self._folder)
        return super().start(*args, prefix=prefix or self._prefix, **options)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project", tmp_path / "scratch")
    yield project
    project.close()
