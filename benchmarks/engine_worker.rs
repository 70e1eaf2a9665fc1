//! The engine's side of `engine_speed.py`: one step of a workload for each line of input, answered with its seconds.

use clap::{Parser, Subcommand};
use gradtape_engine::nn::{Lstm, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Device, Flags, Reduction, Result, Tensor};
use gradtape_models::recurrent::LanguageModel;
use gradtape_models::{Recipe, gpt};
use std::time::Instant;

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    workload: Workload,
}

#[derive(Subcommand)]
enum Workload {
    Matmul { size: i64, repeats: u32 },
    Gpt(gpt::Options),
    Lstm,
}

type Step = Box<dyn FnMut(u64) -> Result<()>>;

fn prepare(workload: Workload, device: Device) -> Result<Step> {
    Ok(match workload {
        Workload::Matmul { size, repeats } => {
            let [left, right] = Tensor::randn(&[2 * size, size], DType::F32, &device)?.chunk(0)?;
            Box::new(move |_| (0..repeats).try_for_each(|_| left.mm(&right).map(drop)))
        }
        Workload::Gpt(options) => {
            let mut training = options.start(&device)?;
            Box::new(move |number| training.step(number).map(drop))
        }
        Workload::Lstm => {
            let model = LanguageModel::<Lstm>::new(Module::root(&device), 2000, 256, 2, 0.1)?;
            let mut optimizer = Adam::adamw(model.module.parameters(), 1e-4);
            Box::new(move |_| {
                let tokens = Tensor::randint(0, 2000, &[65, 32], &device)?;
                let labels = tokens.slice(0, 1..)?.flatten(0, 1)?;
                optimizer.zero_grad();
                let loss = model.forward(&tokens.slice(0, ..-1)?)?.cross_entropy(&labels, Reduction::Mean)?;
                loss.backward()?;
                optimizer.step()
            })
        }
    })
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let mut step = prepare(cli.workload, cli.flags.open()?)?;
    for (number, _) in (0..).zip(std::io::stdin().lines()) {
        let start = Instant::now();
        step(number)?;
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
