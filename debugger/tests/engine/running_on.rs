//! Any step replays, whether or not it has a keyframe.

use crate::programs::{BATCH, Mlp, batch, plain};
use crate::tape::Tape;
use gradtape_debugger::Node;
use gradtape_debugger::diagnose::Verdict;
use gradtape_debugger::info::info;
use gradtape_debugger::replay::{Cursor, EngineBackend, Operand};
use gradtape_engine::nn::{BatchNorm, Module};
use gradtape_engine::optim::{AdaHessian, Adam, GradScaler, Optimizer, Sgd, clip_grad_norm};
use gradtape_engine::{Backward, DType, Device, Flags, Result, Tensor, autocast, checkpoint, no_grad};
use gradtape_recorder::format::{Event, Summary};

#[track_caller]
fn assert_every_step_replays(tape: &Tape, steps: u64) {
    assert_eq!(tape.diagnose().verdict, Verdict::Healthy);
    assert_eq!(tape.steps(), Vec::from_iter(0..steps));
    for step in 0..steps {
        tape.assert_identical(step);
    }
}

fn keeping(bytes: u64) -> Flags {
    let mut flags = Flags::default();
    flags.keep_batches = Some(bytes);
    flags
}

#[test]
fn dropout_and_adam_on_batches_from_outside() {
    let tape = Tape::record(|device| plain(6, device));
    assert_every_step_replays(&tape, 6);
    let (second, last) = (tape.assert_identical(1), tape.assert_identical(None));
    assert_eq!((last.step, last.ops, last.reproduced), (5, second.ops, None));
    assert_ne!(last.digest, second.digest);
    let error = tape.replay(6).unwrap_err().to_string();
    assert_eq!(error, "the run ended before step 6; steps 0 to 5 can be replayed");
}

fn mixed_precision(device: &Device) -> Result<Vec<f64>> {
    let model = Mlp::small(device)?;
    let mut optimizer = Adam::adamw(model.module.parameters(), 0.01);
    let mut scaler = GradScaler::new(device, (1 << 18).into())?.growth_interval(2);
    let mut losses = Vec::new();
    for round in 0..12 {
        optimizer.zero_grad();
        for part in 0..2 {
            let (own, x) = (model.clone(), batch(2 * round + part, device)?);
            let loss = autocast(DType::F16, || checkpoint(&[x], move |inputs| own.loss(&inputs[0])))?;
            scaler.scale(&loss)?.backward()?;
            losses.push(loss.item()?);
        }
        scaler.unscale(&mut optimizer)?;
        clip_grad_norm(&model.module.parameters(), 1.0)?;
        scaler.step(&mut optimizer)?;
        scaler.update()?;
    }
    Ok(losses)
}

#[test]
fn accumulation_with_a_scaler_and_checkpointing() {
    let tape = Tape::record(mixed_precision);
    let coverage = tape.diagnose().coverage;
    assert!(coverage.skipped_updates > 0 && coverage.steps > 3, "{coverage:?}");
    assert_eq!(coverage.skipped_updates + coverage.steps, 12);
    for step in 0..coverage.steps {
        tape.assert_identical(step);
    }
}

#[test]
fn recording_changes_no_result() {
    let outcome = |device: &Device| (mixed_precision(device).unwrap(), device.memory().peak_allocated);
    assert_eq!(Tape::record_with(Flags::default(), outcome).1, outcome(&Device::cpu()));
}

#[test]
fn two_optimizers_a_data_set_validation_and_second_derivatives() {
    let tape = Tape::record(|device| {
        let root = Module::root(device);
        let (first, second) = (Mlp::new(root.child("first"), 8)?, Mlp::new(root.child("second"), 8)?);
        let norm = BatchNorm::new(root.child("norm"), BATCH[1])?;
        let data = Tensor::cat(&(0..8).map(|number| batch(number, device)).collect::<Result<Vec<_>>>()?, 0)?;
        let held_out = batch(99, device)?;
        let mut sgd = Sgd::new(first.module.parameters(), 0.01).momentum(0.9);
        let mut hessian = AdaHessian::new(second.module.parameters(), 0.01);
        for step in 0..5 {
            let x = data.slice(0, 8 * step..8 * step + 8)?;
            sgd.zero_grad();
            first.loss(&norm.forward(&x)?)?.backward()?;
            sgd.step()?;
            hessian.zero_grad();
            Backward::new(&second.loss(&x)?).create_graph().accumulate()?;
            hessian.step()?;
            if step >= 2 {
                no_grad(|| first.loss(&held_out)?.add(first.loss(&held_out)?)?.item())?;
            }
        }
        Ok(())
    });
    assert_every_step_replays(&tape, 6);
}

#[test]
fn updates_by_hand() {
    let tape = Tape::record(|device| {
        let weight = Tensor::randn(&[4, 1], DType::F32, device)?.requiring_grad()?;
        (0..4).try_for_each(|step| {
            let loss = batch(step, device)?.dropout(0.5)?.mm(&weight)?.pow(2)?.mean()?;
            let gradient = Backward::new(&loss).gradients(std::slice::from_ref(&weight))?;
            no_grad(|| weight.add_scaled_(&gradient[0], -0.01))
        })
    });
    assert_every_step_replays(&tape, 4);
}

#[test]
fn a_model_that_is_called_once_and_dropped() {
    let tape = Tape::record(|device| no_grad(|| Mlp::small(device)?.loss(&batch(0, device)?)?.item()));
    assert_every_step_replays(&tape, 1);
}

#[test]
fn a_replay_begins_at_the_latest_keyframe_and_its_digest_does_not_depend_on_that() {
    let record = |kept_step| {
        Tape::record(|device| {
            let model = Mlp::small(device)?;
            model.train(8, |x, step| {
                // A new kind of non-finite value gives its step a keyframe.
                x.mul(0)?.sub(i64::from(step == kept_step))?.sqrt()?;
                model.loss(x)
            })
        })
    };
    let (early, late) = (record(2), record(4));
    assert_every_step_replays(&late, 8);
    let (own, far, near) = (late.assert_identical(4), early.assert_identical(7), late.assert_identical(7));
    assert_eq!((own.from_step, own.earlier_ops), (4, 0));
    assert!(far.from_step >= 2 && near.from_step >= 4);
    assert_eq!(near.earlier_ops, (7 - near.from_step) * near.ops);
    assert_eq!(far.digest, near.digest);
}

#[test]
fn parameters_are_stored_once_and_a_batch_that_comes_round_again_too() {
    let (tape, outcome) = Tape::record_with(keeping(20_000), |device| {
        let model = Mlp::new(Module::root(device), 1024)?;
        let same: Vec<_> = (0..2048).map(|at| (at as f32).sin()).collect();
        model.train(10, |x, _| model.loss(x)?.add(Tensor::from_slice(&same, &[-1], device)?.mean()?))
    });
    outcome.unwrap();
    assert_eq!(tape.steps().len(), 10);
    let (rank, parameter_bytes) = (&tape.open().ranks[0], 11 * 1024 * 4);
    let stored: usize = (0..).map_while(|id| rank.block(id)).map(|block| block.len()).sum();
    assert!(stored < parameter_bytes * 3 * rank.keyframes.len() - parameter_bytes, "{stored}");
}

#[test]
fn batches_that_outgrow_their_budget_are_told_of() {
    let (tape, losses) = Tape::record_with(keeping(700), |device| plain(8, device));
    assert_eq!(losses.unwrap(), plain(8, &Device::cpu()).unwrap());
    assert_eq!(tape.steps()[..4], [0, 1, 2, 3]);
    tape.assert_identical(3);
    let why =
        "The batches outgrew their 700 B at step 4. To keep more, record with a larger --keep-batches or --max-size.";
    assert_eq!(info(&tape.open()).notes, [why]);
    let error = tape.replay(4).unwrap_err().to_string();
    assert_eq!(error, format!("step 4 was not saved; steps 0 to 3 can be replayed. {why}"));
}

#[test]
fn a_failure_after_the_budget_has_its_own_keyframe() {
    let (tape, _) = Tape::record_with(keeping(0), |device| {
        let model = Mlp::small(device)?;
        model.train(6, |x, step| model.loss(x)?.mul(if step == 4 { -1 } else { 1 })?.sqrt())
    });
    assert_eq!(tape.steps(), [0, 4]);
    tape.assert_reproduces();
}

#[test]
fn a_step_that_is_asked_for_and_a_spike_have_their_own_keyframes() {
    let (tape, losses) = Tape::record_with(keeping(0), |device| {
        let model = Mlp::small(device)?;
        model.train(12, |x, step| {
            if step == 3 {
                device.keep();
            }
            model.loss(x)?.mul(if step == 10 { 1000 } else { 1 })
        })
    });
    losses.unwrap();
    let diagnosis = tape.diagnose();
    assert_eq!(diagnosis.verdict, Verdict::Healthy);
    assert_eq!(Vec::from_iter(diagnosis.spikes.iter().map(|spike| (spike.step, spike.replayable))), [(10, true)]);
    assert_eq!(tape.steps(), [0, 3, 10]);
    tape.assert_identical(3);
    tape.assert_identical(10);
}

#[test]
fn a_killed_run_replays_as_far_as_it_was_written() {
    let tape = Tape::record(|device| plain(6, device));
    let fourth = tape.open().ranks[0].steps.events_in(3).unwrap();
    let (whole, killed_at) = (tape.assert_identical(3), fourth.start.0.midpoint(fourth.end.0));
    tape.edit::<Event>(|id, _| id < killed_at);
    let mut first_lost = u64::MAX;
    tape.edit::<Summary>(|id, record| {
        if matches!(record, Summary::Pass(pass) if pass.end_event.0 > killed_at) {
            first_lost = first_lost.min(id);
        }
        id < first_lost
    });
    assert_every_step_replays(&tape, 4);
    assert!(tape.assert_identical(None).ops < whole.ops);
}

#[test]
fn a_tensor_of_a_step_without_a_keyframe_has_its_values() {
    let (tape, losses) = Tape::record_with(Flags::default(), |device| plain(4, device).unwrap());
    let run = tape.open();
    let mut ops = Node::all_in(&run.ranks[0], run.ranks[0].steps.events_in(3).unwrap());
    let loss = ops.find(|node| node.base_name() == "mse_loss").unwrap();
    let bytes = Cursor::values(&mut None, &loss, Operand::Output(0), &mut EngineBackend::new(None).unwrap()).unwrap();
    assert_eq!(bytes, (losses[3] as f32).to_le_bytes());
}
