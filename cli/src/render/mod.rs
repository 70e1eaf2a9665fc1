//! Answers as text for people.

mod devices;
mod diagnosis;
mod diff;
mod info;
mod layers;
mod memory;
mod ops;
mod page;
mod repeated;
mod replay;
mod report;
mod spikes;

pub use devices::{checked, devices};
pub use diagnosis::diagnosis;
pub use diff::diff;
pub use info::info;
pub use layers::layers;
pub use ops::{op, ops};
pub use page::{Page, json};
pub use repeated::repeated;
pub use replay::replay;
pub use report::{disclosure, issue};

use gradtape_debugger::Place;
use gradtape_debugger::describe::StatsFacts;
use gradtape_debugger::words::{counted, non_finite, number};
use page::{BAD, DIM, NOTICE, PLACE, PLAIN};
use std::path::{MAIN_SEPARATOR, Path};

pub fn text(text: &str) -> Page {
    let mut page = Page::default();
    page.heading(PLAIN, text);
    page
}

pub fn demo_stage(why: &str, command: &str) -> Page {
    let mut page = Page::blank_line();
    page.heading(DIM, &format!("# {why}"));
    page.line(0, [(DIM, "$ "), (page::STRONG, command)]);
    page
}

pub fn exported(what: &str, run: &gradtape_debugger::Run) -> Page {
    let mut page = Page::default();
    page.paragraph(0, (PLAIN, ""), what);
    page.caveats("Incomplete: ", &run.missing());
    page
}

pub fn error(message: &str) -> Page {
    let mut page = Page::default();
    page.line(0, [(BAD, "gradtape: "), (PLAIN, message)]);
    page
}

/// What was done, and the commands that go on from it elsewhere, each before its purpose.
pub fn from_your_own_machine(done: &str, commands: impl IntoIterator<Item = (String, &'static str)>) -> Page {
    let mut page = Page::default();
    page.paragraph(0, (PLAIN, ""), done);
    page.gap();
    page.heading(PLAIN, "On your own machine:");
    page.table(2, commands.into_iter().map(|(command, purpose)| [(PLACE, command), (DIM, purpose.to_owned())]));
    page
}

/// A path as it would be typed after a command.
pub fn quoted(path: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || letter == MAIN_SEPARATOR || "/._-:@+".contains(letter);
    match path.chars().all(is_plain) {
        true => path.to_owned(),
        // No name there has a double quote, and cmd knows no other kind.
        false if cfg!(windows) => format!("\"{path}\""),
        false => shlex::try_quote(path).unwrap_or_default().into_owned(),
    }
}

/// Relative to the working directory where it lies below it.
fn relative(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(path).display().to_string()
}

/// A source file, from its package on if it is installed.
fn short_path(path: &str) -> String {
    match path.rsplit_once("-packages") {
        Some((_, inside)) => inside.trim_start_matches(['/', '\\']).to_owned(),
        None => relative(Path::new(path)),
    }
}

fn op_name(place: &Place) -> &str {
    place.op.as_deref().unwrap_or("no op")
}

/// A path that is only a number, as in a `Sequential`, says little without the class.
fn module_name(place: &Place) -> Option<String> {
    let path = place.module.as_ref().filter(|path| !path.is_empty())?;
    let class = place.module_class.as_ref().filter(|_| !path.contains(char::is_alphabetic));
    Some(class.map_or(path.clone(), |class| format!("{class} {path}")))
}

fn stats_text(stats: &StatsFacts, elements: Option<u64>) -> String {
    let stats = stats.to_stats();
    let mut parts = Vec::new();
    if !stats.is_finite() {
        parts.push(non_finite(&stats));
    }
    if elements == Some(0) {
        parts.push("empty".to_owned());
    } else if elements != Some(stats.non_finite()) {
        let (min, max) = (number(stats.min), number(stats.max));
        parts.push(if stats.min == stats.max { min } else { format!("{min} to {max}, rms {}", number(stats.rms)) });
    }
    if stats.zeros > 0 && stats.min != stats.max {
        parts.push(counted(stats.zeros, "zero"));
    }
    parts.join(", ")
}

impl Page {
    /// A place's file and function, and its line of source.
    fn source(&mut self, lead: &str, place: &Place) {
        let (Some(file), Some(line)) = (&place.file, place.line) else { return };
        let function = place.function.as_ref().filter(|name| *name != "<module>").map(|name| format!(", in {name}"));
        let module = module_name(place).map(|path| format!(" (module {path})"));
        let detail = function.unwrap_or_default() + &module.unwrap_or_default();
        self.line(2, [(DIM, lead), (PLACE, &format!("{}:{line}", short_path(file))), (PLAIN, &detail)]);
        if let Some(source) = place.source.as_ref().filter(|source| !source.is_empty()) {
            self.line(2, [(DIM, &format!("{line:>5} | ")), (PLAIN, source.trim_start())]);
        }
    }

    fn caveats(&mut self, label: &str, texts: &[String]) {
        if !texts.is_empty() {
            self.gap();
        }
        for text in texts {
            self.paragraph(0, (NOTICE, label), text);
        }
    }
}
