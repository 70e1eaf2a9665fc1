//! What a trace holds. Field and variant names are the format: add to them, never rename them.

mod arg;
mod arguments;
pub mod chunk;
mod encoding;
mod events;
pub(crate) mod folders;
mod keyframes;
mod learning;
mod memory;
mod names;
mod regions;
pub(crate) mod status;
mod summary;
mod tensor;
mod texts;

pub use arg::Arg;
pub use arguments::Argument;
pub use events::*;
pub use keyframes::*;
pub use learning::{Holder, Layers, Parameter, Parameters};
pub use memory::*;
pub use names::*;
pub use regions::{Repeat, RunAgain};
pub use summary::*;
pub use tensor::{EventId, Tensor};
pub use texts::texts_of;
pub(crate) use texts::with_texts;

/// The format version that this build writes, and the newest that it reads.
pub const VERSION: u16 = 1;

/// One of the sequences of records that make up a rank.
///
/// Listed in the order in which they are written out, so that a record never reaches the disk before those it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stream {
    Names,
    Blocks,
    Keyframes,
    Events,
    Summary,
    /// Each has a chunk to itself, and as its id the event that it comes before.
    Censuses,
}

impl Stream {
    /// Those that are numbered without gaps.
    pub const ALL: [Stream; 5] = [Stream::Names, Stream::Blocks, Stream::Keyframes, Stream::Events, Stream::Summary];

    pub fn name(self) -> &'static str {
        match self {
            Stream::Names => "names",
            Stream::Blocks => "blocks",
            Stream::Keyframes => "keyframes",
            Stream::Events => "events",
            Stream::Summary => "summary",
            Stream::Censuses => "censuses",
        }
    }
}

/// As MessagePack. Its methods are not generic, so that serde's large code is compiled here and in no other crate.
pub trait Encoded: Sized {
    fn encode(&self, into: &mut Vec<u8>) -> Result<(), rmp_serde::encode::Error>;
    fn decode(bytes: &[u8]) -> Result<Self, rmp_serde::decode::Error>;
}

/// A record of one stream. Its id is its position there.
pub trait Record: Encoded {
    const STREAM: Stream;

    /// False only if nothing in it is free text. That spares the records of every op and pass a search for secrets.
    fn may_hold_text(&self) -> bool {
        matches!(Self::STREAM, Stream::Names | Stream::Summary)
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
