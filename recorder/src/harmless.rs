use crate::format::{NameId, Names};
use std::fmt;

/// A place whose non-finite values the user has declared harmless.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Harmless {
    /// A line anywhere in the op's stack. The file may be any tail of its path.
    Line { file: String, line: u32 },
    /// A module and all below it. A `*` stands for one part of the path.
    Module(String),
}

fn path_parts(path: &str) -> impl Iterator<Item = &str> {
    path.rsplit(['/', '\\']).filter(|part| !matches!(*part, "" | "."))
}

impl Harmless {
    /// `train.py:41` is a line, and anything else a module.
    pub fn parse(text: &str) -> Harmless {
        let text = text.trim();
        match text.rsplit_once(':').and_then(|(file, line)| Some((file.trim(), line.trim().parse().ok()?))) {
            Some((file, line)) => Harmless::Line { file: file.to_owned(), line },
            None => Harmless::Module(text.to_owned()),
        }
    }

    pub fn covers(&self, names: &Names, site: NameId) -> bool {
        match self {
            Harmless::Line { file, line } => names.site_frames(site).any(|frame| {
                let mut parts = path_parts(&frame.file);
                frame.line == *line && path_parts(file).all(|part| parts.next() == Some(part))
            }),
            Harmless::Module(pattern) => names.site_module(site).is_some_and(|module| {
                let mut parts = module.path.split('.');
                pattern.split('.').all(|wanted| parts.next().is_some_and(|part| wanted == "*" || wanted == part))
            }),
        }
    }
}

impl fmt::Display for Harmless {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Harmless::Line { file, line } => write!(f, "{file}:{line}"),
            Harmless::Module(pattern) => f.write_str(pattern),
        }
    }
}
