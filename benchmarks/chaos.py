"""A 500-task graph on three hosts in namespaces, under random kills and cuts, started again until it ends. Needs root.

python -m benchmarks.chaos [--seed N] [--faults N] [--samples N] [--sharing]

With --sharing the run is detached, so that its tasks outlive its masters, and a rival run builds a part beside it.

The seed fixes the sequence of random choices, but not what each fault meets: that depends on timing.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks import chaos_graph
from benchmarks.chaos_faults import HEARTBEAT, Faults
from benchmarks.measure import PWFLOW, precompile
from tests.testbed.netns import HEAD, NetnsHosts, can_make_namespaces, namespace_hosts
from tests.testbed.roles import by_role, command_of
from tests.testbed.waiting import wait_for

_HOSTS = ["node1", "node2", {"name": "node3", "branch": "node2"}]
_PAUSE = 0.15
_STALL = 120
_LAST_SHARE = 0.95
"""The faults are spread evenly over this share of the tasks."""


class Detached:
    """Stands in for the process of a run that `--detach` has left going."""

    def __init__(self, starter: subprocess.Popen[bytes], folder: Path, hosts: NetnsHosts) -> None:
        self._starter, self._folder, self._hosts = starter, folder, hosts

    def poll(self) -> int | None:
        if self._starter.poll() is None or any("--detach" in command_of(each) for each in self._hosts.processes(HEAD)):
            return None
        name = self._starter.communicate()[0].decode().strip()
        wait = [PWFLOW, "--wait", "--run", name]
        return self._starter.returncode or subprocess.run(wait, cwd=self._folder, capture_output=True).returncode


class Chaos:
    def __init__(self, root: Path, hosts: NetnsHosts, seed: int, is_sharing: bool) -> None:
        self._root = root
        self._is_sharing = is_sharing
        self.rivals = 0
        # Two runs get through the graph twice as fast, which would leave no time for the faults.
        self._environment = os.environ | {"CHAOS_PAUSE": str(_PAUSE * (1 + is_sharing))}
        self._hosts = hosts
        self.folder = root / "chaos"
        self._earlier_logs = self._logs()
        self.faults = Faults(hosts, seed)
        self.endings: Counter[int] = Counter()
        hosts_file = hosts.write_hosts(root, _HOSTS, cores=2)
        self._command = [PWFLOW, "-k", "-j", str(hosts_file), "--heartbeat", str(HEARTBEAT), "--connect-timeout", "5"]
        self._command += ["--keep-runs", "100000"]

    def _start(self) -> subprocess.Popen[bytes] | Detached:
        if self._is_sharing:
            return Detached(self._spawn("--detach", stdout=subprocess.PIPE), self.folder, self._hosts)
        return self._spawn()

    def _start_rival(self, groups: int) -> subprocess.Popen[bytes]:
        self.rivals += 1
        return self._spawn(f"out/group{self.rivals % groups}")

    def _spawn(self, *words: str, stdout: int | None = None) -> subprocess.Popen[bytes]:
        with (self._root / "output").open("ab") as output:
            return subprocess.Popen(
                [*self._hosts.prefix(), *self._command, *words],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout or output,
                stderr=output,
            )

    def starts(self) -> list[str]:
        """Each task, as often as it has begun."""
        return (self._root / "ledger").read_text().split()

    def run(self, tasks: int, groups: int, wanted: int) -> None:
        master, begun, moved_at = self._start(), 0, time.monotonic()
        rival = self._start_rival(groups) if self._is_sharing else None
        while (status := master.poll()) != 0:
            if rival and rival.poll() is not None:
                rival = self._start_rival(groups)
            if status is not None:
                self.endings[status] += 1
                master = self._start()
            if (now_begun := len(set(self.starts()))) > begun:
                begun, moved_at = now_begun, time.monotonic()
            elif time.monotonic() - moved_at > _STALL:
                raise SystemExit(f"FAILED: no new task began for {_STALL} s; see {self._root}")
            self.faults.repair()
            if self.faults.hits.total() < min(wanted, wanted * begun / (tasks * _LAST_SHARE)):
                self.faults.deal()
            time.sleep(0.1)
        self.faults.repair(everything=True)
        if rival:
            rival.wait(_STALL)

    def left_running(self) -> list[str]:
        def left() -> list[str]:
            found = by_role(process for host in (HEAD, *self._hosts.names) for process in self._hosts.processes(host))
            return [f"{role} {process.pid}" for role, processes in found.items() for process in processes]

        with suppress(AssertionError):  # a host that was cut off has yet to hear that its connection was closed
            wait_for(lambda: not left(), timeout=60)
        return left()

    def is_up_to_date(self) -> bool:
        return subprocess.run([PWFLOW, "-q"], cwd=self.folder, env=self._environment).returncode == 0

    def _logs(self) -> set[Path]:
        return set(self.folder.glob(".pwflow/runs/*.jsonl"))

    def attempts(self) -> Counter[str]:
        """By how they ended, as far as masters lived to log it."""
        lines = (line for log in self._logs() - self._earlier_logs for line in log.read_text().split("\n")[:-1])
        kinds = Counter()
        for event in map(json.loads, lines):
            if event["event"] == "attempt_ended":
                kinds[event["cause"]] += 1
            elif event["event"] == "task_waits" or "taken_from" in event:
                kinds["(waited for a rival)" if event["event"] == "task_waits" else "(taken over)"] += 1
        return kinds


def _show(counts: Counter) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=200, help="how many must hit (200)")
    parser.add_argument("--samples", type=int, default=96, help="5 or more; 96 make 500 tasks")
    parser.add_argument("--sharing", action="store_true", help="detach the run, and have rivals beside it")
    options = parser.parse_args()
    if options.samples < 5:
        parser.error("--samples must be 5 or more")
    if not can_make_namespaces():
        raise SystemExit("this needs root, to make network namespaces")
    precompile()
    root, tasks = Path(tempfile.mkdtemp(prefix="pwflow-chaos-")), chaos_graph.task_count(options.samples)
    chaos_graph.build_serially(root / "serial", options.samples)
    chaos_graph.prepare(root / "chaos", options.samples)
    with namespace_hosts() as hosts:
        chaos, began = Chaos(root, hosts, options.seed, options.sharing), time.monotonic()
        chaos.run(tasks, options.samples // 5, options.faults)
        seconds, left = time.monotonic() - began, chaos.left_running()

    right, found = chaos_graph.contents(root / "serial"), chaos_graph.contents(chaos.folder)
    wrong = sorted(name for name in right.keys() | found.keys() if right.get(name, 0) != found.get(name, 0))
    hits = chaos.faults.hits
    print(f"seed {options.seed}: {tasks} tasks, begun {len(chaos.starts())} times, in {seconds:.0f} s")
    print(f"faults that hit: {hits.total()} ({_show(hits)}); that found nothing to hit: {chaos.faults.misses}")
    print(f"restarts: {chaos.endings.total()} (by exit status, {_show(chaos.endings)}); rival runs: {chaos.rivals}")
    print(f"logged ends of attempts: {_show(chaos.attempts())}")
    print(f"paths that differ from a serial build: {len(wrong)} of {len(right)}; processes left: {len(left)}")
    problems = wrong + left
    if hits.total() < options.faults:
        problems.append("the graph ended before enough faults had hit")
    if not chaos.is_up_to_date():
        problems.append("another run would have work to do")
    if "Traceback" in (root / "output").read_text():
        problems.append("the output holds a traceback")
    if problems:
        raise SystemExit(f"FAILED: {'; '.join(problems[:20])}; see {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
