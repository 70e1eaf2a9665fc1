//! What a thread is in the middle of: the modes that change what an op does, and where the op is.

use gradtape_kernels::DType;
use gradtape_recorder::format::{NameId, Phase};
use gradtape_recorder::record::OpNumber;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::LazyLock;

pub(crate) type Line = &'static Location<'static>;

/// A recorded op and its site.
pub(crate) type Link = (OpNumber, NameId);

/// A call of a module or a function that the thread is inside. Each distinct chain of them is made once.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub outer: Option<Interned<Place>>,
    pub line: Line,
    /// The path and class of the innermost module.
    pub module: Option<(Interned<String>, &'static str)>,
}

/// A value that exists once and for ever, so that its address stands for it.
#[derive(Debug)]
pub(crate) struct Interned<T: 'static>(pub &'static T);

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Interned<T> {}

impl<T> std::hash::Hash for Interned<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

type Table<T> = LazyLock<Mutex<FxHashSet<&'static T>>>;

fn intern<T: Eq + std::hash::Hash>(table: &Table<T>, value: T) -> Interned<T> {
    let mut table = table.lock();
    let known = table.get(&value).copied();
    Interned(known.unwrap_or_else(|| {
        let kept: &'static T = Box::leak(Box::new(value));
        table.insert(kept);
        kept
    }))
}

pub(crate) fn intern_text(text: String) -> Interned<String> {
    static TEXTS: Table<String> = LazyLock::new(Mutex::default);
    intern(&TEXTS, text)
}

/// A type's name, without its path or its parameters.
pub(crate) fn class_name<T: ?Sized>() -> &'static str {
    let full = std::any::type_name::<T>();
    full.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(full)
}

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub grad: bool,
    pub autocast: Option<DType>,
    /// An op is running, so the ops that it is built from are neither recorded nor differentiated.
    pub lowering: bool,
    pub place: Option<Interned<Place>>,
    pub phase: Phase,
    /// The autograd node that is running, and the op that it differentiates.
    pub node: Option<(&'static str, Option<Link>)>,
    /// The site of the call that began this backward pass.
    pub backward_site: Option<NameId>,
    pub recomputed: bool,
    pub scaler: bool,
}

thread_local! {
    static CURRENT: Cell<Context> = const {
        Cell::new(Context {
            grad: true,
            autocast: None,
            lowering: false,
            place: None,
            phase: Phase::Forward,
            node: None,
            backward_site: None,
            recomputed: false,
            scaler: false,
        })
    };
}

/// Puts the thread's context back when it is dropped.
pub(crate) struct Restore(Context, PhantomData<*const ()>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl Context {
    pub fn current() -> Context {
        CURRENT.get()
    }

    pub fn install(self) -> Restore {
        Restore(CURRENT.replace(self), PhantomData)
    }

    /// The current context, inside one more call. Ops in closures, which lose the caller's line, get it from here.
    #[track_caller]
    pub fn inside_call(module: Option<(Interned<String>, &'static str)>) -> Context {
        static PLACES: Table<Place> = LazyLock::new(Mutex::default);
        let context = Context::current();
        let module = module.or(context.place.and_then(|place| place.0.module));
        let place = Place { outer: context.place, line: Location::caller(), module };
        Context { place: Some(intern(&PLACES, place)), ..context }
    }

    /// The lines of the program that led to an op called at `line`, innermost first.
    pub fn lines(&self, line: Line) -> impl Iterator<Item = Line> + use<> {
        let places = std::iter::successors(self.place, |place| place.0.outer);
        std::iter::once(line).chain(places.map(|place| place.0.line)).filter(|line| !is_engines(line))
    }
}

fn is_engines(line: &Location) -> bool {
    let own_folder = file!().trim_end_matches("context.rs");
    line.file().starts_with(own_folder)
}

/// Runs `work` without building a graph.
///
/// ```
/// # use gradtape_engine::{DType, Device, Tensor, no_grad};
/// let weight = Tensor::ones(&[3], DType::F32, &Device::cpu())?.requiring_grad()?;
/// assert!(!no_grad(|| weight.mul(2.0))?.requires_grad());
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    with_grad(false, work)
}

/// Runs `work` with graphs being built or not, whatever the mode outside.
pub fn with_grad<T>(enabled: bool, work: impl FnOnce() -> T) -> T {
    let _mode = Context { grad: enabled, ..Context::current() }.install();
    work()
}

/// Runs `work` in mixed precision, by the rules of PyTorch's autocast for CUDA. `F32` or `F64` turns it off.
///
/// Matrix products and convolutions run in `dtype`. Softmax, norms, sums, losses and the functions that overflow
/// easily run in `f32`.
pub fn autocast<T>(dtype: DType, work: impl FnOnce() -> T) -> T {
    let autocast = matches!(dtype, DType::F16 | DType::BF16).then_some(dtype);
    let _mode = Context { autocast, ..Context::current() }.install();
    work()
}

/// Runs `work` as part of an op: unrecorded, with no graph and no autocast.
pub(crate) fn unobserved<T>(work: impl FnOnce() -> T) -> T {
    let _mode = Context { lowering: true, ..Context::current() }.install();
    work()
}
