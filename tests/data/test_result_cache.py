"""The result cache, through the installed command. `other` is a second project that shares the cache."""

import os
import re
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from tests.checkout import CHECKOUT
from tests.project import Project
from tests.testbed import account
from tests.testbed.s3 import s3_server
from tests.testbed.waiting import wait_for

CHAIN = """
    task("default", "c")
    file("a", "in", "cat {input} > {output}; echo {params.n} >> {output}", params={"n": param("n", 1)})
    file("b", "a", "cat {input} {input} > {output}")
    file("c", "b", "wc -l < {input} > {output}; cat {input} >> {output}")
"""


@pytest.fixture
def cache(project, tmp_path):
    project.write("pwflow.yml", f"cache: {tmp_path / 'cache'}\n")
    project.write("in", "text\n")
    return tmp_path / "cache"


@pytest.fixture
def copy(project, tmp_path):
    """Makes a new project with some of the first one's files."""
    made = []

    def make(*names):
        other = Project(tmp_path / f"other{len(made)}", tmp_path / f"scratch{len(made)}")
        other.env = project.env | {"PWFLOW_TEST_PROJECT": other.env["PWFLOW_TEST_PROJECT"]}
        for name in ("Workflowfile", "pwflow.yml", "in", *names):
            other.write(name, project.read(name))
        made.append(other)
        return other

    yield make
    for other in made:
        other.close()


def cached(run, **fields):
    return sorted({event["task"] for event in run.events("cached", **fields)})


def entries(cache):
    return sorted(cache.rglob("*.json"))


def test_of_a_cached_chain_only_what_is_wanted_is_fetched(project, cache, copy):
    project.workflow(CHAIN)
    assert project.run().ran == ["a", "b", "c"]
    other = copy()
    preview = other.run("-n")
    assert all("from the cache, saving" in reason for reason in preview.reasons.values()) and len(preview.reasons) == 3
    assert "0 tasks would run, 3 would come from the cache" in preview.err and not (other / ".pwflow").exists()
    run = other.run()
    assert (run.ran, cached(run), cached(run, fetched=True)) == ([], ["a", "b", "c"], ["c"])
    assert "3 from the cache (saving" in run.err and not run.events("host_up")
    assert other.files() == ["c", "in", "pwflow.yml"] and other.read("c") == project.read("c")
    other.run("--report", other.scratch / "report.html")
    assert "from the cache, saving" in (other.scratch / "report.html").read_text()
    how = other.run("--how", "c").out
    assert how.count("from the cache, saving") == 3 and "it is left in the cache" in how
    assert other.run().events("planned")[0]["to_check"] == 0

    other.edit("wc -l", "wc -c")
    run = other.run()
    assert (run.ran, cached(run, fetched=True)) == (["c"], ["b"])
    assert cached(other.run("a"), fetched=True) == ["a"] and other.read("a") == "text\n1\n"
    assert "nothing to do" in other.run().err


def test_what_was_left_in_a_cache_that_is_gone_is_made_when_needed(project, cache, copy):
    project.workflow(CHAIN)
    project.run()
    other = copy()
    other.run()
    (other / "pwflow.yml").unlink()
    assert "nothing to do" in other.run().err
    assert other.run("b").ran == ["a", "b"]
    assert "nothing to do" in other.run().err


def test_a_program_finds_all_that_is_upstream_of_it(project, cache, copy):
    project.workflow(CHAIN)
    project.run()
    other = copy()
    other.run()
    other.append("""file("d", "c", "perl -e 'open F, chr 97; print <F>' > {output}")""")
    assert other.run("d").ran == ["d"] and other.read("d") == "text\n1\n"


def test_an_earlier_parameter_comes_back_without_a_run(project, cache):
    project.workflow(CHAIN)
    project.run("--hash-limit", "4")
    project.run("--hash-limit", "4", "n=2")
    run = project.run("--hash-limit", "4", "--ask-over", "0")
    assert "about to redo" not in run.err
    assert (run.ran, cached(run, fetched=True)) == ([], ["a", "b", "c"])
    assert project.read("a") == "text\n1\n" and project.files() == ["a", "b", "c", "in", "pwflow.yml"]
    (project / "b").unlink()
    assert cached(project.run("--hash-limit", "4"), fetched=True) == ["b"]


def test_a_large_input_counts_by_all_its_content_and_is_read_once(project, cache, copy):
    project.workflow("""file("out", "big", "cksum < {input} > {output}", cache=True)""")
    project.write("big", "x" * 100_000)
    project.run("--hash-limit", "64")
    assert (project / ".pwflow/journal").read_text().count("\tH\tbig\t") == 1
    project.run("--hash-limit", "64", "-B")
    assert (project / ".pwflow/journal").read_text().count("\tH\tbig\t") == 1
    assert cached(copy("big").run()) == ["out"]
    other = copy()
    other.write("big", "x" * 50_001 + "y" + "x" * 49_998)
    shutil.copystat(project / "big", other / "big")
    assert other.run("--hash-limit", "64").ran == ["out"]


def test_scripts_and_variables_that_a_command_names_are_in_the_key(project, cache, copy):
    project.workflow("""file("out", "in", "sh run.sh $WORD > {output}; cat parts/* >> {output}; echo x >> runs.log")""")
    names = "run.sh", "lib.sh", "parts/1"
    for name, text in zip(names, (". ./lib.sh; echo $1", "echo lib", "one"), strict=True):
        project.write(name, text)
    project.run(env={"WORD": "a"})
    assert cached(copy(*names).run(env={"WORD": "a"})) == ["out"]
    assert copy(*names).run(env={"WORD": "b"}).ran == ["out"]
    for name in ("lib.sh", "parts/1", "parts/2"):
        other = copy(*names)
        other.write(name, "echo other")
        assert other.run(env={"WORD": "a"}).ran == ["out"]


def test_what_a_python_action_turns_out_to_use_is_in_the_key(project, cache, copy):
    project.workflow("""
        import os

        @file("out", "in")
        def join(t):
            name = open(t.input).read().strip()
            text = open(name + ".dat").read() + os.environ[name.upper()]
            try:
                text += open(name + ".more").read()
            except FileNotFoundError:
                pass
            open(t.output, "w").write(text)
    """)
    project.write("text.dat", "data ")
    project.run(env={"TEXT": "a"})
    other = copy("text.dat")
    assert cached(other.run(env={"TEXT": "a"})) == ["out"]
    assert other.run(env={"TEXT": "b"}).ran == ["out"]
    other.write("text.dat", "more ")
    assert other.run(env={"TEXT": "b"}).ran == ["out"] and other.read("out") == "more b"
    other.write("text.dat", "data ")
    assert cached(other.run(env={"TEXT": "a"})) == ["out"] and other.read("out") == "data a"
    other = copy("text.dat")
    other.write("text.more", "!")
    assert other.run(env={"TEXT": "a"}).ran == ["out"]


def test_directories_and_side_files_come_back_with_their_modes(project, cache, copy):
    project.workflow("""
        task("default", ["d/", "x.bam", "y.bam"])
        file("d/", "in", "mkdir -p d/empty d/s; cp in d/s/f; chmod 751 d/s/f; : > d/nil; ln -s s/f d/l; chmod 555 d/s")
        file("x.bam", "in", "cp in {output}; echo {params.n} > {output}.bai", atomic=True, params={"n": param("n", 1)})
        file("y.bam", "in", "cp in {output}; echo {params.n} > {output}.bai", params={"n": param("n", 1)})
    """)
    project.run()
    project.run("n=2")
    other = copy()
    for each in (project, other):
        assert each.run().ran == []
        assert each.files() == ["d/l", "d/nil", "d/s/f", "in", "pwflow.yml", "x.bam", "x.bam.bai", "y.bam", "y.bam.bai"]
        assert each.read("x.bam.bai") == each.read("y.bam.bai") == "1\n"
    assert [stat.S_IMODE((other / name).stat().st_mode) for name in ("d/s/f", "d/s")] == [0o751, 0o555]
    assert os.readlink(other / "d/l") == "s/f" and (other / "d/empty").is_dir()

    other.write("x.bam", "edited")
    assert cached(other.run()) == ["x.bam"] and (other.read("x.bam"), other.read("x.bam._old_")) == ("text\n", "edited")
    other = copy()
    other.write("y.bam.bai", "the user's")
    assert other.run().ran == ["y.bam"]


def test_temps_and_files_in_a_directory_need_not_be_fetched(project, cache, copy):
    project.workflow("""
        file("out", "d/f", "cat {input} t.stats > {output}", after="t")
        file("d/", "t", "cp t d/f")
        file("t", "in", "cp in t; wc -c < in > t.stats", temp=True)
    """)
    project.run()
    other = copy()
    run = other.run()
    assert (run.ran, cached(run, fetched=True)) == ([], ["out"]) and other.read("out") == "text\n5\n"
    assert "nothing to do" in other.run().err


def test_a_temp_is_deleted_although_one_of_its_readers_stays_in_the_cache(project, cache, copy):
    project.workflow("""
        file("t", "in", "cp in t", temp=True)
        file("mid", "t", "cat {input} {input} > {output}")
        file("top", "mid", "cat {input} {input} > {output}")
        file("new", "t", "cat {input} > {output}")
    """)
    project.run("top")
    other = copy()
    assert other.run("top", "new").ran == ["new"]
    assert not (other / "mid").exists() and not (other / "t").exists()


def test_the_outputs_in_a_folder_that_a_task_reads_are_fetched(project, cache, copy):
    project.workflow("""
        task("default", "all")
        file("all", "res/", "ls res > {output}")
        file("res/a", "in", "cp in {output}")
    """)
    project.run()
    other = copy()
    assert other.run().ran == [] and other.read("all") == "a\n" and "nothing to do" in other.run().err


def test_what_is_never_cached(project, cache, copy):
    project.workflow("""
        task("default", ["own", "marker", "link", "after", "moved"], "echo named")
        file("own", "in", "cp in own", cache=False)
        file("marker", "in", "touch marker")
        file("after", "marker", "echo done > after")
        file("link", "in", "ln -s in link")
        file("moved", "loose", "mv loose moved")
    """)
    other = copy()
    for each in (project, other):
        each.write("loose", "text")
        assert each.run().ran == ["after", "default", "link", "marker", "moved", "own"]


def test_a_result_that_may_lack_a_file_of_its_program_is_not_stored(project, cache, copy):
    project.workflow("""
        task("default", ["x/ref.1.idx", "y/out", "z/out"])
        file("x/ref.1.idx", "in", "split -n 2 -d -a 1 --additional-suffix=.idx in x/ref.")
        file("y/out", "in", "split -n 1 in y/part; cp in y/out")
        file("z/out", "in", "mkdir more; split -n 1 in more/part; cp in z/out")
    """)
    assert "y/out is not stored in the cache: it may also have written y/partaa" in project.run().err
    other = copy()
    assert other.run().ran == ["y/out", "z/out"] and other.files() == project.files()


def test_hosts_digest_their_outputs_and_read_restored_ones(project, cache, copy, ssh_hosts):
    project.workflow(CHAIN)
    flags = "-j", ssh_hosts.write_hosts(project.scratch, cores=1), "--hash-limit", "4"
    project.run(*flags)
    other = copy()
    other.edit("wc -l", "wc -c")
    assert other.run(*flags).ran == ["c"] and other.read("c").startswith("14\n")


def test_a_run_with_no_cache_and_no_url_imports_neither(project):
    project.workflow("""file("out", run="echo > out")""")
    imports = project.run(env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "pwflow.running" in imports
    assert not re.search(r"fsspec|aiohttp|urls|_store|result_cache|file.caching", imports)


def test_a_file_that_an_earlier_run_of_the_task_left_is_an_input(project, cache, copy):
    project.workflow("""file("out", "in", "test -e memo || cat in > memo; cat memo > out")""")
    project.run()
    project.write("in", "edited\n")
    project.run()
    other = copy()
    other.run()
    assert (project.read("out"), other.read("out")) == ("text\n", "edited\n")


def test_forcing_bypasses_the_cache(project, cache):
    project.workflow(CHAIN)
    project.run()
    assert project.run("-B").ran == ["a", "b", "c"]
    assert project.run("--force", "b").ran == ["b"]


def test_a_result_whose_input_changed_while_it_ran_is_not_stored(project, cache, copy):
    project.workflow(
        """file("out", "in", "echo >> $TMPDIR/began; until [ -e $TMPDIR/go ]; do sleep .02; done; cp in out")"""
    )
    project.env["TMPDIR"] = str(project.scratch)
    other, run = copy(), project.start()
    wait_for((project.scratch / "began").exists, "the task")
    project.write("in", "edited")
    (project.scratch / "go").touch()
    run.wait()
    assert other.run().ran == ["out"] and other.read("out") == "text\n"


@pytest.mark.parametrize("victim", ["*.json", "0"])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_entry_is_dropped_and_made_again(project, cache, copy, victim, damage):
    project.workflow("""file("out", "in", "cp in out")""")
    project.run()
    (path,) = cache.rglob(victim)
    data = path.read_bytes()
    path.write_bytes(data[:-3] + b"X" + data[-2:] if damage == "flip" else b"")
    other = copy()
    run = other.run()
    assert run.ran == ["out"] and "damaged" in run.err and other.files() == ["in", "out", "pwflow.yml"]
    assert not path.exists() and cached(copy().run()) == ["out"]


def test_a_cache_that_is_full_or_no_folder_costs_a_warning(project, cache):
    project.workflow(CHAIN)
    cache.write_text("")
    run = project.run()
    assert run.ran == ["a", "b", "c"] and run.err.count("warning") == 1
    cache.unlink()
    cache.mkdir()
    small = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size=4k tmpfs {cache} && exec "$@"', "sh"]
    run = project.run("n=2", prefix=small)
    assert run.ran == ["a", "b", "c"] and run.err.count("No space left") == 1


def test_trimming_drops_the_least_recently_used_and_nothing_foreign(project, cache, copy):
    project.workflow("""rule("{n}.out", "in", "yes {n} | head -c 100000 > {output} || true")""")
    for name in ("1.out", "2.out", "3.out"):
        project.run(name)
    copy().run("1.out")
    (cache / "notes.txt").write_text("mine")
    assert "would drop 1 of 3" in project.run("--cache-trim", "250K", "-n").err and len(entries(cache)) == 3
    project.run("--cache-trim", "250K")
    assert copy().run("1.out", "2.out", "3.out").ran == ["2.out"]
    project.run("--cache-trim", "0")
    assert os.listdir(cache) == ["notes.txt"]
    assert "--cache-trim: " in project.run("--cache-trim", "lots", status=2).err


def test_runs_and_trims_at_once_all_come_out_right(project, cache, copy):
    project.workflow("""
        file("all", expand("{n}.b", n=range(12)), "cat {input} > {output}")
        rule("{n}.a", "in", "echo {n} > {output}")
        rule("{n}.b", "{n}.a", "cat {input} > {output}")
    """)
    project.run()
    others = [copy() for _ in range(3)]
    runs = [others[0].start(), project.start("--cache-trim", "4K"), others[1].start(), others[2].start()]
    for run in runs:
        run.wait()
    assert {other.read("all") for other in others} == {project.read("all")}


def test_entries_of_the_first_format_are_still_found(project, cache):
    shutil.copytree(CHECKOUT / "tests/fixtures/cache-1", cache)
    project.workflow(CHAIN)
    is_same_platform = os.uname()[::4] == ("Linux", "x86_64")
    assert project.run().ran == ([] if is_same_platform else ["a", "b", "c"])
    assert project.read("c") == "4\ntext\n1\ntext\n1\n"


def test_users_share_just_what_they_could_read_of_each_other():
    with tempfile.TemporaryDirectory() as name:
        top, group = Path(name), account.UID + 2
        (top / "home").mkdir()
        account.create(top, top / "home", top / "home")
        (cache := top / "cache").mkdir()
        cache.chmod(0o1777)

        def run(user, groups, *args, mode=0o755):
            project = Project(Path(tempfile.mkdtemp(dir=top)), top / "scratch")
            project.workflow("""
                rule("{mode}.out", [], "echo made > {output}; chmod {mode} {output}")
            """)
            os.chown(project.path, account.UID + user, group)
            project.path.chmod(mode)
            ids = [f"--reuid={account.UID + user}", f"--regid={groups}", "--clear-groups"]
            prefix = ["unshare", "-m", "sh", "-c", f'. {top}/account.sh && exec "$@"', "sh", "setpriv", *ids]
            return project.run("--cache", cache, *args, prefix=prefix, env={"HOME": str(project.path)})

        targets = "644.out", "640.out", "600.out"
        run(0, group, *targets)
        run(0, group, "664.out", mode=0o700)
        assert run(1, group + 1, *targets, "664.out").ran == ["600.out", "640.out", "664.out"]
        colleague = run(3, group, *targets)
        assert colleague.ran == ["600.out"] and "warning" not in colleague.err
        assert run(0, group, *targets).ran == []


def test_a_bucket_serves_as_the_cache(project, cache, copy, tmp_path):
    project.workflow(CHAIN + """    file("secret", "in", "umask 077; cp in secret; chmod 600 secret")""")
    project.write("pwflow.yml", "cache: s3://bucket/results\n")
    with s3_server(tmp_path / "s3") as s3:
        project.env |= s3.env
        assert "secret is not stored" in project.run("c", "secret").err
        other = copy()
        assert other.run("c", "secret").ran == ["secret"] and other.read("c") == project.read("c")
        assert "dropped 3 of 3" in project.run("--cache-trim", "0").err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "AWS_MAX_ATTEMPTS": "1"}
        run = copy().run(env=down)
    assert run.ran == ["a", "b", "c"] and run.err.count("going on without the cache s3://bucket/results") == 1


def test_a_result_that_holds_the_path_of_its_project_serves_only_there(project, cache, copy):
    project.workflow("""
        task("default", ["list", "plain"])
        file("list", "in", "head -c 1048570 /dev/zero > {output}; realpath {input} >> {output}")
        file("plain", "in", "cat $PWD/in > {output}")
    """)
    project.run()
    other = copy()
    assert other.run().ran == ["list"]
    assert other.read("list").lstrip("\0") == f"{(other / 'in').resolve()}\n"
    (project / "list").unlink()
    assert cached(project.run()) == ["list"]


def test_files_outside_the_project_count_unless_the_task_writes_them(project, cache, copy, tmp_path):
    for user in ("ann", "bob"):
        (tmp_path / user).mkdir()
        (tmp_path / user / "ref.txt").write_text(user)
    (tmp_path / "genome.fa").write_text("old")
    project.workflow(f"""
        task("default", ["home", "prefix", "genome", "logged", "noted", "python"])
        from pathlib import Path
        file("python", [], lambda t: Path(t.output).write_text((Path.home() / "ref.txt").read_text()))
        file("home", [], "cat ~/ref.txt > home")
        file("prefix", [], "sh -c 'cat $0.txt' $HOME/ref > prefix")
        file("genome", [], "cat {tmp_path}/genome.fa > genome")
        file("logged", [], "echo ran >> {tmp_path}/runs.txt; echo x > logged")
        def note(t):
            for path in (t.params.notes, t.output):
                with open(path, "a") as file:
                    file.write("ran")
        file("noted", [], note, params=dict(notes="{tmp_path}/notes.txt"))
    """)
    project.env["HOME"] = str(tmp_path / "ann")
    project.run()
    assert copy().run().ran == []
    (tmp_path / "genome.fa").write_text("new")
    other = copy()
    other.env["HOME"] = str(tmp_path / "bob")
    assert other.run().ran == ["genome", "home", "prefix", "python"]
    assert [other.read(name) for name in ("genome", "home", "prefix")] == ["new", "bob", "bob"]


def test_a_reader_of_a_log_never_gets_that_of_another_result(project, cache):
    project.workflow("""
        file("b", "a", "cat a.log > {output}")
        file("a", "in", "cat {input}; echo same > {output}", log="a.log")
    """)
    for text, first in [("one", "b"), ("two", "b"), ("one", "b"), ("two", "a")]:
        project.write("in", text)
        project.run(first)
        project.run()
        assert project.read("b") == text
    assert project.run().ran == []
