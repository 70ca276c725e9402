"""Each kind of environment, built by its real installer."""

import platform
import shutil
import subprocess

import pytest

from tests.software.packages import write_channel, write_wheel
from tests.software.workflows import did
from tests.testbed.needs import need

CONDA_PLATFORM = "linux-" + platform.machine().replace("x86_64", "64")
BY_UV = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'  # which uv has within it
COMMAND_AND_ACTION = """
def report(t):
    import sys, greeter
    with open(t.output[0], "w") as file:
        print(greeter.VERSION, sys.prefix, file=file)

SOFTWARE = param("software", "requirements.txt")
file("said", run="greeter > {output}", software=SOFTWARE)
file("imported", run=report, software=SOFTWARE)
file("bare", run="! command -v greeter > {output}")
task("default", ["said", "imported", "bare"])
"""


def installer(project):
    return {path.read_text().strip() for path in project.path.glob(".pwflow/software/**/greeter-*/INSTALLER")}


def test_pip_builds_it_and_another_project_restores_it_with_no_index(project, with_pip):
    project.workflow(COMMAND_AND_ACTION)
    cache = "--software-cache", project.scratch / "cache"
    assert did(project.run(*cache)) == ["building", "built", "stored"]
    assert (project.read("said"), installer(project)) == ("1.0\n", {"pip"})
    assert project.read("imported").startswith(f"1.0 {project.path}/.pwflow/software/")

    moved = project.path.with_name("another-place")
    moved.mkdir()
    for name in ("Workflowfile", "requirements.txt"):
        shutil.copy(project / name, moved)
    shutil.rmtree(project.path)
    project.path = moved
    assert did(project.run(*cache)) == ["restored"]
    assert project.read("said") == "1.0\n"
    assert project.read("imported").startswith(f"1.0 {moved}/.pwflow/software/")


def test_a_changed_file_reruns_its_tasks_and_a_comment_does_not(project, with_uv):
    project.workflow(COMMAND_AND_ACTION)
    project.write("requirements.txt", "--no-index\n-f wheels\n-r more/pins.txt\n")
    project.write("more/pins.txt", "greeter==1.0\n")
    assert project.run().ran == ["bare", "imported", "said"]
    assert installer(project) == {"uv"}

    (project / "more/pins.txt").write_text("# pinned\r\n\r\ngreeter==1.0  # for now\r\n", encoding="utf-16")
    assert project.run().started == []

    project.write("more/pins.txt", "greeter==2.0\n")
    assert project.run("-n").reasons == dict.fromkeys(("said", "imported"), "its software changed")
    assert project.run().ran == ["imported", "said"]
    assert project.read("said") == "2.0\n"


@pytest.mark.parametrize("start", [".", "greeter @ {url}"])
def test_a_local_wheel_is_part_of_the_environment(project, with_uv, start):
    project.workflow('file("said", run="greeter > {output}", software="requirements.txt")')
    project.write("requirements.txt", start.format(url=project.path.as_uri()) + "/wheels/greeter-1.0-py3-none-any.whl")
    project.run()
    with (project / "wheels/greeter-1.0-py3-none-any.whl").open("ab") as wheel:
        wheel.write(b"\0")
    assert project.run("-n").reasons == {"said": "its software changed"}


@pytest.mark.parametrize("lock", ["uv.lock", "pyproject.toml", "pylock.toml"])
def test_a_lock_file(project, with_uv, lock):
    project.workflow(COMMAND_AND_ACTION)
    write_wheel(project / "locked/wheels", version="3.0")
    source = 'greeter = {path = "wheels/greeter-3.0-py3-none-any.whl"}'
    source += '\nown = {path = "../own", editable = true}'
    about = 'version = "1"\nrequires-python = ">=3.8"\n'
    project.write("own/pyproject.toml", f'{BY_UV}[project]\nname = "own"\n{about}')
    project.write("own/src/own/__init__.py", "print('first')")
    about += 'dependencies = ["greeter", "own"]'
    project.write("locked/pyproject.toml", f'{BY_UV}[project]\nname = "study"\n{about}\n[tool.uv.sources]\n{source}\n')
    subprocess.run(["uv", "export", "-q", "-o", "pylock.toml"], cwd=project / "locked", env=project.env, check=True)
    project.edit('greeter > {output}", software', "(greeter; python -c 'import own') > {output}\", software")
    project.run(f"software=locked/{lock}")
    assert project.read("said") == "3.0\nfirst\n"
    project.write("own/src/own/__init__.py", "print('second')")
    assert project.run("-n", f"software=locked/{lock}").reasons["said"] == "its software changed"


def test_a_failed_build_shows_the_installers_words_and_leaves_nothing(project, with_uv):
    project.workflow(
        'task("default", [file(f"{n}", run="greeter > {output}", software="requirements.txt") for n in "abc"])'
    )
    project.edit("1.0", "9.0", "requirements.txt")
    run = project.run("-k", status=2)
    assert did(run) == ["building", "could not build"]
    assert "cannot build requirements.txt" in run.err
    assert "greeter==9.0" in run.err
    assert len(run.events("task_failed")) == 3
    assert list(project.path.glob(".pwflow/software/*/*")) == []


@pytest.fixture
def channel(project):
    need("micromamba", how="see https://mamba.readthedocs.io")
    project.env |= {
        "MAMBA_ROOT_PREFIX": str(project.scratch / "mamba"),
        "CONDA_PKGS_DIRS": str(project.scratch / "mamba/pkgs"),
        "MAMBA_NO_RC": "true",
        "HOME": str(project.scratch),
    }
    package = write_channel(project.scratch / "channel")
    text = f"name: study\nchannels: ['file://{package.parents[1]}', nodefaults]\ndependencies:\n  - teller=1.2\n"
    project.write("environment.yml", text + "variables:\n  GIVEN: in the file\n")
    return package


def test_conda_builds_it_and_its_own_paths_follow_when_it_is_restored(project, channel):
    project.workflow("""file("out", run='echo $(teller) $TOLD $GIVEN > {output}', software="environment.yml")""")
    cache = "--software-cache", project.scratch / "cache"
    project.run(*cache)
    assert project.read("out") == "told on-activation in the file\n"

    for folder in (project / ".pwflow/software", project.scratch / "mamba", project.scratch / "channel"):
        shutil.rmtree(folder)
    assert did(project.run("-B", *cache, "--software-dir", project.scratch / "elsewhere")) == ["restored"]
    assert project.read("out") == "told on-activation in the file\n"


def test_conda_builds_it_again_with_the_versions_that_it_had(project, channel):
    project.edit("=1.2", "", "environment.yml")
    project.workflow('rule("{n}.out", run="ls $CONDA_PREFIX/conda-meta > {output}", software="environment.yml")')
    project.run("a.out")
    write_channel(channel.parents[1], "2.0")
    for folder in (project / ".pwflow/software", project.scratch / "mamba"):
        shutil.rmtree(folder)
    assert project.run("a.out", "b.out").ran == ["b.out"]
    assert "teller-1.2-0.json" in project.read("b.out")


TELL = 'file("out", run="(teller; echo $TOLD $GIVEN) > {output}", software=param("software"))'


@pytest.mark.parametrize("is_locked", [False, True])
def test_pixi_builds_and_activates_it_also_when_it_is_restored(project, channel, is_locked):
    need("pixi", how="see https://pixi.sh")
    manifest = f"""[workspace]
name = "study"
channels = ["file://{channel.parents[1]}"]
platforms = ["{CONDA_PLATFORM}"]
[dependencies]
teller = "*"
[activation]
scripts = ["enter.sh"]
[activation.env]
GIVEN = "$PIXI_PROJECT_ROOT/src"
[tasks]
say = "teller"
"""
    project.write("env/pixi.toml", manifest)
    project.write("env/enter.sh", "export TOLD=$TOLD-and-script\n")
    if is_locked:
        subprocess.run(["pixi", "lock", "-q"], cwd=project / "env", env=project.env, check=True)
    write_channel(project.scratch / "channel", "1.3")
    project.workflow(TELL.replace("(teller;", "(teller; ls $CONDA_PREFIX/conda-meta | grep teller;"))
    flags = "software=env/pixi.toml", "--software-cache", project.scratch / "cache", "--software-dir"
    for store, how in (("one", "built"), ("two", "restored")):
        assert how in did(project.run("-B", *flags, project.scratch / store))
        found = [
            "told",
            f"teller-{1.2 if is_locked else 1.3}-0.json",
            "on-activation-and-script",
            f"{project / 'env'}/src",
        ]
        assert project.read("out").split() == found
        shutil.rmtree(project.scratch / store)
    project.edit('say = "teller"', 'say = "teller -v"', "env/pixi.toml")
    assert project.run("-n", flags[0]).reasons == {}
    project.edit('"*"', '"1.3"', "env/pixi.toml")
    assert project.run("-n", flags[0]).reasons == {"out": "its software changed"}


def test_conda_lock_gives_each_platform_its_own_packages(project, channel):
    entry = "- {{name: teller, version: '1.2', manager: conda, platform: {}, url: 'file://{}', hash: {{}}}}\n"
    project.write("conda-lock.yml", "version: 1\nmetadata: {}\npackage:\n" + entry.format("win-64", "/absent"))
    project.workflow(TELL)
    assert f"it has no packages for {CONDA_PLATFORM}" in project.run("software=conda-lock.yml", status=2).err
    project.write("conda-lock.yml", project.read("conda-lock.yml") + entry.format(CONDA_PLATFORM, channel))
    project.run("software=conda-lock.yml")
    assert project.read("out") == "told\non-activation\n"


def test_an_existing_conda_environment_is_entered_and_its_upgrade_reruns(project, channel):
    def install(verb, version):
        argv = ["micromamba", verb, "-qy", "-p", project / "own", "-c", channel.parents[1], f"teller={version}"]
        subprocess.run([*argv, "--override-channels"], env=project.env, check=True)

    write_channel(project.scratch / "channel", "1.3")
    install("create", "1.2")
    project.workflow(TELL)
    assert did(project.run("software=own")) == []
    assert (project.read("out"), project.run("software=own").started) == ("told\non-activation\n", [])
    install("install", "1.3")
    assert project.run("-n", "software=own").reasons == {"out": "its software changed"}


def test_an_existing_virtual_environment_serves_commands_and_actions(project, with_uv):
    project.workflow(COMMAND_AND_ACTION)
    subprocess.run(["uv", "venv", "-q", project / ".venv"], env=project.env, check=True)
    # uv leaves old bytecode, which Python trusts if the new module has the same size and is from the same second.
    write_wheel(project / "wheels", version="10.0")
    for version in ("1.0", "10.0"):
        argv = ["uv", "pip", "install", "-q", "--no-index", "-f", "wheels", "-p", ".venv", f"greeter=={version}"]
        subprocess.run(argv, cwd=project.path, env=project.env, check=True)
        assert project.run("software=.venv", "imported", "said").ran == ["imported", "said"]
        assert project.read("said").strip() == version and version in project.read("imported")
    (project / ".venv/bin/python").unlink()
    assert "the Python that .venv was made with is not on this" in project.run("-B", "software=.venv", status=2).err


def test_any_folder_with_a_bin_is_an_environment(project):
    project.workflow('file("out", run="tool > {output}", software="opt")')
    for word in ("one", "three"):
        project.write("opt/bin/tool", f"#!/bin/sh\necho {word}\n").chmod(0o755)
        project.run()
        assert project.read("out") == word + "\n"


def test_condas_explicit_list_and_an_action_that_has_no_python_there(project, channel):
    project.write("conda.lock", f"# platform: any\n@EXPLICIT\nfile://{channel}\n")
    project.workflow("""
        file("out", run="teller > {output}", software="conda.lock")
        file("acted", run=lambda t: open(t.output[0], "w").close(), software="conda.lock")
    """)
    run = project.run("-k", "out", "acted", status=2)
    assert (run.ran, project.read("out")) == (["out"], "told\n")
    assert "a Python action cannot run in conda.lock; add python to that file" in run.err


def test_a_script_its_activation_the_default_and_setup_lines(project, kit):
    project.write("kit/activate.sh", 'export MOOD="$(tool) $MODULE"\r\n')
    project.write("pwflow.yml", "software: kit\n")
    project.workflow("""
        file("command", run='echo $MOOD > {output}', setup="export MODULE=loaded")
        file("action", run=lambda t: sh(f"tool > {t.output}"), setup="export MODULE=loaded")
        file("without", run="! command -v tool > {output}", software=False)
        task("default", ["command", "action", "without"])
    """)
    project.run()
    assert (project.read("command"), project.read("action"), kit()) == ("first loaded\n", "first\n", ["localhost"])
    assert "software: kit, the workflow's default" in project.run("--why", "command").out

    repeat = project.run("--log", "command").out.partition("(cd ")[2]
    (project / "command").unlink()
    subprocess.run(["bash", "-c", "(cd " + repeat], check=True, env=project.env)
    assert project.read("command") == "first loaded\n"

    project.write("kit/word", "second\n")
    assert project.run().ran == ["action", "command"]


def test_a_wildcard_chooses_the_file(project, with_uv):
    for version in "12":
        project.write(f"envs/v{version}.txt", f"--no-index\n-f ../wheels\ngreeter=={version}.0\n")
    project.workflow('rule("said/{v}", run="greeter > {output}", software="envs/v{v}.txt")')
    project.run("said/1", "said/2")
    assert (project.read("said/1"), project.read("said/2")) == ("1.0\n", "2.0\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.txt", None, "Workflowfile:1: software: there is no file or folder absent.txt"),
        ("r.txt", "numpy\n\nscipy=1.0\n", "r.txt:3: this is not a requirement"),
        ("r.txt", "-r gone.txt", "r.txt:1: there is no file gone.txt"),
        ("r.txt", "six\n-r r.txt", "r.txt:2: r.txt includes itself"),
        ("r.txt", "-e .", "r.txt:1: an editable package"),
        ("r.txt", ".", "r.txt:1: '.' holds the whole project"),
        ("e.yml", "dependecies: [a]", "e.yml:1: unknown key 'dependecies' (did you mean 'dependencies'?)"),
        ("e.yml", "name: x\n", "e.yml:1: a conda environment needs 'dependencies:'"),
        ("e.yml", "dependencies:\n  - pip:\n    - a=1", "e.yml:3: this is not a requirement"),
        ("uv.lock", "", "needs its pyproject.toml"),
        ("pyproject.toml", "[project]", "pyproject.toml has no uv.lock beside it; run `uv lock`"),
        ("pixi.lock", "", "pixi.lock needs its pixi.toml"),
        ("pixi.toml", 'own = {path = "own", editable = true}', "own is editable in pixi.toml"),
        ("conda-lock.yml", "package:\n- name: a", "conda-lock.yml:2: a package of conda-lock needs"),
        ("poetry.lock", "", "export it as a requirements file"),
        ("kit/readme", "", "the folder kit needs a setup.sh"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(project, name, text, message):
    if text is not None:
        project.write(name, text)
    project.workflow(f'file("a", "b", "touch a", software={name.partition("/")[0]!r})\nfile("b", run="touch b")')
    run = project.run(status=2)
    assert message in run.err
    assert run.started == []


def test_one_is_restored_in_a_path_that_its_scripts_have_to_quote(project, with_uv):
    project.workflow('file("out", run="greeter > {output}", software="requirements.txt")')
    flags = "-B", "--software-cache", "cache", "--software-dir"
    project.run(*flags, "Jo's store")
    shutil.rmtree(project / "Jo's store")
    assert did(project.run(*flags, "Jo's store")) == ["restored"]
    assert "built" in did(project.run(*flags, "Al's store"))


def test_uv_builds_a_changed_package_folder_anew(project, with_uv):
    project.write("own/pyproject.toml", f'{BY_UV}[project]\nname = "own"\nversion = "1"\n')
    project.write("requirements.txt", f"own @ {project.path.as_uri()}/own")
    project.workflow("""file("out", run="python -c 'import own' > {output}", software="requirements.txt")""")
    for word in ("first", "second"):
        project.write("own/src/own/__init__.py", f"print('{word}')")
        project.run()
        assert project.read("out") == word + "\n"
