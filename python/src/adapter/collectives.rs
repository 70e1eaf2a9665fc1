//! What one call of a collective does on this rank, and in which group.

use super::schema::access_named;
use super::{State, address};
use gradtape_recorder::format::{Access, Group, Name, NameId};
use gradtape_recorder::record::Call;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;

/// By the address of a `gradtape._collectives.Group`, since a list of thousands of ranks is slow to read.
pub(super) type Groups = FxHashMap<usize, (Py<PyAny>, NameId)>;

impl State {
    /// Numbers the call within its group. Returns how it uses each parameter, which can depend on who is the root.
    pub fn begin_collective(
        &mut self,
        call: &mut Call,
        op: &Bound<'_, PyAny>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Vec<Access>> {
        let (group, access): (Bound<'_, PyAny>, Vec<String>) =
            self.bridge.ask(op.py(), "describe_collective", (op, args, kwargs))?.extract()?;
        let id = match self.groups.get(&address(&group)) {
            Some(&(_, id)) => id,
            None => {
                let (name, ranks) = group.extract()?;
                let id = self.recording.intern(Name::Group(Group { name, ranks }));
                self.groups.insert(address(&group), (group.unbind(), id));
                id
            }
        };
        call.op.collective = Some(self.recording.next_collective(id));
        Ok(access.iter().map(|access| access_named(access)).collect())
    }
}
