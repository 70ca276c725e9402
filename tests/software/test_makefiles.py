"""A Makefile's recipes in environments, here and on hosts."""

import pytest

MAKEFILE = """\
all: default own none nested
default: ; tool > $@
# pwflow: software=$(KIND).txt
own: ; greeter > $@
# pwflow: software=none
none: ; command -v tool > $@ || true
nested: ; $(MAKE) -C sub
"""
NESTED = """\
all: default own
default: ; tool > $@
# pwflow: software=requirements.txt
own: ; greeter > $@
"""


@pytest.mark.parametrize("where", ["here", "on hosts"])
def test_each_recipe_has_its_own_software_or_the_default(project, kit, with_uv, request, where):
    project.write("Makefile", MAKEFILE)
    project.write("sub/Makefile", NESTED)
    project.write("sub/requirements.txt", "--no-index\n--find-links ../wheels\ngreeter==2.0\n")
    jobs = "2" if where == "here" else request.getfixturevalue("ssh_hosts").write_hosts(project.path, ["node1 2"])
    project.run("-j", jobs, "--software", "kit", "KIND=requirements")
    made = [project.read(name) for name in ("default", "own", "none", "sub/default", "sub/own")]
    assert (made, len(kit())) == (["first\n", "1.0\n", "", "first\n", "2.0\n"], 1)


def test_a_comment_alone_is_enough_and_a_dry_run_builds_nothing(project, kit):
    project.write("Makefile", "# pwflow: software=kit\nout: ; tool > $@\n")
    assert (project.run("-n").out, kit()) == ("tool > out\n", [])
    assert (project.run().out, project.read("out")) == ("tool > out\n", "first\n")


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("software=absent.txt", "there is no file or folder absent.txt"),
        ("$(HIDDEN)", "write 'software=' or 'container=' in the comment itself"),
    ],
)
def test_a_recipe_never_runs_without_the_software_that_it_asks_for(project, comment, message):
    project.write("Makefile", f"HIDDEN = software=kit\n# pwflow: {comment}\nout: ; touch $@\n")
    assert message in project.run(status=2).err
    assert not (project / "out").exists()
