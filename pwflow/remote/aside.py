"""Moving files out of the way, under names that `glob` and `match` skip."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def old_names(path: str) -> Iterator[str]:
    """NAME._old_, NAME._old_2 and so on."""
    yield path + "._old_"
    number = 2
    while True:
        yield f"{path}._old_{number}"
        number += 1


def set_aside(path: str) -> str:
    """Move `path` to the first free old name, and return that."""
    name = next(name for name in old_names(path) if not os.path.lexists(name))
    os.rename(path, name)
    return name


def put_away_failed(written: str, path: str, policy: str) -> None:
    """Apply `--failed-target` to what an attempt wrote for the output `path`."""
    if policy == "delete":
        remove(written)
    elif policy == "rename" and os.path.lexists(written):
        remove(path + "._fail_")
        os.rename(written, path + "._fail_")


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
