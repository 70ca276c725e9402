"""The first code to run on a host: it makes `pwflow.remote` importable, then starts the role it is given.

It runs as a script on the master's machine, and as text sent over the connection elsewhere. It has no annotations
that an old Python would trip over, so that such a Python can still say what is wrong.
"""

import os
import sys

_ON_HOSTS = {"sh": "shell", "glob": "finding", "match": "finding", "TaskView": "view", "expand": "patterns"}
_ROLES = {
    "worker": "worker.main",
    "gateway": "wire.branch",
    "runner": "python.runner",
    "builder": "software.builder",
}
_ON_MASTER = ("Workflow", "file", "rule", "task", "later", "optional", "param", "include", "namespace")


class _SentModules:
    """An import hook for the modules in a payload, whose form `payload.py` describes."""

    def __init__(self, payload: bytes) -> None:
        import marshal
        import zlib

        self._payload = payload
        self._sources = {}  # type: dict[str, str]
        kind, _, packed = payload[int.from_bytes(payload[:4], "big") :].partition(b"\n")
        magic = getattr(sys.modules.get("_frozen_importlib_external"), "MAGIC_NUMBER", b"")  # importlib.util is slow
        is_ours = kind.decode().split() == [sys.implementation.cache_tag, magic.hex()]
        self._code = marshal.loads(zlib.decompress(packed)) if is_ours else {}

    def _path_of(self, name: str) -> "str | None":
        paths = [name.replace(".", "/") + ending for ending in (".py", "/__init__.py")]
        if not (self._sources or any(path in self._code for path in paths)):
            import zlib

            boot = zlib.decompressobj()
            boot.decompress(self._payload[4:])
            words = zlib.decompress(boot.unused_data).decode().split("\0")
            self._sources = dict(zip(words[::2], words[1::2]))
        return next((path for path in paths if path in self._code or path in self._sources), None)

    def find_spec(self, name: str, *_: object) -> object:
        path = name.startswith("pwflow.") and self._path_of(name)
        if not path:
            return None
        spec_class = type(sys.__spec__)  # ModuleSpec, without the import
        return spec_class(name, self, loader_state=path, is_package=path.endswith("/__init__.py"))  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        names = vars(module)
        path = names["__spec__"].loader_state
        exec(self._code.get(path) or compile(self._sources[path], "<" + path + ">", "exec"), names)


def _public_name(name: str) -> object:
    """What `from pwflow import name` gives to a project's module that is imported on a host."""
    if name in _ON_HOSTS:
        return getattr(_load(_ON_HOSTS[name]), name)
    if name not in _ON_MASTER:
        raise AttributeError(name)

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("pwflow." + name + " works only on the master, not in a Python action or what it imports")

    return refuse


def _load(name: str) -> object:
    return __import__("pwflow.remote." + name, fromlist=["*"])


def _start(payload: "bytes | None") -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("pwflow needs Python 3.8 or later, and " + sys.executable + " is " + sys.version.split()[0])
    package = type(sys)("pwflow")
    vars(package).update(__path__=[], __getattr__=_public_name, _payload=payload)
    sys.modules["pwflow"] = package
    if payload is None:
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
        package.__path__.append(os.path.dirname(os.path.dirname(folder)))
    else:
        sys.meta_path.insert(0, _SentModules(payload))  # type: ignore[arg-type]
    role = sys.argv[1].split("-")[1]
    # A user's `json.py` on PYTHONPATH must not replace Python's for our own modules. Only a runner needs those folders.
    users = {os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":")}
    path, sys.path[:] = sys.path[:], sorted(sys.path, key=users.__contains__)
    main = vars(_load(_ROLES[role]))["main"]
    if role == "runner":
        sys.path[:] = path
    sys.dont_write_bytecode = True  # a Python that is run later could take it for that of an edited module
    main()


if __name__ == "__main__":
    _start(globals().get("PAYLOAD"))
