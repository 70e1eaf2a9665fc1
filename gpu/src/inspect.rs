//! An op's inputs as `inspect.c` takes them, and what it reports.

use crate::job::{MOST_DIMS, View};
use gradtape_kernels::{Class, Dims, InspectedInput, Inspection, MOST_INSPECTED_INPUTS, MOST_POSITIONS};

pub const INSPECTION_WORDS: usize = 3 * (MOST_POSITIONS + 2 * MOST_INSPECTED_INPUTS);
const UNKNOWN: u64 = u64::MAX;

/// An input on this device, with the number of its elements if they fill a range of memory.
pub type Given = Option<(View, Option<u64>)>;

#[derive(Clone, Copy)]
struct Input {
    stream: usize,
    class: Class,
    broadcasts: bool,
}

/// `None` for one that the kernel cannot read.
#[derive(Clone, Copy, Default)]
pub struct Inputs([Option<Input>; MOST_INSPECTED_INPUTS]);

/// The strides that walk a view in step with a shape that it broadcasts to.
fn broadcast_strides(view: &View, shape: &[u64]) -> Option<Dims> {
    let skipped = shape.len().checked_sub(view.shape.len()).filter(|_| shape.len() <= MOST_DIMS)?;
    let dims = view.shape.iter().zip(&view.strides).zip(&shape[skipped..]);
    let own = dims.map(|((&size, &stride), &full)| if size == 1 { Some(0) } else { (size == full).then_some(stride) });
    std::iter::repeat_n(Some(0), skipped).chain(own).collect()
}

impl Inputs {
    /// With their streams, for a tensor of this shape.
    pub fn of(shape: &[u64], given: &[Given]) -> (Inputs, Vec<View>) {
        let (mut inputs, mut streams) = (Inputs::default(), Vec::new());
        for (input, given) in inputs.0.iter_mut().zip(given) {
            let Some((view, dense_elements)) = given else { continue };
            let Some(class) = Class::of(view.dtype).filter(|_| view.elements() > 0) else { continue };
            let strides = broadcast_strides(view, shape);
            *input = Some(Input { stream: streams.len(), class, broadcasts: strides.is_some() });
            let strides = strides.unwrap_or_else(|| Dims::from_elem(0, shape.len()));
            let pitch = dense_elements.filter(|_| view.dtype.is_float()).unwrap_or(0);
            streams.push(View { shape: shape.into(), strides, pitch, ..view.clone() });
        }
        (inputs, streams)
    }

    pub fn read(&self, words: &[u64]) -> Inspection {
        let (positions, rest) = words.split_at(3 * MOST_POSITIONS);
        let (samples, counts) = rest.as_chunks::<3>().0.split_at(MOST_INSPECTED_INPUTS);
        let known =
            |kind: usize| positions[kind * MOST_POSITIONS..][..MOST_POSITIONS].iter().filter(|&&it| it != UNKNOWN);
        let positions: [Vec<u64>; 3] = std::array::from_fn(|kind| known(kind).copied().collect());
        let read = |Input { stream, class, broadcasts }| {
            let value = |bits: u64| match class {
                Class::F32 => f32::from_bits(bits as u32).into(),
                Class::F64 => f64::from_bits(bits),
                Class::I64 | Class::Bool => bits as i64 as f64,
            };
            let sample =
                |kind: usize| (broadcasts && !positions[kind].is_empty()).then(|| value(samples[stream][kind]));
            InspectedInput {
                samples: std::array::from_fn(sample),
                counts: Some(counts[stream]).filter(|it| it[0] != UNKNOWN),
            }
        };
        Inspection { inputs: self.0.iter().map(|input| input.map(read).unwrap_or_default()).collect(), positions }
    }
}
