//! How a trace's size is divided: among ranks, and within a rank among the things that it keeps.

/// Enough for the failure of a model with two billion `f32` parameters, or for days of ops.
const DEFAULT_MAX_BYTES: u64 = 16 << 30;
/// Less would not hold the names of a program's lines.
pub const LEAST_MAX_BYTES: u64 = 100_000;
/// By default the program keeps three quarters of the disk's room, for its checkpoints.
const ROOM_TO_A_DEFAULT_TRACE: u64 = 4;
/// Even a size that was asked for leaves this much, or half of the room if that is less.
const RESERVED_BYTES: u64 = 4 << 30;

/// About what an event takes, since an op comes with two others.
const EVENT_BYTES: u64 = 10;

/// One rank's part of the size of a trace.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    asked_bytes: Option<u64>,
    /// What the disk would have free with no trace on it.
    pub(super) room_bytes: u64,
    pub ranks: u64,
}

impl Default for Share {
    fn default() -> Share {
        Share::new(None, 1)
    }
}

impl Share {
    /// With one rank, their folders are counted, since a launcher may not say how many there are.
    pub fn new(asked_bytes: Option<u64>, ranks: u32) -> Share {
        Share { asked_bytes, room_bytes: u64::MAX, ranks: ranks.max(1).into() }
    }

    /// Of the whole trace.
    pub(crate) fn max_bytes(self) -> u64 {
        let room = self.room_bytes;
        let bound = match self.asked_bytes {
            Some(asked) => asked.min(room - RESERVED_BYTES.min(room / 2)),
            None => DEFAULT_MAX_BYTES.min(room / ROOM_TO_A_DEFAULT_TRACE),
        };
        bound.max(LEAST_MAX_BYTES)
    }

    pub(crate) fn is_limited_by_disk(self) -> bool {
        self.max_bytes() < self.asked_bytes.unwrap_or(DEFAULT_MAX_BYTES)
    }

    pub fn bytes(self) -> u64 {
        self.max_bytes() / self.ranks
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_follows_the_room_on_the_disk() {
        let gib = |asked: Option<u64>, room: u64| {
            Share { room_bytes: room << 30, ..Share::new(asked.map(|asked| asked << 30), 1) }.max_bytes() >> 30
        };
        assert_eq!([gib(None, 1000), gib(None, 20), gib(None, 0)], [16, 5, 0]);
        assert_eq!([gib(Some(50), 60), gib(Some(50), 30), gib(Some(50), 4)], [50, 26, 2]);
    }
}
