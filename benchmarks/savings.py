"""The summary's estimate of the time that copies saved, against the truth, which the simulator knows.

python -m benchmarks.savings [--seeds N]

The truth is how much later the first attempts of the tasks would have ended. Nothing here depends on the machine.
"""

import argparse
from random import Random
from statistics import quantiles

from pwflow.config.copy_table import CopyIfSmall, CopyTable
from pwflow.scheduler.messages import Policy, Saving, Start
from pwflow.simulate.simulator import Scenario, Simulator, read_cluster, read_slowdown
from pwflow.simulate.workload import SimulatedTask, Workload

POLICIES = {"late": None, "small": CopyIfSmall(1000), "learned": CopyTable((0, 0.8), (0,), ((2,), (1,)))}
PARETO, SLOW_HOST, JITTER = "pareto:1,3", "hosts:1,10", "uniform:1,1.01"
"""With the last, the tasks' times are not known, so that their own differences look like slowdowns."""


class _Knowing(Simulator):
    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        super().__init__(workload, scenario, seed)
        self._first_ends: dict[int, float] = {}
        self.truth = 0.0

    def seconds_of(self, number: int, factor: float, remote_bytes: int) -> float:
        seconds = super().seconds_of(number, factor, remote_bytes)
        self._first_ends.setdefault(number, self.now + seconds)
        return seconds

    def accept(self, start: Start) -> None:
        super().accept(start)
        self.truth += self._first_ends[start.task.id] - self.now


def judge(policy: str, slowdown: str, stages: int, width: int, seed: int) -> tuple[Saving, float]:
    """Stages of one rule's tasks, of 5 to 15 s, on 8 hosts of 4 cores. Returns the estimate and the truth."""
    random, tasks = Random(seed), list[SimulatedTask]()
    for _ in range(stages):
        first = len(tasks)
        tasks += [
            SimulatedTask("task", "rule", random.uniform(5, 15), [first - 1] if first else []) for _ in range(width)
        ]
        tasks.append(SimulatedTask("stage", None, 0.0, range(first, len(tasks))))
    scenario = Scenario(
        read_cluster("8x4"),
        Policy(speculate=True, from_the_start=POLICIES[policy]),
        slowdown=read_slowdown(slowdown),
        knows_times=slowdown != JITTER,
    )
    simulator = _Knowing(Workload("stages", tasks), scenario, seed)
    simulator.run()
    saving = simulator.scheduler.savings()
    assert saving
    return saving, simulator.truth


def _cell(results: list[tuple[Saving, float]]) -> str:
    ratios = [saving.seconds / max(truth, 1e-9) for saving, truth in results if saving.seconds]
    text = f"{sum(truth for _, truth in results) / len(results):,.0f} s; {len(ratios) / len(results):.0%}"
    if len(ratios) > 1:
        deciles = quantiles(ratios, n=10, method="inclusive")
        text += f"; {deciles[4]:.2f} ({deciles[0]:.2f}-{deciles[8]:.2f})"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = range(max(1, parser.parse_args().seeds))
    print("The mean truth; the runs that claim a saving; the claim over the truth: median (10th-90th percentile)")
    for slowdown in PARETO, SLOW_HOST, JITTER:
        for stages, width in (20, 24), (2, 24), (20, 8):
            cells = (_cell([judge(policy, slowdown, stages, width, seed) for seed in seeds]) for policy in POLICIES)
            print(f"| {slowdown} | {stages} x {width} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
