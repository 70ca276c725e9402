"""Tells random generators that nobody seeded from those with a seed, so that no two tasks share a stream.

A generator's state does not show which kind it is, so `watch` has to be called before the generator is made.
"""

from __future__ import annotations

import gc
import sys
from _weakrefset import WeakSet
from importlib.machinery import PathFinder, SourceFileLoader

from pwflow.remote.python.isolation import STANDARD_LIBRARY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_unseeded: WeakSet[Any] = WeakSet()
_entropy: set[int] = set()
"""The numbers drawn from the system that numpy may have used in place of a seed."""
_ENTROPY_BYTES = 16


def watch() -> None:
    """Start to watch `random`. It is slow to import, so this waits until someone else imports it."""
    if "random" in sys.modules:
        _watch_module(sys.modules["random"])
    elif _FinderRandomness not in sys.meta_path:
        sys.meta_path.insert(0, _FinderRandomness)


class _FinderRandomness:
    """Patches `random` as it is imported."""

    @staticmethod
    def find_spec(name: str, *_: object) -> Any:
        if name != "random":
            return None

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
    """True for an unseeded `random.Random`, or numpy `Generator`, `RandomState`, `BitGenerator` or `SeedSequence`."""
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
    """Reduce a generator for pickle, so that each load makes one of the same kind with a stream of its own."""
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
    """The functions that give a forked process streams of its own. Python itself reseeds the module `random`."""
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
