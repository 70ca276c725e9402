"""`sh` treats <(...) and >(...) as a task's command does."""

import subprocess
from pathlib import Path

from pwflow.remote.substitutions import Substitutions


def test_sh_raises_for_a_failure_in_a_substitution_and_waits_for_a_reader(project):
    project.workflow("""
        @task("default")
        def default(t):
            for command in ("cat <(exit 3)", "echo a > >(cat > /dev/null; sleep 0.2; exit 4)"):
                try:
                    sh(command)
                except Exception as error:
                    print(error.status, error.command == command)
            sh("echo b > >(line=$(cat); sleep 0.2; echo $line > late)")
            print(open("late").read().strip(), sh("head -1 <(yes)", capture=True).strip())
    """)
    assert project.run().out.lstrip() == "3 True\n4 True\nb y\n"


def test_a_reader_that_has_been_forked_but_has_not_begun_is_waited_for(tmp_path):
    substitutions = Substitutions("true > >(cat)", str(tmp_path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as forked:
        Path(substitutions.notes).write_text(f"reader {forked.pid}\n")
        assert substitutions.is_reading()
    assert not substitutions.is_reading()
