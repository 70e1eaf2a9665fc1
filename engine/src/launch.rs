//! Running a device's primitives on tensors. Every op comes down to these.

use crate::error::ensure;
use crate::float8::Format;
use crate::{DType, Device, Result, Tensor, shape};
use gradtape_kernels::{Builder, Class, Combine, Expr, Fold, Layout, Operand};
use smallvec::SmallVec;

pub type Exprs<'b> = SmallVec<[Expr<'b>; 8]>;
/// From the inputs' elements to the results.
pub type Formula<'f> = dyn for<'b> Fn(&'b Builder, &[Expr<'b>]) -> Exprs<'b> + 'f;

pub fn overlaps(input: &Tensor, output: &Tensor) -> bool {
    let (a, b) = (input.layout().span(), output.layout().span());
    input.shares_memory(output) && a.start < b.end && b.start < a.end
}

fn loads<'b>(builder: &'b Builder, inputs: &[&Tensor]) -> Exprs<'b> {
    let load = |(number, input): (u8, &&Tensor)| match Format::of(input.dtype()) {
        Some(format) => format.decode(builder.input(number, Class::I64)),
        None => builder.input(number, input.class()),
    };
    (0..).zip(inputs).map(load).collect()
}

fn operand(tensor: &Tensor, layout: Layout) -> Operand {
    Operand { address: tensor.storage().address(), layout }
}

/// A layout as a program has it, which loads and stores an 8-bit float as a byte.
fn as_stored(layout: Layout) -> Layout {
    if layout.dtype.is_float8() { Layout { dtype: DType::U8, ..layout } } else { layout }
}

/// Stores a formula of the inputs, which broadcast, into outputs of one shape. They may overlap in any way.
pub fn map(outputs: &[&Tensor], inputs: &[&Tensor], formula: &Formula) -> Result<()> {
    let builder = Builder::default();
    let mut results = formula(&builder, &loads(&builder, inputs));
    for (result, output) in results.iter_mut().zip(outputs) {
        if let Some(format) = Format::of(output.dtype()) {
            *result = format.encode(*result, output.device().conventions());
        }
    }
    let program = builder.finish(&results);
    let (mut sources, mut copies) = (SmallVec::<[Operand; 4]>::new(), Vec::new());
    for &(mut input) in inputs {
        if outputs.iter().any(|output| overlaps(input, output) && input.layout() != output.layout()) {
            input = copies.push_mut(duplicate(input)?);
        }
        sources.push(operand(input, as_stored(shape::expanded(input.layout(), outputs[0].shape())?)));
    }
    let targets: SmallVec<[Operand; 2]> =
        outputs.iter().map(|output| operand(output, as_stored(output.layout().clone()))).collect();
    let done = outputs[0].device().lock().kernels.map(&program, &sources, &targets);
    Ok(done?)
}

/// [`map`] with the numbers of operands fixed.
pub fn store<const N: usize, const M: usize>(
    outputs: [&Tensor; M],
    inputs: [&Tensor; N],
    formula: impl for<'b> Fn([Expr<'b>; N]) -> [Expr<'b>; M],
) -> Result<()> {
    map(&outputs, &inputs, &|_, loaded| Exprs::from_slice(&formula(std::array::from_fn(|at| loaded[at]))))
}

/// A new tensor with the inputs' common shape.
pub fn compute<const N: usize>(
    inputs: [&Tensor; N],
    dtype: DType,
    formula: impl for<'b> Fn([Expr<'b>; N]) -> Expr<'b>,
) -> Result<Tensor> {
    let output = Tensor::unwritten(&shape::broadcast(inputs.map(Tensor::shape))?, dtype, inputs[0].device())?;
    store([&output], inputs, |loaded| [formula(loaded)])?;
    Ok(output)
}

/// A new tensor from coordinates, constants and random numbers alone.
pub fn generate(
    shape: &[i64],
    dtype: DType,
    device: &Device,
    formula: impl for<'b> Fn(&'b Builder) -> Expr<'b>,
) -> Result<Tensor> {
    let output = Tensor::unwritten(shape, dtype, device)?;
    map(&[&output], &[], &|builder, _| Exprs::from_slice(&[formula(builder)]))?;
    Ok(output)
}

/// Casts between real dtypes, and between complex ones.
pub fn copy(from: &Tensor, into: &Tensor) -> Result<()> {
    if from.dtype().is_complex() && into.dtype().is_complex() {
        return from.parts().iter().zip(&into.parts()).try_for_each(|(from, into)| copy(from, into));
    }
    if from.dtype().is_float8() && from.dtype() == into.dtype() {
        let [from, into] = [from, into].map(|tensor| tensor.with_layout(as_stored(tensor.layout().clone())));
        return copy(&from, &into);
    }
    store([into], [from], |[x]| [x])
}

/// A contiguous copy, of any dtype.
pub fn duplicate(tensor: &Tensor) -> Result<Tensor> {
    let output = Tensor::unwritten_of_any(tensor.shape(), tensor.dtype(), tensor.device())?;
    copy(tensor, &output).map(|()| output)
}

/// A complex tensor from its parts.
pub fn join(re: &Tensor, im: &Tensor) -> Result<Tensor> {
    let output = Tensor::unwritten_of_any(re.shape(), re.dtype().complex(), re.device())?;
    [re, im].into_iter().zip(&output.parts()).try_for_each(|(from, into)| copy(from, into)).map(|()| output)
}

/// Folds formulas of the inputs over the marked dimensions, which the results keep with size 1.
///
/// To the formula's coordinates, the folded dimensions come last.
pub fn fold<const N: usize, const M: usize>(
    inputs: [&Tensor; N],
    folded: &[bool],
    folds: [(Fold, DType); M],
    formula: impl for<'b> Fn([Expr<'b>; N]) -> [Expr<'b>; M],
) -> Result<[Tensor; M]> {
    let formula: &Formula = &|_, loaded| Exprs::from_slice(&formula(std::array::from_fn(|at| loaded[at])));
    reduce(&inputs, folded, &folds, formula).map(|outputs| std::array::from_fn(|at| outputs[at].clone()))
}

fn reduce(
    inputs: &[&Tensor],
    folded: &[bool],
    folds: &[(Fold, DType)],
    formula: &Formula,
) -> Result<SmallVec<[Tensor; 2]>> {
    let (shape, device) = (shape::broadcast(inputs.iter().map(|input| input.shape()))?, inputs[0].device());
    let builder = Builder::default();
    let program = builder.finish(&formula(&builder, &loads(&builder, inputs)));

    let dims = |wanted: bool| (0..shape.len()).filter(move |&dim| folded[dim] == wanted);
    let reordered = |input: &Tensor| {
        let layout = as_stored(shape::expanded(input.layout(), &shape)?);
        Ok(operand(input, shape::permuted(&layout, dims(false).chain(dims(true)))))
    };
    let sources = inputs.iter().copied().map(reordered).collect::<Result<SmallVec<[Operand; 4]>>>()?;
    let kept = shape::collapsed(&shape, folded);
    let outputs = folds.iter().map(|&(_, dtype)| Tensor::unwritten(&kept, dtype, device));
    let outputs = outputs.collect::<Result<SmallVec<[Tensor; 2]>>>()?;
    let targets: SmallVec<[_; 2]> = (folds.iter().zip(&outputs))
        .map(|(&(fold, _), output)| (fold, operand(output, shape::permuted(output.layout(), dims(false)))))
        .collect();
    let done = device.lock().kernels.reduce(&program, &sources[0].layout.shape, &sources, &targets);
    Ok(done.map(|()| outputs)?)
}

/// A sum of one formula, kept in `dtype`.
pub fn total<const N: usize>(
    inputs: [&Tensor; N],
    folded: &[bool],
    dtype: DType,
    formula: impl for<'b> Fn([Expr<'b>; N]) -> Expr<'b>,
) -> Result<Tensor> {
    fold(inputs, folded, [(Fold::Sum, dtype)], |loaded| [formula(loaded)]).map(|[sum]| sum)
}

/// The kernels that work along one dimension take it last. A scalar counts as one element.
fn along(tensor: &Tensor, dim: usize) -> Operand {
    let layout = match tensor.rank() {
        0 => Layout { offset: tensor.layout().offset, ..Layout::contiguous(tensor.dtype(), &[1]) },
        rank => shape::permuted(tensor.layout(), (0..rank).filter(|&other| other != dim).chain([dim])),
    };
    operand(tensor, layout)
}

pub fn scan(fold: Fold, input: &Tensor, dim: usize) -> Result<Tensor> {
    let output = Tensor::unwritten(input.shape(), input.dtype(), input.device())?;
    let done = input.device().lock().kernels.scan(fold, &along(input, dim), &along(&output, dim));
    Ok(done.map(|()| output)?)
}

pub fn sorting_positions(input: &Tensor, dim: usize, descending: bool) -> Result<Tensor> {
    let output = Tensor::unwritten(input.shape(), DType::I64, input.device())?;
    let done = input.device().lock().kernels.sort(descending, &along(input, dim), &along(&output, dim));
    Ok(done.map(|()| output)?)
}

/// The result has the shape of `index`, which is that of `source` but along `dim`.
pub fn gather(source: &Tensor, dim: usize, index: &Tensor) -> Result<Tensor> {
    let output = Tensor::unwritten(index.shape(), source.dtype(), source.device())?;
    let done = source.device().lock().kernels.gather(&along(source, dim), &along(index, dim), &along(&output, dim));
    Ok(done.map(|()| output)?)
}

/// `source` and `index` have one shape, which is that of `output` but along `dim`.
pub fn scatter(combine: Combine, source: &Tensor, dim: usize, index: &Tensor, output: &Tensor) -> Result<()> {
    ensure!(!overlaps(source, output) && !overlaps(index, output), "an input shares memory with the tensor written");
    let [source, index, target] = [source, index, output].map(|tensor| along(tensor, dim));
    let done = output.device().lock().kernels.scatter(combine, &source, &index, &target);
    Ok(done?)
}

/// Of `[batch, m, k]` and `[batch, k, n]`. The addend broadcasts, and has the result's dtype.
pub fn matmul(left: &Tensor, right: &Tensor, addend: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
    if left.dtype().is_float8() {
        let widened = |tensor: &Tensor| compute([tensor], DType::F32, |[x]| x);
        let product = matmul(&widened(left)?, &widened(right)?, addend.map(widened).transpose()?.as_ref(), DType::F32)?;
        return compute([&product], dtype, |[x]| x);
    }
    let ([batch, rows, _], [_, _, columns]) = (left.dims()?, right.dims()?);
    let output = Tensor::unwritten(&[batch, rows, columns], dtype, left.device())?;
    let addend =
        addend.map(|addend| shape::expanded(addend.layout(), output.shape()).map(|full| operand(addend, full)));
    let addend = addend.transpose()?;
    let done =
        left.device().lock().kernels.matmul(&left.operand(), &right.operand(), addend.as_ref(), &output.operand());
    Ok(done.map(|()| output)?)
}
