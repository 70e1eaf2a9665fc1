//! Finding one collective on each rank that took part in it.

use crate::{Node, Run};
use gradtape_ops::Collective;
use gradtape_recorder::format::{EventId, Group, Output};
use gradtape_recorder::read::Rank;

/// How far from where it is expected a collective is looked for.
const MOST_EVENTS_ASTRAY: u64 = 1 << 20;

impl<'r> Node<'r> {
    /// Whether it is a collective itself, and not only one's result.
    pub(crate) fn is_collective(&self) -> bool {
        self.collective.is_some() && !self.def().is_observation()
    }

    /// The group of a collective or of its result, and the collective's number there.
    pub(crate) fn group(&self) -> Option<(&'r Group, u64)> {
        let collective = self.collective?;
        Some((self.rank.names.group(collective.group)?, collective.number))
    }

    /// Whether a rank should take part in this collective. Folders that were copied together may be of two launches.
    pub(crate) fn involves(&self, rank: &Rank) -> bool {
        let is_member = self.group().is_some_and(|(group, _)| group.ranks.contains(&rank.number));
        is_member && rank.is_launched_with(self.rank)
    }

    /// The collective that this is, or is a result of, as a rank began it. That may be this op's own rank.
    pub(crate) fn collective_on<'o>(&self, rank: &'o Rank) -> Option<Node<'o>> {
        let (group, wanted) = self.group()?;
        let number = |node: &Node| node.group().filter(|(own, _)| node.is_collective() && *own == group).map(|it| it.1);
        let at = self.expected_on(rank).0;
        let later = Node::all_in(rank, EventId(at)..EventId(at.saturating_add(MOST_EVENTS_ASTRAY)));
        let earlier = Node::all_in(rank, EventId(at.saturating_sub(MOST_EVENTS_ASTRAY))..EventId(at));
        // Numbers rise along the trace, so the nearest one that is not higher tells which way to go.
        let nearest = earlier.rev().find(|node| number(node).is_some_and(|number| number <= wanted));
        let found = nearest.filter(|node| number(node) == Some(wanted));
        let found = found.or_else(|| { later }.find(|node| number(node) >= Some(wanted)))?;
        // Asking for it by its id tells a report that it is needed.
        Node::get(rank, found.id).filter(|node| number(node) == Some(wanted))
    }

    /// For a result of an all-gather, that collective on each rank whose part it has, in order, if the trace has it.
    pub(crate) fn gathered_from(&self) -> Option<impl Iterator<Item = Option<Node<'r>>>> {
        let own = self.collective_on(self.rank).filter(|own| own.traits().collective == Some(Collective::AllGather))?;
        let (ranks, result) = (&self.group()?.0.ranks, &self.outputs.first()?.tensor);
        let is_result = |it: &Output| (it.tensor.storage, &it.tensor.layout) == (result.storage, &result.layout);
        let senders = match own.outputs.len() {
            1 => ranks,
            _ => std::slice::from_ref(ranks.get(own.outputs.iter().position(is_result)?)?),
        };
        let on = move |&number: &u32| match number == own.rank.number {
            true => Some(own.clone()),
            false => own.collective_on(own.rank.peer(number)?),
        };
        Some(senders.iter().map(on))
    }

    /// Ranks mostly run the same program, so it is about as far into the same pass.
    fn expected_on(&self, rank: &Rank) -> EventId {
        let place = self.rank.steps.pass_of(self.id).and_then(|own| {
            let passes = rank.steps.passes_in(own.step);
            let pass = &passes.get(own.number as usize).or(passes.last())?.pass;
            let offset = self.id.0.saturating_sub(own.pass.first_event.0);
            Some(EventId(pass.first_event.0.saturating_add(offset)).min(pass.end_event))
        });
        if rank.number == self.rank.number { self.id } else { place.unwrap_or(rank.end_event()) }
    }

    /// For a collective or one of its results, the collective on each rank of its group that the trace has it for.
    ///
    /// This op's own rank is among them. Their inputs are what each rank put in. Any other op has none.
    pub fn participants(&self, run: &'r Run) -> impl Iterator<Item = Node<'r>> {
        let ranks = run.ranks.iter().filter(|rank| rank.number == self.rank.number || self.involves(rank));
        ranks.filter_map(|rank| self.collective_on(rank))
    }
}
