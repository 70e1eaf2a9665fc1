//! Every op with arbitrary arguments, as a stranger's trace could give them. `PROPTEST_CASES` sets how many calls.

use gradtape_engine::raw::{self, Op, Value};
use gradtape_engine::{Backward, DType, Device, Result, Tensor};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use std::panic::{AssertUnwindSafe, catch_unwind};

const EXTREMES: [i64; 8] = [i64::MIN, i64::MIN + 1, -(1 << 40), 1 << 23, 1 << 31, 1 << 59, i64::MAX - 1, i64::MAX];

/// Draws arguments that mostly suit their parameters and one another, so that calls get past the first check.
struct Stranger {
    runner: TestRunner,
    device: Device,
    shape: Vec<i64>,
    /// Most of its float tensors are complex.
    is_complex: bool,
}

impl Stranger {
    fn draw<S: Strategy>(&mut self, strategy: S) -> S::Value {
        strategy.new_tree(&mut self.runner).expect("nothing is filtered").current()
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.draw(0..count) == 0
    }

    fn int(&mut self) -> i64 {
        if self.one_in(6) { self.draw(select(&EXTREMES)) } else { self.draw(select(&[-2, -1, 0, 0, 1, 1, 1, 2, 3])) }
    }

    fn new_shape(&mut self) -> Vec<i64> {
        let rank = if self.one_in(30) { 64 } else { self.draw(0..5) };
        let mut shape: Vec<_> =
            (0..rank).map(|_| if rank > 4 { 1 } else { self.draw(select(&[0, 1, 2, 2, 2, 3])) }).collect();
        // An empty tensor costs nothing, however large its other sizes are.
        if shape.contains(&0) && self.one_in(2) {
            shape.iter_mut().filter(|size| **size == 3).take(1).for_each(|size| *size = 1 << 40);
        }
        shape
    }

    fn tensor(&mut self, usual: DType) -> Result<Value> {
        let shape = if self.one_in(3) { self.new_shape() } else { self.shape.clone() };
        let dtype = if self.one_in(8) { self.draw(select(&DType::ALL)) } else { usual };
        if self.is_complex && dtype == DType::F32 && !self.one_in(4) {
            let part = Value::from(Tensor::randint(0, 2, &shape, &self.device)?.to_dtype(dtype)?);
            let join = raw::Lowered::new("aten.complex.default", vec![("real", part.clone()), ("imag", part)])?;
            return Ok(join.run(&self.device)?.pop().into());
        }
        let mut tensor = Tensor::randint(0, 2, &shape, &self.device)?.to_dtype(dtype)?;
        match self.draw(0..12) {
            0 => tensor = tensor.transpose(0, -1)?,
            1 => tensor = Tensor::ones(&[], dtype, &self.device)?.expand(&shape)?,
            2 => tensor.fill_(self.int())?,
            _ => {}
        }
        Ok(if dtype.is_float() && !self.one_in(4) { tensor.requiring_grad()?.view(tensor.shape())? } else { tensor }
            .into())
    }

    fn value(&mut self, name: &str) -> Result<Value> {
        let kinds = ["self", "dim", "size", "eps", "dtype", "tensors", "approximate", "keepdim", "none", "index"];
        let name = if self.one_in(12) { self.draw(select(kinds.to_vec())) } else { name };
        Ok(match name {
            "none" => Value::None,
            "approximate" => self.draw(select(&["none", "tanh", ""])).into(),
            "dtype" | "input_dtype" => self.draw(select(&DType::ALL)).into(),
            "mode" if self.one_in(2) => self.draw(select(&["reduced", "complete", "r"])).into(),
            "pivots" | "LU_pivots" | "info" => self.tensor(DType::I32)?,
            "A" | "B" | "LU" | "LU_data" | "input2" | "grid" | "theta" | "real" | "imag" | "scale_a" | "scale_b" => {
                self.tensor(DType::F32)?
            }
            "output_mask" => self.draw(any::<[bool; 3]>()).into(),
            "mask" | "condition" => self.tensor(DType::Bool)?,
            "index" | "indices" | "target" if self.one_in(2) => self.tensor(DType::I64)?,
            "normalized_shape" | "input_sizes" if !self.one_in(4) => self.shape.clone().into(),
            "size" | "step" if self.one_in(3) => self.int().into(),
            "size" | "dims" | "pad" | "repeats" | "stride" | "padding" | "dilation" | "kernel_size" | "split_sizes"
            | "output_padding" | "input_sizes" | "normalized_shape" => {
                (0..self.draw(0..4)).map(|_| self.int()).collect::<Vec<_>>().into()
            }
            "tensors" | "grads" | "exp_avgs" | "exp_avg_sqs" | "max_exp_avg_sqs" | "state_steps" => {
                (0..self.draw(0..3)).map(|_| self.tensor(DType::F32)).collect::<Result<Vec<_>>>()?.into()
            }
            "eps"
            | "p"
            | "alpha"
            | "beta"
            | "momentum"
            | "value"
            | "fill_value"
            | "min"
            | "max"
            | "ord"
            | "scale"
            | "threshold"
            | "lr"
            | "beta1"
            | "beta2"
            | "weight_decay"
            | "negative_slope"
            | "input_scale"
            | "std"
            | "from"
            | "to"
            | "correction"
            | "scale_growth_factor"
            | "scale_backoff_factor" => {
                self.draw(select(&[0.0, 0.5, 1.0, -1.0, 1e300, f64::INFINITY, f64::NAN])).into()
            }
            "self" | "other" | "input" | "weight" | "bias" | "target" | "src" | "source" | "output" | "exponent"
            | "mean" | "rstd" | "found_inf" | "inv_scale" | "growth_tracker" | "self_or_result" => {
                self.tensor(DType::F32)?
            }
            _ if ["grad_", "mat", "batch", "tensor", "running_", "save_"]
                .iter()
                .any(|start| name.starts_with(start))
                || name.ends_with("_weight") =>
            {
                self.tensor(DType::F32)?
            }
            _ => self.int().into(),
        })
    }
}

fn run_and_differentiate(op: &'static Op, device: &Device, values: Vec<Value>) -> Result<()> {
    let (_, mut outputs) = op.run(device, values)?;
    // A view may repeat one element any number of times, and backward would rightly visit them all.
    outputs.retain(|output| output.requires_grad() && output.numel() < 1 << 16);
    Backward::seeded(&outputs, &outputs).create_graph().accumulate().ok();
    Ok(())
}

#[test]
fn no_op_panics_hangs_or_leaks() {
    let (runner, device) = (TestRunner::deterministic(), Device::cpu());
    let mut stranger = Stranger { runner, device, shape: Vec::new(), is_complex: false };
    stranger.device.set_memory_limit(4 << 20);
    let (mut panics, mut accepted, mut calls) = (Vec::new(), 0, 0);
    let twins = raw::ops().filter_map(|op| op.name().rsplit_once('.')).map(|(name, rest)| format!("{name}_.{rest}"));
    let real = raw::ops().chain(twins.filter_map(|name| raw::op(&name))).map(|op| (op, false));
    for (op, is_complex) in real.chain(raw::complex_ops().map(|op| (op, true))) {
        stranger.is_complex = is_complex;
        for _ in 0..stranger.runner.config().cases {
            stranger.shape = stranger.new_shape();
            let values = op.parameters.iter().map(|parameter| stranger.value(parameter.name).unwrap_or(Value::None));
            let values: Vec<_> = values.collect();
            let call = format!("{} on {values:?}", op.name());
            match catch_unwind(AssertUnwindSafe(|| run_and_differentiate(op, &stranger.device, values))) {
                Ok(outcome) => accepted += usize::from(outcome.is_ok()),
                Err(_) => panics.push(call),
            }
            calls += 1;
        }
        assert_eq!(stranger.device.memory().allocated, 0, "{} leaks", op.name());
    }
    assert!(panics.is_empty(), "{panics:#?}");
    assert!(accepted > calls / 5, "only {accepted} of {calls} calls got past the checks");
}
