"""Where the engine differs from PyTorch on the CPU, and why."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import torch

from engine import judge, variants
from engine.calls import Call, parameters, tensors

aten = torch.ops.aten

# PyTorch has no kernel for these on the CPU, so test_fused.py holds them against what they mean.
ONLY_ON_GPUS = re.compile(
    r"aten\.(_?cudnn|miopen|batch_norm_(stats|gather|elemt|backward_)|_thnn|"
    r"_fused_rms|_scaled_dot_product_(?!flash_attention_for_cpu)|\w*mm\.dtype)"
)

# The ops whose second gradients cannot be compared.
UNDERIVED = {
    "aten.floor_divide.default": "PyTorch has no derivative of it.",
    "aten.silu_backward.default": "PyTorch has no derivative of it. The engine's is compared through silu.",
    "aten.native_batch_norm_backward.default": "The engine has no derivative of it.",
    "aten.native_layer_norm_backward.default": "The engine has no derivative of it.",
}

F64 = (torch.float64,)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float64, torch.float32, *HALVES)
SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
INTEGERS = (*SIGNED, torch.uint8)
BOOL = (torch.bool,)
NO_FLOATS = INTEGERS + BOOL
EVERY_DTYPE = FLOATS + NO_FLOATS
GRADIENTS = tuple(judge.STAGES[1:])
SECOND = ("second gradients",)
LEAST_DIVISOR = torch.tensor(1e-12, dtype=torch.float32).item()


@dataclasses.dataclass(kw_only=True)
class Finding(judge.Difference):
    """A difference with the call that showed it. `finding["dim"]` is an argument of that call."""

    call: Call
    variant: str
    answer: dict

    def __str__(self):
        return f"{self.call.name} {self.call.dtype} {self.variant} {super().__str__()}"

    def __getitem__(self, key):
        return self.call.arguments.get(key, parameters(self.call.name)[key].default_value)

    def agrees_with(self, expected):
        stage = judge.held_as(self.stage, "backward" in self.call.name)
        return judge.agreement(self.ours, expected.to(self.ours.dtype), expected, stage, self.call.dtype)

    def as_in(self, call):
        """PyTorch's corresponding result for another call."""
        return pytorchs(call)[self.stage][self.result]

    def as_from(self, *results):
        """The corresponding one of these results, or of their gradients."""
        return judge.stages_of(results, self.call.leaves())[0][self.stage][self.result]


@dataclasses.dataclass(frozen=True, eq=False)
class Excuse:
    """A finding must fit every field. An excuse for a result must also say what the engine gives instead."""

    reason: str
    # With spaces between them, and without "aten." and ".default".
    ops: str
    dtypes: tuple[torch.dtype, ...]
    kind: str = "value"
    _: dataclasses.KW_ONLY
    # None for any.
    variant: str | None = None
    stages: tuple[str, ...] = ("values",)
    results: tuple[int, ...] = (0,)
    # A part of the engine's error, or of PyTorch's for a call that the engine accepted.
    says: str | None = None
    # What must hold, for the finding or for each element that differs.
    where: Callable[[Finding], bool | torch.Tensor] | None = None
    # What the engine must give, up to the usual rounding: a number, or the whole result.
    gives: Callable[[Finding], float | torch.Tensor] | None = None
    # The largest error, as a share of the element.
    bound: float | None = None
    # Whether it shows depends on the CPU's instructions or on what memory held, so a sweep may not need it.
    by_luck: bool = False

    def __post_init__(self):
        needed = {"value": self.gives or self.bound or self.where, "shape": self.gives, "dtype": self.gives}
        assert needed.get(self.kind, self.says), f"too wide: {self}"

    def __str__(self):
        return f"{self.reason} ({self.kind} of {self.ops})"

    @functools.cached_property
    def names(self):
        return [f"aten.{op}" if "." in op else f"aten.{op}.default" for op in self.ops.split()]

    def is_for(self, call, variant):
        return call.name in self.names and call.dtype in self.dtypes and self.variant in (None, variant)

    def fits(self, finding):
        return (
            self.is_for(finding.call, finding.variant)
            and finding.kind == self.kind
            and finding.stage in self.stages
            and finding.result in (None, *self.results)
            and (self.says or "") in finding.text
        )

    def covered(self, finding):
        """Which elements of a finding that fits it explains, or one flag for all."""
        covered = torch.as_tensor(self.where(finding) if self.where else True)
        if self.bound:
            covered = covered & ((finding.ours.double() / finding.theirs - 1).abs() <= self.bound)
        if self.gives and covered.any():
            expected, ours = self.gives(finding), finding.ours
            expected = expected.detach() if torch.is_tensor(expected) else torch.full_like(ours, expected)
            if expected.shape != ours.shape or (self.kind != "value" and expected.dtype != ours.dtype):
                return torch.tensor(False)
            agrees = finding.agrees_with(expected)
            # Places are right only together: taking some from each rule could name one element twice.
            covered = covered & (agrees if ours.is_floating_point() else agrees.all())
        return covered


def excuses_for(finding):
    """Those that together explain every element that differs, or none."""
    left, used = torch.tensor(True) if finding.wrong is None else finding.wrong, []
    for excuse in KNOWN:
        if excuse.fits(finding):
            covered = excuse.covered(finding)
            covered = covered.all() if finding.wrong is None else covered
            used += [excuse] * bool((left & covered).any())
            if not (left := left & ~covered).any():
                return used
    return []


def pytorchs(call):
    """Its results, stage by stage."""
    results, written = call.run()
    return judge.stages_of(results, call.leaves(), written)[0]


# Conditions.


def has_empty_argument(f):
    return any(tensor.numel() == 0 for value in f.call.arguments.values() for tensor in tensors(value))


def their_nan(f):
    return f.theirs.isnan()


def infinity_for_nan(f):
    return f.ours.isinf() & f.theirs.isnan()


def nan_for_infinity(f):
    return f.ours.isnan() & f.theirs.isinf()


def lost_in_both(f):
    return infinity_for_nan(f) | nan_for_infinity(f)


def points_at_the_value(f):
    source, dim = torch.atleast_1d(f["self"]), f["dim"]
    shape = list(source.shape)
    shape[dim] = 1
    places, values = f.ours.reshape(shape), f.answer["values"][0].reshape(shape)
    inside = places.clamp(0, source.shape[dim] - 1)
    return ((places == inside) & judge.identical(source.gather(dim, inside), values)).view(f.ours.shape)


def edges(f):
    if "bucketize" in f.call.name:
        return f["boundaries"]
    return f["sorted_sequence"] if f["sorter"] is None else f["sorted_sequence"].gather(-1, f["sorter"])


def is_unsorted(f):
    return not (edges(f)[..., :-1] <= edges(f)[..., 1:]).all()


def is_last_frame_of_lost_sample(f):
    is_last = torch.arange(1, len(f["log_probs"]) + 1).unsqueeze(-1) == torch.tensor(f["input_lengths"])
    return (is_last & ~f["log_probs"].sum((0, 2)).isfinite()).unsqueeze(-1)


def nan_in_bag(f):
    return f["mode"] == 2 and f.as_in(f.call.having(weight=f["weight"].isnan().to(f.call.dtype))) > 0


def nan_in_maximum(f):
    """The results are None, and then five lists of two tensors. The fourth has the new squares."""
    which = (f.result - 1) % 2
    return f["amsgrad"] and f["max_exp_avg_sqs"][which].isnan() | f.answer["values"][7 + which].isnan()


# What the engine gives, from plainer ops of PyTorch.


def zero(_):
    return 0


def nan(_):
    return math.nan


def in_f64(f):
    return f.as_in(f.call.cast(torch.float64))


def in_i64(f):
    return f.as_in(f.call.changed(torch.Tensor.long, ["self"])).to(f.theirs.dtype)


def statistics(f):
    """The mean, and the inverse of the deviation."""
    x = f["input"].double()
    x = x.flatten(-len(f["normalized_shape"])) if "layer" in f.call.name else x.transpose(0, 1).flatten(1)
    mean = x.mean(-1, keepdim=True)
    both = mean, ((x - mean).square().mean(-1) + f["eps"]).rsqrt()
    return both[f.result - 1].reshape(f.theirs.shape).float()


def running_statistics(f):
    dtype = torch.promote_types(f.call.dtype, torch.float32)
    return f["running_mean"].to(dtype) if f.result == 1 else (f["running_var"].to(dtype) + f["eps"]).rsqrt()


def saturated(f):
    source = f["src"] if "src" in f.call.arguments else f["self"]
    limits = torch.iinfo(torch.int64)
    whole = source.nan_to_num(0, 0, 0).long()
    whole = whole.masked_fill(source.isposinf(), limits.max).masked_fill(source.isneginf(), limits.min)
    return whole.to(f.theirs.dtype).expand(f.theirs.shape)


def stably_sorted(f):
    if "topk" not in f.call.name:
        return f.as_from(*f["self"].sort(dim=f["dim"], descending=f["descending"], stable=True))
    both = f["self"].sort(dim=f["dim"], descending=f["largest"], stable=True)
    return f.as_from(*(tensor.narrow(f["dim"], 0, f["k"]) for tensor in both))


def pooled_at_first_nan(f):
    """PyTorch takes the first of equal maxima, so each NaN becomes the only infinity."""
    x, first = f["self"], -3 if "3d" in f.call.name else -2
    (_, places), _ = f.call.having(self=x.detach().double().nan_to_num(math.inf, 1e300, -math.inf)).run()
    return f.as_from(x.flatten(first).gather(-1, places.flatten(first)).view(places.shape), places)


def multiplied_out(f):
    product = functools.reduce(torch.mul, f["self"].unbind(f["dim"]))
    return f.as_from(product.unsqueeze(f["dim"]) if f["keepdim"] else product)


def with_nan_as_positive(f):
    def replaced(x):
        return x.detach().nan_to_num(1, math.inf, -math.inf).requires_grad_(x.requires_grad)

    return f.as_in(f.call.changed(replaced, ["self_or_result" if "backward" in f.call.name else "self"]))


def by_bilinearity(f):
    """The input's gradient is linear in both `grad_output` and `weight`, so its derivative is two more of itself."""
    along_grad, _, along_weight = judge.seeds_for(f.call.leaves())
    calls = f.call.having(grad_output=along_grad), f.call.having(weight=along_weight)
    return sum(call.widened().run()[0][0] for call in calls)


def counted(f):
    is_right = f["right"] or f.call.arguments.get("side") == "right"
    sequence, values = edges(f), f["self"].unsqueeze(-1)
    sequence = sequence if sequence.ndim == 1 else sequence.unsqueeze(-2)
    return (~(sequence > values if is_right else sequence >= values)).sum(-1)


def after_log_sigmoid(f):
    return f.as_in(f.call.having(buffer=aten.log_sigmoid_forward(f["self"])[1]))


def after_multilabel_margin(f):
    _, is_target = aten.multilabel_margin_loss_forward(f["self"], f["target"], f["reduction"])
    return f.as_in(f.call.having(is_target=is_target))


def after_ctc(f):
    given = (f[key] for key in ["log_probs", "targets", "input_lengths", "target_lengths", "blank", "zero_infinity"])
    return f.as_in(f.call.having(log_alpha=aten._ctc_loss(*given)[1]))


def after_lstm(f):
    call = f.call.cast(torch.float32)
    given = [call.arguments[key] for key in ["input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp"]]
    options = "reverse batch_sizes mode hidden_size num_layers has_biases bidirectional batch_first train"
    left = aten.mkldnn_rnn_layer(*given, **{key: f[key] for key in options.split()})
    return f.as_in(call.having(**dict(zip(["output", "hy_", "cy_", "workspace"], left, strict=True))))


class BoundedSlope(torch.autograd.Function):
    """The slope of the binary cross entropy, with every divisor bounded."""

    @staticmethod
    def forward(context, x, target):
        context.save_for_backward(x, target)
        return (x - target) / (x * (1 - x)).clamp_min(LEAST_DIVISOR)

    @staticmethod
    def backward(context, grad):
        x, target = context.saved_tensors
        spread = (x * (1 - x)).clamp_min(LEAST_DIVISOR)
        return grad * (x * (x - 2 * target) + target) / spread / spread, -grad / spread


def with_bounded_divisors(f):
    slope = BoundedSlope.apply(f["self"], f["target"]) * f["grad_output"] * (1 if f["weight"] is None else f["weight"])
    return f.as_from(slope / slope.numel() if f["reduction"] == 1 else slope)


def loss_of_nothing(f):
    return math.nan if f["reduction"] == 1 else 0


def empty_batch(f):
    batch = torch.broadcast_shapes(f["x1"].shape[:-2], f["x2"].shape[:-2])
    return f.theirs.new_zeros(*batch, *f["x1"].shape[-2:])


def unshuffled(f):
    (*batch, channels, height, width), factor = f["self"].shape, f["downscale_factor"]
    return f.theirs.new_zeros(*batch, channels * factor**2, height // factor, width // factor)


def only_bias(f):
    batch, _, *sizes = f.theirs.shape
    zeros = f.theirs.new_zeros(batch, len(f["weight"]), *sizes)
    return zeros if f["bias"] is None else zeros + f["bias"].view(-1, *[1] * len(sizes))


def unvectorized(f):
    return f.as_in(variants.non_contiguous(f.call, None))


def mode_without_nan(f):
    """Each NaN becomes a number of its own, above all others."""
    x = f["self"].double().nan_to_num(math.nan, 1e300, -math.inf)
    distinct = torch.arange(2, 2 + x.numel(), dtype=torch.float64).view(x.shape) * 1e300
    values = f.as_in(f.call.having(self=x.where(~x.isnan(), distinct)))
    return values.masked_fill(values == 1e300, math.inf).masked_fill(values > 1e300, math.nan)


def gaps(left, right):
    return left.unsqueeze(-2) - right.unsqueeze(-3)


def distance_gradient(f):
    """For p of 1 or infinity, where the sign of a NaN is 0 and a gap that is not the widest has no share."""
    if "cdist" in f.call.name:
        gap, grad, distance = gaps(f["x1"], f["x2"]), f["grad_output"], f["cdist"]
    else:
        gap, pairs = gaps(f["self"], f["self"]), tuple(torch.triu_indices(len(f["self"]), len(f["self"]), 1))
        upper = (gap.new_zeros(gap.shape[:2]).index_put(pairs, f[key]) for key in ["grad_output", "pdist"])
        grad, distance = (half + half.T for half in upper)
    signs = gap.sign() if f["p"] == 1 else gap.sign().where(gap.abs() == distance.unsqueeze(-1), 0)
    return (grad.unsqueeze(-1) * signs).sum(-2)


def is_hidden_from_lost_query(f):
    lost = ~f["logsumexp"].isfinite().unflatten(1, (f["key"].shape[1], -1)).all(2)
    hidden = torch.arange(f["key"].shape[-2]).unsqueeze(-1) > torch.arange(lost.shape[-1])
    return f["is_causal"] and (hidden & lost.unsqueeze(-2)).any(-1, keepdim=True)


def is_infinite_beside_lost(f):
    lost = torch.nn.functional.pad(~f.theirs.isfinite(), [1, 1])
    return f.ours.isinf() & f.theirs.isfinite() & (lost[..., :-2] | lost[..., 2:])


def from_finite_gradients(f):
    return f.as_in(f.call.having(grad_output=f["grad_output"].nan_to_num(0, 0, 0)))


def because(reason):
    return functools.partial(Excuse, reason)


only_floats = because("Products, convolutions, pooling, softmax, dropout and backward ops take only floats.")
replayed_floats = because("Ops that only PyTorch's traces hold mostly take only floats, even with nothing to compute.")
lenient = because("They take some calls that PyTorch refuses, such as an image with no channels.")
tie = because("Of equal values, topk and sort take the first. PyTorch leaves that open.")
first_nan = because("Of several NaNs in a window, max pooling takes the first, and PyTorch the last.")
avoided_nan = because("PyTorch's own derivative makes a NaN that the engine's avoids.")
lost_norm = because("Where a norm meets an infinity, the order of terms decides whether a lost element is NaN or Inf.")
product = because("A product's derivative multiplies the other factors, where PyTorch divides.")
drawn = because("Training rrelu draws its slopes, so a replay takes them from the trace.")
from_input = because("A backward op works from the input, and not from what PyTorch's forward op left for it.")
kept_infinity = because("An infinity stays one in these sums, where the order of PyTorch's terms makes a NaN.")
unfinished = because("Given nothing to compute, these kernels of PyTorch leave their result unshaped or unwritten.")
no_channels = because("A convolution over no channels still has its filters, and a window cannot be empty.")
divisors = because("PyTorch adds 1e-12 to the divisors of these derivatives, and the engine bounds them by it.")
rounded_place = because("A place that falls on a pixel is rounded to its other side, so an infinity spreads there.")
unchecked = because("The engine lacks this check.")
NON_FINITE = {"variant": "non_finite"}
EMPTY = {"variant": "empty", "where": has_empty_argument}

# fmt: off
KNOWN = [
    # By choice.
    only_floats(
        "_adaptive_avg_pool2d _cdist_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax "
        "_softmax_backward_data native_group_norm_backward native_layer_norm_backward normal.Tensor_Tensor",
        NO_FLOATS, "error", says="must have a float dtype", where=has_empty_argument,
    ),
    only_floats(
        "convolution convolution_backward max_pool2d_with_indices mse_loss_backward smooth_l1_loss_backward",
        INTEGERS, "error", says="must have a float dtype",
    ),
    only_floats(
        "embedding_dense_backward native_dropout native_dropout_backward",
        NO_FLOATS, "error", says="must have a float dtype",
    ),
    only_floats(
        "avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward",
        (torch.int64,), "error", says="must have a float dtype",
    ),
    only_floats("normal_ randn_like", NO_FLOATS, "error", says="it is not defined for", where=has_empty_argument),
    only_floats("rrelu_with_noise_backward", NO_FLOATS, "error", says="it is not defined for these dtypes"),
    Excuse(
        "A norm's statistics are f32 at least, as on CUDA.",
        "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit.no_stats native_batch_norm "
        "native_layer_norm",
        HALVES, "dtype", results=(1, 2), gives=statistics,
    ),
    Excuse(
        "Outside training, batch norm still returns the statistics that it used.",
        "_batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm",
        FLOATS, "shape", results=(1, 2), where=lambda f: f.theirs.shape == (0,), gives=running_statistics,
    ),
    Excuse(
        "A norm's backward op has no derivative: with create_graph, the gradient is made of plain ops.",
        "native_batch_norm_backward native_layer_norm_backward",
        FLOATS, "error", stages=("gradients",), says="has no derivative for grad_out",
    ),
    Excuse(
        "A number that an integer dtype cannot hold is compared as it is, not wrapped.",
        "lt.Scalar", (torch.uint8,), where=lambda f: not 0 <= f["other"] <= 255, gives=in_i64,
    ),
    Excuse(
        "NaN becomes the integer 0, and an infinity the nearest i64. In C++ both are undefined.",
        "_to_copy copy_", FLOATS, **NON_FINITE, results=(0, 1), where=lambda f: f.ours.dtype in INTEGERS,
        gives=saturated,
    ),
    tie("topk sort", EVERY_DTYPE, results=(1,), gives=stably_sorted),
    tie("topk", FLOATS, stages=GRADIENTS, results=(0, 1), gives=stably_sorted),
    Excuse(
        "Of equal values, the order statistics too take another one's place.",
        "kthvalue mode", EVERY_DTYPE, results=(1,), where=points_at_the_value,
    ),
    first_nan(
        "adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices",
        FLOATS, **NON_FINITE, results=(1,), gives=pooled_at_first_nan,
    ),
    first_nan(
        "max_pool2d_with_indices", FLOATS, **NON_FINITE, stages=GRADIENTS, results=(0, 1), gives=pooled_at_first_nan,
    ),
    avoided_nan("as_strided", FLOATS, variant="broadcast", stages=SECOND, results=(1,), where=their_nan, gives=zero),
    avoided_nan(
        "std.correction var.correction",
        FLOATS, variant="empty", stages=SECOND, results=(1,), where=their_nan, gives=zero,
    ),
    avoided_nan(
        "smooth_l1_loss_backward",
        FLOATS, **NON_FINITE, stages=GRADIENTS[:2], results=(1, 2), where=their_nan, gives=zero,
    ),
    avoided_nan(
        "elu elu_backward", FLOATS, **NON_FINITE, stages=tuple(judge.STAGES), results=(0, 1, 2), where=their_nan,
        gives=with_nan_as_positive,
    ),
    avoided_nan(
        "convolution_backward",
        FLOATS, **NON_FINITE, stages=SECOND, results=(3,), where=their_nan, gives=by_bilinearity,
    ),
    avoided_nan(
        "gelu_backward", FLOATS, **NON_FINITE, stages=SECOND, results=(1,), where=infinity_for_nan, by_luck=True,
    ),
    avoided_nan(
        "binary_cross_entropy_backward",
        FLOATS, **NON_FINITE, stages=GRADIENTS, results=(0, 1, 2, 3), where=infinity_for_nan,
    ),
    product("prod.dim_int", FLOATS, **NON_FINITE, stages=GRADIENTS, results=(0, 1), gives=multiplied_out),
    product("prod.dim_int", FLOATS, **NON_FINITE, stages=SECOND, results=(0, 1), where=lost_in_both),
    lost_norm(
        "native_layer_norm native_group_norm _batch_norm_no_update _batch_norm_with_update _native_batch_norm_legit "
        "_native_batch_norm_legit_no_training native_batch_norm _weight_norm_interface_backward",
        FLOATS, **NON_FINITE, results=(0, 1), where=infinity_for_nan,
    ),
    lost_norm(
        "batch_norm_backward native_batch_norm_backward native_group_norm_backward native_layer_norm_backward",
        FLOATS, **NON_FINITE, results=(0, 1), where=lost_in_both,
    ),
    lost_norm("native_batch_norm", FLOATS, **NON_FINITE, stages=GRADIENTS, where=lost_in_both),
    replayed_floats(
        "_pdist_forward _trilinear max_pool3d_with_indices", NO_FLOATS, "error", says="must have a float dtype",
    ),
    replayed_floats(
        "bernoulli multi_margin_loss multilabel_margin_loss_forward native_group_norm",
        NO_FLOATS, "error", says="must have a float dtype", where=has_empty_argument,
    ),
    replayed_floats("upsample_bicubic2d upsample_bilinear2d", (torch.uint8,), "error", says="must have a float dtype"),
    replayed_floats(
        "addbmm addmm baddbmm bmm mm mv", BOOL, "error", says="which is not bool", where=has_empty_argument,
    ),
    replayed_floats("median nanmedian", NO_FLOATS, "error", **EMPTY, says="a dimension of size 0 has no greatest"),
    replayed_floats(
        "repeat_interleave.Tensor", (torch.int16, torch.int8, torch.uint8), "error", says="must be of dtype i64 or i32",
    ),
    lenient(
        "adaptive_max_pool2d adaptive_max_pool3d",
        FLOATS, "accepted", **EMPTY, says="non-zero size for non-batch dimensions",
    ),
    lenient(
        "col2im im2col reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
        "replication_pad3d",
        EVERY_DTYPE, "accepted", **EMPTY, says="non-zero dimensions for input",
    ),
    lenient("index_reduce", EVERY_DTYPE, "accepted", **EMPTY, says="out of range for tensor of size"),
    lenient("index_select", EVERY_DTYPE, "accepted", **EMPTY, says="self indexing axis dim should be positive"),
    lenient("searchsorted.Tensor", F64, "accepted", variant="misshapen", says="boundary and sorter must have the same"),
    lenient("_grouped_mm", F64 + INTEGERS, "accepted", says="to be Float32, BFloat16 or Float16 matrix"),
    lenient("_grouped_mm", HALVES, "accepted", says="strides should be multiple of 16 bytes"),
    lenient(
        "mkldnn_rnn_layer mkldnn_rnn_layer_backward",
        HALVES, "accepted", says="could not create a primitive descriptor", by_luck=True,
    ),
    drawn("rrelu_with_noise rrelu_with_noise_", FLOATS, "error", says="with training=1"),
    drawn("rrelu_with_noise rrelu_with_noise_", EVERY_DTYPE, "nameless", says="with training=1"),
    from_input("log_sigmoid_backward", FLOATS, **NON_FINITE, gives=after_log_sigmoid),
    from_input("multilabel_margin_loss_backward", FLOATS[:2], gives=after_multilabel_margin),
    from_input(
        "multilabel_margin_loss_backward", FLOATS[:2], "accepted", **NON_FINITE, says="'is_target' is out of range",
    ),
    from_input("_ctc_loss_backward", FLOATS[:2], **NON_FINITE, gives=after_ctc),
    from_input("mkldnn_rnn_layer_backward", (torch.float32, *HALVES), results=tuple(range(7)), gives=after_lstm),
    Excuse(
        "A search counts the elements below a value, which is the same only while they are sorted.",
        "bucketize.Tensor searchsorted.Tensor", FLOATS + INTEGERS, where=is_unsorted, gives=counted,
    ),
    kept_infinity(
        "std_mean.correction var_mean.correction _scaled_dot_product_flash_attention_for_cpu",
        FLOATS, **NON_FINITE, results=(1,), where=infinity_for_nan,
    ),
    kept_infinity(
        "_ctc_loss upsample_linear1d upsample_trilinear3d upsample_trilinear3d_backward",
        FLOATS, **NON_FINITE, where=infinity_for_nan,
    ),
    Excuse(
        "A bag's maximum keeps a NaN, which PyTorch's drops unless it comes first.",
        "_embedding_bag _embedding_bag_forward_only", FLOATS, **NON_FINITE, where=nan_in_bag, gives=nan,
    ),
    Excuse(
        "An index is checked even if there is nothing to add it to.",
        "index_add", EVERY_DTYPE, "error", **EMPTY, says="is out of bounds for size 0",
    ),
    # Quirks of PyTorch.
    Excuse("PyTorch's sixth is an f32.", "hardsigmoid_backward", F64, bound=3e-8),
    Excuse(
        "PyTorch's trigamma has a shorter series.",
        "polygamma polygamma_", F64, results=(0, 1), where=lambda f: f["n"] == 1, bound=1e-9,
    ),
    Excuse(
        "PyTorch's trigamma takes the phase of an integer in f32, and so misses the pole.",
        "polygamma", SIGNED, where=lambda f: f["n"] == 1 and f["self"] < 0, gives=lambda _: math.inf,
    ),
    Excuse("PyTorch takes the phase of an integer in f32.", "special_airy_ai special_bessel_y1", SIGNED, gives=in_f64),
    unfinished("_cdist_backward", FLOATS, "shape", where=has_empty_argument, gives=empty_batch),
    unfinished(
        "addmv", FLOATS + INTEGERS, "shape", **EMPTY, gives=lambda f: f.theirs.expand(len(f["mat"])),
    ),
    unfinished("pixel_unshuffle", EVERY_DTYPE, "shape", **EMPTY, gives=unshuffled),
    unfinished("multi_margin_loss", FLOATS, **EMPTY, gives=loss_of_nothing, by_luck=True),
    Excuse(
        "PyTorch's addbmm_ resizes the tensor that it writes.",
        "addbmm_", FLOATS + INTEGERS, "error", says="cannot be written in place",
        where=lambda f: f["self"].shape != (f["batch1"].shape[1], f["batch2"].shape[2]),
    ),
    divisors("binary_cross_entropy", F64, stages=SECOND, results=(0, 1, 2), bound=1e-8),
    divisors("binary_cross_entropy_backward", F64, stages=GRADIENTS, results=(0, 1, 2, 3), gives=with_bounded_divisors),
    Excuse(
        "AMSGrad's maximum keeps a NaN, which PyTorch's fused op drops in some elements.",
        "_fused_adam_ _fused_adamw_", FLOATS, **NON_FINITE, results=(1, 2, 9, 10), where=nan_in_maximum, gives=nan,
        by_luck=True,
    ),
    Excuse(
        "What a logical op overwrites has no gradient. PyTorch leaves it the old one.",
        "logical_and_ logical_not_ logical_or_", FLOATS, stages=GRADIENTS, results=(0, 1, 2), gives=zero,
    ),
    Excuse(
        "Dropout's mask is bool for an empty tensor too.",
        "native_dropout", FLOATS, "dtype", results=(1,), where=has_empty_argument, gives=lambda f: f.theirs.bool(),
    ),
    no_channels("convolution", FLOATS, "shape", **EMPTY, gives=only_bias, by_luck=True),
    no_channels(
        "convolution", FLOATS, "error", variant="empty", stages=("gradients",), says="cannot be the gradients of",
        where=lambda f: f["input"].shape[1] == 0, by_luck=True,
    ),
    no_channels("convolution_backward", FLOATS, "error", **EMPTY, says="a window cannot have size", by_luck=True),
    Excuse(
        "oneDNN, on CPUs where PyTorch uses it for this, fails on a transposed convolution with no output channels.",
        "convolution convolution_backward", FLOATS[1:], "accepted", **EMPTY, says="primitive descriptor", by_luck=True,
    ),
    Excuse(
        "Scores need a class, even if all labels are ignored.",
        "nll_loss_forward", FLOATS, "error", **EMPTY, says="is out of bounds for size 0",
    ),
    replayed_floats("addmv", BOOL, "error", **EMPTY, says="which is not bool"),
    unfinished("multilabel_margin_loss_forward", FLOATS, **EMPTY, gives=loss_of_nothing, by_luck=True),
    kept_infinity("_trilinear", FLOATS, **NON_FINITE, where=infinity_for_nan),
    Excuse(
        "The order of terms decides whether a lost element is NaN or Inf.",
        "_ctc_loss upsample_trilinear3d_backward _scaled_dot_product_flash_attention_for_cpu_backward",
        FLOATS, **NON_FINITE, results=(0, 1, 2), where=lost_in_both,
    ),
    Excuse(
        "An index is checked even if there is nothing to fill or to score.",
        "index_fill.int_Scalar nll_loss2d_forward", EVERY_DTYPE, "error", **EMPTY, says="is out of bounds for size 0",
    ),
    Excuse(
        "At a NaN, PyTorch's vector loop disagrees with its scalar loop, which the engine follows.",
        "hardshrink_backward hardswish_backward hardtanh_backward logit_backward softshrink_backward",
        FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan(), gives=unvectorized, by_luck=True,
    ),
    Excuse(
        "PyTorch ignores the stride of concatenated targets.",
        "_ctc_loss", FLOATS[:2], variant="non_contiguous", where=lambda f: f["targets"].ndim == 1,
        gives=lambda f: f.as_in(f.call.changed(torch.Tensor.contiguous, ["targets"])),
    ),
    Excuse(
        "A NaN upsets the order in which PyTorch looks for the mode.",
        "mode", FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan().any(), gives=mode_without_nan,
    ),
    Excuse(
        "The widest gap is NaN if any is. PyTorch's skips a NaN.",
        "_cdist_forward", FLOATS[:2], **NON_FINITE, gives=nan,
        where=lambda f: f["p"] == math.inf and gaps(f["x1"], f["x2"]).isnan().any(-1),
    ),
    avoided_nan(
        "_cdist_backward _pdist_backward", FLOATS[:2], **NON_FINITE, gives=distance_gradient,
        where=lambda f: f["p"] in (1, math.inf) and their_nan(f),
    ),
    Excuse(
        "A NaN stays one, where PyTorch first looks whether the other argument is 0 or infinite.",
        "igamma igammac", FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan() | f["other"].isnan(), gives=nan,
    ),
    Excuse(
        "PyTorch's expansion for large arguments is less exact.",
        "igammac igammac_", (torch.float64, torch.int32), results=(0, 1), bound=2e-9,
        where=lambda f: f.ours.dtype == torch.float64 and f["self"] > 20,
    ),
    Excuse(
        "A divisor that the result's dtype cannot hold is taken as it is, not wrapped.",
        "fmod.Tensor", SIGNED, variant="promoted", where=lambda f: f.ours.dtype == torch.uint8 and f["other"] < 0,
        gives=in_i64,
    ),
    Excuse(
        "PyTorch does not check the size of an empty result.",
        "repeat_interleave.Tensor", INTEGERS, "error", **EMPTY, says="output_size must be 0",
    ),
    Excuse(
        "PyTorch lets a number overflow these dtypes, and the engine refuses it.",
        "scalar_tensor", HALVES, "error", says="without overflow",
        where=lambda f: abs(f["s"]) > torch.finfo(f.call.dtype).max,
    ),
    Excuse(
        "PyTorch ignores empty weights, and counts in i64.",
        "bincount", INTEGERS, "dtype", **EMPTY, gives=lambda f: f.theirs.double(),
    ),
    no_channels("convolution_backward", HALVES, "accepted", **EMPTY, says="non-empty", by_luck=True),
    # Faults of the engine, each held to what it does now.
    Excuse(
        "A fractional threshold promotes integers to f32, where PyTorch truncates it.",
        "threshold_backward", SIGNED, "dtype", where=lambda f: isinstance(f["threshold"], float),
        gives=lambda f: f["grad_output"].where(f["self"] > f["threshold"], 0).float(),
    ),
    Excuse(
        "In a sample's last frame, a NaN reaches labels that cannot end it. PyTorch does not look at those.",
        "_ctc_loss_backward", FLOATS[:2], **NON_FINITE, where=is_last_frame_of_lost_sample, gives=nan,
    ),
    Excuse(
        "A NaN loss does not reach the gradient of a class that the target lacks.",
        "_ctc_loss_backward", FLOATS[:2], **NON_FINITE, gives=lambda f: f["log_probs"].exp() * f["grad"].unsqueeze(-1),
        where=lambda f: f["neg_log_likelihood"].isnan().unsqueeze(-1),
    ),
    Excuse("An outer product takes no bool.", "addr addr_", BOOL, "error", says="which is not bool"),
    Excuse(
        "The tail of zeta's sum is a NaN for an infinite power.",
        "special_zeta", FLOATS[:2], **NON_FINITE, where=lambda f: f["self"].isposinf() & nan_for_infinity(f),
    ),
    Excuse(
        "A query whose logsumexp is lost also spoils the values that the causal mask hides from it.",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        FLOATS, **NON_FINITE, results=(2,), where=is_hidden_from_lost_query, gives=nan,
    ),
    rounded_place("upsample_trilinear3d_backward", HALVES, **NON_FINITE, where=is_infinite_beside_lost),
    rounded_place("upsample_trilinear3d_backward", HALVES, **NON_FINITE, where=their_nan, gives=from_finite_gradients),
    unchecked("col2im", F64, "accepted", variant="misshapen", says="to be divisible by the product of kernel_size"),
    unchecked("glu_backward", FLOATS, "accepted", **EMPTY, says="doesn't match the broadcast shape"),
    unchecked("randint.low", (torch.uint8,), "accepted", says="from is out of bounds"),
    unchecked("rrelu_with_noise", F64, "accepted", variant="misshapen", says="noise tensor shape must match"),
]
# fmt: on
