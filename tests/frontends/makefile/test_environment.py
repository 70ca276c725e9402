"""What a makefile exports: it reaches the recipes, and harms neither a nested make nor the run log."""

import pytest

HOSTS = ("-j", "hosts.yml")


@pytest.fixture
def shadowing(project):
    for name in ("signal", "select", "json", "types"):
        project.write(f"lib/{name}.py", "LEVEL = 3\n")
    project.write("hosts.yml", "hosts: [localhost 2]\n")
    return project


@pytest.mark.parametrize(
    "rules",
    [
        "export PYTHONPATH = lib\nall: ; $(MAKE) middle\n",
        'export PYTHONPATH = lib\nexport PYTHONHOME = /nowhere\nall: ; cd . && "$(MAKE)" middle\n',
        "all: ; for x in 1; do PYTHONPATH=lib $(MAKE) middle; done\n",
        "all: ; $(MAKE) middle PYTHONPATH=lib\n",
    ],
)
@pytest.mark.parametrize("flags", [(), HOSTS])
def test_python_variables_are_for_the_recipes_only(shadowing, rules, flags):
    shadowing.write("Makefile", rules + "middle: ; $(MAKE) inner\ninner: ; echo $$PYTHONPATH > seen\n")
    assert "pwflow inner\n" in shadowing.run(*flags).out
    assert shadowing.read("seen") == "lib\n"


@pytest.mark.parametrize("flags", [(), HOSTS])
def test_an_inherited_pythonpath_does_not_replace_standard_modules(shadowing, flags):
    (shadowing / "lib/types.py").unlink()  # the script that pip writes imports it before any line of pwflow's
    shadowing.write("Makefile", "all: ; $(MAKE) seen\nseen: ; echo $$PYTHONPATH > $@\n")
    shadowing.run(*flags, env={"PYTHONPATH": "lib"})
    assert shadowing.read("seen") == "lib\n"


@pytest.mark.parametrize("flags", [(), HOSTS])
def test_exported_values_stay_out_of_the_run_log(shadowing, flags):
    rules = "export TOKEN := $(shell echo sesame | rev)\nout: export OWN = open-up\n"
    rules += "API_KEY = $(shell echo private | rev)\n"
    shadowing.write("Makefile", rules + "out: ; @echo $(TOKEN) $(OWN) $(GIVEN) $(API_KEY) $$TOKEN; false\n")
    shadowing.run(*flags, "GIVEN=hunter2", status=2)
    [log] = shadowing.logs()
    assert "attempt_ended" in log.read_text()
    assert [value for value in ("emases", "open-up", "hunter2", "etavirp") if value in log.read_text()] == []


@pytest.mark.parametrize(("line", "given"), [("export OMP_NUM_THREADS = 3", {}), ("", {"OMP_NUM_THREADS": "3"})])
def test_a_thread_count_that_the_user_has_set_reaches_a_host(shadowing, line, given):
    shadowing.write("Makefile", f"{line}\nall: ; @echo $$OMP_NUM_THREADS\n")
    assert shadowing.run(*HOSTS, env=given).out == "3\n"


def test_a_first_dist_packs_no_state(project):
    project.write("Makefile", ".PHONY: dist\ndist: ; @ls -A\n")
    assert project.run().out == "Makefile\n"
    assert len(project.logs()) == 1
