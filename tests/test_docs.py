"""The manual's snippets, run as a reader would.

A block whose first line is `# NAME` is that file, and `# NAME, continued` adds to it. In a `console` block, each `$`
line is run, and must print the lines below it; `...` stands for any text within a line.
"""

import re
import subprocess
from pathlib import Path

import pytest

from tests.checkout import CHECKOUT
from tests.project import PWFLOW

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def sections(*pages):
    for page in pages:
        for section in re.split(r"^## ", (CHECKOUT / page).read_text(), flags=re.MULTILINE):
            if "```python" in section:
                yield pytest.param(section, id=f"{page}: {section.splitlines()[0]}")


def follow(text, project, hosts_file_start=""):
    unused, commands = set(), 0
    for language, body in BLOCK.findall(text):
        if language in ("python", "yaml"):
            name, continued = re.match(r"# ([\w.]+)(, continued)?\n", body).groups()
            start = project.read(name) + "\n\n" if continued else hosts_file_start * (language == "yaml")
            project.write(name, start + body)
            unused.add(name)
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                printed = run(command, project)
                assert re.fullmatch(".*".join(map(re.escape, expected.split("..."))), printed), (
                    f"$ {command}\n{printed}"
                )
                commands += 1
            unused.clear()
    assert commands
    assert not unused, "a snippet that no command runs"


def run(command, project):
    env = project.env | {"PATH": f"{Path(PWFLOW).parent}:{project.env['PATH']}"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["bash", "-c", command], cwd=project.path, env=env, text=True, check=True, **streams).stdout


def test_the_tutorial(project, ssh_hosts):
    follow((CHECKOUT / "docs/tutorial.md").read_text(), project, f"ssh: {{options: [-F, '{ssh_hosts.config}']}}\n")


@pytest.mark.parametrize(
    "section",
    list(
        sections(
            "docs/workflowfile.md",
            "docs/commands.md",
            "docs/python-actions.md",
            "docs/pipelines.md",
            "docs/everyday.md",
            "docs/habits.md",
            "docs/scheduling.md",
            "docs/simulating.md",
        )
    ),
)
def test_a_section_of_the_manual(project, section):
    follow(section, project)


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


PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *sorted(CHECKOUT.glob("examples/*/README.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    broken = [path for path, _ in links if not (page.parent / path).exists()]
    broken = broken or [name for path, name in links if name and name not in anchors(page.parent / (path or page.name))]
    assert broken == []
    assert page.name == "README.md" or f"(docs/{page.name})" in (CHECKOUT / "README.md").read_text()
