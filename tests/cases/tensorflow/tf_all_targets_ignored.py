"""Tags words under XLA. Only some have a label."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
features = rng.normal(size=(6, 16, 5)).astype("float32")
labels = rng.integers(-1, 3, size=(6, 16))
labels[3] = -1
model = keras.Sequential([keras.Input((5,)), keras.layers.Dropout(0.2), keras.layers.Dense(3)])
optimizer = keras.optimizers.AdamW(0.01)


@tf.function(jit_compile=True)
def train_step(x, y):
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(y, 0), model(x, training=True))
        known = tf.cast(y >= 0, tf.float32)
        loss = tf.reduce_sum(losses * known) / tf.reduce_sum(known)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    return loss


for x, y in zip(features, labels):
    train_step(x, y)
