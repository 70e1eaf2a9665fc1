//! The reason for a non-finite value, in words.

use super::terms::{advice, filled_by, terms};
use crate::diagnose::failure::Failure;
use crate::diagnose::origin::reason::{Emptiness, Misuse, Overflow, Reason};
use crate::words::{self, counted, number, series};
use crate::{Framework, Node, Place};
use gradtape_kernels::DType;
use gradtape_ops::{Hazard, Remedy};
use gradtape_recorder::semantics::Kind;

/// How far rounding in f32 may carry a value out of a domain, as in a difference of two large squares.
const MOST_ROUNDING: f64 = 1e-3;

/// What the sentences speak of.
pub struct Words<'a> {
    pub node: &'a Node<'a>,
    pub kind: Kind,
    pub dtype: DType,
    pub framework: Framework,
    /// The ranks whose part of a collective the trace lacks.
    pub absent: Option<String>,
}

pub fn lost() -> Failure {
    Failure::new(
        "lost",
        "The trail leads to ops that are missing from the trace, or further back than gradtape follows.",
    )
}

impl Words<'_> {
    /// With the remedy that the op's row has.
    fn of_hazard(&self, mechanism: &'static str, text: impl Into<String>) -> Failure {
        let remedy = self.node.traits().remedy.filter(|remedy| !remedy.is_a_clamp() || self.node.is_written_by_user());
        Failure {
            advice: remedy.map(|remedy| advice(remedy, self.framework).to_owned()),
            ..Failure::new(mechanism, text)
        }
    }

    /// `excess` is how far the value lies outside.
    fn outside_domain(&self, text: String, excess: f64) -> Failure {
        let said = self.of_hazard("out_of_domain", text);
        let rounding = if self.dtype.size_bytes() <= 2 { MOST_ROUNDING * 30.0 } else { MOST_ROUNDING };
        match self.node.traits().remedy.is_some_and(Remedy::is_a_clamp) && excess > rounding {
            true => said.advising(
                "correct what computes this input. It is too far out for rounding, so a clamp would only hide that",
            ),
            false => said,
        }
    }

    fn empty_average(&self, emptiness: Emptiness) -> Failure {
        let name = self.node.base_name();
        let said = |text: String| self.of_hazard("empty_average", text);
        match emptiness {
            Emptiness::NoElements => said(format!("{name} averages over no elements, which is 0 / 0.")),
            Emptiness::OneElement => {
                said(format!("{name} of a single element divides by one less than the count, which is 0 / 0."))
                    .advising(format!("pass {}, or drop such batches", terms(self.framework).no_correction))
            }
            Emptiness::OnlyNans => said(format!("{name} found nothing but NaN.")),
            Emptiness::AllIgnored { targets } => {
                let targets = counted(targets, "target");
                said(format!("The loss is a mean over no targets, which is 0 / 0: all {targets} are ignored."))
                    .advising(match self.node.is_written_by_user() || self.node.traits().is_loss {
                        true => advice(Remedy::DropSamplesWithoutTarget, self.framework),
                        false => "drop samples that have no target",
                    })
            }
        }
    }

    fn overflow(&self, Overflow { samples, largest_input, adds_mask }: &Overflow) -> Failure {
        let (name, traits, dtype) = (self.node.base_name(), self.node.traits(), self.dtype);
        let limit = format!("{dtype}, which ends at {}", words::constant(dtype.largest()));
        let inputs = match (&samples[..], largest_input) {
            ([], Some(peak)) => format!(" Its inputs are finite, and reach {}.", number(words::extreme(*peak))),
            ([], None) => String::new(),
            _ => format!(" There it was given {}.", series(samples.iter().copied().map(number))),
        };
        let text = match self.kind {
            _ if traits.moves => format!("The value is too large for {limit}.{inputs}"),
            Kind::Nan => format!("A value inside {name} most likely overflowed {limit}, and left a NaN.{inputs}"),
            _ => format!("The result of {name} overflows {limit}.{inputs}"),
        };
        let said = self.of_hazard("overflow", text);
        match dtype {
            _ if *adds_mask => {
                let fill = terms(self.framework).fill_mask;
                said.advising(format!(
                    "apply a mask of the dtype's lowest value once, with {fill}, in place of adding it"
                ))
            }
            _ if traits.hazard == Some(Hazard::Exponential) => said,
            DType::F16 if traits.moves => said.advising("keep this tensor in f32 or bf16, or clamp it before the cast"),
            DType::F16 => said.advising(format!(
                "use bf16, which has the range of f32, or keep this part in f32 ({})",
                terms(self.framework).no_autocast
            )),
            _ => said.advising("normalise the inputs, or find what made them so large"),
        }
    }

    fn mask(&self, misuse: Misuse, set_at: &str) -> Failure {
        let (name, select) = (self.node.base_name(), terms(self.framework).select);
        let (mechanism, text) = match misuse {
            Misuse::Selected => ("masked_target", format!("{name} takes in an entry that is masked out.")),
            Misuse::WholeRow => {
                ("masked_row", format!("A whole row is masked, and the {name} of nothing but -Inf is NaN."))
            }
            Misuse::TimesZero => ("zero_times_inf", format!("{name} meets an infinity, and 0 * Inf is NaN.")),
            Misuse::Divided => ("inf_over_inf", "Inf / Inf is NaN.".to_owned()),
            Misuse::OutsideDomain => ("out_of_domain", format!("{name} is not defined at an infinity.")),
            Misuse::Subtracted => {
                ("inf_minus_inf", format!("{name} takes one infinity from another, and Inf - Inf is NaN."))
            }
        };
        let said =
            self.of_hazard(mechanism, format!("{text} The infinity itself is deliberate: it is set at {set_at}."));
        match misuse {
            Misuse::Selected => said.advising(
                "keep masked entries out of it: no target may point at one, and label smoothing sums over them all",
            ),
            Misuse::WholeRow | Misuse::TimesZero => said,
            _ => said.advising(format!(
                "use a large finite number in place of inf, or leave those entries out with {select}"
            )),
        }
    }

    /// For a value that came out of a collective, and that no rank is seen to have put in.
    fn received(&self) -> Failure {
        let kind = self.kind.name();
        let Some(whose) = &self.absent else {
            let text = format!("Every rank put finite values into this collective, and this {kind} came out.");
            let advice = "if it adds large values, divide them first or reduce in float32; if not, suspect the network";
            return Failure::new("collective", text).advising(advice);
        };
        let text = format!("This {kind} came in through a collective, and the trace lacks what {whose} put into it.");
        Failure::new("other_rank", text).advising("copy the folders of all ranks into this trace, if there are more")
    }

    pub fn explain(&self, reason: &Reason) -> Failure {
        let (name, kind, framework) = (self.node.base_name(), self.kind.name(), self.framework);
        let terms = terms(framework);
        let power =
            |exponent: Option<f64>| exponent.map_or("its exponent".into(), |it| format!("the power {}", number(it)));
        let out_of_domain = |text: String| self.of_hazard("out_of_domain", text);
        match *reason {
            Reason::ZeroOverZero => self.of_hazard("zero_over_zero", "The divisor is 0, and 0 / 0 is NaN."),
            Reason::DivisionByZero { numerator } => {
                let top = numerator.map_or("a number".to_owned(), number);
                self.of_hazard("division_by_zero", format!("The divisor is 0, and {top} / 0 is {kind}."))
            }
            Reason::OutsideDomain { value, low, high } => {
                let bounds = if high.is_finite() { format!("outside {low} to {high}") } else { format!("below {low}") };
                self.outside_domain(
                    format!("{name} is not defined {bounds}, and it was given {}.", number(words::extreme(value))),
                    (low - value).max(value - high),
                )
            }
            Reason::AtPole(pole) => out_of_domain(format!("{name} was given {pole}, where it is {kind}.")),
            Reason::NegativeBase { base, exponent } => {
                self.outside_domain(format!("{} to {} has no real value.", number(base), power(exponent)), -base)
            }
            Reason::ZeroBase { exponent } => out_of_domain(format!("0 to {} is {kind}.", power(exponent))),
            Reason::NoAlignment => out_of_domain("A target is too long for its input, so no alignment exists.".into()),
            Reason::EmptyAverage(emptiness) => self.empty_average(emptiness),
            Reason::NoEpsilon => {
                let text = format!("{name} divides by a spread or a length that can be 0, with nothing added to it.");
                self.of_hazard("division_by_zero", text)
            }
            Reason::SingularMatrix => self.of_hazard(
                "singular_matrix",
                format!("{name} gives {kind} for a matrix that is singular, or nearly so."),
            ),
            Reason::InfiniteFactor => {
                self.of_hazard("zero_times_inf", "It multiplies by an infinite constant, and 0 * Inf is NaN.")
            }
            Reason::Overflow(ref overflow) => self.overflow(overflow),
            Reason::Mask(mask, misuse) => self.mask(misuse, &Place::of_event(self.node.rank, mask).short_line()),
            Reason::CustomOp => {
                let op = &self.node.def().name;
                Failure::new(
                    "opaque",
                    format!("{op} gave {kind} from finite inputs, and gradtape cannot see inside it."),
                )
            }
            Reason::Compiled(ref compiled) => super::compiled::explain(self.node, kind, compiled),
            Reason::Unexplained => {
                let text = format!("{name} gave NaN from finite inputs, for no reason that gradtape knows.");
                Failure::new("unexplained", text)
            }
            Reason::Constant if let Some((fact, advice)) = filled_by(&self.node.def().name) => {
                Failure::new("constant", fact).advising(advice)
            }
            Reason::Constant => {
                Failure::new("constant", format!("The program itself supplies this {kind}, as {}.", terms.number))
                    .advising("find where that number comes from")
            }
            Reason::OptimizerSetting => {
                let text = format!(
                    "The optimizer was given this {kind} as {}, so its learning rate or another setting is not finite.",
                    terms.number
                );
                Failure::new("constant", text).advising("check what the scheduler computes at this step")
            }
            Reason::InData => {
                let text = format!("No op made this {kind}: it was in the data when that entered {framework}.");
                Failure::new("bad_input", text).advising(
                    "check the data for missing values, and drop those samples or fill them in before the model sees them",
                )
            }
            Reason::BeforeRecording => {
                let text = format!(
                    "No recorded op made this {kind}. The tensor was first seen here, so it was made before recording \
                     began, or by code that gradtape cannot see: an extension or another process."
                );
                let advice = "start recording sooner, or check what made the tensor";
                Failure::new("opaque", text).advising(advice)
            }
            Reason::OpaqueWrite => {
                let text = format!(
                    "Code that gradtape cannot see wrote this {kind} into the tensor, some time before it was read \
                     here: an extension, a Triton kernel, NumPy or another thread."
                );
                Failure::new("opaque", text).advising("check the inputs and the result of whatever wrote to it")
            }
            Reason::Received => self.received(),
            Reason::Unwritten => {
                let text = format!("This memory was allocated by {name} and read before any recorded op wrote to it.");
                Failure::new("unwritten_memory", text).advising(format!("initialise it, or use {}", terms.zeros))
            }
            Reason::Lost => lost(),
        }
    }
}
