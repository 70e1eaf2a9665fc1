//! Runs of the engine that do not learn.

use crate::tape::Tape;
use gradtape_debugger::diagnose::Verdict;
use gradtape_engine::nn::{Linear, Module};
use gradtape_engine::optim::{Optimizer, Sgd};
use gradtape_engine::{DType, Device, Flags, Reduction, Result, Tensor};

/// Makes the mistake that has this mechanism, on the line that ends with its name.
fn train(device: &Device, mistake: &str) -> Result<()> {
    let root = Module::root(device);
    let (stem, head) = (Linear::new(root.child("stem"), 4, 8)?, Linear::new(root.child("head"), 8, 1)?);
    if mistake == "dead_units" {
        gradtape_engine::no_grad(|| root.parameters()[1].add_(-50.0).map(drop))?;
    }
    let rate = [("not_updated", 0.0), ("loss_diverged", 1.0)].iter().find(|it| it.0 == mistake).map_or(0.05, |it| it.1);
    let mut optimizer = Sgd::new(root.parameters(), rate); // not_updated loss_diverged
    // A loss that diverges would soon overflow.
    for _ in 0..if mistake == "loss_diverged" { 12 } else { 20 } {
        let x = Tensor::randn(&[16, 4], DType::F32, device)?;
        let mut hidden = stem.forward(&x)?;
        hidden = match mistake {
            "cut_graph" => hidden.detach()?, // cut_graph
            "dead_units" => hidden.relu()?,  // dead_units
            _ => hidden.tanh()?,
        };
        let (mut guess, target) = (head.forward(&hidden)?, x.sum_dims(&[1], mistake != "broadcast_loss")?);
        if mistake == "double_activation" {
            guess = guess.softmax(1)?; // double_activation
        }
        let loss = guess.sub(&target)?.pow(2)?.mean()?; // broadcast_loss
        if mistake != "stale_gradients" {
            optimizer.zero_grad();
        }
        loss.backward()?;
        optimizer.step()?; // stale_gradients
    }
    Ok(())
}

#[test]
fn each_mistake_is_found_at_its_line() {
    let rules = ["cut_graph", "not_updated", "stale_gradients", "broadcast_loss", "double_activation", "loss_diverged"];
    let found = |mistake: &&str| {
        let failure = Tape::record(|device| train(device, mistake)).diagnose().failure;
        let line = failure.as_ref().and_then(|it| include_str!("learning.rs").lines().nth(it.place.line? as usize - 1));
        let comment = line.and_then(|line| line.rsplit_once("//"));
        failure.is_some_and(|it| it.mechanism == *mistake) && comment.is_some_and(|(_, names)| names.contains(mistake))
    };
    assert_eq!(Vec::from_iter(rules.into_iter().chain(["dead_units"]).filter(|it| !found(it))), [""; 0]);
    assert_eq!(Tape::record(|device| train(device, "none")).diagnose().verdict, Verdict::Healthy);
}

#[test]
fn a_freed_graph_is_followed_to_the_tensor_that_was_kept() {
    let line = line!() + 3;
    let program = |device: &Device| {
        let weight = Tensor::ones(&[4], DType::F32, device)?.requiring_grad()?;
        let table = weight.exp()?;
        (0..2).try_for_each(|_| table.pow(2)?.mse_loss(&weight.detach()?, Reduction::Mean)?.backward())
    };
    let (tape, _) = Tape::record_with(Flags::default(), |device| program(device).unwrap_err());
    let failure = tape.failure();
    assert_eq!((failure.mechanism, failure.place.line), ("freed_graph", Some(line)), "{failure:#?}");
}
