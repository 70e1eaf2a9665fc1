"""Trains through a normalisation with a derivative of its own."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
inputs = rng.normal(size=(5, 8, 4)).astype("float32")
inputs[3, 2] = 0


@jax.custom_vjp
def normalised(x):
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


def forward(x):
    return normalised(x), x


def backward(x, gradient):
    length = jnp.linalg.norm(x, axis=-1, keepdims=True)
    return (gradient / length,)


normalised.defvjp(forward, backward)


def loss_fn(weight, x):
    return jnp.mean((normalised(x @ weight) - 0.5) ** 2)


@jax.jit
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


weight = jnp.float32(rng.normal(size=(4, 4)))
optimizer = optax.adam(0.01)
state = optimizer.init(weight)
for batch in inputs:
    weight, state, loss = train_step(weight, state, batch)
