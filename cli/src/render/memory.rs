//! Where memory went, and how a replay of the allocations fared.

use super::op_name;
use super::page::*;
use bytesize::ByteSize;
use gradtape_debugger::diagnose::Memory;
use gradtape_debugger::memory::{Account, Cause, Holder, Share};
use gradtape_debugger::replay::{Replay, Room};
use gradtape_debugger::words::counted;

const MOST_ROWS: usize = 6;
const WIDEST_SOURCE: usize = 48;

fn size(bytes: u64) -> String {
    format!("{:>10}", ByteSize(bytes).to_string())
}

fn title(page: &mut Page, text: &str) {
    page.gap();
    page.line(2, [(STRONG, text)]);
}

/// The first few, down to a hundredth of the largest.
fn notable<T>(items: &[T], bytes: impl Fn(&T) -> u64) -> impl Iterator<Item = &T> {
    let least = items.first().map_or(0, |largest| bytes(largest) / 100);
    items.iter().take(MOST_ROWS).filter(move |item| bytes(item) >= least)
}

fn lines(page: &mut Page, heading: &str, holders: &[Holder]) {
    let row = |holder: &Holder| {
        let shape = holder.shape.clone().unwrap_or_default();
        let source = holder.place.source.as_deref().unwrap_or_default().trim();
        let cut = source.char_indices().nth(WIDEST_SOURCE).map(|(at, _)| format!("{}...", &source[..at]));
        [
            (PLAIN, size(holder.bytes)),
            (PLACE, holder.place.short_line()),
            (PLAIN, if holder.tensors > 1 { format!("{shape} and {} more", holder.tensors - 1) } else { shape }),
            (DIM, cut.unwrap_or(source.to_owned())),
        ]
    };
    if !holders.is_empty() {
        title(page, heading);
        page.table(2, notable(holders, |holder| holder.bytes).map(row));
    }
}

fn shares(page: &mut Page, heading: &str, shares: &[Share]) {
    let name = |share: &Share| if share.name.is_empty() { "in no submodule".to_owned() } else { share.name.clone() };
    if shares.iter().any(|share| !share.name.is_empty()) {
        title(page, heading);
        page.table(2, notable(shares, |it| it.bytes).map(|share| [(PLAIN, size(share.bytes)), (PLAIN, name(share))]));
    }
}

/// `cause` is that of a failure.
pub(super) fn account(page: &mut Page, Memory { account, remedies, .. }: &Memory, cause: Option<Cause>) {
    if let Some(leak) = &account.leak {
        title(page, "The tensor that is kept");
        page.source("", &leak.kept.place);
        lines(page, "What it holds", &leak.pins);
    }
    if let Some(pieces) = account.fragmentation.as_ref().filter(|_| cause == Some(Cause::Fragmentation)) {
        lines(page, "Free memory, by the blocks that pin its segments", &pieces.pins);
    }
    let counting = if cause.is_some() { ", with the refused request" } else { ", at the peak" };
    let kinds = account.kinds.iter().map(|kind| Share { name: kind.name.name().to_owned(), bytes: kind.bytes });
    shares(page, &format!("Memory by kind{counting}"), &Vec::from_iter(kinds));
    if cause.is_none_or(|cause| cause == Cause::Peak) {
        lines(page, "By line", &account.lines);
        shares(page, "By module", &account.modules);
    }
    if !remedies.is_empty() {
        title(page, if cause.is_some() { "Estimated peak as far as this op, if you" } else { "Estimated peak if you" });
        let is_over = |bytes| account.room_bytes().is_some_and(|room| bytes > room);
        let rows = remedies.iter().map(|remedy| {
            let verdict = if is_over(remedy.estimated_peak_bytes) { "still too much" } else { "" };
            [(PLAIN, size(remedy.estimated_peak_bytes)), (PLAIN, remedy.change.clone()), (NOTICE, verdict.to_owned())]
        });
        page.table(2, rows);
    }
}

/// For a run that did not run out.
pub(super) fn review(page: &mut Page, memory: &Memory) {
    let account @ Account { device, step, .. } = &memory.account;
    let against = match account.capacity_bytes.filter(|_| !account.kinds.is_empty()) {
        Some(limit) if limit < account.peak_bytes => format!(", which is more than {}", ByteSize(limit)),
        Some(limit) => format!(", which is within {}", ByteSize(limit)),
        None => String::new(),
    };
    let peak = ByteSize(account.peak_bytes);
    page.heading(PLAIN, &format!("Tensors took at most {peak} on {device}, in step {step}{against}."));
    if let Some(warning) = &memory.warning {
        page.gap();
        page.paragraph(2, (NOTICE, "Leak: "), warning);
    }
    self::account(page, memory, None);
}

pub(super) fn replay(replay: &Replay, room: &Room) -> Page {
    let mut page = Page::default();
    let (style, word) = match (room.is_hypothetical, replay.succeeded()) {
        (true, true) if replay.failure.is_some() => (NOTICE, "It fits up to the op that failed."),
        (true, true) => (GOOD, "It fits."),
        (true, false) if room.refused.is_none() => (BAD, "It may not fit."),
        (true, false) => (BAD, "It does not fit."),
        (false, true) => (GOOD, "Reproduced."),
        (false, false) => (BAD, "Diverged."),
    };
    let (allocations, capacity) = (counted(room.allocations, "allocation"), ByteSize(room.capacity_bytes));
    let outcome = match room.refused_bytes {
        Some(bytes) => format!("too little was left for a request of {}", ByteSize(bytes)),
        None => format!("the {allocations} that were recorded took at most {}", ByteSize(room.peak_bytes)),
    };
    let text = format!(" Of {capacity} on {}, {outcome}.", replay.device);
    page.line(0, [(style, word), (PLAIN, &text)]);
    if let Some(estimate) = room.estimated_peak_bytes.map(ByteSize) {
        page.heading(PLAIN, &format!("The whole step that failed would need an estimated {estimate}."));
    }
    if let Some(steps) = room.steps_left.map(|left| counted(left, "step")) {
        page.paragraph(0, (NOTICE, "Leak: "), &format!("it would fill that device about {steps} later."));
    }
    if let Some(place) = &room.refused {
        let same = if replay.reproduced == Some(true) { ", as in the recording" } else { "" };
        page.gap();
        page.line(
            2,
            [(PLAIN, &format!("step {}, {}   ", place.step, place.phase)), (STRONG, op_name(place)), (PLAIN, same)],
        );
        page.source("", place);
    }
    if let Some(place) = replay.failure.as_ref().filter(|_| replay.reproduced == Some(false)) {
        page.gap();
        let text = format!("The run was out of memory in step {}, at ", place.step);
        page.line(0, [(PLAIN, &text), (PLACE, &place.short_line()), (PLAIN, ".")]);
    }
    page.caveats("Note: ", &replay.notes);
    page
}
