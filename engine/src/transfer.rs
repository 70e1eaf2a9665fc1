//! Values on their way between the program and a device.

use crate::context::unobserved;
use crate::error::ensure;
use crate::{DType, Device, Result, Tensor, shape};
use gradtape_kernels::Address;
use half::{bf16, f16};
use std::borrow::Cow;
use std::fmt;

/// Longer tensors are printed as their shape and range alone.
const MOST_PRINTED: i64 = 200;

mod sealed {
    pub trait Bytes: Copy {
        fn to_bytes(values: &[Self]) -> &[u8];
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

/// A Rust type that a tensor's elements can have. Only the engine implements it.
pub trait Element: sealed::Bytes {
    /// The matching dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident = $decode:expr),*) => {$(
        impl sealed::Bytes for $type {
            fn to_bytes(values: &[Self]) -> &[u8] {
                bytemuck::cast_slice(values)
            }

            fn from_bytes(bytes: &[u8]) -> Self {
                $decode(bytemuck::pod_read_unaligned(bytes))
            }
        }

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    f64: F64 = f64::from_bits, f32: F32 = f32::from_bits, f16: F16 = f16::from_bits, bf16: BF16 = bf16::from_bits,
    i64: I64 = u64::cast_signed, i32: I32 = u32::cast_signed, i16: I16 = u16::cast_signed, i8: I8 = u8::cast_signed,
    u8: U8 = u8::from_le, bool: Bool = |byte: u8| byte != 0
);

impl Tensor {
    /// A tensor of these values, in row-major order. One size may be -1.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: &[i64], device: &Device) -> Result<Tensor> {
        Tensor::from_bytes(T::to_bytes(values), &shape::inferred(shape, values.len() as i64)?, T::DTYPE, device)
    }

    #[track_caller]
    pub(crate) fn from_bytes(bytes: &[u8], shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = Tensor::unwritten(shape, dtype, device).map_err(|error| device.blame(error))?;
        ensure!(bytes.len() as u64 == tensor.storage().bytes, "{} bytes do not make {}", bytes.len(), tensor.layout());
        if !bytes.is_empty() {
            device.lock().kernels.write(tensor.storage().address(), bytes)?;
        }
        device.note_arrival(&tensor);
        Ok(tensor)
    }

    /// The elements in row-major order.
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let dense = match self.is_contiguous() {
            true => Cow::Borrowed(self),
            false => Cow::Owned(crate::launch::duplicate(self)?),
        };
        let (span, start, mut bytes) = (dense.layout().span(), dense.storage().address(), Vec::new());
        if !span.is_empty() {
            let from = Address { offset: start.offset + span.start, ..start };
            self.device().lock().kernels.read(from, span.end - span.start, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// The elements in row-major order, cast to `T`. On a GPU this waits for the ops before it.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        // Some GPUs have no f64.
        if T::DTYPE == DType::F64 && self.class() == gradtape_kernels::Class::F32 {
            let widened = |value: f32| T::from_bytes(&f64::from(value).to_le_bytes());
            return Ok(self.to_vec::<f32>()?.into_iter().map(widened).collect());
        }
        self.device().note_exit(self);
        let bytes = unobserved(|| self.to_dtype(T::DTYPE))?.to_bytes()?;
        Ok(bytes.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }
}

fn write_nested(f: &mut fmt::Formatter<'_>, values: &[String], shape: &[i64], depth: usize) -> fmt::Result {
    let Some((&size, inner)) = shape.split_first() else { return f.write_str(&values[0]) };
    f.write_str("[")?;
    for (index, part) in values.chunks(values.len() / size as usize).enumerate() {
        match (index, inner.is_empty()) {
            (0, _) => {}
            (_, true) => f.write_str(", ")?,
            (_, false) => write!(f, ",\n{:1$}", "", depth + 1)?,
        }
        write_nested(f, part, inner, depth + 1)?;
    }
    f.write_str("]")
}

/// The dtype and shape, as in `f32[2, 3]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.layout(), f)
    }
}

/// The values of a small tensor, and the range of a large one. Floats have 4 decimals unless the format says.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = f.precision().unwrap_or(4);
        if !(1..=MOST_PRINTED).contains(&self.numel()) {
            return match self.measure().ok().filter(|_| self.numel() > 0) {
                Some(stats) => write!(
                    f,
                    "{self:?} from {:.decimals$} to {:.decimals$}, mean {:.decimals$}, {} not finite",
                    stats.min,
                    stats.max,
                    stats.mean,
                    stats.non_finite()
                ),
                None => write!(f, "{self:?}"),
            };
        }
        let texts: Result<Vec<String>> = unobserved(|| match self.dtype() {
            DType::Bool => Ok(self.to_vec::<bool>()?.iter().map(bool::to_string).collect()),
            dtype if dtype.is_float() => Ok(self.to_vec::<f64>()?.iter().map(|x| format!("{x:.decimals$}")).collect()),
            _ => Ok(self.to_vec::<i64>()?.iter().map(i64::to_string).collect()),
        });
        match texts {
            Ok(texts) => write_nested(f, &texts, self.shape(), 0),
            Err(_) => write!(f, "{self:?}"),
        }
    }
}
