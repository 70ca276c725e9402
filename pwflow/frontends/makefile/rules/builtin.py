"""make's built-in variables and rules, and what suffix rules mean. Echoed recipes match make's to the blank."""

from __future__ import annotations

from functools import cache

from pwflow.frontends.makefile.output import Printer
from pwflow.frontends.makefile.rules.database import NORMAL, MakeRecipe, PatternRule, RuleDatabase, Target

SUFFIXES = (
    ".out .a .ln .o .c .cc .C .cpp .p .f .F .m .r .y .l .ym .yl .s .S .mod .sym .def .h .info .dvi .tex .texinfo "
    ".texi .txinfo .w .ch .web .sh .elc .el"
)

_COMPILERS = {
    "c": "$(CC) $(CFLAGS) $(CPPFLAGS)",
    "cc": "$(CXX) $(CXXFLAGS) $(CPPFLAGS)",
    "m": "$(OBJC) $(OBJCFLAGS) $(CPPFLAGS)",
    "p": "$(PC) $(PFLAGS) $(CPPFLAGS)",
    "f": "$(FC) $(FFLAGS)",
    "F": "$(FC) $(FFLAGS) $(CPPFLAGS)",
    "r": "$(FC) $(FFLAGS) $(RFLAGS)",
}
_LANGUAGES = (*_COMPILERS, "C", "cpp")
_OWN_NAMES = "AR AS CC CO CTANGLE CWEAVE GET LD LEX LINT M2C MAKEINFO PC TANGLE TEX TEXI2DVI WEAVE YACC"

VARIABLES = {
    **{name: name.lower() for name in _OWN_NAMES.split()},
    **{f"COMPILE.{ending}": f"{command} $(TARGET_ARCH) -c" for ending, command in _COMPILERS.items()},
    **{f"LINK.{ending}": f"{command} $(LDFLAGS) $(TARGET_ARCH)" for ending, command in _COMPILERS.items()},
    **{f"PREPROCESS.{ending}": f"{_COMPILERS[ending]} $(TARGET_ARCH) -F" for ending in "Fr"},
    **{f"{step}.{ending}": f"$({step}.cc)" for step in ("COMPILE", "LINK") for ending in ("C", "cpp")},
    **dict.fromkeys(("LEX.l", "LEX.m"), "$(LEX) $(LFLAGS) -t"),
    **dict.fromkeys(("YACC.y", "YACC.m"), "$(YACC) $(YFLAGS)"),
    "ARFLAGS": "-rv",
    "COFLAGS": "",
    "CPP": "$(CC) -E",
    "CXX": "g++",
    "F77": "$(FC)",
    "F77FLAGS": "$(FFLAGS)",
    "FC": "f77",
    "OBJC": "cc",
    "OUTPUT_OPTION": "-o $@",
    "RM": "rm -f",
    ".LIBPATTERNS": "lib%.so lib%.a",
    "CHECKOUT,v": "+$(if $(wildcard $@),,$(CO) $(COFLAGS) $< $@)",
    "COMPILE.def": "$(M2C) $(M2FLAGS) $(DEFFLAGS) $(TARGET_ARCH)",
    "COMPILE.mod": "$(M2C) $(M2FLAGS) $(MODFLAGS) $(TARGET_ARCH)",
    "COMPILE.s": "$(AS) $(ASFLAGS) $(TARGET_MACH)",
    "COMPILE.S": "$(CC) $(ASFLAGS) $(CPPFLAGS) $(TARGET_MACH) -c",
    "LINK.o": "$(CC) $(LDFLAGS) $(TARGET_ARCH)",
    "LINK.s": "$(CC) $(ASFLAGS) $(LDFLAGS) $(TARGET_MACH)",
    "LINK.S": "$(CC) $(ASFLAGS) $(CPPFLAGS) $(LDFLAGS) $(TARGET_MACH)",
    "LINT.c": "$(LINT) $(LINTFLAGS) $(CPPFLAGS) $(TARGET_ARCH)",
    "PREPROCESS.S": "$(CPP) $(CPPFLAGS)",
}
POSIX_VARIABLES = {
    ".SHELLFLAGS": "-ec",
    "CC": "c99",
    "CFLAGS": "-O1",
    "FC": "fort77",
    "FFLAGS": "-O1",
    "SCCSGETFLAGS": "-s",
}

_TEXINFO = ("texinfo", "texi", "txinfo")
_SUFFIX_RULES = {
    **{f".{ending}": f"$(LINK.{ending}) $^ $(LOADLIBES) $(LDLIBS) -o $@" for ending in (*_LANGUAGES, *"osS")},
    **{f".{ending}.o": f"$(COMPILE.{ending}) $(OUTPUT_OPTION) $<" for ending in _LANGUAGES},
    **{f".{ending}.o": f"$(COMPILE.{ending}) -o $@ $<" for ending in ("s", "S", "mod")},
    **{f".{ending}.f": f"$(PREPROCESS.{ending}) $(OUTPUT_OPTION) $<" for ending in "Fr"},
    **{f".{ending}.info": "$(MAKEINFO) $(MAKEINFO_FLAGS) $< -o $@" for ending in _TEXINFO},
    **{f".{ending}.dvi": "$(TEXI2DVI) $(TEXI2DVI_FLAGS) $<" for ending in _TEXINFO},
    ".S.s": "$(PREPROCESS.S) $< > $@",
    ".y.c": "$(YACC.y) $< \n mv -f y.tab.c $@",
    ".ym.m": "$(YACC.m) $< \n mv -f y.tab.c $@",
    ".l.c": "@$(RM) $@ \n $(LEX.l) $< > $@",
    ".lm.m": "@$(RM) $@ \n $(LEX.m) $< > $@",
    ".l.r": "$(LEX.l) $< > $@ \n mv -f lex.yy.r $@",
    ".c.ln": "$(LINT.c) -C$* $<",
    ".y.ln": "$(YACC.y) $< \n $(LINT.c) -C$* y.tab.c \n $(RM) y.tab.c",
    ".l.ln": "@$(RM) $*.c\n $(LEX.l) $< > $*.c\n$(LINT.c) -i $*.c -o $@\n $(RM) $*.c",
    ".mod": "$(COMPILE.mod) -o $@ -e $@ $^",
    ".def.sym": "$(COMPILE.def) -o $@ $<",
    ".sh": "cat $< >$@ \n chmod a+x $@",
    ".tex.dvi": "$(TEX) $<",
    ".w.c": "$(CTANGLE) $< - $@",
    ".w.tex": "$(CWEAVE) $< - $@",
    ".web.p": "$(TANGLE) $<",
    ".web.tex": "$(WEAVE) $<",
}
_PATTERN_RULES = [
    (("(", ")"), "%", "$(AR) $(ARFLAGS) $@ $<"),
    (("", ".out"), "%", "@rm -f $@ \n cp $< $@"),
    (("", ".c"), "%.w %.ch", "$(CTANGLE) $^ $@"),
    (("", ".tex"), "%.w %.ch", "$(CWEAVE) $^ $@"),
    *[(("", ""), name, "$(CHECKOUT,v)") for name in ("%,v", "RCS/%,v", "RCS/%")],
    *[(("", ""), name, "$(GET) $(GFLAGS) $(SCCS_OUTPUT_OPTION) $<") for name in ("s.%", "SCCS/s.%")],
]


@cache  # like the rules below, these are made once and serve every forked make
def _suffix_recipes() -> dict[str, MakeRecipe]:
    return {name: MakeRecipe(recipe.split("\n"), None) for name, recipe in _SUFFIX_RULES.items()}


@cache
def _converted(target: tuple[str, str], source: str, name: str) -> PatternRule:
    """The pattern rule for the built-in suffix rule of this name. With no name, one that only marks a suffix."""
    return PatternRule([target], [("%" + source, NORMAL)] if name else [], _suffix_recipes().get(name))


@cache
def _pattern_rules() -> list[PatternRule]:
    return [
        PatternRule([to], [(name, NORMAL) for name in needs.split()], MakeRecipe(text.split("\n"), None), not any(to))
        for to, needs, text in _PATTERN_RULES
    ]


def add_suffix_rules(database: RuleDatabase) -> None:
    """Call this before the makefiles are read, so that they can replace these rules."""
    database.enter(".SUFFIXES").edges = database.edges_to([(suffix, NORMAL) for suffix in SUFFIXES.split()])
    for name, recipe in _suffix_recipes().items():
        database.enter(name).recipe = recipe


def convert_suffix_rules(database: RuleDatabase, printer: Printer) -> None:
    """Add a pattern rule for each suffix rule, built in or not."""

    def add(target: tuple[str, str], source: str, rule: Target) -> None:
        if rule.recipe is _suffix_recipes().get(rule.name):
            converted = _converted(target, source, rule.name)
        else:
            converted = PatternRule([target], [("%" + source, NORMAL)], rule.recipe)
        database.add_pattern_rule(converted, replace=False)

    names = database.suffixes()
    for source, _ in database.enter(".SUFFIXES").edges:
        # This keeps match-anything rules away from such files.
        database.add_pattern_rule(_converted(("", source.name), "", ""), replace=False)
        if source.recipe:
            add(("", ""), source.name, source)
        for rule in filter(None, map(database.targets.get, map(source.name.__add__, names))):
            result = rule.name.removeprefix(source.name)
            if result == source.name or not rule.recipe or (rule.edges and database.posix):
                continue
            if rule.edges:
                printer.complain("warning: ignoring prerequisites on suffix rule definition", rule.recipe.place)
            if result == ".a":
                add(("(", ".o)"), source.name, rule)
            add(("", result), source.name, rule)


def add_pattern_rules(database: RuleDatabase) -> None:
    """Call this after the makefiles are read, so that their own rules come first."""
    for rule in _pattern_rules():
        database.add_pattern_rule(rule, replace=False)
