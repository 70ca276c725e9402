"""The watchdog alone, over a stand-in worker whose lease has run out."""

import subprocess
import sys

import psutil

from tests.testbed.roles import is_gone
from tests.testbed.waiting import wait_for

WORKER = """
import os, sys, time
from pwflow.remote.worker import watchdog

watchdog.ABANDON_SECONDS = float(sys.argv[2])
watchdog.Watchdog(sys.argv[1], 0, 1).extend_lease(time.monotonic())
for _ in sys.stdin:
    task = os.fork()
    if not task:
        time.sleep(600)
    print(task, flush=True)
time.sleep(600)
"""


def start(tmp_path, patience):
    command = [sys.executable, "-c", WORKER, str(tmp_path), str(patience)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True)


def test_a_task_that_starts_after_the_lease_is_paused_too_and_ends_with_the_connection(tmp_path):
    with start(tmp_path, 3600) as watchdog:
        for _ in range(2):
            watchdog.stdin.write(b"start\n")
            task = psutil.Process(int(watchdog.stdout.readline()))
            wait_for(lambda task=task: task.status() == psutil.STATUS_STOPPED, "the task to be paused")
        watchdog.stdin.close()
        assert watchdog.stdout.read() == b'{"op":"swept"}\n'
    assert is_gone(task)


def test_a_long_silence_ends_the_worker_though_its_connection_is_open(tmp_path):
    with start(tmp_path, 0.2) as watchdog:
        assert watchdog.stdout.read() == b'{"op":"swept"}\n'
