"""Tasks that run a command on each of several hosts, and what is said about mistakes in declaring them."""

import pytest

from tests.testbed.waiting import wait_for


@pytest.fixture
def on_hosts(project, ssh_hosts):
    ssh_hosts.write_hosts(project.path, ["node1 2", "node2 2", "node3 4"])
    return lambda *args, **options: project.run("-j", "hosts.yml", "--grace", "1", *args, **options)


def test_replicas_share_a_log_and_each_has_a_scratch_folder(project, on_hosts):
    project.write("log", "old\n")
    project.workflow('task("a", run="mkdir {scratch}/mine; echo $RANK", nodes=3, replicas=True, log="log")')
    on_hosts()
    assert sorted(project.read("log").split()) == ["0", "1", "2"]


def test_replicas_find_each_other_by_the_usual_variables(project, netns_hosts):
    project.workflow("""
        import os, socket, time

        @file("met", nodes=3, replicas=True, atomic=True)
        def _(t):
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            if rank == 0:
                with socket.create_server(address) as server:
                    heard = [server.accept()[0].makefile().read() for _ in range(size - 1)]
                open(t.output, "w").write("".join(sorted([f"0 {t.host}\\n", *heard])))
            while rank:
                with socket.socket() as line:
                    if line.connect_ex(address) == 0:
                        return line.sendall(f"{rank} {t.host}\\n".encode())
                time.sleep(0.05)

        task("after", "met", "echo rank=${RANK-none}")
    """)
    netns_hosts.write_hosts(project.path, ["node1", "node2", "node3"])
    run = project.run("-j", "hosts.yml", "after", prefix=netns_hosts.prefix())
    members = run.events("attempt_started", task="met")[0]["hosts"]
    assert sorted(members) == ["node1", "node2", "node3"]
    assert project.read("met") == "".join(f"{rank} {host}\n" for rank, host in enumerate(members))
    assert "rank=none" in run.out


@pytest.mark.usefixtures("sshfs")
def test_on_a_caching_mount_a_late_input_and_another_members_output_are_waited_for(project, netns_hosts):
    project.workflow("""
        task("look", [], "test ! -e in", allow="node2")
        file("in", [], "echo text > in", allow="node1", after="look")
        file("out", "in", "cp in out", nodes=2, replicas=True, allow="node1", first={"allow": "node2", "run": "cat in"})
        task("default", "out")
    """)
    netns_hosts.write_hosts(project.path, ["node1", "node2"])
    with netns_hosts.cached_mount("node2", project.path, seconds=1.5):
        run = project.run("-j", "hosts.yml", "--retry", "0", prefix=netns_hosts.prefix())
    assert (project.read("out"), run.out) == ("text\n", "text\n")
    assert project.files() == ["hosts.yml", "in", "out"]


def test_the_first_host_has_its_own_request_and_command_and_outputs_wait_for_the_last(project, on_hosts):
    project.workflow("""
        file("parts/", [], "until [ -e {output}/0 ]; do sleep 0.05; done; sleep 0.3; echo {cores} > {output}/$RANK",
             nodes=3, replicas=True, first={"cores": 3, "run": "echo $PWFLOW_HOST {cores} > {output}/0"})
    """)
    on_hosts("--retry", "0")
    assert [project.read(f"parts/{rank}") for rank in range(3)] == ["node3 3\n", "1\n", "1\n"]
    assert on_hosts().started == []
    project.edit('"cores": 3', '"cores": 4')
    assert on_hosts().started == []
    project.edit("echo $PWFLOW_HOST", "echo on $PWFLOW_HOST")
    assert on_hosts().ran == ["parts"]
    assert project.read("parts/0") == "on node3 4\n"


def test_one_failing_member_stops_the_rest_and_all_are_tried_again(project, on_hosts):
    project.workflow("""
        file("out", [], '''
            echo $RANK >> try$PWFLOW_ATTEMPT; echo half >> {output}
            until [ $(wc -l < try$PWFLOW_ATTEMPT) = 3 ]; do sleep 0.05; done
            [ $RANK = 2 ] || exec sleep 600
            echo rank two gives up; exit 7
        ''', nodes=3, replicas=True)
    """)
    run = on_hosts("--retry", "1", status=2)
    assert [sorted(project.read(f"try{number}").split()) for number in (1, 2)] == [["0", "1", "2"]] * 2
    assert "exit status 7" in run.err
    assert "rank two gives up" in run.events("attempt_ended")[-1]["tail"]
    assert run.events("attempt_ended")[-1]["member"] == run.events("attempt_started")[-1]["hosts"][2]
    assert project.files() == ["hosts.yml", "out._fail_", "try1", "try2"]
    project.await_no_processes()


def test_the_timeout_covers_a_member_that_outlasts_the_first(project, on_hosts):
    project.workflow('file("out", [], "touch out; [ $RANK = 0 ] || sleep 600", nodes=2, replicas=True, timeout=0.5)')
    assert "timed out" in on_hosts("--retry", "0", status=2).err
    assert not (project / "out").exists()
    project.await_no_processes()


def test_two_groups_and_many_single_tasks_all_get_their_turn(project, on_hosts):
    project.workflow("""
        ALONE = "mkdir busy.$PWFLOW_HOST; sleep 0.05; rmdir busy.$PWFLOW_HOST"
        groups = [task(f"g{n}", [], ALONE, nodes=2 + n % 2, replicas=True, exclusive=True) for n in range(4)]
        task("default", groups + [task(f"s{n}", [], "test ! -e busy.$PWFLOW_HOST") for n in range(20)])
    """)
    assert len(on_hosts("--retry", "0").ran) == 24


def test_an_interrupt_ends_every_member(project, ssh_hosts):
    ssh_hosts.write_hosts(project.path, ["node1", "node2"])
    project.workflow('file("out", [], "touch began.$RANK out; sleep 600", nodes=2, replicas=True)')
    run = project.start("-j", "hosts.yml")
    wait_for(lambda: {"began.0", "began.1", "out"} <= set(project.files()), "both members")
    run.process.terminate()
    run.wait(143)
    assert not (project / "out").exists()
    project.await_no_processes()


def test_one_node_needs_no_cluster_and_more_than_there_are_fails_with_the_reason(project):
    project.workflow('file("out", [], "cat {hostfile} > out; echo {hostfile} > where", nodes=param("n", 1), cores=1)')
    assert "cat HOSTFILE" in project.run("-n").out
    assert "it needs 2 hosts at once, and 1 host can take part" in project.run("n=2", status=2).err
    project.run()
    assert project.read("out").endswith(" slots=1\n")
    assert not (project / project.read("where").strip()).parent.exists()


def test_without_nodes_its_placeholders_are_wildcards_or_refused(project):
    project.workflow("""
        rule("{hostfile}.txt", [], "echo {hostfile} > {output}")
        file("plain", "a.txt", "echo {mpirun} > {output}")
    """)
    project.run("a.txt")
    assert project.read("a.txt") == "a\n"
    assert "only a task with `nodes` has it" in project.run("plain", status=2).err


@pytest.mark.parametrize(
    ("declaration", "complaint"),
    [
        ('file("a", [], "true", nodes=0)', "nodes: it must be 1 or more"),
        ('file("a", [], "true", replicas=True)', "it needs nodes=N"),
        ('file("a", [], "true", nodes=2, local=True)', "first={'local': True}"),
        ('file("a", [], "true", nodes=2, first={"core": 1})', "did you mean 'cores'"),
        ('file("a", [], "true", nodes=2, first={"mem": "lots"})', "first: mem:"),
        ('file("a", [], "true", nodes=2, first={"run": "true"})', "needs replicas=True"),
        ('file("a", [], "true", nodes=2, replicas=True, first={"run": "cat {inptu}"})', "did you mean {input}"),
        ('file("a", [], "{mpirum} x", nodes=2)', "did you mean {mpirun}"),
        ('rule("{hostfile}.a", [], "true", nodes=2)', "cannot be called 'hostfile'"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, declaration, complaint):
    project.workflow(declaration)
    error = project.run(status=2).err
    assert "Workflowfile:1" in error
    assert complaint in error
