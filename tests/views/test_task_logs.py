"""`--log`: what is kept of an attempt, what it used, and repeating it by hand."""

import json
import subprocess
import sys

from pwflow.master.output import Transcript
from pwflow.remote.wire.protocol import to_json
from tests.project import PWFLOW

MIB = 1 << 20


def log_of(project, name):
    return json.loads(project.run("--log", name, "--json").out)


def repeat(project, name, **env):
    command = log_of(project, name)["repeat"]
    command = PWFLOW + command[6:] if command.startswith("pwflow ") else command
    return subprocess.run(["bash", "-c", command], cwd=project.path, env=project.env | env, capture_output=True)


def test_each_attempt_is_shown_from_the_last_run_that_has_the_task(finished):
    assert [attempt["cause"] for attempt in log_of(finished, "flaky")["attempts"]] == ["exit", "ok"]
    assert "output:\n    making 0\n" in finished.run("--log", "./part/0.txt").out
    assert "\x1b" not in finished.run("--log", finished.hostile[3]).out
    assert "did you mean 'flaky'" in finished.run("--log", "flakey", status=2).err


def test_of_many_large_runs_only_those_that_name_the_task_are_read(finished):
    def start(task):
        names = {"id": 1, "task": task, "host": "h", "attempt": 1, "cores": 1, "reason": ""}
        return to_json({"event": "attempt_started", "time": 1} | names) + "\n"

    finished.write(".pwflow/runs/30000102-000000-0.jsonl", "".join(start(f"t{n}") for n in range(2001)))
    finished.write(".pwflow/runs/30000101-000000-0.jsonl", '{"event":"log","format":99}\n' + start("other"))
    assert log_of(finished, finished.hostile[3])["run"] == finished.logs()[1].stem
    assert "use a newer pwflow" in finished.run("--log", "other", status=2).err


def test_the_command_repeats_the_attempt(project):
    project.write("it's.py", "")
    project.write(
        "other.py",
        """
import os
say = 'echo "$MODE $PWFLOW_CORES $PWFLOW_TASK" {params.x} $(cat {input_list}) > {output[1]}; touch {output[0]}'
file(["a b/one", "a b/two"], "it's.py", say, params={"x": os.environ["API_TOKEN"] + "'\\x1b"},
     env={"MODE": "f a s t"}, cores=2, atomic=True, setup="MODE+=er")
depth = param("depth", 1)
file("python", run=lambda t: open(t.output, "w").write(str(depth)))
""",
    )
    project.run("-j2", "-f", "other.py", "a b/one", "python", "depth=7", env={"API_TOKEN": "first-secret"})
    assert "first-secret" not in project.logs()[0].read_text()
    made = project.read("a b/two")
    assert made == "f a s ter 2 a b/one first-secret'\x1b it's.py\n"

    subprocess.run(["rm", "-r", "a b", "python"], cwd=project.path, check=True)
    assert b"MODE" in repeat(project, "a b/two", API_TOKEN="first-secret").stderr
    assert b"API_TOKEN" in repeat(project, "a b/two", MODE="f a s t").stderr
    assert repeat(project, "a b/two", API_TOKEN="first-secret", MODE="f a s t").returncode == 0
    assert project.read("a b/two") == made
    assert repeat(project, "python", API_TOKEN="x").returncode == 0
    assert project.read("python") == "7"


def test_much_output_leaves_its_start_and_end_and_no_secret(project):
    project.workflow("""
        task("default", [], "echo first $API_TOKEN; yes $API_TOKEN | head -c 20000003 || true; echo; echo last")
    """)
    project.run(env={"API_TOKEN": "0123456789abcdefghijk"}, stdout=subprocess.DEVNULL)
    stored = project.logs()[0].read_text()
    assert len(stored) < 200_000
    assert "fghijk" not in stored
    output = log_of(project, "default")["attempts"][0]["output"]
    assert output.startswith("first ${API_TOKEN}\n")
    assert output.endswith("\nlast\n")
    assert "M left out ...]" in output


def test_a_week_of_printing_and_a_run_of_loud_tasks_are_bounded():
    now, events = 0, []
    kept = Transcript(lambda event: events.append((event["event"], now, len(event.get("text", "")))), lambda: now)
    for now in range(0, 7 * 86400, 30):  # noqa: B007
        kept.add(1, b"line\n" * 5000)
        kept.flush()
    assert len(events) < 300
    assert events[-1][1] > 6.5 * 86400

    for attempt in range(2, 3000):
        kept.add(attempt, b"\0" * 20_000 + b"\n")
        kept.close(attempt)
    assert events[-1][0] == "output_full"
    assert sum(size for _, _, size in events) < 128 * MIB / 4


def test_usage_covers_the_whole_tree_and_python_actions(project, ssh_hosts, python38):
    project.write(
        "hog.py",
        """
import os, sys, time
held = b"x" * (60 << 20)
if sys.argv[1] == "fork":
    os.fork() and os.fork()
open(sys.argv[1], "w").close()
while not os.path.exists(sys.argv[2]):
    time.sleep(0.02)
time.sleep(2)
""",
    )
    project.workflow(f"""
        import time
        hog = "{sys.executable} -S hog.py"
        task("both", [], f"setsid -w {{hog}} one two & {{hog}} two one; wait")
        task("shared", [], f"{{hog}} fork fork")
        task("copy", [], "head -c 5M /dev/zero > zeros")

        @task("large")
        def large(t):
            open("python", "wb").write(b"x" * (100 << 20) and b"x" * (3 << 20))
            while time.process_time() < 0.5:
                pass

        task("small", "large", lambda t: None)
        task("default", ["both", "shared", "copy", "small"])
    """)
    run = project.run("-j", ssh_hosts.write_hosts(project.scratch, ["node1 4"], python=python38))
    used = {event["task"]: event for event in run.events("attempt_ended")}
    assert 120 * MIB < used["both"]["peak_mem"] < 170 * MIB
    assert 60 * MIB < used["shared"]["peak_mem"] < 110 * MIB
    assert used["copy"]["written"] == 5 * MIB <= used["copy"]["read"] < 6 * MIB
    assert used["large"]["peak_mem"] > 100 * MIB > 2 * used["small"].get("peak_mem", 0)
    assert used["large"]["written"] >= 3 * MIB > 100 * used["small"]["written"]
    assert used["large"]["cpu_us"] >= 490_000 > 5 * used["small"]["cpu_us"]


def test_a_peak_that_was_not_measured_is_not_given(project):
    project.workflow(f"""
        ballast = b"x" * (200 << 20)  # what the worker inherits from a large master must not hide a task's peak
        task("large", [], "{sys.executable} -S -c 'bytes(1) * (60 << 20)'")
        task("default", ["large", *(task(f"brief{{n}}", [], "true") for n in range(10))])
    """)
    peaks = {event["task"]: event.get("peak_mem") for event in project.run().events("attempt_ended")}
    assert 60 * MIB < peaks.pop("large") < 100 * MIB
    assert None in peaks.values()
    assert all(peak < 6 * MIB for peak in peaks.values() if peak)  # on a busy machine, even `true` gets sampled


def test_what_a_task_printed_cannot_steer_or_reorder_the_terminal(project):
    project.workflow(r"""task("default", [], r"printf 'a\033[2Jb\342\200\256c\377d\007\n'; false")""")
    project.run(status=2)
    for view in (["--status"], ["--log", "default"]):
        assert "ab\ufffdc\ufffdd\ufffd\n" in project.run(*view).out


def test_the_cpu_time_of_a_process_that_nobody_waits_for_counts(project):
    project.write("spin.py", "import time\nwhile time.process_time() < 0.4: pass\nopen('spun', 'w')\ntime.sleep(600)")
    project.workflow(f"""
        task("default", [], "{sys.executable} spin.py & until [ -e spun ]; do sleep 0.2; done; sleep 2; kill -9 0")
    """)
    assert project.run(status=2).events("attempt_ended")[0]["cpu_us"] >= 380_000
