//! What happens between ops: model calls, backward passes, updates, and values leaving.

use crate::context::Context;
use crate::{Device, Tensor};
use gradtape_recorder::format::{NameId, OpDef, Role};
use gradtape_recorder::record::{Optimizing, Route};
use std::panic::Location;

impl Device {
    pub(crate) fn note_label(&self, tensor: &Tensor, role: Role, name: &str) {
        self.record(|locked| {
            let operand = locked.operand(tensor);
            locked.with_host(|recording, host| recording.new_state(operand, role, name, host));
        });
    }

    /// Both are numbers that tell live modules apart.
    pub(crate) fn note_model_call(&self, model: usize, root: usize) {
        self.record(|locked| locked.with_host(|recording, host| recording.model_called(model, root, host)));
    }

    /// Returns the site of the call.
    #[track_caller]
    pub(crate) fn note_backward(&self, roots: &[Tensor], context: &Context) -> Option<NameId> {
        let line = Location::caller();
        self.record(|locked| {
            let place = locked.site_of("gradtape.backward", context, line);
            let roots = roots.iter().filter(|root| root.device().is(self)).map(|root| locked.operand(root)).collect();
            locked.with_host(|recording, host| recording.backward_begins(place, roots, host));
            place
        })
    }

    pub(crate) fn note_gradient(&self, leaf: &Tensor, gradient: &Tensor) {
        self.record(|locked| {
            let (leaf, gradient) = (locked.operand(leaf), locked.operand(gradient));
            locked.with_host(|recording, host| recording.gradient(Some(leaf), gradient, host));
        });
    }

    /// `returned` are the gradients that went to the program, and not into leaves.
    pub(crate) fn note_backward_end(&self, returned: &[Tensor], retained_graph: bool, created_graph: bool) {
        self.record(|locked| {
            for gradient in returned.iter().filter(|gradient| gradient.device().is(self)) {
                let gradient = locked.operand(gradient);
                locked.with_host(|recording, host| recording.gradient(None, gradient, host));
            }
            locked.with_host(|recording, host| recording.backward_ends(retained_graph, created_graph, host));
        });
    }

    pub(crate) fn note_optimizer(&self, name: &str) -> Option<u32> {
        self.record(|locked| locked.recording().new_optimizer(name, 0))
    }

    /// The program is making an optimizer of these. Returns the number that the recording knows it by.
    #[track_caller]
    pub(crate) fn note_holder(&self, parameters: &[Tensor]) -> Option<u32> {
        let (context, line) = (Context::current(), Location::caller());
        let own = Vec::from_iter(parameters.iter().filter(|it| it.device().is(self) && it.requires_grad()));
        self.record(|locked| {
            let site = locked.site_of("gradtape.optimizer", &context, line);
            let holder = locked.recording().optimizer_made(Some(site));
            let held = own.into_iter().map(|parameter| (locked.operand(parameter), None)).collect();
            locked.recording().optimizing(Optimizing::Holds(holder, held));
            holder
        })
    }

    #[track_caller]
    pub(crate) fn note_update(&self, optimizer: u32, holder: Option<u32>, learning_rate: f64) {
        let (context, line) = (Context::current(), Location::caller());
        self.record(|locked| {
            let (site, learning_rate) = (locked.site_of("gradtape.optimizer", &context, line), Some(learning_rate));
            let stepped = holder.map(|holder| Optimizing::Stepped { holder, site, learning_rate });
            stepped.into_iter().for_each(|stepped| locked.recording().optimizing(stepped));
            locked.with_host(|recording, host| recording.optimizer_stepped(optimizer, None, host));
        });
    }

    /// The program has made a tensor of its own data.
    #[track_caller]
    pub(crate) fn note_arrival(&self, tensor: &Tensor) {
        let (context, line) = (Context::current(), Location::caller());
        if context.lowering {
            return;
        }
        self.record(|locked| {
            let (place, operand) = (locked.site_of(OpDef::ARRIVAL, &context, line), locked.operand(tensor));
            let arrival = locked.with_host(|recording, host| recording.arrival(place, operand, host));
            locked.allocated_for(arrival);
        });
    }

    /// The program is reading a tensor's values.
    #[track_caller]
    pub(crate) fn note_exit(&self, tensor: &Tensor) {
        let (context, line) = (Context::current(), Location::caller());
        if context.lowering {
            return;
        }
        self.record(|locked| {
            let operand = locked.operand(tensor);
            if locked.with_host(|recording, host| recording.hand_out(&operand, Route::List, None, host)) {
                let place = locked.site_of(OpDef::EXIT, &context, line);
                locked.with_host(|recording, host| recording.exit(place, operand, Route::List, host));
            }
        });
    }
}
