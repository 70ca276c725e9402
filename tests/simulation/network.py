"""The simulated launcher, and the links over which a master and its workers send each other real lines of JSON."""

from collections import deque
from collections.abc import Callable
from functools import partial

from pwflow.cluster.launchers.base import Connection, Launch, Launcher, Routes
from pwflow.cluster.spec import HostSpec
from tests.simulation.worker import CLOSED, Worker
from tests.simulation.world import World

_LOGIN_TIMEOUT = 5.0


class Link:
    """One direction of a connection. It keeps the order of its lines, and delays them."""

    def __init__(self, world: World, deliver: Callable[[list], object]) -> None:
        self._world = world
        self._deliver = deliver
        self._packets: deque[list] = deque()
        self._sent_at = -1.0
        self.stalled_until = 0.0

    def send(self, line: bytes | None) -> None:
        """Lines that are sent at one moment arrive together."""
        if self._packets and self._sent_at == self._world.now:
            self._packets[-1].append(line)
        else:
            self._sent_at = self._world.now
            self._packets.append([line])
            self._world.within(self._world.latency, self._arrive)

    def _arrive(self) -> None:
        if self._world.now < self.stalled_until:
            self._world.at(self.stalled_until, self._arrive)
        elif self._packets:
            self._deliver(self._packets.popleft())

    def lose_the_rest(self) -> None:
        self._packets.clear()


class Network(Launcher):
    def __init__(self, world: World, run) -> None:
        self._world = world
        self._run = run
        self._machines = {machine.name: machine for machine in world.machines}
        self._routes: Routes
        self.workers: dict[int, Worker] = {}
        """Those whose connections the master has not given up, by the numbers of the connections."""

    def attach(self, routes: Routes) -> "Network":
        self._routes = routes
        return self

    def connect(self, host: HostSpec, launch: Launch) -> Connection:
        world, machine = self._world, self._machines[host.machine]
        worker = self.workers[launch.number] = Worker(world, machine, self._run, host, launch)
        worker.down = Link(world, worker.obey)
        worker.up = Link(world, partial(self._arrive, worker))
        if world.now >= machine.down_until:
            world.within(world.random.choice((0.001, 0.001, 0.1, 1.0)), worker.set_up)
        world.at(world.now + _LOGIN_TIMEOUT, self._time_out, worker)
        return Connection(worker.down.send, int, lambda _: self.give_up(worker))

    def _time_out(self, worker: Worker) -> None:
        if not worker.has_greeted:
            self.break_off(worker, "the login has timed out")

    def _arrive(self, worker: Worker, lines: list[bytes | None]) -> None:
        is_beat = len(lines) == 1 and lines[0] is not CLOSED and lines[0].startswith(b'{"op":"beat"')
        if is_beat and not self._run.loop.is_closed:  # it is answered at once, so the turn need not end for it
            self._hear(worker, lines)
        else:
            self._run.loop.wake(self._hear, worker, lines)

    def _hear(self, worker: Worker, lines: list[bytes | None]) -> None:
        """Unlike a real launcher, this also passes on what comes over a connection that has been given up."""
        worker.has_greeted = True
        for line in lines:
            if line is CLOSED:
                self._end(worker, "its worker has ended")
                continue
            if worker.is_given_up and line.startswith(b'{"op":"ended"'):
                self._world.reached["late result"] += 1
            self._routes.on_line(worker.number, line[:-1])

    def break_off(self, worker: Worker, cause: str) -> None:
        """The master learns at once that the connection has ended."""
        self._run.loop.wake(self._end, worker, cause)

    def _end(self, worker: Worker, cause: str) -> None:
        if not worker.is_given_up:
            self.give_up(worker)
            self._routes.on_end(worker.number, cause)

    def give_up(self, worker: Worker) -> None:
        if self.workers.pop(worker.number, None):
            worker.is_given_up = True
            worker.down.send(CLOSED)
