//! Tensors and their statistics on the wire. Both leave out what is usual, since there are several to an op.

use super::NameId;
use gradtape_kernels::{DType, Dims, Layout};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::SerializeMap};

/// A position in the event stream. A storage has the id of the event that announced it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId(pub u64);

// Signed on the wire, where a negative id counts back from the event that holds it.
impl Serialize for EventId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i64(self.0 as i64)
    }
}

impl<'de> Deserialize<'de> for EventId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        i64::deserialize(deserializer).map(|id| EventId(id as u64))
    }
}

/// A view of a storage, at one moment.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WireTensor")]
pub struct Tensor {
    pub storage: EventId,
    /// The last op that wrote to any part of the storage before the op that holds this tensor.
    pub writer: Option<EventId>,
    pub layout: Layout,
    /// `None` is the CPU.
    pub device: Option<NameId>,
    pub label: Option<NameId>,
    /// Lazy conjugation and negation, which the storage's bytes and their statistics do not show.
    pub conjugated: bool,
    pub negated: bool,
}

impl Tensor {
    /// A dtype and shape with no storage behind them.
    pub fn unplaced(layout: Layout) -> Tensor {
        Tensor {
            storage: EventId(0),
            writer: None,
            layout,
            device: None,
            label: None,
            conjugated: false,
            negated: false,
        }
    }
}

fn has_canonical_strides(layout: &Layout) -> bool {
    let mut expected = 1u64;
    layout.shape.iter().zip(&layout.strides).rev().all(|(&size, &stride)| {
        let matches = stride == expected;
        expected = expected.saturating_mul(size.max(1));
        matches
    })
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let layout = &self.layout;
        let strided = !has_canonical_strides(layout);
        let optional = [
            self.writer.is_some(),
            strided,
            layout.offset != 0,
            self.device.is_some(),
            self.label.is_some(),
            self.conjugated,
            self.negated,
        ];
        let mut map = serializer.serialize_map(Some(3 + optional.iter().filter(|&&present| present).count()))?;
        map.serialize_entry("storage", &self.storage)?;
        if let Some(writer) = &self.writer {
            map.serialize_entry("writer", writer)?;
        }
        map.serialize_entry("dtype", layout.dtype.name())?;
        map.serialize_entry("shape", layout.shape.as_slice())?;
        if strided {
            map.serialize_entry("strides", layout.strides.as_slice())?;
        }
        if layout.offset != 0 {
            map.serialize_entry("offset", &layout.offset)?;
        }
        if let Some(device) = &self.device {
            map.serialize_entry("device", device)?;
        }
        if let Some(label) = &self.label {
            map.serialize_entry("label", label)?;
        }
        if self.conjugated {
            map.serialize_entry("conjugated", &true)?;
        }
        if self.negated {
            map.serialize_entry("negated", &true)?;
        }
        map.end()
    }
}

#[derive(Deserialize)]
struct WireTensor {
    storage: EventId,
    writer: Option<EventId>,
    dtype: String,
    shape: Dims,
    strides: Option<Dims>,
    #[serde(default)]
    offset: u64,
    device: Option<NameId>,
    label: Option<NameId>,
    #[serde(default)]
    conjugated: bool,
    #[serde(default)]
    negated: bool,
}

impl TryFrom<WireTensor> for Tensor {
    type Error = String;

    fn try_from(wire: WireTensor) -> Result<Tensor, String> {
        let WireTensor { storage, writer, dtype, shape, strides, offset, device, label, conjugated, negated } = wire;
        let dtype = DType::from_name(&dtype).ok_or("unknown dtype")?;
        let strides = strides.unwrap_or_else(|| Layout::contiguous(dtype, &shape).strides);
        let layout = Layout { dtype, shape, strides, offset };
        layout.check().map_err(|error| error.to_string())?;
        Ok(Tensor { storage, writer, layout, device, label, conjugated, negated })
    }
}

/// `Option<Stats>` as the counts that are not zero, and one binary field for the rest, which does not compress.
pub(super) mod wire_stats {
    use crate::format::is_default;
    use gradtape_kernels::Stats;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    const NARROW_BYTES: usize = 8 + 4 * 4;
    const WIDE_BYTES: usize = 8 + 4 * 8;

    #[derive(Serialize, Deserialize)]
    struct Wire<'a> {
        #[serde(with = "serde_bytes")]
        packed: &'a [u8],
        #[serde(default, skip_serializing_if = "is_default")]
        nan: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        pos_inf: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        neg_inf: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        zeros: u64,
    }

    pub fn serialize<S: Serializer>(stats: &Option<Stats>, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest }) = *stats else {
            return serializer.serialize_none();
        };
        let narrow = f64::from(min as f32) == min && f64::from(max as f32) == max;
        let mut packed = [0; WIDE_BYTES];
        packed[..8].copy_from_slice(&digest.to_le_bytes());
        for (index, value) in [min, max, mean, rms].into_iter().enumerate() {
            if narrow {
                packed[8 + 4 * index..][..4].copy_from_slice(&(value as f32).to_le_bytes());
            } else {
                packed[8 + 8 * index..][..8].copy_from_slice(&value.to_le_bytes());
            }
        }
        let packed = &packed[..if narrow { NARROW_BYTES } else { WIDE_BYTES }];
        Wire { packed, nan, pos_inf, neg_inf, zeros }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Stats>, D::Error> {
        let Some(Wire { packed, nan, pos_inf, neg_inf, zeros }) = Option::deserialize(deserializer)? else {
            return Ok(None);
        };
        let (words, _) = packed.as_chunks::<8>();
        let [min, max, mean, rms] = match packed.len() {
            NARROW_BYTES => std::array::from_fn(|index| f32::from_le_bytes(packed.as_chunks().0[2 + index]).into()),
            WIDE_BYTES => std::array::from_fn(|index| f64::from_le_bytes(words[1 + index])),
            _ => return Err(D::Error::custom("statistics of unknown length")),
        };
        if [nan, pos_inf, neg_inf, zeros].iter().any(|count| count >> 60 != 0) {
            return Err(D::Error::custom("more elements than any tensor has"));
        }
        Ok(Some(Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest: u64::from_le_bytes(words[0]) }))
    }
}
