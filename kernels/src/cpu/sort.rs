//! The positions that sort each line.

use super::lines::{Bundle, share_lines};
use super::map::cast;
use super::team::Team;
use super::tensor::{Temporary, Tensor};
use crate::{Class, DType, DeviceError};

pub fn sort(team: &mut Team, descending: bool, input: Tensor, positions: Tensor) -> Result<(), DeviceError> {
    let dtype = input.class()?.max(Class::I64).dtype();
    if input.numel() == 0 {
        return Ok(());
    }
    let wide = (input.dtype != dtype).then(|| Temporary::new(dtype, input.shape)).transpose()?;
    if let Some(wide) = &wide {
        cast(team, input, wide.tensor())?;
    }
    let (input, positions) = (wide.as_ref().map_or(input, Temporary::tensor).at_least_1d(), positions.at_least_1d());

    let (length, cycles) = (input.line_length(), input.numel().saturating_mul(30));
    let flip = if descending { u64::MAX } else { 0 };
    share_lines(team, [input, positions], cycles, length.saturating_mul(size_of::<u128>()), &|bundle| {
        let Bundle { grids: [input, positions], lines, scratch, .. } = *bundle;
        // SAFETY: this thread's scratch memory has that size, and any bytes are a number.
        let entries = unsafe { std::slice::from_raw_parts_mut(scratch.cast::<u128>(), length) };
        for line in 0..lines {
            for (at, entry) in entries.iter_mut().enumerate() {
                // SAFETY: an element of the line, in its dtype.
                let key = unsafe {
                    match dtype {
                        DType::F32 => float_key((*input.at::<f32>(line, at)).into()),
                        DType::F64 => float_key(*input.at(line, at)),
                        _ => *input.at::<u64>(line, at) ^ 1 << 63,
                    }
                };
                // The position breaks ties, which makes the sort stable.
                *entry = u128::from(key ^ flip) << 64 | at as u128;
            }
            entries.sort_unstable();
            for (at, &entry) in entries.iter().enumerate() {
                // SAFETY: an element of this task's line.
                unsafe { *positions.at(line, at) = entry as i64 };
            }
        }
    })
}

fn float_key(x: f64) -> u64 {
    match x {
        _ if x.is_nan() => u64::MAX,
        ..0.0 => !x.to_bits(),
        _ => x.to_bits() | 1 << 63,
    }
}
