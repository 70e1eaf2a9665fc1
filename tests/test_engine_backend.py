"""The engine runs what it can of a PyTorch trace, and names what it cannot."""

import torch

from support import ask, recorded


def test_the_engine_replays_the_ops_that_it_has_and_names_the_others():
    def program():
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 12).reshape(4, 3))
        hidden = (torch.ones(2, 4) @ weight).t().tanh()
        torch.special.i0(hidden.detach())
        torch.nn.functional.dropout(hidden.detach())
        hidden.square().mean().backward()

    recorded(program)
    answer = ask("replay", "--backend", "engine")
    assert (answer["backend"], answer["device"]) == ("engine", "cpu")
    assert answer["result"] in ("identical", "close")
    assert answer["ops"] >= 8
    assert answer["notes"][0] == "The recording ran on PyTorch."
    assert "1 op did not run: the engine has no aten.i0.default." in answer["notes"]
    assert "1 op did not run: only PyTorch can draw the same random numbers." in answer["notes"]
    assert ask("replay")["backend"] == "torch"
