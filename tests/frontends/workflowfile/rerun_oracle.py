"""Says from the documented rules alone which tasks of a plain random workflow have to run."""

import copy
from dataclasses import dataclass, field
from itertools import count

from tests.frontends.workflowfile.random_graphs import HASH_LIMIT, Group, Pick, file_of

_serial = count()


@dataclass
class Outcome:
    ran: set = field(default_factory=set)
    remade: set = field(default_factory=set)
    """Those that ran for a cause of their own, and not only to bring a temp back."""
    unknown: dict = field(default_factory=dict)
    """Each with those of its inputs that are known."""
    seen: dict = field(default_factory=dict)
    read_by_later: set = field(default_factory=set)


class Oracle:
    """A file's version is its content if it is small and not empty, and else a number that is new for each writing."""

    def __init__(self, graph):
        self.graph = graph
        self.texts, self.versions, self.records = {}, {}, {}
        self.intact = set()
        """The steps whose outputs are all there, as they were made."""
        self.altered = set()
        self._dry = False
        for path, text in graph.sources.items():
            self.written(path, text)

    def written(self, path, text):
        self.texts[path] = text
        self.versions[path] = text if 0 < len(text) <= HASH_LIMIT else next(_serial)

    def touched(self, path):
        if len(self.texts[path]) > HASH_LIMIT:
            self.versions[path] = next(_serial)

    def preview(self, targets):
        """As `build`, but taking whatever a stale step makes for changed."""
        other = copy.deepcopy(self, {id(self.graph): self.graph})
        other._dry = True
        return other.build(targets)

    def build(self, targets):
        self._outcome = outcome = Outcome()
        for target in targets:
            self._update(target)
        wanted = set()
        for name, paths in reversed(outcome.unknown.items()):
            if name not in self.intact | self.altered and (name in wanted or not outcome.seen[name].temp):
                wanted.update(map(self._maker_name, paths))
                self._revive([path for path in paths if self._maker_name(path) not in outcome.unknown])
        temps = {name for name, step in outcome.seen.items() if step.temp}
        self.intact -= temps - outcome.read_by_later
        return outcome

    def _update(self, path):
        """Returns False if what the path needs is not known."""
        step, outcome = self.graph.makers.get(file_of(path)), self._outcome
        if step and step.name not in outcome.seen:
            outcome.seen[step.name] = step
            lists = [self._paths(item) for item in step.inputs]
            paths = [path for paths in lists for path in paths or ()]
            if not all([self._update(path) for path in paths]) or None in lists:  # noqa: C419 (each is updated)
                outcome.unknown[step.name] = paths + [item.after for item in step.inputs if isinstance(item, Pick)]
            else:
                self._judge(step, paths)
        return not step or step.name not in outcome.unknown

    def _paths(self, item):
        if not isinstance(item, Pick):
            return item.paths if isinstance(item, Group) else [item]
        if not self._update(item.after):
            return None
        if maker := self.graph.makers.get(file_of(item.after)):
            self._outcome.read_by_later.add(maker.name)
            self._revive([item.after])
            if self._dry and maker.name in self._outcome.ran:
                return None
        return item.choose(self.texts[file_of(item.after)])

    def _judge(self, step, paths):
        record = step.salt, [(path, self.versions[file_of(path)]) for path in paths]
        if self.records.get(step.name) == record and (step.temp or step.name in self.intact):
            return
        never_made = step.temp and step.name not in self.records
        self.records[step.name] = record
        self.intact.discard(step.name)
        for output in map(file_of, step.outputs):
            self.written(output, step.result([self.texts[file_of(path)] for path in paths]))
            if self._dry:
                self.versions[output] = next(_serial)
        if not never_made or self._outcome.remade & set(map(self._maker_name, paths)):
            self._outcome.remade.add(step.name)
            self._run(step)

    def _maker_name(self, path):
        return getattr(self.graph.makers.get(file_of(path)), "name", None)

    def _run(self, step):
        self._revive([path for path, _ in self.records[step.name][1]])
        self._outcome.ran.add(step.name)
        self.intact.add(step.name)
        self.altered.discard(step.name)

    def _revive(self, paths):
        for path in paths:
            step = self.graph.makers.get(file_of(path))
            if step and step.name not in self.intact:
                self._run(step)
