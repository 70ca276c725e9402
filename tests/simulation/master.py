"""One run: the real core, with glue that follows master/ and holds each action against what really happened."""

from collections import Counter, deque
from math import inf

from pwflow.master.races import SpeculativeAttempts
from pwflow.model.frontend import TaskSpec
from pwflow.scheduler import messages as m
from pwflow.scheduler.invariants import validate
from pwflow.scheduler.messages import Policy
from pwflow.scheduler.scheduler import OVER, WORKING, Scheduler
from tests.simulation.allocator import Allocator
from tests.simulation.fleet import SILENCE, Connections
from tests.simulation.places import Places
from tests.simulation.records import FrontEnd, Journal, Success, Unfinished
from tests.simulation.workflow import FILE, Task
from tests.simulation.world import Violation, World

_GRACE = 1.0
_MOST_EVENTS = 20_000


class Run:
    def __init__(self, world: World, journal: Journal, policy: Policy, use_invariants: bool) -> None:
        self._world = world
        self._journal = journal
        self._policy = policy
        self._use_invariants = use_invariants
        self.front = FrontEnd(world, journal, policy.speculate)
        hosts = []
        for machine in (each for each in world.machines if each.lifetime == inf):
            sizes = (machine.cores, machine.mem, len(machine.gpus)) if world.random.random() < 0.5 else (None,) * 3
            hosts.append(m.HostShape(machine.name, *sizes, machine.labels, machine.is_local, machine.only_local_tasks))
        self.core = Scheduler(hosts, policy, stories=world.log is not None)
        self.connections = Connections(world, self)
        self.allocator = Allocator(world, self)
        self.places = Places(world, self)
        self.has_ended = self.is_stopping = False
        self.safe_at = 0.0
        """Once it has ended: when whatever it left behind is sure to be paused."""
        self.started: list[Task] = []
        self.failed: list[Task] = []
        self._check_delay = world.random.choice((0, 0, 0.05))
        self._events: deque[m.Event] = deque()
        self._handled = 0
        self._step_is_due = False
        self._deadline: float | None = None
        self._checks: list[m.Check] = []
        self._deleting: set[Task] = set()
        self._orders: dict[int, dict] = {}
        self._unsent: dict[int, list[dict]] = {}
        self._must_sync = False
        self._accepted: set[Task] = set()
        self._fenced: set[tuple[Task, str]] = set()
        self._speculative = SpeculativeAttempts()
        self.ever_lost: set[int] = set()
        self._up: set[int] = set()
        self._retired: set[int] = set()
        self._failures: Counter[int] = Counter()

    @property
    def has_succeeded(self) -> bool:
        return self.core.state == OVER and not (self.is_stopping or self.core.target_lost)

    def begin(self) -> None:
        for machine in self._world.machines:
            if machine.is_local:
                self.connections.swept.add(machine.name)
                for worker in list(machine.workers):
                    worker.die()
        self._world.lost_files.clear()
        self.allocator.begin()
        targets = self._world.workflow.targets
        self.post(m.Planned(self.front.plan(targets), [self.front.ids[task] for task in targets]))

    def end(self) -> None:
        """Also when the master is killed."""
        self.has_ended = True
        self.safe_at = self._world.now + SILENCE
        self.connections.close()

    def interrupt(self, how: str) -> None:
        self.is_stopping = True
        self.post(m.Stop(how))
        self._world.at(self._world.now + _GRACE + 5, self.connections.drop_all)

    def post(self, event: m.Event | None = None) -> None:
        if event is not None:
            self._events.append(event)
        if not self._step_is_due:
            self._step_is_due = True
            self._world.within(0.004, self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if self.has_ended:
            return
        world, core = self._world, self.core
        while self._events:
            self._handle(self._events.popleft())
        while self._checks and core.state == WORKING and not self.is_stopping:
            check = self._checks.pop()
            if self.front.tasks[check.task.id] in self._deleting:
                world.within(0.05, self._ask, check)
            else:
                self._handle(self._check(check))
        self._handle(m.Tick(world.now))
        if self._must_sync:
            self._journal.sync()
            self._must_sync = False
        for host, messages in self._unsent.items():
            self.connections.send(host, messages)
        self._unsent = {}
        if core.state == OVER:
            for task in self._deleting:
                world.disk.pop(task, None)
            self._journal.sync()
            self._check_nothing_is_left()
            self.end()
        elif self._checks and core.state == WORKING:
            self.post()
        elif (deadline := core.deadline()) is not None and deadline != self._deadline:
            self._deadline = deadline
            world.at(deadline, self.post)

    def _check_nothing_is_left(self) -> None:
        for order in self._world.races.folders.values():
            if order["private"][0] is self and order["host"] not in self.ever_lost:
                raise Violation(f"a loser of {order['task'].name} has left its private folder", order["task"])

    def finished(self, message: dict) -> None:
        if message["id"] in self._orders:
            self.post(self._speculative.finished(message))

    def _handle(self, event: m.Event) -> None:
        world = self._world
        self._handled += 1
        if self._handled > _MOST_EVENTS:
            raise Violation("livelock: the run does not end")
        if type(event) is m.HostUp:
            self._up.add(event.host)
        elif type(event) is m.HostLost:
            self._up.discard(event.host)
            self.ever_lost.add(event.host)
        elif type(event) is m.Drain:
            self._retired.add(event.host)
        elif type(event) is m.FilesLost:
            event = self.places.lose(event.tasks)
            self._accepted -= {self.front.tasks[number] for number in event.tasks}
        elif type(event) is m.Moved:
            self.places.moved(event)
        actions = self.core.handle(event)
        if world.log is not None and (actions or type(event) is not m.Tick):
            world.note(event, *(f"\n{'':15}{action}" for action in actions))
        for action in actions:
            _PERFORMERS[type(action)](self, *([action] if type(action) in (m.Check, m.Start) else action))
        if self._use_invariants:
            validate(self.core)

    def _task(self, spec: TaskSpec) -> Task:
        return self.front.tasks[spec.id]

    def _name(self, host: int) -> str:
        return self.connections.machines[host].name

    def _ask(self, check: m.Check) -> None:
        self._checks.append(check)
        self.post()

    def _on_check(self, check: m.Check) -> None:
        if self._check_delay:
            self._world.within(self._check_delay, self._ask, check)
        else:
            self._checks.append(check)

    def _check(self, check: m.Check) -> m.Event:
        world, front, task, node = self._world, self.front, self._task(check.task), self.core.graph.tasks[check.task.id]
        if node.awaits_expansion:
            world.check_whole(front.inputs(task), task)
            world.reached["gate expanded"] += 1
            return m.Grew(node.id, front.plan(task.late), [front.ids[dep] for dep in task.late])
        if node.group:
            return m.UpToDate(node.id)
        if task.kind == FILE and front.is_fresh(task):
            present = task in world.disk
            if not present:
                world.reached["temp revived" if check.wanted else "temp dormant"] += 1
            if present or not check.wanted:
                return m.UpToDate(node.id, present)
        record = self._journal.records.get(task)
        fence = None
        if isinstance(record, Unfinished) and record.run is not self and record.run.safe_at > world.now:
            for name in record.hosts:
                if not fence and name not in self.connections.swept and (task, name) not in self._fenced:
                    world.reached["fenced for a dead master"] += 1
                    self._fenced.add((task, name))
                    fence = (
                        next((host.id for host in self.core.hosts.by_id if host.name == name), None),
                        record.run.safe_at,
                    )
        return m.MustRun(
            node.id, task.request, task.seconds / 2 if task.family == "b" else None, fence, *self.places.of(node)
        )

    def _on_start(self, attempt: m.Start) -> None:
        task, host, reached = self._task(attempt.task), attempt.host, self._world.reached
        if host in self._retired or (self.core.target_lost and self._policy.on_failure != "continue"):
            raise Violation(f"{task.name} is sent to a retired or leaving host, or after the run has failed", task)
        order = {
            "op": "run",
            "id": attempt.id,
            "attempt": {"id": attempt.id},
            "slot": {"group": attempt.slot_group, "width": attempt.width},
            "task": task,
        }
        order.update(inputs=self.front.inputs(task), mem=attempt.mem, gpus=attempt.gpus)
        members = [member.id for member in attempt.gang] or [attempt.id]
        order.update(host=host, team=(self, members[0]), rank=members.index(attempt.id))
        self.allocator.check_time(attempt)
        self.places.check(attempt, order["inputs"])
        if attempt.ahead:
            order["slot"]["ahead"] = True
            reached["follower" if attempt.follows else "backlog"] += 1
        if attempt.follows:
            order["slot"]["after"] = attempt.follows
        if attempt.mem > task.request.mem:
            reached["memory doubled"] += 1
        chooser = self.core.placement.chooser
        if any(line.shares for line in chooser.reserved.values()):
            reached["hosts held for a gang"] += 1
        elif chooser.reserved:
            reached["host reserved"] += 1
        if chooser.reserving_limits:
            reached["limit reserved"] += 1
        self._orders[attempt.id] = order
        self._unsent.setdefault(host, []).append(order)
        self._record_start(attempt, order)
        self._must_sync = True
        self.started.append(task)

    def _record_start(self, attempt: m.Start, order: dict) -> None:
        """After frontends/workflowfile/building/job.py: the attempts of a race share one record."""
        task, record = self._task(attempt.task), self._journal.records.get(self._task(attempt.task))
        hosts = ("several" if attempt.gang else self._name(attempt.host),)
        private = record.private if isinstance(record, Unfinished) else ()
        order.update(earlier=record, stale_folders=private)
        if attempt.copy_of:
            self._world.reached["copy"] += 1
            order["copied"] = self._orders[attempt.copy_of]["copied"] = True
            if not task.may_copy:
                raise Violation(f"{task.name} is copied although it may not be", task)
            rival = self._orders[attempt.copy_of]
            order.update(earlier=rival["earlier"], stale_folders=rival["stale_folders"])
            hosts = record.hosts + hosts
        if attempt.may_copy:
            order["private"] = self, attempt.id
            private += (order["private"],)
            order["asks"] = True
            self._speculative.add(attempt, order["private"])
        self._journal.put(task, Unfinished(self, hosts, private))

    def _record_end(self, task: Task, is_cleared: bool) -> None:
        record = self._journal.records[task]
        self._journal.put(task, Unfinished(self, (), () if is_cleared else record.private))

    def _on_began(self, attempt: m.Start) -> None:
        task = self._task(attempt.task)
        if task.request.nodes > 1:
            self._world.reached["gang"] += 1
            hosts = {
                host for host, sent in self._unsent.items() for order in sent if order.get("team") == (self, attempt.id)
            }
            if len(hosts) != task.request.nodes:
                raise Violation(f"{task.name} begins on {len(hosts)} of its hosts", task)

    def _close(self, attempt: m.Start) -> list[dict]:
        """The orders of all its members."""
        self._speculative.forget(attempt)
        return [self._orders.pop(member.id) for member in attempt.gang or [attempt]]

    def _on_recall(self, host: int, ids: list[int]) -> None:
        self._world.reached["recall while working" if self.core.state == WORKING else "recall to stop"] += 1
        for number in ids:
            self._orders[number]["recalled"] = True
        self._unsent.setdefault(host, []).append({"op": "recall", "ids": ids})

    def _on_cancel(self, attempt: m.Start, at_once: bool) -> None:
        message = {"op": "cancel", "id": attempt.id, "grace": 0 if at_once else _GRACE}
        self._unsent.setdefault(attempt.host, []).append(message)

    def _on_verdict(self, attempt: m.Start, may_publish: bool, is_beaten: bool) -> None:
        self._orders[attempt.id]["may publish"] = may_publish
        if not may_publish:
            self._orders[attempt.id]["out"] = True
        self._unsent.setdefault(attempt.host, []).append(
            self._speculative.verdict(m.Verdict(attempt, may_publish, is_beaten))
        )

    def _on_dismiss(self, attempt: m.Start, outcome: str, _: float) -> None:
        task, order = self._task(attempt.task), self._close(attempt)[0]
        order["out"] = True
        self._world.reached[{"cancelled": "loser stopped", "lost": "loser lost"}.get(outcome, "dropped out")] += 1
        if "made" in order:
            raise Violation(f"an attempt of {task.name} is dismissed although it has published", task)

    def _on_accept(self, attempt: m.Start, _: float) -> None:
        task, orders = self._task(attempt.task), self._close(attempt)
        order = orders[0]
        if task in self._accepted or not all("made" in each for each in orders):
            raise Violation(f"an attempt of {task.name} is accepted that is its second, or has not succeeded", task)
        if "recalled" in order:
            self._world.reached["recall came too late"] += 1
        if attempt.copy_of:
            self._world.reached["copy won"] += 1
        self._accepted.add(task)
        self._failures[attempt.host] = 0
        self.front.known[task] = order["made"]
        self._journal.put(task, Success(task.version, self.front.versions(order["inputs"]), order["made"]))

    def _on_reject(self, attempt: m.Start, outcome: str, again: bool, _: m.Start | None) -> None:
        order = self._close(attempt)[0]
        self._world.reached[f"attempt {outcome}"] += 1
        if attempt.gang:
            self._world.reached["gang lost" if outcome == "lost" else "gang stopped"] += 1
        if outcome == "evicted" and not again and self.core.state == WORKING:
            self._world.reached["can never finish"] += 1
        if outcome != "lost":
            self._failures[attempt.host] += 1
            self._record_end(self._task(attempt.task), "cleared" in order)
        elif order.get("may publish"):
            self._world.reached["lost with leave to publish"] += 1
        elif "ahead" in order["slot"]:
            self._world.reached["follower lost" if "after" in order["slot"] else "backlog lost"] += 1
        elif not again:
            self._world.reached["too many hosts lost"] += 1

    def _on_withdraw(self, attempt: m.Start) -> None:
        task, order = self._task(attempt.task), self._close(attempt)[0]
        if attempt.gang:  # unlike real ones, these members do not wait for each other before they start
            self._record_end(task, is_cleared=False)
            return
        if "made" in order or any(process.order is order for process in self._world.processes):
            raise Violation(f"an attempt of {task.name} is withdrawn although it has started", task)
        kind = "follower returned" if "after" in order["slot"] else "backlog returned"
        self._world.reached["input late" if "turned back" in order else kind] += 1
        if "copied" in order:
            self._record_end(task, is_cleared=False)
        else:
            self._journal.put(task, order["earlier"])

    def _on_fail(self, spec: TaskSpec, cause: str | None, excused: bool, _: float) -> None:
        self._world.reached["optional input failed" if excused else "task failed"] += 1
        self.failed.append(self._task(spec))

    def _on_abandon(self, spec: TaskSpec) -> None:
        self.front.abandoned.add(self._task(spec))

    def _on_delete(self, spec: TaskSpec) -> None:
        def delete() -> None:
            if not self.has_ended:
                self._deleting.remove(self._task(spec))
                self._world.delete(self._task(spec))

        self._world.reached["temp deleted"] += 1
        self._accepted.discard(self._task(spec))
        self._deleting.add(self._task(spec))
        self._world.within(0.05, delete)

    def _on_retire(self, host: int, failures: int) -> None:
        self._world.reached["host retired"] += 1
        self._retired.add(host)
        if all(self.connections.machines[other].only_local_tasks for other in self._up - self._retired):
            raise Violation(f"the last host, {self._name(host)}, is retired")
        if self._failures[host] <= self._policy.host_failures:
            raise Violation(f"{self._name(host)} is retired after only {self._failures[host]} failures in a row")

    def _on_drained(self, host: int) -> None:
        self._world.reached["host drained"] += 1
        self._up.discard(host)
        self._retired.add(host)
        if worker := self.connections.workers.get(host):
            if busy := [process.task for process in self._world.processes if process.worker is worker]:
                raise Violation(f"{self._name(host)} is let go while it runs {busy[0].name}", busy[0])
            self.connections.drop(worker)

    def _on_give_up(self) -> None:
        self._world.reached["no host left"] += 1
        if self.core.hosts.prospects:
            raise Violation("the run gives up while hosts may come")
        self.is_stopping = True

    def _on_connect(self, host: int) -> None:
        self.connections.connect(host)


_PERFORMERS = {
    m.Check: Run._on_check,
    m.Start: Run._on_start,
    m.Began: Run._on_began,
    m.Recall: Run._on_recall,
    m.Cancel: Run._on_cancel,
    m.Verdict: Run._on_verdict,
    m.Dismiss: Run._on_dismiss,
    m.Accept: Run._on_accept,
    m.Reject: Run._on_reject,
    m.Withdraw: Run._on_withdraw,
    m.Fail: Run._on_fail,
    m.Abandon: Run._on_abandon,
    m.Delete: Run._on_delete,
    m.Connect: Run._on_connect,
    m.Retire: Run._on_retire,
    m.Drained: Run._on_drained,
    m.GiveUp: Run._on_give_up,
}
