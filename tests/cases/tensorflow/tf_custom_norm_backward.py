"""Trains through a normalisation with a gradient of its own."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
inputs = rng.normal(size=(5, 8, 4)).astype("float32")
inputs[3, 2] = 0
weight = tf.Variable(np.float32(rng.normal(size=(4, 4))), name="weight")
optimizer = keras.optimizers.Adam(0.01)


@tf.custom_gradient
def normalised(x):
    length = tf.norm(x, axis=-1, keepdims=True)

    def backward(gradient):
        return gradient / length

    return x / (length + 1e-6), backward


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((normalised(x @ weight) - 0.5) ** 2)
    gradients = tape.gradient(loss, [weight])
    optimizer.apply_gradients(zip(gradients, [weight]))


for batch in inputs:
    train_step(batch)
