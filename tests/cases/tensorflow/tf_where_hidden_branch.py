"""Fits a gain in eager code, with a logarithm only where the signal is positive."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
signals = rng.uniform(0.1, 1, size=(5, 8)).astype("float32")
signals[2, 4] = 0
gain = tf.Variable(np.ones(8, "float32"), name="gain")
optimizer = keras.optimizers.SGD(0.01, momentum=0.9)

for signal in signals:
    with tf.GradientTape() as tape:
        level = gain * signal
        logs = tf.math.log(level)
        loss = tf.reduce_mean(tf.square(tf.where(level > 0, logs, 0)))
    optimizer.apply_gradients([(tape.gradient(loss, gain), gain)])
