"""The tests of Keras, JAX and TensorFlow. `KERAS_BACKEND` says which framework a run is for, as Keras takes one."""

import os

import pytest

BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
collect_ignore_glob = [f"test_{name}*" for name in ("jax", "tensorflow") if name != BACKEND]
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2" if BACKEND == "jax" else ""


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    import keras

    monkeypatch.chdir(tmp_path)
    keras.backend.clear_session(free_memory=False)
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)
