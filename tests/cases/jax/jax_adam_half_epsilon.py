"""Trains embeddings in half precision."""
import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
tokens = rng.integers(30, size=(6, 8))


def loss_fn(table, x):
    return jnp.mean((table[x].sum(axis=-1) - 1) ** 2)


@jax.jit
def train_step(table, mean, square, x):
    loss, gradient = jax.value_and_grad(loss_fn)(table, x)
    mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
    return table - 0.01 * mean / (jnp.sqrt(square) + 1e-8), mean, square, loss


table = jnp.float16(rng.normal(size=(30, 4)))
mean, square = jnp.zeros_like(table), jnp.zeros_like(table)
for batch in tokens:
    table, mean, square, loss = train_step(table, mean, square, batch)
