"""Lays a graph out, so that each edge has a length of 1."""
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
edges = np.stack([rng.integers(10, size=(6, 8)), rng.integers(10, 20, size=(6, 8))], axis=-1)
edges[4, 5] = 7


@jax.checkpoint
def strain(points, edge):
    length = jnp.linalg.norm(points[edge[0]] - points[edge[1]])
    return (length - 1) ** 2


def loss_fn(points, x):
    return jax.vmap(strain, (None, 0))(points, x).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


points = jnp.float32(rng.normal(size=(20, 2)))
optimizer = optax.sgd(0.1, momentum=0.9)
state = optimizer.init(points)
for batch in edges:
    points, state, loss = train_step(points, state, batch)
