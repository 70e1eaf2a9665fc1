"""Where the engine differs from PyTorch on the CPU, and why."""

import functools
import math
import re

import torch

from engine import judge
from engine.differences import answers, conditions
from engine.differences.excuse import Excuse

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


def because(reason):
    return functools.partial(Excuse, reason)


only_floats = because("Products, convolutions, pooling, softmax, dropout and backward ops take only floats.")
replayed_floats = because("Ops that only PyTorch's traces hold mostly take only floats, even with nothing to compute.")
lenient = because("They take some calls that PyTorch refuses, such as an image with no channels.")
tie = because("Of equal values, topk and sort take the first. PyTorch leaves that open.")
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
NON_FINITE = {"variant": "non_finite"}
EMPTY = {"variant": "empty", "where": conditions.has_empty_argument}

# fmt: off
KNOWN = [
    # By choice.
    only_floats(
        "_adaptive_avg_pool2d _cdist_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax "
        "_softmax_backward_data native_group_norm_backward native_layer_norm_backward normal.Tensor_Tensor",
        NO_FLOATS, "error", says="must have a float dtype", where=conditions.has_empty_argument,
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
    only_floats(
        "normal_ randn_like", NO_FLOATS, "error", says="it is not defined for", where=conditions.has_empty_argument,
    ),
    only_floats("rrelu_with_noise_backward", NO_FLOATS, "error", says="it is not defined for these dtypes"),
    Excuse(
        "A norm's statistics are f32 at least, as on CUDA.",
        "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit.no_stats native_batch_norm "
        "native_layer_norm",
        HALVES, "dtype", results=(1, 2), gives=answers.statistics,
    ),
    Excuse(
        "Outside training, batch norm still returns the statistics that it used.",
        "_batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm",
        FLOATS, "shape", results=(1, 2), where=lambda f: f.theirs.shape == (0,), gives=answers.running_statistics,
    ),
    Excuse(
        "A norm's backward op has no derivative: with create_graph, the gradient is made of plain ops.",
        "native_batch_norm_backward native_layer_norm_backward",
        FLOATS, "error", stages=("gradients",), says="has no derivative for grad_out",
    ),
    Excuse(
        "A number that an integer dtype cannot hold is compared as it is, not wrapped.",
        "lt.Scalar", (torch.uint8,), where=lambda f: not 0 <= f["other"] <= 255, gives=answers.in_i64,
    ),
    Excuse(
        "NaN becomes the integer 0, and an infinity the nearest i64. In C++ both are undefined.",
        "_to_copy copy_", FLOATS, **NON_FINITE, results=(0, 1), where=lambda f: f.ours.dtype in INTEGERS,
        gives=answers.saturated,
    ),
    tie("topk sort", EVERY_DTYPE, results=(1,), gives=answers.stably_sorted),
    tie("topk", FLOATS, stages=GRADIENTS, results=(0, 1), gives=answers.stably_sorted),
    Excuse(
        "Of equal values, the order statistics too take another one's place.",
        "kthvalue mode", EVERY_DTYPE, results=(1,), where=conditions.points_at_the_value,
    ),
    avoided_nan(
        "as_strided",
        FLOATS, variant="broadcast", stages=SECOND, results=(1,), where=conditions.their_nan, gives=answers.zero,
    ),
    avoided_nan(
        "std.correction var.correction",
        FLOATS, variant="empty", stages=SECOND, results=(1,), where=conditions.their_nan, gives=answers.zero,
    ),
    avoided_nan(
        "smooth_l1_loss_backward",
        FLOATS, **NON_FINITE, stages=GRADIENTS[:2], results=(1, 2), where=conditions.their_nan, gives=answers.zero,
    ),
    avoided_nan(
        "elu elu_backward", FLOATS, **NON_FINITE, stages=tuple(judge.STAGES), results=(0, 1, 2),
        where=conditions.their_nan,
        gives=answers.with_nan_as_positive,
    ),
    avoided_nan(
        "convolution_backward",
        FLOATS, **NON_FINITE, stages=SECOND, results=(3,), where=conditions.their_nan, gives=answers.by_bilinearity,
    ),
    avoided_nan(
        "gelu_backward", FLOATS, **NON_FINITE, stages=SECOND, results=(1,), where=conditions.infinity_for_nan,
        by_luck=True,
    ),
    avoided_nan(
        "binary_cross_entropy_backward",
        FLOATS, **NON_FINITE, stages=GRADIENTS, results=(0, 1, 2, 3), where=conditions.infinity_for_nan,
    ),
    product("prod.dim_int", FLOATS, **NON_FINITE, stages=GRADIENTS, results=(0, 1), gives=answers.multiplied_out),
    product("prod.dim_int", FLOATS, **NON_FINITE, stages=SECOND, results=(0, 1), where=conditions.lost_in_both),
    lost_norm(
        "native_layer_norm native_group_norm _batch_norm_no_update _batch_norm_with_update _native_batch_norm_legit "
        "_native_batch_norm_legit_no_training native_batch_norm _weight_norm_interface_backward",
        FLOATS, **NON_FINITE, results=(0, 1), where=conditions.infinity_for_nan,
    ),
    lost_norm(
        "batch_norm_backward native_batch_norm_backward native_group_norm_backward native_layer_norm_backward",
        FLOATS, **NON_FINITE, results=(0, 1), where=conditions.lost_in_both,
    ),
    lost_norm("native_batch_norm", FLOATS, **NON_FINITE, stages=GRADIENTS, where=conditions.lost_in_both),
    replayed_floats(
        "_pdist_forward _trilinear max_pool3d_with_indices", NO_FLOATS, "error", says="must have a float dtype",
    ),
    replayed_floats(
        "bernoulli multi_margin_loss multilabel_margin_loss_forward native_group_norm",
        NO_FLOATS, "error", says="must have a float dtype", where=conditions.has_empty_argument,
    ),
    replayed_floats("upsample_bicubic2d upsample_bilinear2d", (torch.uint8,), "error", says="must have a float dtype"),
    replayed_floats(
        "addbmm addmm baddbmm bmm mm mv", BOOL, "error", says="which is not bool", where=conditions.has_empty_argument,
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
    from_input("log_sigmoid_backward", FLOATS, **NON_FINITE, gives=answers.after_log_sigmoid),
    from_input("multilabel_margin_loss_backward", FLOATS[:2], gives=answers.after_multilabel_margin),
    from_input(
        "multilabel_margin_loss_backward", FLOATS[:2], "accepted", **NON_FINITE, says="'is_target' is out of range",
    ),
    from_input("_ctc_loss_backward", FLOATS[:2], **NON_FINITE, gives=answers.after_ctc),
    from_input(
        "mkldnn_rnn_layer_backward", (torch.float32, *HALVES), results=tuple(range(7)), gives=answers.after_lstm,
    ),
    Excuse(
        "A search counts the elements below a value, which is the same only while they are sorted.",
        "bucketize.Tensor searchsorted.Tensor", FLOATS + INTEGERS, where=conditions.is_unsorted, gives=answers.counted,
    ),
    kept_infinity(
        "std_mean.correction var_mean.correction _scaled_dot_product_flash_attention_for_cpu",
        FLOATS, **NON_FINITE, results=(1,), where=conditions.infinity_for_nan,
    ),
    kept_infinity(
        "_ctc_loss upsample_linear1d upsample_trilinear3d upsample_trilinear3d_backward",
        FLOATS, **NON_FINITE, where=conditions.infinity_for_nan,
    ),
    Excuse(
        "A bag's maximum keeps a NaN, which PyTorch's drops unless it comes first.",
        "_embedding_bag _embedding_bag_forward_only", FLOATS, **NON_FINITE, where=conditions.nan_in_bag,
        gives=answers.nan,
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
    Excuse(
        "PyTorch takes the phase of an integer in f32.",
        "special_airy_ai special_bessel_y1", SIGNED, gives=answers.in_f64,
    ),
    unfinished("_cdist_backward", FLOATS, "shape", where=conditions.has_empty_argument, gives=answers.empty_batch),
    unfinished(
        "addmv", FLOATS + INTEGERS, "shape", **EMPTY, gives=lambda f: f.theirs.expand(len(f["mat"])),
    ),
    unfinished("pixel_unshuffle", EVERY_DTYPE, "shape", **EMPTY, gives=answers.unshuffled),
    unfinished("multi_margin_loss", FLOATS, **EMPTY, gives=answers.loss_of_nothing, by_luck=True),
    Excuse(
        "PyTorch's addbmm_ resizes the tensor that it writes.",
        "addbmm_", FLOATS + INTEGERS, "error", says="cannot be written in place",
        where=lambda f: f["self"].shape != (f["batch1"].shape[1], f["batch2"].shape[2]),
    ),
    divisors("binary_cross_entropy", F64, stages=SECOND, results=(0, 1, 2), bound=1e-8),
    divisors(
        "binary_cross_entropy_backward",
        F64, stages=GRADIENTS, results=(0, 1, 2, 3), gives=answers.with_bounded_divisors,
    ),
    Excuse(
        "AMSGrad's maximum keeps a NaN, which PyTorch's fused op drops in some elements.",
        "_fused_adam_ _fused_adamw_", FLOATS, **NON_FINITE, results=(1, 2, 9, 10), where=conditions.nan_in_maximum,
        gives=answers.nan,
        by_luck=True,
    ),
    Excuse(
        "What a logical op overwrites has no gradient. PyTorch leaves it the old one.",
        "logical_and_ logical_not_ logical_or_", FLOATS, stages=GRADIENTS, results=(0, 1, 2), gives=answers.zero,
    ),
    Excuse(
        "Dropout's mask is bool for an empty tensor too.",
        "native_dropout", FLOATS, "dtype", results=(1,), where=conditions.has_empty_argument,
        gives=lambda f: f.theirs.bool(),
    ),
    no_channels("convolution", FLOATS, "shape", **EMPTY, gives=answers.only_bias, by_luck=True),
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
    unfinished("multilabel_margin_loss_forward", FLOATS, **EMPTY, gives=answers.loss_of_nothing, by_luck=True),
    kept_infinity("_trilinear", FLOATS, **NON_FINITE, where=conditions.infinity_for_nan),
    Excuse(
        "The order of terms decides whether a lost element is NaN or Inf.",
        "_ctc_loss upsample_trilinear3d_backward _scaled_dot_product_flash_attention_for_cpu_backward",
        FLOATS, **NON_FINITE, results=(0, 1, 2), where=conditions.lost_in_both,
    ),
    Excuse(
        "An index is checked even if there is nothing to fill or to score.",
        "index_fill.int_Scalar nll_loss2d_forward", EVERY_DTYPE, "error", **EMPTY, says="is out of bounds for size 0",
    ),
    Excuse(
        "At a NaN, PyTorch's vector loop disagrees with its scalar loop, which the engine follows.",
        "hardshrink_backward hardswish_backward hardtanh_backward logit_backward softshrink_backward",
        FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan(), gives=answers.unvectorized, by_luck=True,
    ),
    Excuse(
        "PyTorch ignores the stride of concatenated targets.",
        "_ctc_loss", FLOATS[:2], variant="non_contiguous", where=lambda f: f["targets"].ndim == 1,
        gives=lambda f: f.as_in(f.call.changed(torch.Tensor.contiguous, ["targets"])),
    ),
    Excuse(
        "A NaN upsets the order in which PyTorch looks for the mode.",
        "mode", FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan().any(), gives=answers.mode_without_nan,
    ),
    Excuse(
        "The widest gap is NaN if any is. PyTorch's skips a NaN.",
        "_cdist_forward", FLOATS[:2], **NON_FINITE, gives=answers.nan,
        where=lambda f: f["p"] == math.inf and answers.gaps(f["x1"], f["x2"]).isnan().any(-1),
    ),
    avoided_nan(
        "_cdist_backward _pdist_backward", FLOATS[:2], **NON_FINITE, gives=answers.distance_gradient,
        where=lambda f: f["p"] in (1, math.inf) and conditions.their_nan(f),
    ),
    Excuse(
        "A NaN stays one, where PyTorch first looks whether the other argument is 0 or infinite.",
        "igamma igammac", FLOATS, **NON_FINITE, where=lambda f: f["self"].isnan() | f["other"].isnan(),
        gives=answers.nan,
    ),
    Excuse(
        "PyTorch's expansion for large arguments is less exact.",
        "igammac igammac_", (torch.float64, torch.int32), results=(0, 1), bound=2e-9,
        where=lambda f: f.ours.dtype == torch.float64 and f["self"] > 20,
    ),
    Excuse(
        "A divisor that the result's dtype cannot hold is taken as it is, not wrapped.",
        "fmod.Tensor", SIGNED, variant="promoted", where=lambda f: f.ours.dtype == torch.uint8 and f["other"] < 0,
        gives=answers.in_i64,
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
    Excuse(
        "In a row shorter than its vectors, PyTorch passes over NaNs for the maximum, and may take all for masked.",
        "_scaled_dot_product_flash_attention_for_cpu",
        FLOATS, **NON_FINITE, results=(0, 1), where=conditions.is_zero_in_short_row, gives=answers.nan, by_luck=True,
    ),
    Excuse(
        "Two terms cancel but for their rounding, whose sign an infinite weight takes.",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        FLOATS, **NON_FINITE, results=(1,), where=conditions.is_infinite_at_only_key, gives=lambda f: -f.theirs,
        by_luck=True,
    ),
    # Faults of the engine, each held to what it does now.
    Excuse(
        "A fractional threshold promotes integers to f32, where PyTorch truncates it.",
        "threshold_backward", SIGNED, "dtype", where=lambda f: isinstance(f["threshold"], float),
        gives=lambda f: f["grad_output"].where(f["self"] > f["threshold"], 0).float(),
    ),
    rounded_place("upsample_trilinear3d_backward", HALVES, **NON_FINITE, where=conditions.is_infinite_beside_lost),
    rounded_place(
        "upsample_trilinear3d_backward",
        HALVES, **NON_FINITE, where=conditions.their_nan, gives=answers.from_finite_gradients,
    ),
]
# fmt: on
