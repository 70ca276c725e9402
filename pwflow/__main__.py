"""`python -m pwflow`."""

import os
import sys

# `-m` puts the current folder first, where a project's json.py would replace Python's for pwflow too.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from pwflow.cli.main import main

main()
