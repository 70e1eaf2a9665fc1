//! Dividing live memory by kind, by module and by line.

use super::history::{History, Life};
use super::{Kind, total, totals};
use crate::Place;
use gradtape_recorder::format::{Frame, Names, Phase};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;

const MOST_LINES: usize = 10;
const MOST_MODULES: usize = 10;
/// Each ancestor is read whole, so a forged path of many parts would take quadratic time.
const MOST_ANCESTORS: usize = 32;

#[derive(Clone, Debug, Serialize)]
pub struct Share<Name = String> {
    pub name: Name,
    pub bytes: u64,
}

/// The memory of one line.
#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    /// Of its largest tensor, as is `shape`.
    #[serde(flatten)]
    pub place: Place,
    pub bytes: u64,
    pub tensors: u64,
    /// Of most of its bytes.
    pub kind: Kind,
    #[serde(rename = "largest")]
    pub shape: Option<String>,
}

/// A device's parameters, to find the one that a gradient belongs to.
pub(super) struct Weights<'h> {
    names: &'h Names,
    by_name: FxHashMap<&'h str, &'h Life>,
    by_size: FxHashMap<Vec<u64>, Vec<(&'h str, &'h Life)>>,
}

fn label_name<'n>(names: &'n Names, life: &Life) -> &'n str {
    life.label.and_then(|label| names.label(label)).map_or("", |label| &label.name)
}

/// A gradient may be transposed on its way.
fn sorted_dims(life: &Life) -> Option<Vec<u64>> {
    let mut dims: Vec<_> = life.layout.as_ref()?.shape.iter().copied().filter(|&size| size != 1).collect();
    dims.sort_unstable();
    Some(dims)
}

impl<'h> Weights<'h> {
    pub fn of(history: &'h History) -> Weights<'h> {
        let names = &history.rank.names;
        let mut weights = Weights { names, by_name: FxHashMap::default(), by_size: FxHashMap::default() };
        for life in history.lives.iter().filter(|life| life.kind == Kind::Parameter) {
            let name = label_name(names, life);
            weights.by_name.extend((!name.is_empty()).then_some((name, life)));
            sorted_dims(life).into_iter().for_each(|dims| weights.by_size.entry(dims).or_default().push((name, life)));
        }
        weights
    }

    /// The one parameter that has the shape of what an optimizer made, before that has a name.
    fn updated_by(&self, life: &Life) -> Option<&'h Life> {
        let is_optimizers = life.label.is_none() && self.names.site(life.site?)?.phase == Phase::Optimizer;
        match self.by_size.get(&sorted_dims(life).filter(|_| is_optimizers)?)?.as_slice() {
            [(_, only)] => Some(only),
            _ => None,
        }
    }

    /// The parameter whose gradient this is. Backward makes one before anything says so, and then its shape tells.
    pub fn behind(&self, life: &Life) -> Option<&'h Life> {
        let named = self.by_name.get(label_name(self.names, life)).copied().filter(|_| life.kind == Kind::Gradient);
        named.or_else(|| {
            let site =
                life.site.filter(|&site| self.names.site(site).is_some_and(|site| site.phase == Phase::Backward))?;
            let alike = self.by_size.get(&sorted_dims(life)?)?;
            // A lone layer's tensors are named by its class.
            let module = self.names.site_module(site).map(|it| if it.path.is_empty() { &it.class } else { &it.path });
            let module = module.map(String::as_str);
            let is_root = self.names.site_module(site).is_some_and(|module| module.path.is_empty());
            let own = alike.iter().find(|(name, _)| Some(owner_of(name)) == module || (is_root && !name.contains('.')));
            own.or(alike.first().filter(|_| life.kind == Kind::Gradient)).map(|(_, parameter)| *parameter)
        })
    }
}

/// `fc` for `fc.weight`, and for `exp_avg of fc.weight`.
pub(super) fn owner_of(label: &str) -> &str {
    let member = label.rsplit(' ').next().unwrap_or(label);
    member.rsplit_once('.').map_or("", |(module, _)| module)
}

/// Added up by name, the largest first.
pub(super) fn shares<Name: Ord>(sizes: impl IntoIterator<Item = (Name, u64)>) -> Vec<Share<Name>> {
    let held = totals(sizes).into_iter().filter(|(_, bytes)| *bytes > 0);
    let mut shares: Vec<_> = held.map(|(name, bytes)| Share { name, bytes }).collect();
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}

/// `a`, `a.b` and `a.b.c` for `a.b.c`.
pub(crate) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').take(MOST_ANCESTORS).map(|(at, _)| &path[..at]).chain([path])
}

/// A module that holds more than a quarter is given by its children. The empty name is all that no submodule has.
pub(super) fn by_module(history: &History, weights: &Weights, lives: &[&Life]) -> Vec<Share> {
    let names = &history.rank.names;
    let module_of =
        |life: &Life| match label_name(names, weights.behind(life).or(weights.updated_by(life)).unwrap_or(life)) {
            "" => life.site.and_then(|site| names.site_module(site)).map_or("", |module| &module.path),
            label => owner_of(label),
        };
    let paths: Vec<_> = lives.iter().map(|life| (module_of(life), life.bytes)).collect();
    let subtrees = totals(paths.iter().flat_map(|&(path, bytes)| ancestors(path).map(move |above| (above, bytes))));
    let quarter = total(paths.iter().map(|(_, bytes)| *bytes)) / 4;
    let shown = |path| ancestors(path).find(|above| subtrees[above] <= quarter).unwrap_or(path).to_owned();
    shares(paths.iter().map(|&(path, bytes)| (shown(path), bytes))).into_iter().take(MOST_MODULES).collect()
}

/// Each life comes with the bytes to charge for it. A gradient counts at its parameter's line.
pub(super) fn by_line<'l>(
    history: &History,
    weights: &Weights,
    lives: impl IntoIterator<Item = (&'l Life, u64)>,
) -> Vec<Holder> {
    let rank = history.rank;
    let mut lines: FxHashMap<Option<&Frame>, Vec<(&Life, u64, Kind)>> = FxHashMap::default();
    for (life, bytes) in lives.into_iter().filter(|(_, bytes)| *bytes > 0) {
        let (kind, life) = (life.kind, weights.behind(life).unwrap_or(life));
        lines.entry(life.site.and_then(|site| rank.names.user_frame(site))).or_default().push((life, bytes, kind));
    }
    let sum = |line: &[(&Life, u64, Kind)]| total(line.iter().map(|(_, bytes, _)| *bytes));
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_cached_key(|line| (Reverse(sum(line)), line[0].0.id));
    let holder = |line: Vec<(&Life, u64, Kind)>| {
        let (largest, ..) = line.iter().rev().max_by_key(|(life, ..)| life.bytes)?;
        Some(Holder {
            place: largest.place(rank),
            bytes: sum(&line),
            tensors: line.len() as u64,
            kind: shares(line.iter().map(|&(_, bytes, kind)| (kind, bytes))).first()?.name,
            shape: largest.shape_text(),
        })
    };
    lines.into_iter().take(MOST_LINES).filter_map(holder).collect()
}
