"""Complex numbers, Fourier transforms, grids and solvers against PyTorch, forward and backward."""

import functools
import itertools
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from engine.calls import differentiable
from engine.shadow import Shadow, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

TRANSFORMS = " ".join(f"fft.{kind}fft{rank}" for kind in ["", "i", "r", "ir", "h", "ih"] for rank in ["", "2", "n"])
# PyTorch's names for its samples, and ops that these must reach.
FAMILIES = {
    "complex": (
        "add sub rsub mul div reciprocal neg addcmul addcdiv conj conj_physical resolve_conj sgn exp log sqrt pow abs "
        "angle eq ne isnan real imag view_as_real sum mean cumsum trace clone to bool cat stack repeat flip roll tril "
        "diag_embed constant_pad_nd where masked_fill masked_select zeros_like ones_like full_like __getitem__ select "
        "index_put index_select index_add gather scatter_add unfold diagonal mm bmm mv dot vdot addmm baddbmm matmul",
        "mul div abs angle sgn sum cat index index_put mm bmm _to_copy slice_backward",
    ),
    "real to complex": ("complex polar view_as_complex cfloat", "complex polar"),
    "transforms of complex": ("fft.fft fft.ifftn fft.irfft fft.irfftn fft.hfft2 fft.fftshift", "_fft_c2c _fft_c2r"),
    "transforms": (TRANSFORMS, "_fft_r2c _fft_c2c _fft_c2r"),
    "grids": (
        "nn.functional.grid_sample",
        "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward",
    ),
    "solvers": (
        "linalg.cholesky linalg.cholesky_ex cholesky_solve cholesky_inverse linalg.qr linalg.solve linalg.solve_ex "
        "linalg.solve_triangular triangular_solve linalg.inv linalg.inv_ex linalg.lu linalg.lu_factor_ex "
        "linalg.lu_solve lu_unpack linalg.det linalg.slogdet",
        "linalg_cholesky_ex cholesky_solve cholesky_inverse linalg_qr _linalg_solve_ex linalg_solve_triangular "
        "triangular_solve linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve lu_unpack _linalg_slogdet",
    ),
}
SPECIALS = [0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan]


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.name: op for op in op_db if op.variant_test_name in ("", "no_rounding_mode")}


def differentiate(results, inputs):
    results, inputs = differentiable(results), differentiable(inputs)
    if results and inputs:
        torch.autograd.grad(results, inputs, list(map(torch.randn_like, results)), allow_unused=True, retain_graph=True)


def pytest_generate_tests(metafunc):
    if "precision" in metafunc.fixturenames:
        full = metafunc.config.getoption("--full")
        metafunc.parametrize("precision", [torch.float64, torch.float32][: 1 + full], ids=str)


@pytest.mark.parametrize("family", FAMILIES)
def test_pytorchs_samples(engine, family, precision, request):
    names, reached = FAMILIES[family]
    dtype = precision.to_complex() if family in ("complex", "transforms of complex") else precision
    shadow, most = Shadow(engine), 1000 if request.config.getoption("--full") or family == "grids" else 8
    for operator in map(operators().get, names.split()):
        samples = list(operator.sample_inputs("cpu", dtype, requires_grad=operator.supports_autograd))
        for sample in random.Random(operator.name).sample(samples, min(len(samples), most)):
            given = [sample.input, sample.args]
            if any(torch.is_tensor(it) and it.numel() > 5000 for it in tree_leaves(given)):
                continue
            with shadow:
                differentiate(operator(sample.input, *sample.args, **sample.kwargs), given)
    assert shadow.compared >= set(reached.split())


def test_complex_arithmetic_on_zeros_and_non_finite_values(engine):
    z = torch.tensor([complex(*parts) for parts in itertools.product(SPECIALS, repeat=2)])
    with Shadow(engine) as shadow:
        for x, y in itertools.product(z[::2], z[::3]):
            x * y, x + y, x - y, x == y
        z.abs(), z.angle(), z.isnan(), -z, z.conj().clone(), z.sum(), z.bool(), z * 2, z * torch.ones(1)
        for x in z[z.isfinite()]:
            x.sqrt(), x.sgn(), x.log(), x.exp(), x / 0j, 1e30 * x / (1e30 + 2e30j)
    assert shadow.compared >= {"mul", "add", "sub", "abs", "angle", "div", "sqrt"}


def test_complex_numbers_mix_with_other_dtypes(engine):
    z, steps = torch.randn(3, dtype=torch.cfloat), torch.arange(3)
    with Shadow(engine) as shadow:
        steps * 1j, steps.double() * z, z * steps.double()[0], z.to(torch.chalf).cdouble(), z + steps.bfloat16()
        torch.cat([z, steps]), torch.where(steps > 0, z, 2.0), z.float(), steps.cfloat(), torch.full([2], 1 - 2j)
        z.clone().mul_(steps).add_(1j, alpha=2j)[1:].copy_(steps[1:]), torch.zeros(3).copy_(z), z.clone().fill_(2j)
        torch.linalg.vector_norm(z), torch.eye(2, dtype=torch.cfloat), torch._foreach_mul([z, steps], 2)
    assert shadow.compared >= {"mul_", "copy_", "fill_", "linalg_vector_norm", "_foreach_mul", "eye"}
    assert "for complex numbers" in engine.call("lower aten.tanh.default", {"self": z})["error"]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 12, 97, 1000, 65_537])
def test_transforms_of_any_length(engine, length):
    x = torch.randn(length, dtype=torch.float64)
    with Shadow(engine) as shadow:
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho"), length)
        torch.fft.ifft(torch.complex(x, x.flip(0)))
        torch.fft.fftfreq(length, 0.3), torch.fft.rfftfreq(length)
    assert shadow.compared >= {"_fft_r2c", "_fft_c2r", "_fft_c2c", "fft_fftfreq", "fft_rfftfreq"}


def test_short_time_transforms_and_their_windows(engine):
    signal = torch.randn(2, 60, requires_grad=True)
    with Shadow(engine) as shadow:
        for window in [torch.hann_window, torch.hamming_window]:
            window(0), window(1), window(1, False), window(6, False), window(5, True)
            differentiate(torch.stft(signal, 12, window=window(12), return_complex=True).abs(), signal)
    assert shadow.compared >= {"hann_window", "hamming_window", "_fft_r2c", "abs"}


def test_a_nan_stays_within_its_line_of_a_transform(engine):
    x = torch.randn(3, 6)
    x[1, 3] = math.nan
    (spectrum,) = engine.values("aten._fft_r2c.default", dict(self=x, dim=[1], normalization=0, onesided=True))
    assert_same(spectrum[::2], torch.fft.rfft(x[::2]))
    assert spectrum[1].isnan().all()


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grids_with_non_finite_pixels_and_points_on_edges(engine, padding, aligns):
    volume = torch.randn(1, 2, 1, 3, 4, dtype=torch.float64)
    volume[0, 0, 0, 0, 0], volume[0, 1, 0, 2, 1] = math.inf, math.nan
    points = torch.cartesian_prod(*[torch.tensor([-3.25, -1.0, 0.125, 1.0, 1.25], dtype=torch.float64)] * 3)
    with Shadow(engine) as shadow:
        for mode in ["bilinear", "nearest"]:
            functional.grid_sample(volume, points.view(1, 5, 5, 5, 3), mode, padding, aligns)
            inputs = [volume.nan_to_num(1, 2).requires_grad_(), points.view(1, 5, 5, 5, 3).requires_grad_()]
            differentiate(functional.grid_sample(*inputs, mode, padding, aligns), inputs)
        for size in [(2, 3, 4, 5), (2, 1, 1, 3), (2, 3, 2, 4, 5)]:
            functional.affine_grid(torch.randn(2, len(size) - 2, len(size) - 1), size, aligns)
    assert shadow.compared == {"grid_sampler_3d", "grid_sampler_3d_backward", "affine_grid_generator"}


def test_a_point_that_is_not_finite_lies_outside(engine):
    grid = torch.tensor([[math.nan, 0], [0, math.inf], [-1e30, 0], [0, 0]]).view(1, 1, 4, 2)
    given = dict(input=torch.ones(1, 1, 3, 3), grid=grid, interpolation_mode=0, padding_mode=0, align_corners=False)
    assert engine.values("aten.grid_sampler_2d.default", given)[0].flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_solvers_report_the_bad_pivot(engine, dtype):
    # Only in f32 is the last of these singular.
    matrices = [[[4, 2], [2, 3]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[1, 3], [3, 1]], [[1, 1], [1, 1 + 1e-9]]]
    matrices = torch.tensor(matrices, dtype=dtype)
    for name, key in [("linalg_cholesky_ex", "self"), ("linalg_inv_ex", "A"), ("linalg_lu_factor_ex", "A")]:
        *_, info = engine.values(f"aten.{name}.default", {key: matrices})
        assert_same(info, getattr(torch.ops.aten, name)(matrices)[-1], name)
        words = "matrix 1 is not positive-definite" if "cholesky" in name else "matrix 1 is singular"
        assert words in engine.call(f"aten.{name}.default", {key: matrices, "check_errors": True})["error"]
        check = dict(info=info, api_name=name, is_matrix=False)
        assert words in engine.call("aten._linalg_check_errors.default", check)["error"]
        assert "error" not in engine.call("aten._linalg_check_errors.default", check | {"info": info[:1]})
    with Shadow(engine) as shadow:
        torch.linalg.slogdet(matrices), torch.linalg.det(matrices), torch.linalg.qr(matrices[:3])
    assert len(shadow.compared) == 3
    spoilt = torch.tensor([[1, math.nan], [math.nan, 1]], dtype=dtype)
    assert engine.values("aten.linalg_cholesky_ex.default", {"self": spoilt})[1] == 2
    assert engine.values("aten.linalg_inv_ex.default", {"A": spoilt})[0].isnan().all()


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("linalg_inv_ex", dict(A=torch.ones(2, 3)), "not square"),
        ("linalg_inv_ex", dict(A=torch.ones(2, 2).half()), "must be f32"),
        ("linalg_qr", dict(A=torch.ones(2**40, 0), mode="complete"), "too large"),
        ("_linalg_solve_ex", dict(A=torch.eye(2), B=torch.ones(3)), "no system"),
        (
            "linalg_lu_solve",
            dict(LU=torch.eye(2), pivots=torch.tensor([1, 3]).int(), B=torch.eye(2)),
            "between 1 and 2",
        ),
        ("_fft_r2c", dict(self=torch.ones(2, 0), dim=[1], normalization=0, onesided=True), "at least one point"),
        ("_fft_c2r", dict(self=torch.ones(3) * 1j, dim=[0], normalization=0, last_dim_size=2**40), "do not make"),
        ("mm", dict(self=torch.eye(2) * 1j, mat2=torch.eye(2)), "one complex dtype"),
    ],
)
def test_bad_arguments_are_named(engine, name, arguments, words):
    assert words in engine.call(f"replay aten.{name}.default", arguments)["error"]
