//! Keeping what random ops drew, since only the framework that recorded them can draw the same from a generator's state.
//!
//! A small draw is copied at once. A large one costs nothing until its window is kept, and is then drawn again.

use super::size;
use super::store::{Need, Source};
use crate::format::{EventId, Op};
use crate::record::{Call, Host, Ledger};
use gradtape_ops::Special;

/// Draws up to this size are copied. Among them are the indices that tell which rows a batch had.
pub const DRAW_BYTES: u64 = 256 << 10;

pub(super) struct Draw {
    need: Need,
    op: Op,
    output: usize,
    generator: Vec<u8>,
}

impl Call {
    /// Attention and RNNs count as random too, but give several tensors, of which none is a draw.
    pub(in crate::record) fn gives_a_draw(&self) -> bool {
        !self.generator.is_empty() && self.op.outputs.len() == 1
    }
}

impl Ledger {
    pub(super) fn capture_draw(&mut self, call: &Call, id: EventId, host: &mut dyn Host) {
        if call.generator.is_empty() || self.window.broken {
            return;
        }
        // Dropout is given its mask before it runs.
        let is_dropout = self.facts(call.op.site).flow.is(Special::Dropout);
        let (output, before) = if is_dropout { (1, id) } else { (0, EventId(id.0 + 1)) };
        let Some(drawn) = call.op.outputs.get(output).filter(|_| is_dropout || call.gives_a_draw()) else { return };
        let (handle, layout) = (call.outputs[output].0, &drawn.tensor.layout);
        let reads_values = !is_dropout && call.op.inputs.iter().any(|input| input.access.reads());
        let is_small = !is_dropout && size(&layout.span()) <= DRAW_BYTES;
        if is_small && !reads_values {
            return self.capture(handle, layout.span(), before, host);
        }
        let need = Need { before, storage: Some(drawn.tensor.storage), range: layout.span() };
        let drawn_bytes = self.window.drawn_bytes + size(&need.range).max(1 << 14);
        // The engine draws its own numbers again.
        if self.runs_on || drawn_bytes > self.window.budgets.draws {
            return;
        }
        self.window.drawn_bytes = drawn_bytes;
        if reads_values || !layout.is_dense() {
            return self.capture_if_at_hand(handle, need, host);
        }
        self.window.draws.push(Draw { need, op: call.op.clone(), output, generator: call.generator.clone() });
        if self.window.is_kept() {
            self.write_draws(host);
        }
    }

    pub(super) fn write_draws(&mut self, host: &mut dyn Host) {
        for Draw { need, op, output, generator } in std::mem::take(&mut self.window.draws) {
            let began = std::time::Instant::now();
            if let Some(bytes) = host.redraw(&op, &self.names, output, &generator)
                && bytes.len() as u64 == size(&need.range)
            {
                let mut cost = self.store.write(&need, Source::Bytes(&bytes), &mut self.writer, host);
                cost.time = began.elapsed();
                self.charge(cost);
            }
        }
    }
}
