"""Each name that a user may write has its place in the reference, and the reference's tables name no other."""

import inspect
import re

import pytest

import pwflow
from pwflow.cli import arguments
from pwflow.cluster import host_entries, hosts_file
from pwflow.cluster.backends import batch
from pwflow.cluster.backends.base import backend_named
from pwflow.cluster.launchers import ssh_options
from pwflow.config import containers, vertex
from pwflow.config.settings import CHOICES, Settings
from pwflow.frontends.makefile import options as make_options
from pwflow.frontends.makefile import properties as make_properties
from pwflow.frontends.workflowfile.commands.placeholders import RESERVED
from pwflow.model import resources
from pwflow.remote.worker.spawning import CORE_COUNTS
from tests.checkout import CHECKOUT


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", (CHECKOUT / "docs" / page).read_text())


def section(place):
    """`page#heading`, up to the next heading. A page alone is its opening part."""
    page, _, heading = place.partition("#")
    parts = re.split(r"(?m)^#+ (.*)\n", prose(page))
    return dict(zip(parts[1::2], parts[2::2], strict=True))[heading or parts[1]]


def names(text):
    """The first word of each piece of code: `mem` for `mem="8G"`, `--log` for `--log TASK`."""
    spans = re.findall(r"`([^`]+)`", text)
    return {found[1] for span in spans if (found := re.match(r"(?:with |pwflow\.|\{)?([\w-]+)", span))}


def tables(place, heading):
    """The rows of the tables whose first column has that heading, as lists of cells."""
    bodies = re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", section(place))
    assert bodies, f"{place} has no table of {heading}"
    return [line.split(" | ") for body in bodies for line in body.splitlines()]


def listed(place, heading):
    return {name for row in tables(place, heading) for name in names(row[0])}


def settings_flags():
    words = listed("settings.md#Settings", "Setting")
    return {word if word[0] == "-" else "--" + word.replace("_", "-") for word in words} - {
        "--rules",
        "--container-rules",
    }


def other_spellings():
    return names(section("settings.md#Other spellings"))


def test_each_flag_is_explained_and_each_of_its_spellings_listed():
    of_simulating = {
        word for word in names(prose("simulating.md")) if arguments.OPTIONS.get(word) in arguments._SIMULATING
    }
    explained = listed("settings.md#What to do", "Flag") | settings_flags() | of_simulating
    assert explained | other_spellings() == arguments.OPTIONS.keys()
    assert {arguments.OPTIONS[flag] for flag in explained} == set(arguments.OPTIONS.values())


SPELLINGS = ("n", "wildcards", "threads", "resources")
"""In the table of placeholders: the wildcard of an example, and Snakemake's names."""


def test_each_flag_of_make_is_listed():
    own = listed("makefiles.md#Flags", "Flag")
    (letters,) = re.findall(r"`((?:-\w )+-\w)`", section("makefiles.md#Flags"))
    shared = {make_options.SPELLINGS[letter][0].removeprefix("not ") for letter in letters.split()}
    as_ours = {
        flag
        for flag in other_spellings() | settings_flags()
        if flag in make_options.SPELLINGS and make_options.SPELLINGS[flag][0].removeprefix("not ") in shared
    }
    assert own | as_ours == make_options.SPELLINGS.keys()


def test_each_setting_has_a_row_with_its_choices():
    rows = {
        name: " ".join(row)
        for row in tables("settings.md#Settings", "Setting")
        for name in names(row[0])
        if name[0] != "-"
    }
    assert rows.keys() == set(Settings._fields)
    for name, choices in CHOICES.items():
        assert set(choices) <= names(rows[name])


@pytest.mark.parametrize(
    ("place", "heading", "known"),
    [
        ("workflowfile.md#Properties", "Property", resources.READERS),
        ("python-actions.md#What `t` has", "Attribute", inspect.signature(pwflow.TaskView).parameters),
        ("commands.md#Placeholders", "Placeholder", [*RESERVED, "mpirun", "hostfile", "log", "sample", *SPELLINGS]),
        ("hosts.md", "Section", hosts_file.SECTIONS),
        ("hosts.md", "Key of a host", ["name", *host_entries.HOST_KEYS]),
        ("locality.md#Providers", "Key", hosts_file.LOCALITY_KEYS),
        ("locality.md#Providers", "Provider", hosts_file.PROVIDERS),
        ("clusters.md#Slurm pools", "Key", hosts_file.pool_keys("slurm")),
        ("clusters.md#Batch pools", "Key", {*hosts_file.pool_keys("batch")} - {*hosts_file.pool_keys("slurm")}),
        ("kubernetes.md", "Key", backend_named("kubernetes").own_keys),
        ("vertex.md", "Key", vertex.OPTIONS),
        ("vertex.md", "Key of the section", {*hosts_file.pool_keys("vertex")} - {*vertex.OPTIONS}),
        ("containers.md#Rules", "Condition", [*containers.CONDITIONS, "requirements"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_has_just_the_names_of_the_code(place, heading, known):
    assert listed(place, heading) == set(known)


@pytest.mark.parametrize(
    ("place", "known"),
    [
        ("makefiles.md#Task properties", resources.RESOURCES + make_properties._SOFTWARE),
        ("multi-node.md", resources._OF_FIRST),
        ("hosts.md", [*ssh_options.SSH_KEYS, *hosts_file.STORAGES]),
        (
            "clusters.md#Batch pools",
            [*batch.KEY_OF_PLACEHOLDER, *{*hosts_file.pool_keys("slurm")} - {*hosts_file.pool_keys("batch")}],
        ),
        ("containers.md", containers._OF_A_CONTAINER),
        ("containers.md#Rules", containers.RULE_KEYS),
        ("workflowfile.md#From a program", pwflow.Result._fields),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_section_mentions_the_names_of_the_code(place, known):
    assert set(known) - names(section(place)) == set()


def test_each_public_name_is_explained():
    explained = listed("workflowfile.md#Declarations", "Name")
    explained |= listed("workflowfile.md#Parameters, includes and namespaces", "Name")
    explained |= names(section("workflowfile.md#Inputs that are known later, or may be missing"))
    explained |= names(section("workflowfile.md#From a program"))
    assert set(pwflow.__all__) - explained == set()


def test_each_environment_variable_is_listed():
    # The code has no table of them, so its text is searched.
    source = "\n".join(path.read_text() for path in CHECKOUT.glob("pwflow/**/*.py"))
    ways = r'(PWFLOW_[A-Z_]+)|(?:environb?(?:\.get\(|\.pop\(|\[)|getenv\()b?"(\w+)"|"(\w+)" (?:not )?in os\.environ'
    used = {"".join(groups) for groups in re.findall(ways, source)} | {*CORE_COUNTS}
    used |= {"MAKEFLAGS", "GNUMAKEFLAGS", "MAKEFILES"}
    set_by_programs = (
        r"(SLURMD?|PBS|LSB|SGE|PE)_\w+|PE|QUEUE|SSH_CONNECTION|PATH|(OLD)?PWD|SHELL|KUBERNETES_SERVICE_HOST"
        r"|PWFLOW_(DISPATCHER|JOB|JOIN_AS|SUBMAKE|RULES|REQUESTS|INPUT_?|POD|POD_IMAGE)|STORAGE_EMULATOR_HOST"
    )
    for_users = {name for name in used if not re.fullmatch(set_by_programs, name)}
    assert listed("settings.md#Environment variables", "Variable") == for_users
