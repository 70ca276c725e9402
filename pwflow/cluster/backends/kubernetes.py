"""Kubernetes: the back end of `kubernetes` pools, whose jobs are pods.

A pod only waits, and the master starts a worker in it through the API server (`launchers/pod_exec.py`). So no port is
opened, and neither a task's environment nor its output passes through the pod's spec or log. The client is imported
at the first request, since a run with nothing to do reads the hosts file too.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from datetime import datetime
from functools import cache, cached_property
from glob import escape, glob
from math import ceil, inf
from time import monotonic
from typing import Any

from pwflow.cluster.backends import base
from pwflow.cluster.backends.base import Backend, BackendBusy, BackendError, BatchJob, JobStatus, from_text, job_name
from pwflow.cluster.spec import HostSpec, PoolSpec, stop_margin
from pwflow.config.yamlfile import Node
from pwflow.remote.software.engines import engines_for, source_for

Json = dict[str, Any]

_ACCOUNT_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_RUN_LABEL = "pwflow/run"
_GPU = "nvidia.com/gpu"
_PERMISSIONS = (("create", ""), ("list", ""), ("delete", ""), ("get", "exec"))
_TIMEOUT = 10, 30  # to connect, and to be answered
_NODE_PATIENCE = 30.0
_LEAST_WAIT_FOR_WORKER = 60.0
# The kubelet would go on trying for ever.
_NEVER_STARTS = re.compile(r"ErrImage\w+|ImagePullBackOff|InvalidImageName|ImageInspectError|\w+Container\w*Error")
# Process 1 of a pod. It reaps orphans, passes an eviction's TERM on to the worker, and ends when the worker does.
_HOLD = """\
import contextlib, glob, os, signal, sys, time
def tell_worker(number):
    found = False
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"pwflow-worker\\0" + sys.argv[1].encode() in file.read():
                os.kill(int(path.split("/")[2]), number)
                found = True
    return found
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGTERM, lambda number, _: tell_worker(number) or sys.exit())
deadline = time.monotonic() + float(sys.argv[2])
while not tell_worker(0):
    if time.monotonic() > deadline:
        sys.exit("pwflow started no worker in this pod")
    time.sleep(0.5)
while tell_worker(0):
    time.sleep(2)
"""


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError(f"{text[:80]!r} is not a name that Kubernetes allows: lower-case letters, digits, - and .")
    return text


def _image(text: str) -> str:
    if "docker" not in engines_for(text) or not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"{text[:200]!r} is not the name of an image in a registry")
    return source_for("docker", text)


def _volume(text: str) -> tuple[str, str]:
    claim, colon, path = text.partition(":")
    if colon and not path.startswith("/"):
        raise ValueError("give a claim's name, or NAME:/PATH to mount it there")
    return _name(claim), path


def _node_selector(key: str, node: Node) -> dict[str, str]:
    if not isinstance(node.value, dict):
        raise ValueError("give labels of nodes, like {disktype: ssd}")
    return {label: value.text(label) for label, value in node.value.items()}


def _pod(key: str, node: Node) -> Json:
    """A pod's spec, or a whole pod. The API server checks all that pwflow does not merge into."""
    given: Any = node.typed()
    pod = given if isinstance(given, dict) and "spec" in given else {"spec": given}
    try:
        worker = _manifest(PoolSpec("", HostSpec(""), {"pod": pod, "volume": ("any", "")}), {})["spec"]["containers"][0]
    except (AttributeError, LookupError, TypeError):
        raise ValueError("this is not a pod spec, like {containers: [{name: worker, env: [...]}]}") from None
    if "command" in worker or "args" in worker:
        raise ValueError("the first container is the worker's, so it cannot have a command or args")
    return pod


class KubernetesBackend(Backend):
    optional_keys = ("python",)
    own_keys = {  # noqa: RUF012
        "context": from_text(),
        "namespace": from_text(_name),
        "image": from_text(_image),
        "volume": from_text(_volume),
        "service_account": from_text(_name),
        "node_selector": _node_selector,
        "pod": _pod,
    }
    workers_join = False

    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        base.need_package("kubernetes", "kubernetes", pool)
        worker = _manifest(pool, {})["spec"]["containers"][0]
        cores = pool.shape.cores or (None if "resources" in str(pool.own.get("pod")) else 1)
        return pool._replace(shape=pool.shape._replace(cores=cores, images=frozenset({"", worker["image"]})))

    def may_ask_for_gpus(self, pool: PoolSpec) -> bool:
        return "/gpu" in str(pool.own.get("pod"))

    def sees_the_folder(self, pool: PoolSpec) -> bool:
        return "volume" in pool.own

    def with_image(self, pool: PoolSpec, image: str) -> PoolSpec | None:
        if image in (pool.shape.images or ()) or "docker" not in engines_for(image):
            return None
        shape = pool.shape._replace(name=f"{pool.shape.name} ({image})", images=frozenset({image}))
        return pool._replace(shape=shape, own={**pool.own, "image": image})

    def dry_run(self, pool: PoolSpec) -> str:
        namespace = _namespace_of(pool)
        namespace.create(_pod_for(BatchJob(pool, "check", 0, 1, None, None)), dry_run="All")
        return f"Kubernetes would take its pods in the namespace {namespace.name}"

    def submit(self, job: BatchJob) -> str:
        namespace = _namespace_of(job.pool)
        namespace.check_permissions()
        with open(job.stem + ".pod", "w") as file:  # first, so that no pod exists that `cancel_run` would not find
            json.dump([namespace.context, namespace.name], file)
        pod = _pod_for(job)
        if namespace.own_pod:  # Kubernetes then deletes the run's pods with the master's
            pod["metadata"].setdefault("ownerReferences", []).append(namespace.own_pod)
        namespace.create(pod)
        return str(pod["metadata"]["name"])

    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        pods, now = _namespace_of(jobs[0].pool).pods(_label_of(jobs[0].run))
        return [_status(job, pods.get(job.id or ""), now) for job in jobs]

    def cancel(self, job: BatchJob) -> None:
        _namespace_of(job.pool).delete(job.id or "")

    def cancel_run(self, run: str) -> None:
        namespaces = set()
        for path in glob(os.path.join(escape(base.folder_of_jobs(run)), "*.pod")):
            with suppress(OSError, ValueError), open(path) as file:
                namespaces.add(namespace_named(*json.load(file)))
        for namespace in namespaces:
            for name in namespace.pods(_label_of(run))[0]:
                namespace.delete(name)


# What pwflow asks for


def _label_of(run: str) -> str:
    return re.sub("[^a-z0-9]+", "-", run.lower())


def _pod_for(job: BatchJob) -> Json:
    pool, label = job.pool, _label_of(job.run)
    pod = _manifest(pool, {_RUN_LABEL: label, "app.kubernetes.io/managed-by": "pwflow"})
    pod["metadata"]["name"] = f"{job_name(label)}-{job.number}"
    spec, worker = pod["spec"], pod["spec"]["containers"][0]
    spec.setdefault("terminationGracePeriodSeconds", ceil(stop_margin(job.grace)))
    wait = max(12 * job.heartbeat, _LEAST_WAIT_FOR_WORKER)
    # Kubernetes reads `$$` as `$`, and `$(NAME)` as a variable of its own.
    start = f'exec {pool.shape.python.replace("$", "$$")} -S -c "$0" "$@"'
    worker["command"] = ["bash", "-c", start, _HOLD, job.run, f"{wait:f}"]
    if job.lock:
        context = spec.setdefault("securityContext", {})
        if "runAsUser" not in context:  # the master must be able to replace what tasks write
            context.update(runAsUser=os.getuid(), runAsGroup=context.get("runAsGroup", os.getgid()))
            context.setdefault("supplementalGroups", os.getgroups())
            worker["env"] = [{"name": "HOME", "value": "/tmp"}, *worker.get("env", ())]  # the image has no such user
    elif not pool.shape.workdir:  # the work folder, where any user can write even if the image is read-only
        _mount(spec, "pwflow-work", {"emptyDir": {}}, "/var/tmp")
    return pod


def _manifest(pool: PoolSpec, labels: dict[str, str]) -> Json:
    """The user's `pod`, with the pool's other keys merged into it."""
    own, shape = pool.own, pool.shape
    pod: Json = deepcopy(own.get("pod", {"spec": {}})) | {"apiVersion": "v1", "kind": "Pod"}
    pod.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    spec = pod["spec"]
    spec["restartPolicy"] = "Never"
    spec.setdefault("enableServiceLinks", False)
    spec.setdefault("nodeSelector", {}).update(own.get("node_selector", {}))
    if "service_account" in own:
        spec["serviceAccountName"] = own["service_account"]
    if pool.time:
        spec["activeDeadlineSeconds"] = ceil(pool.time)
    worker = spec.setdefault("containers", [{}])[0]
    worker.setdefault("name", "worker")
    worker.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    worker["image"] = str(own.get("image") or worker.get("image") or "python:{}.{}-slim".format(*sys.version_info))
    resources = worker.setdefault("resources", {})
    requests, limits = resources.setdefault("requests", {}), resources.setdefault("limits", {})
    requests["cpu"] = shape.cores or requests.get("cpu") or limits.get("cpu") or 1
    for name, amount in {"memory": shape.mem and f"{base.megabytes(shape.mem)}Mi", _GPU: shape.gpus}.items():
        if amount:
            requests[name] = amount
            limits.setdefault(name, amount)
    for container in (*spec["containers"], *spec.get("initContainers", ())):  # the client takes amounts only as text
        for amounts in map(container.get("resources", {}).get, ("requests", "limits"), ({}, {})):
            amounts.update({name: str(amount) for name, amount in amounts.items()})
    if "volume" in own:
        _mount(spec, "pwflow-project", {"persistentVolumeClaim": {"claimName": own["volume"][0]}}, _mount_point(pool))
    return pod


def _mount(spec: Json, name: str, source: Json, path: str) -> None:
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    if all(mount.get("mountPath") != path for mount in mounts):
        mounts.append({"name": name, "mountPath": path})
        spec.setdefault("volumes", []).append({"name": name, **source})


def _mount_point(pool: PoolSpec) -> str:
    return str(pool.own.get("volume", ("", ""))[1] or pool.shape.workdir or os.getcwd())


# What the API server says


def worker_status(pod: Json) -> Json:
    name, statuses = pod["spec"]["containers"][0]["name"], pod["status"].get("containerStatuses", ())
    return next((status for status in statuses if status["name"] == name), {"state": {}})


def _reason(state: Json) -> str:
    return ": ".join(filter(None, (state.get("reason"), base.last_words(state.get("message", "")))))


def _seconds(timestamp: str) -> float:
    return datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()


def _status(job: BatchJob, pod: Json | None, now: float) -> JobStatus:
    """`now` is by the API server's clock."""
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        return JobStatus("cancelled", "deleted", "its pod was deleted")
    spec, status, state = pod["spec"], pod["status"], worker_status(pod)["state"]
    if job.has_started or "running" in state:  # a worker's connection tells better how it has ended
        ends_at = monotonic() + _seconds(status["startTime"]) + spec.get("activeDeadlineSeconds", inf) - now
        return JobStatus("running", ends_at=ends_at, hosts=() if job.has_started else (_host_of(job, pod),))
    if "terminated" in state or status["phase"] in ("Failed", "Succeeded"):
        first = [each["state"].get("terminated", {}) for each in status.get("initContainerStatuses", ())]
        said = _reason(status) or _reason(next((end for end in first if end.get("exitCode")), {}))
        needs = f"; the image {spec['containers'][0]['image']} needs bash and Python" * (not said)
        return JobStatus("ended", status["phase"], (said or _reason(state.get("terminated", {}))) + needs)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if _NEVER_STARTS.fullmatch((waiting := container["state"].get("waiting", {})).get("reason", "")):
            return JobStatus("stuck", "Pending", f"a pod cannot start from {container['image']}: {_reason(waiting)}")
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return JobStatus("queued", "Pending", _reason(condition))
        # Kubernetes would take minutes to give up a pod that it has placed on a node that has just died.
        if "startTime" not in status and now - _seconds(condition["lastTransitionTime"]) > _NODE_PATIENCE:
            return JobStatus("stuck", "Pending", f"the node {spec.get('nodeName')} does not start the pod {job.id}")
    return JobStatus("queued", "Pending", _reason(state.get("waiting", {})))


def _host_of(job: BatchJob, pod: Json) -> HostSpec:
    from kubernetes.utils import parse_quantity

    namespace, worker = _namespace_of(job.pool), pod["spec"]["containers"][0]
    asked = {name: int(parse_quantity(amount)) for name, amount in worker["resources"]["requests"].items()}
    image_id = worker_status(pod).get("imageID", "").rpartition("@")[2]
    return HostSpec(
        job.id or "",
        max(1, asked["cpu"]),
        job.pool.shape.mem,
        sum(amount for name, amount in asked.items() if name.endswith("/gpu")),
        launcher="pod",
        step_options=(namespace.context, namespace.name, worker["name"], image_id),
        volume=_mount_point(job.pool) if job.lock else None,
    )


# The client


class Namespace:
    """The pods of one namespace, by the user's kubeconfig or else the service account. Raises BackendError."""

    def __init__(self, context: str, name: str) -> None:
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            if context or any(map(os.path.exists, os.path.expanduser(config.KUBE_CONFIG_DEFAULT_LOCATION).split(":"))):
                config.load_kube_config(context=context or None, client_configuration=settings)
                contexts, current = config.list_kube_config_contexts()
                chosen = next(each for each in contexts if each["name"] == (context or current["name"]))
                context, name = chosen["name"], name or chosen["context"].get("namespace") or "default"
            elif "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(settings)
                with open(_ACCOUNT_NAMESPACE) as file:
                    name = name or file.read().strip()
            else:
                raise BackendError(f"there is no file {config.KUBE_CONFIG_DEFAULT_LOCATION}, and this is not a pod")
        except Exception as error:  # the client lets those of YAML and of credential plugins through
            raise BackendError(f"cannot use the kubeconfig: {base.last_words(str(error).splitlines()[0])}") from None
        settings.retries = 2
        self.context, self.name, self._server = context, name, settings.host
        self._client = client.ApiClient(settings)
        self.api = client.CoreV1Api(self._client)
        self._is_permitted = False

    @contextmanager
    def errors(self) -> Iterator[None]:
        from kubernetes.client import ApiException
        from pydantic import ValidationError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            text = os.fsdecode(error.body or error.reason or "")
            found = re.search(r'"message": ?("(?:[^"\\]|\\.)*")', text)
            said = "".join(filter(str.isprintable, json.loads(found[1]) if found else text))
            is_busy = error.status in (429, 502, 503, 504)
            raise (BackendBusy if is_busy else BackendError)(f"Kubernetes says: {said[:1000]}") from error
        except ValidationError as error:
            first = error.errors()[0]
            raise BackendError(f"pod: {'.'.join(map(str, first['loc'][1:]))}: {first['msg']}") from None
        except (HTTPError, OSError) as error:
            cause = re.sub(r"<[^>]*>[:,] ?", "", str(getattr(error, "reason", error)))
            has_answered = self._is_permitted  # if it never has, the address is more likely wrong
            raise (BackendBusy if has_answered else BackendError)(f"cannot reach {self._server}: {cause}") from None

    def check_permissions(self) -> None:
        """Before the first pod, since one that cannot be watched or deleted must not be made."""
        from kubernetes.client import AuthorizationV1Api

        missing = []
        for verb, part in () if self._is_permitted else _PERMISSIONS:
            wanted = {"namespace": self.name, "verb": verb, "resource": "pods", "subresource": part}
            with self.errors():
                review = AuthorizationV1Api(self._client).create_self_subject_access_review(
                    {"spec": {"resourceAttributes": wanted}}, _request_timeout=_TIMEOUT
                )
            if not review.status.allowed:
                missing.append(f"{verb} pods" + f"/{part}" * bool(part))
        if missing:
            raise BackendError(
                f"forbidden: you have no permission to {', '.join(missing)} in the namespace {self.name}"
            )
        self._is_permitted = True

    def create(self, pod: Json, **options: str) -> None:
        self.check_permissions()
        with self.errors():
            self.api.create_namespaced_pod(
                self.name, pod, field_validation="Strict", _request_timeout=_TIMEOUT, **options
            )

    def pods(self, run: str = "", name: str = "") -> tuple[dict[str, Json], float]:
        """The pods of a run, or the one of that name, and the time by the server's clock."""
        from email.utils import parsedate_to_datetime

        selector = {"field_selector": f"metadata.name={name}"} if name else {"label_selector": f"{_RUN_LABEL}={run}"}
        with self.errors():
            pods, _, headers = self.api.list_namespaced_pod_with_http_info(
                self.name, _request_timeout=_TIMEOUT, **selector
            )
        listing = self._client.sanitize_for_serialization(pods)["items"]
        return {pod["metadata"]["name"]: pod for pod in listing}, parsedate_to_datetime(headers["Date"]).timestamp()

    @cached_property
    def own_pod(self) -> Json | None:
        """A reference to the pod that this process runs in, if that is in this namespace."""
        name = os.uname().nodename
        pod = None if self.context else self.pods(name=name)[0].get(name)
        return pod and {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"]}

    def delete(self, pod: str) -> None:
        """At once: its worker has left or is out of reach, and on a lost node a polite deletion would never end."""
        try:
            with self.errors():
                self.api.delete_namespaced_pod(pod, self.name, grace_period_seconds=0, _request_timeout=_TIMEOUT)
        except BackendError as error:
            if getattr(error.__cause__, "status", None) != 404:
                raise BackendError(f"the pod {pod} may still be there: {error}") from None


namespace_named = cache(Namespace)


def _namespace_of(pool: PoolSpec) -> Namespace:
    return namespace_named(pool.own.get("context", ""), pool.own.get("namespace", ""))
