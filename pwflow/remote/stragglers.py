"""Tells background processes that have yet to write a task's output from those that would never end by themselves."""

from __future__ import annotations

import os
import re
from time import monotonic

from pwflow.remote.processes import read_proc

_TIMES = slice(11, 15)
"""In /proc/PID/stat, counted from the field after the program's name."""
_BUSY = 0.1 * os.sysconf("SC_CLK_TCK")
_MEASURED_OVER = 0.5
_BACKGROUND = re.compile(r"(?<![&|<>])&(?![&>])")
_ENDLESS = re.compile(r"\b(while|until|watch|infinity)\b|\btail\b[^;|&]* -[fF]")


class LateWriters:
    """For a command that has ended without a `wait`. Killing these would pass off part of an output as the whole."""

    def __init__(self, outputs: list[str]) -> None:
        names = "(" + "|".join(map(re.escape, outputs)) + r")(?![\w.-])" if outputs else "(?!)"
        self._names_output = re.compile(r"(?<![\w.-])" + names).search
        self._writes_output = re.compile(r"(>\s*|\b(tee|mv|cp|touch)\s([^;&|\n]*\s)?)['\"]?(\./)?" + names).search
        self._ticks: dict[int, int] = {}
        self._measured_at = monotonic()
        self._is_busy = False

    def are_among(self, pids: list[int]) -> bool:
        commands = [os.fsdecode(read_proc(pid, "cmdline")).split("\0") for pid in pids]
        if not any(self._names_output(word) for words in commands for word in words[1:]):
            return False
        scripts = {word for words in commands if "-c" in words for word in words[words.index("-c") + 1 :]}
        return self._are_busy(pids) or any(map(self._writes_in_background, scripts))

    def _are_busy(self, pids: list[int]) -> bool:
        if (seconds := monotonic() - self._measured_at) > _MEASURED_OVER:
            ticks = {pid: sum(map(int, read_proc(pid, "stat").rpartition(b")")[2].split()[_TIMES])) for pid in pids}
            used = sum(max(0, now - self._ticks.get(pid, 0)) for pid, now in ticks.items())
            self._ticks, self._measured_at, self._is_busy = ticks, monotonic(), used > _BUSY * seconds
        return self._is_busy

    def _writes_in_background(self, script: str) -> bool:
        """A subshell shows the whole script of its parent, so it may be running any of the background parts."""
        parts = [_command_before(script, found.start()) for found in _BACKGROUND.finditer(script)]
        return any(map(self._writes_output, parts)) and not any(map(_ENDLESS.search, parts))


def _command_before(script: str, end: int) -> str:
    depth = 0
    for token in reversed(list(re.finditer(r"[(){};\n]|\b(?:for|while|until|done)\b", script[:end]))):
        if token[0] in (")", "}", "done"):
            depth += 1
        elif not depth:
            return script[token.end() : end]
        elif token[0] not in (";", "\n"):
            depth -= 1
    return script[:end]
