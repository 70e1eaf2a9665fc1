use gradtape_ops::{Traits, aten};
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use std::fmt;

/// What ran a trace's ops, or runs them again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    Torch,
    Engine,
}

impl Framework {
    pub fn of(rank: &Rank) -> Framework {
        Framework::named(&rank.start.source)
    }

    /// What computed an event's statistics. A report's reproducer has those of whatever proved it.
    pub(crate) fn behind(rank: &Rank, event: EventId) -> Framework {
        let reproducer = rank.reproducer().filter(|reproducer| event >= reproducer.first_event);
        reproducer.map_or(Framework::of(rank), |reproducer| Framework::named(&reproducer.source))
    }

    fn named(name: &str) -> Framework {
        if name == Framework::Engine.name() { Framework::Engine } else { Framework::Torch }
    }

    /// The row of one of its ops.
    pub(crate) fn traits(self, op: &str) -> &'static Traits {
        match self {
            Framework::Torch | Framework::Engine => aten::traits(op),
        }
    }

    /// As a trace's `source` and `--backend` have it.
    pub fn name(self) -> &'static str {
        match self {
            Framework::Torch => "torch",
            Framework::Engine => "engine",
        }
    }
}

/// As a sentence has it.
impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Framework::Torch => "PyTorch",
            Framework::Engine => "the engine",
        })
    }
}
