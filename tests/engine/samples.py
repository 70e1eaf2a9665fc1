"""Calls of the engine's ops, harvested while PyTorch runs its own samples forward and backward."""

import collections
import contextlib
import functools
import itertools

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from engine.calls import PLACEMENT, Call, differentiable, each_tensor, overload, parameters, restored, tensors
from engine.driver import DTYPES

aten = torch.ops.aten
LARGEST_STORAGE_BYTES = 1 << 16
# OpInfos that reach an op of the engine under another name.
MORE_OPINFOS = {
    *("__rpow__", "_softmax_backward_data", "chunk", "fill", "item", "linalg.vector_norm", "log_softmax", "normal"),
    *("softmax", "to", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("max_pool2d", "nll_loss", "layer_norm", "batch_norm", "uniform"),
    *("adaptive_avg_pool2d", "adaptive_avg_pool3d", "bilinear", "cdist", "ctc_loss", "group_norm", "interpolate"),
    *(
        "linalg.cross",
        "logsigmoid",
        "multilabel_margin_loss",
        "pad",
        "pdist",
        "prelu",
        "rrelu",
        "unfold",
        "__getitem__",
    ),
    *("scaled_dot_product_attention", "avg_pool3d", "max_pool3d", "embedding_bag"),
}
# Ops that take another's samples, since no OpInfo reaches them.
BORROWERS = {
    "isnan": ["isfinite"],
    "clone": ["alias", "detach"],
    "view": ["_unsafe_view"],
    "_softmax": ["_safe_softmax"],
    "randn": ["rand"],
    "fill": ["fill_"],
    "index": ["_unsafe_index"],
    "index_put": ["_unsafe_index_put", "_index_put_impl"],
    "bitwise_left_shift": ["__lshift__", "__ilshift__"],
    "bitwise_right_shift": ["__rshift__", "__irshift__"],
    "linalg_vector_norm": ["linalg__powsum"],
    "_embedding_bag": ["_embedding_bag_forward_only"],
    "polygamma": ["polygamma_"],
    "addmm": ["_addmm_activation"],
    "native_batch_norm": ["_native_batch_norm_legit"],
}


def packet(name):
    return name.split(".")[1]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def by_hand():
    """Calls of the ops that OpInfo lacks, or reaches with too few of their options."""

    def leaf(*shape):
        return normal(*shape).requires_grad_()

    for shape in [(), (0,), (5,), (3, 70)]:
        for chance, train in [(0.0, True), (0.3, True), (1.0, True), (0.3, False)]:
            aten.native_dropout_backward(normal(*shape), normal(*shape) > 0, 1 + chance)
            aten.native_dropout(normal(*shape), chance, train)
        normal(*shape).bernoulli_(0.3).fill_(2.5).fill_(normal())
        normal(*shape).copy_(normal(*shape)).copy_(normal())
        functional.elu_(leaf(*shape) * 2, 0.7).sum().backward()
        aten.elu(leaf(*shape), 0.7, 1.5, 2.0).sum().backward()
        for exponent in [0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5]:
            normal(*shape).pow(exponent)
        aten.pow.Scalar(2.5, normal(*shape))
        aten.clamp(normal(*shape), -0.5, 0.5).clamp(min=0).clamp(max=0.25).clamp(1, -1)
        for dtype in DTYPES.values():
            aten._to_copy((normal(*shape) * 9).abs(), dtype=dtype)
            normal(*shape).to(dtype).copy_(normal(*shape).abs())
        for found in [0.0, 1.0]:
            flag, scale = torch.tensor([found]), torch.tensor([0.25])
            aten._amp_foreach_non_finite_check_and_unscale_([normal(*shape), normal(4)], flag, scale)
        for fused in [aten._fused_adam_, aten._fused_adamw_]:
            for amsgrad, maximize, decay, beta1 in [(False, False, 0.0, 0.9), (True, True, 0.1, 0.3)]:
                weights, grads, means, squares, maxima = ([normal(*shape), normal(4)] for _ in range(5))
                squares, maxima = each_tensor([squares, maxima if amsgrad else []], torch.abs)
                options = dict(lr=0.1, beta1=beta1, beta2=0.999, eps=1e-8, amsgrad=amsgrad, maximize=maximize)
                steps = [torch.tensor(1.0), torch.tensor(70.0)]
                fused(weights, grads, means, squares, maxima, steps, weight_decay=decay, **options)
    for count in [0, 1, 9]:
        torch.randperm(count, dtype=torch.float64)
    for scale, good_steps, found in [(8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (3e38, 2, 0.0)]:
        tracker = torch.tensor([good_steps], dtype=torch.int32)
        aten._amp_update_scale_(torch.tensor([scale]), tracker, torch.tensor([found]), 2.0, 0.5, 3)


def replayed_by_hand():
    """Likewise for the ops that are only replayed."""

    def differentiated(function, *shapes):
        result = function(*(normal(*shape).requires_grad_() for shape in shapes))
        result.backward(torch.randn_like(result))

    for is_batch_first in [True, False]:
        aten._pack_padded_sequence(torch.arange(18.0).double().view(3, 3, 2), torch.tensor([3, 2, 2]), is_batch_first)
    for flag in [True, False]:
        aten._is_all_true(normal(3) > 9 * flag - 9), aten._is_any_true(normal(3) > 9 * flag)
        with contextlib.suppress(RuntimeError):
            aten._assert_async.msg(torch.tensor(float(flag), dtype=torch.float64), "a message")
    aten._assert_async(normal())
    aten._euclidean_dist(normal(2, 5, 3), normal(2, 4, 3))
    aten.norm.Scalar(normal(3, 4), 3), aten.norm.ScalarOpt_dim(normal(3, 4), 1, [1], True)
    aten.norm.ScalarOpt_dim_dtype(normal(3, 4), 3, [0], False, dtype=torch.float64)
    aten.norm.ScalarOpt_dtype(normal(3, 4), None, dtype=torch.float64)
    aten.fill.Scalar(normal(2, 3), 2), aten.repeat_interleave.Tensor(torch.tensor([2, 0, 3, 0]))
    wide = torch.cat(
        [normal(40) * 8, normal(20) * 60, normal(9) * 1e-7, torch.arange(-3, 4), torch.tensor([700, -1e11])]
    )
    names = "lgamma digamma erfc sinh cosh asinh acosh i0 special_i1 special_i0e special_i1e special_log_ndtr"
    for name in names.split():
        getattr(aten, name)(wide[wide.abs() < 80] if name in ("i0", "special_i1") else wide)
    for name in ["airy_ai", "bessel_j0", "bessel_y1", "modified_bessel_k1", "scaled_modified_bessel_k0"]:
        getattr(aten, f"special_{name}")(wide[wide > -1e3])
    aten.igamma(wide.abs()[:-2], wide.abs()[:-2].flip(0)), aten.igammac(wide.abs()[:-2], wide.abs()[:-2] + 2)
    aten._int_mm(*torch.randint(-99, 99, (2, 4, 4), dtype=torch.int8))
    tails = torch.cat([torch.logspace(-15, 0, 31, dtype=torch.float64), normal(2) * 0])
    aten.erfinv(torch.cat([1 - tails, -tails])), aten.special_ndtri(torch.cat([tails**8, 1 - tails]))
    for dim in [0, 2]:
        length = [3 if dim == 0 else 1, 1, 5 if dim == 2 else 1]
        differentiated(lambda v, g, dim=dim: torch._weight_norm(v, g, dim), (3, 4, 5), length)
    for rank in [1, 2, 3]:
        shape = (2, 2, 4, 5, 3)[: 2 + rank]
        for mode in ["reflect", "replicate"]:
            differentiated(
                lambda x, mode=mode, rank=rank: functional.pad(x, [2, 1, 0, 2, 1, -1][: 2 * rank], mode), shape
            )
        for mode in ["nearest", "nearest-exact"]:
            differentiated(lambda x, mode=mode: functional.interpolate(x, scale_factor=1.7, mode=mode), shape)
    differentiated(lambda x: functional.unfold(x, 2, 2, 1, 2), (2, 2, 5, 6))
    for is_causal, heads, mask in [
        (True, 4, None),
        (False, 2, normal(5, 7).index_fill(0, torch.tensor(1), -torch.inf)),
    ]:
        attend = functools.partial(
            functional.scaled_dot_product_attention, attn_mask=mask, is_causal=is_causal, enable_gqa=True
        )
        differentiated(attend, (2, 4, 5, 8), (2, heads, 7, 8), (2, heads, 7, 8))
    for frames, zero_infinity in itertools.product([[7, 6, 4], [7, 2, 0]], [False, True]):
        labels = torch.tensor([[1, 1, 3], [2, 3, 3], [1, 0, 0]])
        for targets, lengths in [(labels, [3, 3, 0]), (labels.flatten()[:7], [3, 3, 1])]:
            given = (targets, frames, lengths, 0, "sum", zero_infinity)
            differentiated(lambda x, given=given: functional.ctc_loss(x.log_softmax(2), *given), (7, 3, 4))
    statistics = [normal(3), normal(3), normal(3), normal(3).abs()]
    for op in [aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update]:
        op(normal(4, 3, 2), *statistics, 0.1, 1e-5)
    aten._native_batch_norm_legit.no_stats(normal(4, 3, 2), normal(3), None, True, 0.1, 1e-5)
    for shape, scaling in itertools.product(
        [(), (3, 70)], [{}, {"found_inf": 0.0, "grad_scale": 4.0}, {"found_inf": 1.0}]
    ):
        scaling = {key: torch.tensor(value) for key, value in scaling.items()}
        for flag in [False, True]:

            def lists(count, shape=shape):
                return [[normal(*shape).abs(), normal(4).abs()] for _ in range(count)]

            steps, common = (
                [torch.tensor(1.0), torch.tensor(70.0)],
                dict(lr=0.1, weight_decay=0.1 * flag, maximize=flag),
            )
            aten._fused_adagrad_(*lists(3), steps, lr_decay=0.01, eps=1e-8, **common, **scaling)
            aten._fused_adamw_(
                *lists(4), [], steps, beta1=0.9, beta2=0.99, eps=1e-8, amsgrad=False, **common, **scaling
            )
            for momentum in [0.0, 0.9]:
                options = dict(momentum=momentum, dampening=0.2, nesterov=flag, is_first_step=not (flag or scaling))
                aten._fused_sgd_(*lists(2), lists(1)[0] if momentum else [], **options, **common, **scaling)


def fast_paths_by_hand():
    """What modules call when they need no gradient."""
    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])
    for flag, mask in itertools.product([False, True], [None, "src_mask", "src_key_padding_mask"]):
        masks = {"src_mask": torch.ones(5, 5, dtype=torch.bool).triu(1), "src_key_padding_mask": padding}
        masks = {key: value if key == mask else None for key, value in masks.items()}
        options = dict(activation="gelu" if flag else "relu", norm_first=flag, batch_first=True, dtype=torch.float64)
        layer, x = (
            torch.nn.TransformerEncoderLayer(8, 2, 6, **options).eval(),
            torch.randn(3, 5, 8, dtype=torch.float64),
        )
        with torch.no_grad():
            layer(x, **masks)
            layer.self_attn(x, x, x, masks["src_key_padding_mask"], True, masks["src_mask"], flag)


def without_doubles_by_hand():
    """These kernels have no f64."""
    ends = torch.tensor([4, 4, 12], dtype=torch.int32)
    for shapes in [[(12, 8), (3, 8, 8)], [(8, 12), (12, 8)], [(3, 8, 8), (8, 12)], [(3, 8, 8), (3, 8, 8)]]:
        aten._grouped_mm(*map(torch.randn, shapes), ends if len(shapes[0] + shapes[1]) < 6 else None)
    for options in [{"bidirectional": True}, {"bias": False, "batch_first": True}]:
        layer = torch.nn.LSTM(3, 5, **options)
        output, (hidden, memory) = layer(torch.randn(4, 2, 3))
        (output.square().sum() + hidden.sum() + memory.square().sum()).backward()


def adapted(name, given):
    """Another overload's arguments for this one, or None if they do not fit."""
    wanted, arguments = parameters(name), {}
    for key, value in given.items():
        if key not in wanted:
            if key == "half_to_float" or value is None:
                continue
            return None
        kind = str(wanted[key].type)
        if kind == "Tensor" and not torch.is_tensor(value):
            return None
        if torch.is_tensor(value) and "Tensor" not in kind:
            if kind not in ("number", "Optional[number]") or value.numel() == 0:
                return None
            value = value.flatten()[0].item()
        elif isinstance(value, int) and "List" in kind:
            value = [value]
        elif (isinstance(value, list) and "List" not in kind) or (value is None and "Optional" not in kind):
            return None
        arguments[key] = value
    return arguments if all(key in arguments or wanted[key].has_default_value() for key in wanted) else None


class Harvest(TorchDispatchMode):
    """Keeps each call for every overload of its op that the engine has."""

    def __init__(self, names):
        super().__init__()
        self.takers = collections.defaultdict(list)
        for name in names:
            lenders = [lender for lender, borrowers in BORROWERS.items() if packet(name) in borrowers]
            for taken in [packet(name), *lenders]:
                self.takers[taken].append(name)
        self.accepted, self.rejected = ({name: {} for name in names} for _ in range(2))
        self.dtype = torch.float64

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        calls = list(self.calls(str(op), args, kwargs)) if packet(str(op)) in self.takers else []
        kept = self.rejected
        try:
            results = op(*args, **kwargs)
            kept = self.accepted
            return results
        finally:
            for call in calls:
                kept[call.name].setdefault(str(call), call)

    def calls(self, name, args, kwargs):
        named = dict(zip(parameters(name), args, strict=False)) | kwargs
        given = [tensor for value in named.values() for tensor in tensors(value)]
        dtypes = [tensor.dtype for tensor in given] + [v for v in named.values() if isinstance(v, torch.dtype)]
        is_plain = all(
            t.layout == torch.strided and t.is_cpu and t.ndim <= 64 and not t._is_zerotensor() for t in given
        )
        if not is_plain or any(tensor.untyped_storage().nbytes() > LARGEST_STORAGE_BYTES for tensor in given):
            return
        if not set(dtypes) <= set(DTYPES.values()) or any(isinstance(value, complex) for value in named.values()):
            return
        # Other dtypes are derived from the first tensor's, so an op on a mask alone is no sample.
        dtype = self.dtype if self.dtype in dtypes or not dtypes else dtypes[0]
        named = {key: each_tensor(value, restored) for key, value in named.items() if key not in PLACEMENT}
        for taker in self.takers[packet(name)]:
            if (arguments := named if taker == name else adapted(taker, named)) is not None:
                yield Call(taker, arguments, dtype)


def run_sample(operator, sample, harvest):
    with harvest:
        if results := differentiable(operator(sample.input, *sample.args, **sample.kwargs)):
            inputs = differentiable([sample.input, sample.args, sample.kwargs])
            torch.autograd.grad(results, inputs, [torch.randn_like(r) for r in results], allow_unused=True)


def harvest(names):
    """For each op, the calls that PyTorch accepts, and those that it rejects."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = Harvest([name for name in names if overload(name)])
    wanted = {name.rstrip("_") for name in [*map(packet, names), *MORE_OPINFOS]}
    for operator in op_db:
        if operator.name.removeprefix("nn.functional.").replace("special.", "special_").rstrip("_") not in wanted:
            continue
        torch.manual_seed(0)
        supported = operator.supported_dtypes("cpu")
        found.dtype = next((dtype for dtype in (torch.float64, torch.int64) if dtype in supported), None)
        requires_grad = operator.supports_autograd and found.dtype == torch.float64
        for sample in operator.sample_inputs("cpu", found.dtype, requires_grad) if found.dtype else []:
            run_sample(operator, sample, found)
        for error in operator.error_inputs("cpu") if operator.error_inputs_func else []:
            with contextlib.suppress(Exception):
                run_sample(operator, error.sample_input, found)
    torch.manual_seed(0)
    found.dtype = torch.float64
    with found:
        by_hand()
        replayed_by_hand()
        fast_paths_by_hand()
        found.dtype = torch.float32
        without_doubles_by_hand()
    return [{name: list(calls.values()) for name, calls in kept.items()} for kept in (found.accepted, found.rejected)]
