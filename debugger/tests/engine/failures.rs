//! Planted failures are named at their op, module and line, and happen again.

use crate::programs::{BATCH, Mlp, batch, plain};
use crate::tape::Tape;
use gradtape_debugger::diagnose::{Failure, Verdict};
use gradtape_engine::nn::{Embedding, Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Device, ErrorKind, Flags, Result, Tensor};

/// The line that is blamed must be in this file, and end with `// {marker}`.
#[track_caller]
fn assert_blames(failure: &Failure, (step, phase): (u64, &str), op: Option<&str>, module: Option<&str>, marker: &str) {
    let place = &failure.place;
    assert_eq!((place.step, place.phase, place.op.as_deref(), place.module.as_deref()), (step, phase, op, module));
    let mut lines = (1..).zip(include_str!("failures.rs").lines());
    let (number, text) = lines.find(|(_, text)| text.ends_with(&format!("// {marker}"))).unwrap();
    assert_eq!((place.file.as_deref(), place.line), (Some(file!()), Some(number)));
    assert_eq!((place.source.as_deref(), &place.function), (Some(text.trim()), &None));
}

struct Root(Module);

impl Root {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.0.enter::<Self>();
        x.sqrt() // root
    }
}

/// At step 3, the root is taken of `bad`.
fn with_root_of(bad: f64) -> Tape {
    Tape::record(|device| {
        let model = Mlp::small(device)?;
        let root = Root(model.module.child("root"));
        model.train(6, |x, step| root.forward(&model.loss(x)?.mul(0)?.add(if step == 3 { bad } else { 1.0 })?))
    })
}

#[test]
fn a_nan_in_forward() {
    let tape = with_root_of(-1.0);
    assert_blames(&tape.failure(), (3, "forward"), Some("aten.sqrt.default"), Some("root"), "root");
    assert_eq!(tape.failure().mechanism, "out_of_domain");
    tape.assert_reproduces();
    assert_eq!(tape.assert_identical(5).reproduced, None);
}

#[test]
fn a_nan_in_backward() {
    let tape = with_root_of(0.0);
    assert_blames(&tape.failure(), (3, "backward"), Some("aten.div.Tensor"), Some("root"), "root");
    assert_eq!(tape.failure().derivative_of.as_deref(), Some("sqrt"));
    tape.assert_reproduces();
}

/// Adam without an eps divides 0 by 0 for a layer that joins at step 3 with no gradient to speak of.
fn adam_without_eps(frozen_rows: i64, last_rate: f64) -> Tape {
    Tape::record(|device| {
        let root = Module::root(device);
        let (early, late) = (Linear::new(root.child("early"), 4, 1)?, Linear::new(root.child("late"), 4, 1)?);
        let mut optimizer = Adam::new(root.parameters(), 0.01).eps(0.0);
        let zeros = Tensor::zeros(&[frozen_rows, 1024], DType::F64, device)?;
        let frozen = root.with_dtype(DType::F64).parameter("frozen", &zeros)?.detach()?;
        for step in 0..4 {
            let x = batch(step, device)?;
            let row = frozen.embedding(&Tensor::zeros(&[1], DType::I64, device)?)?;
            let loss = early.forward(&x)?.mean()?.add(row.sum()?)?;
            optimizer.zero_grad();
            if step < 3 { loss } else { loss.add(late.forward(&x)?.sum()?.mul(0)?)? }.backward()?;
            optimizer.set_learning_rate(if step < 3 { 0.01 } else { last_rate });
            optimizer.step()?; // update
        }
        Ok(())
    })
}

#[test]
fn a_nan_in_the_optimizer() {
    let tape = adam_without_eps(1, 0.01);
    assert_blames(&tape.failure(), (3, "optimizer"), Some("aten._fused_adam_.default"), None, "update");
    tape.assert_reproduces();
}

#[test]
fn an_unforeseen_nan_in_the_update_of_a_model_too_large_to_copy_is_reached_by_running_on() {
    let replay = adam_without_eps(1025, 0.01).assert_identical(None);
    assert!(replay.reproduced == Some(true) && replay.earlier_ops > 0, "{replay:?}");
}

#[test]
fn a_foreseen_one_replays_from_its_op_unless_the_whole_step_is_asked_for() {
    let tape = adam_without_eps(1025, 1e300);
    assert_blames(&tape.failure(), (3, "optimizer"), Some("aten._fused_adam_.default"), None, "update");
    let (part, whole) = (tape.assert_identical(None), tape.assert_identical(3));
    assert_eq!((part.reproduced, whole.reproduced), (Some(true), Some(true)));
    assert!(part.ops < whole.ops && part.notes[0].ends_with("--step 3 runs it all."), "{part:?}");
}

#[test]
fn a_nan_in_the_data_is_blamed_on_the_line_that_brought_it_in() {
    let tape = Tape::record(|device| {
        let model = Mlp::small(device)?;
        model.train(4, |_, step| {
            let mut values = [0.5f32; 32];
            values[9] = if step == 2 { f32::NAN } else { 1.0 };
            let x = Tensor::from_slice(&values, &BATCH, device)?; // data
            model.loss(&x)
        })
    });
    let failure = tape.failure();
    assert_blames(&failure, (2, "forward"), None, None, "data");
    assert_eq!((failure.mechanism, failure.elements), ("bad_input", vec![vec![2, 1]]));
    assert!(!failure.explanation.contains("PyTorch"), "{}", failure.explanation);
    tape.assert_reproduces();
}

fn failing(kind: ErrorKind, program: impl FnOnce(&Device) -> Result<Vec<f64>>) -> Tape {
    let (tape, outcome) = Tape::record_with(Flags::default(), program);
    assert_eq!(outcome.unwrap_err().kind(), kind);
    assert_eq!(tape.diagnose().verdict, Verdict::Error);
    tape
}

#[test]
fn an_index_out_of_bounds() {
    let tape = failing(ErrorKind::Index, |device| {
        let model = Mlp::small(device)?;
        let table = Embedding::new(model.module.child("table"), 5, BATCH[1])?;
        model.train(9, |_, step| {
            let x = table.forward(&Tensor::from_slice(&[0, step as i64], &[2], device)?)?; // lookup
            model.loss(&x)
        })
    });
    assert_blames(&tape.failure(), (5, "forward"), Some("aten.embedding.default"), Some("table"), "lookup");
    tape.assert_reproduces();
}

#[test]
fn shapes_that_do_not_fit() {
    let tape = failing(ErrorKind::Invalid, |device| {
        let model = Mlp::small(device)?;
        model.train(9, |x, step| model.forward(x)?.view(&[2 + step as i64, -1])?.mean()) // view
    });
    assert_blames(&tape.failure(), (1, "forward"), Some("aten.view.default"), None, "view");
    tape.assert_reproduces();
}

#[test]
fn a_panic_between_steps() {
    let tape = Tape::record_panic(|device| {
        plain(3, device).unwrap();
        panic!("out of data"); // panic
    });
    assert_blames(&tape.failure(), (3, "forward"), None, None, "panic");
    assert_eq!(tape.failure().explanation, "Panic: out of data");
    assert_eq!(tape.assert_identical(None).step, 2);
}

#[test]
fn an_error_that_is_caught_is_no_failure_and_is_raised_again_on_the_way() {
    let tape = Tape::record(|device| {
        let model = Mlp::small(device)?;
        model.train(20, |x, _| {
            assert!(x.mm(&Tensor::ones(&[3, 3], DType::F32, device)?).is_err());
            model.loss(x)
        })
    });
    assert_eq!(tape.diagnose().verdict, Verdict::Healthy);
    assert!(tape.assert_identical(19).earlier_ops > 0);
}
