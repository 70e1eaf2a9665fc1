"""Doing as the advice on an error, a rank or compiled code says cures the run."""

import contextlib
import datetime
import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import ranks
from commands import ask, diagnosed, eventually, failure_of, script
from devices import on_stand_in
from support import small_model, train

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])


def wide(y, size=3):
    return y * torch.arange(1.0, size + 1)


def added_to(y):
    y += 1
    return y


def assigned_to(y):
    y[0] = 1
    return y


# What raises, given the model's output of shape [6, 1], words of the advice, and the same after following it.
CURES = [
    (lambda y: added_to(y.exp()), "x = x + y", lambda y: y.exp() + 1),
    (lambda y: assigned_to(y.exp()), "into a clone", lambda y: assigned_to(y.exp().clone())),
    (lambda y: y.exp().relu_(), "returns a new tensor", lambda y: y.exp().relu()),
    (
        lambda y: F.cross_entropy(wide(y), LABELS - 1),
        "make it the loss's ignore_index",
        lambda y: F.cross_entropy(wide(y), LABELS - 1, ignore_index=-1),
    ),
    (
        lambda y: F.cross_entropy(wide(y), LABELS + 1),
        "at least 4 outputs",
        lambda y: F.cross_entropy(wide(y, 4), LABELS + 1),
    ),
    (
        lambda y: y * F.embedding(LABELS * 2, torch.ones(3, 2)),
        "at least 5 rows",
        lambda y: y * F.embedding(LABELS * 2, torch.ones(5, 2)),
    ),
    (lambda y: y * F.one_hot(LABELS + 1, 3), "number the classes from 0", lambda y: y * F.one_hot(LABELS, 3)),
    (lambda y: y @ torch.ones(1, 2).double(), "convert it at", lambda y: y @ torch.ones(1, 2).double().float()),
]


@pytest.mark.parametrize(("fault", "words", "cure"), CURES, ids=[it[1] for it in CURES])
def test_advice_on_an_error_cures_it(fault, words, cure):
    answer = failure_of(lambda: train(lambda model, x, step: fault(model(x)).mean()), (RuntimeError, IndexError))
    assert words in answer["advice"]
    assert diagnosed(lambda: train(lambda model, x, step: cure(model(x)).mean()))["verdict"] == "healthy"


def fewer_batches(is_mended, rank):
    model = DistributedDataParallel(small_model())
    with model.join(enable=is_mended):
        train(model=model, steps=5 - rank)


def slow_checkpoint(is_mended, rank):
    group = dist.new_group(timeout=datetime.timedelta(minutes=5))
    dist.all_reduce(total := torch.ones(1), group=group)
    if not is_mended:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5), group)
    time.sleep(rank * (1 if is_mended else 900))
    dist.all_reduce(total, group=group)
    total.item()


def collective_in_a_branch(is_mended, rank):
    dist.all_reduce(total := torch.ones(1))
    if rank == 1:
        dist.recv(total, 0)
    elif is_mended:
        dist.send(total, 1)
    dist.all_reduce(total)
    total.item()


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (fewer_batches, "DistributedDataParallel.join"),
        (slow_checkpoint, "raise the timeout"),
        (collective_in_a_branch, "a branch that only some ranks take"),
    ],
)
def test_advice_on_a_rank_cures_it(program, words):
    def advice():
        with contextlib.suppress(AssertionError):
            return ask("diagnose").get("advice")

    with ranks.started(functools.partial(program, False)):
        eventually(lambda: words in (advice() or ""))
    ranks.run(functools.partial(program, True))
    assert ask("diagnose")["verdict"] == "healthy"


def test_leaving_a_miscompiled_part_uncompiled_cures_it():
    def miscompile(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.log.default

    def diagnosis(part):
        with torch._inductor.config.patch(post_grad_custom_post_pass=miscompile):
            return diagnosed(lambda: torch.compile(lambda x: part(x))(-torch.ones(3)).sum().item())

    assert "leave that part uncompiled" in diagnosis(lambda x: x.tanh())["advice"]
    assert diagnosis(torch.compiler.disable(lambda x: x.tanh()))["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("begin", "end"),
    [("with torch.cuda.graph(graph):", ""), ("if graph.capture_begin() is None:", "graph.capture_end()")],
    ids=["in a block", "never ended"],
)
def test_moving_a_read_out_of_a_capture_cures_it(begin, end, warm):
    script(f"""
        import sys, torch
        values, graph = torch.ones(3), torch.cuda.CUDAGraph()
        {begin}
            total = values.sum()
            sys.argv[1] == "outside" or bool(total)
        {end}
        graph.replay()
        bool(total)
    """)
    on_stand_in("--record", "train.py", "inside", status=1)
    assert "out of the capture" in ask("diagnose")["advice"] and ask("info")["complete"]
    on_stand_in("--record", "train.py", "outside")
    assert ask("diagnose")["verdict"] == "healthy"
