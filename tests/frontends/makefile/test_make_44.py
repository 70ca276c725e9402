"""What make 4.4 added, compared with make itself."""

import pytest

from tests.frontends.makefile.comparing import case, check

CHAIN = "%.mid: %.raw ; cp $< $@\n%.end: %.mid ; cp $< $@\n"
FIRST_WAITS = "a: ; @sleep .2; echo a\nb: ; @echo b\n"
CASES = [
    case("let", "all: ; @echo '$(let a b,1  2 3 ,[$a][$b]) $(let a b c,1,$a$c) $(let ,1,x)'"),
    case(
        "intcmp",
        "all: ; @echo $(foreach n,-1 05 10,/$(intcmp $n,5).$(intcmp $n,5,a).$(intcmp $n,5,a,b).$(intcmp $n,5,a,b,c))\n"
        "bad: ; $(intcmp 1,x)",
        "make",
        "make bad",
    ),
    case(":::=", "A = 1$$\nB :::= $A\nB += $A\nA = 2\nall: ; @echo '$B $(flavor B) $(value B)'"),
    case(".WAIT", "all: a .WAIT b ; @echo $^\n" + FIRST_WAITS, "make -j2", "make -j2 --shuffle=reverse"),
    case(".WAIT among intermediate files", "%.x: a .WAIT b ; @:\n.SECONDARY:\n" + FIRST_WAITS, "make -j2 q.x"),
    case(".WAIT after a failure", "all: a .WAIT b\na: ; @false\nb: ; @echo b", "make -j2", "make -kj2"),
    case(".NOTPARALLEL with a target", "all: a b\n.NOTPARALLEL: all\n" + FIRST_WAITS, "make -j2"),
    case("kept links", CHAIN + ".NOTINTERMEDIATE: $K", "make a.end K=%.mid", "make b.end K=c", files="a.raw b.raw"),
    case("--shuffle", "all: a b ; @echo $^; false\na b c: ; @echo $@", "make --shuffle=reverse all c"),
    case(
        "exported variables in $(shell)",
        "export A = $(shell echo $$A $$B)\nexport B = b\nall: export C = c\nall: ; @echo $$A $(shell echo $$C)",
        "A=outer make",
    ),
    case(
        "flags hold at once",
        "$(info $(MAKEFLAGS))\nMAKEFLAGS += -ks -Id\n$(info $(MAKEFLAGS))\ninclude x.mk\nall: ; echo $$MAKEFLAGS",
        "make A=1",
        "make -S --no-silent -C .",
        files="d/x.mk",
    ),
    case(
        "a file that only another rule names",
        "%.txt: %.csv ; @echo csv\n%.txt: %.tsv ; @echo tsv\nother: a.csv b.csv",
        "make a.txt",
        "make b.txt",
        files="a.tsv",
    ),
    case("-r in a makefile", "MAKEFLAGS += -r\n.SUFFIXES: .c .o\nall: a.o", files="a.c"),
    case("a rule that feeds itself", "p%: p%1 p%2 p%3 ; @echo $^\npa1 pa2 pa3:", "make pa"),
    case("a group with a missing member", "a b &: ; touch a b\n%.p %.q: ; touch $*.p", "make a", "make x.p", files="a"),
    case("second expansion only of what is needed", ".SECONDEXPANSION:\na b: $$(info $$@) ; @:", "make b"),
    case("makefiles are remade in order", "all: ; @:\ninclude a b\na b: ; touch $@"),
    case("a named pipe", "all: ; @a=$${MAKEFLAGS##*fifo:}; test -p $$a && echo $$a > ../pipe && echo yes",
         "make -j2", "test ! -e $(cat ../pipe) && echo gone"),
    case("the version", "all: ; @$(MAKE) -v | head -1; echo $(wordlist 1,3,$(shell $(MAKE) -v)) $(MAKE_VERSION)"),
    case("any bytes", b"A = \xe9\xff\n# a\0b\n\nall: ; @echo $A\n"),
]  # fmt: skip


@pytest.mark.parametrize(("makefile", "steps", "files"), CASES)
def test_it_behaves_as_make_does(tmp_path, makefile, steps, files):
    check(tmp_path, makefile, steps, files)
