"""Random workflows, and an oracle that says from the documented rules alone which of their tasks have to run."""

import copy
import hashlib
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pwflow

HASH_LIMIT = 64
LARGE = 100
INSIDE = "sub/part"
_serial = count()


class Group(NamedTuple):
    name: str
    paths: tuple


class Pick(NamedTuple):
    """A `later` that picks one of two lists by the content of `after`."""

    after: str
    choices: tuple

    def choose(self, text):
        return list(self.choices[sum(text.encode()) % 2])


@dataclass
class Step:
    name: str
    outputs: list
    inputs: list
    style: str
    """small, large, marker, or constant: small, and the same whatever the inputs hold."""
    temp: bool
    is_rule: bool
    salt: int = 0

    def command(self):
        digest = f"cat <(echo {self.salt}; grep -rh '' /dev/null {'{input}' * (self.style != 'constant')}) | md5sum"
        form = {"large": f"%-{LARGE}s\\n", "marker": "%.0s"}.get(self.style, "%s\\n")
        if self.outputs[0].endswith("/"):
            return f"h=$({digest}); mkdir {{output}}sub; printf '{form}' ${{h:0:8}} > {{output}}{INSIDE}"
        return f"h=$({digest}); for out in {{output}}; do printf '{form}' ${{h:0:8}} > $out; done"

    def result(self, texts):
        read = "" if self.style == "constant" else "".join(texts)
        digest = hashlib.md5(f"{self.salt}\n{read}".encode()).hexdigest()[:8]
        return {"large": digest.ljust(LARGE) + "\n", "marker": ""}.get(self.style, digest + "\n")


def file_of(path):
    """The one file that holds a path's content."""
    return path + INSIDE if path.endswith("/") else path


class Graph:
    def __init__(self, random):
        self.random = random
        self.sources = {f"in/{i}": self.source_text() for i in range(random.randint(1, 4))}
        self.steps = []
        for index in range(random.randint(3, 12)):
            outputs = random.choice([["{}.a"], ["{}.a"], ["{}.a"], ["{}.a", "{}.b"], ["{}.d/"]])
            outputs = [output.format(f"t{index}/x") for output in outputs]
            styles = ["small", "small", "large", "constant"] + ["marker"] * (not outputs[0].endswith("/"))
            inputs = [self.some_input(index) for _ in range(random.randint(0, 3))]
            temp, is_rule = random.random() < 0.3, random.random() < 0.4
            self.steps.append(Step(outputs[0].rstrip("/"), outputs, inputs, random.choice(styles), temp, is_rule))
        self.steps[-1].temp = False
        self.makers = {file_of(output): step for step in self.steps for output in step.outputs}

    def source_text(self):
        return f"{self.random.randrange(10**6):06}".ljust(self.random.choice([0, 0, LARGE])) + "\n"

    def some_input(self, index):
        random = self.random
        made = [output for step in self.steps[:index] for output in step.outputs]
        paths = [*self.sources, *made, *made, *map(file_of, made)]
        kind = random.random()
        if kind < 0.12:
            return Group(f"group{next(_serial)}", tuple(random.choices(paths, k=2)))
        if kind < 0.24:
            return Pick(random.choice(paths), tuple(tuple(random.choices(paths, k=random.randint(0, 2))) for _ in "ab"))
        return random.choice(paths)

    def workflow(self):
        workflow = pwflow.Workflow()

        def declared(item):
            if isinstance(item, Group):
                return workflow.task(item.name, list(item.paths))
            if isinstance(item, Pick):
                return workflow.later(item.after, lambda: item.choose(Path(file_of(item.after)).read_text()))
            return item

        for step in self.steps:
            outputs = [output.replace("x", "{name}") for output in step.outputs] if step.is_rule else step.outputs
            declare = workflow.rule if step.is_rule else workflow.file
            declare(outputs, list(map(declared, step.inputs)), step.command(), **({"temp": True} if step.temp else {}))
        return workflow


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
