"""What has to be mounted in a container, so that a task's paths lead to the same files there as outside."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MOST_LINKS = 40
_KERNELS = ("/dev/", "/proc/", "/sys/")
_IMAGES_OWN = ("/bin/", "/etc/", "/lib/", "/lib64/", "/sbin/", "/usr/")
_TOO_WIDE = ("/", "/opt", "/root", "/run", "/var")


def mounts_for(paths: Iterable[str]) -> list[tuple[str, str]]:
    """The working folder and each other place that these paths pass through, as its real path and the one inside.

    A file brings its whole folder, since an index may lie beside it, unless that would hide a part of the image.
    """
    top = os.getcwd()
    wanted: set[str] = set()
    for path in paths:
        path = os.path.abspath(path)
        for _ in range(_MOST_LINKS):
            if (path + "/").startswith(_KERNELS) and not path.startswith("/dev/shm/"):
                break
            seen = top
            if not (path + "/").startswith(top + "/"):
                seen = path if os.path.isdir(path) else os.path.dirname(path)
                if seen in _TOO_WIDE or (seen + "/").startswith(_IMAGES_OWN):
                    seen = path
                wanted.add(seen)
            if (followed := _through_first_link(path, seen)) == path:
                break
            path = followed
    mounts: list[tuple[str, str]] = []
    for target in sorted(wanted | {top}, key=lambda path: path.split("/")):
        is_covered = mounts and target.startswith(mounts[-1][1] + "/")
        if target != "/" and not is_covered and os.path.exists(target):
            mounts.append((os.path.realpath(target), target))
    return mounts


def _through_first_link(path: str, mounted: str) -> str:
    """`path`, with the first link below the folder `mounted` replaced by what it says."""
    parts = [part for part in path[len(mounted) :].split("/") if part]
    for depth in range(1, len(parts) + 1):
        link = os.path.join(mounted, *parts[:depth])
        if os.path.islink(link):
            return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link), *parts[depth:]))
    return path
