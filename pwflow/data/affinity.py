"""The simulator's way to the sums that `storage.py` makes."""

from pwflow.data.storage import Holdings, tally

__all__ = ["Holdings", "tally"]
