"""The form in which actions and params travel, and how a host turns it back into objects."""

from __future__ import annotations

import binascii
import io
import os
import pickle
import sys
import types
import zlib
from importlib.util import MAGIC_NUMBER

from pwflow.remote import rebuild_functions, shadowing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROTOCOL = 5  # the newest that Python 3.8 reads
_VERSION = "{}.{}".format(*sys.version_info)
_WORTH_COMPRESSING = 4096
_CLOUDPICKLE = "_pwflow_cloudpickle"  # leaves the host's own cloudpickle, if it has one, to the user


class UnpackingError(Exception):
    """What the master sent cannot be loaded on this host."""


def encode(native: bytes, portable: bytes | None = None) -> str:
    """Wrap a pickle as ASCII. `portable` takes its place on other versions of Python."""
    data = pickle.dumps((MAGIC_NUMBER, _VERSION, native, portable), PROTOCOL)
    mark, data = ("z", zlib.compress(data, 1)) if len(data) > _WORTH_COMPRESSING else ("p", data)
    return mark + binascii.b2a_base64(data, newline=False).decode("ascii")


class Parcel:
    """What `encode` made. Each `load` gives a new copy of its content."""

    def __init__(self, text: str) -> None:
        data = binascii.a2b_base64(text[1:])
        magic, self._version, native, portable = pickle.loads(zlib.decompress(data) if text[0] == "z" else data)
        self._foreign = magic != MAGIC_NUMBER
        self.data: bytes = portable if self._foreign and portable else native

    def load(self, what: str) -> tuple[Any, dict[str, types.ModuleType]]:
        """Return the content, and the modules that hold the globals of its scripts."""
        scripts = rebuild_functions.new_scripts
        try:
            return _Unpickler(io.BytesIO(self.data)).load(), scripts.copy()
        except MemoryError:
            raise
        except Exception as error:
            raise UnpackingError(self._explain(what, error)).with_traceback(error.__traceback__) from None
        finally:
            scripts.clear()

    def _explain(self, what: str, error: Exception) -> str:
        plain = isinstance(error, (rebuild_functions.VersionError, ImportError))
        text = f"cannot load {what}: " + (str(error) if plain else f"{type(error).__name__}: {error}")
        if self._foreign:
            text += f". The master runs Python {self._version} and this host runs {_VERSION} ({sys.executable})"
        elif isinstance(error, ImportError):
            text += f". This host runs {sys.executable}"
        else:
            return text
        return text + "; `python:` in the hosts file chooses another"


def install_library(text: str) -> None:
    """Take in what `Packer.library` made."""
    _Unpickler.cloudpickle_source, search_path, (pythonpath, inherited), reserved = Parcel(text).load("the library")[0]
    # For a task with its own software, container or PYTHONPATH, the folders of the master's PYTHONPATH come last.
    last = [] if os.environ.get("PYTHONPATH") == pythonpath else list(map(os.path.abspath, inherited))
    first = [folder for folder in map(os.path.abspath, search_path) if folder not in last]
    sys.path[:] = dict.fromkeys([*first, *sys.path, *last])
    shadowing.protect(reserved)


class _Unpickler(pickle.Unpickler):
    cloudpickle_source = ""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "cloudpickle":
            module = self._cloudpickle()
        try:
            shadowing.import_as_user(module)
            return super().find_class(module, name)
        except ModuleNotFoundError:
            # Private modules come and go: Path is in `pathlib._local` on Python 3.13 alone.
            public, private, _ = module.partition("._")
            if not private or not hasattr(sys.modules.get(public), name):
                raise
            return super().find_class(public, name)

    def _cloudpickle(self) -> str:
        """Load cloudpickle on first need: it is slow to import, and plain functions do without it."""
        if _CLOUDPICKLE not in sys.modules:
            module = types.ModuleType(_CLOUDPICKLE)
            exec(compile(self.cloudpickle_source, "<cloudpickle>", "exec", dont_inherit=True), vars(module))
            sys.modules[_CLOUDPICKLE] = module
        return _CLOUDPICKLE
