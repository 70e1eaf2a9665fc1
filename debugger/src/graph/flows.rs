//! The edges of a sheet, each filed under the innermost group that has both its ends. A scene then reads only those of
//! its open groups.

use super::{Member, Sheet};
use rustc_hash::FxHashSet;

/// For each group, and last for the top.
///
/// Tensors that backward saved would tie it to forward everywhere, so only one edge enters each phase.
pub(super) fn flows(sheet: &Sheet) -> Vec<Vec<[u32; 2]>> {
    let top = sheet.groups.len();
    let mut homes = vec![None; sheet.rows.len()];
    for (index, group) in (0..).zip(&sheet.groups) {
        for &member in &group.members {
            if let Member::Op(row) = member {
                homes[row as usize] = Some(index);
            }
        }
    }
    let (mut flows, mut entered) = (vec![Vec::new(); top + 1], FxHashSet::default());
    for row in (0..sheet.rows.len() as u32).filter(|&row| !sheet.row(row).is_view) {
        for edge @ [from, _] in sheet.edges_to(row) {
            if sheet.section(from) == sheet.section(row) || entered.insert(edge.map(|end| sheet.section(end))) {
                let outwards = homes[row as usize].into_iter().flat_map(|home| sheet.outwards(home));
                let common = outwards.map(|group| group as usize).find(|&it| sheet.groups[it].rows.contains(&from));
                flows[common.unwrap_or(top)].push(edge);
            }
        }
    }
    flows
}
