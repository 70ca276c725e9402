"""The process that calls Python actions, on this Python and on 3.8."""

import gzip
import os
import signal
import sys
import zipfile

import pytest

from tests.python_actions import Runner, load


@pytest.fixture(params=["same", "3.8"])
def runner(request, tmp_path):
    python = sys.executable if request.param == "same" else request.getfixturevalue("python38")
    with Runner(str(python), tmp_path) as runner:
        yield runner


def test_the_action_sees_its_task(runner):
    odd = os.fsdecode(b"caf\xe9\n")
    text = """
    def action(t):
        print(t.name, t.input.ref, t.input.reads, t.wildcards.sample, t.params.size, t.args.x)
        print(t.input_bytes, t.attempt, t.cores, t.mem_mb, t.host, t.checkpoint)
        with open(t.output, "w") as out:
            out.write("made")
    """
    view = {"input": ["r", "a", "b"], "input_spans": {"ref": [0], "reads": [1, 3]}, "output": [odd], "args": {"x": "1"}}
    view |= {"wildcards": {"sample": "s"}, "input_bytes": 9, "attempt": 2, "cores": 3, "mem_mb": 4, "checkpoint": "c"}
    assert runner.printed(text, params={"size": (1, 2)}, **view) == "job r a b s (1, 2) 1\n9 2 3 4 here c"
    assert (runner.folder / odd).read_text() == "made"


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("action = lambda: print('none')", "none"),
        ("action = lambda sample='kept': print(sample)", "kept"),
        ("action = lambda t=None: print(t)", "<task job>"),
        ("action = print", "<task job>"),
        (
            "import functools\ninner = lambda: print('none')\naction = functools.wraps(inner)(lambda *a: inner(*a))",
            "none",
        ),
        ("import asyncio\nasync def action(t):\n await asyncio.sleep(0)\n print(t.name)", "job"),
    ],
)
def test_ways_to_be_called(runner, text, printed):
    assert runner.printed(text) == printed


@pytest.mark.parametrize(
    ("body", "status", "error", "memory"),
    [
        ("raise ValueError('bad row')", 1, "ValueError: bad row", False),
        ("raise ValueError('one\\ntwo')", 1, "ValueError: one...", False),
        ("raise KeyboardInterrupt", 1, "KeyboardInterrupt", False),
        ("raise MemoryError", 1, "MemoryError", True),
        ("sys.exit(75)", 75, "sys.exit(75)", False),
        ("sys.exit(256)", 1, "sys.exit(256)", False),
        ("sys.exit('no reads')", 1, "no reads", False),
        ("sh('exit 7')", 7, "`exit 7` failed with status 7", False),
        ("sh('kill -KILL $$')", 137, "memory", True),
        ("yield", 1, "generator", False),
    ],
)
def test_failures_are_told_apart_and_the_runner_goes_on(runner, body, status, error, memory):
    reply = runner.run(f"import sys\ndef action(t):\n {body}")
    assert (reply["status"], reply["memory"]) == (status, memory)
    assert error in reply["error"]
    assert runner.run("import sys\naction = lambda: sys.exit()") == {"status": 0}


def test_a_traceback_shows_the_users_lines_only(runner):
    (runner.folder / "Workflowfile").write_text("edited since\n" * 20)
    text = """
    import sys, io

    def helper():
        sh("exit 3")

    async def action(t):
        sys.stderr = io.StringIO()
        try:
            helper()
        except Exception as error:
            raise RuntimeError("gave up") from error
    """
    assert runner.run(text)["error"] == "RuntimeError: gave up"
    frames = [line.strip() for line in runner.err.splitlines() if line.startswith("  File")]
    file = f'File "{runner.folder}/Workflowfile"'
    assert frames == [f"{file}, line 9, in action", f"{file}, line 4, in helper", f"{file}, line 11, in action"]
    assert '    sh("exit 3")\n' in runner.err


def test_output_is_in_order_and_complete_before_the_reply(runner):
    assert runner.printed("def action():\n print('a', end=''); sh('printf b'); print('c', end='')") == "abc"


def test_a_call_leaves_nothing_behind(runner):
    look = """
    import os, signal, sys
    def action():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
        print(os.getcwd(), os.umask(0), sorted(os.environ.items()), handlers, signal.alarm(0), sys.stdin.read())
        sh("env | sort")
    """
    before = runner.printed(look)
    mess = """
    import io, os, signal, sys
    def action():
        assert os.environ["ONCE"] == "1" and sh("echo $HOME", capture=True) == "elsewhere\\n"
        os.chdir("/"), os.umask(0o777), os.environ.pop("PATH"), os.environ.update(NEW="1")
        signal.signal(signal.SIGTERM, print), signal.signal(signal.SIGUSR1, signal.SIG_IGN), signal.alarm(100)
        sys.stdout.close(), sys.stdin.close(), os.dup2(2, 1)
        sys.stdout = io.StringIO()
    """
    runner.printed(mess, env={"ONCE": "1", "HOME": "elsewhere"})
    assert runner.printed(look) == before


def test_attempts_do_not_share_globals(runner):
    text = "SEEN = []\nclass C: n = 0\ndef action():\n SEEN.append(1); C.n += 1; print(len(SEEN), C.n)"
    assert runner.printed_twice(text) == ["1 1", "1 1"]


def test_attempts_do_not_share_large_globals(runner):
    text = "SEEN = [bytes(2 << 20)]\ndef action():\n SEEN.append(1); print(len(SEEN))"
    assert runner.printed_twice(text) == ["2", "2"]


def test_files_left_open_are_written_out(runner):
    text = """
    import gzip
    def action(t):
        global kept
        kept = gzip.open(t.output[0], "wt")
        kept.write("zipped")
        cycle = [open(t.output[1], "w")]
        cycle.append(cycle)
        cycle[0].write("plain")
    """
    for names in (["a.gz", "a"], ["b.gz", "b"]):
        runner.printed(text, output=names)
        assert gzip.decompress((runner.folder / names[0]).read_bytes()) == b"zipped"
        assert (runner.folder / names[1]).read_text() == "plain"


def test_a_file_that_a_module_keeps_open_is_flushed_each_time(runner):
    (runner.folder / "notes.py").write_text("log = open('log', 'a')")
    for expected in ("x", "xx"):
        runner.printed("def action():\n import notes; notes.log.write('x')")
        assert (runner.folder / "log").read_text() == expected


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_file_that_cannot_be_flushed_fails_the_task(runner):
    assert "No space left" in runner.run("def action():\n global f; f = open('/dev/full', 'w'); f.write('x')")["error"]
    assert runner.printed("action = lambda: print('next')") == "next"


def test_children_neither_answer_nor_hold_the_socket(runner):
    text = """
    import os, sys
    def action():
        child = os.fork()
        if not child:
            sys.exit(5 if os.path.exists("/dev/fd/3") else 4)
        print(os.WEXITSTATUS(os.waitpid(child, 0)[1]), os.system("test ! -e /dev/fd/3"))
    """
    assert runner.printed(text) == "4 0"
    assert runner.printed("action = lambda: print('next')") == "next"


@pytest.mark.parametrize("module", ["__workflow__", "__main__"])
def test_a_process_pool_can_use_the_scripts_functions_and_classes(runner, module):
    text = """
    import collections, multiprocessing
    Pair = collections.namedtuple("Pair", "x square")
    def square(x):
        return Pair(x, x * x)
    def action():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(square, [2, 3]))
    """
    assert runner.call(load(text, runner.folder / "Workflowfile", __name__=module)["action"]) == {"status": 0}
    assert runner.out == "[Pair(x=2, square=4), Pair(x=3, square=9)]\n"


def test_sigterm_to_the_group_ends_the_action_unless_it_handles_it(runner):
    stop = "import os, signal, sys\ndef action():\n {}\n os.killpg(0, signal.SIGTERM); signal.pause()"
    assert runner.run(stop.format("signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))"))["status"] == 75
    assert runner.run(stop.format("pass")) == {"status": -signal.SIGTERM}


def test_the_runner_ends_with_its_socket(runner):
    runner.printed("action = lambda: None")
    runner.socket.sendall(b'{"op": "cut sho')
    runner.hang_up()
    assert runner.process.wait() == 0


def test_threads_are_waited_for_unless_they_are_daemons(runner):
    text = """
    import threading
    def action():
        main = threading.current_thread()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        threading.Thread(target=lambda: (main.join(), print("late"))).start()
    """
    assert runner.printed_twice(text) == ["late", "late"]


@pytest.mark.parametrize("register", ["atexit.register({})", "weakref.finalize(atexit, {})"])
def test_exit_handlers_run_before_the_reply_and_may_fail_the_task(runner, register):
    text = "import atexit, weakref\naction = lambda: " + register
    assert runner.printed(text.format("print, 'bye'")) == "bye"
    assert runner.run(text.format("int, 'x'"))["error"].startswith("ValueError")


@pytest.mark.parametrize(
    "body",
    [
        "open('out', 'w').write('x' * 3000)",
        "open('out', 'wb').write(bytes(3000))",
        "print('x' * 3000, file=pathlib.Path('out').open('w'))",
        "gzip.open('out', 'wb').write(os.urandom(3000))",
        "logging.basicConfig(filename='out'); logging.error('x' * 3000)",
    ],
)
def test_a_write_that_fails_unnoticed_fails_the_task(runner, body):
    text = f"""
    import gzip, logging, os, pathlib, resource
    def action():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        {body}
    """
    assert "File too large" in runner.run(text)["error"]


def test_an_archive_left_open_is_finished(runner):
    runner.printed("import zipfile\ndef action():\n global z; z = zipfile.ZipFile('z', 'w'); z.writestr('a', 'b')")
    with zipfile.ZipFile(runner.folder / "z") as archive:
        assert archive.read("a") == b"b"


def test_the_reply_says_what_the_action_used(runner):
    for name in ("read", "by_child", "log", "gone", "helper.py", "by_path.py", "env/pyvenv.cfg", ".pwflow/x", "sub/in"):
        (runner.folder / name).parent.mkdir(exist_ok=True)
        (runner.folder / name).touch()
    os.utime(runner.folder / "gone", (1, 1))  # plainly older than the action
    text = """
    import importlib, os, runpy, shutil, subprocess, warnings
    def action():
        for name in ("read", "log", "env/pyvenv.cfg", ".pwflow/x", os.__file__):
            open(name).close()
        open("log", "a").close(), os.rename("gone", "moved")
        importlib.import_module("helper"), runpy.run_path("by_path.py"), warnings.warn("shows a line")
        if not os.fork():
            open("by_child").close(), os._exit(0)
        os.wait()
        os.getenv("UNSET"), "TESTED" in os.environ, os.path.expandvars("$EXPANDED"), shutil.get_terminal_size()
        subprocess.run(["true", "a b"], env={**os.environ, **os.environ.copy()}), sh("true 1"), os.system("true 2")
        os.chdir("sub"), open("../sub/in").close(), subprocess.run("true 3", shell=True)
    """
    (runner.folder / "Workflowfile").write_text(text)
    runner.printed(text, env={"OTHER": "1"})
    assert runner.whole_reply["accesses"] == {
        "opened": ["read", "helper.py", "by_path.py", "sub/in", "by_child"],
        "wrote": ["log", "gone", "moved"],
        "variables": ["UNSET", "TESTED", "EXPANDED", "EXPANDED*", "TESTED*", "UNSET*"],  # but not all of a copy
        "commands": [["true", "a b"], "true 1", "true 2", "cd sub\ntrue 3"],
        "took_source": True,
    }
