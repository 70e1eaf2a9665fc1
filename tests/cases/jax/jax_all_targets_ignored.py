"""Tags words, of which only some have a label."""
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
features = rng.normal(size=(6, 16, 5)).astype("float32")
labels = rng.integers(-1, 3, size=(6, 16))
labels[3] = -1


def loss_fn(params, x, y):
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["weight"], jnp.maximum(y, 0))
    known = y >= 0
    return jnp.sum(losses * known) / known.sum()


@jax.jit
def train_step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


params = {"weight": jnp.zeros((5, 3))}
optimizer = optax.adamw(0.01)
state = optimizer.init(params)
for x, y in zip(features, labels):
    params, state, loss = train_step(params, state, x, y)
