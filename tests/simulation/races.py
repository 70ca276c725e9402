"""Which seeds speculate, and the private folders in which their attempts write."""

from random import Random

from pwflow.config.copy_table import CopyIfSmall, CopyTable
from pwflow.scheduler.messages import Policy
from tests.simulation.workflow import FILE, Task

_FROM_THE_START = (None, None, CopyIfSmall(2), CopyTable((0,), (0,), ((3,),)))


class Races:
    def __init__(self, seed: int, tasks: list[Task]) -> None:
        self.random = Random(f"{seed} races")
        self.is_on = self.random.random() < 0.3
        for task in tasks if self.is_on else ():
            is_eligible = task.kind == FILE and task.request.nodes == 1 and not task.request.resumes
            task.may_copy = is_eligible and self.random.random() < 0.85
        self.folders: dict[object, dict] = {}
        """Those that exist, each with its order."""
        self._swept: set[object] = set()

    def add_to(self, policy: Policy) -> Policy:
        if not self.is_on or self.random.random() < 0.1:
            return policy
        return policy._replace(speculate=True, from_the_start=self.random.choice(_FROM_THE_START))

    def sweep(self, folders: tuple) -> None:
        self._swept.update(folders)
        for folder in folders:
            self.folders.pop(folder, None)

    def left_by(self, task: Task) -> list[dict]:
        """Without those made after they were swept, which only their own hosts can remove."""
        return [order for name, order in self.folders.items() if order["task"] is task and name not in self._swept]
