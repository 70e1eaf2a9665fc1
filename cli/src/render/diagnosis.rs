use super::page::*;
use super::{memory, module_name, op_name, relative, stats_text};
use gradtape_debugger::describe::TensorFacts;
use gradtape_debugger::diagnose::{Coverage, Diagnosis, Failure, Hop, Remark, Rows, Verdict};
use gradtape_debugger::replay::replayable_steps;
use gradtape_debugger::words::{non_finite, number, series};
use gradtape_debugger::{Place, Run};

/// A longer path shows this many hops at each end.
const HOPS_AT_EACH_END: usize = 4;
const MOST_ELEMENTS: usize = 4;
const MOST_OTHER_FAILURES: usize = 10;

pub(super) fn type_text(tensor: &TensorFacts) -> String {
    format!("{}{:?}", tensor.dtype, tensor.shape)
}

pub(super) fn elements_of(tensor: &TensorFacts) -> u64 {
    tensor.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

fn place_cells(place: &Place) -> [Cell; 4] {
    [
        (DIM, format!("step {}, {}", place.step, place.phase)),
        (PLACE, place.short_line()),
        (PLAIN, module_name(place).unwrap_or_default()),
        (PLAIN, op_name(place).to_owned()),
    ]
}

fn with_last(place: &Place, last: String) -> [Cell; 5] {
    let [moment, line, module, op] = place_cells(place);
    [moment, line, module, op, (PLAIN, last)]
}

fn origin(page: &mut Page, failure: &Failure, coverage: &Coverage) {
    let place = &failure.place;
    let mut moment = format!("step {}", place.step);
    moment.extend(failure.trainer_step.map(|step| format!(" (the optimizer's step {step})")));
    moment.extend(failure.micro_batch.map(|number| format!(", micro-batch {number}")));
    moment.extend((coverage.ranks > 1).then(|| format!(", rank {}", failure.rank)));
    let output = failure.output.as_ref();
    let holds = output.and_then(|output| output.stats.as_ref()).map(|stats| non_finite(&stats.to_stats()));
    let row = [
        (PLAIN, format!("{moment}, {}", place.phase)),
        (STRONG, op_name(place).to_owned()),
        (PLAIN, output.map(type_text).unwrap_or_default()),
        (BAD, holds.unwrap_or_default()),
        (PLAIN, output.and_then(|output| output.label.clone()).unwrap_or_default()),
    ];
    page.table(2, [row]);
    if place.file.is_some() {
        page.gap();
    }
    page.source("", place);
    if let Some(library) = &failure.library {
        page.source("inside ", library);
    }
}

fn evidence(page: &mut Page, failure: &Failure) {
    let row = |name: &str, text: String| [(DIM, name.to_owned()), (PLAIN, text)];
    let mut rows = Vec::new();
    let output = failure.output.as_ref();
    if output.is_some_and(|output| !output.shape.is_empty()) && !failure.elements.is_empty() {
        let mut shown: Vec<_> =
            failure.elements.iter().take(MOST_ELEMENTS).map(|element| format!("{element:?}")).collect();
        let total = output.and_then(|output| output.stats.as_ref()).map_or(0, |stats| stats.to_stats().non_finite());
        shown.extend((total > shown.len() as u64).then(|| format!("{} more", total - shown.len() as u64)));
        rows.push(row("Elements", series(shown)));
    }
    // The explanation names a sample of the data set itself.
    let is_told = |source: &&Rows| source.sample.is_some() && source.batch_row.is_some();
    rows.extend(failure.rows.as_ref().filter(|source| !is_told(source)).map(|source| row("From", source.text())));
    if failure.has_diverged {
        let points: Vec<_> =
            failure.trend.iter().map(|point| format!("{}: {}", point.step, number(point.peak))).collect();
        rows.push(row("Peak by step", points.join(",  ")));
    }
    if !rows.is_empty() {
        page.gap();
        page.table(2, rows);
    }
    if !failure.inputs.is_empty() {
        page.gap();
        page.line(2, [(STRONG, "Its inputs")]);
        let input = |input: &TensorFacts| {
            let stats = input.stats.as_ref().map(|stats| stats_text(stats, Some(elements_of(input))));
            let name = input.argument.clone().unwrap_or_default();
            [
                (DIM, name),
                (PLAIN, type_text(input)),
                (PLAIN, stats.unwrap_or_default()),
                (PLAIN, input.label.clone().unwrap_or_default()),
            ]
        };
        page.table(4, failure.inputs.iter().map(input));
    }
}

fn path(page: &mut Page, hops: &[Hop]) {
    if hops.len() < 2 {
        return;
    }
    let row = |hop: &Hop| with_last(&hop.place, format!("{}{}", hop.holds, if hop.guess { " (a guess)" } else { "" }));
    let mut rows: Vec<_> = hops.iter().map(row).collect();
    if rows.len() > 2 * HOPS_AT_EACH_END + 1 {
        let mut skipped: [Cell; 5] = Default::default();
        skipped[0] = (DIM, format!("... {} more", rows.len() - 2 * HOPS_AT_EACH_END));
        rows.splice(HOPS_AT_EACH_END..rows.len() - HOPS_AT_EACH_END, [skipped]);
    }
    page.gap();
    page.line(2, [(STRONG, "Its path to the harm")]);
    page.table(4, rows);
}

fn remarks(page: &mut Page, title: &str, remarks: &[Remark]) {
    if !remarks.is_empty() {
        page.gap();
        page.line(2, [(NOTICE, title)]);
        page.table(4, remarks.iter().map(|remark| with_last(&remark.place, remark.text.clone())));
    }
}

fn healthy(page: &mut Page, diagnosis: &Diagnosis) {
    page.line(0, [(GOOD, diagnosis.clean_bill()), (PLAIN, " "), (PLAIN, &diagnosis.coverage.harmless_extent())]);
    diagnosis.coverage.losses().iter().for_each(|losses| page.heading(PLAIN, losses));
    diagnosis.memory.iter().for_each(|account| memory::review(page, account));
    remarks(page, "Near misses", &diagnosis.near_misses);
    remarks(page, "NaN and Inf that did no harm", &diagnosis.harmless);
}

/// The trace as it would be typed after a command.
pub(super) fn trace_argument(run: &Run) -> String {
    let mut text = super::quoted(&relative(&run.trace.path));
    text.extend((run.trace.attempts().count() > 1).then(|| format!(" --attempt {}", run.attempt)));
    text
}

fn next_steps(page: &mut Page, diagnosis: &Diagnosis, failure: &Failure, run: &Run) {
    let trace = trace_argument(run);
    let others: Vec<_> = diagnosis.failures.iter().filter(|listed| !listed.shown).collect();
    if !others.is_empty() {
        page.gap();
        page.line(2, [(STRONG, "Other failures")]);
        let rows = others.iter().take(MOST_OTHER_FAILURES);
        page.table(
            4,
            rows.map(|other| {
                [(DIM, other.number.to_string()), (PLACE, other.place.short_line()), (PLAIN, other.harm.clone())]
            }),
        );
    }
    let mut commands = Vec::new();
    let shown = diagnosis.failures.iter().find(|listed| listed.shown).filter(|_| !others.is_empty());
    let which = shown.map(|listed| format!(" --failure {}", listed.number)).unwrap_or_default();
    commands.push((format!("gradtape view {trace}{which}"), "see it in the graph".to_owned()));
    if diagnosis.verdict == Verdict::Suspect {
        commands.push((format!("gradtape layers {trace}"), "see each layer over the run".to_owned()));
        // A file's name comes from the trace, and a shell must find nothing in it to obey.
        let is_plain = |line: &String| line.chars().all(|it| it.is_alphanumeric() || "._-/:".contains(it));
        let line = Some(failure.place.short_line()).filter(is_plain);
        let declared = line.map(|line| format!("gradtape diagnose {trace} --harmless {line}"));
        commands.extend(declared.map(|command| (command, "if this is meant".to_owned())));
    } else if diagnosis.verdict == Verdict::Oom {
        let command = format!("gradtape replay {trace}{which} --memory-limit SIZE");
        commands.push((command, "see whether another device would do".to_owned()));
    } else if !failure.is_absence
        && run.rank(Some(failure.rank)).is_ok_and(|rank| replayable_steps(rank).contains(&failure.place.step))
    {
        let is_narrow = failure.output.as_ref().is_some_and(|output| output.dtype == "f16");
        let wider = (format!("gradtape replay {trace}{which} --dtype f32"), "see whether f32 cures it".to_owned());
        commands.extend((is_narrow && diagnosis.verdict == Verdict::Nonfinite).then_some(wider));
        commands.push((
            format!("gradtape replay {trace}{which}"),
            format!("run step {} again, from the trace alone", failure.place.step),
        ));
    }
    // A report has one rank, so it cannot show that one is missing.
    if !run.is_report() && !failure.is_absence {
        commands.push((
            format!("gradtape report {trace}{which} -o bug.tape"),
            "one small file for a bug report".to_owned(),
        ));
    }
    commands.extend(
        others.first().map(|other| {
            (format!("gradtape diagnose {trace} --failure {}", other.number), "explain another".to_owned())
        }),
    );
    if !commands.is_empty() {
        page.gap();
        page.table(2, commands.into_iter().map(|(command, purpose)| [(PLACE, command), (DIM, purpose)]));
    }
}

/// Without the commands to go on with.
pub(super) fn findings(diagnosis: &Diagnosis) -> Page {
    let mut page = Page::default();
    diagnosis.coverage.unfinished.iter().for_each(|why| page.heading(NOTICE, why));
    match &diagnosis.failure {
        None => healthy(&mut page, diagnosis),
        Some(failure) => {
            let lead = match diagnosis.verdict {
                Verdict::Nonfinite => " It began at:",
                Verdict::Oom if failure.place.op.is_some() => " The op that failed:",
                _ => "",
            };
            let is_suspect = diagnosis.verdict == Verdict::Suspect;
            page.heading(BAD, &format!("{}{}{lead}", if is_suspect { "Suspect. " } else { "" }, failure.harm));
            page.gap();
            match is_suspect {
                true => page.source("", &failure.place),
                false => origin(&mut page, failure, &diagnosis.coverage),
            }
            page.gap();
            page.paragraph(2, (PLAIN, ""), &failure.explanation);
            if let Some(advice) = &failure.advice {
                page.paragraph(2, (GOOD, "Try: "), advice);
            }
            match &diagnosis.memory {
                Some(account) if !is_suspect => memory::account(&mut page, account, failure.cause),
                _ => evidence(&mut page, failure),
            }
            if let Some(account) = diagnosis.memory.as_ref().filter(|_| is_suspect) {
                page.gap();
                memory::review(&mut page, account);
            }
            path(&mut page, &failure.path);
        }
    }
    page
}

pub fn diagnosis(diagnosis: &Diagnosis, run: &Run) -> Page {
    let mut page = findings(diagnosis);
    super::spikes::spikes(&mut page, diagnosis, &trace_argument(run));
    if let Some(failure) = &diagnosis.failure {
        next_steps(&mut page, diagnosis, failure, run);
    } else if let Coverage { steps: 2.., first_loss: Some(first), last_loss: Some(last), .. } = diagnosis.coverage
        && last >= first
    {
        page.gap();
        let layers = format!("gradtape layers {}", trace_argument(run));
        page.table(2, [[(PLACE, layers), (DIM, "the loss did not fall: see each layer over the run".to_owned())]]);
    }
    if !diagnosis.failed_attempts.is_empty() {
        page.gap();
        page.line(2, [(NOTICE, "Other attempts in this trace failed")]);
        let shown = diagnosis.failed_attempts.iter().take(MOST_OTHER_FAILURES);
        page.table(
            4,
            shown.map(|other| [(PLACE, format!("--attempt {}", other.attempt)), (PLAIN, other.harm.clone())]),
        );
    }
    page.caveats("Note: ", &diagnosis.notes);
    page.caveats("Incomplete: ", &diagnosis.missing);
    page
}
