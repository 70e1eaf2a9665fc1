//! The tree of a model's parts, with the tensors that each owns.

use crate::context::{Context, Interned, Restore, class_name, intern_text};
use crate::error::ensure;
use crate::{DType, Device, Result, Tensor, load_tensors, no_grad, save_tensors};
use gradtape_recorder::format::{Phase, Role};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A named part of a model, with its parameters, buffers and children. Clones are the same module.
#[derive(Clone)]
pub struct Module {
    part: Arc<Part>,
    device: Device,
    dtype: DType,
}

struct Part {
    path: Interned<String>,
    /// The same for all the modules of one root.
    root: usize,
    is_training: AtomicBool,
    /// By full name.
    tensors: Mutex<Vec<(String, Tensor)>>,
    children: Mutex<Vec<Module>>,
}

/// While this lives, the thread's ops belong to a module. See [`Module::enter`].
#[must_use = "the module is left as soon as this is dropped"]
pub struct Inside {
    _restore: Restore,
}

impl Module {
    fn new(path: String, root: usize, is_training: bool, device: &Device, dtype: DType) -> Module {
        let (tensors, children) = Default::default();
        let part = Part { path: intern_text(path), root, is_training: is_training.into(), tensors, children };
        Module { part: Arc::new(part), device: device.clone(), dtype }
    }

    /// The top of a new model, in `f32` and in training mode.
    pub fn root(device: &Device) -> Module {
        static ROOTS: AtomicUsize = AtomicUsize::new(0);
        Module::new(String::new(), ROOTS.fetch_add(1, Ordering::Relaxed), true, device, DType::F32)
    }

    /// The same module, where parameters and children that are added from now on have this dtype.
    pub fn with_dtype(self, dtype: DType) -> Module {
        Module { dtype, ..self }
    }

    fn full_name(&self, name: impl std::fmt::Display) -> String {
        if self.path().is_empty() { name.to_string() } else { format!("{}.{name}", self.path()) }
    }

    /// The part of this name or number, which is made if it is new.
    pub fn child(&self, name: impl std::fmt::Display) -> Module {
        let (path, mut children) = (self.full_name(name), self.part.children.lock());
        let known = children.iter().find(|child| child.path() == path).cloned();
        let new = || {
            children.push_mut(Module::new(path, self.part.root, self.is_training(), &self.device, self.dtype)).clone()
        };
        known.unwrap_or_else(new).with_dtype(self.dtype)
    }

    /// As in `blocks.0.attention`. The root's is empty.
    pub fn path(&self) -> &str {
        self.part.path.0
    }

    /// Where its tensors live.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// That of its parameters.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    fn register(&self, name: &str, role: Role, tensor: Tensor) -> Result<Tensor> {
        let (name, mut tensors) = (self.full_name(name), self.part.tensors.lock());
        ensure!(
            tensors.iter().all(|(known, _)| *known != name),
            "the model has a {name} already: give each layer its own child"
        );
        ensure!(tensor.device().is(&self.device), "{name} must be on the model's device");
        tensor.label(role, &name);
        Ok(tensors.push_mut((name, tensor)).1.clone())
    }

    /// Adds a parameter that starts with these values, in the module's dtype.
    #[track_caller]
    pub fn parameter(&self, name: &str, initial: &Tensor) -> Result<Tensor> {
        let own = if initial.dtype() == self.dtype { initial.copy()? } else { initial.to_dtype(self.dtype)? };
        self.register(name, Role::Parameter, own.requiring_grad()?)
    }

    /// Adds a tensor that is saved with the model, and has no gradient.
    #[track_caller]
    pub fn buffer(&self, name: &str, initial: &Tensor) -> Result<Tensor> {
        self.register(name, Role::Buffer, initial.detach()?.copy()?)
    }

    /// Drawn in `f32`, so that models of all dtypes start alike.
    #[track_caller]
    pub(super) fn uniform(&self, name: &str, shape: &[i64], bound: f64) -> Result<Tensor> {
        let values = Tensor::zeros(shape, DType::F32, &self.device)?;
        values.uniform_(-bound, bound)?;
        self.parameter(name, &values)
    }

    #[track_caller]
    pub(super) fn constant(&self, name: &str, size: i64, value: f64) -> Result<Tensor> {
        self.parameter(name, &Tensor::full(&[size], value, DType::F32, &self.device)?)
    }

    /// Its parameters and buffers and those of all its children, by their names from here.
    #[doc(alias = "state_dict")]
    pub fn named_tensors(&self) -> Vec<(String, Tensor)> {
        let (mut found, mut unseen) = (Vec::new(), vec![self.clone()]);
        while let Some(module) = unseen.pop() {
            let tensors = module.part.tensors.lock();
            let relative = |name: &str| name[self.full_name("").len()..].to_owned();
            found.extend(tensors.iter().map(|(name, tensor)| (relative(name), tensor.clone())));
            unseen.extend(module.part.children.lock().iter().rev().cloned());
        }
        found
    }

    /// Its parameters and those of all its children.
    pub fn parameters(&self) -> Vec<Tensor> {
        self.named_tensors().into_iter().map(|(_, tensor)| tensor).filter(Tensor::requires_grad).collect()
    }

    /// Whether dropout drops, and batch norm uses the batch's statistics.
    pub fn is_training(&self) -> bool {
        self.part.is_training.load(Ordering::Relaxed)
    }

    /// Sets the mode of this module and all its children: PyTorch's `train` and `eval`.
    pub fn set_training(&self, is_training: bool) {
        self.part.is_training.store(is_training, Ordering::Relaxed);
        self.part.children.lock().iter().for_each(|child| child.set_training(is_training));
    }

    /// Call this first in a `forward`, with the layer's type, and keep the result to its end. A recording then gives
    /// the ops in between this module's path and that type's name.
    #[track_caller]
    pub fn enter<T: ?Sized>(&self) -> Inside {
        let outside = Context::current();
        if outside.phase == Phase::Forward && outside.place.is_none_or(|place| place.0.module.is_none()) {
            self.device.note_model_call(Arc::as_ptr(&self.part) as usize, self.part.root);
        }
        self.build::<T>()
    }

    /// The same for a constructor, which is no call of the model.
    #[track_caller]
    pub(super) fn build<T: ?Sized>(&self) -> Inside {
        Inside { _restore: Context::inside_call(Some((self.part.path, class_name::<T>()))).install() }
    }

    /// Writes [`named_tensors`](Module::named_tensors) as a safetensors file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save_tensors(&self.named_tensors(), path)
    }

    /// Takes every parameter and buffer from a safetensors file. Returns the names in it that the model lacks.
    #[track_caller]
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        let path = path.as_ref();
        self.assign(load_tensors(path, &self.device)?).map_err(|error| error.within(path.display()))
    }

    /// Takes every parameter and buffer from these, cast to its dtype. Returns the names that the model lacks.
    ///
    /// If one is missing or has another shape, nothing changes.
    #[doc(alias = "load_state_dict")]
    #[track_caller]
    pub fn assign(&self, mut values: BTreeMap<String, Tensor>) -> Result<Vec<String>> {
        let _here = Context::inside_call(None).install();
        let own = self.named_tensors();
        for (name, tensor) in &own {
            let example =
                values.keys().next().map_or("none at all".to_owned(), |other| format!("names such as {other}"));
            ensure!(values.contains_key(name), "there is no tensor {name}; there are {example}");
            ensure!(
                values[name].shape() == tensor.shape(),
                "{name} is {:?}, and the model's is {tensor:?}",
                values[name]
            );
        }
        for (name, tensor) in &own {
            no_grad(|| values.remove(name).map_or(Ok(()), |value| tensor.copy_(&value)))?;
        }
        Ok(values.into_keys().collect())
    }
}
