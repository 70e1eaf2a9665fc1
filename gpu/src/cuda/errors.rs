//! CUDA's errors by the words that PyTorch passes on, since its exceptions may have nothing else.

/// The ones after which a context is lost: each code, and part of the driver's text for it.
const STICKY: [(i64, &str); 10] = [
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
];

/// The code of the sticky error that a message tells of.
pub fn sticky_code(message: &str) -> Option<i64> {
    let first_line = message.lines().find(|line| line.contains("CUDA"))?;
    STICKY.iter().find(|(_, words)| first_line.contains(words)).map(|&(code, _)| code)
}
