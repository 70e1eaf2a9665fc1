import signal

import pytest
import torch

from cluster import SSHD, cluster
from commands import COMMAND
from engine.driver import Engine
from observations import warmed
from support import shared_warm_python

# A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long suites whole, not a seeded sample")


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test has its own working directory, and the same random numbers every time."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # torch.compile turns these checks off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture
def warm(monkeypatch):
    """The command records and replays in forks of a process that has imported PyTorch. Gives that Python."""
    monkeypatch.setenv("GRADTAPE_PYTHON", shared_warm_python())
    return shared_warm_python()


@pytest.fixture
def line(monkeypatch):
    """To the host `cluster`, whose home is the test's folder."""
    if SSHD is None:
        pytest.skip("needs Linux and sshd")
    with cluster("ssh", COMMAND) as (line, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield line


@pytest.fixture(scope="session")
def build():
    """This build as the net sees it."""
    with warmed() as build:
        yield build
