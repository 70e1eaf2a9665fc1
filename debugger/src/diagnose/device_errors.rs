//! Errors from a GPU's driver and libraries: which op is to blame, and the usual causes.

use super::errors::bad_index;
use crate::Node;
use gradtape_recorder::cuda_errors::sticky_code;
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

pub(super) struct DeviceError<'r> {
    /// The op that was running, or that was given a bad index.
    pub op: Option<Node<'r>>,
    pub explanation: String,
    pub advice: Option<String>,
}

/// Whether every later call of the device fails too.
pub(super) fn is_sticky(raised: &Raised) -> bool {
    raised.device.as_ref().map_or_else(|| sticky_code(&raised.message).is_some(), |fault| fault.sticky)
}

pub(super) fn is_from_device(raised: &Raised) -> bool {
    let words = ["CUDA error", "CUDA driver error", "CUBLAS_STATUS_", "CUDNN_STATUS_"];
    raised.device.is_some() || words.iter().any(|word| raised.message.contains(word))
}

/// What NVML saw during the run that is no program's doing.
fn hardware_trouble(rank: &Rank) -> impl Iterator<Item = String> {
    const HARDWARE_XIDS: [&str; 7] = ["48", "63", "64", "74", "79", "94", "95"];
    rank.environment.iter().filter_map(|(name, value)| match name.rsplit_once('.')? {
        (gpu, "xids") if value.split(", ").any(|xid| HARDWARE_XIDS.contains(&xid)) => {
            Some(format!("{gpu} reported Xid {value} during the run, which points to the hardware."))
        }
        (gpu, "ecc_uncorrected_in_run") if value != "0" => {
            Some(format!("Uncorrected memory errors on {gpu} rose by {value}."))
        }
        _ => None,
    })
}

/// The op that was running, or else the last that may have been, and how that is known.
fn running<'r>(rank: &'r Rank, raised: &Raised) -> (Option<Node<'r>>, String) {
    let reporter = raised.op.and_then(|op| Node::get(rank, op));
    let Some(fault) = &raised.device else {
        return (reporter, "A GPU reports errors late, so the cause may lie before this line.".to_owned());
    };
    let after = fault.last_finished.map_or(0, |op| op.0.saturating_add(1));
    let first = EventId(after.max(raised.before.0.saturating_sub(MOST_EVENTS_IN_FLIGHT)));
    let computes = |output: &Output| matches!(output.effect, Effect::New | Effect::Written);
    let launches =
        |node: &Node| node.error.is_some() || (!node.def().is_observation() && node.outputs.iter().any(computes));
    let window: Vec<_> = Node::all_in(rank, first..raised.before).filter(launches).collect();
    let is_lost =
        |node: &&Node| node.outputs.iter().filter(|output| computes(output)).all(|output| output.stats.is_none());
    match (window.iter().find(is_lost).filter(|_| fault.sticky), &window[..]) {
        (Some(node), _) | (None, [node]) => {
            (Some(node.clone()), "The device had finished every earlier op, so it was running this one.".to_owned())
        }
        (None, [first, .., last]) => {
            let (count, place) = (window.len(), first.place());
            let words = format!(
                "The device went on after the error, so its cause is one of the {count} ops from {} at {}, step {}, \
                 up to this one. Record with CUDA_LAUNCH_BLOCKING=1 to narrow that down.",
                first.def().name,
                place.short_line(),
                place.step
            );
            (Some(last.clone()), words)
        }
        (None, []) => (reporter, "Every recorded op had finished, so suspect a kernel that is no op.".to_owned()),
    }
}

pub(super) fn explain<'r>(rank: &'r Rank, raised: &Raised) -> Option<DeviceError<'r>> {
    if !is_from_device(raised) {
        return None;
    }
    let (running, how_known) = running(rank, raised);
    // The rest of PyTorch's message is general advice.
    let mut said = vec![format!(
        "{}: {}.",
        raised.class,
        raised.message.trim().lines().next().unwrap_or("").trim_end_matches('.')
    )];
    // An assert leaves cuBLAS and cuDNN with nothing to say but that they failed.
    let may_be_assert =
        sticky_code(&raised.message).is_none_or(|code| code == ASSERT) && !raised.message.contains("no kernel image");
    let recent = Node::all_in(rank, EventId(raised.before.0.saturating_sub(MOST_EVENTS_IN_FLIGHT))..raised.before);
    let on_device = |node: &Node| may_be_assert && (node.error.is_none() || Some(node.id) == raised.op);
    let culprit = recent.filter(on_device).find_map(|node| Some((bad_index(&node)?, node)));
    let cause = CAUSES.iter().find(|(words, ..)| words.iter().any(|word| raised.message.contains(word)));
    let (op, advice, is_lost) = match culprit {
        Some((mistake, node)) => {
            said.push(format!("This op was given an index out of range. {mistake}"));
            if Some(node.id) != raised.op && raised.device.is_none() {
                said.push("A GPU reports errors late, so the one that raised is innocent.".to_owned());
            }
            (
                Some(node),
                Some("check where that value comes from, and the size of the table or the number of classes"),
                true,
            )
        }
        None => {
            said.push(how_known);
            let trouble: Vec<String> = hardware_trouble(rank).collect();
            let usual = cause.filter(|_| trouble.is_empty());
            let advice = if trouble.is_empty() { usual.map(|&(.., advice)| advice) } else { Some("use another GPU") };
            said.extend(trouble.into_iter().chain(usual.map(|&(_, cause, _)| cause.to_owned())));
            (running, advice, is_sticky(raised))
        }
    };
    if is_lost && !raised.message.contains("must restart") {
        said.push(
            "Every later call of this GPU fails too, so the process must restart: in a notebook, its kernel."
                .to_owned(),
        );
    }
    Some(DeviceError { op, explanation: said.join(" "), advice: advice.map(str::to_owned) })
}
