//! Ops by their ATen names, and memory by its bytes: what a replay needs. This is no part of the stable API.

pub use crate::allocator::{Allocator, PaperDriver};
pub use crate::dispatch::{Op, Value};
pub use crate::record::{embed_source, parse_size, typed_path};

use crate::context::unobserved;
use crate::device::Generator;
use crate::error::{ensure, error};
use crate::record::{DTYPE_NAMES, GENERATOR_BYTES};
use crate::{DType, Device, Result, Tensor, launch, shape};
use gradtape_kernels::{Address, Class, Layout, Stats};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// Keywords of ATen that say where or how a result lies, and nothing about its values.
const PLACEMENT_KEYWORDS: [&str; 6] = ["layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"];

/// Every op as it is defined, without the twins that work in place.
pub fn ops() -> impl Iterator<Item = &'static Op> {
    crate::ops::all().flat_map(Op::overloads)
}

/// The op of a name such as `aten.add_.Tensor`.
pub fn op(name: &str) -> Option<&'static Op> {
    static BY_NAME: LazyLock<FxHashMap<&str, &Op>> = LazyLock::new(|| ops().map(|op| (op.name(), op)).collect());
    BY_NAME.get(name).copied().or_else(|| {
        let (packet, overload) = name.rsplit_once("_.")?;
        let op = BY_NAME.get(format!("{packet}.{overload}").as_str())?;
        (!op.is_view && !op.is_in_place && op.parameters[0].name == "self").then(|| op.in_place())
    })
}

/// The dtype that PyTorch calls `float32`, say.
pub fn dtype(name: &str) -> Option<DType> {
    DTYPE_NAMES.iter().find(|(_, known)| *known == name).map(|(dtype, _)| *dtype)
}

impl Op {
    /// Puts named arguments in order, and fills in defaults.
    pub fn bind(&self, named: Vec<(&str, Value)>) -> Result<Vec<Value>> {
        let mut values: Vec<_> = self.parameters.iter().map(|parameter| parameter.default.clone()).collect();
        for (name, value) in named {
            match self.position(name) {
                Some(at) => values[at] = Some(value),
                None if PLACEMENT_KEYWORDS.contains(&name) => {}
                None => return Err(error!("the engine's {} takes no {name}", self.name())),
            }
        }
        let lacking = |name| error!("{} lacks its argument {name}", self.name());
        values.into_iter().zip(&self.parameters).map(|(value, of)| value.ok_or_else(|| lacking(of.name))).collect()
    }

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

/// Sets the generator to a state from one of the engine's traces.
pub fn restore_generator(device: &Device, state: &[u8]) -> Result<()> {
    let state: [u8; GENERATOR_BYTES] =
        state.try_into().map_err(|_| error!("the generator's state is not the engine's"))?;
    let [seed, draw] = bytemuck::cast::<_, [u64; 2]>(state).map(u64::from_le);
    device.lock().generator = Generator { seed, draw };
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
    ensure!(Class::of(layout.dtype).is_some(), "the engine does not compute with {}", layout.dtype);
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

/// The elements in row-major order.
pub fn read(tensor: &Tensor) -> Result<Vec<u8>> {
    tensor.to_bytes()
}

/// Statistics and digest.
pub fn measure(tensor: &Tensor) -> Result<Stats> {
    let stats = tensor.device().lock().kernels.measure(&tensor.operand());
    Ok(stats?)
}
