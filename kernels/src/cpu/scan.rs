//! Running folds.

use super::lanes::{self, Folder, Visitor};
use super::lines::{Bundle, share_lines};
use super::map::cast;
use super::team::Team;
use super::tensor::{Temporary, Tensor};
use crate::{Class, DeviceError, Fold};

pub fn scan(team: &mut Team, fold: Fold, input: Tensor, output: Tensor) -> Result<(), DeviceError> {
    let class = input.class()?.max(Class::I64);
    if input.numel() == 0 {
        return Ok(());
    }
    let (input, output) = (input.at_least_1d(), output.at_least_1d());
    let run =
        |team: &mut Team, input, output| lanes::visit(fold, class, Scan { team, input, output }).unwrap_or(Ok(()));
    if input.dtype == class.dtype() {
        return run(team, input, output);
    }
    let wide = Temporary::new(class.dtype(), input.shape)?;
    cast(team, input, wide.tensor())?;
    run(team, wide.tensor(), wide.tensor())?;
    cast(team, wide.tensor(), output)
}

/// Both tensors have the dtype of the folder's class. They may be the same.
struct Scan<'a, 't> {
    team: &'a mut Team,
    input: Tensor<'t>,
    output: Tensor<'t>,
}

impl Visitor for Scan<'_, '_> {
    type Output = Result<(), DeviceError>;

    fn visit<F: Folder>(self) -> Self::Output {
        let length = self.input.line_length();
        let cycles = self.input.numel().saturating_mul(3);
        share_lines(self.team, [self.output, self.input], cycles, 0, &|bundle| {
            let Bundle { grids: [output, input], .. } = *bundle;
            // SAFETY: elements of this task's lines, and the one before has been written.
            bundle.for_each(length, |line, at| unsafe {
                let before = if at == 0 { F::IDENTITY } else { *output.at(line, at - 1) };
                *output.at(line, at) = F::fold(before, *input.at(line, at));
            });
        })
    }
}
