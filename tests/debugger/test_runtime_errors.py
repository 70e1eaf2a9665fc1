"""Errors that PyTorch raises for a program's own mistake."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from commands import command, failure_of, line_of
from support import assert_replays, small_model, train


def check(function, mechanism, op, words, step=2):
    """The line to blame is marked `here`, and `{source}` in the words stands for the one marked so."""
    answer = failure_of(lambda: train(function), (RuntimeError, IndexError, ValueError))
    place = [answer[key] for key in ("verdict", "mechanism", "step", "line")]
    assert place == ["error", mechanism, step, line_of(function)], answer["explanation"]
    assert answer["micro_batch"] is None
    assert (answer["op"] and answer["op"].split(".")[1]) == op
    for phrase in words:
        source = f"test_runtime_errors.py:{line_of(function, '# source')}" if "{source}" in phrase else ""
        assert phrase.format(source=source) in answer["explanation"], answer["explanation"]
    return answer


def label_from_a_data_set(model, x, step):
    labels = torch.from_numpy(np.array([0, 1, 2] * 5 + [0, 3, 1]))  # source
    batch = labels[torch.arange(6) + 6 * step].clone()
    return F.cross_entropy(model(x).expand(6, 3), batch)  # here


def label_beside_ignored_ones(model, x, step):
    labels = torch.tensor([0, -100, 1, 2, 2, -1 if step == 2 else 0])  # source
    return F.cross_entropy(model(x).expand(6, 3), labels)  # here


def computed_position(model, x, step):
    positions = torch.arange(6) + 3 * step  # source
    positions = torch.cat([positions[:3], positions[3:]]).int()
    return model(x + F.embedding(positions, torch.ones(10, 4))).sum()  # here


def second_index(model, x, step):
    columns = torch.tensor([-4, 3]) - step // 2  # source
    return model(x).sum() + x[torch.tensor([5, -6]), columns].sum()  # here


def written_index(model, x, step):
    columns = torch.tensor([2 + step])  # source
    x[:, columns] = torch.ones(6, 1)  # here
    return model(x).sum()


def index_after_a_mask(model, x, step):
    columns = torch.tensor([step])  # source
    return model(x).sum() + x.view(3, 4, 2)[torch.eye(3, 4, dtype=torch.bool), columns].sum()  # here


def one_hot_class(model, x, step):
    classes = torch.tensor([0, 1, 2, 0, 1, 2 + step])  # source
    return model(x + F.one_hot(classes, 4)).sum()  # here


@pytest.mark.parametrize(
    ("function", "op", "words"),
    [
        (label_from_a_data_set, "nll_loss_forward", ["holds 3,", "below 3, the number of classes", "in at {source}"]),
        (label_beside_ignored_ones, "nll_loss_forward", ["holds -1,", "in at {source}"]),
        (computed_position, "embedding", ["holds 11,", "below 10, the number of rows", "add.Tensor at {source}"]),
        (second_index, "index", ["holds -5, and must be at least -4", "dimension 1", "sub.Tensor at {source}"]),
        (written_index, "index_put_", ["holds 4,", "below 4", "in at {source}"]),
        (index_after_a_mask, "index", ["holds 2,", "below 2, the size of dimension 2", "in at {source}"]),
        (one_hot_class, None, ["classes hold 4", "in at {source}"]),
    ],
)
def test_an_index_is_given_with_its_bound_and_its_source(function, op, words):
    check(function, "index_out_of_range", op, words)


def wider_batch(model, x, step):
    extra = torch.ones(6, 1 + step // 2)  # source
    features = torch.cat([x[:, :3], extra], 1).tanh()
    return model(features).sum()  # here


def short_last_batch(model, x, step):
    batch = torch.cat([x, x, x[:3]])[6 * step : 6 * step + 6]  # source
    return (model(batch) + torch.ones(6, 1)).sum()  # here


def wrong_from_the_start(model, x, step):
    return model(x.T.contiguous().cos()).sum()  # here


def doubles_from_numpy(model, x, step):
    noise = torch.from_numpy(np.ones(4))  # source
    return model((x + noise).relu()).sum()  # here


def float_labels(model, x, step):
    labels = torch.zeros(6)  # source
    return F.nll_loss(model(x), labels.clone())  # here


def fewer_targets(model, x, step):
    targets = torch.ones(6 - step // 2, 1)  # source
    return F.binary_cross_entropy_with_logits(model(x), targets)  # here


@pytest.mark.parametrize(
    ("function", "mechanism", "op", "step", "words"),
    [
        (wider_batch, "shape", "addmm", 2, ["mat1 was f32[6, 4]", "ones.default at {source}, which gave f32[6, 2]"]),
        (short_last_batch, "shape", "add", 2, ["begins with aten.slice.Tensor at {source}, which gave f32[3, 4]"]),
        (wrong_from_the_start, "shape", "addmm", 0, ["f32[4, 6], made by aten.cos", "f32[4, 8], parameter 0.weight"]),
        (fewer_targets, "shape", None, 2, ["at {source}, which gave f32[5, 1], where step 1 had f32[6, 1]"]),
        (doubles_from_numpy, "dtype", "addmm", 0, ["The f64 begins with the f64[4] that came in at {source}"]),
        (float_labels, "dtype", "nll_loss_forward", 0, ["The f32 begins with aten.zeros.default at {source}"]),
    ],
)
def test_a_mismatch_is_followed_to_where_it_begins(function, mechanism, op, step, words):
    check(function, f"{mechanism}_mismatch", op, words, step)


def saved_result(model, x, step):
    hidden = model[0](x).relu_().sigmoid()  # source
    if step == 2:
        hidden += 1  # here
    later = hidden * 2
    later += 1
    return model[2](later.sigmoid()).sum()


def saved_input_written_twice(model, x, step):
    hidden = model[0](x)
    sines = hidden.sin()  # source
    if step == 2:
        hidden[:, 0] = 0  # here
        hidden.relu_()
    return model[2](sines + hidden).sum()


def the_same_op_outside_the_graph(model, x, step):
    hidden = model[0](x).exp()  # source
    unused = (hidden + 1).exp()
    if step == 2:
        hidden.mul_(2)  # here
    loss = model[2](hidden).sum()
    unused.add_(1)
    return loss


def reused_labels(model, x, step):
    labels = torch.zeros(6, dtype=torch.long)
    loss = F.cross_entropy(model[0](x), labels)  # source
    if step == 2:
        labels.fill_(1)  # here
    return loss


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


def saved_by_a_custom_function(model, x, step):
    hidden = model[0](x)
    squares = Square.apply(hidden)
    if step == 2:
        hidden.sub_(1)  # here
    return squares.sum()


@pytest.mark.parametrize(
    ("function", "op", "words"),
    [
        (saved_result, "add_", ["f32[6, 8] that aten.sigmoid.default at {source}", "as its result"]),
        (saved_input_written_twice, "fill_", ["aten.sin.default at {source}", "as its input", "last by aten.relu_"]),
        (the_same_op_outside_the_graph, "mul_", ["aten.exp.default at {source}"]),
        (reused_labels, "fill_", ["i64[6] that aten.nll_loss_forward.default at {source}"]),
        (saved_by_a_custom_function, "sub_", ["aten.mul.Tensor"]),
    ],
)
def test_the_write_to_a_saved_tensor_is_named_and_not_the_last_one(function, op, words):
    assert "likeliest" not in check(function, "modified_in_place", op, words)["explanation"]


def test_a_replay_repeats_the_write_and_claims_no_more():
    failure_of(lambda: train(saved_result), RuntimeError)
    assert assert_replays()["repeats_only_the_write"]
    for asked in ["replay", "report"]:
        done = command(asked)
        said = " ".join((done.stdout + done.stderr).split())
        assert "no autograd to refuse it" in said and "happened again" not in said and "the same way" not in said


def test_a_step_between_forward_and_backward_is_named():
    def program():
        generator, critic = nn.Linear(4, 4), small_model()
        optimizer = torch.optim.AdamW(critic.parameters())
        score = critic(generator(torch.randn(6, 4))).mean()
        score.backward(retain_graph=True)
        optimizer.step()  # here
        (-score).backward()

    answer = failure_of(program, RuntimeError)
    assert (answer["phase"], answer["line"]) == ("optimizer", line_of(program))
    assert "parameter 2.weight" in answer["explanation"] and "before the optimizer's step" in answer["advice"]
