"""Runs that make no NaN and do not learn. Each mistake is also mended as its advice says, which must cure it."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtape
from commands import COMMAND, ask, assert_known_answer, command, diagnosed, line_of, script
from corpus import cases_in

STEPS = 20


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.stem(x).tanh())


def batch():
    x = torch.randn(16, 4)
    return x, x[:, :3].argmax(1)


def fit(loss_of, net=None, optimizer=None, steps=STEPS):
    net = net or Net()
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(steps):
        loss = loss_of(net, *batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def classify(net, x, y):
    return F.cross_entropy(net(x), y)


def detached(is_mended):
    def loss(net, x, y):
        hidden = net.stem(x).tanh()
        hidden = hidden if is_mended else hidden.detach()  # here
        return F.cross_entropy(net.head(hidden), y)

    fit(loss)


def under_no_grad(is_mended):
    def loss(net, x, y):
        with torch.set_grad_enabled(is_mended):
            hidden = net.stem(x)  # here
        return F.cross_entropy(net.head(hidden), y)

    fit(loss)


def through_item(is_mended):
    def loss(net, x, y):
        penalty = net.stem(x).square().mean()
        penalty = penalty if is_mended else penalty.item()  # here
        return F.cross_entropy(net.head(x.repeat(1, 2)), y) + penalty

    fit(loss)


def through_numpy(is_mended):
    def loss(net, x, y):
        hidden = net.stem(x)
        hidden = hidden if is_mended else torch.tensor(hidden.detach().numpy())  # here
        return F.cross_entropy(net.head(hidden), y)

    fit(loss)


def wholly_through_numpy(is_mended):
    def loss(net, x, y):
        scores = net(x) * 2 if is_mended else torch.tensor(net(x).detach().numpy() * 2, requires_grad=True)
        return F.cross_entropy(scores, y)  # here

    fit(loss)


def through_argmax(is_mended):
    def loss(net, x, y):
        scores = net.stem(x)
        choice = scores.softmax(1) if is_mended else F.one_hot(scores.argmax(1), 8).float()  # here
        return F.cross_entropy(net.head(choice), y)

    fit(loss)


def reentrant(is_mended):
    def loss(net, x, y):
        return F.cross_entropy(net.head(checkpoint(net.stem, x, use_reentrant=not is_mended)), y)  # here

    fit(loss)


def plain_list(is_mended):
    class Stack(Net):
        def __init__(self):
            super().__init__()
            layers = [nn.Linear(4, 4), nn.Linear(4, 4)]  # here
            self.layers = nn.ModuleList(layers) if is_mended else layers

        def forward(self, x):
            return super().forward(self.layers[1](self.layers[0](x)))

    fit(classify, Stack())


def replaced_head(is_mended):
    net = Net()
    early = torch.optim.Adam(net.parameters())
    net.head = nn.Linear(8, 3)  # here
    fit(classify, net, torch.optim.Adam(net.parameters()) if is_mended else early)


def optimizer_of_another_model(is_mended):
    other, net = Net(), Net()
    optimizer = torch.optim.Adam((net if is_mended else other).parameters())  # here
    fit(classify, net, optimizer)


def copied_after_the_optimizer(is_mended):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())  # here
    fit(classify, net if is_mended else copy.deepcopy(net), optimizer)


def no_step(is_mended):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)  # here
    for _ in range(STEPS):
        optimizer.zero_grad()
        classify(net, *batch()).backward()
        if is_mended:
            optimizer.step()


def zeroed_too_late(is_mended):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        classify(net, *batch()).backward()
        if not is_mended:
            net.zero_grad(set_to_none=False)  # here
        optimizer.step()


def zero_rate(is_mended):
    net = Net()
    fit(classify, net, torch.optim.SGD(net.parameters(), 0.1 * is_mended))  # here


def rounded_away(is_mended):
    net = Net().to(torch.float32 if is_mended else torch.bfloat16)
    nn.init.ones_(net.stem.weight)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)  # here
    fit(torch.autocast("cpu")(classify), net, optimizer)


def never_zeroed(is_mended):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(STEPS):
        classify(net, *batch()).backward()
        optimizer.step()  # here
        if is_mended:
            optimizer.zero_grad()


def column_against_targets(is_mended):
    def loss(net, x, _):
        guess = net(x).squeeze(1) if is_mended else net(x)
        return (guess - x[:, 0]).square().mean()  # here

    fit(loss, Net(1))


def column_into_a_loss(is_mended):
    def loss(net, x, _):
        return F.mse_loss(net(x).squeeze(1) if is_mended else net(x), x.sum(1))  # here

    fit(loss, Net(1))


def softmax_twice(is_mended):
    def loss(net, x, y):
        scores = net(x) if is_mended else net(x).softmax(1)  # here
        return F.cross_entropy(scores, y)

    fit(loss)


def softmax_as_logits(is_mended):
    def loss(net, x, y):
        scores = net(x) if is_mended else net(x).softmax(1)  # here
        return -torch.distributions.Categorical(logits=scores).log_prob(y).mean()

    fit(loss)


def sigmoid_twice(is_mended):
    def loss(net, x, y):
        scores = net(x) if is_mended else net(x).sigmoid()  # here
        return F.binary_cross_entropy_with_logits(scores.squeeze(1), (y == 0).float())

    fit(loss, Net(1))


def softmax_of_one(is_mended):
    def loss(net, x, y):
        chance = net(x).sigmoid() if is_mended else net(x).softmax(1)  # here
        return F.mse_loss(chance.squeeze(1), (y == 0).float())

    fit(loss, Net(1))


def dead_relu(is_mended):
    def loss(net, x, y):
        hidden = (F.leaky_relu if is_mended else F.relu)(net.stem(x))  # here
        return F.cross_entropy(net.head(hidden), y)

    net = Net()
    nn.init.constant_(net.stem.bias, -10.0)
    fit(loss, net)


def saturated_tanh(is_mended):
    def loss(net, x, y):
        raw = x + 5000
        hidden = net.stem((raw - raw.mean()) if is_mended else raw).tanh()  # here
        return F.cross_entropy(net.head(hidden), y)

    fit(loss)


def high_rate(is_mended):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), 0.01 if is_mended else 30)  # here
    fit(lambda net, x, _: F.mse_loss(net(x), x[:, :3]), net, optimizer)


MISTAKES = [
    (detached, "cut_graph", "without detaching"),
    (under_no_grad, "cut_graph", "out of torch.no_grad"),
    (through_item, "cut_graph", ".item() only to log"),
    (through_numpy, "cut_graph", "with tensors"),
    (wholly_through_numpy, "cut_graph", "with tensors"),
    (through_argmax, "cut_graph", "softmax"),
    (reentrant, "cut_graph", "use_reentrant=False"),
    (plain_list, "not_updated", "ModuleList"),
    (replaced_head, "not_updated", "make the optimizer after"),
    (optimizer_of_another_model, "not_updated", "the model that is trained"),
    (copied_after_the_optimizer, "not_updated", "the model that is trained"),
    (no_step, "not_updated", "step()"),
    (zeroed_too_late, "not_updated", "before backward"),
    (zero_rate, "not_updated", "above 0"),
    (rounded_away, "not_updated", "keep the parameters in f32"),
    (never_zeroed, "stale_gradients", "zero_grad()"),
    (column_against_targets, "broadcast_loss", "squeeze(1)"),
    (column_into_a_loss, "broadcast_loss", "squeeze(1)"),
    (softmax_twice, "double_activation", "before this softmax"),
    (softmax_as_logits, "double_activation", "before this softmax"),
    (sigmoid_twice, "double_activation", "before this sigmoid"),
    (softmax_of_one, "double_activation", "sigmoid"),
    (dead_relu, "dead_units", "leaky_relu"),
    (saturated_tanh, "dead_units", "normalise"),
    (high_rate, "loss_diverged", "lower the learning rate"),
]


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Using a target size")
@pytest.mark.parametrize(("program", "mechanism", "advice"), MISTAKES, ids=[it[0].__name__ for it in MISTAKES])
def test_a_mistake_is_found_at_its_line_and_its_advice_cures_it(program, mechanism, advice):
    answer = diagnosed(lambda: program(False))
    found = [answer.get(key) for key in ("verdict", "mechanism", "line")]
    assert found == ["suspect", mechanism, line_of(program)], answer
    assert advice in answer["advice"] and len(answer["failures"]) == 1
    assert gradtape.open().diagnose(harmless=f"test_learning.py:{answer['line']}")["verdict"] == "healthy"
    mended = diagnosed(lambda: program(True))
    assert (mended["verdict"], mended["notes"]) == ("healthy", []), mended


def test_the_parameters_are_named_and_the_command_exits_1():
    assert diagnosed(lambda: detached(False))["parameters"] == ["stem.weight", "stem.bias"]
    done = command("diagnose")
    assert done.returncode == 1 and "stem.weight and stem.bias feed the loss" in done.stdout
    assert f"--harmless test_learning.py:{line_of(detached)} " in done.stdout


def test_a_file_name_that_a_shell_would_obey_is_in_no_command():
    code = compile("fit(lambda net, x, y: F.cross_entropy(net(x).softmax(1), y))", "$(date).py", "exec")
    diagnosed(lambda: exec(code, {"fit": fit, "F": F}))
    text = command("diagnose").stdout
    assert "$(date).py:1" in text and "--harmless" not in text


def accumulation():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for number in range(70):
        classify(net, *batch()).backward()
        if number % 32 == 31:
            optimizer.step()
            optimizer.zero_grad()


def teacher():
    wise = Net()
    fit(lambda net, x, _: F.kl_div(net(x).log_softmax(1), wise(x).detach().softmax(1), reduction="batchmean"))


def frozen_stem():
    net = Net()
    net.stem.requires_grad_(False)
    fit(classify, net)


def unused_branch():
    net = Net()
    net.spare = nn.Linear(4, 4)
    fit(classify, net)


def pairwise():
    def loss(net, x, y):
        scores = net(x).squeeze(1)
        return (F.softplus(scores[:, None] - scores) * (y[:, None] < y)).mean()

    fit(loss, Net(1))


def distances_of_two_towers():
    def loss(towers, x, _):
        u, v = (tower(x) for tower in towers)
        return F.cross_entropy(-(u.square().sum(1, keepdim=True) + v.square().sum(1) - 2 * u @ v.T), torch.arange(16))

    fit(loss, nn.ModuleList([Net(), Net()]))


def warm_up_from_zero():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    fit(classify, net, optimizer)


def updates_by_hand():
    net = Net()
    for _ in range(STEPS):
        classify(net, *batch()).backward()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.1 * parameter.grad
        net.zero_grad()


def lbfgs():
    net, data = Net(), batch()
    optimizer = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = classify(net, *data)
        loss.backward()
        return loss

    for _ in range(10):
        optimizer.step(closure)


def log_softmax_twice():
    fit(lambda net, x, y: F.cross_entropy(net(x).log_softmax(1), y))


HEALTHY = [accumulation, teacher, frozen_stem, unused_branch, pairwise, warm_up_from_zero, updates_by_hand, lbfgs]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("program", [*HEALTHY, log_softmax_twice, distances_of_two_towers])
def test_what_only_looks_odd_is_healthy(program):
    answer = diagnosed(program)
    assert (answer["verdict"], answer["notes"]) == ("healthy", []), answer


def test_a_whole_model_in_no_optimizer_is_a_note():
    judge = nn.Linear(3, 1)
    answer = diagnosed(lambda: fit(lambda net, x, _: judge(net(x)).square().mean()))
    assert answer["verdict"] == "healthy"
    assert len(answer["notes"]) == 1 and "no optimizer updates them" in answer["notes"][0]


def test_a_teacher_in_the_optimizer_is_a_note():
    pair = nn.ModuleList([Net(), Net()])
    answer = diagnosed(lambda: fit(lambda pair, x, _: F.mse_loss(pair[0](x), pair[1](x).detach()), pair))
    assert answer["verdict"] == "healthy"
    assert len(answer["notes"]) == 1 and "never get a gradient" in answer["notes"][0]


def compiled_detach():
    @torch.compile(backend="aot_eager")
    def loss(net, x, y):
        hidden = net.stem(x).tanh().detach()  # here
        return F.cross_entropy(net.head(hidden), y)

    fit(loss)


def compiled_softmax():
    @torch.compile(backend="aot_eager")
    def loss(net, x, y):
        chances = net(x).softmax(1)  # here
        return F.cross_entropy(chances, y)

    fit(loss)


def compiled_broadcast():
    @torch.compile(backend="aot_eager")
    def loss(net, x, _):
        return (net(x) - x[:, 0]).square().mean()  # here

    fit(loss, Net(1))


def compiled_relu_that_dies_later():
    @torch.compile(backend="aot_eager")
    def forward(net, x):
        return net.head(net.stem(x).relu())  # here

    net = Net()
    for bias in (0.0, -10.0):
        nn.init.constant_(net.stem.bias, bias)
        fit(lambda net, x, y: F.cross_entropy(forward(net, x), y), net)


@pytest.mark.parametrize(
    ("program", "mechanism"),
    [
        (compiled_detach, "cut_graph"),
        (compiled_softmax, "double_activation"),
        (compiled_broadcast, "broadcast_loss"),
        (compiled_relu_that_dies_later, "dead_units"),
    ],
)
def test_a_mistake_in_compiled_code(program, mechanism):
    torch.compiler.reset()
    answer = diagnosed(program)
    assert [answer.get("mechanism"), answer.get("line")] == [mechanism, line_of(program)], answer


@pytest.mark.parametrize("case", cases_in("silent", "errors"), ids=lambda case: case.name)
def test_case(case, warm):
    answer, _ = assert_known_answer(case)
    if answer["verdict"] == "suspect":
        assert ask("report")["bytes"] < 1_000_000
        assert case.mistakes_in(ask("diagnose", "bug.tape")) == []


ENDLESS = """
    import os, time, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0001)
    while not os.path.exists("enough"):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if time.process_time() > 300:
            os._exit(1)
"""


# Before a large keyframe, the recorder notes a new NaN as a suspected harm.
AFTER_A_HARMLESS_NAN = ENDLESS.replace("Linear(4, 1)", "Linear(4, 1_200_000); shifts = iter([0, 0, 9])").replace(
    "model(torch.randn(8, 4))", "model((torch.rand(1, 4) - next(shifts, 0)).sqrt().nan_to_num())"
)


@pytest.mark.parametrize(
    ("is_launched", "program"),
    [(True, ENDLESS), (False, ENDLESS), (True, AFTER_A_HARMLESS_NAN)],
    ids=["launched", "by a variable", "after a harmless NaN"],
)
def test_a_certain_finding_is_printed_while_the_run_goes_on(is_launched, program, warm, monkeypatch):
    if not is_launched:
        monkeypatch.setenv("GRADTAPE_RECORD", "run.tape")
    start = [COMMAND, "record"] if is_launched else [sys.executable]
    with subprocess.Popen([*start, script(program)], stderr=subprocess.PIPE, text=True) as process:
        warning = next(line for line in process.stderr if "suspect" in line)
        is_running = process.poll() is None
        Path("enough").touch()
        rest = process.stderr.read()
    assert is_running and "this run is suspect, at train.py:7." in warning and "zero_grad" in warning
    assert "this run is suspect" not in rest and "Suspect." in rest
