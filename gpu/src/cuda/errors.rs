//! A GPU's errors by the words that frameworks and libraries pass on, since their exceptions may have nothing else.

/// The ones after which a context is lost: each code, and part of the driver's text for it.
const STICKY: [(i64, &str); 15] = [
    (214, "uncorrectable ECC error"),
    (220, "uncorrectable NVLink error"),
    (226, "peer GPU memory over nvlink or a hardware error"),
    (700, "an illegal memory access"),
    (702, "the launch timed out"),
    (710, "device-side assert triggered"),
    (714, "hardware stack error"),
    (715, "an illegal instruction"),
    (716, "misaligned address"),
    (717, "not supported on global/shared address space"),
    (718, "invalid program counter"),
    (719, "unspecified launch failure"),
    (721, "tensor memory not completely freed"),
    (810, "the remote procedural call between the MPS server and the MPS client failed"),
    (911, "external device error"),
];

/// How the runtimes, Triton and the libraries begin or name their errors.
const SOURCES: [&str; 22] = [
    "CUDA error",
    "CUDA driver error",
    "CUDA runtime error",
    "HIP error",
    "Triton Error [",
    "CUBLAS_STATUS_",
    "HIPBLAS_STATUS_",
    "CUDNN_STATUS_",
    "cuDNN Frontend error",
    "mha_graph",
    "unable to find an engine to execute",
    "miopenStatus",
    "cuFFT error",
    "CUSOLVER_STATUS_",
    "CUSPARSE_STATUS_",
    "CURAND_STATUS_",
    "HIPSPARSE_STATUS_",
    "ncclUnhandledCudaError",
    "ncclInvalidUsage",
    "ncclInvalidArgument",
    "ncclInternalError",
    "Cuda failure",
];

/// What a call is refused with before anything runs.
const REFUSALS: [&str; 19] = [
    "invalid argument",
    "invalid configuration argument",
    "invalid device",
    "too many resources requested",
    "no kernel image",
    "unsupported toolchain",
    "out of memory",
    "busy or unavailable",
    "stream is capturing",
    "during capture",
    "_NOT_SUPPORTED",
    "_INVALID_",
    "_BAD_PARAM",
    "_ARCH_MISMATCH",
    "BadParm",
    "No valid execution plans",
    "No execution plans support",
    "ncclInvalidUsage",
    "ncclInvalidArgument",
];

pub fn is_device_error(message: &str) -> bool {
    SOURCES.iter().any(|words| message.contains(words))
}

/// The lines that are the error itself. PyTorch adds general advice, which names errors too.
fn own_lines(message: &str) -> impl Iterator<Item = &str> {
    message.lines().filter(|line| is_device_error(line))
}

/// The code of the sticky error that a message tells of.
pub fn sticky_code(message: &str) -> Option<i64> {
    let code_in = |line: &str| STICKY.iter().find(|(_, words)| line.contains(words)).map(|&(code, _)| code);
    own_lines(message).find_map(code_in)
}

/// Whether the call that raised was itself at fault. Other errors may come from work that was queued earlier.
pub fn is_immediate(message: &str) -> bool {
    sticky_code(message).is_none() && own_lines(message).any(|line| REFUSALS.iter().any(|words| line.contains(words)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_is_understood() {
        for (message, code, immediate) in [
            ("CUDA error: uncorrectable ECC error encountered", Some(214), false),
            ("CUDA error: uncorrectable NVLink error detected during the execution", Some(220), false),
            ("CUDA error: tensor memory not completely freed", Some(721), false),
            ("Triton Error [CUDA]: an illegal memory access was encountered", Some(700), false),
            ("HIP error: an illegal memory access was encountered", Some(700), false),
            (
                "NCCL error in: x.cpp:1\nncclUnhandledCudaError: failed.\nCuda failure 716 'misaligned address'",
                Some(716),
                false,
            ),
            ("cuFFT error: CUFFT_EXEC_FAILED", None, false),
            ("cuFFT error: CUFFT_INVALID_SIZE", None, true),
            ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`", None, false),
            ("cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.", None, true),
            ("CUDA error: invalid configuration argument\nCompile to enable device-side assertions.", None, true),
            ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED\nIt may be out of memory.", None, false),
        ] {
            assert_eq!(
                (is_device_error(message), sticky_code(message), is_immediate(message)),
                (true, code, immediate),
                "{message}"
            );
        }
        assert!(!is_device_error("Expected a CUDA tensor") && sticky_code("a misaligned address book").is_none());
    }
}
