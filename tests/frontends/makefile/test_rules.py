"""Which rules apply and which recipes run, under make and under pwflow."""

import pytest

from tests.frontends.makefile.comparing import case, check

TOOLS = "CC='@echo cc' CXX='@echo cxx' FC='@echo fc' AS='@echo as'"

CASES = [
    case(
        "automatic variables",
        """
        d/out: old d/new old | order
        > @echo '$@ $(@D) $(@F)|$< $(<D)|$^ $(^F)|$+ $(+D)|$? $(?F)|$||$*'
        d/out: later
        order: ; @:
        """,
        files="old later d/out d/new",
    ),
    case(
        "the shortest stem, and folders",
        """
        all: lib/a.o lib/xb.o c.o
        %.o: %.c ; @echo any $* $< $(*D) $(*F)
        lib/%.o: lib/%.c ; @echo lib $* $<
        x%.o: y%.c ; @echo x $* $<
        """,
        files="lib/a.c lib/xb.c lib/yb.c c.c",
    ),
    case(
        "several targets",
        """
        all: p.h p.c one two
        %.c %.h: %.y ; touch $*.c $*.h
        one two &: p.y ; touch one two
        """,
        "make",
        "rm p.c two; make -j3 | sort",
        "make",
        files="p.y",
    ),
    case(
        "static patterns",
        "a.o d/b.o: %.o: %.c common | %.d ; @echo $* $^ $|\n%.d: ;",
        "make a.o d/b.o",
        files="a.c d/b.c common",
    ),
    case(
        "suffix rules",
        """
        .SUFFIXES: .in .mid
        .in.mid: ; cp $< $@
        .mid: ; cp $< $@ # $*
        own.mid: ; @echo $*
        """,
        "make a own.mid",
        "make --eval .SUFFIXES: -n b.o",
        files="a.in b.c",
    ),
    case(
        "double colons",
        "t:: old ; @echo 1\nt:: new ; @echo 2; touch t\nt:: new ; @echo 3\nt:: ; @echo 4",
        files="old t new",
    ),
    case("wildcards", "all: *.in no*ne ; @echo $^\nno*ne: ;\n*.in: ; @echo never", files="b.in a.in"),
    case(
        "search paths",
        """
        vpath %.h include
        vpath %.x gone
        vpath %.x
        VPATH = src:old
        all: a.o b.o -lown ; @echo $^
        %.o: %.c a.h ; @echo $@ from $^
        """,
        "make",
        "make GPATH=old",
        files="include/a.h old/b.o src/a.c old/a.o src/b.c src/libown.a",
    ),
    case(
        "chains",
        """
        %.b: %.a ; cp $< $@
        %.c: %.b ; cp $< $@
        %.d: %.c ; cp $< $@
        """,
        "make -n x.d",
        "make x.d",
        "make x.d",
        "make -B x.d --eval '.PRECIOUS: %.b'",
        "make y.d --eval '.SECONDARY: y.c'; rm y.c; make y.d --eval '.SECONDARY: y.c'",
        "make z.d --eval .SECONDARY:",
        files="x.a y.a z.a",
    ),
    case(
        "rules for any name",
        "%:: %.tpl ; @echo template $@\n%: ; @echo last resort $@\n%.o: %.c\nMakefile: ;",
        "make a b",
        "make c.o",
        files="a.tpl c.c",
    ),
    case(
        "second expansion",
        """
        .SECONDEXPANSION:
        a_NEEDS = one two
        all: a b.s c.p
        a: $$($$@_NEEDS) ; @echo $^
        b.s: %.s: $$(addsuffix .x,% $$*2) ; @echo $^
        %.p: X = own
        %.p: $$(X) $$(@:.p=.x) | $$(@D)/. ; @echo $^ $|
        one two own: ;
        """,
        files="b.x b2.x c.x",
    ),
    case(
        "built-in rules",
        None,
        f"make {TOOLS} CFLAGS=-O a.o b.o c.o d.o e.o f.o g.o a b c",
        "make -n p.o l.o p script",
        "make -r a.o",
        "make -R --eval 'all: ; @echo [$(CC)]'",
        files="a.c b.cc c.cpp d.f e.F f.s g.S p.y l.l script.sh",
    ),
    case(
        "archives",
        "lib.a: lib.a(a.o b.o) ; @echo $?\nARFLAGS = rcU\n%.o: %.in ; @cp $< $@",
        "make",
        "make; rm lib.a",
        files="a.in b.in",
    ),
    case("phony and forced", ".PHONY: a none\na: ; @echo a\nb: F ; @echo b\nF:", "make a b none F", files="a b"),
    case("a last resort", "all: x y\n.DEFAULT: ; @echo $@ $<", files="y"),
    case(
        "silent and ignored",
        ".SILENT: a\n.IGNORE: b\nall: a b\na: ; echo a\nb: ; false",
        "make",
        "make --eval .SILENT: all",
    ),
    case(
        "deleting on error",
        ".DELETE_ON_ERROR:\n.PRECIOUS: kept\ngone kept: ; touch $@; exit 2\nsame: new ; exit 2",
        "make -k gone kept same",
        files="same new",
    ),
    case("extra prerequisites", ".EXTRA_PREREQS = tool\na: b ; @echo [$^]", files="b a tool"),
    case(
        "coarse times",
        ".LOW_RESOLUTION_TIME: copy\ncopy: source ; @echo again",
        "touch -d '2020-01-01 00:00:00.7' source; touch -d '2020-01-01 00:00:00' copy; make",
    ),
    case("links' times", "a: link ; @echo again", "ln -s b link; make; make -L", files="b a"),
    case("posix", ".POSIX:\nB =\nA = a  \\\n  b\nall: ; @echo '$(A)' $(CC); false; echo not reached"),
    case("a circle", "a: b ; @echo a\nb: a c ; @echo b\nc: c ; @echo c"),
    case("a file that an earlier recipe leaves", "all: maker user\nmaker: ; touch side\nuser: side ; @echo $<"),
    case("a prerequisite that does not change", "a: b ; @echo a\nb: c ; @echo b", "make", "make -n", files="b a c"),
    case("a long chain", "all: t0\n" + "".join(f"t{n}: t{n + 1}\n" for n in range(5000)) + "t5000: ; @echo end"),
    case(
        "an intermediate file's sibling",
        "%.p %.q: %.in ; touch $*.p $*.q\n%.r: %.p %.q ; touch $@",
        "make a.r",
        files="a.in",
    ),
    case("touching a group", "a b &: s ; false\n%.p %.q: s ; false", "make -t a b c.p c.q", files="s"),
    case(
        "replacing rules with several targets",
        "%.p %.q: %.in ; @echo 1\n%.p %.q: %.in ; @echo 2\n%.r: %.in ; @echo 3\n%.s %.r: %.in ; @echo 4",
        "make a.p a.r",
        files="a.in",
    ),
    case(
        "a file that changes with no recipe of its own",
        "-include b\na: b ; @echo a $X\nb: stamp\nstamp: ; echo X=1 > b; touch $@",
        "make",
        "make",
        files="b a",
    ),
    case(
        "a terminal rule on another's intermediate file",
        "%.p: %.mid ; @echo $@\n%.mid: %.in ; @echo $@\n%.q:: %.mid ; @echo $@",
        "make a.p a.q",
        files="a.in",
    ),
    case(
        "folders that are alike but for one file",
        "%.sum: %.o ; @echo $^",
        "make -kn s/1/a.sum s/2/a.sum s/3/a.sum s/4/a.sum",
        files="s/1/a.c s/2/a.txt s/3/a.y s/4/a.f",
    ),
    case(
        "sources that an earlier recipe leaves in a folder",
        "all: split a.p out/b.q\nsplit: ; touch d/a.in d/b.in\n%.p: d/%.in ; @echo $@\nout/%.q: d/%.in ; @echo $@",
        files="d/keep",
    ),
    case(
        "a prerequisite that is order-only at first",
        "a: b | c d ; @echo '$<, $^, $+, $?, $|'\na: e c",
        "make",
        "touch -d 2000-01-01 a; make --trace",
        files="b c d e",
    ),
    case(
        "an intermediate file with no rule, which an optional makefile has asked for",
        "a: x ; @echo $@\n.INTERMEDIATE: x\n-include deps\ndeps: x ; touch $@",
        "make",
        "make -k",
    ),
    case(
        "an intermediate file with no source, which an optional makefile has asked for",
        "a: x ; @echo $@\nx: source ; touch $@\n.INTERMEDIATE: x\n-include deps\ndeps: x ; touch $@",
    ),
    case("a double-colon rule that changes nothing", "a: b c ; @echo $?\nb:: c ; @:\nc: ; @:", files="b a"),
    case("a question ends at the first double-colon rule that applies", "a:: ; @:\na:: nothing ; @:", "make -q"),
]


@pytest.mark.parametrize(("makefile", "steps", "files"), CASES)
def test_it_follows_rules_as_make_does(tmp_path, makefile, steps, files):
    check(tmp_path, makefile, steps, files)
