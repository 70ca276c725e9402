"""`table`, and `expand` over its rows."""

import pytest

from pwflow import PwflowError, Workflow, expand

CLEAN = 'id,batch,note\n007,NA,plain\ns2,b1,"a, b"\n'
ROWS = {"007": {"id": "007", "batch": "NA", "note": "plain"}, "s2": {"id": "s2", "batch": "b1", "note": "a, b"}}


@pytest.fixture
def read(tmp_path):
    def read(content, key="id"):
        (tmp_path / "s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Workflow().table(tmp_path / "s.csv", key=key)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "id;batch;note\n007;NA;plain\ns2;b1;a, b",
        "sep=;\nid;batch;note\n007;NA;plain\ns2;b1;a, b\n",
        "id\tbatch\tnote\n007\tNA\tplain\ns2\tb1\ta, b\n".encode("utf-16"),
        "Samples of May,,\n,,\n" + CLEAN.replace("plain\n", "plain\n\n,,\n") + ",,\n",
        '# from the lab\nid , batch,note,,\n 007\xa0,NA,plain,,\n# the second run\n"s2", "b1", "a, b",,\n',
        CLEAN + "# dropped, since it failed\n# s3,b1,plain\n",
        '"","id","batch","note"\n"1","007","NA","plain"\n"2","s2","b1","a, b"\n',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == ROWS
    assert read(saved, key=None) == list(ROWS.values())


def test_a_key_may_be_commented_or_have_several_columns(read):
    assert read("#ID\tn\na\t1\nb\t\n") == {"a": {"id": "a", "n": "1"}, "b": {"id": "b", "n": ""}}
    assert list(read("Run of,May\nid,lane\na,1\na,2\n", key=["id", "lane"])) == [("a", "1"), ("a", "2")]
    assert list(read("My samples\nid\na\nb\n")) == ["a", "b"]


@pytest.mark.parametrize("saved", ["id\na\nb\n", "id,\na,\nb,\n", ",id\n0,a\n1,b\n", '"";"id"\n"1";"a"\n"2";"b"\n'])
def test_a_sheet_of_one_column_keeps_its_first_row(read, saved):
    assert read(saved, key=None) == list(read(saved).values()) == [{"id": "a"}, {"id": "b"}]


def test_a_hash_is_data_where_every_row_has_one_and_a_header_only_with_a_key(read):
    assert list(read("id,n\n#1,a\n#2,b\n")) == ["#1", "#2"]
    with pytest.raises(PwflowError, match=r"s\.csv:1: this line may be the header or a comment"):
        read("#id\tn\na\t1\nb\t2\n", key=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,n\na,1\n\nb,2\na,3\n", "s.csv:5: the id 'a' is repeated, on lines 2 and 5"),
        ("id,n\na,1\n,2\n", "s.csv:3: this row has no id"),
        ("ids,n\na,1\n", "s.csv:1: there is no column 'id' (did you mean 'ids'?)"),
        ("id,n\na,1\nTotal,1\n", "s.csv:3: this row looks like a total"),
        ("id,n\n#a,1\nb,2\n", "s.csv:2: this row may be data or a comment"),
        ("id,n,n\na,1,2\n", "s.csv:1: two columns are named 'n'"),
        ("id,n\na,1,5\n", "s.csv:2: the header on line 1 has 2 columns, and this row has 3; put quotes"),
        ("id,n\na,1\nb\t2\n", "s.csv:3: the header on line 1 has 2 columns, and this row has 1"),
        ("id,n\na,1\nid,n\nb,2\n", "s.csv:3: this row repeats the header"),
        ('id,n\na,"1\nb,2\n', "s.csv:2: the quotes in this row do not pair up"),
        ("id,n\né,1\n".encode("cp1252"), "s.csv:2: this line is not UTF-8"),
        (b"PK\3\4", "this is a workbook"),
        ("\n", "this table is empty"),
    ],
)
def test_a_sheet_that_would_be_misread_is_refused(read, content, message):
    with pytest.raises(PwflowError) as refusal:
        read(content)
    assert message in str(refusal.value)


def test_expand_takes_each_row_in_place_of_every_combination():
    assert expand("{batch}/{id}", ROWS.values()) == expand("{batch}/{id}", ROWS) == ["NA/007", "b1/s2"]
    assert expand("{id}_{mate}.{x}", ROWS, mate=[1, 2])[:3] == ["007_1.{x}", "007_2.{x}", "s2_1.{x}"]
    assert expand("{id}", []) == []
    for rows in (["a"], [{"id": ""}], [{"id": "a"}, {"name": "b"}], [{"name": "b"}]):
        with pytest.raises(ValueError, match=r"expand\(\)"):
            expand("{id}.txt", rows)


def test_a_changed_row_reruns_only_its_own_task(project):
    project.write("samples.csv", "id,batch,n\na_1,x,007\nb,y_2,2\n")
    project.workflow("""
        SAMPLES = table("samples.csv", key="id")
        rule("{id}_{batch}.txt", run="echo {id} {params.n} > {output}", params=lambda w: SAMPLES[w.id])
        task("default", expand("{id}_{batch}.txt", SAMPLES.values()))
    """)
    project.run()
    assert [project.read("a_1_x.txt"), project.read("b_y_2.txt")] == ["a_1 007\n", "b 2\n"]
    project.edit("007", "7", "samples.csv")
    assert project.run().ran == ["a_1_x.txt"]


def test_no_result_comes_from_a_sheet_that_the_run_remakes(project):
    for name in ("raw.csv", "s.csv"):
        project.write(name, "id,dose\na,1\n")
    project.workflow("""
        file("s.csv", "raw.csv", "cp {input} {output}")
        def declare():
            return file("out", run=f"echo {table('s.csv', key='id')['a'].dose} > out")
        task("default", ["s.csv", declare()])
    """)
    project.run("-B", "s.csv")
    project.run()
    project.write("raw.csv", "id,dose\na,22\n")
    assert "`table` has read s.csv" in project.run(status=2).err
    project.edit("declare()]", "later('s.csv', declare)]")
    project.run()
    assert project.read("out") == "22\n"


def test_a_sheet_is_neither_pruned_nor_taken_for_a_log(project):
    project.workflow('file("s.csv", run="(echo id; echo a) > {output}")')
    project.run()
    project.workflow('table("s.csv", key="id")\nfile("out", run="touch out", log="./s.csv")')
    assert "is also an input or output" in project.run(status=2).err
    project.edit("./s.csv", "out.log")
    project.run("--prune")
    assert project.read("s.csv") == "id\na\n"
