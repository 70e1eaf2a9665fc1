//! A peak in words: where most of it is, and what differs from the passes that fitted.

use super::account::Account;
use super::history::{History, Life};
use super::{Kind, total};
use crate::words::series;
use crate::{Framework, Node};
use bytesize::ByteSize;
use gradtape_recorder::format::Phase;
use std::collections::BTreeMap;

/// An explanation, and what to try.
pub(super) type Words = (String, Option<String>);

/// A result this many times its largest input is more likely an accident than not.
const SUSPECT_BROADCAST: u64 = 8;

fn broadcast(history: &History, life: &Life) -> Option<Words> {
    let node = Node::get(history.rank, life.op?).filter(|node| node.def().pointwise && node.inputs.len() > 1)?;
    let shapes = || node.inputs.iter().map(|input| &input.tensor.layout);
    let dims = shapes().map(|layout| layout.shape.len()).max()?;
    let size_at = |back| shapes().filter_map(|layout| layout.shape.iter().nth_back(back).copied()).max().unwrap_or(1);
    let result: Vec<_> = (0..dims).rev().map(size_at).collect();
    let elements = result.iter().fold(1u64, |count, &size| count.saturating_mul(size));
    (elements / SUSPECT_BROADCAST >= shapes().map(|layout| layout.numel()).max()?.max(1)).then(|| {
        let (line, inputs) = (node.place().short_line(), series(shapes()));
        let advice = "if that broadcast is an accident, give both sides the same shape; if not, compute it in chunks";
        (format!("At {line}, {inputs} broadcast to {result:?}."), Some(advice.to_owned()))
    })
}

/// The first tensor of the pass that outgrew its forerunners, and the largest.
fn larger_batch(history: &History, fresh: &[&Life], account: &Account) -> Option<Words> {
    let is_forward = |life: &Life| life.phase(history.rank) == Some(Phase::Forward);
    let compared = |life: &Life| {
        let (bytes, layout) = history.piles.get(&life.site?)?.largest.as_ref()?;
        let now = life.shape_text().unwrap_or_else(|| ByteSize(life.bytes).to_string());
        let layout = life.layout.as_ref().and(layout.as_ref());
        let then = layout.map_or_else(|| ByteSize(*bytes).to_string(), ToString::to_string);
        let line = life.place(history.rank).short_line();
        (life.bytes > *bytes).then(|| (life.bytes - bytes, format!("{line} makes {now} where the most was {then}")))
    };
    let grown: Vec<_> =
        fresh.iter().filter(|life| !life.is_workspace && is_forward(life)).filter_map(|life| compared(life)).collect();
    let (first, largest) = (&grown.first()?.1, &grown.iter().max_by_key(|(more, _)| *more)?.1);
    let then = if first == largest { String::new() } else { format!(", and then {largest}") };
    let advice = "cap the length of a sample, or batch by the total size and not by the count";
    let whole = account
        .whole_pass_bytes
        .map(ByteSize)
        .map(|estimate| format!(" Going by the earlier passes, all of this one would take an estimated {estimate}."));
    let text = format!("This batch is larger than any that passed: {first}{then}.{}", whole.unwrap_or_default());
    Some((text, Some(advice.to_owned())))
}

/// A loop within the pass, as over the tokens of a sequence, has gone round more often than before.
fn longer_loop(history: &History) -> Option<Words> {
    let mut sites: BTreeMap<_, (u64, u64, &Life)> = BTreeMap::new();
    for life in history.alive().filter(|life| life.born >= history.last_pass && life.kind == Kind::Activation) {
        let (bytes, count, _) = sites.entry(life.site?).or_insert((0, 0, life));
        (*bytes, *count) = (bytes.saturating_add(life.bytes), *count + 1);
    }
    let (site, (_, count, life)) = sites.into_iter().max_by_key(|(_, (bytes, ..))| *bytes)?;
    let usual = history.piles.get(&site).map(|pile| pile.usual_count).filter(|usual| (1..count).contains(usual))?;
    let line = life.place(history.rank).short_line();
    let text = format!(
        "This pass is longer than any that passed: {line} has saved {count} tensors where the most was {usual}."
    );
    Some((text, Some("cap the length of a sample, or run backward on it in parts".to_owned())))
}

fn new_state(history: &History, fresh: &[&Life], request: &Life) -> Option<Words> {
    let state = |lives: &mut dyn Iterator<Item = &Life>| {
        total(lives.filter(|life| life.kind == Kind::OptimizerState).map(|life| life.bytes))
    };
    let steps = &history.rank.steps;
    let just_made = |life: &&Life| steps.step_of(life.born).saturating_add(1) == steps.step_of(history.end);
    let (making, made) = (state(&mut fresh.iter().copied()), state(&mut history.alive().filter(just_made)));
    let text = match history.live_bytes.saturating_add(request.bytes) / 10 {
        least if making > least => {
            format!("The optimizer is making its state for the first time, {} so far.", ByteSize(making))
        }
        least if made > least => {
            format!("This is the first step that runs beside the optimizer's {} of state.", ByteSize(made))
        }
        _ => return None,
    };
    let advice = match Framework::of(history.rank) {
        Framework::Torch => "an optimizer with less state, or fused=True, which needs no temporaries",
        Framework::Engine => "an optimizer with less state",
    };
    Some((text, Some(advice.to_owned())))
}

pub(super) fn peak_words(history: &History, request: &Life, account: &Account) -> Words {
    let rank = history.rank;
    let fresh: Vec<_> = history.lives.iter().chain([request]).filter(|life| life.born >= history.last_pass).collect();
    let largest = history.alive().chain([request]).max_by_key(|life| life.bytes).unwrap_or(request);
    let mut sentences = Vec::from_iter(account.lines.first().map(|line| {
        format!("The most is at {}: {}, mainly {}.", line.place.short_line(), ByteSize(line.bytes), line.kind.name())
    }));
    let differences = [
        broadcast(history, largest),
        larger_batch(history, &fresh, account),
        longer_loop(history),
        new_state(history, &fresh, request),
    ];
    let (differences, advice): (Vec<_>, Vec<_>) = differences.into_iter().flatten().unzip();
    if history.earlier_peak > 0 && rank.steps.pass_of(history.last_pass) != rank.steps.passes().first() {
        sentences.push(format!("The passes before this one took at most {}.", ByteSize(history.earlier_peak)));
        let is_new =
            |life: &Life| life.site.and_then(|it| history.piles.get(&it)).is_none_or(|pile| pile.largest.is_none());
        if differences.is_empty() && largest.born >= history.last_pass && largest.site.is_some() && is_new(largest) {
            sentences.push(format!("None of them came to {} by this route.", largest.place(rank).short_line()));
        }
    } else if request.phase(rank) == Some(Phase::Backward) {
        sentences.push("The forward pass fitted, and backward needs its gradients beside what that saved.".to_owned());
    }
    sentences.extend(differences);
    (sentences.join(" "), advice.into_iter().flatten().next())
}
