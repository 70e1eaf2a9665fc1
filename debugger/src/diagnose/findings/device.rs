//! Errors from a GPU's driver and libraries: which op is to blame, and the usual causes.

use super::error;
use super::index::OutOfRange;
use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure};
use crate::diagnose::search::exceptions::{is_from_device, is_sticky};
use crate::diagnose::search::incident::Incident;
use crate::{Node, Run};
use gradtape_gpu::sticky_code;
use gradtape_recorder::format::{Effect, EventId, Output, Raised};
use gradtape_recorder::read::Rank;

const ASSERT: i64 = 710;
/// How far back to look for a bad index. A driver's queue holds far fewer launches.
const MOST_EVENTS_IN_FLIGHT: u64 = 50_000;

/// Words that an error may have, its usual cause, and what to try. The first that matches counts.
const CAUSES: [(&[&str], &str, &str); 8] = [
    (
        &["device-side assert"],
        "A kernel refused a value. Usually that is an index or a label out of range, or a probability outside 0 to 1.",
        "run the same step on the CPU, which names the value",
    ),
    (
        &[
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "ALLOCATION_FAILED",
            "CUDNN_STATUS_NOT_INITIALIZED",
        ],
        "The library could not set itself up. Usually there is no memory left for its workspace, which it takes outside \
         PyTorch's cache, or an earlier kernel has failed.",
        "lower the batch size, or see what else is using the GPU",
    ),
    (
        &[
            "CUBLAS_STATUS_INVALID_VALUE",
            "CUBLAS_STATUS_NOT_SUPPORTED",
            "CUDNN_STATUS_NOT_SUPPORTED",
            "CUDNN_STATUS_BAD_PARAM",
            "ARCH_MISMATCH",
        ],
        "The library has no kernel for these sizes, strides or dtypes on this GPU.",
        "make the inputs contiguous, keep each below 2^31 elements, or use another dtype",
    ),
    (
        &["_STATUS_EXECUTION_FAILED", "_STATUS_INTERNAL_ERROR", "_STATUS_MAPPING_ERROR"],
        "This status hides its cause. Usually an earlier kernel has failed, there is no memory for a workspace, or the \
         library does not match the driver.",
        "lower the batch size, and check that no other CUDA library comes before PyTorch's own on the library path",
    ),
    (
        &["illegal memory access", "misaligned address"],
        "A kernel went outside its memory. Usually that is a bug in an extension's kernel, a tensor of 2^31 elements or \
         more, or a tensor on another GPU.",
        "run under compute-sanitizer, which names the kernel and the address",
    ),
    (
        &["launch timed out"],
        "A kernel ran longer than the system allows on a GPU that also drives a display.",
        "use a smaller batch, or a GPU with no display",
    ),
    (
        &["no kernel image"],
        "This build has no code for this GPU's architecture.",
        "install a build for the GPU's compute capability",
    ),
    (
        &["ECC error", "hardware error", "illegal instruction", "unspecified launch failure"],
        "If the same step passes on another GPU, suspect this one or its driver.",
        "look for Xid messages in the system's log, and for ECC errors in nvidia-smi -q",
    ),
];

pub struct DeviceError<'r> {
    raised: &'r Raised,
    suspect: Suspect<'r>,
    trouble: Vec<Trouble<'r>>,
}

/// The op to blame, by how that is known.
enum Suspect<'r> {
    BadIndex(OutOfRange<'r>),
    Running(Node<'r>),
    OneOf {
        first: Node<'r>,
        last: Node<'r>,
        count: usize,
    },
    /// The op that raised, where the trace does not say how far the device had got.
    Reporter(Option<Node<'r>>),
    /// Likewise, where every op had finished.
    NoOp(Option<Node<'r>>),
}

/// What NVML saw during the run that is no program's doing.
enum Trouble<'r> {
    Xids { gpu: &'r str, codes: &'r str },
    MemoryErrors { gpu: &'r str, count: &'r str },
}

fn hardware_trouble(rank: &Rank) -> impl Iterator<Item = Trouble<'_>> {
    const HARDWARE_XIDS: [&str; 7] = ["48", "63", "64", "74", "79", "94", "95"];
    rank.environment.iter().filter_map(|(name, value)| match name.rsplit_once('.')? {
        (gpu, "xids") if value.split(", ").any(|xid| HARDWARE_XIDS.contains(&xid)) => {
            Some(Trouble::Xids { gpu, codes: value })
        }
        (gpu, "ecc_uncorrected_in_run") if value != "0" => Some(Trouble::MemoryErrors { gpu, count: value }),
        _ => None,
    })
}

/// The op that was running, or else the last that may have been.
fn running<'r>(rank: &'r Rank, raised: &Raised) -> Suspect<'r> {
    let reporter = error::raising_op(rank, raised);
    let Some(fault) = &raised.device else { return Suspect::Reporter(reporter) };
    let after = fault.last_finished.map_or(0, |op| op.0.saturating_add(1));
    let first = EventId(after.max(raised.before.0.saturating_sub(MOST_EVENTS_IN_FLIGHT)));
    let computes = |output: &Output| matches!(output.effect, Effect::New | Effect::Written);
    let launches =
        |node: &Node| node.error.is_some() || (!node.def().is_observation() && node.outputs.iter().any(computes));
    let window: Vec<_> = Node::all_in(rank, first..raised.before).filter(launches).collect();
    let is_lost =
        |node: &&Node| node.outputs.iter().filter(|output| computes(output)).all(|output| output.stats.is_none());
    match (window.iter().find(is_lost).filter(|_| fault.sticky), &window[..]) {
        (Some(node), _) | (None, [node]) => Suspect::Running(node.clone()),
        (None, [first, .., last]) => Suspect::OneOf { first: first.clone(), last: last.clone(), count: window.len() },
        (None, []) => Suspect::NoOp(reporter),
    }
}

fn bad_index<'r>(rank: &'r Rank, raised: &Raised) -> Option<OutOfRange<'r>> {
    // An assert leaves cuBLAS and cuDNN with nothing to say but that they failed.
    let may_be_assert =
        sticky_code(&raised.message).is_none_or(|code| code == ASSERT) && !raised.message.contains("no kernel image");
    let recent = may_be_assert.then(|| Node::before(rank, raised.before, MOST_EVENTS_IN_FLIGHT))?;
    recent.filter(|node| node.error.is_none() || Some(node.id) == raised.op).find_map(|node| OutOfRange::of(&node))
}

impl DeviceError<'_> {
    fn suspect_text(&self) -> String {
        match &self.suspect {
            Suspect::BadIndex(bad) => {
                let is_late = Some(bad.node.id) != self.raised.op && self.raised.device.is_none();
                let late = if is_late { " A GPU reports errors late, so the one that raised is innocent." } else { "" };
                format!("This op was given an index out of range. {}{late}", bad.text())
            }
            Suspect::Running(_) => "The device had finished every earlier op, so it was running this one.".to_owned(),
            Suspect::OneOf { first, count, .. } => format!(
                "The device went on after the error, so its cause is one of the {count} ops from {}, step {}, up to \
                 this one. Record with CUDA_LAUNCH_BLOCKING=1 to narrow that down.",
                first.place().op_at(),
                first.step()
            ),
            Suspect::Reporter(_) => "A GPU reports errors late, so the cause may lie before this line.".to_owned(),
            Suspect::NoOp(_) => "Every recorded op had finished, so suspect a kernel that is no op.".to_owned(),
        }
    }
}

impl<'r> Rule<'r> for DeviceError<'r> {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        let (rank, raised) = (incident.rank, incident.error().filter(|raised| is_from_device(raised))?);
        let suspect = bad_index(rank, raised).map_or_else(|| running(rank, raised), Suspect::BadIndex);
        Some(DeviceError { raised, suspect, trouble: hardware_trouble(rank).collect() })
    }

    fn op(&self) -> Option<&Node<'r>> {
        match &self.suspect {
            Suspect::BadIndex(OutOfRange { node, .. }) | Suspect::Running(node) | Suspect::OneOf { last: node, .. } => {
                Some(node)
            }
            Suspect::Reporter(node) | Suspect::NoOp(node) => node.as_ref(),
        }
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let (raised, is_bad_index) = (self.raised, matches!(self.suspect, Suspect::BadIndex(_)));
        // The rest of PyTorch's message is general advice.
        let message = raised.message.trim().lines().next().unwrap_or("").trim_end_matches('.');
        let mut text = format!("{}: {message}. {}", raised.class, self.suspect_text());
        let advice = if is_bad_index {
            Some("check where that value comes from, and the size of the table or the number of classes")
        } else if !self.trouble.is_empty() {
            text.extend(self.trouble.iter().map(|trouble| match trouble {
                Trouble::Xids { gpu, codes } => {
                    format!(" {gpu} reported Xid {codes} during the run, which points to the hardware.")
                }
                Trouble::MemoryErrors { gpu, count } => format!(" Uncorrected memory errors on {gpu} rose by {count}."),
            }));
            Some("use another GPU")
        } else {
            let usual = CAUSES.iter().find(|(words, ..)| words.iter().any(|word| raised.message.contains(word)));
            text.extend(usual.map(|(_, cause, _)| format!(" {cause}")));
            usual.map(|&(.., advice)| advice)
        };
        if (is_bad_index || is_sticky(raised)) && !raised.message.contains("must restart") {
            text += " Every later call of this GPU fails too, so the process must restart: in a notebook, its kernel.";
        }
        let explanation = Explanation { mechanism: "device_error", text, advice: advice.map(str::to_owned) };
        error::failure(incident.rank, raised, self.op(), explanation)
    }
}
