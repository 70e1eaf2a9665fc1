//! One recorded op with its inputs' values, cut loose from its trace so that it can be shrunk.

use super::array::{Array, narrow};
use crate::Node;
use crate::node::{DROPOUT_RATES, dense_bytes, written_input};
use gradtape_kernels::Layout;
use gradtape_recorder::format::{Arg, Names, Op};
use std::ops::Range;

/// Something about an op that has a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Axis {
    Input(usize, usize),
    Output(usize, usize),
    /// A whole number among the arguments, by its token.
    Number(usize),
}

#[derive(Clone)]
pub(super) struct Piece<'r> {
    pub node: Node<'r>,
    /// Its tensors are still views of the recording's storages.
    pub op: Op,
    /// For each input that is read.
    pub values: Vec<Option<Array>>,
}

/// Where the value that begins at a token ends.
fn end_of_value(tokens: &[Arg], mut at: usize) -> usize {
    let mut pending = 1u64;
    while let (true, Some(token)) = (pending > 0, tokens.get(at)) {
        pending += match token {
            Arg::List(count) => u64::from(*count),
            Arg::Sparse(_) => 3,
            _ => 0,
        };
        (pending, at) = (pending - 1, at + 1);
    }
    at
}

/// Each argument's parameter, and where its value lies among the op's tokens.
pub(super) fn argument_spans<'n>(op: &Op, names: &'n Names) -> Vec<(&'n str, Range<usize>)> {
    let mut parameters = names.site_op(op.site).into_iter().flat_map(|def| &def.parameters);
    let (mut spans, mut at) = (Vec::new(), 0);
    while let Some(&token) = op.args.get(at) {
        let (name, start) = match token {
            Arg::Keyword(name) => (names.text(name), at + 1),
            _ => (parameters.next().map(String::as_str), at),
        };
        at = end_of_value(&op.args, start);
        spans.push((name.unwrap_or(""), start..at));
    }
    spans
}

impl<'r> Piece<'r> {
    /// A dropout mask inside the op would fit no cut, so the piece must fail without it.
    pub fn new(node: Node<'r>, values: Vec<Option<Array>>) -> Piece<'r> {
        let mut op = (*node).clone();
        for (name, span) in argument_spans(&op, &node.rank.names) {
            if DROPOUT_RATES.contains(&name) && node.has_hidden_dropout() {
                op.args[span].fill(Arg::Float(0.0));
            }
        }
        Piece { node, op, values }
    }

    /// The input that an output is, if the op wrote it in place.
    pub fn input_behind(&self, output: usize) -> Option<usize> {
        written_input(&self.op, &self.op.outputs[output])
    }

    pub fn axis_of(&self, output: usize, dimension: usize) -> Axis {
        self.input_behind(output).map_or(Axis::Output(output, dimension), |input| Axis::Input(input, dimension))
    }

    pub fn axes(&self) -> Vec<(Axis, u64)> {
        let of = |layout: &Layout| layout.shape.clone().into_iter().enumerate();
        let inputs = self.op.inputs.iter().enumerate().flat_map(|(index, input)| {
            of(&input.tensor.layout).map(move |(dimension, size)| (Axis::Input(index, dimension), size))
        });
        let fresh = self.op.outputs.iter().enumerate().filter(|&(index, _)| self.input_behind(index).is_none());
        let outputs = fresh.flat_map(|(index, output)| {
            of(&output.tensor.layout).map(move |(dimension, size)| (Axis::Output(index, dimension), size))
        });
        let numbers = self.op.args.iter().enumerate().filter_map(|(at, token)| match *token {
            Arg::Int(number) => Some((Axis::Number(at), u64::try_from(number).ok()?)),
            _ => None,
        });
        inputs.chain(outputs).chain(numbers).collect()
    }

    pub fn narrowed(&self, axes: &[Axis], part: &Range<u64>) -> Self {
        let mut piece = self.clone();
        for &axis in axes {
            match axis {
                Axis::Input(index, dimension) => {
                    narrow(&mut piece.op.inputs[index].tensor.layout, dimension, part);
                    piece.values[index].iter_mut().for_each(|values| narrow(&mut values.layout, dimension, part));
                    for output in (0..self.op.outputs.len()).filter(|&output| self.input_behind(output) == Some(index))
                    {
                        narrow(&mut piece.op.outputs[output].tensor.layout, dimension, part);
                    }
                }
                Axis::Output(index, dimension) => narrow(&mut piece.op.outputs[index].tensor.layout, dimension, part),
                Axis::Number(at) => piece.op.args[at] = Arg::Int((part.end - part.start) as i64),
            }
        }
        piece
    }

    /// For an op over lists of tensors, only the entry of one output. Returns that output's new place.
    pub fn keep_entry_of(&mut self, output: usize) -> usize {
        let Some(entry) = self.op.outputs.get(output).and_then(|output| output.list_index) else { return output };
        let entries =
            self.op.inputs.iter().filter_map(|input| input.list_index).max().map_or(0, |last| last.saturating_add(1));
        let (tokens, mut at) = (std::mem::take(&mut self.op.args), 0);
        while at < tokens.len() {
            let (end, mut kept) = (end_of_value(&tokens, at), at);
            if tokens[at] == Arg::List(entries) {
                kept = (0..entry.min(entries)).fold(at + 1, |start, _| end_of_value(&tokens, start));
                self.op.args.push(Arg::List(1));
            }
            self.op.args.extend(&tokens[kept..end_of_value(&tokens, kept)]);
            at = end;
        }
        let is_kept = |own: Option<u32>| own.is_none_or(|own| own == entry);
        let mut stays = self.op.inputs.iter().map(|input| is_kept(input.list_index));
        self.values.retain(|_| stays.next().unwrap_or(false));
        let place = self.op.outputs[..output].iter().filter(|output| is_kept(output.list_index)).count();
        self.op.inputs.retain(|input| is_kept(input.list_index));
        self.op.outputs.retain(|output| is_kept(output.list_index));
        self.op.inputs.iter_mut().for_each(|input| input.list_index = input.list_index.and(Some(0)));
        self.op.outputs.iter_mut().for_each(|output| output.list_index = output.list_index.and(Some(0)));
        place
    }

    /// What its values would take in a report.
    pub fn bytes(&self) -> u64 {
        let stored = self.values.iter().flatten().filter(|values| !values.is_filled());
        crate::memory::total(stored.map(|values| dense_bytes(&values.layout)))
    }
}
