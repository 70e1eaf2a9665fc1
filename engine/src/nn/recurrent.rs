//! Recurrent layers. They are made of plain ops, so a failure is placed at its time step and gate.

use super::Module;
use super::basic::bound_for;
use crate::context::Context;
use crate::error::ensure;
use crate::{Result, Tensor};

/// What one layer does at one time step: from the input's share of the gates, the hidden state's weight and bias, and
/// the state, to the next state. The first part of a state is the output.
type Cell<const N: usize> = fn(&Tensor, &Tensor, &Tensor, &[Tensor; N]) -> Result<[Tensor; N]>;

#[derive(Clone)]
struct Stack {
    module: Module,
    /// For each layer, the weights for input and hidden state, and their biases.
    layers: Vec<[Tensor; 4]>,
    width: i64,
    dropout: f64,
}

impl Stack {
    fn new(module: Module, inputs: i64, width: i64, layers: usize, gates: i64) -> Result<Stack> {
        ensure!(layers > 0, "{} needs at least one layer", module.path());
        let layer = |number| {
            let drawn = |name, shape: &[i64]| module.uniform(&format!("{name}_l{number}"), shape, bound_for(width));
            let (rows, inputs) = (width.saturating_mul(gates), if number == 0 { inputs } else { width });
            Ok([
                drawn("weight_ih", &[rows, inputs])?,
                drawn("weight_hh", &[rows, width])?,
                drawn("bias_ih", &[rows])?,
                drawn("bias_hh", &[rows])?,
            ])
        };
        Ok(Stack { layers: (0..layers).map(layer).collect::<Result<_>>()?, module, width, dropout: 0.0 })
    }

    /// With `merges_biases`, the input's share of the gates has both biases.
    fn run<const N: usize>(
        &self,
        x: &Tensor,
        start: Option<&[Tensor; N]>,
        merges_biases: bool,
        cell: Cell<N>,
    ) -> Result<(Tensor, [Tensor; N])> {
        let [length, batch, _] = x.dims().map_err(|error| error.within(self.module.path()))?;
        let shape = [self.layers.len() as i64, batch, self.width];
        ensure!(length > 0, "{}: the sequence is empty", self.module.path());
        let fits = start.into_iter().flatten().all(|part| part.shape() == shape);
        ensure!(fits, "{}: the state must have shape {shape:?}, and is {start:?}", self.module.path());
        let (mut sequence, mut ends) = (x.clone(), Vec::new());
        for (number, [input_weight, weight, input_bias, bias]) in (0..).zip(&self.layers) {
            if number > 0 {
                sequence = sequence.dropout(self.module.dropout(self.dropout))?;
            }
            let input_bias = if merges_biases { input_bias.add(bias)? } else { input_bias.clone() };
            let gates = sequence.linear(input_weight, Some(&input_bias))?;
            let weight = weight.autocast_to(Context::current().autocast.unwrap_or(weight.dtype()))?.t()?;
            let mut state = try_each(|part| match start {
                Some(start) => start[part].select(0, number),
                None => Tensor::zeros(&shape[1..], gates.dtype(), x.device()),
            })?;
            let mut outputs = Vec::new();
            for gates in gates.unbind(0)? {
                state = cell(&gates, &weight, bias, &state)?;
                outputs.push(state[0].clone());
            }
            sequence = Tensor::stack(&outputs, 0)?;
            ends.push(state);
        }
        let end = try_each(|part| Tensor::stack(&ends.iter().map(|state| state[part].clone()).collect::<Vec<_>>(), 0))?;
        Ok((sequence, end))
    }
}

fn try_each<const N: usize>(make: impl FnMut(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let parts = (0..N).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

fn lstm_cell(gates: &Tensor, weight: &Tensor, _: &Tensor, [hidden, memory]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
    let [input, forget, candidate, output] = gates.addmm(hidden, weight)?.chunk(1)?;
    let memory = forget.sigmoid()?.mul(memory)?.addcmul(&input.sigmoid()?, &candidate.tanh()?, 1)?;
    Ok([output.sigmoid()?.mul(memory.tanh()?)?, memory])
}

fn gru_cell(gates: &Tensor, weight: &Tensor, bias: &Tensor, [hidden]: &[Tensor; 1]) -> Result<[Tensor; 1]> {
    let [reset, update, candidate] = gates.chunk(1)?;
    let [own_reset, own_update, own_candidate] = bias.addmm(hidden, weight)?.chunk(1)?;
    let candidate = candidate.addcmul(&reset.add(own_reset)?.sigmoid()?, &own_candidate, 1)?.tanh()?;
    Ok([candidate.lerp(hidden, update.add(own_update)?.sigmoid()?)?])
}

/// Layers of long short-term memory, with time as the first dimension.
#[derive(Clone)]
pub struct Lstm(Stack);

impl Lstm {
    /// From vectors of `inputs` to vectors of `width`.
    #[track_caller]
    pub fn new(module: Module, inputs: i64, width: i64, layers: usize) -> Result<Lstm> {
        let _inside = module.build::<Self>();
        Stack::new(module, inputs, width, layers, 4).map(Lstm)
    }

    /// Drops what passes between layers by this chance while training.
    pub fn dropout(self, dropout: f64) -> Lstm {
        Lstm(Stack { dropout, ..self.0 })
    }

    /// From `[length, batch, inputs]` to `[length, batch, width]` and the last state. A state is the hidden and the
    /// cell tensor, each `[layers, batch, width]`. With none given, it starts from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
        let _inside = self.0.module.enter::<Self>();
        self.0.run(x, state, true, lstm_cell)
    }
}

/// Layers of gated recurrent units, with time as the first dimension.
#[derive(Clone)]
pub struct Gru(Stack);

impl Gru {
    /// From vectors of `inputs` to vectors of `width`.
    #[track_caller]
    pub fn new(module: Module, inputs: i64, width: i64, layers: usize) -> Result<Gru> {
        let _inside = module.build::<Self>();
        Stack::new(module, inputs, width, layers, 3).map(Gru)
    }

    /// Drops what passes between layers by this chance while training.
    pub fn dropout(self, dropout: f64) -> Gru {
        Gru(Stack { dropout, ..self.0 })
    }

    /// From `[length, batch, inputs]` to `[length, batch, width]` and the last state, which is
    /// `[layers, batch, width]`. With none given, it starts from zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let _inside = self.0.module.enter::<Self>();
        let (outputs, [state]) = self.0.run(x, state.map(std::array::from_ref), false, gru_cell)?;
        Ok((outputs, state))
    }
}
