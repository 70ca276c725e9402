"""What a `kubernetes` section makes of its pods, without a cluster."""

import pytest

from pwflow.cluster.backends import kubernetes
from pwflow.cluster.backends.base import BatchJob
from pwflow.cluster.hosts_file import read_hosts
from pwflow.errors import PwflowError


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes.base, "need_package", lambda *_: None)

    def read(text):
        (tmp_path / "hosts.yml").write_text(text)
        return read_hosts(str(tmp_path / "hosts.yml"))

    return read


def test_the_pools_keys_are_merged_into_the_users_pod(read):
    cluster = read("""
        kubernetes:
          cores: 8
          mem: 2G
          gpus: 2
          time: 1h
          volume: data:/data
          service_account: lab
          node_selector: {fast: true}
          pod:
            metadata: {labels: {team: "1"}}
            spec:
              securityContext: {runAsUser: 1000}
              containers:
                - {name: main, image: mine, env: [{name: N, value: "1"}], resources: {limits: {cpu: 9}}}
                - {name: beside, image: other}
    """)
    pod = kubernetes._pod_for(BatchJob(cluster.pools[0], "jobs/run", 1, 5, "lock", None))
    spec, (worker, beside) = pod["spec"], pod["spec"]["containers"]
    assert cluster.storage == "shared"
    assert pod["metadata"]["labels"]["team"] == "1"
    assert (spec["activeDeadlineSeconds"], spec["serviceAccountName"]) == (3600, "lab")
    assert (spec["nodeSelector"], spec["securityContext"]) == ({"fast": "true"}, {"runAsUser": 1000})
    size = {"memory": "2048Mi", "nvidia.com/gpu": "2"}
    assert worker["resources"] == {"requests": size | {"cpu": "8"}, "limits": size | {"cpu": "9"}}
    assert (worker["image"], worker["env"]) == ("mine", [{"name": "N", "value": "1"}])
    assert worker["volumeMounts"] == [{"name": "pwflow-project", "mountPath": "/data"}]
    assert beside == {"name": "beside", "image": "other"}


def test_a_section_with_no_keys_is_a_staged_pool_of_one_core(read):
    cluster = read("kubernetes: {}")
    assert (cluster.storage, cluster.pools[0].shape.cores, cluster.listens) == ("staged", 1, False)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("namespace: My Lab", "not a name that Kubernetes allows"),
        ("image: tools.sif", "not the name of an image in a registry"),
        ("volume: data:here", "NAME:/PATH"),
        ("node_selector: ssd", "give labels of nodes"),
        ("pod: {containers: worker}", "this is not a pod spec"),
        ("pod: [a]", "this is not a pod spec"),
        ("pod: {containers: [{command: [sleep]}]}", "cannot have a command"),
        ("partition: main", "unknown key of a kubernetes pool"),
    ],
)
def test_a_mistake_names_its_line(read, keys, said):
    with pytest.raises(PwflowError, match=said) as raised:
        read(f"kubernetes:\n  cores: 2\n  {keys}\n")
    assert raised.value.place[1] == 3
