//! A processor that flips one bit in one op's output.

use gradtape_kernels::*;
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Default)]
pub struct Flip {
    /// Which output, counting all that kernels have computed for a recording.
    pub output: u64,
    /// Both are taken modulo what the output has.
    pub element: u64,
    pub bit: u64,
}

#[derive(Default)]
pub struct Log {
    pub outputs: u64,
    /// Of the output, once the bit was flipped.
    pub digest: Option<u64>,
}

/// Only a recording tells an op's output from a kernel's scratch, by measuring it. So that is when the bit flips.
pub struct Faulty {
    cpu: Cpu,
    flip: Option<Flip>,
    /// Storages that a kernel has written since they were measured.
    computed: Vec<Address>,
    log: Arc<Mutex<Log>>,
}

type Done = Result<(), DeviceError>;

impl Faulty {
    pub fn new(flip: Option<Flip>, log: Arc<Mutex<Log>>) -> Faulty {
        Faulty { cpu: Cpu::new(1, Simd::best()), flip, computed: Vec::new(), log }
    }

    fn writing<'o>(&mut self, outputs: impl IntoIterator<Item = &'o Operand>) -> &mut Cpu {
        for output in outputs {
            self.forget(output.address);
            self.computed.push(output.address);
        }
        &mut self.cpu
    }

    fn forget(&mut self, address: Address) -> bool {
        self.computed.iter().position(|&known| known == address).map(|at| self.computed.swap_remove(at)).is_some()
    }

    fn flip_in(&mut self, Operand { address, layout }: &Operand, flip: Flip) -> Done {
        let size = layout.dtype.size_bytes() as u64;
        let bit = flip.bit % if layout.dtype == DType::Bool { 1 } else { 8 * size };
        let element = layout.element_at(&layout.unravel(flip.element % layout.numel()));
        let (at, mut byte) = (Address { offset: address.offset + element * size + bit / 8, ..*address }, Vec::new());
        self.cpu.read(at, 1, &mut byte)?;
        self.cpu.write(at, &[byte[0] ^ (1 << (bit % 8))])
    }
}

impl Device for Faulty {
    fn measure(&mut self, tensor: &Operand) -> Result<Stats, DeviceError> {
        if self.forget(tensor.address) {
            let log = Arc::clone(&self.log);
            let mut log = log.lock().unwrap();
            if let Some(flip) = self.flip.filter(|flip| flip.output == log.outputs) {
                self.flip_in(tensor, flip)?;
                log.digest = Some(self.cpu.measure(tensor)?.digest);
            }
            log.outputs += 1;
        }
        self.cpu.measure(tensor)
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Done {
        self.forget(to);
        self.cpu.write(to, bytes)
    }

    fn name(&self) -> String {
        self.cpu.name()
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        self.cpu.facts()
    }

    fn allocate(&mut self, bytes: u64) -> Result<Segment, DeviceError> {
        self.cpu.allocate(bytes)
    }

    fn release(&mut self, segment: Segment) {
        self.cpu.release(segment);
    }

    fn read(&mut self, from: Address, bytes: u64, into: &mut Vec<u8>) -> Done {
        self.cpu.read(from, bytes, into)
    }

    fn peek(&self, from: Address, bytes: u64) -> Option<&[u8]> {
        self.cpu.peek(from, bytes)
    }

    fn map(&mut self, program: &Program, inputs: &[Operand], outputs: &[Operand]) -> Done {
        self.writing(outputs).map(program, inputs, outputs)
    }

    fn reduce(&mut self, program: &Program, shape: &[u64], inputs: &[Operand], outputs: &[(Fold, Operand)]) -> Done {
        self.writing(outputs.iter().map(|(_, output)| output)).reduce(program, shape, inputs, outputs)
    }

    fn scan(&mut self, fold: Fold, input: &Operand, output: &Operand) -> Done {
        self.writing([output]).scan(fold, input, output)
    }

    fn matmul(&mut self, left: &Operand, right: &Operand, addend: Option<&Operand>, output: &Operand) -> Done {
        self.writing([output]).matmul(left, right, addend, output)
    }

    fn gather(&mut self, source: &Operand, index: &Operand, output: &Operand) -> Done {
        self.writing([output]).gather(source, index, output)
    }

    fn scatter(&mut self, combine: Combine, source: &Operand, index: &Operand, output: &Operand) -> Done {
        self.writing([output]).scatter(combine, source, index, output)
    }

    fn sort(&mut self, descending: bool, input: &Operand, positions: &Operand) -> Done {
        self.writing([positions]).sort(descending, input, positions)
    }
}
