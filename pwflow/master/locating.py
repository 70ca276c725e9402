"""Where the files of a shared folder are stored: first a guess, and then what the provider says."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from pwflow.graph.frontend import Read
from pwflow.hosts.spec import HostSpec, Locality
from pwflow.locality.inquiry import Answers, Inquiry
from pwflow.locality.providers import WritingHost, choose_provider
from pwflow.remote.loop import Loop, Timer
from pwflow.remote.protocol import to_json
from pwflow.store.journal import LOCATION, Journal

if TYPE_CHECKING:
    from pwflow.locality.names import HostNames

_LONGEST_SILENCE = 5.0
_MOST_NAMES = 10_000


class Locating:
    """`on_news` is given the paths whose hosts may have changed, or None for all."""

    def __init__(
        self,
        loop: Loop,
        locality: Locality,
        is_gfarm: bool,
        specs: Sequence[HostSpec],
        journal: Journal,
        emit: Callable[..., object],
        on_news: Callable[[list[str] | None], object],
    ) -> None:
        self._loop = loop
        self._specs = specs
        self._journal = journal
        self._emit = emit
        self._on_news = on_news
        provider = choose_provider(locality.command, is_gfarm)
        self.knows_sources = not isinstance(provider, WritingHost)
        at_once = locality.processes if self.knows_sources else 1
        self.inquiry = Inquiry(loop, provider, self._answered, self._warn, at_once, locality.timeout)
        self._stored_on: dict[str, Sequence[str]] = {}
        self._unanswered: set[str] = set()
        self._held: deque[tuple[list[str], Callable[[], object]]] = deque()
        self._silence: Timer | None = None
        self._is_patient = True
        self._seen_names: set[str] = set()
        self._look_ups = self._hosts_named = 0

    @cached_property
    def _names(self) -> HostNames:
        from pwflow.locality.names import HostNames

        return HostNames()

    def _known_names(self) -> HostNames:
        for index, spec in enumerate(self._specs[self._hosts_named :], self._hosts_named):
            for name in {spec.name, spec.machine}:
                self._names.add(index, name, is_listed=True)
            if spec.is_local:
                self._names.add(index, os.uname().nodename, is_listed=False)
            self._hosts_named += 1
        return self._names

    def host_is_called(self, index: int, names: Iterable[str]) -> None:
        before = {name: self._names.match(name) for name in self._seen_names}
        for name in names:
            self._known_names().add(index, name, is_listed=False)
        if any(self._names.match(name) != hosts for name, hosts in before.items()):
            self._on_news(None)

    def hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        """None if that is not known. It is empty for a file that only other machines store."""
        names = self._stored_on.get(path)
        if not names:
            recorded = self._journal.tables[LOCATION].get(path) if self.knows_sources else None
            names = json.loads(recorded) if recorded else [writer] if writer else None
        if not names:
            return None
        match = (self._names if self._hosts_named == len(self._specs) else self._known_names()).match
        return match(names[0]) if len(names) == 1 else {host for name in names for host in match(name)}

    def written(self, paths: Sequence[str], host: str, remember: bool) -> None:
        for path in paths:
            self.inquiry.add(path, host)
            if remember:
                self._stored_on[path] = (host,)

    def when_located(self, reads: Sequence[Read], then: Callable[[], object]) -> None:
        """Call back once the provider has been heard on these files, or has been silent for too long."""
        new = [path for path, _, _ in reads if path not in self._stored_on and path not in self._unanswered]
        if new and not self.inquiry.is_closed:
            if not self._unanswered:
                self._loop.post(self.inquiry.ask)
            self._unanswered.update(new)
            for path in new:
                self.inquiry.add(path, "")
        awaited = [path for path, _, _ in reads if path in self._unanswered] if self._is_patient else None
        if not awaited:
            then()
            return
        self._held.append((awaited, then))
        self._silence = self._silence or self._loop.call_later(_LONGEST_SILENCE, self._lose_patience)

    def _answered(self, answers: Answers) -> None:
        for file, hosts in answers:
            self._unanswered.discard(file.path)
            if self.knows_sources and (hosts or file.path not in self._stored_on):
                self._stored_on[file.path] = hosts
            # A task's record names the host that wrote its outputs, so only another answer needs a line.
            if file.host and hosts in ([file.host], []):
                self._journal.remove(LOCATION, file.path)
            elif file.host:
                self._journal.put(LOCATION, file.path, to_json(hosts))
        self._emit("located", files={file.path: hosts for file, hosts in answers})
        if self.knows_sources:
            self._look_up({name for _, hosts in answers for name in hosts} - self._seen_names)
            self._on_news([file.path for file, _ in answers])
            self._let_go()

    def _look_up(self, names: set[str]) -> None:
        from threading import Thread

        from pwflow.locality.names import look_up

        def found(addresses: dict[str, set[str]]) -> None:
            self._look_ups -= 1
            self._names.add_addresses(addresses)
            self._on_news(None)
            self._let_go()

        def resolve() -> None:
            addresses = look_up(unknown)
            self._loop.post(lambda: found(addresses))

        if len(self._seen_names) < _MOST_NAMES:
            self._seen_names |= names
            if unknown := self._known_names().to_look_up(sorted(names)):
                self._look_ups += 1
                Thread(target=resolve, daemon=True).start()

    def _let_go(self) -> None:
        while self._held and not (self._is_patient and self._look_ups):
            awaited, then = self._held[0]
            while awaited and not (self._is_patient and awaited[-1] in self._unanswered):
                awaited.pop()
            if awaited:
                break
            self._held.popleft()
            then()
        if self._silence:
            self._silence.cancel()
        self._silence = self._loop.call_later(_LONGEST_SILENCE, self._lose_patience) if self._held else None

    def _lose_patience(self) -> None:
        self._is_patient = False
        self._let_go()

    def _warn(self, text: str) -> None:
        self._emit("warning", text=text)
        self._lose_patience()
