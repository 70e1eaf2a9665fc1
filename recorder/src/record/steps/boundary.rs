//! What this stage tells the next.

use crate::format::{EventId, NameId, Pass, Tensor};

#[derive(Debug)]
pub enum Boundary {
    /// The run's first forward pass begins. What came before only set it up.
    TrainingBegins,
    /// A forward pass begins, in a step that has begun already.
    ForwardBegins,
    /// The first call of a model. Setting that up may have looked like a forward pass, as sharding it does.
    FirstModelCall,
    /// `model` is the first storage among the parameters that got a gradient.
    BackwardEnded {
        place: NameId,
        model: Option<EventId>,
        loss: Option<f64>,
        gradient_norm: Option<f64>,
    },
    /// The pass has read all that a replay of it would need.
    PassIsWhole {
        trains: bool,
    },
    /// A gradient is freed or zeroed, so the update that it was for has been applied or never will be.
    GradientsDropped,
    /// A loss scaler has found a bad gradient.
    UpdateSkipped,
    UpdateApplied,
    PassEnded(Box<EndedPass>),
    /// Nothing that came before is needed to replay what follows.
    StepBegins,
}

/// What an op's values mean depends on this much of its pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassState {
    pub is_scaled: bool,
    /// It has a graph, and backward has not begun.
    pub is_forward: bool,
}

/// A loss scaler's look at one optimizer's gradients.
#[derive(Debug)]
pub struct Check {
    pub first_parameter: EventId,
    /// The first bad gradient that it found, and the op that did.
    pub bad: Option<(EventId, Tensor)>,
}

#[derive(Debug, Default)]
pub struct EndedPass {
    /// All but its time and memory.
    pub record: Pass,
    pub is_scaled: bool,
    pub checks: Vec<Check>,
    /// Little or nothing is left of the gradients once their non-finite elements are taken out.
    pub has_nothing_to_learn: bool,
}
