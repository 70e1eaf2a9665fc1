//! Linking backward ops to forward ops, by the sequence number that autograd gives each node.

use super::{State, address};
use gradtape_recorder::format::{EventId, NameId};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::thread::ThreadId;

/// Older nodes lose their link, and their backward ops are placed at the call to backward.
const MOST_LINKS: usize = 1 << 19;
const ACCUMULATE_GRAD: u64 = u64::MAX;

/// An op and its site.
pub(super) type Link = (EventId, NameId);

/// Autograd numbers nodes for each thread on its own.
#[derive(Default)]
struct Thread {
    next_number: Option<u64>,
    /// The makers of the nodes just below `next_number`.
    links: VecDeque<Link>,
    /// The previous op, if it wrote in place. On a view, that takes more numbers after it has returned.
    wrote: Option<Link>,
}

impl Thread {
    fn link(&self, number: u64) -> Option<Link> {
        let back = usize::try_from(self.next_number?.checked_sub(number)?).ok()?;
        self.links.get(self.links.len().checked_sub(back)?).copied()
    }
}

#[derive(Default)]
pub(super) struct Autograd {
    numbers: FxHashMap<ThreadId, u32>,
    threads: Vec<Thread>,
    node_names: FxHashMap<usize, (Py<PyAny>, NameId)>,
    /// The thread that last called backward, and where. On a GPU the pass itself runs on others.
    pub caller: Option<(u32, NameId)>,
}

/// The autograd node that is running.
pub(super) struct Node<'py> {
    pub name: NameId,
    pub forward: Option<Link>,
    /// The leaf, if this node accumulates its gradient.
    pub variable: Option<Bound<'py, PyAny>>,
}

impl Autograd {
    pub fn this_thread(&mut self) -> u32 {
        *self.numbers.entry(std::thread::current().id()).or_insert_with(|| {
            self.threads.push(Thread::default());
            self.threads.len() as u32 - 1
        })
    }

    /// Whether a node has been made since this thread's previous op.
    pub fn has_new_node(&self, thread: u32, next_number: u64) -> bool {
        self.threads[thread as usize].next_number.is_some_and(|known| known < next_number)
    }

    /// Credits an op with the nodes made since the previous one. A custom function's node goes to its first op.
    pub fn credit(&mut self, thread: u32, next_number: u64, op: Link, wrote: bool) {
        let thread = &mut self.threads[thread as usize];
        let fresh = next_number.saturating_sub(thread.next_number.unwrap_or(next_number.saturating_sub(1)));
        for left in (0..fresh.min(MOST_LINKS as u64)).rev() {
            if thread.links.len() == MOST_LINKS {
                thread.links.pop_front();
            }
            thread.links.push_back(thread.wrote.filter(|_| left > 0).unwrap_or(op));
        }
        thread.next_number = thread.next_number.max(Some(next_number));
        thread.wrote = wrote.then_some(op);
    }
}

impl State {
    pub fn running_node<'py>(&mut self, py: Python<'py>, thread: u32) -> PyResult<Option<Node<'py>>> {
        let node = self.bridge.current_node.bind(py).call0()?;
        if node.is_none() {
            return Ok(None);
        }
        let kind = node.get_type();
        let name = match self.autograd.node_names.get(&address(&kind)) {
            Some(&(_, name)) => name,
            None => {
                let name = self.recording.text(kind.name()?.to_str()?);
                self.autograd.node_names.insert(address(&kind), (kind.into_any().unbind(), name));
                name
            }
        };
        let number: u64 = node.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
        let Autograd { threads, caller, .. } = &self.autograd;
        let likeliest = [thread, caller.map_or(thread, |(caller, _)| caller)].map(|thread| &threads[thread as usize]);
        let accumulates = number == ACCUMULATE_GRAD;
        let forward = if accumulates {
            None
        } else {
            likeliest.into_iter().chain(threads).find_map(|thread| thread.link(number))
        };
        let variable = if accumulates { node.getattr(intern!(py, "variable")).ok() } else { None };
        Ok(Some(Node { name, forward, variable }))
    }
}
