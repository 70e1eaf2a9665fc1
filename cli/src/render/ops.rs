use super::diagnosis::{elements_of, type_text};
use super::page::*;
use super::{module_name, op_name, stats_text};
use gradtape_debugger::describe::TensorFacts;
use gradtape_debugger::inspect::{Opened, Operand, Values};
use gradtape_debugger::words::{counted, grouped, number};
use gradtape_debugger::{Node, Place};

const ROWS_SHOWN: u64 = 4;
const COLUMNS_SHOWN: usize = 8;

fn holding(tensor: &TensorFacts) -> Cell {
    let is_bad = tensor.stats.as_ref().is_some_and(|stats| !stats.to_stats().is_finite());
    let text = tensor.stats.as_ref().map(|stats| stats_text(stats, Some(elements_of(tensor))));
    (if is_bad { BAD } else { PLAIN }, text.unwrap_or_default())
}

pub fn ops(step: u64, found: &[Node]) -> Page {
    let mut page = Page::default();
    page.heading(PLAIN, &format!("{} in step {}.", counted(found.len() as u64, "op"), grouped(step)));
    let row = |node: &Node| {
        let (place, result) = (node.place(), node.main_output());
        [
            (DIM, node.id.0.to_string()),
            (DIM, place.phase.to_owned()),
            (STRONG, node.def().name.clone()),
            (PLACE, place.short_line()),
            (PLAIN, module_name(&place).unwrap_or_default()),
            (PLAIN, result.as_ref().map(type_text).unwrap_or_default()),
            node.error
                .as_ref()
                .map(|_| (BAD, "raised".to_owned()))
                .or(result.as_ref().map(holding))
                .unwrap_or_default(),
        ]
    };
    page.table(2, found.iter().map(row));
    page
}

/// A few rows of the last dimension, from the first bad element on or else from the start.
fn corner(page: &mut Page, values: &Values) {
    let (shape, start) = (&values.layout.shape, values.bad.first().copied().unwrap_or(0));
    let width = shape.last().copied().unwrap_or(1).max(1);
    let column = (start % width).min(width.saturating_sub(COLUMNS_SHOWN as u64));
    let rows = (start / width..values.layout.numel() / width).take(ROWS_SHOWN as usize).map(|row| {
        let first = row * width + column;
        let cell = |at: u64| values.get(first + at).filter(|_| column + at < width);
        std::array::from_fn::<_, { COLUMNS_SHOWN + 2 }, _>(|at| match at {
            0 => (
                DIM,
                if shape.is_empty() { String::new() } else { format!("{:?}", values.layout.unravel(first).as_slice()) },
            ),
            1..=COLUMNS_SHOWN => {
                cell(at as u64 - 1).map(|it| (if it.is_finite() { PLAIN } else { BAD }, number(it))).unwrap_or_default()
            }
            _ => (DIM, cell(COLUMNS_SHOWN as u64).map(|_| "...".to_owned()).unwrap_or_default()),
        })
    });
    page.table(6, rows);
    if values.layout.numel() / width > start / width + ROWS_SHOWN {
        page.line(6, [(DIM, "...")]);
    }
    if values.is_exact == Some(false) {
        page.line(6, [(DIM, "These come from a replay, and are not the run's own bits.")]);
    }
}

fn tensors(page: &mut Page, title: &str, operands: &[Operand], opened: &Opened) {
    if !operands.is_empty() {
        page.gap();
        page.line(2, [(STRONG, title)]);
    }
    for operand in operands {
        let (facts, writer) = (&operand.facts, operand.writer.as_ref().map(|it| format!("from op {}", it.event.0)));
        let notes = [facts.label.clone(), writer].map(|note| (DIM, note.unwrap_or_default()));
        let [label, writer] = notes;
        page.table(4, [[(PLACE, operand.name()), (PLAIN, type_text(facts)), holding(facts), label, writer]]);
        opened.values(operand.which).into_iter().for_each(|values| corner(page, values));
    }
}

pub fn op(opened: &Opened) -> Page {
    let (mut page, detail) = (Page::default(), &opened.detail);
    let Place { event, step, phase, .. } = &detail.place;
    page.line(
        0,
        [(STRONG, &detail.name), (PLAIN, &format!(" is op {}, in step {}, {phase}.", event.0, grouped(*step)))],
    );
    page.gap();
    page.source("", &detail.place);
    detail.error.iter().for_each(|error| page.paragraph(2, (BAD, "It raised: "), error));
    if !detail.arguments.is_empty() {
        page.gap();
        page.table(2, detail.arguments.iter().map(|(name, value)| [(DIM, name.clone()), (PLAIN, value.clone())]));
    }
    tensors(&mut page, "Inputs", &detail.inputs, opened);
    tensors(&mut page, "Outputs", &detail.outputs, opened);
    let neighbours = [
        ("Derivative of", detail.forward.as_slice()),
        ("Its backward", &detail.backward),
        ("Read by", &detail.readers),
    ];
    let rows = neighbours.into_iter().flat_map(|(role, places)| places.iter().map(move |place| (role, place)));
    let rows = Vec::from_iter(rows.map(|(role, place)| {
        [
            (DIM, role.to_owned()),
            (DIM, place.event.0.to_string()),
            (PLAIN, op_name(place).to_owned()),
            (PLACE, place.short_line()),
        ]
    }));
    if !rows.is_empty() {
        page.gap();
        page.table(2, rows);
    }
    page.caveats(
        "Not listed: ",
        &Vec::from_iter((detail.unlisted > 0).then(|| counted(detail.unlisted as u64, "more tensor"))),
    );
    page.caveats("No values: ", opened.lacking.as_slice());
    page
}
