"""Gradients that meet are added in place, as they are unrecorded, and only where nothing else can see the change."""

import pytest
import torch

from commands import recorded
from gradtape._torch import _fan_in

SIZE = 1 << 17


def sums(trace):
    ops = [op.name for op in trace.ops() if op.phase == "backward"]
    return ops.count("aten.add_.Tensor"), ops.count("aten.add.Tensor")


def branches(watch=lambda branch: None, **options):
    torch.manual_seed(0)
    leaf = torch.randn(SIZE, requires_grad=True)
    middle = leaf * 2
    parts = [middle.sin(), middle.cos(), middle.exp()]
    for part in parts:
        watch(part)
    return torch.autograd.grad(parts, leaf, [torch.ones(SIZE)] * 3, **options)[0]


def recorded_like_unrecorded(program):
    results = []
    trace = recorded(lambda: results.append(program()))
    torch.testing.assert_close(results[0], program(), rtol=0, atol=0)
    return trace


def test_branches_are_added_in_place():
    assert sums(recorded_like_unrecorded(branches)) == (2, 0)


def test_without_its_proof_the_sum_is_left_alone_and_makes_no_peak(monkeypatch):
    peak = recorded(branches).diagnose()["memory"]["peak_bytes"]
    monkeypatch.setattr(_fan_in, "unshared_references", lambda: None)
    trace = recorded(branches, memory_limit=peak)
    assert (sums(trace), trace.diagnose()["memory"]["peak_bytes"]) == ((0, 2), peak)


def test_the_proof_fails_where_sharing_does_not_show(monkeypatch):
    monkeypatch.setattr(_fan_in, "_references", lambda args: (1,))
    assert _fan_in.unshared_references.__wrapped__() is None


@pytest.mark.parametrize(
    "share",
    [lambda it: it, torch.Tensor.detach, lambda it: it[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage],
    ids=["itself", "detached", "view", "numpy", "storage"],
)
def test_a_gradient_that_the_program_holds_is_not_overwritten(share):
    def program():
        kept = []
        gradient = branches(lambda part: part.grad_fn.register_hook(lambda got, _: kept.append(share(got[0]))))
        is_storage = isinstance(kept[0], torch.UntypedStorage)
        return [gradient, *(torch.empty(0).set_(it) if is_storage else torch.as_tensor(it) for it in kept)]

    recorded_like_unrecorded(program)


def test_a_gradient_that_goes_two_ways_is_not_overwritten():
    def program():
        torch.manual_seed(0)
        leaves = [torch.randn(SIZE, requires_grad=True) for _ in range(2)]
        first, second = (leaf * 2 for leaf in leaves)
        (first.sin() + second.cos() + (first + second).exp()).sum().backward()
        return [leaf.grad for leaf in leaves]

    recorded_like_unrecorded(program)


def test_sums_inside_derivatives_and_graphs_that_run_twice_keep_their_bits():
    def program():
        torch.manual_seed(0)
        leaf = torch.randn(SIZE, requires_grad=True)
        loss = (torch.atan2(leaf, leaf.exp()) + leaf.asinh() + leaf * leaf).sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        again = [torch.autograd.grad(first.sum(), leaf, retain_graph=True)[0] for _ in range(2)]
        return [first, *again]

    recorded_like_unrecorded(program)


def test_gradients_inside_a_transform_keep_their_bits():
    def program():
        torch.manual_seed(0)
        gradient = torch.func.grad(lambda x: (x.sin() + x.cos() + (x + x.tanh()).exp()).sum())
        return torch.func.vmap(gradient)(torch.randn(2, SIZE))

    assert sums(recorded_like_unrecorded(program))[0] == 0
