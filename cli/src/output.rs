//! How every command answers: its exit code, its page or JSON, and its progress.

use crate::render::{self, Page};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use std::io::{self, Write};
use std::time::Duration;

pub const FINDING: i32 = 1;
pub const CANNOT_ANSWER: i32 = 2;

pub fn complain(error: &anyhow::Error) {
    let _ = render::error(&format!("{error:#}")).write_to(io::stderr());
}

pub fn answer(json: bool, value: &impl Serialize, page: impl FnOnce() -> Page) -> Result<()> {
    let page = (!json).then(page);
    gradtape_recorder::remote::check_connections()?;
    printed(match page {
        None => writeln!(io::stdout(), "{}", render::json(value)?),
        Some(page) => page.write_to(io::stdout()),
    })
}

/// A reader such as `head` may leave early, which changes nothing about the answer.
pub fn printed(written: io::Result<()>) -> Result<()> {
    Ok(written.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?)
}

/// Shown only on a terminal, and gone when dropped.
pub fn progress_bar(message: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {msg} {bar:30} {percent}%").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::no_length().with_style(style).with_message(message).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

pub fn moving(bar: &ProgressBar) -> impl Fn(u64, u64) {
    |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}
