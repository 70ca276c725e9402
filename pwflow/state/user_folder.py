"""The user's own folder for what a make records. A recipe may pack, copy or publish all of a project's folder."""

from __future__ import annotations

import os
from contextlib import suppress
from time import time

from pwflow.remote.files.stamps import digest
from pwflow.state import FOLDER

_KEPT_SECONDS = 7 * 86400  # after its project has gone, which may only mean that another machine has it


def user_folder() -> str:
    """It may not exist yet. Under `sudo`, or with no home folder, it is in /var/tmp."""
    given, home = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~")
    if given.startswith("/"):
        return f"{given}/pwflow"
    if _is_ours(home) and os.access(home, os.W_OK):
        return f"{home}/.local/state/pwflow"
    public = f"/var/tmp/pwflow-{os.geteuid()}"
    return os.devnull if os.path.lexists(public) and (os.path.islink(public) or not _is_ours(public)) else public


def _is_ours(path: str) -> bool:
    try:
        return path.startswith("/") and os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def make_user_folder() -> str:
    """Raises OSError."""
    os.makedirs(folder := user_folder(), 0o700, exist_ok=True)
    return folder


def project_logs() -> str:
    """The folder that takes the place of `.pwflow/` for the logs of Makefile runs in the current folder."""
    return f"{user_folder()}/makefiles/{digest(os.getcwd())}"


def make_project_logs() -> str:
    """Raises OSError. The logs of projects that are gone are deleted whenever a new one is added."""
    folder = project_logs()
    if not os.path.isdir(folder):
        make_user_folder()
        os.makedirs(folder, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(os.getcwd(), f"{folder}/project")
        for other in os.scandir(os.path.dirname(folder)):
            with suppress(OSError):
                is_old = os.stat(f"{other.path}/runs").st_mtime < time() - _KEPT_SECONDS
                if is_old and not os.path.exists(f"{other.path}/project"):
                    import shutil

                    shutil.rmtree(other.path)
    return folder


def make_cluster_logs() -> str:
    """The same for a make on a cluster, which other login nodes have to see. They surely do not see /var/tmp."""
    with suppress(OSError):
        if not user_folder().startswith(("/var/tmp/pwflow-", os.devnull)):
            return make_project_logs()
    return FOLDER
