//! One device and one model, used from several threads.

use crate::{grad_of, vector};
use gradtape_engine::{Device, Result, no_grad};
use std::thread;

#[test]
fn passes_on_several_threads_all_reach_a_shared_leaf() -> Result<()> {
    const THREADS: usize = 4;
    let x = vector(&[1.0, 2.0], &Device::cpu())?;
    for _ in 0..300 {
        x.set_grad(None)?;
        let start = std::sync::Barrier::new(THREADS);
        let pass = || {
            let loss = x.pow(2)?.sum();
            start.wait();
            loss?.backward()
        };
        thread::scope(|scope| {
            [(); THREADS]
                .map(|()| scope.spawn(pass))
                .into_iter()
                .try_for_each(|thread| thread.join().expect("no panic"))
        })?;
        assert_eq!(grad_of(&x)?, [8.0, 16.0]);
    }
    Ok(())
}

#[test]
fn a_mode_belongs_to_its_thread_and_a_graph_to_none() -> Result<()> {
    let x = vector(&[3.0], &Device::cpu())?;
    let loss = no_grad(|| thread::scope(|scope| scope.spawn(|| x.pow(2)).join().expect("no panic")))?;
    loss.backward()?;
    assert_eq!(grad_of(&x)?, [6.0]);
    Ok(())
}
