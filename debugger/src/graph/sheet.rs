//! One step's ops, with what a list or a graph shows of each.

use crate::describe::label_text;
use crate::node::{dense_bytes, is_torch};
use crate::words::Tone;
use crate::{Node, Place};
use gradtape_kernels::{DType, Dims};
use gradtape_recorder::format::{Access, Effect, EventId, Frame, NameId, Phase, Role, RunAgain};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::{Flow, Kind};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;

/// A longer step is shown a pass at a time, and a longer pass in pieces.
const MOST_EVENTS: u64 = 1 << 20;
const OPS_IN_BATCH: usize = 512;
const BATCHES_AHEAD: usize = 16;

/// The worst that an op's results hold, from the least to the most alarming.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    #[default]
    Finite,
    /// Only values that the program asked for, as with a mask.
    Masked,
    Inf,
    Nan,
    Raised,
}

impl Health {
    pub fn is_bad(self) -> bool {
        self > Health::Masked
    }

    pub fn badge(self) -> Option<(&'static str, Tone)> {
        match self {
            Health::Finite => None,
            Health::Masked => Some(("mask", Tone::Dim)),
            Health::Inf => Some(("Inf", Tone::Warning)),
            Health::Nan => Some(("NaN", Tone::Bad)),
            Health::Raised => Some(("error", Tone::Bad)),
        }
    }
}

/// What the ops of one site have in common.
#[derive(Debug)]
pub struct SiteText {
    /// As in `addmm`.
    pub name: Arc<str>,
    pub phase: Phase,
    pub place: Place,
    /// As in `train.py:41`.
    pub line: Arc<str>,
    /// The innermost line outside PyTorch, which in a library's model says more than the user's one call of it.
    pub inner_line: Arc<str>,
    /// Autograd's own work, which has no forward op to give it a module.
    pub(super) is_homeless: bool,
    pub(super) flow: Flow,
}

#[derive(Debug)]
pub struct Row {
    pub id: EventId,
    pub forward: Option<EventId>,
    pub health: Health,
    /// The largest finite magnitude in its results, if they were measured.
    pub peak: Option<f32>,
    /// The size of its results, and of those among them that took new memory.
    pub bytes: u64,
    pub new_bytes: u64,
    /// It computed nothing, and only made another view of a storage.
    pub is_view: bool,
    /// The call of compiled code that it was run again for, or that it is.
    pub(super) region: Option<EventId>,
    pass: u32,
    pub(super) site: u32,
    /// Of the first of its tensors that has one.
    pub(super) label: Option<NameId>,
    /// That tensor is its result, or its only input.
    pub(super) is_about_label: bool,
    shape: u32,
    reads: Range<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Read {
    /// The row that last wrote the tensor.
    from: u32,
    /// A parameter or the like, whose edges would tie every layer to the making of the model.
    is_state: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Member {
    Op(u32),
    Group(u32),
}

#[derive(Debug)]
pub struct Group {
    /// The same in every step that has this group, so that it can stay open.
    pub key: u64,
    pub title: String,
    /// The module's class, or the text of the line. It may be empty.
    pub detail: String,
    pub phase: Phase,
    /// The group around it.
    pub parent: Option<u32>,
    pub rows: Range<u32>,
    /// In the order in which they ran. Views are left out.
    pub members: Vec<Member>,
    pub ops: u64,
    pub health: Health,
    pub peak: Option<f32>,
    pub new_bytes: u64,
    pub is_module: bool,
}

#[derive(Debug, Default)]
pub struct Sheet {
    pub rank: u32,
    pub step: u64,
    pub events: Range<EventId>,
    /// In the order of their events, but that what was run again goes before the call that it explains.
    pub rows: Vec<Row>,
    by_event: Vec<u32>,
    pub groups: Vec<Group>,
    /// What no group holds: the phases of each pass.
    pub top: Vec<Member>,
    /// For each group and then for the top, the edges between its members.
    pub(super) flows: Vec<Vec<[u32; 2]>>,
    pub(super) sites: Vec<SiteText>,
    labels: FxHashMap<NameId, String>,
    shapes: Vec<String>,
    reads: Vec<Read>,
}

/// `addmm` for `aten.addmm.default`. Another namespace than ATen's and our own stays.
pub fn short_name(full: &str) -> &str {
    let name = gradtape_ops::aten::short_name(full);
    name.strip_prefix("gradtape.").unwrap_or(name)
}

fn in_causal_order(rank: &Rank, events: Range<EventId>) -> impl Iterator<Item = Node<'_>> {
    let Range { start, end } = events;
    let is_here = move |run: &&RunAgain| start <= run.call && run.end_event <= end;
    let own = Node::all_in(rank, events).filter(move |node| rank.regions.run_around(node.id).filter(is_here).is_none());
    own.flat_map(move |node| {
        let inside = rank.regions.run_of(node.id).filter(is_here).map(|run| run.first_event..run.end_event);
        inside.into_iter().flat_map(move |events| Node::all_in(rank, events)).chain([node])
    })
}

/// What loading has worked out so far. A deep model has many sites, but few kinds of op, lines and shapes.
#[derive(Default)]
struct Known<'r> {
    sites: FxHashMap<NameId, u32>,
    ops: FxHashMap<NameId, (Arc<str>, Flow)>,
    lines: FxHashMap<Option<(&'r str, u32)>, Arc<str>>,
    shapes: FxHashMap<(DType, Dims), u32>,
    /// For each event from the sheet's first on, its row.
    rows: Vec<Option<u32>>,
}

impl<'r> Known<'r> {
    fn line(&mut self, node: &Node, frame: Option<&'r Frame>) -> Arc<str> {
        let known = self.lines.entry(frame.map(|frame| (&*frame.file, frame.line)));
        Arc::clone(known.or_insert_with(|| Place::at(node.rank, node.id, frame).short_line().into()))
    }

    fn site_text(&mut self, node: &Node<'r>) -> SiteText {
        let (names, place, facts) = (&node.rank.names, node.place(), node.site_facts());
        let op = self.ops.entry(facts.op).or_insert_with(|| (short_name(&node.def().name).into(), node.flow()));
        let (name, flow) = op.clone();
        let inner = names.site_frames(node.site).find(|frame| !is_torch(frame));
        SiteText {
            name,
            phase: facts.phase,
            line: self.line(node, names.user_frame(node.site)),
            inner_line: if inner.is_some() { self.line(node, inner) } else { Arc::default() },
            is_homeless: facts.phase == Phase::Backward && facts.forward.is_none() && place.module.is_none(),
            flow,
            place,
        }
    }
}

impl Sheet {
    /// The events of the sheet that holds this one.
    pub fn window(rank: &Rank, event: EventId) -> Range<EventId> {
        let Some(numbered) = rank.steps.pass_of(event) else { return EventId(0)..EventId(0) };
        let pass = numbered.pass.first_event..numbered.pass.end_event;
        let fits = |events: &Range<EventId>| events.end.0.saturating_sub(events.start.0) <= MOST_EVENTS;
        rank.steps.events_in(numbered.step).into_iter().chain([pass.clone()]).find(fits).unwrap_or_else(|| {
            let start = pass.start.0 + event.0.saturating_sub(pass.start.0) / MOST_EVENTS * MOST_EVENTS;
            EventId(start)..EventId(start.saturating_add(MOST_EVENTS)).min(pass.end)
        })
    }

    /// With no groups yet.
    pub(crate) fn flat(rank: &Rank, events: Range<EventId>) -> Sheet {
        let step = rank.steps.pass_of(events.start).map_or(0, |numbered| numbered.step);
        let shapes = vec![String::new()];
        let mut sheet = Sheet { rank: rank.number, step, events: events.clone(), shapes, ..Sheet::default() };
        let length = events.end.0.saturating_sub(events.start.0).min(MOST_EVENTS);
        let mut known = Known { rows: vec![None; length as usize], ..Known::default() };
        // Decoding is half the work, so another thread does it.
        std::thread::scope(|scope| {
            let (sender, batches) = sync_channel(BATCHES_AHEAD);
            scope.spawn(move || {
                let nodes = in_causal_order(rank, events.start..EventId(events.start.0 + length)).chunks(OPS_IN_BATCH);
                nodes.into_iter().try_for_each(|batch| sender.send(batch.collect_vec())).ok()
            });
            batches.into_iter().flatten().for_each(|node| sheet.push(&node, &mut known));
        });
        sheet.by_event = known.rows.into_iter().flatten().collect();
        sheet
    }

    fn push<'r>(&mut self, node: &Node<'r>, known: &mut Known<'r>) {
        let site = *known.sites.entry(node.site).or_insert(self.sites.len() as u32);
        if site as usize == self.sites.len() {
            self.sites.push(known.site_text(node));
        }
        let first_event = self.events.start.0;
        let row_of = |op: EventId| *known.rows.get(usize::try_from(op.0.checked_sub(first_event)?).ok()?)?;
        let only_views = !node.outputs.is_empty() && node.outputs.iter().all(|it| it.effect == Effect::Alias);
        let is_view = only_views && node.error.is_none();
        let first_read = self.reads.len();
        let results = node.run_again().into_iter().flat_map(|run| run.results.iter().flatten());
        let is_open = results.clone().any(|result| result.writer.and_then(row_of).is_some());
        let inputs = node.inputs.iter().filter(|input| !is_open && (is_view || input.access != Access::Ignore));
        for tensor in inputs.map(|input| &input.tensor).chain(results) {
            let Some(from) = tensor.writer.and_then(row_of) else { continue };
            let is_state = node.label(tensor).is_some_and(|label| label.role != Role::Gradient);
            self.reads.push(Read { from, is_state });
        }
        let stats = node.outputs.iter().filter_map(|output| output.stats);
        let worst = node.outputs.iter().rev().max_by_key(|output| output.stats.map(|stats| !stats.is_finite()));
        let shape = worst.map_or(0, |output| {
            let layout = &output.tensor.layout;
            *known.shapes.entry((layout.dtype, layout.shape.clone())).or_insert_with(|| {
                self.shapes.push(format!("{}{:?}", layout.dtype.name(), layout.shape.as_slice()));
                self.shapes.len() as u32 - 1
            })
        });
        let mut tensors = node.outputs.iter().map(|it| &it.tensor).chain(node.inputs.iter().map(|it| &it.tensor));
        let labelled = tensors.find_map(|tensor| tensor.label.zip(node.label(tensor)));
        if let Some((id, label)) = labelled {
            self.labels.entry(id).or_insert_with(|| label_text(label));
        }
        let bytes = |counts: fn(Effect) -> bool| {
            crate::memory::total(
                node.outputs.iter().filter(|it| counts(it.effect)).map(|it| dense_bytes(&it.tensor.layout)),
            )
        };
        known.rows[(node.id.0 - first_event) as usize] = Some(self.rows.len() as u32);
        self.rows.push(Row {
            id: node.id,
            forward: node.forward,
            health: self.health(node, self.sites[site as usize].flow, &self.reads[first_read..]),
            peak: stats.map(|stats| stats.peak() as f32).reduce(f32::max),
            bytes: bytes(|_| true),
            new_bytes: bytes(|effect| matches!(effect, Effect::New | Effect::Unset)),
            is_view,
            region: node.rank.regions.run_around(node.id).map(|run| run.call).or(is_open.then_some(node.id)),
            pass: node.rank.steps.pass_of(node.id).map_or(0, |numbered| numbered.number),
            site,
            label: labelled.map(|(id, _)| id),
            is_about_label: node.inputs.len() == 1 || node.outputs.iter().any(|it| it.tensor.label.is_some()),
            shape,
            reads: first_read as u32..self.reads.len() as u32,
        });
    }

    fn health(&self, node: &Node, flow: Flow, reads: &[Read]) -> Health {
        let worst_read = || reads.iter().map(|read| self.row(read.from).health).max();
        let outputs = node.outputs.iter().map(|output| {
            let kinds = || Kind::among(output.stats.as_ref());
            let passes_mask =
                || worst_read() == Some(Health::Masked) && !kinds().any(|kind| flow.begins(node, output, kind));
            match kinds().next() {
                None => Health::Finite,
                Some(_) if output.deliberate || passes_mask() => Health::Masked,
                Some(Kind::Nan) => Health::Nan,
                Some(_) => Health::Inf,
            }
        });
        outputs.chain(node.error.as_ref().map(|_| Health::Raised)).max().unwrap_or_default()
    }

    pub fn row(&self, row: u32) -> &Row {
        &self.rows[row as usize]
    }

    pub fn row_of(&self, op: EventId) -> Option<u32> {
        self.by_event.binary_search_by_key(&op, |&row| self.row(row).id).ok().map(|at| self.by_event[at])
    }

    /// The row of an event, or else the nearest before it, or else the first.
    pub fn row_near(&self, event: EventId) -> Option<u32> {
        self.by_event.get(self.by_event.partition_point(|&row| self.row(row).id <= event).saturating_sub(1)).copied()
    }

    /// The row that does in this sheet what one does in another: the same op of the same line and module.
    pub fn namesake(&self, other: &Sheet, row: u32) -> Option<u32> {
        let identity = |site: &SiteText| (site.phase, [&site.name, &site.line, &site.inner_line].map(Arc::clone));
        let (wanted, module) = (identity(other.site(row)), &other.site(row).place.module);
        let alike = |sheet: &Sheet| {
            let sites =
                Vec::from_iter(sheet.sites.iter().map(|it| it.place.module == *module && identity(it) == wanted));
            Vec::from_iter((0..sheet.rows.len() as u32).filter(|&row| sites[sheet.row(row).site as usize]))
        };
        let (own, earlier) = (alike(self), alike(other).partition_point(|&earlier| earlier < row));
        own.get(earlier).or(own.last()).copied()
    }

    pub fn site(&self, row: u32) -> &SiteText {
        &self.sites[self.row(row).site as usize]
    }

    /// Of its result, as in `f32[64, 64]`, or empty if it gave no tensor.
    pub fn shape(&self, row: u32) -> &str {
        &self.shapes[self.row(row).shape as usize]
    }

    /// As in `parameter fc.weight`.
    pub fn label(&self, row: u32) -> Option<&str> {
        self.labels.get(&self.row(row).label?).map(String::as_str)
    }

    /// Its pass and its phase.
    pub(super) fn section(&self, row: u32) -> (u32, Phase) {
        (self.row(row).pass, self.site(row).phase)
    }

    /// Those that a graph may draw.
    pub(super) fn edges_to(&self, row: u32) -> impl Iterator<Item = [u32; 2]> {
        self.reads(row).iter().filter(|read| !read.is_state).map(move |read| [read.from, row])
    }

    fn reads(&self, row: u32) -> &[Read] {
        let Range { start, end } = self.row(row).reads;
        &self.reads[start as usize..end as usize]
    }

    /// The rows that wrote what this one read.
    pub fn producers(&self, row: u32) -> impl Iterator<Item = u32> {
        self.reads(row).iter().map(|read| read.from)
    }

    /// The rows that computed with what this one wrote.
    pub(crate) fn consumers(&self, row: u32) -> impl Iterator<Item = u32> {
        let later = row + 1..self.rows.len() as u32;
        later.filter(move |&other| !self.row(other).is_view && self.producers(other).any(|from| from == row))
    }

    /// The backward ops that differentiate this one. Views count only if there is nothing else.
    pub(crate) fn derivatives(&self, row: u32) -> Vec<u32> {
        let later = row + 1..self.rows.len() as u32;
        let all = later.filter(|&other| self.row(other).forward == Some(self.row(row).id));
        let (views, computing): (Vec<_>, Vec<_>) = all.partition(|&other| self.row(other).is_view);
        if computing.is_empty() { views } else { computing }
    }

    /// The next op that computes, or the one before.
    pub fn neighbour(&self, row: u32, forwards: bool) -> Option<EventId> {
        let (earlier, later) = self.rows.split_at(row as usize);
        let computes = |row: &&Row| !row.is_view;
        if forwards { later.iter().skip(1).find(computes) } else { earlier.iter().rfind(computes) }.map(|row| row.id)
    }

    /// Where to begin in a step with nothing to point at: the first op inside a module, or else the first of all.
    pub fn first_of_interest(&self) -> Option<u32> {
        let computing = || (0..self.rows.len() as u32).filter(|&row| !self.row(row).is_view);
        computing()
            .find(|&row| self.site(row).place.module.is_some() && self.site(row).place.op.is_some())
            .or_else(|| computing().next())
    }

    /// The groups that hold a row, outermost first.
    pub fn groups_around(&self, row: u32) -> impl Iterator<Item = &Group> {
        let holder = move |members: &[Member]| {
            let mut groups = members.iter().filter_map(|member| self.group(*member));
            groups.find(|group| group.rows.contains(&row))
        };
        std::iter::successors(holder(&self.top), move |group| holder(&group.members))
    }

    /// A group, and then those around it.
    pub fn outwards(&self, group: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(group), |&inner| self.groups[inner as usize].parent)
    }

    pub fn group(&self, member: Member) -> Option<&Group> {
        match member {
            Member::Group(group) => Some(&self.groups[group as usize]),
            Member::Op(_) => None,
        }
    }

    pub fn rows_of(&self, member: Member) -> Range<u32> {
        match member {
            Member::Group(group) => self.groups[group as usize].rows.clone(),
            Member::Op(row) => row..row + 1,
        }
    }
}
