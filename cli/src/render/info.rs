use super::page::*;
use bytesize::ByteSize;
use gradtape_debugger::Run;
use gradtape_debugger::info::Info;
use gradtape_debugger::words::{counted, number, ranges, series};
use std::time::{Duration, UNIX_EPOCH};

const MOST_MARKS: usize = 10;
/// The end of the year 9999, past which there is no such date to print.
const LAST_SECOND: f64 = 253_402_300_799.0;
/// Facts with these prefixes get a section each, and all others make the first.
const SECTIONS: [(&str, &str); 3] =
    [("package.", "Packages"), ("setting.", "Settings"), ("env.", "Environment variables")];

fn section(page: &mut Page, title: &str, rows: Vec<(String, String)>) {
    if !rows.is_empty() {
        page.gap();
        page.line(0, [(STRONG, title)]);
        page.table(2, rows.into_iter().map(|(name, value)| [(DIM, name), (PLAIN, value)]));
    }
}

fn overview(info: &Info) -> Vec<(&'static str, String)> {
    let started = info.started.filter(|seconds| (0.0..LAST_SECOND).contains(seconds));
    let started =
        started.map(|seconds| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs_f64(seconds)));
    let mut optimizers = info.optimizers.clone();
    optimizers.dedup();
    let rows = [
        (
            "recorded",
            started
                .zip(info.gradtape.as_ref())
                .map(|(time, release)| format!("{time}, for {} s, by gradtape {release}", number(info.seconds))),
        ),
        ("attempt", (info.attempts > 1).then(|| format!("{}, of {} under this path", info.attempt, info.attempts))),
        (
            "holds",
            Some(
                [(info.steps, "step"), (info.ops, "op"), (info.ranks as u64, "rank")]
                    .map(|(count, noun)| counted(count, noun))
                    .join(", "),
            ),
        ),
        ("size", Some(format!("{}, format {}", ByteSize(info.bytes), info.format))),
        ("complete", Some(if info.complete { "yes" } else { "no" }.to_owned())),
        (
            "checksums",
            (!info.verified).then(|| "not all checked, since the trace is large; --verify checks them".to_owned()),
        ),
        ("optimizers", (!optimizers.is_empty()).then(|| series(optimizers))),
        (
            "steps that replay",
            Some(if info.replayable_steps.is_empty() { "none".to_owned() } else { ranges(&info.replayable_steps) }),
        ),
    ];
    rows.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub fn info(info: &Info, run: &Run) -> Page {
    let mut page = Page::default();
    page.line(0, [(STRONG, &run.trace.path.display().to_string())]);
    page.table(2, overview(info).into_iter().map(|(name, value)| [(DIM, name.to_owned()), (PLAIN, value)]));
    let general =
        info.environment.iter().filter(|(name, _)| SECTIONS.iter().all(|(prefix, _)| !name.starts_with(prefix)));
    section(&mut page, "Environment", general.map(|(name, value)| (name.clone(), value.clone())).collect());
    for (prefix, title) in SECTIONS {
        let facts = info
            .environment
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.to_owned(), value.clone())));
        section(&mut page, title, facts.collect());
    }
    let latest = &info.marks[info.marks.len().saturating_sub(MOST_MARKS)..];
    section(
        &mut page,
        "Latest marks",
        latest.iter().map(|mark| (format!("step {}", mark.step), mark.text.clone())).collect(),
    );
    page.caveats("Note: ", &info.notes);
    page.caveats("Incomplete: ", &info.missing);
    page
}
