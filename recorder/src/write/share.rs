//! How a trace's size is divided: among ranks, and within a rank among the things that it keeps.

/// Enough for the failure of a model with two billion `f32` parameters, or for days of ops.
pub const DEFAULT_MAX_BYTES: u64 = 16 << 30;
/// Less would not hold the names of a program's lines.
pub const LEAST_MAX_BYTES: u64 = 100_000;

/// About what an event takes, since an op comes with two others.
const EVENT_BYTES: u64 = 10;

/// One rank's part of the size of a trace.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub max_bytes: u64,
    pub ranks: u64,
}

impl Default for Share {
    fn default() -> Share {
        Share { max_bytes: DEFAULT_MAX_BYTES, ranks: 1 }
    }
}

impl Share {
    pub fn bytes(self) -> u64 {
        self.max_bytes / self.ranks
    }

    /// A little is left for the records of what was deleted.
    pub(super) fn usable_bytes(self) -> u64 {
        self.bytes() - self.bytes() / 64
    }

    /// For one keyframe, and what is never deleted.
    pub(crate) fn keyframe_bytes(self) -> u64 {
        self.bytes() / 8 * 5
    }

    /// For the latest ops, which only a failure may crowd out.
    pub(crate) fn recent_bytes(self) -> u64 {
        self.bytes() / 4
    }

    pub(crate) fn recent_events(self) -> u64 {
        self.recent_bytes() / EVENT_BYTES
    }

    /// For one value that goes with the latest ops, and cannot be rotated out before they are.
    pub(crate) fn fed_bytes(self) -> u64 {
        self.bytes() / 8
    }

    /// For the ops that lead up to a failure.
    pub(super) fn evidence_bytes(self) -> u64 {
        self.bytes() / 16
    }

    /// For what a keyframe holds on to and does not need for a whole replay.
    pub(crate) fn unused_bytes(self) -> u64 {
        self.bytes() / 16
    }

    pub(crate) fn segment_bytes(self) -> u64 {
        (self.bytes() / 32).clamp(1 << 10, 64 << 20)
    }

    /// A question about memory reads from the start of a segment, so even a large trace has short ones.
    pub(crate) fn segment_events(self) -> u64 {
        (self.segment_bytes() / EVENT_BYTES).min(1 << 18)
    }
}
