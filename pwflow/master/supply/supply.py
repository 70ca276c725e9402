"""The master's one handle on hosts that come and go. Each part is loaded only by a run that has a use for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pwflow.core import messages as m
from pwflow.core.scheduler import Scheduler
from pwflow.errors import PwflowError
from pwflow.master.fleet import Fleet
from pwflow.master.interrupts import Interrupts
from pwflow.master.roster import Roster
from pwflow.master.supply.drains import DrainRequests
from pwflow.remote.loop import Loop
from pwflow.remote.machine import own_job
from pwflow.settings import Settings

if TYPE_CHECKING:
    from pwflow.master.supply.keeper import Keeper
    from pwflow.master.supply.own_job import OwnJob


class Supply:
    def __init__(
        self,
        loop: Loop,
        roster: Roster,
        fleet: Fleet,
        core: Scheduler,
        settings: Settings,
        interrupts: Interrupts,
        stop: Callable[[PwflowError], object],
    ) -> None:
        self.loop = loop
        self.roster = roster
        self.fleet = fleet
        self.core = core
        self.settings = settings
        self.interrupts = interrupts
        self.stop = stop
        self.keeper: Keeper | None = None
        self.busy_hosts: Callable[[], set[int]] = set
        """Those that have work other than tasks."""
        self._own_job: OwnJob | None = None
        self._drains = DrainRequests(loop, roster)

    def open(self) -> None:
        """Before the core hears of any task, so that it waits for the hosts that may come."""
        cluster = self.roster.cluster
        if cluster.hint:
            self.note(cluster.hint)
        if job := own_job():
            from pwflow.master.supply.own_job import OwnJob

            self._own_job = OwnJob(self, job)
        if cluster.pools:
            from pwflow.master.supply.keeper import Keeper

            self.keeper = Keeper(self)
        if cluster.listens:
            from pwflow.master.supply.reception import Reception

            Reception(self)

    def note(self, text: str) -> None:
        self.roster.emit("note", text=text)

    def warn(self, text: str) -> None:
        self.roster.emit("warning", text=text)

    def host_leaving(self, index: int) -> None:
        """Its worker was told to stop, as a scheduler tells the processes of a job that ends."""
        if self._own_job and self.roster.specs[index].job == self._own_job.job and index < self.roster.listed:
            self._own_job.end("is ending")
        self.roster.drain(index, "its job is ending", evict=True)

    def leaves_to_next_job(self, action: m.Fail, has_progressed: bool) -> bool:
        """If all that remains is too long for the rest of the master's job, the run stops and no task has failed.

        Without progress the next job would do no better, and a script that submits itself again would never end.
        """
        job, seconds = self._own_job, action.node.request.time
        if not (job and action.cause and seconds and has_progressed) or self.core.books.attempts:
            return False
        if is_too_late := job.needs_a_new_job(seconds):
            job.end("has too little time left for the remaining tasks")
        return is_too_late

    def drained(self, action: m.Drained) -> None:
        self.roster.release(action.host.id)
        self.fleet.release(action.host.id)
        self._drains.answer(action.host.id)

    def close(self) -> None:
        """Returns once the run's jobs are cancelled."""
        self._drains.close()
        if self.keeper:
            self.keeper.close()
