//! Runs a compiled program on one tile of elements at a time.

use smallvec::SmallVec;

use super::arithmetic::Arithmetic;
use super::chain::{Chain, Id, Link};
use super::copy::{Copier, Grid, Transfer};
use super::loops::{Buffers, Loop};
use super::random::{Draws, Generator};
use super::tensor::Pointer;
use crate::simd::prefetch_far;

/// How many different values something has in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    /// One, which is the same in every tile.
    Once,
    /// One for each row.
    Row,
    /// One for each element.
    Tile,
}

#[derive(Clone, Copy, Debug)]
pub struct Value {
    pub extent: Extent,
    pub size_bytes: usize,
    pub home: Home,
    /// Whether it is known before the first tile.
    pub invariant: bool,
    /// Whether its values follow each other in memory, row after row.
    pub dense: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// Scratch memory, by the number of the register.
    Register(usize),
    /// The tile's place in a tensor.
    Stream(usize),
}

#[derive(Clone, Copy)]
pub enum Action {
    Constant(u64),
    Apply(Loop),
    /// Also repeats a value of a lesser extent.
    Copy(Copier),
    /// With the number of its links among the plan's.
    Chain(unsafe fn(&Chain), usize),
    /// Reads a counter.
    Count,
    /// Its operand is the counter of row-major indices.
    Random {
        generator: Generator,
        seed: u64,
        draw: u64,
    },
}

#[derive(Clone, Copy)]
pub struct Step {
    pub action: Action,
    /// That of the output.
    pub extent: Extent,
    pub arithmetic: Option<Arithmetic>,
    pub output: Id,
    /// An action with fewer repeats its last.
    pub operands: [Id; 3],
}

/// What the compiler makes of a program, for given tensors and tiles.
pub struct Plan {
    pub values: Vec<Value>,
    /// Computes the invariant values, for the largest tile.
    pub prologue: Vec<Step>,
    pub body: Vec<Step>,
    pub chains: Vec<Vec<Link>>,
    /// For a reduction: where each result is, dense, after a tile has run.
    pub results: SmallVec<[Id; 4]>,
    /// Each stream's pitch from row to row, and from column to column.
    pub pitches: SmallVec<[(usize, usize); 8]>,
    /// The inputs and outputs that are worth fetching while the tile before theirs is computed.
    pub fetched: SmallVec<[Id; 8]>,
    pub registers: usize,
    pub register_bytes: usize,
    /// The largest tile, as rows and columns.
    pub tile: (usize, usize),
}

impl Plan {
    pub fn scratch_bytes(&self) -> usize {
        self.registers * self.register_bytes
    }

    /// A rough guess, for deciding how many threads to use.
    pub fn cycles(&self, elements: usize) -> usize {
        (elements / 8).saturating_mul(self.body.len() + self.chains.iter().map(Vec::len).sum::<usize>() / 2 + 1)
    }
}

/// One thread's state.
pub struct Machine<'a> {
    plan: &'a Plan,
    /// Where each value is. The streams come first, each at the start of the tile.
    starts: SmallVec<[Pointer; 32]>,
}

impl<'a> Machine<'a> {
    /// # Safety
    /// `scratch` is the machine's own and has the plan's size. `starts` are the first elements of the plan's streams.
    pub unsafe fn new(plan: &'a Plan, scratch: *mut u8, starts: &[Pointer]) -> Machine<'a> {
        let start = |value: &Value| match value.home {
            Home::Register(number) => Pointer(scratch).add(number * plan.register_bytes),
            Home::Stream(number) => starts[number],
        };
        let machine = Machine { plan, starts: plan.values.iter().map(start).collect() };
        // SAFETY: the prologue writes only registers, and reads only first elements.
        unsafe { machine.execute(&plan.prologue, &[], plan.tile.0, plan.tile.1) };
        machine
    }

    /// Where the tile starts in each stream.
    #[inline(always)]
    pub fn streams(&mut self) -> &mut [Pointer] {
        &mut self.starts[..self.plan.pitches.len()]
    }

    /// # Safety
    /// The tile is no larger than the plan's and lies inside every stream, and no other thread uses its outputs.
    #[inline]
    pub unsafe fn run(&self, rows: usize, columns: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.execute(&self.plan.body, &self.plan.fetched, rows, columns) }
    }

    #[inline(always)]
    pub fn start(&self, id: Id) -> Pointer {
        self.starts[id]
    }

    #[inline(always)]
    fn grid(&self, id: Id, columns: usize) -> Grid {
        let Value { extent, size_bytes, home, .. } = self.plan.values[id];
        let (row_pitch, column_pitch) = match (home, extent) {
            (Home::Stream(number), _) => self.plan.pitches[number],
            (_, Extent::Once) => (0, 0),
            (_, Extent::Row) => (size_bytes, 0),
            (_, Extent::Tile) => (size_bytes * columns, size_bytes),
        };
        Grid { start: self.start(id), row_pitch, column_pitch }
    }

    unsafe fn execute(&self, steps: &[Step], fetched: &[Id], rows: usize, columns: usize) {
        let (starts, counts) = (&self.starts[..], [1, rows, rows * columns]);
        // The next tile most likely follows this one. Each step asks for a part of it, so that memory never idles.
        let (mut ahead, mut asked) = (rows * columns, 0);
        let share = if fetched.is_empty() { 0 } else { (rows * columns).div_ceil(steps.len() * 16) * 16 };
        for step in steps {
            let Step { extent, output: id, operands: [a, b, c], .. } = *step;
            if asked < rows * columns {
                for &id in fetched {
                    let size_bytes = self.plan.values[id].size_bytes;
                    let first = starts[id].add(ahead * size_bytes);
                    (0..(share * size_bytes).div_ceil(64)).for_each(|line| prefetch_far(first.add(64 * line).0));
                }
                (ahead, asked) = (ahead + share, asked + share);
            }
            let output = starts[id];
            if let Action::Apply(run) = step.action {
                let operands = [starts[a], starts[b], starts[c]];
                // SAFETY: the compiler gives each step the loop of its operands' types, and an output apart from them.
                // Registers hold the largest tile, and the caller vouches for the streams.
                unsafe { run(&Buffers { output, operands, count: counts[extent as usize] }) };
                continue;
            }
            let (rows, columns) = [(1, 1), (rows, 1), (rows, columns)][extent as usize];
            let (size_bytes, action) = (self.plan.values[id].size_bytes, step.action);
            // SAFETY: the compiler gives each step the loop of its operands' types, and an output apart from them.
            // Registers hold the largest tile, and the caller vouches for the streams.
            unsafe {
                match action {
                    Action::Constant(bits) => output.cast::<u64>().write(bits.to_le()),
                    Action::Apply(_) => {}
                    Action::Chain(run, number) => {
                        run(&Chain {
                            links: &self.plan.chains[number][..],
                            starts: starts.as_ptr(),
                            count: rows * columns,
                        });
                    }
                    Action::Copy(copy) => {
                        copy(&Transfer { to: self.grid(id, columns), from: self.grid(a, columns), rows, columns });
                    }
                    Action::Count => {
                        let counter = self.grid(a, columns);
                        for row in 0..rows {
                            let output = output.cast::<i64>().add(row * columns);
                            (0..columns).for_each(|at| output.add(at).write(counter.at::<u8>(row, at).addr() as i64));
                        }
                    }
                    Action::Random { generator, seed, draw } => {
                        let counter = self.grid(a, columns);
                        let joined = counter.row_pitch == counter.column_pitch * columns;
                        let (runs, count) = if joined { (1, rows * columns) } else { (rows, columns) };
                        for run in 0..runs {
                            let (first, step) = (counter.at::<u8>(run, 0).addr() as u64, counter.column_pitch as u64);
                            let output = output.add(run * count * size_bytes);
                            generator(&Draws { output, seed, draw, first, step, count });
                        }
                    }
                }
            }
        }
    }
}
