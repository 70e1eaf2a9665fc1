//! The values from which a range of events replays.

use super::{EventId, Record, Stream};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyframeRecord {
    Value(Value),
    /// The state of the generator that an op drew from, just before it did.
    Generator {
        op: EventId,
        blocks: Vec<u64>,
    },
    /// Which elements the dropout inside a fused kernel kept.
    Mask {
        op: EventId,
        blocks: Vec<u64>,
    },
}

impl KeyframeRecord {
    pub fn blocks(&self) -> &[u64] {
        match self {
            Self::Value(Value { blocks, .. }) | Self::Generator { blocks, .. } | Self::Mask { blocks, .. } => blocks,
        }
    }

    pub fn blocks_mut(&mut self) -> &mut Vec<u64> {
        match self {
            Self::Value(Value { blocks, .. }) | Self::Generator { blocks, .. } | Self::Mask { blocks, .. } => blocks,
        }
    }
}

impl Record for KeyframeRecord {
    const STREAM: Stream = Stream::Keyframes;
}

/// What a range of a storage's bytes held just before an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    pub before: EventId,
    pub storage: EventId,
    pub offset: u64,
    pub bytes: u64,
    /// Ids in the block stream. Their contents, joined, are the value.
    pub blocks: Vec<u64>,
}

/// Raw bytes. Equal blocks are stored once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Block(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Record for Block {
    const STREAM: Stream = Stream::Blocks;
}
