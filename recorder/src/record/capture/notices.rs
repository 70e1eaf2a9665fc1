//! Telling the user what the size of the trace allows.

use super::Context;
use super::window::Window;
use crate::format::Summary;
use crate::record::journal::Journal;
use crate::write::{Share, Space};
use bytesize::ByteSize;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Notices {
    /// Good news is told too, and not only warnings.
    tells_all: bool,
    /// For the front end to print.
    waiting: Vec<String>,
    has_forecast: bool,
    is_overfull: bool,
    has_refused: bool,
    /// The earlier attempts that have lost their keyframes.
    unreplayable: BTreeSet<u32>,
}

/// A round size with room for a keyframe on each rank, in the form that `--max-size` takes.
fn size_for(keyframe_bytes: u64, share: Share) -> String {
    let bytes = keyframe_bytes.saturating_mul(2 * share.ranks).max(share.max_bytes().saturating_mul(2));
    if bytes > 1 << 30 { format!("{}GiB", bytes.div_ceil(1 << 30)) } else { format!("{}MiB", bytes.div_ceil(1 << 20)) }
}

fn size_in_words(share: Share) -> String {
    let why = if share.is_limited_by_disk() { " (its part of the disk's free space)" } else { "" };
    format!("{}{why}", ByteSize(share.max_bytes()))
}

impl Notices {
    pub fn new(tells_all: bool) -> Notices {
        Notices { tells_all, ..Notices::default() }
    }

    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.waiting)
    }

    fn warn(&mut self, text: String, journal: &mut Journal) {
        journal.summarise(Summary::Note { text: text.clone() });
        self.waiting.push(text);
    }

    /// Call at the end of a pass, when the window has all that a failure in it would need.
    pub fn forecast(&mut self, window: &Window, cx: &mut Context) {
        if std::mem::replace(&mut self.has_forecast, true) {
            return;
        }
        let (Space { share, keyframe_bytes, .. }, needed) =
            (cx.journal.check_space(), window.needed_bytes(cx.storages));
        let (mut need, size) = (format!("It needs about {}", ByteSize(needed)), size_in_words(share));
        need.extend((share.ranks > 1).then(|| format!(" on each of {} ranks", share.ranks)));
        if needed > keyframe_bytes {
            let elsewhere = if share.is_limited_by_disk() { " on a disk with room for that" } else { "" };
            let text = format!(
                "A failing step of this model will not be replayable within {size}, except for the op that failed. \
                 {need}. To replay it whole, pass --max-size {}{elsewhere}.",
                size_for(needed, share)
            );
            self.warn(text, cx.journal);
        } else if self.tells_all && window.is_broken() {
            let text = "The first step freed or overwrote large values that it had read, as FSDP does. A failure in \
                        such a step will replay from the op that failed on.";
            self.waiting.push(text.to_owned());
        } else if self.tells_all {
            self.waiting.push(format!("Recording, in at most {size}. If a step fails, it will be replayable. {need}."));
        }
    }

    pub fn refusal(&mut self, window: &Window, cx: &mut Context) {
        if !std::mem::replace(&mut self.has_refused, true) {
            let size = size_for(window.needed_bytes(cx.storages), cx.journal.space().share);
            let text = format!("A step that was asked for is too large to keep. It would fit with --max-size {size}.");
            self.warn(text, cx.journal);
        }
    }

    /// Finds how much room the trace has now, and tells the user what a want of it has cost.
    pub fn check_space(&mut self, journal: &mut Journal) -> Space {
        let space = journal.check_space();
        for attempt in journal.writer().take_unreplayable() {
            if self.unreplayable.insert(attempt) {
                let text = format!(
                    "To keep the trace within {}, the keyframes of attempt {attempt} were deleted. Its diagnosis stays, \
                     but its failure no longer replays.",
                    size_in_words(space.share)
                );
                self.warn(text, journal);
            }
        }
        if space.is_overfull && !std::mem::replace(&mut self.is_overfull, true) {
            let text = format!(
                "The trace is outgrowing its --max-size of {}, since the summary of each step, the first failure and the \
                 diagnoses of earlier attempts are never deleted. From here it grows by the summary alone.",
                size_in_words(space.share)
            );
            self.warn(text, journal);
        }
        space
    }
}
