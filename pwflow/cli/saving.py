"""On its way out: import from output.py."""

from pwflow.cli.output import draw as draw
