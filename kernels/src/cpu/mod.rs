//! The processor as a device. Its results are the specification, which `docs/internals/kernels.md` puts in words.
//!
//! `memory` turns operands into tensors that are known to lie in their segments. Once the contract is checked, each
//! primitive cuts its work into tasks that write separate elements, and hands them to the `team`.

mod analysis;
mod arithmetic;
mod axes;
mod blocks;
mod chain;
mod compile;
mod convert;
mod copy;
mod finish;
mod fuse;
mod index;
mod lanes;
mod lines;
mod loops;
mod machine;
mod map;
mod matmul;
mod memory;
mod random;
mod reduce;
mod routine;
mod scan;
mod sort;
mod team;
mod tensor;
mod vector;

use smallvec::SmallVec;

use self::analysis::Streams;
use self::memory::Memory;
use self::team::Team;
use self::tensor::Tensor;
use crate::float_mode::with_ieee_mode;
use crate::{Address, Combine, Device, DeviceError, Fold, Operand, Program, Segment, Simd, Stats, View, contract};

/// Main memory, and kernels that give the same bits for any number of threads and any instruction set.
pub struct Cpu {
    memory: Memory,
    team: Team,
}

impl Cpu {
    /// The caller is one of the threads. A level that the processor lacks falls to the best below it.
    pub fn new(threads: usize, simd: Simd) -> Cpu {
        Cpu { memory: Memory::default(), team: Team::new(threads, simd) }
    }
}

fn tensors<'a>(memory: &'a Memory, operands: &'a [Operand]) -> Result<Streams<'a>, DeviceError> {
    let mut tensors = Streams::new();
    for operand in operands {
        tensors.push(memory.tensor(operand)?);
    }
    Ok(tensors)
}

#[cfg(target_arch = "x86_64")]
fn model() -> Option<String> {
    use std::arch::x86_64::__cpuid;
    let leaves = (__cpuid(0x8000_0000).eax >= 0x8000_0004).then_some(0x8000_0002..=0x8000_0004)?;
    let words = leaves.map(__cpuid).flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let name: String = words.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).map(char::from).collect();
    Some(name.trim().to_owned())
}

#[cfg(not(target_arch = "x86_64"))]
fn model() -> Option<String> {
    None
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".to_owned()
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let simd = format!("{:?}", self.team.simd()).to_lowercase();
        let facts = [("threads", self.team.threads().to_string()), ("simd", simd)];
        facts.into_iter().chain(model().map(|model| ("model", model))).collect()
    }

    fn allocate(&mut self, bytes: u64) -> Result<Segment, DeviceError> {
        self.memory.allocate(bytes)
    }

    fn release(&mut self, segment: Segment) {
        self.memory.release(segment);
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), DeviceError> {
        let start = self.memory.locate(to, bytes.len() as u64)?;
        // SAFETY: the place is inside a segment, which nothing else borrows while the device is held mutably.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&mut self, from: Address, bytes: u64, into: &mut Vec<u8>) -> Result<(), DeviceError> {
        let found = self.memory.bytes(from, bytes)?;
        into.try_reserve(found.len()).map_err(|_| DeviceError::OutOfMemory(bytes))?;
        into.extend_from_slice(found);
        Ok(())
    }

    fn peek(&self, from: Address, bytes: u64) -> Option<&[u8]> {
        self.memory.bytes(from, bytes).ok()
    }

    fn measure(&mut self, tensor: &Operand) -> Result<Stats, DeviceError> {
        self.memory.tensor(tensor)?;
        let storage = self.memory.bytes(tensor.address, tensor.layout.span().end)?;
        let view = View::new(storage, &tensor.layout).map_err(|error| contract::invalid(format_args!("{error}")))?;
        Ok(view.stats_with(self.team.simd(), &self.team))
    }

    fn map(&mut self, program: &Program, inputs: &[Operand], outputs: &[Operand]) -> Result<(), DeviceError> {
        let (sources, targets) = (tensors(&self.memory, inputs)?, tensors(&self.memory, outputs)?);
        contract::map(program, inputs, outputs)?;
        // The compiler rounds constants.
        with_ieee_mode(|| map::map(&mut self.team, program, &sources, &targets))
    }

    fn reduce(
        &mut self,
        program: &Program,
        shape: &[u64],
        inputs: &[Operand],
        outputs: &[(Fold, Operand)],
    ) -> Result<(), DeviceError> {
        let sources = tensors(&self.memory, inputs)?;
        let mut folds: SmallVec<[(Fold, Tensor); 4]> = SmallVec::new();
        for (fold, output) in outputs {
            folds.push((*fold, self.memory.tensor(output)?));
        }
        contract::reduce(program, shape, inputs, outputs)?;
        with_ieee_mode(|| reduce::reduce(&mut self.team, program, shape, &sources, &folds))
    }

    fn scan(&mut self, fold: Fold, input: &Operand, output: &Operand) -> Result<(), DeviceError> {
        let (source, target) = (self.memory.tensor(input)?, self.memory.tensor(output)?);
        contract::scan(fold, input, output).and_then(|()| scan::scan(&mut self.team, fold, source, target))
    }

    fn matmul(
        &mut self,
        left: &Operand,
        right: &Operand,
        addend: Option<&Operand>,
        output: &Operand,
    ) -> Result<(), DeviceError> {
        let Cpu { memory, team } = self;
        let (a, b, target) = (memory.tensor(left)?, memory.tensor(right)?, memory.tensor(output)?);
        let added = addend.map(|addend| memory.tensor(addend)).transpose()?;
        contract::matmul(left, right, addend, output).and_then(|()| matmul::matmul(team, a, b, added, target))
    }

    fn gather(&mut self, source: &Operand, index: &Operand, output: &Operand) -> Result<(), DeviceError> {
        let Cpu { memory, team } = self;
        let (from, at, to) = (memory.tensor(source)?, memory.tensor(index)?, memory.tensor(output)?);
        contract::gather(source, index, output).and_then(|()| index::gather(team, from, at, to))
    }

    fn scatter(
        &mut self,
        combine: Combine,
        source: &Operand,
        index: &Operand,
        output: &Operand,
    ) -> Result<(), DeviceError> {
        let Cpu { memory, team } = self;
        let (from, at, to) = (memory.tensor(source)?, memory.tensor(index)?, memory.tensor(output)?);
        contract::scatter(combine, source, index, output).and_then(|()| index::scatter(team, combine, from, at, to))
    }

    fn sort(&mut self, descending: bool, input: &Operand, positions: &Operand) -> Result<(), DeviceError> {
        let (source, target) = (self.memory.tensor(input)?, self.memory.tensor(positions)?);
        contract::sort(input, positions).and_then(|()| sort::sort(&mut self.team, descending, source, target))
    }
}
