//! An index or a label out of range.

use super::error::provenance;
use crate::Node;
use crate::diagnose::failure::{Failure, Hop};
use crate::diagnose::findings::error::brings_data;
use crate::diagnose::findings::index::{OutOfRange, Refused, Trail};
use crate::words::{self, number};
use gradtape_kernels::Stats;
use gradtape_ops::Along;

fn whole(value: f64) -> String {
    if value.abs() < 1e15 && value.fract() == 0.0 { (value as i64).to_string() } else { number(value) }
}

fn range_text(stats: Option<Stats>) -> String {
    match stats {
        Some(Stats { min, max, .. }) if min == max => number(words::extreme(min)),
        Some(Stats { min, max, .. }) => format!("{} to {}", number(words::extreme(min)), number(words::extreme(max))),
        None => "unwritten memory".to_owned(),
    }
}

impl Trail<'_> {
    /// Where the value came from, with a space before it.
    pub fn text(&self) -> String {
        let Some((source, output)) = self.writes.first() else { return String::new() };
        let (place, written) = (source.place(), &source.outputs[*output]);
        let (layout, range) = (&written.tensor.layout, range_text(written.stats));
        if brings_data(source) {
            let (line, step) = (place.short_line(), place.step);
            return format!(" It was in the data: the {layout} that came in at {line} in step {step} holds {range}.");
        }
        let given = self.given().map(|stats| format!(", from {}", range_text(Some(stats)))).unwrap_or_default();
        format!(" It comes from {}, which gave {range}{given}.", place.op_at())
    }

    pub fn hops(&self, reader: &Node) -> Vec<Hop> {
        let hops = self.writes.iter().map(|(node, output)| Hop::at(node, range_text(node.outputs[*output].stats)));
        hops.chain([Hop::at(reader, format!("refuses {}", whole(words::extreme(self.value))))]).collect()
    }
}

impl OutOfRange<'_> {
    pub fn text(&self) -> String {
        let [value, least, size] = [words::extreme(self.trail.value), self.valid.start, self.valid.end].map(whole);
        let table = &self.node.inputs[self.table].tensor;
        let bound = match self.indexing.along {
            Along::Rows => "the number of rows".to_owned(),
            Along::Classes => "the number of classes".to_owned(),
            Along::Flat => "the number of elements".to_owned(),
            Along::Dim | Along::Each => format!("the size of dimension {}", self.dim),
        };
        let maker = self.table_maker();
        let origin = provenance(&self.node, table, maker.as_ref()).map(|it| format!(" ({it})")).unwrap_or_default();
        let (argument, layout, source) = (self.indexing.positions, &table.layout, self.trail.text());
        format!(
            "The argument {argument} holds {value}, and must be at least {least} and below {size}, {bound} of the \
             {layout}{origin}.{source}"
        )
    }

    fn advice(&self) -> String {
        let (value, needed) = [0.0, 1.0].map(|more| whole(words::extreme(self.trail.value) + more)).into();
        match (self.indexing.along, self.trail.value < 0.0) {
            (Along::Classes, true) => format!("if {value} marks padding, make it the loss's ignore_index"),
            (Along::Classes, false) => format!(
                "number the classes from 0, give the model at least {needed} outputs, or make {value} the ignore_index"
            ),
            (Along::Rows, false) => format!("give the table at least {needed} rows, or keep the ids below its size"),
            _ => "correct the index where it is made".to_owned(),
        }
    }
}

impl Refused<'_> {
    pub fn describe(&self) -> Failure {
        let (text, advice, path) = match self {
            Refused::ByOp(bad) => (bad.text(), bad.advice(), bad.trail.hops(&bad.node)),
            Refused::ByOneHot(extreme, trail) => {
                let text = format!("The classes hold {}.{}", whole(words::extreme(trail.value)), trail.text());
                (text, "number the classes from 0, and keep them below num_classes".to_owned(), trail.hops(extreme))
            }
        };
        let rows = if let Refused::ByOp(bad) = self { bad.rows() } else { None };
        Failure { path, rows, ..Failure::new("index_out_of_range", text).advising(advice) }
    }
}
