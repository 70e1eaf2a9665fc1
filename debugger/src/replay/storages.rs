//! A trace's storages on one of the engine's devices, each as recorded or with its floats widened.

use gradtape_engine::{Device, Result, Tensor as Live, raw};
use gradtape_kernels::{DType, Layout};
use gradtape_recorder::format::{Effect, Event, EventId, Output, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

struct Slot {
    /// Any view of it.
    memory: Live,
    /// The real dtype that the trace last viewed it as, if its elements are held wider than that.
    widened_from: Option<DType>,
}

pub(super) struct Storages {
    device: Device,
    /// No float is held narrower than this.
    wide: Option<DType>,
    slots: FxHashMap<EventId, Slot>,
}

/// All of a storage, as a vector.
fn elements(memory: &Live, dtype: DType) -> Result<Live> {
    raw::view(memory, &Layout::contiguous(dtype, &[raw::storage_bytes(memory) / dtype.size_bytes() as u64]))
}

impl Storages {
    pub fn new(device: &Device, wide: Option<DType>) -> Storages {
        Storages { device: device.clone(), wide, slots: FxHashMap::default() }
    }

    pub fn is_widened(&self) -> bool {
        self.wide.is_some()
    }

    pub fn held_as(&self, dtype: DType) -> DType {
        let wide = self.wide.map(|wide| if dtype.is_complex() { wide.complex() } else { wide });
        wide.filter(|wide| dtype.is_float() && dtype.size_bytes() < wide.size_bytes()).unwrap_or(dtype)
    }

    fn widened_from(&self, dtype: DType) -> Option<DType> {
        (self.held_as(dtype) != dtype).then_some(dtype.component())
    }

    fn layout(&self, recorded: &Layout) -> Layout {
        // The engine only passes these along.
        let dtype = if recorded.dtype == DType::U64 { DType::I64 } else { self.held_as(recorded.dtype) };
        Layout { dtype, ..recorded.clone() }
    }

    pub fn clear(&mut self) {
        self.slots.clear();
    }

    pub fn remove(&mut self, id: EventId) {
        self.slots.remove(&id);
    }

    /// A storage of at least `bytes`, as the trace counts them. One that no op has made here gets its recorded size, so
    /// it seldom has to grow.
    fn sized(&mut self, rank: &Rank, id: EventId, bytes: u64, widened_from: Option<DType>) -> Result<Live> {
        let mut old = self.slots.get(&id).map(|slot| slot.memory.clone());
        if let Some(slot) = self.slots.get(&id).filter(|slot| slot.widened_from != widened_from) {
            let narrowing = slot.widened_from.map(|narrow| (self.held_as(narrow), narrow));
            let mut casts = narrowing.into_iter().chain(widened_from.map(|narrow| (narrow, self.held_as(narrow))));
            old =
                Some(casts.try_fold(slot.memory.clone(), |memory, (from, to)| elements(&memory, from)?.to_dtype(to))?);
        }
        let factor = widened_from.map_or(1, |narrow| self.held_as(narrow).size_bytes() / narrow.size_bytes()) as u64;
        let old_bytes = old.as_ref().map_or(0, raw::storage_bytes) / factor;
        let memory = match old {
            Some(old) if old_bytes >= bytes => old,
            old => {
                let size = match rank.event(id).as_deref() {
                    Some(&Event::Storage { bytes: recorded, .. }) if recorded >= bytes => recorded,
                    _ => bytes.max(old_bytes.saturating_mul(2)),
                };
                let grown = raw::storage(size.saturating_mul(factor), &self.device)?;
                if let Some(old) = old {
                    let old = elements(&old, DType::U8)?;
                    raw::copy(&old, &raw::view(&grown, raw::layout(&old))?)?;
                }
                grown
            }
        };
        self.slots.insert(id, Slot { memory: memory.clone(), widened_from });
        Ok(memory)
    }

    /// Makes room for a tensor. That may move its storage, and so leave earlier views behind.
    pub fn reserve(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Live> {
        self.sized(rank, tensor.storage, tensor.layout.span().end, self.widened_from(tensor.layout.dtype))
    }

    pub fn view(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Live> {
        raw::view(&self.reserve(rank, tensor)?, &self.layout(&tensor.layout))
    }

    /// Overwrites part of a storage with bytes from the trace.
    pub fn write(&mut self, rank: &Rank, id: EventId, offset: u64, bytes: &[u8]) -> Result<()> {
        let widened_from = self.slots.get(&id).and_then(|slot| slot.widened_from);
        let memory = self.sized(rank, id, offset.saturating_add(bytes.len() as u64), widened_from)?;
        let Some(narrow) = widened_from else { return raw::write(&memory, offset, bytes) };
        let values = elements(&Live::from_slice(bytes, &[-1], &self.device)?, narrow)?;
        let place = Layout { offset: offset / narrow.size_bytes() as u64, ..self.layout(raw::layout(&values)) };
        raw::copy(&values, &raw::view(&memory, &place)?)
    }

    /// Puts a result where later ops will look for it, in the recorded layout.
    pub fn put(&mut self, rank: &Rank, output: &Output, result: &Live) -> Result<()> {
        let Tensor { storage, layout, .. } = &output.tensor;
        if output.effect == Effect::Written || *raw::layout(result) != self.layout(layout) {
            return raw::copy(result, &self.view(rank, &output.tensor)?);
        }
        self.slots.insert(*storage, Slot { memory: result.clone(), widened_from: self.widened_from(layout.dtype) });
        Ok(())
    }
}
