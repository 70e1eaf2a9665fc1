//! What is remembered from one run of the viewer to the next.

use gradtape_debugger::Output;
use gradtape_recorder::remote::Address;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::{env, fs};

const MOST_RECENT: usize = 8;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub recent: Vec<PathBuf>,
    /// `None` follows the system.
    pub dark: Option<bool>,
    #[serde(skip)]
    file: Option<PathBuf>,
}

/// In the system's usual folder for a user's settings.
pub fn settings_file() -> Option<PathBuf> {
    let named = env::var_os(if cfg!(windows) { "APPDATA" } else { "XDG_CONFIG_HOME" }).filter(|it| !it.is_empty());
    let usual = if cfg!(target_os = "macos") { "Library/Application Support" } else { ".config" };
    Some(named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(usual)))?.join("gradtape/viewer.json"))
}

impl Settings {
    pub fn load(file: Option<PathBuf>) -> Settings {
        let saved = file.as_ref().and_then(|file| serde_json::from_slice(&fs::read(file).ok()?).ok());
        Settings { file, ..saved.unwrap_or_default() }
    }

    /// A home that cannot be written, as on many clusters, only means that nothing is remembered.
    pub fn save(&self) {
        if let (Some(file), Ok(text)) = (&self.file, serde_json::to_vec_pretty(self)) {
            let _ = file.parent().map(fs::create_dir_all);
            let _ = Output::new(file, true).and_then(|output| output.write(|file| file.write_all(&text)));
        }
    }

    pub fn remember(&mut self, trace: &Path) {
        let trace = std::path::absolute(trace).ok().filter(|_| Address::of(trace).is_none()).unwrap_or(trace.into());
        self.recent.retain(|known| *known != trace);
        self.recent.insert(0, trace);
        self.recent.truncate(MOST_RECENT);
        self.save();
    }
}
