//! Which dtype an op computes in, by PyTorch's rules.

use crate::dispatch::Value;
use crate::error::ensure;
use crate::{DType, Result, bf16, f16};

fn kind(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The narrowest dtype that holds both.
pub fn promote(a: DType, b: DType) -> DType {
    match (a, b) {
        (DType::U8, DType::I8) | (DType::I8, DType::U8) => DType::I16,
        (DType::F16, DType::BF16) | (DType::BF16, DType::F16) => DType::F32,
        _ => std::cmp::max_by_key(a, b, |&dtype| (kind(dtype), dtype.size_bytes())),
    }
}

/// Tensors with dimensions decide. Scalar tensors, and after them numbers, count only if they are of a higher kind.
pub fn common<'a>(values: impl Iterator<Item = &'a Value>) -> DType {
    let mut by_weight: [Option<DType>; 3] = [None; 3];
    for value in values {
        let (weight, dtype) = match value {
            Value::Tensor(tensor) => (usize::from(tensor.rank() == 0), tensor.dtype()),
            Value::Bool(_) => (2, DType::Bool),
            Value::Int(_) => (2, DType::I64),
            Value::Float(_) => (2, DType::F32),
            _ => continue,
        };
        by_weight[weight] = Some(by_weight[weight].map_or(dtype, |other| promote(other, dtype)));
    }
    let outweigh = |heavy, light| if kind(light) > kind(heavy) { light } else { heavy };
    by_weight.into_iter().flatten().reduce(outweigh).unwrap_or(DType::F32)
}

/// What sums of a dtype are kept in.
pub fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F64 => DType::F64,
        _ if dtype.is_float() => DType::F32,
        _ => DType::I64,
    }
}

/// A number as a tensor of this dtype would hold it.
pub fn rounded(value: &Value, dtype: DType) -> Value {
    match (value.as_number(), dtype) {
        (Some(number), DType::F16) => f16::from_f32(number as f32).to_f64().into(),
        (Some(number), DType::BF16) => bf16::from_f32(number as f32).to_f64().into(),
        _ => value.clone(),
    }
}

/// Refuses a finite number that would become an infinity or wrap around.
pub fn check_fits(value: &Value, dtype: DType) -> Result<()> {
    let (Some(number), false) = (value.as_number(), dtype == DType::Bool) else { return Ok(()) };
    let fits = match dtype.is_float() {
        true => !number.is_finite() || number.abs() <= dtype.largest(),
        false => (-dtype.largest() - 1.0..=dtype.largest()).contains(&number),
    };
    ensure!(fits, "{number} cannot be converted to {dtype} without overflow");
    Ok(())
}
