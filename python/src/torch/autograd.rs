//! Linking backward ops to forward ops, by the sequence number that autograd gives each node.

use super::address;
use super::context::Context;
use super::deep_graphs::bound_recursion;
use gradtape_recorder::format::{NameId, Names, OpDef, Phase};
use gradtape_recorder::record::OpNumber;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::thread::ThreadId;

/// Older nodes lose their link, and their backward ops are placed at the call to backward.
const MOST_LINKS: usize = 1 << 19;
/// `DataParallel` starts new threads for every call, so the longest idle are forgotten.
const MOST_THREADS: usize = 256;
const ACCUMULATE_GRAD: u64 = u64::MAX;

/// An op and its site.
pub(super) type Link = (OpNumber, NameId);

/// Autograd numbers nodes for each thread on its own.
#[derive(Default)]
struct Thread {
    number: u32,
    next_number: Option<u64>,
    /// The makers of the nodes just below `next_number`.
    links: VecDeque<Link>,
    /// The previous op, if it wrote in place. On a view, that takes more numbers after it has returned.
    wrote: Option<Link>,
    /// Its calls of backward that are under way.
    backward_calls: u32,
    /// It is one of autograd's own, which runs the backward passes on a GPU.
    is_worker: bool,
}

impl Thread {
    fn link(&self, number: u64) -> Option<Link> {
        let back = usize::try_from(self.next_number?.checked_sub(number)?).ok()?;
        self.links.get(self.links.len().checked_sub(back)?).copied()
    }
}

#[derive(Default)]
pub(super) struct Autograd {
    threads: FxHashMap<ThreadId, Thread>,
    threads_seen: u32,
    /// By their classes. Holding that of a custom function would hold all that it closes over.
    node_names: FxHashMap<usize, (Py<PyWeakrefReference>, NameId)>,
    /// The thread that last called backward from outside any pass, and where.
    caller: Option<(u32, NameId)>,
}

/// The autograd node that is running.
pub(super) struct Node<'py> {
    pub name: NameId,
    /// `None` if it accumulates a leaf's gradient.
    pub number: Option<u64>,
    pub forward: Option<Link>,
    /// The leaf, if this node accumulates its gradient.
    pub variable: Option<Bound<'py, PyAny>>,
}

impl Autograd {
    fn thread(&mut self) -> &mut Thread {
        thread_local! {
            static ID: ThreadId = std::thread::current().id();
        }
        let id = ID.with(|id| *id);
        if self.threads.len() > MOST_THREADS {
            let others = self.threads.iter().filter(|(other, _)| **other != id);
            let idlest = others.min_by_key(|(_, thread)| thread.links.back()).map(|(&other, _)| other);
            self.threads.retain(|&other, _| Some(other) != idlest);
        }
        self.threads.entry(id).or_insert_with(|| {
            self.threads_seen = self.threads_seen.wrapping_add(1);
            Thread { number: self.threads_seen.wrapping_sub(1), ..Thread::default() }
        })
    }

    pub fn this_thread(&mut self) -> u32 {
        self.thread().number
    }

    pub fn knows_this_thread(&self) -> bool {
        self.threads.get(&std::thread::current().id()).is_some_and(|thread| thread.next_number.is_some())
    }

    /// Whether a node has been made since this thread's previous op.
    pub fn has_new_node(&mut self, next_number: u64) -> bool {
        self.thread().next_number.is_some_and(|known| known < next_number)
    }

    /// Credits an op with the nodes made since the previous one. A custom function's node goes to its first op.
    pub fn credit(&mut self, next_number: u64, op: Link, wrote: bool) {
        let thread = self.thread();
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

    pub fn backward_begins(&mut self, site: NameId) {
        let thread = self.thread();
        thread.backward_calls += 1;
        if thread.backward_calls == 1 && !thread.is_worker {
            self.caller = Some((thread.number, site));
        }
    }

    pub fn backward_ends(&mut self) {
        let thread = self.thread();
        thread.backward_calls = thread.backward_calls.saturating_sub(1);
        // What it made for a checkpoint is used up, and has the numbers of other threads' nodes.
        if thread.is_worker && thread.backward_calls == 0 {
            thread.links.clear();
        }
    }

    /// Such a thread runs nothing but backward, also between nodes, as in DDP's last callback.
    pub fn is_on_a_worker(&mut self) -> bool {
        self.thread().is_worker
    }

    pub fn backward_site(&self) -> Option<NameId> {
        self.caller.map(|(_, site)| site)
    }

    fn name_of(&mut self, class: &Bound<'_, PyType>, cx: &mut Context) -> PyResult<NameId> {
        match self.node_names.get(&address(class)) {
            Some((reference, name)) if reference.bind(cx.py).upgrade().is_some() => Ok(*name),
            _ => {
                let name = cx.recording.text(class.name()?.to_str()?);
                self.node_names.insert(address(class), (PyWeakrefReference::new(class)?.unbind(), name));
                Ok(name)
            }
        }
    }

    pub fn running_node<'py>(&mut self, cx: &mut Context<'_, 'py>) -> PyResult<Option<Node<'py>>> {
        let (py, node) = (cx.py, cx.bridge.current_node.bind(cx.py).call0()?);
        if node.is_none() {
            return Ok(None);
        }
        let (name, caller) = (self.name_of(&node.get_type(), cx)?, self.caller);
        let thread = self.thread();
        thread.is_worker |= thread.next_number.is_none() && thread.backward_calls == 0 && caller.is_some();
        Ok(Some(match node.call_method0(intern!(py, "_sequence_nr"))?.extract()? {
            ACCUMULATE_GRAD => {
                Node { name, number: None, forward: None, variable: node.getattr(intern!(py, "variable")).ok() }
            }
            number => {
                bound_recursion(&node, number)?;
                let forward = self.maker_of(number, name, cx.recording.names());
                Node { name, number: Some(number), forward, variable: None }
            }
        }))
    }

    /// Several threads may have used a number. Then the node's name decides, then whose graph is being run, then age.
    fn maker_of(&mut self, number: u64, node: NameId, names: &Names) -> Option<Link> {
        let own = Some(self.thread()).filter(|thread| thread.backward_calls > 0).map(|thread| thread.number);
        let caller = self.caller.map(|(caller, _)| caller);
        let candidates = self.threads.values().filter_map(|maker| Some((maker.number, maker.link(number)?)));
        let likelihood = |&(maker, (op, site)): &(u32, Link)| {
            let is_its_op =
                |def: &OpDef| gradtape_ops::aten::is_node_of(names.text(node).unwrap_or_default(), &def.name);
            // A backward pass makes nodes for higher derivatives, and for a checkpoint some that never run.
            let is_higher = names.site(site).is_some_and(|site| site.phase == Phase::Backward && !site.recomputed);
            (names.site_op(site).is_some_and(is_its_op), Some(maker) == own, Some(maker) == caller || is_higher, op)
        };
        candidates.max_by_key(likelihood).map(|(_, link)| link)
    }
}
