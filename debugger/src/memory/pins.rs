//! Which tensor keeps a graph alive, and with it all that the graph saved.

use super::history::History;
use gradtape_recorder::format::{EventId, NameId};
use rustc_hash::{FxHashMap, FxHashSet};

/// The tensor at the end of a graph, by the op that last wrote it.
#[derive(Clone, Copy)]
pub(super) struct Root {
    pub storage: EventId,
    pub op: EventId,
    pub site: NameId,
    /// The program keeps it: it is one of many, or was carried from one pass into the next. Any other may only be
    /// the latest value of the pass that is under way.
    is_kept: bool,
}

/// For each live storage that a graph holds, the root of that graph.
///
/// It goes backwards through the window, so each storage meets its last reader first.
pub(super) fn roots(history: &History, is_piling: impl Fn(NameId) -> bool) -> FxHashMap<EventId, Root> {
    let steps = &history.rank.steps;
    let alive: FxHashSet<_> = history.alive().map(|life| life.id).collect();
    let mut released = FxHashSet::default();
    // With whether a later pass read it.
    let mut roots: FxHashMap<EventId, (Root, bool)> = FxHashMap::default();
    for call in history.calls.iter().rev() {
        let Some(pass) = steps.pass_of(call.id).map(|numbered| &numbered.pass) else { continue };
        released.extend(call.forward.filter(|_| !pass.retained_graph));
        if released.remove(&call.id) {
            continue;
        }
        let own = |storage, is_kept| Root { storage, op: call.id, site: call.site, is_kept };
        let onward = call.outputs.iter().find_map(|output| match *roots.get(output)? {
            (root, true) if !root.is_kept => Some(own(*output, true)),
            (root, _) => Some(root),
        });
        let last = || {
            call.outputs
                .iter()
                .find(|output| alive.contains(output))
                .map(|&it| own(it, call.id < history.last_pass && is_piling(call.site)))
        };
        let Some(root) = onward.or_else(last) else { continue };
        for &output in &call.outputs {
            roots.insert(output, (root, false));
        }
        for &(input, writer) in &call.inputs {
            let is_carried = writer.is_some_and(|writer| writer < pass.first_event);
            let known = roots.entry(input).or_insert((root, is_carried));
            if root.is_kept && !known.0.is_kept {
                known.0 = root;
            }
            known.1 |= is_carried;
        }
    }
    roots.into_iter().filter(|(storage, _)| alive.contains(storage)).map(|(id, (root, _))| (id, root)).collect()
}
