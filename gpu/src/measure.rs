//! Statistics and digest on the device.

use crate::Gpu;
use crate::driver::{GROUP, Kernel, Result};
use crate::inspect::{Given, Inputs};
use crate::job::{Job, Order, View};
use crate::report::{MOST_GROUPS, REPORT_BYTES, Request, class_of, seal};
use gradtape_kernels::{DType, DeviceError, Later, Measurement, Stats};

const ELEMENTS_FOR_A_THREAD: u64 = 16;

/// A complex element is two values.
fn as_real(mut view: View) -> View {
    let pairs = [(DType::C32, DType::F16), (DType::C64, DType::F32), (DType::C128, DType::F64)];
    if let Some((_, part)) = pairs.into_iter().find(|(complex, _)| *complex == view.dtype) {
        view.shape.push(2);
        view.strides.push(part.size_bytes() as u64);
        view.dtype = part;
    }
    view
}

/// What the digest takes any NaN for.
fn plain_nan(dtype: DType) -> u64 {
    match dtype {
        DType::F64 => 0x7ff8 << 48,
        DType::F32 => 0x7fc0 << 16,
        DType::BF16 => 0x7fc0,
        DType::F16 => 0x7e00,
        DType::F8E4M3Fn | DType::F8E5M2 => 0x7f,
        DType::F8E8M0Fnu => 0xff,
        _ => 0x80,
    }
}

impl Gpu {
    pub(crate) fn queue_tally(
        &mut self,
        view: View,
        inputs: &[Given],
        suspect: [bool; 3],
    ) -> Result<Later<Measurement>> {
        let (is_real, result, has_f64) = (!view.dtype.is_complex(), self.tallies, self.description.has_f64);
        let view = as_real(view);
        let (inputs, input_streams) = Inputs::of(&view.shape, if is_real { inputs } else { &[] });
        let (ticket, inputs) = (self.queue.ticket()?, is_real.then_some(inputs));
        let request = Request { ticket, dtype: view.dtype, values: view.elements(), has_f64, inputs };
        let groups = request.values.div_ceil(GROUP * ELEMENTS_FOR_A_THREAD).clamp(1, MOST_GROUPS);
        let [report, tallies] = [0, REPORT_BYTES as u64].map(|offset| View::dense(result, offset, DType::I64, &[]));
        let mut settings = [
            0,
            view.dtype.size_bytes() as u64,
            class_of(view.dtype) as u64,
            plain_nan(view.dtype),
            seal(ticket),
            suspect.into_iter().rfold(0, |bits, is_suspect| bits << 1 | u64::from(is_suspect)),
        ];
        let (shape, counter) = (view.shape.clone(), View::row_major(&view.shape));
        if groups > 1 {
            let streams = vec![view.clone(), tallies, counter.clone()];
            self.run(Kernel::Measure, groups, &Job::new(&shape, Order::Following(0), streams, &settings))?;
            settings[0] = groups;
        }
        let streams = [view, report, counter].into_iter().chain(input_streams).collect();
        self.run(Kernel::Measure, 1, &Job::new(&shape, Order::RowMajor, streams, &settings))?;
        // SAFETY: the kernel leaves the report at the start of that buffer.
        unsafe { self.queue.send_report(result, request) }
    }

    pub(crate) fn measure_now(&mut self, view: View) -> Result<Stats> {
        let later = self.queue_tally(view, &[], [false; 3])?;
        self.queue.wait()?;
        let damaged = || DeviceError::Invalid(format!("{} gave damaged statistics", self.description.name));
        later.get().map(|measurement| measurement.stats).ok_or_else(damaged)
    }
}
