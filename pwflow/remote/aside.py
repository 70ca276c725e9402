"""Moving files out of the way, under names that `glob` and `match` skip."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

OLD, FAILED = "._old_", "._fail_"
_USUAL_LIMIT = 255
_SHORT_NAME = 100
_DIGITS = 4


def numbered(name: str) -> Iterator[str]:
    """NAME, NAME2, NAME3 and so on."""
    yield name
    number = 2
    while True:
        yield f"{name}{number}"
        number += 1


def free_name(name: str) -> str:
    return next(candidate for candidate in numbered(name) if not os.path.lexists(candidate))


def copy_name(path: str, ending: str) -> str:
    """`path` with OLD or FAILED. Where the file system would find that too long, a digest replaces the name's end."""
    folder, name = os.path.split(path)
    encoded = os.fsencode(name)
    room = (_longest_name(folder) if len(encoded) > _SHORT_NAME else _USUAL_LIMIT) - len(ending) - _DIGITS
    if len(encoded) <= room:
        return path + ending
    from zlib import crc32

    return os.path.join(folder, f"{encoded[: room - 9].decode('utf-8', 'ignore')}~{crc32(encoded):08x}{ending}")


def _longest_name(folder: str) -> int:
    try:
        limit = os.pathconf(folder or ".", "PC_NAME_MAX")
    except OSError:
        return _USUAL_LIMIT
    return limit if _SHORT_NAME < limit < _USUAL_LIMIT else _USUAL_LIMIT


def _move_to_free_name(path: str, name: str) -> str:
    free = free_name(name)
    os.rename(path, free)
    return free


def set_aside(path: str) -> str:
    """Move `path` to the first free old name, and return that."""
    return _move_to_free_name(path, copy_name(path, OLD))


def put_away_failed(written: str, path: str, replace: bool) -> str:
    """Give what was written for the output `path` its failed name. What had that name moves on, unless `replace`."""
    name = copy_name(path, FAILED)
    if os.path.lexists(name) and not replace:
        _move_to_free_name(name, name)
    if os.path.lexists(written):
        remove(name)
        os.rename(written, name)
    return name


def keep_private_folder(folder: str, output: str) -> str:
    """Give an atomic attempt's whole folder a failed name, and return that."""
    name = os.path.join(os.path.dirname(folder), os.path.basename(output))
    return _move_to_free_name(folder, copy_name(name, FAILED))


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
