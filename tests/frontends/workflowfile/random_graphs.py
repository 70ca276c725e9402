"""Random workflows: the files of their project, and what a build from scratch would put into each output.

Every task writes a digest of all that it reads. The expected contents are computed here, with no help from pwflow.
A plain graph has only commands and declared inputs. The others also have Python actions, links, and undeclared reads.
"""

import hashlib
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

HASH_LIMIT = 64
LARGE = 100
SAMPLED = 2000
"""Of a file this large, pwflow reads only parts."""
INSIDE = "sub/part"
FOLDER = "in/set/"
"""A source that is a directory."""
ORDER = "order.json"
LOG = "shared.log"
VARIABLES = ("GENOME", "DEPTH")
CONFIGS = ("conf/a.yml", "conf/b.yml")
PATTERN = "conf/*.yml"
TESTED = "conf/more.yml"
"""A file that comes and goes. A task that uses it only asks whether it is there."""
# A script may use only those after it, and configs and variables.
SHELL_SCRIPTS = ("bin/first.sh", "bin/second.sh")
MODULES = ("top.py", "middle.py", "pkg/bottom.py")
SPELLINGS = ("'./{}'", "os.path.abspath('{}')", "'here/{}'", "'in/../{}'", "'links/{flat}'")

_TOOL = "OUTSIDE/tool"
"""A program that reads the folder which it is given. It lies beyond the project, so pwflow cannot see that."""
_APPENDS = (
    f"echo done >> {LOG}",
    f"tee -a {LOG} <<< done > /dev/null",
    f"""awk -v to={LOG} 'BEGIN {{ print "done" >> to }}'""",  # its text does not show that it writes the log
)
_PRELUDE = f"""\
import hashlib, json, os, pathlib

def pause(name):
    if os.path.exists(OUTSIDE + "/arrived"):
        with open(OUTSIDE + "/arrived", "w") as arrived:
            print(name, file=arrived)
        with open(OUTSIDE + "/go") as go:
            assert not go.readline().strip()

def read(path):
    files = sorted(pathlib.Path(path).glob("*/*")) if os.path.isdir(path) else [pathlib.Path(path)]
    return "".join(file.read_text().rstrip("\\n") for file in files)

def finish(t, name, text, width):
    digest = hashlib.md5((text + "\\n").encode()).hexdigest()[:8]
    for path in t.output:
        if os.path.isdir(path):
            os.mkdir(os.path.join(path, "sub"))
            path = os.path.join(path, "{INSIDE}")
        with open(path, "w", buffering=1) as file:
            print("half", file=file)
            pause(name + " has written half")
        pathlib.Path(path).write_text(digest.ljust(width) + "\\n" if width else "")
    with open(OUTSIDE + "/ledger", "a") as ledger:
        print(name, file=ledger)
"""


class Missing(Exception):
    """A build from scratch would fail for want of this file."""


class Group(NamedTuple):
    name: str
    paths: tuple


class Pick(NamedTuple):
    """A `later` that picks one of two lists by the content of `after`."""

    after: str
    choices: tuple

    def choose(self, text):
        return list(self.choices[sum(text.encode()) % 2])


class Use(NamedTuple):
    """A file, pattern or variable that is read without being declared."""

    name: str
    form: int  # picks one of the ways to write that

    def pick(self, *forms):
        return forms[self.form % len(forms)]

    def in_bash(self):
        """A word that expands to its text."""
        name = self.name
        if name in VARIABLES:
            search = f"$(env | grep ^{name}= | cut -d= -f2)"
            return self.pick(f"${name}", f'"${{{name}:-none}}"', f"$(printenv {name})", search)
        if name == TESTED:
            return self.pick(f"$(if [ -f {name} ]; then echo y; fi)", f"$(test ! -e {name} || echo y)")
        folder, _, base = name.rpartition("/")
        if name in SHELL_SCRIPTS:
            return self.pick(f"$(bash {name})", f"$(./{name})", f"$(. {name})", f"$(PATH=$PWD/bin:$PATH; {base})")
        if name in MODULES:
            module = name[:-3].replace("/", ".")
            inline = f"$(python3 -S -c 'import {module} as m; print(m.TEXT)')"
            return self.pick(f"$(python3 -S -m {module})", inline, *[f"$(python3 -S {name})"] * 2 * (not folder))
        if name == PATTERN:
            return self.pick(f"$(for f in {name}; do echo -n $(<$f); done)", f"$({_TOOL} -i {folder})")
        plain = f"$(cat {name})", f"$(<{name})", f"$(cd {folder} && cat {base})", f"$(cat here/{name})"
        listed = f"$(xargs cat < {_list_of(name)})", f"$(cat $(<{_list_of(name)}))"
        return self.pick(*plain, *listed, f"$(cat {folder}/*{base})")

    def in_python(self):
        """A statement that adds its text to `text`."""
        name = self.name
        if name in VARIABLES:
            search = f"''.join(v for k, v in os.environ.items() if k.startswith('{name}'))"
            return "text += " + self.pick(f"os.environ['{name}']", f"os.getenv('{name}')", search)
        if name == TESTED:
            return f"text += 'y' * os.path.{self.pick('exists', 'isfile')}('{name}')"
        if name in SHELL_SCRIPTS:
            return f"text += sh('bash {name}', capture=True).rstrip()"
        if name in MODULES:
            module = name[:-3].replace("/", ".")
            return self.pick(f"import {module}; text += {module}.TEXT", f"from {module} import TEXT; text += TEXT")
        if name == ORDER:
            return "text += ''.join(COLUMNS)"
        return (
            "text += " + self.pick(f"open('{name}').read()", f"pathlib.Path('{name}').read_text()") + ".rstrip('\\n')"
        )


@dataclass
class Step:
    name: str
    outputs: list
    inputs: list
    style: str
    """small, large, marker; constant: the same whatever the inputs hold; noisy: another in each run; link."""
    temp: bool
    is_rule: bool
    salt: int = 0
    is_python: bool = False
    atomic: bool = False
    uses: list = field(default_factory=list)
    needs: list = field(default_factory=list)
    spelling: str = "'{}'"
    append: str = ""
    handed: tuple = ()
    """A config file that its text does not name, and whether `params`, `env` or `setup` hands it over."""

    def __str__(self):
        shown = [field for field in fields(self)[1:] if getattr(self, field.name) not in (field.default, False, [])]
        return " ".join(f"{field.name}={getattr(self, field.name)}" for field in shown)

    @property
    def width(self):
        return {"large": LARGE, "marker": 0}.get(self.style, 8)

    def result(self, texts):
        read = "" if self.style == "constant" else "".join(text.rstrip("\n") for text in texts)
        digest = hashlib.md5(f"{self.salt}{read}\n".encode()).hexdigest()[:8]
        return digest.ljust(self.width) + "\n" if self.width else ""

    def command(self, outside):
        def pause(when):
            wait = f'echo {self.name} {when} > {outside}/arrived; read < {outside}/go; [ -z "$REPLY" ]'
            return f"if [ -p {outside}/go ]; then {wait}; fi"

        lines = [f"t={self.salt}", pause("is about to read")]
        if self.style == "link":
            lines.append("ln -sr {input} {output}")
        else:
            if self.style != "constant":
                lines.append("for p in {input}; do [ -f $p ] || p=$p/*/*; for f in $p; do t+=$(<$f); done; done")
                lines += [f"t+={use.in_bash()}".replace("OUTSIDE", outside) for use in self.uses]
                lines += ["t+=$(<{params.config})" if "params" in self.handed else "t+=$(<$CONFIG)"] * bool(self.handed)
            lines += [f"t+=$(<{outside}/noise)"] * (self.style == "noisy")
            is_directory = self.outputs[0].endswith("/")
            lines += ['h=$(md5sum <<< "$t")'] + ["mkdir {output}sub"] * is_directory
            out = f"$out/{INSIDE}" if is_directory else "$out"
            form = f"%-{self.width}s\\n" if self.width else "%.0s"
            half = f"echo half > {out}; {pause('has written half')}"
            lines.append(f"for out in {{output}}; do {half}; printf '{form}' ${{h:0:8}} > {out}; done")
        return "\n".join([*lines, *filter(None, [self.append]), f"echo {self.name} >> {outside}/ledger"])

    def function(self, name):
        lines = [f"def {name}(t):", f"pause('{self.name} is about to read')", f"text = '{self.salt}'"]
        if self.style != "constant":
            lines += ["text += ''.join(map(read, t.input))", *(use.in_python() for use in self.uses)]
            config = "t.params.config" if "params" in self.handed else "os.environ['CONFIG']"
            lines += [f"text += read({config})"] * bool(self.handed)
        lines += ["text += read(OUTSIDE + '/noise')"] * (self.style == "noisy")
        lines += [f"with open('{LOG}', 'a') as log: print('done', file=log)"] * bool(self.append)
        return "\n    ".join([*lines, f"finish(t, '{self.name}', text, {self.width})"])


def file_of(path):
    """The one file that holds the content of an output or of a plain source."""
    return path + INSIDE if path.endswith("/") else path


def _flat(path):
    return path.rstrip("/").replace("/", "-")


def _list_of(path):
    """A file that holds only this path."""
    return f"lists/{_flat(path)}.txt"


class Graph:
    """`outside` is a folder beyond the project, through which tasks say what they do and can be held up."""

    def __init__(self, random, outside, is_plain=False):
        self.random = random
        self.outside = outside
        self.is_plain = is_plain
        self.groups = 0
        self.sources = {f"in/{i}": self.source_text() for i in range(random.randint(1, 4))}
        self.declarable = list(self.sources)
        self.scripts = {}
        """What each uses. Its own word is in `sources`."""
        self.variables = {name: self.word() for name in VARIABLES}
        self.columns = ["a", "b", "c"]
        self.removed = set()
        self.noise = {}
        """For each noisy step, what it read when it last ran."""
        self.has_python = not is_plain and random.random() < 0.25
        if not is_plain:
            Path(outside, "tool").write_text("#!/bin/bash\nset -e\nfor f in $2/*.yml; do echo -n $(<$f); done\n")
            Path(outside, "tool").chmod(0o755)
            self.declarable.append(FOLDER)
            self.sources |= {path: self.source_text() for path in (*CONFIGS, FOLDER + INSIDE)}
            self.sources |= {path: self.word() for path in SHELL_SCRIPTS + MODULES}
            self.scripts = {path: self.uses_of_script(path) for path in SHELL_SCRIPTS + MODULES}
        self.steps = []
        for index in range(random.randint(3, 12) if is_plain else random.randint(2, 5)):
            self.steps.append(self._step(index))
        self.steps[-1].temp = False
        if self.steps[-1].style == "noisy":
            self.steps[-1].style = "small"
        self.makers = {file_of(output): step for step in self.steps for output in step.outputs}

    def _step(self, index):
        random = self.random
        outputs = random.choice([["{}.a"], ["{}.a"], ["{}.a"], ["{}.a", "{}.b"], ["{}.d/"]])
        outputs = [output.format(f"t{index}/x") for output in outputs]
        styles = ["small", "small", "large", "constant"] + ["marker"] * (not outputs[0].endswith("/"))
        inputs = [self.some_input(index) for _ in range(random.randint(0, 3))]
        temp, is_rule = random.random() < 0.3, random.random() < 0.4
        step = Step(outputs[0].rstrip("/"), outputs, inputs, random.choice(styles), temp, is_rule)
        if self.is_plain:
            return step
        step.atomic = random.random() < 0.25
        step.spelling = random.choice(SPELLINGS) if random.random() < 0.3 else step.spelling
        if len(outputs) == 1 and outputs[0][-1] != "/" and random.random() < 0.12:
            step.style, step.inputs = "link", [file_of(random.choice(self._paths(index)))]
            return step
        if temp and random.random() < 0.3:
            step.style = "noisy"
        step.is_python = self.has_python and random.random() < 0.6
        step.append = random.choice(_APPENDS) if random.random() < 0.3 else ""
        if step.style != "constant":
            step.uses = [self.some_use(step, index) for _ in range(random.randint(0, 2))]
            if random.random() < 0.2:
                step.handed = random.choice(CONFIGS), random.choice(["params", "env", "setup"][: 3 - step.is_python])
            step.needs = [use.name for use in step.uses if use.name in self.sources and random.random() < 0.2]
        return step

    def word(self):
        return f"{self.random.randrange(10**6):06}"

    def source_text(self):
        return self.word().ljust(self.random.choice([0, 0, LARGE] + [SAMPLED] * (not self.is_plain)), ".") + "\n"

    def _paths(self, index):
        made = [output for step in self.steps[:index] for output in step.outputs]
        return [*self.declarable, *made, *made, *map(file_of, made)]

    def some_input(self, index):
        random, paths = self.random, self._paths(index)
        kind = random.random()
        if kind < 0.12:
            self.groups += 1
            return Group(f"group{self.groups}", tuple(random.choices(paths, k=2)))
        if kind < 0.24:
            # No choice is empty, since a task whose inputs have all gone is refused.
            choices = tuple(tuple(random.choices(paths, k=random.randint(1, 2))) for _ in "ab")
            return Pick(random.choice([path for path in paths if path != FOLDER]), choices)
        return random.choice(paths)

    def some_use(self, step, index):
        names = [*VARIABLES, *CONFIGS, TESTED, *SHELL_SCRIPTS, self.random.choice(MODULES)]
        names += [ORDER, ORDER, *MODULES] if step.is_python else [PATTERN, SHELL_SCRIPTS[0]]
        made = [file_of(other.outputs[0]) for other in self.steps[:index] if not other.temp]
        if made and not step.is_python:  # an action's own reads are seen only once it runs
            names += [self.random.choice(made)] * 2
        return Use(self.random.choice(names), self.random.randrange(12))

    def uses_of_script(self, path):
        family = MODULES if path in MODULES else SHELL_SCRIPTS
        names = [*family[family.index(path) + 1 :] * 3, self.random.choice(CONFIGS), self.random.choice(VARIABLES)]
        return [Use(self.random.choice(names), self.random.randrange(12)) for _ in range(self.random.randint(0, 2))]

    def results(self):
        return [output for step in self.steps if not step.temp for output in step.outputs]

    def some_results(self):
        """One, and those that tasks read without declaring them."""
        used = [use.name for step in self.steps for use in step.uses]
        return [self.random.choice(self.results()), *(path for path in self.results() if file_of(path) in used)]

    def links(self):
        """The project's links, each with its target. Those to outputs dangle until the first build."""
        paths = self._paths(len(self.steps)) if any("links" in step.spelling for step in self.steps) else []
        declared = {*paths, *map(file_of, paths)}
        return {"here": "."} | {f"links/{_flat(path)}": f"../{path.rstrip('/')}" for path in declared}

    def lists(self):
        """The files through which tasks may read others, each with the path that it holds."""
        return {_list_of(path): path for path in (*CONFIGS, *self.makers)}

    def content(self, path):
        """Of a file that the user writes."""
        if path == "Workflowfile":
            return self.workflowfile()
        if path == ORDER:
            return json.dumps(dict.fromkeys(self.columns, 1))
        word = self.sources[path]
        if path in MODULES:
            lines = ["import os, pathlib"] * any(use.name in CONFIGS and use.form % 2 for use in self.scripts[path])
            lines += ["import os", f"text = '{word}'", *(use.in_python() for use in self.scripts[path]), "TEXT = text"]
            return "\n".join([*lines, "if __name__ == '__main__': print(TEXT)\n"])
        if path in SHELL_SCRIPTS:
            lines = ["#!/bin/bash", "set -e", f"text={word}"]
            for use in self.scripts[path]:
                beside = f'$(. "${{BASH_SOURCE%/*}}/{use.name.rpartition("/")[2]}")'
                lines.append(f"text+={beside if use.name in SHELL_SCRIPTS and use.form > 5 else use.in_bash()}")
            return "\n".join([*lines, "echo $text\n"])
        return word

    def workflowfile(self):
        lines = [f"OUTSIDE = {self.outside!r}", _PRELUDE if self.has_python else "import os, pathlib"]
        lines += [f"COLUMNS = json.loads(pathlib.Path('{ORDER}').read_text())"] * self.has_python
        for index, step in enumerate(self.steps):
            outputs = [output.replace("x", "{name}") for output in step.outputs] if step.is_rule else step.outputs
            inputs = ", ".join(self._declared(item, step) for item in step.inputs)
            lines += [step.function(f"step{index}")] * step.is_python
            run = f"step{index}" if step.is_python else repr(step.command(self.outside))
            given = {"temp": step.temp, "atomic": step.atomic, "needs": step.needs}
            if step.handed:
                config, how = step.handed
                given[how] = {"params": {"config": config}, "env": {"CONFIG": config}}.get(how, f"CONFIG={config}")
            properties = "".join(f", {name}={value!r}" for name, value in given.items() if value)
            lines.append(f"{'rule' if step.is_rule else 'file'}({outputs}, [{inputs}], {run}{properties})")
        return "\n".join(lines) + "\n"

    def _declared(self, item, step):
        if isinstance(item, Group):
            return f"task({item.name!r}, {list(item.paths)})"
        if isinstance(item, Pick):
            parity = f"sum(pathlib.Path({file_of(item.after)!r}).read_bytes()) % 2"
            return f"later({item.after!r}, lambda: {list(map(list, item.choices))}[{parity}])"
        return step.spelling.format(item, flat=_flat(item))

    def expected(self, path):
        """The text that reading a path would give after a build from scratch."""
        if path == FOLDER:
            return "".join(self.expected(each).rstrip("\n") for each in self._present(FOLDER))
        if path in self.removed:
            raise Missing(path)
        step = self.makers.get(file_of(path))
        if step is None:
            return self.sources[path]
        texts = [self.expected(each) for item in step.inputs for each in self._chosen(item)]
        for each in step.needs:
            self.expected(each)
        if step.style == "link":
            return texts[0]
        noise = [self.noise.get(step.name, "")] * (step.style == "noisy")
        used = map(self._used, [*(use.name for use in step.uses), *step.handed[:1]])
        return step.result([*texts, *used, *noise])

    def _chosen(self, item):
        if isinstance(item, Pick):
            return item.choose(self.expected(item.after))
        return item.paths if isinstance(item, Group) else [item]

    def _present(self, folder):
        return sorted(path for path in self.sources if path.startswith(folder) and path not in self.removed)

    def _used(self, name):
        if name in VARIABLES:
            return self.variables[name]
        if name == ORDER:
            return "".join(self.columns)
        if name == TESTED:
            return "y" * (name in self._present("conf/"))
        if name == PATTERN:
            return "".join(self.expected(path).rstrip("\n") for path in self._present("conf/"))
        return self.expected(name).rstrip("\n") + "".join(self._used(use.name) for use in self.scripts.get(name, ()))
