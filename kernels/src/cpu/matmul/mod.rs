//! Matrix products.

use super::copy::Grid;
use super::map::{cast, map};
use super::team::Team;
use super::tensor::{Temporary, Tensor, dtype_of, require};
use crate::{Builder, DType, DeviceError};

const PIECE: usize = 1024;

pub fn matmul(
    team: &mut Team,
    left: Tensor,
    right: Tensor,
    addend: Option<Tensor>,
    output: Tensor,
) -> Result<(), DeviceError> {
    let (&[batch, m, k], &[_, _, n]) = (left.shape, right.shape) else {
        return Err(super::tensor::invalid(format_args!("cannot multiply {left} by {right}")));
    };
    right.check_shape(&[batch, k, n])?;
    right.check_dtype(left.dtype)?;
    output.check_shape(&[batch, m, n])?;
    let class = left.class()?;
    let dtype = dtype_of(class);
    require!(
        class.is_float() && [left.dtype, dtype].contains(&output.dtype),
        "{left} and {right} cannot give {output}"
    );
    if let Some(addend) = addend {
        addend.check_shape(output.shape)?;
        addend.check_dtype(output.dtype)?;
    }
    output.check_output([&left, &right].into_iter().chain(&addend))?;
    if output.numel() == 0 {
        return Ok(());
    }
    let (a, b, c) =
        (Temporary::new(dtype, left.shape)?, Temporary::new(dtype, right.shape)?, Temporary::new(dtype, output.shape)?);
    let (a, b, c) = (a.tensor(), b.tensor(), c.tensor());
    cast(team, left, a)?;
    cast(team, right, b)?;
    let run = if dtype == DType::F32 {
        super::routine::compiled::<Row<f32>>(team.simd())
    } else {
        super::routine::compiled::<Row<f64>>(team.simd())
    };
    let (m, k, n) = (m as usize, k as usize, n as usize);
    let threads = team.threads_for(output.numel() * k / 8);
    team.share(threads, batch as usize * m, n * 8, &|scratch, tasks| {
        for task in tasks {
            let grid = |t: Tensor| Grid {
                start: t.start.add(task / m * t.pitch(0)),
                row_pitch: t.pitch(1),
                column_pitch: t.pitch(2),
            };
            // SAFETY: one row of the output.
            unsafe { run(&(grid(a).from(task % m, 0), grid(b), grid(c).from(task % m, 0), k, n, scratch)) }
        }
    })?;
    let Some(addend) = addend else { return cast(team, c, output) };
    let builder = Builder::default();
    map(team, &builder.finish(&[builder.input(0, class) + builder.input(1, class)]), &[c, addend], &[output])
}

struct Row<T>(T);

impl<T: crate::math::Real> super::routine::Routine for Row<T> {
    type Arguments = (Grid, Grid, Grid, usize, usize, *mut u8);

    #[inline(always)]
    unsafe fn run(_: crate::Simd, &(a, b, c, k, n, scratch): &Self::Arguments) {
        // SAFETY: the rows have `n` elements.
        unsafe {
            let chain = std::slice::from_raw_parts_mut(scratch.cast::<T>(), n);
            for first in (0..k.max(1)).step_by(PIECE) {
                chain.fill(T::ZERO);
                for term in first..k.min(first + PIECE) {
                    let (factor, row) = (*a.at::<T>(0, term), b.at::<T>(term, 0));
                    for (at, sum) in chain.iter_mut().enumerate() {
                        *sum = factor.fma(*row.add(at), *sum);
                    }
                }
                for (at, &sum) in chain.iter().enumerate() {
                    *c.at(0, at) = if first == 0 { sum } else { *c.at::<T>(0, at) + sum };
                }
            }
        }
    }
}
