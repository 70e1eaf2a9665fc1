//! A shortage of memory in words: what was asked for, why there was no room, and what to try.

use super::Fragmentation;
use super::account::{Account, Cause};
use super::history::{History, Life};
use super::leak::{Leak, Way};
use super::peak::{Words, peak_words};
use super::refusal::Refusal;
use super::shortage::Shortage;
use crate::Framework;
use crate::words::counted;
use bytesize::ByteSize;
use gradtape_recorder::format::Raised;
use gradtape_recorder::read::Rank;

fn request_text(refusal: &Refusal, request: &Life, account: &Account, live: u64) -> String {
    let within = account.capacity_bytes.map(|bytes| format!(" of {}", ByteSize(bytes))).unwrap_or_default();
    let held = format!("{}{within} on {}", ByteSize(live), account.device);
    if refusal.is_kill() {
        return format!(
            "The kernel killed the process when it ran out of memory. At the last event that reached the trace, \
             tensors held {held}."
        );
    }
    let shape = request.shape_text().map(|shape| format!(" for {shape}")).unwrap_or_default();
    format!("It asked for {}{shape} when tensors already held {held}.", ByteSize(request.bytes))
}

fn outside_text(refusal: &Refusal, account: &Account) -> Option<String> {
    let (capacity, outside) = (account.capacity_bytes?, account.outside_bytes?);
    let others = refusal.fault.outside_bytes;
    // A context and its libraries take some in any case.
    if outside < capacity / 10 && others.is_none_or(|bytes| bytes < capacity / 100) {
        return None;
    }
    let whose = match others.filter(|&bytes| bytes > 0) {
        Some(bytes) => format!("{} of it was taken by something outside this process", ByteSize(bytes.min(outside))),
        None if others.is_some() => "this process's context and libraries had it".to_owned(),
        None => "something outside this process had it, or this process's context and libraries".to_owned(),
    };
    let room = capacity.saturating_sub(outside);
    let would_fit =
        if (room..=capacity).contains(&account.peak_bytes) { " With it, this request would have fitted." } else { "" };
    Some(format!("{} of the device was out of reach: {whose}.{would_fit}", ByteSize(outside)))
}

fn leak_text(leak: &Leak) -> String {
    let (kept, line) = (&leak.kept, leak.kept.place.short_line());
    let tensor = kept.shape.as_deref().unwrap_or("tensor");
    let name = leak.variable.as_ref().map(|name| format!(" in `{name}`")).unwrap_or_default();
    let pinned = leak.pins.first().map(|pin| (pin.shape.as_deref().unwrap_or("tensor"), pin.place.short_line()));
    let (pinned_shape, pinned_line) = pinned.unwrap_or_default();
    let how = match leak.way {
        Way::Graph => format!(
            "The program keeps the {tensor} of {line}{name} with its graph, which pins what was saved for backward, \
             most of all at {pinned_line}."
        ),
        Way::View => format!(
            "The program keeps the {tensor} of {line}{name}. It is a view, and pins the whole {pinned_shape} of \
             {pinned_line}."
        ),
        Way::Collection => format!("The program keeps every {tensor} of {line}{name}."),
        Way::Concatenation => format!(
            "{line} replaces a tensor{name} with a longer one each time, now {tensor}, and needs room for both as it does."
        ),
    };
    let (growth, per, since, all) = (ByteSize(leak.growth_bytes), leak.per, leak.since_step, ByteSize(kept.bytes));
    let when = if per == "step" { "since" } else { "in" };
    format!("Memory has grown by {growth} a {per} {when} step {since}, {all} in all. {how}")
}

fn leak_advice(leak: &Leak, framework: Framework) -> &'static str {
    match (leak.way, framework) {
        (Way::Graph, _) if leak.per == "batch" => {
            "keep its .detach() or .item(); or, if its gradient is wanted, run backward on each batch at once"
        }
        (Way::Graph, Framework::Torch) => {
            "keep its .detach() or .item(), or compute it under torch.no_grad() if it needs no backward"
        }
        (Way::Graph, Framework::Engine) => {
            "keep its .detach() or .item(), or compute it inside no_grad if it needs no backward"
        }
        (Way::View, Framework::Torch) => "keep a .clone() of the view, which lets the rest go",
        (Way::View, Framework::Engine) => "keep a copy of the view, which lets the rest go",
        (Way::Collection | Way::Concatenation, _) => {
            "keep only what you need of it, such as a sum or an argmax, or move it off the device"
        }
    }
}

pub(super) fn warning(rank: &Rank, leak: &Leak, capacity: Option<u64>) -> String {
    let left = match (leak.steps_left, capacity.map(ByteSize)) {
        (Some(0), Some(size)) => format!("It has no room left to grow within {size}."),
        (Some(left), Some(size)) => {
            format!("At this rate it reaches {size} in an estimated {}.", counted(left, leak.per))
        }
        _ => "diagnose --memory-limit SIZE estimates the steps left.".to_owned(),
    };
    format!("{} {left} Unless it has a bound, {}.", leak_text(leak), leak_advice(leak, Framework::of(rank)))
}

fn fragmentation_words(pieces: &Fragmentation, history: &History) -> Words {
    let pin = pieces.pins.first().map(|pin| {
        let shape = pin.shape.as_deref().unwrap_or("tensor");
        format!(" The {shape} of {} pins segments with {} of it.", pin.place.short_line(), ByteSize(pin.bytes))
    });
    let text = format!(
        "There was room, but in pieces: {} was free in {}, the largest of {}. A segment goes back only when all its \
         blocks are free.{}",
        ByteSize(pieces.free_bytes),
        counted(pieces.holes, "hole"),
        ByteSize(pieces.largest_free_bytes),
        pin.unwrap_or_default()
    );
    let expands = history.segments.iter().any(|segment| segment.is_expandable);
    let setting = match Framework::of(history.rank) {
        Framework::Torch if !expands => "set PYTORCH_ALLOC_CONF=expandable_segments:True, or ",
        _ => "",
    };
    (
        text,
        Some(format!(
            "{setting}allocate what lives long before the large temporaries, and run the largest batch first"
        )),
    )
}

fn caveats(history: &History, raised: &Raised, request: &Life) -> impl Iterator<Item = &'static str> {
    let joins = request.site.is_some_and(|site| crate::node::joins_gradients(history.rank, site));
    [
        (raised.caught, "The program caught the error and went on."),
        (!history.is_whole, "Some events are missing from the trace, so these figures may be off."),
        (
            joins && Framework::of(history.rank) == Framework::Torch,
            "This op may be autograd adding two gradients, which it can do in place when nothing records it.",
        ),
    ]
    .into_iter()
    .filter_map(|(applies, text)| applies.then_some(text))
}

pub(crate) fn explain(Shortage { refusal, cause, account, history, request }: &Shortage) -> Words {
    let (why, advice) = match (cause, &account.leak, &account.fragmentation) {
        (Cause::Leak, Some(leak), _) => {
            (leak_text(leak), Some(leak_advice(leak, Framework::of(history.rank)).to_owned()))
        }
        (Cause::Fragmentation, _, Some(pieces)) => fragmentation_words(pieces, history),
        _ => peak_words(history, request, account),
    };
    let mut sentences = vec![request_text(refusal, request, account, history.live_bytes), why];
    if let Some(leak) = account.leak.as_ref().filter(|_| *cause != Cause::Leak) {
        sentences.push(format!("There is a smaller leak too. {}", leak_text(leak)));
    }
    let segment = refusal.step.as_ref().map(|step| step.bytes).zip(account.reserved_bytes);
    if let Some((segment, reserved)) = segment.filter(|_| Some(account.peak_bytes) <= account.room_bytes()) {
        let (segment, reserved) = (ByteSize(segment), ByteSize(reserved));
        sentences.push(format!("The allocator had {reserved} in segments, and needed a new one of {segment}."));
    }
    sentences.extend(outside_text(refusal, account));
    if refusal.is_kill() && account.capacity_bytes.is_some_and(|capacity| history.live_bytes < capacity / 2) {
        let text = "The rest went to something that the trace does not show: an op that never returned, Python's own \
                    objects, or another process such as a data loader.";
        sentences.push(text.to_owned());
    }
    sentences.extend(caveats(history, refusal.raised, request).map(str::to_owned));
    (sentences.join(" "), advice)
}
