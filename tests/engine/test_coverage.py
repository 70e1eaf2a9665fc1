"""That the engine has the ops that it promises, as PyTorch itself lists them, and replays PyTorch's samples of them."""

import functools
import itertools
import random
import re

import pytest
import torch

from commands import TESTS, assert_close_on_engine, recorded
from engine.calls import PLACEMENT, differentiable, overload, parameters
from gradtape._torch._schema import describe

pytestmark = pytest.mark.filterwarnings("ignore")

GROUPS, SAMPLES_OF_EACH = 6, 4
PRODUCTS = re.compile(
    r"(add|badd)?b?m[mv]$|addr$|v?dot$|matmul|outer|inner|kron|einsum|tensordot|cross|linalg\.(multi_dot|vecdot|cross)"
)
# The parts of torch.nn.functional that are neither a loss, an activation nor a norm, and that the engine lacks.
LACKING = re.compile(r"nn\.functional\.(fractional_max|max_unpool|channel_shuffle|interpolate|linear_cross)")
# Only complex tensors are conjugated, and only a compiler copies or zeroes a list out of place.
LEFT_OUT = re.compile(r"conj|_foreach_(copy|zero)\.")


def placeholder(kind):
    if kind.startswith("Optional"):
        return None
    if kind.startswith("List["):
        return [placeholder(kind[5:-1])]
    return {"Tensor": torch.zeros(1), "float": 0.0, "bool": False, "str": ""}.get(kind, 0)


def complaint(engine, name):
    """Why a call of this overload would not run, whatever its values. A replay needs no view and no plain number."""
    schema = describe(overload(name))
    if "result" not in schema.produces and not {"update", "overwrite"} & set(schema.access):
        return None
    if not any("Tensor" in str(it.type) for it in overload(name)._schema.returns) and schema.produces:
        return None
    taken = {key: it for key, it in parameters(name).items() if not it.is_out and key not in PLACEMENT}
    arguments = {
        key: it.default_value if it.has_default_value() else placeholder(str(it.type)) for key, it in taken.items()
    }
    error = engine.call(f"lower {name}", arguments).get("error")
    return error and f"{name}: {error}"


def test_it_has_the_ops_of_ordinary_training_runs(engine):
    names = (TESTS / "engine/workload_ops.txt").read_text().split()
    assert len(names) == 143
    # These take or give sparse tensors, and test_backend.py replays them.
    dense = [name for name in names if not re.search("sparse|_coalesce", name)]
    assert not [found for name in dense if (found := complaint(engine, name))]
    assert "the engine has no" in complaint(engine, "aten.linalg_matrix_exp.default")


def test_it_has_every_pointwise_reducing_and_foreach_overload(engine):
    def is_promised(name):
        op = overload(name)
        is_tagged = {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags) or name.startswith("aten._foreach_")
        # A composite reaches a trace as its parts.
        is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        return is_tagged and not is_composite and not LEFT_OUT.search(name)

    names = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    names = [name if name.count(".") == 2 else f"{name}.default" for name in names]
    promised = [name for name in names if overload(name) and is_promised(name)]
    assert len(promised) > 700
    assert not [found for name in promised if (found := complaint(engine, name))]


@functools.cache
def promised_operators():
    from torch.testing._internal import common_methods_invocations as listed
    from torch.testing._internal.opinfo import core

    def is_promised(op):
        is_math = isinstance(op, core.UnaryUfuncInfo | core.BinaryUfuncInfo | core.ReductionOpInfo)
        is_wanted = is_math or PRODUCTS.match(op.name) or op.name.startswith("nn.functional.")
        has_other_dtype = re.match("jiterator|hash_tensor", op.name)
        return (
            is_wanted
            and torch.float32 in op.supported_dtypes("cpu")
            and not (has_other_dtype or LACKING.match(op.name))
        )

    return list(filter(is_promised, listed.op_db))


def run_samples(operator):
    samples = operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd)
    samples = list(itertools.islice(samples, 10 * SAMPLES_OF_EACH))
    for sample in random.Random(operator.name).sample(samples, min(len(samples), SAMPLES_OF_EACH)):
        if results := differentiable(operator(sample.input, *sample.args, **sample.kwargs)):
            inputs = differentiable([sample.input, sample.args])
            torch.autograd.grad(
                results, inputs, list(map(torch.ones_like, results)), allow_unused=True, retain_graph=True
            )


def pytest_generate_tests(metafunc):
    if "group" in metafunc.fixturenames:
        metafunc.parametrize("group", range(GROUPS if metafunc.config.getoption("--full") else 1))


def test_pytorchs_samples_replay_forward_and_backward(group):
    operators = promised_operators()[group::GROUPS]
    # The first step's keyframe begins with the first op that has a gradient.
    trace = recorded(lambda: [torch.ones(1, requires_grad=True) * 2, *map(run_samples, operators)])
    # Some samples lie outside their op's domain, and a NaN that is read out counts as a failure.
    reproduced = None if trace.diagnose()["verdict"] == "healthy" else True
    assert assert_close_on_engine("--step", 0, reproduced=reproduced)["ops"] > 10 * len(operators) > 500
