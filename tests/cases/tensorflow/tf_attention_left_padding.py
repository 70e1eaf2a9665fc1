"""Trains causal attention on texts that are padded on the left."""
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
texts = rng.integers(1, 20, size=(20, 6))
texts[9, :2] = 0


class Attention(keras.layers.Layer):
    def call(self, x, tokens):
        visible = np.tri(6, dtype=bool) & (tokens > 0)[:, None, :]
        scores = tf.where(visible, tf.matmul(x, x, transpose_b=True), -np.inf)
        return tf.nn.softmax(scores) @ x


tokens = keras.Input((6,), dtype="int32")
hidden = Attention(name="attention")(keras.layers.Embedding(20, 8)(tokens), tokens)
model = keras.Model(tokens, keras.layers.Dense(20)(hidden), name="model")
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(texts, np.roll(texts, -1, 1), batch_size=4, shuffle=False, verbose=0)
