//! The primitives that work along the last dimension.

use crate::Gpu;
use crate::driver::{Kernel, Result};
use crate::fold::op_and_identity;
use crate::job::{Job, Order, View};
use gradtape_kernels::{Builder, Class, Combine, DType, DeviceError, Fold};

impl Gpu {
    pub(crate) fn scan_lines(&mut self, fold: Fold, input: View, output: View) -> Result {
        let class = Class::of(input.dtype).unwrap_or(Class::I64).max(Class::I64);
        let ((op, identity), lines) = (op_and_identity(fold, class), input.lines());
        let settings = [input.length(), identity, op, class as u64];
        let job = Job::new(&lines.shape.clone(), Order::Following(1), vec![lines, output.lines()], &settings);
        self.run(Kernel::Scan, if input.elements() == 0 { 0 } else { job.groups() }, &job)
    }

    fn read_integer(&mut self, view: &View, offset: u64) -> Result<i64> {
        let mut bytes = Vec::new();
        if let Some(buffer) = view.buffer {
            // SAFETY: the offset is that of one of the view's elements.
            unsafe { self.queue.read(buffer, view.offset + offset, 8, &mut bytes)? };
        }
        Ok(bytes.try_into().map_or(0, i64::from_le_bytes))
    }

    /// The host waits for this answer. An assert on the device would not wait, but it would end the context.
    fn check_indices(&mut self, index: &View, size: u64) -> Result {
        let (index, builder) = (index.distinct(index.shape.len()), Builder::default());
        let (value, elements) = (builder.input(0, Class::I64), index.elements());
        let position = (0..index.shape.len()).fold(value.like(0.0), |position, dim| match index.shape[dim] {
            1 => position,
            size => position * builder.int(size as i64, Class::I64) + builder.coordinate(dim as u8),
        });
        let is_inside = value.ge(0.0) & value.lt(builder.int(size as i64, Class::I64));
        let program = builder.finish(&[position.unless(is_inside, builder.int(elements as i64, Class::I64))]);
        let first = View::dense(self.one_value, 0, DType::I64, &[]);
        self.fold(
            (&program, program.results()[0]),
            &index.shape,
            std::slice::from_ref(&index),
            Fold::Min,
            first.clone(),
        )?;
        let mut position = self.read_integer(&first, 0)? as u64;
        if position >= elements {
            return Ok(());
        }
        let steps = index.shape.iter().zip(&index.strides).rev().map(|(&size, &stride)| {
            let rest = position / size;
            std::mem::replace(&mut position, rest) % size * stride
        });
        Err(DeviceError::IndexOutOfBounds { index: self.read_integer(&index, steps.sum())?, size })
    }

    pub(crate) fn gather_lines(&mut self, [source, index, output]: [View; 3]) -> Result {
        if index.elements() == 0 {
            return Ok(());
        }
        self.check_indices(&index, source.length())?;
        let (shape, bytes) = (index.shape.clone(), source.dtype.size_bytes() as u64);
        let job = Job::new(&shape, Order::Following(2), vec![source.lines(), index, output], &[bytes]);
        self.run(Kernel::Gather, job.groups(), &job)
    }

    pub(crate) fn scatter_lines(&mut self, combine: Combine, [source, index, output]: [View; 3]) -> Result {
        if index.elements() == 0 {
            return Ok(());
        }
        self.check_indices(&index, output.length())?;
        let last = index.shape.len() - 1;
        let order = self.sort_lines(false, &index.distinct(last), None)?;
        let settings = [index.length(), source.dtype.size_bytes() as u64, (combine == Combine::Add).into()];
        // The source comes again at the end, whole, for the threads to follow.
        let streams = vec![
            source.lines(),
            index.lines(),
            order.lines(),
            output.lines(),
            View::coordinate(&index.shape, last),
            source,
        ];
        let job = Job::new(&index.shape, Order::Following(5), streams, &settings);
        self.run(Kernel::Scatter, job.groups(), &job)
    }

    /// Gives the sorting positions: in `target`, or with none in the scratch memory.
    pub(crate) fn sort_lines(&mut self, descending: bool, values: &View, target: Option<View>) -> Result<View> {
        let (bytes, length) = (values.elements().saturating_mul(8), values.length());
        let scratch = self.scratch(bytes.saturating_mul(2))?;
        let (mut runs, mut width, mut half) = (View::absent(), 1, 0);
        loop {
            let is_last = width >= length.div_ceil(2);
            let merged = target
                .clone()
                .filter(|_| is_last)
                .unwrap_or_else(|| View::dense(scratch, half * bytes, DType::I64, &values.shape));
            let counter = View::coordinate(&values.shape, values.shape.len() - 1);
            let streams = vec![values.lines(), runs.lines(), merged.lines(), counter];
            let job = Job::new(&values.shape, Order::RowMajor, streams, &[length, width, descending.into()]);
            self.run(Kernel::Merge, job.groups(), &job)?;
            if is_last {
                return Ok(merged);
            }
            (runs, width, half) = (merged, 2 * width, 1 - half);
        }
    }
}
