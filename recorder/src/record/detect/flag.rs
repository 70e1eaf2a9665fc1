//! What this stage tells the next.

use crate::format::Summary;

/// Why a step is worth a keyframe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Harm,
    Error,
    Skips,
    FirstNonFinite,
    NonFiniteAgain,
    Asked,
    Spike,
    FirstStep,
    LastStep,
    Periodic,
}

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a step raises a few flags at most")]
pub enum Flag {
    Found(Summary),
    Keep(Reason),
    /// The program may now end in a way that runs no exit function.
    Harmed,
    /// So many updates in a row have been skipped that each pass counts as a step.
    Stalling,
    /// A stall is diagnosed from its last skip.
    StallEnded,
}
