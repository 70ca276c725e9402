"""`kubernetes` pools on a real cluster, under the documented Role. `benchmarks/kubernetes.py` tries more faults."""

import json
import signal

import pytest

from tests.project import UserProject
from tests.testbed import account
from tests.testbed.kubernetes import IMAGE, LAPTOP, NODES, OTHER_IMAGE, kubernetes_cluster, manifest
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for

POOL = ("-j", "hosts.yml", "--retry", "0", "--connect-timeout", "120")
SECRET = "correct horse battery staple"
PATIENCE = 150


def staged_run_with_an_eviction(cluster, project):
    project.write("hosts.yml", f"kubernetes: {{image: '{IMAGE}', cores: 1, mem: 200M, max_jobs: 1}}")
    project.write("in", "input\n")
    project.workflow(f"""
        file("held", "in", "echo holding; while [ $PWFLOW_ATTEMPT = 1 ]; do sleep 0.1; done; cp in held")
        rule("{{n}}.out", "held", "echo $(cat held) $IMAGE $PATH $PWFLOW_HOST $TOKEN > {{output}}")
        file("other", expand("{{n}}.out", n=range(20)), "echo $IMAGE > other", container="{OTHER_IMAGE}")
        file("fat", "other", "python3 -c 'bytearray(b\\"a\\") * 10**9'; touch fat", container="{OTHER_IMAGE}")
    """)
    run = project.start(*POOL, "fat", env={"TOKEN": SECRET})
    wait_for(lambda: "holding" in run.out, "the first task", PATIENCE)
    [pod] = cluster.pods()
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "1", "memory": "200Mi"}
    assert SECRET not in json.dumps(pod)
    assert not cluster.hosts.run(LAPTOP, "ss", "-Hltn", "sport != 22")
    cluster.evict(pod["metadata"]["name"])
    run.wait(2, 2 * PATIENCE)
    assert [event["task"] for event in run.events("attempt_ended", evicted=True)] == ["held"]
    second = run.events("attempt_ended", task="held", cause="ok")[0]["host"]
    assert {project.read(f"{n}.out") for n in range(20)} == {f"input {IMAGE} /usr/bin:/bin {second} {SECRET}\n"}
    assert project.read("other") == OTHER_IMAGE + "\n"
    assert "it was killed for using too much memory" in run.err
    assert not cluster.pods()


def moved_tag(cluster, project):
    """The run before has made a result with the image that the tag had then."""
    for node in NODES:
        cluster.hosts.run(node, "ctr", "-n", "k8s.io", "images", "tag", "--force", IMAGE, OTHER_IMAGE)
    run = project.start(*POOL, "fat", env={"TOKEN": SECRET})
    assert "is not what earlier results were made with" in run.wait(2, PATIENCE).err
    assert project.run(*POOL, "-n", "other", env={"TOKEN": SECRET}).reasons["other"] == "its image changed"


def killed_master_on_a_volume(cluster, project):
    cluster.add_claim("data", cluster.hosts.home)
    project.write("hosts.yml", f"kubernetes: {{image: '{IMAGE}', volume: data}}")
    project.workflow('task("default", [], "id -u > seen; sleep 1000")')
    run = project.start(*POOL)
    wait_for(lambda: (project / "seen").exists() and project.read("seen"), "the task", PATIENCE)
    assert project.read("seen") == f"{account.UID}\n"
    by_role(cluster.hosts.processes(LAPTOP))["master"][0].send_signal(signal.SIGKILL)
    run.wait(None)
    wait_for(lambda: not cluster.pods(), "the pod to go", PATIENCE, longest_pause=1)


def refusals(cluster, project):
    run = project.run(*POOL, "--check-hosts", status=2, env={"KUBECONFIG": str(cluster.config_of("guest"))})
    assert "no permission to create pods, list pods, delete pods, get pods/exec in the namespace lab" in run.out
    cluster.create(manifest("ResourceQuota", "none", spec={"hard": {"pods": "0"}}))
    wait_for(lambda: "used" in cluster.kubectl("get", "quota", "-ojson"), "the quota", PATIENCE, longest_pause=1)
    assert "exceeded quota: none" in project.run(*POOL, "--heartbeat", "0.1", status=2).err


@pytest.mark.timeout(900)
def test_pools_of_pods():
    """One test, so that parallel runs start one cluster, and it goes as soon as it can."""
    with kubernetes_cluster() as cluster:
        project = UserProject(cluster.hosts, "a project", cluster.hosts.prefix(LAPTOP, user=True))
        project.env["KUBECONFIG"] = str(cluster.config)
        try:
            staged_run_with_an_eviction(cluster, project)
            moved_tag(cluster, project)
            killed_master_on_a_volume(cluster, project)
            refusals(cluster, project)
        finally:
            project.close()
