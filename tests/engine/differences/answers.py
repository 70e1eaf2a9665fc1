"""What the engine gives where it differs, from plainer ops of PyTorch. Each takes a finding."""

import functools
import math

import torch

from engine import judge, variants
from engine.differences.conditions import edges

aten = torch.ops.aten
LEAST_DIVISOR = torch.tensor(1e-12, dtype=torch.float32).item()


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


def from_finite_gradients(f):
    return f.as_in(f.call.having(grad_output=f["grad_output"].nan_to_num(0, 0, 0)))
