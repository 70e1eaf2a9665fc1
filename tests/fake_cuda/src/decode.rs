//! Turns parsed PTX into kernels. Nothing may recurse, so every function's registers and variables have fixed places.

use crate::arithmetic::formula;
use crate::code::{self, Address, Comparison, EQUAL, GREATER, Instruction, Kernel, LESS, Register, UNORDERED};
use crate::memory::Space;
use crate::parse::{Function, Module, Operand, Operation, Result, Statement, Variable, bits_of_type, parse};
use std::collections::HashMap;

/// A function's name, and a name within it.
type Scoped<'a> = (&'a str, &'a str);

/// No name in PTX can clash with these.
const START: &str = "(start)";
const RETURN: &str = "(return)";

pub fn decode(text: &str) -> Result<Vec<Kernel>> {
    let module = parse(text)?;
    module.functions.iter().filter(|function| function.is_kernel).map(|entry| link(&module, entry)).collect()
}

fn link<'a>(module: &'a Module<'a>, entry: &'a Function<'a>) -> Result<Kernel> {
    let kernel = Kernel {
        name: entry.name.to_owned(),
        registers: code::RESERVED_REGISTERS,
        most_threads: entry.most_threads.unwrap_or(1024),
        ..Kernel::default()
    };
    let mut decoder = Decoder {
        module,
        function: entry,
        reached: vec![entry],
        kernel,
        registers: HashMap::new(),
        numbers: HashMap::new(),
        addresses: HashMap::new(),
        labels: HashMap::new(),
        branches: Vec::new(),
        last_label: 0,
    };
    for &(name, bytes) in &entry.parameters {
        decoder.place(&Variable { space: Space::Const, name, alignment: 8, bytes, contents: Vec::new() });
        decoder.kernel.parameters.push(decoder.kernel.constants.len() - bytes..decoder.kernel.constants.len());
    }
    module.variables.iter().for_each(|variable| decoder.place(variable));
    let mut done = 0;
    while let Some(&function) = decoder.reached.get(done) {
        decoder.body(function)?;
        done += 1;
    }
    decoder.finish()
}

fn spare_bits(kind: &str) -> Result<u8> {
    bits_of_type(kind).map(|bits| 64 - bits as u8)
}

fn is_integer(kind: &str) -> bool {
    bits_of_type(kind).is_ok() && !kind.starts_with('f')
}

fn extension(registers: [Register; 2], kind: &str) -> Result<Instruction> {
    Ok(match spare_bits(kind)? {
        0 => Instruction::Move(registers),
        spare if kind.starts_with('s') => Instruction::SignExtend(registers, spare),
        spare => Instruction::ZeroExtend(registers, spare),
    })
}

fn comparison(registers: [Register; 3], test: &str, kind: &str) -> Result<Instruction> {
    let test = match test {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" => LESS,
        "le" => LESS | EQUAL,
        "gt" => GREATER,
        "ge" => GREATER | EQUAL,
        "equ" => EQUAL | UNORDERED,
        "neu" => LESS | GREATER | UNORDERED,
        "ltu" => LESS | UNORDERED,
        "leu" => LESS | EQUAL | UNORDERED,
        "gtu" => GREATER | UNORDERED,
        "geu" => GREATER | EQUAL | UNORDERED,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => return Err(format!("unknown comparison {test}")),
    };
    let spare = spare_bits(kind)?;
    Ok(match kind {
        "f32" => Instruction::CompareF32(registers, test),
        "f64" => Instruction::CompareF64(registers, test),
        _ if kind.starts_with('s') => Instruction::CompareSigned(registers, Comparison { spare, test }),
        _ => Instruction::CompareUnsigned(registers, Comparison { spare, test }),
    })
}

struct Decoder<'a> {
    module: &'a Module<'a>,
    function: &'a Function<'a>,
    reached: Vec<&'a Function<'a>>,
    kernel: Kernel,
    registers: HashMap<Scoped<'a>, Register>,
    numbers: HashMap<u64, Register>,
    addresses: HashMap<&'a str, u64>,
    labels: HashMap<Scoped<'a>, usize>,
    /// The instructions whose targets are still to be filled in.
    branches: Vec<(usize, Scoped<'a>)>,
    /// Instructions on either side of a label must not be fused.
    last_label: usize,
}

impl<'a> Decoder<'a> {
    fn place(&mut self, variable: &Variable<'a>) {
        let Kernel { local_bytes, shared_bytes, constants, .. } = &mut self.kernel;
        let used = match variable.space {
            Space::Local => local_bytes,
            Space::Shared => shared_bytes,
            _ => &mut constants.len(),
        };
        let start = used.next_multiple_of(variable.alignment);
        *used = start + variable.bytes;
        if variable.space == Space::Const {
            constants.resize(start, 0);
            constants.extend(&variable.contents);
            constants.resize(start + variable.bytes, 0);
        }
        self.addresses.insert(variable.name, variable.space.base() + start as u64);
    }

    fn fresh(&mut self) -> Result<Register> {
        self.kernel.registers += 1;
        Register::try_from(self.kernel.registers - 1).map_err(|_| "too many registers".to_owned())
    }

    fn named(&mut self, name: Scoped<'a>) -> Result<Register> {
        if let Some(&register) = self.registers.get(&name) {
            return Ok(register);
        }
        self.fresh().inspect(|&register| _ = self.registers.insert(name, register))
    }

    fn number(&mut self, value: u64) -> Result<Register> {
        if let Some(&register) = self.numbers.get(&value) {
            return Ok(register);
        }
        self.fresh().inspect(|&register| _ = self.numbers.insert(value, register))
    }

    fn symbol(&mut self, name: &'a str) -> Result<Register> {
        let Function { registers, results, parameters, is_kernel, .. } = self.function;
        let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let is_declared = registers.iter().chain(results).any(|&known| known == stem || known == name)
            || (!is_kernel && parameters.iter().any(|parameter| parameter.0 == name));
        match name {
            "%tid.x" => Ok(code::THREAD),
            "%ctaid.x" => Ok(code::GROUP),
            _ if is_declared => self.named((self.function.name, name)),
            _ => self.number(*self.addresses.get(name).ok_or_else(|| format!("unknown name {name}"))?),
        }
    }

    fn value(&mut self, operand: &Operand<'a>) -> Result<Register> {
        match *operand {
            Operand::Name(name) => self.symbol(name),
            Operand::Number(value) => self.number(value),
            _ => Err("expected a register or a number".to_owned()),
        }
    }

    fn values<const N: usize>(&mut self, operands: &[Operand<'a>]) -> Result<[Register; N]> {
        let registers: Vec<_> = operands.iter().map(|operand| self.value(operand)).collect::<Result<_>>()?;
        registers.try_into().map_err(|_| format!("expected {N} operands"))
    }

    fn emit(&mut self, instruction: Instruction) {
        self.kernel.code.push(instruction);
    }

    fn emit_branch(&mut self, instruction: Instruction, label: Scoped<'a>) {
        self.branches.push((self.kernel.code.len(), label));
        self.emit(instruction);
    }

    fn label(&mut self, name: &'a str) {
        self.last_label = self.kernel.code.len();
        self.labels.insert((self.function.name, name), self.last_label);
    }

    fn body(&mut self, function: &'a Function<'a>) -> Result<()> {
        self.function = function;
        function.variables.iter().for_each(|variable| self.place(variable));
        self.label(START);
        for (line, statement) in &function.body {
            match statement {
                Statement::Label(name) => self.label(name),
                Statement::Operation(operation) => {
                    self.guarded(operation).map_err(|error| format!("line {line}: {}: {error}", operation.opcode))?
                }
            }
            self.kernel.lines.resize(self.kernel.code.len(), *line);
        }
        let end = self.leave()?;
        self.emit(end);
        Ok(())
    }

    fn leave(&mut self) -> Result<Instruction> {
        match self.function.is_kernel {
            true => Ok(Instruction::Exit),
            false => self.named((self.function.name, RETURN)).map(Instruction::Return),
        }
    }

    fn guarded(&mut self, operation: &Operation<'a>) -> Result<()> {
        let guard = operation.guard.map(|(name, wanted)| self.symbol(name).map(|it| (it, wanted))).transpose()?;
        match (operation.opcode, &operation.operands[..], guard) {
            ("bra" | "bra.uni", &[Operand::Name(label)], _) => self.branch(guard, label),
            (opcode, operands, None) => self.operation(opcode, operands)?,
            (opcode, operands, Some((predicate, wanted))) => {
                let skip = self.kernel.code.len();
                self.emit(Instruction::Exit);
                self.operation(opcode, operands)?;
                self.last_label = self.kernel.code.len();
                self.kernel.code[skip] = Instruction::BranchIf(predicate, !wanted, self.last_label as u32);
            }
        }
        Ok(())
    }

    fn branch(&mut self, guard: Option<(Register, bool)>, label: &'a str) {
        use Instruction::*;
        let previous = self.kernel.code[self.last_label..].last().copied();
        let instruction = match (guard, previous) {
            (None, _) => Jump(0),
            (Some((it, true)), Some(CompareUnsigned(all, how))) if all[0] == it => BranchUnsigned(all, how, 0),
            (Some((it, true)), Some(CompareSigned(all, how))) if all[0] == it => BranchSigned(all, how, 0),
            (Some((predicate, wanted)), _) => BranchIf(predicate, wanted, 0),
        };
        if matches!(instruction, BranchUnsigned(..) | BranchSigned(..)) {
            self.kernel.code.pop();
        }
        self.emit_branch(instruction, (self.function.name, label));
    }

    fn operation(&mut self, opcode: &str, operands: &[Operand<'a>]) -> Result<()> {
        use Instruction::*;
        let parts: Vec<_> = opcode.split('.').collect();
        let instruction = match parts[..] {
            ["call"] | ["call", "uni"] => return self.call(operands),
            [verb @ ("ld" | "st"), ref modifiers @ .., kind] => return self.access(verb, modifiers, kind, operands),
            ["ret"] => self.leave()?,
            ["bar", "sync"] if matches!(operands, [Operand::Number(0)]) => Barrier,
            // Threads and groups run in turn, so each sees all that came before it.
            ["membar", _] => return Ok(()),
            ["atom", "global", "inc", "u32"] => match operands {
                [to, Operand::Address(base, offset), limit] => {
                    Increment([self.value(to)?, self.value(limit)?], Address(self.symbol(base)?, *offset))
                }
                _ => return Err("expected an address and a limit".to_owned()),
            },
            // Each space has addresses of its own, which are also its generic ones.
            ["mov", _] | ["cvta", _, "u64"] | ["cvta", "to", _, "u64"] => Move(self.values(operands)?),
            ["cvt", to, from] if is_integer(to) && is_integer(from) => {
                extension(self.values(operands)?, if bits_of_type(to)? > bits_of_type(from)? { from } else { to })?
            }
            ["add", kind] if is_integer(kind) => Add(self.values(operands)?),
            ["sub", kind] if is_integer(kind) => Subtract(self.values(operands)?),
            ["mul", "lo", kind] if is_integer(kind) => Multiply(self.values(operands)?),
            ["mul", "wide", "u32"] => MultiplyWide(self.values(operands)?),
            ["and", _] => And(self.values(operands)?),
            ["or", _] => Or(self.values(operands)?),
            ["xor", _] => Xor(self.values(operands)?),
            ["not", _] => {
                let [to, from] = self.values(operands)?;
                Xor([to, from, self.number(u64::MAX)?])
            }
            ["shl", _] => ShiftLeft(self.values(operands)?),
            ["shr", kind] if !kind.starts_with('s') => ShiftRight(self.values(operands)?, spare_bits(kind)?),
            ["selp", _] => Select(self.values(operands)?),
            ["setp", test, kind] => comparison(self.values(operands)?, test, kind)?,
            ["add", "rn", "f32"] => AddF32(self.values(operands)?),
            ["mul", "rn", "f32"] => MultiplyF32(self.values(operands)?),
            ["fma", "rn", "f32"] => FmaF32(self.values(operands)?),
            ["fma", "rn", "f64"] => FmaF64(self.values(operands)?),
            _ => {
                let index = u16::try_from(self.kernel.formulas.len()).map_err(|_| "too many instructions")?;
                self.kernel.formulas.push(formula(opcode).ok_or("unknown opcode")?);
                let mut registers = [0; 5];
                for (register, operand) in registers.iter_mut().zip(operands) {
                    *register = self.value(operand)?;
                }
                Apply(registers, index)
            }
        };
        self.emit(instruction);
        Ok(())
    }

    fn call(&mut self, operands: &[Operand<'a>]) -> Result<()> {
        let (results, name, arguments) = match operands {
            [Operand::List(results), Operand::Name(name), Operand::List(arguments)] => (&results[..], *name, arguments),
            [Operand::Name(name), Operand::List(arguments)] => (&[][..], *name, arguments),
            _ => return Err("expected a function and its arguments".to_owned()),
        };
        // Calling only what is defined earlier rules out recursion.
        let mut earlier = self.module.functions.iter().take_while(|function| function.name != self.function.name);
        let callee = earlier.find(|function| function.name == name).ok_or("the function is not defined earlier")?;
        if (arguments.len(), results.len()) != (callee.parameters.len(), callee.results.len()) {
            return Err("the call does not match the function".to_owned());
        }
        if self.reached.iter().all(|function| function.name != name) {
            self.reached.push(callee);
        }
        for (argument, parameter) in arguments.iter().zip(&callee.parameters) {
            let registers = [self.named((name, parameter.0))?, self.value(argument)?];
            self.emit(Instruction::Move(registers));
        }
        let link = self.named((name, RETURN))?;
        self.emit_branch(Instruction::Call(link, 0), (name, START));
        for (result, returned) in results.iter().zip(&callee.results) {
            let registers = [self.value(result)?, self.named((name, returned))?];
            self.emit(Instruction::Move(registers));
        }
        Ok(())
    }

    fn access(&mut self, verb: &str, modifiers: &[&str], kind: &str, operands: &[Operand<'a>]) -> Result<()> {
        use Instruction::*;
        let (data, name, base, offset) = match (verb, operands) {
            ("ld", [data, Operand::Address(base, offset)]) | ("st", [Operand::Address(base, offset), data]) => {
                (data, *base, self.symbol(base)?, *offset)
            }
            _ => return Err("expected a value and an address".to_owned()),
        };
        let (is_load, bytes, mut space) = (verb == "ld", bits_of_type(kind)? as u8 / 8, Space::Generic);
        // Those of a call are scalars, and live in registers. A kernel's lie among the constants.
        if modifiers == ["param"] && offset == 0 && !name.starts_with('%') && !self.addresses.contains_key(name) {
            let data = self.value(data)?;
            self.emit(if is_load { extension([data, base], kind)? } else { Move([base, data]) });
            return Ok(());
        }
        for &modifier in modifiers {
            match modifier {
                "global" => space = Space::Global,
                "local" => space = Space::Local,
                "shared" => space = Space::Shared,
                "const" | "param" if is_load => space = Space::Const,
                "v2" | "v4" | "volatile" => {}
                _ => return Err(format!("unknown modifier {modifier}")),
            }
        }
        let (elements, mut address) = match data {
            Operand::List(elements) => {
                self.emit(LocateVector(Address(base, offset), bytes * elements.len() as u8));
                (&elements[..], Address(code::VECTOR_ADDRESS, 0))
            }
            _ => (std::slice::from_ref(data), Address(base, offset)),
        };
        for element in elements {
            let register = self.value(element)?;
            self.emit(match (is_load, space, bytes) {
                (true, Space::Global, 4) => LoadGlobal32(register, address),
                (true, Space::Global, 8) => LoadGlobal64(register, address),
                (true, Space::Local, 8) => LoadLocal64(register, address),
                (true, Space::Shared, 4) => LoadShared32(register, address),
                (true, ..) => Load(register, address, space, bytes),
                (false, Space::Local, 8) => StoreLocal64(register, address),
                (false, ..) => Store(register, address, space, bytes),
            });
            if is_load && kind.starts_with('s') {
                self.emit(extension([register; 2], kind)?);
            }
            address.1 += i32::from(bytes);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Kernel> {
        use Instruction::*;
        for (index, label) in self.branches {
            let place = *self.labels.get(&label).ok_or_else(|| format!("unknown label {}", label.1))?;
            match &mut self.kernel.code[index] {
                Jump(to) | Call(_, to) | BranchIf(.., to) | BranchSigned(.., to) | BranchUnsigned(.., to) => {
                    *to = place as u32
                }
                _ => unreachable!("only branches have labels"),
            }
        }
        self.kernel.numbers = self.numbers.into_iter().map(|(value, register)| (register, value)).collect();
        Ok(self.kernel)
    }
}
