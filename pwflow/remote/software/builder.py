"""The process that carries out one build request for a worker: provide software, pack a bundle, or clean the store.

It talks to its worker over the socket on descriptor 3, where it is free to block, and the worker relays to the master's
`software/builds.py`. Bundles do not pass through that socket: they are files, which the master's transfers move.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from binascii import a2b_base64
from contextlib import suppress
from functools import partial

from pwflow.remote.files.aside import remove
from pwflow.remote.files.caching import refresh_name
from pwflow.remote.files.stamps import digest
from pwflow.remote.machine import APPTAINERS, POD, POD_IMAGE
from pwflow.remote.processes import MARK
from pwflow.remote.software import engines, environments
from pwflow.remote.software.bundle import Bundle, listing, logins_in, relocate, write_bundle
from pwflow.remote.software.containers import mounts_for
from pwflow.remote.software.store import FOLDER_KEY, Store, is_whole, paths_in, scratch_of
from pwflow.remote.wire.protocol import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from pwflow.remote.wire import messages as w

_CHANNEL = 3
_is_for_installers = re.compile(r"(PIP|UV)_.*(INDEX|TRUSTED|FIND_LINKS).*|(?i:(https?|no)_proxy)").fullmatch
_ADVICE = "\nSome installers fail in a path with spaces or quotes; software_dir chooses another."
_REDRAWING = re.compile(r"(?m)^.*\r(?!\r*$)|\x1b\[[0-9;?]*[A-Za-z]")
"""Matches progress bars, which would crowd out the last lines of a failed build's output."""
_CHECKSUM_FILE = "/chemd5sum"  # existing stores have the file under this spelling
_PURGED = "files of it have been removed"
_LAST_LINES = 20
_READ_BACK = 1 << 16
# Apptainer keeps no digest of an image's source, and no two of its builds give the same file. So the files are summed,
# but for those that it adds or mounts itself.
_NOT_OF_THE_IMAGE = "proc sys dev tmp run var/tmp .singularity.d etc/passwd etc/group etc/resolv.conf"
_CHECKSUM = (
    "command -v find >/dev/null && command -v md5sum >/dev/null && command -v sort >/dev/null || exit 0; cd /; "
    f"echo {environments.SAID}$(find . {' '.join(f'-path ./{path} -prune -o' for path in _NOT_OF_THE_IMAGE.split())} "
    "-type f -exec md5sum {} + 2>/dev/null | LC_ALL=C sort | md5sum)"
)


def main() -> None:
    link = _WorkerLink()
    start: w.BuilderStart = link.listen()
    message, run = start["request"], start["mark"].partition(".")[0]
    try:
        if message["do"] == "provide":
            link.tell(_Builder(link, start, run).provide())
        elif message["do"] == "pack":
            link.tell(_pack(message, Store(message["store"], run)))
        else:
            _clean(link, message, Store(message["store"], run))
    except ConnectionError:
        pass  # the worker has gone
    except (OSError, ValueError) as error:
        link.tell({"op": "software_failed", "request": message["request"], "problem": str(error)})


class _WorkerLink:
    def __init__(self) -> None:
        os.set_inheritable(_CHANNEL, False)
        os.set_blocking(_CHANNEL, True)
        self._lines = open(_CHANNEL, "rb", closefd=False)

    def listen(self) -> Any:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            os._exit(1)
        return json.loads(line)

    def tell(self, report: w.SoftwareReport | w.EngineFound | w.Provided) -> None:
        data = encode(report)
        while data:
            data = data[os.write(_CHANNEL, data) :]

    def ask(self, question: w.SoftwareWant | w.SoftwareVersion) -> w.BuilderAnswer:
        """Raises OSError if the master's answer is to fail."""
        self.tell(question)
        answer: w.BuilderAnswer = self.listen()
        if answer["do"] == "fail":
            raise OSError(answer["detail"])
        return answer


def _pack(message: w.PackSoftware, store: Store) -> w.SoftwarePacked:
    key = message["key"]
    packed: w.SoftwarePacked = {"op": "software_packed", "request": message["request"], "path": "", "size": 0}
    if message["folder"] is not None:
        folder = os.path.realpath(_expanded(message["folder"]))
        logins = logins_in(folder)
        if (files := listing(folder, logins)) in ("", message["unless"]):
            return packed
    else:
        folder, logins, files = store.find(key) or "", set(), ""
        if not folder:
            raise OSError(_PURGED)
        environments.remove_credentials(folder, paths_in(folder))
    path = packed["path"] = message["path"] or store.new_spool()
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            write_bundle(file, folder, {"key": key, "prefix": folder, "listing": files}, logins)
            packed["size"] = file.tell()
        if message["folder"] is None and not is_whole(folder):
            raise OSError(_PURGED)
    except OSError:
        remove(os.path.dirname(path))
        raise
    return packed


def _clean(link: _WorkerLink, message: w.CleanSoftware, store: Store) -> None:
    request = message["request"]
    for folder, name, user in store.clean(message["keep"], message["dry"]):
        unused: w.SoftwareUnused = {
            "op": "software_unused",
            "request": request,
            "store": store.identity(),
            "folder": folder,
            "name": name,
            "user": user,
        }
        link.tell(unused)
    link.tell({"op": "software_cleaned", "request": request})


class _Builder:
    """Makes a task's software ready on this host. For each part that is missing, the master says how to get it.

    Its methods raise OSError with all that the user needs to know.
    """

    def __init__(self, link: _WorkerLink, start: w.BuilderStart, run: str) -> None:
        assert start["definition"]
        self._link = link
        self._wanted, self._attempt_number, self._worker_mark = start["definition"], start["number"], start["mark"]
        self._request = self._wanted["id"]
        self._store = Store(self._wanted["store"], run)
        self._engine: w.EngineInfo | None = None
        self._containers = 0
        self._from_store: list[str] = []
        self._path_needs_quotes = bool(re.search(r"[^\w/.+@,=-]", self._store.folder))

    def provide(self) -> w.Provided:
        software, container = self._wanted["software"], self._wanted["container"]
        # The scheduler has chosen a pod of that image. A pwflow that a task starts there has another name for its host.
        if container and os.environ.get(POD, "") == os.environ.get("PWFLOW_HOST"):
            key = engines.image_key(container["digest"], "kubernetes")
            self._check_version(key, os.environ[POD_IMAGE])
        elif container:
            self._engine = self._find_engine(container)
            self._engine["image"] = self._image(container, self._engine)
        prefix = self._environment(software) if software else ""
        caches = {name: _expanded(path) for name, path in self._wanted["caches"].items()}
        for name, path in caches.items():
            self._cache_folder(name, path)
        no_python = ""
        if software and software["kind"] in environments.FOR_CONDA and not os.path.exists(prefix + "/bin/python3"):
            no_python = f"a Python action cannot run in {software['name']}; add python to that file"
        return {
            "op": "provided",
            "request": self._request,
            "activation": environments.activation(software, prefix) if software else "",
            "unset": environments.search_paths_of(software["kind"], prefix) if software else [],
            "prefix": prefix,
            "folders": [*filter(None, [prefix]), *caches.values()],
            "from_store": self._from_store,
            "no_python": no_python,
            "engine": self._engine,
        }

    def _run(self, what: str, script: str, contained: bool = False, unset: Container[str] = ()) -> list[str]:
        """Runs a script without the variables in `unset`, and returns the lines that it marked as findings."""
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        if contained and self._engine:
            self._containers += 1
            mark = environment[MARK] = f"{os.environ[MARK]}b{os.getpid()}-{self._containers}."
            engine = engines.Engine(self._engine, self._worker_mark)
            names = filter(_is_for_installers, os.environ)
            script = engine.script(script, mark, names, mounts_for([self._store.folder]))
        argv = ["bash", "-e", "-o", "pipefail", "-c", self._wanted["setup"] + script]
        with tempfile.TemporaryFile() as log:
            status = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _READ_BACK))
            lines = _REDRAWING.sub("", os.fsdecode(log.read())).splitlines()
        if status:
            lines = [environments.without_credentials(line) for line in lines if line.strip()]
            said = [line[-300:] for line in lines if not line.startswith(environments.SAID)]
            raise OSError("\n".join([f"cannot {what} (exit status {status})", *said[-_LAST_LINES:]]))
        return [line.partition(environments.SAID)[2] for line in lines if environments.SAID in line]

    def _find_engine(self, container: w.ContainerImage) -> w.EngineInfo:
        names = [container["engine"]] if container["engine"] else engines.engines_for(container["image"])
        script = f'for name in {" ".join(names)}; do echo "{environments.SAID}$(type -P $name || true)"; done'
        programs = zip(names, self._run("look for a container engine", script))
        name, program = next((pair for pair in programs if pair[1]), ("", ""))
        if not program:
            raise OSError(f"the image {container['image']} needs {' or '.join(names)}, and none is on this host's PATH")

        def info(field: str) -> str:
            asked = f"{shlex.quote(program)} info --format '{environments.SAID}{{{{{field}}}}}'"
            return "".join(self._run(f"reach {name.capitalize()}", asked))

        # Rootless Podman drops the user's other groups, unless it is told not to and its runtime is crun.
        would_drop_groups = name == "podman" and os.getuid() != 0 and not set(os.getgroups()) <= {os.getgid()}
        engine: w.EngineInfo = {
            "name": name,
            "program": program,
            "image": "",
            "args": list(container["args"].get(name.replace("singularity", "apptainer"), ())),
            "is_rootless": "rootless" in info(".SecurityOptions") if name == "docker" else os.getuid() != 0,
            "keeps_groups": would_drop_groups and "crun" in info(".Host.OCIRuntime.Name"),
        }
        if name in APPTAINERS:
            self._check_new_enough(program)
        else:
            self._link.tell({"op": "engine", "request": self._request, "engine": engine})
        return engine

    def _check_new_enough(self, program: str) -> None:
        """Without --no-eval, a shell in the container would expand the values of the task's variables."""
        script = f"{shlex.quote(program)} exec --help 2>&1 | sed 's/.*--no-eval/{environments.SAID}/'"
        if not self._run(f"start {program}", script):
            raise OSError(f"{program} is too old; it takes Apptainer 1.1 or SingularityCE 3.10, or later")

    def _image(self, container: w.ContainerImage, engine: w.EngineInfo) -> str:
        """Fetches the image, so that each task need not, and returns its path or id."""
        image, program = container["image"], shlex.quote(engine["program"])
        file = engines.file_of(image)
        path, key = os.path.abspath(file or ""), engines.image_key(container["digest"], engine["name"])
        is_known_by_name = container["digest"] == engines.name_digest(image)

        def check_file() -> None:
            if file and not os.path.exists(path):
                advice = f"; staged storage brings it only with needs={file!r}" * (not os.path.isabs(file))
                raise OSError(f"the image {image} is not on this host{advice}")
            if not is_known_by_name and engines.image_digest(image) != container["digest"]:
                raise OSError(f"the image {image} on this host is not the one that the master had when this run began")

        if engines.is_image_file(image):
            check_file()
            if is_known_by_name:  # the master has no copy of the file to identify it by
                self._check_version(key, _sizes(path) if os.path.isdir(path) else engines.image_digest(image))
            return path
        source, what = shlex.quote(engines.source_for(engine["name"], image)), f"get the image {image}"
        if engine["name"] not in APPTAINERS:
            check_file()
            look = f"{program} image inspect --format"
            pull = f"{program} pull --quiet {shlex.quote(engines.in_full(image))}"
            # Docker prints a blank line for an image that it lacks.
            script = f"id=$({look} '{{{{.Id}}}}' {source} 2>/dev/null) || id=$({pull} | tail -n 1)\n"
            script += f"{look} '{environments.SAID}{{{{.Id}}}} {engines.CONTENT_FORMAT}' \"$id\""
            image_id, _, content = self._run(what, script)[-1].partition(" ")
            self._check_version(key, digest(content))
            return image_id

        def build(prefix: str) -> None:
            check_file()
            os.mkdir(prefix)
            self._run(what, f"{program} build {shlex.quote(prefix + '/image.sif')} {source}")
            self._checksum(what, program, prefix)

        prefix = self._obtain(key, image, build)
        self._check_version(key, self._checksum(what, program, prefix))
        return prefix + "/image.sif"

    def _checksum(self, what: str, apptainer: str, prefix: str) -> str:
        """Sums the files in an image that Apptainer has built. That takes long, so the sum is kept beside the image."""
        with suppress(FileNotFoundError), open(prefix + _CHECKSUM_FILE) as file:
            if checksum := file.read():
                return checksum
        image = prefix + "/image.sif"
        words = ["--silent", "exec", "--containall", "--no-mount=home,cwd,hostfs,bind-paths", "--pwd=/", image]
        script = "unset {APPTAINER,SINGULARITY}_{BIND,BINDPATH,MOUNT,OVERLAY,OVERLAYIMAGE,NV,ROCM}\n"
        script += f"{apptainer} {shlex.join([*words, '/bin/sh', '-c', _CHECKSUM])} || true"
        checksum = "".join(self._run(what, script)) or engines.image_digest(image)
        with suppress(OSError), open(prefix + _CHECKSUM_FILE, "w") as file:  # the store may be another user's
            file.write(checksum)
        return checksum

    def _check_version(self, key: str, version: str) -> str:
        """Returns the versions of packages that the master wants in place of these, if it does."""
        answer = self._link.ask({"op": "software_version", "request": self._request, "key": key, "version": version})
        return answer["detail"]

    def _environment(self, software: w.SoftwareFiles) -> str:
        kind, name = software["kind"], software["name"]
        if kind in environments.EXISTING:
            return _existing(software)
        if ":" in self._store.folder:  # tasks would run the host's own programs without a word
            raise OSError(f"{name} cannot be put on PATH, since {self._store.folder} has a colon; set software_dir")
        contained = kind not in environments.FOR_CONDA  # conda brings all that it needs, and few images have it
        run = partial(self._run, f"build {name}", contained=contained, unset=environments.SEARCH_PATHS)
        platform = run(environments.probe_script(kind))
        platform_parts = [*platform, self._wanted["setup"] * (kind == "script")]
        container = self._wanted["container"] if contained else None
        platform_parts.append(container["digest"] + container["revision"] if container else "")
        if self._path_needs_quotes:
            platform_parts.append(self._store.folder)  # `relocate` would not find the path where it is quoted
        key = f"{software['digest']}-{digest(ascii(platform_parts))[:8]}"
        earlier = software["versions"].get(key) or next(iter(software["versions"].values()), None)

        def install(prefix: str, pins: str) -> None:
            folder = _copy_files(software, scratch_of(prefix))
            if pins:
                environments.write_pins(software, folder, pins)
            try:
                run(environments.build_script(software, folder, prefix, platform[-1], bool(pins)))
            except OSError as error:
                said = str(error).replace(prefix, "$PWFLOW_SOFTWARE").replace(scratch_of(prefix), "")
                raise OSError(said + _ADVICE * self._path_needs_quotes) from None
            finally:
                remove(scratch_of(prefix))
            environments.remove_credentials(prefix, paths_in(prefix))

        def build(prefix: str) -> None:
            if earlier and earlier["now"] and kind in environments.TAKES_PINS:
                with suppress(OSError):  # those releases may be gone, or not be made for this Python
                    return install(prefix, earlier["now"])
                remove(prefix)
            install(prefix, "")

        prefix = self._obtain(key, name, build)
        found = environments.packages(prefix, paths_in(prefix))
        if wanted := environments.versions_in(self._check_version(key, found)):
            # Other results have other versions. Other projects may be using this build, so the next gets its own key.
            pins = " ".join(f"{each}=={wanted[each]}" for each in environments.versions_in(found) if each in wanted)
            pinned_key = f"{software['digest']}-{digest(ascii([platform_parts, pins]))[:8]}"
            with suppress(OSError):  # the master then says what differs
                prefix = self._obtain(pinned_key, name, partial(install, pins=pins))
            self._check_version(key, environments.packages(prefix, paths_in(prefix)))
        return environments.root_of(kind, prefix)

    def _obtain(self, key: str, name: str, build: Callable[[str], object]) -> str:
        """Builds or restores an environment or image unless the store has it, and returns its folder there."""
        store = self._store

        def make(bundle: Bundle | None) -> None:
            prefix = store.begin(key, name, len(os.fsencode(bundle.about["prefix"])) if bundle else None)
            try:
                if bundle:
                    bundle.unpack(prefix)
                    relocate(prefix, bundle.about["prefix"])
                else:
                    build(prefix)
                store.finish(prefix)
            except (OSError, ValueError):
                store.discard(prefix)
                raise

        prefix = self._negotiate(key, partial(store.find, key), make, self._wanted["file_wait"])
        store.note_use(key)
        self._from_store.append(prefix)
        return prefix

    def _cache_folder(self, name: str, path: str) -> None:
        """Restores a cache folder that is missing or empty."""
        is_new = False

        def make(bundle: Bundle | None) -> None:
            nonlocal is_new
            is_new = True
            draft = os.path.join(os.path.dirname(os.path.realpath(path)), f".pwflow-{os.urandom(6).hex()}")
            try:
                if bundle:
                    bundle.unpack(draft)
                    os.rename(draft, os.path.realpath(path))
            except OSError:
                if not os.listdir(path):  # else another host was quicker
                    raise
            finally:
                remove(draft)

        os.makedirs(path, exist_ok=True)
        self._negotiate(FOLDER_KEY + name, lambda: path if is_new or os.listdir(path) else None, make, 0)

    def _negotiate(
        self, key: str, find: Callable[[], str | None], make: Callable[[Bundle | None], object], patience: float
    ) -> str:
        """Does what the master says until `find` succeeds. `make` unpacks a bundle, or builds if it is given none."""
        request, store = self._request, self._store.identity()
        while (found := find()) is None:
            spool = self._store.new_spool()
            want: w.SoftwareWant = {
                "op": "software_want",
                "request": request,
                "key": key,
                "store": store,
                "number": self._attempt_number,
                "spool": spool,
            }
            try:
                answer = self._link.ask(want)
                if answer["do"] == "look":  # a host that seems to share the store has it
                    deadline = time.monotonic() + patience
                    while not find() and time.monotonic() < deadline:
                        time.sleep(0.1)
                    store = store if find() else os.urandom(8).hex()
                elif answer["do"] == "build":
                    make(None)
                else:
                    self._restore(key, answer["detail"], make)
            finally:
                remove(os.path.dirname(spool))
        self._link.tell({"op": "software_have", "request": request, "key": key, "store": store})
        return found

    def _restore(self, key: str, path: str, make: Callable[[Bundle], object]) -> None:
        try:
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                raise ValueError("it is not a bundle")
            with open(path, "rb") as file:
                bundle = Bundle(file)
                if bundle.about["key"] != key:
                    raise ValueError("it is of something else")
                make(bundle)
        except ValueError as error:
            self._link.tell({"op": "software_damaged", "request": self._request, "problem": str(error)})


def _expanded(path: str) -> str:
    return os.path.abspath(os.path.expandvars(os.path.expanduser(path)))


def _existing(software: w.SoftwareFiles) -> str:
    """Returns the folder of an environment that the user has built, if it is here as the master has it."""
    name = software["name"]
    prefix, [(listed, _)] = os.path.abspath(os.path.expanduser(name)), software["files"].values()
    if ":" in prefix:
        raise OSError(f"{name} cannot be put on PATH, since {prefix} has a colon")
    refresh_name(prefix)
    if not os.path.isdir(prefix):
        raise OSError(f"the environment {name} is not on this host; put it on a shared disk, or name a file to build")
    if environments.contents(software["kind"], prefix).encode() != a2b_base64(listed):
        raise OSError(f"the environment {name} on this host is not the one that the master had when this run began")
    if software["kind"] == "existing venv" and not os.path.exists(prefix + "/bin/python"):  # PATH would give another
        raise OSError(f"the Python that {name} was made with is not on this host")
    return prefix


def _sizes(folder: str) -> str:
    """Returns a digest of an unpacked image that is the same for its copies."""
    paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return digest(ascii([(path[len(folder) :], os.lstat(path).st_size) for path in paths]))


def _copy_files(software: w.SoftwareFiles, top: str) -> str:
    """Lays out the files as the master read them, whatever they have become since. Returns where the build starts."""
    for name, (data, is_executable) in software["files"].items():
        os.makedirs(os.path.dirname(top + name), exist_ok=True)
        with open(os.open(top + name, os.O_WRONLY | os.O_CREAT, 0o777 if is_executable else 0o666), "wb") as file:
            file.write(a2b_base64(data))
    for name, path in software["links"].items():
        if not os.path.lexists(top + name):
            os.makedirs(os.path.dirname(top + name), exist_ok=True)
            os.symlink(os.path.abspath(path), top + name)
    os.makedirs(top + software["start"], exist_ok=True)
    return top + software["start"]
