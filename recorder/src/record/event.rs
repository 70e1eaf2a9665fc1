//! All that a front end can say.

use super::measure::Delivery;
use super::{Call, Handle, OpNumber, Operand, Optimizing, Running};
use crate::format::{AllocatorEvent, NameId, Optimizer, Repeat, Role};

/// Something that the stages may need memory to follow.
pub(super) enum Event {
    OpBegins(Box<Call>),
    OpEnds(Running),
    /// The program has made a tensor of its own data.
    Arrival {
        place: NameId,
        view: Operand,
    },
    /// The result of a collective is about to be used. `is_last` says that no other is in flight to its storage.
    Received {
        delivery: Delivery,
        is_last: bool,
    },
    /// Another library has been given a view's memory, perhaps for one call at a place.
    HandedOut {
        place: Option<NameId>,
        view: Operand,
        route: Route,
    },
    /// The host reads a view's values.
    Read {
        place: NameId,
        view: Operand,
        route: Route,
    },
    WillShrink(Handle),
    /// A tensor has taken the place of some state.
    NewState {
        view: Operand,
        role: Role,
        label: NameId,
    },
    /// The program calls a module directly. The numbers tell live modules apart.
    ModelCalled {
        model: usize,
        root: usize,
    },
    BackwardBegins {
        place: NameId,
        roots: Vec<Operand>,
    },
    /// Backward has delivered a gradient: into `parameter`, or else to the program.
    Gradient {
        parameter: Option<Box<Operand>>,
        view: Operand,
    },
    BackwardEnds {
        retained_graph: bool,
        created_graph: bool,
    },
    UpdateChecked {
        is_skipped: bool,
        bad: Option<Operand>,
    },
    OptimizerStepped {
        optimizer: u32,
        /// One value, which is not 0 if the step has changed nothing.
        skipped: Option<Operand>,
    },
    Note(Note),
}

/// Something that takes no look at memory.
pub(super) enum Note {
    Allocated {
        storage: Handle,
        bytes: u64,
        device: Option<NameId>,
    },
    Resized {
        storage: Handle,
        bytes: u64,
    },
    Freed(Handle),
    Moved {
        storage: Handle,
        address: u64,
    },
    /// Something outside the framework owns its memory.
    Shared(Handle),
    /// A collective has begun to fill it.
    InFlight(Handle),
    Labelled {
        view: Operand,
        role: Role,
        label: NameId,
    },
    Allocator {
        step: AllocatorEvent,
        op: Option<OpNumber>,
        storage: Option<Handle>,
    },
    AllocatorBatch(Vec<(AllocatorEvent, Option<OpNumber>)>),
    Variable {
        name: String,
        tensors: u64,
        sample: Vec<Operand>,
    },
    /// The ops from here on run a region's call again.
    RunsAgain,
    Loss {
        loss: Option<f64>,
        scale: Option<f64>,
    },
    GradientNorm(f64),
    RanAgain {
        call: OpNumber,
        results: Vec<Option<Operand>>,
        repeat: Option<Repeat>,
    },
    NewOptimizer(Optimizer),
    Optimizing(Optimizing),
    /// Each storage has a row for each of these places in a data set.
    Samples {
        storages: Vec<Handle>,
        indices: Vec<u64>,
    },
    Mark(String),
}

impl Event {
    /// The views whose statistics it needs, unless it is an op.
    pub fn views(&self) -> &[Operand] {
        match self {
            Event::Arrival { view, .. }
            | Event::Received { delivery: Delivery { view, .. }, .. }
            | Event::Read { view, .. }
            | Event::NewState { view, .. }
            | Event::Gradient { view, .. } => std::slice::from_ref(view),
            Event::BackwardBegins { roots, .. } => roots,
            Event::OptimizerStepped { skipped, .. } => skipped.as_slice(),
            _ => &[],
        }
    }
}

/// A way for values to leave the framework that is no op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Another library now shares the memory.
    NumPy,
    List,
    Print,
    /// Its address was taken, probably for one call of a foreign kernel.
    Pointer,
    /// They are being written to a file.
    Save,
}

impl Route {
    pub const ALL: [Route; 5] = [Route::NumPy, Route::List, Route::Print, Route::Pointer, Route::Save];

    /// As the format has it.
    pub fn name(self) -> &'static str {
        match self {
            Route::NumPy => "numpy",
            Route::List => "tolist",
            Route::Print => "print",
            Route::Pointer => "data_ptr",
            Route::Save => "save",
        }
    }
}
