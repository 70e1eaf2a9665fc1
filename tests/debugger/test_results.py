"""Non-finite values that never reach a weight: when they last or decide, and when the program handles them."""

import copy
import math
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from commands import diagnosed, line_of
from support import assert_replays, small_model, train


def classifier():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def with_one_bad_row():
    x = torch.randn(6, 4)
    x[2] = x[2] * 0 / 0  # here
    return x


USES = {
    "argmax": lambda y: y.argmax(1),
    "max": lambda y: torch.max(y, 1),
    "topk": lambda y: y.softmax(1).topk(2),
    "argsort": lambda y: y.argsort(1),
    "threshold": lambda y: y.sigmoid() > 0.5,
    "rounded": lambda y: y.sigmoid().round() == torch.ones(6, 3),
    "cast": lambda y: (y.clamp(0, 1) * 255).to(torch.uint8),
    "numpy": lambda y: y.detach().numpy(),
    "loss op": lambda y: F.cross_entropy(y, torch.ones(6).long()).item(),
    "loss by hand": lambda y: float(((y - 1) ** 2).mean().detach()),
    "torch.save": lambda y: torch.save({"y": [y]}, "y.pt"),
    "pickle": lambda y: pickle.dumps(y.detach()),
    "safetensors": lambda y: safetensors.torch.save_file({"y": y}, "y.safetensors"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("use", USES)
def test_an_output_that_decides_or_lasts_is_one_failure_though_training_goes_on(use, mode):
    def program():
        model = train(model=classifier(), steps=2)
        with mode():
            USES[use](model(with_one_bad_row()))
        train(model=model, steps=2)

    answer = diagnosed(program)
    assert (answer["verdict"], len(answer["failures"])) == ("nonfinite", 1)
    assert (answer["step"], answer["line"]) == (2, line_of(with_one_bad_row))


def test_many_uses_of_one_bad_output_are_one_failure_which_replays():
    def program():
        with torch.no_grad():
            y = classifier()(with_one_bad_row())
            for use in USES.values():
                use(y)

    answer = diagnosed(program)
    assert len(answer["failures"]) == 1
    assert "decided the argmax" in answer["harm"]
    assert_replays()


def test_a_validation_loss_counts_where_only_its_labels_are_bad():
    def program():
        model = train()
        with torch.no_grad():
            print((model(torch.randn(6, 4)) - with_one_bad_row()).square().mean().item())

    assert diagnosed(program)["line"] == line_of(with_one_bad_row)


class Precision(nn.Module):
    def forward(self, y):
        chosen = y.argmax(1)[:, None] == torch.arange(4)
        return chosen.sum(0) / chosen.sum(0)


def leave_out_a_class(y):
    losses = torch.stack([F.mse_loss(y[:rows], y[:rows] + 1) for rows in (0, 2)])
    print([loss.item() for loss in losses], losses.nanmean().item())


HANDLED = {
    "metric module": lambda y: print(Precision()(y).tolist(), Precision()(y)[3].item()),
    "rare class": lambda y: print(y[y > 99].mean().item()),
    "missing labels": lambda y: np.nanmean((y - with_one_bad_row()[:, :3]).abs().numpy()),
    "compared with missing labels": lambda y: ((y - torch.tensor([1.0, math.nan, 2.0])).abs() < 1).sum().item(),
    "nanmean of losses": leave_out_a_class,
    "saved data": lambda y: torch.save(torch.tensor([1.0, math.nan]) * 2, "data.pt"),
    "saved mask": lambda y: torch.save(y.masked_fill(y < 0, -math.inf), "y.pt"),
    "log of zero": lambda y: y.relu().log().argmax(1),
    "tested": lambda y: torch.where((y * 0 / 0).isfinite(), y, 0).argmax(1),
    "placeholders": lambda y: torch.save(torch.full((4,), math.nan), "y.pt"),
}


@pytest.mark.parametrize("use", HANDLED)
def test_what_the_program_handles_or_means_is_healthy(use):
    def program():
        model = train(model=classifier())
        with torch.no_grad():
            HANDLED[use](model(torch.randn(6, 4)))

    assert diagnosed(program)["verdict"] == "healthy"


def test_statistics_of_the_weights_are_no_result():
    def program():
        model = train()
        print([(weight.std().item(), (weight.grad.norm() * 0 / 0).item()) for weight in model.parameters()])

    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert diagnosed(program)["verdict"] == "healthy"


def average_anew(state, weight, step):
    return (0.9 * state + 0.1 * weight) / (step != 2)  # here


def average_in_place(state, weight, step):
    return state.lerp_(weight, 0.1).div_(step != 2)  # here


@pytest.mark.parametrize(("update", "steps"), [(average_anew, 6), (average_in_place, 3)])
def test_state_with_no_name_that_is_never_read_out(update, steps):
    state = [torch.zeros(8, 4)]

    def loss(model, x, step):
        state[0] = update(state[0], model[0].weight.detach(), step)
        return model(x).mean()

    answer = diagnosed(lambda: train(loss, steps=steps))
    assert (answer["verdict"], answer["step"], answer["line"]) == ("nonfinite", 2, line_of(update))
    assert "from step to step" in answer["harm"]


def test_a_copy_of_the_model_that_is_never_called_is_state():
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        average = copy.deepcopy(model).state_dict()

        def loss(model, x, step):
            average_in_place(average["1.running_var"], model[1].running_var, step)
            return model(x).mean()

        train(loss, model=model)

    assert diagnosed(program)["line"] == line_of(average_in_place)


def test_a_constant_table_and_a_log_of_metrics_are_no_state():
    def program():
        table, log = torch.arange(4.0) / torch.arange(4.0), torch.zeros(5, 2)

        def loss(model, x, step):
            y = model((x * table).nan_to_num())
            log[step] = torch.stack([y.detach()[y > limit].mean() for limit in (-9, 9)])
            return y.mean()

        train(loss)

    assert diagnosed(program)["verdict"] == "healthy"


TESTS_OF_A_LOSS = {
    "torch.isfinite": lambda y, loss: not torch.isfinite(loss),
    "item": lambda y, loss: math.isnan(loss.item()),
    "numpy": lambda y, loss: np.isnan(loss.detach().numpy()),
    "unequal to itself": lambda y, loss: loss != loss,
    "threshold": lambda y, loss: not loss < 1e4,
    "printed": lambda y, loss: "nan" in str(loss),
    "output": lambda y, loss: y.isnan().any(),
    "output in numpy": lambda y, loss: np.isnan(y.detach().numpy()).any(),
    "after backward": None,
}


def train_skipping(test, is_bad, batches):
    model, total = classifier(), 0
    optimizer = torch.optim.Adam(model.parameters())
    for batch in range(batches):
        y = model(with_one_bad_row() if is_bad(batch) else torch.randn(6, 4))
        loss = F.cross_entropy(y, torch.ones(6).long())
        y.argmax(1)
        total = total + loss.detach()
        if test and test(y, loss):
            continue
        optimizer.zero_grad()
        loss.backward()
        if test or nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    print(total.item())


@pytest.mark.parametrize("test", TESTS_OF_A_LOSS)
def test_batches_that_are_skipped_now_and_then_are_listed(test):
    bad = {0, 7, 8, 15, 22, 29}
    answer = diagnosed(lambda: train_skipping(TESTS_OF_A_LOSS[test], bad.__contains__, 30), stop_on_harm=True)
    assert (answer["verdict"], answer["coverage"]["steps"]) == ("healthy", 24)
    assert [(it["op"], it["line"]) for it in answer["harmless"]] == [("aten.div.Tensor", line_of(with_one_bad_row))]
    assert "gave up 1 batch" in answer["harmless"][0]["text"]


@pytest.mark.parametrize("test", TESTS_OF_A_LOSS)
def test_skipping_much_of_the_run_is_harm(test):
    answer = diagnosed(lambda: train_skipping(TESTS_OF_A_LOSS[test], lambda batch: batch % 3 != 2, 30))
    assert (answer["verdict"], answer["line"], len(answer["failures"])) == ("nonfinite", line_of(with_one_bad_row), 1)
    assert "20 of 30 batches" in answer["harm"]
    assert_replays()


def test_skips_are_counted_in_a_program_with_no_modules():
    def program():
        weight = torch.ones(4, requires_grad=True)
        for batch in range(30):
            loss = ((with_one_bad_row() if batch % 3 != 2 else torch.ones(6, 4)) @ weight).square().mean()
            if loss.isfinite():
                loss.backward()
                weight.data -= 0.01 * weight.grad

    assert "20 of 30 batches" in diagnosed(program)["harm"]


def test_a_term_that_is_left_out_of_every_loss_is_healthy():
    def loss(model, x, step):
        y = model(x)
        terms = [F.mse_loss(y[:rows], x[:rows, :1]) for rows in (0, 6)]
        return sum(term for term in terms if not math.isnan(term.item()))

    assert diagnosed(lambda: train(loss, steps=40), stop_on_harm=True)["verdict"] == "healthy"


@pytest.mark.parametrize(("is_skipped", "verdict"), [(True, "healthy"), (False, "nonfinite")])
def test_a_bad_loss_with_sound_gradients_counts_unless_its_update_is_skipped(is_skipped, verdict):
    def program():
        model = classifier()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in range(8):
            loss = F.cross_entropy(model(torch.randn(6, 4)), torch.full((6,), -100 if batch == 2 else 1))
            loss.backward()
            if is_skipped and loss.isnan():
                optimizer.zero_grad(set_to_none=False)
            elif batch % 2:
                optimizer.step()
                optimizer.zero_grad()

    assert diagnosed(program)["verdict"] == verdict


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize(("rows", "verdict"), [(1, "healthy"), (8, "nonfinite")])
def test_cleaning_gradients_is_harm_if_it_leaves_nothing(rows, verdict, micro_batches):
    def program():
        model = nn.Linear(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                (model(torch.randn(6, 4)).square() * (torch.arange(8) >= rows)).sqrt().mean().backward()  # here
            for weight in model.parameters():
                weight.grad.nan_to_num_(0, 0, 0)
            optimizer.step()

    answer = diagnosed(program)
    assert (answer["verdict"], answer.get("line", line_of(program))) == (verdict, line_of(program))


def test_a_hook_that_zeroes_every_gradient_is_harm_and_one_that_cleans_a_few_steps_is_not():
    def cleaned_at(is_bad):
        def loss(model, x, step):
            y = model(x)
            y.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
            return (y.square() * (not is_bad(step))).sqrt().mean()

        return diagnosed(lambda: train(loss, steps=12))

    assert cleaned_at(lambda step: True)["op"] == "aten.div.Tensor"
    assert cleaned_at(lambda step: step % 6 == 2)["harmless"][0]["op"] == "aten.div.Tensor"


def test_a_sample_that_goes_bad_in_its_data_set_has_its_own_row_of_the_batch():
    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = torch.rand(32, 4)
            self.rows[20, 1] = -1

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return self.rows[index].log()

    def program():
        batches = iter(torch.utils.data.DataLoader(Samples(), 8))
        train(lambda model, *_: model(next(batches)).mean(), model=small_model(), steps=4)

    rows = diagnosed(program)["rows"]
    assert (rows["batch_row"], rows["index"]) == (4, "[20, 1]")
