//! Errors that the engine raises for a program's own mistake.

use crate::tape::Tape;
use gradtape_debugger::diagnose::Failure;
use gradtape_engine::{DType, Device, Flags, Result, Tensor};

#[track_caller]
fn assert_explains(
    program: impl FnOnce(&Device) -> Result<Tensor>,
    mechanism: &str,
    op: &str,
    words: &[&str],
) -> Failure {
    let (tape, _) = Tape::record_with(Flags::default(), |device| program(device).map(drop).unwrap_err());
    let failure = tape.failure();
    assert_eq!((failure.mechanism, failure.place.op.as_deref()), (mechanism, Some(op)), "{failure:#?}");
    assert!(words.iter().all(|word| failure.explanation.contains(word)), "{}", failure.explanation);
    tape.assert_reproduces();
    failure
}

#[test]
fn an_index_has_its_bound_and_the_op_that_made_it() {
    let line = line!() + 2;
    let program = |device: &Device| {
        let rows = Tensor::from_slice(&[0i64, 3, 1], &[3], device)?.add(2)?;
        Tensor::ones(&[4, 2], DType::F32, device)?.index_select(0, &rows.copy()?)
    };
    let words = ["holds 5, and must be at least 0 and below 4", &format!("aten.add.Scalar at mistakes.rs:{line}")];
    assert_explains(program, "index_out_of_range", "aten.index_select.default", &words);
}

#[test]
fn a_mismatch_names_the_makers_of_its_operands() {
    let product = |shape: &'static [i64], dtype| {
        move |device: &Device| {
            Tensor::ones(&[2, 3], DType::F32, device)?.exp()?.mm(&Tensor::zeros(shape, dtype, device)?.tanh()?)
        }
    };
    let words = ["f32[2, 3], made by aten.exp", "f32[4, 2], made by aten.tanh"];
    assert_explains(product(&[4, 2], DType::F32), "shape_mismatch", "aten.mm.default", &words);
    assert_explains(product(&[3, 2], DType::F64), "dtype_mismatch", "aten.mm.default", &["f64 begins with aten.zeros"]);
}

#[test]
fn the_write_to_a_saved_tensor_is_named_and_not_the_last_one() {
    let line = line!() + 3;
    let program = |device: &Device| {
        let saved = Tensor::ones(&[2, 3], DType::F32, device)?.requiring_grad()?.exp()?;
        saved.add_(1.0)?;
        let later = saved.add(2.0)?;
        later.add_(1.0)?;
        later.tanh()?.sum()?.backward().map(|()| later)
    };
    let failure = assert_explains(program, "modified_in_place", "aten.add_.Scalar", &["that aten.exp.default at"]);
    assert_eq!(failure.place.line, Some(line));
    assert!(!failure.explanation.contains("likeliest"));
}
