//! All the words that differ between frameworks.

use crate::Framework::{self, Engine, Jax, TensorFlow, Torch};
use crate::memory::{Leak, Period, Way};
use gradtape_ops::{Derivative, Remedy};

/// How a framework's users write what a sentence mentions.
pub(super) struct Terms {
    pub number: &'static str,
    pub select: &'static str,
    pub fill_mask: &'static str,
    pub zeros: &'static str,
    pub no_autocast: &'static str,
    pub create_graph: &'static str,
    pub no_correction: &'static str,
    pub less_state: &'static str,
    pub detach: &'static str,
    pub no_grad: &'static str,
    pub register: &'static str,
}

pub(super) fn terms(framework: Framework) -> Terms {
    match framework {
        Torch => Terms {
            number: "a Python number",
            select: "torch.where",
            fill_mask: "masked_fill",
            zeros: "torch.zeros",
            no_autocast: "call .float() on its inputs, and under autocast use autocast(enabled=False) too",
            create_graph: "create_graph=True",
            no_correction: "correction=0",
            less_state: "an optimizer with less state, or fused=True, which needs no temporaries",
            detach: ".detach(), .data or torch.tensor()",
            no_grad: "torch.no_grad()",
            register: "keep such layers in an nn.ModuleList or an nn.ModuleDict",
        },
        Engine => Terms {
            number: "a plain number",
            select: "choose",
            fill_mask: "masked_fill",
            zeros: "Tensor::zeros",
            no_autocast: "autocast(DType::F32, ..)",
            create_graph: "create_graph",
            no_correction: "a correction of 0",
            less_state: "an optimizer with less state",
            detach: "detach()",
            no_grad: "no_grad",
            register: "make such layers through the model's module",
        },
        Jax => Terms {
            select: "jnp.where",
            fill_mask: "jnp.where",
            zeros: "jnp.zeros",
            no_autocast: "astype(jnp.float32)",
            no_correction: "ddof=0",
            less_state: "an optimizer with less state, or donate_argnums, so that the old state makes room for the new",
            detach: "jax.lax.stop_gradient",
            no_grad: "jax.lax.stop_gradient",
            ..terms(Torch)
        },
        TensorFlow => Terms {
            select: "tf.where",
            fill_mask: "tf.where",
            zeros: "tf.zeros",
            no_autocast: "dtype=\"float32\"",
            less_state: "an optimizer with less state",
            detach: "tf.stop_gradient",
            no_grad: "tf.stop_gradient",
            ..terms(Torch)
        },
    }
}

pub(super) fn advice(remedy: Remedy, framework: Framework) -> &'static str {
    use Remedy::*;
    match (remedy, framework) {
        (ClampDivisor, Jax) => "keep the divisor from 0, as in x / jnp.maximum(y, 1e-6)",
        (ClampDivisor, TensorFlow) => "keep the divisor from 0, as in x / tf.maximum(y, 1e-6)",
        (ClampBeforeReciprocal, Jax) => "keep the divisor from 0, as in 1 / jnp.maximum(x, 1e-6)",
        (ClampBeforeReciprocal, TensorFlow) => "keep the divisor from 0, as in 1 / tf.maximum(x, 1e-6)",
        (ClampBeforeLog, Jax) => {
            "jnp.log(jnp.maximum(x, 1e-12)), or jax.nn.log_softmax or log_sigmoid in place of the log of a probability"
        }
        (ClampBeforeLog, TensorFlow) => {
            "tf.math.log(tf.maximum(x, 1e-12)), or tf.nn.log_softmax in place of the log of a probability"
        }
        (ClampBeforeRoot, Jax) => "jnp.sqrt(jnp.maximum(x, 1e-12))",
        (ClampBeforeRoot, TensorFlow) => "tf.sqrt(tf.maximum(x, 1e-12))",
        (AddBeforeRoot, Jax) => "jax.lax.rsqrt(x + eps), with an eps that the dtype can hold",
        (AddBeforeRoot, TensorFlow) => "tf.math.rsqrt(x + eps), with an eps that the dtype can hold",
        (ClampCosine | ClampInsideOne, Jax) => "jnp.clip(x, -1 + 1e-6, 1 - 1e-6)",
        (ClampCosine | ClampInsideOne, TensorFlow) => "tf.clip_by_value(x, -1 + 1e-6, 1 - 1e-6)",
        (ClampAboveOne, Jax) => "jnp.maximum(x, 1 + 1e-6)",
        (ClampAboveOne, TensorFlow) => "tf.maximum(x, 1 + 1e-6)",
        (FillMask, Jax) => "use jnp.where in place of a product with a mask, or a large finite number in place of inf",
        (FillMask, TensorFlow) => {
            "use tf.where in place of a product with a mask, or a large finite number in place of inf"
        }
        (DropSamplesWithoutTarget, Jax | TensorFlow) => "drop samples that have no target",
        (ClampDivisor, Torch) => "keep the divisor from 0, as in x / y.clamp_min(1e-6)",
        (ClampDivisor, Engine) => "keep the divisor from 0, as in x.div(y.clamp_min(1e-6)?)",
        (AddToDivisor, _) => "add a small constant to the divisor",
        (ClampBeforeReciprocal, Torch) => "keep the divisor from 0, as in 1 / x.clamp_min(1e-6)",
        (ClampBeforeReciprocal, Engine) => "keep the divisor from 0, as in x.clamp_min(1e-6)?.reciprocal()",
        (ClampBeforeLog, Torch) => {
            "x.clamp_min(1e-12).log(), or log_softmax or logsigmoid in place of the log of a probability"
        }
        (ClampBeforeLog, Engine) => "x.clamp_min(1e-12)?.log(), or log_softmax in place of the log of a probability",
        (ClampLogArgument, _) => "clamp the argument of the log above 0",
        (GiveProbabilities, Torch) => "give probabilities as the target, or pass log_target=True",
        (GiveProbabilities, _) => "give probabilities as the target",
        (ClampAboveMinusOne, _) => "clamp the input above -1",
        (ClampBeforeRoot, Torch) => "x.clamp_min(1e-12).sqrt()",
        (ClampBeforeRoot, Engine) => "x.clamp_min(1e-12)?.sqrt()",
        (AddBeforeRoot, Torch) => "(x + eps).rsqrt(), with an eps that the dtype can hold",
        (AddBeforeRoot, Engine) => "x.add(eps)?.rsqrt(), with an eps that the dtype can hold",
        (ClampCosine, _) => "x.clamp(-1 + 1e-6, 1 - 1e-6): rounding can push a cosine past 1",
        (ClampInsideOne, _) => "x.clamp(-1 + 1e-6, 1 - 1e-6)",
        (ClampAboveOne, _) => "x.clamp_min(1 + 1e-6)",
        (ClampProbability, _) => "clamp the input inside (0, 1)",
        (KeepPositive, _) => "keep the input above 0, as with softplus(x) + 1e-6",
        (ClampBase, _) => "clamp the base above 0, or take the power of its absolute value",
        (UnmaskOnePosition, Torch) => {
            "leave one position unmasked in every row, or mask with torch.finfo(dtype).min in place of -inf"
        }
        (UnmaskOnePosition, _) => {
            "leave one position unmasked in every row, or mask with the dtype's lowest number in place of -inf"
        }
        (FillMask, Torch) => {
            "use masked_fill or torch.where in place of a product with a mask, or a large finite number in place of inf"
        }
        (FillMask, Engine) => {
            "use masked_fill or choose in place of a product with a mask, or a large finite number in place of inf"
        }
        (SkipEmptyTerm, _) => "skip the term when too few elements are selected, or divide a sum by max(count, 1)",
        (DropSamplesWithoutTarget, Torch) => {
            "drop samples that have no target, or use reduction=\"sum\" and divide by max(count, 1)"
        }
        (DropSamplesWithoutTarget, Engine) => {
            "drop samples that have no target, or use Reduction::Sum and divide by max(count, 1)"
        }
        (RaiseEpsilon, _) => "use an eps that the dtype can hold, or compute this in f32",
        (InitialiseRows, _) => "do not initialise a whole row of the weight to 0",
        (StayInLogSpace, _) => {
            "clamp the input first, or use softplus, logsumexp or log_softmax, which never form the large value"
        }
        (AddToDiagonal, _) => "add a small multiple of the identity to the matrix",
        (DropLongTargets, Torch) => "drop such samples, or pass zero_infinity=True",
        (DropLongTargets, _) => "drop such samples",
    }
}

/// For an op that fills in a NaN of its own accord: why it does, and what to try.
pub(super) fn filled_by(op: &str) -> Option<(&'static str, &'static str)> {
    (op == "jax.gather").then_some((
        "An index is out of range. JAX raises no error for that, and gives NaN in place of the elements.",
        "correct the index where it is made, or make the table larger",
    ))
}

/// What a derivative does, and what to try.
pub(super) fn derivative(derivative: Derivative, framework: Framework) -> (&'static str, &'static str) {
    use Derivative::*;
    let spelt = |[torch, engine, jax, tensorflow]: [&'static str; 4]| match framework {
        Torch => torch,
        Engine => engine,
        Jax => jax,
        TensorFlow => tensorflow,
    };
    match derivative {
        DividesByResult => ("divides by its result", advice(Remedy::ClampBeforeRoot, framework)),
        CubesResult => ("cubes its result", "a larger eps under the root, or compute this in f32"),
        LowersExponent => (
            "raises the base to the exponent less one",
            spelt([
                "keep the base from 0, as in (x + 1e-12).pow(p)",
                "keep the base from 0, as in x.add(1e-12)?.pow(p)",
                "keep the base from 0, as in jnp.maximum(x, 1e-12) ** p",
                "keep the base from 0, as in tf.maximum(x, 1e-12) ** p",
            ]),
        ),
        DividesByInput => {
            ("divides by its input", "clamp the input above 0 before the log: masking the result comes too late")
        }
        DividesByDivisor => (
            "divides by the divisor again",
            "keep the divisor from 0 before dividing: masking the result comes too late",
        ),
        InfiniteAtOne => ("is infinite where the input is 1 or -1", "clamp the input to stay 1e-6 away from 1 and -1"),
        DividesByRadius => ("divides by the distance from the origin", "add a small constant to one coordinate"),
        DividesByNorm => (
            "divides by the norm",
            spelt([
                "(x.pow(2).sum(dim) + 1e-12).sqrt()",
                "x.pow(2)?.sum_dims(dims, keepdim)?.add(1e-12)?.sqrt()",
                "jnp.sqrt(jnp.sum(x**2, axis) + 1e-12)",
                "tf.sqrt(tf.reduce_sum(x**2, axis) + 1e-12)",
            ]),
        ),
        DividesByDeviation => (
            "divides by the deviation",
            spelt([
                "(x.var(dim) + 1e-12).sqrt()",
                "x.var(dims, correction, keepdim)?.add(1e-12)?.sqrt()",
                "jnp.sqrt(jnp.var(x, axis) + 1e-12)",
                "tf.sqrt(tf.math.reduce_variance(x, axis) + 1e-12)",
            ]),
        ),
        DividesByFactors => ("divides by each factor", "keep the factors from 0, or add their logs"),
        SubtractsResult => {
            ("subtracts its result from each input", "mask with a large finite number, such as -1e4, in place of -inf")
        }
        DividesByEigengaps => {
            ("divides by the gaps between eigenvalues", "add a little noise to separate repeated values")
        }
    }
}

pub(super) fn leak_advice(leak: &Leak, framework: Framework) -> &'static str {
    match (leak.way, framework) {
        (Way::Graph, _) if leak.per == Period::Batch => {
            "keep its .detach() or .item(); or, if its gradient is wanted, run backward on each batch at once"
        }
        (Way::Graph, Torch) => {
            "keep its .detach() or .item(), or compute it under torch.no_grad() if it needs no backward"
        }
        (Way::Graph, _) => "keep its .detach() or .item(), or compute it inside no_grad if it needs no backward",
        (Way::Context, _) => "keep it with ctx.save_for_backward, and read it from ctx.saved_tensors",
        (Way::View, Torch) => "keep a .clone() of the view, which lets the rest go",
        (Way::View, _) => "keep a copy of the view, which lets the rest go",
        (Way::Collection | Way::Concatenation, _) => {
            "keep only what you need of it, such as a sum or an argmax, or move it off the device"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_advice_is_in_the_words_of_another_framework() {
        let of_engine = ["torch.", "=True", "=False", "=\"", "jnp.", "tf."];
        let of_arrays = |other| ["torch.", "=True", ".clamp", "masked_fill", ")?", other];
        for (own, foreign) in [(Engine, of_engine), (Jax, of_arrays("tf.")), (TensorFlow, of_arrays("jnp."))] {
            for (op, row) in gradtape_ops::rows() {
                let texts = [row.remedy.map(|it| advice(it, own)), row.derivative.map(|it| derivative(it, own).1)];
                assert!(!texts.into_iter().flatten().any(|text| foreign.iter().any(|it| text.contains(it))), "{op}");
            }
        }
    }
}
