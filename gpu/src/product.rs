//! Choosing the tiles of a matrix product.

use crate::Gpu;
use crate::driver::{Kernel, Result};
use crate::job::{Job, Order, View};
use gradtape_kernels::DType;

const SMALL_TILE: u64 = 64;
const LARGE_TILE: u64 = 128;

impl Gpu {
    /// The streams are left, right, output, and any addend.
    pub(crate) fn multiply(&mut self, streams: Vec<View>) -> Result {
        let (shape, terms) = (streams[2].shape.clone(), streams[0].shape[2]);
        let (batch, rows, columns) = (shape[0], shape[1], shape[2]);
        let tiles = |side: u64| batch.saturating_mul(rows.div_ceil(side)).saturating_mul(columns.div_ceil(side));
        // A large tile loads half as much for each product, but there must be enough of them to fill the device.
        let fills = rows.min(columns) > SMALL_TILE && tiles(LARGE_TILE) >= self.description.units;
        let (kernel, side) = match streams[0].dtype {
            DType::F64 => (Kernel::DoubleProduct, SMALL_TILE),
            _ if fills => (Kernel::LargeProduct, LARGE_TILE),
            _ => (Kernel::SmallProduct, SMALL_TILE),
        };
        self.run(kernel, tiles(side), &Job::new(&shape, Order::Untouched, streams, &[rows, columns, terms]))
    }
}
