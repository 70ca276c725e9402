"""What the tests of reruns share."""

import os
import shutil

SMALL_LIMIT = "hash_limit: 16\n"
"""For pwflow.yml: `seq 100` then makes a large file."""

CHAIN = """
    file("end", "mid", "cat {input} > {output}")
    file("mid", "src", "head -n1 {input} > {output}")
"""
GROWING = """
    file("all", later("list", lambda: [n + ".out" for n in open("list").read().split()]), "cat {input} > {output}")
    file("list", "names", "cp {input} {output}")
    rule("{name}.out", run="echo {name} > {output}")
"""


def chain(project, workflow=CHAIN):
    """Builds src -> mid -> end, where mid is the first line of src."""
    project.workflow(workflow)
    project.write("src", "one\ntwo\n")
    return project.run()


def set_time(project, seconds, *names):
    for name in names:
        os.utime(project / name, (seconds, seconds))


def forget(project):
    shutil.rmtree(project / ".pwflow")


def snapshot(project):
    """Every path, the state folder's too, with its size and mtime."""
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in project.path.rglob("*")}


def until(name):
    """A command that waits for a file."""
    return f"until test -e {name}; do sleep 0.01; done"
