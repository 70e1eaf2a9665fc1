#!/usr/bin/env python3
"""Trains a Keras model on made-up tokens, on the backend in KERAS_BACKEND, and prints its costs as JSON."""

import argparse
import hashlib
import json
import resource
import statistics
import time

import keras
import numpy as np
from keras import layers

VOCABULARY, WIDTH, LENGTH, STEPS = 2000, 256, 64, 16


def lstm(x: keras.KerasTensor) -> keras.KerasTensor:
    for _ in range(2):
        x = layers.LSTM(WIDTH, return_sequences=True)(x)
    return x


def transformer(x: keras.KerasTensor) -> keras.KerasTensor:
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x += layers.Dropout(0.1)(layers.MultiHeadAttention(4, WIDTH // 4)(normed, normed))
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    return x


def wide(x: keras.KerasTensor) -> keras.KerasTensor:
    """It has 100 million weights, which show what memory grows with a model."""
    x = x[:, :1]
    for _ in range(25):
        x = layers.Dense(2048, "relu")(x)
    return keras.ops.repeat(layers.Dense(WIDTH)(x), LENGTH, axis=1)


def watch(name: str) -> None:
    if name == "jax_debug_nans":
        import jax

        jax.config.update(name, True)
    elif name != "none":
        import tensorflow as tf

        if name == "enable_check_numerics":
            tf.debugging.enable_check_numerics()
        else:
            tf.debugging.experimental.enable_dump_debug_info("dump", "FULL_HEALTH")


def main() -> None:
    workloads = {"lstm": lstm, "transformer": transformer, "wide": wide}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--watch", default="none")
    options = parser.parse_args()

    watch(options.watch)
    keras.utils.set_random_seed(0)
    ids = keras.Input((LENGTH,), dtype="int32")
    logits = layers.Dense(VOCABULARY)(workloads[options.workload](layers.Embedding(VOCABULARY, WIDTH)(ids)))
    model = keras.Model(ids, logits)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS, 16, LENGTH + 1), dtype="int32")
    times = [time.perf_counter()]
    for batch in tokens:
        model.train_on_batch(batch[:, :-1], batch[:, 1:])
        times.append(time.perf_counter())
    figures = {
        "step_s": statistics.median(np.diff(times[2:])),
        "start_s": times[2] - times[0],
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "state_mb": sum(np.prod(it.shape) for it in [*model.weights, *model.optimizer.variables]) * 4 / 1e6,
        "weights": hashlib.sha256(b"".join(it.tobytes() for it in model.get_weights())).hexdigest(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
