//! Tensors that are kept for backward.

use super::checkpoint::{self, Region};
use crate::device::Storage;
use crate::error::ensure;
use crate::{Result, Tensor};
use gradtape_kernels::Layout;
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

#[derive(Clone)]
pub enum Saved {
    Held(Held),
    /// A checkpointed region will compute it again, as the tensor of this number among those that it saves.
    Deferred(Arc<Region>, usize, Layout),
}

impl Saved {
    pub fn new(tensor: &Tensor) -> Saved {
        checkpoint::intercept(tensor).unwrap_or_else(|| Saved::Held(Held::new(tensor)))
    }

    pub fn unpack(&self) -> Result<Tensor> {
        match self {
            Saved::Held(held) => held.tensor(),
            Saved::Deferred(region, number, layout) => region.take(*number, layout),
        }
    }
}
