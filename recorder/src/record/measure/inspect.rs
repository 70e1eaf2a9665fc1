//! Finding non-finite elements, and what an op's inputs held there, on the CPU. A GPU does that as it measures.

use crate::record::{Handle, Host, ViewOf};
use crate::semantics::Kind;
use gradtape_kernels::{Dims, InspectedInput, Inspection, Later, Layout, MOST_POSITIONS, Measurement, View};
use std::ops::Range;

pub fn positions(view: &View, kind: Kind, most: usize) -> Vec<u64> {
    view.find(most, |value| Kind::of(value) == Some(kind))
}

/// The one element of `input` that broadcasts to a row-major position in `output`, as a layout of its own.
pub fn element_at(input: &Layout, output: &Layout, position: u64) -> Option<Layout> {
    let (skipped, position) = (output.shape.len().checked_sub(input.shape.len())?, output.unravel(position));
    let pairs = input.shape.iter().zip(output.shape[skipped..].iter().zip(&position[skipped..]));
    let own = pairs.map(|(&size, (&full, &at))| if size == 1 { Some(0) } else { (size == full).then_some(at) });
    let offset = input.element_at(&own.collect::<Option<Dims>>()?);
    Some(Layout { offset, ..Layout::contiguous(input.dtype, &[]) })
}

/// The answer that a device would give later, for a view that is not on one.
pub fn measure_at_once(
    view: ViewOf,
    inputs: &[ViewOf],
    suspect: [bool; 3],
    host: &mut dyn Host,
) -> Option<Measurement> {
    let stats = host.measure(view.0, view.1)?;
    let bad = host.bytes(view.0).filter(|_| !stats.is_finite()).and_then(|bytes| View::new(bytes, view.1).ok());
    let Some(bad) = bad else { return Some(Measurement { stats, inspection: None }) };
    let positions = Kind::ALL.map(|kind| positions(&bad, kind, MOST_POSITIONS.min(kind.count(Some(&stats)) as usize)));
    let recounts = Kind::among(Some(&stats)).any(|kind| suspect[kind as usize]);
    let inputs = inputs.iter().map(|&(storage, layout)| InspectedInput {
        samples: positions.each_ref().map(|all| {
            let element = element_at(layout, view.1, *all.first()?)?;
            View::new(host.bytes(storage)?, &element).ok()?.get(0)
        }),
        counts: recounts.then(|| host.measure(storage, layout)).flatten().map(|it| [it.nan, it.pos_inf, it.neg_inf]),
    });
    Some(Measurement { stats, inspection: Some(Box::new(Inspection { inputs: inputs.collect(), positions })) })
}

/// From a device in its own time, and from main memory at once.
pub fn copy_later(host: &mut dyn Host, storage: Handle, range: Range<u64>) -> Later<Vec<u8>> {
    host.copy_later(storage, range.clone()).unwrap_or_else(|| {
        let mut bytes = Vec::new();
        Later::settled(host.copy(storage, range, &mut bytes).then_some(bytes))
    })
}
