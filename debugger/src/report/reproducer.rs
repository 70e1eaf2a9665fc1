//! Pieces as new events, with storages of their own, that a backend can run.

use super::array::{Array, packed};
use super::piece::Piece;
use crate::replay::{Backend, Outcome};
use crate::{Error, Node};
use gradtape_kernels::{Layout, Stats};
use gradtape_recorder::format::{Effect, Event, EventId, Facts, Op, Tensor};
use gradtape_recorder::read::Rank;
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct Reproducer {
    pub first_event: EventId,
    /// The last is the op that fails.
    pub events: Vec<Event>,
    /// What each storage that no op fills holds, and its first reader.
    pub values: Vec<(EventId, EventId, Vec<u8>)>,
}

/// What the last op of a reproducer came to: its outputs' statistics, or its error. `None` if an op could not run.
pub(super) type Ending = Option<Result<Vec<Option<Stats>>, String>>;

impl Reproducer {
    pub fn after(rank: &Rank) -> Reproducer {
        Reproducer { first_event: rank.end_event(), events: Vec::new(), values: Vec::new() }
    }

    pub fn end_event(&self) -> EventId {
        EventId(self.first_event.0.saturating_add(self.events.len() as u64))
    }

    pub fn ops(&self) -> impl DoubleEndedIterator<Item = &Op> {
        self.events.iter().filter_map(|event| if let Event::Op(op) = event { Some(op) } else { None })
    }

    fn new_tensor(&mut self, like: &Tensor, layout: Layout) -> Tensor {
        let tensor = Tensor { storage: self.end_event(), writer: None, layout, ..like.clone() };
        self.events.push(Event::Storage { bytes: tensor.layout.span().end, device: like.device });
        tensor
    }

    /// `given` has the inputs that earlier ops of the reproducer made. Returns the outputs.
    pub fn add(&mut self, piece: &Piece, given: &[Option<Tensor>]) -> Vec<Tensor> {
        let (mut op, mut stored) = (Op { forward: None, ..piece.op.clone() }, Vec::new());
        for (index, (input, values)) in op.inputs.iter_mut().zip(&piece.values).enumerate() {
            let stats = values.as_ref().map(|values| Stats { digest: 0, ..values.stats() });
            (input.stats, input.sample) = (stats, None);
            if let Some(Some(tensor)) = given.get(index) {
                input.tensor = Tensor { label: input.tensor.label, ..tensor.clone() };
                continue;
            }
            let filled = values.as_ref().filter(|values| values.is_filled() && !input.access.writes());
            let layout = filled.map_or_else(|| packed(&input.tensor.layout), |values| values.layout.clone());
            input.tensor = self.new_tensor(&input.tensor, layout);
            let bytes =
                filled.map(Array::first_bytes).or_else(|| Some(values.as_ref()?.bytes_for(&input.tensor.layout)));
            stored.extend(bytes.map(|bytes| (input.tensor.storage, bytes)));
        }
        for (index, output) in op.outputs.iter_mut().enumerate() {
            let layout = packed(&output.tensor.layout);
            output.bad.clear();
            output.stats = output.stats.and(Some(Stats::default()));
            output.tensor = match piece.input_behind(index) {
                Some(input) => op.inputs[input].tensor.clone(),
                None => self.new_tensor(&output.tensor, layout),
            };
            if output.effect == Effect::Written && piece.input_behind(index).is_none() {
                output.effect = Effect::New;
            }
        }
        let id = self.end_event();
        self.values.extend(stored.into_iter().map(|(storage, bytes)| (storage, id, bytes)));
        let outputs = op.outputs.iter().map(|output| Tensor { writer: Some(id), ..output.tensor.clone() }).collect();
        self.events.push(Event::Op(op));
        outputs
    }
}

/// A backend for trying reproducers on.
pub(super) struct Bench<'b> {
    pub rank: &'b Rank,
    pub backend: &'b mut dyn Backend,
    pub settings: &'b Facts,
    pub device: &'b str,
}

impl Bench<'_> {
    /// Gives the reproducer's ops the statistics that they have here.
    pub fn run(&mut self, reproducer: &mut Reproducer) -> Result<Ending, Error> {
        self.backend.begin(&self.rank.environment, self.settings, self.device)?;
        for (storage, _, bytes) in &reproducer.values {
            self.backend.write(self.rank, *storage, 0, bytes)?;
        }
        let mut ending = None;
        for (id, event) in (reproducer.first_event.0..).zip(&mut reproducer.events) {
            let Some(node) = Node::new(self.rank, EventId(id), Arc::new(event.clone())) else { continue };
            let (Event::Op(op), None | Some(Ok(_))) = (event, &ending) else { return Ok(None) };
            ending = Some(match self.backend.run(&node, &[])? {
                Outcome::Ran(all) => Ok(all.iter().map(|facts| Some(facts.as_ref()?.to_stats())).collect::<Vec<_>>()),
                Outcome::Raised(error) => Err(error),
                Outcome::Refused(_) => return Ok(None),
            });
            let all = ending.iter().flatten().flatten();
            op.outputs.iter_mut().zip(all).for_each(|(output, stats)| output.stats = *stats);
        }
        Ok(ending)
    }

    pub fn try_out(&mut self, piece: &Piece) -> Result<Ending, Error> {
        let mut reproducer = Reproducer::after(self.rank);
        reproducer.add(piece, &[]);
        self.run(&mut reproducer)
    }

    /// One output's values, if the op runs.
    pub fn result_of(&mut self, piece: &Piece, output: usize) -> Result<Option<Array>, Error> {
        let mut reproducer = Reproducer::after(self.rank);
        let outputs = reproducer.add(piece, &[]);
        let (Some(Ok(_)), Some(tensor)) = (self.run(&mut reproducer)?, outputs.get(output)) else { return Ok(None) };
        Ok(Array::new(tensor.layout.dtype, &tensor.layout.shape, self.backend.read(self.rank, tensor)?))
    }
}
