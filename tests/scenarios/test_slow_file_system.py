"""Where `stat` is slow, files are looked at side by side, and the answers are the same."""

import json

WORKFLOW = """
import atexit, json, os, threading, time
from functools import partial
looks = []
def slow(real, path, **options):
    if str(path).startswith(("in/", "mid/", "out/")):
        time.sleep(0.001)
        looks.append((path, threading.current_thread() is threading.main_thread()))
    return real(path, **options)
if param("slow", False):
    os.stat = partial(slow, os.stat)
    os.lstat = partial(slow, os.lstat)
    atexit.register(lambda: open("looks", "w").write(json.dumps(looks)))
rule("mid/{n}", "in/{n}", "cp {input} {output}")
task("default", [file(f"out/{n}", f"mid/{n}", "cp {input} {output}") for n in range(100)])
"""


def test_each_file_is_looked_at_once_and_every_change_is_seen(project):
    project.workflow(WORKFLOW)
    for number in range(100):
        project.write(f"in/{number}", "old")
    project.run()
    assert project.run("-n", "slow=true").reasons == {}
    looks = json.loads(project.read("looks"))
    assert len(looks) == len(dict(looks)) == 300
    assert sum(in_turn for _, in_turn in looks) < 30

    project.write("in/70", "newer")
    project.write("out/80", "altered")
    (project / "out/90").unlink()
    assert project.run("slow=true").ran == ["mid/70", "out/70", "out/80", "out/90"]
    (project / "in/60").unlink()
    (project / "mid/60").unlink()
    assert "in/60" in project.run("slow=true", status=2).err
