"""Trains embeddings with an epsilon that is too small for float32."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
tokens = rng.integers(30, size=(6, 8))
model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(30, 4)])
optimizer = keras.optimizers.Adam(0.01, epsilon=1e-50)


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.reduce_sum(model(x), axis=-1) - 1))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))


for batch in tokens:
    train_step(batch)
