"""Runs each op of a PyTorch program on the engine too, as a replay would, and compares every element."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.calls import PLACEMENT, parameters
from gradtape._torch._schema import describe

# The sweep of test_ops.py casts a call to every real dtype and plants NaNs in it. These ops take or give other dtypes,
# or leave of a NaN what their library likes, so their tests run them in a shadow.
SHADOWED = re.compile(
    r"aten\.(complex|polar|_?fft_|ha[mn]\w+_window|_scaled_mm|grid_sampler|affine_grid|cholesky|triangular_solve|lu_unpack|"
    r"_?linalg_(cholesky|lu|solve|inv|det|slogdet|qr|check))"
)
# As a share of the largest finite element, or of 1.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_same(ours, theirs, what=""):
    """With NaN and Inf in the same places."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
    if theirs.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs.resolve_conj())
    tolerance = TOLERANCES.get(theirs.dtype, 0)
    ours, theirs = ours.double(), theirs.detach().double()
    peak = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1) if theirs.numel() else 1
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=tolerance * peak, equal_nan=True, msg=lambda text: f"{what}\n{text}"
    )


class Shadow(TorchDispatchMode):
    """Only for the ops that `SHADOWED` names, or that have complex numbers or 8-bit floats."""

    def __init__(self, engine):
        super().__init__()
        self.engine, self.compared = engine, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, describe(op)
        named = dict(zip(parameters(str(op)), args, strict=False)) | kwargs
        named = {key: it for key, it in named.items() if key not in PLACEMENT and not parameters(str(op))[key].is_out}
        computes = "result" in schema.produces or {"update", "overwrite"} & set(schema.access)
        is_arbitrary = torch.Tag.nondeterministic_seeded in op.tags or "empty" in str(op)
        if not computes or is_arbitrary or not (SHADOWED.match(str(op)) or any(map(is_unusual, tree_leaves(named)))):
            return op(*args, **kwargs)
        named = tree_map_only(torch.Tensor, lambda it: it.detach().resolve_conj().resolve_neg(), named)
        answer = self.engine.call(f"replay {op}", named)
        results = op(*args, **kwargs)
        if expected := [it for it in tree_leaves(results) if torch.is_tensor(it)]:
            assert "error" not in answer, answer["error"]
            assert len(answer["values"]) >= len(expected), op
            for number, (ours, theirs) in enumerate(zip(answer["values"], expected, strict=False)):
                assert_same(ours, theirs, f"result {number} of {op} on {named}")
            self.compared.add(str(op).split(".")[1])
        return results


def is_unusual(value):
    dtype = value.dtype if torch.is_tensor(value) else value
    if isinstance(dtype, torch.dtype):
        return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1)
    return isinstance(value, complex)
