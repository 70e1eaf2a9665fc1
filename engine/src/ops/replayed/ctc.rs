//! The loss of connectionist temporal classification, by the forward-backward algorithm of Graves and others.
//!
//! A sample's *states* are its labels with a blank before, between and after them.

use super::math::logaddexp;
use super::operands::narrow;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch};

const IMPOSSIBLE: f64 = f64::NEG_INFINITY;

struct Lattice {
    log_probs: Tensor,
    /// The class of each state, as `[batch, states]`.
    classes: Tensor,
    /// The log-probability of each state at each time.
    emissions: Tensor,
    /// Columns with each sample's number of frames, and the number of its last state.
    frames: Tensor,
    last_state: Tensor,
    states: Tensor,
}

impl Lattice {
    fn of(args: &Args) -> Result<Lattice> {
        let (log_probs, targets, blank) = (args.wide("log_probs")?, args.tensor("targets")?, args.int("blank")?);
        let ([times, batch, _], frames, lengths) =
            (log_probs.dims()?, args.listed("input_lengths")?, args.listed("target_lengths")?);
        ensure!(log_probs.numel() > 0, "log_probs must not be empty");
        ensure!([frames.len(), lengths.len()] == [batch as usize; 2], "there must be a length for each sample");
        ensure!(frames.iter().all(|frames| (0..=times).contains(frames)), "an input length is more than {times}");
        let (labels, room) = (targets.to_vec::<i64>()?, targets.size(-1)?);
        ensure!(
            lengths.iter().all(|length| (0..=room.min(labels.len() as i64)).contains(length)),
            "a target length is more than {room}"
        );
        let fits = match targets.rank() {
            1 => lengths.iter().sum::<i64>() == room,
            rank => rank == 2 && targets.size(0)? == batch,
        };
        ensure!(fits, "targets must have a row for each sample, or all their labels and no more");
        let count = 2 * lengths.iter().max().unwrap_or(&0) + 1;
        let (mut classes, mut start) = (Vec::new(), 0);
        for &length in &lengths {
            let states = labels[start..][..length as usize].iter().flat_map(|&label| [blank, label]);
            classes.extend(states.chain(std::iter::repeat(blank)).take(count as usize));
            start += if targets.rank() == 1 { length } else { room } as usize;
        }
        let classes = args.indices(&classes)?.view(&[batch, count])?;
        Ok(Lattice {
            emissions: log_probs.gather(2, &classes.expand(&[times, batch, count])?)?,
            log_probs,
            classes,
            frames: args.indices(&frames)?.unsqueeze(1)?,
            last_state: args.indices(&lengths)?.mul(2)?.unsqueeze(1)?,
            states: Tensor::arange(0, count, DType::I64, &args.device)?,
        })
    }

    /// For each time and state, the log-probability of all paths between there and the start, or else the end.
    fn sweep(&self, from_start: bool) -> Result<Tensor> {
        let ([times, batch, count], dtype) = (self.emissions.dims()?, self.emissions.dtype());
        let shifted = |rows: &Tensor, by: i64, fill: f64| match from_start {
            true => narrow(&rows.pad(&[by, 0], fill)?, 1, 0, count),
            false => narrow(&rows.pad(&[0, by], fill)?, 1, by, count),
        };
        // A blank may be skipped between two labels that differ.
        let may_skip = shifted(&self.classes, 2, 0.0)?.ne(&self.classes)?;
        let all = Tensor::unwritten(self.emissions.shape(), dtype, self.states.device())?;
        let mut previous = Tensor::full(&[batch, count], IMPOSSIBLE, dtype, all.device())?;
        for time in (0..times).map(|step| if from_start { step } else { times - 1 - step }) {
            let (one, two, now) =
                (shifted(&previous, 1, IMPOSSIBLE)?, shifted(&previous, 2, IMPOSSIBLE)?, all.select(0, time)?);
            let emitted = self.emissions.select(0, time)?;
            let inputs = [&previous, &one, &two, &may_skip, &emitted, &self.states, &self.last_state, &self.frames];
            launch::store([&now], inputs, |[same, one, two, may_skip, emitted, state, last, frames]| {
                let arriving = logaddexp(logaddexp(same, one), two.unless(!may_skip, IMPOSSIBLE));
                let (is_first, is_open) = match from_start {
                    true => (frames.like(time as f64).eq(0.0), state.le(1.0)),
                    false => (frames.eq(time as f64 + 1.0), state.ge(last - 1.0)),
                };
                let arriving = arriving.unless(is_first, arriving.like(IMPOSSIBLE).unless(is_open, 0.0));
                [(arriving + emitted).unless(state.gt(last) | frames.le(time as f64), IMPOSSIBLE)]
            })?;
            previous = now;
        }
        Ok(all)
    }
}

fn loss(args: &Args) -> Result<Tensor> {
    let lattice = Lattice::of(args)?;
    let at_start = lattice.sweep(false)?.select(0, 0)?.masked_fill(&lattice.states.gt(1)?, IMPOSSIBLE)?;
    let is_empty = lattice.frames.add(&lattice.last_state)?.eq(0)?;
    args.like("log_probs", at_start.logsumexp(&[1], true)?.neg()?.masked_fill(&is_empty, 0)?.squeeze(1)?)
}

/// As in PyTorch, this is the gradient of the scores before their softmax.
fn backward(args: &Args) -> Result<Tensor> {
    let lattice = Lattice::of(args)?;
    let (log_probs, dtype) = (&lattice.log_probs, lattice.log_probs.dtype());
    let (grad, loss) = (args.wide("grad")?.unsqueeze(-1)?, args.wide("neg_log_likelihood")?.unsqueeze(-1)?);
    let Lattice { emissions, frames, states, last_state, .. } = &lattice;
    let times = args.positions_along(log_probs, 0)?;
    let inputs = [&lattice.sweep(true)?, &lattice.sweep(false)?, &loss, emissions, &times, frames, states, last_state];
    let shares = launch::compute(inputs, dtype, |[before, after, loss, emitted, time, frames, state, last]| {
        // No path ends in these states, so not even a NaN is theirs.
        let is_unfinished = frames.eq(time + 1.0) & state.lt(last - 1.0);
        (before + after + loss - emitted).exp().unless(is_unfinished, 0.0)
    })?;
    let by_class = log_probs.zeros_like()?.scatter_add(2, &lattice.classes.expand(shares.shape())?, &shares)?;
    let inputs = [log_probs, &by_class, &grad, &loss, frames, &times];
    launch::compute(inputs, args.layout("log_probs")?.dtype, |[log_prob, share, grad, loss, frames, time]| {
        let is_lost = loss.eq(f64::INFINITY);
        let slope = (log_prob.exp() - share).unless(is_lost | loss.is_nan() | log_prob.eq(IMPOSSIBLE), f64::NAN) * grad;
        let slope = if args.flag("zero_infinity") { slope.unless(is_lost, 0.0) } else { slope };
        slope.unless(time.ge(frames), 0.0)
    })
}

/// cuDNN gives the gradient along with the loss.
fn with_gradient(args: &Args) -> Result<[Tensor; 2]> {
    let loss = loss(args)?;
    let given = [("grad", loss.ones_like()?.into()), ("neg_log_likelihood", loss.clone().into())];
    Ok([loss, args.call_with(&CTC_BACKWARD, given)?.into_tensor()?])
}

ops! {
    CUDNN = Op::new(
        "_cudnn_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, deterministic, zero_infinity)",
        with_gradient,
    );

    CTC = Op::new("_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank=0, zero_infinity=False)", loss);

    CTC_BACKWARD = Op::new(
        "_ctc_loss_backward(grad, log_probs, targets, input_lengths, target_lengths, neg_log_likelihood, log_alpha, \
         blank, zero_infinity=False)",
        backward,
    );
}
