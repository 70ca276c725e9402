"""A small stand-in for `ssh`, on paramiko: `[options] -- host command`.

It has the streams and the exit status of the command, or exits with 255 and gives the cause on stderr. Each stream has
a thread that blocks when its far end is full, so memory is bounded by the SSH window and no stream waits for another.

It reads OpenSSH's config and `known_hosts` files itself. paramiko's readers have no `Include`, no comments after a
value, no way to put `-o` options first, and they skip patterns and `@revoked` among the known hosts.
"""

from __future__ import annotations

import base64
import getpass
import glob
import hashlib
import hmac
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple, NoReturn

import paramiko
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from paramiko.agent import AgentRequestHandler

from pwflow.cluster.host_entries import check_alias, check_user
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
_MAX_INCLUDE_DEPTH = 16
_REPEATABLE = ("identityfile", "certificatefile", "sendenv")
_PROXY_KEYWORDS = {"proxycommand", "proxyjump"}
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
        stdout = self.thread(lambda: _receive(channel.recv, 1))
        self.thread(lambda: _receive(channel.recv_stderr, 2)).join()
        stdout.join()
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


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether some pattern fits and no `!pattern` does. Only `*` and `?` are special."""
    fitting = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!").replace("[", "[[]"))]
    return bool(fitting) and not any(pattern.startswith("!") for pattern in fitting)


class HostConfig:
    """The keywords that hold for `alias`, in lower case. The first value given for each one wins."""

    def __init__(self, alias: str, options: Iterable[tuple[str, str]], file: str | None) -> None:
        self.alias = alias
        self.file = file
        self.values: dict[str, list[str]] = {}
        self._wants_final_pass = self._is_final_pass = False
        for keyword, value in options:
            self._set(keyword, value)
        self._read_files()
        if self._wants_final_pass:
            self._is_final_pass = True
            self.values["hostname"] = [self.hostname]
            self._read_files()

    def words(self, keyword: str) -> list[str]:
        return self.values.get(keyword, [])

    def get(self, keyword: str, default: str = "") -> str:
        return next(iter(self.words(keyword)), default)

    def is_on(self, keyword: str, default: str = "no") -> bool:
        return self.get(keyword, default).lower() not in ("no", "false", "none")

    def number(self, keyword: str, default: int) -> int:
        """Reads a count, or a time in seconds."""
        text = self.get(keyword, "none").lower()
        if text == "none":
            return default
        if not re.fullmatch(r"([0-9]+[smh])*[0-9]*", text):
            raise ValueError(f"{keyword} is '{text}', which is not a number")
        return sum(int(n) * {"m": 60, "h": 3600}.get(unit, 1) for n, unit in re.findall("([0-9]+)(.?)", text))

    def paths(self, keyword: str, default: Iterable[str] = ()) -> list[str]:
        return [self.path(word) for word in self.words(keyword) or default if word.lower() != "none"]

    def path(self, word: str) -> str:
        return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], ""), self.expand(word)))

    @property
    def hostname(self) -> str:
        return self.get("hostname", "%h").replace("%h", self.alias).replace("%%", "%").lower()

    @property
    def port(self) -> int:
        return self.number("port", 22)

    @property
    def user(self) -> str:
        return self.get("user") or getpass.getuser()

    def expand(self, text: str) -> str:
        tokens = {
            "%": "%",
            "d": os.path.expanduser("~"),
            "h": self.hostname,
            "i": str(os.getuid()),
            "k": self.get("hostkeyalias", self.alias),
            "L": socket.gethostname().partition(".")[0],
            "l": socket.gethostname(),
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
        }

        def replace(token: re.Match[str]) -> str:
            if token[1] != "u" and token[1] not in tokens:
                raise ValueError(f"the paramiko transport cannot expand {token[0]} in '{text}'")
            return tokens.get(token[1]) or getpass.getuser()

        return re.sub("%(.)", replace, text)

    def _set(self, keyword: str, value: str) -> None:
        if keyword in _REPEATABLE:
            self.values[keyword] = list(dict.fromkeys(self.words(keyword) + _split_value(value)))
        elif keyword in _PROXY_KEYWORDS:
            if not _PROXY_KEYWORDS & self.values.keys():
                self.values[keyword] = [value] if keyword == "proxycommand" else _split_value(value)
        elif keyword not in ("remotecommand", "localcommand"):  # shell text, which need not split into words
            self.values.setdefault(keyword, _split_value(value))

    def _read_files(self) -> None:
        home = os.path.expanduser("~/.ssh")
        if self.file is None:
            for folder, name in ((home, "config"), ("/etc/ssh", "ssh_config")):
                if os.path.exists(path := os.path.join(folder, name)):
                    self._read(path, folder, 0)
        elif self.file != "none":
            self._read(self.file, home, 0)

    def _read(self, path: str, folder: str, depth: int) -> None:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = list(file)
        applies = True
        for number, line in enumerate(lines, 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            included = []
            try:
                keyword, value = split_keyword(line)
                if keyword == "host":
                    applies = matches(self.hostname if self._is_final_pass else self.alias, _split_value(value))
                elif keyword == "match":
                    applies = self._match(_split_value(value))
                elif applies and keyword == "include":
                    if depth == _MAX_INCLUDE_DEPTH:
                        raise ValueError(f"Include is nested deeper than the limit of {_MAX_INCLUDE_DEPTH}")
                    for pattern in _split_value(value):
                        included += sorted(glob.glob(os.path.join(folder, os.path.expanduser(pattern))))
                elif applies:
                    self._set(keyword, value)
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
            for other in filter(os.path.isfile, included):
                self._read(other, folder, depth + 1)

    def _match(self, words: list[str]) -> bool:
        names = {"host": self.hostname, "originalhost": self.alias, "user": self.user, "tagged": self.get("tag")}
        rest = iter(words)
        for word in rest:
            criterion, _, argument = word.removeprefix("!").partition("=")
            criterion = criterion.lower()
            if criterion in ("all", "final", "canonical"):
                self._wants_final_pass |= criterion == "final"
                holds = criterion == "all" or self._is_final_pass
            elif criterion == "exec":
                command = self.expand(argument or next(rest, "false"))
                holds = subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) == 0
            elif criterion in names or criterion == "localuser":
                name = names[criterion] if criterion in names else getpass.getuser()
                holds = matches(name, (argument or next(rest, "")).split(","))
            else:
                raise ValueError(f"the paramiko transport cannot honour 'Match {criterion}'")
            if holds == word.startswith("!"):
                return False
        return True


def _split_value(value: str) -> list[str]:
    """The words of a value. A comment starts only at the start of a word."""
    before_comment = re.match(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""", value)
    return shlex.split(before_comment[0] if before_comment else "")


class KnownKey(NamedTuple):
    marker: str
    kind: str
    blob: bytes
    place: str


class KnownHost:
    """The keys that the `known_hosts` files list for one host."""

    def __init__(self, config: HostConfig) -> None:
        self.files = config.paths("userknownhostsfile", ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"))
        self.files += config.paths("globalknownhostsfile", ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"))
        alias = config.get("hostkeyalias").lower()
        plain = alias or config.hostname
        self.name = plain if alias or config.port == 22 else f"[{plain}]:{config.port}"
        self.keys = list(self._find(self.name))
        if self.name != plain and all(key.marker for key in self.keys):  # OpenSSH also falls back on port 22
            self.keys += self._find(plain)

    def knows(self, algorithm: str) -> bool:
        kind = "ssh-rsa" if algorithm.startswith("rsa-sha2-") else algorithm
        return any(key.kind == kind and not key.marker for key in self.keys)

    def check(self, blob: bytes) -> None:
        """Raise ValueError unless this is a key of the host's."""
        trusted = [key for key in self.keys if not key.marker]
        if revoked := [key for key in self.keys if key.marker == "@revoked" and key.blob == blob]:
            cause = f"is revoked at {revoked[0].place}"
        elif any(key.blob == blob for key in trusted):
            return
        elif trusted:
            cause = f"has changed: it is not the one at {trusted[0].place}"
        elif any(key.marker == "@cert-authority" for key in self.keys):
            cause = "is known only through @cert-authority, which needs the openssh transport"
        else:
            cause = f"is unknown: it is not in {self.files[0] if self.files else 'any known_hosts file'}"
        fingerprint = base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
        raise ValueError(f"Host key verification failed. The key of {self.name} (SHA256:{fingerprint}) {cause}")

    def _find(self, name: str) -> Iterator[KnownKey]:
        for path in filter(os.path.isfile, self.files):
            with open(path, encoding="utf-8", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    fields = line.split()
                    marker = fields.pop(0) if fields and fields[0].startswith("@") else ""
                    try:
                        if len(fields) >= 3 and not fields[0].startswith("#") and _names_host(fields[0], name):
                            yield KnownKey(marker, fields[1], base64.b64decode(fields[2]), f"{path}:{number}")
                    except ValueError:
                        continue  # a damaged line vouches for nothing


def _names_host(field: str, name: str) -> bool:
    if field.startswith("|1|"):
        salt, digest = map(base64.b64decode, field[3:].split("|"))
        return hmac.digest(salt, name.encode(), "sha1") == digest
    if "*" in field or "?" in field or "!" in field:
        return matches(name, field.lower().split(","))
    return name in field.lower().split(",")
