//! Telling the user what the size of the trace allows.

use crate::format::Summary;
use crate::record::Ledger;
use bytesize::ByteSize;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Notices {
    /// Good news is told too, and not only warnings.
    tells_all: bool,
    /// For the front end to print.
    pub waiting: Vec<String>,
    has_forecast: bool,
    is_overfull: bool,
    has_refused: bool,
    /// The earlier attempts that have lost their keyframes.
    unreplayable: BTreeSet<u32>,
}

impl Notices {
    pub fn new(tells_all: bool) -> Notices {
        Notices { tells_all, ..Notices::default() }
    }
}

impl Ledger {
    fn warn(&mut self, text: String) {
        self.summarise(Summary::Note { text: text.clone() });
        self.notices.waiting.push(text);
    }

    /// About what a keyframe of this window takes. A broken one has stopped counting.
    fn needed_bytes(&self) -> u64 {
        let window = &self.window;
        match window.broken {
            true => window.bytes.max(self.storages.state_bytes() + window.bytes.saturating_sub(window.parameter_bytes)),
            false => window.bytes,
        }
    }

    /// A round size with room for a keyframe on each rank, in the form that `--max-size` takes.
    fn size_for(&self, keyframe_bytes: u64) -> String {
        let bytes = keyframe_bytes
            .saturating_mul(2 * self.space.share.ranks)
            .max(self.space.share.max_bytes().saturating_mul(2));
        if bytes > 1 << 30 {
            format!("{}GiB", bytes.div_ceil(1 << 30))
        } else {
            format!("{}MiB", bytes.div_ceil(1 << 20))
        }
    }

    fn size_in_words(&self) -> String {
        let why = if self.space.share.is_limited_by_disk() { " (its part of the disk's free space)" } else { "" };
        format!("{}{why}", ByteSize(self.space.share.max_bytes()))
    }

    /// Call at the end of a pass, when the window has all that a failure in it would need.
    pub(in crate::record) fn forecast(&mut self) {
        if std::mem::replace(&mut self.notices.has_forecast, true) {
            return;
        }
        self.space = self.writer.space();
        let (needed, share) = (self.needed_bytes(), self.space.share);
        let mut need = format!("It needs about {}", ByteSize(needed));
        need.extend((share.ranks > 1).then(|| format!(" on each of {} ranks", share.ranks)));
        let size = self.size_in_words();
        if needed > self.space.keyframe_bytes {
            let elsewhere = if share.is_limited_by_disk() { " on a disk with room for that" } else { "" };
            let advice = format!("To replay it whole, pass --max-size {}{elsewhere}.", self.size_for(needed));
            self.warn(format!(
                "A failing step of this model will not be replayable within {size}, but for its guilty op. {need}. {advice}"
            ));
        } else if self.notices.tells_all && self.window.broken {
            self.notices.waiting.push(
                "The first step freed or overwrote large values that it had read, as FSDP does. A failure in such a \
                 step will replay from its guilty op on."
                    .to_owned(),
            );
        } else if self.notices.tells_all {
            self.notices
                .waiting
                .push(format!("A failing step will be replayable. {need}, and the trace may take {size}."));
        }
    }

    pub(super) fn tell_of_refusal(&mut self) {
        if !std::mem::replace(&mut self.notices.has_refused, true) {
            let size = self.size_for(self.needed_bytes());
            self.warn(format!("A step that was asked for is too large to keep. It would fit with --max-size {size}."));
        }
    }

    /// Finds how much room the trace has now, and tells the user what a want of it has cost.
    pub(in crate::record) fn check_space(&mut self) {
        self.space = self.writer.space();
        for attempt in self.writer.take_unreplayable() {
            if self.notices.unreplayable.insert(attempt) {
                self.warn(format!(
                    "To keep the trace within {}, the keyframes of attempt {attempt} were deleted. Its diagnosis stays, \
                     but its failure no longer replays.",
                    self.size_in_words()
                ));
            }
        }
        if self.space.is_overfull && !std::mem::replace(&mut self.notices.is_overfull, true) {
            self.warn(format!(
                "The trace is outgrowing its --max-size of {}, since the summary of each step, the first failure and the \
                 diagnoses of earlier attempts are never deleted. From here it grows by the summary alone.",
                self.size_in_words()
            ));
        }
    }
}
