//! The calls of regions, which are watched from outside and run again op by op when they matter.

use super::{EventId, NameId, Tensor, is_default};
use serde::{Deserialize, Serialize};

/// A region's call ran again, as the ops among these events whose sites say so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunAgain {
    pub call: EventId,
    pub first_event: EventId,
    pub end_event: EventId,
    /// What took the place of each of the call's outputs. There are none if an op raised.
    pub results: Vec<Option<Tensor>>,
    #[serde(skip_serializing_if = "is_default")]
    pub repeat: Option<Repeat>,
    /// Memory was short, so some of the ops did not run, and have no statistics. A replay can give them those.
    #[serde(skip_serializing_if = "is_default")]
    pub unmeasured: bool,
}

/// The ops stayed finite where the compiled code did not, so that ran again too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Repeat {
    /// It gave a non-finite value again.
    pub recurs: bool,
    /// The call's random draws could not be had again, so neither run says much.
    #[serde(skip_serializing_if = "is_default")]
    pub has_other_draws: bool,
    /// The first of its kernels to do so, if that is known.
    pub kernel: Option<String>,
    /// The sites of the nodes that this kernel may hold.
    pub sites: Vec<NameId>,
}
