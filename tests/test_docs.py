"""Every block of code in the manual, used as a reader would use it. A block that fits none of these fails.

- A block whose first line is `# NAME` is that file, and `# NAME, continued` adds to it.
- In a `console` block, each `$` line is run, and must print the lines below it. `...` stands for any text in a line.
- A file that no such block follows goes to the program that reads it: see `read_file`.
- Any other `sh` or indented block is a list of commands. Each must succeed in a small project that has been built.
"""

import re
import shlex
import subprocess
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest

from pwflow.cli.arguments import parse_arguments
from pwflow.cluster.hosts_file import read_hosts
from pwflow.cluster.spec import Cluster, HostSpec
from tests.checkout import CHECKOUT
from tests.project import PWFLOW, Project
from tests.testbed.needs import need
from tests.testbed.s3 import s3_server
from tests.testbed.web import web_server

MANUAL = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(CHECKOUT.glob("examples/*/README.md"))]
BLOCK = re.compile(r"(?m)^ *```(\w*)\n((?s:.*?))^ *```|(?<=\n\n)((?:(?:    |\t).*\n+)+)")

NOT_RUN = {
    "Workflowfile, Makefile": "a diagram",
    "pwflow [-f FILE]": "a synopsis",
    "# Snakefile": "another tool's",
    "# role.yml": "tests/testbed/kubernetes.py gives it to the user of every Kubernetes test",
    "bin/pwflow -f Workflowfile.example": "tests/test_bin.py and tests/scenarios/test_examples.py run these",
    "bin/test tests/simulation": "the tests themselves",
    "#!/bin/bash\n#SBATCH": "tests/cluster/batch/test_example.py submits such a script",
    "pwflow --listen": "it takes two machines, and would listen on every address",
}
"""By how a block starts. pwflow's parser must still accept the commands in it."""

USES = {
    "README.md: pwflow": "mkdir reads; touch ref.fa reads/a.fq; pwflow -n | grep 'bwa mem -t .* ref.fa reads/a.fq'",
    "containers.md: Containers": "touch ref.fa a.fq; pwflow -n a.sam | grep 'bwa mem ref.fa a.fq'",
    "everyday.md: One workflow, many sites": "pwflow --profile cluster --show-config | grep 32G",
    "makefiles.md: Task properties": "touch ref.fa a.fq; pwflow -n THREADS=2 a.bam | grep 'bwa mem -t 2'",
    "multi-node.md: Tasks on several hosts": "mkdir data; touch mesh.h5; pwflow -n field.h5 model.pt | grep torchrun",
    "software.md: Software environments": "mkdir data; touch data/1.csv requirements.txt; pwflow -n fit/1.json",
    "software.md: The cache": "pwflow --show-config; mkdir images; pwflow -n | grep classify",
    "speculation.md: The table": """echo 'file("a", run="true", time=9)' > Workflowfile
        pwflow --simulate --cluster 2x1 --policy learned | grep learned""",
    "urls.md: Inputs and outputs at URLs": "pwflow",
    "vertex.md: Vertex AI": "mkdir data; pwflow -n | grep train.py",
}
"""For a section that shows files but no command: what else its reader has, and types."""

BEFORE = {"pwflow --cancel": "pwflow --detach endless"}

BUILT = {
    "Workflowfile": 'task("default", file("FILE", run="date > FILE"), "true")\ntask("endless", run="sleep 999")',
    "Makefile": "all: ; echo $(CFLAGS)",
}


def blocks(text):
    return [(language, body) if body else ("sh", textwrap.dedent(bare)) for language, body, bare in BLOCK.findall(text)]


def is_run(body):
    return not body.lstrip().startswith(tuple(NOT_RUN))


def sections():
    """The tutorial is one story. Elsewhere, a reader may start at any heading."""
    for page in MANUAL:
        text = page.read_text()
        for section in [text] if page.name == "tutorial.md" else re.split(r"(?m)^## ", text):
            if found := [block for block in blocks(section) if is_run(block[1])]:
                yield f"{page.name}: {section.splitlines()[0].lstrip('# ')}", found


SECTIONS = dict(sections())


def run(command, project):
    (project.scratch / "bin").mkdir(exist_ok=True)
    path = f"{Path(PWFLOW).parent}:{project.scratch}/bin:{project.env['PATH']}"
    env = project.env | {"PATH": path, "HOME": str(project.scratch)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-c", command], cwd=project.path, env=env, text=True, **streams)
    assert done.returncode == 0, f"$ {command}\n{done.stdout}"
    return done.stdout


def read_file(name, project):
    if name == "hosts.yml":
        cluster = read_hosts(name, allocation=lambda: Cluster((HostSpec("granted"),)))
        assert cluster.hosts or cluster.pools or cluster.service
    elif name == "pwflow.yml":
        run("pwflow --show-config", project)
    elif name.endswith(".sh"):
        run(f"bash -n {name}", project)
    else:
        pytest.fail(f"nothing uses {name}: follow it with a console block, or add its section to USES")


def run_commands(body, project, ssh_hosts, workflow):
    project.write(workflow, BUILT[workflow])
    ssh_hosts.write_hosts(project.path, ["node1"])
    run("pwflow && pwflow" if "--compare" in body else "pwflow", project)
    for line in filter(None, body.splitlines()):
        if command := BEFORE.get(line.partition("#")[0].strip()):
            run(command, project)
        if "zsh" in line:
            need("zsh", apt="zsh")
            line = shlex.join(["zsh", "-fec", f"autoload compinit; compinit -u; {line}"])
        if ".svg" in line:
            need("dot", apt="graphviz")
        run(line, project)


@pytest.fixture
def local_urls(project, tmp_path):
    """Serves the bucket and the site that the manual names, and gives what their addresses are here."""
    with s3_server(tmp_path / "s3") as s3, web_server(tmp_path / "site") as site:
        project.env |= s3.env
        (s3.bucket / "reads").mkdir()
        (s3.bucket / "reads/a.fq").write_text("reads\n")
        (tmp_path / "site/genome.fa").write_text("genome\n")
        project.write("../scratch/bin/align", '#!/bin/sh\ncat "$@"').chmod(0o755)
        yield {"s3://lab": f"s3://{s3.bucket.name}", "https://example.org": site}
        assert (s3.bucket / "bam/a.bam").read_text() == "genome\nreads\n"


@pytest.mark.parametrize("name", SECTIONS)
def test_a_section_of_the_manual(name, project, ssh_hosts, request, monkeypatch):
    monkeypatch.chdir(project.path)
    unused = []
    for language, body in SECTIONS[name]:
        if language == "python" and "://" in body:
            for address, local in request.getfixturevalue("local_urls").items():
                body = body.replace(address, local)
        if named := re.match(r"# ([\w.]+)(, continued)?\n", body):
            if named[1] in unused and not named[2]:
                read_file(named[1], project)
            start = project.read(named[1]) + "\n\n" if named[2] else ""
            if named[1] == "hosts.yml":
                start = f"ssh: {{options: [-F, '{ssh_hosts.config}']}}\n"
            project.write(named[1], start + body)
            unused.append(named[1])
        elif language == "console":
            assert body.startswith("$ ")
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                printed = run(command, project)
                assert re.fullmatch(".*".join(map(re.escape, expected.split("..."))), printed), (
                    f"$ {command}\n{printed}"
                )
            unused.clear()
        else:
            assert language == "sh", f"this block needs a first line `# NAME`, or an entry in NOT_RUN:\n{body}"
            built = Project(project.scratch / "built", project.scratch)
            run_commands(body, built, ssh_hosts, "Makefile" if name.startswith("makefiles") else "Workflowfile")
    if name in USES:
        run(f"set -e -o pipefail; {USES[name]}", project)
    for file in unused:
        if name not in USES or file == "hosts.yml":
            read_file(file, project)


def test_the_tables_above_have_no_stale_entry():
    bodies = [body.lstrip() for page in MANUAL for _, body in blocks(page.read_text())]
    assert [start for start in NOT_RUN if not any(body.startswith(start) for body in bodies)] == []
    assert [command for command in BEFORE if command not in "".join(bodies)] == []
    assert USES.keys() - SECTIONS.keys() == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_the_parser_accepts_each_command_that_a_page_shows_or_mentions(page):
    text = page.read_text()
    lines = [line for language, body in blocks(text) if language == "sh" for line in body.splitlines()]
    for line in lines + re.findall(r"`([^`]+)`", BLOCK.sub("", text)):
        if found := re.search(r"(?:^|\w[ /]|\$\()pwflow (-[^)]*)", line):
            words = shlex.split(found[1], comments=True)
            parse_arguments(list(takewhile(lambda word: word not in ("|", "&&", ">"), words)))


def test_the_files_and_names_that_the_architecture_points_to_exist():
    text = (CHECKOUT / "docs/architecture.md").read_text()
    files = {path: CHECKOUT / "pwflow" / path for path in re.findall(r"`([\w/]+(?:\.py|/))`", text)}
    files |= {path: CHECKOUT / path for path in files if (CHECKOUT / path).exists()}
    assert [path for path, file in files.items() if not file.exists()] == []
    named = re.findall(r"`(\w+)` (?:in |\()`([\w/]+\.py)`", text)
    assert named
    assert [
        name for name, path in named if not re.search(rf"(?m)^(def |class )?{name}\b", files[path].read_text())
    ] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    broken = [path for path, _ in links if not (page.parent / path).exists()]
    broken = broken or [name for path, name in links if name and name not in anchors(page.parent / (path or page.name))]
    assert broken == []
    assert page.name == "README.md" or f"(docs/{page.name})" in (CHECKOUT / "README.md").read_text()
