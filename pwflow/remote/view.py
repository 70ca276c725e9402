"""What a user's function sees of a task: `t`, its lists of paths, and its named values."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    # Where each name lies in a list of paths: [index] for one path, [start, stop] for a list.
    Spans = dict[str, list[int]]
    _Strings = list[str]
    _Mapping = dict[str, Any]
else:
    _Strings, _Mapping = list, dict


class Paths(_Strings):
    """A list of paths. One that holds a single path can be used as that path; named parts are attributes."""

    def __init__(self, paths: Iterable[str] = (), spans: Spans | None = None) -> None:
        super().__init__(paths)
        self._spans = spans or {}
        for name in self._spans:
            # Set on the instance, so that a part called `index` or `count` hides the list's method.
            self.__dict__[name] = self._part(name)

    def _part(self, name: str) -> str | Paths:
        span = self._spans[name]
        return list.__getitem__(self, span[0]) if len(span) == 1 else Paths(self[span[0] : span[1]])

    def __getattr__(self, name: str) -> Any:
        if len(self) == 1 and not name.startswith("_") and hasattr(str, name):
            return getattr(self[0], name)
        known = ", ".join(self.__dict__.get("_spans", ()))
        raise AttributeError(f"no path is named {name!r}" + (f"; the names are {known}" if known else ""))

    def __getitem__(self, key: Any) -> Any:
        return self._part(key) if isinstance(key, str) else super().__getitem__(key)

    def __fspath__(self) -> str:
        if len(self) != 1:
            raise TypeError(f"a list of {len(self)} paths cannot be used as one path; pick one by index or name")
        return list.__getitem__(self, 0)

    def __eq__(self, other: object) -> bool:
        return list(self) == ([other] if isinstance(other, str) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.__fspath__())

    def __truediv__(self, name: str) -> Any:
        from pathlib import Path

        return Path(self) / name

    def __add__(self, other: Any) -> Any:
        return self.__fspath__() + other if isinstance(other, str) else super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        return other + (self.__fspath__() if isinstance(other, str) else list(self))

    def __str__(self) -> str:
        return " ".join(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Values(_Mapping):
    """A dict whose keys are attributes too: wildcards, params and task arguments."""

    def __getattribute__(self, name: str) -> Any:
        # A key wins over a method of dict, since `items` and `values` are likely column names.
        return self[name] if name in self else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no value is named {name!r}; the names are {', '.join(map(str, self)) or 'none'}")


class TaskView:
    """The `t` that is given to Python actions and to resource functions."""

    def __init__(
        self,
        name: str,
        input: Paths,
        output: Paths,
        wildcards: Values,
        params: Values,
        args: Values,
        input_bytes: int,
        attempt: int,
        cores: int | None = None,
        mem_mb: int | None = None,
        host: str | None = None,
        checkpoint: str | None = None,
        log: str | None = None,
        scratch: str | None = None,
    ) -> None:
        self.name = name
        self.input = input
        self.output = output
        self.wildcards = wildcards
        self.params = params
        self.args = args
        self.input_bytes = input_bytes
        self.attempt = attempt
        self.cores = cores
        self.mem_mb = mem_mb
        self.host = host
        self.checkpoint = checkpoint
        self.log = log
        self._scratch = scratch

    @property
    def scratch(self) -> str:
        if self._scratch is None:  # as a path, None would give all tasks one folder of that name
            raise AttributeError("only an action whose own file mentions t.scratch has one; name it there")
        return self._scratch

    def __repr__(self) -> str:
        return f"<task {self.name}>"
