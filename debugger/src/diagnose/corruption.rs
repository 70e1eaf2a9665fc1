//! Results that are no line's fault: those that an op's inputs cannot explain, and those that a recheck refuted.

use super::bounds::{ceiling, floor, largest_input};
use super::{Diagnosis, Failure, Hop, Listed, Verdict};
use crate::words::{non_finite, number};
use crate::{Node, Run};
use gradtape_recorder::format::{EventId, Summary};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;

/// A value this large is followed back, in case it is what overflowed.
const HUGE: f64 = 1e9;
const LONGEST_TRAIL: usize = 10_000;
/// Other threads' ops may come between an op and the record of its recheck.
const MOST_EVENTS_SINCE_RECHECK: u64 = 1000;
const ADVICE: &str = "gradtape replay --repeat 3, which tells a fault of the hardware from one of a library's kernel";

/// What an output holds that its inputs rule out, and what they rule out.
fn excess(node: &Node, output: usize) -> Option<(String, String)> {
    let written = node.outputs.get(output)?;
    let stats = written.stats.filter(|_| written.tensor.layout.numel() > 0)?;
    if let Some(least) = floor(node, written).filter(|&least| stats.is_finite() && stats.min < least) {
        return Some((number(stats.min), format!("value below {}", number(least))));
    }
    let most = ceiling(node, written)?;
    // Kernels keep intermediate values in any float dtype that they are given.
    let floats = node.inputs.iter().map(|input| &input.tensor).chain([&written.tensor]).map(|it| it.layout.dtype);
    let range = floats.filter(|dtype| dtype.is_float()).map(|dtype| dtype.largest()).fold(f64::INFINITY, f64::min);
    let holds = match stats.is_finite() {
        true => (stats.peak() > most).then(|| number(stats.peak())),
        false => (most < range).then(|| non_finite(&stats)),
    };
    Some((holds?, format!("magnitude above {}", number(most))))
}

fn describe(failure: &mut Failure, node: &Node, output: usize) {
    let written = &node.outputs[output];
    failure.place = node.place();
    failure.output = Some(node.output_facts(output));
    failure.inputs = node.all_input_facts().take(super::report::MOST_INPUTS_SHOWN).collect();
    failure.elements = written.bad.iter().map(|&flat| written.tensor.layout.unravel(flat).to_vec()).collect();
    failure.derivative_of = super::explain::derivative_of(node);
    failure.advice = Some(ADVICE.to_owned());
}

/// Moves the blame for a non-finite value that began in `output` of `origin`, if that is impossible, or an input is, or
/// a huge value further back.
pub(super) fn reconsider(failure: &mut Failure, origin: &Node, output: usize) {
    let earlier = |(node, output): &(_, usize)| largest_input(node, *output).filter(|(.., peak)| *peak > HUGE);
    let trail = std::iter::successors(Some((origin.clone(), output)), |at| earlier(at).map(|(node, at, _)| (node, at)));
    let read = origin.outputs.get(output).into_iter().flat_map(|written| inputs_of(origin, written));
    let mut suspects = trail.take(LONGEST_TRAIL).chain(read.flat_map(|(input, _)| origin.writes_behind(input).0));
    let Some(((holds, ruled_out), node, output)) = suspects.find_map(|(node, at)| Some((excess(&node, at)?, node, at)))
    else {
        return;
    };
    let sequel =
        (node.id != origin.id).then(|| format!(" That value led to the NaN or Inf at {}.", failure.place.short_line()));
    let mut path = std::mem::take(&mut failure.path);
    if sequel.is_some() {
        path.insert(0, Hop { place: node.place(), holds: holds.clone(), guess: false });
    }
    let witness = failure.witness.filter(|_| node.rank.steps.step_of(node.id) == failure.place.step);
    *failure = Failure { harm: failure.harm.clone(), rank: failure.rank, path, witness, ..Failure::default() };
    describe(failure, &node, output);
    failure.mechanism = "impossible_output";
    failure.explanation = format!(
        "Its inputs cannot explain this output: it holds {holds}, and from them this op can give no {ruled_out}.{} \
         So this line is not at fault. The hardware or the op's kernel is, or something changed its memory unseen.",
        sequel.unwrap_or_default()
    );
}

/// The ops that gave another result when the recording ran them again, each with that output, and whether the result
/// that the program got was the odd one.
pub(crate) fn refuted(rank: &Rank) -> impl Iterator<Item = (Node<'_>, usize, bool)> {
    rank.summary.iter().filter_map(|record| {
        let Summary::Mismatch { before, digest, outvoted } = *record else { return None };
        let recent = || Node::all_in(rank, EventId(before.0.saturating_sub(MOST_EVENTS_SINCE_RECHECK))..before).rev();
        let own = |node: &Node| node.outputs.iter().position(|it| it.stats.is_some_and(|stats| stats.digest == digest));
        // The result may have changed between its recording and its recheck.
        let latest = || recent().find(|node| !node.outputs.is_empty()).map(|node| (node, 0, outvoted));
        recent().find_map(|node| own(&node).map(|output| (node, output, outvoted))).or_else(latest)
    })
}

/// A failed recheck is the finding of a run that has no other, and else a warning beside that one.
pub(super) fn add_rechecks(diagnosis: &mut Diagnosis, run: &Run) {
    let mut all = run.ranks.iter().flat_map(refuted);
    let Some((node, output, outvoted)) = all.next() else { return };
    let (place, others) = (node.place(), all.count());
    let also = if others > 0 { format!(" {others} more of the rechecked ops did so too.") } else { String::new() };
    if diagnosis.failure.is_some() {
        let (op, line, step) = (&node.def().name, place.short_line(), place.step);
        let note =
            format!("At step {step}, {op} at {line} gave two results for the same inputs.{also} Suspect the hardware.");
        return diagnosis.notes.insert(0, note);
    }
    let harm = format!("An op gave two results for the same inputs at step {}.", place.step);
    let whose =
        if outvoted { "The program got the odd one, and went on with it" } else { "The program got the usual one" };
    let explanation = format!(
        "The recording ran this op again, and the bits differed. {whose}.{also} This line is not at fault: suspect the hardware."
    );
    let rank = node.rank.number;
    let mut failure =
        Failure { rank, harm: harm.clone(), mechanism: "failed_recheck", explanation, ..Failure::default() };
    describe(&mut failure, &node, output);
    diagnosis.failures.push(Listed { number: 1, shown: true, verdict: Verdict::Corrupt, rank, place, harm });
    (diagnosis.verdict, diagnosis.failure, diagnosis.memory) = (Verdict::Corrupt, Some(failure), None);
}
