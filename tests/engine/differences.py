"""Where the engine differs from PyTorch on the CPU, and why."""

import re

# PyTorch has no kernel for these on the CPU, so test_engine_fused.py holds them against what they mean.
ONLY_ON_GPUS = re.compile(
    r"aten\.(_?cudnn|miopen|_thnn|_fused_rms|_scaled_dot_product_(?!flash_attention_for_cpu)|\w*mm\.dtype)"
)

GRADIENTS = "[a-z ]*gradients"
# Each reason with its pattern, which must match the start of "op dtype variant stage kind: details", or of
# "op underived" for an op whose gradients cannot be compared.
KNOWN = {
    # By choice.
    "Products, convolutions, pooling, softmax, dropout and backward ops take only floats.": (
        r"(\w*mm|conv|\w+_pool2d|\w*softmax|\w+_backward|native_dropout|randn|normal)\S* (i\d+|u8|bool) \w+ "
        "values error: .*(float dtype|not defined for)"
    ),
    "A running sum cannot be written into bool.": r"cumsum_.default bool in_place values error",
    "A norm's statistics are f32 at least, as on CUDA.": (
        r"native_\w+_norm.default b?f16 \w+ values dtype: torch.float32.*result [12]"
    ),
    "Outside training, batch norm still returns the statistics that it used.": (
        r"native_batch_norm.default .* values shape: .* not torch.Size\(\[0\]\) .result [12]"
    ),
    "A norm's backward op has no derivative: with create_graph, the gradient is made of plain ops.": (
        r"native_\w+_norm_backward.default (.* has no derivative|underived)"
    ),
    "A number that an integer dtype cannot hold is compared as it is, not wrapped.": (
        r"(eq|ne|[lg][te])_?\.\w+ u8 \w+ values value"
    ),
    "NaN becomes the integer 0, and an infinity the nearest i64. In C++ both are undefined.": (
        r"(_to_copy|copy_).default \w+ non_finite values value: \[-?\d+[],]"
    ),
    "Of equal values, topk takes the first. PyTorch leaves that open.": (
        rf"topk.default (?!f(32|64) (as_given|non_contiguous))\w+ \w+ (values .*result 1|{GRADIENTS} value)"
    ),
    "Of several NaNs in a window, max pooling takes the first, and PyTorch the last.": (
        rf"max_pool2d_with_indices.default \w+ non_finite (values value.*result 1|{GRADIENTS} value)"
    ),
    "PyTorch's own derivative makes a NaN that the engine's avoids.": (
        rf"(binary_cross|convolution_backward|elu|gelu|prod|smooth_l1)\S* \w+ non_finite {GRADIENTS} their NaN|"
        r"elu_backward.default \w+ non_finite values their NaN|"
        r"(as_strided.default \w+ broadcast|(std|var).correction \w+ empty) second gradients their NaN"
    ),
    "Where a norm meets an infinity, the same elements are lost, but the order of terms decides NaN or Inf.": (
        r"native_\w+_norm\S* \w+ non_finite [a-z ]+ (NaN or infinity|their NaN: \[-?inf)"
    ),
    "A product's derivative multiplies the other factors, where PyTorch divides, so an infinity spreads otherwise.": (
        r"prod.dim_int \w+ non_finite second gradients (non-finite|NaN or infinity)"
    ),
    # Quirks of PyTorch.
    "PyTorch adds 1e-12 to the divisors of this second derivative, and the engine bounds them by it.": (
        rf"binary_cross_entropy(.default f64 \w+ second gradients|_backward.default f64 \w+ {GRADIENTS}) value|"
        rf"binary_cross_entropy_backward.default f64 non_finite {GRADIENTS} non-finite"
    ),
    "AMSGrad's maximum keeps a NaN, which PyTorch's fused op drops in some elements.": (
        r"_fused_adamw?_.default \w+ non_finite values non-finite: \[nan.*result [0189]"
    ),
    "What a logical op overwrites has no gradient. PyTorch leaves it the old one.": (
        rf"logical_\w+_.default \w+ in_place {GRADIENTS} value: \[0.0"
    ),
    "PyTorch has no derivative of these. The engine's silu_backward is compared through silu.": (
        "(floor_divide|silu_backward).default underived"
    ),
    "Dropout's mask is bool for an empty tensor too.": r"native_dropout.default .* values dtype: torch.bool",
    "A convolution over no channels still has its filters, and a window cannot be empty.": (
        r"convolution(_backward)?.default \w+ empty (values shape|gradients error|values error: .*a window cannot)"
    ),
    "oneDNN fails on a transposed convolution with no output channels.": r"convolution.* empty .* primitive descriptor",
    "Scores need a class, even if all labels are ignored.": r"nll_loss_forward\S* \w+ empty values error: .*size 0",
}


def reason_for(finding):
    return next((reason for reason, pattern in KNOWN.items() if re.match(pattern, finding)), None)
