"""Tasks with `vertex=`, through Google's client, against a stand-in that runs their replicas with Podman."""

import json
import os
import signal

import pytest

from tests.project import UserProject
from tests.testbed import gcs
from tests.testbed.containers import IMAGE
from tests.testbed.netns import HEAD
from tests.testbed.roles import by_role
from tests.testbed.vertex import SECTION, vertex_service
from tests.testbed.waiting import wait_for

pytestmark = pytest.mark.timeout(600)
RUN = ("-j", "hosts.yml", "--retry", "0", "--grace", "60")
PATIENCE = 200


@pytest.fixture(scope="module")
def vertex():
    with vertex_service() as vertex:
        yield vertex


@pytest.fixture
def project(vertex):
    project = UserProject(vertex.hosts, "a project", vertex.hosts.prefix(HEAD, user=True))
    project.env |= gcs.CLIENT
    project.write("hosts.yml", json.dumps({"vertex": SECTION | {"service_account": "jobs@lab.example"}}))
    (vertex.folder / "requests").write_text("")
    yield project
    project.close()


def test_a_task_runs_as_one_job_whatever_the_service_refuses_at_first(vertex, project):
    project.write("data/a b", "one\n")
    project.write("train.sh", 'cat data/* "$1"; echo "$TOKEN $SIZE $2"\n')
    project.workflow(f"""
        file("made here", [], "echo two > {{output}}")
        file(["out/model", "plots/"], ["made here", "data/"],
             "echo $CLUSTER_SPEC; case $CLUSTER_SPEC in *pool0*) ;; *) exit 0 ;; esac; "
             "sh train.sh {{input[0]}} {{cores}} > {{output[0]}}; echo plot > {{scratch}}/p; cp {{scratch}}/p plots; "
             "echo $$ > undeclared",
             container="{IMAGE}", env={{"TOKEN": "se$$cret"}}, timeout="1h", atomic=True,
             vertex={{"accelerator_type": "NVIDIA_TESLA_T4", "accelerator_count": 2, "replica_count": 3,
                     "boot_disk_type": "pd-standard", "boot_disk_size_gb": 200, "network": "projects/1/networks/n",
                     "restart_job_on_worker_restart": True}})
        file("last", "out/model", "cp {{input}} last")
    """)
    vertex.add_fault("create", error=[429, "The following quota metrics exceed quota limits: gpus"])
    vertex.add_fault("create", states=[["FAILED", 8, "The following quota metrics exceed quota limits: gpus"]])
    vertex.add_fault("create", error=[503, "unavailable"], after=True, states=[["QUEUED"], ["PAUSED"], ["UPDATING"]])
    vertex.add_fault("get", error=[500, "internal"])
    run = project.start(*RUN, "last", env={"SIZE": "large"}).wait(0, 2 * PATIENCE)
    assert (project.read("last"), project.read("plots/p")) == ("one\ntwo\nse$$cret large 4\n", "plot\n")
    assert [request["code"] for request in vertex.requests("create")] == [429, 200, 503]
    assert run.out.count("workerpool1") == 2 and "is paused" in run.err and "also made undeclared" in run.err
    assert run.events("attempt_ended", task="out/model")[0]["host"] == "vertex"
    assert "$cret" not in json.dumps([run.events(), vertex.jobs()])
    assert "large" not in json.dumps(vertex.jobs())

    spec = vertex.jobs()[0]["jobSpec"]
    machine = {"machineType": "n1-standard-4", "acceleratorType": 5, "acceleratorCount": 2}
    disk = {"bootDiskType": "pd-standard", "bootDiskSizeGb": 200}
    pools = [(pool["replicaCount"], pool["machineSpec"], pool["diskSpec"]) for pool in spec["workerPoolSpecs"]]
    assert pools == [("1", machine, disk), ("2", machine, disk)]
    assert spec["scheduling"] == {"timeout": "3600s", "restartJobOnWorkerRestart": True}
    assert (spec["serviceAccount"], spec["network"]) == ("jobs@lab.example", "projects/1/networks/n")
    assert not [name for name in gcs.objects(vertex.hosts) if name.endswith(("train.sh", "variables"))]
    project.edit('"replica_count": 3', '"replica_count": 2')
    assert not project.run(*RUN, "last", env={"SIZE": "large"}).ran


def test_a_failure_is_retried_and_a_kill_of_the_master_costs_no_second_job(vertex, project):
    step = "/test/step"
    command = f"echo began; test -e {step} || (echo oops >&2; echo > {step}; exit 3); "
    command += f"until test -e {step}2; do sleep 0.3; done; echo made > {{output}}"
    project.workflow(f'file("out", [], "{command}", container="{IMAGE}", vertex={{}}, retry=1)')
    run = project.start(*RUN, "out")
    wait_for(lambda: run.out.count("began") == 2, "the second job", 2 * PATIENCE)
    [failed] = wait_for(lambda: run.events("attempt_ended"))
    assert (failed["status"], "oops" in failed["tail"], "non-zero status of 3" in failed["detail"]) == (3, True, True)
    by_role(vertex.hosts.processes(HEAD))["master"][0].kill()
    run.wait(None)

    run = project.start(*RUN, "out")
    wait_for(lambda: "began" in run.out, "the job's log", PATIENCE)
    (vertex.folder / "step2").touch()
    run.wait(0, PATIENCE)
    assert (project.read("out"), len(vertex.jobs())) == ("made\n", 2)
    assert any("pageToken" in request["query"] for request in vertex.requests("list"))


def test_own_pools_are_filled_in_and_ctrl_c_cancels_the_job(vertex, project):
    project.write("in put", "x")
    project.workflow(f"""
        program = {{"image_uri": "{IMAGE}", "command": ["sh", "-c"],
                   "args": ["cat {{input}} > {{output}}; touch {{output}}.$WORD; sleep 1000",
                            "{{input}}", "--n={{n}}"]}}
        rule("{{n}}.out", "in put", env={{"WORD": "hidden"}},
             vertex={{"worker_pool_specs": [{{"container_spec": program}}]}})
    """)
    run = project.start(*RUN, "7.out")
    wait_for(lambda: [name for name in gcs.objects(vertex.hosts) if name.endswith("/7.out.hidden")], "it", PATIENCE, 1)
    [spec] = (job["jobSpec"] for job in vertex.jobs())
    work = spec["baseOutputDirectory"]["outputUriPrefix"].replace("gs://", "/gcs/") + "/work"
    assert spec["workerPoolSpecs"][0]["containerSpec"]["args"][1:] == [f"{work}/in put", "--n=7"]
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait(None, PATIENCE)
    assert [request["code"] for request in vertex.requests("cancel")] == [200]
    assert not (project / "7.out").exists()
    assert "hidden" not in json.dumps(spec)
    assert not [name for name in gcs.objects(vertex.hosts) if name.endswith("variables")]


def test_a_dry_run_shows_the_request_and_asks_nothing(vertex, project):
    project.workflow(
        f'file("out", [], "train > {{output}}", container="{IMAGE}", env={{"KEY": "secret"}}, vertex={{}})'
    )
    shown = project.run(*RUN, "-n", "out").out
    [pool] = json.loads(shown.partition("\n")[2])["jobSpec"]["workerPoolSpecs"]
    assert pool["containerSpec"]["args"][0].endswith('export KEY="$_pwflow_KEY"\ntrain > out')
    assert "secret" not in shown
    assert not (vertex.folder / "requests").read_text()


def test_only_a_whole_success_counts(vertex, project):
    project.workflow(f'file("out/", [], "true", container="{IMAGE}", vertex={{}})')
    vertex.add_fault("create", states=[["PARTIALLY_SUCCEEDED"]])
    assert "has partially succeeded" in project.run(*RUN, "out", status=2).err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("vertex={'machine': 'x'}", "there is no key 'machine' (did you mean 'machine_type'"),
        ("vertex={'replica_count': 0}", "replica_count: 0 is not a whole number of 1 or more"),
        (
            "vertex={'worker_pool_specs': [{'replicaCount': 1}]}",
            "pool 1 needs either a containerSpec or a pythonPackageSpec",
        ),
        (
            "env={'A': 'b'}, vertex={'worker_pool_specs': [{'containerSpec': {'imageUri': 'a'}}]}",
            "only a containerSpec with a command can be given $A in private",
        ),
        ("vertex={}", "a job needs the task's `container`"),
        ("vertex={'accelerator_count': 1}, container='a'", "accelerators need an accelerator_type"),
        ("vertex={'accelerator_type': 'T5'}, container='a'", "Invalid enum value T5"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(vertex, project, arguments, said):
    project.workflow(f'file("first", [], "touch first")\nfile("out", "first", "touch out", {arguments})')
    error = project.run(*RUN, "out", status=2).err
    assert "Workflowfile:2" in error and said in error
    assert not (project / "first").exists()


def test_without_the_section_the_task_runs_like_any_other(vertex, project):
    project.workflow('file("out", [], "touch out", vertex={"machine_type": "n1-standard-8"})')
    assert project.run("out").ran == ["out"]
