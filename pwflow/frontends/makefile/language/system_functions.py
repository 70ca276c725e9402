"""The functions that look at files or run programs."""

from __future__ import annotations

import os

from pwflow.frontends.makefile import commands
from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.syntax import Function
from pwflow.frontends.makefile.language.variables import OVERRIDE
from pwflow.frontends.makefile.text import SPACE, decode, encode, existing_names, from_system
from pwflow.frontends.makefile.voice import Stop


def shell_of(expander: Expander) -> commands.Shell:
    warn, expander.warn_undefined = expander.warn_undefined, False
    try:
        return commands.Shell(expander.value("SHELL"), expander.value(".SHELLFLAGS"), expander.value("IFS"))
    finally:
        expander.warn_undefined = warn


def shell_output(expander: Expander, command: str) -> str:
    """All that it prints, with plain line ends. It gets the environment that we were started with."""
    shell = shell_of(expander)
    argv = shell.running(command) if expander.one_shell and "\n" in command else commands.arguments_for(command, shell)
    if not argv:
        return ""
    voice = expander.voice
    voice.enter()
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb") as pipe:
        try:
            pid = commands.spawn(argv, os.environb, (write_fd, voice.streams[1]))
        except OSError as error:
            voice.complain(f"{argv[0]}: {error.strerror}")
            pid = None
        finally:
            os.close(write_fd)
        output = pipe.read()
    status = commands.NOT_FOUND if pid is None else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    expander.variables.define(".SHELLSTATUS", str(128 - status if status < 0 else status), OVERRIDE)
    if status == commands.NOT_FOUND:
        voice.write(voice.streams[1], output)
        return ""
    return decode(output.partition(b"\0")[0]).replace("\r\n", "\n")


def _shell(expander: Expander, arguments: list[str]) -> str:
    return shell_output(expander, arguments[0]).rstrip("\n").replace("\n", " ")


def _file(expander: Expander, arguments: list[str]) -> str:
    operation, *text = arguments
    sign = next((sign for sign in (">>", ">", "<") if operation.startswith(sign)), None)
    if sign is None:
        raise expander.mistake(f"file: invalid file operation: {operation}")
    path = operation[len(sign) :].lstrip(SPACE)
    if not path:
        raise expander.mistake("file: missing filename")
    if sign == "<" and text:
        raise expander.mistake("file: too many arguments")
    step = "open"
    try:
        with open(path, {">>": "ab", ">": "wb", "<": "rb"}[sign]) as file:
            step = "read" if sign == "<" else "write"
            if sign == "<":
                content = decode(file.read())
                return content.removesuffix("\r\n" if content.endswith("\r\n") else "\n")
            if text:
                file.write(encode(text[0].removesuffix("\n") + "\n"))
    except OSError as error:
        if not (sign == "<" and isinstance(error, FileNotFoundError)):
            raise Stop(f"{step}: {path}: {error.strerror}", expander.place) from None
    return ""


def _realpath(text: str) -> str:
    return " ".join([from_system(os.path.realpath(word)) for word in text.split() if os.path.exists(word)])


def _abspath(text: str) -> str:
    here = from_system(os.getcwd())
    return " ".join(["/" + os.path.normpath(os.path.join(here, word)).lstrip("/") for word in text.split()])


SYSTEM_FUNCTIONS = {
    "shell": Function(_shell, 1, 1),
    "file": Function(_file, 1, 2),
    "wildcard": Function(lambda text: " ".join(existing_names(text)), 1, 1, is_pure=True),
    "realpath": Function(_realpath, 1, 1, is_pure=True),
    "abspath": Function(_abspath, 1, 1, is_pure=True),
}
