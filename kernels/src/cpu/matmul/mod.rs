//! Matrix products.
//!
//! Vectors run along the output's rows, so each lane is one chain and no way of cutting the output changes a bit. A
//! `plan` cuts it into parts. For each piece of a `part`, a block of the right operand is packed to stay in the second
//! cache, and the left operand streams past it, one `tile` of rows at a time.

mod dots;
mod panels;
mod part;
mod plan;
mod tile;

use self::part::Worker;
use self::plan::{Matrices, Plan, Product};
use super::team::Team;
use super::tensor::Tensor;
use crate::DeviceError;

pub fn matmul(
    team: &mut Team,
    left: Tensor,
    right: Tensor,
    addend: Option<Tensor>,
    output: Tensor,
) -> Result<(), DeviceError> {
    let class = left.class()?;
    if output.numel() == 0 {
        return Ok(());
    }

    let [batch, m, k, n] = [left.shape[0], left.shape[1], left.shape[2], right.shape[2]].map(|size| size as usize);
    let [left, right, output] = [left, right, output].map(Matrices::of);
    let product = Product { class, batch, m, k, n, left, right, addend: addend.map(Matrices::of), output };
    let plan = Plan::new(team, product);
    team.share(plan.threads, plan.parts(), plan.scratch_bytes(), &|scratch, runs| {
        let mut worker = Worker::new(&plan, scratch);
        for part in runs.flatten() {
            // SAFETY: the operands are checked, the scratch memory is this thread's, and parts do not overlap.
            unsafe { worker.compute(plan.part(part)) };
        }
    })
}
