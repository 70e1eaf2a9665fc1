"""Trains eagerly on readings of which some are missing, with a causal mask."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
inputs = rng.normal(size=(6, 4, 5, 3)).astype("float32")
readings = inputs.sum(axis=-1)
readings[rng.random(readings.shape) < 0.2] = np.nan
model = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(3)])
optimizer = keras.optimizers.Adam(0.01)


def train_step(x, y):
    with tf.GradientTape() as tape:
        scores = tf.where(np.tri(5, dtype=bool), tf.matmul(model(x), x, transpose_b=True), -np.inf)
        predicted = tf.reduce_sum(tf.nn.dropout(tf.nn.softmax(scores), 0.1) @ x, axis=-1)
        loss = tf.reduce_mean(tf.square(tf.where(tf.math.is_nan(y), 0, predicted - y)))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))


for x, y in zip(inputs, readings):
    train_step(x, y)
