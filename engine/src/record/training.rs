//! What happens between ops: model calls, backward passes, updates, and values leaving.

use super::Turn;
use crate::context::{Context, Line};
use crate::{Device, Tensor};
use gradtape_recorder::format::{NameId, OpDef, Role};
use gradtape_recorder::record::Route;
use std::panic::Location;

impl Turn<'_> {
    /// The site of something that the program does which is no op.
    fn site_of(&mut self, name: &str, context: &Context, line: Line) -> NameId {
        self.recorder.new_site(OpDef { name: name.to_owned(), ..OpDef::default() }, context, line)
    }
}

impl Device {
    pub(crate) fn note_label(&self, tensor: &Tensor, role: Role, name: &str) {
        self.turn(|turn| {
            let operand = turn.operand(tensor);
            turn.with_host(|recording, host| recording.new_state(operand, role, name, host));
        });
    }

    /// `model` is any number that tells live modules apart.
    pub(crate) fn note_model_call(&self, model: usize) {
        self.turn(|turn| turn.with_host(|recording, host| recording.model_called(model, host)));
    }

    /// Returns the site of the call.
    #[track_caller]
    pub(crate) fn note_backward(&self, roots: &[Tensor], context: &Context) -> Option<NameId> {
        let line = Location::caller();
        self.turn(|turn| {
            let place = turn.site_of("gradtape.backward", context, line);
            let roots = roots.iter().filter(|root| root.device().is(self)).map(|root| turn.operand(root)).collect();
            turn.with_host(|recording, host| recording.backward_begins(place, roots, host));
            place
        })
    }

    pub(crate) fn note_gradient(&self, leaf: &Tensor, gradient: &Tensor) {
        self.turn(|turn| {
            let (leaf, gradient) = (turn.operand(leaf).storage, turn.operand(gradient));
            turn.with_host(|recording, host| {
                if recording.role(leaf).is_none() {
                    recording.label(leaf, Role::Parameter, "");
                }
                recording.gradient(Some(leaf), gradient, host);
            });
        });
    }

    /// `returned` are the gradients that went to the program, and not into leaves.
    pub(crate) fn note_backward_end(&self, returned: &[Tensor], retained_graph: bool, created_graph: bool) {
        self.turn(|turn| {
            for gradient in returned.iter().filter(|gradient| gradient.device().is(self)) {
                let gradient = turn.operand(gradient);
                turn.with_host(|recording, host| recording.gradient(None, gradient, host));
            }
            turn.with_host(|recording, host| recording.backward_ends(retained_graph, created_graph, host));
        });
    }

    pub(crate) fn note_optimizer(&self, name: &str) -> Option<u32> {
        self.turn(|turn| turn.recorder.recording.new_optimizer(name, 0))
    }

    pub(crate) fn note_update(&self, optimizer: u32) {
        self.turn(|turn| turn.with_host(|recording, host| recording.optimizer_stepped(optimizer, host)));
    }

    /// The program has made a tensor of its own data.
    #[track_caller]
    pub(crate) fn note_arrival(&self, tensor: &Tensor) {
        let (context, line) = (Context::current(), Location::caller());
        if context.lowering {
            return;
        }
        self.turn(|turn| {
            let (place, operand) = (turn.site_of(OpDef::ARRIVAL, &context, line), turn.operand(tensor));
            let arrival = turn.with_host(|recording, host| recording.arrival(place, operand, host));
            turn.recorder.write_steps(Some(arrival));
        });
    }

    /// The program is reading a tensor's values.
    #[track_caller]
    pub(crate) fn note_exit(&self, tensor: &Tensor) {
        let (context, line) = (Context::current(), Location::caller());
        if context.lowering {
            return;
        }
        self.turn(|turn| {
            let operand = turn.operand(tensor);
            if turn.with_host(|recording, host| recording.hand_out(&operand, Route::List, host)) {
                let place = turn.site_of(OpDef::EXIT, &context, line);
                turn.with_host(|recording, host| recording.exit(place, operand, Route::List, host));
            }
        });
    }
}
