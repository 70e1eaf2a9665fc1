"""Holding the engine to a framework's own results, op by op."""

import numpy as np

import gradtape
from commands import ask

EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 2.5, 3e38, -3e38, 1e-30, 100, np.inf, -np.inf, np.nan])
_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def indices(end, *shape):
    return _rng.integers(end, size=shape).astype(np.int32)


def assert_engine_agrees(run, names):
    """`run` makes one compiled call that has a derivative, and gives a list of results for each name.

    The engine computes all of them from the trace, with no op's results taken from there.
    """
    with gradtape.record(quiet=True):
        expected = [(name, np.asarray(it)) for name, results in zip(names, run(), strict=True) for it in results]
    replay = ask("replay")
    assert (replay["substituted"], replay["skipped"]) == (0, 0), replay["notes"]
    [call] = [op for op in gradtape.open().ops() if op.name in ("jax.jit", "tf.function")]
    wrong = []
    for (name, own), output in zip(expected, call.outputs[: len(expected)], strict=True):
        tolerance = 2e-5 if own.dtype.itemsize > 2 else 2e-2
        found, own = output.values().astype(np.float64), own.astype(np.float64)
        # A framework may take a number below the smallest normal one for 0.
        if found.shape != own.shape or not np.allclose(found, own, tolerance, tolerance, equal_nan=True):
            bad = ~np.isclose(found, own, tolerance, tolerance, equal_nan=True)
            wrong.append(f"{name} at {np.argwhere(bad)[:4].tolist()}: {found[bad][:4]} for {own[bad][:4]}")
    assert not wrong, "\n".join(wrong)
