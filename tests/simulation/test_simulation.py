"""A few hundred seeds on the real master, and the same seeds on code that is broken on purpose."""

import re
import subprocess
import sys
from collections import Counter

import pytest

from pwflow.cluster.connections import Connections
from pwflow.master.attempts import Attempts
from pwflow.master.rivals import Rivals
from pwflow.master.takeover import Takeover
from pwflow.remote.wire import protocol
from pwflow.remote.worker.lingering import Lingering
from pwflow.remote.worker.main import SlotGroups
from pwflow.remote.worker.watchdog import Lease
from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import Graph
from pwflow.scheduler.hosts import Gang, HostSet, HostState
from pwflow.scheduler.placement import Placement
from pwflow.scheduler.ready_queue import QueueChooser
from pwflow.scheduler.retries import Fences, HostFailures, RetryBudgets
from pwflow.scheduler.scheduler import Scheduler
from pwflow.scheduler.speculation import Speculation
from pwflow.state.folder import StateFolder
from tests.checkout import CHECKOUT
from tests.simulation.history import replay, simulate
from tests.simulation.sharing import SharedHistory

LEAST_SEEDS, SEEDS = 650, 800
PATHS = """
    attempt advanced, attempt cancelled, attempt failed, attempt lost, attempt memory, memory doubled,
    backlog, backlog lost, backlog returned, follower, follower lost, follower returned, result held back,
    recall while working, recall to stop, recall came too late, host reserved, limit reserved,
    later expanded, temp deleted, temp dormant, temp revived, optional input failed, task failed,
    link stalls, link stalls one way, link breaks, host stalls, host dies, worker killed, interrupt,
    master killed, journal tail lost, fenced for a dead master, late result, resumed after a pause,
    host returned, host retired, too many hosts lost, no host left,
    allocation, submissions refused, drain, host drained, pre-emption, job killed, end brought forward,
    attempt evicted, can never finish, gang, gang stopped, gang lost, hosts held for a gang,
    placed with its inputs, stolen, only copy lost, attempt unfed, input late,
    copy, copy won, finished second, lost with leave to publish, loser stopped, loser lost, dropped out
"""


def test_every_seed_holds_and_every_path_is_reached():
    paths, reached = {path.strip() for path in PATHS.split(",")}, Counter()
    for seed in range(2 * SEEDS):
        reached += simulate(seed)
        if seed + 1 >= LEAST_SEEDS and paths <= set(reached):
            break
    assert set(reached) == paths


SHARED_PATHS = """
    waits for a rival, start preempted, each made once by rival runs,
    detached master killed, taken over, orphan stopped, verdict without a master, gang ends without a master,
    each made once across the masters' deaths
"""


@pytest.mark.timeout(600)  # on a busy machine, each change of threads waits for a core
def test_masters_that_share_a_folder_and_take_over_from_each_other():
    unreached = {path.strip() for path in SHARED_PATHS.split(",")}
    for seed in range(SEEDS):
        unreached -= simulate(seed, kind=SharedHistory).keys()
        if seed >= 20 and not unreached:
            break
    assert not unreached


@pytest.mark.parametrize("seed", [62955, 73285])
def test_the_tasks_of_a_later_are_not_refused_for_the_sake_of_a_dead_run(seed):
    assert "later expanded" in simulate(seed, kind=SharedHistory)


def test_an_interrupted_run_logs_the_end_of_an_orphan_whose_host_does_not_answer():
    assert "taken over" in simulate(76184, kind=SharedHistory)


def test_a_copy_is_handed_back_with_its_first_attempt_if_a_rival_has_come_between():
    assert "start preempted" in simulate(10832, kind=SharedHistory)


@pytest.mark.parametrize(
    ("owner", "method", "answer"),
    [
        (Rivals, "may_start", True),
        (StateFolder, "rival_for", None),
        (Rivals, "may_delete", True),
        (Takeover, "_may_run", False),
        (Lingering, "note_result", None),
    ],
)
@pytest.mark.timeout(600)
def test_a_fault_in_sharing_is_caught(monkeypatch, owner, method, answer):
    monkeypatch.setattr(owner, method, lambda *_: answer)
    with pytest.raises(AssertionError, match="--sharing --replay"):
        for seed in range(SEEDS):
            simulate(seed, kind=SharedHistory)


def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--replay", "7"]
    printed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    assert printed == "\n".join([*replay(7)[0], "passed\n"])


def test_the_command_runs_a_range_of_seeds():
    command = [sys.executable, "-m", "tests.simulation", "--first", "5000", "--seeds", "30", "--jobs", "2"]
    printed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    assert "30 seeds, 0 failed" in printed


# Each of these is given the method that it replaces, and then that method's arguments.


def no_fence(put_up, fences, node, host, until):
    put_up(fences, node, host, 0.0)


def stale_results_accepted(on_line, connections, number, line):
    attempts = connections._observer._attempts.open
    if connections.index_of(number) is None and line.startswith(b'{"op":"ended"') and attempts:
        latest = attempts[max(attempts)].start
        number = connections.number_of(latest.host)
        line = protocol.encode(protocol.decode(line) | {"id": latest.id})[:-1]
    on_line(connections, number, line)


def starts_not_synced(flush_journal, attempts):
    unsent, attempts._unsent = attempts._unsent, []
    flush_journal(attempts)
    attempts._unsent = unsent


def silence_taken_for_death(on_end, connections, number, *rest):
    if worker := connections._by_number.get(number):
        worker.swept = True
    on_end(connections, number, *rest)


def a_core_too_many(come_up, host, cores, mem, gpus):
    come_up(host, cores + 1, mem, gpus)


def always_the_first_gpu(take, host, attempt):
    take(host, attempt)
    attempt.gpus = ["0"] * len(attempt.gpus)


def limits_ignored(_, chooser, line):
    return line.size


def temps_deleted_after_one_reader(finish, graph, node, present=True):
    for dep in node.deps:
        dep.holders = min(dep.holders, 1)
    finish(graph, node, present)


def absent_temps_overlooked(*_):
    return []


def recall_is_an_order(on_tick, core, event):
    on_tick(core, event)
    for attempt in [attempt for attempt in core.accounting.attempts.values() if attempt.task.state == "recalling"]:
        core._handlers[m.Returned](m.Returned(attempt.id))


def followers_start_at_once(add, slot_groups, order):
    if order["slot"].pop("after", None):
        order["slot"]["width"] += 1
    add(slot_groups, order)


def lease_outlasts_the_fence(echoed, lease, sent_at):
    echoed(lease, sent_at)
    lease.until += 100


def blamed_without_proof(succeeded, blame, node, host):
    return succeeded(blame, node, host) + [(host, 1)]


def retired_at_any_cost(reject, endings, attempt, *rest):
    reject(endings, attempt, *rest)
    endings._actions.append(m.Retire(attempt.host.id, 1))


def does_nothing(*_):
    pass


def lost_target_forgotten(fail, graph, node):
    needed = fail(graph, node)
    graph.target_lost = False
    return needed


def ends_ignored(*_):
    return True


def evictions_never_counted(*_):
    return None


def prospects_forgotten(recount, pool):
    prospects, pool.prospects = pool.prospects, []
    recount(pool)
    pool.prospects = prospects


def let_go_at_once(drain, membership, event):
    drain(membership, event)
    membership._actions.append(m.Drained(event.host))


def one_member_speaks_for_all(note, gang, member, outcome):
    note(gang, member, outcome)
    gang.unended.clear()


def readers_of_lost_files_go_on(lose, graph, lost):
    lose(graph, lost)
    return []


def always_stealable(offer, run, node, *rest):
    spec, node.spec = node.spec, node.spec._replace(rule=node.spec.rule._replace(steal=True))
    offer(run, node, *rest)
    node.spec = spec


def all_may_publish(give_verdict, attempts, action):
    give_verdict(attempts, action._replace(may_publish=True))


def rivals_folders_forgotten(give_verdict, attempts, action):
    attempts.open[action.start.id].folders = []
    give_verdict(attempts, action)


def no_verdict(*_):
    return []


SABOTAGE = [
    (Attempts, "give_verdict", all_may_publish, "two attempts write"),
    (Attempts, "give_verdict", rivals_folders_forgotten, "has left its private folder"),
    (Speculation, "give_verdicts", no_verdict, "hang"),
    (HostSet, "has_time", ends_ignored, "ends too soon"),
    (HostSet, "recount", prospects_forgotten, "gives up while hosts may come"),
    (RetryBudgets, "charge_eviction", evictions_never_counted, "burns allocations"),
    (Scheduler, "_on_drain", let_go_at_once, "is let go while it runs"),
    (Gang, "note", one_member_speaks_for_all, "is accepted that|two attempts write"),
    (Graph, "lose", readers_of_lost_files_go_on, "although its input .* is lost"),
    (Scheduler, "_enqueue", always_stealable, "is stolen although"),
    (Fences, "put_up", no_fence, "two attempts write"),
    (Lease, "echoed", lease_outlasts_the_fence, "two attempts write"),
    (Connections, "_on_end", silence_taken_for_death, "two attempts write"),
    (Attempts, "flush_journal", starts_not_synced, "two attempts write|differs from a serial build"),
    (Connections, "_on_line", stale_results_accepted, "is accepted that"),
    (Scheduler, "_on_tick", recall_is_an_order, "withdrawn although it has started|two attempts write"),
    (HostState, "come_up", a_core_too_many, "runs more than it has"),
    (HostState, "take", always_the_first_gpu, "GPU of .* is shared"),
    (QueueChooser, "startable", limits_ignored, "limit .* is exceeded"),
    (Graph, "finish", temps_deleted_after_one_reader, "deleted under its reader"),
    (Graph, "absent_inputs", absent_temps_overlooked, "starts before its input"),
    (Graph, "fail", lost_target_forgotten, "succeeds without its target"),
    (SlotGroups, "add", followers_start_at_once, "starts before its input"),
    (HostFailures, "succeeded", blamed_without_proof, "is retired after only"),
    (Scheduler, "_unsuccessful", retired_at_any_cost, "the last host, .* is retired"),
    (Placement, "reconsider", does_nothing, "hang"),
]


@pytest.mark.parametrize(
    ("owner", "method", "wrong", "complaint"), SABOTAGE, ids=[f"{row[1]}-{row[2].__name__}" for row in SABOTAGE]
)
def test_broken_code_is_caught_by_the_world_alone(monkeypatch, owner, method, wrong, complaint):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: wrong(right, *arguments))
    for seed in range(SEEDS):
        try:
            simulate(seed, validate_every=0)
        except AssertionError as error:
            if re.match(f"seed {seed}: .*({complaint})", str(error)):
                return
    pytest.fail("no seed notices")


def test_a_failure_gives_its_seed_and_the_tasks_story(monkeypatch):
    right = Fences.put_up
    monkeypatch.setattr(Fences, "put_up", lambda *arguments: no_fence(right, *arguments))
    with pytest.raises(
        AssertionError, match=r"(?s)seed (\d+): .* write (t\d+) .*story of \2.*-> fenced on .*--replay \1"
    ):
        for seed in range(SEEDS):
            simulate(seed)


def test_the_invariants_notice_wrong_accounts(monkeypatch):
    monkeypatch.setattr(HostState, "release", lambda *_: None)
    with pytest.raises(AssertionError, match="broken invariant: the cores and memory of"):
        for seed in range(SEEDS):
            simulate(seed)
