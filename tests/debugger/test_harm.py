"""What counts as harm, what does not, and what the user can say about it."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradtape
from commands import ask, diagnosed, failure_of, line_of, recorded
from support import assert_replays, small_model, train

HERE = Path(__file__).name


def train_scaled(loss_of, *, iterations, scale=2.0**10, fused=False):
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for iteration in range(iterations):
        with torch.autocast("cpu", dtype=torch.float16):
            output = model(torch.randn(6, 4))
        optimizer.zero_grad()
        scaler.scale(loss_of(output.float(), iteration)).backward()
        scaler.unscale_(optimizer)
        # Trainers log the norm even when it is not finite.
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fused", [False, True])
def test_skips_that_a_lower_scale_cures_are_routine_and_are_not_steps(fused):
    answer = diagnosed(
        lambda: train_scaled(lambda y, _: (y + 3).square().mean(), iterations=20, scale=2.0**24, fused=fused)
    )
    assert answer["verdict"] == "healthy"
    assert answer["coverage"]["skipped_updates"] > 5
    assert answer["coverage"]["steps"] + answer["coverage"]["skipped_updates"] == 20


def test_a_run_may_end_on_a_routine_skip():
    answer = diagnosed(lambda: train_scaled(lambda y, i: y.mean() * (1e4 if i >= 4 else 1), iterations=6))
    assert (answer["verdict"], answer["coverage"]["skipped_updates"]) == ("healthy", 2)


@pytest.mark.parametrize(("iterations", "fused"), [(6, False), (12, True), (60, False)])
def test_a_scaler_that_skips_for_ever_is_harm_and_its_op_is_named(iterations, fused):
    def loss(y, iteration):
        return (y * 0 + (iteration < 3)).sqrt().mean() + y.square().mean()  # here

    answer = diagnosed(lambda: train_scaled(loss, iterations=iterations, fused=fused))
    assert (answer["verdict"], answer["step"], answer["phase"]) == ("nonfinite", 3, "backward")
    assert (answer["op"], answer["line"]) == ("aten.div.Tensor", line_of(loss))
    assert "stopped learning" in answer["harm"]
    assert_replays()


@pytest.mark.parametrize(("factor", "verdict"), [(1e3, "healthy"), (1e20, "nonfinite")])
def test_a_run_may_end_while_its_scaler_warms_up_if_a_lower_scale_would_do(factor, verdict):
    answer = diagnosed(lambda: train_scaled(lambda y, _: y.mean() * factor, iterations=8, scale=2.0**20))
    assert (answer["verdict"], answer["coverage"]["steps"]) == (verdict, 0)
    assert verdict == "nonfinite" or "the scaler skipped 8 updates" in answer["harmless"][0]["text"]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [0, 4, 9])
def test_a_loss_whose_update_the_scaler_skips_is_healthy(bad, fused):
    def loss(y, iteration):
        return y.square().mean() / (iteration != bad)  # here

    answer = diagnosed(lambda: train_scaled(loss, iterations=10, fused=fused), stop_on_harm=True)
    assert (answer["verdict"], answer["harmless"][0]["line"]) == ("healthy", line_of(loss))


def test_an_overflow_that_no_scale_cures_is_harm():
    answer = diagnosed(lambda: train_scaled(lambda y, i: y.mean() * (1e20 if i >= 3 else 1), iterations=11))
    assert (answer["verdict"], answer["step"], answer["op"]) == ("nonfinite", 3, "aten._to_copy.default")
    assert_replays()


def test_a_program_that_skips_a_bad_gradient_itself_is_healthy():
    def program():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(6):
            optimizer.zero_grad()
            (model(torch.randn(6, 4)) * 0 + (step != 2)).sqrt().mean().backward()
            if math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()):
                optimizer.step()

    answer = diagnosed(program)
    assert (answer["verdict"], answer["coverage"]["steps"]) == ("healthy", 5)


def test_a_parameter_that_is_infinite_on_purpose_is_no_harm():
    def program():
        model = nn.Linear(4, 3)
        with torch.no_grad():
            model.bias[0] = -math.inf
        train(
            lambda model, x, _: F.cross_entropy(model(x), torch.ones(6).long()), model=model, optimizer=torch.optim.Adam
        )
        torch.tensor(math.inf).item()

    assert diagnosed(program)["verdict"] == "healthy"


def test_a_bad_gradient_with_no_optimizer_at_all_is_harm():
    def program():
        x = torch.zeros(3, requires_grad=True)
        x.sqrt().sum().backward()  # here

    answer = diagnosed(program)
    assert (answer["verdict"], answer["step"], answer["line"]) == ("nonfinite", 0, line_of(program))
    assert_replays()


def test_an_optimizer_state_that_overflows_is_harm_though_the_weights_stay_finite():
    answer = diagnosed(
        lambda: train(lambda model, x, step: model(x).mean() * (1e30 if step == 2 else 1), optimizer=torch.optim.Adam)
    )
    assert (answer["step"], answer["phase"], answer["op"]) == (2, "optimizer", "aten.addcmul_.default")
    assert "exp_avg_sq" in answer["harm"]


def test_a_printed_model_output_is_a_result_and_a_printed_table_of_metrics_is_not():
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x).sqrt()

    assert diagnosed(lambda: repr(Root(8, 8)(torch.randn(8))))["op"] == "aten.sqrt.default"
    assert diagnosed(lambda: repr(torch.zeros(3) / torch.arange(3)))["verdict"] == "healthy"


def test_harm_to_the_training_is_shown_before_an_earlier_bad_metric():
    def loss(model, x, step):
        if step == 1:
            F.mse_loss(x[:0], x[:0]).item()
        return (model(x) + (9 if step != 3 else -9)).log().mean()

    trace = recorded(lambda: train(loss))
    assert [(failure["step"], failure["shown"]) for failure in trace.diagnose()["failures"]] == [(1, False), (3, True)]
    assert trace.diagnose(failure=1)["op"] == "aten.mse_loss.default"
    with pytest.raises(gradtape.TraceError, match="no failure 3"):
        trace.diagnose(failure=3)


def test_a_statistic_that_is_logged_on_the_side_is_no_harm_and_stops_nothing():
    def loss(model, x, _):
        (x[0, 0] / 0).item()
        return model(x).mean()

    answer = diagnosed(lambda: train(loss), stop_on_harm=True)
    assert (answer["verdict"], answer["harmless"][0]["op"]) == ("healthy", "aten.div.Tensor")


def test_a_choice_among_nothing_but_nan_is_a_result():
    assert diagnosed(lambda: small_model()(-torch.ones(6, 4).sqrt().neg().log()).argmax(0))["op"] == "aten.log.default"


@pytest.mark.parametrize(("bad_steps", "verdict"), [([2], "healthy"), ([5], "nonfinite"), ([3, 4, 5], "nonfinite")])
def test_a_program_that_checks_its_loss_has_failed_if_it_never_trains_again(bad_steps, verdict):
    def program():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(6):
            loss = (model(torch.randn(6, 4)) + (-9 if step in bad_steps else 9)).log().mean()
            if torch.isfinite(loss):
                loss.backward()
                optimizer.step()

    answer = diagnosed(program)
    assert answer["verdict"] == verdict
    if verdict == "nonfinite":
        assert (answer["step"], answer["op"]) == (bad_steps[0], "aten.log.default")
        assert_replays()


def test_a_model_that_fills_its_own_gaps_at_every_layer_is_healthy():
    class Filling(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            for _ in range(40):
                ratio = x * 0 / 0
                y = y + torch.where(ratio.isnan(), 0, ratio)
            return y

    trace = recorded(lambda: train(model=Filling(4, 4)), stop_on_harm=True)
    assert (trace.diagnose()["verdict"], trace.info()["replayable_steps"]) == ("healthy", [0, 4])


def test_one_of_two_optimizers_can_stall_while_the_other_goes_on():
    def program():
        models = small_model(), small_model()
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
        scaler = torch.amp.GradScaler("cpu")
        for step in range(9):
            for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
                optimizer.zero_grad()
                scaler.scale((model(torch.randn(6, 4)) * 0 + (step < 3 or not index)).sqrt().mean()).backward()
                scaler.step(optimizer)
            scaler.update()

    answer = diagnosed(program)
    assert (answer["op"], answer["derivative_of"]) == ("aten.div.Tensor", "sqrt")
    assert "stopped learning" in answer["harm"]


def test_a_buffer_or_parameter_that_is_replaced_by_a_bad_one_is_harm():
    def replace_buffer():
        model = train(model=nn.BatchNorm1d(4))
        model.running_var = model.running_var / 0

    def replace_parameter():
        model = train(model=nn.Linear(4, 2))
        model.bias.data = model.bias.data / torch.tensor([1, 0])
        model(torch.ones(4))[0].item()

    assert "buffer BatchNorm1d.running_var" in diagnosed(replace_buffer)["harm"]
    assert "parameter Linear.bias" in diagnosed(replace_parameter)["harm"]


def test_a_gradient_from_a_function_transform_is_seen():
    answer = diagnosed(lambda: torch.func.grad(lambda x: x.sqrt().sum())(torch.zeros(3)))
    assert (answer["phase"], answer["op"]) == ("backward", "aten.div.Tensor")


def test_each_trial_has_its_own_failure_and_the_count_of_steps_goes_on():
    def program():
        for bad_step in (None, 2, 1):
            train(lambda model, x, step, bad=bad_step: (model(x) + (9 if step != bad else -9)).log().mean(), steps=4)

    answer = diagnosed(program)
    assert [failure["step"] for failure in answer["failures"]] == [6, 9]
    assert_replays("--failure", 2)


def refuse_it(scale):
    assert torch.isfinite(scale).all()


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda scale: torch.distributions.Normal(0, scale), ValueError),
        (lambda scale: torch.multinomial(scale.T, 1), RuntimeError),
        (lambda scale: F.binary_cross_entropy(scale.sigmoid(), torch.ones(6, 1)), RuntimeError),
        (lambda scale: int(scale.sum().item()), ValueError),
        (refuse_it, AssertionError),
    ],
    ids=["distribution", "multinomial", "cross-entropy", "int", "assert"],
)
def test_an_exception_that_a_nan_caused_is_traced_to_it(use, error):
    def loss(model, x, step):
        scale = (model(x) + (9 if step != 2 else -9)).sqrt()  # here
        use(scale)
        return scale.mean()

    answer = failure_of(lambda: train(loss), error)
    assert (answer["verdict"], answer["step"], answer["line"]) == ("nonfinite", 2, line_of(loss))
    assert error.__name__ in answer["harm"]


def test_an_unrelated_exception_is_an_error_even_beside_a_nan():
    def loss(model, x, step):
        missing = x.log()
        if missing.isnan().any() and step == 2:
            missing @ torch.ones(5, 5)  # here
        return model(x).mean()

    answer = failure_of(lambda: train(loss), RuntimeError)
    assert (answer["verdict"], answer["step"], answer["op"]) == ("error", 2, "aten.mm.default")
    assert answer["line"] == line_of(loss)
    assert "cannot be multiplied" in answer["explanation"]
    assert_replays()


class Metric(nn.Module):
    def forward(self, x):
        return F.mse_loss(x[:0], x[:0])  # here


class Measured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.metrics = small_model(), nn.ModuleDict({"precision": Metric()})

    def forward(self, x):
        self.metrics["precision"](x).item()
        return self.body(x)


@pytest.mark.parametrize(
    "place", [f"{HERE}:{line_of(Metric)}", f"debugger/{HERE}:{line_of(Metric)}", "metrics", "*.precision"]
)
def test_a_place_can_be_declared_harmless_before_or_after_recording(place):
    trace = recorded(lambda: train(model=Measured()))
    assert trace.diagnose()["verdict"] == "nonfinite"
    assert trace.diagnose(harmless=["metric", f"{HERE}:1", f"x{HERE}:{line_of(Metric)}"])["verdict"] == "nonfinite"
    assert "typo.py:1 is declared harmless, but" in trace.diagnose(harmless="typo.py:1")["notes"][0]
    assert ask("diagnose", "--harmless", place)["verdict"] == "healthy"
    assert diagnosed(lambda: train(model=Measured()), harmless=place, stop_on_harm=True)["verdict"] == "healthy"


@pytest.mark.parametrize("drop", [lambda x: setattr(x, "grad", None), lambda x: x.grad.zero_()], ids=["free", "zero"])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_dropping_the_gradient_of_an_input_skips_no_update(drop, bad_step):
    def program():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            x, labels = torch.randn(6, 4).requires_grad_(), torch.full([6], -100 if step == bad_step else 1)
            # With no label the loss is 0 / 0, and the gradients are 0.
            nn.functional.cross_entropy(model(x), labels).backward()
            drop(x)
            optimizer.step()
            optimizer.zero_grad()

    answer = diagnosed(program)
    assert (answer["verdict"], answer.get("step")) == ("nonfinite", bad_step)


@pytest.mark.parametrize("bad_step", [0, 2])
def test_dropping_the_gradient_of_a_plain_tensor_that_is_trained_skips_the_update(bad_step):
    def program():
        weight = torch.randn(4, 3).requires_grad_()
        optimizer = torch.optim.AdamW([weight])
        for step in range(9):
            labels = torch.full([6], -100 if step == bad_step else 1)
            nn.functional.cross_entropy(torch.randn(6, 4) @ weight, labels).backward()
            if step == bad_step:
                weight.grad = None
            optimizer.step()
            optimizer.zero_grad()

    assert diagnosed(program)["verdict"] == "healthy"


@pytest.mark.parametrize("first_state", ["parameter", "optimizer", "buffer"])
def test_a_later_declaration_does_not_excuse_ruined_weights(first_state):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if first_state == "buffer" else nn.Identity())

    def loss(model, x, step):
        return model[1]((model[0](x) - 9 * (step == 2) + 5).sqrt()).square().mean()  # here

    trace = recorded(
        lambda: train(loss, model=model, optimizer=torch.optim.Adam if first_state == "optimizer" else None)
    )
    assert len(trace.diagnose()["failures"]) == 1
    answer = trace.diagnose(harmless=f"{HERE}:{line_of(loss)}")
    assert (answer["verdict"], answer["step"]) == ("nonfinite", 2) and "declared harmless" in answer["explanation"]


def test_a_declaration_does_not_excuse_ruined_weights():
    def loss(model, x, step):
        return (model(x) - 9).sqrt().mean()  # here

    answer = diagnosed(lambda: train(loss), harmless=f"{HERE}:{line_of(loss)}")
    assert answer["verdict"] == "nonfinite"
    assert "declared harmless" in answer["explanation"]


@pytest.mark.parametrize("offset", [-9, 0], ids=["loss", "gradient"])
def test_stopping_at_the_first_harm(offset):
    steps = []

    def loss(model, x, step):
        steps.append(step)
        return (model(x) * 0 + (9 if step != 2 else offset)).sqrt().mean()

    assert failure_of(lambda: train(loss), gradtape.HarmError, stop_on_harm=True)["step"] == 2
    assert steps == [0, 1, 2]
    assert_replays()


def test_near_misses_are_listed_and_a_mask_is_not_one():
    def loss(model, x, step):
        y = model(x).half()
        (y.detach() + torch.full_like(y, torch.finfo(torch.float16).min)).softmax(0)
        (y.detach() * 0 + 240).square()  # large
        return (y.float() * torch.logspace(-9, -5, 6)[:, None]).mean()  # tiny

    answer = diagnosed(lambda: train(loss))
    assert answer["verdict"] == "healthy"
    found = [(miss["kind"], miss["line"]) for miss in answer["near_misses"]]
    assert found == [("overflow", line_of(loss, "# large")), ("underflow", line_of(loss, "# tiny"))]
    assert "57600" in answer["near_misses"][0]["text"]
