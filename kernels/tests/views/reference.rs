//! `docs/reference/statistics.md`, one value at a time. It shares no code with the crate.

use std::collections::HashMap;
use std::sync::LazyLock;

use gradtape_kernels::{DType, Layout, Stats};
use half::{bf16, f16};

/// What PyTorch makes of each fp8 bit pattern, by dtype name.
static FP8: LazyLock<HashMap<&str, Vec<f64>>> = LazyLock::new(|| {
    let lines = include_str!("../fixtures/fp8.txt").lines().map(|line| line.split_once(' ').unwrap());
    lines.map(|(name, values)| (name, values.split(' ').map(|value| value.parse().unwrap()).collect())).collect()
});

pub fn component(dtype: DType) -> DType {
    match dtype {
        DType::C32 => DType::F16,
        DType::C64 => DType::F32,
        DType::C128 => DType::F64,
        real => real,
    }
}

pub fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::Bool => f64::from(bits != 0),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => bits as f64,
        DType::I8 => f64::from(bits as i8),
        DType::I16 => f64::from(bits as i16),
        DType::I32 => f64::from(bits as i32),
        DType::I64 => bits as i64 as f64,
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::BF16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F64 => f64::from_bits(bits),
        fp8 => FP8[fp8.name()][bits as usize],
    }
}

/// The storage element at each logical index.
pub fn elements(layout: &Layout) -> Vec<u64> {
    layout.shape.iter().zip(&layout.strides).fold(vec![layout.offset], |starts, (&size, &stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |at| start + at * stride)).collect()
    })
}

pub fn to_contiguous(storage: &[u8], layout: &Layout) -> Vec<u8> {
    let size = layout.dtype.size_bytes();
    elements(layout).iter().flat_map(|&element| &storage[element as usize * size..][..size]).copied().collect()
}

/// The bits of each component, in logical order.
pub fn bits(storage: &[u8], layout: &Layout) -> Vec<u64> {
    let little_endian = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    to_contiguous(storage, layout).chunks(component(layout.dtype).size_bytes()).map(little_endian).collect()
}

pub fn digest_term(word: u32, index: u64) -> u64 {
    let low = (index as u32).wrapping_add(1).wrapping_mul(0x9E37_79B1);
    let key = low.wrapping_add(((index >> 32) as u32).wrapping_mul(0x7FEB_352D));
    let mut x = word ^ key;
    x ^= x >> 16;
    x = x.wrapping_mul(0x85EB_CA6B);
    x ^= x >> 13;
    x = x.wrapping_mul(0xC2B2_AE35);
    x ^= x >> 16;
    u64::from(x) * u64::from(key | 0x8000_0001)
}

fn digest(dtype: DType, bits: &[u64]) -> u64 {
    let canonical = |&bits: &u64| match dtype {
        _ if !decode(dtype, bits).is_nan() => bits,
        DType::F16 => 0x7e00,
        DType::BF16 => 0x7fc0,
        DType::F32 => 0x7fc0_0000,
        DType::F64 => 0x7ff8_0000_0000_0000,
        DType::F8E4M3Fn | DType::F8E5M2 => 0x7f,
        _ => bits,
    };
    let words = |bits: u64| [bits as u32, (bits >> 32) as u32].into_iter().take(dtype.size_bytes().div_ceil(4));
    let terms = bits.iter().map(canonical).flat_map(words).zip(0..).map(|(word, index)| digest_term(word, index));
    terms.fold(0, u64::wrapping_add)
}

pub fn stats(storage: &[u8], layout: &Layout) -> Stats {
    let (dtype, bits) = (component(layout.dtype), bits(storage, layout));
    let values: Vec<f64> = bits.iter().map(|&bits| decode(dtype, bits)).collect();
    let count = |wanted: fn(f64) -> bool| values.iter().filter(|&&value| wanted(value)).count() as u64;
    let finite: Vec<f64> = values.iter().copied().filter(|value| value.is_finite()).collect();
    let peak = finite.iter().fold(0.0, |peak, value| value.abs().max(peak));
    let mean_power = |power| match peak {
        0.0 => 0.0,
        _ => finite.iter().map(|value| (value / peak).powi(power)).sum::<f64>() / finite.len() as f64,
    };
    Stats {
        nan: count(f64::is_nan),
        pos_inf: count(|value| value == f64::INFINITY),
        neg_inf: count(|value| value == f64::NEG_INFINITY),
        zeros: count(|value| value == 0.0),
        min: finite.iter().copied().reduce(f64::min).unwrap_or(0.0),
        max: finite.iter().copied().reduce(f64::max).unwrap_or(0.0),
        mean: mean_power(1) * peak,
        rms: mean_power(2).sqrt() * peak,
        digest: digest(dtype, &bits),
    }
}
