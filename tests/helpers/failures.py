"""Recording a function that must raise."""

import pytest

import gradtape


def failure_of(program, errors, **options):
    """Its diagnosis."""
    with pytest.raises(errors), gradtape.record(quiet=True, **options):
        program()
    return gradtape.open().diagnose()
