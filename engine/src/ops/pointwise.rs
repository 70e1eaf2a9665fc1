//! What all elementwise ops share: broadcasting, type promotion, and one kernel that rounds once.

use super::promotion::{check_fits, common, rounded, wide};
use crate::dispatch::{Args, Op, Value};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, shape};
use gradtape_kernels::Expr;
use smallvec::SmallVec;

/// Which dtypes an op takes, and which it gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Typing {
    /// Any, and it gives the promoted one.
    Any,
    /// Likewise, but no `bool`.
    Numbers,
    /// Integers become `f32`.
    ToFloat,
    /// Only floats.
    Floats,
    /// No floats.
    Bits,
    /// Any, and it gives `bool`.
    Test,
    /// That of the first operand.
    First,
}

type Formula<'f> = dyn for<'b> Fn(&[Expr<'b>]) -> Expr<'b> + 'f;

/// An op whose first `N` parameters, tensors or numbers, are the operands of a formula. `None` comes as 0.
pub fn pointwise<const N: usize>(
    schema: &'static str,
    typing: Typing,
    formula: for<'b> fn([Expr<'b>; N], &Args) -> Expr<'b>,
) -> Op {
    let forward = move |args: &Args| run(args, N, typing, &|terms| formula(std::array::from_fn(|at| terms[at]), args));
    Op::new(schema, forward).pointwise()
}

/// Such an operand stays a `bool`, and has no say in the dtype.
fn is_mask(args: &Args, at: usize) -> bool {
    matches!(args.op.parameters[at].name, "mask" | "condition")
}

fn operand_dtype(args: &Args, count: usize, typing: Typing) -> Result<DType> {
    let voters = if typing == Typing::First { 1 } else { count };
    let votes = |&at: &usize| !is_mask(args, at) && !args.op.parameters[at].is_keyword;
    let dtype = common((0..voters).filter(votes).map(|at| &args.values[at]));
    let is_taken = match typing {
        Typing::Numbers => dtype != DType::Bool,
        Typing::Floats => args.accesses().all(|(tensor, _)| tensor.dtype().is_float()) && dtype.is_float(),
        Typing::Bits => !dtype.is_float(),
        _ => true,
    };
    ensure!(is_taken, "it is not defined for these dtypes");
    Ok(if typing == Typing::ToFloat && !dtype.is_float() { DType::F32 } else { dtype })
}

fn run(args: &Args, count: usize, typing: Typing, formula: &Formula) -> Result<Tensor> {
    let dtype = operand_dtype(args, count, typing)?;
    let mut operands = SmallVec::<[Value; 4]>::new();
    for (at, value) in args.values[..count].iter().enumerate() {
        let (parameter, is_test) = (&args.op.parameters[at], typing == Typing::Test);
        operands.push(match value {
            _ if is_mask(args, at) => {
                let mask = args.tensor(parameter.name)?;
                ensure!(mask.dtype() == DType::Bool, "{} must be of dtype bool", parameter.name);
                mask.into()
            }
            // A program cannot round to a narrow dtype. Scalars keep their precision, unless they are compared.
            Value::Tensor(tensor) if dtype != wide(dtype) && (is_test || tensor.rank() > 0) => {
                tensor.to_dtype(dtype)?.into()
            }
            Value::Tensor(_) => value.clone(),
            Value::None if matches!(parameter.default, Some(Value::None)) => Value::None,
            _ => {
                args.float(parameter.name)?;
                if typing == Typing::First {
                    check_fits(value, dtype)?;
                }
                if is_test { rounded(value, dtype) } else { value.clone() }
            }
        });
    }
    let inputs: SmallVec<[&Tensor; 4]> = operands.iter().filter_map(Value::as_tensor).collect();
    let shape = shape::broadcast(inputs.iter().map(|input| input.shape()))?;
    let output = args.output(&shape, if typing == Typing::Test { DType::Bool } else { dtype })?;
    let class = class_of(dtype);
    launch::map(&[&output], &inputs, &|builder, loaded| {
        let mut loaded = loaded.iter();
        let terms =
            operands.iter().enumerate().map(|(at, operand)| match operand.as_tensor().and_then(|_| loaded.next()) {
                Some(&element) if is_mask(args, at) => element,
                Some(element) => element.cast(class),
                None => operand.constant(builder, class),
            });
        Exprs::from_slice(&[formula(&terms.collect::<Exprs>())])
    })?;
    Ok(output)
}
