//! Runs a launch: one group at a time, and its threads in turn, each to its next barrier.

use crate::arithmetic::{double, of_double, of_single, single};
use crate::code::{self, Address, Comparison, Instruction, Kernel, Register};
use crate::float_mode::with_ieee_arithmetic;
use crate::memory::{Memory, POISON, Space, Spaces, check_alignment};

/// A thread's registers are a window this long, so that no register number needs a bounds check. Windows overlap.
const WINDOW: usize = 1 << Register::BITS;

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub groups: u32,
    pub threads: u32,
    /// The kernel's own, with its arguments among them.
    pub constants: Vec<u8>,
    pub runs_backwards: bool,
    pub rounds_fma_twice: bool,
    /// A bit to flip in the first store to global memory, which takes it.
    pub flip: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Trap {
    Access { code: u32, line: u32, group: u32, thread: u32 },
    MissedBarrier { line: u32, group: u32 },
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Exit,
    /// With the place at which to go on.
    Barrier(usize),
}

/// Keeps its buffers between launches. A thread needs a slot in them only until it exits.
#[derive(Default)]
pub struct Interpreter {
    registers: Vec<u64>,
    local: Vec<u8>,
    shared: Vec<u8>,
    /// How many slots hold this launch's numbers.
    prepared: usize,
}

fn in_order(index: u32, count: u32, is_backwards: bool) -> u32 {
    if is_backwards { count - 1 - index } else { index }
}

impl Interpreter {
    pub fn run(&mut self, launch: &mut Launch, memory: &mut Memory) -> Result<(), Trap> {
        let (kernel, threads) = (launch.kernel, launch.threads as usize);
        if self.registers.len() < threads * kernel.registers + WINDOW {
            self.registers = vec![0; threads * kernel.registers + WINDOW];
        }
        self.local.resize(self.local.len().max(threads * kernel.local_bytes), 0);
        self.shared.resize(kernel.shared_bytes, 0);
        self.prepared = 0;
        let (groups, is_backwards) = (launch.groups, launch.runs_backwards);
        with_ieee_arithmetic(|| {
            (0..groups).try_for_each(|index| self.run_group(launch, memory, in_order(index, groups, is_backwards)))
        })
    }

    fn run_group(&mut self, launch: &mut Launch, memory: &mut Memory, group: u32) -> Result<(), Trap> {
        self.shared.fill(POISON);
        let (kernel, mut place) = (launch.kernel, 0);
        loop {
            let mut agreed = None;
            for index in 0..launch.threads {
                let thread = in_order(index, launch.threads, launch.runs_backwards);
                // If the first thread has exited, all must, so they can take turns in its slot.
                let slot = if place == 0 && agreed == Some(Stop::Exit) { 0 } else { index as usize };
                let window = self.registers[slot * kernel.registers..].first_chunk_mut().expect("there is room");
                let mut registers = Registers(window);
                let local = &mut self.local[slot * kernel.local_bytes..][..kernel.local_bytes];
                if slot == self.prepared {
                    kernel.numbers.iter().for_each(|&(register, value)| registers[register] = value);
                    self.prepared += 1;
                }
                if place == 0 {
                    local.fill(POISON);
                    (registers[code::THREAD], registers[code::GROUP]) = (thread.into(), group.into());
                }
                let (shared, constants) = (&mut self.shared[..], &launch.constants[..]);
                let spaces = Spaces { global: memory, local, shared, constants, flip: &mut launch.flip };
                let stop = run_thread(kernel, launch.rounds_fma_twice, registers, spaces, place)
                    .map_err(|(code, place)| Trap::Access { code, line: kernel.lines[place], group, thread })?;
                let first = *agreed.get_or_insert(stop);
                if let (Stop::Barrier(next), _) | (_, Stop::Barrier(next)) = (first, stop)
                    && first != stop
                {
                    return Err(Trap::MissedBarrier { line: kernel.lines[next - 1], group });
                }
            }
            match agreed {
                Some(Stop::Barrier(next)) => place = next,
                _ => return Ok(()),
            }
        }
    }
}

struct Registers<'a>(&'a mut [u64; WINDOW]);

impl std::ops::Index<Register> for Registers<'_> {
    type Output = u64;

    fn index(&self, register: Register) -> &u64 {
        &self.0[usize::from(register)]
    }
}

impl std::ops::IndexMut<Register> for Registers<'_> {
    fn index_mut(&mut self, register: Register) -> &mut u64 {
        &mut self.0[usize::from(register)]
    }
}

impl Registers<'_> {
    fn address(&self, Address(base, offset): Address) -> u64 {
        self[base].wrapping_add_signed(offset.into())
    }

    fn compare_unsigned(&mut self, [to, a, b]: [Register; 3], Comparison { spare, test }: Comparison) -> bool {
        self[to] = passes(test, self[a] << spare, self[b] << spare);
        self[to] != 0
    }

    fn compare_signed(&mut self, [to, a, b]: [Register; 3], Comparison { spare, test }: Comparison) -> bool {
        self[to] = passes(test, (self[a] << spare).cast_signed(), (self[b] << spare).cast_signed());
        self[to] != 0
    }
}

fn passes<T: PartialOrd>(test: u8, a: T, b: T) -> u64 {
    let outcome = a.partial_cmp(&b).map_or(3, |order| order as i8 + 1);
    u64::from(test) >> outcome & 1
}

/// A failure is an error code and the place of the instruction.
#[inline(never)]
fn run_thread(
    kernel: &Kernel,
    rounds_fma_twice: bool,
    mut r: Registers,
    mut spaces: Spaces,
    mut place: usize,
) -> Result<Stop, (u32, usize)> {
    use Instruction::*;
    let program = &kernel.code[..];
    loop {
        let instruction = &program[place];
        let here = move |code| (code, place);
        place += 1;
        match *instruction {
            Move([to, a]) => r[to] = r[a],
            ZeroExtend([to, a], spare) => r[to] = r[a] << spare >> spare,
            SignExtend([to, a], spare) => r[to] = ((r[a] << spare).cast_signed() >> spare).cast_unsigned(),
            Add([to, a, b]) => r[to] = r[a].wrapping_add(r[b]),
            Subtract([to, a, b]) => r[to] = r[a].wrapping_sub(r[b]),
            Multiply([to, a, b]) => r[to] = r[a].wrapping_mul(r[b]),
            MultiplyWide([to, a, b]) => r[to] = u64::from(r[a] as u32) * u64::from(r[b] as u32),
            And([to, a, b]) => r[to] = r[a] & r[b],
            Or([to, a, b]) => r[to] = r[a] | r[b],
            Xor([to, a, b]) => r[to] = r[a] ^ r[b],
            ShiftLeft([to, a, b]) => r[to] = r[a].unbounded_shl(r[b] as u32),
            ShiftRight([to, a, b], spare) => r[to] = (r[a] << spare >> spare).unbounded_shr(r[b] as u32),
            Select([to, a, b, predicate]) => r[to] = if r[predicate] & 1 != 0 { r[a] } else { r[b] },
            AddF32([to, a, b]) => r[to] = of_single(single(r[a]) + single(r[b])),
            MultiplyF32([to, a, b]) => r[to] = of_single(single(r[a]) * single(r[b])),
            FmaF32([to, a, b, c]) => {
                let (a, b, c) = (single(r[a]), single(r[b]), single(r[c]));
                r[to] = of_single(if rounds_fma_twice { a * b + c } else { a.mul_add(b, c) });
            }
            FmaF64([to, a, b, c]) => {
                let (a, b, c) = (double(r[a]), double(r[b]), double(r[c]));
                r[to] = of_double(if rounds_fma_twice { a * b + c } else { a.mul_add(b, c) });
            }
            Apply([to, a, b, c, d], index) => r[to] = kernel.formulas[usize::from(index)]([r[a], r[b], r[c], r[d]]),
            CompareUnsigned(registers, how) => _ = r.compare_unsigned(registers, how),
            CompareSigned(registers, how) => _ = r.compare_signed(registers, how),
            CompareF32([to, a, b], test) => r[to] = passes(test, single(r[a]), single(r[b])),
            CompareF64([to, a, b], test) => r[to] = passes(test, double(r[a]), double(r[b])),
            BranchUnsigned(registers, how, target) => branch(r.compare_unsigned(registers, how), &mut place, target),
            BranchSigned(registers, how, target) => branch(r.compare_signed(registers, how), &mut place, target),
            BranchIf(predicate, wanted, target) => branch((r[predicate] & 1 != 0) == wanted, &mut place, target),
            Jump(target) => place = target as usize,
            Call(link, target) => (r[link], place) = (place as u64, target as usize),
            Return(link) => place = r[link] as usize,
            LocateVector(at, bytes) => {
                r[code::VECTOR_ADDRESS] = r.address(at);
                check_alignment(r[code::VECTOR_ADDRESS], bytes).map_err(here)?;
            }
            Load(to, at, space, bytes) => r[to] = spaces.load(space, r.address(at), bytes).map_err(here)?,
            LoadGlobal32(to, at) => r[to] = spaces.load(Space::Global, r.address(at), 4).map_err(here)?,
            LoadGlobal64(to, at) => r[to] = spaces.load(Space::Global, r.address(at), 8).map_err(here)?,
            LoadLocal64(to, at) => r[to] = spaces.load(Space::Local, r.address(at), 8).map_err(here)?,
            LoadShared32(to, at) => r[to] = spaces.load(Space::Shared, r.address(at), 4).map_err(here)?,
            Store(from, at, space, bytes) => spaces.store(space, r.address(at), bytes, r[from]).map_err(here)?,
            StoreLocal64(from, at) => spaces.store(Space::Local, r.address(at), 8, r[from]).map_err(here)?,
            Increment([to, limit], at) => {
                let (address, limit) = (r.address(at), u64::from(r[limit] as u32));
                r[to] = spaces.load(Space::Global, address, 4).map_err(here)?;
                spaces.store(Space::Global, address, 4, if r[to] >= limit { 0 } else { r[to] + 1 }).map_err(here)?;
            }
            Barrier => return Ok(Stop::Barrier(place)),
            Exit => return Ok(Stop::Exit),
        }
    }
}

#[inline(always)]
fn branch(is_taken: bool, place: &mut usize, target: u32) {
    if is_taken {
        // Prevents a conditional move, which would make the next fetch wait for the comparison.
        std::hint::cold_path();
        *place = target as usize;
    }
}
