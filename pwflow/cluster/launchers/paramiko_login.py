"""A small stand-in for `ssh`, on paramiko: `[options] -- host command`.

It has the streams and the exit status of the command, or exits with 255 and gives the cause on stderr. Each stream has
a thread that blocks when its far end is full, so memory is bounded by the SSH window and no stream waits for another.
"""

from __future__ import annotations

import base64
import logging
import os
import re
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

import paramiko
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from paramiko.agent import AgentRequestHandler

from pwflow.cluster.host_entries import check_alias, check_user
from pwflow.cluster.launchers.ssh_config import HostConfig, KnownHost, matches
from pwflow.cluster.launchers.ssh_options import ALWAYS, ALWAYS_IF_KNOWN, split_keyword, split_options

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
_SUPPORTED = """
    addressfamily bindaddress certificatefile ciphers compression connecttimeout forwardagent globalknownhostsfile
    hostkeyalgorithms hostkeyalias hostname identitiesonly identityagent identityfile kexalgorithms macs port
    proxycommand proxyjump pubkeyauthentication sendenv serveralivecountmax serveraliveinterval setenv tcpkeepalive
    user userknownhostsfile loglevel hashknownhosts
""".split()
_ALWAYS_OFF = """
    checkhostip controlmaster controlpath controlpersist forwardx11 gssapiauthentication hostbasedauthentication
    kbdinteractiveauthentication passwordauthentication updatehostkeys verifyhostkeydns
""".split()
_FIXED_VALUES = {key.lower(): value for key, value in (ALWAYS | ALWAYS_IF_KNOWN).items()}
_FIXED_VALUES["preferredauthentications"] = "publickey"
_MAX_JUMPS = 16
_NO_TIMEOUT = 1e6  # for paramiko's own timeouts; the caller keeps one deadline for the whole login
_DEFAULT_KEYS = ("~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519")
_ALGORITHMS = {"ciphers": "ciphers", "macs": "digests", "kexalgorithms": "kex", "hostkeyalgorithms": "key_types"}
# Ignoring one of these keywords in a config file would reach another machine, or trust a key that the user does not.
_UNSAFE_TO_IGNORE = ("CanonicalizeHostname", "BindInterface", "ProxyUseFdpass", "RevokedHostKeys")

Proxies = list["subprocess.Popen[bytes]"]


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
            is_off = keyword in _ALWAYS_OFF and setting.lower() in ("no", "none", "false")
            if keyword not in _SUPPORTED and not is_off and _FIXED_VALUES.get(keyword) != setting.lower():
                raise ValueError(f"the paramiko transport cannot honour the option '{value}'")
            options.append((keyword, setting))
        elif flag not in ("-T", "-x", "-k", "-q", "-v"):
            raise ValueError(f"the paramiko transport cannot honour the option {flag}")
    return HostConfig(host, options, file)


class _Login:
    """Runs one remote command, and copies its streams."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.proxies: Proxies = []

    def run(self, config: HostConfig, command: str) -> NoReturn:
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
        """Exits once nobody reads this process's output, even if the command is silent and ignores its input."""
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
        """Exits at once, from any thread, because the other threads may be blocked for good."""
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


def connect(config: HostConfig, proxies: Proxies, jumps: int = 0) -> paramiko.Transport:
    """Opens a checked, authenticated connection. Proxy commands are added to `proxies`, for the caller to end."""
    for keyword in _UNSAFE_TO_IGNORE:
        if config.is_on(keyword.lower()):
            raise ValueError(f"the paramiko transport cannot honour {keyword}, which the ssh config sets")
    known = KnownHost(config)
    transport = paramiko.Transport(_open(config, proxies, jumps))
    transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = _NO_TIMEOUT
    transport.use_compression(config.is_on("compression"))
    offered = transport.get_security_options()
    for keyword, attribute in _ALGORITHMS.items():
        if wanted := config.get(keyword):
            setattr(offered, attribute, _choose_algorithms(keyword, wanted, getattr(offered, attribute)))
    # A host has several keys; it must be asked for one that is on record.
    offered.key_types = sorted(offered.key_types, key=lambda algorithm: not known.knows(algorithm))
    transport.start_client()
    known.check(transport.get_remote_server_key().asbytes())
    _authenticate(transport, config)
    return transport


def _choose_algorithms(keyword: str, wanted: str, available: Sequence[str]) -> list[str]:
    patterns = re.sub("(curve25519-sha256)(?=,|$)", r"\1*", wanted.lstrip("+-^")).split(",")
    named = list(dict.fromkeys(name for pattern in patterns for name in available if matches(name, [pattern])))
    others = [name for name in available if name not in named]
    if chosen := {"+": list(available), "-": others, "^": named + others}.get(wanted[0], named):
        return chosen
    raise ValueError(f"the paramiko transport has none of the {keyword} '{wanted}'")


def _open(config: HostConfig, proxies: Proxies, jumps: int) -> socket.socket | paramiko.Channel:
    if config.is_on("proxyjump"):
        if jumps == _MAX_JUMPS:
            raise ValueError(f"ProxyJump goes through more than {_MAX_JUMPS} hosts; does a jump host jump to itself?")
        jump = _last_jump(config)
        try:
            transport = connect(jump, proxies, jumps + 1)
        except (ValueError, OSError, EOFError, paramiko.SSHException) as error:
            if jumps:
                raise
            raise ValueError(f"jump host {jump.alias}: {error}") from None
        return transport.open_channel("direct-tcpip", (config.hostname, config.port), ("127.0.0.1", 0))
    if config.is_on("proxycommand"):
        ours, theirs = socket.socketpair()
        with theirs:
            command = "exec " + config.expand(config.get("proxycommand"))
            proxies.append(subprocess.Popen(command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno()))
        return ours
    return _dial(config)


def _last_jump(config: HostConfig) -> HostConfig:
    """As with OpenSSH, a jump host takes its settings from the config files, not from the command line."""
    earlier, _, last = config.expand(config.get("proxyjump")).rpartition(",")
    found = re.fullmatch(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::([0-9]+))?", last)
    if not found:
        raise ValueError(f"'{last}' is not a jump host; write it like user@host:port")
    options = {"user": found[1] and check_user(found[1]), "port": found[4], "proxyjump": earlier}
    return HostConfig(check_alias(found[2] or found[3]), [item for item in options.items() if item[1]], config.file)


def _dial(config: HostConfig) -> socket.socket:
    family = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}.get(config.get("addressfamily"), socket.AF_UNSPEC)
    try:
        addresses = socket.getaddrinfo(config.hostname, config.port, family, socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"Could not resolve hostname {config.hostname}: {error.strerror}") from None
    cause = None
    for family, kind, protocol, _, address in addresses:
        connection = socket.socket(family, kind, protocol)
        try:
            if source := config.get("bindaddress"):
                connection.bind((source, 0))
            connection.connect(address)
        except OSError as error:
            connection.close()
            cause = error.strerror
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, config.is_on("tcpkeepalive", "yes"))
        return connection
    raise ValueError(f"connect to host {config.hostname} port {config.port}: {cause}")


def _authenticate(transport: paramiko.Transport, config: HostConfig) -> None:
    notes: list[str] = []
    tried = 0
    for key in _keys(config, notes) if config.is_on("pubkeyauthentication", "yes") else ():
        tried += 1
        try:
            if more := transport.auth_publickey(config.user, key):
                notes.append(f"the host also wants {' or '.join(more)}")
                break
            return
        except paramiko.BadAuthenticationType as error:
            notes.append(f"the host takes only {' or '.join(error.allowed_types)}")
            break
        except paramiko.SSHException:
            if not transport.is_active():
                notes.append("the host closed the connection")
                break
    raise ValueError("; ".join([f"Permission denied for {config.user} (keys tried: {tried})", *notes]))


def _keys(config: HostConfig, notes: list[str]) -> Iterator[paramiko.PKey]:
    """The keys in the order of trial: those of the agent that the config names, key files, the agent's others."""
    paths = config.paths("identityfile", _DEFAULT_KEYS)
    named = {blob for path in paths for blob in _public_blobs(path)}
    in_agent = _agent_keys(config)
    yield from (key for key in in_agent if key.asbytes() in named)
    for path in filter(os.path.exists, paths):
        try:
            key = read_key(path)
        except TypeError:
            notes.append(f"{path} has a passphrase, so add it to an agent")
        except Exception as error:  # each key format has errors of its own
            notes.append(f"{path} cannot be used: {error}")
        else:
            for certificate in config.paths("certificatefile"):
                with suppress(ValueError, OSError):
                    certified = paramiko.PKey.from_path(path)
                    certified.load_certificate(certificate)
                    yield certified
            yield key
    if not config.is_on("identitiesonly"):
        yield from (key for key in in_agent if key.asbytes() not in named)


def _public_blobs(path: str) -> Iterator[bytes]:
    for candidate in (path, path + ".pub"):
        with suppress(OSError, ValueError, IndexError), open(candidate, "rb") as file:
            yield base64.b64decode(file.readline().split()[1])


def _agent_keys(config: HostConfig) -> Sequence[paramiko.AgentKey]:
    """paramiko finds the agent through the environment only, so `IdentityAgent` is put there for the moment."""
    usual = os.environ.get("SSH_AUTH_SOCK", "")
    agent = config.get("identityagent", "SSH_AUTH_SOCK")
    if agent.lower() == "none":
        return ()
    if re.fullmatch(r"SSH_AUTH_SOCK|\$\w+", agent):
        os.environ["SSH_AUTH_SOCK"] = os.environ.get(agent.removeprefix("$"), "")
    else:
        os.environ["SSH_AUTH_SOCK"] = config.path(agent)
    try:
        return paramiko.Agent().get_keys()
    except paramiko.SSHException:
        return ()
    finally:
        os.environ["SSH_AUTH_SOCK"] = usual


def read_key(path: str) -> paramiko.PKey:
    try:
        return paramiko.PKey.from_path(path)
    except (paramiko.SSHException, IndexError):
        # paramiko misreads a key file that has no comment and needs no padding, as half of such ECDSA files do.
        with open(path, "rb") as file:
            key = load_ssh_private_key(file.read(), None)
        if isinstance(key, EllipticCurvePrivateKey):
            return paramiko.ECDSAKey(vals=(key, key.public_key()))
        if isinstance(key, RSAPrivateKey):
            return paramiko.RSAKey(key=key)
        raise
