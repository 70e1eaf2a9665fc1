//! Runs a tensor's blocks, on one thread or many, and adds their summaries in a fixed order.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Stats;
use super::block::Pass;
use super::plan::Plan;
use super::summary::Summary;
use crate::dtype::power_of_two;
use crate::float_mode::with_ieee_mode;
use crate::{DType, Layout, Simd, Workers};

/// A chunk is the run of blocks that a thread takes at a time.
const MIN_CHUNK_BLOCKS: u64 = 2;
const MAX_CHUNKS: u64 = 256;
const MAX_SERIAL_VALUES: u64 = 16_384;

/// Measures a checked layout, whose span is `bytes`.
pub fn measure(bytes: &[u8], layout: &Layout, simd: Simd, workers: &dyn Workers) -> Stats {
    if bytes.is_empty() {
        return Stats::default();
    }
    let plan = Plan::new(layout);
    let dtype = layout.dtype.component();
    with_ieee_mode(|| {
        let mut pass = Pass { bytes, plan: &plan, dtype, simd, scale: 1.0 };
        let mut summary = summarize(&pass, workers);
        if let Some(scale) = rescue_scale(dtype, &summary) {
            pass.scale = scale;
            summary = summarize(&pass, workers);
        }
        summary.finish(plan.values(), pass.scale)
    })
}

/// The scale for a second pass, if squares may have overflowed or vanished. Only those of an `f64` can.
#[inline]
fn rescue_scale(dtype: DType, summary: &Summary) -> Option<f64> {
    if dtype != DType::F64 {
        return None;
    }
    match summary.peak() {
        peak if peak > power_of_two(400) => Some(power_of_two(-600)),
        peak if peak > 0.0 && peak < power_of_two(-400) => Some(power_of_two(600)),
        _ => None,
    }
}

#[inline(always)]
fn summarize(pass: &Pass, workers: &dyn Workers) -> Summary {
    match pass.plan.only_block() {
        Some(block) => pass.summarize(&block, &mut false),
        None => summarize_chunks(pass, workers),
    }
}

fn summarize_chunks(pass: &Pass, workers: &dyn Workers) -> Summary {
    let value_bytes = pass.dtype.size_bytes();
    let (blocks, block) = pass.plan.blocks(value_bytes);
    let chunk_blocks = blocks.div_ceil(MAX_CHUNKS).max(MIN_CHUNK_BLOCKS);
    let chunks = blocks.div_ceil(chunk_blocks) as usize;
    let summarize_chunk = |chunk: usize, careful: &mut bool| {
        let first = chunk as u64 * chunk_blocks;
        (first..blocks.min(first + chunk_blocks))
            .fold(Summary::EMPTY, |total, number| total.merge(pass.summarize(&block(number), careful)))
    };

    // Narrow values cost as much as a word each.
    let work_bytes = pass.plan.values().saturating_mul(value_bytes.max(4) as u64);
    let mut finished: Vec<OnceLock<Summary>> = Vec::new();
    if pass.plan.values() > MAX_SERIAL_VALUES && work_bytes >= workers.worthwhile_bytes() as u64 {
        finished.resize_with(chunks, OnceLock::new);
        let next = AtomicUsize::new(0);
        workers.run(&|| {
            with_ieee_mode(|| {
                let mut careful = false;
                loop {
                    let chunk = next.fetch_add(1, Ordering::Relaxed);
                    let Some(slot) = finished.get(chunk) else { break };
                    slot.get_or_init(|| summarize_chunk(chunk, &mut careful));
                }
            })
        });
    }

    let mut careful = false;
    (0..chunks).fold(Summary::EMPTY, |total, chunk| {
        let from_workers = finished.get(chunk).and_then(OnceLock::get).copied();
        total.merge(from_workers.unwrap_or_else(|| summarize_chunk(chunk, &mut careful)))
    })
}
