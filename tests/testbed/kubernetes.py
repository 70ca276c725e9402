"""A real Kubernetes cluster on the namespace hosts: the control plane on the head, and kubelets on two nodes.

The third node is a laptop, which reaches the API server but has no route to any pod. Nothing of this machine's is
changed: each kubelet sees a cgroup of its own as the root, and plain files in place of the sysctls that it would set.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.checkout import CHECKOUT
from tests.testbed.cgroups import CGROUPS, remove_cgroups
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

NODES, LAPTOP = ("node1", "node2"), "node3"
NAMESPACE = "lab"
IMAGE, OTHER_IMAGE, WITHOUT_PYTHON = "localhost/python:1", "localhost/other:1", "localhost/busybox:1"
"""The first two have Python, bash and BusyBox, and tell themselves apart by $IMAGE."""
_PATIENCE = 150
_PLUGINS = "/usr/lib/cni"
_PYTHON = Path("/usr/bin/python3")
_SYSCTLS = "vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1"
_SYSCTLS += " kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000"
_CONTROLLERS = "serviceaccount,root-ca-cert-publisher,resourcequota,persistentvolume-binder,nodelifecycle"
_CONTAINERD = """version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
"""
_NODE = f"""
mount -t tmpfs none /sys/fs/cgroup
for each in $(cut -d: -f2 /proc/self/cgroup); do
    mkdir /sys/fs/cgroup/${{each#name=}}; mount -t cgroup -o $each cgroup /sys/fs/cgroup/${{each#name=}}
done
mount --bind lib /var/lib; mount --bind log /var/log
for each in {_SYSCTLS}; do
    file=$(mktemp -p /run); echo ${{each#*=}} > $file; mount --bind $file /proc/sys/${{each%=*}}
done
containerd -c containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.1; done
ctr -n k8s.io images import ../images.tar
exec "$@"
"""
_ENTER_CGROUPS = 'for each in $0; do echo 0 > $each/cgroup.procs; done; exec unshare --cgroup --mount bash -ec "$@"'


def documented_role() -> dict[str, Any]:
    blocks = re.findall(r"(?ms)^```yaml\n(.*?)^```", (CHECKOUT / "docs/kubernetes.md").read_text())
    return next(yaml.safe_load(block) for block in blocks if "kind: Role" in block)


def _program(name: str) -> str:
    programs = Path(os.environ.get("PWFLOW_TEST_KUBERNETES", CHECKOUT / ".venv-kube"), "bin")
    how = "micromamba create -p .venv-kube -c conda-forge kubernetes-server kubernetes-node kubernetes-client etcd"
    return need(str(programs / name), how=how)


class Kubernetes:
    """`config` logs in as `user`, who has the documented Role in `NAMESPACE`. So has the service account `master`."""

    def __init__(self, hosts: NetnsHosts) -> None:
        self.hosts = hosts
        self.folder = hosts.folder / "kubernetes"
        self.config = self.folder / "user.config"
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def config_of(self, user: str) -> Path:
        """`admin` may do anything, and `guest` nothing."""
        return self.folder / f"{user}.config"

    def kubectl(self, *words: str, feed: str = "", check: bool = True) -> str:
        argv = [*self.hosts.prefix(HEAD), _program("kubectl"), f"--kubeconfig={self.config_of('admin')}"]
        argv += [f"--cache-dir={self.folder}/cache", *words]
        done = subprocess.run(argv, input=feed, capture_output=True, text=True, cwd="/")
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def create(self, *objects: dict[str, Any]) -> None:
        self.kubectl("create", "--validate=false", "-f", "-", feed="\n".join(map(json.dumps, objects)))

    def pods(self) -> list[dict[str, Any]]:
        return json.loads(self.kubectl("get", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods"))["items"]

    def evict(self, pod: str) -> None:
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        self.kubectl("create", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction", "-f", "-", feed=eviction)

    def add_claim(self, name: str, folder: Path) -> None:
        """A claim on a volume that is this folder."""
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = both | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        claim = both | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
        self.create(
            manifest("PersistentVolume", name, spec=volume), manifest("PersistentVolumeClaim", name, spec=claim)
        )

    def start(self) -> None:
        self.folder.mkdir()
        self._write_credentials()
        self._start_api_server()
        self._write_images()
        self._await(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", "the API server")
        as_admin = [f"--kubeconfig={self.config_of('admin')}", "--leader-elect=false", "--secure-port=0"]
        self._start(HEAD, "scheduler", _program("kube-scheduler"), *as_admin)
        options = [f"--controllers={_CONTROLLERS}", "--root-ca-file=cert.pem", "--flex-volume-plugin-dir=flex"]
        self._start(HEAD, "controllers", _program("kube-controller-manager"), *as_admin, *options)
        for number, node in enumerate(NODES, 1):
            self._start_node(node, f"10.214.{number}.0/24")
        role, group = documented_role(), "rbac.authorization.k8s.io"
        subjects = [{"kind": "User", "name": "user"}, {"kind": "ServiceAccount", "name": "master"}]
        to_role = {"apiGroup": group, "kind": "Role", "name": role["metadata"]["name"]}
        binding = manifest("RoleBinding", "pwflow", apiVersion=f"{group}/v1", subjects=subjects, roleRef=to_role)
        self.create(manifest("Namespace", NAMESPACE), manifest("ServiceAccount", "master"), role, binding)
        self._await(self._is_ready, "the nodes")

    def _is_ready(self) -> bool:
        nodes = json.loads(self.kubectl("get", "--raw", "/api/v1/nodes"))["items"]
        if len(nodes) < len(NODES) or any(node["spec"].get("taints") for node in nodes):
            return False
        return bool(self.kubectl("get", "serviceaccount", "default", check=False))

    def _await(self, condition: Any, what: str) -> None:
        def holds() -> bool:
            for name, daemon in self.daemons.items():
                assert daemon.poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
            return condition()

        wait_for(holds, what, _PATIENCE, longest_pause=1)

    def _start(self, host: str, name: str, *command: str, folder: str = "") -> None:
        with (self.folder / f"{name}.log").open("w") as log:
            argv = [*self.hosts.prefix(host), *command]
            self.daemons[name] = subprocess.Popen(
                argv, cwd=self.folder / folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def _write_credentials(self) -> None:
        address = self.hosts.addresses[HEAD]
        openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        openssl += f" -subj /CN=test/O=system:masters -addext subjectAltName=IP:{address}"
        subprocess.run(openssl.split(), cwd=self.folder, check=True, capture_output=True)
        lines = []
        for user, group in {"admin": "system:masters", "user": "users", "guest": "users"}.items():
            token = os.urandom(16).hex()
            lines.append(f"{token},{user},{user},{group}\n")
            cluster = {"server": f"https://{address}", "certificate-authority": str(self.folder / "cert.pem")}
            config = {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": user, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": NAMESPACE}}],
            }
            config_file = self.config_of(user)
            config_file.write_text(
                json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | config)
            )
        (self.folder / "tokens.csv").write_text("".join(lines))

    def _start_api_server(self) -> None:
        """Its address is also that of the service `kubernetes`, so pods reach it with no kube-proxy."""
        address = self.hosts.addresses[HEAD]
        self._start(HEAD, "etcd", _program("etcd"), "--data-dir=/run/etcd", "--unsafe-no-fsync")
        options = f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={address} --advertise-address={address}
            --secure-port=443 --service-cluster-ip-range={address}/24 --tls-cert-file=cert.pem
            --tls-private-key-file=key.pem --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-key-file=cert.pem --service-account-signing-key-file=key.pem
            --service-account-issuer=https://head --kubelet-client-certificate=cert.pem --kubelet-client-key=key.pem"""
        self._start(HEAD, "apiserver", _program("kube-apiserver"), *options.split())

    def _start_node(self, node: str, pods: str) -> None:
        folder, address = self.folder / node, self.hosts.addresses[node]
        for name in ("cni", "lib", "log"):
            (folder / name).mkdir(parents=True)
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": pods}}
        (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "p", "plugins": [bridge]}))
        for other in {HEAD, *NODES} - {node}:
            self.hosts.run(other, need("ip"), "route", "add", pods, "via", address)
        (folder / "containerd.toml").write_text(_CONTAINERD.format(plugins=_PLUGINS, folder=folder))
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(self.folder / "cert.pem")}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "failSwapOn": False,
            "failCgroupV1": False,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "volumePluginDir": str(folder / "flex"),
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        (folder / "kubelet.json").write_text(json.dumps(settings))
        kubelet = [_program("kubelet"), f"--config={folder}/kubelet.json", f"--kubeconfig={self.config_of('admin')}"]
        cgroups = " ".join(_make_cgroups(f"{self.hosts.folder.name}-{node}"))
        command = ["bash", "-ec", _ENTER_CGROUPS, cgroups, _NODE, "node", *kubelet, f"--node-ip={address}"]
        self._start(node, node, *command, folder=node)

    def _write_images(self) -> None:
        """One archive, as `docker save` writes it."""
        top, manifests = self.folder / "images", []
        layers = {"busybox.tar": _pack(top / "busybox", _add_busybox), "python.tar": _pack(top / "python", _add_python)}
        for number, name in enumerate(("localhost/pause:1", WITHOUT_PYTHON, IMAGE, OTHER_IMAGE)):
            used = list(layers)[: 1 + (name in (IMAGE, OTHER_IMAGE))]
            command = ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
            config = {
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "os": "linux",
                "config": {"Env": ["PATH=/usr/bin:/bin", f"IMAGE={name}"], "Cmd": command},
                "rootfs": {"type": "layers", "diff_ids": [layers[layer] for layer in used]},
            }
            (top / f"{number}.json").write_text(json.dumps(config))
            manifests.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": used})
        (top / "manifest.json").write_text(json.dumps(manifests))
        subprocess.run(["tar", "-cf", "../images.tar", *os.listdir(top)], cwd=top, check=True)


def manifest(kind: str, name: str, **fields: Any) -> dict[str, Any]:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def _pack(root: Path, fill: Any) -> str:
    """Makes the layer `root`.tar, and returns its digest."""
    root.mkdir(parents=True)
    fill(root)
    subprocess.run(["tar", "-C", root, "-cf", f"{root}.tar", "."], check=True)
    shutil.rmtree(root)
    return "sha256:" + hashlib.sha256(Path(f"{root}.tar").read_bytes()).hexdigest()


def _add_busybox(root: Path) -> None:
    for name, mode in {"bin": 0o755, "tmp": 0o1777}.items():
        (root / name).mkdir()
        (root / name).chmod(mode)
    busybox = shutil.copy(need("busybox", apt="busybox-static"), root / "bin")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")


def _add_python(root: Path) -> None:
    library = Path("/usr/lib", _PYTHON.resolve().name)
    shutil.copytree(
        library, f"{root}{library}", ignore=shutil.ignore_patterns("test", "config-*", "lib2to3", "site?*.py")
    )
    programs = [_PYTHON, Path("/usr/bin/bash")]
    needed = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for path in {*map(str, programs), *needed}:
        Path(f"{root}{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"{root}{path}")


def _make_cgroups(name: str) -> Iterator[str]:
    """One below this process's own, in each hierarchy."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        folder = CGROUPS / (controllers.removeprefix("name=") or "unified") / own[1:] / name
        if folder.parent.is_dir():
            folder.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (folder / setting).write_text((folder.parent / setting).read_text())
            if "cpu" in controllers.split(","):  # else a whole node has the share of one process on a busy machine
                (folder / "cpu.shares").write_text("4096")
            yield str(folder)


@contextmanager
def kubernetes_cluster() -> Iterator[Kubernetes]:
    need_namespaces()
    _program("kubelet")
    if not importlib.util.find_spec("kubernetes"):
        pytest.skip("needs Kubernetes' client: pip install '.[kubernetes]'")
    need("containerd")
    need("openssl")
    need(f"{_PLUGINS}/bridge", apt="containernetworking-plugins")
    if not (CGROUPS / "memory").is_dir():
        pytest.skip("needs cgroups of version 1")
    cluster = None
    try:
        with namespace_hosts(with_user=True) as hosts:
            cluster = Kubernetes(hosts)
            cluster.start()
            yield cluster
    finally:
        for daemon in cluster.daemons.values() if cluster else ():  # they have ended with their hosts
            daemon.wait()
        if cluster:
            remove_cgroups(f"{cluster.hosts.folder.name}-node?")
