"""Vertex AI: the back end of the `vertex` section, whose jobs are CustomJobs.

Nothing can connect to such a job, so it runs one task and no worker. A proxy on the master's machine
(`master/vertex_proxy.py`) submits and follows it. The job to submit is `request` among its pool's own keys.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.cluster.backends import base
from pwflow.cluster.backends.base import Backend, BackendBusy, BackendError, BatchJob, JobStatus, from_text
from pwflow.cluster.spec import PoolSpec
from pwflow.config.vertex import OPTIONS, matching
from pwflow.config.yamlfile import Node
from pwflow.errors import PwflowError

if TYPE_CHECKING:
    from pwflow.scheduler.provisioning_messages import JobPhase

TASK_LABEL, WORK_LABEL = "pwflow_task", "pwflow_work"
"""Digests of which task a job is for, and of its request and inputs."""
VARIABLES = "variables"
"""The shell script in a job's folder that has the values of its variables, until the job ends."""
OVER_QUOTA = "OVER_QUOTA"
"""In place of FAILED, the state of a job that was accepted and then found no quota, so that it never ran."""
_RESOURCE_EXHAUSTED = 8
_PASSING = (408, 429, 500, 502, 503, 504)
_TIMEOUT = 60.0
_PATIENCE = 60.0
_PHASES: dict[str, JobPhase] = {  # a state that is not known here is waited out
    **dict.fromkeys(("RUNNING", "UPDATING", "CANCELLING"), "running"),
    **dict.fromkeys(("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "EXPIRED", OVER_QUOTA), "ended"),
    "PAUSED": "suspended",
    "CANCELLED": "cancelled",
}


class FoundJob(NamedTuple):
    id: str
    status: JobStatus
    labels: dict[str, str]
    folder: str  # the URL of its files


def _option(read: Callable[[Any], object]) -> Callable[[str, Node], object]:
    return lambda key, node: read(node.typed())


class VertexBackend(Backend):
    common_keys = ("max_jobs",)
    own_keys = {  # noqa: RUF012
        "project": from_text(matching(r"[a-z0-9][a-z0-9.:-]*", "the id or number of a project")),
        "location": from_text(matching(r"[a-z][a-z0-9-]*", "a region, like europe-west4")),
        "endpoint": from_text(matching(r"(https?://)?[\w.:\[\]-]+/?", "a host, or a URL with no path")),
        **{key: _option(read) for key, read in OPTIONS.items()},
    }
    workers_join = False
    runs_workers = False

    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        base.need_package("google.cloud.aiplatform_v1", "vertex", pool)
        base.need_package("gcsfs", "vertex", pool)
        for key in ("project", "location"):
            if key not in pool.own:
                raise PwflowError(f"the vertex section needs a '{key}'", pool.shape.place)
        return pool

    def may_ask_for_gpus(self, pool: PoolSpec) -> bool:
        return False

    def dry_run(self, pool: PoolSpec) -> str:
        self.find(pool, f"labels.{TASK_LABEL}=none", patience=1)
        return f"Vertex AI lists the jobs of {_parent(pool)}"

    def submit(self, job: BatchJob) -> str:
        """Tries once, since a second try could make a second job. After BackendBusy, look for the first."""
        with _errors():
            request = parse_request(job.pool.own["request"])
            made = _client_of(job.pool).create_custom_job(
                parent=_parent(job.pool), custom_job=request, timeout=_TIMEOUT
            )
        return str(made.name)

    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        with _errors():
            return [_status(_client_of(job.pool).get_custom_job(name=job.id, timeout=_TIMEOUT)) for job in jobs]

    def cancel(self, job: BatchJob) -> None:
        with _errors():
            _client_of(job.pool).cancel_custom_job(name=job.id, retry=_retry(_PATIENCE), timeout=_TIMEOUT)

    def find(self, pool: PoolSpec, condition: str, patience: float = _PATIENCE) -> list[FoundJob]:
        """The jobs that meet a filter, from all pages, the newest first."""

        def listing() -> list[Any]:
            return list(
                _client_of(pool).list_custom_jobs({"parent": _parent(pool), "filter": condition}, timeout=_TIMEOUT)
            )

        with _errors():
            jobs = sorted(_retry(patience)(listing)(), key=lambda job: job.create_time, reverse=True)
        return [
            FoundJob(job.name, _status(job), dict(job.labels), job.job_spec.base_output_directory.output_uri_prefix)
            for job in jobs
        ]


def parse_request(request: dict[str, Any]) -> Any:
    """The client's CustomJob. Raises ValueError for what the API's schema does not allow."""
    from google.cloud.aiplatform_v1 import CustomJob
    from google.protobuf.json_format import ParseError

    try:
        return CustomJob.from_json(json.dumps(request))
    except (ParseError, TypeError) as error:
        raise ValueError(re.sub(r"Failed to parse \w+ field: |\n.*", "", str(error)).rstrip(".")) from None


def _parent(pool: PoolSpec) -> str:
    return f"projects/{pool.own['project']}/locations/{pool.own['location']}"


def _status(job: Any) -> JobStatus:
    state = getattr(job.state, "name", str(job.state)).removeprefix("JOB_STATE_")
    if state == "FAILED" and job.error.code == _RESOURCE_EXHAUSTED and "quota" in job.error.message.lower():
        state = OVER_QUOTA
    return JobStatus(_PHASES.get(state, "queued"), state, job.error.message)


def _client_of(pool: PoolSpec) -> Any:
    return _client(pool.own.get("endpoint", "").rstrip("/") or f"{pool.own['location']}-aiplatform.googleapis.com")


@cache
def _client(endpoint: str) -> Any:
    """A server without TLS is an emulator, and is sent no credentials."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.aiplatform_v1 import JobServiceClient
    from google.cloud.aiplatform_v1.services.job_service.transports import JobServiceRestTransport

    if re.match(r"http://|(localhost|127(\.[0-9]+){3}|\[::1\]):", endpoint):
        host = endpoint.removeprefix("http://")
        return JobServiceClient(
            transport=JobServiceRestTransport(host=host, url_scheme="http", credentials=AnonymousCredentials())
        )
    return JobServiceClient(transport="rest", client_options={"api_endpoint": endpoint.removeprefix("https://")})


def _may_pass(error: Exception) -> bool:
    from google.auth.exceptions import TransportError

    return getattr(error, "code", None) in _PASSING or isinstance(error, OSError | TransportError)


def _retry(patience: float) -> Any:
    from google.api_core.retry import Retry

    return Retry(_may_pass, initial=0.5, maximum=15, timeout=patience)


@contextmanager
def _errors() -> Iterator[None]:
    from google.api_core.exceptions import GoogleAPIError, RetryError
    from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError

    try:
        yield
    except DefaultCredentialsError as error:
        raise BackendError(f"no credentials; run `gcloud auth application-default login` ({error})") from None
    except (GoogleAPIError, GoogleAuthError, OSError) as raised:
        cause = raised.cause if isinstance(raised, RetryError) else raised
        said = re.sub(r"(GET|POST) http\S+ ", "", str(cause))  # the URL would be most of the message
        raise (BackendBusy if _may_pass(cause) else BackendError)(" ".join(said.split())[:1000]) from None
