"""Trains a feed-forward block in half precision, with Flax NNX."""
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
inputs = rng.normal(size=(5, 8, 4)).astype("float32")
inputs[3] *= 900


class Block(nnx.Module):
    def __init__(self, rngs):
        self.gate = nnx.Linear(4, 16, dtype=jnp.float16, rngs=rngs)
        self.up = nnx.Linear(4, 16, dtype=jnp.float16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        hidden = nnx.relu(self.gate(x)) * self.up(x)
        return self.dropout(hidden).astype(jnp.float32).mean(axis=-1)


@nnx.jit
def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
    optimizer.update(model, grads)
    return loss


model = Block(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
for batch in inputs:
    train_step(model, optimizer, batch)
