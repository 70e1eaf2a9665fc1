"""What is TensorFlow's own."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from lowering import EDGES
from tensorflow.python.eager import context
from tensorflow.python.ops import gradients_util

import gradtape
from commands import ask, assert_report_reproduces, diagnosed, line_of, recorded
from gradtape._arrays import _step
from gradtape._tensorflow import _memory, _twin

X = np.random.default_rng(0).uniform(1, 2, size=(6, 8, 4)).astype("float32")


def trainer(loss_of, **options):
    weight = tf.Variable(np.ones((4, 2), "float32"), name="weight")

    @tf.function(**options)
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x @ weight)
        weight.assign_sub(0.01 * (gradient := tape.gradient(loss, weight)))
        return loss, tf.norm(gradient)

    return step, weight


def noisy(y):
    return tf.reduce_mean(tf.square(y + tf.random.normal(y.shape)))


def test_under_xla_each_step_has_its_gradient_norm(monkeypatch):
    monkeypatch.setattr(_step, "_ROUTINE_BYTES", 0)
    (step, _), found = trainer(lambda y: tf.reduce_mean(y * y), jit_compile=True), []
    passes = [it.passes[-1] for it in recorded(lambda: found.extend(map(step, X))).steps[: len(X)]]
    assert np.allclose([[it.loss, it.gradient_norm] for it in passes], found, rtol=1e-4)


def test_stateful_draws_are_the_same_during_a_recording_and_after_it():
    def results(watching):
        tf.random.set_seed(0)
        step, weight = trainer(noisy)
        with watching:
            figures = [[float(it) for it in step(batch)] for batch in X[:3]]
        return figures, [float(step(batch)[0]) for batch in X[3:]], weight.numpy().tolist()

    found = results(gradtape.record(quiet=True))
    assert found == results(contextlib.nullcontext())
    passes = [step.passes[-1] for step in gradtape.open().steps[:3]]
    assert np.allclose([[it.loss, it.gradient_norm] for it in passes], found[0], rtol=1e-5)


@contextlib.contextmanager
def faulty_card(call):
    """That call of a function leaves a NaN in the first variable of this shape, as a bad multiplication would."""
    calls, original = [], context.Context.call_function

    def call_function(self, name, inputs, count):
        results = original(self, name, inputs, count)
        handles = [it for it in inputs if _memory.dtype_of_variable(it) == tf.float32]
        calls.extend(handles[:1])
        if handles and len(calls) == call + 1:
            value = next(
                it
                for handle in handles
                if (it := (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)))[1].shape.rank == 2
            )
            tf.raw_ops.AssignVariableOp(resource=value[0], value=value[1] * np.nan)
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context.Context, "call_function", call_function)
        yield


@pytest.mark.parametrize("steps_in_a_call", [1, 2])
def test_an_lstm_that_fails_at_random_is_put_down_to_the_hardware(steps_in_a_call):
    def program():
        model = keras.Sequential([keras.Input((8, 4)), keras.layers.LSTM(4, dropout=0.1), keras.layers.Dense(1)])
        model.compile("adam", "mse", steps_per_execution=steps_in_a_call)
        model.fit(X, X[:, 0, 0], batch_size=1, verbose=0)
        with faulty_card(call):
            model.fit(X, X[:, 0, 0], batch_size=1, verbose=0)

    call = int(np.random.default_rng(1).integers(3))
    answer = diagnosed(program)
    assert (answer["step"], answer["mechanism"]) == (len(X) + (call + 1) * steps_in_a_call - 1, "intermittent"), answer
    assert "same inputs and random draws" in answer["explanation"] and "hardware" in answer["explanation"]
    assert ask("replay", "--repeat", 2)["verdict"] == "transient"


@pytest.mark.parametrize("jit_compile", [True, False])
def test_without_the_same_draws_such_a_failure_is_undetermined(jit_compile):
    def program():
        step, _ = trainer(noisy, jit_compile=jit_compile)
        with faulty_card(3):
            for batch in X:
                step(batch)

    answer = diagnosed(program)
    assert (answer["step"], answer["mechanism"]) == (3, "undetermined"), answer
    assert ask("replay", "--repeat", 2)["verdict"] == "undetermined"


def test_a_loop_over_a_dataset_is_closed_and_its_nan_is_found(capsys):
    def program():
        step, _ = trainer(lambda y: tf.reduce_mean(tf.sqrt(-y)))

        @tf.function
        def epoch(batches):
            for batch in batches:
                step(batch)

        epoch(tf.data.Dataset.from_tensor_slices(X))

    answer = diagnosed(program)
    assert [answer[key] for key in ("verdict", "mechanism")] == ["nonfinite", "opaque"]
    assert "iter(dataset)" in capsys.readouterr().err


def test_a_long_loop_sets_aside_only_its_first_batches(monkeypatch):
    monkeypatch.setattr(_twin, "_MOST_ELEMENTS_IN_A_LOOP", 3 * X[0].size)
    lengths, drain = [], _twin.Tap.drain
    monkeypatch.setattr(_twin.Tap, "drain", lambda tap: (lengths.append(len(turns := drain(tap))), turns)[1])

    def program():
        step, _ = trainer(lambda y: tf.reduce_mean(y * y))

        @tf.function
        def epoch(batches):
            for _ in tf.range(len(X)):
                step(next(batches))

        epoch(iter(tf.data.Dataset.from_tensor_slices(X)))

    assert diagnosed(program)["coverage"]["steps"] == len(X) and lengths == [3, len(X)]


def test_a_function_that_draws_may_be_differentiated_from_outside():
    def gradient():
        tf.random.set_seed(0)
        table, weight = tf.Variable(X[0]), tf.Variable(X[1].T)
        forward = tf.function(
            lambda ids: tf.nn.dropout(tf.nn.embedding_lookup(table, ids) @ weight, 0.5),
            input_signature=[tf.TensorSpec([None], tf.int32)],
        )
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward([1, 2]))
        return tape.gradient(loss, weight).numpy().tolist()

    with gradtape.record(quiet=True):
        found = gradient()
    assert found == gradient()


def lookup(table, ids):
    return tf.reduce_sum(tf.gather(table, ids * 2))  # here


def diagnosis_of_lookups(run):
    with pytest.raises(tf.errors.InvalidArgumentError), gradtape.record(quiet=True):
        table = tf.Variable(X[0])
        for last in range(1, 6):
            run(table, tf.constant([0] * 9 + [last]))
    answer = ask("diagnose")
    assert (answer["op"], answer["line"]) == ("tf.ResourceGather", line_of(lookup)), answer
    return answer


def test_an_index_out_of_range_in_a_function_gets_its_op_and_its_value():
    answer = diagnosis_of_lookups(tf.function(lookup))
    assert answer["mechanism"] == "index_out_of_range" and "holds 8" in answer["explanation"]
    assert_report_reproduces()


def test_an_error_in_a_function_with_taps_still_has_its_lines():
    @tf.function
    def step(ids):
        return lookup(tf.random.normal([4]), ids)

    with pytest.raises(tf.errors.InvalidArgumentError, match="in lookup"), gradtape.record(quiet=True):
        step(tf.constant([7]))


def test_an_eager_op_that_raises_is_named():
    assert "not in [0, 8)" in diagnosis_of_lookups(lookup)["explanation"]


def test_a_shortage_of_memory_gets_its_op():
    @tf.function
    def distances(points):
        table = points[:, None] - points  # here
        return tf.sort(table)[0]

    with pytest.raises(tf.errors.ResourceExhaustedError), gradtape.record(quiet=True):
        distances(tf.ones(1 << 23))
    answer = ask("diagnose")
    assert (answer["verdict"], answer["op"]) == ("oom", "tf.Sub") and "points[:, None]" in answer["source"], answer
    assert answer["memory"]["requested_bytes"] == 4 << 46


@pytest.mark.parametrize("dtype", [tf.float64, tf.float32, tf.half, tf.int64, tf.bool], ids=lambda it: it.name)
def test_a_device_measures_as_the_cpu_kernels_do(dtype):
    values = tf.cast(np.nan_to_num(EDGES, posinf=9, neginf=-9).clip(-99, 99) if dtype.is_integer else EDGES, dtype)
    expected = list(recorded(lambda: tf.function(lambda x: x[::-1])(values[::-1])).ops())[-1].outputs[0].stats
    *figures, digest = _memory.DeviceMemory(values, holds=True).statistics()
    assert f"{digest:016x}" == expected.digest
    assert figures == pytest.approx(
        [getattr(expected, it) for it in ["nan", "pos_inf", "neg_inf", "zeros", "min", "max", "mean", "rms"]],
        abs=1e-6 * expected.rms,
    )


def test_on_a_device_with_no_room_the_copy_of_the_state_goes_to_the_host(monkeypatch):
    moved, move = [], _memory.DeviceMemory.move_to_host
    monkeypatch.setattr(_memory, "device_name", lambda _: "cuda:0")
    monkeypatch.setattr(_memory, "capacity_of", lambda _: 1000)
    monkeypatch.setattr(_memory, "peak_bytes", lambda _: 990)
    monkeypatch.setattr(_memory.DeviceMemory, "move_to_host", lambda self: moved.append(move(self)))
    step, _ = trainer(lambda y: tf.reduce_mean(tf.math.log(y)))
    answer = diagnosed(lambda: [step(batch * (at != 3)) for at, batch in enumerate(X)])
    assert (answer["step"], answer["op"], len(moved)) == (3, "tf.Log", 6) and ask("replay")["reproduced"]


def test_a_model_that_is_saved_while_it_is_recorded_has_nothing_of_gradtapes():
    module = tf.Module()
    module.step, module.weight = trainer(noisy)
    recorded(lambda: (module.step(X[0]), tf.saved_model.save(module, "saved")))
    assert b"Stage" not in Path("saved/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load("saved")
    assert np.isfinite(loaded.step(tf.constant(X[1]))[0])


def test_a_version_without_a_hook_is_said_so_and_runs_unharmed(monkeypatch, capsys):
    monkeypatch.delattr(gradients_util, "_MaybeCompile")
    with gradtape.record():
        loss, _ = trainer(tf.reduce_sum)[0](X[0])
    [message] = capsys.readouterr().err.splitlines()
    assert f"does not know tensorflow {tf.__version__}" in message and float(loss) == pytest.approx(2 * X[0].sum())
