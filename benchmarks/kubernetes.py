"""Faults on the tests' Kubernetes cluster, each through the installed command. Needs root, and about ten minutes.

python -m benchmarks.kubernetes [NAME...]
"""

from __future__ import annotations

import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable

from tests.checkout import CHECKOUT
from tests.project import PWFLOW, Run, UserProject
from tests.testbed.kubernetes import IMAGE, LAPTOP, WITHOUT_PYTHON, Kubernetes, kubernetes_cluster, manifest
from tests.testbed.needs import need_variant_calling
from tests.testbed.waiting import wait_for

_RUN = ("-j", "hosts.yml", "--retry", "0", "--heartbeat", "2")
_PATIENCE = 400
_HELD = 'file("out", [], "echo holding; while [ $PWFLOW_ATTEMPT = 1 ]; do sleep 0.1; done; touch out")'


def _pool(project: UserProject, **keys: object) -> None:
    project.write("hosts.yml", json.dumps({"kubernetes": {"image": IMAGE} | keys}))


def _with_folders(*paths: str, **container: object) -> dict[str, object]:
    """A pod's spec that shows it these folders of this machine."""
    volumes = [{"name": f"v{number}", "hostPath": {"path": path}} for number, path in enumerate(paths)]
    mounts = [{"name": f"v{number}", "mountPath": path} for number, path in enumerate(paths)]
    return {"volumes": volumes, "containers": [{"volumeMounts": mounts, **container}]}


_PROGRAMS = ("/usr", "/lib", "/lib64", "/etc/alternatives")


def _start_held(project: UserProject) -> Run:
    _pool(project)
    project.workflow(_HELD)
    run = project.start(*_RUN, "out")
    wait_for(lambda: "holding" in run.out, "the task", _PATIENCE)
    return run


def _variant_calling(cluster: Kubernetes, project: UserProject, **keys: object) -> str:
    need_variant_calling()
    project.write("Workflowfile", (CHECKOUT / "examples/variant-calling/Workflowfile").read_text())

    def calls() -> list[str]:
        return [line for line in project.read("calls.vcf").splitlines() if line[0] != "#"]

    project.run("-j", "2")
    expected = calls()
    project.run("--clean")
    _pool(project, max_jobs=3, pod=_with_folders(*_PROGRAMS), **keys)
    run, chance = project.start(*_RUN), random.Random(1)
    for done, how in {3: "evict", 12: "delete", 20: "evict", 26: "delete"}.items():
        wait_for(lambda done=done: len(run.ran) >= done, "progress", _PATIENCE)
        alive = {pod["metadata"]["name"] for pod in cluster.pods() if "deletionTimestamp" not in pod["metadata"]}
        pod = chance.choice(sorted(alive & {event["host"] for event in run.events("host_up")} or alive))
        cluster.evict(pod) if how == "evict" else cluster.kubectl("delete", "pod", pod, "--force")
    run.wait(0, _PATIENCE)
    assert expected and calls() == expected
    assert not project.run(*_RUN).ran
    return f"the same {len(expected)} calls as a local run, with 4 of {len(run.events('job_submitted'))} pods killed"


def variant_calling_staged(cluster: Kubernetes, project: UserProject) -> str:
    return _variant_calling(cluster, project)


def variant_calling_on_a_volume(cluster: Kubernetes, project: UserProject) -> str:
    cluster.add_claim("project", project.path)
    return _variant_calling(cluster, project, volume="project")


def master_in_a_pod(cluster: Kubernetes, project: UserProject) -> str:
    _pool(project)
    project.workflow('file("out", [], "echo $PWFLOW_HOST > out")')
    folders = {*_PROGRAMS, str(CHECKOUT), sys.prefix, sys.base_prefix, str(project.path)}
    command = [PWFLOW, *_RUN, "out"]
    spec = _with_folders(*folders, name="master", image=IMAGE, workingDir=str(project.path), command=command)
    cluster.create(manifest("Pod", "master", spec=spec | {"serviceAccountName": "master", "restartPolicy": "Never"}))
    worker = wait_for(lambda: cluster.pods()[1:], "a worker's pod", _PATIENCE)[0]
    assert worker["metadata"]["ownerReferences"][0]["name"] == "master"
    wait_for(lambda: cluster.pods()[0]["status"]["phase"] in ("Succeeded", "Failed"), "its end", _PATIENCE, 1)
    log = cluster.kubectl("logs", "master")
    cluster.kubectl("delete", "pod", "master")
    assert (project / "out").exists(), log
    return "ran on " + project.read("out").strip()


def whole_pod_out_of_memory(cluster: Kubernetes, project: UserProject) -> str:
    """With cgroups of version 2 the kernel kills all of a container, which the first command does in its place."""
    _pool(project, mem="60M")
    causes = []
    for command in ("python3 -c 'bytes([1]) * 10**9' || kill -9 -1", "cat /dev/zero > /dev/shm/a"):
        project.workflow(f'file("out", [], "{command}")')
        causes += [project.start(*_RUN, "out").wait(2, _PATIENCE).events("task_failed")[0]["cause"]]
    assert all("too much memory" in cause for cause in causes), causes
    return "; ".join(causes)


def pods_that_cannot_start(cluster: Kubernetes, project: UserProject) -> str:
    project.workflow('file("out", [], "touch out")')
    cluster.add_claim("other", cluster.hosts.user_folder())
    never_pull = {"containers": [{"imagePullPolicy": "Never"}]}
    cases = {
        "Insufficient cpu": {"cores": 64},
        "Insufficient nvidia.com/gpu": {"gpus": 1},
        "node affinity/selector": {"node_selector": {"disk": "none"}},
        'persistentvolumeclaim "none" not found': {"volume": "none"},
        "folder is not on a volume": {"volume": "other"},
        "ErrImageNeverPull": {"image": "localhost/none:1", "pod": never_pull},
        "needs bash and Python": {"image": WITHOUT_PYTHON},
        "python9: not found": {"python": "python9"},
        'serviceaccount "none" not found': {"service_account": "none"},
        "nodeSelecter": {"pod": {"nodeSelecter": {"a": "b"}}},
    }
    seconds = []
    for reason, keys in cases.items():
        _pool(project, **keys)
        began, run = time.monotonic(), project.start(*_RUN, "out")
        try:
            wait_for(lambda reason=reason, run=run: reason in run.err, reason, 60)
        except AssertionError:
            raise AssertionError(f"{reason} is not in:\n{run.err}") from None
        seconds.append(time.monotonic() - began)
        os.killpg(run.process.pid, signal.SIGINT)
        run.wait(None)
    return f"{len(cases)} reasons, each within {max(seconds):.0f} s"


def lost_laptop(cluster: Kubernetes, project: UserProject) -> str:
    """Nothing is left that could delete the pod, and no connection is closed."""
    run = _start_held(project)
    cluster.hosts.cut(LAPTOP)
    cluster.hosts.kill(LAPTOP)
    run.wait(None)
    began = time.monotonic()
    wait_for(lambda: cluster.pods()[0]["status"]["phase"] == "Succeeded", "the pod's end", _PATIENCE, 1)
    seconds = time.monotonic() - began
    cluster.hosts.restore(LAPTOP)
    cluster.hosts.boot(LAPTOP)
    project.workflow('file("out", [], "touch out")')
    project.start(*_RUN, "out", prefix=cluster.hosts.prefix(LAPTOP, user=True)).wait(0, _PATIENCE)
    return f"the pod ended after {seconds:.0f} s, and the next run deleted it"


def lost_node(cluster: Kubernetes, project: UserProject) -> str:
    run = _start_held(project)
    node = cluster.pods()[0]["spec"]["nodeName"]
    cluster.hosts.cut(node)
    try:
        run.wait(0, _PATIENCE)
    finally:
        cluster.hosts.restore(node)
    return run.events("host_lost")[0]["cause"]


CAMPAIGN: list[Callable[[Kubernetes, UserProject], str]] = [
    variant_calling_staged,
    variant_calling_on_a_volume,
    master_in_a_pod,
    whole_pod_out_of_memory,
    pods_that_cannot_start,
    lost_laptop,
    lost_node,
]


def main() -> None:
    with kubernetes_cluster() as cluster:
        for trial in [each for each in CAMPAIGN if each.__name__ in sys.argv[1:] or not sys.argv[1:]]:
            project = UserProject(cluster.hosts, "project", cluster.hosts.prefix(LAPTOP, user=True))
            project.env["KUBECONFIG"] = str(cluster.config)
            began = time.monotonic()
            try:
                found = trial(cluster, project)
            finally:
                project.close()
            assert not cluster.pods(), "a pod has outlived its run"
            print(f"{trial.__name__} ({time.monotonic() - began:.0f} s): {found}", flush=True)


if __name__ == "__main__":
    main()
