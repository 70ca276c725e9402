"""Real servers for tests and benchmarks. Only `fixtures` and `needs` import pytest; the rest are context managers."""
