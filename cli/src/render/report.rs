//! A report, as its author and its reader need to hear of it.

use super::page::*;
use bytesize::ByteSize;
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_debugger::report::{Report, Values, texts};
use gradtape_debugger::words::as_text;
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
    let mut findings = super::diagnosis::findings(diagnosis);
    findings.caveats("Note: ", &diagnosis.notes);
    fenced(&mut page, &findings.plain());
    say(&mut page, "### To reproduce");
    let name = super::quoted(&packed.trace.path.file_name().unwrap_or_default().to_string_lossy());
    let needs = if report.backend == Some("torch") { "PyTorch, but no" } else { "no GPU, Python," };
    let (size, values) =
        (ByteSize(report.bytes), if report.values == Values::Synthetic { ", on made-up values" } else { "" });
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
        commands.extend(report.reproducer.iter().map(|op| format!("#   runs {op}")));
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
    say(&mut page, "</details>");
    say(&mut page, "<details><summary>All other text in the file</summary>");
    for kind in packed.ranks.iter().flat_map(texts) {
        let so_far = page.plain();
        let lines = Vec::from_iter(kind.lines.iter().map(|line| as_text(line)).filter(|line| !so_far.contains(line)));
        if !lines.is_empty() {
            say(&mut page, &format!("{}:", kind.title));
            fenced(&mut page, &lines.join("\n"));
        }
    }
    page.line(0, [(PLAIN, "</details>")]);
    page
}

pub fn disclosure(report: &Report, path: &Path) -> Page {
    let mut page = Page::blank_line();
    let proof = match report.reproduced {
        Some(true) if report.repeats_only_the_write => {
            (PLAIN, "A replay of it repeats the write, but has no autograd to refuse it.")
        }
        Some(true) if report.values == Values::Synthetic => {
            (GOOD, "A replay of it fails the same way, on made-up values.")
        }
        Some(true) => (GOOD, "A replay of it fails the same way."),
        Some(false) => (NOTICE, "A replay of it does not show the failure."),
        None => (PLAIN, "It has no failing op to replay."),
    };
    page.line(0, [(PLAIN, &format!("Wrote {}, {}. ", path.display(), ByteSize(report.bytes))), proof]);
    page.gap();
    page.line(0, [(STRONG, "It discloses")]);
    report.disclosures().iter().for_each(|item| page.paragraph(2, (DIM, "- "), item));
    let rest = "All text in the file is in the Markdown too. API keys, home folders, machines' names and the command's \
        arguments are left out.";
    page.paragraph(0, (PLAIN, ""), rest);
    page.caveats("Note: ", &report.notes);
    page
}
