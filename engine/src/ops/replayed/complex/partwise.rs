//! Ops that never mix real and imaginary parts, and so run as the real op on each.

use crate::dispatch::{Args, Op, Value};
use crate::{DType, Result, Tensor, launch};

const PARTWISE: &str = "\
    clone to_copy copy fill zero cat stack repeat flip roll tril triu diag_embed constant_pad_nd where masked_fill \
    empty empty_like new_empty zeros zeros_like new_zeros full full_like new_full scalar_tensor \
    index unsafe_index index_put unsafe_index_put index_put_impl index_select index_add index_copy index_fill gather \
    scatter scatter_add take put masked_select masked_scatter masked_scatter_backward slice_scatter select_scatter \
    diagonal_scatter slice_backward select_backward diagonal_backward unfold_backward neg sum mean cumsum trace";

/// What these give has no imaginary part.
const REAL_VALUED: &str = "ones ones_like new_ones eye";

/// The parameters that hold values. The others, such as sizes and masks, are the same for both parts.
const DATA: &str = "self other tensors src source values value fill_value s grad_output grad_in";

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// Part 0 is the real one.
fn part_of(value: &Value, part: usize) -> Result<Value> {
    Ok(match value {
        Value::List(items) => items.iter().map(|item| part_of(item, part)).collect::<Result<Vec<_>>>()?.into(),
        Value::Complex(re, im) => [*re, *im][part].into(),
        Value::Tensor(tensor) if tensor.dtype().is_complex() => tensor.parts()[part].clone().into(),
        Value::Tensor(real) if part == 1 => {
            Tensor::zeros(&[], real.dtype(), real.device())?.expand(real.shape())?.into()
        }
        real if part == 1 && real.as_number().is_some() => 0.into(),
        other => other.clone(),
    })
}

fn on_part(real: &'static Op, args: &Args, part: usize) -> Result<Tensor> {
    let values = args.values.iter().zip(&real.parameters).map(|(value, parameter)| match value {
        Value::DType(dtype) => Ok(dtype.component().into()),
        _ if lists(DATA, parameter.name) => part_of(value, part),
        _ => Ok(value.clone()),
    });
    real.call(Some(&args.device), values.collect::<Result<_>>()?)?.into_tensor()
}

fn run(real: &'static Op, args: &Args, is_real_valued: bool) -> Result<Tensor> {
    let re = on_part(real, args, 0)?;
    let im = || if is_real_valued { re.zeros_like() } else { on_part(real, args, 1) };
    let dtype = if real.is_in_place { args.input()?.dtype() } else { args.dtype_or(re.dtype().complex()) };
    match dtype {
        // A cast to `bool` is the one cast to a real dtype that does not drop the imaginary part.
        DType::Bool => re.logical_or(im()?),
        _ if !dtype.is_complex() => Ok(re),
        _ if real.is_in_place => im().and(args.input().cloned()),
        _ => launch::join(&re, &im()?),
    }
}

pub(super) fn twin_of(real: &'static Op) -> Option<Op> {
    let name = gradtape_ops::aten::base_name(real.name());
    let is_real_valued = lists(REAL_VALUED, name);
    (is_real_valued || lists(PARTWISE, name)).then(|| real.running(move |args| run(real, args, is_real_valued)))
}
