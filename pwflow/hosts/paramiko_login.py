"""A small stand-in for `ssh`, on paramiko: `[options] -- host command`.

It has the streams and the exit status of the command, or exits with 255 and gives the cause on stderr. Each stream has
a thread that blocks when its far end is full, so memory is bounded by the SSH window and no stream waits for another.
"""

from __future__ import annotations

import logging
import os
import select
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from pwflow.hosts.ssh_config import HostConfig, matches
from pwflow.hosts.ssh_options import ALWAYS, ALWAYS_IF_KNOWN, split_keyword, split_options

if TYPE_CHECKING:
    import paramiko

    from pwflow.hosts.paramiko_connect import Proxies

_CHUNK = 1 << 16
_VALUE_FLAGS = {
    "-b": "bindaddress",
    "-c": "ciphers",
    "-i": "identityfile",
    "-J": "proxyjump",
    "-l": "user",
    "-m": "macs",
    "-p": "port",
}
_SWITCH_FLAGS = {
    "-4": ("addressfamily", "inet"),
    "-6": ("addressfamily", "inet6"),
    "-A": ("forwardagent", "yes"),
    "-a": ("forwardagent", "no"),
    "-C": ("compression", "yes"),
}
_HONOURED = """
    addressfamily bindaddress certificatefile ciphers compression connecttimeout forwardagent globalknownhostsfile
    hostkeyalgorithms hostkeyalias hostname identitiesonly identityagent identityfile kexalgorithms macs port
    proxycommand proxyjump pubkeyauthentication sendenv serveralivecountmax serveraliveinterval setenv tcpkeepalive
    user userknownhostsfile loglevel hashknownhosts
""".split()
_OFF_ANYWAY = """
    checkhostip controlmaster controlpath controlpersist forwardx11 gssapiauthentication hostbasedauthentication
    kbdinteractiveauthentication passwordauthentication updatehostkeys verifyhostkeydns
""".split()
_SO_ANYWAY = {key.lower(): value for key, value in (ALWAYS | ALWAYS_IF_KNOWN).items()}
_SO_ANYWAY["preferredauthentications"] = "publickey"


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.disable()  # paramiko logs a traceback for each error that it also raises
    *options, _, host, command = sys.argv[1:]
    login = _Login(host)
    signal.signal(signal.SIGTERM, lambda *_: login.end(255))
    try:
        login.run(_read_options(host, options), command)
    except Exception as error:  # whatever went wrong, the caller expects a cause and 255
        login.end(255, str(error) or "the host closed the connection")


def _read_options(host: str, words: list[str]) -> HostConfig:
    file = None
    options = []
    for flag, value in split_options(words):
        if flag == "-F":
            file = value
        elif flag in _VALUE_FLAGS and value:
            options.append((_VALUE_FLAGS[flag], shlex.quote(value)))
        elif flag in _SWITCH_FLAGS:
            options.append(_SWITCH_FLAGS[flag])
        elif flag == "-o" and value:
            keyword, setting = split_keyword(value)
            is_off = keyword in _OFF_ANYWAY and setting.lower() in ("no", "none", "false")
            if keyword not in _HONOURED and not is_off and _SO_ANYWAY.get(keyword) != setting.lower():
                raise ValueError(f"the paramiko transport cannot honour the option '{value}'")
            options.append((keyword, setting))
        elif flag not in ("-T", "-x", "-k", "-q", "-v"):
            raise ValueError(f"the paramiko transport cannot honour the option {flag}")
    return HostConfig(host, options, file)


class _Login:
    def __init__(self, host: str) -> None:
        self.host = host
        self.proxies: Proxies = []

    def run(self, config: HostConfig, command: str) -> NoReturn:
        from paramiko.agent import AgentRequestHandler

        from pwflow.hosts.paramiko_connect import connect

        self.thread(self.watch_reader)
        seconds = config.number("connecttimeout", 0)
        deadline = threading.Timer(seconds, self.end, (255, f"Connection timed out after {seconds} s"))
        if seconds:
            deadline.start()
        transport = connect(config, self.proxies)
        channel = transport.open_session()
        deadline.cancel()

        if config.is_on("forwardagent") and os.environ.get("SSH_AUTH_SOCK"):
            AgentRequestHandler(channel)
        variables = {name: value for name, value in os.environ.items() if matches(name, config.words("sendenv"))}
        variables.update(word.partition("=")[::2] for word in config.words("setenv"))
        channel.update_environment(variables)
        channel.exec_command(os.fsencode(command))
        if interval := config.number("serveraliveinterval", 0):
            self.thread(lambda: self.watch_host(transport, interval, config.number("serveralivecountmax", 3)))

        self.thread(lambda: _send(channel))
        for output in [
            self.thread(lambda: _receive(channel.recv, 1)),
            self.thread(lambda: _receive(channel.recv_stderr, 2)),
        ]:
            output.join()
        status = channel.recv_exit_status()
        if status < 0:
            self.end(255, "the command was killed" if transport.is_active() else "the connection was lost")
        self.end(status)

    def thread(self, work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # a stream that has stopped must not look like a quiet one
                self.end(255, str(error))

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def watch_reader(self) -> None:
        """End once nobody reads our output, even if the command is silent and ignores the end of its input."""
        poll = select.poll()
        poll.register(1, 0)
        if poll.poll()[0][1] & (select.POLLERR | select.POLLHUP):
            self.end(255)

    def watch_host(self, transport: paramiko.Transport, interval: int, count: int) -> None:
        while transport.is_active():
            time.sleep(interval)
            question = self.thread(lambda: transport.global_request("keepalive@openssh.com"))
            question.join(interval * count or None)
            if question.is_alive():
                self.end(255, "Timeout, the server is not responding")

    def end(self, status: int, cause: str = "") -> NoReturn:
        """Exit at once, from any thread: the others may be blocked for good."""
        with suppress(OSError):
            if cause:
                os.write(2, f"ssh (paramiko): {self.host}: {cause}\n".encode(errors="replace"))
        for proxy in self.proxies:
            proxy.terminate()
        os._exit(status)


def _send(channel: paramiko.Channel) -> None:
    with suppress(OSError, EOFError):  # the command may end without reading everything
        while True:
            select.select([0], [], [])
            if not (data := os.read(0, _CHUNK)):
                break
            channel.sendall(data)
    with suppress(OSError, EOFError):
        channel.shutdown_write()


def _receive(receive: Callable[[int], bytes], descriptor: int) -> None:
    while data := receive(_CHUNK):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
