//! Where two runs part.
//!
//! Their ops are aligned step by step. The first pair whose results differ is where the difference shows, and the data
//! flow behind that pair leads to where it began, through any ops that only one of the runs has.

mod agreement;
mod align;
mod cause;
mod feed;
mod training;

pub use agreement::Tolerance;
pub use cause::{Kind, Parting, Side};

use crate::words::{counted, ranges};
use crate::{Error, Node, Run, unanswerable};
use agreement::Judge;
use align::{Aligned, Aligner, is_copy};
use feed::Feed;
use gradtape_recorder::format::{EventId, Stream};
use gradtape_recorder::read::Rank;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Likeness {
    Identical,
    /// Other bits or other ops, and every result within the tolerance.
    Close,
    Different,
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub identical: bool,
    pub result: Likeness,
    #[serde(flatten)]
    pub parting: Option<Parting>,
    /// Pairs of ops whose results agreed, up to where the runs part.
    pub agreed: u64,
    /// Ops up to there that only the first run has, and only the second.
    pub unpaired: [u64; 2],
    pub environment: Vec<Fact>,
    pub notes: Vec<String>,
}

/// Something that differs in the two environments.
#[derive(Debug, Serialize)]
pub struct Fact {
    pub name: String,
    pub a: Option<String>,
    pub b: Option<String>,
}

fn environments(a: &Rank, b: &Rank) -> Vec<Fact> {
    let facts = |rank: &Rank| {
        let own = [("gradtape", &rank.start.gradtape), ("source", &rank.start.source)];
        let mut facts = rank.environment.clone();
        facts.extend(own.map(|(name, value)| (name.to_owned(), value.clone())));
        facts
    };
    let (a, b) = (facts(a), facts(b));
    let names: BTreeSet<_> = a.keys().chain(b.keys()).filter(|&name| a.get(name) != b.get(name)).collect();
    names
        .into_iter()
        .map(|name| Fact { name: name.clone(), a: a.get(name).cloned(), b: b.get(name).cloned() })
        .collect()
}

/// The steps of either run that can be compared, and those that cannot, since one has lost some of their ops.
fn steps_of(ranks: [&Rank; 2]) -> (BTreeSet<u64>, Vec<u64>) {
    let (mut steps, mut lost) = (BTreeSet::new(), BTreeSet::new());
    for rank in ranks {
        let gaps: Vec<_> = rank.gaps().into_iter().filter(|gap| gap.stream == Stream::Events).collect();
        for numbered in rank.steps.passes() {
            steps.insert(numbered.step);
            let (first, end) = (numbered.pass.first_event.0, numbered.pass.end_event.0);
            let next_gap = gaps.get(gaps.partition_point(|gap| gap.ids.end <= first));
            lost.extend(next_gap.is_some_and(|gap| gap.ids.start < end).then_some(numbered.step));
        }
    }
    (&steps - &lost, lost.into_iter().collect())
}

/// One rank's comparison so far.
struct Comparison<'r> {
    judge: Judge,
    agreed: u64,
    unpaired: [u64; 2],
    /// The first difference that changed no result by more than the tolerance.
    slight: Option<Parting>,
    /// The first op with no partner, after the number of its run.
    stray: Option<(usize, Node<'r>)>,
}

impl<'r> Comparison<'r> {
    fn stray(&self) -> Option<Parting> {
        self.stray.as_ref().map(|(side, node)| cause::lone(Kind::Op, *side, node))
    }

    fn pair(&mut self, pair: [Node<'r>; 2], fed: &[usize]) -> Option<Parting> {
        self.judge.notice_dtypes(&pair);
        if let Some(cause) = cause::of_pair(&self.judge, &pair, fed) {
            // Copies look alike, so these two may be no pair. If they are, an op that reads them will differ too.
            if !is_copy(&pair[0]) || cause.kind == Kind::Output {
                return Some(cause);
            }
            self.slight.get_or_insert(cause);
            return None;
        }
        if self.slight.is_none() {
            self.slight = cause::of_pair(&Judge::EXACT, &pair, fed)
                .or_else(|| self.stray())
                .or_else(|| cause::argument(&Judge::EXACT, &pair, None));
        }
        self.agreed += 1;
        None
    }

    fn step(&mut self, ranks: [&'r Rank; 2], step: u64, feeds: &mut [Feed; 2]) -> Option<Parting> {
        let (agreed, unpaired) = (self.agreed, self.unpaired);
        let mut first_unpaired: [Option<Node>; 2] = [None, None];
        for aligned in Aligner::new(ranks, step, feeds) {
            match aligned {
                Aligned::Pair(pair, fed) => match self.pair(pair, &fed) {
                    None => {}
                    parting => return parting,
                },
                Aligned::Only(side, node) => {
                    self.judge.notice_dtypes(std::slice::from_ref(&node));
                    self.unpaired[side] += 1;
                    self.stray.get_or_insert_with(|| (side, node.clone()));
                    first_unpaired[side].get_or_insert(node);
                }
            }
        }
        // Ops after the last update of both are no further step.
        let has_ended = |side: usize| {
            let [own, other] = [side, 1 - side].map(|side| ranks[side].steps.completed());
            (own..other).contains(&step) && self.unpaired[side] == unpaired[side]
        };
        match first_unpaired {
            [Some(a), Some(b)] if self.agreed == agreed => Some(cause::behind(&self.judge, [a, b], 0)),
            [Some(a), None] if self.agreed == agreed && has_ended(1) => Some(cause::lone(Kind::End, 0, &a)),
            [None, Some(b)] if self.agreed == agreed && has_ended(0) => Some(cause::lone(Kind::End, 1, &b)),
            _ => None,
        }
    }
}

fn diff_ranks(ranks: [&Rank; 2], tolerance: Option<Tolerance>, progress: &mut impl FnMut(u64, u64)) -> Diff {
    let judge = Judge::new(tolerance);
    let mut comparison = Comparison { judge, agreed: 0, unpaired: [0; 2], slight: None, stray: None };
    let ((steps, lost), mut feeds) = (steps_of(ranks), ranks.map(Feed::of));
    let parting = steps.iter().enumerate().find_map(|(done, &step)| {
        progress(done as u64, steps.len() as u64);
        comparison.step(ranks, step, &mut feeds)
    });
    let slight = comparison.slight.take().or_else(|| comparison.stray());
    let Comparison { agreed, unpaired, .. } = comparison;
    let mut notes = Vec::new();
    let result = match (&parting, &slight) {
        (None, None) => Likeness::Identical,
        (None, Some(_)) if tolerance.is_some() => Likeness::Close,
        _ => Likeness::Different,
    };
    if parting.is_none() && result == Likeness::Different {
        notes.push("This changed no result of the ops that both runs computed.".to_owned());
    }
    notes.extend((!lost.is_empty()).then(|| format!("Steps not compared, since ops are missing: {}.", ranges(&lost))));
    let mut parting = parting.or(slight);
    parting.iter_mut().for_each(|parting| training::explain(ranks, parting));
    Diff {
        identical: result == Likeness::Identical,
        result,
        parting,
        agreed,
        unpaired,
        environment: environments(ranks[0], ranks[1]),
        notes,
    }
}

/// The ops of one step that belong together, in order.
pub fn partners(ranks: [&Rank; 2], step: u64) -> Vec<[EventId; 2]> {
    let mut feeds = ranks.map(Feed::of);
    let pairs = Aligner::new(ranks, step, &mut feeds).filter_map(|aligned| match aligned {
        Aligned::Pair(pair, _) => Some(pair.map(|node| node.id)),
        Aligned::Only(..) => None,
    });
    pairs.collect()
}

/// Compares each rank with its namesake, and gives the earliest parting. `progress` gets the steps done and their total.
pub fn diff(a: &Run, b: &Run, tolerance: Option<Tolerance>, mut progress: impl FnMut(u64, u64)) -> Result<Diff, Error> {
    if let Some(empty) = [a, b].into_iter().find(|run| run.op_count() == 0) {
        return unanswerable(empty.why_empty());
    }
    let is_rounded = |run: &&Run| run.ranks.iter().flat_map(|rank| &rank.report).any(|report| report.digits.is_some());
    if let Some(report) = [a, b].into_iter().find(is_rounded) {
        let path = report.trace.path.display();
        return unanswerable(format!(
            "{path} is a report with rounded statistics; only one made with --values can be compared"
        ));
    }
    let pairs: Vec<_> = a.ranks.iter().filter_map(|rank| Some([rank, b.rank(Some(rank.number)).ok()?])).collect();
    let mut diffs: Vec<_> = pairs.iter().map(|&ranks| diff_ranks(ranks, tolerance, &mut progress)).collect();
    diffs.retain(|diff| diff.agreed > 0 || diff.parting.is_some());
    let agreed = diffs.iter().map(|diff| diff.agreed).sum();
    let unpaired = [0, 1].map(|side| diffs.iter().map(|diff| diff.unpaired[side]).sum());
    let earliest = |diff: &Diff| {
        (diff.result != Likeness::Different, diff.identical, diff.parting.as_ref().map(|at| at.place.step))
    };
    let Some(mut diff) = diffs.into_iter().min_by_key(earliest) else {
        return unanswerable("the two traces have the ops of no step and rank in common");
    };
    if diff.result != Likeness::Different {
        (diff.agreed, diff.unpaired) = (agreed, unpaired);
    }
    if pairs.len() < a.ranks.len().max(b.ranks.len()) {
        let (a, b) = (counted(a.ranks.len() as u64, "rank"), b.ranks.len());
        diff.notes.push(format!("A has {a} and B has {b}. Only those that both have were compared."));
    }
    Ok(diff)
}
