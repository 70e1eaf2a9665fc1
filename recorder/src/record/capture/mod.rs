//! Keyframes that cost almost nothing until they are needed.
//!
//! A *window* is the ops since the last update. To replay it takes whatever they read that they did not make. Small
//! things are copied at their first read. Large ones, parameters above all, are only *held*: noted by name, since
//! they stay as they are until the optimizer runs. When the window turns out to matter it is *kept*: all of that is
//! written, and later first reads go straight to the trace. If a held value is lost before then, the window is
//! *broken*, and an op that goes wrong starts a new one from its own inputs.
//!
//! Where the front end always gives the same bits, a replay can *run on* from a kept window. The ops after it are
//! then *fed*: what they read that such a replay would lack, batches above all, is written at once.

mod budgets;
mod context;
mod feed;
mod last_step;
mod notices;
mod policy;
mod signal;
mod spare;
mod store;
#[cfg(test)]
mod tests;
mod window;
mod wishes;

pub use budgets::Budgets;
pub(super) use budgets::{DRAW_BYTES, SMALL_BYTES, STATE_FOR_A_PARAMETER};
pub(super) use context::Context;

use super::call::Prepared;
use super::detect::Reason;
use super::journal::Journal;
use super::measure::{Moment, Storages};
use super::steps::Boundary;
use super::{Call, Handle, Options, size};
use crate::format::{Access, EventId, KeyframeStart, Role, Stream, Summary};
use crate::write::{Priority, Space};
use feed::Feed;
use last_step::LastStep;
use notices::Notices;
use policy::Policy;
use signal::Signal;
use std::ops::Range;
use std::time::Instant;
use store::{Cost, Need, Source, Store};
use window::{Content, Draw, Piece, Window};
use wishes::Wishes;

/// A smaller keyframe is written too quickly for a kill in the middle to matter.
const LARGE_BYTES: u64 = 8 << 20;

pub(super) struct Capture {
    budgets: Budgets,
    runs_on: bool,
    window: Window,
    policy: Policy,
    feed: Feed,
    store: Store,
    notices: Notices,
    signal: Signal,
    wishes: Wishes,
    last_step: LastStep,
    /// The window has had a backward pass.
    has_trained: bool,
    /// It has had compiled code, whose ops are in the trace only if it is kept.
    has_regions: bool,
    has_ops: bool,
    is_training: bool,
    /// The user has asked for a step, and none has been kept since.
    is_asked: bool,
}

/// Following ops.
impl Capture {
    pub fn new(options: &Options, space: Space) -> Capture {
        let Options { budgets, runs_on, tells_all, .. } = *options;
        Capture {
            budgets,
            runs_on,
            window: Window::new(budgets, runs_on, space.keyframe_bytes),
            policy: Policy::new(budgets, runs_on),
            feed: Feed::new(budgets.batches),
            store: Store::default(),
            notices: Notices::new(tells_all),
            signal: Signal::listen(),
            wishes: Wishes::new(options.keep.clone()),
            last_step: LastStep::default(),
            has_trained: false,
            has_regions: false,
            has_ops: false,
            is_training: false,
            is_asked: false,
        }
    }

    pub fn is_keeping(&self) -> bool {
        self.window.is_kept()
    }

    pub fn keeps_any_pass(&self) -> bool {
        self.policy.keeps_any_pass()
    }

    /// Whether the model is too large to be copied before each update.
    pub fn cannot_undo_update(&self, storages: &Storages) -> bool {
        storages.bytes(|storage| storage.role == Some(Role::Parameter)) > self.budgets.undo
            || storages.bytes(|it| it.role.is_some_and(Role::is_updated)) > self.budgets.undo * STATE_FOR_A_PARAMETER
    }

    pub fn take_notices(&mut self) -> Vec<String> {
        self.notices.take()
    }

    pub fn add(&mut self, storage: Handle) {
        self.window.add(storage);
    }

    /// What a storage held is gone, with no op to account for that.
    pub fn loses(&mut self, storage: Handle) {
        self.window.loses(storage);
    }

    pub fn will_shrink(&mut self, storage: Handle, storages: &Storages, memory: &mut Moment) {
        self.window.will_write(storage, 0..u64::MAX, storages, memory);
    }

    pub fn will_read(&mut self, storage: Handle, span: Range<u64>, cx: &mut Context) {
        let cost = self.feed.will_read(storage, span.clone(), &mut self.window, &mut self.store, cx);
        self.policy.charge(None, cost);
        self.window.will_read(storage, span, cx);
        self.write_if_kept(cx);
    }

    /// `may_go_wrong` is asked of an op that updates its inputs while the window is broken.
    pub fn op_begins(&mut self, call: &mut Call, may_go_wrong: impl FnOnce(&Call) -> bool, cx: &mut Context) {
        let result_stands_in = self.window.result_stands_in(call, cx.storages);
        for (at, (input, storage)) in call.inputs().enumerate() {
            if input.access.reads() && !(at == 0 && result_stands_in) {
                self.will_read(storage, input.tensor.layout.span(), cx);
            }
            if input.access.writes() {
                self.window.will_write(storage, input.tensor.layout.span(), cx.storages, &mut cx.memory);
            }
        }
        if let Some((storage, span)) = call.generator_bytes().filter(|(_, span)| self.window.has_room_to_spare(span)) {
            cx.memory.copy_at_hand(storage, span, &mut call.generator);
        }
        let updates = || call.op.collective.is_none() && call.inputs().any(|(it, _)| it.access == Access::Update);
        let guard =
            (self.window.is_broken() && updates() && may_go_wrong(call)).then(|| self.guard(call, cx)).flatten();
        call.prepared = Prepared { window: self.window.number(), guard, result_stands_in };
    }

    fn guard(&self, call: &Call, cx: &mut Context) -> Option<Vec<u8>> {
        let updated = call.inputs().filter(|(input, _)| input.access == Access::Update);
        let (mut spans, mut copies) =
            (updated.map(|(input, storage)| (storage, input.tensor.layout.span())), Vec::new());
        let fits = spans.clone().map(|(_, span)| size(&span)).sum::<u64>() <= self.budgets.guard;
        (fits && spans.all(|(storage, span)| cx.memory.copy(storage, span, &mut copies))).then_some(copies)
    }

    /// `is_news` says that the window is about to be kept for this op.
    pub fn op_ends(&mut self, call: &Call, id: EventId, is_news: bool, cx: &mut Context) {
        if call.facts.is_observation {
            return call.results().for_each(|(_, storage, _)| self.window.is_filled_from_outside(storage));
        }
        (self.has_ops, self.has_regions) = (true, self.has_regions || call.facts.is_region);
        // A non-finite value will reach the other ranks and have them keep their windows. An error will not.
        let starts_over = match call.op.error {
            Some(_) => self.window.is_broken() || (self.window.needs_other_ranks() && !self.window.is_kept()),
            None => self.window.is_broken() && is_news,
        };
        // Another thread may have begun a new window while this op ran.
        if starts_over || call.prepared.window != self.window.number() {
            self.capture_inputs_late(call, starts_over, id, cx);
        }
        if !call.generator.is_empty() {
            self.feed.generator(id, &call.generator, &mut self.store, cx);
            self.window.add_bytes(Need::generator(id, &call.generator), &call.generator);
        }
        self.window.op_ends(call, id, cx);
        self.write_if_kept(cx);
    }

    fn capture_inputs_late(&mut self, call: &Call, starts_over: bool, id: EventId, cx: &mut Context) {
        let mut guard = call.prepared.guard.as_deref();
        if starts_over {
            let ruined_inputs = call.op.error.is_none() && call.inputs().any(|(it, _)| it.access == Access::Update);
            if ruined_inputs && guard.is_none() {
                return;
            }
            self.cut(cx.journal);
            self.window.began_mid_pass();
        }
        let inputs = call.inputs().skip(call.prepared.result_stands_in.into());
        for (input, storage) in inputs.filter(|(input, _)| input.access.reads()) {
            let span = input.tensor.layout.span();
            match &mut guard {
                Some(rest) if input.access == Access::Update => {
                    let own = rest.split_off(..size(&span) as usize).unwrap_or_default();
                    // Straight to the trace, since a guard may be larger than the budget for copies.
                    self.keep(Reason::FirstNonFinite, None, cx);
                    self.window.is_given(storage, span.clone());
                    let range = span.start..span.start + own.len() as u64;
                    self.window.add_bytes(Need { before: id, storage: Some(input.tensor.storage), range }, own);
                    self.write_if_kept(cx);
                }
                _ => self.will_read(storage, span, cx),
            }
        }
    }
}

/// Keeping windows.
impl Capture {
    pub fn boundary(&mut self, boundary: &Boundary, cx: &mut Context) {
        match *boundary {
            Boundary::StepBegins => {
                self.set_aside(cx);
                self.cut(cx.journal);
                self.is_asked |= self.wishes.has_this_step();
            }
            Boundary::PassEnded(ref pass) => pass.record.update.into_iter().for_each(|it| self.wishes.updated(it)),
            Boundary::ForwardBegins if self.window.is_spent() => self.cut(cx.journal),
            Boundary::FirstModelCall if self.window.is_broken() => self.cut(cx.journal),
            Boundary::TrainingBegins => {
                self.is_training = true;
                // All later steps hang on this one, so it must not break first, as it would if the model were dropped.
                if self.runs_on && cx.storages.bytes(|_| true) <= self.policy.first_step_bytes(cx.journal.space()) {
                    self.keep(Reason::FirstStep, None, cx);
                }
            }
            Boundary::PassIsWhole { trains } => {
                self.has_trained |= trains;
                if self.is_training {
                    self.notices.forecast(&self.window, cx);
                }
                self.keep_if_asked(cx);
                if let Some(reason) = self.policy.routine_reason(trains, self.has_ops) {
                    self.keep(reason, None, cx);
                }
            }
            _ => {}
        }
    }

    /// Where a replay can run on, it reaches the last step anyway.
    fn set_aside(&mut self, cx: &mut Context) {
        let (window, last_step) = (&mut self.window, &mut self.last_step);
        let room = cx.journal.space().spare_bytes.min(self.budgets.undo * (STATE_FOR_A_PARAMETER + 1));
        if !self.has_trained || self.runs_on {
            return;
        }
        let is_partial = self.has_regions || window.is_broken() || window.needs_other_ranks();
        if window.is_kept() || is_partial || window.bytes() > room {
            return last_step.forget();
        }
        let events = window.first_event()..cx.journal.next_event();
        window.hand_on(|pieces, copies| last_step.replace(events, pieces, copies, cx));
    }

    /// `is_whole` is false if the recorder gave up.
    pub fn run_ends(&mut self, is_whole: bool, cx: &mut Context) {
        let keeps_last = is_whole && cx.journal.first_failure().is_none();
        if keeps_last {
            self.set_aside(cx);
        }
        self.cut(cx.journal);
        let Some((events, pieces, copies)) = self.last_step.take(cx).filter(|_| keeps_last) else { return };
        cx.journal.writer().begin_keyframe(events.start.0, policy::priority(Reason::LastStep));
        let (first_record, settings) = (cx.journal.writer().next_id(Stream::Keyframes), cx.memory.settings());
        self.write_all(pieces, &copies, cx);
        let reason = policy::name(Reason::LastStep).to_owned();
        let start = KeyframeStart { first_event: events.start, first_record, reason, settings, spare: false };
        cx.journal.summarise(Summary::KeyframeStart(start));
        Self::announce_end(events.end, false, cx.journal);
    }

    /// Before backward has ended, the window may yet be cut or lack what is to come, so the request waits.
    pub fn ask(&mut self, has_run_backward: bool, cx: &mut Context) {
        self.is_asked = true;
        if has_run_backward {
            self.keep_if_asked(cx);
        }
    }

    fn keep_if_asked(&mut self, cx: &mut Context) {
        self.is_asked |= self.signal.take() | cx.journal.writer().take_request();
        if self.is_asked {
            self.keep(Reason::Asked, None, cx);
            let is_too_large = !self.window.is_kept() && self.window.bytes() > cx.journal.space().keyframe_bytes;
            if is_too_large {
                self.notices.refusal(&self.window, cx);
            }
            self.is_asked = !self.window.is_kept() && !is_too_large;
        }
    }

    /// Writes the window as a keyframe, if it is whole and affordable. It stays open until the next cut.
    pub fn keep(&mut self, reason: Reason, latest_op: Option<(&Call, EventId)>, cx: &mut Context) {
        let (first_event, now) = (self.window.first_event(), cx.journal.next_event().0);
        // A failure's own records come first, and may have raised its events above what any reason does.
        let is_first_failure = cx.journal.first_failure().is_some_and(|event| event >= first_event);
        let priority = if is_first_failure { Priority::FirstFailure } else { policy::priority(reason) };
        if self.window.is_kept() && priority > Priority::Routine {
            cx.journal.writer().hold(now..now + 1, priority);
        }
        if self.window.is_kept() || self.window.is_broken() || !self.policy.admits(reason, &self.window, cx) {
            return;
        }
        // Keyframes lie in the order of their events.
        self.last_step.forget();
        cx.journal.writer().begin_keyframe(first_event.0, priority);
        if self.window.expected_bytes() > LARGE_BYTES {
            if let (Some((call, id)), Reason::FirstNonFinite | Reason::NonFiniteAgain) = (latest_op, reason) {
                spare::write(call, id, &mut self.store, cx);
            }
            cx.journal.writer().flush();
        }
        let (first_record, settings) = (cx.journal.writer().next_id(Stream::Keyframes), cx.memory.settings());
        self.window.keep(reason, cx.journal.space().keyframe_bytes);
        self.write_pieces(cx);
        if let Some((call, id)) = latest_op.filter(|_| self.window.needs_other_ranks()) {
            spare::write_inputs(call, id, &mut self.store, cx);
        }
        // It is announced only now, so that a keyframe which a trace shows has all that its events need.
        let reason = policy::name(reason).to_owned();
        let start = KeyframeStart { first_event, first_record, reason, settings, spare: false };
        cx.journal.summarise(Summary::KeyframeStart(start));
    }

    #[inline]
    fn write_if_kept(&mut self, cx: &mut Context) {
        if self.window.is_kept() {
            self.write_pieces(cx);
            if self.window.is_broken() {
                self.end_keyframe(cx.journal);
            }
        }
    }

    fn write_pieces(&mut self, cx: &mut Context) {
        let (pieces, copies) = self.window.take_pieces();
        self.write_all(pieces, &copies, cx);
    }

    fn write_all(&mut self, pieces: Vec<Piece>, copies: &[u8], cx: &mut Context) {
        for piece in pieces {
            let (began, need) = (Instant::now(), &piece.need);
            let Cost { bytes, .. } = match piece.content {
                Content::Copied(at) => self.store.write(need, Source::Bytes(&copies[at..]), cx),
                Content::Held(storage) => self.store.write(need, Source::Storage(storage), cx),
                Content::Drawn(draw) => self.write_draw(need, &draw, cx).unwrap_or_default(),
            };
            self.policy.charge(self.window.kept_for(), Cost { bytes, time: began.elapsed() });
        }
    }

    fn write_draw(&mut self, need: &Need, draw: &Draw, cx: &mut Context) -> Option<Cost> {
        let (Draw { op, output, generator }, names) = (draw, cx.journal.names());
        let Some(output) = *output else {
            let mask = cx.memory.redraw_mask(op, names, generator, self.window.room_for_draws())?;
            self.window.has_drawn(mask.len() as u64);
            return Some(self.store.write_mask(need.before, &mask, cx));
        };
        let bytes = cx.memory.redraw(op, names, output, generator).filter(|it| it.len() as u64 == size(&need.range))?;
        Some(self.store.write(need, Source::Bytes(&bytes), cx))
    }

    fn announce_end(end_event: EventId, runs_on: bool, journal: &mut Journal) {
        journal.writer().end_keyframe();
        let end_record = journal.writer().next_id(Stream::Keyframes);
        journal.summarise(Summary::KeyframeEnd { end_event, end_record, runs_on });
    }

    fn end_keyframe(&mut self, journal: &mut Journal) {
        let Some(runs_on) = self.window.end_keyframe() else { return };
        Self::announce_end(journal.next_event(), runs_on, journal);
        if runs_on {
            self.feed.begin_at(self.window.number());
        }
    }

    /// A loop with no model and no optimizer is one endless window, whose keyframe would keep all ops from rotation.
    pub fn segment_ends(&mut self, journal: &mut Journal) {
        let space = self.notices.check_space(journal);
        if journal.next_event().0 - self.window.first_event().0 > space.share.recent_events() {
            self.window.give_up();
            self.end_keyframe(journal);
        }
    }

    /// Begins a new window.
    pub fn cut(&mut self, journal: &mut Journal) {
        self.end_keyframe(journal);
        (self.has_trained, self.has_regions) = (false, false);
        journal.begin_window();
        self.window.cut(journal.next_event(), self.notices.check_space(journal).keyframe_bytes);
    }
}
