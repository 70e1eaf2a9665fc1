//! Joins neighbouring steps of `f32` arithmetic into chains.

use smallvec::{SmallVec, smallvec};

use super::arithmetic::Arithmetic;
use super::chain::{Id, Link, Source, runner};
use super::machine::{Action, Extent, Plan, Step};
use crate::Simd;

/// The plan has its registers, and those of its scalars are not shared.
pub fn fuse(level: Simd, plan: &mut Plan) {
    let steps = std::mem::take(&mut plan.body);
    let mut reads: SmallVec<[usize; 64]> = smallvec![0; plan.values.len()];
    for step in &steps {
        step.operands[..step.arithmetic.map_or(3, Arithmetic::operands)].iter().for_each(|&id| reads[id] += 1);
    }
    // Streams and results are read later on.
    (0..plan.pitches.len()).chain(plan.results.iter().copied()).for_each(|id| reads[id] += 2);

    let joins = |step: &Step| step.arithmetic.is_some() && step.extent == Extent::Tile;
    for stretch in steps.chunk_by(|a, b| joins(a) && joins(b)) {
        if let [step] = stretch {
            plan.body.push(*step);
            continue;
        }
        let mut links = chain(plan, stretch, &reads);
        if 2 * stretch.len() > steps.len() {
            take_over_fetching(plan, &mut links);
        }
        plan.body.push(Step { action: Action::Chain(runner(level), plan.chains.len()), ..stretch[0] });
        plan.chains.push(links);
    }
}

fn chain(plan: &Plan, stretch: &[Step], reads: &[usize]) -> Vec<Link> {
    let (mut links, mut running) = (Vec::with_capacity(3 * stretch.len()), None::<Id>);
    for (step, arithmetic) in stretch.iter().filter_map(|step| Some((step, step.arithmetic?))) {
        let sources = step.operands.map(|id| Source { id, is_scalar: plan.values[id].extent != Extent::Tile });
        let position = step.operands[..arithmetic.operands()].iter().position(|&id| Some(id) == running);
        match position {
            None => links.push(Link::Load(sources[0])),
            // Nothing else reads it, so it need not be stored.
            Some(position) if reads[step.operands[position]] == 1 => drop(links.pop()),
            Some(_) => {}
        }
        links.extend(arithmetic.link(position.unwrap_or(0), sources));
        links.push(Link::Store(step.output));
        running = Some(step.output);
    }
    links
}

/// A chain that is most of the work spreads the fetching over its links.
fn take_over_fetching(plan: &mut Plan, links: &mut Vec<Link>) {
    let (count, length) = (plan.fetched.len(), links.len());
    for number in (0..count).rev() {
        if plan.values[plan.fetched[number]].size_bytes == size_of::<f32>() {
            links.insert(number * length / count, Link::Fetch(plan.fetched.remove(number)));
        }
    }
}
