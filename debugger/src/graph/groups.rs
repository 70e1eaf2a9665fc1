//! Nesting a step's ops by phase and module.
//!
//! A group is a run of consecutive ops, so a module that is called twice makes two. Data flows forwards in time, and so
//! the graph among any group's members has no cycle.

use super::{Group, Member, Sheet};
use crate::words::grouped;
use gradtape_recorder::format::{EventId, Names, Phase};
use gradtape_recorder::read::Rank;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::ops::Range;

/// A group with more members is divided, which keeps each layout small.
const MOST_MEMBERS: usize = 48;
/// Beyond this many members, a phase's own ops are gathered by their source line.
const MOST_LOOSE_IN_PHASE: usize = 12;
const LEAST_IN_PART: usize = 10;
const DEEPEST_MODULE: usize = 24;

struct Nester<'s> {
    sheet: &'s Sheet,
    classes: FxHashMap<&'s str, &'s str>,
    /// For each distinct module path, its modules from the outermost on.
    lineages: Vec<Vec<&'s str>>,
    groups: Vec<Group>,
}

/// A row, and its index in `lineages`.
type Homed = (u32, usize);

impl Sheet {
    pub fn load(rank: &Rank, events: Range<EventId>) -> Sheet {
        let mut sheet = Sheet::flat(rank, events);
        (sheet.groups, sheet.top) = nest(&sheet, &rank.names);
        sheet.flows = super::flows::flows(&sheet);
        sheet
    }
}

fn nest(sheet: &Sheet, names: &Names) -> (Vec<Group>, Vec<Member>) {
    let modules = sheet.sites.iter().map(|site| &site.place);
    let classes = modules.filter_map(|place| place.module.as_deref().zip(place.module_class.as_deref())).collect();
    let mut nester = Nester { sheet, classes, lineages: Vec::new(), groups: Vec::new() };
    let homed = nester.homes(names);
    let section = |&(row, _): &Homed| sheet.section(row);
    let has_passes = homed.first().map(|first| section(first).0) != homed.last().map(|last| section(last).0);
    let mut top = Vec::new();
    for run in homed.chunk_by(|a, b| section(a) == section(b)) {
        let (pass, phase) = section(&run[0]);
        let title = if has_passes { format!("{}, pass {pass}", phase.name()) } else { phase.name().to_owned() };
        let mut members = Vec::new();
        for part in run.chunk_by(|a, b| sheet.row(a.0).region == sheet.row(b.0).region) {
            let inner = nester.members(part, 0);
            match sheet.row(part[0].0).region {
                Some(_) => members.push(nester.add("compiled code".to_owned(), "run again op by op", inner, false)),
                None => members.extend(inner),
            }
        }
        let members = nester.divided(members);
        top.push(nester.add(title, "", members, false));
    }
    let top = nester.divided(top);
    nester.link(&top, None);
    (nester.groups, top)
}

impl<'s> Nester<'s> {
    /// A list's index stays with the list, as in `layers.3`, unless the list has ops of its own.
    fn lineage(&self, path: &'s str) -> Vec<&'s str> {
        let is_list = |at: usize| {
            path[at + 1..].starts_with(|letter: char| letter.is_ascii_digit())
                && !self.classes.contains_key(&path[..at])
        };
        let outer = path.match_indices('.').map(|(at, _)| at).filter(|&at| !is_list(at)).map(|at| &path[..at]);
        outer.take(DEEPEST_MODULE).chain((!path.is_empty()).then_some(path)).collect()
    }

    /// An optimizer's ops go under the parameter that they update.
    fn homes(&mut self, names: &'s Names) -> Vec<Homed> {
        let sheet = self.sheet;
        let (mut known, mut homed) = (FxHashMap::default(), Vec::new());
        let mut latest = (Phase::Forward, "");
        for row in (0..sheet.rows.len() as u32).filter(|&row| !sheet.row(row).is_view) {
            let site = sheet.site(row);
            let inherited = if latest.0 == site.phase { latest.1 } else { "" };
            let path = match site.phase {
                Phase::Optimizer if !site.flow.is_per_tensor() => {
                    let label = sheet.row(row).label.and_then(|label| names.label(label));
                    label.and_then(|label| label.name.rsplit(' ').next()).unwrap_or(inherited)
                }
                _ if site.is_homeless => inherited,
                _ => site.place.module.as_deref().unwrap_or(""),
            };
            latest = (site.phase, path);
            let lineage = *known.entry(path).or_insert_with(|| {
                self.lineages.push(self.lineage(path));
                self.lineages.len() - 1
            });
            homed.push((row, lineage));
        }
        homed
    }

    fn members(&mut self, homed: &[Homed], depth: usize) -> Vec<Member> {
        let module = |&(_, lineage): &Homed| self.lineages[lineage].get(depth).copied();
        let runs = homed.chunk_by(|a, b| a.1 == b.1 || module(a) == module(b));
        let runs: Vec<_> = runs.map(|run| (module(&run[0]), run)).collect();
        let mut members = Vec::new();
        for (path, run) in runs {
            let Some(path) = path else {
                members.extend(run.iter().map(|&(row, _)| Member::Op(row)));
                continue;
            };
            let outer = depth.checked_sub(1).map_or(0, |above| self.lineages[run[0].1][above].len() + 1);
            let (title, inner) = (&path[outer..], self.members(run, depth + 1));
            members.push(match inner[..] {
                [Member::Op(row)] => Member::Op(row),
                [Member::Group(only)] if self.groups[only as usize].is_module => {
                    self.groups[only as usize].title.insert_str(0, &format!("{title}."));
                    Member::Group(only)
                }
                _ => self.add(title.to_owned(), self.classes.get(path).copied().unwrap_or(""), inner, true),
            });
        }
        if members.len() > if depth == 0 { MOST_LOOSE_IN_PHASE } else { MOST_MEMBERS } {
            members = self.by_line(members);
        }
        self.divided(members)
    }

    fn by_line(&mut self, members: Vec<Member>) -> Vec<Member> {
        let sheet = self.sheet;
        let site = |member: &Member| match *member {
            Member::Op(row) => Some(sheet.site(row)).filter(|site| site.place.module.is_none()),
            Member::Group(_) => None,
        };
        let line = |member: &Member| site(member).map(|site| &site.line);
        let mut gathered = Vec::new();
        for run in members.chunk_by(|a, b| line(a) == line(b)) {
            match site(&run[0]).filter(|_| (3..members.len()).contains(&run.len())) {
                Some(site) => {
                    let (source, inner) = (site.place.source.as_deref().unwrap_or(""), self.divided(run.to_vec()));
                    gathered.push(self.add(site.line.to_string(), source.trim(), inner, false));
                }
                None => gathered.extend(run),
            }
        }
        gathered
    }

    fn divided(&mut self, mut members: Vec<Member>) -> Vec<Member> {
        while members.len() > MOST_MEMBERS {
            let size = members.len().div_ceil(MOST_MEMBERS).clamp(LEAST_IN_PART, MOST_MEMBERS);
            let mut ops_before = 0;
            let parts = members.chunks(size).map(|part| {
                let first = ops_before + 1;
                ops_before += part.iter().map(|&member| self.ops_in(member)).sum::<u64>();
                let title = match [part[0], part[part.len() - 1]].map(|member| self.group(member)) {
                    [Some(a), Some(b)] if a.is_module && b.is_module => format!("{} to {}", a.title, b.title),
                    _ => format!("ops {} to {}", grouped(first), grouped(ops_before)),
                };
                if let [only] = part { *only } else { self.add(title, "", part.to_vec(), false) }
            });
            members = parts.collect();
        }
        members
    }

    fn group(&self, member: Member) -> Option<&Group> {
        if let Member::Group(group) = member { Some(&self.groups[group as usize]) } else { None }
    }

    fn ops_in(&self, member: Member) -> u64 {
        self.group(member).map_or(1, |group| group.ops)
    }

    /// `members` is never empty.
    fn add(&mut self, title: String, detail: &str, members: Vec<Member>, is_module: bool) -> Member {
        let rows_of = |member: Member| match member {
            Member::Op(row) => row..row + 1,
            Member::Group(group) => self.groups[group as usize].rows.clone(),
        };
        let rows = rows_of(members[0]).start..rows_of(members[members.len() - 1]).end;
        let inside = || self.sheet.rows[rows.start as usize..rows.end as usize].iter();
        self.groups.push(Group {
            key: 0,
            parent: None,
            title,
            detail: detail.to_owned(),
            phase: self.sheet.site(rows.start).phase,
            ops: members.iter().map(|&member| self.ops_in(member)).sum(),
            health: inside().map(|row| row.health).max().unwrap_or_default(),
            peak: inside().filter_map(|row| row.peak).reduce(f32::max),
            new_bytes: crate::memory::total(inside().map(|row| row.new_bytes)),
            rows,
            members,
            is_module,
        });
        Member::Group(self.groups.len() as u32 - 1)
    }

    /// Gives each group its parent and its key.
    fn link(&mut self, members: &[Member], parent: Option<u32>) {
        let parents_key = parent.map_or(0, |parent| self.groups[parent as usize].key);
        let mut namesakes = FxHashMap::default();
        for member in members {
            let &Member::Group(index) = member else { continue };
            let group = &mut self.groups[index as usize];
            let name = FxBuildHasher.hash_one((parents_key, &group.title));
            group.parent = parent;
            group.key = FxBuildHasher.hash_one((name, *namesakes.entry(name).and_modify(|n| *n += 1).or_insert(0)));
            let inner = group.members.clone();
            self.link(&inner, Some(index));
        }
    }
}
