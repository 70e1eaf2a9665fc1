"""PyTorch's own samples for its operators, forward and backward, each replayed with the recorded bits."""

import random

import pytest
import torch

from commands import ask, recorded
from engine.calls import differentiable

GROUPS, SAMPLES_OF_EACH = 8, 3
LEFT_OUT = {
    "sparse.mm": "its second result depends on whether an input requires a gradient, which a trace does not hold",
    "nn.functional.linear_cross_entropy": "it is a custom op that PyTorch defines on first use",
}


def pytest_generate_tests(metafunc):
    whole = metafunc.config.getoption("--full")
    metafunc.parametrize("group", range(GROUPS) if whole else random.Random(0).sample(range(GROUPS), 1))


def run_samples(operator):
    for sample in list(operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd))[
        :SAMPLES_OF_EACH
    ]:
        results = differentiable(operator(sample.input, *sample.args, **sample.kwargs))
        if results := [result for result in results if result.layout == torch.strided]:
            inputs = differentiable([sample.input, sample.args])
            # With the graph kept, all of it stays one pass, and so one keyframe.
            torch.autograd.grad(
                results, inputs, list(map(torch.ones_like, results)), allow_unused=True, create_graph=True
            )


@pytest.mark.filterwarnings("ignore")
def test_operators_replay(group):
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")]
    recorded(lambda: [run_samples(operator) for operator in usable[group::GROUPS] if operator.name not in LEFT_OUT])
    answer = ask("replay", "--step", 0, "--backend", "torch")
    assert (answer["result"], answer["skipped"], answer["substituted"]) == ("identical", 0, 0), answer
    assert answer["ops"] > 2000
