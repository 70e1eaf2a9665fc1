"""Fits the target of a root finder, which runs until it has converged."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

levels = np.float32([[1.5, 2.0], [1.0, 0.5], [2.0, 1.0], [0.5, -3.0], [1.0, 1.0]])


def root(level):
    """Of log(x) = level, by Newton's method."""

    def improved(x):
        return x - (jnp.log(x) - level) * x

    return jax.lax.while_loop(lambda x: ~(jnp.abs(x - jnp.exp(level)) < 1e-3) & ~jnp.isnan(x), improved, 1.0)


def loss_fn(scale, x):
    target = jax.lax.cond(x.size > 0, lambda: jax.vmap(root)(x), lambda: x)
    return jnp.mean((scale * x - target) ** 2)


@jax.jit
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


scale = jnp.ones(2)
optimizer = optax.sgd(0.01)
state = optimizer.init(scale)
for batch in levels:
    scale, state, loss = train_step(scale, state, batch)
