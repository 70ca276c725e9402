"""`python -m pwflow`."""

from pwflow.cli.main import main

main()
