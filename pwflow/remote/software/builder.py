"""The process that does one errand for a worker: `provide` an outfit, `pack` a bundle, or `clean` the store.

It ends by saying `done` or `failed`. `software/builds.py` has the other side of its talk.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from binascii import a2b_base64, b2a_base64
from contextlib import suppress
from functools import partial

from pwflow.remote.files.aside import remove
from pwflow.remote.files.stamps import digest
from pwflow.remote.machine import APPTAINERS
from pwflow.remote.processes import MARK
from pwflow.remote.software import engines, environments
from pwflow.remote.software import store as bundle
from pwflow.remote.software.containers import mounts_for
from pwflow.remote.software.environments import remove_credentials
from pwflow.remote.software.store import Bundle, Store, is_whole, paths_in, relocate, scratch_of
from pwflow.remote.wire.protocol import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator

    from pwflow.remote.software.store import Store
    from pwflow.remote.wire.protocol import Message


# A builder's talk with the master, over the socket on descriptor 3. Here it is fine to block.


_CHANNEL = 3
WINDOW = 4
"""Pieces on their way. More would hold up the heartbeats on a slow link."""


class BuildRequest:
    def __init__(self) -> None:
        os.set_inheritable(_CHANNEL, False)
        os.set_blocking(_CHANNEL, True)
        self._lines = open(_CHANNEL, "rb", closefd=False)
        self._unanswered = 0
        self.request = self._listen()

    def _listen(self) -> Message:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            os._exit(1)
        message: Message = json.loads(line)
        return message

    def say(self, what: str, text: str = "", key: str = "", store: str = "") -> None:
        data = encode(
            {
                "op": "software",
                "build_request": self.request["build_request"],
                "say": what,
                "text": text,
                "key": key,
                "store": store,
            }
        )
        while data:
            data = data[os.write(_CHANNEL, data) :]

    def ask(self, what: str, text: str, key: str, store: str) -> Message:
        self._catch_up(0)
        self.say(what, text, key, store)
        return self._listen()

    def _catch_up(self, most: int) -> None:
        while self._unanswered > most:
            self._unanswered -= 1
            self._listen()

    def download(self) -> Iterator[bytes]:
        receipt = ""
        while True:
            while self._unanswered < WINDOW:
                self._unanswered += 1
                self.say("more", receipt)
            self._unanswered -= 1
            message = self._listen()
            piece, receipt = a2b_base64(message["data"]), message["receipt"]
            if not piece:
                return
            yield piece

    def upload(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._catch_up(WINDOW - 1)
            self._unanswered += 1
            self.say("piece", b2a_base64(piece, newline=False).decode("ascii"))
        self._catch_up(0)


# Makes an outfit ready on this host. For each part that is missing, the master says how it is to be had.


FOLDER_KEY = "folder-"
_is_for_installers = re.compile(r"(PIP|UV)_.*(INDEX|TRUSTED|FIND_LINKS).*|(?i:(https?|no)_proxy)").fullmatch
_ADVICE = "\nSome installers fail in a path with spaces or quotes; software_dir chooses another."
_REDRAWING = re.compile(r"(?m)^.*\r(?!\r*$)|\x1b\[[0-9;?]*[A-Za-z]")
"""Progress bars would crowd out the last lines."""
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


def cache_folder(path: str) -> str:
    return os.path.abspath(os.path.expandvars(os.path.expanduser(path)))


class Provision:
    """Its methods raise OSError with all that the user needs to know."""

    def __init__(self, build_request: BuildRequest, store: Store) -> None:
        self._build_request = build_request
        self._software_env: Message = build_request.request["software_env"]
        self._store = store
        self._engine: Message | None = None
        self._containers = 0
        self._from_store: list[str] = []
        self._is_awkward = bool(re.search(r"[^\w/.+@,=-]", store.folder))

    def provide(self) -> Message:
        """Returns what `outfitter.Gear` is made from."""
        software, container = self._software_env["software"], self._software_env["container"]
        found: Message = {"activation": "", "prefix": "", "folders": [], "no_python": "", "rivals": []}
        if container:
            self._engine = self._find_engine(container)
            self._engine["image"] = self._image(container, self._engine)
        if software:
            prefix = self._environment(software)
            found.update(activation=environments.activation(software, prefix), prefix=prefix, folders=[prefix])
            found["rivals"] = environments.rival_variables(software["kind"], prefix)
            if software["kind"] in environments.FOR_CONDA and not os.path.exists(prefix + "/bin/python3"):
                found["no_python"] = f"a Python action cannot run in {software['name']}; add python to that file"
        for name, path in self._software_env["caches"].items():
            found["folders"].append(cache_folder(path))
            self._cache(name, cache_folder(path))
        return {**found, "engine": self._engine, "from_store": self._from_store}

    def _run(self, what: str, script: str, contained: bool = False, unset: Container[str] = ()) -> list[str]:
        """Returns what a probe has found. It does not inherit the variables in `unset`."""
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        if contained and self._engine:
            self._containers += 1
            mark = environment[MARK] = f"{os.environ[MARK]}b{os.getpid()}-{self._containers}."
            engine = engines.Engine(self._engine, self._build_request.request["mark"])
            names = filter(_is_for_installers, os.environ)
            script = engine.script(script, mark, names, mounts_for([self._store.folder]))
        argv = ["bash", "-e", "-o", "pipefail", "-c", self._software_env["setup"] + script]
        with tempfile.TemporaryFile() as log:
            status = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _READ_BACK))
            lines = _REDRAWING.sub("", os.fsdecode(log.read())).splitlines()
        if status:
            lines = [environments.without_credentials(line) for line in lines if line.strip()]
            said = [line[-300:] for line in lines if not line.startswith(environments.SAID)]
            raise OSError("\n".join([f"cannot {what} (exit status {status})", *said[-_LAST_LINES:]]))
        return [line.partition(environments.SAID)[2] for line in lines if environments.SAID in line]

    def _find_engine(self, container: Message) -> Message:
        names = [container["engine"]] if container["engine"] else engines.engines_for(container["image"])
        script = f'for name in {" ".join(names)}; do echo "{environments.SAID}$(type -P $name || true)"; done'
        for name, program in zip(names, self._run("look for a container engine", script)):
            if program:
                args = container["args"].get(name.replace("singularity", "apptainer"), [])
                engine: Message = {"name": name, "program": program, "args": args, "is_rootless": os.getuid() != 0}
                engine["keeps_groups"] = name == "podman" and self._can_keep_groups(program)
                if name == "docker":
                    asked = f"{shlex.quote(program)} info --format '{environments.SAID}{{{{.SecurityOptions}}}}'"
                    engine["is_rootless"] = "rootless" in "".join(self._run("reach Docker", asked))
                if name in APPTAINERS:
                    self._check_age(program)
                else:
                    self._build_request.say("engine", json.dumps(engine))
                return engine
        raise OSError(f"the image {container['image']} needs {' or '.join(names)}, and none is on this host's PATH")

    def _can_keep_groups(self, podman: str) -> bool:
        """Rootless Podman drops the user's other groups, unless it is told not to and its runtime is crun."""
        if os.getuid() == 0 or set(os.getgroups()) <= {os.getgid()}:
            return False
        asked = f"{shlex.quote(podman)} info --format '{environments.SAID}{{{{.Host.OCIRuntime.Name}}}}'"
        return "crun" in "".join(self._run("reach Podman", asked))

    def _check_age(self, program: str) -> None:
        """Without --no-eval, a shell in the container would expand the values of the task's variables."""
        script = f"{shlex.quote(program)} exec --help 2>&1 | sed 's/.*--no-eval/{environments.SAID}/'"
        if not self._run(f"start {program}", script):
            raise OSError(f"{program} is too old; it takes Apptainer 1.1 or SingularityCE 3.10, or later")

    def _image(self, container: Message, engine: Message) -> str:
        """Fetched once, rather than by each task."""
        image, program = str(container["image"]), shlex.quote(engine["program"])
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
            if is_known_by_name:  # the master has no such file to tell it by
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
            self._chemd5sum(what, program, prefix)

        prefix = self._obtain(key, image, build)
        self._check_version(key, self._chemd5sum(what, program, prefix))
        return prefix + "/image.sif"

    def _chemd5sum(self, what: str, apptainer: str, prefix: str) -> str:
        """Of the files in an image that Apptainer has built. It is kept beside the image, since it takes long."""
        with suppress(FileNotFoundError), open(prefix + "/chemd5sum") as file:
            if chemd5sum := file.read():
                return chemd5sum
        image = prefix + "/image.sif"
        words = ["--silent", "exec", "--containall", "--no-mount=home,cwd,hostfs,bind-paths", "--pwd=/", image]
        script = "unset {APPTAINER,SINGULARITY}_{BIND,BINDPATH,MOUNT,OVERLAY,OVERLAYIMAGE,NV,ROCM}\n"
        script += f"{apptainer} {shlex.join([*words, '/bin/sh', '-c', _CHECKSUM])} || true"
        chemd5sum = "".join(self._run(what, script)) or engines.image_digest(image)
        with suppress(OSError), open(prefix + "/chemd5sum", "w") as file:  # the store may be another user's
            file.write(chemd5sum)
        return chemd5sum

    def _check_version(self, key: str, version: str) -> None:
        answer = self._build_request.ask("version", version, key, "")
        if answer["do"] == "fail":
            raise OSError(answer["problem"])

    def _environment(self, software: Message) -> str:
        kind, name = software["kind"], software["name"]
        if ":" in self._store.folder:  # tasks would run the host's own programs without a word
            raise OSError(f"{name} cannot be put on PATH, since {self._store.folder} has a colon; set software_dir")
        contained = kind not in environments.FOR_CONDA  # that brings all that it needs, and images seldom have conda
        run = partial(self._run, f"build {name}", contained=contained, unset=environments.SEARCH_PATHS)
        platform = run(environments.probe_script(kind))
        traits = [*platform, self._software_env["setup"] * (kind == "script")]
        container = self._software_env["container"] if contained else None
        traits.append(container["digest"] + container["revision"] if container else "")
        if self._is_awkward:
            traits.append(self._store.folder)  # scripts hold it quoted, where `relocate` would not find it
        key = f"{software['digest']}-{digest(ascii(traits))[:8]}"
        earlier = software["versions"].get(key) or next(iter(software["versions"].values()), None)

        def install(prefix: str, pins: str) -> None:
            folder = _copy_files(software, scratch_of(prefix))
            if pins:
                environments.write_pins(software, folder, pins)
            try:
                run(environments.build_script(software, folder, prefix, platform[-1], bool(pins)))
            except OSError as error:
                said = str(error).replace(prefix, "$PWFLOW_SOFTWARE").replace(scratch_of(prefix), "")
                raise OSError(said + _ADVICE * self._is_awkward) from None
            finally:
                remove(scratch_of(prefix))
            environments.remove_credentials(prefix, paths_in(prefix))

        def build(prefix: str) -> None:
            if earlier and earlier["now"] and kind in ("requirements", "conda"):
                with suppress(OSError):  # those releases may be gone, or not be made for this Python
                    return install(prefix, earlier["now"])
                remove(prefix)
            install(prefix, "")

        prefix = self._obtain(key, name, build)
        self._check_version(key, environments.packages(prefix, paths_in(prefix)))
        return prefix

    def _obtain(self, key: str, name: str, build: Callable[[str], object]) -> str:
        """Returns its folder in the store."""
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

        prefix = self._negotiate(key, partial(store.find, key), make, self._software_env["file_wait"])
        store.note_use(key)
        self._from_store.append(prefix)
        return prefix

    def _cache(self, name: str, path: str) -> None:
        """A folder that holds anything is left as it is."""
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
                if not find(False):  # else another host was quicker
                    raise
            finally:
                remove(draft)

        def find(may_be_empty: bool = True) -> str | None:
            return path if (is_new and may_be_empty) or os.listdir(path) else None

        os.makedirs(path, exist_ok=True)
        self._negotiate(FOLDER_KEY + name, find, make, 0)

    def _negotiate(
        self, key: str, find: Callable[[], str | None], make: Callable[[Bundle | None], object], patience: float
    ) -> str:
        build_request, store = self._build_request, self._store.identity()
        while (found := find()) is None:
            answer = build_request.ask("want", str(build_request.request["try"]), key, store)
            if answer["do"] == "fail":
                raise OSError(answer["problem"])
            if answer["do"] == "look":  # a host that seems to share the store has it
                deadline = time.monotonic() + patience
                while not find() and time.monotonic() < deadline:
                    time.sleep(0.1)
                store = store if find() else os.urandom(8).hex()
            elif answer["do"] == "build":
                make(None)
            else:
                try:
                    bundle = Bundle(build_request.download())
                    if bundle.about["key"] != key:
                        raise ValueError("it is of something else")
                    make(bundle)
                except ValueError as error:
                    build_request.say("damaged", str(error), key, store)
        build_request.say("have", "", key, store)
        return found


def _sizes(folder: str) -> str:
    """A digest of an unpacked image that its copies share."""
    paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return digest(ascii([(path[len(folder) :], os.lstat(path).st_size) for path in paths]))


def _copy_files(software: Message, top: str) -> str:
    """The build reads what the master has read, not what the files have become since. Returns where it starts."""
    for name, (data, is_executable) in software["files"].items():
        os.makedirs(os.path.dirname(top + name), exist_ok=True)
        with open(os.open(top + name, os.O_WRONLY | os.O_CREAT, 0o777 if is_executable else 0o666), "wb") as file:
            file.write(a2b_base64(data))
    for name, path in software["links"].items():
        if not os.path.lexists(top + name):
            os.makedirs(os.path.dirname(top + name), exist_ok=True)
            os.symlink(os.path.abspath(path), top + name)
    os.makedirs(top + software["start"], exist_ok=True)
    return str(top + software["start"])


def main() -> None:
    build_request = BuildRequest()
    request = build_request.request
    try:
        store = Store(request.get("software_env", request)["store"], request["mark"].partition(".")[0])
        if request["do"] == "provide":
            build_request.say("done", json.dumps(Provision(build_request, store).provide()))
        elif request["do"] == "pack":
            build_request.say("done", _pack(build_request, store))
        else:
            for found in store.clean(request["keep"], request["dry"]):
                build_request.say("unused", json.dumps(found), store=store.identity())
            build_request.say("done")
    except ConnectionError:
        pass  # the worker has gone
    except (OSError, ValueError) as error:
        build_request.say("failed", str(error))


def _pack(build_request: BuildRequest, store: Store) -> str:
    key = build_request.request["key"]
    if key.startswith(FOLDER_KEY):
        folder = os.path.realpath(cache_folder(build_request.request["path"]))
        logins = bundle.logins_in(folder)
        listing = bundle.listing(folder, logins)
        if listing in ("", build_request.request["unless"]):
            return "unchanged"
        build_request.upload(bundle.pieces_of(folder, {"key": key, "prefix": folder, "listing": listing}, logins))
        return ""
    prefix = store.find(key)
    if prefix:
        remove_credentials(prefix, paths_in(prefix))
        build_request.upload(bundle.pieces_of(prefix, {"key": key, "prefix": prefix, "listing": ""}))
    if not (prefix and is_whole(prefix)):
        raise OSError("files of it have been removed")
    return ""
