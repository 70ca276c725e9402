"""A worker's storage where that is more than a shared folder: a Gfarm mount, or a work folder with staged files.

The setup message's `storage` may hold `gfarm`, the working folder's path in Gfarm; `staged`, the folder to make a work
folder in; `tell_names`; and `clear_mounts`. An order with `staged` waits until the master releases it.
"""

from __future__ import annotations

import os

from pwflow.remote import gfarm
from pwflow.remote.shelf import Shelf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pwflow.remote.depot import Depot
    from pwflow.remote.loop import Loop
    from pwflow.remote.protocol import Message

# Tasks that are being killed may still write, and some tools leave read-only folders. What a task mounted is not ours.
_REMOVE = """for try in 1 2 3 4; do
    cd "$1" || exit
    find . -xdev -mindepth 1 ! -path ./{lock} -delete && break
    find . -xdev -type d ! -perm -700 -exec chmod u+rwx {{}} ';'
    case $try in 2 | 3) sleep 1 ;; esac
done
cd /"""


class Storage:
    """Raises OSError if the host cannot provide it. `workdir` is where tasks are to run."""

    def __init__(self, loop: Loop, settings: Message, send: Callable[[Message], object], janitor_fd: int) -> None:
        self._loop = loop
        self._send = send
        self._wishes = wishes = settings["storage"]
        self._depot: Depot | None = None
        self._shelf = Shelf()
        self._released: dict[int, Message] = {}
        self._waiting: dict[int, Callable[[], object]] = {}
        self.workdir: str = os.path.expanduser(settings["workdir"])
        if "gfarm" in wishes and not os.path.exists(os.path.join(self.workdir, settings["witness"])):
            self.workdir = gfarm.reach(self.workdir, wishes["gfarm"], {**os.environ, **settings["env"]}, janitor_fd)
        elif "staged" in wishes:
            self.workdir = _make_work_folder(wishes["staged"], janitor_fd)
        # Now, while the environment is still the login's.
        self._names = [os.uname().nodename, *os.environ.get("SSH_CONNECTION", "").split()[2:3]]
        self._mounts = gfarm.clear_mounts() if "clear_mounts" in wishes else None

    def greet(self) -> None:
        if "tell_names" in self._wishes:
            self._send({"op": "names", "names": self._names})
        if self._mounts:
            self._send({"op": "mounts", "cleared": self._mounts[0], "stuck": self._mounts[1]})

    def obey(self, message: Message) -> None:
        if self._depot is None:
            from pwflow.remote.depot import Depot

            self._depot = Depot(self._loop, self._send, self._shelf)
        if message["do"] == "release":
            self._depot.ask({"do": "claim", "paths": message["outputs"]})
            # In turn, or a removal that was asked for earlier could hit what the attempt writes.
            self._depot.after_all(lambda: self._release(message))
        else:
            self._depot.ask(message)

    def _release(self, release: Message) -> None:
        self._released[release["id"]] = release
        if release["id"] in self._waiting:
            self._waiting[release["id"]]()

    def await_inputs(
        self, attempt: int, wake: Callable[[], object], is_stopped: Callable[[], object]
    ) -> Iterator[None]:
        """Yields until the attempt's inputs are here. Raises OSError if they will not come, or have been changed."""
        self._waiting[attempt] = wake
        while attempt not in self._released and not is_stopped():
            yield
        del self._waiting[attempt]
        if release := self._released.pop(attempt, None):
            if release["problem"]:
                raise OSError(release["problem"])
            inputs, errors = release["inputs"], []
            if not any(map(os.path.isdir, inputs)):
                return self._shelf.check_unchanged(inputs)

            def checked(_: object, error: Exception | None) -> None:
                errors.append(error)
                wake()

            self._loop.in_thread(lambda: self._shelf.check_unchanged(inputs), checked)  # a directory may be large
            while not errors:
                yield
            if errors[0]:
                raise errors[0]


def _make_work_folder(parent: str | None, janitor_fd: int) -> str:
    from pwflow.remote.tenancy import LOCK, Tenancy

    parent = os.path.expanduser(parent or os.environ.get("TMPDIR") or "/var/tmp")
    # With this name, `glob` and directory inputs skip it, should `parent` be in the project.
    folders = Tenancy(parent, ".pwflow-work-", _REMOVE.format(lock=LOCK))
    try:
        folders.clear_abandoned()
        return folders.move_in(janitor_fd)
    except OSError as error:
        raise OSError(f"cannot make a work folder in {parent}: {error.strerror}") from None
