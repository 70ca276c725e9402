"""Apptainer, Podman and Docker: which of them can run an image, and the shell code that has one do so."""

from __future__ import annotations

import os
import re
import shlex
from hashlib import blake2b

from pwflow.remote.files.stamps import digest
from pwflow.remote.machine import APPTAINERS, ENGINES
from pwflow.remote.processes import MARK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from pwflow.remote.wire.messages import EngineInfo

ARCHIVES = ("docker-archive:", "oci-archive:")
LABEL = "pwflow.worker"
_APPTAINER_SOURCES = ("library://", "oras://", "shub://")
_DOCKER = "docker://"
_ENDS = 1 << 20  # the bytes that are digested at each end of an image file
CONTENT_FORMAT = "{{json .RootFS.Layers}}{{json .Config.Env}}"
"""Makes `image inspect` print what, unlike an id, is the same for both engines and after an idle rebuild."""

# All processes end with process 1, so it waits for those that still write an output, as in `> >(gzip > out)`.
_FIRST_PROCESS = """trap : TERM INT
if command -v bash >/dev/null 2>&1; then bash -e -o pipefail -c "$1"
elif (set -o pipefail) 2>/dev/null; then sh -e -o pipefail -c "$1"
else sh -e -c "$1"; fi
status=$? idle=0
shift
while [ $$$status = 10 ] && [ $idle -lt 20 ] && kill -0 -1 2>/dev/null; do
    idle=$((idle + 1)) open=$(ls -l /proc/[0-9]*/fd/ 2>/dev/null)
    for output; do case $open in *"-> $output"*) idle=0 ;; esac; done
    sleep 0.1
done
exit $status"""
# Docker runs a user whom the image does not know with no name, and with / for a home, where no cache can be made.
_UNKNOWN_USER = """[ "${HOME:-/}" != / ] || export HOME="$(mktemp -d /var/tmp/home.XXXXXX 2>/dev/null || echo /tmp)"
[ -n "${USER-}" ] || export USER=%s
"""
# Docker's `rm` does not wait for a container that its daemon has begun to remove.
_REMOVE_ALL = """for try in {1..50}; do
    left=$(%(program)s ps --all --quiet --filter %(ours)s); [ -n "$left" ] || break
    %(program)s rm --force $left || sleep 0.1
done"""


def is_image_file(image: str) -> bool:
    """Whether `image` is the path of an Apptainer image, packed or unpacked."""
    return image.startswith(("/", "./", "../", "~")) or ("://" not in image and image.endswith((".sif", ".simg", "/")))


def file_of(image: str) -> str | None:
    if image.startswith(ARCHIVES):
        return image.split(":")[1]
    return os.path.expanduser(image) if is_image_file(image) else None


def name_digest(image: str) -> str:
    return blake2b(os.fsencode(image), digest_size=8).hexdigest()


def image_digest(image: str) -> str:
    """Digests an image's name, or its file's size and both ends, which hold its id or manifest. Raises OSError."""
    hasher, path = blake2b(digest_size=8), file_of(image)
    if path is None or not os.path.isfile(path):
        return name_digest(image)
    with open(path, "rb") as file:
        hasher.update(file.read(_ENDS))
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ENDS))
        hasher.update(b"%s%d" % (file.read(), size))
    return hasher.hexdigest()


def image_key(asked_for: str, engine: str) -> str:
    """Images of one name can be compared only for one architecture, and only if they are identified in one way."""
    way = "" if engine in APPTAINERS else "layers" if engine in ENGINES else engine
    return f"{asked_for}-{digest(os.uname().machine + way)[:8]}"


def engines_for(image: str) -> Sequence[str]:
    """Returns the engines that can run an image, the best first."""
    if is_image_file(image) or image.startswith(_APPTAINER_SOURCES):
        return APPTAINERS
    if image.startswith(ARCHIVES):
        return ENGINES[:3]
    return ENGINES[2:] if image.startswith("localhost/") else ENGINES


def source_for(engine: str, image: str) -> str:
    """Returns the image as this engine spells it."""
    if engine not in APPTAINERS:
        return image[len(_DOCKER) :] if image.startswith(_DOCKER) else image
    return image if "://" in image or image.startswith(ARCHIVES) else _DOCKER + image


def in_full(image: str) -> str:
    """A name with no registry is Docker Hub's for Docker and Apptainer. Podman would refuse it, or look elsewhere."""
    name = source_for("podman", image)
    has_registry = re.match(r"(localhost|[^/]*[.:][^/]*)/", name)
    return name if has_registry or name.startswith(ARCHIVES) else "docker.io/" + name


class Engine:
    """Writes the commands that run and remove containers with the engine that a builder has found."""

    def __init__(self, found: EngineInfo, worker_mark: str) -> None:
        self._found = found
        self._worker_mark = worker_mark
        self.name = found["name"]
        self.program = found["program"]
        self.is_detached = self.name not in APPTAINERS
        """True for Podman and Docker, whose containers are not children of the command and may outlive it."""

    def script(
        self,
        inner: str,
        mark: str,
        names: Iterable[str],
        mounts: Iterable[tuple[str, str]],
        gpus: Sequence[str] = (),
        outputs: Sequence[str] = (),
    ) -> str:
        """Returns a script that runs `inner` in the working folder, passing on those of `names` that are set."""
        found, folder = self._found, os.getcwd()
        names = [name for name in names if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name != MARK]
        options = [word for pair in mounts for word in ("--mount", _mount(*pair))]
        if self.name == "docker" and not found["is_rootless"]:
            inner = _UNKNOWN_USER % shlex.quote(os.environ.get("USER") or str(os.getuid())) + inner
        start = ["-c", _FIRST_PROCESS, "sh", inner, *outputs]
        if self.is_detached:
            # The engine's helpers must not carry the mark: they serve other containers, and clear up after this one.
            before = f"unset {MARK}\n"
            options += self._options(mark, gpus) + [f"--env={name}" for name in names]
            argv = ["run", *options, "--workdir", folder, *found["args"], found["image"], *start]
        else:
            passing = '[ -z "${{{0}+x}}" ] || export {1}ENV_{0}="${0}"\n'
            before = "".join(passing.format(name, self.name.upper()) for name in [*names, MARK])
            options += ["--cleanenv", "--no-eval", "--pwd", folder, *["--nv"] * bool(gpus)]
            argv = ["--silent", "exec", *options, *found["args"], found["image"], "/bin/sh", *start]
        return f"{before}exec {shlex.join([self.program, *argv])}"

    def _options(self, mark: str, gpus: Sequence[str]) -> list[str]:
        options = ["--rm", "--name", _container_name(mark), "--label", f"{LABEL}={self._worker_mark}"]
        options += ["--pull=never", "--stop-timeout=0", "--network=host", "--security-opt=label=disable"]
        options += ["--entrypoint=/bin/sh", f"--env={MARK}={mark}"]
        if self._found["is_rootless"]:
            options.append("--user=0:0")  # root inside is the user outside
            if self._found["keeps_groups"] and not any(word.startswith("--group-add") for word in self._found["args"]):
                options.append("--group-add=keep-groups")  # for folders that only a group of the user's may enter
        else:
            options += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
        is_docker = self.name == "docker"
        if is_docker and not any(word.startswith("--log-") for word in self._found["args"]):
            options.append("--log-driver=none")  # else the daemon writes each line of output to its own disk too
        if gpus and is_docker:
            options.append('--gpus="device={}"'.format(",".join(gpus)))
        else:
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
        return options

    def removal(self, mark: str) -> str:
        return shlex.join([self.program, "rm", "--force", _container_name(mark)])

    def removal_of_all(self) -> str:
        """Returns a script that removes all of this worker's containers."""
        program, ours = shlex.quote(self.program), shlex.quote(f"label={LABEL}={self._worker_mark}")
        return _REMOVE_ALL % {"program": program, "ours": ours}


def _container_name(mark: str) -> str:
    return "pwflow-" + re.sub(r"[^\w.-]", "_", mark.split()[-1])


def _mount(source: str, target: str) -> str:
    """All three engines read a mount as a line of CSV."""
    fields = ("type=bind", f"source={source}", f"destination={target}")
    return ",".join('"' + field.replace('"', '""') + '"' if re.search('[",\n]', field) else field for field in fields)
