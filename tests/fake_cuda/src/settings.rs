//! The `FAKE_CUDA_*` variables, which the crate's documentation lists.

use crate::errors::forbid;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::str::FromStr;
use std::sync::LazyLock;

/// A number that applies to one launch.
pub struct Injection {
    value: u32,
    kernel: Option<String>,
    launch: u64,
}

impl FromStr for Injection {
    type Err = ();

    fn from_str(text: &str) -> Result<Injection, ()> {
        let (value, launch) = text.split_once('@').ok_or(())?;
        let (kernel, launch) = launch.split_once(':').map_or((None, launch), |(name, n)| (Some(name.to_owned()), n));
        Ok(Injection { value: value.parse().map_err(drop)?, kernel, launch: launch.parse().map_err(drop)? })
    }
}

impl Injection {
    pub fn at(&self, in_process: u64, kernel: &str, of_kernel: u64) -> Option<u32> {
        let number = self.kernel.as_ref().map_or(Some(in_process), |name| (name == kernel).then_some(of_kernel));
        (number == Some(self.launch)).then_some(self.value)
    }
}

pub struct Settings {
    pub devices: usize,
    pub init_error: u32,
    pub memory: usize,
    pub lag: usize,
    pub shares_main_memory: bool,
    pub fault: Option<Injection>,
    pub sticky: Option<bool>,
    pub refuse: Option<Injection>,
    pub flip: Option<Injection>,
    pub unfused_device: Option<usize>,
    log: Option<File>,
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(format!("FAKE_CUDA_{name}")).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| forbid(&format!("FAKE_CUDA_{name} cannot be {text}"))))
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    devices: variable("DEVICES").unwrap_or(1),
    init_error: variable("INIT_ERROR").unwrap_or(0),
    memory: variable("MEMORY").unwrap_or(1 << 30),
    lag: variable("LAG").unwrap_or(64),
    shares_main_memory: variable("SHARES_MAIN_MEMORY").unwrap_or(false),
    fault: variable("FAULT"),
    sticky: variable("STICKY"),
    refuse: variable("REFUSE"),
    flip: variable("FLIP"),
    unfused_device: variable("UNFUSED_DEVICE"),
    log: variable("LOG").map(|path: String| {
        let file = OpenOptions::new().create(true).append(true).open(&path);
        file.unwrap_or_else(|error| forbid(&format!("cannot open {path}: {error}")))
    }),
});

pub fn log(line: std::fmt::Arguments) {
    if let Some(mut file) = SETTINGS.log.as_ref() {
        // One write, so that a reader never sees half of a line.
        let written = file.write_all(format!("{line}\n").as_bytes());
        written.unwrap_or_else(|error| forbid(&format!("cannot write the log: {error}")));
    }
}
