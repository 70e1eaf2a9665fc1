"""Fits a line, with the gradient and the update compiled apart."""
import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(32, 3)).astype("float32") * 100
y = x.sum(axis=1)


def loss_fn(params):
    return jnp.mean((x @ params["weight"] + params["bias"] - y) ** 2)


gradient = jax.jit(jax.value_and_grad(loss_fn))
update = jax.jit(lambda params, grads: jax.tree.map(lambda it, slope: it - 0.5 * slope, params, grads))
params = {"weight": jnp.zeros(3), "bias": jnp.zeros(())}
for step in range(12):
    loss, grads = gradient(params)
    params = update(params, grads)
