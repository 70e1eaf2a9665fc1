//! Memory: what was asked for, why there was no room, and what to try.

use super::terms::{leak_advice, terms};
use crate::Framework;
use crate::diagnose::answer::{self, Memory};
use crate::diagnose::failure::Failure;
use crate::memory::*;
use crate::words::{counted, series};
use bytesize::ByteSize;
use gradtape_kernels::Layout;

fn request_text(Shortage { refusal, request, account, live_bytes, .. }: &Shortage) -> String {
    let within = account.capacity_bytes.map(|bytes| format!(" of {}", ByteSize(bytes))).unwrap_or_default();
    let held = format!("{}{within} on {}", ByteSize(*live_bytes), account.device);
    if refusal.is_kill() {
        return format!(
            "The kernel killed the process when it ran out of memory. At the last event that reached the trace, \
             tensors held {held}."
        );
    }
    if request.bytes == 0 {
        return format!("The error does not say how much was asked for. Tensors held {held}.");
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
        Way::Context => format!(
            "A custom function keeps its own result, the {tensor} of {line}{name}, for its backward. The result and ctx then \
             hold each other, until Python's garbage collector runs."
        ),
        Way::Collection => format!("The program keeps every {tensor} of {line}{name}."),
        Way::Concatenation => format!(
            "{line} replaces a tensor{name} with a longer one each time, now {tensor}, and needs room for both as it does."
        ),
    };
    let (growth, since, all) = (ByteSize(leak.growth_bytes), leak.since_step, ByteSize(kept.bytes));
    let rate = if leak.per == Period::Step { "a step since" } else { "a batch in" };
    format!("Memory has grown by {growth} {rate} step {since}, {all} in all. {how}")
}

fn warning(leak: &Leak, capacity: Option<u64>, framework: Framework) -> String {
    let per = if leak.per == Period::Step { "step" } else { "batch" };
    let left = match (leak.steps_left, capacity.map(ByteSize)) {
        (Some(0), Some(size)) => format!("It has no room left to grow within {size}."),
        (Some(left), Some(size)) => {
            format!("At this rate it reaches {size} in an estimated {}.", counted(left, per))
        }
        _ => "diagnose --memory-limit SIZE estimates the steps left.".to_owned(),
    };
    format!("{} {left} Unless it has a bound, {}.", leak_text(leak), leak_advice(leak, framework))
}

fn fragmentation_text(pieces: &Fragmentation) -> String {
    let pin = pieces.pins.first().map(|pin| {
        let shape = pin.shape.as_deref().unwrap_or("tensor");
        format!(" The {shape} of {} pins segments with {} of it.", pin.place.short_line(), ByteSize(pin.bytes))
    });
    format!(
        "There was room, but in pieces: {} was free in {}, the largest of {}. A segment goes back only when all its \
         blocks are free.{}",
        ByteSize(pieces.free_bytes),
        counted(pieces.holes, "hole"),
        ByteSize(pieces.largest_free_bytes),
        pin.unwrap_or_default()
    )
}

fn outgrown_text(Outgrown { place, now, before }: &Outgrown) -> String {
    let size = |bytes, layout: Option<&Layout>| layout.map_or_else(|| ByteSize(bytes).to_string(), Layout::to_string);
    let (now, before) = (size(now.0, now.1.as_ref()), size(before.0, now.1.as_ref().and(before.1.as_ref())));
    format!("{} makes {now} where the most was {before}", place.short_line())
}

fn contributor_text(contributor: &Contributor, account: &Account) -> String {
    match contributor {
        Contributor::Broadcast(place, inputs, result) => {
            format!("At {}, {} broadcast to {result:?}.", place.short_line(), series(inputs))
        }
        Contributor::LargerBatch(both) => {
            let [first, most] = both.each_ref().map(outgrown_text);
            let then = if first == most { String::new() } else { format!(", and then {most}") };
            let whole = account
                .whole_pass_bytes
                .map(ByteSize)
                .map(|estimate| format!(" All of this one would need an estimated {estimate}."));
            format!("This batch is larger than any before it: {first}{then}.{}", whole.unwrap_or_default())
        }
        Contributor::LongerLoop { place, tensors, usual } => format!(
            "This pass is longer than any before it: {} has saved {tensors} tensors where the most was {usual}.",
            place.short_line()
        ),
        Contributor::MakingState(bytes) => {
            format!("The optimizer is making its state for the first time, {} so far.", ByteSize(*bytes))
        }
        Contributor::NewState(bytes) => {
            format!("This is the first step that runs beside the optimizer's {} of state.", ByteSize(*bytes))
        }
        Contributor::NewRoute(place) => format!("None of them came to {} by this route.", place.short_line()),
    }
}

/// With what to try.
fn peak_words(peak: &Peak, account: &Account, framework: Framework) -> (String, Option<String>) {
    let mut sentences = Vec::from_iter(account.lines.first().map(|line| {
        format!(
            "Counting that request, the most is at {}: {}, mainly {}.",
            line.place.short_line(),
            ByteSize(line.bytes),
            line.kind.name()
        )
    }));
    if let Some(earlier) = peak.earlier_bytes {
        sentences.push(format!("Earlier batches took at most {}.", ByteSize(earlier)));
    } else if peak.is_in_backward {
        sentences.push("The forward pass fitted, and backward needs its gradients beside what that saved.".to_owned());
    }
    sentences.extend(peak.contributors.iter().map(|contributor| contributor_text(contributor, account)));
    let advice = peak.contributors.first().and_then(|contributor| match contributor {
        Contributor::Broadcast(..) => {
            Some("if that broadcast is an accident, give both sides the same shape; if not, compute it in chunks")
        }
        Contributor::LargerBatch(_) => {
            Some("split this batch, or cap the length of a sample, or batch by the total size and not by the count")
        }
        Contributor::LongerLoop { .. } => Some("cap the length of a sample, or run backward on it in parts"),
        Contributor::MakingState(_) | Contributor::NewState(_) => Some(terms(framework).less_state),
        Contributor::NewRoute(_) => None,
    });
    (sentences.join(" "), advice.map(str::to_owned))
}

impl Shortage<'_> {
    pub fn describe(&self, framework: Framework) -> Failure {
        let Shortage { refusal, cause, account, .. } = self;
        let (why, advice) = match (cause, &account.leak, &account.fragmentation) {
            (Cause::Leak, Some(leak), _) => (leak_text(leak), Some(leak_advice(leak, framework).to_owned())),
            (Cause::Fragmentation, _, Some(pieces)) => {
                let may_expand = framework == Framework::Torch && !self.has_expandable_segments;
                let setting = if may_expand { "set PYTORCH_ALLOC_CONF=expandable_segments:True, or " } else { "" };
                let order = "allocate what lives long before the large temporaries, and run the largest batch first";
                (fragmentation_text(pieces), Some(format!("{setting}{order}")))
            }
            _ => peak_words(&self.peak, account, framework),
        };
        let mut sentences = vec![request_text(self), why];
        if let Some(leak) = account.leak.as_ref().filter(|_| *cause != Cause::Leak) {
            sentences.push(format!("There is a smaller leak too. {}", leak_text(leak)));
        }
        let segment = refusal.step.as_ref().map(|step| step.bytes).zip(account.reserved_bytes);
        if let Some((segment, reserved)) = segment.filter(|_| Some(account.peak_bytes) <= account.room_bytes()) {
            let (segment, reserved) = (ByteSize(segment), ByteSize(reserved));
            sentences.push(format!("The allocator had {reserved} in segments, and needed a new one of {segment}."));
        }
        sentences.extend(outside_text(refusal, account));
        let caveats = [
            (
                refusal.is_kill() && account.capacity_bytes.is_some_and(|capacity| self.live_bytes < capacity / 2),
                "The rest went to something that the trace does not show: an op that never returned, Python's own \
                 objects, or another process such as a data loader.",
            ),
            (refusal.raised.caught, "The program caught the error and went on."),
            (!self.is_whole, "Some events are missing from the trace, so these figures may be off."),
            (
                self.may_be_avoidable,
                "This op may be autograd adding two gradients, which it can do in place when nothing records it.",
            ),
        ];
        sentences.extend(caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()));
        let failure = Failure { advice, ..Failure::new("out_of_memory", sentences.join(" ")) };
        Failure {
            cause: Some(*cause),
            holders: Some(self.holders()),
            shortage: Some(refusal.raised.clone()),
            ..failure
        }
    }
}

fn remedy((remedy, peak): &(Remedy, u64)) -> answer::Remedy {
    let (kind, change) = match remedy {
        Remedy::DropReference(place) => {
            ("drop_reference", format!("stop keeping the tensor of {}", place.short_line()))
        }
        Remedy::Checkpoint(module) => match module.strip_suffix('*') {
            Some("") => ("checkpoint", "checkpoint each of the model's numbered layers".to_owned()),
            Some(stem) => ("checkpoint", format!("checkpoint each module in {}", stem.trim_end_matches('.'))),
            None => ("checkpoint", format!("checkpoint module {module}")),
        },
        Remedy::DivideBatch(2) => ("smaller_batch", "use half the batch".to_owned()),
        Remedy::DivideBatch(4) => ("smaller_batch", "use a quarter of the batch".to_owned()),
        Remedy::DivideBatch(8) => ("smaller_batch", "use an eighth of the batch".to_owned()),
        Remedy::DivideBatch(divisor) => ("smaller_batch", format!("use a {divisor}th of the batch")),
    };
    answer::Remedy { kind, change, estimated_peak_bytes: *peak }
}

pub fn account(account: Account, framework: Framework) -> Memory {
    // Where a request was refused, the failure's explanation tells of the leak.
    let leak = account.leak.as_ref().filter(|_| account.requested_bytes.is_none());
    let warning = leak.map(|leak| warning(leak, account.capacity_bytes, framework));
    Memory { remedies: account.remedies.iter().map(remedy).collect(), warning, account }
}
