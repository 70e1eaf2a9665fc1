//! A chunk's records, told apart but not decoded, so that reading one costs little.

use super::skipped::{Reason, Skipped};
use crate::format::Record;
use crate::format::chunk::{LONGEST_LIST, NIL};
use crate::secrets::blanked;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub(super) struct Records {
    raw: Vec<u8>,
    ends: Vec<u32>,
    /// Filled in for the whole chunk when the first record fails to decode. It outlives these bytes.
    skipped: Arc<OnceLock<Skipped>>,
}

/// Where the MessagePack value that begins at `at` ends. `None` if any length in it is too great.
fn value_end(raw: &[u8], mut at: usize) -> Option<usize> {
    let mut pending = 1u64;
    while pending > 0 {
        let marker = *raw.get(at)?;
        let length = |width| Some(raw.get(at + 1..at + 1 + width)?.iter().fold(0, |sum, &it| sum << 8 | u64::from(it)));
        // The bytes that follow the marker, and the values that follow those.
        let (bytes, values) = match marker {
            0xa0..=0xbf => (u64::from(marker & 31), 0),
            0x00..=0x7f | 0xe0..=0xff | 0xc0 | 0xc2 | 0xc3 => (0, 0),
            0x80..=0x8f => (0, 2 * u64::from(marker & 15)),
            0x90..=0x9f => (0, u64::from(marker & 15)),
            0xcc | 0xd0 => (1, 0),
            0xcd | 0xd1 => (2, 0),
            0xca | 0xce | 0xd2 => (4, 0),
            0xcb | 0xcf | 0xd3 => (8, 0),
            0xc4 | 0xd9 => (1 + length(1)?, 0),
            0xc5 | 0xda => (2 + length(2)?, 0),
            0xc6 | 0xdb => (4 + length(4)?, 0),
            0xc7 => (2 + length(1)?, 0),
            0xc8 => (3 + length(2)?, 0),
            0xc9 => (5 + length(4)?, 0),
            0xd4..=0xd8 => (1 + (1 << (marker - 0xd4)), 0),
            0xdc => (2, length(2)?),
            0xdd => (4, length(4)?),
            0xde => (2, 2 * length(2)?),
            0xdf => (4, 2 * length(4)?),
            0xc1 => return None,
        };
        at = usize::try_from(at as u64 + 1 + bytes).ok()?;
        pending = pending - 1 + (values <= LONGEST_LIST).then_some(values)?;
    }
    (at <= raw.len()).then_some(at)
}

impl Records {
    /// Finding each end first keeps a record's own lengths from asking for more memory than it has bytes.
    pub fn split(raw: Vec<u8>, count: u32, skipped: Arc<OnceLock<Skipped>>) -> Option<Records> {
        let mut at = 0;
        let next = |_| {
            at = value_end(&raw, at)?;
            u32::try_from(at).ok()
        };
        let ends = (0..count).map(next).collect::<Option<_>>()?;
        Some(Records { raw, ends, skipped })
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    fn bytes(&self, index: usize) -> &[u8] {
        &self.raw[index.checked_sub(1).map_or(0, |before| self.ends[before]) as usize..self.ends[index] as usize]
    }

    /// Whether a record may be of this kind, by its first bytes alone.
    pub fn may_be(&self, index: usize, kind: &str) -> bool {
        !matches!(self.bytes(index), [0x81, key @ 0xa0..=0xbf, ..] if usize::from(key & 31) != kind.len())
    }

    pub fn try_decode<R: Record>(&self, index: usize) -> Result<R, Reason<'_>> {
        let (kind, bytes) = match self.bytes(index) {
            [NIL] => return Err(Reason::Nil),
            bytes @ [0x81, key @ 0xa0..=0xbf, rest @ ..] => (rest.get(..usize::from(key & 31)), bytes),
            bytes @ [0x81, 0xd9, length, rest @ ..] => (rest.get(..usize::from(*length)), bytes),
            bytes => (None, bytes),
        };
        R::decode(bytes).map_err(|error| {
            let is_unknown = |kind: &&str| error.to_string().starts_with(&format!("unknown variant `{kind}`"));
            kind.and_then(|kind| str::from_utf8(kind).ok()).filter(is_unknown).map_or(Reason::Damaged, Reason::Unknown)
        })
    }

    /// `None` for a record that is left out, of a later release or damaged, and then the chunk's entry knows which.
    pub fn decode<R: Record>(&self, index: usize) -> Option<R> {
        let Ok(record) = self.try_decode::<R>(index) else {
            self.skipped.get_or_init(|| (0..self.len()).map(|index| self.try_decode::<R>(index).err()).collect());
            return None;
        };
        Some(blanked(&record).map_or(record, |blanked| *blanked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde::Deserialize;

    fn end_by_decoding(raw: &[u8]) -> Option<usize> {
        let mut rest = raw;
        serde::de::IgnoredAny::deserialize(&mut rmp_serde::Deserializer::new(&mut rest)).ok()?;
        Some(raw.len() - rest.len())
    }

    proptest! {
        /// Small bytes make lengths that fit.
        #[test]
        fn a_value_ends_where_a_decoder_says(rest in prop::collection::vec(prop_oneof![5 => Just(0), 2 => 0..4u8, 1 => any::<u8>()], 0..40)) {
            for marker in 0..=u8::MAX {
                let raw = [&[marker], &rest[..]].concat();
                prop_assert_eq!(value_end(&raw, 0), end_by_decoding(&raw), "{:02x?}", raw);
            }
        }
    }
}
