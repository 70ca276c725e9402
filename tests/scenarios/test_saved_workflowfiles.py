"""A Workflowfile means the same however an editor saved it, or the message names the line and the cause."""

import re

import pytest

TEXT = '''\
# Counts for the café
file("café", [], """
echo one \\\\
  é > {output}
""")

@file("copy", "café")
def copy(t):
    with open(t.output, "w") as out:
        out.write(open(t.input).read())

task("default", "copy")
'''
WINDOWS = TEXT.replace("\n", "\r\n")
SAME = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "CRLF": WINDOWS.encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("    ", "\t").encode(),
    "no last newline": TEXT.rstrip().encode(),
    "DOS end of file": WINDOWS.encode() + b"\x1a",
    "declared Latin-1": b"# coding: latin-1\n" + TEXT.encode("latin-1"),
}
REFUSED = {
    "Latin-1": (b"\n" + TEXT.encode("latin-1"), "2: this line is not UTF-8 text; save the file as UTF-8"),
    "smart quotes": (TEXT.replace('"default"', "\u201cdefault\u201d").encode(), "12: .*typographic quote"),
    "non-breaking spaces": (TEXT.replace("    with", "\xa0" * 4 + "with").encode(), "9: .*non-breaking"),
    "joined files": (TEXT.replace("task(", "\ufefftask(").encode(), "12: .*invisible"),
    "tabs and spaces": (TEXT.replace("        out", "\tout").encode(), "10: .*tabs and spaces"),
    "Latin-1 further down": (b"\n\n\n" + TEXT.encode("latin-1"), "4: this line is not UTF-8 text"),
    "CRLF twice over": (WINDOWS.replace("\n", "\r\n").encode(), "1: this line ends in CR CR LF"),
    "UTF-16": (WINDOWS.encode("utf-16"), "1: this file is UTF-16 or UTF-32; save it as UTF-8"),
    "UTF-16 with no mark": (TEXT.encode("utf-16-be"), "1: this file is UTF-16"),
    "UTF-32": (TEXT.encode("utf-32"), "1: this file is UTF-16 or UTF-32"),
    "no such encoding": (b"# coding: nonesuch\n", "1: unknown encoding"),
    "not for text": (b"# coding: hex\n", " its 'coding' line names no encoding of text"),
    "zeros": (TEXT.encode() + b"\0", "13: this is not a text file"),
}


def test_every_way_to_save_it_is_the_same_workflow(project):
    project.write("Workflowfile", TEXT)
    project.run()
    assert project.read("copy") == "one é\n"
    for way, data in SAME.items():
        (project / "Workflowfile").write_bytes(data)
        run = project.run("-n", status=None)
        assert (run.out, run.err) == ("", "pwflow: nothing to do\n"), way


@pytest.mark.parametrize("way", REFUSED)
def test_what_cannot_be_read_is_refused_by_line_and_cause(project, way):
    data, message = REFUSED[way]
    (project / "Workflowfile").write_bytes(data)
    assert re.match("pwflow: Workflowfile:" + message, project.run(status=2).err)
