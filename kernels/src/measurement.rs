use crate::Stats;

/// Of each kind of non-finite value.
pub const MOST_POSITIONS: usize = 8;
pub const MOST_INSPECTED_INPUTS: usize = 4;

/// What a device sends back of a tensor that may be gone by then.
#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    pub stats: Stats,
    /// Only for a real tensor that is not finite.
    pub inspection: Option<Box<Inspection>>,
}

/// Here and in [`InspectedInput`], an array is for NaN, Inf and -Inf, in that order.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspection {
    /// The first few, in row-major order.
    pub positions: [Vec<u64>; 3],
    pub inputs: Vec<InspectedInput>,
}

/// An input of the op that gave the tensor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InspectedInput {
    /// Its values at the first positions, if it broadcasts to the tensor.
    pub samples: [Option<f64>; 3],
    /// Its own non-finite values, if they were counted.
    pub counts: Option<[u64; 3]>,
}
