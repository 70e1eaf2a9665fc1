//! From a call of compiled code to the ops that it was run again as.

use crate::Node;
use gradtape_ops::{Special, Traits, aten};
use gradtape_recorder::format::{Graph, NameId, RunAgain, Tensor};

impl<'r> Node<'r> {
    /// Whether it is a call of compiled code.
    pub(crate) fn is_region(&self) -> bool {
        self.def().graph.is_some()
    }

    /// The row of the op that the program called, which a compiler may have taken apart into this one and others.
    pub(crate) fn called_traits(&self) -> &'static Traits {
        let called = self.site_facts().called.and_then(|called| self.rank.names.op(called));
        called.map_or_else(|| self.traits(), |def| aten::traits(def.meaning()))
    }

    pub(crate) fn graph(&self) -> Option<&'r Graph> {
        self.rank.names.graph(self.def().graph?)
    }

    pub(crate) fn run_again(&self) -> Option<&'r RunAgain> {
        self.rank.regions.run_of(self.id).filter(|_| self.is_region())
    }

    /// The ops that it was run again as. Other threads' may lie among them.
    pub(crate) fn ops_inside(&self) -> impl DoubleEndedIterator<Item = Node<'r>> + use<'r> {
        let events = self.run_again().map(|run| run.first_event..run.end_event).unwrap_or_default();
        Node::all_in(self.rank, events).filter(|node| node.site_facts().again && !node.is_region())
    }

    /// Whether it only puts the outputs of compiled code in the place of the state.
    pub(crate) fn takes_results_of_region(&self) -> bool {
        let is_of_region = |tensor| self.writers_of(tensor).next().is_some_and(|(writer, _)| writer.is_region());
        let mut read = self.inputs.iter().filter(|input| input.access.reads());
        self.traits().is(Special::Assign) && self.def().lowered.is_some() && read.all(|it| is_of_region(&it.tensor))
    }

    /// What those ops gave in place of one of its outputs.
    pub(crate) fn result_again(&self, output: usize) -> Option<&'r Tensor> {
        let (own, result) =
            (&self.outputs.get(output)?.tensor.layout, self.run_again()?.results.get(output)?.as_ref()?);
        ((own.dtype, &own.shape) == (result.layout.dtype, &result.layout.shape)).then_some(result)
    }

    /// Where an output was made. In compiled code, that is the node of the graph that gives it.
    pub(crate) fn site_of_output(&self, output: usize) -> NameId {
        let node = self.graph().and_then(|graph| graph.nodes.get((*graph.results.get(output)?)? as usize));
        node.map_or(self.site, |node| node.site)
    }
}
