"""Keras on this run's backend."""

import math
import os
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import gradtape
from commands import ask, command, diagnosed, exported_script, line_of, python, recorded, script
from gradtape._arrays import _step

BACKEND = os.environ["KERAS_BACKEND"]
X = np.random.default_rng(0).uniform(1, 2, size=(24, 3)).astype("float32")


class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(keras.ops.sum(x * x, axis=1, keepdims=True))  # here


def fitted(x=X, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, use_bias=False, name="first"), Root(name="root"), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1, name="last")], name="model")
    model.compile(optimizer, "mse", **options)
    return model, model.fit(x, x[:, 0], batch_size=4, shuffle=False, verbose=0).history["loss"]


def with_row(row, value):
    x = X.copy()
    x[row] = value
    return x


def test_the_same_function_in_two_files_has_two_places():
    def layer_in(file):
        Path(file).write_text("import keras\n\ndef squash(x):\n    return keras.ops.tanh(x)\n")
        return keras.layers.Lambda(runpy.run_path(file)["squash"], output_shape=(1,), name="squash")

    def program():
        for file in ("first.py", "second.py"):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1), layer_in(file)], name="model")
            # TensorFlow's AutoGraph itself takes the two for one.
            model.compile("sgd", "mse", run_eagerly=BACKEND == "tensorflow")
            model.train_on_batch(X, X[:, 0])

    ops = recorded(program).ops()
    assert {Path(op.file).name for op in ops if op.file and "tanh" in op.name.lower()} == {"first.py", "second.py"}


def test_recording_changes_no_bit_and_the_summary_has_each_step():
    found, x = [], np.tile(X, (2, 1))
    trace = recorded(lambda: found.extend(fitted(x)))
    (model, [mean]), (expected, _) = found, fitted(x)
    assert all(map(np.array_equal, model.get_weights(), expected.get_weights()))
    losses = [step.passes[-1].loss for step in trace.steps[:12]]
    assert trace.info()["steps"] == 12 and np.mean(losses) == pytest.approx(mean, rel=1e-5)
    [kernel] = ask("layers", "run.tape", "model/last/kernel")["parameters"]
    assert kernel["weight_rms"][-1] == pytest.approx(math.sqrt(np.mean(expected.get_weights()[1] ** 2)), rel=1e-5)
    assert any(kernel["update_ratio"]) and trace.steps[0].passes[-1].gradient_norm > 0
    layers = ask("layers")
    assert {"first", "root", "last"} <= {it["name"] for it in layers["modules"]}
    assert [(it["name"], it["odd"]) for it in layers["parameters"]] == [
        (f"model/{name}", None) for name in ("first/kernel", "last/kernel", "last/bias")
    ]


def test_the_script_of_a_failure_needs_only_its_framework():
    answer = diagnosed(lambda: fitted(with_row(9, 0)))
    assert (answer["step"], answer["phase"], answer["line"]) == (2, "backward", line_of(Root.call)), answer
    assert "model/first/kernel" in answer["harm"] and answer["module"] == "root"
    assert {"jax": "jnp.", "tensorflow": "tf.", "torch": ".clamp_min"}[BACKEND] in answer["advice"]
    assert exported_script().startswith("AssertionError: ")
    assert ("torch" in Path("repro.py").read_text()) == (BACKEND == "torch")


def test_a_compiled_steps_state_gives_the_gradient_norm_that_its_ops_do(monkeypatch):
    monkeypatch.setattr(_step, "_ROUTINE_BYTES", 0)

    def norms(keep):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((3,), dtype="int32"), keras.layers.Embedding(48, 4), keras.layers.Dense(1)]
        )
        model.compile("adam", "mse", jit_compile=BACKEND != "torch")
        tokens = np.arange(48).reshape(16, 3)
        trace = recorded(lambda: model.fit(tokens, tokens, batch_size=4, shuffle=False, verbose=0), keep=keep)
        return [float(step.passes[-1].gradient_norm) for step in trace.steps[1:4]]

    # A step that is kept is run op by op.
    assert norms([]) == pytest.approx(norms([1, 2, 3]), rel=1e-3)


@pytest.mark.parametrize("options", [{"strides": 2, "padding": "same"}, {"dilation_rate": 2, "groups": 2}])
def test_the_script_of_a_convolution_overflows_too(options):
    def program():
        huge = keras.initializers.Constant(3e37)
        model = keras.Sequential(
            [keras.Input((7, 7, 2)), keras.layers.Conv2D(4, 3, kernel_initializer=huge, **options)]
        )
        model.compile("sgd", "mse")
        x = np.random.default_rng(0).uniform(2, 3, (2, 7, 7, 2)).astype("float32")
        model.fit(x, np.zeros((2, *model.output_shape[1:])), verbose=0)

    answer = diagnosed(program)
    assert "conv" in answer["op"].lower() and answer["mechanism"] == "overflow", answer
    assert exported_script("run.tape", "--values").startswith(f"AssertionError: {answer['op']} gave Inf")


def test_a_nan_in_the_data_is_not_blamed_on_what_a_max_pooling_makes_of_it():
    def program():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Conv2D(8, 3), keras.layers.MaxPooling2D(), keras.layers.Conv2D(8, 3)]
        layers += [keras.layers.MaxPooling2D(), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
        model.compile("sgd", "mse")
        x = np.ones((64, 28, 28, 1), "float32")
        x[:, :12] = np.nan
        model.fit(x, np.zeros(64), batch_size=64, verbose=0)

    assert diagnosed(program)["mechanism"] == "bad_input"
    replay = ask("replay")
    # TensorFlow puts huge numbers in the place of the NaNs, and their sums cannot be judged.
    assert (replay["reproduced"], replay["result"]) == (True, "partial" if BACKEND == "tensorflow" else "close"), replay


def test_neither_an_embedding_nor_a_dropout_mask_is_taken_for_the_batch():
    class Positions(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.dropout = keras.layers.Embedding(8, 3), keras.layers.Dropout(0.1)

        def call(self, x, training=False):
            return x + keras.ops.sqrt(self.dropout(self.table(keras.ops.arange(4)), training=training))

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,), batch_size=4), Positions()])
    model.compile("sgd", "mse")
    answer = diagnosed(lambda: model.fit(X, X, batch_size=4, verbose=0))
    assert "sqrt" in answer["op"].lower() and answer["rows"] is None, answer


@pytest.mark.parametrize("method", ["predict", "evaluate"])
def test_a_nan_outside_training_is_found(method):
    model, _ = fitted()
    x = with_row(5, 1e30)
    answer = diagnosed(lambda: getattr(model, method)(*[x, x[:, 0]][: 1 + (method == "evaluate")], verbose=0))
    assert (answer["verdict"], answer["line"], answer["mechanism"]) == ("nonfinite", line_of(Root.call), "overflow")


def test_a_loss_scaler_that_skips_every_update_has_stalled():
    x = np.concatenate([X, *[with_row(slice(None), 0)] * 2])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3))
    answer = diagnosed(lambda: fitted(x, optimizer))
    assert (answer["verdict"], answer.get("line")) == ("nonfinite", line_of(Root.call)), answer
    assert (answer["coverage"]["steps"], answer["coverage"]["skipped_updates"]) == (6, 12)


def test_a_layer_keeps_its_line_though_another_has_its_name():
    def program():
        large = keras.initializers.Constant(3e38)
        encoder = keras.Sequential([keras.layers.Dense(2, kernel_initializer=large, name="out")], name="a")  # here
        decoder = keras.Sequential([keras.layers.Dense(1, name="out")], name="b")
        model = keras.Sequential([keras.Input((3,)), encoder, decoder])
        _copy = keras.models.clone_model(model)
        model.predict(X, verbose=0)

    answer = diagnosed(program)
    assert (answer["module"], answer["line"]) == ("a.out", line_of(program))


def test_two_runs_are_compared_and_a_step_is_drawn():
    for path, x in [("a.tape", X), ("b.tape", with_row(9, 0))]:
        with gradtape.record(path, quiet=True):
            fitted(x)
    assert ask("diff", "a.tape", "b.tape")["step"] == 2
    assert command("view", "b.tape", "--screenshot", "run.png").returncode == 0


def test_the_command_records_a_program_with_no_other_framework_and_the_package_imports_no_framework():
    code = "import sys, gradtape; print({'torch', 'jax', 'tensorflow', 'keras', 'numpy'} & sys.modules.keys())"
    assert python("-c", code).stdout == "set()\n" and python("-c", "import torch").returncode == (BACKEND != "torch")
    script("""
        import keras, numpy as np
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones", name="only")])
        model.compile("sgd", "mse")
        model.fit(np.float32([[1, 1], [3e38, 3e38]]), np.ones(2), batch_size=1, shuffle=False, verbose=0)
    """)
    done = command("record", "--python", sys.executable, "train.py")
    assert done.returncode == 0 and "at step 1" in done.stderr and "train.py:3" in done.stderr, done.stderr
    assert ask("info")["attempts"] == 1
