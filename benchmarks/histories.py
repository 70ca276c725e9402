"""Random workflows under random edits, between runs and during them. Each run is judged against an oracle. Linux only.

python -m benchmarks.histories [--count N] [--seed FIRST] [--jobs N] [--keep FOLDER] [--why]

A run that exits with 0 must leave what a build from scratch would. One that nothing disturbs must exit with 0, unless
a source is missing. One that follows no edit, or only harmless ones, must do nothing.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from random import Random

from benchmarks import forked_command
from benchmarks.forked_command import Run
from tests.frontends.workflowfile.random_graphs import (
    FOLDER,
    HASH_LIMIT,
    LOG,
    ORDER,
    SAMPLED,
    SHELL_SCRIPTS,
    TESTED,
    VARIABLES,
    Graph,
    Missing,
    file_of,
)

_MOST_STORIES = 10


class Fault(Exception):
    """pwflow broke one of the three promises."""


class History:
    def __init__(self, seed: int, folder: Path, asks_why: bool) -> None:
        self.asks_why = asks_why
        self.random = random = Random(seed)
        self.outside = folder
        self.root = folder / "project"
        self.graph = graph = Graph(random, str(folder))
        self.hash_limit = random.choice([HASH_LIMIT, 2**20])
        self.story: list[str] = []
        self.tally: Counter[str] = Counter()
        self.is_settled = False  # everything is built, and nothing that matters has changed since
        self.needs_records = False  # an edit is waiting that mtimes alone would not show
        self.needs_ctimes = False  # one is waiting that a sample would not show, and a copy or a chmod would hide
        self.is_new_copy = False  # no run has seen these files' ctimes yet, so only a sample can show an edit
        for path in ("Workflowfile", ORDER, *graph.sources):
            self._save(path)
        (self.root / "pkg/__init__.py").touch()
        (self.root / "lists").mkdir()
        for path, listed in graph.lists().items():
            (self.root / path).write_text(listed + "\n")
        for path, target in graph.links().items():
            (self.root / path).parent.mkdir(exist_ok=True)
            (self.root / path).symlink_to(target)

    def live(self) -> None:
        random = self.random
        for number in range(random.choice([2, 2, 3])):
            for _ in range(random.randint(1, 3) if number else 0):
                self._edit()
            targets = self.graph.some_results() if random.random() < 0.15 else self.graph.results()
            self._run(targets, is_disturbed=random.random() < 0.3)
        for path in sorted(self.graph.removed):
            self._restore(path)
        if not self.is_settled:
            self._run(self.graph.results())

    def _tell(self, kind: str, details: str = "") -> None:
        self.tally[kind] += 1
        self.story.append(f"{kind} {details}".rstrip())

    def _run(self, targets: list[str], is_disturbed: bool = False) -> None:
        graph, was_settled = self.graph, self.is_settled
        noise = graph.word()
        (self.outside / "noise").write_text(noise)
        run = self._start(targets, is_disturbed)
        was_disturbed = is_disturbed and self._disturb(run)
        status, ran = self._finish(run)
        graph.noise |= dict.fromkeys(ran, noise)
        if was_settled and ran:
            raise Fault("it ran tasks though nothing that matters had changed")
        try:
            expected = {path: graph.expected(path) for path in targets}
        except Missing as missing:
            if status == 0:
                raise Fault(f"it exited with 0 though {missing} is missing") from None
            return
        if status != 0 and not was_disturbed:
            raise Fault("it failed though nothing is wrong")
        if status != 0:
            self.is_settled = False
            return
        self._compare(expected)
        self.tally["compared with the oracle"] += 1
        if not was_settled:
            if self._finish(self._start(targets)) != (0, []):
                raise Fault("a run with no edit did something")
            self._compare(expected)
        self.is_settled |= targets == graph.results()
        self.needs_records &= not self.is_settled
        self.needs_ctimes &= not self.is_settled
        self.is_new_copy &= not self.is_settled

    def _start(self, targets: list[str], is_held: bool = False) -> Run:
        # With one task at a time, a held run meets its edits at the same points in every replay.
        arguments = ["-j", "1" if is_held else self.random.choice("13"), "--hash-limit", str(self.hash_limit), *targets]
        arguments += ["--file-wait", "2"]  # an output that is altered at once may never look as its task left it
        variables = " ".join(f"{name}={value}" for name, value in self.graph.variables.items())
        self._tell("run", f"{variables} pwflow {' '.join(arguments)}")
        if self.asks_why:
            preview = Run(self.root, ["-ns", *arguments], self.graph.variables, self.outside, False).finish()[1]
            self.story += [f"    ? {line}" for line in preview.splitlines()]
        return Run(self.root, arguments, self.graph.variables, self.outside, is_held)

    def _finish(self, run: Run) -> tuple[int, list[str]]:
        status, output = run.finish()
        ledger = self.outside / "ledger"
        ran = ledger.read_text().split() if ledger.exists() else []
        ledger.unlink(missing_ok=True)
        self.story += [f"    | {line}" for line in output.splitlines()] + [f"    status {status}, ran {ran}"]
        if 'pwflow/cli/main.py", line' in output:
            raise Fault("it ended in a traceback")
        return status, ran

    def _compare(self, expected: dict[str, str]) -> None:
        for path, text in expected.items():
            file = self.root / file_of(path)
            found = file.read_text() if file.exists() else None
            if found != text:
                raise Fault(f"{path} holds {found!r}, and a build from scratch gives {text!r}")
            if path.endswith("/") and os.listdir(file.parent) != [file.name]:
                raise Fault(f"{path} holds files that its task did not make")

    def _disturb(self, run: Run) -> bool:
        """Let a few tasks pass, then edit a file or stop the run. Return whether it came to that."""
        random = self.random
        if not run.hold_after(random.choice([0, 0, 1, 1, 2, 3, 5])):
            return False
        self.story.append(f"  while {run.place}:")
        kind = random.choices(["stop", "fail", "remove", "alter", "edit"], [5, 1, 1, 2, 10])[0]
        if kind == "stop":
            number = random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            self._tell("stop the run", f"with {number.name}")
            run.stop(number)
        elif kind == "fail":
            self._tell("make the task fail")
            run.fail_task()
        elif kind == "remove":
            self._remove_source(is_during_run=True)
        elif kind == "alter":  # what changes while its own task runs cannot be told from that task's work
            self._alter_output(but=run.place.split()[0])
        else:
            self._edit_during(run)
        return True

    def _edit_during(self, run: Run) -> None:
        random, path = self.random, self._some_source()
        old, times = self.graph.sources[path], self._times(path)
        self._change(path)
        self.tally["edit during a run"] += 1
        if random.random() < 0.5 and run.hold_after(random.randint(0, 2)):
            self.story.append(f"  while {run.place}:")
            self._put_back(path, old, times)

    def _edit(self) -> None:
        edits = [self._change_source] * 5 + [self._alter_output, self._delete_output, self._change_step] * 2
        edits += [self._change_variable, self._change_script, self._change_order, self._change_folder]
        edits += [self._remove_source, self._change_and_put_back, self._do_no_harm, self._relocate, self._delete_state]
        if self.graph.removed and self.random.random() < 0.5:
            self._restore(min(self.graph.removed))
        self.random.choice(edits)()

    def _changed(self) -> None:
        self.is_settled, self.needs_records = False, True

    def _save(self, path: str, times: tuple[int, int] | None = None, by_rename: bool = False) -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        written = self.outside / "edited" if by_rename else file
        written.write_text(self.graph.content(path))
        if path in SHELL_SCRIPTS and not os.access(written, os.X_OK):
            written.chmod(0o755)
        if times:
            os.utime(written, ns=times)
        if by_rename:
            written.rename(file)

    def _times(self, path: str) -> tuple[int, int]:
        status = (self.root / path).stat()
        return status.st_atime_ns, status.st_mtime_ns

    def _some_source(self) -> str:
        """Most often one that some task names."""
        graph = self.graph
        named = " ".join(str([step.inputs, step.uses, step.handed]) for step in graph.steps)
        named += "".join(str(uses) for path, uses in graph.scripts.items() if path in named)
        present = [path for path in graph.sources if path not in graph.removed]
        weights = [10 if path in named or (path.startswith(FOLDER) and FOLDER in named) else 1 for path in present]
        return self.random.choices(present, weights)[0]

    def _change_source(self) -> None:
        self._change(self._some_source())

    def _change(self, path: str) -> None:
        graph, random = self.graph, self.random
        kind = random.choice(["edit", "edit", "edit, same size and mtime,", "edit, older mtime,"])
        by_rename = random.random() < 0.3 and not self.needs_ctimes
        if kind == "edit" and path not in graph.scripts:
            graph.sources[path] = graph.source_text()
        else:
            text = graph.sources[path]
            at = 0 if by_rename or self.is_new_copy else random.randrange(max(len(text) - 6, 1))
            self.needs_ctimes |= len(text) > SAMPLED and at > 0
            graph.sources[path] = text[:at] + graph.word() + text[at + 6 :]
        times = {"edit": None, "edit, older mtime,": (0, random.randrange(10**18))}.get(kind, self._times(path))
        self._save(path, times, by_rename)
        self._tell(kind, path + " by renaming a new file" * by_rename)
        self._changed()

    def _put_back(self, path: str, text: str, times: tuple[int, int]) -> None:
        self.graph.sources[path] = text
        keeps_mtime = self.random.random() < 0.5
        self._save(path, times if keeps_mtime else None)
        self._tell("put back", path + " with its mtime" * keeps_mtime)

    def _is_small(self, path: str) -> bool:
        return len(self.graph.content(path)) <= self.hash_limit and not (
            self.hash_limit == HASH_LIMIT and FOLDER in path
        )

    def _change_and_put_back(self) -> None:
        path = self._some_source()
        old, times, was_settled = self.graph.sources[path], self._times(path), self.is_settled
        self._change(path)
        self._put_back(path, old, times)
        self.is_settled = was_settled and self._is_small(path)

    def _change_variable(self) -> None:
        name = self.random.choice(VARIABLES)
        self.graph.variables[name] = self.graph.word()
        self._tell("change the variable", name)
        self._changed()

    def _change_script(self) -> None:
        path = self._some_source()
        if path in self.graph.scripts:
            self.graph.scripts[path] = self.graph.uses_of_script(path)
            self._save(path)
            self._tell("change what is used by", path)
            self._changed()

    def _change_order(self) -> None:
        self.random.shuffle(self.graph.columns)
        self._save(ORDER)
        self._tell("reorder", ORDER)
        self._changed()

    def _change_folder(self) -> None:
        """Add a file to a directory input or to what a glob matches, or take that file away again."""
        path = self.random.choice([FOLDER + "sub/more", TESTED])
        if self.graph.sources.pop(path, None):
            (self.root / path).unlink()
            self._tell("take away", path)
        else:
            self.graph.sources[path] = self.graph.source_text()
            self._save(path)
            self._tell("add", path)
        self._changed()

    def _change_step(self) -> None:
        graph, random = self.graph, self.random
        index = random.randrange(len(graph.steps))
        step = graph.steps[index]
        kind = random.choice(["salt", "inputs", "uses", "atomic"][: 1 if step.style in ("link", "constant") else 4])
        if kind == "salt":
            step.salt += 1
        elif kind == "atomic":
            step.atomic = not step.atomic
        elif kind == "uses":
            step.uses = [*step.uses[1:], graph.some_use(step, index)]
        else:
            step.inputs = [*step.inputs[random.randint(0, 1) :], graph.some_input(index)]
            random.shuffle(step.inputs)
        self._save("Workflowfile")
        self._tell("change a task", f"{step.name}: its {kind}")
        self._changed()

    def _remove_source(self, is_during_run: bool = False) -> None:
        path = self._some_source()
        # A script that is running may have consumed its own input, so that removal cannot be told from the user's.
        steps = self.graph.steps if is_during_run else []
        scripted = [step for step in steps if step.uses or step.handed or "awk" in str(step.append)]
        if any(path in str([step.inputs, step.needs]) or not path.startswith("in/") for step in scripted):
            return
        # A directory input keeps its one file, and the glob one match.
        if not self.graph.removed and not path.startswith(FOLDER) and "more" not in path:
            self.graph.removed.add(path)
            (self.root / path).unlink()
            self._tell("remove the source", path)
            self._changed()

    def _restore(self, path: str) -> None:
        self.graph.removed.remove(path)
        self._save(path)
        self._tell("restore", path)
        self._changed()

    def _some_output(self, but: str = "") -> str | None:
        outputs = [path for step in self.graph.steps if step.name != but for path in step.outputs]
        made = [path for path in outputs if (self.root / file_of(path)).exists()]
        return self.random.choice(made) if made else None

    def _delete_output(self) -> None:
        if path := self._some_output():
            (shutil.rmtree if path.endswith("/") else os.unlink)(self.root / path)
            self._tell("delete the output", path)
            self.is_settled = False

    def _alter_output(self, but: str = "") -> None:
        path = self._some_output(but)
        if not path or (file := self.root / file_of(path)).is_symlink():
            return
        text, times = file.read_text(), self._times(file_of(path))
        kind = self.random.choice(["to another size", "to the same size", "to the same size and mtime"])
        if path.endswith("/") and kind == "to another size":
            file = file.with_name("stray")
        file.write_text("by hand!" + text[8:] + "more" * (kind == "to another size"))
        if kind.endswith("mtime"):
            os.utime(file, ns=times)
        self._tell("alter the output", f"{path} {kind}")
        self._changed()

    def _do_no_harm(self) -> None:
        path, kind = self._some_source(), self.random.choice(["touch", "chmod", "log", "comment", "variable"])
        if kind == "touch" and self._is_small(path):
            os.utime(self.root / path)
        elif kind == "chmod" and not self.needs_ctimes:
            (self.root / path).chmod((self.root / path).stat().st_mode ^ 0o020)
        elif kind == "variable":
            self.graph.variables["UNUSED"] = self.graph.word()
        elif kind in ("log", "comment"):
            path = LOG if kind == "log" else "Workflowfile"
            with (self.root / path).open("a") as file:
                file.write("# a note\n")
        else:
            return
        self._tell("harmless edit:", f"{kind} {path if kind != 'variable' else 'UNUSED'}")

    def _relocate(self) -> None:
        if self.needs_ctimes:
            return
        old, self.root = self.root, self.root.with_name(self.root.name + "2")
        if self.random.random() < 0.5:
            old.rename(self.root)
            self._tell("move the project")
        else:
            shutil.copytree(old, self.root, symlinks=True)
            self.is_new_copy = True
            self._tell("copy the project")

    def _delete_state(self) -> None:
        """Only where mtimes are enough to go on. The run that follows adopts the outputs, or redoes them."""
        if not self.needs_records and all(step.style != "noisy" for step in self.graph.steps):
            shutil.rmtree(self.root / ".pwflow", ignore_errors=True)
            self._tell("delete .pwflow")
            self.is_settled = False
            self._run(self.graph.results())


def _try(keep: Path | None, asks_why: bool, seed: int) -> tuple[Counter[str], str | None]:
    """What happened how often, and the story if it ended in a fault."""
    with tempfile.TemporaryDirectory(prefix="history-") as folder:
        history = History(seed, Path(folder), asks_why)
        try:
            history.live()
        except (Fault, TimeoutError) as fault:
            if keep:
                shutil.copytree(history.root, keep / str(seed), symlinks=True, dirs_exist_ok=True)
            steps = [f"  {step}" for step in history.graph.steps]
            return history.tally, "\n".join([f"Seed {seed}: {fault}", *steps, *history.story, ""])
    return history.tally, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)) + 1)
    parser.add_argument("--keep", type=Path, help="copy the project of each failed history into this folder")
    parser.add_argument("--why", action="store_true", help="add to the story what -n says before each run")
    options = parser.parse_args()
    attempt = partial(_try, options.keep, options.why)
    seeds = range(options.seed, options.seed + options.count)
    total: Counter[str] = Counter()
    failed, started = [], time.monotonic()
    with ProcessPoolExecutor(options.jobs, get_context("fork"), forked_command.prepare) as pool:
        for seed, (tally, story) in zip(seeds, pool.map(attempt, seeds), strict=True):
            total += tally
            if story:
                failed.append(seed)
                print(story if len(failed) <= _MOST_STORIES else story.partition("\n")[0], flush=True)
    for kind, count in total.most_common():
        print(f"{count:9,} {kind.rstrip(',:')}")
    print(f"{len(seeds):,} histories, {len(failed):,} failed, in {time.monotonic() - started:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
