import pytest
import torch

from engine.driver import Engine


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long suites whole, not a seeded sample")


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test has its own working directory, and the same random numbers every time."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def engine():
    with Engine() as engine:
        yield engine
