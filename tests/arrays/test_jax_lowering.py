"""JAX's primitives on the engine, against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering import EDGES, assert_engine_agrees, floats, indices

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor is_finite
    lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
BINARY = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"
IMAGES, LAST = floats(2, 7, 6, 4), ("NHWC", "HWIO", "NHWC")


def convolution(*args, **kwargs):
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, *args, dimension_numbers=LAST, **kwargs)


def pooled(start, reduce, padding):
    return lambda x: lax.reduce_window(x, start, reduce, (1, 3, 2, 1), (1, 2, 2, 1), padding)


AT_EDGES = {
    **{name: (getattr(lax, name), EDGES) for name in UNARY.split()},
    **{name: (getattr(lax, name), *np.meshgrid(EDGES, EDGES)) for name in BINARY.split()},
    "round to even": (jnp.round, EDGES),
    "round beside a half": (lambda x: lax.round(x) % 2, np.float32([0.49999997, 0.5, -1.5, 2**23 + 1])),
    "powers": (lambda x: [x**2, x**3, x**-1], EDGES),
    "clamp": (lambda x: lax.clamp(-1.0, x, 2.0), EDGES),
    "casts": (lambda x: [x.astype(it) for it in (jnp.float16, jnp.bfloat16, bool)], EDGES),
    "reductions": (
        lambda x: [it(x, 1) for it in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.argmax)],
        EDGES.reshape(7, 2),
    ),
    "integers": (
        lambda a, b: [a // b, a % b, a * b, a.sum(), (a > 0) & (b > 0), ~(a > b)],
        indices(9, 8) - 4,
        np.int32([-3, 2] * 4),
    ),
    "lookup past the end": (lambda x, at: jnp.take(x, at, axis=0), floats(4, 3), np.int32([1, 7])),
}
WITH_DERIVATIVES = {
    "products": (
        lambda a, b: [a[0] @ b[0], a @ b, a[0, 0] @ b[0], jnp.einsum("bij,bjk->kbi", a, b)],
        floats(2, 3, 4),
        floats(2, 4, 5),
    ),
    "narrow product": (
        lambda a: jnp.matmul(a.astype(jnp.bfloat16), a.T.astype(jnp.bfloat16), preferred_element_type="f"),
        floats(3, 4),
    ),
    "moves": (
        lambda x: [x.T.reshape(-1), x[::-1, 1::2], jnp.tile(x, (2, 1)), jnp.stack([x, x], 1), *jnp.split(x, [1])],
        floats(4, 6),
    ),
    "pads": (
        lambda x: [jnp.pad(x, 1), lax.pad(x, x[0, 0], [(1, -1, 2), (0, 1, 0)]), jnp.concatenate([x, -x])],
        floats(4, 6),
    ),
    "slices": (
        lambda x, at: [lax.dynamic_slice(x, at, (2, 3)), lax.dynamic_update_slice(x, -x[:2, :2], at)],
        floats(4, 6),
        np.int32([3, 1]),
    ),
    "lookups": (
        lambda x, at: [x[at], x[:, at[0]], x[at, at], jnp.take_along_axis(x, at, 1)],
        floats(4, 6),
        indices(4, 4, 2),
    ),
    "scatters": (lambda x, at: [x.at[at].add(x[:3]), x.at[:, at].set(-x[:, :3])], floats(4, 6), np.int32([2, 0, 9])),
    "scans": (
        lambda x: [jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True), lax.cumprod(lax.stop_gradient(x), 1)],
        floats(4, 6),
    ),
    "activations": (
        lambda x: [it(x) for it in (jax.nn.softmax, jax.nn.log_softmax, jax.nn.gelu, jax.nn.softplus)],
        floats(4, 6),
    ),
    "norm": (lambda x: jax.nn.standardize(x, (0, 1)), IMAGES),
    "convolution": (convolution((2, 1), "SAME"), IMAGES, floats(3, 2, 4, 3)),
    "dilated convolution": (convolution((1, 1), [(2, 0), (-1, 1)], (2, 1), (1, 2)), IMAGES, floats(3, 2, 4, 3)),
    "grouped convolution": (convolution((1, 1), "VALID", feature_group_count=2), IMAGES, floats(3, 2, 2, 6)),
    "convolution along one axis": (
        lambda x, kernel: lax.conv(x, kernel, (2,), "SAME"),
        floats(2, 3, 8),
        floats(4, 3, 3),
    ),
    "largest of windows": (pooled(-np.inf, lax.max, "SAME"), IMAGES),
    "least of windows": (pooled(np.inf, lax.min, "VALID"), IMAGES),
    "sums of windows": (pooled(0.0, lax.add, "SAME"), IMAGES),
    "switch": (lambda x, at: lax.switch(at, [jnp.sin, jnp.cos, jnp.tanh], x), floats(3), np.int32(1)),
    "reversed scan": (lambda x: lax.scan(lambda it, row: (it * row, it + row), x[0], x, reverse=True), floats(4, 3)),
}


def with_derivative(function, first, *rest):
    results, pull_back = jax.vjp(lambda first: jax.tree.leaves(function(first, *rest)), first)
    return results + list(pull_back([jnp.sin(jnp.arange(it.size, dtype=it.dtype)).reshape(it.shape) for it in results]))


@pytest.mark.parametrize("samples", [AT_EDGES, WITH_DERIVATIVES], ids=["at edges", "with derivatives"])
def test_the_engine_gives_what_jax_does(samples):
    def results_of(function, *inputs):
        return jax.tree.leaves(function(*inputs)) if samples is AT_EDGES else with_derivative(function, *inputs)

    @jax.jit
    def run(all_inputs):
        results = [
            results_of(function, *inputs) for (function, *_), inputs in zip(samples.values(), all_inputs, strict=True)
        ]
        return results, jax.grad(jnp.sin)(all_inputs[0][0].ravel()[0])

    assert_engine_agrees(lambda: run([inputs for _, *inputs in samples.values()])[0], samples)


def test_a_window_with_nans_passes_its_gradient_where_jax_does():
    pools = {"largest": pooled(-np.inf, lax.max, "SAME"), "least": pooled(np.inf, lax.min, "VALID")}
    run = jax.jit(lambda x: [with_derivative(pool, x)[1:] for pool in pools.values()])
    assert_engine_agrees(lambda: run(np.where(IMAGES > 0.5, np.nan, IMAGES)), pools)
