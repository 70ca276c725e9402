"""Runs whose worker is `stand_in.py`."""

import json
import shlex
import sys
import textwrap
from pathlib import Path


def stand_in(project, script):
    """The value for a host's `python`."""
    (project.scratch / "script").write_text(textwrap.dedent(script))
    return shlex.join([sys.executable, str(Path(__file__).with_name("stand_in.py")), str(project.scratch / "script")])


def start(project, script, *args, **options):
    project.write("hosts.yml", json.dumps({"hosts": [{"name": "localhost", "python": stand_in(project, script)}]}))
    return project.start("-j", "hosts.yml", *args, **options)
