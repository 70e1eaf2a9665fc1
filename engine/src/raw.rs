//! Ops by their ATen names, and memory by its bytes: what a replay needs. This is no part of the stable API.

pub use crate::allocator::{Allocator, PaperDriver};
pub use crate::device::{embed_source, free_main_memory};
pub use crate::dispatch::{Op, Value};
pub use crate::output::{Output, OutputError, STAMP};
pub use crate::record::{parse_max_size, parse_share, parse_size, parse_step, typed_dtype, typed_path};
pub use crate::recorded::{Lowered, complex_ops};
pub use gradtape_gpu::plain_name as plain_device_name;

use crate::context::unobserved;
use crate::conventions::Conventions;
use crate::device::Generator;
use crate::error::{ensure, error};
use crate::record::{DTYPE_NAMES, GENERATOR_BYTES};
use crate::{DType, Device, Result, Tensor, launch, shape};
use gradtape_kernels::{Address, Fold, Layout, Stats};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// Every op as it is defined, without the twins that work in place.
pub fn ops() -> impl Iterator<Item = &'static Op> {
    crate::ops::all().flat_map(Op::overloads).chain(replayed_ops())
}

/// Those of [`ops`] that are there only for PyTorch's traces.
pub fn replayed_ops() -> impl Iterator<Item = &'static Op> {
    crate::ops::replayed::all().flat_map(Op::overloads)
}

/// Whether there are ops for tensors of a dtype.
pub fn computes_with(dtype: DType) -> bool {
    crate::tensor::has_real_ops(dtype.component())
}

/// Where releases of PyTorch differ, the device's ops do from now on as this version does.
pub fn follow_torch(device: &Device, version: &str) {
    device.lock().conventions = Conventions::of_torch(version);
}

/// The op of a name such as `aten.add_.Tensor`.
pub fn op(name: &str) -> Option<&'static Op> {
    static BY_NAME: LazyLock<FxHashMap<&str, &Op>> = LazyLock::new(|| ops().map(|op| (op.name(), op)).collect());
    BY_NAME.get(name).copied().or_else(|| {
        let (packet, overload) = name.rsplit_once("_.")?;
        let op = BY_NAME.get(format!("{packet}.{overload}").as_str())?;
        op.can_work_in_place().then(|| op.in_place())
    })
}

/// The dtype that PyTorch calls `float32`, say.
pub fn dtype(name: &str) -> Option<DType> {
    DTYPE_NAMES.iter().find(|(_, known)| *known == name).map(|(dtype, _)| *dtype)
}

impl Op {
    /// Calls it with what [`bind`](Op::bind) gave. Returns its result, and its outputs as a trace lists them.
    pub fn run(&'static self, device: &Device, values: Vec<Value>) -> Result<(Value, Vec<Tensor>)> {
        let args = crate::dispatch::Args { op: self, values, device: device.clone(), generator: Generator::default() };
        let written = args.accesses().filter(|(_, access)| access.writes()).map(|(tensor, _)| tensor.clone());
        let written: Vec<_> = written.collect();
        let result = self.call(Some(device), args.values)?;
        let outputs = result.tensors().filter(|_| !self.is_in_place).cloned().chain(written).collect();
        Ok((result, outputs))
    }
}

/// An error without the line of Rust that it came from.
pub fn message(error: &crate::Error) -> &str {
    error.message()
}

/// What [`Flags::open`](crate::Flags::open) gives, on kernels of the caller's own.
pub fn open_on(kernels: Box<dyn gradtape_kernels::Device>, flags: &crate::Flags) -> Result<Device> {
    flags.set_up(Device::with_kernels(kernels))
}

/// Sets the generator to a state from one of the engine's traces.
pub fn restore_generator(device: &Device, state: &[u8]) -> Result<()> {
    let state: [u8; GENERATOR_BYTES] =
        state.try_into().map_err(|_| error!("the generator's state is not the engine's"))?;
    device.set_random_state(bytemuck::cast::<_, [u64; 2]>(state).map(u64::from_le));
    Ok(())
}

/// A storage with arbitrary contents, as a tensor of bytes.
pub fn storage(bytes: u64, device: &Device) -> Result<Tensor> {
    Tensor::unwritten(&[bytes.min(i64::MAX as u64) as i64], DType::U8, device)
}

/// The size of a tensor's storage.
pub fn storage_bytes(tensor: &Tensor) -> u64 {
    tensor.storage().bytes
}

/// Where a tensor's elements lie in its storage.
pub fn layout(tensor: &Tensor) -> &Layout {
    tensor.layout()
}

/// Any view of a tensor's storage.
pub fn view(tensor: &Tensor, layout: &Layout) -> Result<Tensor> {
    ensure!(computes_with(layout.dtype), "the engine does not compute with {}", layout.dtype);
    let layout = shape::checked(layout.clone())?;
    ensure!(layout.span().end <= tensor.storage().bytes, "{layout} reaches past the end of its storage");
    Ok(tensor.with_layout(layout))
}

/// Overwrites part of a tensor's storage.
pub fn write(tensor: &Tensor, offset: u64, bytes: &[u8]) -> Result<()> {
    let fits = offset.checked_add(bytes.len() as u64).is_some_and(|end| end <= tensor.storage().bytes);
    ensure!(fits, "a value reaches past the end of its storage");
    let start = tensor.storage().address();
    if !bytes.is_empty() {
        tensor.device().lock().kernels.write(Address { offset: start.offset + offset, ..start }, bytes)?;
    }
    Ok(())
}

/// Copies elements, with no op.
pub fn copy(from: &Tensor, into: &Tensor) -> Result<()> {
    unobserved(|| launch::copy(from, into))
}

/// A copy with the signs that PyTorch leaves pending in a lazily conjugated or negated tensor.
pub fn resolved(tensor: &Tensor, conjugated: bool, negated: bool) -> Result<Tensor> {
    each_part(tensor, |part, values| {
        let flips = negated != (conjugated && part == 1);
        launch::compute([values], values.dtype(), |[x]| if flips { -x } else { x })
    })
}

/// A new tensor from the real and the imaginary part, which are numbered, or from a real tensor as it is.
fn each_part(tensor: &Tensor, change: impl Fn(u64, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    if !tensor.dtype().is_complex() {
        return unobserved(|| change(0, tensor));
    }
    let [re, im] = tensor.parts();
    unobserved(|| launch::join(&change(0, &re)?, &change(1, &im)?))
}

/// A contiguous copy, with no op.
pub fn duplicate(tensor: &Tensor) -> Result<Tensor> {
    unobserved(|| launch::duplicate(tensor))
}

/// The elements in row-major order.
pub fn read(tensor: &Tensor) -> Result<Vec<u8>> {
    tensor.to_bytes()
}

/// Statistics and digest.
pub fn measure(tensor: &Tensor) -> Result<Stats> {
    tensor.measure()
}

/// A copy with normal noise on each float: `absolute`, and `relative` times the value. Each `draw` gives other noise.
/// Values stay finite or not as they were, and with `is_positive` none becomes negative.
pub fn jittered(tensor: &Tensor, [absolute, relative]: [f64; 2], is_positive: bool, draw: u64) -> Result<Tensor> {
    let (dtype, largest) = (tensor.dtype().component(), tensor.dtype().largest());
    each_part(tensor, |part, values| {
        launch::compute([values], dtype, |[x]| {
            if !dtype.is_float() {
                return x;
            }
            let uniform = |number| x.builder().random(draw, 3 * part + number, x.class());
            let noise = (uniform(0) + uniform(1) + uniform(2) - 1.5) * 2.0;
            let moved = noise.mul_add(x.abs().mul_add(relative, absolute), x).max(-largest).min(largest);
            x.unless(x.abs().le(largest), if is_positive { moved.abs() } else { moved })
        })
    })
}

/// The RMS of the difference between two tensors as a share of that of the greater, over the elements that are finite
/// in both. `peak` bounds those. It is computed in the dtype of `exact`.
pub fn relative_error(rough: &Tensor, exact: &Tensor, peak: f64) -> Result<f64> {
    if exact.dtype().is_complex() {
        let [rough, exact] = [rough, exact].map(|tensor| unobserved(|| Tensor::stack(&tensor.parts(), 0)));
        return relative_error(&rough?, &exact?, peak);
    }
    let (all, sums) = (vec![true; exact.rank()], [(Fold::Sum, exact.dtype()); 2]);
    let [error, size] = unobserved(|| {
        launch::fold([rough, exact], &all, sums, |[rough, exact]| {
            let (rough, is_finite) = (rough.cast(exact.class()), (rough * 0.0 + exact * 0.0).eq(0.0));
            let [rough, exact] = [rough, exact].map(|x| x.like(0.0).unless(is_finite, x / peak));
            [(rough - exact) * (rough - exact), (rough * rough).max(exact * exact)]
        })
    })?;
    let (error, size) = (error.item()?, size.item()?);
    Ok(if size > 0.0 { (error / size).sqrt() } else { 0.0 })
}
