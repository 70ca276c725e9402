"""Watches what the scheduler is told and what it answers, and holds each action against what has really happened."""

from collections import Counter
from math import inf

from pwflow.model.frontend import TaskSpec
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import WORKING, Scheduler
from tests.scheduler.invariants import validate
from tests.simulation.workflow import Task
from tests.simulation.world import HALF_WRITTEN, Violation, World

_MOST_EVENTS = 20_000


class Facts:
    """What has really become of one attempt. The worker sets the first line of flags, and the referee the second."""

    has_started = has_succeeded = was_late = False
    has_lost = may_publish = was_recalled = False

    def __init__(self, start: m.Start, gang: list["Facts"]) -> None:
        self.start = start
        self.gang = gang
        """The members of its multi-node task by rank, or else only itself."""
        gang.append(self)


class WatchedScheduler(Scheduler):
    """The real scheduler. It is given its events one by one, so that the referee sees the state after each."""

    def __init__(self, hosts: list[m.HostShape], policy: m.Policy, referee: "Referee", stories: bool) -> None:
        super().__init__(hosts, policy, stories)
        self._referee = referee

    def handle(self, *events: m.Event) -> list[m.Action]:
        actions = []
        for event in events:
            if type(event) is not m.Tick:
                self._referee.before(event)
            answer = super().handle(event)
            self._referee.after(event, answer)
            actions += answer
        return actions


class Referee:
    def __init__(self, world: World, run, validate_every: int) -> None:
        self._world = world
        self._reached = world.reached
        self._run = run
        self._validate_every = validate_every
        self._events = 0
        self._has_news = False
        self.attempts: dict[int, Facts] = {}
        self.started: list[Task] = []
        self.has_given_up = False
        self.failed: list[Task] = []
        self._accepted: set[Task] = set()
        self._holder: dict[int, int] = {}
        """For each task whose inputs lie on just one host, that host."""
        self._prospects: set[m.Prospect] = set()
        self._up: set[int] = set()
        self._ever_up: set[int] = set()
        self._ever_lost: set[int] = set()
        self._retired: set[int] = set()
        self._failures: Counter[int] = Counter()

    def _task(self, spec: TaskSpec) -> Task:
        return self._run.front.tasks[spec.id]

    def before(self, event: m.Event) -> None:
        match event:
            case m.MustRun(task=task, near=near, fence=fence):
                self._reached["fenced for a dead master"] += bool(fence)
                self._note_holder(task, near)
            case m.Moved(task, near) if self._run.scheduler.task_status(task).is_ready:
                self._note_holder(task, near)
            case m.FilesLost(tasks):
                self._accepted -= {self._run.front.tasks[task] for task in tasks}
            case m.Preempted():
                self._reached["start preempted"] += 1
            case m.HostUp(host):
                self._reached["host returned"] += host in self._ever_up
                self._up.add(host)
                self._ever_up.add(host)
            case m.HostLost(host):
                self._up.discard(host)
                self._ever_lost.add(host)
            case m.Drain(host):
                self._retired.add(host)
            case m.Expect(prospect):
                self._prospects.add(prospect)
            case m.Unexpect(prospect):
                self._prospects.discard(prospect)

    def _note_holder(self, task: int, near: m.InputBytes) -> None:
        self._holder.pop(task, None)
        if len(near) == 1:
            self._holder[task] = near[0][0]

    def after(self, event: m.Event, actions: list[m.Action]) -> None:
        is_quiet = type(event) is m.Tick and not actions
        if is_quiet and not self._has_news:  # one of the master's many timers has fired
            return
        self._has_news = type(event) is not m.Tick
        self._events += 1
        if self._events > _MOST_EVENTS:
            raise Violation("livelock: the run does not end")
        if self._world.log is not None and not is_quiet:
            self._world.note(self._run.name, _brief(event), *(f"\n{'':15}{_brief(action)}" for action in actions))
        for action in actions:
            if check := _CHECKS.get(type(action)):
                check(self, action)
        if self._validate_every and self._events % self._validate_every == 0:
            validate(self._run.scheduler)

    def check_nothing_is_left(self) -> None:
        """For the end of a run that was not killed."""
        for process in self._world.private_folders.values():
            if process.worker.run is self._run and process.facts.start.host not in self._ever_lost:
                raise Violation(f"a loser of {process.task.name} has left its private folder", process.task)

    def _on_start(self, start: m.Start) -> None:
        task, scheduler, reached = self._task(start.task), self._run.scheduler, self._reached
        is_follow_up = start.gang and start.gang[0].id != start.id
        self.attempts[start.id] = Facts(start, self.attempts[start.gang[0].id].gang if is_follow_up else [])
        self.started.append(task)
        if start.host in self._retired or (scheduler.target_lost and scheduler.policy.on_failure != "continue"):
            raise Violation(f"{task.name} is sent to a retired or leaving host, or after the run has failed", task)
        host = self._run.registry.specs[start.host]
        if task.request.time > self._run.batch_system.time_left(host) + 1e-6 and not task.request.resumes:
            raise Violation(f"{task.name} is sent to {host.name}, which ends too soon", task)
        if start.copy_of is not None and not task.may_copy:
            raise Violation(f"{task.name} is copied although it may not be", task)
        if start.follows is None:
            self._check_place(start, task)
        if start.ahead:
            reached["backlog" if start.follows is None else "follower"] += 1
        reached["copy"] += start.copy_of is not None
        reached["memory doubled"] += start.mem > task.request.mem
        chooser = scheduler.placement.chooser
        if chooser.reserved:
            is_for_gang = any(queue.shares for queue in chooser.reserved.values())
            reached["hosts held for a gang" if is_for_gang else "host reserved"] += 1
        reached["limit reserved"] += bool(chooser.reserving_limits)

    def _check_place(self, start: m.Start, task: Task) -> None:
        world, scheduler = self._world, self._run.scheduler
        for file in self._run.front.files_read_by(task) if world.lost_files else ():
            if file in world.lost_files and world.disk.get(file) is HALF_WRITTEN:
                raise Violation(f"{task.name} is sent although its input {file.name} is lost", task)
        state = scheduler.graph.tasks[start.task.id]
        number = self._holder.get(start.task.id) if state.home is None else state.home
        if number is None or not scheduler.policy.affinity or state.avoid or start.gang or start.copy_of is not None:
            return
        holder = scheduler.hosts.by_id[number]
        if number == start.host:
            self._reached["placed with its inputs"] += 1
        elif task.steal and scheduler.policy.steal:
            self._reached["stolen"] += 1
        elif holder.state == "up" and holder.ends_at == inf and not (holder.losses or state.mem_floor):
            machine = next(machine for machine in world.machines if machine.name == holder.name)
            if machine.suits(task.request) and number not in self._ever_lost:
                raise Violation(f"{task.name} is stolen although it may not be", task)

    def _on_began(self, action: m.Began) -> None:
        task = self._task(action.start.task)
        if task.request.nodes > 1:
            self._reached["gang"] += 1
            hosts = {member.start.host for member in self.attempts[action.start.id].gang}
            if len(hosts) != task.request.nodes:
                raise Violation(f"{task.name} begins on {len(hosts)} of its hosts", task)

    def _on_recall(self, action: m.Recall) -> None:
        self._reached["recall while working" if self._run.scheduler.state == WORKING else "recall to stop"] += 1
        for number in action.attempts:
            self.attempts[number].was_recalled = True

    def _on_verdict(self, action: m.Verdict) -> None:
        facts = self.attempts[action.start.id]
        facts.may_publish, facts.has_lost = action.may_publish, not action.may_publish

    def _on_dismiss(self, action: m.Dismiss) -> None:
        task, facts = self._task(action.start.task), self.attempts[action.start.id]
        facts.has_lost = True
        self._reached[{"cancelled": "loser stopped", "lost": "loser lost"}.get(action.outcome, "dropped out")] += 1
        if facts.has_succeeded:
            raise Violation(f"an attempt of {task.name} is dismissed although it has published", task)

    def _on_accept(self, action: m.Accept) -> None:
        task, facts = self._task(action.start.task), self.attempts[action.start.id]
        workers = facts.gang if task.has_replicas else [facts]
        if task in self._accepted or not all(member.has_succeeded for member in workers):
            raise Violation(f"an attempt of {task.name} is accepted that is its second, or has not succeeded", task)
        self._reached["recall came too late"] += facts.was_recalled
        self._reached["copy won"] += action.start.copy_of is not None
        self._accepted.add(task)
        self._failures[action.start.host] = 0

    def _on_reject(self, action: m.Reject) -> None:
        start, outcome, reached = action.start, action.outcome, self._reached
        reached[f"attempt {outcome}"] += 1
        if start.gang:
            reached["gang lost" if outcome == "lost" else "gang stopped"] += 1
        if outcome == "evicted" and not action.again and self._run.scheduler.state == WORKING:
            reached["can never finish"] += 1
        if outcome != "lost":
            self._failures[start.host] += 1
        elif self.attempts[start.id].may_publish:
            reached["lost with leave to publish"] += 1
        elif start.ahead:
            reached["backlog lost" if start.follows is None else "follower lost"] += 1
        elif not action.again:
            reached["too many hosts lost"] += 1

    def _on_withdraw(self, action: m.Withdraw) -> None:
        start, facts = action.start, self.attempts[action.start.id]
        if facts.has_started:
            raise Violation(
                f"an attempt of {start.task.name} is withdrawn although it has started", self._task(start.task)
            )
        if facts.was_late:
            self._reached["input late"] += 1
        elif not start.gang:
            self._reached["backlog returned" if start.follows is None else "follower returned"] += 1

    def _on_fail(self, action: m.Fail) -> None:
        self._reached["optional input failed" if action.excused else "task failed"] += 1
        self.failed.append(self._task(action.task))

    def _on_delete(self, action: m.Delete) -> None:
        self._reached["temp deleted"] += 1
        self._accepted.discard(self._task(action.task))

    def _on_retire(self, action: m.Retire) -> None:
        hosts, failures = self._run.scheduler.hosts.by_id, self._failures[action.host]
        self._reached["host retired"] += 1
        self._retired.add(action.host)
        if all(hosts[other].only_local_tasks for other in self._up - self._retired):
            raise Violation(f"the last host, {hosts[action.host].name}, is retired")
        if failures <= self._run.scheduler.policy.host_failures:
            raise Violation(f"{hosts[action.host].name} is retired after only {failures} failures in a row")

    def _on_drained(self, action: m.Drained) -> None:
        self._reached["host drained"] += 1
        self._up.discard(action.host)
        self._retired.add(action.host)
        for process in self._world.processes:
            worker = process.worker
            if worker.run is self._run and process.facts.start.host == action.host and not worker.is_given_up:
                raise Violation(f"{worker.host.name} is let go while it runs {process.task.name}", process.task)

    def _on_give_up(self, _: m.GiveUp) -> None:
        self._reached["no host left"] += 1
        self.has_given_up = True
        if self._prospects:
            raise Violation("the run gives up while hosts may come")


_CHECKS = {
    m.Start: Referee._on_start,
    m.Began: Referee._on_began,
    m.Recall: Referee._on_recall,
    m.Verdict: Referee._on_verdict,
    m.Dismiss: Referee._on_dismiss,
    m.Accept: Referee._on_accept,
    m.Reject: Referee._on_reject,
    m.Withdraw: Referee._on_withdraw,
    m.Fail: Referee._on_fail,
    m.Delete: Referee._on_delete,
    m.Retire: Referee._on_retire,
    m.Drained: Referee._on_drained,
    m.GiveUp: Referee._on_give_up,
}


def _brief(value: object) -> str:
    """An event or action for the replay, with tasks and attempts by name, and without the fields that are empty."""
    if isinstance(value, TaskSpec):
        return f"{value.name}#{value.id}"
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    if not hasattr(value, "_asdict"):
        return repr(value)
    fields = [
        f"{name}={f'{field.id} of {field.task.name}' if isinstance(field, m.Start) else _brief(field)}"
        for name, field in value._asdict().items()
        if field != value._field_defaults.get(name, ()) and field is not None
    ]
    return f"{type(value).__name__}({', '.join(fields)})"
