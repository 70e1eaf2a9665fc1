"""The kernels against PyTorch's own ops, which measure a tensor wherever the kernels cannot."""

import pytest
import torch

from gradtape import _native
from gradtape._torch import _statistics, _tensors, _threads

VIEWS = {
    "dense": lambda tensor: tensor,
    "permuted": lambda tensor: tensor.permute(2, 0, 1),
    "sliced": lambda tensor: tensor[1::2, :, 3:40],
    "broadcast": lambda tensor: tensor[:1].expand(3, -1, -1),
    "scalar": lambda tensor: tensor[1, 2, 3],
    "empty": lambda tensor: tensor[:0],
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", _tensors.DTYPES)
def test_random_bits_measure_the_same(name, view, monkeypatch):
    monkeypatch.setattr(_statistics, "_VALUES_AT_A_TIME", 30_000)
    dtype = _tensors.DTYPES[name]
    bits = torch.randint(2 if name == "bool" else 256, (9, 130, 67 * dtype.itemsize), dtype=torch.uint8)
    tensor = VIEWS[view](bits.view(dtype))

    *ours, mean, rms, digest = _native.measure(tensor, _threads.threads())
    *theirs, their_mean, their_rms, their_digest = _statistics.by_torch(tensor)
    assert (ours, digest) == (theirs, their_digest)
    assert (mean, rms) == pytest.approx((their_mean, their_rms), abs=1e-5 * their_rms)


def test_a_known_answer():
    tensor = torch.tensor([1, -0.0, torch.nan, torch.inf])
    assert _statistics.by_torch(tensor) == (1, 1, 0, 1, 0, 1, 0.5, pytest.approx(0.5**0.5), 0x2246124C316A28F0)
