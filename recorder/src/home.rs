//! `~` in a path that no shell has expanded.

use std::path::{Path, PathBuf};

pub fn expand_home(path: &Path) -> PathBuf {
    let at_home = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    at_home.unwrap_or_else(|| path.to_owned())
}
