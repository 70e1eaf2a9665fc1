//! Records as MessagePack.

use super::{Block, Census, Encoded, Event, KeyframeRecord, Name, Summary};
use serde::Deserialize;

const DEEPEST_NESTING: usize = 32;

macro_rules! encoded {
    ($($record:ty),*) => {$(
        impl Encoded for $record {
            fn encode(&self, into: &mut Vec<u8>) -> Result<(), rmp_serde::encode::Error> {
                rmp_serde::encode::write_named(into, self)
            }

            fn decode(bytes: &[u8]) -> Result<Self, rmp_serde::decode::Error> {
                let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
                decoder.set_max_depth(DEEPEST_NESTING);
                Self::deserialize(&mut decoder)
            }
        }
    )*};
}

encoded!(Block, Census, Event, KeyframeRecord, Name, Summary);
