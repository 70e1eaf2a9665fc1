//! Gives a plan's values their registers, and decides what is fetched early and what is chained.

use smallvec::SmallVec;

use super::fuse::fuse;
use super::machine::{Extent, Home, Plan, Value};
use super::tensor::Tensor;
use crate::Simd;

/// The home of a value that is yet to get a register.
pub const UNASSIGNED: Home = Home::Register(usize::MAX);
/// Smaller tensors are probably in the second cache already.
const FETCHED_BYTES: usize = 256 << 10;
/// Fewer elements do not repay looking for chains.
const CHAINED_ELEMENTS: usize = 1024;

pub fn finish(level: Simd, mut plan: Plan, streams: &[Tensor]) -> Plan {
    // A value that is made in an output moves with that stream.
    for id in plan.body.iter_mut().flat_map(|step| step.operands.iter_mut().chain([&mut step.output])) {
        if let Home::Stream(number) = plan.values[*id].home {
            *id = number;
        }
    }
    assign_registers(&mut plan);
    // A single loop keeps memory busy without help.
    if plan.body.len() > 1 && streams[0].numel() >= CHAINED_ELEMENTS {
        for (id, stream) in streams.iter().enumerate().filter(|(_, stream)| stream.span_bytes >= FETCHED_BYTES) {
            let is_new = !streams[..id].iter().any(|earlier| earlier.start == stream.start);
            if is_new && matches!(plan.values[id], Value { extent: Extent::Tile, dense: true, .. }) {
                plan.fetched.push(id);
            }
        }
        fuse(level, &mut plan);
    }
    plan
}

/// Walks backwards, so a value gets its register at its last use and frees it at the step that makes it.
fn assign_registers(plan: &mut Plan) {
    let mut free: SmallVec<[Home; 16]> = SmallVec::new();
    let (mut registers, mut widest) = (0, 0);
    // A chain reads its scalars again after its first stores.
    let shares = |value: &Value| !value.invariant && value.extent == Extent::Tile;
    let mut assign = |value: &mut Value, free: &mut SmallVec<[Home; 16]>| {
        if value.home == UNASSIGNED {
            widest = widest.max(value.size_bytes);
            value.home = if shares(value) { free.pop() } else { None }.unwrap_or_else(|| {
                registers += 1;
                Home::Register(registers - 1)
            });
        }
    };
    plan.results.iter().for_each(|&id| assign(&mut plan.values[id], &mut free));
    for step in plan.body.iter().rev().chain(&plan.prologue) {
        step.operands.iter().chain([&step.output]).for_each(|&id| assign(&mut plan.values[id], &mut free));
        if let value @ Value { home: Home::Register(_), .. } = plan.values[step.output]
            && shares(&value)
        {
            free.push(value.home);
        }
    }
    plan.registers = registers;
    plan.register_bytes = (plan.tile.0 * plan.tile.1 * widest).next_multiple_of(64);
}
