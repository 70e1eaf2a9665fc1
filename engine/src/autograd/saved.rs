//! Tensors that are kept for backward.

use crate::device::Storage;
use crate::error::ensure;
use crate::{Result, Tensor};
use gradtape_kernels::Layout;
use std::cell::RefCell;
use std::sync::Arc;

/// A tensor's values, without its history: a node that held its own output's would never be freed.
#[derive(Clone)]
pub struct Held {
    storage: Arc<Storage>,
    layout: Layout,
    version: u64,
}

impl Held {
    pub fn new(tensor: &Tensor) -> Held {
        let storage = Arc::clone(tensor.storage());
        Held { version: storage.version(), storage, layout: tensor.layout().clone() }
    }

    pub fn tensor(&self) -> Result<Tensor> {
        let writes = self.storage.version() - self.version;
        ensure!(
            writes == 0,
            Autograd: "a {} that it needs has been modified by an inplace operation (it is at version {}, not {})",
            self.layout,
            self.version + writes,
            self.version
        );
        Ok(Tensor::over(Arc::clone(&self.storage), self.layout.clone()))
    }
}

/// What computes saved tensors again, in place of keeping them.
pub trait Recompute: Send + Sync {
    fn take(&self, number: usize, layout: &Layout) -> Result<Tensor>;
}

#[derive(Clone)]
pub enum Saved {
    Held(Held),
    /// A checkpointed region will compute it again, as the tensor of this number among those that it saves.
    Deferred(Arc<dyn Recompute>, usize, Layout),
}

impl Saved {
    pub fn new(tensor: &Tensor) -> Saved {
        intercept(tensor).unwrap_or_else(|| Saved::Held(Held::new(tensor)))
    }

    pub fn unpack(&self) -> Result<Tensor> {
        match self {
            Saved::Held(held) => held.tensor(),
            Saved::Deferred(region, number, layout) => region.take(*number, layout),
        }
    }
}

/// What becomes of the tensors that this thread saves.
pub enum Saver {
    Defer(Arc<dyn Recompute>, usize),
    Collect(Vec<Option<Held>>),
}

thread_local! {
    static SAVER: RefCell<Option<Saver>> = const { RefCell::new(None) };
}

pub fn with_saver<T>(saver: Saver, work: impl FnOnce() -> T) -> (T, Option<Saver>) {
    struct Restore(Option<Saver>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SAVER.set(self.0.take());
        }
    }
    let _outer = Restore(SAVER.replace(Some(saver)));
    (work(), SAVER.take())
}

fn intercept(tensor: &Tensor) -> Option<Saved> {
    SAVER.with_borrow_mut(|saver| match saver.as_mut()? {
        Saver::Defer(region, count) => {
            *count += 1;
            Some(Saved::Deferred(Arc::clone(region), *count - 1, tensor.layout().clone()))
        }
        Saver::Collect(all) => {
            all.push(Some(Held::new(tensor)));
            None
        }
    })
}
