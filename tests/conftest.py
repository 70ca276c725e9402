"""Loads the fixtures that all tests share."""

pytest_plugins = ["tests.testbed.fixtures", "tests.project", "tests.testbed.nfs"]
