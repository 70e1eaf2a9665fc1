"""Questions about any run: its layers, its ops and their values, from the command and from Python."""

import pandas
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gradtape
from commands import ask, command, recorded, script
from support import train

STEPS = 10


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act, self.head = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)

    def forward(self, x, cuts=False):
        hidden = self.act(self.stem(x))
        return self.head(hidden.detach() if cuts else hidden)


def rms(tensor):
    return tensor.detach().square().mean().sqrt().item()


@pytest.fixture
def truth():
    """Records a run, and gives what PyTorch itself says of each step."""
    steps = []

    def program():
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(STEPS):
            x = torch.randn(6, 4)
            loss = net(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            weight = net.stem.weight
            steps.append({"x": x, "loss": loss, "before": weight.detach().clone(), "gradient": weight.grad.clone()})
            steps[-1] |= {"bias": net.stem.bias.detach().clone(), "rate": schedule.get_last_lr()[0]}
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()
            steps[-1]["after"] = weight.detach().clone()
            schedule.step()

    recorded(program)
    for step in steps:
        step["hidden"] = nn.functional.linear(step["x"], step["before"], step["bias"]).relu()
    return steps


def test_layers_have_the_figures_that_pytorch_gives(truth):
    layers = ask("layers", "run.tape")
    act = next(it for it in layers["modules"] if it["name"] == "act")
    weight = next(it for it in layers["parameters"] if it["name"] == "stem.weight")
    assert layers["steps"] == list(range(STEPS))
    for found, of_step in [
        (layers["loss"], lambda it: it["loss"].item()),
        (layers["learning_rate"], lambda it: it["rate"]),
        (act["output_rms"], lambda it: rms(it["hidden"])),
        (act["zero_share"], lambda it: (it["hidden"] == 0).float().mean().item()),
        (weight["weight_rms"], lambda it: rms(it["after"])),
        (weight["gradient_norm"], lambda it: it["gradient"].norm().item()),
    ]:
        assert found == pytest.approx([of_step(step) for step in truth], rel=1e-4)
    moves = {step: ratio for step, ratio in enumerate(weight["update_ratio"]) if ratio is not None}
    expected = {step: rms(truth[step]["after"] - truth[step]["before"]) / rms(truth[step]["after"]) for step in (0, 7)}
    assert moves == pytest.approx(expected, rel=1e-4)

    coverage = ask("diagnose")["coverage"]
    assert [coverage["first_loss"], coverage["last_loss"]] == [truth[at]["loss"].item() for at in (0, -1)]
    assert "The loss went from" in command("diagnose").stdout


def test_the_table_of_layers_marks_the_odd_ones_and_is_narrowed_by_names():
    recorded(lambda: train(lambda net, x, _: net(x, cuts=True).square().mean(), model=Net(), steps=STEPS))
    lines = {line.split()[0]: line for line in command("layers").stdout.splitlines() if line.strip()}
    assert lines["stem.weight"].endswith("<- no gradient") and "<-" not in lines["head.weight"]
    assert set("▁▂▃▄▅▆▇█") & set(lines["head.weight"])
    assert [it["name"] for it in ask("layers", "--odd")["parameters"]] == ["stem.weight", "stem.bias"]
    assert [it["name"] for it in ask("layers", "run.tape", "head.w")["parameters"]] == ["head.weight"]
    done = command("layers", "run.tape", "tail")
    assert done.returncode == 2 and "no module or parameter has tail" in done.stderr


def test_the_history_thins_with_age_and_outlasts_rotation():
    trace = recorded(lambda: train(model=Net(), steps=1500))
    steps = ask("layers", "run.tape")["steps"]
    assert steps[:8] == list(range(8)) and steps[-8:] == list(range(1492, 1500)) and len(steps) < 400
    assert {layer.step for layer in trace.layers("head.bias")} == set(steps)

    flags = "gpt --width 16 --layers 1 --batch 2 --length 16 --steps 1200 --max-size 2MB --record long.tape"
    assert command("train", *flags.split()).returncode == 0
    done = command("ops", "long.tape", "--step", 100)
    assert done.returncode == 2 and "rotated out" in done.stderr
    layers = ask("layers", "long.tape")
    assert (layers["steps"][0], layers["steps"][-1]) == (0, 1199)
    assert all(None not in parameter["gradient_norm"] for parameter in layers["parameters"])
    assert all(None not in module["output_rms"] and "#" not in module["name"] for module in layers["modules"])


def test_ops_are_searched_and_one_is_shown_with_its_values(truth):
    (op,) = ask("ops", "run.tape", "op:relu", "module:act")["ops"]
    assert (op["step"], op["name"]) == (STEPS - 1, "aten.relu.default")
    shown = ask("show", "run.tape", op["id"])
    assert shown["outputs"][0]["values"] == pytest.approx(truth[-1]["hidden"].flatten().tolist(), rel=1e-5)
    assert "[3, 0]" in command("show", "run.tape", op["id"]).stdout

    (op,) = ask("ops", "run.tape", "--step", 4, "op:relu")["ops"]
    assert f"{op['id']}   forward   aten.relu.default" in command("ops", "run.tape", "--step", 4, "op:relu").stdout
    shown = ask("show", "run.tape", op["id"], "--python", "none")
    assert "values" not in shown["outputs"][0] and "--keep 4" in shown["no_values"]
    for words, mistake in [
        ("ended before step 99", ["ops", "--step", 99]),
        ("no op 999999", ["show", "run.tape", 999999]),
    ]:
        done = command(*mistake)
        assert done.returncode == 2 and words in done.stderr


def test_every_place_has_the_id_of_its_op():
    trace = recorded(
        lambda: train(lambda model, x, step: (model(x) * (step != 2)).log().nan_to_num(0, 0, None).log().sum())
    )
    answer = trace.diagnose()
    places = [answer, *answer["path"], *answer["failures"]]
    assert [trace.op(place["id"]).name for place in places] == [place["op"] for place in places]
    with pytest.raises(gradtape.TraceError, match="no op -1"):
        trace.op(-1)


def test_chosen_steps_are_kept_and_so_is_the_last(warm):
    program = """
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    assert command("record", "--keep", "3, 7", script(program)).returncode == 0
    assert ask("info")["replayable_steps"] == [0, 3, 7, 11]
    assert ask("replay", "--step", 11, "--backend", "torch")["result"] == "identical"
    assert recorded(lambda: train(steps=9), keep=[5]).info()["replayable_steps"] == [0, 5, 8]
    done = command("record", "--keep", "3-7", "train.py")
    assert done.returncode == 2 and "such as 100,200" in done.stderr


def test_pandas_takes_ops_passes_and_layers(truth):
    trace = gradtape.open()
    ops = pandas.DataFrame(trace.steps[2].ops())
    assert ops[ops.module == "act"].name.iloc[0] == "aten.relu.default" and set(ops.step) == {2}
    passes = pandas.DataFrame(trace.passes()).set_index("step")
    assert list(passes.learning_rate[:STEPS]) == [step["rate"] for step in truth]
    norms = pandas.DataFrame(trace.layers()).pivot(index="step", columns="name", values="gradient_norm")
    assert list(norms["stem.weight"]) == pytest.approx([step["gradient"].norm().item() for step in truth], rel=1e-4)


def test_tensorboard_reads_the_export(truth):
    for _ in range(2):
        done = command("export", "--format", "tensorboard", "-o", "logs/run")
        assert done.returncode == 0, done.stderr
    events = EventAccumulator("logs/run").Reload()
    for tag, of_step in [
        ("run/loss", lambda it: it["loss"].item()),
        ("gradient_norm/stem.weight", lambda it: it["gradient"].norm().item()),
        ("output_rms/act", lambda it: rms(it["hidden"])),
    ]:
        assert {it.step: it.value for it in events.Scalars(tag)} == pytest.approx(
            dict(enumerate(map(of_step, truth))), rel=1e-4
        )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rate": 0.5}, "lr is 0.001 in A and 0.5 in B."),
        ({"cuts": True}, "stem.bias and stem.weight get no gradient in B."),
    ],
)
def test_diff_speaks_of_training(change, words):
    def record(path, rate=0.001, cuts=False):
        torch.manual_seed(0)
        with gradtape.record(path, quiet=True):
            train(lambda net, x, _: net(x, cuts).sum(), model=Net(), optimizer=lambda it: torch.optim.Adam(it, rate))

    record("a.tape")
    record("b.tape", **change)
    found = gradtape.diff("a.tape", gradtape.open("b.tape"))
    assert found["explanation"].startswith(words) and found == ask("diff", "a.tape", "b.tape")
    assert gradtape.diff("a.tape", "a.tape", tolerance="auto")["identical"]


def test_a_layer_that_was_replaced_before_it_ran_is_not_listed():
    def program():
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        net.head = nn.Linear(8, 1)
        for _ in range(3):
            net(torch.randn(6, 4)).mean().backward()
            optimizer.step()

    recorded(program)
    assert {it["name"] for it in ask("layers")["parameters"]} == {
        "stem.weight",
        "stem.bias",
        "head.weight",
        "head.bias",
    }
