"""What is JAX's own."""

import functools
import gc
import os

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
from gradtape._arrays import _step
from gradtape._jax._calls import Call
from gradtape._jax._memory import JaxMemory
from gradtape._jax._spares import Spares
from guide import GUIDE, assert_is_true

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


@pytest.mark.parametrize(
    ("optimizer", "is_shown"),
    [
        (optax.adamw(optax.cosine_decay_schedule(0.1, 9)), True),
        (optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9)), True),
        (optax.sgd(0.1), True),
        (optax.sgd(1e-9), False),
        (optax.chain(optax.clip_by_global_norm(0.01), optax.adam(0.1)), False),
    ],
    ids=["adamw", "momentum", "sgd", "rounded away", "clipped"],
)
def test_the_optimizers_state_gives_the_gradient_norm_or_none(monkeypatch, optimizer, is_shown):
    monkeypatch.setattr(_step, "_ROUTINE_BYTES", 0)
    gradient, norms = jax.grad(lambda weights, x: loss_of(weights, x) * weights["gain"]), []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights, state, x):
        gradients = gradient(weights, x)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, optax.tree.norm(gradients)

    def program():
        weights = {"kernel": jnp.ones((4, 2)), "gain": jnp.ones(())}
        state = optimizer.init(weights)
        for batch in X:
            weights, state, norm = update(weights, state, batch)
            norms.append(float(norm))

    found = [step.passes[-1].gradient_norm for step in recorded(program).steps[1:5]]
    assert found == (pytest.approx(norms[1:], rel=1e-3) if is_shown else [None] * 4)


@pytest.mark.parametrize("budget", [100, 250], ids=["for its inputs", "for its results"])
def test_a_step_that_is_too_large_is_run_again_only_if_it_fails(monkeypatch, budget):
    monkeypatch.setattr(_step, "_ROUTINE_BYTES", budget)
    trace = recorded(lambda: train(spoilt()))
    first, failing = (sum(op.run_again for op in trace.steps[at].ops()) for at in (0, 3))
    assert first < failing / 2 and (first > 0) == (budget > 100)
    assert (trace.diagnose()["op"], ask("replay")["reproduced"]) == ("jax.log", True)


def test_the_guides_page_shows_what_its_command_prints():
    assert_is_true(GUIDE / "keras.md")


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


def test_a_loss_that_is_computed_again_for_the_metrics_is_known_by_its_name():
    @jax.jit
    def step(weights, x):
        kernel = weights["kernel"] - 0.01 * jax.grad(loss_of)(weights, x)["kernel"]
        return {"kernel": kernel}, {"accuracy": x.mean(), "loss": loss_of(weights, x)}

    def program():
        weights = {"kernel": jnp.ones((4, 2))}
        for x in X:
            weights, metrics = step(weights, x)
            losses.append(float(metrics["loss"]))

    losses = []
    assert [it.passes[-1].loss for it in recorded(program).steps[:5]] == pytest.approx(losses)


def test_a_loss_that_is_nan_in_every_step_is_one_failure():
    def loss(kernel, x):
        return jnp.mean((x @ kernel) ** 2) + jnp.log(-x[0, 0])  # here

    @jax.jit
    def step(kernel, x):
        value, gradient = jax.value_and_grad(loss)(kernel, x)
        return kernel - 0.01 * gradient, value

    def program():
        kernel = jnp.ones((4, 2))
        for x in X:
            kernel, _ = step(kernel, x)

    assert [it["line"] for it in diagnosed(program)["failures"]] == [line_of(loss)]


def test_a_callback_may_use_jax():
    def doubled(x):
        return np.asarray(jnp.asarray(x) * 2)

    @jax.jit
    def slow(x):
        y = jax.lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ x), x)
        return jnp.log(jax.pure_callback(doubled, y, y) - 3).sum()

    assert diagnosed(lambda: slow(jnp.ones((300, 300))))["op"] == "jax.log"


def test_ctrl_c_during_a_call_leaves_the_program_its_weights(monkeypatch):
    def interrupted(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    weights, steps = {"kernel": jnp.ones((4, 2))}, 0
    with pytest.raises(KeyboardInterrupt), gradtape.record(os.path.abspath("run.tape"), quiet=True):
        monkeypatch.setattr(jax, "block_until_ready", interrupted)
        for batch in X:
            (weights, _), steps = step(weights, batch), steps + 1
    assert steps == 1 and np.array_equal(weights["kernel"], train(X[:1]))


def test_what_cannot_be_seen_is_said(capsys):
    mesh = Mesh(np.array(jax.devices()), "rows")
    whole, rows = PartitionSpec(), PartitionSpec("rows")
    each = jax.jit(jax.shard_map(step.__wrapped__, mesh=mesh, in_specs=(whole, rows), out_specs=whole, check_vma=False))

    def program():
        weights = {"kernel": jnp.ones((4, 2))}
        jax.jit(loss_of).lower(weights, X[0]).compile()(weights, X[0])
        for batch in spoilt():
            weights, _ = each(weights, batch)

    answer = diagnosed(program)
    assert [answer[key] for key in ("verdict", "step", "mechanism")] == ["nonfinite", 3, "opaque"]
    said = capsys.readouterr().err
    assert "ahead of time" in said and "shard_map" in said


def test_evaluating_other_weights_after_training_keeps_no_copy_for_each_batch():
    evaluate = jax.jit(lambda weights, x: (jax.tree.map(jnp.abs, weights), loss_of(weights, x)), donate_argnums=0)
    with gradtape.record(quiet=True):
        train()
        weights = {"kernel": jnp.ones((4, 2))}
        for batch in [*X] * 10:
            weights, _ = evaluate(weights, batch)
        assert sum(isinstance(it, Call) for it in gc.get_objects() if type(it).__name__ == "Call") < 10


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
    answer = ask("diagnose")
    assert [answer[key] for key in ("verdict", "step", "line")] == ["error", 2, line_of(loss_of)]


def test_a_version_without_a_hook_is_said_so_and_runs_unharmed(monkeypatch, capsys):
    expected = train()
    monkeypatch.delattr(pjit, "_cpp_pjit_cache_explicit_attributes")
    with gradtape.record():
        found = train()
    [message] = capsys.readouterr().err.splitlines()
    assert f"does not know jax {jax.__version__}" in message and np.array_equal(found, expected)


def test_a_copy_of_donated_state_lends_its_memory_only_once_every_view_of_it_is_gone():
    spares = Spares()
    copy = spares.copy_of(jnp.ones((4, 8), jnp.bfloat16))
    row, address = copy[1], copy.ctypes.data
    del copy
    other = spares.copy_of(jnp.zeros((4, 8), jnp.bfloat16))
    assert row.all() and not other.any()
    del row
    assert spares.copy_of(jnp.zeros(16, jnp.float32)).ctypes.data == address
    assert [spares.copy_of(it).tolist() for it in (jnp.zeros((0, 3)), jnp.bool_(True))] == [[], True]
