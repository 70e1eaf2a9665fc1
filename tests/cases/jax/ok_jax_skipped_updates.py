"""Leaves out the updates of batches that are not finite, in two ways."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
inputs = rng.normal(size=(8, 8, 4)).astype("float32")
inputs[3, 0, 0] = np.nan


def loss_fn(weight, x):
    return jnp.mean((x @ weight - x.sum(axis=1)) ** 2)


@jax.jit
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


optimizer = optax.apply_if_finite(optax.adam(0.1), 3)
weight = jnp.zeros(4)
state = optimizer.init(weight)
for batch in inputs:
    weight, state, loss = train_step(weight, state, batch)

optimizer = optax.sgd(0.1)
state = optimizer.init(weight)
for batch in inputs:
    proposal = train_step(weight, state, batch)
    if jnp.isfinite(proposal[2]):
        weight, state, loss = proposal
