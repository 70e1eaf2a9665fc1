//! Each module's and each parameter's history, from the summary.

use crate::{Error, Node, unanswerable};
use gradtape_recorder::format::{EventId, Module, NameId, Pass, Phase, Role, Summary};
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

/// So many of a layer's latest values must agree for it to be odd.
const LATEST: usize = 4;
/// Growth or decay by this factor is odd, and so is a gradient that is so much smaller or larger than the others.
const ODD_FACTOR: f32 = 1000.0;
/// One value near 0 must not squeeze all the others into one shade.
const WIDEST_RANGE: f32 = 1e8;
const LARGE_UPDATE: f32 = 0.1;
/// Bounds the table that a forged trace can ask for.
const MOST_CELLS: usize = 1 << 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    OutputRms,
    ZeroShare,
    WeightRms,
    GradientNorm,
    UpdateRatio,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Oddity {
    NotFinite,
    AllZero,
    Growing,
    NoGradient,
    TinyGradient,
    Unchanged,
    LargeUpdates,
}

/// A value for each of the history's steps. NaN is unknown, and Inf stands for a tensor that was not finite.
pub type Series = Vec<f32>;

#[derive(Debug)]
pub struct Layer {
    pub name: String,
    pub is_parameter: bool,
    pub odd: Option<Oddity>,
    series: [Series; 3],
}

#[derive(Debug, Default, Serialize)]
pub struct Layers {
    pub rank: u32,
    /// Those that the history has, in order.
    pub steps: Vec<u64>,
    pub loss: Series,
    pub learning_rate: Series,
    pub modules: Vec<Layer>,
    pub parameters: Vec<Layer>,
}

/// Maps values to shares from 0 to 1, for drawing. It is logarithmic where they span orders of magnitude.
pub struct Shades {
    pub ends: [f32; 2],
    pub is_log: bool,
}

impl Shades {
    pub fn over(values: impl Iterator<Item = f32> + Clone) -> Shades {
        let finite = values.filter(|value| value.is_finite());
        let (low, high) = finite.clone().minmax().into_option().unwrap_or((0.0, 0.0));
        let least = finite.filter(|&value| value > 0.0).fold(high, f32::min).max(high / WIDEST_RANGE);
        let is_log = low >= 0.0 && high > least * 100.0;
        Shades { ends: [if is_log { least } else { low }, high], is_log }
    }

    pub fn share(&self, value: f32) -> f32 {
        let [low, high, value] =
            [self.ends[0], self.ends[1], value].map(|it| if self.is_log { f64::from(it).ln() } else { it.into() });
        // A change of less than a tenth is drawn small, since it is.
        let span = (high - low).max(if self.is_log { 0.0 } else { high.abs() / 10.0 });
        if span > 0.0 { ((value - low) / span).clamp(0.0, 1.0) as f32 } else { 0.0 }
    }
}

impl Measure {
    pub const OF_MODULES: [Measure; 2] = [Measure::OutputRms, Measure::ZeroShare];
    pub const OF_PARAMETERS: [Measure; 3] = [Measure::WeightRms, Measure::GradientNorm, Measure::UpdateRatio];

    /// As JSON has it, and as a heading does.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Measure::OutputRms => ["output_rms", "Output RMS"],
            Measure::ZeroShare => ["zero_share", "Share of zeros"],
            Measure::WeightRms => ["weight_rms", "Weight RMS"],
            Measure::GradientNorm => ["gradient_norm", "Gradient norm"],
            Measure::UpdateRatio => ["update_ratio", "Update / weight"],
        }
    }
}

impl Oddity {
    pub fn words(self) -> &'static str {
        match self {
            Oddity::NotFinite => "not finite",
            Oddity::AllZero => "all zero",
            Oddity::Growing => "growing",
            Oddity::NoGradient => "no gradient",
            Oddity::TinyGradient => "tiny gradient",
            Oddity::Unchanged => "unchanged",
            Oddity::LargeUpdates => "large updates",
        }
    }
}

impl Serialize for Layer {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut layer = serializer.serialize_map(None)?;
        layer.serialize_entry("name", &self.name)?;
        layer.serialize_entry("odd", &self.odd)?;
        self.measures().try_for_each(|(measure, series)| layer.serialize_entry(measure.names()[0], series))?;
        layer.end()
    }
}

pub fn known(series: &[f32]) -> impl DoubleEndedIterator<Item = f32> + Clone {
    series.iter().copied().filter(|value| !value.is_nan())
}

fn lately(series: &[f32], holds: impl Fn(f32) -> bool) -> bool {
    known(series).rev().take(LATEST).filter(|&value| holds(value)).count() == LATEST
}

impl Layer {
    pub fn measures(&self) -> impl Iterator<Item = (Measure, &Series)> {
        let own: &[Measure] = if self.is_parameter { &Measure::OF_PARAMETERS } else { &Measure::OF_MODULES };
        own.iter().copied().zip(&self.series)
    }

    pub fn series(&self, wanted: Measure) -> Option<&Series> {
        self.measures().find(|(measure, _)| *measure == wanted).map(|(_, series)| series)
    }

    /// `usual` is the median of the parameters' latest gradient norms.
    fn oddity(&self, usual: f32) -> Option<Oddity> {
        let [size, second, update] = &self.series;
        // Compiled code may train a parameter and never show its gradient.
        let (gradient, is_trained) = (second, known(second).next().is_some() || known(update).next_back() != Some(0.0));
        let first = known(size).next().unwrap_or(0.0).max(if self.is_parameter { 0.01 } else { 0.1 });
        let odd = [
            (Oddity::NotFinite, [size, second].iter().any(|series| known(series).next_back() == Some(f32::INFINITY))),
            (Oddity::AllZero, !self.is_parameter && lately(second, |share| share == 1.0)),
            (Oddity::Growing, lately(size, |size| size > first * ODD_FACTOR)),
            (Oddity::NoGradient, self.is_parameter && (!is_trained || lately(gradient, |norm| norm == 0.0))),
            (Oddity::Unchanged, self.is_parameter && lately(update, |ratio| ratio == 0.0)),
            (
                Oddity::TinyGradient,
                self.is_parameter && lately(gradient, |norm| norm * ODD_FACTOR * ODD_FACTOR < usual),
            ),
            (Oddity::LargeUpdates, self.is_parameter && lately(update, |ratio| ratio > LARGE_UPDATE)),
        ];
        odd.into_iter().find(|(_, holds)| *holds).map(|(oddity, _)| oddity)
    }

    /// The op of a step that gave this measure: a module's last, or the one that takes a parameter's gradient or writes it.
    pub fn op_in(&self, rank: &Rank, step: u64, measure: Measure) -> Option<EventId> {
        let name = self.name.split(" #").next().unwrap_or_default();
        let is_inside =
            |path: &str| path.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let is_it = |node: &Node| match measure {
            Measure::OutputRms | Measure::ZeroShare => {
                let is_own =
                    |it: &Module| is_inside(&it.path) || name == "model" || (it.path.is_empty() && it.class == name);
                node.phase() == Phase::Forward
                    && node.writes().next().is_some()
                    && rank.names.site_module(node.site).is_some_and(is_own)
            }
            _ => {
                let role = if measure == Measure::GradientNorm { Role::Gradient } else { Role::Parameter };
                node.tensors()
                    .filter_map(|tensor| node.label(tensor))
                    .any(|label| label.role == role && label.name == name)
            }
        };
        let mut ops = Node::all_in(rank, rank.steps.events_in(step)?);
        if measure == Measure::GradientNorm { ops.find(is_it) } else { ops.rfind(is_it) }.map(|node| node.id)
    }
}

impl Layers {
    /// Only the layers whose names have one of these parts, if there are any.
    pub fn of(rank: &Rank, parts: &[String]) -> Layers {
        let step_of = |before: EventId| rank.steps.step_of(EventId(before.0.saturating_sub(1)));
        let rows = records!(rank, Summary::Layers)
            .sorted_by_key(|row| row.before)
            .map(|row| (step_of(row.before), row))
            .collect_vec();
        let steps = rows.iter().map(|(step, _)| *step).sorted().dedup().collect_vec();
        let (mut places, mut all) = (FxHashMap::<NameId, Option<usize>>::default(), Vec::<Layer>::new());
        for (step, row) in rows {
            let column = steps.partition_point(|&other| other < step);
            for (label, values) in row.iter() {
                let place = places.entry(label).or_insert_with(|| {
                    let label = rank.names.label(label).filter(|_| all.len() * steps.len() < MOST_CELLS)?;
                    let (series, is_parameter) =
                        ([(); 3].map(|()| vec![f32::NAN; steps.len()]), label.role == Role::Parameter);
                    all.push(Layer { name: label.name.clone(), is_parameter, odd: None, series });
                    Some(all.len() - 1)
                });
                let Some(place) = *place else { continue };
                let cells = all[place].series.iter_mut().zip(values).filter(|(_, value)| !value.is_nan());
                cells.for_each(|(series, value)| series[column] = value);
            }
        }
        let norms = all.iter().filter(|it| it.is_parameter).filter_map(|it| known(&it.series[1]).next_back());
        let norms = norms.sorted_by(f32::total_cmp).collect_vec();
        let usual = norms.get(norms.len() / 2).copied().unwrap_or(0.0);
        all.retain(|layer| parts.is_empty() || parts.iter().any(|part| layer.name.contains(part)));
        all.iter_mut().for_each(|layer| layer.odd = layer.oddity(usual));
        let (parameters, modules) = all.into_iter().partition(|layer| layer.is_parameter);
        let of_passes = |value: fn(&Pass) -> Option<f64>| {
            let in_step = |&step: &u64| rank.steps.passes_in(step).iter().rev().find_map(|it| value(&it.pass));
            steps
                .iter()
                .map(|step| in_step(step).map_or(f32::NAN, |it| if it.is_nan() { f32::INFINITY } else { it as f32 }))
                .collect()
        };
        let (loss, learning_rate) = (of_passes(|pass| pass.loss), of_passes(|pass| pass.learning_rate));
        Layers { rank: rank.number, steps, loss, learning_rate, modules, parameters }
    }

    /// As `of`, but with an error in the place of an empty table.
    pub fn asked(rank: &Rank, parts: &[String]) -> Result<Layers, Error> {
        match Layers::of(rank, parts) {
            layers if layers.all().next().is_some() => Ok(layers),
            layers if parts.is_empty() || layers.steps.is_empty() => {
                unanswerable("the trace has no history of layers, which begins with a run's first update")
            }
            _ => unanswerable(format!("no module or parameter has {} in its name", parts.join(" or "))),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Layer> + Clone {
        self.modules.iter().chain(&self.parameters)
    }
}
