"""Variables, functions and directives, under make and under pwflow."""

import pytest

from tests.frontends.makefile.comparing import case, check

CASES = [
    case(
        "flavours",
        """
        late = $(v)
        now := $(v)
        v = 1
        posix ::= $(v)
        v += 2
        now += $(v)
        maybe ?= a
        maybe ?= b
        ran != printf 'x\\ny\\n\\n'
        empty =
        empty += z
        all: ; @echo '$(late)|$(now)|$(posix)|$(maybe)|$(ran)|$(empty)|$(flavor ran) $(flavor now)'
        """,
    ),
    case(
        "origins",
        """
        A = file
        override B += more
        C = file
        undefine D
        override undefine E
        all: ; @echo $(foreach v,A B C D E CC @ PATH nothing,'$v=$(firstword $(subst /, ,$($v))) $(origin $v)')
        """,
        "make",
        "C=env D=env E=env make A=1 B=2",
        "C=env D=env make -e",
    ),
    case(
        "exports",
        """
        export A = $(B)
        B = b
        export C
        unexport E
        F = changed
        all: export G = $@
        all: one ; @env | grep '^[A-H]=' | sort
        one: A += one
        one: ; @echo $$A $$G
        """,
        "E=e F=f make H=h",
        "make --eval export",
        "make --eval .EXPORT_ALL_VARIABLES: all",
    ),
    case(
        "define",
        """
        define outer
        define inner
        $$(info $(1))
        endef
        endef
        $(eval $(call outer,nested))
        $(inner)
        define lines :=
        @echo one
        -false
        echo three \\
           joined
        endef
        all: ; $(lines)
        quiet: ; @$(lines)
        """,
        "make all quiet",
    ),
    case(
        "target and pattern variables",
        """
        V = global
        all: V += all
        all: private P = secret
        %.o: V += short
        a%.o: V += long
        b.o: override W = own
        all: a1.o b.o ; @echo $@ $(V) $(P)
        %.o: ; @echo $@ $(V) [$(P)] $(W)
        """,
        "make",
        "make V=given W=given",
    ),
    case(
        "conditionals",
        """
        E =
        R = $(E)
        ifdef E
        $(info a)
        else ifdef R
          ifeq "$(R)" ''
            $(info b)
          else
            $(error c)
          endif
        else
        define never
        endif
        endef
        endif # done
        all:
        ifneq ($(strip  x ), x)
        > @echo d
        else
        > @echo e
        endif
        """,
    ),
    case(
        "includes",
        """
        include a.mk parts/*.mk
        -include none.mk
        sinclude far.mk
        all: ; @echo $(MAKEFILE_LIST) $(X)
        """,
        "make -I elsewhere",
        "MAKEFILES=first.mk make",
        files={"a.mk": "X = a", "parts/b.mk": "X += b", "elsewhere/far.mk": "X += far", "first.mk": "no: ; @echo no"},
    ),
    case(
        "remade makefiles",
        """
        all: ; @echo $(X) $(MAKE_RESTARTS)
        include made.mk
        made.mk: source ; echo 'X = 1' > $@; echo '-include second.mk' >> $@
        second.mk: ; echo 'X += 2' > $@
        """,
        "make -n",
        "make",
        "rm made.mk; make -n made.mk all",
        "make -B",
        files="source",
    ),
    case(
        "makefiles that cannot be made",
        """
        all: ; @echo all
        -include optional.mk
        include $(NEEDED)
        optional.mk failing.mk: ; @exit 4
        """,
        "make",
        "make NEEDED=missing.mk",
        "make NEEDED=failing.mk",
        "make -k NEEDED=missing.mk",
        "make -f nowhere",
    ),
    case(
        "files and programs",
        """
        $(file >note,one)
        $(file >>note,two)
        $(info $(file <note)|$(file <none)|$(shell echo a; echo b; exit 3)|$(.SHELLSTATUS))
        $(info $(wildcard *.c d/*/ [[:digit:]]? [!a]*.c .h* none))
        $(info $(notdir $(realpath d/../a.c none))|$(abspath /a/./b//../c/))
        $(info $(shell no-such-program)$(.SHELLSTATUS))
        $(warning careful)
        all: ; @:
        """,
        files="b.c a.c d/e/f 12 .hidden",
    ),
    case(
        "calls",
        """
        reverse = $(if $1,$(call reverse,$(wordlist 2,9999,$1)) $(firstword $1))
        map = $(foreach item,$2,$(call $1,$(item)))
        second = [$2]
        outer = $(call second,$1)$2
        all: ; @echo $(lastword $(call reverse,$(shell seq 1500))) $(call map,origin,map CC) $(call outer,a,b)
        """,
    ),
    case(
        "continuations and comments",
        """
        A = one \\
            two\\
        three # a comment \\
        that goes on
        B = \\# $(subst #,x,a#b) ends\\\\
        all: a\\ b c\\:d # none; really
        > @echo '$(A)|$(B)|$^' \\
        >   next
        > # for the shell
        a\\ b c\\:d: ; @echo '$@' $(subst x, \\
            y,x)
        """,
    ),
    case(
        "recipe prefix",
        """
        .RECIPEPREFIX = |
        all: other
        |@echo all \\
        |more
        .RECIPEPREFIX =
        other:
        > @echo other
        """,
    ),
    case(
        "special variables",
        """
        first: ; @echo first
        $(info $(.DEFAULT_GOAL) $(MAKECMDGOALS) $(MAKELEVEL) $(MAKE_VERSION))
        $(info $(notdir $(CURDIR)) $(filter X%,$(.VARIABLES)))
        .DEFAULT_GOAL :=
        second: ; @echo second $(SHELL) $$SHELL
        """,
        "SHELL=/bin/false make XY=1",
        "make ./first",
    ),
    case("undefined variables", "A = $(B)\nall: ; @echo $(A) $(call C)", "make --warn-undefined-variables"),
    case("a mark and Windows line ends", b"\xef\xbb\xbfA = 1\r\nall: \\\r\n b\r\n\t@echo $(A)x\r\nb: ; @echo b\r\n"),
    case("bytes that are not ASCII", b"A = caf\xe9 a\xc2\xa0b\nall: ; @echo $(words $(A)) $(A); touch $(A)\n"),
    case("from standard input", None, "echo 'all: ; @echo piped' | make -f -"),
    case(
        "the usual names", "all: ; @echo upper", "make", "rm GNUmakefile; make", files={"GNUmakefile": "x: ; @echo gnu"}
    ),
    case("no makefile", None, "make", "make hello", "make -f /dev/null"),
    case("blanks in a name", "e :=\ns := $e $e\n$s := one\na$s = two\nall: ; @echo [$( )] [$(a )] [$a]"),
    case("sorting beyond ASCII", "all: ; @echo $(sort z aé az é ü)"),
    case("a message with commas through call", "$(call info,a,b)\nall: ; @:"),
    case(
        "lines in a shell function",
        "define two\nprintf %s, a\n b\nendef\n$(info $(shell $(two)) $(shell $(two);))\nall: ; @:",
        "make",
        "make --eval .ONESHELL:",
    ),
    case("standard input in the list of makefiles", "all: ; @echo $(MAKEFILE_LIST) | wc -w", "make -f - < Makefile"),
]

MISTAKES = [
    "all\n",
    "all:\n        echo\n",
    "> echo\n",
    "A = $(A)\nall: ; @echo $(A)",
    "$(info $(subst a,b))",
    "$(info $(word 0,a))",
    "$(info $(wordlist x,1,a))",
    "A := $(foo",
    "A := $(if a,b",
    "ifeq (a,b\nendif",
    "ifdef A\n",
    "else\n",
    "ifdef A\nelse\nelse\nendif",
    "define A\nb\n",
    "$(E) = 1",
    "a: b\na:: c",
    "a: b: c",
    "a: %.x %.y: c",
    "%.a b: c",
    "a b &: c",
    "; echo",
    "all: ; $(eval x: y)",
    "all:\n> @echo one\n> $(error two)",
    "a: ; @echo 1\na: ; @echo 2",
    "a b.x: %.x: ; @echo $@",
    ".DEFAULT_GOAL = a b\na b: ; @:",
]


@pytest.mark.parametrize(("makefile", "steps", "files"), CASES + [case(text, text) for text in MISTAKES])
def test_it_reads_as_make_does(tmp_path, makefile, steps, files):
    check(tmp_path, makefile, steps, files)
