"""A nested make that is forked cannot be told from one that was started anew."""

import signal

import pytest

from tests.frontends.makefile.comparing import compare

INNER = """
all: ; @echo $(CURDIR) $$PWD $$OLDPWD [$$GONE] [$$SET] $$MAKELEVEL $(origin OUTER); echo 3 >&3; cat; ls /proc/self/fd
"""


@pytest.mark.parametrize("call", ["$(MAKE) -C sub", "cd sub && $(MAKE)", "cd none && $(MAKE)", "make -C sub"])
def test_it_gets_what_a_new_process_would(tmp_path, call):
    makefile = f"OUTER = 1\nunexport GONE\nexport SET = 2\nall: ; @{call}"
    compare(tmp_path, makefile, ["echo in | GONE=1 make 3>&1"], {"sub/Makefile": INNER})


def test_it_is_forked_and_ends_with_a_make_that_is_killed(project):
    project.write("Makefile", "out: ; $(MAKE) inner\ninner: ; cat /proc/$$PPID/cmdline > new; mv new seen; sleep 600\n")
    run = project.start("out")
    project.await_file("seen")
    assert project.read("seen").endswith("out\0")
    run.process.send_signal(signal.SIGKILL)
    project.await_no_processes()
