"""Tasks in real Podman, Docker and Apptainer containers, run by a user with no privileges."""

import os
import re
import shutil
import signal

import psutil
import pytest

from tests.project import UserProject
from tests.testbed import account, cuda
from tests.testbed.containers import IMAGE, container_hosts
from tests.testbed.netns import HEAD
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for

ENGINES = ["podman", "docker", "apptainer"]
WITH_PYTHON = {name: ["--bind=/usr:/usr:ro" if name == "apptainer" else "--volume=/usr:/usr:ro"] for name in ENGINES}


@pytest.fixture(scope="module")
def bed():
    with container_hosts() as bed:
        yield bed


@pytest.fixture
def project(bed):
    project = UserProject(bed.hosts, "a project, or: two", bed.hosts.prefix(user=True))
    project.env |= bed.env
    yield project
    project.close()


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def image(project, bed, engine):
    if engine == "docker":  # the others are found by the image
        project.write("pwflow.yml", "container_engine: docker\n")
    return str(bed.sif) if engine == "apptainer" else IMAGE


def test_a_makefiles_recipe_runs_in_the_image_that_its_comment_or_a_rule_names(project, image):
    (outside := project.scratch / "outside").write_text("outside\n")
    settings = project.read("pwflow.yml") if (project / "pwflow.yml").exists() else ""
    project.write("pwflow.yml", f"{settings}container_rules: [{{program: '^head$', image: {image!r}}}]\n")
    project.write(
        "Makefile",
        f"export GIVEN = given\nall: named ruled bare\n# pwflow: container='{image}'\nnamed: {outside}\n"
        "\tcat /etc/os-release $< > $@\n\techo $$GIVEN >> $@\n"
        "ruled: ; head /etc/os-release > $@\nbare: ; cat /etc/os-release > $@\n",
    )
    project.run()
    assert project.read("named") == project.read("ruled") + "outside\ngiven\n"
    assert project.read("bare") != project.read("ruled")


def test_files_variables_and_exit_statuses_pass_in_and_out(project, image):
    (project.scratch / "data").mkdir()
    (project.scratch / "data/linked").write_text("linked\n")
    (project.scratch / "outside").write_text("outside\n")
    (project / "data").symlink_to(project.scratch / "data")
    project.env |= {"NAMED": "a 'b' $c", "UNNAMED": "x"}
    project.workflow(f"""
        IMAGE = {image!r}
        inputs = ["data/linked", "{project.scratch}/outside"]
        file("files", inputs, "cat /etc/os-release {{input}} > {{output}}", container=IMAGE)
        show = 'echo "$NAMED|$GIVEN|$PWFLOW_CORES|$HOME|$(env | grep -c UNNAME. || true)" > {{output}}'
        file("variables", run=show, container=IMAGE, env={{"GIVEN": "given", "HOME": "/nowhere"}})
        file("late", run="exec 3> {{output}}; (sleep 0.5; echo whole >&3) &", container=IMAGE)
        file("fails", run="echo oh >&2; sh -c 'exit 7' | cat", container=IMAGE)
    """)
    run = project.run("-k", "files", "variables", "late", "fails", status=2)
    assert project.read("files") == "ID=busybox\nlinked\noutside\n"
    assert (project / "files").stat().st_uid == account.UID
    assert project.read("variables") == "a 'b' $c|given|1|/nowhere|0\n"
    assert project.read("late") == "whole\n"
    [failure] = run.events("attempt_ended", task="fails")
    assert (failure["status"], failure["tail"].splitlines()[-1]) == (7, "oh")


def test_a_python_action_and_an_environment_that_is_built_inside(project, image):
    project.write("kit/setup.sh", "cp /etc/os-release built-on")
    project.workflow(f"""
        import os
        BOX = dict(image={image!r}, args={WITH_PYTHON})
        @file("acted", container=BOX, software="kit", params={{"n": 3}})
        def act(t):
            with open(t.output[0], "w") as file:
                print(t.params.n, open(os.environ["PWFLOW_SOFTWARE"] + "/built-on").read(), end="", file=file)
        file("raises", run=lambda: 1 / 0, container=BOX)
        file("no-python", run=lambda: None, container={image!r})
    """)
    assert "has a colon; set software_dir" in project.run("acted", status=2).err
    run = project.run("-k", "acted", "raises", "no-python", "--software-dir", project.scratch / "a, store", status=2)
    assert project.read("acted") == "3 ID=busybox\n"
    assert "ZeroDivisionError" in run.err
    assert "a Python action needs python3 in the image" in run.err


@pytest.mark.parametrize("how", ["timeout", "ctrl-c", "master killed", "worker killed"])
def test_the_container_really_stops(project, bed, engine, image, how):
    timeout = 4 if how == "timeout" else None
    seconds = str(10**8 + os.getpid())  # the other cases may be running beside this one
    stubborn = f"trap '' TERM; touch begun; env -i /bin/sleep {seconds}"
    project.workflow(f'file("out", run={stubborn!r}, container={image!r}, timeout={timeout})')
    run = project.start("--grace", "0.2")
    project.await_file("begun")

    def sleepers():
        return [process for process in psutil.process_iter(["cmdline"]) if seconds in (process.info["cmdline"] or ())]

    [first] = wait_for(sleepers, "the task to sleep")
    if how != "timeout":
        roles = by_role(bed.hosts.processes(HEAD))
        [victim] = roles["worker" if how == "worker killed" else "master"]
        victim.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    if how == "worker killed":
        wait_for(lambda: set(sleepers()) - {first}, "the second attempt")
        assert first not in sleepers()
        roles["master"][0].send_signal(signal.SIGINT)
    run.wait({"timeout": 2, "master killed": None}.get(how, 130))
    if how == "master killed":
        wait_for(lambda: not sleepers() and not bed.containers(engine), "the container to go")
    assert (sleepers(), bed.containers(engine)) == ([], [])


@pytest.mark.parametrize("victim", ["worker", "watchdog"])
def test_a_task_is_not_tried_again_until_its_container_is_gone(project, bed, victim):
    """The engine is slow to list containers, so the next attempt would otherwise begin first."""
    slow = f'[ "$1" != ps ] || {{ sleep 1; echo looked >> order; }}; exec {shutil.which("docker")} "$@"'
    project.write("../scratch/docker", f"#!/bin/sh\n{slow}").chmod(0o755)
    once = "echo began >> order; [ $PWFLOW_ATTEMPT != 1 ] || sleep 1000"
    project.workflow(f'task("default", run={once!r}, container=dict(image={IMAGE!r}, engine="docker"))')
    run = project.start(env={"PATH": f"{project.scratch}:{project.env['PATH']}"})
    project.await_file("order", "began")
    [process] = by_role(bed.hosts.processes(HEAD))[victim]
    process.kill()
    run.wait()
    assert re.fullmatch("began( looked)+ began( looked)+", " ".join(project.read("order").split()))
    assert bed.containers("docker") == []


def test_each_task_sees_only_its_leased_gpu(project, bed):
    bed.add_gpus("4", "5")
    project.workflow(f"""
        wait = "touch {{task}}.here; until [ -e a.here -a -e b.here ]; do sleep 0.05; done; "
        for name in "ab":
            show = "echo /gpu-* $CUDA_VISIBLE_DEVICES > {{output}}"
            task("default", file(name, run=wait + show, gpus=1, container={IMAGE!r}))
        task("default", file("c", run="echo /gpu-* > {{output}}", container={IMAGE!r}))
        task("default", file("d", run="echo $CUDA_VISIBLE_DEVICES > {{output}}", gpus=2, container="{bed.sif}"))
    """)
    project.run("-j2", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert sorted(map(project.read, "abc")) == ["/gpu-*\n", "/gpu-4 0\n", "/gpu-5 0\n"]
    assert project.read("d") in ("4,5\n", "5,4\n")  # in the order in which they were given back


def test_docker_gives_the_user_a_home_and_the_leased_gpus_and_keeps_no_log(project, bed):
    show = "mkdir ~/.cache; echo $USER $(env | grep VISIBLE | sort) > {output}; until [ -e seen ]; do sleep 0.05; done"
    project.workflow(f'file("out", run={show!r}, gpus=2, container=dict(image={IMAGE!r}, engine="docker"))')
    project.env["CUDA_VISIBLE_DEVICES"] = "4,5"
    run = project.start()
    project.await_file("out", "\n")
    assert (
        bed.run("docker", "inspect", "--format={{.HostConfig.LogConfig.Type}}", *bed.containers("docker")) == "none\n"
    )
    project.write("seen")
    run.wait()
    assert project.read("out") == f"{account.USER} CUDA_VISIBLE_DEVICES=0,1 NVIDIA_VISIBLE_DEVICES=4,5\n"
    assert "cannot reach Docker" in project.run("-B", status=2, env={"DOCKER_HOST": "unix:///run/none.sock"}).err


@pytest.mark.parametrize(
    ("engine", "variables", "seen"),
    [
        ("podman", {}, f"/gpu-{cuda.CARDS[1]}"),
        ("docker", {}, cuda.CARDS[1]),
        ("docker", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, cuda.CARDS[0]),
        ("docker", {"CUDA_VISIBLE_DEVICES": "MIG-1"}, "MIG-1"),
        ("podman", {"CUDA_VISIBLE_DEVICES": "0"}, "/gpu-0"),
    ],
    ids=["podman", "docker", "by slot", "a slice", "no UUID in CDI"],
)
def test_an_engine_is_given_the_card_that_cuda_means_by_the_lease(project, bed, engine, variables, seen):
    bed.add_gpus("0", "1", cuda.CARDS[1])
    show = "echo ${NVIDIA_VISIBLE_DEVICES-/gpu-*} $CUDA_VISIBLE_DEVICES > {output}"
    project.workflow(f'file("out", run={show!r}, gpus=1, container=dict(image={IMAGE!r}, engine={engine!r}))')
    project.run(env=cuda.build_driver(project.scratch) | {"CUDA_VISIBLE_DEVICES": "1"} | variables)
    assert project.read("out") == f"{seen} 0\n"


def test_apptainer_numbers_gpus_as_the_host_does(project, bed):
    project.workflow(f'file("out", run="env | grep ^CUDA | sort > {{output}}", gpus=1, container="{bed.sif}")')
    project.run(env={"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert project.read("out").split() == ["CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=1"]


@pytest.mark.parametrize("engine", ["podman", "apptainer"])
def test_a_rules_image_is_fetched_by_hosts_that_lack_it(project, bed, engine):
    project.write("pwflow.yml", f"container_rules: [{{program: ^cat$, image: 'docker-archive:{bed.archive}'}}]")
    project.workflow(f"""
        setup = "export XDG_RUNTIME_DIR={bed.env["XDG_RUNTIME_DIR"]}"
        for host in ("node1", "node2"):
            task("default", file(host, run="cat /etc/os-release > {{output}}", allow=host, setup=setup))
    """)
    hosts = bed.hosts.write_hosts(project.scratch, ["node1", "node2"])
    run = project.run("-j", hosts, "--container-engine", engine)
    assert project.read("node1") == project.read("node2") == "ID=busybox\n"
    assert len(run.events("software", did="built")) == (engine == "apptainer")


def test_an_image_is_pulled_from_a_registry_once(project, bed):
    with bed.registry() as image:
        project.workflow(f"""
            for engine in {ENGINES}:
                box = dict(image=param("image", {image!r}), engine=engine)
                task("default", file(engine, run="cat /etc/os-release > {{output}}", container=box))
        """)
        project.env["APPTAINER_NOHTTPS"] = "1"
        project.run()
        assert [project.read(engine) for engine in ENGINES] == ["ID=busybox\n"] * 3
        for engine in ENGINES:
            assert f"cannot get the image {image}0" in project.run(engine, f"image={image}0", status=2).err
    assert project.run("-B").ran == sorted(ENGINES)


def test_an_engine_that_is_too_old_is_named(project, bed):
    """Its help lacks the flag, as Singularity 3.9's does."""
    project.write("../scratch/singularity", "#!/bin/sh\necho '  -e, --cleanenv'").chmod(0o755)
    project.workflow(f'file("out", run="touch {{output}}", container="{bed.sif}")')
    run = project.run(status=2, env={"PATH": f"{project.scratch}:/usr/bin:/bin"})
    assert "singularity is too old" in run.err


def test_a_changed_image_file_reruns_and_a_missing_image_or_engine_is_named(project, bed):
    shutil.copy(bed.sif, project / "box.sif")
    project.workflow('file("out", run="touch {output}", container=param("image", "box.sif"))')
    project.run()
    shutil.copy(bed.sif, project / "box.sif")
    assert project.run().started == []
    with (project / "box.sif").open("ab") as file:
        file.write(b"more")
    assert project.run("-n").reasons == {"out": "its container changed"}
    assert "needs apptainer or singularity" in project.run(status=2, env={"PATH": "/usr/bin:/bin"}).err
    project.write("empty.tar", "")
    for name, problem in (("empty.tar", "cannot get the image"), ("/absent.tar", "is not on this host")):
        assert problem in project.run(f"image=docker-archive:{name}", "--container-engine=podman", status=2).err


WORDS = 'rule("{n}.out", run="cat /word > {output}", container=param("image", ""))'
BOTH = "a.out", "b.out"


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_a_tag_that_has_moved_on_this_machine_reruns_its_tasks(project, bed, engine):
    project.workflow(WORDS)
    flags = "image=localhost/moving", "--container-engine", engine
    bed.tag("localhost/moving", "old", engine)
    project.run("a.out", *flags)
    (project / ".pwflow/versions.json").unlink()  # pwflow 0.1 kept none
    assert project.run("a.out", *flags).started == []
    bed.tag("localhost/moving", "new", engine)
    assert project.run("-n", "a.out", *flags).reasons == {"a.out": "its image changed"}
    project.run(*BOTH, *flags)
    assert [project.read(name) for name in BOTH] == ["new", "new"]
    assert project.run(*BOTH, *flags).started == []


def test_of_several_images_only_the_one_that_has_moved_reruns_its_task(project, bed):
    project.workflow("""
        for name in "abc":
            task("default", file(name, run="cat /word > {output}", container=f"localhost/{name}"))
    """)
    for name in "abc":
        bed.tag(f"localhost/{name}", name)
    project.run()
    bed.tag("localhost/b", "new")
    assert project.run("-n").reasons == {"b": "its image changed"}
    bed.run("podman", "rmi", "localhost/a")
    assert project.run().ran == ["b"]


def test_an_image_that_is_fetched_again_is_compared_with_the_one_before(project, bed, engine):
    def fetch_again(*targets, status=0):
        if engine == "apptainer":
            shutil.rmtree(project / ".pwflow/software")
        else:
            bed.run(engine, "rmi", image)
        return project.run(*targets, *flags, status=status)

    def publish(word):
        bed.tag("localhost/published", word)
        bed.run("podman", "push", "--quiet", "localhost/published", image)

    project.workflow(WORDS)
    project.env["APPTAINER_NOHTTPS"] = "1"
    with bed.registry() as image:
        flags = f"image={(image := image + engine)}", "--container-engine", engine
        publish("old")
        project.run("a.out", *flags)
        assert fetch_again(*BOTH).ran == ["b.out"]
        publish("new")
        assert "is not what earlier results were made with" in fetch_again("c.out", status=2).err
    assert project.run(*BOTH, "c.out", *flags).ran == [*BOTH, "c.out"]
    assert [project.read(name) for name in BOTH] == ["new", "new"]


def test_hosts_that_hold_different_images_under_one_tag_do_not_both_use_them(project, bed):
    project.workflow(f"""
        box = dict(container="localhost/differs", setup="export XDG_RUNTIME_DIR={bed.env["XDG_RUNTIME_DIR"]}")
        file("first", [], "cat /word > {{output}}", allow="node1", **box)
        file("second", "first", "cat /word > {{output}}", allow="node2", **box)
    """)
    for host in ("node1", "node2"):
        bed.tag("localhost/differs", host, host=host)
    flags = "second", "--container-engine=podman", "-j", bed.hosts.write_hosts(project.scratch, ["node1", "node2"])
    assert "localhost/differs is not the same on node2 as on node1" in project.run(*flags, status=2).err
    bed.run("podman", "save", "--quiet", "--output", project.scratch / "one.tar", "localhost/differs", host="node1")
    bed.run("podman", "load", "--quiet", "--input", project.scratch / "one.tar", host="node2")
    assert project.run(*flags).ran == ["second"]
    assert project.read("second") == "node1"


def test_an_image_file_that_is_replaced_during_a_run_is_not_used(project, bed):
    shutil.copy(bed.sif, project / "box.sif")
    project.workflow("""
        file("first", [], "touch {output}", container="box.sif")
        task("replace", "first", "echo more >> box.sif")
        file("second", "replace", "touch {output}", container="box.sif")
    """)
    assert "is not the one that the master had" in project.run("second", status=2).err


def test_the_users_own_python_packages_do_not_come_before_an_images(project, bed, image):
    project.workflow(f"""
        box = dict(image={image!r}, args={WITH_PYTHON})
        show = "python3 -c 'import os, site; print(os.path.isdir(site.USER_SITE) and site.ENABLE_USER_SITE)' > out"
        file("out", run=show + "; echo ${{PYTHONPATH-none}} >> out", container=box)
    """)
    bed.run("/usr/bin/python3", "-c", "import os, site; os.makedirs(site.USER_SITE, exist_ok=True)")
    project.run(env={"PYTHONPATH": "/inherited", "APPTAINERENV_PYTHONPATH": "/inherited"})
    assert project.read("out") == "False\nnone\n"


def test_a_failure_in_a_substitution_counts_where_the_image_has_bash(project, image):
    project.workflow(f"""
        BOX = dict(image={image!r}, args={WITH_PYTHON})
        file("good", run="head -1 <(yes) > {{output}}", container=BOX)
        file("bad", run="cat <(exit 3) > {{output}}", container=BOX)
    """)
    run = project.run("-k", "good", "bad", status=2)
    assert project.read("good") == "y\n"
    assert run.events("attempt_ended", task="bad")[0]["status"] == 3


@pytest.mark.parametrize("runtime", ["crun", "runc"])
def test_rootless_podman_is_told_to_keep_the_users_groups_if_its_runtime_can(project, bed, runtime):
    """crun does not run on these hosts, so Podman is made to name it, and the option has no effect."""
    naming = f"""[ "$1" != info ] || {{ {shutil.which("podman")} "$@" | sed s/runc/{runtime}/; exit; }}"""
    script = f'#!/bin/sh\n{naming}\necho "$@" >> calls\nexec {shutil.which("podman")} "$@"'
    project.write("../scratch/podman", script).chmod(0o755)
    project.workflow(f'file("out", run="touch {{output}}", container={IMAGE!r})')
    in_a_group = [word.replace("--clear-groups", "--groups=4242") for word in bed.hosts.prefix(user=True)]
    project.run(prefix=in_a_group, env={"PATH": f"{project.scratch}:{project.env['PATH']}"})
    assert ("--group-add=keep-groups" in project.read("calls")) == (runtime == "crun")


def test_a_script_has_its_log_and_scratch_folder_inside(project, image):
    project.workflow(f"""
        file("a", run="echo said; echo own >> {{log}}; echo x > {{scratch}}/x; cp {{scratch}}/x {{output}}",
             container={image!r}, log="{project.scratch}/logs/a")
        file("b", "a", script("s.sh"), container={image!r})
    """)
    project.write("s.sh", 'cp "$PWFLOW_INPUT" "$PWFLOW_SCRATCH"; cp "$PWFLOW_SCRATCH/a" "$PWFLOW_OUTPUT"')
    project.run("b")
    assert project.read("b") == "x\n"
    assert sorted((project.scratch / "logs/a").read_text().split()[-2:]) == ["own", "said"]
