//! FSDP's copies into and out of its collectives' buffers. `fsdp_x` here is `fsdp.x` in a trace.

use super::operands::narrow;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::shape::with_size;
use crate::{Result, Tensor};

fn copy_in(args: &Args) -> Result<[Tensor; 2]> {
    let (whole, length) = (args.tensor("all_gather_output")?, args.int("all_gather_input_numel")?);
    let own = narrow(whole, 0, length.saturating_mul(args.int("rank")?), length)?;
    let places = own.split_with_sizes(&args.ints("inp_split_sizes")?, 0)?;
    for (place, shard) in places.iter().zip(args.tensors("all_gather_inputs")?) {
        place.copy_(shard)?;
    }
    Ok([own, whole.clone()])
}

/// Each row of the result has one chunk of every tensor, padded with zeros. It is widened, to suit any dtype of `out`.
fn chunk_cat(args: &Args) -> Result<Tensor> {
    let (dim, chunks) = (args.int("dim")?, args.int("num_chunks")?);
    ensure!(dim >= 0 && (1..1 << 24).contains(&chunks), "it takes a dimension from the start, and a number of chunks");
    let rows = |tensor: &Tensor| {
        let (size, tensor) = (tensor.size(dim)?, tensor.widened()?);
        let lacking = with_size(tensor.shape(), dim as usize, (chunks - size % chunks) % chunks);
        let padded = Tensor::cat(&[tensor.clone(), Tensor::zeros(&lacking, tensor.dtype(), &args.device)?], dim)?;
        padded.reshape(&[&tensor.shape()[..dim as usize], &[chunks, -1]].concat())
    };
    Tensor::cat(&args.tensors("tensors")?.into_iter().map(rows).collect::<Result<Vec<_>>>()?, dim + 1)
}

ops! {
    COPY_IN = Op::new(
        "fsdp_all_gather_copy_in(all_gather_inputs, all_gather_output, inp_split_sizes, all_gather_input_numel, rank)",
        copy_in,
    );

    COPY_OUT = Op::new("fsdp_split_with_sizes_copy(all_gather_output, all_gather_input_split_sizes, dim=0)", |args| {
        args.tensor("all_gather_output")?.split_with_sizes(&args.ints("all_gather_input_split_sizes")?, args.int("dim")?)
    });

    CHUNK_CAT = Op::new("fsdp_chunk_cat(tensors, dim, num_chunks)", chunk_cat);

    MIXED_CHUNK_CAT = Op::new("fsdp_chunk_cat_mixed_dtype(tensors, dim, num_chunks, *, num_leading_dims=None)", chunk_cat)
        .only_with("num_leading_dims", "None");
}
