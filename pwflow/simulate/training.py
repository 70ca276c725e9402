"""Learns how many copies to start, by Q-learning over the decisions of simulated runs.

A decision's state is the cell of its load and demand, and the next state is that of the next decision. Its cost is the
task's running time as a multiple of its own, plus a price for the cores that it held. That price is the slowdown of the
tasks that waited meanwhile, or that found no core for a copy. One decision moves the load too little for such harm to
show in the next state.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import cycle
from random import Random

from pwflow.config.copy_table import MOST_COPIES, CopyTable
from pwflow.model.frontend import TaskId
from pwflow.scheduler.messages import Start
from pwflow.simulate.simulator import Scenario, Simulator
from pwflow.simulate.workload import Workload, demands_of

Cell = tuple[int, int]

_LOADS = (0.0, 0.4, 0.6, 0.7, 0.8, 0.9)
_QUANTILES = (0.3, 0.6, 0.9)
_DISCOUNT = 0.5
_EXPLORATION = 0.5, 0.1
_LEAST_STEP = 1 / 2000
_LEAST_TRIES = 20
_ACTIONS = range(MOST_COPIES + 1)


def train(workload: Workload, scenarios: Sequence[Scenario], episodes: int) -> CopyTable:
    """Training uses negative seeds, so no comparison is run on the luck that the table was learned from."""
    tasks = [task for task in workload.tasks if task.seconds]
    demands = sorted(demands_of(tasks, [task.seconds for task in tasks], scenarios[0].hosts))
    edges = {0.0, *(float(f"{demands[int(share * len(demands))]:.3g}") for share in _QUANTILES)}
    learner, runs = _Learner(CopyTable(_LOADS, tuple(sorted(edges)), ())), episodes * len(scenarios)
    for number, scenario in zip(range(runs), cycle(scenarios)):
        first, last = _EXPLORATION
        learner.begin_episode(first + (last - first) * number / max(1, runs - 1))
        policy = scenario.policy._replace(speculate=True, from_the_start=learner)
        _Episode(workload, scenario._replace(policy=policy), -1 - number, learner).run()
    return learner.table()


class _Learner:
    """A copy policy that sometimes explores, and learns the cost of each number of copies in each cell."""

    def __init__(self, grid: CopyTable) -> None:
        self._grid = grid
        self._random = Random(0)
        self._values: defaultdict[tuple[Cell, int], float] = defaultdict(float)
        self._tries: Counter[tuple[Cell, int]] = Counter()
        self._mean_cost, self._costs = 0.0, 0
        # The sum and count of the tasks' own costs, by the number of copies that did start.
        self._own_costs: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0])
        self.begin_episode(0.0)

    def begin_episode(self, exploration: float) -> None:
        self._exploration = exploration
        self._cells: list[Cell] = []
        self._decisions: dict[int, tuple[int, int]] = {}
        self.latest: list[tuple[int, int, float]] = []  # the decisions at this instant: task, copies and demand

    def copies(self, task: TaskId, demand: float, load: float) -> int:
        cell = self._grid.cell(demand, load)
        action = self._random.choice(_ACTIONS) if self._random.random() < self._exploration else self._best(cell)
        self._decisions[task] = len(self._cells), action
        self._cells.append(cell)
        self.latest.append((task, action, demand))
        return action

    def _best(self, cell: Cell) -> int:
        """The cheapest number of copies, or 0 where too little is known."""
        known = [action for action in _ACTIONS if self._tries[cell, action] >= _LEAST_TRIES]
        return min(known, key=lambda action: self._values[cell, action]) if 0 in known else 0

    def gain_of_another(self, copies: int) -> float:
        (fewer, few), (more, many) = self._own_costs[copies], self._own_costs[copies + 1]
        return max(0.0, fewer / few - more / many) if min(few, many) >= _LEAST_TRIES else 0.0

    def learn(self, task: TaskId, copies: int, own: float, charge: float) -> None:
        if task not in self._decisions:
            return
        cost, sums = own + charge, self._own_costs[copies]
        sums[:] = sums[0] + own, sums[1] + 1
        position, action = self._decisions.pop(task)
        key, following = (self._cells[position], action), self._cells[min(position + 1, len(self._cells) - 1)]
        self._costs += 1
        self._tries[key] += 1
        # With the mean cost taken off, values stay near their start, and those of rare actions are not flattered.
        self._mean_cost += (cost - self._mean_cost) / self._costs
        target = cost - self._mean_cost + _DISCOUNT * self._values[following, self._best(following)]
        self._values[key] += max(1 / self._tries[key], _LEAST_STEP) * (target - self._values[key])

    def table(self) -> CopyTable:
        rows, columns = range(len(self._grid.loads)), range(len(self._grid.demands))
        return self._grid._replace(rows=tuple(tuple(self._best((row, column)) for column in columns) for row in rows))


class _Episode(Simulator):
    """A simulated run that tells the learner what each of its decisions has cost."""

    def __init__(self, workload: Workload, scenario: Scenario, seed: int, learner: _Learner) -> None:
        super().__init__(workload, scenario, seed)
        self._learner = learner
        self._cores = scenario.cores
        self._waiting: set[int] = set()
        self._waiting_cost = 0.0  # the slowdown that the waiting tasks gather in a second
        self._scarcity = 0.0  # what a second of a core would have been worth to the last task that decided on copies
        self._price = 0.0  # the price of holding one core from the start until now
        self._copies: Counter[int] = Counter()
        self._price_at_start: dict[int, float] = {}
        self._charges: defaultdict[int, float] = defaultdict(float)
        self._first_began: dict[int, float] = {}

    def advance(self, now: float) -> None:
        if decisions := self._learner.latest:
            denied = ((self._copies[task], demand) for task, wanted, demand in decisions if self._copies[task] < wanted)
            self._scarcity = max((self._learner.gain_of_another(got) / demand for got, demand in denied), default=0.0)
            decisions.clear()
        self._price += (now - self.now) * (self._scarcity + bool(self._waiting) * self._waiting_cost / self._cores)
        super().advance(now)

    def check(self, number: TaskId) -> None:
        super().check(number)
        if self.tasks[number].seconds and number not in self._waiting:
            self._waiting.add(number)
            self._waiting_cost += 1 / self.tasks[number].seconds

    def begin(self, start: Start) -> None:
        super().begin(start)
        number = start.task.id
        self._price_at_start[start.id] = self._price
        self._copies[number] += start.copy_of is not None
        if number in self._waiting:
            self._waiting.remove(number)
            self._waiting_cost -= 1 / self.tasks[number].seconds
            self._first_began[number] = self.now

    def release(self, start: Start, cores: float) -> None:
        self._charges[start.task.id] += cores * (self._price - self._price_at_start.pop(start.id, self._price))

    def accept(self, start: Start) -> None:
        super().accept(start)
        number = start.task.id
        own = (self.now - self._first_began.pop(number)) / self.tasks[number].seconds
        self._learner.learn(number, min(self._copies[number], MOST_COPIES), own, self._charges.pop(number))
