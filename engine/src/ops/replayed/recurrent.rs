//! The fused recurrent layers of oneDNN and cuDNN, and CUDA's fused cells.
//!
//! A layer's workspace is its library's secret, so a backward op here runs the layer again.

use super::indexing::{MASKED_SCATTER, MASKED_SELECT};
use super::masks::dropout_factors;
use super::operands::narrow;
use crate::dispatch::{Args, Op, Value, apply, ops};
use crate::error::{ensure, error};
use crate::{DType, Result, Tensor, launch};

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Relu,
    Tanh,
    Lstm,
    Gru,
}

/// The hidden state and an LSTM's cell state, or their gradients. The other cells carry the second along untouched.
type State = [Tensor; 2];

impl Cell {
    fn of(args: &Args) -> Result<Cell> {
        let known = [Cell::Relu, Cell::Tanh, Cell::Lstm, Cell::Gru].get(args.int("mode")? as usize).copied();
        known.ok_or_else(|| error!("there is no such mode"))
    }

    /// From the two projections to the next state, and what the gradient needs, laid out as CUDA's cells do.
    fn step(self, of_input: &Tensor, of_hidden: &Tensor, [hidden, memory]: &State) -> Result<(State, Tensor)> {
        let dtype = of_input.dtype();
        match self {
            Cell::Relu | Cell::Tanh => {
                let sum = of_input.add(of_hidden)?;
                let next = if self == Cell::Relu { sum.relu()? } else { sum.tanh()? };
                Ok(([next.clone(), memory.clone()], next))
            }
            Cell::Lstm => {
                let [i, f, g, o] = of_input.add(of_hidden)?.chunk(1)?;
                let gates = [i.sigmoid()?, f.sigmoid()?, g.tanh()?, o.sigmoid()?];
                let [i, f, g, o] = &gates;
                let memory = launch::compute([i, f, g, memory], dtype, |[i, f, g, memory]| f * memory + i * g)?;
                let hidden = launch::compute([o, &memory], dtype, |[o, memory]| o * memory.tanh())?;
                Ok(([hidden, memory], Tensor::cat(&gates, 1)?))
            }
            Cell::Gru => {
                let ([r, z, n], [hidden_r, hidden_z, hidden_n]) = (of_input.chunk(1)?, of_hidden.chunk(1)?);
                let (r, z) = (r.add(hidden_r)?.sigmoid()?, z.add(hidden_z)?.sigmoid()?);
                let n = n.addcmul(&r, &hidden_n, 1)?.tanh()?;
                let next = launch::compute([&n, &z, hidden], dtype, |[n, z, hidden]| n + z * (hidden - n))?;
                Ok(([next, memory.clone()], Tensor::cat(&[r, z, n, hidden.clone(), hidden_n], 1)?))
            }
        }
    }

    /// The gradients of the two projections, and those of the earlier state that do not pass through them. `memories`
    /// are the cell state before and after.
    fn step_back(
        self,
        [grad, of_memory]: &State,
        saved: &Tensor,
        memories: [&Tensor; 2],
    ) -> Result<([Tensor; 2], State)> {
        let (dtype, none) = (grad.dtype(), grad.zeros_like()?);
        match self {
            Cell::Relu | Cell::Tanh => {
                let sum = launch::compute([grad, saved], dtype, |[grad, y]| match self {
                    Cell::Relu => grad.unless(y.le(0.0), 0.0),
                    _ => grad * (1.0 - y * y),
                })?;
                Ok(([sum.clone(), sum], [none, of_memory.clone()]))
            }
            Cell::Lstm => {
                let ([i, f, g, o], [before, after]) = (saved.chunk(1)?, memories);
                let found = (0..5).map(|_| grad.zeros_like()).collect::<Result<Vec<_>>>()?;
                let inputs = [&i, &f, &g, &o, grad, of_memory, before, after];
                launch::store(
                    std::array::from_fn(|at| &found[at]),
                    inputs,
                    |[i, f, g, o, grad, of_memory, before, after]| {
                        let shown = after.tanh();
                        let total = grad * o * (1.0 - shown * shown) + of_memory;
                        let of_gates =
                            [total * g * (1.0 - i) * i, total * before * (1.0 - f) * f, total * i * (1.0 - g * g)];
                        [of_gates[0], of_gates[1], of_gates[2], grad * shown * (1.0 - o) * o, total * f]
                    },
                )?;
                let of_gates = Tensor::cat(&found[..4], 1)?;
                Ok(([of_gates.clone(), of_gates], [none, found[4].clone()]))
            }
            Cell::Gru => {
                let [r, z, n, hidden, hidden_n] = saved.chunk(1)?;
                let of_n = launch::compute([grad, &z, &n], dtype, |[grad, z, n]| grad * (1.0 - z) * (1.0 - n * n))?;
                let of_z = launch::compute([grad, &z, &n, &hidden], dtype, |[grad, z, n, hidden]| {
                    grad * (hidden - n) * (1.0 - z) * z
                })?;
                let of_r = launch::compute([&of_n, &hidden_n, &r], dtype, |[of_n, hidden_n, r]| {
                    of_n * hidden_n * (1.0 - r) * r
                })?;
                let of_hidden = Tensor::cat(&[of_r.clone(), of_z.clone(), of_n.mul(&r)?], 1)?;
                Ok(([Tensor::cat(&[of_r, of_z, of_n], 1)?, of_hidden], [grad.mul(&z)?, of_memory.clone()]))
            }
        }
    }
}

/// One layer in one direction, run over a sequence of shape `[time, batch, features]`.
struct Pass {
    cell: Cell,
    /// For the input and for the hidden state.
    weights: [Tensor; 2],
    /// Of an LSTM that projects its hidden state: the weight, and at each step what it was applied to.
    projection: Option<(Tensor, Vec<Tensor>)>,
    /// These three are in the order of the walk. There is one more state than steps.
    input: Tensor,
    states: Vec<State>,
    saved: Vec<Tensor>,
    /// Of a packed sequence, `[time, batch, 1]`: whether a sample has that step. If not, its state passes through.
    is_present: Option<Tensor>,
    is_reversed: bool,
}

/// `pair` for the samples that have this step, and for the others `otherwise`, or else zeros.
fn where_present(
    is_present: Option<&Tensor>,
    time: i64,
    pair: [Tensor; 2],
    otherwise: Option<&State>,
) -> Result<[Tensor; 2]> {
    let Some(now) = is_present.map(|all| all.select(0, time)).transpose()? else { return Ok(pair) };
    let pick =
        |at: usize| otherwise.map_or_else(|| now.choose(&pair[at], 0), |other| now.choose(&pair[at], &other[at]));
    Ok([pick(0)?, pick(1)?])
}

impl Pass {
    /// `parameters` are the two weights, the two biases if there are any, and the projection if there is one.
    fn run(
        cell: Cell,
        sequence: (&Tensor, Option<&Tensor>),
        parameters: &[Tensor],
        start: State,
        is_reversed: bool,
    ) -> Result<Pass> {
        let (input, is_present) = sequence;
        let [times, ..] = input.dims::<3>()?;
        let (parameters, mut projection) = match parameters {
            [others @ .., last] if cell == Cell::Lstm && others.len().is_multiple_of(2) => {
                (others, Some((last.clone(), Vec::new())))
            }
            all => (all, None),
        };
        ensure!(input.numel() > 0 && matches!(parameters.len(), 2 | 4), "it takes a sequence, and 2 or 4 parameters");
        let turned = |it: &Tensor| if is_reversed { it.flip(&[0]) } else { Ok(it.clone()) };
        let (input, is_present) = (turned(input)?, is_present.map(turned).transpose()?);
        let (projected, weights) =
            (input.linear(&parameters[0], parameters.get(2))?, [0, 1].map(|at| parameters[at].clone()));
        let (mut states, mut saved) = (vec![start], Vec::new());
        for time in 0..times {
            let state = &states[time as usize];
            let (mut next, kept) =
                cell.step(&projected.select(0, time)?, &state[0].linear(&weights[1], parameters.get(3))?, state)?;
            if let Some((weight, unprojected)) = &mut projection {
                next[0] = unprojected.push_mut(next[0].clone()).linear(weight, None)?;
            }
            states.push(where_present(is_present.as_ref(), time, next, Some(state))?);
            saved.push(kept);
        }
        Ok(Pass { cell, weights, projection, input, states, saved, is_present, is_reversed })
    }

    fn turned(&self, sequence: Tensor) -> Result<Tensor> {
        if self.is_reversed { sequence.flip(&[0]) } else { Ok(sequence) }
    }

    fn hiddens(states: &[State]) -> Result<Tensor> {
        Tensor::stack(&states.iter().map(|[hidden, _]| hidden.clone()).collect::<Vec<_>>(), 0)
    }

    fn output(&self) -> Result<Tensor> {
        self.turned(Pass::hiddens(&self.states[1..])?)
    }

    fn end(&self) -> &State {
        &self.states[self.saved.len()]
    }

    /// The gradients of the input, of the weights, both biases and any projection, and of the first state.
    fn backward(&self, of_output: &Tensor, mut of_state: State) -> Result<(Tensor, Vec<Tensor>, State)> {
        let (of_output, mut of_projections) = (self.turned(of_output.clone())?, [Vec::new(), Vec::new()]);
        let mut of_projection = self.projection.as_ref().map(|(weight, _)| weight.zeros_like()).transpose()?;
        for (time, saved) in self.saved.iter().enumerate().rev() {
            of_state[0] = of_state[0].add(of_output.select(0, time as i64)?)?;
            let memories = [&self.states[time][1], &self.states[time + 1][1]];
            let mut of_step = of_state.clone();
            if let (Some((weight, unprojected)), Some(sum)) = (&self.projection, &mut of_projection) {
                let pair = [of_state[0].clone(), unprojected[time].clone()];
                let [grad, hidden] = where_present(self.is_present.as_ref(), time as i64, pair, None)?;
                (*sum, of_step[0]) = (sum.addmm(&grad.t()?, &hidden)?, grad.mm(weight)?);
            }
            let (of_both, [direct, of_memory]) = self.cell.step_back(&of_step, saved, memories)?;
            let direct = if self.projection.is_some() { of_state[0].zeros_like()? } else { direct };
            let [of_input, of_hidden] = where_present(self.is_present.as_ref(), time as i64, of_both, None)?;
            let of_earlier = [direct.addmm(&of_hidden, &self.weights[1])?, of_memory];
            of_state = where_present(self.is_present.as_ref(), time as i64, of_earlier, Some(&of_state))?;
            of_projections[0].push(of_input);
            of_projections[1].push(of_hidden);
        }
        let [of_input, of_hidden] = of_projections.map(|mut rows| {
            rows.reverse();
            Tensor::cat(&rows, 0)
        });
        let (of_input, of_hidden, earlier) = (of_input?, of_hidden?, Pass::hiddens(&self.states[..self.saved.len()])?);
        let of_parameters = [
            of_input.t()?.mm(&self.input.flatten(0, 1)?)?,
            of_hidden.t()?.mm(&earlier.flatten(0, 1)?)?,
            of_input.sum_dims(&[0], false)?,
            of_hidden.sum_dims(&[0], false)?,
        ];
        let of_parameters = of_parameters.into_iter().chain(of_projection).collect();
        Ok((self.turned(of_input.mm(&self.weights[0])?.view(self.input.shape())?)?, of_parameters, of_state))
    }
}

fn or_zeros(args: &Args, name: &str, like: &Tensor) -> Result<Tensor> {
    args.wide_optional(name)?.map_or_else(|| like.zeros_like(), Ok)
}

fn onednn_pass(args: &Args, parameters: [&str; 4], memory: &str) -> Result<Pass> {
    let parameters = parameters[..if args.flag("has_biases") { 4 } else { 2 }].iter().map(|name| args.wide(name));
    let start = [args.wide("hx_")?, args.wide(memory)?];
    Pass::run(
        Cell::of(args)?,
        (&args.wide("input")?, None),
        &parameters.collect::<Result<Vec<_>>>()?,
        start,
        args.flag("reverse"),
    )
}

fn onednn(args: &Args) -> Result<[Tensor; 3]> {
    let pass = onednn_pass(args, ["weight0", "weight1", "weight2", "weight3"], "cx_")?;
    let [hidden, memory] = pass.end().clone();
    Ok([args.like("input", pass.output()?)?, args.like("hx_", hidden)?, args.like("cx_", memory)?])
}

/// oneDNN gives gradients in `f32` for any dtype.
fn onednn_backward(args: &Args) -> Result<Vec<Tensor>> {
    let pass = onednn_pass(args, ["weight1", "weight2", "weight3", "weight4"], "cx_tmp")?;
    let of_end = [or_zeros(args, "grad_hy", &pass.end()[0])?, or_zeros(args, "grad_cy", &pass.end()[1])?];
    let (of_input, of_parameters, of_start) =
        pass.backward(&or_zeros(args, "grad_output", &args.wide("output")?)?, of_end)?;
    Ok([of_input].into_iter().chain(of_parameters).chain(of_start).collect())
}

/// For a packed sequence, [`Pass::is_present`].
fn presence(args: &Args) -> Result<Option<Tensor>> {
    let sizes = args.ints("batch_sizes")?;
    let Some(&batch) = sizes.first() else { return Ok(None) };
    let samples = Tensor::arange(0, batch, DType::I64, &args.device)?;
    samples.lt(args.indices(&sizes)?.unsqueeze(1)?)?.unsqueeze(2).map(Some)
}

/// From a sequence as cuDNN has it to `[time, batch, features]`.
fn time_first(args: &Args, sequence: Tensor) -> Result<Tensor> {
    match presence(args)? {
        Some(mask) => {
            let shape = [mask.size(0)?, mask.size(1)?, sequence.size(-1)?];
            apply!(MASKED_SCATTER, Tensor::zeros(&shape, sequence.dtype(), &args.device)?, mask, sequence)
        }
        None if args.flag("batch_first") => sequence.transpose(0, 1),
        None => Ok(sequence),
    }
}

/// The reverse, and in the input's dtype.
fn as_given(args: &Args, sequence: Tensor) -> Result<Tensor> {
    let arranged = match presence(args)? {
        Some(mask) => apply!(MASKED_SELECT, &sequence, mask)?.view(&[-1, sequence.size(-1)?])?,
        None => time_first(args, sequence)?,
    };
    args.like("input", arranged)
}

/// What a layer is given of the output of the one below, or the reverse for a gradient.
fn dropped(args: &Args, layer: usize, sequence: Tensor) -> Result<Tensor> {
    if layer == 0 || !args.flag("train") || !args.flag("dropout") {
        return Ok(sequence);
    }
    let given = args.tensor("input")?.shape().split_last().map_or(&[][..], |(_, rows)| rows);
    let shape = [&[args.int("num_layers")?.saturating_sub(1)], given, &[sequence.size(-1)?]].concat();
    match dropout_factors(args, "dropout", &shape, sequence.dtype())? {
        Some(factors) => sequence.mul(time_first(args, factors.select(0, layer as i64 - 1)?)?),
        None => Ok(sequence),
    }
}

/// Every layer and direction in cuDNN's order, and the last layer's output.
fn cudnn_passes(args: &Args) -> Result<(Vec<Pass>, Tensor)> {
    let weights = args.tensors("weight")?.into_iter().map(Tensor::widened).collect::<Result<Vec<_>>>()?;
    let (stride, directions) =
        (args.int("weight_stride0")?.clamp(1, 8) as usize, 1 + usize::from(args.flag("bidirectional")));
    let (hidden, mut sequence) = (args.wide("hx")?, time_first(args, args.wide("input")?)?);
    let (memory, mut passes) = (or_zeros(args, "cx", &hidden)?, Vec::<Pass>::new());
    let is_present = presence(args)?;
    for (number, layer) in weights.chunks(stride * directions).enumerate() {
        let mut outputs = Vec::new();
        sequence = dropped(args, number, sequence)?;
        for (direction, parameters) in layer.chunks(stride).enumerate() {
            let start = [hidden.select(0, passes.len() as i64)?, memory.select(0, passes.len() as i64)?];
            outputs.push(
                passes
                    .push_mut(Pass::run(
                        Cell::of(args)?,
                        (&sequence, is_present.as_ref()),
                        parameters,
                        start,
                        direction == 1,
                    )?)
                    .output()?,
            );
        }
        sequence = Tensor::cat(&outputs, 2)?;
    }
    Ok((passes, sequence))
}

/// One part of each state, for all layers.
fn stacked<'a>(args: &Args, states: impl Iterator<Item = &'a State>, part: usize) -> Result<Tensor> {
    args.like("hx", Tensor::stack(&states.map(|state| state[part].clone()).collect::<Vec<_>>(), 0)?)
}

fn cudnn(args: &Args) -> Result<[Tensor; 3]> {
    let (passes, output) = cudnn_passes(args)?;
    let [hidden, memory] = [0, 1].map(|part| stacked(args, passes.iter().map(Pass::end), part));
    Ok([as_given(args, output)?, hidden?, memory?])
}

fn cudnn_backward(args: &Args) -> Result<Vec<Value>> {
    let ((passes, _), hidden) = (cudnn_passes(args)?, args.wide("hx")?);
    let memory = or_zeros(args, "cx", &hidden)?;
    let (of_hidden, of_memory) = (or_zeros(args, "grad_hy", &hidden)?, or_zeros(args, "grad_cy", &memory)?);
    let mut of_sequence = time_first(args, or_zeros(args, "grad_output", &args.wide("output")?)?)?;
    let (directions, width) = (1 + usize::from(args.flag("bidirectional")), hidden.size(-1)?);
    let (mut found, mut below) = (Vec::new(), None::<Tensor>);
    for (at, pass) in passes.iter().enumerate().rev() {
        let of_output = narrow(&of_sequence, 2, (at % directions) as i64 * width, width)?;
        let of_end = [of_hidden.select(0, at as i64)?, of_memory.select(0, at as i64)?];
        let (of_input, mut of_parameters, of_start) = pass.backward(&of_output, of_end)?;
        if args.int("weight_stride0")? < 4 {
            // It has no biases.
            of_parameters.drain(2..4);
        }
        let sum = below.take().map_or(Ok(of_input.clone()), |other| other.add(&of_input))?;
        if at % directions == 0 {
            of_sequence = dropped(args, at / directions, sum)?
        } else {
            below = Some(sum)
        }
        found.insert(0, (of_parameters, of_start));
    }
    let of_start = |part| stacked(args, found.iter().map(|(_, state)| state), part);
    let mut results = vec![as_given(args, of_sequence)?.into(), of_start(0)?.into()];
    results.push(args.has("cx").then(|| of_start(1)).transpose()?.into());
    for grad in found.iter().filter(|_| args.wants("output_mask", 3)).flat_map(|(of_parameters, _)| of_parameters) {
        results.push(args.like("input", grad.clone())?.into());
    }
    Ok(results)
}

/// The steps that each sample has, time first, and how many samples have each.
fn pack(args: &Args) -> Result<[Tensor; 2]> {
    let (given, lengths) = (args.tensor("input")?, args.tensor("lengths")?);
    ensure!(given.numel() > 0, "an empty tensor cannot be packed");
    let sequence = if args.flag("batch_first") { given.transpose(0, 1)? } else { given.clone() };
    let longest = args.listed("lengths")?.first().copied().unwrap_or(0);
    let sequence = narrow(&sequence, 0, 0, longest)?;
    let is_present = Tensor::arange(0, longest, DType::I64, &args.device)?.unsqueeze(1)?.lt(lengths)?;
    let (features, sizes) = (&sequence.shape()[2.min(sequence.rank())..], is_present.sum_dims(&[1], false)?);
    let mask = is_present.view(&[is_present.shape(), &vec![1; features.len()]].concat())?;
    Ok([apply!(MASKED_SELECT, &sequence, mask)?.view(&[&[-1], features].concat())?, sizes])
}

fn fused_cell(args: &Args, cell: Cell, state: &str) -> Result<Vec<Tensor>> {
    let biased = |gates, bias| args.wide_optional(bias)?.map_or(args.wide(gates), |bias| args.wide(gates)?.add(bias));
    let (of_input, of_hidden) = (biased("input_gates", "input_bias")?, biased("hidden_gates", "hidden_bias")?);
    let ([hidden, memory], saved) = cell.step(&of_input, &of_hidden, &[args.wide(state)?, args.wide(state)?])?;
    let results = if cell == Cell::Lstm { vec![hidden, memory, saved] } else { vec![hidden, saved] };
    results.into_iter().map(|result| args.like(state, result)).collect()
}

fn of_bias(args: &Args, of_gates: &Tensor) -> Result<Option<Tensor>> {
    args.flag("has_bias").then(|| args.like("workspace", of_gates.sum_dims(&[0], false)?)).transpose()
}

fn lstm_cell_backward(args: &Args) -> Result<[Option<Tensor>; 3]> {
    let (before, after) = (args.wide("cx")?, args.wide("cy")?);
    let grads = [or_zeros(args, "grad_hy", &after)?, or_zeros(args, "grad_cy", &after)?];
    let ([of_gates, _], [_, of_memory]) = Cell::Lstm.step_back(&grads, &args.wide("workspace")?, [&before, &after])?;
    Ok([Some(args.like("cx", of_gates.clone())?), Some(args.like("cx", of_memory)?), of_bias(args, &of_gates)?])
}

fn gru_cell_backward(args: &Args) -> Result<[Option<Tensor>; 5]> {
    let grad = args.wide("grad_hy")?;
    let ([of_input, of_hidden], [direct, _]) =
        Cell::Gru.step_back(&[grad.clone(), grad.clone()], &args.wide("workspace")?, [&grad; 2])?;
    let [first, second, third] = [&of_input, &of_hidden, &direct].map(|it| args.like("grad_hy", it.clone()).map(Some));
    Ok([first?, second?, third?, of_bias(args, &of_input)?, of_bias(args, &of_hidden)?])
}

ops! {
    ONEDNN = Op::new(
        "mkldnn_rnn_layer(input, weight0, weight1, weight2, weight3, hx_, cx_, reverse, batch_sizes, mode, \
         hidden_size, num_layers, has_biases, bidirectional, batch_first, train)",
        onednn,
    );

    ONEDNN_BACKWARD = Op::new(
        "mkldnn_rnn_layer_backward(input, weight1, weight2, weight3, weight4, hx_, cx_tmp, output, hy_, cy_, \
         grad_output, grad_hy, grad_cy, reverse, mode, hidden_size, num_layers, has_biases, train, bidirectional, \
         batch_sizes, batch_first, workspace)",
        onednn_backward,
    );

    CUDNN = Op::new(
        "_cudnn_rnn(input, weight, weight_stride0, weight_buf, hx, cx, mode, hidden_size, proj_size, num_layers, \
         batch_first, dropout, train, bidirectional, batch_sizes, dropout_state, *, kept=None)",
        cudnn,
    );

    CUDNN_BACKWARD = Op::new(
        "_cudnn_rnn_backward(input, weight, weight_stride0, weight_buf, hx, cx, output, grad_output, grad_hy, \
         grad_cy, mode, hidden_size, proj_size, num_layers, batch_first, dropout, train, bidirectional, batch_sizes, \
         dropout_state, reserve, output_mask, *, kept=None)",
        cudnn_backward,
    );

    PACK = Op::new("_pack_padded_sequence(input, lengths, batch_first)", pack);

    LSTM_CELL =
        Op::new("_thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None)", |args| {
            fused_cell(args, Cell::Lstm, "cx")
        });

    GRU_CELL =
        Op::new("_thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None)", |args| {
            fused_cell(args, Cell::Gru, "hx")
        });

    LSTM_CELL_BACKWARD = Op::new(
        "_thnn_fused_lstm_cell_backward_impl(grad_hy, grad_cy, cx, cy, workspace, has_bias)",
        lstm_cell_backward,
    );

    GRU_CELL_BACKWARD = Op::new("_thnn_fused_gru_cell_backward(grad_hy, workspace, has_bias)", gru_cell_backward);
}
