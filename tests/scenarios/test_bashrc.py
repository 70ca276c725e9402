"""No .bashrc reaches into a task."""

import pytest

BASHRC = "export GENOME=hg19 EXTRA=leaked BASH_ENV=~/.bashrc\n"
WORKFLOW = """
    show = 'echo $GENOME ${EXTRA-unset}'
    env = {"GENOME": "hg38"}
    file("script", run=show + " | cat > {output}", env=env)
    file("nested", run=f"bash -c '{show}' > nested", env=env)
    file("setup", run="echo $SEEN > {output}", setup=f"SEEN=$({show})", env=env)

    @file("action", env=env, setup="true")
    def action(t):
        sh(show + " > action")

    task("default", ["script", "nested", "setup", "action"])
"""


def results(project):
    return {project.read(name) for name in ("script", "nested", "setup", "action")}


@pytest.fixture
def bashrc(ssh_hosts):
    path = ssh_hosts.folder / "home/.bashrc"
    path.write_text(BASHRC)
    yield
    path.unlink()


@pytest.mark.parametrize("transport", ["openssh", "paramiko"])
def test_on_a_host(project, ssh_hosts, bashrc, transport):
    project.workflow(WORKFLOW)
    project.run("-j", ssh_hosts.write_hosts(project.path, ["node1 2"], transport))
    assert results(project) == {"hg38 unset\n"}


def test_in_a_recipe_on_a_host(project, ssh_hosts, bashrc):
    project.write("Makefile", "SHELL = bash\nexport GENOME = hg38\nout:\n\techo $$GENOME $${EXTRA-unset} > $@\n")
    project.run("-j", ssh_hosts.write_hosts(project.path, ["node1 2"]))
    assert project.read("out") == "hg38 unset\n"


def test_a_host_keeps_a_variable_that_its_entry_names(project, ssh_hosts, bashrc):
    project.workflow('file("out", run="echo $EXTRA > {output}")')
    project.run("-j", ssh_hosts.write_hosts(project.path, [{"name": "node1", "python": "env EXTRA=$EXTRA python3"}]))
    assert project.read("out") == "leaked\n"


@pytest.mark.parametrize("variable", ["SSH_CLIENT", "BASH_ENV"])
def test_on_the_masters_machine(project, variable):
    project.workflow(WORKFLOW)
    path = project.write("home/.bashrc", BASHRC)
    project.run(env={"HOME": str(path.parent), "SHLVL": "0", variable: str(path)})
    assert results(project) == {"hg38 unset\n"}


def test_another_file_in_bash_env_is_read_but_does_not_beat_env(project):
    project.workflow(WORKFLOW)
    project.run("script", env={"BASH_ENV": str(project.write("site.sh", "export GENOME=hg19 EXTRA=site"))})
    assert project.read("script") == "hg38 site\n"
