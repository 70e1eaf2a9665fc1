//! Reading a tensor as the recording takes it, and meeting its storage.

use super::address;
use super::context::Context;
use super::dlpack::Described;
use super::regions::running_node;
use super::storages::addresses_of;
use gradtape_kernels::{DType, Layout};
use gradtape_recorder::format::Role;
use gradtape_recorder::record::Operand;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A layout's name, a shape, whether it is coalesced, and the tensors with its contents, the values last.
pub(super) type SparseParts<'py> = (String, Vec<i64>, bool, Vec<Bound<'py, PyAny>>);

pub(super) fn sparse_parts<'py>(
    tensor: &Bound<'py, PyAny>,
    cx: &Context<'_, 'py>,
) -> PyResult<Option<SparseParts<'py>>> {
    cx.ask("sparse_parts", (tensor,))?.extract()
}

#[derive(Default)]
pub(super) struct Tensors {
    /// Under a limit, a run on the meta device tells what would fit with no memory at all.
    reads_meta: bool,
    /// Lazily negated views come only from complex tensors, so until one is seen nothing is asked about them.
    saw_complex: bool,
    /// Tensor subclasses, and whether their own memory holds their values.
    plain_types: FxHashMap<usize, (Py<PyWeakrefReference>, bool)>,
    /// How often a parameter has turned up in a new storage, as after `.to()`.
    moves: u64,
    /// A model is being met for the first time, so its parameters are as they always were.
    is_adopting: bool,
}

impl Tensors {
    pub fn new(reads_meta: bool) -> Tensors {
        Tensors { reads_meta, ..Tensors::default() }
    }

    /// When this changes, a model's buffers will have moved too.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    fn is_plain<'py>(&mut self, kind: &Bound<'py, PyType>, cx: &Context<'_, 'py>) -> PyResult<bool> {
        let known = self.plain_types.get(&address(kind));
        if let Some(&(_, is_plain)) = known.filter(|(reference, _)| reference.bind(cx.py).upgrade().is_some()) {
            return Ok(is_plain);
        }
        let is_plain = cx.ask("is_plain", (kind,))?.extract()?;
        self.plain_types.insert(address(kind), (PyWeakrefReference::new(kind)?.unbind(), is_plain));
        Ok(is_plain)
    }

    /// A tensor's layout and its storage, without meeting that. `None` as for [`Tensors::operand`].
    #[inline]
    pub fn look_at<'py>(
        &mut self,
        tensor: &Bound<'py, PyAny>,
        cx: &Context<'_, 'py>,
    ) -> PyResult<Option<(Described, Bound<'py, PyAny>)>> {
        let (kind, bridge) = (tensor.get_type(), cx.bridge);
        if !kind.is(&bridge.tensor_type) && !kind.is(&bridge.parameter_type) && !self.is_plain(&kind, cx)? {
            return Ok(None);
        }
        let found = match bridge.exchange.describe(tensor) {
            None if self.reads_meta || running_node().is_some() => describe_meta(tensor, cx)?,
            found => found,
        };
        Ok(found.and_then(|found| Some((found, bridge.untyped_storage.of(tensor).ok()?))))
    }

    /// `None` for a tensor whose values are not in strided memory of its own: sparse, meta, quantized, a wrapper.
    pub fn operand<'py>(&mut self, tensor: &Bound<'py, PyAny>, cx: &mut Context<'_, 'py>) -> PyResult<Option<Operand>> {
        let (py, bridge) = (cx.py, cx.bridge);
        let Some((found, storage)) = self.look_at(tensor, cx)? else { return Ok(None) };
        let Ok(addresses) = addresses_of(&storage, bridge) else { return Ok(None) };
        let mut layout = Layout { dtype: found.dtype, shape: found.shape, strides: found.strides, offset: 0 };
        if found.address != addresses.start && layout.numel() > 0 {
            layout.offset = found.address.wrapping_sub(addresses.start) / found.dtype.size_bytes() as u64;
        }
        if layout.check().is_err() || (addresses.start == 0 && !addresses.is_empty() && !found.is_meta) {
            return Ok(None);
        }
        let handle = match cx.storages.handle(&storage, cx.recording) {
            Some(handle) => handle,
            None => {
                let is_near = found.on_cpu && bridge.reads_main_memory;
                let device = (!is_near).then(|| cx.devices.of(&storage, bridge, cx.recording)).transpose()?;
                let handle = cx.storages.add(&storage, addresses.end - addresses.start, device, cx.recording)?;
                if !bridge.storage_resizable.of(&storage)?.is_truthy()? {
                    cx.recording.storage_is_shared(handle);
                }
                handle
            }
        };
        cx.storages.pin(handle, storage, addresses, cx.recording);
        self.saw_complex |= layout.dtype.is_complex();
        let mut operand = Operand::plain(handle, layout);
        if self.saw_complex {
            operand.conjugated = tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
            operand.negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        }
        let role = cx.recording.role(handle);
        if role != Some(Role::Parameter)
            && bridge.is_parameter(tensor)
            && (role.is_none() || tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?)
        {
            self.name_parameter(tensor, operand.clone(), cx)?;
        }
        Ok(Some(operand))
    }

    /// The strided tensors that hold a tensor's contents: itself, a sparse one's parts with the values last, or none.
    pub fn operands<'py>(
        &mut self,
        tensor: &Bound<'py, PyAny>,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<SmallVec<[Operand; 1]>> {
        if let Some(operand) = self.operand(tensor, cx)? {
            return Ok(SmallVec::from_buf([operand]));
        }
        let parts = sparse_parts(tensor, cx)?.map(|(.., parts)| parts).unwrap_or_default();
        parts.iter().filter_map(|part| self.operand(part, cx).transpose()).collect()
    }

    /// The values of those among `objects` that are tensors.
    pub fn values_among<'py>(
        &mut self,
        objects: &[Bound<'py, PyAny>],
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Vec<Operand>> {
        let bridge = cx.bridge;
        let tensors = objects.iter().filter(|object| bridge.is_tensor(object));
        tensors.filter_map(|tensor| self.operands(tensor, cx).map(|mut parts| parts.pop()).transpose()).collect()
    }

    /// One that already has a name has been given new contents, as by `.to()` or by assigning to `.data`.
    fn name_parameter<'py>(
        &mut self,
        parameter: &Bound<'py, PyAny>,
        operand: Operand,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        let named: Option<(String, bool)> = cx.ask("name_parameter", (parameter,))?.extract()?;
        let Some((name, is_parameter)) = named else { return Ok(()) };
        if !is_parameter {
            cx.recording.label(operand, Role::OptimizerState, &name);
        } else if name.is_empty() || self.is_adopting {
            cx.recording.label(operand, Role::Parameter, &name);
        } else {
            self.moves += 1;
            cx.with_host(|recording, host| recording.new_state(operand, Role::Parameter, &name, host));
        }
        Ok(())
    }

    /// Labels a model's tensors. Each says whether it is a parameter.
    pub fn adopt<'py>(
        &mut self,
        tensors: Vec<(Bound<'py, PyAny>, bool, String)>,
        is_new: bool,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        let moves = self.moves;
        self.is_adopting = is_new;
        for (tensor, is_parameter, name) in tensors {
            for operand in self.operands(&tensor, cx)? {
                cx.recording.label(operand, if is_parameter { Role::Parameter } else { Role::Buffer }, &name);
            }
        }
        (self.moves, self.is_adopting) = (moves, false);
        Ok(())
    }
}

fn describe_meta<'py>(tensor: &Bound<'py, PyAny>, cx: &Context<'_, 'py>) -> PyResult<Option<Described>> {
    let told: Option<(String, Vec<u64>, Vec<u64>, u64)> = cx.ask("describe_meta", (tensor,))?.extract()?;
    Ok(told.and_then(|(dtype, shape, strides, address)| {
        let (dtype, shape, strides) = (DType::from_name(&dtype)?, shape.into(), strides.into());
        Some(Described { address, on_cpu: false, is_meta: true, dtype, shape, strides })
    }))
}
