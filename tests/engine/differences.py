"""Where the engine differs from PyTorch on the CPU, and why."""

import re

# PyTorch has no kernel for these on the CPU, so test_fused.py holds them against what they mean.
ONLY_ON_GPUS = re.compile(
    r"aten\.(_?cudnn|miopen|batch_norm_(stats|gather|elemt|backward_)|_thnn|"
    r"_fused_rms|_scaled_dot_product_(?!flash_attention_for_cpu)|\w*mm\.dtype)"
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
        r"(native_\w+_norm|\w+batch_norm\w+)\.\w+ b?f16 \w+ values dtype: torch.float32.*result [12]"
    ),
    "Outside training, batch norm still returns the statistics that it used.": (
        r"\w*batch_norm\S* .* values shape: .* not torch.Size\(\[0\]\) .result [12]"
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
        rf"\w*max_pool\S* \w+ non_finite (values value.*result 1|{GRADIENTS} value)"
    ),
    "PyTorch's own derivative makes a NaN that the engine's avoids.": (
        rf"(binary_cross|convolution_backward|elu|gelu|prod|smooth_l1)\S* \w+ non_finite {GRADIENTS} their NaN|"
        r"elu_backward.default \w+ non_finite values their NaN|"
        r"(as_strided.default \w+ broadcast|(std|var).correction \w+ empty) second gradients their NaN"
    ),
    "Where a norm meets an infinity, the same elements are lost, but the order of terms decides NaN or Inf.": (
        r"(native_\w+_norm|\w*(batch|_weight)_norm)\S* \w+ non_finite [a-z ]+ (NaN or infinity|their NaN: \[-?inf)"
    ),
    "A product's derivative multiplies the other factors, where PyTorch divides, so an infinity spreads otherwise.": (
        r"prod.dim_int \w+ non_finite second gradients (non-finite|NaN or infinity)"
    ),
    "Ops that only PyTorch's traces hold mostly take only floats, even where there is nothing to compute.": (
        r"(_pdist|_trilinear|\w+_pool3d|bernoulli|multi|native_group_norm|upsample|mv\.|\w*mm\.|repeat_interleave)\S* "
        r"(i\d+|u8|bool) \w+ values error: .*(float dtype|not bool|dtype i64 or i32)|"
        r"threshold_backward.default (i\d+|u8|bool) \w+ values dtype|"
        r"\w*median.default (i\d+|u8|bool) \w+ values error: .*size 0"
    ),
    "They take some calls that PyTorch refuses, such as an image with no channels.": (
        r"(adaptive_max_pool|\w+_pad\dd|col2im|im2col|index_(reduce|select))\S* \w+ empty values accepted|"
        r"(searchsorted|soft_margin_loss|index_reduce)\S* f64 misshapen values accepted|"
        r"(_grouped_mm|mkldnn_rnn)\S* .* accepted: .*(Float16 matrix|multiple of 16 bytes|primitive descriptor)"
    ),
    "Training rrelu draws its slopes, so a replay takes them from the trace.": r"rrelu_with_noise\S* .* training=1",
    "Of equal values, the order statistics too take another one's place.": (
        r"(kthvalue|mode|\w*median|sort.default)\S* .* values value: .*result 1"
    ),
    "A backward op works from the input, and not from what PyTorch's forward op left for it.": (
        r"(log_sigmoid|multilabel_margin_loss|_ctc_loss|mkldnn_rnn_layer)_backward\S* \w+ "
        r"(non_finite|broadcast) values|"
        # The sample's workspace is an f32 forward op's, which oneDNN misreads where it has these dtypes.
        r"mkldnn_rnn_layer_backward\S* b?f16 \w+ values"
    ),
    "A search counts the elements below a value, which is the same only while they are sorted.": (
        r"(bucketize|searchsorted)\S* (u8 \w+|\w+ (non_finite|broadcast)) values value"
    ),
    "An infinity stays one in these sums, where the order of PyTorch's terms makes a NaN.": (
        r"(_scaled_dot\w+cpu|_ctc_loss|(std|var)_mean|upsample_\w+)\.\w+ \w+ non_finite values their NaN: \[-?inf"
    ),
    "A bag's maximum keeps a NaN, which PyTorch's drops unless it comes first.": (
        r"_embedding_bag(_forward_only)?.default \w+ non_finite values non-finite: \[nan"
    ),
    "An index is checked even if there is nothing to add it to.": r"index_add.default \w+ empty values error: .*size 0",
    # Quirks of PyTorch.
    "PyTorch's are less exact: a sixth in f32, a shorter series, and a phase in f32 that also misses a pole.": (
        r"(hardsigmoid_backward.default|polygamma_?.default) f64 \w+ values value|"
        r"(special_(airy_ai|bessel_..)|polygamma).default (i\d+|u8) \w+ values value|"
        r"polygamma_?.default \w+ \w+ values non-finite: \[inf"
    ),
    "Given nothing to compute, these kernels of PyTorch leave their result unshaped or unwritten.": (
        r"(_cdist_backward.default .*\[0, |(addmv|pixel_unshuffle).default \w+ empty values shape)|"
        r"multi_margin_loss.default \w+ empty values non-finite"
    ),
    "PyTorch's addbmm_ resizes the tensor that it writes.": r"addbmm_.default .* cannot be written in place",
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
