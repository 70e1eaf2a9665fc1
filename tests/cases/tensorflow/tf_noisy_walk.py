"""Fits the drift of a price that takes random steps."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
volatility = np.float32([0.01, 0.01, 0.02, 3.0, 0.01])
drift = tf.Variable(np.zeros(16, "float32"), name="drift")
optimizer = keras.optimizers.SGD(0.01)


@tf.function
def train_step(noise):
    with tf.GradientTape() as tape:
        price, loss = tf.ones(16), 0.0
        for _ in tf.range(6):
            price = price + drift + noise * tf.random.normal([16])
            loss += tf.reduce_mean(tf.square(tf.math.log(price)))
    gradients = tape.gradient(loss, [drift])
    optimizer.apply_gradients(zip(gradients, [drift]))


for noise in volatility:
    train_step(tf.constant(noise))
