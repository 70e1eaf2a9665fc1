"""Trains a small image classifier with batch norm and dropout."""
import flax.linen as nn
import jax
import numpy as np
import optax

rng = np.random.default_rng(0)
images = rng.normal(size=(4, 4, 8, 8, 1)).astype("float32")
labels = rng.integers(3, size=(4, 4))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME").reshape(len(x), -1)
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x))


@jax.jit
def train_step(params, stats, state, key, x, y):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": stats}
        logits, new = net.apply(variables, x, True, rngs={"dropout": key}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new["batch_stats"]

    (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), stats, state, loss


net, optimizer, key = Net(), optax.adam(0.01), jax.random.key(0)
variables = jax.jit(net.init, static_argnums=2)(key, images[0], False)
params, stats = variables["params"], variables["batch_stats"]
state, predict = optimizer.init(params), jax.jit(net.apply, static_argnums=2)
for step, (x, y) in enumerate(zip(images, labels)):
    params, stats, state, loss = train_step(params, stats, state, jax.random.fold_in(key, step), x, y)
    accuracy = (predict({"params": params, "batch_stats": stats}, x, False).argmax(1) == y).mean()
