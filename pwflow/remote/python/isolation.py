"""Keeps a project's own `queue.py` or `json.py` away from pwflow, the standard library and other libraries.

The project's folder comes first on `sys.path`, so such a file would take the place of Python's module for everyone.
Here only the user's code gets it. The two modules then share one name, and take turns in `sys.modules`.
"""

from __future__ import annotations

import builtins
import gc
import os
import sys
from _weakrefset import WeakSet
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import CodeType, FrameType, ModuleType
    from typing import Any


# Keeps Python from running the cached bytecode of a user's module that has been edited since.
#
# Python compares only the size of a source and the second of its mtime, and an edit can keep both. No edit keeps the
# ctime, so a cache is trusted here only if it was written well after that.


_MARGIN = 2 * 10**9  # an edit may come between Python's reading of a source and its writing of the cache
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")

compiled: dict[str, tuple[bytes, CodeType]] = {}
"""The source and code of each module that was compiled, by its path."""


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    return file.startswith(STANDARD_LIBRARY) or _LIBRARY_FOLDERS[0] in file or _LIBRARY_FOLDERS[1] in file


def remove_outdated(sources: Iterable[str]) -> bool:
    """For other Pythons, of any version, that are about to import these files. False if a cache had to stay."""
    all_gone = True
    listings: dict[str, list[str]] = {}
    for source in sources:
        folder, name = os.path.split(os.path.abspath(source))
        if not name.endswith(".py"):
            continue
        prefix = os.environ.get("PYTHONPYCACHEPREFIX")
        for caches in (os.path.join(folder, "__pycache__"), *([prefix + folder] if prefix else ())):
            if caches not in listings:
                try:
                    listings[caches] = os.listdir(caches)
                except OSError:
                    listings[caches] = []
            for each in listings[caches]:
                cache = os.path.join(caches, each)
                if each.startswith(name[:-2]) and each.endswith(".pyc") and not _is_current(cache, source):
                    try:
                        os.unlink(cache)
                    except OSError:
                        all_gone = all_gone and not os.path.exists(cache)
    return all_gone


def distrust_caches() -> None:
    """For this process. The loader itself is changed, so that modules loaded by their path are covered too."""
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]


def compile_source(path: str) -> CodeType:
    """Compiles a file, unless this process or the one that it was forked from has compiled the same text."""
    with open(path, "rb") as file:
        source = file.read()
    known = compiled.get(path)
    if not known or known[0] != source:
        known = compiled[path] = source, compile(source, path, "exec", dont_inherit=True)
    return known[1]


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = os.fspath(loader.path)
    if not is_installed(path) and not (name or "").startswith("pwflow."):
        cache = sys.modules["_frozen_importlib_external"].cache_from_source(path)  # importlib.util is slow to import
        if not _is_current(cache, path):
            return compile_source(path)
    return super(SourceFileLoader, loader).get_code(name)


def _is_current(cache: str, source: str) -> bool:
    try:
        return os.stat(cache).st_mtime_ns > max(os.stat(source).st_ctime_ns, os.lstat(source).st_ctime_ns) + _MARGIN
    except OSError:
        return False


_plain_import = builtins.__import__
_waiting: dict[str, dict[str, ModuleType]] = {}
"""For each shared name, the module that is out of `sys.modules` at present, with its submodules."""
reserved: set[str] = set()
"""What the master had imported before any of the user's code ran. The user gets the same, as with `os` in Python."""


def protect(names: Iterable[str] | None = None) -> None:
    """`names` are the master's `reserved`, on a host."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        loaded = [name for name in sys.modules if "." not in name and not _is_users_module(sys.modules[name])]
        reserved.update(loaded if names is None else names)
        for name in loaded:
            if name not in reserved and getattr(sys.modules[name], "__file__", None) and _is_shadowed(name):
                _share(name)


def import_as_user(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if top in _waiting and top in sys.modules and not _is_users_module(sys.modules[top]):
        _swap(top)
    return import_module(name)


def is_users(namespace: Any) -> bool:
    """Whether these are the globals of the user's code."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name in ("__workflow__", "__main__"):
        return True
    return isinstance(file, str) and not is_installed(file) and name.partition(".")[0] != "pwflow"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, _: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        importer = frame.f_globals if frame else {}
        if frame and frame.f_code is _import.__code__:
            importer = frame.f_locals["globals"] or {}
        is_for_user = is_users(importer) or (frame is not None and frame.f_code is import_as_user.__code__)
        # A user may well put another version of a library first, for other libraries too, but not for pwflow.
        is_ours = not is_for_user and str(importer.get("__name__")).startswith("pwflow.")
        folders = [folder for folder in map(str, sys.path) if _is_standard(folder, or_installed=is_ours)]
        spec = PathFinder.find_spec(name, folders)
        if not spec or not spec.origin or not _is_shadowed(name):
            return None
        if name not in reserved:
            _share(name)
        return None if is_for_user and name not in reserved else spec


def _is_standard(folder: str, or_installed: bool) -> bool:
    folder = os.path.join(folder, "")
    return is_installed(folder) if or_installed else folder.startswith(STANDARD_LIBRARY) and "-packages/" not in folder


def _is_shadowed(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    return bool(spec and spec.origin and not is_installed(spec.origin))


def _is_users_module(module: object) -> bool:
    return is_users(getattr(module, "__dict__", {}))


def _share(name: str) -> None:
    _waiting.setdefault(name, {})
    builtins.__import__ = _import


def _swap(top: str) -> None:
    leaving = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}
    sys.modules.update(_waiting[top])
    _waiting[top] = leaving


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    importer = globals or {}
    top = str(importer.get("__package__") if level else name).partition(".")[0]
    if top not in _waiting or top not in sys.modules or is_users(importer) == _is_users_module(sys.modules[top]):
        return _plain_import(name, globals, locals, fromlist, level)
    _swap(top)
    try:
        return _plain_import(name, globals, locals, fromlist, level)
    finally:
        if not is_users(importer):  # pickle looks for the user's classes in `sys.modules`
            _swap(top)


# Tells generators of random numbers that nobody seeded from those with a seed, so that no two tasks share a stream.
#
# A generator's state does not show which it is, so `watch` has to come before it is made.


_unseeded: WeakSet[Any] = WeakSet()
_entropy: set[int] = set()
"""What numpy may have drawn from the system in place of a seed."""
_ENTROPY_BYTES = 16


def watch() -> None:
    """The module `random` is slow to import, so it is watched only once someone else has imported it."""
    if "random" in sys.modules:
        _watch_module(sys.modules["random"])
    elif _FinderRandomness not in sys.meta_path:
        sys.meta_path.insert(0, _FinderRandomness)


class _FinderRandomness:
    @staticmethod
    def find_spec(name: str, *_: object) -> Any:
        if name != "random":
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class Loader(SourceFileLoader):
            def exec_module(self, module: Any) -> None:
                super().exec_module(module)
                _watch_module(module)

        spec = PathFinder.find_spec(name, [STANDARD_LIBRARY])
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


def _watch_module(random: Any) -> None:
    if not hasattr(random, "_urandom") or random._urandom.__module__ == __name__:
        return
    seed, setstate, urandom = random.Random.seed, random.Random.setstate, random._urandom

    def watched_seed(self: Any, a: object = None, version: int = 2) -> None:
        seed(self, a, version)
        if self.__hash__ is not None:
            (_unseeded.add if a is None else _unseeded.discard)(self)

    def watched_setstate(self: Any, state: object) -> None:
        setstate(self, state)
        if self.__hash__ is not None:
            _unseeded.discard(self)

    def watched_urandom(size: int) -> bytes:
        drawn: bytes = urandom(size)
        if size == _ENTROPY_BYTES:
            _entropy.add(int.from_bytes(drawn, "big"))
        return drawn

    watched_seed.__name__, watched_setstate.__name__ = "seed", "setstate"  # a bound method is pickled by its name
    random.Random.seed, random.Random.setstate, random._urandom = watched_seed, watched_setstate, watched_urandom


def is_unseeded(thing: Any) -> bool:
    """For a `random.Random`; or numpy's `Generator`, `RandomState`, `BitGenerator` or `SeedSequence`."""
    kind = type(thing)
    if not str(kind.__module__).startswith("numpy.random"):
        return issubclass(kind, getattr(sys.modules.get("_random"), "Random", ())) and thing in list(_unseeded)
    bits = getattr(thing, "_bit_generator", thing)
    sequence = getattr(bits, "_seed_seq", bits)
    entropy = getattr(sequence, "entropy", None)
    if type(entropy) is not int or entropy not in _entropy:
        return False
    # The increment of numpy's usual generator stays as it was seeded, unless a saved state was put in.
    increment = bits is not sequence and bits.state["state"].get("inc")
    return not increment or bool(increment == type(bits)(sequence).state["state"]["inc"])


def reduce_unseeded(thing: Any) -> tuple[Any, ...]:
    """For pickle: each load makes a generator of the same kind, with a stream of its own."""
    if isinstance(thing, sys.modules["_random"].Random):
        return _new_random, (type(thing),), vars(thing), None, None, _fill_random
    bits = getattr(thing, "_bit_generator", None)
    return type(thing), () if bits is None else (bits,)


def _new_random(kind: Any) -> Any:
    generator = kind.__new__(kind)
    next(base for base in kind.__mro__ if base.__module__ == "random").seed(generator)
    return generator


def _fill_random(generator: Any, attributes: dict[str, Any]) -> None:
    vars(generator).update(attributes, gauss_next=None)


def reseeders() -> list[Callable[[], object]]:
    """What a forked process has to call, to have streams of its own. Python does so for `random` itself."""
    calls: list[Callable[[], object]] = [generator.seed for generator in _unseeded]
    if module := sys.modules.get("numpy.random.bit_generator"):
        from functools import partial

        found = [each for each in gc.get_objects() if issubclass(type(each), module.BitGenerator)]
        calls += [partial(_reseed, bits) for bits in found if is_unseeded(bits)]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        calls.append(generator.seed)
    return calls


def _reseed(bits: Any) -> None:
    bits.state = type(bits)().state
