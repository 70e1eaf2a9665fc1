"""Layouts, storages and frames are read by their C functions, and must be what Python's own calls give."""

import sys

import pytest
import torch

from commands import recorded
from gradtape._torch._tensors import to_bytes


class Lying(torch.Tensor):
    """A Python override is never called, and must not be needed."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def untyped_storage(self):
        raise AssertionError("recording called an override")


VIEWS = {
    "whole": lambda x: x,
    "transposed with an offset": lambda x: x[3:, 1::2].T,
    "expanded": lambda x: x[5, 2:3].expand(4, 7),
    "another dtype": lambda x: x.view(torch.int16)[1:],
    "empty": lambda x: x[4:4],
    "parameter": lambda x: torch.nn.Parameter(x[2:]),
    "subclass": lambda x: x[1].as_subclass(Lying),
    "from NumPy": lambda x: torch.from_numpy(x.numpy()[2:, 1:]),
    "moved to shared memory": lambda x: x.add_(1).share_memory_()[1:],
    "resized": lambda x: x.add_(1).resize_(40, 6).fill_(2)[20:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_as_pytorch_has_it(view):
    found = []

    def program():
        tensor = view(torch.arange(48.0).reshape(8, 6).clone())
        found.extend([tensor.detach().mul_(1) if 0 not in tensor.stride() else tensor * 1, sys._getframe().f_lineno])

    op = [op for op in recorded(program).ops() if op.name.startswith("aten.mul")][-1]
    values, line = found[0].as_subclass(torch.Tensor).double(), found[1]
    assert (op.outputs[0].shape, op.file, op.line) == (tuple(values.shape), __file__, line)
    stats, expected = op.outputs[0].stats, [values.min(), values.max(), values.mean()] if values.numel() else [0, 0, 0]
    assert [stats.min, stats.max, stats.mean] == pytest.approx([float(it) for it in expected])


def test_a_tensor_of_two_gibibytes_gives_all_its_bytes():
    count = len(to_bytes(torch.empty(2**31, dtype=torch.uint8)))
    assert count == 2**31


def test_reading_them_leaks_no_reference():
    tensor = torch.ones(3)
    storage, counts = tensor.untyped_storage(), []

    def program():
        for _ in range(3):
            for _ in range(100):
                tensor.neg()
            counts.append([sys.getrefcount(it) for it in (tensor, storage, sys._getframe(), program.__code__)])

    recorded(program)
    assert counts[0] == counts[2]
