"""The one call into METIS 5. It goes to the library itself, since pymetis ignores all weights but the first."""

from __future__ import annotations

import ctypes
import os
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from pwflow.errors import PwflowError

VARIABLE = "PWFLOW_METIS"
_NAMES = ("libmetis.so.5", "libmetis.so", "libmetis.dylib")
_OPTIONS = 40
_OK = 1
_FEW_VERTICES = 8


class Metis:
    def __init__(self) -> None:
        named = os.environ.get(VARIABLE)
        beside_python = [os.path.join(sys.prefix, "lib", name) for name in _NAMES]
        for name in [named] if named else [*_NAMES, *beside_python]:
            try:
                library = ctypes.CDLL(name)
                set_defaults, self._split = library.METIS_SetDefaultOptions, library.METIS_PartGraphRecursive
                break
            except (OSError, AttributeError):
                continue
        else:
            problem = f"{VARIABLE} names {named}, which is not that" if named else "it is not installed"
            raise PwflowError(
                f"--partition needs the METIS 5 library, and {problem}. Install libmetis5 (Debian, Ubuntu) or metis "
                f"(conda-forge, Fedora), or give the path of libmetis.so in {VARIABLE}"
            )
        # Its integers have 32 or 64 bits, as it was built. It shows which by how much of this it fills with -1.
        options = (ctypes.c_int32 * (2 * _OPTIONS))()
        set_defaults(options)
        self._integer = "q" if options[-1] else "i"

    def split(
        self,
        neighbours: Sequence[Mapping[int, int]],
        weights: Sequence[Sequence[int]],
        shares: Sequence[float],
        tolerance: float,
    ) -> list[int]:
        """Each vertex's part. Each kind of `weights` is spread over the parts by `shares`, within `tolerance`.

        `neighbours` gives the weight of each edge, from both its ends.
        """
        if len(shares) == 1 or not weights:
            return [0] * len(weights)
        if len(shares) == 2 or len(weights) * min(shares) >= _FEW_VERTICES * sum(shares):
            return self._call(neighbours, weights, shares, tolerance)
        # A part may come out empty, and METIS would complain of that on standard output. So halve the parts here.
        middle = len(shares) // 2
        sides = self._call(neighbours, weights, [sum(shares[:middle]), sum(shares[middle:])], tolerance)
        parts = [0] * len(weights)
        for side, its_shares in enumerate((shares[:middle], shares[middle:])):
            places = {vertex: place for place, vertex in enumerate(v for v, s in enumerate(sides) if s == side)}
            edges = [{places[v]: size for v, size in neighbours[vertex].items() if v in places} for vertex in places]
            inner = self.split(edges, [weights[vertex] for vertex in places], its_shares, tolerance)
            for vertex, part in zip(places, inner, strict=True):
                parts[vertex] = side * middle + part
        return parts

    def _call(
        self,
        neighbours: Sequence[Mapping[int, int]],
        weights: Sequence[Sequence[int]],
        shares: Sequence[float],
        tolerance: float,
    ) -> list[int]:
        kinds, total = len(weights[0]), sum(shares)
        parts = self._integers([0] * len(weights))
        arguments: list[array[Any] | None] = [
            self._integers([len(weights)]),
            self._integers([kinds]),
            self._integers(accumulate(map(len, neighbours), initial=0)),
            self._integers([other for edges in neighbours for other in edges] or [0]),
            self._integers(weight for vertex in weights for weight in vertex),
            None,
            self._integers([weight for edges in neighbours for weight in edges.values()] or [0]),
            self._integers([len(shares)]),
            array("f", [share / total for share in shares for _ in range(kinds)]),
            array("f", [tolerance] * kinds),
            None,
            self._integers([0]),
            parts,
        ]
        status = self._split(*(ctypes.c_void_p(each.buffer_info()[0] if each else None) for each in arguments))
        if status != _OK:
            raise PwflowError(f"METIS could not partition the graph (its status was {status})")
        return parts.tolist()

    def _integers(self, values: Iterable[int]) -> array[int]:
        return array(self._integer, values)
