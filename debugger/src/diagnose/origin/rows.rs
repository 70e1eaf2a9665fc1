//! From a bad element back to the input data behind it.
//!
//! This needs no values. It follows the box of elements that the bad one depends on through each op's layouts, for
//! the ops whose structure is known. Only a lookup by index needs the indices, and so a keyframe.

use super::cause::Cause;
use super::loaded::{Loaded, given_after};
use crate::replay::stored_element;
use crate::{Node, Place};
use gradtape_kernels::{DType, Dims, Layout};
use gradtape_ops::{Along, Dependence};
use gradtape_recorder::format::{Argument, EventId, Phase, Role, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;
use itertools::Itertools;
use serde::Serialize;

const MOST_OPS_TRIED: u32 = 4000;
const DEEPEST: u32 = 1000;
/// From the op that fills a batch's storage to the first that shows its shape.
const MOST_EVENTS_TO_BATCH: u64 = 256;

#[derive(Clone, Debug, Serialize)]
pub struct Rows {
    /// Which sample of the batch, if the batch was seen to be cut from a larger tensor.
    pub batch_row: Option<u64>,
    /// Its index in the data set, if a data loader gave the batch.
    pub sample: Option<u64>,
    /// As in `[22, 3, :]`.
    pub index: String,
    /// As in `f32[36, 5, 16]`.
    pub tensor: String,
    /// Where that tensor was made.
    pub place: Place,
}

impl Rows {
    /// As in `row 3 of the batch, which is sample 517 of the data set`.
    pub fn text(&self) -> String {
        let row = self.batch_row.map(|row| format!("row {row} of the batch, which is ")).unwrap_or_default();
        match self.sample {
            Some(sample) => format!("{row}sample {sample} of the data set"),
            None => format!("{row}{} of the {} made at {}", self.index, self.tensor, self.place.short_line()),
        }
    }
}

/// For each dimension, the first and the last coordinate.
#[derive(Clone)]
struct Region(Vec<(u64, u64)>);

impl Region {
    fn whole(shape: &[u64]) -> Region {
        Region(shape.iter().map(|size| (0, size.saturating_sub(1))).collect())
    }

    fn at(layout: &Layout, position: u64) -> Region {
        Region(layout.unravel(position).iter().map(|&at| (at, at)).collect())
    }

    fn row(layout: &Layout, row: u64) -> Region {
        Region(vec![(row, row)]).project(&layout.shape, |dimension| (dimension == 0).then_some(0))
    }

    /// The whole of `shape`, but for the dimensions that `source` maps to one of this region's.
    fn project(&self, shape: &[u64], source: impl Fn(usize) -> Option<usize>) -> Region {
        let mut region = Region::whole(shape);
        for (dimension, (range, &size)) in region.0.iter_mut().zip(shape).enumerate() {
            *range = source(dimension)
                .and_then(|from| self.0.get(from).copied())
                .filter(|&(_, last)| last < size)
                .unwrap_or(*range);
        }
        region
    }

    /// The same elements of the storage, as another view of it sees them.
    fn seen_through(&self, own: &Layout, other: &Layout) -> Option<Region> {
        let (first, last): (Dims, Dims) = self.0.iter().copied().unzip();
        let corner = |at: &Dims| other.coordinates_of(own.element_at(at)).filter(|_| own.dtype == other.dtype);
        let pairs = corner(&first)?.into_iter().zip(corner(&last)?);
        Some(Region(pairs.map(|(a, b)| (a.min(b), a.max(b))).collect()))
    }

    fn single(&self, dimension: usize) -> Option<u64> {
        self.0.get(dimension).filter(|(first, last)| first == last).map(|range| range.0)
    }

    fn narrows(&self, shape: &[u64]) -> bool {
        self.0 != Region::whole(shape).0
    }

    fn text(&self, shape: &[u64]) -> String {
        let part = |(&(first, last), &size): (&(u64, u64), &u64)| match last - first + 1 {
            1 => first.to_string(),
            length if length == size => ":".to_owned(),
            _ => format!("{first}:{}", last + 1),
        };
        format!("[{}]", self.0.iter().zip(shape).map(part).collect::<Vec<_>>().join(", "))
    }
}

fn dimensions(node: &Node, rank: usize) -> Option<Vec<usize>> {
    let items = match node.argument("dim").or_else(|| node.argument("dims"))? {
        Argument::List(items) if items.is_empty() => return Some(Vec::from_iter(0..rank)),
        Argument::List(items) => items,
        single => vec![single],
    };
    items.iter().map(|item| Some((item.as_number()? as i64).rem_euclid(rank.max(1) as i64) as usize)).collect()
}

fn length_of(node: &Node, parameter: &str) -> Option<usize> {
    if let Argument::List(items) = node.argument(parameter)? { Some(items.len()) } else { None }
}

/// The part of an input that a region of an output depends on.
fn dependency(node: &Node, output: &Layout, region: &Region, input: usize) -> Option<Region> {
    let shape = node.inputs[input].tensor.layout.shape.as_slice();
    let (rank, out_rank) = (shape.len(), output.shape.len());
    let reads = node.inputs.iter().filter(|input| input.access.reads()).count();
    let is_pointwise = node.def().pointwise || node.outputs[0].list_index.is_some();
    Some(match if is_pointwise { Dependence::Elementwise } else { node.traits().rows? } {
        Dependence::Elementwise => {
            let skipped = out_rank.checked_sub(rank)?;
            region.project(shape, |at| (shape[at] == output.shape[at + skipped]).then_some(at + skipped))
        }
        Dependence::Matrices if rank == out_rank && input + 2 >= reads => {
            let summed = if input + 2 == reads { rank.checked_sub(1)? } else { rank.checked_sub(2)? };
            region.project(shape, |at| (at != summed).then_some(at))
        }
        Dependence::PerChannel if input == 0 && out_rank == 1 => region.project(shape, |at| (at == 1).then_some(0)),
        Dependence::Embedded if input == 1 => region.project(shape, Some),
        joined @ (Dependence::Concatenated | Dependence::Stacked) => {
            let is_stack = joined == Dependence::Stacked;
            let along = dimensions(node, out_rank).map_or(Some(0), |given| given.first().copied())?;
            let size = |index: usize| {
                if is_stack { 1 } else { node.inputs[index].tensor.layout.shape.get(along).copied().unwrap_or(0) }
            };
            let start = (0..input).map(size).fold(0, u64::saturating_add);
            let mut own = region.clone();
            let (first, last) = *own.0.get(along)?;
            own.0[along] = (first.saturating_sub(start), last.checked_sub(start)?.min(size(input).checked_sub(1)?));
            (own.0[along].0 <= own.0[along].1).then_some(())?;
            own.project(shape, |at| Some(if is_stack && at >= along { at + 1 } else { at }))
        }
        Dependence::PerSample if input == 0 && length_of(node, "pad") != Some(2 * rank) => {
            region.project(shape, |at| (at == 0).then_some(0))
        }
        Dependence::AlongDim if shape == output.shape.as_slice() => {
            let first_normalised = rank.checked_sub(length_of(node, "normalized_shape").unwrap_or(1))?;
            let mixed = dimensions(node, rank).unwrap_or_else(|| Vec::from_iter(first_normalised..rank));
            region.project(shape, |at| (!mixed.contains(&at)).then_some(at))
        }
        Dependence::Reduced => {
            let reduced = dimensions(node, rank)?;
            let dropped_before = |at: usize| {
                if rank == out_rank { 0 } else { (0..at).filter(|before| reduced.contains(before)).count() }
            };
            region.project(shape, |at| (!reduced.contains(&at)).then(|| at - dropped_before(at)))
        }
        _ => return None,
    })
}

/// For `data[rows]`, the part of `data` behind a region, if a keyframe has the row numbers.
fn looked_up(node: &Node, region: &Region) -> Option<Region> {
    let by_rows = match (node.traits().indexing?.along, node.argument("indices")) {
        (Along::Each, Some(Argument::List(items))) => items.len() == 1,
        (Along::Dim, _) => dimensions(node, 1 << 16)? == [0],
        _ => false,
    };
    let [data, rows] = node.inputs.as_slice() else { return None };
    let is_list = by_rows && rows.tensor.layout.shape.len() == 1 && rows.tensor.layout.dtype.size_bytes() > 1;
    let row = stored_element(node, &rows.tensor, region.single(0).filter(|_| is_list)?)? as i64;
    let row = row.checked_rem_euclid(*data.tensor.layout.shape.first()? as i64)? as u64;
    let mut found = region.project(&data.tensor.layout.shape, Some);
    found.0[0] = (row, row);
    Some(found)
}

/// The row of a loader's batch that a region of a view of it lies in. `maker` gave the whole.
fn in_batch(indices: &[u64], tensor: &Tensor, region: &Region, maker: &Node) -> Option<Rows> {
    let views = Node::all_in(maker.rank, maker.id..EventId(maker.id.0.saturating_add(MOST_EVENTS_TO_BATCH)));
    let is_whole =
        |it: &Tensor| it.storage == tensor.storage && it.layout.shape.first() == Some(&(indices.len() as u64));
    let whole = views.filter_map(|view| view.tensors().find(|it| is_whole(it)).map(|it| it.layout.clone())).next()?;
    let found = region.seen_through(&tensor.layout, &whole)?;
    let (batch_row, index) = (found.single(0)?, found.text(&whole.shape));
    let sample = indices.get(batch_row as usize).copied();
    Some(Rows { batch_row: Some(batch_row), sample, index, tensor: whole.to_string(), place: maker.place() })
}

/// Likewise for a result on a cause's path that a loader was yet to give: as it is, or as a copy in pinned memory.
fn in_coming_batch(cause: &Cause, maker: &Node, output: usize, region: &Region) -> Option<Rows> {
    let made = &maker.outputs.get(output).filter(|_| !maker.node && maker.site_facts().module.is_none())?.tensor;
    let is_copy =
        |node: &Node| node.traits().copies && node.outputs.first().is_some_and(|it| it.tensor.layout == made.layout);
    let later = cause.nodes(maker.rank).skip_while(|node| node.id <= maker.id);
    let copies = later.take_while(is_copy).map(|copy| (copy.outputs[0].tensor.clone(), copy));
    let forms = Vec::from_iter([(made.clone(), maker.clone())].into_iter().chain(copies));
    let (indices, (tensor, maker)) = given_after(maker.rank, maker.id).find_map(|given| {
        Some((given.indices, forms.iter().find(|(tensor, _)| given.storages.contains(&tensor.storage))?))
    })?;
    in_batch(&indices, tensor, region, maker)
}

struct Search<'r> {
    tries: u32,
    loaded: Loaded<'r>,
}

impl<'r> Search<'r> {
    fn from(node: &Node<'r>) -> Search<'r> {
        Search { tries: 0, loaded: Loaded::before(node.rank, node.id) }
    }

    fn through_op(
        &mut self,
        node: &Node,
        output: usize,
        region: &Region,
        first: Option<usize>,
        depth: u32,
    ) -> Option<Rows> {
        self.tries += 1;
        let written = node.outputs.get(output).filter(|_| self.tries < MOST_OPS_TRIED && depth < DEEPEST)?;
        let layout = &written.tensor.layout;
        if !region.narrows(&layout.shape) {
            return None;
        }
        let here = || Rows {
            batch_row: None,
            sample: None,
            index: region.text(&layout.shape),
            tensor: layout.to_string(),
            place: node.place(),
        };
        if node.traits().rows == Some(Dependence::Picked) {
            // The rows of an embedding are no samples.
            if node.label(&node.inputs.first()?.tensor).is_some_and(|label| label.role == Role::Parameter) {
                return None;
            }
            let source = looked_up(node, region).and_then(|region| self.through_input(node, 0, &region, depth));
            return Some(source.map_or_else(here, |source| Rows {
                batch_row: region.single(0).filter(|_| layout.shape[0] > 1),
                ..source
            }));
        }
        let mut inputs: Vec<_> = inputs_of(node, written)
            .filter(|(_, input)| input.tensor.label.is_none())
            .map(|(index, _)| index)
            .collect();
        if inputs_of(node, written).next().is_none() {
            let is_data = node.def().is_observation() || (node.def().random && node.site_facts().module.is_none());
            // A mask, as of dropout, has no values that could have been too large.
            return (is_data && layout.dtype != DType::Bool).then(here);
        }
        inputs.sort_by_key(|&index| Some(index) != first);
        inputs
            .into_iter()
            .find_map(|input| self.through_input(node, input, &dependency(node, layout, region, input)?, depth))
    }

    fn through_input(&mut self, node: &Node, input: usize, region: &Region, depth: u32) -> Option<Rows> {
        let tensor = &node.inputs[input].tensor;
        let in_view = |(writer, output): &(Node, usize)| {
            region.seen_through(&tensor.layout, &writer.outputs[*output].tensor.layout)
        };
        let (maker, made) = node.writers_of(tensor).take(DEEPEST as usize).last()?;
        let loaded = self.loaded.indices(tensor.storage, node.id);
        if let Some(rows) = loaded.and_then(|indices| in_batch(&indices, tensor, region, &maker)) {
            return Some(rows);
        }
        let whole = &maker.outputs[made].tensor.layout;
        let (is_older, is_cut) = (maker.step() < node.step(), whole.numel() > tensor.layout.numel());
        let is_data = maker.site_facts().module.is_none() && !maker.node;
        let mut through_writer = || {
            let (region, (writer, output)) =
                node.writers_of(tensor).take(DEEPEST as usize).find_map(|found| Some((in_view(&found)?, found)))?;
            self.through_op(&writer, output, &region, None, depth + 1)
        };
        // A loader's batch that was made ready while earlier steps ran.
        if is_older
            && is_data
            && !is_cut
            && let Some(rows) = through_writer().filter(|rows| rows.sample.is_some())
        {
            return Some(rows);
        }
        // A batch that was cut from a data set made beforehand.
        if is_older || (is_cut && is_data && !maker.grad) {
            let found = in_view(&(maker.clone(), made)).filter(|found| found.narrows(&whole.shape))?;
            let batch = Region::whole(&tensor.layout.shape).seen_through(&tensor.layout, whole);
            // A single row is a sample, which is yet to be put into a batch.
            let first_row = batch
                .filter(|batch| batch.narrows(&whole.shape) && batch.single(0).is_none())
                .and_then(|batch| Some(batch.0.first()?.0));
            let batch_row = found.single(0).zip(first_row).and_then(|(row, first)| row.checked_sub(first));
            let rows = Rows {
                batch_row,
                sample: None,
                index: found.text(&whole.shape),
                tensor: whole.to_string(),
                place: maker.place(),
            };
            return (maker.phase() == Phase::Forward && maker.site_facts().module.is_none()).then_some(rows);
        }
        through_writer()
    }
}

/// The data behind an output's first bad element. `culprit` is the input to try first.
pub fn behind(node: &Node, output: usize, culprit: Option<usize>, cause: &Cause) -> Option<Rows> {
    let written = &node.outputs[output];
    let bad = written.bad.first().map(|&bad| Region::at(&written.tensor.layout, bad));
    let rows = bad.as_ref().and_then(|bad| Search::from(node).through_op(node, output, bad, culprit, 0));
    if rows.as_ref().is_some_and(|rows| rows.sample.is_some()) {
        return rows;
    }
    let Some((stack, row)) =
        place_in_batch(node.rank, cause).filter(|_| rows.as_ref().is_none_or(|it| it.batch_row.is_none()))
    else {
        return bad.and_then(|bad| in_coming_batch(cause, node, output, &bad)).or(rows);
    };
    let loaded = in_coming_batch(cause, &stack, 0, &Region::row(&stack.outputs.first()?.tensor.layout, row));
    rows.map(|rows| Rows { batch_row: Some(row), sample: loaded.as_ref().and_then(|it| it.sample), ..rows }).or(loaded)
}

/// The data behind one element of an input, by its row-major position.
pub fn behind_input(node: &Node, input: usize, position: u64) -> Option<Rows> {
    Search::from(node).through_input(node, input, &Region::at(&node.inputs.get(input)?.tensor.layout, position), 0)
}

/// The data behind one row of an input.
pub fn behind_row(node: &Node, input: usize, row: u64) -> Option<Rows> {
    Search::from(node).through_input(node, input, &Region::row(&node.inputs.get(input)?.tensor.layout, row), 0)
}

/// Where a value that began in one sample went when the samples were stacked.
fn place_in_batch<'r>(rank: &'r Rank, cause: &Cause) -> Option<(Node<'r>, u64)> {
    let nodes = cause.path.iter().map_while(|(value, _)| Node::get(rank, value.op));
    let nodes = nodes.take_while(|node| node.site_facts().module.is_none());
    let (before, stack) = nodes.tuple_windows().find(|(_, node)| node.traits().rows == Some(Dependence::Stacked))?;
    let along_first = dimensions(&stack, stack.outputs.first()?.tensor.layout.shape.len()).is_none_or(|it| it == [0]);
    // Samples that are views of one data set all have the same writer.
    let row = stack.inputs.iter().position(|input| input.tensor.writer == Some(before.id) && input.is_non_finite())?;
    along_first.then_some((stack, row as u64))
}
