//! One step's graph, as every picture of it that a reader can get to.
//!
//! Where a box stands depends on which others are open, and a page has no room for all the combinations. So it has the
//! first picture, and one for each group, in which that group and those around it are open. Groups are taken nearest to the
//! failure first, while there is room.

use crate::drawing::{Drawing, Picture};
use crate::focus::Focus;
use crate::ops::Ops;
use crate::threads::together;
use gradtape_debugger::graph::{Item, Member, Scene, Sheet, View};
use gradtape_debugger::report::Redactor;
use gradtape_debugger::words::grouped;
use gradtape_recorder::format::EventId;
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashSet};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// These two keep the making of a page short. Its size is checked afterwards.
const MOST_OPS: usize = 6000;
const MOST_BOXES_PLACED: usize = 90_000;
/// Of a longer path, the ends and some hops from all along it get their groups.
const MOST_HOPS: usize = 24;
const HOPS_AT_EACH_END: usize = 4;

pub(crate) struct Graph<'r> {
    focus: &'r Focus<'r>,
    sheet: Sheet,
    trail: Vec<u32>,
    selected: Option<u32>,
}

impl<'r> Graph<'r> {
    pub fn load(focus: &'r Focus<'r>) -> Graph<'r> {
        let rank = focus.rank;
        let mut sheet = Sheet::load(rank, Sheet::window(rank, focus.event));
        // A program may fail, or end, after its last op.
        if sheet.rows.is_empty() && sheet.events.end >= rank.end_event() && sheet.events.start > EventId(0) {
            sheet = Sheet::load(rank, Sheet::window(rank, EventId(sheet.events.start.0 - 1)));
        }
        let trail =
            focus.failure.iter().flat_map(|failure| &failure.trail).filter_map(|&op| sheet.row_of(op)).collect();
        let selected = if focus.is_op { sheet.row_near(focus.event) } else { sheet.first_of_interest() };
        Graph { focus, sheet, trail, selected }
    }

    /// The rows that matter most, first the one to select.
    fn landmarks(&self) -> Vec<u32> {
        let hops = self.focus.failure.map_or(&[][..], |failure| &failure.path);
        let stride = hops.len().div_ceil(MOST_HOPS).max(1);
        let is_taken = |at: usize| at.is_multiple_of(stride) || at.min(hops.len() - 1 - at) < HOPS_AT_EACH_END;
        let hops = (0..hops.len()).filter(|&at| is_taken(at)).map(|at| &hops[at].place);
        let holders =
            self.focus.failure.iter().flat_map(|it| it.holders.iter().flatten().take(MOST_HOPS)).map(|it| &it.place);
        let others = hops.chain(holders).filter_map(|place| self.sheet.row_of(place.event));
        self.selected.into_iter().chain(self.trail.last().copied()).chain(others).collect()
    }

    /// Those that get a picture, each after the one around it.
    fn chosen_groups(&self) -> IndexSet<u32, FxBuildHasher> {
        let (groups, landmarks) = (&self.sheet.groups, self.landmarks());
        let mut order = Vec::from_iter(0..groups.len() as u32);
        order.sort_by_cached_key(|&group| {
            let rows = &groups[group as usize].rows;
            let distance = |&row: &u32| rows.start.saturating_sub(row).max(row.saturating_sub(rows.end - 1));
            let nearest_end = landmarks.iter().take(2).map(distance).min();
            (groups[group as usize].parent.is_some(), !landmarks.iter().any(|row| rows.contains(row)), nearest_end)
        });
        let (mut chosen, mut ops, mut placed) = (IndexSet::default(), 0, 0);
        for group in order.into_iter().flat_map(|group| Vec::from_iter(self.sheet.outwards(group)).into_iter().rev()) {
            if ops > MOST_OPS || placed > MOST_BOXES_PLACED {
                break;
            }
            if chosen.insert(group) {
                ops += groups[group as usize].members.iter().filter(|it| matches!(it, Member::Op(_))).count();
                placed += self.sheet.outwards(group).map(|it| groups[it as usize].members.len()).sum::<usize>();
            }
        }
        chosen
    }

    /// The first, the one with nothing open, and then the groups'.
    fn scenes(&self, groups: &IndexSet<u32, FxBuildHasher>) -> Vec<Scene> {
        let sheet = &self.sheet;
        let around_ends = self.selected.iter().chain(self.trail.last()).flat_map(|&row| sheet.groups_around(row));
        let around = |&group: &u32| self.sheet.outwards(group).map(|it| sheet.groups[it as usize].key).collect();
        let first = [around_ends.map(|group| group.key).collect(), BTreeSet::new()];
        let view = |open| View { open, view_op: self.selected, trail: Vec::new() };
        let views = Vec::from_iter(first.into_iter().chain(groups.iter().map(around)).map(view));
        let lay_out =
            |views: &[View]| Vec::from_iter(views.iter().map(|it| Scene::along(sheet, it, &self.trail).settled()));
        let (early, late) = views.split_at(views.len() / 2);
        let (early, late) = together(|| lay_out(early), || lay_out(late));
        early.into_iter().chain(late).collect()
    }

    /// What lies outside the sheet, and how to get a page of it.
    fn beyond(&self) -> Vec<String> {
        let (sheet, steps) = (&self.sheet, &self.focus.rank.steps);
        let is_part = steps.events_in(sheet.step).is_some_and(|whole| whole != sheet.events);
        let part = is_part.then(|| "The step is too long for one graph, so this is one part of it.".to_owned());
        let onward = self.focus.failure.iter().flat_map(|it| &it.trail).find(|&&op| op >= sheet.events.end);
        let onward = onward.map(|&op| {
            let step = grouped(steps.step_of(op));
            format!("The path goes on in step {step}. `gradtape export --format html --op {}` shows it there.", op.0)
        });
        part.into_iter().chain(onward).collect()
    }

    fn describe(&self, item: &Item, redactor: &Redactor) -> Value {
        let (sheet, group) = (&self.sheet, self.sheet.group(item.member));
        let first = sheet.rows_of(item.member).start;
        // That of a line's group is the line.
        let is_code = group.is_some_and(|group| !group.is_module && !group.detail.is_empty());
        json!({
            "title": item.title,
            "subtitle": if is_code { redactor.code(&item.subtitle) } else { item.subtitle.clone() },
            "phase": sheet.site(first).phase.name(),
            "badge": group.map_or(sheet.row(first).health, |group| group.health).badge(),
            "view": group.is_none() && sheet.row(first).is_view,
        })
    }

    pub fn draw(&self, redactor: &Redactor) -> Drawing {
        let (sheet, groups) = (&self.sheet, self.chosen_groups());
        let (mut boxes, mut shapes) =
            (IndexMap::<Member, Value, FxBuildHasher>::default(), IndexSet::<_, FxBuildHasher>::default());
        let mut pictures = Vec::new();
        for scene in self.scenes(&groups) {
            let mut around = Vec::new();
            let item = |item: &Item| {
                around.truncate(item.depth);
                let index = boxes.get_index_of(&item.member).unwrap_or_else(|| {
                    let mut described = self.describe(item, redactor);
                    described["parent"] = json!(around.last());
                    if let Member::Group(group) = item.member {
                        described["picture"] = json!(groups.get_index_of(&group).map(|at| at + 2));
                    }
                    boxes.insert_full(item.member, described).0
                });
                around.push(index);
                let ([x, y], [width, height]) = (item.corner.map(whole), item.size.map(whole));
                let state = item.depth << 2 | usize::from(item.is_lit) << 1 | usize::from(item.is_open);
                [index as i32, x, y, width, height, state as i32, shapes.insert_full(item.gives.clone()).0 as i32]
            };
            let items = scene.items.iter().map(item).collect();
            let links = scene.links.iter().map(|link| {
                let [from_x, from_y, bend, to_x, to_y] =
                    [link.from[0], link.from[1], link.bend, link.to[0], link.to[1]].map(whole);
                [
                    link.source as i32,
                    from_x,
                    from_y,
                    bend,
                    to_x,
                    to_y,
                    i32::from(link.is_lit) << 1 | i32::from(link.arrives),
                ]
            });
            pictures.push(Picture::new(scene.size.map(whole), items, links.collect(), boxes.len()));
        }
        // In the order in which they ran, so that each chunk of the trace is unpacked once.
        let rows =
            BTreeSet::from_iter(boxes.keys().filter_map(|it| if let Member::Op(row) = it { Some(*row) } else { None }));
        let mut ops = Ops::new(self.focus.rank, sheet, redactor);
        let guilty = self.focus.failure.filter(|it| it.place.op.is_some()).and_then(|it| sheet.row_of(it.place.event));
        let on_path = FxHashSet::from_iter(self.trail.iter().copied().chain(guilty));
        for row in rows {
            boxes[&Member::Op(row)]["op"] = json!(ops.describe(row, on_path.contains(&row)));
        }
        let id = |row: &u32| sheet.row(*row).id.0;
        let cause =
            self.focus.failure.filter(|it| it.place.op.is_some()).map(|it| json!([it.place.event.0, it.flag()]));
        let facts = json!({
            "step": grouped(sheet.step),
            "selected": self.selected.as_ref().map(id),
            "cause": cause,
            "harm": self.trail.last().map(id),
            "beyond": self.beyond(),
            "shapes": Vec::from_iter(shapes),
            "frames": ops.frames(),
        });
        let count = sheet.rows.iter().filter(|row| !row.is_view).count() as u64;
        Drawing { facts, ops: count, boxes: boxes.into_values().collect(), pictures }
    }
}

fn whole(length: f32) -> i32 {
    length.round() as i32
}
