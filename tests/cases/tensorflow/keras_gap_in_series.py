"""Forecasts a series, four steps to a call."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
series = rng.normal(size=(48, 5, 1)).astype("float32")
series[26, 2] = np.nan

model = keras.Sequential([keras.Input((4, 1)), keras.layers.GRU(4), keras.layers.Dense(1)])
model.compile("adam", "mse", steps_per_execution=4)
model.fit(series[:, :-1], series[:, -1], batch_size=4, shuffle=False, verbose=0)
