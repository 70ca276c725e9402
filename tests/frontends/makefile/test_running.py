"""Recipes, flags and recursion, under make and under pwflow."""

import pytest

from tests.frontends.makefile.comparing import case, check

TREE = """
    all: a b ; @echo all; touch $@
    a: source ; touch a
    b: source ; +@echo always; touch b
"""
FAILING = "all: a b c ; @echo all\na: ; @exit 3\nb: missing ; @echo b\nc: ; @echo c"
NESTED = {"sub/Makefile": "all: ; @echo $(MAKELEVEL) $(X) $(origin X) '$(filter-out --jobserver%,$(MAKEFLAGS))'"}

CASES = [
    case("prefixes", "Q = @\nall:\n> $(Q)echo a\n> - @false\n> -exit 7\n>\n> @ + echo b\n> $(E)\n> :"),
    case("expansion comes first, and late", "all: a ; @echo $(shell cat a) $(info now)\na: ; echo made > a"),
    case(
        "with and without a shell",
        """
        all:
        > @echo 'a\\tb' c\\ d ''
        > @echo "a\\tb"
        > @A=1 env | grep ^A=
        > @cd /; pwd
        > @-no-such-program
        > @-./plain
        > @chmod +x plain; true
        > @./plain
        > @kill -TERM $$$$
        """,
        files={"plain": "echo no first line"},
    ),
    case(
        "another shell",
        """
        SHELL = /usr/bin/env bash
        .SHELLFLAGS = -o pipefail -c
        all: perl ; @echo $${BASH_VERSION:+bash}; false | true
        perl: private SHELL = /usr/bin/perl
        perl: private .SHELLFLAGS = -e
        perl: ; @print "perl\\n"
        """,
    ),
    case(".ONESHELL", ".ONESHELL:\nall:\n> x=1\n>   @if true; then\n>   -echo $$x\n> fi\n> false\n> exit 5"),
    case("standard input", "all: a b\na b: ; @read line; echo $@ $$line", "printf '1\\n2\\n' | make"),
    case("what outlives a recipe", "all: a ; @cat pipe\na: ; @mkfifo pipe; echo later > pipe &", "make; rm pipe"),
    case("-n, -q and -t", TREE, "make -n", "make -q", "make -t", "make -q", "make", "make -nB", files="source"),
    case("-W and -o", TREE, "make -W source -n", "make -o a -W a", "make --what-if=b all", files="source a b all"),
    case("-s and --trace", TREE, "make --trace", "make -sB", "make --quiet --no-silent -B", "make -s", files="source"),
    case("-k, -S and -i", FAILING, "make", "make -k", "MAKEFLAGS=k make -S", "make -i", "make --keep -n", "make none"),
    case(
        "-C and -w", None, "make -C sub", "make -C sub -C .. -sC ./sub", "make -wsC sub", "make -C none", files=NESTED
    ),
    case(
        "several files",
        "A = 1",
        "make -f Makefile --file=two --eval 'B = 2' -E 'C = 3'",
        files={"two": "x: ; @echo $A$B$C"},
    ),
    case(
        "flags for the makes below",
        "all: ; $(MAKE) -C sub",
        "make -k 'X=a b,$(Y)' 'Z:=$$c'",
        "make -n -I /tmp",
        "make -j3 -l 100 -Onone --no-print-directory",
        "make -q",
        "GNUMAKEFLAGS=-i make -rR",
        files=NESTED,
    ),
    case("flags from the makefile", "MAKEFLAGS += -s -r --no-print-directory\nall: ; $(MAKE) -C sub", files=NESTED),
    case(
        "a make that is not let into the jobserver",
        "M = $(MAKE)\nall: ; @$(M) -sC sub\n> @$(MAKE) -sj3 -C sub",
        "make -j2",
        files=NESTED,
    ),
    case(
        "jobs that run at once",
        "all: a b ; @echo all\na: ; @echo from a > pipe\nb: ; @cat pipe",
        "mkfifo pipe; make -j2; make -j; make --jobs 2 -l 1000; rm pipe",
    ),
    case(
        ".NOTPARALLEL",
        ".NOTPARALLEL:\nall: a b c\na b c: ; @mkdir lock; echo $@; rmdir lock",
        "make -j3",
    ),
    case(
        "a failure among running jobs",
        "all: a b c\na: ; @until grep -q Waiting log; do sleep 0.01; done; echo a\nb: ; @exit 1\nc: a ; @echo c",
        "make -j2 2> log; status=$?; cat log; exit $status",
    ),
    case(
        "output in one piece",
        """
        all: a b
        a: ; @echo a1; echo > to-b; cat to-a; echo a2; until grep -q b2 log; do sleep 0.01; done
        b:
        > @cat to-b; echo b1; echo > to-a
        > echo b2 >&2
        """,
        *(f"mkfifo to-a to-b; make -wj2 {flag} > log 2>&1; cat log; rm to-?" for flag in ("-O", "-Oline", "-Orecurse")),
    ),
    case(
        "an interrupt", "a: ; @touch a; kill -TERM $$PPID; exec sleep 60", "sh -c 'make 2> log' 2> /dev/null; echo $?"
    ),
    case("a file from the future", "a: b ; @echo a", "touch -d tomorrow b; make 2>&1 | tr -d 0-9"),
    case(
        "a script",
        None,
        "chmod +x tool; ./tool greet NAME=you",
        files={"tool": "#!/usr/bin/env -S make -rRf\ngreet: ; @echo $(NAME) $(MAKEFLAGS)"},
    ),
    case(
        "bad flags", "all: ; @:", *(f"make {flag} 2> /dev/null" for flag in ("-Z", "--nothing", "-j0", "-f", "-Ofoo"))
    ),
    case(
        "the database",
        "A = 1\nall: b | c ; @:\n%.x: %.y ; @:\nb c:",
        "make -pqr | grep -e '^A =' -e '^%.x'",
        "make -pqr | sed -n '/^# Files/,$p' | grep -e '^[a-c][a-z]*:' | sort",
    ),
    case(
        "a makefile's flags about directories",
        "MAKEFLAGS += $(MORE)\nall: ; @echo $(MAKEFLAGS); $(MAKE) sub\nsub: ; @echo $(MAKEFLAGS)",
        "MORE=--no-print-directory make -C .",
        "MORE=-w make --no-print-directory",
    ),
    case("ignored flags and an empty goal", "all: ; @echo [$(MAKEFLAGS)]", "make -bm", "make ''"),
    case(
        "no locale",
        'all: ; @echo "[$$LC_CTYPE]" $(shell printf é | wc -m)',
        *(f"env -u LC_ALL {given} make" for given in ("", "LC_CTYPE=C", "LC_CTYPE=C.UTF-8")),
    ),
]


@pytest.mark.parametrize(("makefile", "steps", "files"), CASES)
def test_it_runs_as_make_does(tmp_path, makefile, steps, files):
    check(tmp_path, makefile, steps, files)
