//! A report, as its author and its reader need to hear of it.

use super::page::*;
use bytesize::ByteSize;
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_debugger::report::{Report, Values};
use gradtape_debugger::words::counted;
use std::path::Path;

/// In a fence that nothing in the text can close.
fn fenced(page: &mut Page, text: &str) {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    page.line(0, [(PLAIN, &fence), (PLAIN, "text")]);
    text.trim_end().lines().for_each(|line| page.line(0, [(PLAIN, line)]));
    page.line(0, [(PLAIN, &fence)]);
    page.gap();
}

fn say(page: &mut Page, text: &str) {
    page.line(0, [(PLAIN, text)]);
    page.gap();
}

/// Markdown. All text from the trace is in fences.
pub fn issue(report: &Report, diagnosis: &Diagnosis, packed: &Run) -> Page {
    let mut page = Page::default();
    say(&mut page, "### Diagnosis");
    fenced(&mut page, &super::diagnosis::findings(diagnosis).plain());
    say(&mut page, "### To reproduce");
    let name = packed.trace.path.file_name().unwrap_or_default().display().to_string();
    let needs = if report.backend == Some("torch") { "PyTorch, but no" } else { "no GPU, Python," };
    let (size, values) =
        (ByteSize(report.bytes), if report.values == Values::Synthetic { ", on synthetic values" } else { "" });
    say(
        &mut page,
        &match report.reproduced {
            Some(true) if report.repeats_only_the_write => format!(
                "The attached file ({size}) repeats the write{values}. To see autograd refuse it, run the script \
                 that `gradtape export --format python` makes of the file."
            ),
            Some(true) => format!(
                "The attached file ({size}) fails the same way{values}. It needs {needs} model code or data set."
            ),
            _ => format!(
                "The attached file ({size}) has this diagnosis and the run's history. A replay does not show a failure."
            ),
        },
    );
    let mut commands = vec![format!("gradtape diagnose {name}")];
    if let (Some(true), Some(backend)) = (report.reproduced, report.backend) {
        commands.push(format!("gradtape replay {name} --backend {backend}"));
        commands.extend(report.specimen.iter().map(|op| format!("#   runs {op}")));
    }
    fenced(&mut page, &commands.join("\n"));
    say(&mut page, "<details><summary>Environment</summary>");
    let mut facts = Page::default();
    for rank in &packed.ranks {
        let all = [("gradtape", &rank.start.gradtape)]
            .into_iter()
            .chain(rank.environment.iter().map(|(name, it)| (&**name, it)));
        facts.table(0, all.map(|(name, value)| [(PLAIN, name.to_owned()), (PLAIN, value.clone())]));
    }
    fenced(&mut page, &facts.plain());
    page.line(0, [(PLAIN, "</details>")]);
    page
}

pub fn disclosure(report: &Report, path: &Path, no_values: bool) -> Page {
    let mut page = Page::blank_line();
    let proof = match (report.reproduced, no_values && report.values == Values::Synthetic) {
        (Some(true), _) if report.repeats_only_the_write => {
            (PLAIN, "A replay of it repeats the write, but has no autograd to refuse it.")
        }
        (Some(true), true) => (GOOD, "The failure survives synthetic values: a replay of the file fails the same way."),
        (Some(true), false) => (GOOD, "A replay of it fails the same way."),
        (Some(false), true) => (NOTICE, "The failure does not survive synthetic values, so a replay will not show it."),
        (Some(false), false) => (NOTICE, "A replay of it does not show the failure."),
        (None, _) => (PLAIN, "It has no failing op to replay."),
    };
    page.line(0, [(PLAIN, &format!("Wrote {}, {}. ", path.display(), ByteSize(report.bytes))), proof]);
    page.gap();
    page.line(0, [(STRONG, "It discloses")]);
    let size = ByteSize(report.value_bytes);
    let values = match report.values {
        Values::None => "No tensor's values".to_owned(),
        Values::Synthetic => "No tensor's values, only some that are made up from the statistics".to_owned(),
        Values::Recorded if report.specimen.is_empty() => format!("{size} of real values: the weights and the batch"),
        Values::Recorded => {
            format!("{size} of real values, from weights, activations or data. --no-values replaces them")
        }
    };
    let lines =
        format!("{} of your source, with file, module and parameter names", counted(report.source_lines, "line"));
    let ops = format!(
        "Shapes, arguments and any statistics of {}. Those of a single number give it away",
        counted(report.ops, "op")
    );
    let marks = if report.marks > 0 { format!(", and {}", counted(report.marks, "mark")) } else { String::new() };
    let history = format!("The history of loss, gradient norm and memory, any error's message{marks}");
    for item in [&values, &lines, &ops, &history, "Versions, devices and the settings that change results"] {
        page.paragraph(2, (DIM, "- "), item);
    }
    page.paragraph(0, (PLAIN, ""), "Home folders, host names and the command's arguments are left out.");
    page.caveats("Note: ", &report.notes);
    page
}
