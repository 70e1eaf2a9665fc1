"""Each way for an op to go non-finite is found at its op, and explained as what it is."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F

from commands import diagnosed, line_of
from support import train

INF = math.inf
NONE = torch.zeros(6, dtype=torch.bool)


def masked(y, *rows):
    return y.expand(6, 3).masked_fill(torch.tensor(rows or [False, True, False]), -INF)


# Each takes the model's output, of shape [6, 1].
FAULTS = [
    (lambda y: y / (y * 0), "forward", "div", "division_by_zero"),
    (lambda y: (y * 0) / (y * 0), "forward", "div", "zero_over_zero"),
    (lambda y: (y * 0).reciprocal(), "forward", "reciprocal", "division_by_zero"),
    (lambda y: y % (y * 0), "forward", "remainder", "division_by_zero"),
    (lambda y: (y - 9).log(), "forward", "log", "out_of_domain"),
    (lambda y: (y - 9)[1:].log_(), "forward", "log_", "out_of_domain"),
    (lambda y: (y - 500).sigmoid().log(), "forward", "log", "out_of_domain"),
    (lambda y: (y * 1e9 * torch.arange(3)).softmax(1).log(), "forward", "log", "out_of_domain"),
    (lambda y: masked(y).sum(1), "forward", "sum", "masked_target"),
    (lambda y: (y - 9).sqrt(), "forward", "sqrt", "out_of_domain"),
    (lambda y: (y * 0).rsqrt(), "forward", "rsqrt", "out_of_domain"),
    (lambda y: (y + 9).acos(), "forward", "acos", "out_of_domain"),
    (lambda y: (y + 99).tanh().atanh(), "forward", "atanh", "out_of_domain"),
    (lambda y: (y - 9) ** 0.3, "forward", "pow", "out_of_domain"),
    (lambda y: (y + 200).exp(), "forward", "exp", "overflow"),
    (lambda y: (y + 1e6).half(), "forward", "_to_copy", "overflow"),
    (lambda y: (y + 3e4).half().sum(), "forward", "sum", "overflow"),
    (lambda y: y[NONE].mean(), "forward", "mean", "empty_average"),
    (lambda y: F.mse_loss(y[NONE], y[NONE] * 2), "forward", "mse_loss", "empty_average"),
    (lambda y: y.var(dim=1), "forward", "var", "empty_average"),
    (lambda y: masked(y, True, True, True).softmax(1), "forward", "_softmax", "masked_row"),
    (lambda y: masked(y).log_softmax(1) * masked(y).softmax(1), "forward", "mul", "zero_times_inf"),
    (lambda y: y + (y > 99) * -INF, "forward", "mul", "zero_times_inf"),
    (lambda y: masked(y) - masked(y), "forward", "sub", "inf_minus_inf"),
    (lambda y: masked(y) / masked(y), "forward", "div", "inf_over_inf"),
    (lambda y: F.cross_entropy(masked(y), NONE.long() + 1), "forward", "nll_loss_forward", "masked_target"),
    (lambda y: -masked(y).log_softmax(1).gather(1, NONE.long()[:, None] + 1), "forward", "gather", "masked_target"),
    (lambda y: F.layer_norm((y * 0).expand(6, 3), [3], eps=0), "forward", "native_layer_norm", "division_by_zero"),
    (lambda y: (y * 0).sqrt(), "backward", "div", "division_by_zero"),
    (lambda y: (y * 0) ** 0.3, "backward", "pow", "out_of_domain"),
    (lambda y: (y * 0 + 1).acos(), "backward", "rsqrt", "out_of_domain"),
    (lambda y: torch.where(y > 99, (y * 0).log(), y), "backward", "div", "zero_over_zero"),
    (lambda y: (y + torch.full([3], -INF)).logsumexp(1).exp(), "backward", "sub", "inf_minus_inf"),
]


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("fault", "phase", "op", "mechanism"), FAULTS, ids=[f"{f[2]}-{f[3]}" for f in FAULTS])
def test_fault_is_named_and_explained(fault, phase, op, mechanism):
    answer = diagnosed(lambda: train(lambda model, x, step: (fault if step == 3 else torch.square)(model(x)).mean()))
    assert (answer["verdict"], answer["step"], answer["phase"]) == ("nonfinite", 3, phase)
    assert (answer["op"].split(".")[1], answer["mechanism"]) == (op, mechanism), answer["explanation"]
    assert answer["line"] == fault.__code__.co_firstlineno
    assert answer["advice"]


def test_an_overflow_is_told_from_the_mask_that_it_passes_through():
    def loss(model, x, step):
        mask = torch.full((6, 6), -INF).triu(1).half()
        hidden = (model(x) + (300 if step == 2 else 0)).half()
        scores = torch.addmm(mask, hidden[:, :1], hidden.T * torch.eye(6)[0].half())  # here
        return scores.softmax(1).float().square().mean()

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["line"], answer["mechanism"]) == (2, line_of(loss), "overflow")


def test_an_infinity_that_was_absorbed_is_not_blamed():
    def loss(model, x, step):
        x = (x * 1000).exp().tanh()
        return (model(x) + (9 if step != 3 else -9)).log().mean()  # here

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["op"], answer["line"]) == (3, "aten.log.default", line_of(loss))


def test_a_new_nan_is_blamed_and_not_the_missing_labels_beside_it():
    def program():
        labels = torch.from_numpy(torch.randn(6, 1).index_fill(0, torch.tensor(2), math.nan).numpy().copy())

        def loss(model, x, step):
            predicted = (model(x) + (9 if step != 3 else -9)).sqrt()  # here
            return (predicted - labels)[~labels.isnan()].square().mean()

        train(loss)

    answer = diagnosed(program)
    assert (answer["step"], answer["line"]) == (3, line_of(program))


def test_divergence_comes_with_its_trend():
    answer = diagnosed(lambda: train(steps=40, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=30)))
    assert answer["mechanism"] == "divergence"
    peaks = [point["peak"] for point in answer["trend"]]
    assert peaks == sorted(peaks)
    assert answer["trend"][-1]["step"] == answer["step"] - 1


def test_the_elements_and_the_input_row_behind_them():
    def program():
        data, order = torch.rand(40, 4), torch.randperm(40)  # here
        data[order[2 * 8 + 5]] *= 1e9
        train(
            lambda model, _, step: model(data[order.split(8)[step]]).half().float().mean(), model=torch.nn.Linear(4, 2)
        )
        program.row = int(order[2 * 8 + 5])

    answer = diagnosed(program)
    assert answer["elements"][0][0] == answer["rows"]["batch_row"] == 5
    assert answer["rows"]["index"] == f"[{program.row}, :]"
    assert answer["rows"]["place"]["line"] == line_of(program)


def test_a_nan_that_was_planted_in_the_data_has_the_step_that_used_it():
    def program():
        data = torch.randn(30, 4)
        data[20, 1] = math.nan  # here
        train(lambda model, _, step: model(data[6 * step : 6 * step + 6]).mean())

    answer = diagnosed(program)
    assert (answer["step"], answer["line"]) == (3, line_of(program))


def test_huge_garbage_that_overflows_later_is_blamed_on_its_allocation():
    def program():
        # Past the size from which a storage is only sampled, so that this write passes for what was there before.
        buffer = torch.empty(4000, 4)  # here
        ctypes.memset(torch._C.TensorBase.data_ptr(buffer) + 20 * 16, 0x71, 16)
        buffer[:20].normal_()
        train(
            lambda model, _, step: model(buffer[6 * step : 6 * step + 3]).square().mean(), model=torch.nn.Linear(4, 1)
        )

    answer = diagnosed(program)
    assert (answer["step"], answer["line"], answer["mechanism"]) == (3, line_of(program), "unwritten_memory")


def test_two_bad_values_in_one_buffer_are_both_named():
    def program():
        cache = torch.zeros(6, 1)

        def loss(model, x, step):
            cache[step] = torch.tensor(-1.0 if step in (1, 2) else 1.0).sqrt()
            return (model(x) * cache[torch.tensor([2 if step == 4 else 0])]).mean()

        train(loss)

    answer = diagnosed(program)
    assert answer["step"] == 1
    assert "also held a bad value from step 2" in answer["explanation"]


def test_only_the_column_that_was_read_is_followed():
    def program():
        table = torch.ones(6, 2)
        table[:, 0].neg_().log_()

        def loss(model, x, step):
            if step == 2:
                table[:, 1].neg_().sqrt_()  # here
            return (model(x)[:, 0] * table[:, 1]).mean()

        train(loss)

    assert diagnosed(program)["line"] == line_of(program)


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda value: torch.from_numpy(value.numpy() * 2),
        lambda value: torch.tensor(value.tolist()),
        lambda value: torch.ones(6, 1) * value.mean().item(),
    ],
    ids=["numpy", "tolist", "item"],
)
def test_a_nan_that_leaves_and_comes_back_is_linked_as_a_guess(round_trip):
    def loss(model, x, step):
        weights = (x[:, :1] + (9 if step != 3 else -9)).log()  # here
        return (model(x) * round_trip(weights)).mean()

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["op"], answer["line"]) == (3, "aten.log.default", line_of(loss))
    assert answer["guess"]
    assert "guess" in answer["explanation"]
    assert len(answer["failures"]) == 1
