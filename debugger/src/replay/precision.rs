//! Would more precision help? The step runs twice on the engine, op by op: as recorded, and with its floats widened.

use super::tolerance::epsilon_of;
use super::{Backend, EngineBackend, Growth, Noise, Outcome, Precision, Ready, Replay, Request, replay};
use crate::describe::StatsFacts;
use crate::{Error, Framework, Node, Place, Run, unanswerable};
use gradtape_engine::raw;
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{Effect, EventId, Facts, NameId, Output, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::inputs_of;
use rustc_hash::{FxHashMap, FxHashSet};

const MOST_LISTED: usize = 5;

impl Growth {
    /// The earlier of two overflows is the one to look at.
    fn order(&self, other: &Growth) -> std::cmp::Ordering {
        other.gain.total_cmp(&self.gain).then(self.op.cmp(&other.op))
    }
}

/// Runs each op on both backends, and answers as the wide one.
struct Pair {
    narrow: EngineBackend,
    wide: EngineBackend,
    /// The error of each storage. It is infinite once only the narrow one has non-finite values.
    errors: FxHashMap<EventId, f64>,
    worst: FxHashMap<NameId, Growth>,
    wide_nans: FxHashSet<EventId>,
    /// The first op to make a NaN from none in the wide replay.
    nan_maker: Option<Place>,
    has_widened: bool,
}

impl Pair {
    fn measure(&mut self, node: &Node, output: &Output, narrow: Stats, wide: Stats) -> gradtape_engine::Result<()> {
        let (tensor, sources) = (&output.tensor, || inputs_of(node, output).map(|(_, input)| input.tensor.storage));
        let before = sources().filter_map(|storage| self.errors.get(&storage).copied()).fold(0.0, f64::max);
        if wide.nan > 0 && !output.deliberate && !sources().any(|storage| self.wide_nans.contains(&storage)) {
            self.nan_maker.get_or_insert_with(|| node.place());
        }
        if wide.nan > 0 {
            self.wide_nans.insert(tensor.storage);
        }
        let is_widened = self.wide.storages.held_as(tensor.layout.dtype) != tensor.layout.dtype;
        self.has_widened |= is_widened;
        let (overflows, peak) = (narrow.non_finite() > wide.non_finite(), narrow.peak().max(wide.peak()));
        let mut after = 0.0;
        if tensor.layout.dtype.is_float() && peak > 0.0 && (is_widened || narrow.digest != wide.digest) {
            let [rough, exact] = [&mut self.narrow, &mut self.wide].map(|side| side.storages.view(node.rank, tensor));
            after = raw::relative_error(&rough?, &exact?, peak)?;
        }
        let error = self.errors.entry(tensor.storage).or_default();
        let rest = if output.effect == Effect::Written && tensor.layout.offset > 0 { *error } else { 0.0 };
        *error = if overflows { f64::INFINITY } else { after.max(rest) };
        if overflows && before.is_finite() || after > before {
            let (dtype, peak) = (tensor.layout.dtype.name(), wide.peak());
            let gain = if overflows { f64::INFINITY } else { after * after / before.max(epsilon_of(tensor)) };
            let growth = Growth { place: node.place(), dtype, before, after, overflows, peak, op: node.id, gain };
            if self.worst.get(&node.site).is_none_or(|worst| growth.order(worst).is_lt()) {
                self.worst.insert(node.site, growth);
            }
        }
        Ok(())
    }
}

impl Backend for Pair {
    fn framework(&self) -> Framework {
        Framework::Engine
    }

    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error> {
        self.errors.clear();
        self.narrow.begin(environment, settings, device)?;
        let mut ready = self.wide.begin(environment, settings, device)?;
        ready
            .differences
            .push("The weights and the batch keep the values that they had in the narrower dtype.".to_owned());
        Ok(ready)
    }

    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.narrow.write(rank, storage, offset, bytes)?;
        self.wide.write(rank, storage, offset, bytes)
    }

    fn run(&mut self, node: &Node, randomness: &[u8]) -> Result<Outcome, Error> {
        let narrow = self.narrow.run(node, randomness)?;
        // The engine draws other numbers for another dtype, so the wide side takes over the narrow one's.
        let only_draws = !randomness.is_empty() && !node.inputs.iter().any(|input| input.access.reads());
        if only_draws && matches!(narrow, Outcome::Ran(_)) {
            for output in &node.outputs {
                let [drawn, place] =
                    [&mut self.narrow, &mut self.wide].map(|side| side.storages.view(node.rank, &output.tensor));
                drawn.and_then(|drawn| raw::copy(&drawn, &place?)).map_err(cannot_compare)?;
            }
            return Ok(narrow);
        }
        let wide = self.wide.run(node, randomness)?;
        if let (Outcome::Ran(narrow), Outcome::Ran(wide)) = (&narrow, &wide) {
            let stats = |facts: &Option<StatsFacts>| facts.as_ref().map(StatsFacts::to_stats);
            for (output, (narrow, wide)) in node.outputs.iter().zip(narrow.iter().zip(wide)) {
                if let Some((narrow, wide)) = stats(narrow).zip(stats(wide)) {
                    self.measure(node, output, narrow, wide).map_err(cannot_compare)?;
                }
            }
        }
        Ok(wide)
    }

    fn probe(&mut self, node: &Node, noise: &[Noise], trial: u64) -> Option<Vec<Option<Stats>>> {
        self.wide.probe(node, noise, trial)
    }

    fn free(&mut self, storage: EventId) {
        self.narrow.free(storage);
        self.wide.free(storage);
        self.errors.remove(&storage);
        self.wide_nans.remove(&storage);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.narrow.read(rank, tensor)
    }
}

fn cannot_compare(error: gradtape_engine::Error) -> Error {
    Error::Unanswerable(format!("cannot compare the two precisions: {}", raw::message(&error)))
}

/// As [`replay`] on the engine, with every float narrower than `dtype` widened to it.
pub fn replay_wider(
    run: &Run,
    request: &Request,
    device: Option<String>,
    dtype: DType,
    progress: impl FnMut(u64, u64),
) -> Result<Replay, Error> {
    let narrow = EngineBackend::new(device)?;
    let (errors, worst, wide_nans) = Default::default();
    let mut pair =
        Pair { wide: narrow.widened(dtype), narrow, errors, worst, wide_nans, nan_maker: None, has_widened: false };
    let mut replay = replay(run, request, &mut pair, progress)?;
    if replay.memory.is_some() {
        return unanswerable("this step ran out of memory, which more precision would not help");
    }
    if !pair.has_widened {
        let way_out = if dtype == DType::F64 { "" } else { ": try --dtype f64" };
        return unanswerable(format!("step {} computes nothing narrower than {dtype}{way_out}", replay.step));
    }
    let fails_again = replay.reproduced.filter(|_| replay.failure_ran);
    let moved_to = pair.nan_maker.filter(|_| fails_again == Some(false));
    let mut growth: Vec<Growth> = pair.worst.into_values().collect();
    growth.sort_by(Growth::order);
    let mut listed = FxHashSet::default();
    growth
        .retain(|Growth { place, .. }| listed.insert((place.op.clone(), place.phase, place.file.clone(), place.line)));
    growth.truncate(MOST_LISTED);
    // The failure may have moved to an op that did not run.
    let helps = fails_again.map(|fails| !fails && moved_to.is_none()).filter(|&helps| !helps || replay.is_whole());
    replay.precision = Some(Precision { dtype: dtype.name(), helps, moved_to, growth });
    Ok(replay)
}
