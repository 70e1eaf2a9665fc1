//! Naming the module that an op runs in, and the parameters and buffers of the model around it.

use super::address;
use super::context::Context;
use super::places::Stack;
use super::tensors::Tensors;
use crate::naming::{Line, intern_frame};
use gradtape_recorder::format::{Module, Name, NameId};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;

/// Frames of module calls lie at few addresses, unless the program keeps tracebacks.
const MOST_FRAMES: usize = 1 << 12;

struct Known {
    /// Tells the module from a later one at the same address.
    reference: Py<PyWeakrefReference>,
    name: Option<NameId>,
    /// If it has been called directly, how often parameters had moved when its tensors were last labelled.
    adopted: Option<u64>,
}

#[derive(Default)]
pub(super) struct Modules {
    known: FxHashMap<usize, Known>,
    /// By the address of a call's frame, for as long as that has the mark.
    calls: FxHashMap<usize, Option<NameId>>,
    /// The frames that made Keras's layers, by the layers' names.
    made_at: FxHashMap<NameId, Vec<NameId>>,
}

/// Reading a frame's variables is slow. Frames reuse addresses and must not be held, so one that has been read gets a
/// mark of its own: a flag that only tells a debugger to pass over the lines of PyTorch's `_call_impl`.
fn is_marked(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!frame.getattr(intern!(frame.py(), "f_trace_lines"))?.is_truthy()?)
}

fn module_in<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    frame.getattr(intern!(frame.py(), "f_locals"))?.get_item(intern!(frame.py(), "self"))
}

impl Modules {
    fn known(&self, module: &Bound<'_, PyAny>) -> Option<&Known> {
        self.known.get(&address(module)).filter(|known| known.reference.bind(module.py()).upgrade().is_some())
    }

    /// The module whose call this frame holds.
    pub fn name_of<'py>(&mut self, frame: &Bound<'py, PyAny>, cx: &mut Context<'_, 'py>) -> PyResult<Option<NameId>> {
        if let Some(&name) = self.calls.get(&address(frame))
            && is_marked(frame)?
        {
            return Ok(name);
        }
        let module = module_in(frame)?;
        let name = match self.known(&module) {
            Some(known) => known.name,
            None => self.learn(&module, frame, None, cx)?,
        };
        if self.calls.len() == MOST_FRAMES {
            self.calls.clear();
        }
        frame.setattr(intern!(cx.py, "f_trace_lines"), false)?;
        self.calls.insert(address(frame), name);
        Ok(name)
    }

    fn learn<'py>(
        &mut self,
        module: &Bound<'py, PyAny>,
        frame: &Bound<'py, PyAny>,
        adopted: Option<u64>,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Option<NameId>> {
        let found: Option<(String, String, Vec<Line>)> = cx.ask("name_module", (module, frame))?.extract()?;
        let name = found.map(|(path, class, made_at)| {
            let name = cx.recording.intern(Name::Module(Module { path, class }));
            if !made_at.is_empty() {
                self.made_at.insert(name, made_at.into_iter().map(|line| intern_frame(line, cx.recording).0).collect());
            }
            name
        });
        self.known
            .insert(address(module), Known { reference: PyWeakrefReference::new(module)?.unbind(), name, adopted });
        Ok(name)
    }

    /// An op of one of Keras's own layers is at the line that made the layer, since no line of the user's calls it.
    pub fn placed(&self, stack: &Stack, module: Option<NameId>, cx: &mut Context) -> Option<NameId> {
        let (inside, made_at) = (stack.inside_layer?, self.made_at.get(&module?)?);
        let Name::Stack(frames) = cx.recording.names().get(stack.id)? else { return None };
        let frames = [frames.get(..inside)?, made_at].concat();
        Some(cx.recording.intern(Name::Stack(frames)))
    }

    /// Tells the recording of an outermost module call, at the first op that it runs.
    pub fn notice_model_call<'py>(
        &mut self,
        frame: &Bound<'py, PyAny>,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        if is_marked(frame)? {
            return Ok(());
        }
        let (model, moves) = (module_in(frame)?, Some(tensors.moves()));
        if self.known(&model).is_none_or(|known| known.adopted != moves) {
            let (renamed, state): (bool, _) = cx.ask("adopt", (&model,))?.extract()?;
            let is_new = self.known(&model).is_none();
            if renamed {
                self.known.clear();
                self.calls.clear();
            }
            tensors.adopt(state, is_new, cx)?;
            self.learn(&model, frame, moves, cx)?;
        }
        cx.with_host(|recording, host| recording.model_called(address(&model), address(&model), host));
        self.name_of(frame, cx).map(drop)
    }
}
