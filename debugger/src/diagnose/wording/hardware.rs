//! Results for which no line is at fault.

use super::non_finite::hops;
use crate::Node;
use crate::diagnose::failure::{Failure, Hop};
use crate::diagnose::findings::impossible::{ImpossibleOutput, Limit};
use crate::recheck::{Corruption, FailedRecheck};
use crate::words::{non_finite, number};

fn of_hardware(node: &Node, output: usize, mechanism: &'static str, text: String) -> Failure {
    let advice = "gradtape replay --repeat 3, which tells a fault of the hardware from one of a library's kernel";
    let failure = Failure { place: node.place(), ..Failure::new(mechanism, text).advising(advice) };
    failure.with_op(node, 0..node.inputs.len()).with_output(node, output)
}

impl ImpossibleOutput<'_> {
    pub fn describe(&self) -> Failure {
        let ImpossibleOutput { node, stats, led_to, .. } = self;
        let holds = match self.broken {
            Limit::Floor(_) => number(stats.min),
            Limit::Ceiling(_) if stats.is_finite() => number(stats.peak()),
            Limit::Ceiling(_) => non_finite(stats),
        };
        let ruled_out = match self.broken {
            Limit::Floor(least) => format!("value below {}", number(least)),
            Limit::Ceiling(most) => format!("magnitude above {}", number(most)),
        };
        let sequel = led_to.as_ref().map(|it| format!(" That value led to the NaN or Inf at {}.", it.short_line()));
        let text = format!(
            "Its inputs cannot explain this output: it holds {holds}, and from them this op can give no {ruled_out}.{} \
             So this line is not at fault. The hardware or the op's kernel is, or something changed its memory unseen.",
            sequel.unwrap_or_default()
        );
        let path = led_to.is_some().then(|| Hop::at(node, holds)).into_iter().chain(hops(&self.path)).collect();
        Failure { path, witness: self.witness, ..of_hardware(node, self.output, "impossible_output", text) }
    }
}

impl Corruption<'_> {
    fn others_text(&self) -> String {
        if self.others > 0 { format!(" {} more of the rechecked ops did so too.", self.others) } else { String::new() }
    }

    /// The warning beside another failure.
    pub fn note(&self) -> String {
        let (place, also) = (self.first.node.place(), self.others_text());
        let (step, op) = (place.step, place.op_at());
        format!("At step {step}, {op} gave two results for the same inputs.{also} Suspect the hardware.")
    }

    pub fn describe(&self) -> Failure {
        let FailedRecheck { node, output, is_outvoted } = &self.first;
        let whose = if *is_outvoted { "the odd one, and went on with it" } else { "the usual one" };
        let text = format!(
            "The recording ran this op again, and the bits differed. The program got {whose}.{} This line is not at \
             fault: suspect the hardware.",
            self.others_text()
        );
        of_hardware(node, *output, "failed_recheck", text)
    }
}
