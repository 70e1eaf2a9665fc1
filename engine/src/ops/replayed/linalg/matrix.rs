//! A matrix on the host, and its factorisations, with LAPACK's choices of pivots and signs.

use crate::Element;
use std::ops::{Add, Div, Index, IndexMut, Mul, Neg, Sub};

/// `f32` or `f64`. A matrix that is singular only in `f32` has to fail, so nothing is computed wider than it is given.
pub trait Real:
    Element
    + PartialOrd
    + Into<f64>
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;

    fn rounded(value: f64) -> Self;

    fn size(self) -> f64 {
        self.into().abs()
    }
}

impl Real for f32 {
    const ZERO: f32 = 0.0;
    const ONE: f32 = 1.0;

    fn rounded(value: f64) -> f32 {
        value as f32
    }
}

impl Real for f64 {
    const ZERO: f64 = 0.0;
    const ONE: f64 = 1.0;

    fn rounded(value: f64) -> f64 {
        value
    }
}

#[derive(Clone)]
pub struct Matrix<T> {
    pub rows: usize,
    pub columns: usize,
    /// Row by row.
    pub values: Vec<T>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Triangle {
    Lower,
    Upper,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Diagonal {
    Stored,
    Ones,
}

/// 0, or the step at which a factorisation met a bad pivot, counted from 1.
pub type Status = i32;

impl<T> Index<[usize; 2]> for Matrix<T> {
    type Output = T;

    fn index(&self, [row, column]: [usize; 2]) -> &T {
        &self.values[row * self.columns + column]
    }
}

impl<T> IndexMut<[usize; 2]> for Matrix<T> {
    fn index_mut(&mut self, [row, column]: [usize; 2]) -> &mut T {
        &mut self.values[row * self.columns + column]
    }
}

fn subtract<T: Real>(target: &mut [T], factor: T, source: &[T]) {
    target.iter_mut().zip(source).for_each(|(value, &term)| *value = *value - factor * term);
}

impl<T: Real> Matrix<T> {
    fn from_fn(rows: usize, columns: usize, value: impl Fn(usize, usize) -> T) -> Self {
        Matrix { rows, columns, values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect() }
    }

    pub fn identity(rows: usize, columns: usize) -> Self {
        Matrix::from_fn(rows, columns, |row, column| if row == column { T::ONE } else { T::ZERO })
    }

    pub fn transposed(&self) -> Self {
        Matrix::from_fn(self.columns, self.rows, |row, column| self[[column, row]])
    }

    pub fn transposed_if(self, condition: bool) -> Self {
        if condition { self.transposed() } else { self }
    }

    pub fn diagonal(&self) -> impl Iterator<Item = T> {
        (0..self.rows.min(self.columns)).map(|at| self[[at, at]])
    }

    /// A row, from a column on.
    fn row(&mut self, row: usize, from: usize) -> &mut [T] {
        &mut self.values[row * self.columns..][from..self.columns]
    }

    /// Takes a multiple of one row from another, from a column on.
    fn eliminate(&mut self, target: usize, factor: T, source: usize, from: usize) {
        let (first, second) = self.values.split_at_mut(target.max(source) * self.columns);
        let (first, second) = (&mut first[target.min(source) * self.columns..], &mut second[from..self.columns]);
        let first = &mut first[from..self.columns];
        if target < source { subtract(first, factor, second) } else { subtract(second, factor, first) }
    }

    pub fn swap_rows(&mut self, a: usize, b: usize) {
        (0..self.columns).for_each(|column| self.values.swap(a * self.columns + column, b * self.columns + column));
    }

    /// Replaces `sides` by the solution, for one triangle of this square matrix.
    pub fn substitute(&self, triangle: Triangle, diagonal: Diagonal, sides: &mut Matrix<T>) {
        let nth = |at: usize| if triangle == Triangle::Lower { at } else { self.rows - 1 - at };
        for (count, row) in (0..self.rows).map(nth).enumerate() {
            (0..count).map(nth).for_each(|known| sides.eliminate(row, self[[row, known]], known, 0));
            if diagonal == Diagonal::Stored {
                sides.row(row, 0).iter_mut().for_each(|value| *value = *value / self[[row, row]]);
            }
        }
    }

    /// Replaces the upper triangle of a square matrix by its Cholesky factor, as far as there is one.
    pub fn cholesky(&mut self) -> Status {
        for step in 0..self.rows {
            let pivot: f64 = self[[step, step]].into();
            if pivot <= 0.0 || pivot.is_nan() {
                return step as Status + 1;
            }
            let root = T::rounded(pivot.sqrt());
            self[[step, step]] = root;
            self.row(step, step + 1).iter_mut().for_each(|value| *value = *value / root);
            (step + 1..self.rows).for_each(|row| self.eliminate(row, self[[step, row]], step, row));
        }
        0
    }

    /// Replaces it by both factors. Gives for each step the row that was swapped in.
    pub fn lu(&mut self, pivots: bool) -> (Vec<usize>, Status) {
        let (mut swaps, mut status) = (Vec::new(), 0);
        for step in 0..self.rows.min(self.columns) {
            let larger = |best, row| if self[[row, step]].size() > self[[best, step]].size() { row } else { best };
            let chosen = if pivots { (step..self.rows).fold(step, larger) } else { step };
            swaps.push(chosen);
            self.swap_rows(step, chosen);
            let pivot = self[[step, step]];
            if pivot == T::ZERO && status == 0 {
                status = step as Status + 1;
            }
            for row in step + 1..self.rows {
                if pivot != T::ZERO {
                    self[[row, step]] = self[[row, step]] / pivot;
                }
                self.eliminate(row, self[[row, step]], step, step + 1);
            }
        }
        (swaps, status)
    }

    /// Applies `1 - scale * normal * normal^T` to the rows that `normal` ends with, from a column on.
    fn reflect(&mut self, normal: &[T], scale: T, from: usize) {
        let rows = (self.rows - normal.len()..).zip(normal);
        let mut along = vec![T::ZERO; self.columns - from];
        rows.clone().for_each(|(row, &share)| subtract(&mut along, -share, self.row(row, from)));
        rows.for_each(|(row, &share)| subtract(self.row(row, from), scale * share, &along));
    }

    /// Replaces its upper triangle by R, with Householder's reflections. Gives this many columns of Q.
    pub fn qr(&mut self, columns: usize) -> Matrix<T> {
        let mut reflections = Vec::new();
        for step in 0..self.rows.min(self.columns) {
            let column = || (step..self.rows).map(|row| self[[row, step]]);
            let (head, tail) = (self[[step, step]], column().skip(1).map(T::size).fold(0.0, libm::hypot));
            if tail == 0.0 {
                continue;
            }
            // The sign is chosen so that nothing cancels below.
            let length = T::rounded(libm::hypot(head.into(), tail));
            let image = if head.into().is_sign_negative() { length } else { -length };
            let normal: Vec<T> = [T::ONE].into_iter().chain(column().skip(1).map(|it| it / (head - image))).collect();
            let scale = (image - head) / image;
            self.reflect(&normal, scale, step + 1);
            self[[step, step]] = image;
            reflections.push((step, normal, scale));
        }
        let mut q = Matrix::identity(self.rows, columns);
        for (step, normal, scale) in reflections.into_iter().rev() {
            q.reflect(&normal, scale, step.min(columns));
        }
        q
    }
}
