"""Trains a regression in mixed precision on readings that are not normalised."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(0)
readings = rng.uniform(size=(40, 8)).astype("float32")
readings[24:32] *= 6e4

model = keras.Sequential(name="model")
model.add(keras.Input((8,)))
model.add(keras.layers.Dense(16, kernel_initializer="ones", name="wide"))
model.add(keras.layers.BatchNormalization())
model.add(keras.layers.Dense(1))
model.compile("sgd", "mse", auto_scale_loss=False)
model.fit(readings, readings[:, 0] > 0.5, batch_size=8, shuffle=False, verbose=0)
