//! A decoded kernel.
//!
//! Every register is 64 bits. The bits above a value's own width may be anything, so most integer instructions need
//! no width, and those that do are told how many bits are `spare`. Numbers in the text get registers too.

use crate::arithmetic::Formula;
use crate::memory::Space;

pub type Register = u16;

pub const THREAD: Register = 0;
pub const GROUP: Register = 1;
pub const VECTOR_ADDRESS: Register = 2;
pub const RESERVED_REGISTERS: usize = 3;

/// The outcomes of a comparison. A test is the set of those that pass it.
pub const LESS: u8 = 1;
pub const EQUAL: u8 = 2;
pub const GREATER: u8 = 4;
pub const UNORDERED: u8 = 8;

#[derive(Clone, Copy)]
pub struct Comparison {
    pub spare: u8,
    pub test: u8,
}

/// A register, and an offset to add to it.
#[derive(Clone, Copy)]
pub struct Address(pub Register, pub i32);

/// The destination comes first, as in PTX. A `u32` is a place in the code.
#[derive(Clone, Copy)]
pub enum Instruction {
    Move([Register; 2]),
    ZeroExtend([Register; 2], u8),
    SignExtend([Register; 2], u8),
    Add([Register; 3]),
    Subtract([Register; 3]),
    Multiply([Register; 3]),
    MultiplyWide([Register; 3]),
    And([Register; 3]),
    Or([Register; 3]),
    Xor([Register; 3]),
    ShiftLeft([Register; 3]),
    ShiftRight([Register; 3], u8),
    Select([Register; 4]),
    AddF32([Register; 3]),
    MultiplyF32([Register; 3]),
    FmaF32([Register; 4]),
    FmaF64([Register; 4]),
    /// Anything rarer: one of the kernel's formulas.
    Apply([Register; 5], u16),
    CompareUnsigned([Register; 3], Comparison),
    CompareSigned([Register; 3], Comparison),
    CompareF32([Register; 3], u8),
    CompareF64([Register; 3], u8),
    /// A comparison with the branch that follows it.
    BranchUnsigned([Register; 3], Comparison, u32),
    BranchSigned([Register; 3], Comparison, u32),
    BranchIf(Register, bool, u32),
    Jump(u32),
    /// The register holds the place to return to.
    Call(Register, u32),
    Return(Register),
    /// Puts a vector's address in `VECTOR_ADDRESS`, and checks that it is a multiple of the size.
    LocateVector(Address, u8),
    Load(Register, Address, Space, u8),
    LoadGlobal32(Register, Address),
    LoadGlobal64(Register, Address),
    LoadLocal64(Register, Address),
    LoadShared32(Register, Address),
    Store(Register, Address, Space, u8),
    StoreLocal64(Register, Address),
    /// Adds 1 to a word, which goes back to 0 after the limit in the second register, and gives what it held.
    Increment([Register; 2], Address),
    Barrier,
    Exit,
}

/// An entry point, with every function that it calls.
#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    /// The line of PTX for each instruction.
    pub lines: Vec<u32>,
    pub formulas: Vec<Formula>,
    pub registers: usize,
    pub numbers: Vec<(Register, u64)>,
    /// Where each goes among the constants.
    pub parameters: Vec<std::ops::Range<usize>>,
    pub most_threads: u32,
    pub local_bytes: usize,
    pub shared_bytes: usize,
    pub constants: Vec<u8>,
}
