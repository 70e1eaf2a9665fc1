"""Code that goes around the dispatcher: extensions, NumPy, compiled kernels and custom ops."""

import ctypes
import math
import struct

import numpy as np
import pytest
import torch

import gradtape
from commands import ask, command, diagnosed, python, recorded, script
from support import assert_replays, train


def write_like_an_extension(tensor, values, start=0):
    """Through the raw address, as C++ gets it, which no Python hook sees."""
    address = torch._C.TensorBase.data_ptr(tensor) + 4 * start
    ctypes.memmove(address, struct.pack(f"{len(values)}f", *values), 4 * len(values))


@pytest.mark.parametrize("allocate", [torch.empty, torch.zeros])
def test_a_healthy_extension_is_an_opaque_node_and_its_step_replays(allocate):
    def loss(model, x, step):
        filled = allocate(6, 1000)
        write_like_an_extension(filled, [step + index / 7 for index in range(6000)])
        return (model(x) * filled).mean()

    trace = recorded(lambda: train(loss))
    assert trace.diagnose()["verdict"] == "healthy"
    assert [op.step for op in trace.ops() if op.name == "gradtape.opaque"] == [0, 1, 2, 3, 4]
    assert_replays(reproduced=None, substituted=1)


@pytest.mark.parametrize("allocate", [torch.empty, torch.ones])
def test_a_nan_from_an_extension_is_not_blamed_on_unwritten_memory_or_the_next_op(allocate):
    def loss(model, x, step):
        filled = allocate(6, 1000)
        if allocate is torch.empty:
            write_like_an_extension(filled, [step + 0.5] * 6000)
        if step == 2:
            # One element, which no sample covers.
            write_like_an_extension(filled, [math.nan], start=100)
        return (model(x) * filled).mean()

    answer = diagnosed(lambda: train(loss))
    assert (answer["step"], answer["op"], answer["mechanism"]) == (2, None, "opaque")
    assert answer["elements"] == [[0, 100]]
    assert_replays(reproduced=False, substituted=1)


def test_one_element_changed_through_numpy_or_a_pointer_is_seen():
    def loss(model, x, step):
        shared, pointed = torch.ones(6, 1000), torch.ones(6, 1000)
        shared.numpy()[0, 100] = 2
        ctypes.c_float.from_address(pointed.data_ptr() + 400).value = 3
        return (model(x) * shared * pointed).mean()

    recorded(lambda: train(loss))
    assert_replays(reproduced=None, substituted=2)


def test_a_batch_buffer_that_numpy_refills_replays_with_its_latest_contents():
    def program():
        buffer = np.zeros((6, 4), np.float32)
        batch = torch.from_numpy(buffer)

        def loss(model, _, step):
            buffer[:] = 5 - 2 * step
            return model(batch.log()).mean()

        train(loss)

    assert diagnosed(program)["step"] == 3
    assert_replays(substituted=1)


CUSTOM_OP = """
    import torch

    @torch.library.custom_op("shop::root", mutates_args=())
    def root(x: torch.Tensor) -> torch.Tensor:
        open("ran", "w").close()
        return x.sqrt()
"""


def test_a_custom_op_runs_only_when_the_user_loads_it(tmp_path):
    script(CUSTOM_OP, "shop_ops.py")
    script("import torch, shop_ops\nprint(shop_ops.root(torch.randn(9).exp() - 1).mean().item())")
    command("record", "train.py")
    (tmp_path / "ran").unlink()
    answer = ask("diagnose")
    assert (answer["op"], answer["mechanism"]) == ("shop.root.default", "opaque")

    answer = assert_replays(reproduced=False, substituted=1)
    assert "--import" in answer["notes"][0]
    assert not (tmp_path / "ran").exists()
    assert_replays("--import", "shop_ops")
    assert (tmp_path / "ran").exists()
    done = command("replay", "--import", "no_such_module")
    assert done.returncode == 2
    assert "cannot import no_such_module" in done.stderr


COMPILED = """
    import sys
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())

    @torch.compile(fullgraph=True)
    def loss_of(x, offset):
        return (model(x) + offset).log().mean()

    @torch.compile(backend="eager")
    def finish(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.tolist(), loss.detach().numpy().tobytes()

    for step in range(4):
        print(finish(loss_of(torch.randn(6, 4), torch.tensor(-9.0 if step == int(sys.argv[1]) else 9.0))))
"""


def test_compiled_code_runs_as_it_would():
    done = command("record", "--quiet", script(COMPILED), -1)
    assert done.returncode == 0 and "gradtape" not in done.stderr, done.stderr
    assert done.stdout == python("train.py", "-1").stdout
    answer = ask("diagnose")
    assert (answer["verdict"], answer["coverage"]["steps"], answer["notes"]) == ("healthy", 4, [])


@pytest.mark.parametrize("flags", [[], ["--eager"]], ids=str)
def test_a_nan_in_compiled_code_has_its_op(flags):
    command("record", *flags, script(COMPILED), 2)
    answer = ask("diagnose")
    assert (answer["step"], answer["op"], answer["line"]) == (2, "aten.log.default", 12)
    assert any(op.run_again for op in gradtape.open().ops()) != bool(flags)


HIGHER_ORDER = """
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    torch.manual_seed(0)
    for _ in range(2):
        x = torch.randn(1, 2, 16, 16)
        print(flex_attention(x, x, x, score_mod=lambda score, b, h, q, k: score + q - k).sum().item())
        y = torch.randn(3, requires_grad=True)
        torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,)).sum().backward()
        print(y.grad.tolist())
"""


def test_flex_attention_and_cond_still_run():
    done = command("record", "--quiet", script(HIGHER_ORDER))
    assert done.returncode == 0, done.stderr
    assert done.stdout == python("train.py").stdout
    assert done.stderr.count("flex_attention is recorded as one op") == 1
    assert done.stderr.count("cond is recorded as one op") == 1
    assert ask("diagnose")["verdict"] == "healthy"
