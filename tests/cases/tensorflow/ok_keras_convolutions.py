"""Trains, validates and applies a small image classifier."""
import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
images = rng.normal(size=(16, 8, 8, 1)).astype("float32")
labels = rng.integers(3, size=16)

layers = [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.BatchNormalization(), keras.layers.ReLU()]
layers += [keras.layers.MaxPool2D(), keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(images, labels, batch_size=4, epochs=2, validation_split=0.25, verbose=0)
model.evaluate(images, labels, verbose=0)
model.predict(images, verbose=0)
