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
