//! What one call of a collective does on this rank, and in which group.

use super::address;
use super::context::Context;
use super::schema::{Invocation, access_named};
use gradtape_recorder::format::{Access, Collective, Group, Name, NameId};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// By the address of a `gradtape._torch._collectives.Group`, since a list of thousands of ranks is slow to read.
#[derive(Default)]
pub(super) struct Groups(FxHashMap<usize, (Py<PyAny>, NameId)>);

impl Groups {
    /// Numbers a call within its group. Also gives how it uses each parameter, which can depend on who is the root.
    pub fn begin<'py>(
        &mut self,
        call: Invocation<'_, 'py>,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<(Collective, Vec<Access>)> {
        let (group, access): (Bound<'_, PyAny>, Vec<String>) =
            cx.ask("describe_collective", (call.op, call.args, call.kwargs))?.extract()?;
        let id = match self.0.get(&address(&group)) {
            Some(&(_, id)) => id,
            None => {
                let (name, ranks) = group.extract()?;
                let id = cx.recording.intern(Name::Group(Group { name, ranks }));
                self.0.insert(address(&group), (group.unbind(), id));
                id
            }
        };
        Ok((cx.recording.next_collective(id), access.iter().map(|access| access_named(access)).collect()))
    }
}
