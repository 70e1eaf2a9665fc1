//! An error from a GPU's driver or libraries, and its usual causes.

use crate::diagnose::failure::Failure;
use crate::diagnose::findings::device::{DeviceError, Suspect, Trouble};
use crate::diagnose::search::exceptions::is_sticky;

/// Words that an error may have, its usual cause, and what to try. The first that matches counts.
const CAUSES: [(&[&str], &str, &str); 11] = [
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
            "CUFFT_ALLOC_FAILED",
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
            "CUFFT_INVALID_SIZE",
            "execution plans",
            "unable to find an engine",
        ],
        "The library has no kernel for these sizes, strides or dtypes on this GPU.",
        "make the inputs contiguous, keep each below 2^31 elements, or use another dtype",
    ),
    (
        &["_STATUS_EXECUTION_FAILED", "_STATUS_INTERNAL_ERROR", "_STATUS_MAPPING_ERROR", "CUFFT_EXEC_FAILED"],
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
        &["invalid configuration argument", "too many resources requested"],
        "A kernel was launched with more blocks, threads or registers than the GPU has. Usually a dimension is too long \
         for that kernel, such as a batch of over 65,535.",
        "split the batch, or the longest dimension",
    ),
    (
        &["stream is capturing", "during capture"],
        "Work that is being captured into a CUDA graph may not wait for the GPU, or read a value from it.",
        "move that call, such as item() or a print, out of the capture",
    ),
    (
        &["ncclInvalidUsage", "ncclInvalidArgument", "ncclInternalError", "ncclUnhandledCudaError"],
        "NCCL gives its reason only in its own log. Often two ranks are on one GPU.",
        "run with NCCL_DEBUG=WARN, and check that each rank calls torch.cuda.set_device",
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

impl DeviceError<'_> {
    fn suspect_text(&self) -> String {
        match &self.suspect {
            Suspect::BadIndex(bad) => {
                let is_late = Some(bad.node.id) != self.raised.op && self.raised.device.is_none();
                let late = if is_late { " A GPU reports errors late, so the one that raised is innocent." } else { "" };
                format!("This op was given an index out of range. {}{late}", bad.text())
            }
            Suspect::Refused(_) => "This call was refused before any of it ran, so the cause is here.".to_owned(),
            Suspect::Running(node) if node.def().is_observation() => {
                "The device had finished every op before this line, which gave a tensor to a kernel that is no op."
                    .to_owned()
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

    pub fn describe(&self) -> Failure {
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
        Failure { advice: advice.map(str::to_owned), ..Failure::new("device_error", text) }
    }
}
