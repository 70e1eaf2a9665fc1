//! Keeping the release of a deep graph from overflowing the stack.
//!
//! PyTorch frees a graph in a loop, but only those nodes that have no Python object. Asking for the running node gives
//! it one for good, and such nodes are freed by recursion. So now and then a node is given a second reference to its
//! inputs, which is let go of in a loop here. That makes nothing live longer.

use pyo3::intern;
use pyo3::prelude::*;
use std::cell::RefCell;

/// One node in 2 to this power is given one.
const RARITY_BITS: u32 = 6;

thread_local! {
    /// `Some` while this thread is in the loop.
    static WAITING: RefCell<Option<Vec<Py<PyAny>>>> = const { RefCell::new(None) };
}

#[pyclass(frozen)]
struct Inputs(Option<Py<PyAny>>);

impl Drop for Inputs {
    fn drop(&mut self) {
        let _ = WAITING.try_with(|waiting| {
            let is_outermost = waiting.borrow().is_none();
            waiting.borrow_mut().get_or_insert_default().extend(self.0.take());
            if is_outermost {
                let next = || waiting.borrow_mut().as_mut()?.pop();
                std::iter::from_fn(next).for_each(drop);
                waiting.take();
            }
        });
    }
}

/// Call for each node that has been given a Python object.
pub(super) fn bound_recursion(node: &Bound<'_, PyAny>, sequence_number: u64) -> PyResult<()> {
    // By a hash, since a chain of nodes may have any period.
    if sequence_number.wrapping_mul(0x9E37_79B9_7F4A_7C15).leading_zeros() < RARITY_BITS {
        return Ok(());
    }
    let py = node.py();
    let inputs = Inputs(Some(node.getattr(intern!(py, "next_functions"))?.unbind()));
    node.getattr(intern!(py, "metadata"))?.set_item(intern!(py, "gradtape.inputs"), inputs)
}
