//! Sums, means and maxima of embeddings. Their side results differ by device, so a backward op reads only where the
//! maxima were.

use super::indexing::{MASKED_SELECT, SCATTER_REDUCE, SEARCHSORTED};
use crate::dispatch::{Args, Op, apply, ops};
use crate::error::ensure;
use crate::ops::indexing::positions;
use crate::{DType, Result, Tensor};

const MEAN: i64 = 1;
const MAX: i64 = 2;

/// The entries that count, which are those in a bag and no padding.
struct Entries {
    /// Each one's place among the indices, its row of the table, and its bag.
    places: Tensor,
    rows: Tensor,
    bags: Tensor,
    bag_count: i64,
    /// The bag, whether or not it counts.
    of_each_index: Tensor,
}

impl Entries {
    fn of(args: &Args, bag_count: i64) -> Result<Entries> {
        let (indices, offsets) = (positions(args, "indices")?, positions(args, "offsets")?);
        ensure!(indices.rank() == 1 && offsets.rank() == 1, "indices and offsets must be vectors");
        let all = Tensor::arange(0, indices.numel(), DType::I64, &args.device)?;
        let of_each_index = apply!(SEARCHSORTED, &offsets, &all, false, true)?.sub(1)?;
        let is_padding = indices.eq(args.int("padding_idx")?)?.logical_and(args.int("padding_idx")? >= 0)?;
        let places = apply!(MASKED_SELECT, all, of_each_index.lt(bag_count)?.logical_and(is_padding.logical_not()?)?)?;
        let (rows, bags) = (indices.index_select(0, &places)?, of_each_index.index_select(0, &places)?);
        Ok(Entries { places, rows, bags, bag_count, of_each_index })
    }

    /// `vectors` has one for each entry.
    fn weighted(&self, args: &Args, vectors: Tensor) -> Result<Tensor> {
        if let Some(weights) = args.wide_optional("per_sample_weights")? {
            return vectors.mul(weights.index_select(0, &self.places)?.unsqueeze(1)?);
        }
        if args.int("mode")? == MEAN { vectors.div(peers(&self.bags, self.bag_count)?) } else { Ok(vectors) }
    }
}

fn occurrences(positions: &Tensor, size: i64) -> Result<Tensor> {
    Tensor::zeros(&[size], DType::I64, positions.device())?.index_add(0, positions, &positions.ones_like()?)
}

/// For each position, how often it occurs, as a column.
fn peers(positions: &Tensor, size: i64) -> Result<Tensor> {
    occurrences(positions, size)?.index_select(0, positions)?.unsqueeze(1)
}

fn forward(args: &Args) -> Result<[Tensor; 4]> {
    let (table, count) = (args.float_tensor("weight")?, args.tensor("offsets")?.numel());
    let entries = Entries::of(args, count - i64::from(args.flag("include_last_offset")))?;
    let vectors = table.index_select(0, &entries.rows)?.widened()?;
    let zeros = Tensor::zeros(&[entries.bag_count, table.dims::<2>()?[1]], vectors.dtype(), &args.device)?;
    let mut winners = zeros.to_dtype(DType::I64)?;
    let output = if args.int("mode")? == MAX {
        let bags = entries.bags.unsqueeze(1)?.expand(vectors.shape())?;
        let most = apply!(SCATTER_REDUCE, &zeros, 0, &bags, &vectors, "amax", false)?;
        let rows = vectors.lt(most.index_select(0, &entries.bags)?)?.choose(-1, entries.rows.unsqueeze(1)?)?;
        winners = apply!(SCATTER_REDUCE, &winners, 0, &bags, rows, "amax", false)?;
        most
    } else {
        zeros.index_add(0, &entries.bags, &entries.weighted(args, vectors)?)?
    };
    let sizes = occurrences(&entries.bags, entries.bag_count)?;
    let [bags, sizes, winners] = [entries.of_each_index, sizes, winners].map(|side| args.like("indices", side));
    Ok([args.like("weight", output)?, bags?, sizes?, winners?])
}

fn backward(args: &Args) -> Result<Tensor> {
    let (grad, size) = (args.wide("grad")?, args.int("num_weights")?);
    let ([bag_count, width], dtype) = (grad.dims()?, grad.dtype());
    let (entries, zeros) = (Entries::of(args, bag_count)?, Tensor::zeros(&[size, width], dtype, &args.device)?);
    if args.int("mode")? == MAX {
        let is_empty = Tensor::ones(&[bag_count], DType::Bool, &args.device)?.scatter(0, &entries.bags, false)?;
        let winners = positions(args, "maximum_indices")?.clamp_min(0)?;
        return args.like("grad", zeros.scatter_add(0, &winners, &grad.masked_fill(&is_empty.unsqueeze(1)?, 0)?)?);
    }
    let terms = entries.weighted(args, grad.index_select(0, &entries.bags)?)?;
    let terms = if args.flag("scale_grad_by_freq") { terms.div(peers(&entries.rows, size)?)? } else { terms };
    args.like("grad", zeros.index_add(0, &entries.rows, &terms)?)
}

fn weights_backward(args: &Args) -> Result<Tensor> {
    let grad = args.wide("grad")?;
    let entries = Entries::of(args, grad.size(0)?)?;
    let terms = grad.index_select(0, &entries.bags)?.mul(args.tensor("weight")?.index_select(0, &entries.rows)?)?;
    let zeros = Tensor::zeros(args.shape("indices")?, terms.dtype(), &args.device)?;
    args.like("grad", zeros.index_add(0, &entries.places, &terms.sum_dims(&[1], false)?)?)
}

ops! {
    BAG = Op::new(
        "_embedding_bag(weight, indices, offsets, scale_grad_by_freq=False, mode=0, sparse=False, \
         per_sample_weights=None, include_last_offset=False, padding_idx=-1)",
        forward,
    );

    FORWARD_ONLY = Op::new(
        "_embedding_bag_forward_only(weight, indices, offsets, scale_grad_by_freq=False, mode=0, sparse=False, \
         per_sample_weights=None, include_last_offset=False, padding_idx=-1)",
        forward,
    );

    BACKWARD = Op::new(
        "_embedding_bag_backward(grad, indices, offsets, offset2bag, bag_size, maximum_indices, num_weights, \
         scale_grad_by_freq, mode, sparse, per_sample_weights, padding_idx=-1)",
        backward,
    )
    .only_with("sparse", "0");

    WEIGHTS_BACKWARD = Op::new(
        "_embedding_bag_per_sample_weights_backward(grad, weight, indices, offsets, offset2bag, mode, padding_idx=-1)",
        weights_backward,
    );
}
