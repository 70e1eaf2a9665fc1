//! What `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in one piece when they need no gradient.

use crate::dispatch::{Args, Op, call, ops};
use crate::error::ensure;
use crate::ops::norms::LAYER_NORM;
use crate::{Gelu, Result, Tensor};

/// The `mask_type` of a mask with one row of keys for each sample.
const KEY_PADDING: i64 = 1;

fn linear(args: &Args, input: &Tensor, [weight, bias]: [&str; 2]) -> Result<Tensor> {
    input.linear(args.tensor(weight)?, Some(args.tensor(bias)?))
}

/// The output, and the weights of each head. A row that is all masked gives NaN.
fn attend(args: &Args, inputs: [&Tensor; 3], heads: i64) -> Result<[Tensor; 2]> {
    let ([batch, length, width], weights) = (inputs[0].dims()?, args.float_tensor("qkv_weight")?.chunk::<3>(0)?);
    ensure!(heads > 0 && width % heads == 0, "{width} features do not make {heads} heads");
    let biases = args.tensor("qkv_bias")?.chunk::<3>(0)?;
    let [query, key, value] = [0, 1, 2].map(|at| {
        inputs[at]
            .linear(&weights[at], Some(&biases[at]))?
            .view(&[batch, length, heads, width / heads])?
            .transpose(1, 2)
    });
    let mut scores = query?.div(((width / heads) as f64).sqrt())?.matmul(&key?.transpose(2, 3)?)?;
    if let Some(mask) = args.optional("mask")? {
        let is_by_sample = args.int_or("mask_type", 0)? == KEY_PADDING && mask.rank() == 2;
        let mask = if is_by_sample { mask.unsqueeze(1)?.unsqueeze(1)? } else { mask.clone() };
        scores = scores.masked_fill(&mask.ne(0)?, f64::NEG_INFINITY)?;
    }
    let shares = scores.softmax(3)?;
    let joined = shares.matmul(&value?)?.transpose(1, 2)?.flatten(2, 3)?;
    Ok([linear(args, &joined, ["proj_weight", "proj_bias"])?, shares])
}

fn attention(args: &Args) -> Result<[Option<Tensor>; 2]> {
    let inputs = [args.tensor("query")?, args.tensor("key")?, args.tensor("value")?];
    let [output, shares] = attend(args, inputs, args.int("num_head")?)?;
    let shares = if args.flag("average_attn_weights") { shares.mean_dims(&[1], false)? } else { shares };
    Ok([Some(output), args.flag("need_weights").then_some(shares)])
}

fn layer(args: &Args) -> Result<Tensor> {
    let residual = |input: &Tensor, [weight, bias]: [&str; 2], block: &dyn Fn(&Tensor) -> Result<Tensor>| {
        let norm = |x: &Tensor| -> Result<Tensor> {
            let [normal, _, _] =
                call!(LAYER_NORM, x, [x.size(-1)?], args.value(weight), args.value(bias), args.value("eps"))?;
            Ok(normal)
        };
        if args.flag("norm_first") { input.add(block(&norm(input)?)?) } else { norm(&input.add(block(input)?)?) }
    };
    let attended = residual(args.float_tensor("src")?, ["norm_weight_1", "norm_bias_1"], &|x| {
        attend(args, [x; 3], args.int("num_heads")?).map(|[output, _]| output)
    })?;
    residual(&attended, ["norm_weight_2", "norm_bias_2"], &|x| {
        let inner = linear(args, x, ["ffn_weight_1", "ffn_bias_1"])?;
        let inner = if args.flag("use_gelu") { inner.gelu(Gelu::Exact)? } else { inner.relu()? };
        linear(args, &inner, ["ffn_weight_2", "ffn_bias_2"])
    })
}

ops! {
    ATTENTION = Op::new(
        "_native_multi_head_attention(query, key, value, embed_dim, num_head, qkv_weight, qkv_bias, proj_weight, \
         proj_bias, mask=None, need_weights=True, average_attn_weights=True, mask_type=None)",
        attention,
    );

    LAYER = Op::new(
        "_transformer_encoder_layer_fwd(src, embed_dim, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias, \
         use_gelu, norm_first, eps, norm_weight_1, norm_bias_1, norm_weight_2, norm_bias_2, ffn_weight_1, ffn_bias_1, \
         ffn_weight_2, ffn_bias_2, mask=None, mask_type=None)",
        layer,
    );
}
