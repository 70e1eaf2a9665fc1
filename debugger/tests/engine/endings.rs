//! Runs that end by no op's doing.

use gradtape_debugger::Run;
use gradtape_debugger::diagnose::{Failure, Question, diagnose};
use gradtape_engine::{DType, Device, Flags, Result, Tensor};
use std::path::Path;

fn recording(trace: &Path) -> (Device, Tensor) {
    let mut flags = Flags::default();
    flags.record = Some(trace.to_owned());
    let device = flags.open().unwrap();
    let x = Tensor::ones(&[2, 3], DType::F32, &device).unwrap();
    (device, x)
}

fn failure_of(program: impl FnOnce(&Path)) -> Option<Failure> {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("run.tape");
    program(&trace);
    let diagnosis = diagnose(&Run::open(&trace, None).unwrap(), &Question::default()).unwrap();
    assert!(diagnosis.coverage.complete);
    diagnosis.failure
}

#[test]
fn a_shape_mistake_outside_any_op_has_its_line() {
    let (line, program) = (line!(), |trace: &Path| -> Result<[i64; 3]> { recording(trace).1.dims() });
    let failure =
        failure_of(|trace| assert!(program(trace).unwrap_err().to_string().contains(&format!(":{line})")))).unwrap();
    assert!(failure.explanation.contains("expected 3 dimensions"), "{failure:?}");
    assert_eq!(failure.place.line, Some(line));
}

#[test]
fn an_error_that_ops_follow_was_handled() {
    let failure = failure_of(|trace| {
        let (_, x) = recording(trace);
        assert!(x.dims::<3>().is_err() && x.sum().is_ok());
    });
    assert!(failure.is_none(), "{failure:?}");
}

#[test]
fn a_handled_error_does_not_hide_a_panic() {
    let failure = failure_of(|trace| {
        let program = || {
            let (_, x) = recording(trace);
            assert!(x.mm(&x).is_ok(), "the real trouble");
        };
        assert!(std::panic::catch_unwind(program).is_err());
    });
    assert!(failure.unwrap().explanation.contains("the real trouble"));
}

#[test]
#[cfg(unix)]
fn exiting_completes_the_trace() {
    if let Some(trace) = std::env::var_os("TRACE_OF_THE_CHILD") {
        let (_device, x) = recording(trace.as_ref());
        std::process::exit(if x.mm(&x).is_err() { 3 } else { 0 });
    }
    let failure = failure_of(|trace| {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let done = child.arg("exiting_completes_the_trace").env("TRACE_OF_THE_CHILD", trace).output().unwrap();
        assert_eq!(done.status.code(), Some(3));
    });
    assert_eq!(failure.unwrap().place.op.as_deref(), Some("aten.mm.default"));
}
