//! A tensor's elements, computed by replay, and the summaries of them that can be drawn.

use crate::replay::{Backend, Cursor, EngineBackend, Operand, TorchBackend, keyframe_holding};
use crate::words::grouped;
use crate::{Error, Framework, Node, Place, unanswerable};
use gradtape_kernels::{Layout, Serial, Stats, View};
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::Kind;
use std::ffi::OsString;
use std::ops::Range;

const MOST_ELEMENTS: u64 = 1 << 27;
const MOST_BAD_POSITIONS: usize = 100_000;
const MOST_SAMPLED: u64 = 4093;
const BINS: usize = 64;

/// Gets the share of a replay that is done, and says whether to go on.
type Progress<'a> = &'a dyn Fn(f32) -> bool;

/// The events that are replayed for an op's values. They may begin many steps before it.
pub fn way_to(rank: &Rank, op: EventId) -> Option<Range<EventId>> {
    Some(keyframe_holding(rank, op)?.events.start..op)
}

/// Keeps a replay where it stopped, so that a later op of the same step costs only the ops between.
pub struct Replayer {
    python: Option<OsString>,
    /// The rank that each is in the middle of, the backend, and its place.
    running: Vec<(u32, Box<dyn Backend>, Option<Cursor>)>,
}

pub struct Values {
    /// Of the op that read or wrote them.
    pub place: Place,
    /// Row-major and dense.
    pub layout: Layout,
    pub bytes: Vec<u8>,
    pub stats: Stats,
    /// What the recording measured, where it did.
    pub recorded: Option<Stats>,
    /// Whether these are the recorded bits. `None` if the trace has no digest of this tensor.
    pub is_exact: Option<bool>,
    pub backend: Framework,
    /// The row-major positions of the first non-finite elements.
    pub bad: Vec<u64>,
    pub histogram: Histogram,
    /// The median magnitude of a sample of the elements that are finite and not 0.
    pub typical: Option<f64>,
}

/// Equal bins over the finite values.
#[derive(Debug)]
pub struct Histogram {
    pub low: f64,
    pub high: f64,
    pub counts: Vec<u64>,
}

/// A block of elements, by the one that matters most: a non-finite one, or else the largest in magnitude.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cell {
    pub value: f64,
    pub position: u64,
}

/// Two dimensions of a tensor, reduced to fit a picture.
#[derive(Debug)]
pub struct Plane {
    /// Rows and columns, of elements and of cells.
    pub elements: [u64; 2],
    pub size: [usize; 2],
    pub cells: Vec<Cell>,
}

impl Replayer {
    /// `python` runs what the engine cannot of a PyTorch trace.
    pub fn new(python: Option<OsString>) -> Replayer {
        Replayer { python, running: Vec::new() }
    }

    fn read(
        &mut self,
        framework: Framework,
        node: &Node,
        operand: Operand,
        progress: Progress,
    ) -> Result<Vec<u8>, Error> {
        self.running.retain(|(rank, ..)| *rank == node.rank.number);
        let at = self.running.iter().position(|(_, backend, _)| backend.framework() == framework);
        let (rank, mut backend, mut cursor) = match (at, framework, &self.python) {
            (Some(at), ..) => self.running.swap_remove(at),
            (None, Framework::Torch, Some(python)) => {
                (node.rank.number, Box::new(TorchBackend::new(python.clone(), Vec::new(), None)) as _, None)
            }
            (None, Framework::Torch, None) => return unanswerable("no Python was named"),
            (None, ..) => (node.rank.number, Box::new(EngineBackend::new(None)?) as _, None),
        };
        let bytes = Cursor::values_while(&mut cursor, node, operand, &mut *backend, progress);
        self.running.push((rank, backend, cursor));
        bytes
    }

    pub fn values(&mut self, node: &Node, operand: Operand, progress: Progress) -> Result<Values, Error> {
        let found = match operand {
            Operand::Input(index) => node.inputs.get(index).map(|input| (&input.tensor, node.input_stats(index))),
            Operand::Output(index) => node.outputs.get(index).map(|output| (&output.tensor, output.stats)),
        };
        let Some((tensor, recorded)) = found else { return unanswerable("the op has no such tensor") };
        let layout = Layout::contiguous(tensor.layout.dtype, &tensor.layout.shape);
        if layout.numel() > MOST_ELEMENTS {
            return unanswerable(format!("its {} elements are too many to show", grouped(layout.numel())));
        }
        let (backend, bytes) = match self.read(Framework::Engine, node, operand, progress) {
            Ok(bytes) => (Framework::Engine, bytes),
            Err(error) if Framework::of(node.rank) != Framework::Torch || !progress(0.0) => return Err(error),
            Err(first) => match self.read(Framework::Torch, node, operand, progress) {
                Ok(bytes) => (Framework::Torch, bytes),
                Err(second) if second.to_string() == first.to_string() => return Err(first),
                Err(second) => return unanswerable(format!("{first}; and with PyTorch, {second}")),
            },
        };
        let view = View::new(&bytes, &layout).ok().filter(|view| layout.numel() == 0 || view.get(0).is_some());
        let Some(view) = view else { return unanswerable(format!("{} elements cannot be shown", layout.dtype.name())) };
        let stats = view.stats(&Serial);
        let bad = if stats.is_finite() { Vec::new() } else { view.find(MOST_BAD_POSITIONS, |it| !it.is_finite()) };
        let mut counts = vec![0; BINS];
        // Halves, so that the widest range of an f64 does not overflow.
        let (low, width) = (stats.min / 2.0, stats.max / 2.0 - stats.min / 2.0);
        for value in (0..layout.numel()).filter_map(|flat| view.get(flat)).filter(|value| value.is_finite()) {
            let share = if width > 0.0 { (value / 2.0 - low) / width } else { 0.5 };
            counts[((share * BINS as f64) as usize).min(BINS - 1)] += 1;
        }
        let sampled = layout.numel().min(MOST_SAMPLED);
        let sample = (0..sampled).filter_map(|nth| view.get(nth * layout.numel() / sampled));
        let mut magnitudes: Vec<_> = sample.map(f64::abs).filter(|it| it.is_normal()).collect();
        magnitudes.sort_by(f64::total_cmp);
        let typical = magnitudes.get(magnitudes.len() / 2).copied();
        let digest = recorded.filter(|_| matches!(operand, Operand::Output(_))).map(|recorded| recorded.digest);
        let histogram = Histogram { low: stats.min, high: stats.max, counts };
        let is_exact = digest.map(|digest| digest == stats.digest);
        Ok(Values { place: node.place(), layout, bytes, stats, recorded, is_exact, backend, bad, histogram, typical })
    }
}

impl Values {
    pub fn get(&self, position: u64) -> Option<f64> {
        View::new(&self.bytes, &self.layout).ok()?.get(position)
    }

    /// Whether the replay has a kind of non-finite value that the recording lacks, or lacks one that it has.
    pub fn contradicts_recording(&self) -> bool {
        self.recorded.is_some_and(|recorded| !Kind::among(Some(&recorded)).eq(Kind::among(Some(&self.stats))))
    }

    /// The dimensions to show as rows and columns: the last two that are longer than 1.
    pub fn natural_axes(&self) -> [Option<usize>; 2] {
        let mut long = (0..self.layout.shape.len()).rev().filter(|&axis| self.layout.shape[axis] > 1);
        let columns = long.next();
        [long.next(), columns]
    }

    /// The plane through an element, in at most so many rows and columns.
    pub fn plane(&self, through: u64, axes: [Option<usize>; 2], most: [usize; 2]) -> Plane {
        let layout = &self.layout;
        let axes = axes.map(|axis| axis.filter(|&axis| axis < layout.shape.len()));
        let elements = axes.map(|axis| axis.map_or(1, |axis| layout.shape[axis]));
        let Some(view) = View::new(&self.bytes, layout).ok().filter(|_| through < layout.numel()) else {
            return Plane { elements, size: [0; 2], cells: Vec::new() };
        };
        let size = [0, 1].map(|side| elements[side].min(most[side].max(1) as u64) as usize);
        let strides = axes.map(|axis| axis.map_or(0, |axis| layout.strides[axis]));
        let mut origin = layout.unravel(through);
        axes.into_iter().flatten().for_each(|axis| origin[axis] = 0);
        let origin = layout.ravel(&origin);
        let mut cells: Vec<Option<Cell>> = vec![None; size[0] * size[1]];
        let cell_of = |side: usize, index: u64| (index * size[side] as u64 / elements[side]) as usize;
        for (row, column) in (0..elements[0]).flat_map(|row| (0..elements[1]).map(move |column| (row, column))) {
            let position = origin + row * strides[0] + column * strides[1];
            let (cell, value) = (&mut cells[cell_of(0, row) * size[1] + cell_of(1, column)], view.get(position));
            // In the total order a NaN's magnitude lies above an infinity's.
            let wins = |value: &f64| cell.is_none_or(|cell| value.abs().total_cmp(&cell.value.abs()).is_gt());
            *cell = value.filter(wins).map(|value| Cell { value, position }).or(*cell);
        }
        Plane { elements, size, cells: cells.into_iter().map(Option::unwrap_or_default).collect() }
    }
}
