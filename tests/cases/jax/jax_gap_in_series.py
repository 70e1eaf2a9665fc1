"""Forecasts a series with no jit at all."""
import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
series = rng.normal(size=(5, 8, 4)).astype("float32")
series[2, 3, 1] = np.nan


def loss_fn(weight, window):
    return jnp.mean((jnp.tanh(window[:, :-1] @ weight) - window[:, -1]) ** 2)


weight = jnp.ones(3)
for window in series:
    weight = weight - 0.1 * jax.grad(loss_fn)(weight, window)
