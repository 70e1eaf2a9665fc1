//! The rules that a call of a [`Device`](crate::Device) must keep. Every device checks them before it writes anything.

use smallvec::SmallVec;

use crate::{Address, Binary, Class, Combine, DType, DeviceError, Fold, Instruction, Operand, Program, Slot, Unary};

/// The most inputs and outputs that a `map` or a `reduce` has together.
pub const MOST_OPERANDS: usize = 13;
/// The length of the longest program.
const MOST_INSTRUCTIONS: usize = 8192;
const STORAGE_ALIGNMENT: u64 = 64;

type Checked<T = ()> = Result<T, DeviceError>;

#[cold]
pub(crate) fn invalid(reason: std::fmt::Arguments) -> DeviceError {
    DeviceError::Invalid(reason.to_string())
}

macro_rules! require {
    ($condition:expr, $($reason:tt)*) => {
        if !$condition {
            return Err(invalid(format_args!($($reason)*)));
        }
    };
}

/// Checks that some bytes lie in their segment, which has this size if it exists. No bytes are anywhere.
#[inline]
pub fn bytes(address: Address, bytes: u64, segment_bytes: Option<u64>) -> Checked {
    let Address { segment, offset } = address;
    match segment_bytes {
        _ if bytes == 0 => {}
        None => return Err(invalid(format_args!("there is no segment {}", segment.0))),
        Some(size) => {
            require!(
                offset.saturating_add(bytes) <= size,
                "{bytes} bytes at offset {offset} do not fit in a segment of {size}"
            )
        }
    }
    Ok(())
}

/// Checks an operand's layout, alignment and bounds, and gives its span. The other checks count on this one.
#[inline]
pub fn operand(operand: &Operand, segment_bytes: Option<u64>) -> Checked<std::ops::Range<u64>> {
    let span = operand.layout.checked_span().map_err(|error| invalid(format_args!("{error}")))?;
    let offset = operand.address.offset;
    require!(
        span.is_empty() || offset.is_multiple_of(STORAGE_ALIGNMENT),
        "a storage at offset {offset} is not aligned to 64 bytes"
    );
    bytes(operand.address, span.end, segment_bytes).map(|()| span)
}

pub(crate) fn class_of(dtype: DType) -> Checked<Class> {
    Class::of(dtype).ok_or_else(|| invalid(format_args!("kernels do not compute with {dtype}")))
}

fn class(operand: &Operand) -> Checked<Class> {
    class_of(operand.layout.dtype)
}

#[inline]
fn shape(operand: &Operand, shape: &[u64]) -> Checked {
    require!(
        operand.layout.shape.iter().eq(shape),
        "an operand has shape {:?} where {shape:?} is needed",
        operand.layout.shape
    );
    Ok(())
}

fn dtype(operand: &Operand, dtype: DType) -> Checked {
    require!(operand.layout.dtype == dtype, "an operand has dtype {} where {dtype} is needed", operand.layout.dtype);
    Ok(())
}

fn extent(operand: &Operand) -> [u64; 2] {
    let span = operand.layout.span();
    [span.start, span.end].map(|at| operand.address.offset.wrapping_add(at))
}

/// Each stride must step over all that the smaller ones reach, and its span must be apart from the others'. With
/// `in_place`, another may be the very same view.
fn writable<'a>(output: &Operand, others: impl IntoIterator<Item = &'a Operand>, in_place: bool) -> Checked {
    let (layout, [start, end]) = (&output.layout, extent(output));
    if start == end {
        return Ok(());
    }
    let moving = |operand: &'_ Operand| -> SmallVec<[(u64, u64); 6]> {
        operand.layout.dims().rev().filter(|&(size, _)| size > 1).map(|(size, stride)| (stride, size)).collect()
    };
    let (mut dims, mut reach) = (moving(output), 0);
    dims.sort_unstable();
    for (stride, size) in dims {
        require!(
            stride > reach,
            "an output of shape {:?} and strides {:?} overlaps itself",
            layout.shape,
            layout.strides
        );
        reach += stride * (size - 1);
    }
    for other in others.into_iter().filter(|other| other.address.segment == output.address.segment) {
        let [from, to] = extent(other);
        let is_same = || from == start && other.layout.dtype == layout.dtype && moving(other) == moving(output);
        require!(from.max(start) >= to.min(end) || in_place && is_same(), "an output overlaps another operand");
    }
    Ok(())
}

fn is_well_typed(code: &[(Instruction, Class)], slot: usize, rank: usize, inputs: &[Operand]) -> bool {
    let ((instruction, class), of) = (code[slot], |operand: Slot| code[usize::from(operand)].1);
    match instruction {
        Instruction::Input(number) => {
            inputs.get(usize::from(number)).is_some_and(|input| Class::of(input.layout.dtype) == Some(class))
        }
        Instruction::Float(_) => class.is_float(),
        Instruction::Int(_) => !class.is_float(),
        Instruction::Coordinate(dim) => usize::from(dim) < rank && class == Class::I64,
        Instruction::Random { .. } => class != Class::Bool,
        Instruction::Cast(_) => true,
        Instruction::Unary(Unary::Not, a) => of(a) == class && !class.is_float(),
        Instruction::Unary(Unary::Neg | Unary::Abs, a) => of(a) == class && class != Class::Bool,
        Instruction::Unary(_, a) => of(a) == class && class.is_float(),
        Instruction::Binary(op, a, b) => {
            let (takes, gives) = match op {
                Binary::And | Binary::Or | Binary::Xor => (!of(a).is_float(), of(a)),
                Binary::Atan2 => (of(a).is_float(), of(a)),
                Binary::Eq | Binary::Lt | Binary::Le => (of(a) != Class::Bool, Class::Bool),
                _ => (of(a) != Class::Bool, of(a)),
            };
            takes && of(a) == of(b) && class == gives
        }
        Instruction::MulAdd(a, b, c) => [of(a), of(b), of(c)] == [class; 3] && class.is_float(),
        Instruction::Select(condition, a, b) => [of(condition), of(a), of(b)] == [Class::Bool, class, class],
    }
}

fn program(program: &Program, of_shape: &[u64], inputs: &[Operand], outputs: usize) -> Checked {
    let Program { code, results } = program;
    require!(inputs.len() + outputs <= MOST_OPERANDS, "a kernel has at most {MOST_OPERANDS} operands");
    require!(code.len() <= MOST_INSTRUCTIONS, "a program has at most {MOST_INSTRUCTIONS} instructions");
    require!(results.len() == outputs, "the program has {} results for {outputs} outputs", results.len());
    inputs.iter().try_for_each(|input| shape(input, of_shape))?;
    let mut needed: SmallVec<[bool; 64]> = smallvec::smallvec![false; code.len()];
    for &result in results {
        require!(usize::from(result) < code.len(), "result {result} is not in the program");
        needed[usize::from(result)] = true;
    }
    for (slot, &(instruction, class)) in code.iter().enumerate().rev() {
        if !needed[slot] {
            continue;
        }
        for operand in instruction.operands().map(usize::from) {
            require!(operand < slot, "instruction {slot} uses a value that is not there yet");
            needed[operand] = true;
        }
        let fits = is_well_typed(code, slot, of_shape.len(), inputs);
        require!(fits, "instruction {slot}, {instruction:?} of class {class:?}, does not fit its operands");
    }
    Ok(())
}

/// For [`Device::map`](crate::Device::map).
pub fn map(code: &Program, inputs: &[Operand], outputs: &[Operand]) -> Checked {
    let Some(first) = outputs.first() else { return program(code, &[], &[], 0) };
    for (number, output) in outputs.iter().enumerate() {
        class(output)?;
        shape(output, &first.layout.shape)?;
        writable(output, inputs, true)?;
        if number > 0 {
            writable(output, &outputs[..number], false)?;
        }
    }
    program(code, &first.layout.shape, inputs, outputs.len())
}

/// For [`Device::reduce`](crate::Device::reduce).
pub fn reduce(code: &Program, whole: &[u64], inputs: &[Operand], outputs: &[(Fold, Operand)]) -> Checked {
    let elements = whole.iter().fold(1u64, |count, &size| count.saturating_mul(size));
    require!(whole.len() <= 64 && isize::try_from(elements).is_ok(), "the shape {whole:?} is too large");
    for (number, (fold, output)) in outputs.iter().enumerate() {
        class(output)?;
        shape(output, &whole[..outputs[0].1.layout.shape.len().min(whole.len())])?;
        writable(output, inputs.iter().chain(outputs[..number].iter().map(|(_, earlier)| earlier)), false)?;
        let has_answer = elements > 0 || output.layout.numel() == 0 || !matches!(fold, Fold::ArgMin | Fold::ArgMax);
        require!(has_answer, "no values have no least or greatest one");
    }
    program(code, whole, inputs, outputs.len())
}

/// For [`Device::scan`](crate::Device::scan).
pub fn scan(fold: Fold, input: &Operand, output: &Operand) -> Checked {
    require!(!matches!(fold, Fold::ArgMin | Fold::ArgMax), "there is no running {fold:?}");
    class(input)?;
    shape(output, &input.layout.shape)?;
    dtype(output, input.layout.dtype)?;
    writable(output, [input], false)
}

/// For [`Device::matmul`](crate::Device::matmul).
pub fn matmul(left: &Operand, right: &Operand, addend: Option<&Operand>, output: &Operand) -> Checked {
    let (&[batch, rows, terms], &[_, _, columns]) = (&left.layout.shape[..], &right.layout.shape[..]) else {
        return Err(invalid(format_args!("cannot multiply {} by {}", left.layout, right.layout)));
    };
    shape(right, &[batch, terms, columns])?;
    dtype(right, left.layout.dtype)?;
    shape(output, &[batch, rows, columns])?;
    let (given, made) = (left.layout.dtype, output.layout.dtype);
    let fits = class(left)?.is_float() && (made == given || made == DType::F32 && class(left)? == Class::F32);
    require!(fits, "{} and {} cannot give {}", left.layout, right.layout, output.layout);
    addend.into_iter().try_for_each(|addend| shape(addend, &output.layout.shape).and(dtype(addend, made)))?;
    writable(output, [left, right].into_iter().chain(addend), false)
}

/// `list` has an element for each index into `table`.
fn indexing(table: &Operand, index: &Operand, list: &Operand) -> Checked {
    dtype(index, DType::I64)?;
    dtype(list, table.layout.dtype)?;
    shape(list, &index.layout.shape)?;
    let [of_table, of_index] =
        [table, index].map(|operand| operand.layout.shape.split_last().map_or(&[][..], |(_, lines)| lines));
    require!(
        of_table == of_index,
        "an index of shape {:?} does not fit a tensor of shape {:?}",
        index.layout.shape,
        table.layout.shape
    );
    Ok(())
}

/// For [`Device::gather`](crate::Device::gather). The indices' values are left to the device.
pub fn gather(source: &Operand, index: &Operand, output: &Operand) -> Checked {
    indexing(source, index, output).and_then(|()| writable(output, [source, index], false))
}

/// For [`Device::scatter`](crate::Device::scatter), likewise.
pub fn scatter(combine: Combine, source: &Operand, index: &Operand, output: &Operand) -> Checked {
    if combine == Combine::Add {
        class(output)?;
    }
    indexing(output, index, source).and_then(|()| writable(output, [source, index], false))
}

/// For [`Device::sort`](crate::Device::sort).
pub fn sort(input: &Operand, positions: &Operand) -> Checked {
    class(input)?;
    shape(positions, &input.layout.shape)?;
    dtype(positions, DType::I64)?;
    writable(positions, [input], false)
}
