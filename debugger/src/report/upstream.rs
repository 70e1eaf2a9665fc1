//! The few ops that lead up to the failing one, cut down to what it reads of them.

use super::array::packed;
use super::piece::Piece;
use super::reproducer::{Bench, Reproducer};
use super::shrink::restrict;
use crate::{Error, Node};
use gradtape_kernels::{Dims, Layout};
use gradtape_recorder::format::{Effect, Tensor};
use gradtape_recorder::semantics::inputs_of;
use itertools::Itertools;
use std::ops::Range;

const MOST_OPS: usize = 4;
const MOST_FETCHED_BYTES: u64 = 64 << 20;
/// What one earlier op may add to the report, and how many elements of it may be read.
const MOST_ADDED_BYTES: u64 = 16 << 10;
const MOST_ELEMENTS: u64 = 1 << 12;

/// The nearest ops of the same pass that feed an output.
pub(super) fn nearest<'r>(guilty: &Node<'r>, output: usize) -> Vec<Node<'r>> {
    let first_event = guilty.rank.steps.pass_of(guilty.id).map(|numbered| numbered.pass.first_event);
    let is_fit = |node: &Node, output: usize| {
        let read = node.outputs.get(output).into_iter().flat_map(|output| inputs_of(node, output));
        let bytes = read.map(|(_, input)| input.tensor.layout.numel().saturating_mul(8)).fold(0, u64::saturating_add);
        Some(node.id) >= first_event
            && !node.traits().custom
            && !node.draws()
            && node.outputs[output].effect != Effect::Unset
            && bytes <= MOST_FETCHED_BYTES
    };
    let (mut found, mut next) = (vec![(guilty.clone(), output)], 0);
    while let Some((node, output)) = found.get(next).cloned().filter(|_| found.len() <= MOST_OPS) {
        let read = node.inputs_behind(output).into_iter().map(|input| &node.inputs[input].tensor);
        for (writer, output) in read.filter_map(|tensor| node.writers_of(tensor).next()) {
            if is_fit(&writer, output) && found.iter().all(|(known, _)| known.id != writer.id) {
                found.push((writer, output));
            }
        }
        next += 1;
    }
    found.into_iter().skip(1).take(MOST_OPS).map(|(node, _)| node).collect()
}

/// Where each element of `part` is in `whole`, another view of its storage.
fn places(part: &Layout, whole: &Layout) -> Option<Vec<Dims>> {
    let is_comparable = part.dtype == whole.dtype && (1..=MOST_ELEMENTS).contains(&part.numel());
    (0..is_comparable.then_some(part.numel())?)
        .map(|flat| whole.coordinates_of(part.element_at(&part.unravel(flat))))
        .collect()
}

/// `part`, once `whole` has been moved to `moved`.
fn follow(part: &Layout, whole: &Layout, moved: &Layout) -> Option<Layout> {
    let elements: Vec<_> = places(part, whole)?.iter().map(|place| moved.element_at(place)).collect();
    let steps = Layout::contiguous(part.dtype, &part.shape).strides;
    let stride = |(&size, &step): (&u64, &u64)| {
        if size > 1 { elements[step as usize].checked_sub(elements[0]) } else { Some(1) }
    };
    let strides = part.shape.iter().zip(&steps).map(stride).collect::<Option<_>>()?;
    let layout = Layout { strides, offset: elements[0], ..part.clone() };
    (0..).zip(&elements).all(|(flat, &element)| layout.element_at(&layout.unravel(flat)) == element).then_some(layout)
}

/// Adds the op that wrote a tensor, and returns the tensor as the reproducer then has it.
fn graft(
    bench: &mut Bench,
    reproducer: &mut Reproducer,
    tensor: &Tensor,
    spare: &mut Vec<Piece>,
) -> Result<Option<Tensor>, Error> {
    let Some(at) = spare.iter().position(|piece| Some(piece.node.id) == tensor.writer) else { return Ok(None) };
    let mut piece = spare.remove(at);
    let found = piece.op.outputs.iter().enumerate().find_map(|(index, output)| {
        let is_it = output.tensor.storage == tensor.storage && output.effect != Effect::Alias;
        Some((index, places(&tensor.layout, &output.tensor.layout).filter(|_| is_it)?))
    });
    let Some((output, places)) = found else { return Ok(None) };
    let output = piece.keep_entry_of(output);
    let bounds = |dimension: usize| {
        let (first, last) = places.iter().map(|place| place[dimension]).minmax().into_option().unwrap_or_default();
        first..last + 1
    };
    let wanted: Vec<Range<u64>> = (0..places[0].len()).map(bounds).collect();
    let Some(mut result) = bench.result_of(&piece, output)? else { return Ok(None) };
    let piece = restrict(bench, piece, output, &mut result, &wanted)?;
    let whole = &piece.op.outputs[output].tensor.layout;
    if piece.bytes() > MOST_ADDED_BYTES || follow(&tensor.layout, whole, &packed(whole)).is_none() {
        return Ok(None);
    }
    let made = add_with_its_past(bench, reproducer, &piece, spare)?.swap_remove(output);
    Ok(follow(&tensor.layout, whole, &made.layout).map(|layout| Tensor { layout, ..made }))
}

/// Adds a piece after those of `spare` that feed it.
pub(super) fn add_with_its_past(
    bench: &mut Bench,
    reproducer: &mut Reproducer,
    piece: &Piece,
    spare: &mut Vec<Piece>,
) -> Result<Vec<Tensor>, Error> {
    let mut given: Vec<Option<Tensor>> = Vec::new();
    for input in &piece.op.inputs {
        let twin = piece.op.inputs.iter().zip(&given).find(|(other, _)| other.tensor == input.tensor);
        given.push(match twin {
            _ if !input.access.reads() => None,
            Some((_, made)) => made.clone(),
            None => graft(bench, reproducer, &input.tensor, spare)?,
        });
    }
    Ok(reproducer.add(piece, &given))
}
