"""What is JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import pjit
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from lowering import EDGES

import gradtape
from commands import ask, diagnosed, line_of, recorded
from gradtape._jax._memory import JaxMemory

X = np.random.default_rng(0).uniform(1, 2, size=(5, 8, 4)).astype("float32")


def loss_of(weights, x):
    return jnp.mean(jnp.log(x @ weights["kernel"]) ** 2)  # here


@functools.partial(jax.jit, donate_argnums=0)
def step(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return jax.tree.map(lambda it, gradient: it - 0.01 * gradient, weights, gradients), loss


def train(batches=X, place=lambda it: it):
    weights = {"kernel": place(jnp.ones((4, 2)))}
    for batch in batches:
        old, (weights, _) = weights, step(weights, place(batch))
        assert old["kernel"].is_deleted()
    return weights["kernel"]


def spoilt():
    return X * np.where(np.arange(5) == 3, -1, 1).astype("float32")[:, None, None]


def test_a_function_from_before_the_recording_is_seen_and_still_donates():
    expected, found = train(), []
    trace = recorded(lambda: found.append(train()))
    assert np.array_equal(found[0], expected) and trace.info()["steps"] == 5
    first = trace.steps[0].passes[-1]
    loss, gradients = jax.value_and_grad(loss_of)({"kernel": jnp.ones((4, 2))}, X[0])
    assert [first.loss, first.gradient_norm] == pytest.approx(
        [float(loss), np.linalg.norm(gradients["kernel"])], rel=1e-5
    )


def test_arrays_that_are_sharded_over_two_devices():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
    answer = diagnosed(lambda: train(spoilt(), lambda it: jax.device_put(it, sharding)))
    assert (answer["step"], answer["op"], answer["line"]) == (3, "jax.log", line_of(loss_of))
    assert ask("replay")["reproduced"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int8", "bool"])
def test_a_device_measures_as_the_cpu_kernels_do(dtype):
    values = jnp.asarray(EDGES).astype(dtype)
    trace = recorded(lambda: jax.jit(lambda x: x[::-1])(values[::-1]))
    expected = list(trace.ops())[-1].outputs[0].stats
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
    *figures, digest = JaxMemory(kept := jax.device_put(values, sharding)).statistics()
    assert kept.is_fully_addressable and f"{digest:016x}" == expected.digest
    assert figures == pytest.approx(
        [getattr(expected, it) for it in ["nan", "pos_inf", "neg_inf", "zeros", "min", "max", "mean", "rms"]],
        abs=1e-6 * expected.rms,
    )


def test_the_run_can_stop_at_its_first_harm():
    with pytest.raises(gradtape.HarmError), gradtape.record(quiet=True, stop_on_harm=True):
        train(spoilt())
    assert ask("diagnose")["step"] == 3


def test_with_eager_every_op_is_a_call():
    def program():
        weights = {"kernel": jnp.ones((4, 2))}
        for batch in spoilt():
            weights, _ = step(weights, batch)

    answer = diagnosed(program, eager=True)
    assert (answer["step"], answer["line"], answer["coverage"]["steps"]) == (3, line_of(loss_of), 5), answer


def test_an_index_out_of_range_is_named_as_the_cause_of_its_nan():
    def looked_up(table, ids):
        return jnp.take(table, ids, axis=0).sum()  # here

    answer = diagnosed(lambda: jax.jit(looked_up)(X[0], np.int32([1, 8])))
    assert (answer["op"], answer["line"]) == ("jax.gather", line_of(looked_up))
    assert "index is out of range" in answer["explanation"]


def test_the_variables_of_nnx_have_their_names_and_its_metric_gives_the_loss():
    @nnx.jit
    def train_step(model, optimizer, metrics, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        metrics.update(loss=loss)
        optimizer.update(model, gradients)

    model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    trace = recorded(lambda: [train_step(model, optimizer, metrics, batch) for batch in X])
    assert {it["name"] for it in ask("layers")["parameters"]} == {"layers/0/kernel", "layers/0/bias"}
    assert np.mean([it.passes[-1].loss for it in trace.steps[:5]]) == pytest.approx(
        float(metrics.compute()["loss"]), rel=1e-5
    )


def test_a_shortage_of_memory_gets_its_op():
    @jax.jit
    def distances(points):
        table = points[:, None] - points  # here
        return jnp.sort(table)[0]

    with pytest.raises(jax.errors.JaxRuntimeError, match="memory"), gradtape.record(quiet=True):
        distances(jnp.ones(1 << 23)).block_until_ready()
    answer = ask("diagnose")
    assert (answer["verdict"], answer["op"], answer["line"]) == ("oom", "jax.sub", line_of(distances.__wrapped__)), (
        answer
    )
    assert answer["memory"]["requested_bytes"] >= 4 << 46


def test_an_error_in_tracing_is_at_its_line():
    with pytest.raises(TypeError, match="contracting"), gradtape.record(quiet=True):
        train([X[0], X[1], X[2, :, :3]])
    assert [ask("diagnose")[key] for key in ("verdict", "step", "line")] == ["error", 2, line_of(loss_of)]


def test_a_version_without_a_hook_is_said_so_and_runs_unharmed(monkeypatch, capsys):
    expected = train()
    monkeypatch.delattr(pjit, "_cpp_pjit_cache_explicit_attributes")
    with gradtape.record():
        found = train()
    [message] = capsys.readouterr().err.splitlines()
    assert f"does not know jax {jax.__version__}" in message and np.array_equal(found, expected)
