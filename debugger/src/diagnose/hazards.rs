//! The table of facts about ops: how each can go non-finite, and what helps.

use crate::listed;

#[derive(Clone, Copy, Debug)]
pub(super) enum Hazard {
    /// The numerator's and the divisor's parameters. A reciprocal has no numerator.
    Divides(Option<&'static str>, &'static str),
    /// The parameter, the interval in which the result is not NaN, and the points at which it is infinite.
    Domain(&'static str, f64, f64, &'static [f64]),
    Power,
    /// It normalises along a dimension, so it needs a finite entry in each row.
    Softmax,
    Product,
    /// It divides by a count of its inputs.
    Averages,
    /// It divides by a count of the targets that are not ignored.
    AveragesTargets,
    /// It divides by a spread or a length.
    Normalises,
    Exponential,
    Solves,
    Aligns,
}

const INF: f64 = f64::INFINITY;
const POSITIVE: Hazard = Hazard::Domain("self", 0.0, INF, &[0.0]);

/// Base names, their hazard, and what to try when it strikes.
const HAZARDS: &[(&str, Hazard, &str)] = &[
    (
        "div true_divide floor_divide remainder fmod",
        Hazard::Divides(Some("self"), "other"),
        "keep the divisor from 0, as in x / y.clamp_min(1e-6)",
    ),
    ("addcdiv", Hazard::Divides(Some("tensor1"), "tensor2"), "add a small constant to the divisor"),
    ("reciprocal", Hazard::Divides(None, "self"), "keep the divisor from 0, as in 1 / x.clamp_min(1e-6)"),
    (
        "log log2 log10",
        POSITIVE,
        "x.clamp_min(1e-12).log(), or log_softmax or logsigmoid in place of the log of a probability",
    ),
    ("xlogy", Hazard::Domain("other", 0.0, INF, &[0.0]), "clamp the argument of the log above 0"),
    ("kl_div", Hazard::Domain("target", 0.0, INF, &[]), "give probabilities as the target, or pass log_target=True"),
    ("log1p", Hazard::Domain("self", -1.0, INF, &[-1.0]), "clamp the input above -1"),
    ("sqrt", Hazard::Domain("self", 0.0, INF, &[]), "x.clamp_min(1e-12).sqrt()"),
    ("rsqrt", POSITIVE, "(x + eps).rsqrt(), with an eps that the dtype can hold"),
    (
        "acos asin",
        Hazard::Domain("self", -1.0, 1.0, &[]),
        "x.clamp(-1 + 1e-6, 1 - 1e-6): rounding can push a cosine past 1",
    ),
    ("atanh erfinv", Hazard::Domain("self", -1.0, 1.0, &[-1.0, 1.0]), "x.clamp(-1 + 1e-6, 1 - 1e-6)"),
    ("acosh", Hazard::Domain("self", 1.0, INF, &[]), "x.clamp_min(1 + 1e-6)"),
    ("logit special_ndtri", Hazard::Domain("self", 0.0, 1.0, &[0.0, 1.0]), "clamp the input inside (0, 1)"),
    (
        "lgamma digamma polygamma",
        Hazard::Domain("self", -INF, INF, &[0.0]),
        "keep the input above 0, as with softplus(x) + 1e-6",
    ),
    ("pow", Hazard::Power, "clamp the base above 0, or take the power of its absolute value"),
    (
        "softmax log_softmax masked_softmax safe_softmax scaled_dot_product_attention native_multi_head_attention \
         transformer_encoder_layer_fwd scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu \
         scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention",
        Hazard::Softmax,
        "leave one position unmasked in every row, or mask with torch.finfo(dtype).min in place of -inf",
    ),
    (
        "mul addcmul mm bmm addmm baddbmm mv dot linear matmul convolution",
        Hazard::Product,
        "use masked_fill or torch.where in place of a product with a mask, or a large finite number in place of inf",
    ),
    (
        "mean nanmean median var std var_mean std_mean mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy \
         binary_cross_entropy_with_logits",
        Hazard::Averages,
        "skip the term when too few elements are selected, or divide a sum by max(count, 1)",
    ),
    (
        "nll_loss_forward nll_loss2d_forward cross_entropy_loss",
        Hazard::AveragesTargets,
        "drop samples that have no target, or use reduction=\"sum\" and divide by max(count, 1)",
    ),
    (
        "native_layer_norm native_group_norm native_batch_norm fused_rms_norm fused_adam fused_adamw",
        Hazard::Normalises,
        "use an eps that the dtype can hold, or compute this in f32",
    ),
    ("weight_norm_interface", Hazard::Normalises, "do not initialise a whole row of the weight to 0"),
    (
        "exp exp2 expm1 sinh cosh",
        Hazard::Exponential,
        "clamp the input first, or use softplus, logsumexp or log_softmax, which never form the large value",
    ),
    (
        "linalg_inv_ex linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve cholesky_inverse \
         linalg_cholesky_ex linalg_slogdet linalg_lu_solve",
        Hazard::Solves,
        "add a small multiple of the identity to the matrix",
    ),
    ("ctc_loss cudnn_ctc_loss", Hazard::Aligns, "drop such samples, or pass zero_infinity=True"),
];

/// Autograd nodes whose derivative is undefined where the op itself is fine: what it does, and what to try.
const DERIVATIVES: &[(&str, &str, &str)] = &[
    ("Sqrt", "divides by its result", "x.clamp_min(1e-12).sqrt()"),
    ("Rsqrt", "cubes its result", "a larger eps under the root, or compute this in f32"),
    ("Pow", "raises the base to the exponent less one", "keep the base from 0, as in (x + 1e-12).pow(p)"),
    (
        "Log Log2 Log10 Xlogy",
        "divides by its input",
        "clamp the input above 0 before the log: masking the result comes too late",
    ),
    (
        "Div Reciprocal",
        "divides by the divisor again",
        "keep the divisor from 0 before dividing: masking the result comes too late",
    ),
    (
        "Acos Asin Acosh Atanh",
        "is infinite where the input is 1 or -1",
        "clamp the input to stay 1e-6 away from 1 and -1",
    ),
    ("Atan2 Angle Hypot", "divides by the distance from the origin", "add a small constant to one coordinate"),
    (
        "Norm LinalgVectorNorm Dist Cdist Pdist EuclideanDist",
        "divides by the norm",
        "(x.pow(2).sum(dim) + 1e-12).sqrt()",
    ),
    ("Std StdMean", "divides by the deviation", "(x.var(dim) + 1e-12).sqrt()"),
    ("Prod Cumprod", "divides by each factor", "keep the factors from 0, or add their logs"),
    (
        "Logsumexp Logcumsumexp Logaddexp",
        "subtracts its result from each input",
        "mask with a large finite number, such as -1e4, in place of -inf",
    ),
    (
        "LinalgEigh LinalgEig LinalgSvd",
        "divides by the gaps between eigenvalues",
        "add a little noise to separate repeated values",
    ),
];

pub(super) fn hazard(base_name: &str) -> Option<(Hazard, &'static str)> {
    HAZARDS.iter().find(|(names, ..)| listed(names, base_name)).map(|&(_, hazard, advice)| (hazard, advice))
}

/// Takes a node's name, such as `SqrtBackward0`.
pub(super) fn derivative(node: &str) -> Option<(&'static str, &'static str)> {
    let name = node.split("Backward").next()?;
    DERIVATIVES.iter().find(|(names, ..)| listed(names, name)).map(|&(_, fact, advice)| (fact, advice))
}
