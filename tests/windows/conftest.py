"""The Windows build under Wine, beside the Linux one. `run.py` sets it up."""

import pytest


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Every test has spaces and letters beyond ASCII in its paths."""
    (folder := tmp_path / "größe 实验").mkdir()
    monkeypatch.chdir(folder)
