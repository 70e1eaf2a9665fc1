"""Running out of memory under a limit: the cause, the line to change, what would fit, and the replay."""

import runpy
import signal
import weakref
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtape
from commands import ask, command, failure_of, line_of, recorded, script
from corpus import cases_in

MIB = 1 << 20
CASES = {case.name.removeprefix("memory/"): case for case in cases_in("memory")}


@pytest.mark.parametrize("name", CASES)
def test_case(name, warm):
    case = CASES[name]
    case.put_in(Path())
    done = command(*case.command)
    answer = ask("diagnose")
    assert (case.mistakes_in(answer), done.returncode) == ([], case.raises), done.stderr
    if answer["verdict"] == "healthy":
        assert answer["memory"]["warning"] is None
        return
    assert "torch.OutOfMemoryError" in done.stderr
    assert answer["holders"] and answer["memory"]["step"] == answer["step"]
    assert_runs_out_again(answer)


def assert_runs_out_again(answer, *args):
    replay = ask("replay", "--backend", "engine", *args)
    assert (replay["result"], replay["reproduced"]) == ("identical", True), replay
    assert (replay["memory"]["refused"]["op"], replay["step"]) == (answer["op"], answer["step"])


def ran_out(program, limit):
    answer = failure_of(program, torch.OutOfMemoryError, memory_limit=limit)
    assert (answer["verdict"], len(answer["failures"])) == ("oom", 1)
    assert_runs_out_again(answer)
    return answer


def mlp(width=256, depth=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def fit(model, loss_of, steps, after=lambda step: None, optimizer=torch.optim.SGD):
    optimizer = optimizer(model.parameters(), lr=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()
        after(step)


def test_the_limit_is_exact_and_a_refused_tensor_takes_nothing():
    with gradtape.record(quiet=True, memory_limit="3KiB"):
        held = [torch.ones(512), torch.ones(256)]
        held[0].add_(1)[1:].view(-1)
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 4 bytes"):
            torch.ones(1)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 60, dtype=torch.uint8)
        del held[0]
        torch.ones(512)
    assert torch.ones(MIB).sum() == MIB


def test_a_limit_that_is_no_size_is_refused():
    with pytest.raises(ValueError, match="8GiB"), gradtape.record(memory_limit="lots"):
        pass
    assert "8GiB" in command("record", "--memory-limit", "lots", script("")).stderr


def test_main_memory_that_runs_out_is_diagnosed_with_no_limit():
    def program():
        torch.empty(1 << 60, dtype=torch.uint8)  # here

    with pytest.raises(RuntimeError, match="allocate"), gradtape.record(quiet=True):
        program()
    answer = gradtape.open().diagnose()
    assert (answer["cause"], answer["holders"][0]["line"]) == ("peak", line_of(program))
    assert_runs_out_again(answer)


def test_a_search_for_the_batch_size_is_recorded_and_goes_on():
    model, sizes = mlp(), []

    def program():
        for size in (8192, 4096, 256):
            batch = torch.randn(size, 256)
            try:
                fit(model, lambda _, batch=batch: model(batch).sum(), steps=3)
                sizes.append(size)
            except torch.OutOfMemoryError:
                dropped = weakref.ref(batch)
                del batch
            else:
                assert dropped() is None, "looking for variables kept one alive"

    trace = recorded(program, memory_limit=10 * MIB)
    answer = trace.diagnose(failure=2)
    assert (sizes, trace.info()["steps"]) == ([256], 3)
    assert [failure["verdict"] for failure in answer["failures"]] == ["oom", "oom"]
    assert "f32[4096, 256]" in answer["explanation"] and "caught" in answer["explanation"]
    assert_runs_out_again(answer, "--failure", 2)
    for backend in ("torch", "engine"):
        assert command("replay", "--step", 0, "--failure", 1, "--backend", backend).returncode == 0


def test_a_peak_is_divided_by_kind_and_by_module():
    def program():
        model = nn.ModuleDict({"small": nn.Linear(64, 512, bias=False), "large": nn.Linear(512, 2048, bias=False)})
        rows = [4, 4, 4, 4096]
        loss_of = lambda step: model["large"](model["small"](torch.randn(rows[step], 64))).sum()  # noqa: E731
        fit(model, loss_of, steps=4, optimizer=torch.optim.Adam)

    answer = ran_out(program, 32 * MIB)
    weights = 4 * (64 * 512 + 512 * 2048)
    kinds, modules = ({it["name"]: it["bytes"] for it in answer["memory"][key]} for key in ("kinds", "modules"))
    assert (answer["cause"], answer["step"], answer["module"]) == ("peak", 3, "large")
    assert (kinds["parameter"], kinds["optimizer_state"] - 8) == (weights, 2 * weights)
    assert sum(kinds.values()) == sum(modules.values()) == answer["memory"]["peak_bytes"]
    assert modules["large"] - 4 == 3 * 4 * 512 * 2048 + 32 * MIB
    assert "f32[4096, 64] where the most was f32[4, 64]" in answer["explanation"]


def test_a_longer_sequence_is_named():
    def program():
        cell, lengths = nn.RNNCell(8, 256), [5, 7, 6, 300]

        def loss_of(step):
            state = None
            for _ in range(lengths[step]):
                state = cell(torch.randn(64, 8), state)
            return state.sum()

        fit(cell, loss_of, steps=4)

    assert "tensors where the most was 7." in ran_out(program, 8 * MIB)["explanation"]


def test_an_accidental_broadcast_is_named():
    def program():
        model = nn.Linear(4, 1)
        fit(model, lambda _: (model(torch.randn(2000, 4)) - torch.randn(2000)).square().mean(), steps=1)

    assert "f32[2000, 1] and f32[2000] broadcast to [2000, 2000]" in ran_out(program, 8 * MIB)["explanation"]


def test_a_gradient_counts_at_its_parameters_line():
    def program():
        model = nn.Linear(1024, 1024)  # here
        fit(model, lambda _: model(torch.randn(2, 1024)).sum(), steps=1)

    answer = ran_out(program, 6 * MIB)
    assert (answer["phase"], answer["holders"][0]["line"]) == ("backward", line_of(program))
    assert answer["holders"][0]["bytes"] >= 8 * MIB


def one_long_chain():
    cell, state = nn.RNNCell(8, 256), None
    for _ in range(200):
        state = cell(torch.randn(64, 8), state)


def growing_batches():
    model, last = mlp(), {}

    def loss_of(step):
        last["output"] = model(torch.randn(64 * (step + 1), 256))
        return last["output"].sum()

    fit(model, loss_of, steps=100)


def spike_beside_a_full_buffer():
    model, buffer = mlp(), deque(maxlen=8)
    loss_of = lambda step: model(torch.randn(2048 if step == 20 else 8, 256)).sum()  # noqa: E731
    fit(model, loss_of, steps=21, after=lambda _: buffer.append(torch.randn(MIB // 8)))


def spike_beside_a_small_leak():
    model, kept = mlp(), []
    loss_of = lambda step: model(torch.randn(4096 if step == 20 else 8, 256)).sum()  # noqa: E731
    fit(model, loss_of, steps=21, after=lambda _: kept.append(torch.randn(4096)))


def data_set_on_the_device():
    model, batches = mlp(), [torch.randn(256, 256) for _ in range(28)]
    fit(model, lambda step: model(batches[step]).sum(), steps=2)


@pytest.mark.parametrize(
    "program",
    [one_long_chain, growing_batches, spike_beside_a_full_buffer, spike_beside_a_small_leak, data_set_on_the_device],
)
def test_what_only_looks_like_a_leak_is_a_peak(program):
    assert ran_out(program, 8 * MIB)["cause"] == "peak"


def summed_validation_loss():
    model, total = mlp(), 0
    for _ in range(100):
        loss = model(torch.randn(256, 256)).sum()
        total = total + loss  # here


def listed_side_losses():
    model, history = mlp(), {"side": []}

    def after(_):
        side = model(torch.randn(256, 256)).sum()  # here
        history["side"].append(side)

    fit(model, lambda _: model(torch.randn(8, 256)).sum(), steps=100, after=after)


def kept_features_beside_a_harmless_sum():
    model, features, total = mlp(), [], torch.zeros(())

    def loss_of(_):
        nonlocal total
        hidden = model[0](torch.randn(256, 256))  # here
        features.append(hidden.detach())
        loss = model[1](hidden).sum()
        total = total + loss
        return loss

    fit(model, loss_of, steps=100)


def carried_state():
    cell, head, carried = nn.GRUCell(8, 128), nn.Linear(128, 1), torch.zeros(128, 128)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    for _ in range(100):
        carried = cell(torch.randn(128, 8), carried)  # here
        head(carried).sum().backward(retain_graph=True)
        optimizer.step()


def rare_snapshots():
    model, snapshots = mlp(), []

    def after(step):
        if step % 7 == 0:
            snapshots.append(torch.randn(MIB // 4))  # here

    fit(model, lambda _: model(torch.randn(64, 256)).sum(), steps=100, after=after)


def concatenated_outputs():
    class Meter:
        seen = torch.empty(0, 256)

    model, meter = mlp(), Meter()
    with torch.no_grad():
        for _ in range(100):
            meter.seen = torch.cat([meter.seen, model(torch.randn(128, 256))])  # here


def kept_slices():
    model, firsts = mlp(), []
    with torch.no_grad():
        for _ in range(100):
            output = model(torch.randn(256, 256))
            firsts.append(output[0])  # here


@pytest.mark.parametrize(
    ("program", "way", "variable"),
    [
        (summed_validation_loss, "graph", "total"),
        (listed_side_losses, "graph", "history['side']"),
        (kept_features_beside_a_harmless_sum, "collection", "features"),
        (carried_state, "graph", "carried"),
        (rare_snapshots, "collection", "snapshots"),
        (concatenated_outputs, "concatenation", "meter.seen"),
        (kept_slices, "view", "firsts"),
    ],
)
def test_a_leak_is_placed_at_the_tensor_that_is_kept(program, way, variable):
    answer = ran_out(program, 8 * MIB)
    assert (answer["cause"], answer["holders"][0]["line"]) == ("leak", line_of(program)), answer["explanation"]
    assert (answer["memory"]["leak"]["way"], answer["memory"]["leak"]["variable"]) == (way, variable)


def keeps(container, steps, clear_every=None):
    model = mlp()

    def after(step):
        if clear_every and step % clear_every == 0:
            container.clear()
        container.append(torch.randn(MIB // 16))

    return lambda: fit(model, lambda _: model(torch.randn(8, 256)).sum(), steps, after)


def test_a_leak_that_ended_well_is_warned_of_with_the_steps_left():
    answer = recorded(keeps([], steps=20)).diagnose(memory_limit="16MiB")
    leak = answer["memory"]["leak"]
    assert (answer["verdict"], leak["variable"], leak["per"]) == ("healthy", "container", "step")
    assert leak["growth_bytes"] == pytest.approx(MIB / 4, rel=0.06)
    assert "Leak: " in command("diagnose").stdout
    assert ran_out(keeps([], steps=100), "16MiB")["step"] == pytest.approx(20 + leak["steps_left"], abs=3)


@pytest.mark.parametrize(("container", "clear_every"), [(deque(maxlen=22), None), ([], 15)])
def test_memory_that_levels_off_gets_no_warning(container, clear_every):
    assert recorded(keeps(container, 30, clear_every)).diagnose()["memory"]["warning"] is None


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="this system has no SIGKILL")
def test_a_killed_run_shows_its_leak():
    program = """
        import os, signal, time, torch
        model, outputs = torch.nn.Linear(256, 256), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            output = model(torch.randn(256, 256))
            output.sum().backward()
            optimizer.step()
            outputs.append(output)
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert command("record", script(program)).returncode == 128 + signal.SIGKILL
    leak = ask("diagnose")["memory"]["leak"]
    assert (leak["kept"]["line"], leak["variable"]) == (6, "outputs")


def estimate(answer, kind):
    return next(remedy for remedy in answer["memory"]["remedies"] if remedy["kind"] == kind)


def measured_peak(program):
    """By PyTorch's profiler, with nothing recording."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        program()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def deep_run(rows=2048, checkpoints=False):
    def block():
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    model = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(8))})

    def loss_of(_):
        x = torch.randn(rows, 64)
        for layer in model["blocks"]:
            x = x + (checkpoint(layer, x, use_reentrant=False) if checkpoints else layer(x))
        return x.square().mean()

    fit(model, loss_of, steps=2, optimizer=torch.optim.Adam)


def test_the_peak_is_what_the_profiler_measures():
    assert recorded(deep_run).diagnose()["memory"]["peak_bytes"] == pytest.approx(measured_peak(deep_run), rel=0.05)


def test_the_estimate_for_checkpointing_holds():
    remedy = estimate(recorded(deep_run).diagnose(memory_limit="24MiB"), "checkpoint")
    assert remedy["change"] == "checkpoint each module in blocks"
    assert remedy["estimated_peak_bytes"] == pytest.approx(measured_peak(lambda: deep_run(checkpoints=True)), rel=0.1)


def test_the_estimate_for_a_smaller_batch_holds():
    remedy = estimate(recorded(deep_run).diagnose(memory_limit="16MiB"), "smaller_batch")
    assert remedy["change"] == "use a quarter of the batch"
    assert remedy["estimated_peak_bytes"] == pytest.approx(measured_peak(lambda: deep_run(rows=512)), rel=0.1)


def test_the_estimate_for_dropping_a_reference_holds():
    def program(keep):
        model, total = mlp(), 0
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(30):
            side = model(torch.randn(512, 256)).square().mean()
            optimizer.zero_grad()
            model(torch.randn(64, 256)).sum().backward()
            optimizer.step()
            total += keep(side)

    remedy = estimate(ran_out(lambda: program(lambda side: side), 24 * MIB), "drop_reference")
    mended = measured_peak(lambda: program(torch.Tensor.item))
    assert remedy["estimated_peak_bytes"] == pytest.approx(mended, rel=0.1)


@pytest.mark.parametrize(
    ("case", "leaking", "mended"),
    [
        ("conv_validation", "outputs.append(logits)", "outputs.append(logits.detach())"),
        ("sentence_vectors", "sentence.detach()", "sentence.detach().clone()"),
        ("stream_rnn", "model(window, state)", "model(window, state.detach())"),
    ],
)
def test_the_estimate_for_a_case_holds_once_its_line_is_changed(case, leaking, mended):
    text = CASES[case].script.read_text()
    answer = ran_out(lambda: runpy.run_path(script(text)), CASES[case].expected["memory_limit"])
    measured = measured_peak(lambda: runpy.run_path(script(text.replace(leaking, mended))))
    assert estimate(answer, "drop_reference")["estimated_peak_bytes"] == pytest.approx(measured, rel=0.1)


def test_replay_looks_beyond_the_failure_that_ends_a_trace():
    def longer_batch():
        model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh())))
        fit(model, lambda step: model(torch.randn(4096 if step == 3 else 4, 64)).sum(), steps=4)

    ran_out(longer_batch, 4 * MIB)
    tight, roomy = (command("replay", "--memory-limit", size * MIB) for size in (6, 16))
    assert (tight.returncode, roomy.returncode) == (1, 0) and tight.stdout.startswith("It may not fit"), tight.stdout

    def leak():
        model, kept = nn.Linear(4, 1), []
        fit(model, lambda step: kept.append(torch.ones(MIB // 4)) or model(torch.ones(4)).sum(), steps=20)

    ran_out(leak, 10 * MIB)
    assert ask("replay", "--memory-limit", 30 * MIB)["memory"]["steps_left"] in (18, 19, 20)


def test_replay_says_whether_another_device_would_do():
    peak = recorded(deep_run).diagnose()["memory"]["peak_bytes"]
    fits, too_small = (command("replay", "--memory-limit", size) for size in (peak, peak - 1))
    assert (fits.returncode, too_small.returncode) == (0, 1), fits.stdout + too_small.stdout
    assert fits.stdout.startswith("It fits.") and too_small.stdout.startswith("It does not fit.")
    foreseen = ask("replay", "--memory-limit", peak // 2)["memory"]["refused"]
    answer = ran_out(deep_run, peak // 2)
    assert all(foreseen[key] == answer[key] for key in ("step", "op", "module", "line"))


def test_a_dense_gcn_of_40000_nodes_runs_out_of_32_gib_on_shapes_alone():
    def program():
        with torch.device("meta"):
            layers = nn.ModuleList([nn.Linear(128, 64), nn.Linear(64, 8)])
            logits = nn.Parameter(torch.zeros(40_000, 40_000))
            x = torch.randn(40_000, 128)
            adjacency = logits.sigmoid()
            adjacency = adjacency / adjacency.sum(1, keepdim=True)
            for layer in layers:
                x = (adjacency @ layer(x)).relu()
            x.sum().backward()

    answer = ran_out(program, "32GiB")
    assert (answer["cause"], answer["phase"]) == ("peak", "backward")
    assert answer["memory"]["requested_bytes"] == 4 * 40_000**2
    assert gradtape.open().info()["bytes"] < MIB
    assert command("replay", "--memory-limit", "80GiB").returncode == 0


def test_the_estimate_for_a_large_batch_leaves_out_the_optimizers_temporaries():
    def program():
        layers = [nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)]
        optimizer = torch.optim.Adam((model := nn.Sequential(*layers)).parameters())
        for rows in (128, 128, 128, 4096):
            loss = model(torch.randn(rows, 64)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    failure_of(program, torch.OutOfMemoryError, memory_limit="24MiB")
    estimated = ask("replay", "--memory-limit", "1GiB")["memory"]["estimated_peak_bytes"]
    assert estimated == pytest.approx(measured_peak(program), rel=0.1)
