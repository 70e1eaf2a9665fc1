//! The one sample that accounts for most of a spike.

use super::rows::{Rows, behind_row};
use crate::Node;
use crate::replay::{computed_values, copied_values};
use gradtape_ops::{Dependence, Hazard};

/// Among fewer rows, any may have most by chance.
const LEAST_ROWS: usize = 4;

/// The row that has more than all the others together.
fn dominant(terms: impl ExactSizeIterator<Item = f64>, rows: u64) -> Option<u64> {
    let (mut sums, width) = (vec![0.0; rows as usize], terms.len().checked_div(rows as usize).filter(|&it| it > 0)?);
    terms.enumerate().for_each(|(at, term)| sums[(at / width).min(rows as usize - 1)] += term.abs());
    let total: f64 = sums.iter().sum();
    sums.iter().position(|&sum| sum > total / 2.0 && sums.len() >= LEAST_ROWS).map(|row| row as u64)
}

fn rows_of(node: &Node, input: usize) -> Option<u64> {
    let layout = &node.inputs.get(input)?.tensor.layout;
    layout.shape.first().copied().filter(|&rows| rows <= layout.numel())
}

/// By the size of its values, for an input that is a batch.
pub fn in_batch(reader: &Node, input: usize) -> Option<Rows> {
    reader.inputs[input].tensor.layout.dtype.is_float().then_some(())?;
    let squares = copied_values(reader, input)?.into_iter().map(|value| value * value);
    behind_row(reader, input, dominant(squares, rows_of(reader, input)?)?)
}

/// By its term of the loss, for the op that reduces those.
pub fn in_loss(loss: &Node) -> Option<Rows> {
    let (rows, scores) = (rows_of(loss, 0)?, computed_values(loss, 0)?);
    let terms: Vec<f64> = match (loss.traits().is_loss, loss.traits().hazard) {
        (true, Some(Hazard::AveragesTargets)) if loss.inputs[0].tensor.layout.shape.len() == 2 => {
            let term =
                |(row, class): (&[f64], f64)| row.get(class as usize).filter(|_| class >= 0.0).copied().unwrap_or(0.0);
            scores
                .chunks((scores.len() / rows.max(1) as usize).max(1))
                .zip(computed_values(loss, 1)?)
                .map(term)
                .collect()
        }
        (true, _) => {
            scores.iter().zip(computed_values(loss, 1)?).map(|(score, target)| (score - target).powi(2)).collect()
        }
        _ => Some(scores).filter(|_| loss.traits().rows == Some(Dependence::Reduced))?,
    };
    let row = dominant(terms.into_iter(), rows)?;
    [1, 0]
        .into_iter()
        .filter(|&input| rows_of(loss, input) == Some(rows))
        .find_map(|input| behind_row(loss, input, row))
}
