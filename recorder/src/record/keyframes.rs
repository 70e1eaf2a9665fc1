//! Keyframes that cost almost nothing until they are needed.
//!
//! A *window* is the ops since the last update. To replay it takes whatever they read that they did not make. Small
//! things are copied at their first read. Large ones, parameters above all, are only *held*: noted by name, since
//! they stay as they are until the optimizer runs. When the window turns out to matter it is *kept*: all of that is
//! written, and later first reads go straight to the trace. If a held value is lost before then, the window is
//! *broken*, and an op that goes wrong starts a new one from its own inputs.

use super::intervals::Intervals;
use super::sites::SiteFacts;
use super::taint::Verdict;
use super::{Call, Handle, Host, Produced, Recording};
use crate::format::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Range;
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_128;

const BLOCK_BYTES: u64 = 4 << 20;
/// Below this, copying a long-lived tensor is cheaper than the risk of losing it.
const SMALL_BYTES: u64 = 1 << 20;
/// Random draws up to this size are stored, since indices drawn at random tell which rows a batch had.
const DRAW_BYTES: u64 = 256 << 10;
/// A lookup in more than this is stored as its result, so that a data set is not stored for one batch of it.
const DATA_SET_BYTES: u64 = 16 << 20;
const MOST_REPEATS: u32 = 64;
const REPEATS_SHARE_OF_TIME: f64 = 0.02;
const REPEATS_GRACE: Duration = Duration::from_millis(500);
const MOST_BLOCKS_REMEMBERED: usize = 1 << 18;

/// Limits on what keyframes may cost, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// Memory for one window's copies.
    pub copies: u64,
    /// A model up to this size is copied before each update, so that a failure in the optimizer replays in full.
    pub undo: u64,
    /// Memory for the operands of one in-place op that looks likely to go wrong.
    pub guard: u64,
    /// One keyframe that explains something.
    pub keyframe: u64,
    /// The first step's keyframe.
    pub first_step: u64,
    /// All keyframes of steps that repeat something already kept. The last of them may run over.
    pub repeats: u64,
}

impl Default for Budgets {
    fn default() -> Budgets {
        Budgets {
            copies: 128 << 20,
            undo: 8 << 20,
            guard: 1 << 30,
            keyframe: 8 << 30,
            first_step: 2 << 30,
            repeats: 512 << 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Harm,
    Error,
    Skips,
    FirstNonFinite,
    NonFiniteAgain,
    FirstStep,
}

impl Reason {
    fn text(self) -> &'static str {
        match self {
            Reason::Harm => "harm",
            Reason::Error => "error",
            Reason::Skips => "skipped updates",
            Reason::FirstNonFinite | Reason::NonFiniteAgain => "non-finite value",
            Reason::FirstStep => "first step",
        }
    }
}

/// A storage's part in a window.
#[derive(Default)]
pub(super) struct Presence {
    /// The window that `known` and `held` belong to.
    window: u64,
    /// The bytes that a replay would have by now.
    known: Intervals,
    /// Its places in [`Window::pieces`] that are not copied yet.
    held: SmallVec<[u32; 1]>,
    /// The last window in which it was made, or filled from outside.
    made_in: u64,
    /// A custom op made it. Storing it lets a replay go on without that op, but is not essential.
    optional: bool,
}

enum Content {
    Held(Handle),
    /// Where it starts in [`Window::copies`].
    Copied(usize),
}

struct Piece {
    before: EventId,
    /// `None` for the generator state of op `before`.
    storage: Option<EventId>,
    range: Range<u64>,
    content: Content,
}

#[derive(Default)]
struct Cost {
    keyframes: u32,
    bytes: u64,
    time: Duration,
}

#[derive(Default)]
pub(super) struct Window {
    pub number: u64,
    pub budgets: Budgets,
    first_event: EventId,
    pieces: Vec<Piece>,
    copies: Vec<u8>,
    /// Of all pieces, and of those that are parameters.
    bytes: u64,
    parameter_bytes: u64,
    /// What the window before came to, as a forecast for this one.
    previous_bytes: u64,
    pub broken: bool,
    kept: bool,
    blocks: FxHashMap<u128, u64>,
    /// It is kept only as a repeat, so what it writes is charged to `repeats`.
    is_repeat: bool,
    repeats: Cost,
}

impl Window {
    pub fn new(budgets: Budgets) -> Window {
        Window { number: 2, budgets, ..Window::default() }
    }

    /// Whether the next pass would do better in a window of its own.
    pub fn is_spent(&self) -> bool {
        self.broken || self.copied_bytes() > self.budgets.copies / 2
    }

    fn copied_bytes(&self) -> u64 {
        (self.copies.len() + self.pieces.len() * size_of::<Piece>()) as u64
    }

    fn copy(&mut self, handle: Handle, range: Range<u64>, host: &mut dyn Host) -> Option<Content> {
        let start = self.copies.len();
        let fits = self.copied_bytes() + size(&range) <= self.budgets.copies;
        (fits && host.copy(handle, range, &mut self.copies)).then_some(Content::Copied(start))
    }
}

pub(super) fn size(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Recording {
    fn presence(&mut self, handle: Handle) -> &mut Presence {
        let presence = &mut self.storages[handle].presence;
        if presence.window != self.window.number {
            presence.window = self.window.number;
            presence.known.clear();
            presence.held.clear();
        }
        presence
    }

    pub(super) fn is_from_this_window(&self, handle: Handle) -> bool {
        self.storages[handle].presence.made_in == self.window.number
    }

    pub(super) fn contents_came_from_outside(&mut self, handle: Handle) {
        let window = self.window.number;
        let presence = self.presence(handle);
        presence.known.clear();
        (presence.made_in, presence.optional) = (window, false);
    }

    pub(super) fn lose_held(&mut self, handle: Handle) {
        self.window.broken |= !self.presence(handle).held.is_empty() && !self.window.kept;
    }

    /// Whether this op picks from a large tensor that a replay would not otherwise have.
    pub(super) fn picks_from_data_set(&mut self, call: &Call) -> bool {
        let (Some(source), Some(&handle)) = (call.op.inputs.first(), call.inputs.first()) else { return false };
        let span = source.tensor.layout.span();
        size(&span) > DATA_SET_BYTES && self.storages[handle].role.is_none() && {
            let flow = self.facts(call.op.site).flow;
            flow.selects && flow.moves && self.presence(handle).known.first_gap(span).is_some()
        }
    }

    pub(super) fn will_read(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) {
        while !self.window.broken
            && let Some(gap) = self.presence(handle).known.first_gap(span.clone())
        {
            self.presence(handle).known.insert(gap.clone());
            self.capture(handle, gap, self.next_event(), host);
        }
    }

    fn capture(&mut self, handle: Handle, range: Range<u64>, before: EventId, host: &mut dyn Host) {
        let (window, storage) = (&mut self.window, &mut self.storages[handle]);
        let is_optional = storage.presence.optional && storage.presence.made_in == window.number;
        let is_recent = storage.presence.made_in + 1 >= window.number;
        let worth_copying = match storage.role {
            None => is_recent || size(&range) <= SMALL_BYTES,
            Some(role) => role == Role::Buffer && size(&range) <= SMALL_BYTES,
        };
        let copied = if worth_copying && !window.kept { window.copy(handle, range.clone(), host) } else { None };
        if copied.is_none() && !window.kept {
            if is_optional {
                return;
            }
            storage.presence.held.push(window.pieces.len() as u32);
            window.parameter_bytes += if storage.role == Some(Role::Parameter) { size(&range) } else { 0 };
        }
        let piece =
            Piece { before, storage: Some(storage.id), range, content: copied.unwrap_or(Content::Held(handle)) };
        self.add_piece(piece, host);
    }

    /// Adds bytes that are not in any storage.
    fn capture_bytes(
        &mut self,
        before: EventId,
        storage: Option<EventId>,
        offset: u64,
        bytes: &[u8],
        host: &mut dyn Host,
    ) {
        let content = Content::Copied(self.window.copies.len());
        self.window.copies.extend_from_slice(bytes);
        self.add_piece(Piece { before, storage, range: offset..offset + bytes.len() as u64, content }, host);
    }

    fn add_piece(&mut self, piece: Piece, host: &mut dyn Host) {
        let window = &mut self.window;
        window.bytes += size(&piece.range);
        if window.bytes > window.budgets.keyframe || (!window.kept && window.copied_bytes() > window.budgets.copies * 2)
        {
            self.end_keyframe();
            self.window.broken = true;
        } else if window.kept {
            self.write_piece(&piece, host);
            self.window.copies.clear();
        } else {
            window.pieces.push(piece);
        }
    }

    /// Copies what is held of a span before an op overwrites it, if that is cheap enough.
    pub(super) fn will_write(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) {
        if self.window.broken || self.window.kept {
            return;
        }
        let held = std::mem::take(&mut self.presence(handle).held);
        let (window, storage) = (&mut self.window, &mut self.storages[handle]);
        let is_update = matches!(storage.role, Some(Role::Parameter | Role::OptimizerState | Role::Gradient));
        let too_dear = is_update && window.parameter_bytes > window.budgets.undo;
        for index in held {
            let Piece { before, storage: id, ref range, .. } = window.pieces[index as usize];
            let lost = range.start.max(span.start)..range.end.min(span.end);
            if lost.is_empty() {
                storage.presence.held.push(index);
                continue;
            }
            for range in [range.start..lost.start, lost.end..range.end].into_iter().filter(|rest| !rest.is_empty()) {
                storage.presence.held.push(window.pieces.len() as u32);
                window.pieces.push(Piece { before, storage: id, range, content: Content::Held(handle) });
            }
            match if too_dear { None } else { window.copy(handle, lost.clone(), host) } {
                Some(content) => window.pieces[index as usize] = Piece { before, storage: id, range: lost, content },
                None => window.broken = true,
            }
        }
    }

    /// Notes what an op that has just run means for the window, and keeps the window if the op is news.
    pub(super) fn account_for_replay(
        &mut self,
        call: &Call,
        facts: &SiteFacts,
        verdicts: &[Verdict],
        id: EventId,
        host: &mut dyn Host,
    ) {
        let reasons = || verdicts.iter().filter_map(|verdict| verdict.keep);
        let reason = reasons().find(|&reason| reason == Reason::FirstNonFinite).or_else(|| reasons().next());
        let starts_over = self.window.broken && (reason.is_some() || call.op.error.is_some());
        // Another thread may have begun a new window while this op ran.
        if starts_over || call.window != self.window.number {
            self.capture_inputs_late(call, starts_over, id, host);
        }
        if !call.generator.is_empty() && !self.window.broken {
            self.capture_bytes(id, None, 0, &call.generator, host);
        }
        if let Some(reason) = reason {
            self.keep(reason, host);
        }
        let is_foreign = facts.custom || call.op.args.iter().any(|arg| matches!(arg, Arg::Opaque(_)));
        let replays = !is_foreign && !call.picks_from_data_set;
        let only_draws = !call.generator.is_empty() && !call.op.inputs.iter().any(|input| input.access.reads());
        let window = self.window.number;
        for (output, &(handle, produced)) in call.op.outputs.iter().zip(&call.outputs) {
            let layout = &output.tensor.layout;
            let whole = 0..self.storages[handle].bytes;
            let presence = self.presence(handle);
            match output.effect {
                Effect::Alias => continue,
                Effect::Written if replays && layout.is_dense() => presence.known.insert(layout.span()),
                Effect::Written if replays => {}
                Effect::Written => presence.known.clear(),
                Effect::New | Effect::Unset => {
                    (presence.made_in, presence.optional) = (window, is_foreign);
                    if replays && produced != Produced::Unwritten {
                        presence.known.insert(whole);
                    }
                }
            }
            if only_draws && !self.window.broken && size(&layout.span()) <= DRAW_BYTES {
                self.capture(handle, layout.span(), EventId(id.0 + 1), host);
            }
        }
    }

    fn capture_inputs_late(&mut self, call: &Call, starts_over: bool, id: EventId, host: &mut dyn Host) {
        let ruined_inputs =
            call.op.error.is_none() && call.op.inputs.iter().any(|input| input.access == Access::Update);
        if starts_over {
            if ruined_inputs && call.guard.is_none() {
                return;
            }
            self.cut();
        }
        let mut guard = call.guard.as_deref();
        let inputs = call.op.inputs.iter().zip(&call.inputs).skip(call.picks_from_data_set.into());
        for (input, &handle) in inputs.filter(|(input, _)| input.access.reads()) {
            let span = input.tensor.layout.span();
            match &mut guard {
                Some(rest) if input.access == Access::Update => {
                    let own = rest.split_off(..size(&span) as usize).unwrap_or_default();
                    self.presence(handle).known.insert(span.clone());
                    // Straight to the trace, since a guard may be larger than the budget for copies.
                    self.keep(Reason::FirstNonFinite, host);
                    self.capture_bytes(id, Some(input.tensor.storage), span.start, own, host);
                }
                _ => self.will_read(handle, span, host),
            }
        }
    }

    /// Writes the window as a keyframe, if it is whole and affordable. It stays open until the next cut.
    pub(super) fn keep(&mut self, reason: Reason, host: &mut dyn Host) {
        let window = &mut self.window;
        let is_repeat = reason == Reason::NonFiniteAgain;
        let affordable = match reason {
            Reason::FirstStep => window.bytes <= window.budgets.first_step,
            Reason::NonFiniteAgain => {
                window.repeats.keyframes < MOST_REPEATS
                    && window.repeats.bytes + window.bytes.max(window.previous_bytes) <= window.budgets.repeats
                    && window.repeats.time <= REPEATS_GRACE + self.started.elapsed().mul_f64(REPEATS_SHARE_OF_TIME)
            }
            _ => true,
        };
        if window.kept || window.broken || !affordable {
            return;
        }
        window.is_repeat = is_repeat;
        window.repeats.keyframes += u32::from(is_repeat);
        let first_event = window.first_event;
        self.summarise(Summary::KeyframeStart(KeyframeStart {
            first_event,
            first_record: self.writer.next_id(Stream::Keyframes),
            reason: reason.text().to_owned(),
            settings: host.settings(),
        }));
        self.window.kept = true;
        // The batch goes before the parameters, in case the job is killed halfway.
        let mut pieces = std::mem::take(&mut self.window.pieces);
        pieces.sort_by_key(|piece| matches!(piece.content, Content::Held(_)));
        for piece in &pieces {
            self.write_piece(piece, host);
        }
        self.window.copies = Vec::new();
    }

    fn write_piece(&mut self, piece: &Piece, host: &mut dyn Host) {
        let Recording { window, writer, .. } = self;
        let (mut blocks, mut fetched) = (Vec::new(), Vec::new());
        let (began, mut stored_bytes) = (Instant::now(), 0);
        for start in piece.range.clone().step_by(BLOCK_BYTES as usize) {
            let range = start..piece.range.end.min(start + BLOCK_BYTES);
            let bytes = match piece.content {
                Content::Copied(at) => {
                    &window.copies[at + (start - piece.range.start) as usize..][..size(&range) as usize]
                }
                Content::Held(handle) => {
                    fetched.clear();
                    // Too few blocks tell a reader that the value is missing.
                    if !host.copy(handle, range, &mut fetched) {
                        break;
                    }
                    &fetched
                }
            };
            if window.blocks.len() == MOST_BLOCKS_REMEMBERED {
                window.blocks.clear();
            }
            blocks.push(*window.blocks.entry(xxh3_128(bytes)).or_insert_with(|| {
                stored_bytes += bytes.len() as u64;
                writer.append_block(bytes)
            }));
        }
        if window.is_repeat {
            window.repeats.bytes += stored_bytes;
            window.repeats.time += began.elapsed();
        }
        let Piece { before, range, .. } = piece;
        writer.append(&match piece.storage {
            Some(storage) => KeyframeRecord::Value(Value {
                before: *before,
                storage,
                offset: range.start,
                bytes: size(range),
                blocks,
            }),
            None => KeyframeRecord::Generator { op: *before, blocks },
        });
    }

    fn end_keyframe(&mut self) {
        if std::mem::take(&mut self.window.kept) {
            let end_record = self.writer.next_id(Stream::Keyframes);
            self.summarise(Summary::KeyframeEnd { end_event: self.next_event(), end_record });
        }
    }

    /// Begins a new window.
    pub(super) fn cut(&mut self) {
        self.end_keyframe();
        let next = self.next_event();
        let window = &mut self.window;
        self.horizon = std::mem::replace(&mut window.first_event, next);
        window.number += 1;
        window.copies.shrink_to(window.copies.len() * 2);
        window.copies.clear();
        window.pieces.clear();
        window.previous_bytes = std::mem::take(&mut window.bytes);
        (window.parameter_bytes, window.broken) = (0, false);
    }
}
