//! What a maintainer would ask about a run.

use crate::device::{State, device_facts};
use bytesize::ByteSize;
use gradtape_kernels::KERNELS_VERSION;
use gradtape_recorder::format::Facts;
use std::path::Path;

pub fn describe(state: &State) -> Facts {
    let mut words: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    // The folder of an executable is long, and often a home directory.
    if let Some(program) = words.first_mut() {
        *program = Path::new(program).file_name().unwrap_or_default().to_string_lossy().into_owned();
    }
    // Without its quotes, only the first word of a password would be known for one.
    words.iter_mut().filter(|word| word.contains(' ')).for_each(|word| *word = format!("'{word}'"));
    let general = [
        ("command", words.join(" ")),
        ("os", format!("{} {}", std::env::consts::OS, std::env::consts::ARCH)),
        ("engine.kernels", KERNELS_VERSION.to_string()),
        ("device", state.kernels.name()),
        ("setting.memory_limit", ByteSize(state.allocator.memory().capacity).to_string()),
    ];
    let capacity = (format!("memory.{}", state.kernels.name()), state.allocator.memory().capacity.to_string());
    general
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .chain([capacity])
        .chain(device_facts(&*state.kernels))
        .collect()
}
