//! Gather and scatter.

use std::marker::PhantomData;

use super::axes::Axes;
use super::convert::{from_bf16, from_f16, to_bf16, to_f16};
use super::lines::{Bundle, share_lines};
use super::routine::{Routine, compiled};
use super::team::Team;
use super::tensor::Tensor;
use crate::{Combine, DType, DeviceError, Simd};

pub fn gather(team: &mut Team, source: Tensor, index: Tensor, output: Tensor) -> Result<(), DeviceError> {
    transfer(team, replacer::<true>(team.simd(), output.dtype), source, index, output)
}

pub fn scatter(
    team: &mut Team,
    combine: Combine,
    source: Tensor,
    index: Tensor,
    output: Tensor,
) -> Result<(), DeviceError> {
    let run = match combine {
        Combine::Replace => replacer::<false>(team.simd(), output.dtype),
        Combine::Add => adder(team.simd(), output.dtype),
    };
    transfer(team, run, output, index, source)
}

/// Moves elements between a `table`, which the index points into, and a `list`, which has the index's shape.
fn transfer(team: &mut Team, run: Mover, table: Tensor, index: Tensor, list: Tensor) -> Result<(), DeviceError> {
    let (table, index, list) = (table.at_least_1d(), index.at_least_1d(), list.at_least_1d());
    let last = index.shape.len() - 1;
    if index.numel() == 0 {
        return Ok(());
    }
    check_bounds(index, table.shape[last])?;
    let length = index.line_length();
    share_lines(team, [list, index, table], index.numel() / 2, 0, &|bundle| {
        // SAFETY: every index is in bounds, and no other task has these lines.
        unsafe { run(&Lines { bundle, length }) }
    })
}

fn check_bounds(index: Tensor, size: u64) -> Result<(), DeviceError> {
    // A broadcast dimension has nothing new after its first place.
    let shape = index.shape.iter().zip(index.strides).map(|(&size, &stride)| if stride == 0 { 1 } else { size });
    let shape: crate::Dims = shape.collect();
    let mut outer = Axes::in_order(&shape, 0..shape.len(), &[index]);
    let row = outer.take(0, 1);
    for number in 0..outer.count() {
        let mut start = [index.start];
        outer.advance(&mut start, number);
        // SAFETY: an element of the index.
        let mut values = (0..row.size).map(|at| unsafe { *start[0].add(at * row.pitches[0]).cast::<i64>() });
        if let Some(index) = values.find(|&value| value < 0 || value as u64 >= size) {
            return Err(DeviceError::IndexOutOfBounds { index, size });
        }
    }
    Ok(())
}

/// Lines of the list, the index and the table. The first two have `length` places.
struct Lines {
    bundle: *const Bundle<3>,
    length: usize,
}

type Mover = unsafe fn(&Lines);

/// What an element of the output becomes.
trait Update {
    type Item: Copy;

    fn update(old: Self::Item, new: Self::Item) -> Self::Item;
}

struct Replace<T>(T);

impl<T: Copy> Update for Replace<T> {
    type Item = T;

    #[inline(always)]
    fn update(_: T, new: T) -> T {
        new
    }
}

fn replacer<const GATHER: bool>(level: Simd, dtype: DType) -> Mover {
    match dtype.size_bytes() {
        1 => compiled::<Move<Replace<u8>, GATHER>>(level),
        2 => compiled::<Move<Replace<u16>, GATHER>>(level),
        4 => compiled::<Move<Replace<u32>, GATHER>>(level),
        8 => compiled::<Move<Replace<u64>, GATHER>>(level),
        _ => compiled::<Move<Replace<[u64; 2]>, GATHER>>(level),
    }
}

/// For a dtype that has a class.
fn adder(level: Simd, dtype: DType) -> Mover {
    macro_rules! add {
        ($type:ty, |$old:ident, $new:ident| $sum:expr) => {{
            struct Add;
            impl Update for Add {
                type Item = $type;

                #[inline(always)]
                fn update($old: $type, $new: $type) -> $type {
                    $sum
                }
            }
            compiled::<Move<Add, false>>(level)
        }};
    }
    match dtype {
        DType::Bool => add!(u8, |old, new| (old | new).min(1)),
        DType::U8 | DType::I8 => add!(u8, |old, new| old.wrapping_add(new)),
        DType::I16 => add!(i16, |old, new| old.wrapping_add(new)),
        DType::I32 => add!(i32, |old, new| old.wrapping_add(new)),
        DType::I64 => add!(i64, |old, new| old.wrapping_add(new)),
        DType::F16 => add!(u16, |old, new| to_f16(from_f16(old) + from_f16(new))),
        DType::BF16 => add!(u16, |old, new| to_bf16(from_bf16(old) + from_bf16(new))),
        DType::F32 => add!(f32, |old, new| old + new),
        _ => add!(f64, |old, new| old + new),
    }
}

struct Move<U, const GATHER: bool>(PhantomData<U>);

impl<U: Update, const GATHER: bool> Routine for Move<U, GATHER> {
    type Arguments = Lines;

    #[inline(always)]
    unsafe fn run(_: Simd, &Lines { bundle, length }: &Lines) {
        // SAFETY: the caller vouches for the lines and the indices in them.
        unsafe {
            let Bundle { grids: [list, index, table], lines, .. } = *bundle;
            let pair = |line, at| {
                let (listed, found) =
                    (list.at::<U::Item>(line, at), table.at(line, *index.at::<i64>(line, at) as usize));
                if GATHER { (listed, found) } else { (found, listed) }
            };
            if index.row_pitch == 0 && [list.row_pitch, table.row_pitch] == [size_of::<U::Item>(); 2] {
                for at in 0..length {
                    let (to, from) = pair(0, at);
                    for line in 0..lines {
                        *to.add(line) = U::update(*to.add(line), *from.add(line));
                    }
                }
            } else {
                (*bundle).for_each(length, |line, at| {
                    let (to, from) = pair(line, at);
                    *to = U::update(*to, *from);
                });
            }
        }
    }
}
