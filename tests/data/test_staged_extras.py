"""Logs, scratch folders, scripts and partly temporary outputs, on hosts that cannot see the project."""

from tests.testbed.needs import need


def test_a_log_reaches_the_master_while_its_task_runs_and_as_it_ends_up(apart):
    apart.workflow("""
        file("a", log="logs/a.log", retry=0, run='''
            echo begun; until test -e $SIGNALS/go; do sleep 0.05; done
            seq 300000 > {log}; echo the end >&2; exit 1''')
    """)
    apart.write("logs/a.log", "of an earlier run\n")
    run = apart.start()
    apart.await_file("logs/a.log", "begun")
    assert apart.read("logs/a.log") == "begun\n"
    apart.signal("go")
    assert "log:      logs/a.log" in run.wait(2).err
    assert apart.read("logs/a.log").splitlines() == [*map(str, range(1, 300001)), "the end"]


def test_files_that_stay_on_a_host_are_named(apart):
    apart.write("data/in", "text\n")
    apart.write("word.py", "")
    apart.workflow("""
        task("default", ["out/b", "out/dir/"])
        file("out/a", "data/in", "cp {input} {output}; touch {output}.index; echo said", log="logs/a.log", temp=True)
        file("out/dir/", ["out/a", "word.py"], "python3 -c 'import word'; touch {output}/x", atomic=True)
        file("out/b", "out/a", "touch {output}; " + param("more", "true"), allow="node1")
    """)
    assert "not brought" not in apart.run().err
    run = apart.run("more=echo x >> run.log; mkdir plots; echo y > plots/p.png")
    assert "what tasks wrote to plots/p.png, run.log on node1 is not brought to the master" in run.err


def test_scripts_travel_with_what_they_import(apart):
    need("Rscript", apt="r-base-core")
    apart.write("../shared/s.py", "import word\nopen(t.output, 'w').write(word.WORD + str(t.scratch[0]))")
    apart.write("../shared/word.py", "WORD = 'python'")
    apart.write("s.R", 'source("word.R")\nwriteLines(c(readLines(t$input, warn = FALSE), WORD), t$output)')
    apart.write("word.R", 'WORD <- "R"')
    apart.workflow('file("b", file("a", run=script("../shared/s.py")), script("s.R"))')
    apart.run()
    assert apart.read("b") == "python/\nR\n"


def test_the_outputs_that_stay_come_home_and_the_others_go(apart):
    apart.workflow("""
        rule({"big": "{n}.big", "small": "{n}.small"}, run="seq 200000 > {output.big}; echo {n} > {output.small}",
             temp=["big"])
        rule("{n}.count", "{n}.big", "wc -l < {input} > {output}")
        task("default", ["1.small", "2.count"])
    """)
    for ran in (["1.big", "2.big", "2.count"], ["2.big", "2.count"]):
        assert apart.run().ran == ran
        assert apart.files() == ["1.small", "2.count", "2.small"]
        apart.edit("wc ", "wc  ")
