//! Sliding windows over the last dimensions of an image, for convolution and pooling.

use super::copies::{padded, part};
use crate::dispatch::{Args, Value};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{DType, Result, Tensor};

/// Keeps all arithmetic on a window's measures far from overflow.
const LARGEST_MEASURE: i64 = 1 << 24;

/// How a window moves over the rows and columns of an image.
///
/// ```
/// # use gradtape_engine::Window;
/// let halving = Window::square(3).stride(2).padding(1);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// Its height and width.
    pub size: [i64; 2],
    /// How far it moves at a time.
    pub stride: [i64; 2],
    /// What is added on each side of the image.
    pub padding: [i64; 2],
    /// The distance between its elements.
    pub dilation: [i64; 2],
}

impl Window {
    /// One that moves by 1, with no padding.
    pub fn new(height: i64, width: i64) -> Window {
        Window { size: [height, width], stride: [1; 2], padding: [0; 2], dilation: [1; 2] }
    }

    /// One with equal sides that moves by 1, with no padding.
    pub fn square(size: i64) -> Window {
        Window::new(size, size)
    }

    /// With this stride both ways.
    pub fn stride(self, stride: i64) -> Window {
        Window { stride: [stride; 2], ..self }
    }

    /// With this padding on all sides.
    pub fn padding(self, padding: i64) -> Window {
        Window { padding: [padding; 2], ..self }
    }

    /// With this dilation both ways.
    pub fn dilation(self, dilation: i64) -> Window {
        Window { dilation: [dilation; 2], ..self }
    }
}

/// A window along one dimension.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
    /// Of the image, without padding.
    pub length: i64,
    /// How many places it takes.
    pub count: i64,
}

impl Axis {
    pub fn extent(self) -> i64 {
        (self.size - 1) * self.dilation + 1
    }

    /// The padding that the last window needs after the image.
    fn overhang(self) -> i64 {
        ((self.count - 1) * self.stride + self.extent() - self.padding - self.length).max(0)
    }

    /// Over an image of this length, taking every place that fits. `ceil_mode` adds one that only begins in it.
    pub fn over(self, length: i64, ceil_mode: bool) -> Result<Axis> {
        let room = length + 2 * self.padding - self.extent() + if ceil_mode { self.stride - 1 } else { 0 };
        let count = room.div_euclid(self.stride) + 1;
        let count = count - i64::from(ceil_mode && (count - 1) * self.stride >= length + self.padding);
        ensure!(
            count > 0,
            "a window of {} does not fit a size of {length} with padding {}",
            self.extent(),
            self.padding
        );
        Ok(Axis { length, count, ..self })
    }
}

/// A list with a measure for each of `rank` dimensions, from one that may have a single one, or none.
pub(super) fn measures(args: &Args, name: &str, rank: usize, least: i64, usual: &[i64]) -> Result<Shape> {
    let given = args.ints(name)?;
    let list = if given.is_empty() { usual } else { &given };
    ensure!(list.len() == 1 || list.len() == rank, "{name} must have 1 or {rank} numbers");
    ensure!(list.iter().all(|number| (least..LARGEST_MEASURE).contains(number)), "{name} cannot be {list:?}");
    Ok(list.iter().copied().cycle().take(rank).collect())
}

pub(super) struct Windows(pub Vec<Axis>);

impl Windows {
    /// From an op's `stride`, `padding` and `dilation`. `place` puts each axis on its image.
    pub fn new(args: &Args, sizes: &[i64], place: impl Fn(usize, Axis) -> Result<Axis>) -> Result<Windows> {
        ensure!(sizes.iter().all(|size| (1..LARGEST_MEASURE).contains(size)), "a window cannot have size {sizes:?}");
        let read = |name, least, usual| measures(args, name, sizes.len(), least, usual);
        let (stride, padding, dilation) =
            (read("stride", 1, sizes)?, read("padding", 0, &[0])?, read("dilation", 1, &[1])?);
        let axis = |at: usize| Axis {
            size: sizes[at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
            length: 0,
            count: 0,
        };
        (0..sizes.len()).map(|at| place(at, axis(at))).collect::<Result<_>>().map(Windows)
    }

    /// `leading`, and then a measure of each axis.
    pub fn shape(&self, leading: &[i64], measure: impl Fn(Axis) -> i64) -> Shape {
        leading.iter().copied().chain(self.0.iter().map(|&axis| measure(axis))).collect()
    }

    /// Of an image that has its padding: `[leading.., offset in the window.., place..]`.
    fn view(&self, image: &Tensor) -> Result<Tensor> {
        let (leading, mut layout) = (image.rank() - self.0.len(), image.layout().clone());
        for (dim, axis) in (leading..).zip(&self.0) {
            layout.shape.push(axis.count as u64);
            layout.strides.push(layout.strides[dim].saturating_mul(axis.stride as u64));
            (layout.shape[dim], layout.strides[dim]) =
                (axis.size as u64, layout.strides[dim].saturating_mul(axis.dilation as u64));
        }
        Ok(image.with_layout(shape::checked(layout)?))
    }

    /// Every window of an image, with `fill` as the padding: `[leading.., offset in the window.., place..]`.
    pub fn cut(&self, image: &Tensor, fill: f64) -> Result<Tensor> {
        let widths: Shape = self.0.iter().rev().flat_map(|axis| [axis.padding, axis.overhang()]).collect();
        if widths.iter().all(|&width| width == 0) {
            self.view(image)
        } else {
            self.view(&padded(image, &widths, &Value::Float(fill))?)
        }
    }

    /// The transpose of [`cut`](Windows::cut): each element of the image is the sum of those that lie on it.
    pub fn overlay(&self, windows: &Tensor, dtype: DType) -> Result<Tensor> {
        let leading = windows.rank() - 2 * self.0.len();
        let shape = self.shape(&windows.shape()[..leading], |axis| axis.padding + axis.length + axis.overhang());
        let image = Tensor::zeros(&shape, super::promotion::wide(dtype), windows.device())?;
        add_by_offset(&self.view(&image)?, windows, leading as i64, self.0.len())?;
        (leading..)
            .zip(&self.0)
            .fold(image, |image, (dim, axis)| part(&image, dim, axis.padding, axis.length))
            .to_dtype(dtype)
    }
}

/// At one offset, no two windows overlap.
fn add_by_offset(target: &Tensor, source: &Tensor, dim: i64, dims: usize) -> Result<()> {
    if dims == 0 || target.numel() == 0 {
        return target.add_(source);
    }
    (0..target.size(dim)?)
        .try_for_each(|at| add_by_offset(&target.select(dim, at)?, &source.select(dim, at)?, dim, dims - 1))
}
