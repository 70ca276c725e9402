"""The test bed as a pytest plugin: its fixtures, the hypothesis profiles, and the rule that CI skips nothing."""

from __future__ import annotations

import os
import signal
import venv
from collections import Counter
from collections.abc import Generator, Iterator
from typing import TypeVar

import pytest
from hypothesis import HealthCheck, settings

from tests.testbed.needs import need, need_openssh
from tests.testbed.netns import NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.programs import find_python38
from tests.testbed.ssh import SshHosts, loopback_hosts

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=5000, derandomize=False)
settings.load_profile("quick")


def pytest_configure() -> None:
    # A script's background commands ignore Ctrl-C, and nohup's a hangup. So would what the tests start and then signal.
    for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return _refuse_skip((yield))


def _refuse_skip(report: Report) -> Report:
    if report.skipped and isinstance(report.longrepr, tuple) and os.environ.get("PWFLOW_TEST_NO_SKIP") == "1":
        report.outcome = "failed"
        report.longrepr = f"PWFLOW_TEST_NO_SKIP=1 allows no skip. {report.longrepr[2]}"
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """pytest's own list has a line for each test, which would push the failures off the screen."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    if reasons:
        terminalreporter.section("skipped")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4}  {reason}")


@pytest.fixture(scope="session")
def ssh_hosts() -> Iterator[SshHosts]:
    """Three real sshd on loopback addresses. Tests share them, so one that harms its host starts an `extra`."""
    need_openssh()
    with loopback_hosts() as hosts:
        yield hosts


@pytest.fixture
def netns_hosts() -> Iterator[NetnsHosts]:
    """A head and three hosts in namespaces, new for each test."""
    need_namespaces()
    with namespace_hosts() as hosts:
        yield hosts


@pytest.fixture
def sshfs() -> None:
    """Ask for this beside `netns_hosts` to use its `cached_mount`."""
    need_namespaces()
    need("sshfs", apt="sshfs")
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse: modprobe fuse, or give the container that device")


@pytest.fixture(scope="session")
def python38() -> str:
    """The path of the oldest Python that a host may have."""
    return find_python38() or pytest.skip("needs Python 3.8: pyenv install 3.8, or set PWFLOW_TEST_PYTHON38")


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory: pytest.TempPathFactory) -> str:
    """The path of a Python that has only the standard library."""
    folder = tmp_path_factory.mktemp("bare-python")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python3")
