//! Naming the module that an op runs in, and the parameters and buffers of the model around it.

use super::{State, address};
use gradtape_recorder::format::{Module, Name, NameId, Role};
use gradtape_recorder::record::Operand;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;

struct Known {
    /// Tells the module from a later one at the same address.
    reference: Py<PyWeakrefReference>,
    name: Option<NameId>,
    /// The generation at which its tensors were last labelled, if it has been called directly.
    adopted: Option<u64>,
}

#[derive(Default)]
pub(super) struct Modules {
    known: FxHashMap<usize, Known>,
    /// Moves on when a parameter turns up in a new storage, as after `.to()`, since the buffers will have moved too.
    generation: u64,
    /// A model is being met for the first time, so its parameters are as they always were.
    adopting: bool,
}

impl State {
    fn known_module(&mut self, module: &Bound<'_, PyAny>) -> Option<&mut Known> {
        self.modules
            .known
            .get_mut(&address(module))
            .filter(|known| known.reference.bind(module.py()).upgrade().is_some())
    }

    /// The module whose call this frame holds.
    pub fn module_of(&mut self, frame: &Bound<'_, PyAny>) -> PyResult<Option<NameId>> {
        let module = frame.getattr(intern!(frame.py(), "f_locals"))?.get_item(intern!(frame.py(), "self"))?;
        match self.known_module(&module) {
            Some(known) => Ok(known.name),
            None => self.learn_module(&module, frame, None),
        }
    }

    fn learn_module(
        &mut self,
        module: &Bound<'_, PyAny>,
        frame: &Bound<'_, PyAny>,
        adopted: Option<u64>,
    ) -> PyResult<Option<NameId>> {
        let found: Option<(String, String)> =
            self.bridge.ask(module.py(), "name_module", (module, frame))?.extract()?;
        let name = found.map(|(path, class)| self.recording.intern(Name::Module(Module { path, class })));
        let reference = PyWeakrefReference::new(module)?.unbind();
        self.modules.known.insert(address(module), Known { reference, name, adopted });
        Ok(name)
    }

    /// Tells the recording of an outermost module call, at the first op that it runs.
    pub fn notice_model_call(&mut self, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = frame.py();
        // Frames reuse addresses and must not be held, so the mark goes on the frame itself.
        let (locals, mark) = (frame.getattr(intern!(py, "f_locals"))?, intern!(py, "seen by gradtape"));
        if locals.contains(mark)? {
            return Ok(());
        }
        locals.set_item(mark, true)?;
        let model = locals.get_item(intern!(py, "self"))?;
        let generation = self.modules.generation;
        if self.known_module(&model).is_none_or(|known| known.adopted != Some(generation)) {
            let (renamed, tensors): (bool, Vec<(Bound<'_, PyAny>, bool, String)>) =
                self.bridge.ask(py, "adopt", (&model,))?.extract()?;
            let is_new = self.known_module(&model).is_none();
            if renamed {
                self.modules.known.clear();
            }
            self.modules.adopting = is_new;
            for (tensor, is_parameter, name) in tensors {
                for operand in self.operands(&tensor)? {
                    self.recording.label(
                        operand.storage,
                        if is_parameter { Role::Parameter } else { Role::Buffer },
                        &name,
                    );
                }
            }
            (self.modules.generation, self.modules.adopting) = (generation, false);
            self.learn_module(&model, frame, Some(generation))?;
        }
        self.recording.model_called(address(&model), &mut self.memory.host(py, &self.bridge));
        Ok(())
    }

    /// One that already has a name has been given new contents, as by `.to()` or by assigning to `.data`.
    pub fn name_parameter(&mut self, parameter: &Bound<'_, PyAny>, operand: Operand) -> PyResult<()> {
        let py = parameter.py();
        let name: String = self.bridge.ask(py, "name_parameter", (parameter,))?.extract()?;
        if name.is_empty() || self.modules.adopting {
            self.recording.label(operand.storage, Role::Parameter, &name);
        } else {
            self.modules.generation += 1;
            self.recording.new_state(operand, Role::Parameter, &name, &mut self.memory.host(py, &self.bridge));
        }
        Ok(())
    }
}
