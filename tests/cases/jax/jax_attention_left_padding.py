"""Trains causal attention on texts that are padded on the left."""
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
texts = rng.integers(1, 20, size=(5, 4, 6))
texts[2, 1, :2] = 0


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, visible):
        scores = nn.Dense(8)(x) @ nn.Dense(8)(x).swapaxes(1, 2)
        scores = jnp.where(visible, scores, -jnp.inf)
        return jax.nn.softmax(scores) @ x


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        visible = jnp.tri(6, dtype=bool) & (tokens > 0)[:, None, :]
        return nn.Dense(20)(Attention(name="attention")(nn.Embed(20, 8)(tokens), visible))


def loss_fn(params, x):
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x)[:, :-1], x[:, 1:]).mean()


@jax.jit
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


model, optimizer = Model(), optax.adam(0.01)
params = jax.jit(model.init)(jax.random.key(0), texts[0])
state = optimizer.init(params)
for batch in texts:
    params, state, loss = train_step(params, state, batch)
