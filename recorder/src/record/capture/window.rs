//! Following, op by op, which bytes a replay of the window would have, and gathering those that it must be given.

use super::store::Need;
use super::{Budgets, Context, DRAW_BYTES, SMALL_BYTES};
use crate::format::{Effect, EventId, Op, Phase, Role};
use crate::record::detect::Reason;
use crate::record::handle::PerStorage;
use crate::record::measure::{Moment, Storages};
use crate::record::{Call, Handle, Intervals, Produced, size};
use gradtape_kernels::Class;
use gradtape_ops::{Collective, Product, Special};
use smallvec::SmallVec;
use std::ops::Range;

/// A lookup in more than this is stored as its result, so that a data set is not stored for one batch of it.
const DATA_SET_BYTES: u64 = 16 << 20;
const MOST_PIECES_SEARCHED: usize = 64;

/// A large draw costs nothing until its window is kept. The framework then draws it again.
pub struct Draw {
    pub op: Op,
    /// `None` for a mask that never left the kernel.
    pub output: Option<usize>,
    pub generator: Vec<u8>,
}

pub enum Content {
    /// Where it starts among the window's copies.
    Copied(usize),
    Held(Handle),
    Drawn(Box<Draw>),
}

pub struct Piece {
    pub need: Need,
    pub content: Content,
}

/// How a storage came by what it holds.
#[derive(Clone, Copy, Default, PartialEq)]
enum Origin {
    /// It is from before the window, or is a copy or a cast of such values.
    #[default]
    Earlier,
    Computed,
    /// Each rank put in such earlier values, as with sharded weights. So their keyframes have it between them.
    Gathered,
    /// From any other collective, perhaps scaled or cast since.
    Received,
}

/// A storage's part in a replay.
#[derive(Default)]
struct Presence {
    /// The window that `known`, `origin` and `held` belong to.
    window: u64,
    /// The bytes that a replay of that window would have by now.
    known: Intervals,
    origin: Origin,
    /// The same for a replay that runs on from the latest keyframe.
    running_on: Intervals,
    /// Its places among the window's pieces that are not copied yet.
    held: SmallVec<[u32; 1]>,
    /// The last window in which it was made, or filled from outside.
    made_in: u64,
    /// A custom op made it. Storing it lets a replay go on without that op, but is not essential.
    is_optional: bool,
}

impl Presence {
    fn compute(&mut self, range: Range<u64>) {
        self.known.insert(range.clone());
        self.running_on.insert(range);
    }

    fn forget(&mut self) {
        self.known.clear();
        self.running_on.clear();
    }
}

#[derive(Default)]
pub struct Window {
    budgets: Budgets,
    runs_on: bool,
    storages: PerStorage<Presence>,
    number: u64,
    first_event: EventId,
    /// Those that are not written yet.
    pieces: Vec<Piece>,
    copies: Vec<u8>,
    /// Of all pieces but the large draws, of those that are parameters, and of those draws.
    bytes: u64,
    parameter_bytes: u64,
    drawn_bytes: u64,
    previous_bytes: u64,
    /// The most that its keyframe may take.
    limit: u64,
    kept_for: Option<Reason>,
    is_broken: bool,
    /// It took over from a broken one.
    began_mid_pass: bool,
    /// It leaves out weights that were gathered.
    needs_other_ranks: bool,
}

/// Whether the engine could not run a call that its own framework can. A plain draw is kept anyway.
fn needs_substitute(call: &Call) -> bool {
    let (inputs, outputs) = (call.op.inputs.iter(), call.op.outputs.iter());
    let mut tensors = inputs.map(|input| &input.tensor).chain(outputs.clone().map(|output| &output.tensor));
    // As a randomised activation does, beside its result.
    let fills_with_noise = !call.generator.is_empty() && outputs.clone().any(|output| output.effect == Effect::Written);
    let is_attention = call.facts.flow.product == Some(Product::Attention);
    let is_lacking = call.is_beyond_engine || (!is_attention && tensors.any(|it| Class::of(it.layout.dtype).is_none()));
    (is_lacking || fills_with_noise) && !call.gives_a_draw()
}

/// The window as a whole.
impl Window {
    pub fn new(budgets: Budgets, runs_on: bool, limit: u64) -> Window {
        Window { number: 2, budgets, runs_on, limit, ..Window::default() }
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn first_event(&self) -> EventId {
        self.first_event
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// By what the window before came to.
    pub fn expected_bytes(&self) -> u64 {
        self.bytes.max(self.previous_bytes)
    }

    /// About what its keyframe takes. A broken one has stopped counting.
    pub fn needed_bytes(&self, storages: &Storages) -> u64 {
        let state_bytes = if self.is_broken { storages.bytes(|it| it.is_state()) } else { 0 };
        self.bytes.max(state_bytes + self.bytes.saturating_sub(self.parameter_bytes))
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn needs_other_ranks(&self) -> bool {
        self.needs_other_ranks
    }

    /// Whether the next pass would do better in a window of its own.
    pub fn is_spent(&self) -> bool {
        self.is_broken || self.copied_bytes() > self.budgets.copies / 2
    }

    pub fn kept_for(&self) -> Option<Reason> {
        self.kept_for
    }

    pub fn is_kept(&self) -> bool {
        self.kept_for.is_some()
    }

    fn copied_bytes(&self) -> u64 {
        (self.copies.len() + self.pieces.len() * size_of::<Piece>()) as u64
    }

    /// What is left of the budget for draws.
    pub fn room_for_draws(&self) -> u64 {
        self.budgets.draws.saturating_sub(self.drawn_bytes)
    }

    pub fn has_drawn(&mut self, bytes: u64) {
        self.drawn_bytes += bytes;
    }

    pub fn give_up(&mut self) {
        self.is_broken = true;
    }

    pub fn began_mid_pass(&mut self) {
        self.began_mid_pass = true;
    }

    pub fn keep(&mut self, reason: Reason, limit: u64) {
        (self.kept_for, self.limit) = (Some(reason), limit);
    }

    /// With the copies that they point into. The batch goes before the parameters, in case the job is killed halfway.
    pub fn take_pieces(&mut self) -> (Vec<Piece>, Vec<u8>) {
        self.pieces.sort_by_key(|piece| match piece.content {
            Content::Copied(_) => 0,
            Content::Held(_) => 1,
            Content::Drawn(_) => 2,
        });
        (std::mem::take(&mut self.pieces), std::mem::take(&mut self.copies))
    }

    /// Hands its pieces and its copies on just before a cut, in exchange for room for the next window's.
    pub fn hand_on(&mut self, take: impl FnOnce(Vec<Piece>, Vec<u8>) -> Vec<u8>) {
        let room = Vec::with_capacity(self.pieces.len());
        self.copies = take(std::mem::replace(&mut self.pieces, room), std::mem::take(&mut self.copies));
    }

    /// If it was kept, returns whether a replay can run on from it.
    pub fn end_keyframe(&mut self) -> Option<bool> {
        self.kept_for.take()?;
        // One that began mid-pass has too little of the model, which would all have to be fed.
        let runs_on = self.runs_on && !self.is_broken && !self.began_mid_pass;
        for it in self.storages.values_mut().iter_mut().filter(|_| runs_on) {
            it.running_on = if it.window == self.number { it.known.clone() } else { Intervals::default() };
        }
        Some(runs_on)
    }

    pub fn cut(&mut self, first_event: EventId, limit: u64) {
        (self.number, self.first_event, self.limit) = (self.number + 1, first_event, limit);
        self.copies.shrink_to(self.copies.len() * 2);
        self.copies.clear();
        self.pieces.clear();
        self.previous_bytes = std::mem::take(&mut self.bytes);
        (self.parameter_bytes, self.drawn_bytes, self.is_broken, self.began_mid_pass) = (0, 0, false, false);
        self.needs_other_ranks = false;
    }
}

/// Its storages.
impl Window {
    fn presence(&mut self, storage: Handle) -> &mut Presence {
        let presence = &mut self.storages[storage];
        if presence.window != self.number {
            (presence.window, presence.origin) = (self.number, Origin::Earlier);
            presence.known.clear();
            presence.held.clear();
        }
        presence
    }

    pub fn add(&mut self, storage: Handle) {
        self.storages.set(storage, Presence::default());
    }

    pub fn made_in(&self, storage: Handle) -> u64 {
        self.storages[storage].made_in
    }

    pub fn loses(&mut self, storage: Handle) {
        self.is_broken |= !self.presence(storage).held.is_empty() && !self.is_kept();
    }

    pub fn is_filled_from_outside(&mut self, storage: Handle) {
        let number = self.number;
        let presence = self.presence(storage);
        presence.forget();
        (presence.made_in, presence.is_optional) = (number, false);
    }

    pub fn is_given(&mut self, storage: Handle, range: Range<u64>) {
        self.presence(storage).known.insert(range);
    }

    /// The first part of a span that a replay which runs on would lack. It then counts as given.
    pub fn take_unfed(&mut self, storage: Handle, span: Range<u64>) -> Option<Range<u64>> {
        let running_on = &mut self.storages[storage].running_on;
        running_on.first_gap(span).inspect(|gap| running_on.insert(gap.clone()))
    }

    /// Whether a replay had better be given this op's result than its first input. It may pick from a data set, or scale
    /// or cast gradients that have come from other ranks and will not last.
    pub fn result_stands_in(&mut self, call: &Call, storages: &Storages) -> bool {
        let flow = &call.facts.flow;
        let picks = flow.selects && flow.moves;
        let converts = (flow.copies || flow.in_place) && call.facts.site.phase == Phase::Backward;
        let Some((input, storage)) = call.inputs().next().filter(|_| picks || (converts && call.op.inputs.len() == 1))
        else {
            return false;
        };
        let (span, presence) = (input.tensor.layout.span(), self.presence(storage));
        let is_large = if picks { size(&span) > DATA_SET_BYTES } else { size(&span) > SMALL_BYTES };
        is_large
            && (picks || presence.origin == Origin::Received)
            && storages[storage].role.is_none()
            && presence.known.first_gap(span).is_some()
    }

    fn origin_of_results(&mut self, call: &Call) -> Origin {
        let flow = &call.facts.flow;
        let mut reads_earlier = || call.reads().all(|(_, storage)| self.presence(storage).origin == Origin::Earlier);
        match call.op.collective {
            Some(_) if flow.collective == Some(Collective::AllGather) && reads_earlier() => Origin::Gathered,
            Some(_) => Origin::Received,
            None if call.prepared.result_stands_in && !flow.selects => Origin::Received,
            None if flow.moves && reads_earlier() => Origin::Earlier,
            None => Origin::Computed,
        }
    }

    pub fn will_read(&mut self, storage: Handle, span: Range<u64>, cx: &mut Context) {
        while !self.is_broken
            && let Some(gap) = self.presence(storage).known.first_gap(span.clone())
        {
            let before = cx.journal.next_event();
            if self.storages[storage].origin == Origin::Gathered {
                let (id, range) = (cx.storages[storage].id, 0..cx.storages[storage].bytes.max(gap.end));
                self.is_given(storage, range.clone());
                self.needs_other_ranks |=
                    !self.capture_if_at_hand(storage, Need { before, storage: Some(id), range }, cx);
            } else {
                self.is_given(storage, gap.clone());
                self.capture(storage, gap, before, cx);
            }
        }
    }

    /// Copies what is held of a span before an op overwrites it, if that is cheap enough.
    pub fn will_write(&mut self, storage: Handle, span: Range<u64>, storages: &Storages, memory: &mut Moment) {
        if self.is_broken || self.is_kept() {
            return;
        }
        let held = std::mem::take(&mut self.presence(storage).held);
        // Rows that were read one by one may be written so too, and each write would look through them all.
        let span = if held.len() > MOST_PIECES_SEARCHED { 0..u64::MAX } else { span };
        let is_update = matches!(storages[storage].role, Some(Role::Parameter | Role::OptimizerState | Role::Gradient));
        let is_too_dear = is_update && self.parameter_bytes > self.budgets.undo;
        for index in held {
            let need = self.pieces[index as usize].need.clone();
            let lost = need.range.start.max(span.start)..need.range.end.min(span.end);
            if lost.is_empty() {
                self.storages[storage].held.push(index);
                continue;
            }
            for range in
                [need.range.start..lost.start, lost.end..need.range.end].into_iter().filter(|it| !it.is_empty())
            {
                self.storages[storage].held.push(self.pieces.len() as u32);
                self.pieces.push(Piece { need: Need { range, ..need }, content: Content::Held(storage) });
            }
            match if is_too_dear { None } else { self.copy(storage, lost.clone(), memory) } {
                Some(content) => self.pieces[index as usize] = Piece { need: Need { range: lost, ..need }, content },
                None => self.is_broken = true,
            }
        }
    }

    pub fn op_ends(&mut self, call: &Call, id: EventId, cx: &mut Context) {
        let (is_foreign, number) = (call.is_foreign(), self.number);
        let (replays, origin) = (!is_foreign && !call.prepared.result_stands_in, self.origin_of_results(call));
        // A collective's results are only views until they have been received.
        for &(storage, _) in call.output_storages.iter().filter(|(_, produced)| *produced != Produced::View) {
            self.presence(storage).origin = origin;
        }
        for (output, storage, produced) in call.results() {
            let (layout, presence) = (&output.tensor.layout, self.presence(storage));
            match output.effect {
                Effect::Written if replays && layout.is_dense() => presence.compute(layout.span()),
                Effect::Written if replays => {}
                Effect::Written => presence.forget(),
                _ => {
                    (presence.made_in, presence.is_optional) = (number, is_foreign);
                    if replays && produced != Produced::Unwritten {
                        presence.compute(0..cx.storages[storage].bytes);
                    }
                }
            }
        }
        if !self.is_broken && !call.generator.is_empty() {
            self.capture_draw(call, id, cx);
        }
        if replays && !self.is_broken && needs_substitute(call) {
            for (output, storage, _) in call.results().filter(|(.., produced)| *produced != Produced::Unwritten) {
                let (before, range) = (EventId(id.0 + 1), output.tensor.layout.span());
                self.capture_if_at_hand(storage, Need { before, storage: Some(output.tensor.storage), range }, cx);
            }
        }
    }
}

/// Its pieces.
impl Window {
    fn copy(&mut self, storage: Handle, range: Range<u64>, memory: &mut Moment) -> Option<Content> {
        let (start, fits) = (self.copies.len(), self.copied_bytes() + size(&range) <= self.budgets.copies);
        (fits && memory.copy_at_hand(storage, range, &mut self.copies)).then_some(Content::Copied(start))
    }

    fn capture(&mut self, handle: Handle, range: Range<u64>, before: EventId, cx: &mut Context) {
        let (storage, presence) = (&cx.storages[handle], &self.storages[handle]);
        let is_optional = presence.is_optional && presence.made_in == self.number;
        let is_worth_copying = match storage.role {
            None => presence.made_in + 1 >= self.number || size(&range) <= SMALL_BYTES,
            Some(role) => role == Role::Buffer && size(&range) <= SMALL_BYTES,
        };
        let copied =
            (is_worth_copying && !self.is_kept()).then(|| self.copy(handle, range.clone(), &mut cx.memory)).flatten();
        if copied.is_none() && !self.is_kept() {
            if is_optional {
                return;
            }
            self.storages[handle].held.push(self.pieces.len() as u32);
            self.parameter_bytes += if storage.role == Some(Role::Parameter) { size(&range) } else { 0 };
        }
        self.add_piece(Need { before, storage: Some(storage.id), range }, copied.unwrap_or(Content::Held(handle)));
    }

    /// Adds what a replay can do without, unless that would crowd out what it cannot.
    fn capture_if_at_hand(&mut self, storage: Handle, need: Need, cx: &mut Context) -> bool {
        if !self.has_room_to_spare(&need.range) {
            return false;
        }
        let content = if self.is_kept() {
            Some(Content::Held(storage))
        } else {
            self.copy(storage, need.range.clone(), &mut cx.memory)
        };
        content.map(|content| self.add_piece(need, content)).is_some()
    }

    pub fn has_room_to_spare(&self, range: &Range<u64>) -> bool {
        self.copied_bytes() + size(range) <= self.budgets.copies / 4
    }

    /// Only the framework that recorded a draw can get the same numbers from a generator's state.
    fn capture_draw(&mut self, call: &Call, id: EventId, cx: &mut Context) {
        if call.facts.flow.hides_mask {
            let draw = Draw { op: call.op.clone(), output: None, generator: call.generator.clone() };
            return self.add_piece(Need::generator(id, &[]), Content::Drawn(Box::new(draw)));
        }
        // Dropout is given its mask before it runs.
        let is_dropout = call.facts.flow.is(Special::Dropout);
        let (output, before) = if is_dropout { (1, id) } else { (0, EventId(id.0 + 1)) };
        let Some(drawn) = call.op.outputs.get(output).filter(|_| is_dropout || call.gives_a_draw()) else { return };
        let (storage, layout) = (call.output_storages[output].0, &drawn.tensor.layout);
        let (range, reads_values) = (layout.span(), !is_dropout && call.reads().next().is_some());
        if !is_dropout && !reads_values && size(&range) <= DRAW_BYTES {
            return match self.copy(storage, range.clone(), &mut cx.memory) {
                Some(content) => self.add_piece(Need { before, storage: Some(drawn.tensor.storage), range }, content),
                None => self.capture(storage, range, before, cx),
            };
        }
        let drawn_bytes = self.drawn_bytes + size(&range).max(1 << 14);
        // The engine draws its own numbers again.
        if self.runs_on || drawn_bytes > self.budgets.draws {
            return;
        }
        self.drawn_bytes = drawn_bytes;
        let need = Need { before, storage: Some(drawn.tensor.storage), range };
        if reads_values || !layout.is_dense() {
            self.capture_if_at_hand(storage, need, cx);
            return;
        }
        let draw = Draw { op: call.op.clone(), output: Some(output), generator: call.generator.clone() };
        self.pieces.push(Piece { need, content: Content::Drawn(Box::new(draw)) });
    }

    /// Adds bytes that are not in any storage.
    pub fn add_bytes(&mut self, need: Need, bytes: &[u8]) {
        if !self.is_broken {
            let content = Content::Copied(self.copies.len());
            self.copies.extend_from_slice(bytes);
            self.add_piece(need, content);
        }
    }

    fn add_piece(&mut self, need: Need, content: Content) {
        self.bytes += size(&need.range);
        let overflows = !self.is_kept() && self.copied_bytes() > self.budgets.copies * 2;
        match self.bytes > self.limit || overflows {
            true => self.is_broken = true,
            false => self.pieces.push(Piece { need, content }),
        }
    }
}
