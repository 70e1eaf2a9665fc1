use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use std::fmt;

/// What ran a trace's ops, or runs them again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    Torch,
    Engine,
    Jax,
    TensorFlow,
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
        let others = [Framework::Engine, Framework::Jax, Framework::TensorFlow];
        others.into_iter().find(|it| it.name() == name).unwrap_or(Framework::Torch)
    }

    /// The backend that can be held to a trace's bits, or else the engine.
    pub fn replayer(self) -> Framework {
        if self == Framework::Torch { self } else { Framework::Engine }
    }

    /// As a trace's `source` and `--backend` have it.
    pub fn name(self) -> &'static str {
        match self {
            Framework::Torch => "torch",
            Framework::Engine => "engine",
            Framework::Jax => "jax",
            Framework::TensorFlow => "tensorflow",
        }
    }
}

/// As a sentence has it.
impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Framework::Torch => "PyTorch",
            Framework::Engine => "the engine",
            Framework::Jax => "JAX",
            Framework::TensorFlow => "TensorFlow",
        })
    }
}
