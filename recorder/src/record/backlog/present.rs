//! The little that is known of storages as the program goes, which is enough to guess what the ledger will ask.

use super::glimpse::{Copied, Glimpse, Measured};
use crate::format::Role;
use crate::record::keyframes::{DRAW_BYTES, SMALL_BYTES, size};
use crate::record::{Budgets, Call, Handle, Host, Operand, Produced};
use crate::semantics::same_elements;
use gradtape_kernels::Layout;
use std::ops::{Index, IndexMut, Range};

const MOST_VIEWS_REMEMBERED: usize = 8;
/// More than this in main memory is a data set, which will still be there.
const LARGEST_BATCH_BYTES: u64 = 64 << 20;
/// Optimizers keep about two values beside each parameter.
const STATE_FOR_A_PARAMETER: u64 = 3;

#[derive(Default)]
pub struct Now {
    pub bytes: u64,
    pub on_device: bool,
    pub role: Option<Role>,
    pub(super) changed_at: u64,
    /// The stretch in which an op last wrote it. `None` if its contents came from outside.
    written_in: Option<u64>,
    /// The program has just filled it with its own data.
    is_batch: bool,
    /// Both are good until it changes.
    views: Vec<Measured>,
    copy: Option<Copied>,
}

impl Now {
    fn state_bytes(&self) -> u64 {
        if matches!(self.role, Some(Role::Parameter | Role::OptimizerState)) { self.bytes } else { 0 }
    }
}

#[derive(Default)]
pub struct Present {
    storages: Vec<Now>,
    /// Counts changes to storages.
    clock: u64,
    /// Counts the places where a window may have begun.
    stretch: u64,
    has_run_backward: bool,
    /// The ledger has caught up since the latest model call or backward pass.
    has_waited: bool,
    state_bytes: u64,
}

impl Index<Handle> for Present {
    type Output = Now;

    fn index(&self, handle: Handle) -> &Now {
        &self.storages[handle.index()]
    }
}

impl IndexMut<Handle> for Present {
    fn index_mut(&mut self, handle: Handle) -> &mut Now {
        &mut self.storages[handle.index()]
    }
}

impl Present {
    pub fn add(&mut self, vacant: Option<Handle>, bytes: u64, on_device: bool) -> Handle {
        let handle = vacant.unwrap_or_else(|| {
            self.storages.push(Now::default());
            Handle(self.storages.len() as u32 - 1)
        });
        self[handle] = Now { bytes, on_device, changed_at: self.clock, ..Now::default() };
        handle
    }

    /// Sets what counts towards the size of the model.
    pub fn set(&mut self, handle: Handle, bytes: u64, role: Option<Role>) {
        self.state_bytes -= self[handle].state_bytes();
        (self[handle].bytes, self[handle].role) = (bytes, role);
        self.state_bytes += self[handle].state_bytes();
    }

    pub fn changes(&mut self, handle: Handle, by_op: bool) {
        self.clock += 1;
        let now = &mut self.storages[handle.index()];
        (now.changed_at, now.written_in) = (self.clock, by_op.then_some(self.stretch));
        (now.is_batch, now.copy) = (false, None);
        now.views.clear();
    }

    /// Its next reader measures it anew.
    pub fn forget(&mut self, handle: Handle) {
        self[handle].views.clear();
        self[handle].copy = None;
    }

    pub fn is_batch(&mut self, handle: Handle) {
        self[handle].is_batch = true;
    }

    pub fn new_stretch(&mut self) {
        (self.stretch, self.has_run_backward, self.has_waited) = (self.stretch + 1, false, false);
    }

    pub fn backward_ends(&mut self) {
        (self.has_run_backward, self.has_waited) = (true, false);
    }

    /// Whether the ledger must catch up before this op, which is about to overwrite what a keyframe may need.
    ///
    /// That is once a step, at the first update of a parameter.
    pub fn must_wait_for(&mut self, call: &Call) -> bool {
        if call.grows_graph && self.has_run_backward {
            self.new_stretch();
        }
        let mut written = call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access.writes());
        let loses_values = written.any(|(_, &handle)| {
            let now = &self[handle];
            now.written_in != Some(self.stretch) && (now.state_bytes() > 0 || now.bytes > SMALL_BYTES)
        });
        loses_values && !std::mem::replace(&mut self.has_waited, true)
    }

    fn measure(&mut self, handle: Handle, layout: &Layout, glimpse: &mut Glimpse, host: &mut dyn Host) {
        let now = &mut self[handle];
        let known = now.views.iter().find(|(known, _)| same_elements(known, layout)).cloned();
        let view = known.unwrap_or_else(|| {
            let view = (layout.clone(), host.measure_later(handle, layout));
            // Other libraries write to main memory unseen.
            if now.on_device {
                now.views.truncate(MOST_VIEWS_REMEMBERED - 1);
                now.views.push(view.clone());
            }
            view
        });
        glimpse.views.push((handle, view));
    }

    fn copy(&mut self, handle: Handle, span: Range<u64>, glimpse: &mut Glimpse, host: &mut dyn Host) {
        let now = &mut self[handle];
        let span = if now.bytes <= SMALL_BYTES { 0..now.bytes } else { span };
        let known = now.copy.clone().filter(|(known, _)| known.start <= span.start && span.end <= known.end);
        let copy = known.unwrap_or_else(|| (span.clone(), host.copy_later(handle, span)));
        now.copy = (now.on_device && now.bytes <= SMALL_BYTES).then(|| copy.clone());
        glimpse.copies.push((handle, copy));
    }

    /// A glimpse of no memory at all.
    pub fn moment(&self) -> Glimpse {
        Glimpse { moment: self.clock, ..Glimpse::default() }
    }

    pub fn look_at(&mut self, operands: &[Operand], host: &mut dyn Host) -> Glimpse {
        let mut glimpse = self.moment();
        for Operand { storage, layout, .. } in operands {
            if self[*storage].on_device || size(&layout.span()) <= LARGEST_BATCH_BYTES {
                self.measure(*storage, layout, &mut glimpse, host);
            }
        }
        glimpse.sorted()
    }

    /// Most inputs were measured as outputs, and cost nothing here.
    pub fn look_at_inputs(&mut self, call: &Call, budgets: &Budgets, host: &mut dyn Host) -> Glimpse {
        let mut glimpse = self.moment();
        for (input, &handle) in call.op.inputs.iter().zip(&call.inputs) {
            let (now, layout, access) = (&self[handle], &input.tensor.layout, input.access);
            let (span, is_unknown) = (layout.span(), now.written_in.is_none() && now.views.is_empty());
            if !now.on_device && size(&span) > LARGEST_BATCH_BYTES {
                continue;
            }
            let is_worth_copying = match now.state_bytes() {
                0 => !now.on_device || now.is_batch || size(&span) <= SMALL_BYTES,
                _ => access.writes() && self.state_bytes <= budgets.undo * STATE_FOR_A_PARAMETER,
            };
            if is_worth_copying && now.written_in != Some(self.stretch) && (access.reads() || access.writes()) {
                self.copy(handle, span, &mut glimpse, host);
            }
            if access.reads() || is_unknown {
                self.measure(handle, layout, &mut glimpse, host);
            }
        }
        glimpse.sorted()
    }

    /// Notes which storages an op has filled.
    pub fn has_run(&mut self, call: &Call) {
        for &(handle, produced) in &call.outputs {
            if Self::is_filled(call, handle, produced) {
                self.changes(handle, true);
            }
        }
    }

    fn is_filled(call: &Call, handle: Handle, produced: Produced) -> bool {
        produced == Produced::Written || (produced != Produced::View && !call.inputs.contains(&handle))
    }

    pub fn look_at_outputs(&mut self, call: &Call, host: &mut dyn Host) -> Glimpse {
        let mut glimpse = self.moment();
        for (output, &(handle, produced)) in call.op.outputs.iter().zip(&call.outputs) {
            let layout = &output.tensor.layout;
            if call.gives_a_draw() && size(&layout.span()) <= DRAW_BYTES {
                self.copy(handle, layout.span(), &mut glimpse, host);
            }
            if matches!(produced, Produced::Result | Produced::Written) && Self::is_filled(call, handle, produced) {
                // An earlier output may be these elements in another order, with another digest.
                self[handle].views.clear();
                self.measure(handle, layout, &mut glimpse, host);
            }
        }
        glimpse.sorted()
    }
}
