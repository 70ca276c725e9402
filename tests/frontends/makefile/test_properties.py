"""The ways in which people write a `# pwflow:` comment."""

import pytest

from pwflow.frontends.makefile.expansion import Expander, GlobalVariables
from pwflow.frontends.makefile.output import MakeError, Printer
from pwflow.frontends.makefile.properties import parse_properties
from pwflow.frontends.makefile.reader import MakefileReader
from pwflow.frontends.makefile.rules.database import RuleDatabase


def words_of(comment):
    database = RuleDatabase()
    reader = MakefileReader(database, Expander(GlobalVariables(False), {}, Printer("make", 0)))
    reader.read_file("Makefile", f"{comment}\na:\n\t@:\n".encode())
    comments = database.targets["a"].recipe.comments
    return " ".join(parse_properties(comments, lambda text, _: text).words) if comments else None


@pytest.mark.parametrize(
    ("comment", "words"),
    [
        ("#pwflow:cores = 4, mem=8G,labels=a,b", "cores=4 mem=8G labels=a,b"),
        ("## PWFLOW:\N{NO-BREAK SPACE}cores=4 # it's big", "cores=4"),
        ("# pwflow: local exclusive", "local exclusive"),
        ("# pwflow: cores=2, \\\n  local", "cores=2 local"),
        ("# pwflow: cores=2 \\\n#  local", "cores=2 local"),
        ("# pwflow: local builds are quicker", None),
        ("# pwflow: version 2", None),
    ],
)
def test_a_comment_is_read_as_it_was_meant(comment, words):
    assert words_of(comment) == words


@pytest.mark.parametrize("comment", ["# pwflow: cores 4", "# pwflow: uses="])
def test_a_property_without_its_value_is_refused(comment):
    with pytest.raises(MakeError, match="needs a value"):
        words_of(comment)


@pytest.mark.parametrize("comment", ["# pwflow: 4 cores", "# pwflow: --cores 4"])
def test_another_spelling_is_refused(comment):
    with pytest.raises(MakeError, match="is not a property"):
        words_of(comment)


@pytest.mark.parametrize("name", ["slow", "sub/deep/slow", "%ow"])
def test_an_override_reaches_nested_makes(project, name):
    project.write("Makefile", "all: ; $(MAKE) -C sub\n")
    project.write("sub/Makefile", "all: ; true && $(MAKE) -C deep\n")
    project.write("sub/deep/Makefile", "slow: ; @sleep 600\n")
    assert "slow] Timed out after 0.1 s" in project.run("--set", f"{name}.timeout=0.1", status=2).err


def test_a_comment_passes_over_a_special_target_to_its_rule():
    assert words_of("# pwflow: cores=2\n.PHONY: a\n.PRECIOUS: a") == "cores=2"


@pytest.mark.parametrize(
    "text",
    [
        "# pwflow: timeout=$(LIMIT)\nslow: ; @sleep 600\nslow: LIMIT = 0.1",
        "LIMITS = timeout=0.1\n# pwflow: $(LIMITS)\nslow: ; @sleep 600",
        "slow: # pwflow: timeout=0.1\n\t@sleep 600",
        "slow:\n\t@# pwflow: timeout=0.1\n\t@sleep 600",
        "slow:\n\t@sleep '600' # pwflow: timeout=0.1\n\t@echo ' # pwflow: timeout=x'",
        "slow:\n\t@true\n# pwflow: timeout=0.1\n\t@sleep 600\nother: ; @:",
        "# pwflow timeout=0.1\nslow: ; @sleep 600",
        "# pwflow: timeout=0.1\nslow:\n# pwflow: cores=1\nslow: ; @sleep 600",
        "# pwflow: timeout=0.1\n$(foreach name,other slow,$(eval $(name): ; @sleep 600))",
    ],
)
def test_a_comment_holds_wherever_it_plainly_belongs(project, text):
    project.write("Makefile", text + "\n")
    assert "Timed out after 0.1 s" in project.run("slow", status=2).err


@pytest.mark.parametrize("text", ["# pwflow: cores=2\nall: a\na: ; @:", "A = 1 # pwflow: cores=2\na: ; @:"])
def test_a_comment_that_has_no_effect_is_reported(project, text):
    project.write("Makefile", text + "\n")
    assert "Makefile:1: warning: this 'pwflow:' comment has no effect" in project.run().err
