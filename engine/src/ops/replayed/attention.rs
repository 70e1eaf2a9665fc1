//! The fused kernels of scaled dot-product attention, which all mean the same. Tensors are
//! `[batch, heads, positions, features]`, and several heads may share their keys and values.

use super::masks::dropout_factors;
use super::operands::narrow;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch};

/// The memory-efficient kernel pads each row of its log-sum-exp to a multiple of this.
const EFFICIENT_ALIGNMENT: i64 = 32;

struct Attention {
    query: Tensor,
    /// These two have as many heads as the query.
    key: Tensor,
    value: Tensor,
    scale: f64,
    scores: Tensor,
    /// Where a causal mask hides a key from a query.
    is_ahead: Option<Tensor>,
    /// What dropout multiplies each weight by.
    factors: Option<Tensor>,
}

impl Attention {
    fn of(args: &Args, is_flash: bool) -> Result<Attention> {
        let query = args.wide("query")?;
        let [batch, heads, rows, features] = query.dims()?;
        let [key, value] = ["key", "value"].map(|name| {
            let shared = args.wide(name)?;
            let [_, own, columns, width] = shared.dims()?;
            ensure!(own > 0 && heads % own == 0, "{heads} heads cannot share {own} of {name}");
            shared.unsqueeze(2)?.expand(&[batch, own, heads / own, columns, width])?.flatten(1, 2)
        });
        let (key, value, scale) = (key?, value?, args.float_or("scale", 1.0 / (features as f64).sqrt()));
        let (scores, columns) = (query.matmul(&key.transpose(2, 3)?)?.mul(scale)?, key.size(2)?);
        // CUDA's flash attention lines the last query up with the last key, and the others the first with the first.
        let shift = if is_flash { columns - rows } else { 0 };
        let is_ahead = (args.flag("is_causal") && scores.numel() > 0)
            .then(|| Tensor::ones(&[rows, columns], DType::Bool, &args.device)?.triu(1 + shift))
            .transpose()?;
        let scores = masked(scores, &is_ahead, f64::NEG_INFINITY)?;
        if let Some(bias) = args.wide_optional("attn_mask")?.or(args.wide_optional("attn_bias")?) {
            scores.add_(bias)?;
        }
        let factors = dropout_factors(args, "dropout_p", &scores.dims::<4>()?, scores.dtype())?;
        Ok(Attention { query, key, value, scale, scores, is_ahead, factors })
    }
}

fn masked(scores: Tensor, mask: &Option<Tensor>, fill: f64) -> Result<Tensor> {
    mask.iter().try_fold(scores, |scores, mask| scores.masked_fill(mask, fill))
}

fn dropped(weights: &Tensor, factors: &Option<Tensor>) -> Result<Tensor> {
    factors.as_ref().map_or_else(|| Ok(weights.clone()), |factors| weights.mul(factors))
}

/// A row that is all masked gives zeros, and a log-sum-exp of 0.
fn forward<const IS_FLASH: bool>(args: &Args) -> Result<[Tensor; 2]> {
    let Attention { value, scores, factors, .. } = Attention::of(args, IS_FLASH)?;
    let sums = scores.logsumexp(&[3], false)?;
    let sums = sums.masked_fill(&sums.eq(f64::NEG_INFINITY)?, 0)?;
    Ok([args.like("query", dropped(&scores.safe_softmax(3)?, &factors)?.matmul(&value)?)?, sums])
}

/// The gradients of query, key, value and scores. Like PyTorch's, it takes the weights from the saved log-sum-exp.
fn gradients(args: &Args, grad: &str, is_flash: bool) -> Result<[Tensor; 4]> {
    let (Attention { query, key, value, scale, scores, is_ahead, factors }, grad) =
        (Attention::of(args, is_flash)?, args.wide(grad)?);
    let sums = narrow(&args.wide("logsumexp")?.flatten(2, -1)?, 2, 0, query.size(2)?)?.unsqueeze(3)?;
    let weights = launch::compute([&scores, &sums], scores.dtype(), |[score, sum]| (score - sum).exp())?;
    // A sum that is NaN must not reach the values that its query does not see.
    let weights = masked(weights, &is_ahead, 0.0)?;
    let along = grad.mul(args.wide("out")?)?.sum_dims(&[3], true)?;
    let inputs = [&weights, &dropped(&grad.matmul(&value.transpose(2, 3)?)?, &factors)?, &along];
    let of_scores = launch::compute(inputs, scores.dtype(), |[weight, grad, along]| weight * (grad - along))?;
    let shared = |name, per_head: Tensor| {
        let ([batch, heads, columns, width], own) = (per_head.dims()?, args.tensor(name)?.size(1)?);
        args.like(name, per_head.reshape(&[batch, own, heads / own, columns, width])?.sum_dims(&[2], false)?)
    };
    Ok([
        args.like("query", of_scores.matmul(&key)?.mul(scale)?)?,
        shared("key", of_scores.transpose(2, 3)?.matmul(&query)?.mul(scale)?)?,
        shared("value", dropped(&weights, &factors)?.transpose(2, 3)?.matmul(&grad)?)?,
        of_scores,
    ])
}

fn backward<const IS_FLASH: bool>(args: &Args) -> Result<Vec<Tensor>> {
    Ok(gradients(args, "grad_out", IS_FLASH)?[..3].to_vec())
}

fn efficient(args: &Args) -> Result<[Tensor; 2]> {
    let [output, sums] = forward::<false>(args)?;
    Ok([output, sums.pad(&[0, (-sums.size(2)?).rem_euclid(EFFICIENT_ALIGNMENT)], f64::INFINITY)?])
}

fn efficient_backward(args: &Args) -> Result<[Option<Tensor>; 4]> {
    let [query, key, value, scores] = gradients(args, "grad_out_", false)?;
    let bias = (args.has("attn_bias") && args.wants("grad_input_mask", 3)).then(|| args.like("attn_bias", scores));
    Ok([Some(query), Some(key), Some(value), bias.transpose()?])
}

ops! {
    ON_CPU = Op::new(
        "_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout_p=0.0, is_causal=False, *, \
         attn_mask=None, scale=None)",
        forward::<false>,
    ).only_with("dropout_p", "0");

    ON_CPU_BACKWARD = Op::new(
        "_scaled_dot_product_flash_attention_for_cpu_backward(grad_out, query, key, value, out, logsumexp, dropout_p, \
         is_causal, *, attn_mask=None, scale=None)",
        backward::<false>,
    ).only_with("dropout_p", "0");

    FLASH = Op::new(
        "_scaled_dot_product_flash_attention(query, key, value, dropout_p=0.0, is_causal=False, \
         return_debug_mask=False, *, scale=None, kept=None)",
        forward::<true>,
    );

    FLASH_BACKWARD = Op::new(
        "_scaled_dot_product_flash_attention_backward(grad_out, query, key, value, out, logsumexp, cum_seq_q, \
         cum_seq_k, max_q, max_k, dropout_p, is_causal, philox_seed, philox_offset, *, scale=None, kept=None)",
        backward::<true>,
    );

    EFFICIENT = Op::new(
        "_scaled_dot_product_efficient_attention(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, \
         is_causal=False, *, scale=None, kept=None)",
        efficient,
    );

    EFFICIENT_BACKWARD = Op::new(
        "_scaled_dot_product_efficient_attention_backward(grad_out_, query, key, value, attn_bias, out, logsumexp, \
         philox_seed, philox_offset, dropout_p, grad_input_mask, is_causal=False, *, scale=None, kept=None)",
        efficient_backward,
    );

    CUDNN = Op::new(
        "_scaled_dot_product_cudnn_attention(query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, \
         is_causal=False, return_debug_mask=False, *, scale=None, kept=None)",
        forward::<false>,
    );

    CUDNN_BACKWARD = Op::new(
        "_scaled_dot_product_cudnn_attention_backward(grad_out, query, key, value, out, logsumexp, philox_seed, \
         philox_offset, attn_bias, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, *, scale=None, kept=None)",
        backward::<false>,
    );
}
