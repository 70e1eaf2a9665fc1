//! A device: its kernels, its memory, its generator and its recording.

mod recorder;
mod state;

pub use recorder::embed_source;
pub(crate) use recorder::{Locked, device_facts, say};
pub(crate) use state::{Generator, State};

use crate::Result;
use crate::allocator::{Block, Memory};
use crate::conventions::Conventions;
use gradtape_kernels::{self as kernels, Address, Cpu, Segment, Simd};
use gradtape_recorder::record::Recording;
use parking_lot::{Mutex, MutexGuard};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Draws that one random op may use.
const DRAWS_PER_OP: u64 = 2;

/// Where tensors live and ops run. Clones are the same device.
///
/// Each has its own memory limit, random numbers and recording. Any thread may use it, and ops take turns.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

pub(crate) struct WeakDevice(std::sync::Weak<Shared>);

impl WeakDevice {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// It gives up if another thread is in the middle of a long kernel.
    pub fn close_recording(&self) {
        let Some(shared) = self.0.upgrade() else { return };
        if let Some(mut state) = shared.state.try_lock_for(std::time::Duration::from_secs(5)) {
            state.close_recording();
        }
    }
}

struct Shared {
    /// Held for one kernel, one allocation or one call to the recorder. No tensor may be dropped under it.
    state: Mutex<State>,
    /// Spares a run that is not recorded from taking the lock to find out.
    records: AtomicBool,
}

/// Systems promise more memory than they have and kill whoever uses it, so the allocator must stop by itself.
fn main_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return u64::MAX };
    system.refresh_memory();
    let bytes = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    if bytes == 0 { u64::MAX } else { bytes.saturating_add(system.total_swap()) }
}

/// What this process could still take of that, on a system that kills for more.
pub fn free_main_memory() -> u64 {
    let Ok(mut system) = sysinfo::System::new() else { return u64::MAX };
    system.refresh_memory();
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    in_container.into_iter().chain([system.available_memory()]).filter(|&bytes| bytes > 0).min().unwrap_or(u64::MAX)
}

impl Device {
    /// The processor, with a thread for each core. [`Flags`](crate::Flags) offers more.
    pub fn cpu() -> Device {
        Device::cpu_with(None, Simd::best())
    }

    pub(crate) fn cpu_with(threads: Option<usize>, simd: Simd) -> Device {
        let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        Device::with_kernels(Box::new(Cpu::new(threads, simd)))
    }

    /// The device of a name: `cpu`, `gpu`, `cuda:N` or `opencl:N`, in any case.
    ///
    /// A GPU is refused unless a self-test gives the CPU's bits.
    pub fn open(name: &str) -> Result<Device> {
        if gradtape_gpu::plain_name(name) == "cpu" {
            return Ok(Device::cpu());
        }
        let gpu = gradtape_gpu::open(name).map_err(|cause| crate::error::error!(Device: "{cause}"))?;
        Ok(Device::with_kernels(Box::new(gpu)))
    }

    pub(crate) fn with_kernels(kernels: Box<dyn kernels::Device>) -> Device {
        let capacity = kernels.memory_bytes().unwrap_or_else(main_memory);
        let state = State::new(kernels, capacity);
        Device(Arc::new(Shared { state: Mutex::new(state), records: AtomicBool::new(false) }))
    }

    /// Restarts the random numbers, as `torch.manual_seed` does. A new device begins from seed 0.
    pub fn seed(&self, seed: u64) {
        self.set_random_state([seed, 0]);
    }

    /// Where the random numbers stand, for a checkpoint.
    pub fn random_state(&self) -> [u64; 2] {
        let Generator { seed, draw } = self.lock().generator;
        [seed, draw]
    }

    /// Goes on from a [`random_state`](Device::random_state).
    pub fn set_random_state(&self, [seed, draw]: [u64; 2]) {
        self.lock().generator = Generator { seed, draw };
    }

    /// Returns when all ops so far are done. A GPU only queues them, so this is where its errors may show.
    pub fn synchronize(&self) -> Result<()> {
        let state = &mut *self.lock();
        state.take_fault()?;
        Ok(state.kernels.wait()?)
    }

    /// How much memory is in use.
    pub fn memory(&self) -> Memory {
        self.lock().allocator.memory()
    }

    /// From now on, a tensor that would take reserved memory past this is an [`OutOfMemory`] error.
    ///
    /// [`OutOfMemory`]: crate::ErrorKind::OutOfMemory
    pub fn set_memory_limit(&self, bytes: u64) {
        self.lock().allocator.set_capacity(bytes);
    }

    /// Gives cached memory back to the system, as `torch.cuda.empty_cache` does.
    pub fn release_cache(&self) {
        let state = &mut *self.lock();
        state.allocator.release_cache(&mut state.kernels);
        state.note_allocator_steps(None);
    }

    pub(crate) fn downgrade(&self) -> WeakDevice {
        WeakDevice(Arc::downgrade(&self.0))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// The device must be new, so that the trace has every allocation.
    pub(crate) fn begin_recording(&self, recording: Recording, recheck_share: f64) {
        self.lock().begin_recording(recording, recheck_share);
        self.0.records.store(true, Ordering::Relaxed);
    }

    /// Does `work` if there is a recording.
    pub(crate) fn record<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> Option<T> {
        if self.0.records.load(Ordering::Relaxed) { self.lock().record(work) } else { None }
    }

    /// Completes the trace now, and says if it could not be written. Otherwise that happens when the device and all its
    /// tensors have been dropped. Later ops run unrecorded.
    pub fn finish_recording(&self) -> Result<()> {
        self.0.records.store(false, Ordering::Relaxed);
        self.lock().end_recording(None)
    }

    pub(crate) fn is(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn next_draw(&self) -> Generator {
        let generator = &mut self.lock().generator;
        std::mem::replace(generator, Generator { draw: generator.draw.wrapping_add(DRAWS_PER_OP), ..*generator })
    }

    pub(crate) fn conventions(&self) -> Conventions {
        self.lock().conventions
    }

    pub(crate) fn allocate(&self, bytes: u64) -> Result<Arc<Storage>> {
        let block = if bytes == 0 { None } else { Some(self.lock().allocate(bytes)?) };
        Ok(Arc::new(Storage { device: self.clone(), block, bytes, version: AtomicU64::new(0), seen: Mutex::default() }))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.lock().kernels.name();
        f.pad(&name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The memory that a tensor and its views share.
pub(crate) struct Storage {
    pub device: Device,
    /// `None` if it has no bytes.
    pub block: Option<Block>,
    pub bytes: u64,
    version: AtomicU64,
    /// What the recording knows it as, once a recorded op has met it.
    pub seen: Mutex<Option<gradtape_recorder::record::Handle>>,
}

impl Storage {
    pub fn address(&self) -> Address {
        self.block.map_or(Address { segment: Segment(u64::MAX), offset: 0 }, |block| block.address)
    }

    /// How many ops have written to it in place.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    pub fn count_write(&self) {
        self.version.fetch_add(1, Ordering::Relaxed);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let state = &mut *self.device.lock();
        if let Some(block) = self.block {
            state.allocator.free(block.id);
        }
        state.note_free(self.seen.get_mut().take());
    }
}
