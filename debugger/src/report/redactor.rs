//! Showing a run without saying more of it than a report's text does.

use super::privacy::{Scrubber, shown_frames, without_tensors};
use super::rounding::{round_numbers, widened};
use crate::describe::{StatsFacts, TensorFacts};
use crate::diagnose::{Diagnosis, Question, Verdict, diagnose};
use crate::{Error, Node, Place, Run, words};
use gradtape_kernels::DType;
use gradtape_recorder::format::{Event, Facts, Frame, NameId};
use gradtape_recorder::read::Rank;
use gradtape_recorder::secrets::Context;
use std::sync::Arc;

/// A diagnosis whose words have the run's numbers to 2 digits, and no sample's place in the data set.
pub fn rounded_diagnosis(run: &Run, question: &Question) -> Result<Diagnosis, Error> {
    let mut diagnosis = words::rounded(|| diagnose(run, question))?;
    let of_spikes = diagnosis.spikes.iter_mut().flat_map(|spike| &mut spike.rows);
    of_spikes.chain(diagnosis.failure.iter_mut().flat_map(|it| &mut it.rows)).for_each(|rows| rows.sample = None);
    let coverage = &mut diagnosis.coverage;
    coverage.first_loss.iter_mut().chain(&mut coverage.last_loss).for_each(|loss| *loss = words::nearest(*loss));
    Ok(diagnosis)
}

pub struct Redactor<'r> {
    rank: &'r Rank,
    scrubber: Scrubber,
}

/// One of an op's tensors.
pub struct Redacted {
    pub facts: TensorFacts,
    pub elements: u64,
}

impl<'r> Redactor<'r> {
    pub fn new(run: &Run, rank: &'r Rank) -> Redactor<'r> {
        Redactor { rank, scrubber: Scrubber::new(run, rank) }
    }

    /// What the program, a library or the system said.
    pub fn message(&self, text: &str) -> String {
        self.scrubber.scrubbed(&without_tensors(text), Context::Prose)
    }

    pub fn code(&self, text: &str) -> String {
        self.scrubber.scrubbed(text, Context::Code)
    }

    /// A diagnosis's own words. Only an error's quote a message. In others, `model.body.net` is a module and no machine.
    pub fn words(&self, text: &str, verdict: Verdict) -> String {
        if matches!(verdict, Verdict::Error | Verdict::Oom) { self.message(text) } else { self.code(text) }
    }

    pub fn place(&self, place: &Place) -> Place {
        let Some(file) = place.file.clone() else { return place.clone() };
        let source = place.source.clone().unwrap_or_default();
        let mut frame = Frame { file, source, line: 0, function: String::new(), library: false };
        self.scrubber.scrub_frame(&mut frame);
        Place { file: Some(frame.file), source: Some(frame.source), ..place.clone() }
    }

    /// Innermost first, each with whether its source may be shown.
    pub fn stack(&self, site: NameId) -> impl Iterator<Item = (&'r Frame, bool)> + use<'r> {
        let frames = Vec::from_iter(self.rank.names.site_frames(site));
        let shown = shown_frames(&frames);
        frames.into_iter().map(move |frame| (frame, shown.contains(&Some(frame))))
    }

    /// One of [`Redactor::stack`].
    pub fn frame(&self, (frame, has_source): (&Frame, bool)) -> Frame {
        let mut frame =
            Frame { source: if has_source { frame.source.clone() } else { String::new() }, ..frame.clone() };
        self.scrubber.scrub_frame(&mut frame);
        frame
    }

    pub fn environment(&self) -> Facts {
        let mut facts = self.rank.environment.clone();
        self.scrubber.scrub_environment(&mut facts);
        facts
    }

    /// Those that are no tensors, by name.
    pub fn arguments(&self, node: &Node) -> Vec<(String, String)> {
        let mut op = (**node).clone();
        round_numbers(&mut op, &self.rank.names);
        let rounded = Node::new(node.rank, node.id, Arc::new(Event::Op(op)));
        let mut arguments = rounded.map(|it| it.plain_arguments()).unwrap_or_default();
        arguments.iter_mut().filter(|(_, text)| text.contains('"')).for_each(|(_, text)| *text = self.message(text));
        arguments
    }

    pub fn input(&self, node: &Node, index: usize) -> Redacted {
        let layout = &node.inputs[index].tensor.layout;
        Redacted::new(node.input_facts(index), layout.dtype, layout.numel())
    }

    pub fn output(&self, node: &Node, index: usize) -> Redacted {
        let layout = &node.outputs[index].tensor.layout;
        Redacted::new(node.output_facts(index), layout.dtype, layout.numel())
    }
}

impl Redacted {
    fn new(facts: TensorFacts, dtype: DType, elements: u64) -> Redacted {
        let stats = facts.stats.as_ref().map(|stats| StatsFacts::new(&widened(stats.to_stats(), dtype), false));
        Redacted { facts: TensorFacts { stats, ..facts }, elements }
    }
}
