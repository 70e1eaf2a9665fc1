//! Why an op gave a non-finite value, by its row in the table and by what its inputs held.

use super::cause::{Origin, Source};
use crate::{Framework, Node};
use gradtape_kernels::{DType, Stats};
use gradtape_ops::{Hazard, Special};
use gradtape_recorder::format::{Arg, Argument, EventId, Output, Phase, Repeat, Tensor};
use gradtape_recorder::semantics::{Kind, inputs_of};

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    ZeroOverZero,
    DivisionByZero {
        numerator: Option<f64>,
    },
    OutsideDomain {
        value: f64,
        low: f64,
        high: f64,
    },
    AtPole(f64),
    NegativeBase {
        base: f64,
        exponent: Option<f64>,
    },
    ZeroBase {
        exponent: Option<f64>,
    },
    EmptyAverage(Emptiness),
    NoEpsilon,
    SingularMatrix,
    NoAlignment,
    InfiniteFactor,
    Overflow(Overflow),
    CustomOp,
    /// No op of the region's graph is seen to have made it.
    Compiled(Compiled),
    Unexplained,
    /// It misused an infinity that this op set on purpose.
    Mask(EventId, Misuse),
    Constant,
    OptimizerSetting,
    InData,
    BeforeRecording,
    OpaqueWrite,
    Received,
    Unwritten,
    Lost,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Compiled {
    /// With the reason, if it never can be.
    NotRunAgain(Option<String>),
    /// Neither the recording nor a replay could run all of its ops.
    Unmeasured,
    /// Its ops stayed finite.
    Differs(Option<Repeat>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emptiness {
    NoElements,
    OneElement,
    OnlyNans,
    AllIgnored { targets: u64 },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Overflow {
    /// A pointwise op's inputs at the first bad element.
    pub samples: Vec<f64>,
    pub largest_input: Option<f64>,
    /// One of the samples is the dtype's lowest value.
    pub adds_mask: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misuse {
    Selected,
    WholeRow,
    TimesZero,
    Divided,
    OutsideDomain,
    Subtracted,
}

/// A reason, and the input that is at fault, where one is.
type Blame = (Reason, Option<usize>);

/// One argument of the guilty op: its value at the first bad element if that is known, and its range.
#[derive(Clone, Copy)]
struct Operand {
    input: Option<usize>,
    value: Option<f64>,
    stats: Stats,
}

impl Operand {
    fn may_be(&self, point: f64) -> bool {
        let in_range =
            if point == 0.0 { self.stats.zeros > 0 } else { self.stats.min == point || self.stats.max == point };
        self.value.map_or(in_range, |value| value == point)
    }

    fn value_outside(&self, low: f64, high: f64) -> Option<f64> {
        let candidates = self.value.map_or([self.stats.min, self.stats.max], |value| [value; 2]);
        candidates.into_iter().find(|value| !(low..=high).contains(value))
    }
}

struct Case<'a> {
    node: &'a Node<'a>,
    output: &'a Output,
    kind: Kind,
}

impl Case<'_> {
    fn operand(&self, parameter: &str) -> Option<Operand> {
        let argument = match self.node.argument(parameter)? {
            Argument::List(items) => items.into_iter().nth(self.output.list_index? as usize)?,
            argument => argument,
        };
        match argument.as_input() {
            Some(input) => Some(Operand {
                input: Some(input),
                value: self.node.inputs[input].sample,
                stats: self.node.input_stats(input)?,
            }),
            None => Some(Operand { input: None, value: Some(argument.as_number()?), stats: Stats::default() }),
        }
    }

    fn largest_input(&self) -> Option<(usize, f64)> {
        let peak = |(index, _)| Some((index, self.node.input_stats(index)?.peak()));
        inputs_of(self.node, self.output).filter_map(peak).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn has_large_input(&self) -> bool {
        self.largest_input().is_some_and(|(_, peak)| peak >= self.output.tensor.layout.dtype.largest().sqrt() / 4.0)
    }

    fn has_zero_input(&self) -> bool {
        let is_zero = |arg: &Arg| matches!(*arg, Arg::Int(0) | Arg::Float(0.0));
        self.node.args.iter().any(is_zero)
            || inputs_of(self.node, self.output).any(|(_, input)| input.stats.is_some_and(|stats| stats.zeros > 0))
    }

    /// A hazard that one operand sets off.
    fn by_operand(&self, hazard: Hazard) -> Option<Blame> {
        let is_nan = self.kind == Kind::Nan;
        let (reason, operand) = match hazard {
            Hazard::Divides { numerator, divisor } => {
                let divisor = self.operand(divisor).filter(|divisor| divisor.may_be(0.0))?;
                match numerator.map_or(Some(1.0), |numerator| self.operand(numerator)?.value) {
                    None | Some(0.0) if is_nan => {
                        let emptiness = numerator.and_then(|it| self.ignored_targets(it));
                        (emptiness.map_or(Reason::ZeroOverZero, Reason::EmptyAverage), divisor)
                    }
                    numerator => (Reason::DivisionByZero { numerator }, divisor),
                }
            }
            Hazard::Domain { parameter, low, high, poles } => {
                let operand = self.operand(parameter)?;
                match is_nan {
                    true => (Reason::OutsideDomain { value: operand.value_outside(low, high)?, low, high }, operand),
                    false => (Reason::AtPole(*poles.iter().find(|&&pole| operand.may_be(pole))?), operand),
                }
            }
            Hazard::Power => {
                let (base, power) = (self.operand("self")?, self.operand("exponent")?);
                let (exponent, negative) = (power.value, |it: Operand| it.value_outside(0.0, f64::INFINITY));
                match is_nan {
                    true => (Reason::NegativeBase { base: negative(base)?, exponent }, base),
                    false if base.may_be(0.0) && negative(power).is_some() => (Reason::ZeroBase { exponent }, base),
                    false => return None,
                }
            }
            _ => return None,
        };
        Some((reason, operand.input))
    }

    /// A loss may be summed, and then divided by its count of targets.
    fn ignored_targets(&self, numerator: &str) -> Option<Emptiness> {
        let (loss, _) = self.node.writers_of(&self.node.inputs[self.operand(numerator)?.input?].tensor).next()?;
        let total_weight = loss.outputs.get(1).filter(|_| loss.traits().hazard == Some(Hazard::AveragesTargets))?;
        let targets = loss.inputs[loss.argument("target")?.as_input()?].tensor.layout.numel();
        (total_weight.stats?.zeros > 0).then_some(Emptiness::AllIgnored { targets })
    }

    fn emptiness(&self, hazard: Hazard) -> Option<Emptiness> {
        use Hazard::{Averages, AveragesDeviations, AveragesNumbers, AveragesTargets};
        let (_, input) = inputs_of(self.node, self.output).next().filter(|_| self.kind == Kind::Nan)?;
        match (hazard, input.tensor.layout.numel()) {
            (Averages | AveragesDeviations | AveragesNumbers | AveragesTargets, 0) => Some(Emptiness::NoElements),
            (AveragesDeviations, count) if count == self.output.tensor.layout.numel() => Some(Emptiness::OneElement),
            (AveragesNumbers, _) => Some(Emptiness::OnlyNans),
            (AveragesTargets, _) => {
                let targets = self.node.inputs.get(self.operand("target")?.input?)?.tensor.layout.numel();
                let total_weight = self.node.outputs.get(1);
                let is_weightless = total_weight.is_none_or(|it| it.stats.is_some_and(|stats| stats.zeros > 0));
                is_weightless.then_some(Emptiness::AllIgnored { targets })
            }
            _ => None,
        }
    }

    /// A hazard that lies in the inputs as a whole.
    fn by_inputs(&self, hazard: Hazard) -> Option<Reason> {
        let has_epsilon =
            || self.operand("eps").or(self.operand("epsilon")).and_then(|eps| eps.value).is_some_and(|eps| eps != 0.0);
        let has_infinite_factor = || self.kind == Kind::Nan && self.node.flow().is_given(self.node, Kind::PosInf);
        match hazard {
            Hazard::Normalises if !has_epsilon() && !self.has_large_input() => Some(Reason::NoEpsilon),
            Hazard::Solves => Some(Reason::SingularMatrix),
            Hazard::Aligns => Some(Reason::NoAlignment),
            Hazard::Product if has_infinite_factor() => Some(Reason::InfiniteFactor),
            _ => self.emptiness(hazard).map(Reason::EmptyAverage),
        }
    }

    fn overflow(&self) -> Blame {
        let mut samples = Vec::from_iter(inputs_of(self.node, self.output).filter_map(|(_, input)| input.sample));
        let adds_mask = samples.contains(&-self.output.tensor.layout.dtype.largest());
        samples.retain(|_| self.node.def().pointwise);
        let (culprit, largest_input) = self.largest_input().unzip();
        (Reason::Overflow(Overflow { samples, largest_input, adds_mask }), culprit)
    }

    fn of_finite_inputs(&self) -> Blame {
        let by_hazard = |hazard| self.by_operand(hazard).or_else(|| Some((self.by_inputs(hazard)?, None)));
        match self.node.traits().hazard.and_then(by_hazard) {
            Some(blame) => blame,
            None if self.node.traits().custom => (Reason::CustomOp, None),
            None if self.kind.is_inf() || self.has_large_input() => self.overflow(),
            None => (Reason::Unexplained, None),
        }
    }

    fn misuse(&self) -> Misuse {
        match self.node.traits().hazard {
            _ if self.kind.is_inf() => Misuse::Selected,
            Some(Hazard::Softmax) => Misuse::WholeRow,
            Some(Hazard::Product) if self.has_zero_input() => Misuse::TimesZero,
            Some(Hazard::Divides { .. }) => Misuse::Divided,
            Some(Hazard::Domain { .. } | Hazard::Power) => Misuse::OutsideDomain,
            _ => Misuse::Subtracted,
        }
    }
}

/// Other threads' ops may come between a tensor's arrival and the op that it arrived for.
const MOST_EVENTS_TO_IMPORT: u64 = 100_000;

/// Data enters PyTorch through an op of its own. Any other tensor that is first seen there was made unseen.
fn is_from_data(arrival: &Node) -> bool {
    let is_own = |tensor: &Tensor| arrival.tensors().any(|own| own.storage == tensor.storage);
    let mut later = Node::all_in(arrival.rank, arrival.id..EventId(arrival.id.0.saturating_add(MOST_EVENTS_TO_IMPORT)));
    let user = later.find(|node| !node.def().is_observation() && node.tensors().any(is_own));
    // A report keeps the ops that were asked for by their ids.
    let user = user.and_then(|user| Node::get(arrival.rank, user.id));
    Framework::of(arrival.rank) != Framework::Torch || user.is_some_and(|user| user.traits().is(Special::Import))
}

/// `node` is the origin's op.
pub fn blame(node: &Node, origin: &Origin) -> Blame {
    let Some(output) = node.outputs.get(origin.value.output) else { return (Reason::Lost, None) };
    let case = Case { node, output, kind: origin.value.kind };
    let reason = match origin.source {
        Source::Computed | Source::FromMask(_) if node.is_region() => {
            Reason::Compiled(match node.run_again().filter(|_| node.result_again(origin.value.output).is_some()) {
                Some(_) if node.ops_inside().any(|op| op.outputs.iter().any(Output::is_unmeasured)) => {
                    Compiled::Unmeasured
                }
                Some(run) => Compiled::Differs(run.repeat.clone()),
                None => Compiled::NotRunAgain(node.graph().and_then(|graph| graph.closed.clone())),
            })
        }
        Source::Computed => return case.of_finite_inputs(),
        Source::FromMask(mask) => Reason::Mask(mask, case.misuse()),
        Source::Constant if node.phase() == Phase::Optimizer => Reason::OptimizerSetting,
        Source::Constant => Reason::Constant,
        Source::Arrived if is_from_data(node) => Reason::InData,
        Source::Arrived => Reason::BeforeRecording,
        Source::Opaque => Reason::OpaqueWrite,
        Source::Received => Reason::Received,
        Source::Unwritten => Reason::Unwritten,
        Source::Lost => Reason::Lost,
    };
    (reason, None)
}

/// A constant that was added to keep an input from 0, if it was too small for its dtype.
pub fn vanished_epsilon(node: &Node, input: usize) -> Option<(f64, DType)> {
    let tensor = &node.inputs[input].tensor;
    let (writer, _) = node.writers_of(tensor).next().filter(|(writer, _)| writer.traits().takes_epsilon)?;
    let dtype = tensor.layout.dtype;
    writer.args.iter().find_map(|arg| match *arg {
        Arg::Float(value) if value > 0.0 && value < dtype.smallest_normal() => Some((value, dtype)),
        _ => None,
    })
}
