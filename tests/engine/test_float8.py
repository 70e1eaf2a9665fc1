"""8-bit floats against PyTorch: casts to the bit, the ops that move them, and scaled products."""

import math

import pytest
import torch

from engine.driver import FLOAT8
from engine.shadow import Shadow, assert_same

each_dtype = pytest.mark.parametrize("dtype", FLOAT8.values(), ids=FLOAT8)


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def assert_same_bits(ours, theirs):
    """The bits of a NaN are not defined."""
    is_nan = theirs.double().isnan()
    assert (ours.dtype, ours.double().isnan().tolist()) == (theirs.dtype, is_nan.tolist())
    ours, theirs = (it.view(torch.uint8).view(len(it), -1)[~is_nan] for it in (ours, theirs))
    assert torch.equal(ours, theirs)


def cast(engine, values, dtype):
    return engine.values("aten._to_copy.default", {"self": values, "dtype": dtype})[0]


@each_dtype
def test_every_value_casts_to_other_floats(engine, dtype):
    for other in [torch.float64, torch.float32, torch.float16, torch.bfloat16, *FLOAT8.values()]:
        assert_same_bits(cast(engine, every_value(dtype), other), every_value(dtype).to(other))


@each_dtype
def test_casts_round_and_overflow_as_in_pytorch(engine, dtype):
    exact = every_value(dtype).double().nan_to_num(0, 0, 0).unique()
    edges = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact[-1] * (1 + torch.arange(65) / 56)]).float()
    near = [edges.nextafter(torch.tensor(towards)) for towards in (-math.inf, math.inf)]
    any_bits = torch.randint(-(2**31), 2**31, [20_000], dtype=torch.int32).view(torch.float32)
    singles = torch.cat([edges, *near, any_bits, torch.tensor([0.0, math.inf, math.nan, 3.4e38])])
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    for values in [singles, -singles, edges[edges > 2**-126].double() * (1 + 1e-12), halves, torch.arange(-600, 600)]:
        assert_same_bits(cast(engine, values, dtype), values.to(dtype))


@each_dtype
def test_ops_that_move_them(engine, dtype):
    x = every_value(dtype).view(16, 16)
    with Shadow(engine) as shadow:
        torch.cat([x.t().contiguous(), x[::2]])[torch.tensor([3, 17, 3])]
        torch.stack([x, torch.full_like(x, 0.3)]).index_select(1, torch.tensor([15, 0]))
        x.clone()[1::3].copy_(torch.randn(16))
        x.clone().t()[2].fill_(2.0)
    assert shadow.compared >= {"cat", "clone", "index", "stack", "full_like", "index_select", "copy_", "fill_"}


@pytest.mark.parametrize("out_dtype", [None, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_products(engine, by_rows, out_dtype):
    # Sums of these are exact, so that rounding to 8 bits has one right answer.
    left = (torch.randint(-4, 5, (16, 32)) / 2).to(torch.float8_e4m3fn)
    right = (torch.randint(-4, 5, (48, 32)) / 2).to(torch.float8_e5m2)
    left[3, 1], right[5, 7] = math.nan, math.inf
    scales = [2.0 ** torch.randint(-2, 2, shape if by_rows else ()) for shape in [(16, 1), (1, 48)]]
    given = dict(self=left, mat2=right.t(), scale_a=scales[0], scale_b=scales[1], out_dtype=out_dtype)
    for bias in [None, torch.randint(-9, 9, [48]).bfloat16()]:
        exact = (left.float() * scales[0]) @ (right.t().float() * scales[1]) + (0 if bias is None else bias)
        expected = exact.to(out_dtype) if out_dtype else exact.clamp(-448, 448).to(left.dtype)
        assert_same(*engine.values("replay aten._scaled_mm.default", given | {"bias": bias}), expected)
        listed = {key: [given[key]] for key in ["scale_a", "scale_b"]} | dict(swizzle_a=[], swizzle_b=[], bias=bias)
        listed |= dict(recipe_a=[int(by_rows)], recipe_b=[int(by_rows)])
        assert_same(*engine.values("replay aten._scaled_mm_v2.default", given | listed), expected)


def test_scales_by_blocks_are_lacking_and_misfits_are_refused(engine):
    x, one = torch.ones(16, 256).to(torch.float8_e4m3fn), torch.ones(())
    given = dict(self=x, mat2=x.t(), scale_a=one, scale_b=one)
    by_blocks = engine.call("lower aten._scaled_mm.default", given | {"scale_a": torch.ones(16, 2)})
    assert "the engine has no aten._scaled_mm.default with scale_a by blocks" in by_blocks["error"]
    assert "broadcast" in engine.call("aten._scaled_mm.default", given | {"scale_a": torch.ones(5, 1)})["error"]
    assert "cannot be multiplied" in engine.call("aten._scaled_mm.default", given | {"mat2": x})["error"]
