"""Goes NaN on any backend of Keras, since one row is all zeros."""

import keras
import numpy as np


class UnitLength(keras.layers.Layer):
    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x / keras.ops.sqrt(keras.ops.sum(x * x, axis=1, keepdims=True))


keras.utils.set_random_seed(0)
x = np.random.normal(size=(96, 8)).astype("float32")
x[50] = 0
model = keras.Sequential([keras.layers.Dense(4, use_bias=False), UnitLength(), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, x[:, 0], batch_size=16, shuffle=False, verbose=0)
