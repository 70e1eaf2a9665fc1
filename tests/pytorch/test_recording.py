"""What the trace says of each op: its phase, module, line, forward op and step."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtape
from commands import diagnosed, line_of, recorded
from support import assert_replays, small_model, train


def ops_named(source, name, **facts):
    wanted = [op for op in source.ops() if op.name.split(".")[1] == name]
    return [op for op in wanted if all(getattr(op, key) == value for key, value in facts.items())]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.GELU())
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.encoder(x))  # here


def test_ops_have_phase_module_line_and_parameter_names():
    step = recorded(lambda: train(model=Network())).steps[2]
    first, second = ops_named(step, "addmm")
    assert (first.phase, first.module, second.module) == ("forward", "encoder.0", "head")
    assert (first.file, first.line) == (__file__, line_of(Network))
    assert first.source.strip().startswith("return self.head(")
    assert [tensor.label for tensor in first.inputs] == ["parameter encoder.0.bias", None, "parameter encoder.0.weight"]
    update = ops_named(step, "add_", phase="optimizer")[0]
    assert [tensor.label for tensor in update.inputs] == [
        "parameter encoder.0.weight",
        "the gradient of encoder.0.weight",
    ]
    assert update.arguments["alpha"] == -0.01


def test_a_package_whose_import_is_blocked_does_not_stop_the_recording(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", None)
    assert ops_named(recorded(train), "addmm")


def test_a_backward_op_links_to_its_forward_op_and_takes_its_place():
    trace = recorded(lambda: train(model=Network()))
    (forward,), (backward,) = ops_named(trace.steps[1], "gelu"), ops_named(trace.steps[1], "gelu_backward")
    assert (backward.phase, backward.module, backward.line) == ("backward", "encoder.1", line_of(Network))
    assert trace.op(backward.forward) == forward


def test_double_backward_links_to_the_backward_op_that_it_differentiates():
    def program():
        x = torch.randn(3, requires_grad=True)
        y = x.tanh().sum()  # here
        (gradient,) = torch.autograd.grad(y, x, create_graph=True)
        gradient.square().sum().backward()

    trace = recorded(program)
    first, *_ = ops_named(trace, "tanh_backward")
    second = [op for op in trace.ops() if op.forward == first.id]
    assert second
    assert {(op.phase, op.line) for op in second} == {("backward", line_of(program))}


def test_an_in_place_op_on_a_view_keeps_its_own_line_in_backward():
    def loss(model, x, step):
        y = model(x) * 0 + (step != 2)
        y[1:].sqrt_()  # here
        return y.mean()

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["phase"], answer["line"]) == (2, "backward", line_of(loss))


def test_a_module_has_its_full_path_though_only_its_child_is_called():
    answer = recorded(lambda: train(lambda model, x, _: model.head(model.encoder(x)).mean(), model=Network()))
    assert [op.module for op in ops_named(answer.steps[0], "addmm")] == ["encoder.0", "head"]


def test_a_gradient_hook_is_blamed_at_its_own_line():
    def program():
        model = small_model()
        model[0].weight.register_hook(lambda gradient: gradient / 0)  # here
        train(model=model)

    answer = diagnosed(program)
    assert (answer["phase"], answer["line"]) == ("backward", line_of(program))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_op_is_blamed_in_the_forward_pass(reentrant):
    class Guarded(nn.Module):
        def forward(self, x):
            return torch.where(x > 20, x, x.exp())  # here

    def loss(model, x, step):
        return checkpoint(model["guard"], model["body"](x) + (200 if step == 2 else 0), use_reentrant=reentrant).mean()

    answer = diagnosed(lambda: train(loss, model=nn.ModuleDict({"body": small_model(), "guard": Guarded()})))
    assert (answer["step"], answer["phase"], answer["op"]) == (2, "forward", "aten.exp.default")
    assert (answer["line"], answer["module"]) == (line_of(Guarded), "guard")
    assert_replays()


def test_accumulation_makes_passes_and_the_micro_batch_is_named():
    def program():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in range(12):
            x = (torch.rand(6, 4) - int(batch == 2 * 4 + 1)).sqrt()
            model(x).mean().backward()
            if batch % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

    trace = recorded(program)
    assert [len(step.passes) for step in trace.steps[:3]] == [4, 4, 4]
    answer = trace.diagnose()
    assert (answer["step"], answer["micro_batch"]) == (2, 1)
    assert_replays()


def test_a_pass_has_its_loss_and_gradient_norm():
    expected = []

    def program():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for _ in range(3):
            loss = model(torch.randn(6, 4)).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            expected.extend([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.01).item(), 64])
            scaler.step(optimizer)
            scaler.update()

    passes = [step.passes[0] for step in recorded(program).steps[:3]]
    found = [figure for each in passes for figure in (each.loss, each.gradient_norm, each.loss_scale)]
    assert found == pytest.approx(expected, rel=1e-5)


def test_of_two_optimizers_that_take_turns_the_first_counts():
    def program():
        generator, critic = nn.Linear(4, 4), small_model()
        optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
        for step in range(5):
            fake = generator((torch.rand(6, 4) - int(step == 3)).log())
            for optimizer, seen in zip(optimizers, (fake.detach(), fake), strict=True):
                optimizer.zero_grad()
                critic(seen).mean().backward()
                optimizer.step()

    answer = diagnosed(program)
    assert (answer["step"], answer["coverage"]["steps"], len(answer["failures"])) == (3, 5, 1)
    assert_replays()


def update_in_place(weight, gradient):
    with torch.no_grad():
        weight -= 0.1 * gradient
    return weight


def update_through_data(weight, gradient):
    weight.data = weight.data - 0.1 * gradient
    return weight


def update_by_replacing(weight, gradient):
    return (weight.detach() - 0.1 * gradient).requires_grad_()


@pytest.mark.parametrize("update", [update_in_place, update_through_data, update_by_replacing])
@pytest.mark.parametrize("by_grad", [False, True], ids=["backward", "grad"])
def test_with_no_optimizer_each_use_of_the_gradients_is_a_step(update, by_grad):
    def program():
        weight = torch.randn(4, 1, requires_grad=True)
        for step in range(6):
            x = (torch.rand(6, 4) - int(step == 4)).sqrt()  # here
            loss = (x @ weight).square().mean()
            weight.grad = None
            gradient = torch.autograd.grad(loss, weight)[0] if by_grad else (loss.backward() or weight.grad)
            weight = update(weight, gradient)

    answer = diagnosed(program)
    assert (answer["step"], answer["line"], answer["coverage"]["steps"]) == (4, line_of(program), 6)
    assert_replays()


def test_a_closure_runs_forward_and_backward_inside_the_step():
    def program():
        model, x = small_model(), torch.randn(6, 4)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)

    trace = recorded(program)
    assert trace.info()["steps"] == 2
    assert {op.phase for op in ops_named(trace, "tanh")} == {"forward"}
    assert {op.phase for op in ops_named(trace, "tanh_backward")} == {"backward"}
    assert {op.phase for op in ops_named(trace, "dot")} == {"optimizer"}


def test_a_step_that_calls_its_parents_counts_once():
    class Wrapped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD(small_model().parameters())
    assert recorded(lambda: train(optimizer=Wrapped)).info()["steps"] == 5


def test_after_a_resume_the_optimizers_own_step_is_given_too():
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model=model, optimizer=lambda _: optimizer, steps=7)

    def loss(model, x, step):
        return (model(x) + (9 if step != 2 else -9)).log().mean()

    answer = diagnosed(lambda: train(loss, model=model, optimizer=lambda _: optimizer))
    assert (answer["step"], answer["trainer_step"]) == (2, 9)
    assert_replays()


def test_training_in_another_thread_is_recorded():
    def loss(model, x, step):
        return (model(x) * 0 + (step != 3)).sqrt().mean()  # here

    def program():
        thread = threading.Thread(target=train, args=[loss])
        thread.start()
        thread.join()

    answer = diagnosed(program)
    assert (answer["step"], answer["line"]) == (3, line_of(loss))
    assert_replays()


def test_threads_that_train_at_once_each_keep_their_own_links():
    def program():
        losses = [lambda model, x, _: model(x).sin().mean(), lambda model, x, _: model(x).exp().mean()]
        threads = [threading.Thread(target=train, args=[loss], kwargs={"steps": 50}) for loss in losses]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    trace = recorded(program)
    assert trace.diagnose()["verdict"] == "healthy"
    assert [trace.op(op.forward).name for op in ops_named(trace, "cos")] == ["aten.sin.default"] * 50


def test_a_forward_pass_in_a_fresh_thread_keeps_its_links():
    def forward(model, x, step):
        y = model(x) * 0 + (step != 3) if step % 2 else model(x).exp().sin().abs()
        return y.sqrt()  # here

    def loss(*arguments):
        with ThreadPoolExecutor() as pool:
            return pool.submit(forward, *arguments).result().mean()

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["line"], answer["derivative_of"]) == (3, line_of(forward), "sqrt")


def test_marks_are_kept_with_their_step():
    trace = recorded(lambda: train(lambda model, x, step: gradtape.mark(f"batch {step}") or model(x).mean(), steps=2))
    assert trace.info()["marks"] == [{"step": 0, "text": "batch 0"}, {"step": 1, "text": "batch 1"}]
    gradtape.mark("with no recording, this does nothing")
    assert len(gradtape.open().info()["marks"]) == 2


def test_a_pytorch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.10 or newer, and this is 2\.9\.1"), gradtape.record():
        pass
