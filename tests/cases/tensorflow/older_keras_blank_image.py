"""Classifies images with tf_keras, each scaled by its own brightest pixel."""
import numpy as np
import tensorflow as tf
import tf_keras as keras

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
images = rng.uniform(size=(20, 6, 6, 1)).astype("float32")
images[13] = 0


def scaled(x):
    return x / tf.reduce_max(x, axis=[1, 2, 3], keepdims=True)


layers = [keras.layers.Lambda(scaled, name="scaling"), keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization()]
layers += [keras.layers.AveragePooling2D(), keras.layers.Dropout(0.1), keras.layers.Flatten()]
model = keras.Sequential([*layers, keras.layers.Dense(3, "softmax")])
model.compile(keras.optimizers.legacy.Adam(), "sparse_categorical_crossentropy")
model.fit(images, rng.integers(3, size=20), batch_size=4, shuffle=False, verbose=0)
