"""An exported script spells each of the engine's ops for JAX and for TensorFlow. The two must agree, and with NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from lowering import floats

from commands import TESTS
from gradtape._arrays._parts import PARTS

FOLDER = TESTS.parent / "debugger/src/export/python"
ROWS = {name: both for name, *both in (row.split(" | ") for row in (FOLDER / "spellings.txt").read_text().splitlines())}
HELPERS = {"jax": jax, "jnp": jnp, "np": np, "tf": tf}
exec("\n".join(re.findall(r'"(def [^"]*)"', (FOLDER / "dialect.rs").read_text())), HELPERS)
BY_NAME = {part.lowered.split(".")[1].lstrip("_"): part for name, part in PARTS.items() if name != "trunc_div"}

X, Y = 2 * floats(3, 4), floats(3, 4)
USUAL = {"self": X, "other": Y, "exponent": Y, "grad_output": X, "output": Y, "condition": X > 0, "tensors": [X, Y]}
USUAL |= {
    "dim": 1,
    "dims": [1],
    "keepdim": True,
    "dtype": np.float32,
    "index": np.int32([2, 0]),
    "half_to_float": False,
}
USUAL |= {"alpha": 0.5, "scale": 2.0, "negative_slope": 0.1, "min_val": 0.0, "max_val": 1.0, "mat2": Y.T}
OWN = {
    **{name: {"dim": [1]} for name in ("amax", "amin", "mean", "sum")},
    **{name: {"self": X > 0, "dim": [1]} for name in ("all", "any")},
    **{name: {"self": X > 0, "other": Y > 0} for name in ROWS if name.startswith("logical")},
    "bmm": {"self": X[None], "mat2": Y.T[None]},
    "constant_pad_nd": {"self": X[None], "pad": [2, -1, -1, 0], "value": 7.0},
    "convolution": {
        "input": floats(2, 4, 9, 8),
        "weight": floats(6, 2, 3, 2),
        **{"stride": [2, 1], "padding": [1, 0], "dilation": [2, 3], "groups": 2},
    },
    "full": {"size": [2], "fill_value": 3.0},
    "gather": {"index": np.int64([[3], [0], [3]])},
    "index_add": {"index": np.int64([2, 0, 2]), "source": Y[:, :3]},
    "put": {"index": np.int64([[11, 0], [5, 11]]), "source": Y[:2, :2], "accumulate": True},
    "nan_to_num": {"self": np.float32([np.nan, -np.inf, 1]), "nan": -9.0, "posinf": np.inf, "neginf": -np.inf},
}


def evaluated(spelling, arguments, as_array):
    def own(value):
        if isinstance(value, list):
            return [own(it) for it in value]
        return as_array(value) if isinstance(value, np.ndarray) else value

    text = spelling.format_map({name: f"given[{name!r}]" for name in arguments})
    return np.asarray(eval(text, HELPERS | {"given": {name: own(value) for name, value in arguments.items()}}))


@pytest.mark.parametrize("name", ROWS)
def test_both_frameworks_give_the_same(name):
    arguments, part = USUAL | OWN.get(name, {}), BY_NAME[name]
    of_jax, of_tensorflow = map(evaluated, ROWS[name], [arguments] * 2, [jnp.asarray, tf.constant])
    np.testing.assert_allclose(of_tensorflow, of_jax, rtol=1e-4, atol=1e-5)
    if part.compute is not None:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(of_jax, part.compute(*map(arguments.get, part.parameters)), rtol=1e-4, atol=1e-5)


def test_every_op_has_a_spelling():
    assert BY_NAME.keys() == ROWS.keys()
