"""Moving files out of the way, under names that `glob` and `match` skip."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

OLD, FAILED = "._old_", "._fail_"


def numbered(name: str) -> Iterator[str]:
    """NAME, NAME2, NAME3 and so on."""
    yield name
    number = 2
    while True:
        yield f"{name}{number}"
        number += 1


def _move_to_free_name(path: str, name: str) -> str:
    free = next(candidate for candidate in numbered(name) if not os.path.lexists(candidate))
    os.rename(path, free)
    return free


def set_aside(path: str) -> str:
    """Move `path` to the first free old name, and return that."""
    return _move_to_free_name(path, path + OLD)


def put_away_failed(written: str, path: str, replace: bool) -> str:
    """Give what was written for the output `path` its failed name. What had that name moves on, unless `replace`."""
    name = path + FAILED
    if os.path.lexists(name) and not replace:
        _move_to_free_name(name, name)
    if os.path.lexists(written):
        remove(name)
        os.rename(written, name)
    return name


def remove(path: str) -> None:
    """Remove a file, link or whole directory, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        try:
            shutil.rmtree(path)
        except PermissionError:  # some tools leave read-only folders
            os.chmod(path, 0o700)
            for folder, inner, _ in os.walk(path):
                for name in inner:
                    if not os.path.islink(os.path.join(folder, name)):
                        os.chmod(os.path.join(folder, name), 0o700)
            shutil.rmtree(path)
    else:
        try:
            os.unlink(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
