//! The picture of a sheet in which some groups are open: boxes, and the wires between them.

use super::layered::{self, Block, Frame, Link, Pin, Placed, Point};
use super::{Member, Sheet};
use crate::words::counted;
use gradtape_recorder::format::EventId;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

const BOX_HEIGHT: f32 = 38.0;
const WIDEST_BOX: f32 = 290.0;
const TITLE_HEIGHT: f32 = 20.0;
const LABEL_HEIGHT: f32 = 20.0;
/// Text is sized by its letters, since fonts are the front end's business.
const LETTER_WIDTH: f32 = 7.2;
/// The size of a label's letters against a title's.
const LABEL_SCALE: f32 = 0.72;
/// More wires than this through one border would hide the flow. The longest are left out.
const MOST_PORTS: usize = 6;
const NOWHERE: usize = usize::MAX;

/// What to show of a sheet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// By [`Group::key`](super::Group::key).
    pub open: BTreeSet<u64>,
    /// A view op that gets a box, as otherwise only those on the trail do.
    pub view_op: Option<u32>,
    /// The ops that carried a failure, in order.
    pub trail: Vec<EventId>,
}

#[derive(Debug)]
pub struct Item {
    pub member: Member,
    /// The top left.
    pub corner: Point,
    pub size: Point,
    pub is_open: bool,
    /// The failure passed through it.
    pub is_lit: bool,
    pub depth: usize,
    pub title: String,
    pub subtitle: String,
    /// The dtype and shape on the wire that leaves it, if one does.
    pub gives: String,
    parent: usize,
    children: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Scene {
    /// An open group comes before its members.
    pub items: Vec<Item>,
    pub links: Vec<Link>,
    pub size: Point,
    /// For each row, the box that stands for it.
    owners: Vec<usize>,
    /// The view ops that get a box.
    views: BTreeSet<u32>,
}

/// One box's result within one open group.
struct Wire {
    source: usize,
    /// The member from which it comes, and those to which it goes. `None` is the border.
    from: Option<usize>,
    to: Vec<(Option<usize>, bool)>,
}

/// By the open item, or by `NOWHERE` for the top.
type Wires = FxHashMap<usize, Vec<Wire>>;

fn text_width(text: &str) -> f32 {
    text.chars().count() as f32 * LETTER_WIDTH
}

fn subtitle(sheet: &Sheet, row: u32) -> String {
    let place = &sheet.site(row).place;
    let around = sheet.groups_around(row).last().map_or("", |group| &group.title);
    let is_around = |path: &str| path.strip_suffix(around).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    // A module with one op has no group, so the op carries its name.
    let module = place.module.as_deref().filter(|path| !path.is_empty() && !is_around(path));
    let own_module = module.and_then(|path| path.rsplit('.').next()).filter(|_| !around.contains(" to "));
    match (own_module, &place.module_class, sheet.label(row).filter(|_| sheet.row(row).is_about_label)) {
        (Some(name), Some(class), _) => format!("{name} · {class}"),
        (_, _, Some(label)) => match label.rsplit_once(' ') {
            Some((role, name)) => format!("{role} {}", name.rsplit('.').next().unwrap_or(name)),
            None => label.to_owned(),
        },
        _ => sheet.site(row).inner_line.to_string(),
    }
}

impl Scene {
    pub fn new(sheet: &Sheet, view: &View) -> Scene {
        Scene::along(sheet, view, &Vec::from_iter(view.trail.iter().filter_map(|&op| sheet.row_of(op))))
    }

    /// With these rows as the trail, for many scenes of one sheet.
    pub fn along(sheet: &Sheet, view: &View, trail: &[u32]) -> Scene {
        let mut scene = Scene { owners: vec![NOWHERE; sheet.rows.len()], ..Scene::default() };
        let is_view = |row: &u32| sheet.rows.get(*row as usize).is_some_and(|row| row.is_view);
        scene.views = trail.iter().copied().chain(view.view_op).filter(is_view).collect();
        let top = scene.unfold(sheet, view, &sheet.top, NOWHERE);
        for &row in trail {
            let mut item = scene.owners[row as usize];
            while let Some(unlit) = scene.items.get_mut(item).filter(|it| !it.is_lit) {
                (unlit.is_lit, item) = (true, unlit.parent);
            }
        }
        let wires = scene.wire(sheet, trail);
        let mut layouts = FxHashMap::default();
        for item in (0..scene.items.len()).rev() {
            if scene.items[item].is_open {
                let frame = Frame { title: [scene.items[item].size[0], TITLE_HEIGHT], is_stack: false };
                let placed = scene.lay_out(item, &scene.items[item].children, &frame, &wires, &layouts);
                scene.items[item].size = placed.size;
                layouts.insert(item, placed);
            }
        }
        let whole = scene.lay_out(NOWHERE, &top, &Frame { title: [0.0; 2], is_stack: true }, &wires, &layouts);
        scene.size = whole.size;
        scene.settle(&top, [0.0; 2], &whole, wires.get(&NOWHERE));
        for item in 0..scene.items.len() {
            if let Some(placed) = layouts.get(&item) {
                scene.settle(&scene.items[item].children.clone(), scene.items[item].corner, placed, wires.get(&item));
            }
        }
        scene
    }

    /// With only what is drawn. The rest takes memory for each row of the sheet, and [`Scene::item_of`] needs it.
    pub fn settled(self) -> Scene {
        Scene { owners: Vec::new(), ..self }
    }

    /// The index of the box that stands for a row: its own, or a closed group's. Most views have none.
    pub fn item_of(&self, row: u32) -> Option<usize> {
        self.owners.get(row as usize).copied().filter(|&item| item != NOWHERE)
    }

    fn unfold(&mut self, sheet: &Sheet, view: &View, members: &[Member], parent: usize) -> Vec<usize> {
        let mut members = members.to_vec();
        let is_inside = |row: &u32| self.items.get(parent).is_none_or(|it| sheet.rows_of(it.member).contains(row));
        for row in self.views.iter().copied().filter(is_inside) {
            if !members.iter().any(|&member| sheet.rows_of(member).contains(&row)) {
                members.insert(members.partition_point(|&member| sheet.rows_of(member).start < row), Member::Op(row));
            }
        }
        let depth = self.items.get(parent).map_or(0, |parent| parent.depth + 1);
        let mut added = Vec::new();
        for member in members {
            let (rows, group, index) = (sheet.rows_of(member), sheet.group(member), self.items.len());
            let open = group.filter(|group| view.open.contains(&group.key));
            let (title, subtitle) = match group {
                Some(group) if group.detail.is_empty() => (group.title.clone(), counted(group.ops, "op")),
                Some(group) => (group.title.clone(), format!("{} · {}", counted(group.ops, "op"), group.detail)),
                None => (sheet.site(rows.start).name.to_string(), subtitle(sheet, rows.start)),
            };
            let width = match open {
                Some(_) => text_width(&title).min(260.0) + 40.0,
                None => (text_width(&title) + 84.0).max(text_width(&subtitle) * 0.8 + 30.0).clamp(156.0, WIDEST_BOX),
            };
            self.items.push(Item {
                member,
                corner: [0.0; 2],
                size: [width, BOX_HEIGHT],
                is_open: open.is_some(),
                is_lit: false,
                depth,
                title,
                subtitle,
                gives: String::new(),
                parent,
                children: Vec::new(),
            });
            match open {
                Some(group) => self.items[index].children = self.unfold(sheet, view, &group.members, index),
                None => self.owners[rows.start as usize..rows.end as usize].fill(index),
            }
            added.push(index);
        }
        added
    }

    /// The item, then the open groups around it.
    fn outwards(&self, item: usize) -> Vec<usize> {
        let present = |item: usize| (item != NOWHERE).then_some(item);
        std::iter::successors(present(item), |&item| present(self.items[item].parent)).collect()
    }

    /// The pairs of rows that are joined in the picture, the lit ones first and then the shortest.
    fn edges(&self, sheet: &Sheet, trail: &[u32]) -> Vec<([u32; 2], bool)> {
        let joins_boxes = |&[from, to]: &[u32; 2]| self.item_of(from) != self.item_of(to);
        let lit = Vec::from_iter(trail.windows(2).map(|pair| [pair[0], pair[1]]).filter(joins_boxes));
        let sections = |edge: &[u32; 2]| edge.map(|row| sheet.section(row));
        let entered: FxHashSet<_> = lit.iter().map(sections).filter(|[from, to]| from != to).collect();
        let open = self.items.iter().filter_map(|item| match item.member {
            Member::Group(group) if item.is_open => Some(group as usize),
            _ => None,
        });
        let flows = open.chain([sheet.groups.len()]).filter_map(|group| sheet.flows.get(group)).flatten().copied();
        let to_views = self.views.iter().flat_map(|&row| sheet.edges_to(row)).filter(joins_boxes);
        let to_views = to_views.filter(|&[from, to]| sheet.section(from) == sheet.section(to));
        let others = flows.filter(|edge| !entered.contains(&sections(edge))).chain(to_views);
        let mut edges = Vec::from_iter(lit.into_iter().map(|it| (it, true)).chain(others.map(|it| (it, false))));
        edges.sort_by_key(|&([from, to], is_lit)| (!is_lit, to.saturating_sub(from), to));
        edges
    }

    fn wire(&mut self, sheet: &Sheet, trail: &[u32]) -> Wires {
        let (mut wires, mut joined) = (Wires::default(), FxHashSet::default());
        for ([from, to], is_lit) in self.edges(sheet, trail) {
            let Some((source, reader)) = self.item_of(from).zip(self.item_of(to)) else { continue };
            if source >= reader || !joined.insert((source, reader)) {
                continue;
            }
            let (mut up, mut down) = (self.outwards(source), self.outwards(reader));
            let mut common = NOWHERE;
            while let Some(shared) = up.pop_if(|outer| Some(&*outer) == down.last()) {
                common = shared;
                down.pop();
            }
            let leaving = up.windows(2).map(|pair| (pair[1], Some(pair[0]), None));
            let entering = down.windows(2).map(|pair| (pair[1], None, Some(pair[0])));
            let across = (common, up.last().copied(), down.last().copied());
            let route: Vec<_> = leaving.chain([across]).chain(entering).collect();
            let is_crowded = |&(group, from, to): &(usize, Option<usize>, Option<usize>)| {
                let others = wires.get(&group).into_iter().flatten().filter(|wire| wire.source != source);
                let shares_border = |wire: &&Wire| match from {
                    None => wire.from.is_none(),
                    Some(_) => to.is_none() && wire.to.iter().any(|(to, _)| to.is_none()),
                };
                others.filter(shares_border).count() >= MOST_PORTS
            };
            if !is_lit && route.iter().any(is_crowded) {
                continue;
            }
            for (group, from, to) in route {
                let inside = wires.entry(group).or_default();
                let at = inside.iter().position(|wire| wire.source == source).unwrap_or_else(|| {
                    inside.push(Wire { source, from, to: Vec::new() });
                    inside.len() - 1
                });
                if inside[at].to.iter().all(|(known, _)| *known != to) {
                    inside[at].to.push((to, is_lit));
                }
            }
            if self.items[source].gives.is_empty() {
                // The label lies to the right of the wire, which leaves from the middle.
                let item = &mut self.items[source];
                item.gives = sheet.shape(from).to_owned();
                item.size[0] = item.size[0].max((text_width(&item.gives) * LABEL_SCALE * 2.0).min(WIDEST_BOX));
            }
        }
        // Neighbouring groups are laid out apart. One order for all their ports keeps wires from crossing between them.
        wires.values_mut().for_each(|inside| inside.sort_by_key(|wire| std::cmp::Reverse(wire.source)));
        wires
    }

    fn lay_out(
        &self,
        group: usize,
        children: &[usize],
        frame: &Frame,
        wires: &Wires,
        inner: &FxHashMap<usize, Placed>,
    ) -> Placed {
        let block = |&child: &usize| {
            let item = &self.items[child];
            Block { size: item.size, tail: if item.gives.is_empty() { 0.0 } else { LABEL_HEIGHT } }
        };
        let wire = |wire: &Wire| {
            let pin = |child: usize| {
                let index = wires.get(&child).and_then(|its| its.iter().position(|it| it.source == wire.source));
                let port = index.and_then(|index| inner.get(&child)?.ports[index]);
                Pin { block: children.partition_point(|&earlier| earlier < child), port }
            };
            let to = wire.to.iter().map(|&(to, is_lit)| (to.map(pin), is_lit)).collect();
            layered::Wire { from: wire.from.map(pin), to }
        };
        let own: Vec<_> = wires.get(&group).into_iter().flatten().map(wire).collect();
        layered::place(&Vec::from_iter(children.iter().map(block)), &own, frame)
    }

    fn settle(&mut self, children: &[usize], origin: Point, placed: &Placed, wires: Option<&Vec<Wire>>) {
        let moved = |[x, y]: Point| [x + origin[0], y + origin[1]];
        children.iter().zip(&placed.corners).for_each(|(&child, &corner)| self.items[child].corner = moved(corner));
        let Some(wires) = wires else { return };
        self.links.extend(placed.links.iter().map(|link| {
            let source = wires[link.source].source;
            Link { source, from: moved(link.from), bend: link.bend + origin[1], to: moved(link.to), ..*link }
        }));
    }
}
