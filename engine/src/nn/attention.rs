//! Scaled dot-product attention.

use super::{Linear, Module};
use crate::context::Context;
use crate::error::ensure;
use crate::{DType, Result, Tensor};

/// Which keys a query may attend to.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Mask<'a> {
    /// Every key.
    None,
    /// Those up to its own position.
    Causal,
    /// Those where this `bool` tensor is true. It broadcasts to `[.., queries, keys]`. A query with none gets zeros.
    Allowed(&'a Tensor),
    /// This is added to the scores, as a float `attn_mask` is in PyTorch.
    Bias(&'a Tensor),
}

/// `softmax(query @ key.t() / sqrt(width)) @ value`, for tensors of shape `[.., length, width]`.
///
/// This is PyTorch's `scaled_dot_product_attention`. `dropout` applies outside training too, so pass 0 there.
#[doc(alias = "scaled_dot_product_attention")]
#[track_caller]
pub fn attend(query: &Tensor, key: &Tensor, value: &Tensor, mask: Mask, dropout: f64) -> Result<Tensor> {
    let _here = Context::inside_call(None).install();
    // Scaling first keeps the products small, which matters in f16.
    let scores = query.mul(1.0 / (query.size(-1)? as f64).sqrt())?.matmul(&key.contiguous()?.transpose(-2, -1)?)?;
    let weights = match mask {
        Mask::None => scores.softmax(-1),
        Mask::Causal => {
            let is_later =
                Tensor::ones(&[scores.size(-2)?, scores.size(-1)?], DType::Bool, scores.device())?.triu(1)?;
            scores.masked_fill(&is_later, f64::NEG_INFINITY)?.softmax(-1)
        }
        Mask::Allowed(allowed) => allowed.choose(&scores, f64::NEG_INFINITY)?.safe_softmax(-1),
        Mask::Bias(bias) => scores.add(bias)?.safe_softmax(-1),
    };
    drop(scores);
    weights?.dropout(dropout)?.to_dtype(value.dtype())?.matmul(value)
}

/// Multi-head attention, as PyTorch's `MultiheadAttention` with the batch first.
#[doc(alias = "MultiheadAttention")]
#[derive(Clone)]
pub struct Attention {
    module: Module,
    weight: Tensor,
    bias: Tensor,
    output: Linear,
    heads: i64,
    dropout: f64,
}

impl Attention {
    /// For vectors of `width`, which the heads share.
    #[track_caller]
    pub fn new(module: Module, width: i64, heads: i64) -> Result<Attention> {
        let _inside = module.build::<Self>();
        ensure!(heads > 0 && width > 0 && width % heads == 0, "a width of {width} does not divide into {heads} heads");
        let rows = width.saturating_mul(3);
        let weight = module.uniform("in_proj_weight", &[rows, width], (1.5 / width as f64).sqrt())?;
        let (bias, output) =
            (module.constant("in_proj_bias", rows, 0.0)?, Linear::new(module.child("out_proj"), width, width)?);
        output.bias().map_or(Ok(()), |bias| bias.detach()?.zero_())?;
        Ok(Attention { module, weight, bias, output, heads, dropout: 0.0 })
    }

    /// Drops attention weights by this chance while training.
    pub fn dropout(self, dropout: f64) -> Attention {
        Attention { dropout, ..self }
    }

    /// Self-attention, for `[batch, length, width]`. A mask broadcasts to `[batch, heads, length, length]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mask: Mask) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        self.mix(x.linear(&self.weight, Some(&self.bias))?.chunk(-1)?, mask)
    }

    /// Cross-attention: the queries come from `x`, and the keys and values from `memory`, whose length may differ.
    #[track_caller]
    pub fn across(&self, x: &Tensor, memory: &Tensor, mask: Mask) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let (weights, biases): ([Tensor; 3], [Tensor; 3]) = (self.weight.chunk(0)?, self.bias.chunk(0)?);
        let project = |input: &Tensor, which: usize| input.linear(&weights[which], Some(&biases[which]));
        self.mix([project(x, 0)?, project(memory, 1)?, project(memory, 2)?], mask)
    }

    fn mix(&self, [query, key, value]: [Tensor; 3], mask: Mask) -> Result<Tensor> {
        let by_head = |x: &Tensor| {
            let [batch, length, width] = x.dims()?;
            x.view(&[batch, length, self.heads, width / self.heads])?.transpose(1, 2)
        };
        let mixed =
            attend(&by_head(&query)?, &by_head(&key)?, &by_head(&value)?, mask, self.module.dropout(self.dropout))?;
        self.output.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)
    }
}
