"""Long lists of paths that many tasks read, so that the work on such a list is done once and not for each reader.

Tasks that read the same list hold the same tuple. Where each also has inputs of its own, it holds a `Joined`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST

_T = TypeVar("_T")


class Joined(Sequence[str]):
    """Several lists, read as one. Make it with `join`."""

    __slots__ = ("pieces", "_length")

    def __init__(self, pieces: Sequence[Sequence[str]]) -> None:
        self.pieces = pieces
        self._length = sum(map(len, pieces))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.pieces)

    def __contains__(self, path: object) -> bool:
        return any(path in piece for piece in self.pieces)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Joined | tuple) and tuple(self) == tuple(other)

    def __getitem__(self, index: Any) -> Any:
        wanted, start, found = range(self._length)[index], 0, []
        if isinstance(wanted, int):
            return self[wanted : wanted + 1][0]
        if wanted.step != 1:
            return tuple(self)[index]
        for piece in self.pieces:  # a slice of a whole tuple is that tuple, so it stays shared
            found.append(piece[max(0, wanted.start - start) : max(0, wanted.stop - start)])
            start += len(piece)
        return join(found)


class Named(Joined):
    """A list whose parts can be taken by name, as those of a `Paths` can, with no copy made of it."""

    __slots__ = ("_spans",)

    def __init__(self, paths: Sequence[str], spans: dict[str, list[int]]) -> None:
        super().__init__(pieces_of(paths))
        self._spans = spans

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            span = self._spans[index]
            index = span[0] if len(span) == 1 else slice(*span)
        return super().__getitem__(index)


def join(lists: Iterable[Sequence[str]]) -> Sequence[str]:
    """The paths of all the lists. Long ones are not copied."""
    pieces: list[Sequence[str]] = []
    short: list[str] = []
    for paths in lists:
        for piece in pieces_of(paths):
            if len(piece) <= LONG_LIST:
                short += piece
            else:
                pieces += [tuple(short), piece] if short else [piece]
                short = []
    if short or not pieces:
        pieces.append(tuple(short))
    return pieces[0] if len(pieces) == 1 else Joined(pieces)


def pieces_of(paths: Sequence[str]) -> Sequence[Sequence[str]]:
    return paths.pieces if type(paths) is Joined else (paths,)


class PerList(Generic[_T]):
    """Results for long lists, each computed once for all the tasks that share the list."""

    def __init__(self) -> None:
        self._results: dict[tuple[int, object], tuple[object, _T]] = {}
        """By the id of a list, which is kept beside the result so that the id stays its own."""
        self.clear = self._results.clear

    def __contains__(self, paths: Sequence[str]) -> bool:
        return (id(paths), None) in self._results

    def get(self, paths: Collection[Any], compute: Callable[[Any], _T], case: object = None) -> _T:
        """`case` is whatever else the result depends on."""
        if len(paths) <= LONG_LIST:
            return compute(paths)
        if (id(paths), case) not in self._results:
            self._results[id(paths), case] = paths, compute(paths)
        return self._results[id(paths), case][1]

    def each(self, paths: Sequence[str], compute: Callable[[Sequence[str]], _T], case: object = None) -> list[_T]:
        """A result for each piece."""
        return [self.get(piece, compute, case) for piece in pieces_of(paths)]
