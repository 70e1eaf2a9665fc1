//! The tree by which a block of values becomes one.
//!
//! A block starts with 64 lanes at the fold's identity. Lane `j` takes values `j`, `j + 64` and so on, and then lane
//! `j` takes lane `j + 32`, `j + 16` and so on. No lane of a sum is ever -0, so a lane that took nothing changes
//! nothing and is skipped.

use std::marker::PhantomData;

use super::routine::{Routine, compiled};
use super::tensor::Pointer;
use crate::{Class, Fold, Simd, math};

pub const LANES: usize = 64;
pub const BLOCK: usize = 4096;

/// A fold in a class.
pub trait Folder {
    type Item: Copy;
    const IDENTITY: Self::Item;

    fn fold(total: Self::Item, value: Self::Item) -> Self::Item;
}

/// Work that is compiled once for each folder.
pub trait Visitor {
    type Output;

    fn visit<F: Folder>(self) -> Self::Output;
}

macro_rules! folders {
    ($($fold:ident $class:ident: $type:ty = $identity:expr, $function:expr;)*) => {
        /// `None` for `Bool` and for positions.
        pub fn visit<V: Visitor>(fold: Fold, class: Class, visitor: V) -> Option<V::Output> {
            match (fold, class) {
                $((Fold::$fold, Class::$class) => {
                    struct This;
                    impl Folder for This {
                        type Item = $type;
                        const IDENTITY: $type = $identity;

                        #[inline(always)]
                        fn fold(total: $type, value: $type) -> $type {
                            $function(total, value)
                        }
                    }
                    Some(visitor.visit::<This>())
                })*
                _ => None,
            }
        }
    };
}

folders! {
    Sum I64: i64 = 0, i64::wrapping_add;
    Sum F32: f32 = 0.0, std::ops::Add::add;
    Sum F64: f64 = 0.0, std::ops::Add::add;
    Product I64: i64 = 1, i64::wrapping_mul;
    Product F32: f32 = 1.0, std::ops::Mul::mul;
    Product F64: f64 = 1.0, std::ops::Mul::mul;
    Min I64: i64 = i64::MAX, i64::min;
    Min F32: f32 = f32::INFINITY, math::min;
    Min F64: f64 = f64::INFINITY, math::min;
    Max I64: i64 = i64::MIN, i64::max;
    Max F32: f32 = f32::NEG_INFINITY, math::max;
    Max F64: f64 = f64::NEG_INFINITY, math::max;
}

/// `values` holds `rows` dense rows of `columns`, apart from the totals. Each loop says how many totals it has.
struct Batch {
    totals: Pointer,
    values: Pointer,
    rows: usize,
    columns: usize,
    /// Whether the totals are yet to be set to the identity.
    fresh: bool,
}

/// The loops of one folder.
#[derive(Clone, Copy)]
pub struct Tree {
    pub size_bytes: usize,
    columnwise: unsafe fn(&Batch),
    rowwise: unsafe fn(&Batch),
}

impl Tree {
    pub fn new(level: Simd, fold: Fold, class: Class) -> Option<Tree> {
        struct Loops(Simd);
        impl Visitor for Loops {
            type Output = [unsafe fn(&Batch); 2];

            fn visit<F: Folder>(self) -> Self::Output {
                [compiled::<Columnwise<F>>(self.0), compiled::<Rowwise<F>>(self.0)]
            }
        }
        let [columnwise, rowwise] = visit(fold, class, Loops(level))?;
        Some(Tree { size_bytes: class.dtype().size_bytes(), columnwise, rowwise })
    }

    /// Folds each of `rows` dense rows, which are whole blocks, into one of `totals`.
    ///
    /// # Safety
    /// Both have that many elements, and are apart.
    pub unsafe fn fold_rows(&self, totals: Pointer, values: Pointer, rows: usize, columns: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.rowwise)(&Batch { totals, values, rows, columns, fresh: true }) }
    }

    /// Takes the values at `count` positions from `position` on, of `width` blocks side by side.
    ///
    /// # Safety
    /// `lanes` has 64 rows of `width`, and has taken all earlier positions. `values` has `count` such rows.
    pub unsafe fn feed(&self, lanes: Pointer, width: usize, mut values: Pointer, mut position: usize, count: usize) {
        let (end, row_bytes) = (position + count, width * self.size_bytes);
        while position < end {
            let lane = position % LANES;
            let taken = (LANES - lane).min(end - position);
            let rows = if taken == LANES { (end - position) / LANES } else { 1 };
            let totals = lanes.add(lane * row_bytes);
            // SAFETY: the lanes from `lane` on, and values before `end`.
            unsafe {
                (self.columnwise)(&Batch { totals, values, rows, columns: taken * width, fresh: position < LANES })
            };
            values = values.add(rows * taken * row_bytes);
            position += rows * taken;
        }
    }

    /// Folds the lanes, which have taken `count` positions, and returns where the `width` totals are.
    ///
    /// # Safety
    /// As for [`feed`](Self::feed), and there is room for one more element after the lanes.
    pub unsafe fn finish(&self, lanes: Pointer, width: usize, count: usize) -> Pointer {
        let (mut used, row_bytes) = (count.min(LANES), width * self.size_bytes);
        if width == 1 {
            let total = lanes.add(LANES * row_bytes);
            // SAFETY: the caller's promise.
            unsafe { self.fold_rows(total, lanes, 1, used) };
            return total;
        }
        while used > 1 {
            let half = used.next_power_of_two() / 2;
            let (values, columns) = (lanes.add(half * row_bytes), (used - half) * width);
            // SAFETY: two ranges of used lanes, of which the first ends before the second.
            unsafe { (self.columnwise)(&Batch { totals: lanes, values, rows: 1, columns, fresh: false }) };
            used = half;
        }
        lanes
    }
}

/// Folds `rows` runs of 64 values, `pitch` apart, into the lanes.
#[inline(always)]
unsafe fn take_runs<F: Folder>(lanes: &mut [F::Item; LANES], values: *const F::Item, rows: usize, pitch: usize) {
    for row in 0..rows {
        // SAFETY: the caller has that many runs.
        let run = unsafe { &*values.add(row * pitch).cast::<[F::Item; LANES]>() };
        for lane in 0..LANES {
            lanes[lane] = F::fold(lanes[lane], run[lane]);
        }
    }
}

/// Has a total for each column.
struct Columnwise<F>(PhantomData<F>);

impl<F: Folder> Routine for Columnwise<F> {
    type Arguments = Batch;

    #[inline(always)]
    unsafe fn run(_: Simd, &Batch { totals, values, rows, columns, fresh }: &Batch) {
        let (totals, values) = (totals.cast::<F::Item>(), values.cast::<F::Item>());
        // SAFETY: the rules of `Batch`. There are several rows only if the columns are whole runs.
        unsafe {
            if rows > 1 {
                for left in (0..columns).step_by(LANES) {
                    let totals = totals.add(left).cast::<[F::Item; LANES]>();
                    let mut lanes = if fresh { [F::IDENTITY; LANES] } else { totals.read() };
                    take_runs::<F>(&mut lanes, values.add(left), rows, columns);
                    totals.write(lanes);
                }
            } else if fresh {
                for at in 0..columns {
                    totals.add(at).write(F::fold(F::IDENTITY, *values.add(at)));
                }
            } else {
                for at in 0..columns {
                    totals.add(at).write(F::fold(*totals.add(at), *values.add(at)));
                }
            }
        }
    }
}

/// Has a total for each row.
struct Rowwise<F>(PhantomData<F>);

impl<F: Folder> Routine for Rowwise<F> {
    type Arguments = Batch;

    #[inline(always)]
    unsafe fn run(_: Simd, &Batch { totals, values, rows, columns, .. }: &Batch) {
        let (runs, rest, mut spare) = (columns / LANES, columns % LANES, [F::IDENTITY; LANES]);
        for row in 0..rows {
            let mut lanes = [F::IDENTITY; LANES];
            // SAFETY: the rules of `Batch`.
            unsafe {
                let values = values.cast::<F::Item>().add(row * columns);
                take_runs::<F>(&mut lanes, values, runs, LANES);
                if rest > 0 {
                    // A whole run loads as vectors. It reaches into the rows below, or is a copy if there are too few.
                    let mut run = values.add(runs * LANES).cast_const();
                    if (runs + 1) * LANES > (rows - row) * columns {
                        spare.as_mut_ptr().copy_from_nonoverlapping(run, rest);
                        run = spare.as_ptr();
                    }
                    let run = run.cast::<[F::Item; LANES]>().read();
                    for lane in 0..LANES {
                        lanes[lane] = F::fold(lanes[lane], math::select(lane < rest, run[lane], F::IDENTITY));
                    }
                }
                let lanes = halved::<F, 8>(&halved::<F, 16>(&halved::<F, 32>(&lanes)));
                totals.cast::<F::Item>().add(row).write(halved::<F, 1>(&halved::<F, 2>(&halved::<F, 4>(&lanes)))[0]);
            }
        }
    }
}

#[inline(always)]
fn halved<F: Folder, const HALF: usize>(lanes: &[F::Item]) -> [F::Item; HALF] {
    let mut half = [F::IDENTITY; HALF];
    for lane in 0..HALF {
        half[lane] = F::fold(lanes[lane], lanes[lane + HALF]);
    }
    half
}
