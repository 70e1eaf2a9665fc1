//! The values that an op can give, by the statistics of its inputs.
//!
//! The bounds are loose on purpose. A wrong bit in an exponent is off by up to 2^128, and a false alarm would send
//! someone after sound hardware.

use crate::{Framework, Node};
use gradtape_kernels::Stats;
use gradtape_ops::{Bound, Floor};
use gradtape_recorder::format::{Arg, Argument, Output};
use gradtape_recorder::semantics::inputs_of;

/// Room for rounding, and for the constants of a formula.
const MARGIN: f64 = 16.0;

/// The least and the greatest value that an input can hold, if it is known to be finite.
fn range_of(node: &Node, input: usize) -> Option<(f64, f64)> {
    let dtype = node.inputs.get(input)?.tensor.layout.dtype;
    let stats_of = |output: &Output| output.stats.filter(|_| output.tensor.layout.dtype == dtype);
    // A foreign kernel is often given zeros to fill, and on a GPU that goes unseen.
    let may_be_unseen = node.inputs[input].tensor.device.is_some() && Framework::of(node.rank) == Framework::Torch;
    let is_blank = |(writer, at): &(Node, usize)| inputs_of(writer, &writer.outputs[*at]).next().is_none();
    let of_writes = || match node.writes_behind(input) {
        (writes, true) if may_be_unseen && writes.iter().any(is_blank) => None,
        (writes, true) => writes.iter().map(|(writer, at)| stats_of(&writer.outputs[*at])).collect(),
        _ => None,
    };
    let all: Vec<Stats> = node.inputs[input].stats.map(|own| vec![own]).or_else(of_writes)?;
    let is_known = node.inputs[input].tensor.layout.numel() > 0 && all.iter().all(Stats::is_finite);
    all.iter().map(|stats| (stats.min, stats.max)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).filter(|_| is_known)
}

/// The write with the largest finite value among those that an output depends on, and that value.
pub fn largest_input<'r>(node: &Node<'r>, output: usize) -> Option<(Node<'r>, usize, f64)> {
    let inputs = inputs_of(node, node.outputs.get(output)?).filter(|(_, input)| input.tensor.layout.dtype.is_float());
    let writes = inputs.flat_map(|(input, _)| node.writes_behind(input).0);
    let peaks = writes.filter_map(|(writer, at)| writer.outputs[at].stats.map(|stats| (writer, at, stats.peak())));
    peaks.max_by(|a, b| a.2.total_cmp(&b.2))
}

/// How much a division can magnify. `None` if the divisor may be 0.
fn magnification(node: &Node, divisor: &str) -> Option<f64> {
    let (least, greatest) = match node.argument(divisor)? {
        Argument::Tensor(input) => range_of(node, input)?,
        number => (number.as_number()?, number.as_number()?),
    };
    (least > 0.0 || greatest < 0.0).then(|| (1.0 / least.abs().min(greatest.abs())).max(1.0))
}

/// `None` if the op has no bound, or its inputs are not all known to be finite.
pub fn ceiling(node: &Node, output: &Output) -> Option<f64> {
    let is_plain = |arg: &Arg| !matches!(arg, Arg::Sparse(_) | Arg::Complex(..) | Arg::Opaque(_));
    let bound = node.traits().bound.filter(|_| !node.traits().custom)?;
    if !output.tensor.layout.dtype.is_float() || !node.args.iter().all(is_plain) {
        return None;
    }
    let inputs = || inputs_of(node, output);
    let peaks = inputs().map(|(input, _)| range_of(node, input).map(|(least, most)| least.abs().max(most.abs())));
    let numbers = node.args.iter().filter_map(|arg| match *arg {
        Arg::Float(value) => Some(value.is_finite().then_some(value.abs())),
        Arg::Int(value) => Some(Some((value as f64).abs())),
        _ => None,
    });
    let factors: Vec<f64> = peaks.chain(numbers).map(|factor| Some(factor?.max(1.0))).collect::<Option<_>>()?;
    let terms = inputs().map(|(_, input)| input.tensor.layout.numel() as f64).sum::<f64>().max(1.0);
    let largest = factors.iter().copied().fold(1.0, f64::max);
    let product = factors.iter().product::<f64>() * if node.def().pointwise { 1.0 } else { terms };
    let accumulates = node.argument("accumulate") == Some(Argument::Bool(true)) || node.argument("reduce").is_some();
    let bound = match bound {
        // A softmax may first round its input to a narrower dtype.
        Bound::One if largest < output.tensor.layout.dtype.largest() => 1.0,
        Bound::Input if !accumulates => largest + terms.ln(),
        Bound::Linear => product,
        Bound::Quotient(divisor) => product * magnification(node, divisor)?,
        // The exponential of a log-softmax's result is at most 1.
        Bound::LinearGivenLogs if range_of(node, 1)?.1 <= 0.0 => product,
        Bound::Quadratic => product * largest,
        Bound::Norm if node.argument("ord").is_none_or(|ord| ord.as_number() == Some(2.0)) => product * largest,
        Bound::Dropout => largest / (1.0 - node.number("p").filter(|&p| p < 1.0)?),
        _ => return None,
    };
    Some(MARGIN * bound)
}

/// The least value that an op can give, for the few ops whose results others count on to be positive.
pub fn floor(node: &Node, output: &Output) -> Option<f64> {
    match node.traits().floor.filter(|_| output.tensor.layout.dtype.is_float())? {
        Floor::Zero => Some(0.0),
        Floor::Square if node.number("exponent") == Some(2.0) => Some(0.0),
        Floor::Shifted if node.argument("alpha").is_none() => {
            let (added, (least, _)) = (node.number("other")?, range_of(node, node.argument("self")?.as_input()?)?);
            // Room for rounding, in the narrowest dtype too.
            Some(least + added - (least.abs() + added.abs()) / 4.0 - output.tensor.layout.dtype.smallest_normal())
        }
        _ => None,
    }
}
