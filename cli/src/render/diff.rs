use super::diagnosis::{trace_argument, type_text};
use super::page::*;
use super::{op_name, stats_text};
use gradtape_debugger::Run;
use gradtape_debugger::diff::{Diff, Fact, Kind, Likeness, Parting, Side};
use gradtape_debugger::words::counted;

fn side_row(name: &str, side: &Side) -> [Cell; 6] {
    let tensor = side.tensor.as_ref();
    let stats = tensor.and_then(|tensor| tensor.stats.as_ref());
    [
        (DIM, name.to_owned()),
        (STRONG, op_name(&side.place).to_owned()),
        (PLACE, side.place.short_line()),
        (PLAIN, tensor.map(type_text).unwrap_or_default()),
        (PLAIN, stats.map(|stats| stats_text(stats, None)).unwrap_or_default()),
        (DIM, side.place.op.as_ref().map(|_| format!("op {}", side.place.event.0)).unwrap_or_default()),
    ]
}

fn parting(page: &mut Page, parting: &Parting) {
    page.gap();
    page.source("", &parting.place);
    page.gap();
    let sides = [("A", &parting.a), ("B", &parting.b)];
    page.table(2, sides.into_iter().filter_map(|(name, side)| Some(side_row(name, side.as_ref()?))));
    page.gap();
    page.paragraph(2, (PLAIN, ""), &parting.explanation);
}

fn environments(page: &mut Page, facts: &[Fact]) {
    page.gap();
    if facts.is_empty() {
        return page.line(2, [(PLAIN, "The recorded environments are the same.")]);
    }
    page.line(2, [(STRONG, "What differs in the environments")]);
    let row = |name: &str, run: &str, value: &Option<String>| {
        [(DIM, name.to_owned()), (DIM, run.to_owned()), (PLAIN, value.clone().unwrap_or("(none)".to_owned()))]
    };
    page.table(4, facts.iter().flat_map(|fact| [row(&fact.name, "A", &fact.a), row("", "B", &fact.b)]));
}

pub fn diff(diff: &Diff, runs: [&Run; 2], is_tolerant: bool) -> Page {
    let mut page = Page::default();
    let ops = counted(diff.agreed, "op");
    let moment = diff.parting.as_ref().map(|Parting { place, rank, .. }| {
        let rank = if runs[0].ranks.len() > 1 { format!(", rank {rank}") } else { String::new() };
        format!("step {}, {}{rank}", place.step, place.phase)
    });
    let moment = moment.unwrap_or_default();
    let (style, word, text) = match diff.result {
        Likeness::Identical => (GOOD, "Identical.", format!(" The runs gave the same bits in {ops}.")),
        Likeness::Close => {
            (GOOD, "Close.", format!(" The runs agree within the tolerance in {ops}. They first differ at {moment}."))
        }
        Likeness::Different => (BAD, "Different.", format!(" The runs part at {moment}. {ops} agreed.")),
    };
    page.line(0, [(style, word), (PLAIN, &text)]);
    for ((name, run), unpaired) in ["A is ", "B is "].into_iter().zip(runs).zip(diff.unpaired) {
        let own = if unpaired > 0 { format!(", with {} of its own", counted(unpaired, "op")) } else { String::new() };
        page.line(0, [(DIM, name), (PLAIN, &trace_argument(run)), (DIM, &own)]);
    }
    if let Some(first) = &diff.parting {
        parting(&mut page, first);
        if !is_tolerant && matches!(first.kind, Kind::Output | Kind::Formula | Kind::Op) {
            page.paragraph(2, (GOOD, "Try: "), "--tolerance auto, to see where they part by more than rounding");
        }
    }
    environments(&mut page, &diff.environment);
    page.caveats("Note: ", &diff.notes);
    page
}
