"""Seeded generators of makefiles: for expressions and assignments, for sets of rules, and for whole projects."""

_WORDS = r"a b.c x/y.o %.c % a%b . / d/ 1 2 03 ab a.b.c \% ../z é =".split()
_NAMES = ["A", "B", "C", "D", "E"]
_PLAIN = {
    **dict.fromkeys(["strip", "sort", "words", "firstword", "lastword", "dir", "notdir", "suffix", "basename"], 1),
    **dict.fromkeys(["findstring", "filter", "filter-out", "addsuffix", "addprefix", "join", "and", "or"], 2),
    **dict.fromkeys(["subst", "patsubst", "if"], 3),
    "abspath": 1,
}


def expression(random, names, depth=3):
    pieces = [_piece(random, names, depth) for _ in range(random.choice([0, 1, 1, 1, 2, 3]))]
    return "".join(piece + random.choice(["", " ", " ", "  ", "\t"]) * (piece is not pieces[-1]) for piece in pieces)


def _piece(random, names, depth):
    def inner():
        return expression(random, names, depth - 1)

    kind = random.random()
    name = random.choice([*names, "v", "1", "2"])
    if depth == 0 or kind < 0.3:
        return random.choice(_WORDS)
    if kind < 0.42:
        return random.choice([f"$({name})", f"${{{name}}}", f"${name}", "$$"])
    if kind < 0.48:
        return f"$({name}:{random.choice(_WORDS[:-1])}={random.choice(_WORDS)})"
    if kind < 0.54:
        numbers = [str(random.randint(1, 4)) for _ in range(random.randint(1, 2))]
        return f"$({'word' if len(numbers) == 1 else 'wordlist'} {','.join(numbers)},{inner()} {inner()})"
    if kind < 0.6:
        return f"$(foreach v,{inner()},{inner()})"
    if kind < 0.65 and names:
        return f"$(call {random.choice(names)},{inner()},{inner()})"
    if kind < 0.69:
        return f"$({random.choice(['origin', 'flavor', 'value'])} {name})"
    function = random.choice(list(_PLAIN))
    return f"$({function} {','.join(inner() for _ in range(_PLAIN[function]))})"


def expressions(random, count=40):
    """A variable refers only to earlier ones, so that none refers to itself."""
    lines = []
    for _ in range(count):
        index = random.randrange(len(_NAMES))
        name, value = _NAMES[index], expression(random, _NAMES[:index])
        operator = random.choice(["=", ":=", "+=", "?=", "::="])
        line = random.choice(
            [f"{name} {operator} {value}"] * 4
            + [f"override {name}{operator}{value} # note", f"define {name} {operator}\n{value}\nendef"]
            + [f"{name} {operator} {value} \\\n   \\\n {value}", f"override undefine {name}"]
        )
        if random.random() < 0.3:
            left, right = (expression(random, _NAMES, 1) for _ in range(2))
            test = random.choice([f"ifeq ({left},{right})", f'ifneq "{left}" "{right}"', f"ifdef {name}"])
            line = f"{test}\n{line}\nelse ifndef {random.choice(_NAMES)}\n$(info other)\nendif"
        lines += [line, f"$(info [{expression(random, _NAMES)}] [$({name})])"]
    return "\n".join([*lines, "all: ; @:", ""])


_ENDINGS = [".p1", ".p2", ".p3", ".p4"]
_STEMS = ["m", "n", "d/k"]
_SAY = "@echo '$@: <$< ^$^ +$+ |$| ?$? *$* $(V)'"


def rule_set(random):
    """Returns a makefile, its files from old to new, and the arguments of some runs."""
    plain = [f"t{number}" for number in range(random.randint(2, 7))]
    patterned = [stem + ending for stem in _STEMS for ending in _ENDINGS]

    def needs(after):
        later = plain[after + 1 :] if random.random() < 0.97 else plain
        names = random.choices([*later * 3, *patterned[::2], "s1", "s2"], k=random.randint(0, 3))
        return " ".join(names) + f" | {random.choice([*later, 's1'])}" * (random.random() < 0.15)

    def recipe():
        # The pause lets the clock tick, so that what is newer does not hang on chance.
        return random.choice([f"\n\t{_SAY}; sleep 0.01; echo made >$@"] * 5 + [f" ; {_SAY}", " ;", "\n\t@exit 3"])

    lines, double = [], [name for name in plain if random.random() < 0.12]
    for index, name in enumerate(plain):
        colon = "::" if name in double else ":"
        lines.append(f"{name}{colon} {needs(index)}{recipe() if random.random() < 0.8 else ''}")
        if random.random() < 0.3:
            lines.append(f"{name}{colon} {needs(index)}{recipe() if name in double else ''}")
    for _ in range(random.randint(1, 6)):
        made, source = sorted(random.sample(_ENDINGS, 2))
        extra = random.choice(["", "", "", " s1", " | s2", " %.p4"])
        form = random.choice(["%{}: %{}", "%{}: %{}", "%{}: %{}", "%{}:: %{}", "d/%{}: %{}", "m{0}: %{0}: %{1}"])
        lines.append(form.format(made, source) + extra + recipe())
    for _ in range(random.randint(0, 3)):
        owner = random.choice([*plain, "%.p1", "%.p2", "t%"])
        lines.append(
            f"{owner}: {random.choice(['', '', 'private '])}V {random.choice(['=', '+=', '?=', ':='])} {owner}"
        )
    for special in (".PHONY", ".INTERMEDIATE", ".SECONDARY", ".PRECIOUS"):
        if random.random() < 0.25:
            lines.append(f"{special}: {' '.join(random.sample([*plain, *patterned[:4]], 2))}")
    lines += [
        line for line in ("V = all", "VPATH = far", ".SECONDARY:", f".DEFAULT: ; {_SAY}") if random.random() < 0.15
    ]
    chances = dict.fromkeys(plain, 0.5) | dict.fromkeys(patterned, 0.25) | {"far/n.p3": 0.3, "far/t1": 0.2}
    chances |= dict.fromkeys(["s1", "s2", "m.p4", "n.p4", "d/k.p4"], 0.9) | {"d/keep": 1}
    files = [name for name, chance in chances.items() if random.random() < chance]
    random.shuffle(files)
    flags = ["", "", "", "-k", "-n", "-B", "-q", "-i", "-k -n", "-W s1", "-o t1", "--trace", "-t -n"]
    goals = " ".join(random.sample([*plain, *patterned[:2]], random.randint(0, 2)))
    return "\n".join([*lines, ""]), " ".join(files), [f"{random.choice(flags)} {goals}" for _ in range(2)]


_MAKE = "sleep 0.01; echo made >$@"


def project(random):
    """As `rule_set`, with includes, second expansion, search paths, groups, exports and the built-in rules.

    No recipe fails and no variable is inherited, so that a parallel run does the same in another order.
    """
    objects = random.sample(["a.o", "b.o", "d/c.o", "d/e.o"], random.randint(1, 3))
    say = '@echo "$@: <$< ^$^ |$| *$* $$E"; '

    def some(names, most=2):
        return " ".join(random.sample(names, random.randint(0, most)))

    lines = [
        ".SECONDEXPANSION:",
        f"all: {some(['prog', 'g1', 'g2', 'lib', 'a.sum', 'd/c.sum'], 3)}",
        f"COMPILE.c = {say}{_MAKE}; :\nLINK.o = $(COMPILE.c)",
        f"prog_parts = {' '.join(objects)}\nlib_parts = {some([*objects, 'g2', 'x.h'])}",
        f"prog lib: $$($$@_parts) | {some(['g1', 'x.h'], 1)}\n\t{say}{_MAKE}",
        f"g1 g2 {random.choice(['&:', '&:', ':'])} {some(['x.h', 'a.c', 'a.o'])}\n\t@sleep 0.01; touch g1 g2",
        f"x.h: {some(['x.in'], 1)}\n\t{say}{_MAKE}",
        f"%.sum: {random.choice(['%.o', '$$*.o', '%.c', '$$(wildcard $$*.in) %.o'])}\n\t{say}{_MAKE}",
    ]
    extras = [
        "VPATH = far",
        "vpath %.c far",
        "vpath %.h far\nvpath %.in far",
        "GPATH = far",
        f"%.c: %.in\n\t{say}{_MAKE}",
        f"d/%.o: %.c x.h\n\t{say}{_MAKE}",
        f".in.o:\n\t{say}{_MAKE}\n.SUFFIXES: .in",
        f"{random.choice(objects)}: x.h",
        f"{random.choice(objects)}: $$(@:.o=.in)",
        f"{' '.join(objects)}: %.o: | $$(if $$(filter a,$$*),x.h)",
        f"{random.choice(['-', ''])}include deps.mk\ndeps.mk: {some(['x.in', 'x.h'], 1)}\n\t@echo 'a.o: x.h' >$@",
        f"{random.choice(['%.o:', 'a.o: private', '%.sum:'])} export E {random.choice(['=', '+=', ':='])} own$@",
        "export E = all",
        random.choice([".SECONDARY:", ".SECONDARY: a.o a.c", ".PRECIOUS: %.c %.o", ".INTERMEDIATE: x.h a.o"]),
        ".PHONY: all lib",
    ]
    lines += random.sample(extras, random.randint(2, 7))
    chances = dict.fromkeys(["a.c", "b.c", "d/c.c", "d/e.c", "x.in", "a.in", "b.in", "d/c.in", "d/e.in"], 0.85)
    chances |= dict.fromkeys([*objects, "prog", "lib", "g1", "g2", "x.h", "c.c", "a.sum", "deps.mk"], 0.4)
    chances |= dict.fromkeys(["far/a.c", "far/d/c.c", "far/x.h", "far/b.o", "far/x.in"], 0.3) | {"d/keep": 1}
    files = [name for name, chance in chances.items() if random.random() < chance]
    random.shuffle(files)
    flags = ["", "", "", "-n", "-q", "-B", "-W x.in", "E=given", "-t -n"]
    runs = [f"{random.choice(flags)} {some(['prog', 'g2', 'a.o', 'a.sum'], 1)}" for _ in range(2)]
    return "\n".join([*lines, ""]), " ".join(files), runs
