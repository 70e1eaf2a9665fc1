//! Saying in plain words why an op gave what it gave, from the table of hazards and what its inputs held.

use super::hazards::{Hazard, derivative, hazard};
use super::walk::{Birth, Origin};
use crate::words::{counted, number};
use crate::{Framework, Node};
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{Arg, Argument, Input, Output, Phase};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::{Kind, inputs_of};

pub(super) const OVERFLOW: &str = "overflow";

pub(super) struct Explanation {
    pub mechanism: &'static str,
    pub text: String,
    pub advice: Option<String>,
    /// The input that is at fault, where one is.
    pub culprit: Option<usize>,
}

pub(super) fn said(mechanism: &'static str, text: String, advice: &str) -> Explanation {
    Explanation { mechanism, text, advice: (!advice.is_empty()).then(|| advice.to_owned()), culprit: None }
}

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
    name: &'a str,
}

impl Case<'_> {
    fn operand(&self, parameter: &str) -> Option<Operand> {
        let argument = match self.node.argument(parameter)? {
            Argument::List(items) => items.into_iter().nth(self.output.lane? as usize)?,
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

    fn dtype(&self) -> DType {
        self.output.tensor.layout.dtype
    }

    fn largest_input(&self) -> Option<(usize, f64)> {
        let peaks = inputs_of(self.node, self.output)
            .filter_map(|(index, _)| Some((index, self.node.input_stats(index)?.peak())));
        peaks.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether a constant that was added to keep an input from 0 was too small for its dtype.
    fn vanished_constant(&self, input: usize) -> Option<(f64, DType)> {
        let tensor = &self.node.inputs[input].tensor;
        let (writer, _) = self.node.writers_of(tensor).next()?;
        let dtype = tensor.layout.dtype;
        let constant = writer.args.iter().find_map(|arg| match *arg {
            Arg::Float(value) if value > 0.0 && value < dtype.smallest_normal() => Some(value),
            _ => None,
        });
        Some((constant.filter(|_| matches!(writer.base_name(), "add" | "clamp" | "clamp_min"))?, dtype))
    }

    /// Completes an explanation that rests on one operand.
    fn blaming(&self, operand: Operand, mut explanation: Explanation) -> Explanation {
        explanation.culprit = operand.input;
        if let Some((constant, dtype)) = operand.input.and_then(|input| self.vanished_constant(input)) {
            explanation.text +=
                &format!(" The {} that should have prevented that is itself 0 in {dtype}.", number(constant));
            explanation.advice =
                Some(format!("keep these tensors in f32, or use an eps of at least {:.0e}", dtype.smallest_normal()));
        }
        explanation
    }

    /// What the op's own hazard says of finite inputs, if they meet it.
    fn by_hazard(&self) -> Option<Explanation> {
        let (name, kind) = (self.name, self.kind.name());
        let (hazard, advice) = hazard(name)?;
        let elements = || inputs_of(self.node, self.output).next().map(|(_, input)| input.tensor.layout.numel());
        match hazard {
            Hazard::Divides(numerator, divisor) => {
                let divisor = self.operand(divisor).filter(|divisor| divisor.may_be(0.0))?;
                let top = numerator.map_or(Some(1.0), |numerator| self.operand(numerator)?.value);
                let (mechanism, top) = match self.kind {
                    Kind::Nan if top.is_none_or(|top| top == 0.0) => ("zero_over_zero", "0".to_owned()),
                    _ => ("division_by_zero", top.map_or("a number".to_owned(), number)),
                };
                Some(
                    self.blaming(
                        divisor,
                        said(mechanism, format!("The divisor is 0, and {top} / 0 is {kind}."), advice),
                    ),
                )
            }
            Hazard::Domain(parameter, low, high, poles) => {
                let operand = self.operand(parameter)?;
                let text = match self.kind {
                    Kind::Nan => {
                        let bounds =
                            if high.is_finite() { format!("outside {low} to {high}") } else { format!("below {low}") };
                        format!(
                            "{name} is not defined {bounds}, and it was given {}.",
                            number(operand.value_outside(low, high)?)
                        )
                    }
                    _ => format!(
                        "{name} was given {}, where it is {kind}.",
                        poles.iter().find(|&&pole| operand.may_be(pole))?
                    ),
                };
                Some(self.blaming(operand, said("out_of_domain", text, advice)))
            }
            Hazard::Power => {
                let (base, exponent) = (self.operand("self")?, self.operand("exponent")?);
                let power =
                    exponent.value.map_or("its exponent".to_owned(), |value| format!("the power {}", number(value)));
                let text = match self.kind {
                    Kind::Nan => {
                        format!("{} to {power} has no real value.", number(base.value_outside(0.0, f64::INFINITY)?))
                    }
                    _ if base.may_be(0.0) && exponent.value_outside(0.0, f64::INFINITY).is_some() => {
                        format!("0 to {power} is {kind}.")
                    }
                    _ => return None,
                };
                Some(self.blaming(base, said("out_of_domain", text, advice)))
            }
            Hazard::Averages | Hazard::AveragesTargets if self.kind == Kind::Nan && elements() == Some(0) => {
                Some(said("empty_average", format!("{name} averages over no elements, which is 0 / 0."), advice))
            }
            Hazard::Averages if self.kind == Kind::Nan && elements() == Some(self.output.tensor.layout.numel()) => {
                let text = format!("{name} of a single element divides by one less than the count, which is 0 / 0.");
                (name.contains("var") || name.contains("std"))
                    .then(|| said("empty_average", text, "pass correction=0, or drop such batches"))
            }
            Hazard::Averages if name == "nanmean" => {
                Some(said("empty_average", "nanmean found nothing but NaN.".to_owned(), advice))
            }
            Hazard::AveragesTargets => {
                let targets = self.node.inputs.get(self.operand("target")?.input?)?.tensor.layout.numel();
                let text = format!(
                    "The loss is a mean over no targets, which is 0 / 0: all {} are ignored.",
                    counted(targets, "target")
                );
                let weightless =
                    self.node.outputs.get(1).is_none_or(|total| total.stats.is_some_and(|stats| stats.zeros > 0));
                (self.kind == Kind::Nan && weightless).then(|| said("empty_average", text, advice))
            }
            Hazard::Normalises => {
                let eps = self.operand("eps").and_then(|eps| eps.value).unwrap_or(0.0);
                let text = format!("{name} divides by a spread or a length that can be 0, with nothing added to it.");
                (eps == 0.0 && !self.has_large_input()).then(|| said("division_by_zero", text, advice))
            }
            Hazard::Solves => Some(said(
                "singular_matrix",
                format!("{name} gives {kind} for a matrix that is singular, or nearly so."),
                advice,
            )),
            Hazard::Aligns => Some(said(
                "out_of_domain",
                "A target is too long for its input, so no alignment exists.".to_owned(),
                advice,
            )),
            Hazard::Product if self.kind == Kind::Nan && self.node.flow().is_given(self.node, Kind::PosInf) => Some(
                said("zero_times_inf", "It multiplies by an infinite constant, and 0 * Inf is NaN.".to_owned(), advice),
            ),
            _ => None,
        }
    }

    fn has_zero_input(&self) -> bool {
        let is_zero = |arg: &Arg| matches!(*arg, Arg::Int(0) | Arg::Float(0.0));
        self.node.args.iter().any(is_zero)
            || inputs_of(self.node, self.output).any(|(_, input)| input.stats.is_some_and(|stats| stats.zeros > 0))
    }

    fn has_large_input(&self) -> bool {
        self.largest_input().is_some_and(|(_, peak)| peak >= self.dtype().largest().sqrt() / 4.0)
    }

    fn overflow(&self) -> Explanation {
        let dtype = self.dtype();
        let limit = format!("{dtype}, which ends at {}", number(dtype.largest()));
        let samples: Vec<_> =
            inputs_of(self.node, self.output).filter_map(|(_, input)| input.sample).map(number).collect();
        let inputs = match (self.node.def().pointwise && !samples.is_empty(), self.largest_input()) {
            (true, _) => format!(" There it was given {}.", crate::words::series(samples)),
            (_, Some((_, peak))) => format!(" Its inputs are finite, and reach {}.", number(peak)),
            _ => String::new(),
        };
        let text = match self.kind {
            _ if self.node.flow().moves => format!("The value is too large for {limit}.{inputs}"),
            Kind::Nan => {
                format!("A value inside {} most likely overflowed {limit}, and left a NaN.{inputs}", self.name)
            }
            _ => format!("The result of {} overflows {limit}.{inputs}", self.name),
        };
        let is_mask = |(_, input): (usize, &Input)| input.sample == Some(-dtype.largest());
        let advice = match (hazard(self.name), dtype) {
            _ if inputs_of(self.node, self.output).any(is_mask) => {
                "apply a mask of the dtype's lowest value once, with masked_fill, in place of adding it"
            }
            (Some((Hazard::Exponential, advice)), _) => advice,
            (_, DType::F16) if self.node.flow().moves => "keep this tensor in f32 or bf16, or clamp it before the cast",
            (_, DType::F16) => {
                "use bf16, which has the range of f32, or keep this part in f32 (autocast(enabled=False))"
            }
            _ => "normalise the inputs, or find what made them so large",
        };
        Explanation { culprit: self.largest_input().map(|(input, _)| input), ..said(OVERFLOW, text, advice) }
    }

    fn of_finite_inputs(&self) -> Explanation {
        let def = self.node.def();
        if !def.name.starts_with("aten.") {
            let text = format!(
                "{} gave {} from finite inputs, and gradtape cannot see inside it.",
                def.name,
                self.kind.name()
            );
            return said("opaque", text, "");
        }
        self.by_hazard().unwrap_or_else(|| match self.kind.is_inf() || self.has_large_input() {
            true => self.overflow(),
            false => said(
                "unexplained",
                format!("{} gave NaN from finite inputs, for no reason that gradtape knows.", self.name),
                "",
            ),
        })
    }

    fn of_mask(&self, mask: &str) -> Explanation {
        let name = self.name;
        let finite_mask = "use a large finite number in place of inf, or leave those entries out with torch.where";
        let mut explanation = match hazard(name) {
            _ if self.kind.is_inf() => {
                let advice =
                    "keep masked entries out of it: no target may point at one, and label smoothing sums over them all";
                said("masked_target", format!("{name} takes in an entry that is masked out."), advice)
            }
            Some((Hazard::Softmax, advice)) => {
                said("masked_row", format!("A whole row is masked, and the {name} of nothing but -Inf is NaN."), advice)
            }
            Some((Hazard::Product, advice)) if self.has_zero_input() => {
                said("zero_times_inf", format!("{name} meets an infinity, and 0 * Inf is NaN."), advice)
            }
            Some((Hazard::Divides(..), _)) => said("inf_over_inf", "Inf / Inf is NaN.".to_owned(), finite_mask),
            Some((Hazard::Domain(..) | Hazard::Power, _)) => {
                said("out_of_domain", format!("{name} is not defined at an infinity."), finite_mask)
            }
            _ => said(
                "inf_minus_inf",
                format!("{name} takes one infinity from another, and Inf - Inf is NaN."),
                finite_mask,
            ),
        };
        explanation.text += &format!(" The infinity itself is deliberate: it is set at {mask}.");
        explanation
    }

    /// Leads with what the derivative does, since nobody wrote a backward op.
    fn in_derivative(&self, explanation: &mut Explanation) {
        let names = &self.node.rank.names;
        let site = self.node.site_facts();
        let is_built_in = site.phase == Phase::Backward && names.stack(site.stack).is_none_or(<[_]>::is_empty);
        let Some(forward) = derivative_of(self.node).filter(|_| is_built_in) else { return };
        match site.node.and_then(|node| derivative(names.text(node)?)) {
            Some((fact, advice)) => {
                explanation.text = format!("The derivative of {forward} {fact}. {}", explanation.text);
                explanation.advice = Some(advice.to_owned());
            }
            None => explanation.text = format!("This op is part of the derivative of {forward}. {}", explanation.text),
        }
        if self.node.grad {
            explanation.text += " With create_graph=True, backward is made of differentiable ops, which may lack the \
                fused kernel's care for range.";
        }
    }
}

/// The plain name of the forward op that a backward op differentiates.
pub(super) fn derivative_of(node: &Node) -> Option<String> {
    let (names, site) = (&node.rank.names, node.site_facts());
    let forward = names.site_op(site.forward?).filter(|def| !def.is_observation() && !site.recomputed)?;
    let forward = gradtape_ops::aten::base_name(&forward.name);
    // A custom function's node is credited to its first op, which says nothing of it.
    let is_custom = names.stack(site.stack).is_some_and(|frames| !frames.is_empty());
    let custom = site.node.and_then(|node| names.text(node)?.strip_suffix("Backward")).filter(|_| is_custom);
    let built_in = if forward == "to_copy" { "a cast" } else { forward.trim_start_matches("native_") };
    Some(custom.unwrap_or(built_in).to_owned())
}

pub(super) fn explain(node: &Node, origin: &Origin) -> Explanation {
    let Some(output) = node.outputs.get(origin.value.output).filter(|_| origin.birth != Birth::Lost) else {
        return lost();
    };
    let case = Case { node, output, kind: origin.value.kind, name: node.base_name() };
    let kind = case.kind.name();
    let mut explanation = match origin.birth {
        Birth::Computed => case.of_finite_inputs(),
        Birth::FromMask(mask) => {
            case.of_mask(&Node::get(node.rank, mask).map(|mask| mask.place()).unwrap_or_default().short_line())
        }
        Birth::Constant if node.phase() == Phase::Optimizer => {
            let text = format!(
                "The optimizer was given this {kind} as a Python number, so its learning rate or another setting \
                 is not finite."
            );
            return said("constant", text, "check what the scheduler computes at this step");
        }
        Birth::Constant => {
            return said(
                "constant",
                format!("The program itself supplies this {kind}, as a Python number."),
                "find where that number comes from",
            );
        }
        Birth::Arrived if is_from_data(node) => {
            let advice =
                "check the data for missing values, and drop those samples or fill them in before the model sees them";
            return said(
                "bad_input",
                format!("No op made this {kind}: it was in the data when that entered PyTorch."),
                advice,
            );
        }
        Birth::Arrived => {
            let text = format!(
                "No recorded op made this {kind}. The tensor was first seen here, so it was made before recording began, \
                 or by code that gradtape cannot see: a compiled kernel, an extension or another process."
            );
            return said("opaque", text, "start recording sooner, or if the model is compiled, record with --eager");
        }
        Birth::Opaque => {
            let text = format!(
                "Code that gradtape cannot see wrote this {kind} into the tensor, some time before it was read here: \
                 an extension, a compiled kernel, NumPy or another thread."
            );
            return said("opaque", text, "check the inputs and the result of whatever wrote to it");
        }
        Birth::Received => return said("other_rank", format!("This {kind} came in through a collective."), ""),
        Birth::Unwritten => {
            let text =
                format!("This memory was allocated by {} and read before any recorded op wrote to it.", case.name);
            return said("unwritten_memory", text, "initialise it, or use torch.zeros");
        }
        Birth::Lost => return lost(),
    };
    case.in_derivative(&mut explanation);
    explanation
}

pub(super) fn lost() -> Explanation {
    said(
        "lost",
        "The trail leads to ops that are missing from the trace, or further back than gradtape follows.".to_owned(),
        "",
    )
}

/// Data enters PyTorch through `lift_fresh` or `set_`. Any other tensor that is first seen there was made unseen.
fn is_from_data(arrival: &Node) -> bool {
    if Framework::of(arrival.rank) == Framework::Engine {
        return true;
    }
    let next =
        Node::all_in(arrival.rank, arrival.id..arrival.rank.end_event()).find(|node| !node.def().is_observation());
    next.is_some_and(|node| matches!(node.base_name(), "lift_fresh" | "set"))
}

/// Whether a lower loss scale could prevent it.
pub(super) fn is_scaled_overflow(rank: &Rank, origin: &Origin) -> bool {
    Node::get(rank, origin.value.op).is_none_or(|node| {
        let site = node.site_facts();
        let is_scaled = (site.phase == Phase::Backward && !site.recomputed) || site.scaler;
        is_scaled && matches!(explain(&node, origin).mechanism, OVERFLOW | "unexplained" | "opaque" | "other_rank")
    })
}
