//! `gradtape devices --check`: the whole proof that a GPU gives the CPU's bits, from one binary.

use crate::command::{Cli, Command};
use crate::output::FINDING;
use crate::render;
use crate::survey::Survey;
use anyhow::{Result, bail, ensure};
use clap::Parser;
use gradtape_engine::{DType, Device, Tensor, raw};
use gradtape_kernels::{Device as _, DeviceError};
use std::io;
use std::time::{Duration, Instant};

/// How many times the self-test's data the primitives get.
const PRIMITIVES_SIZE: u64 = 8;
const STEPS: u64 = 2;
const MODELS: [&str; 7] = [
    "gpt --dropout 0.1",
    "gpt --dtype f16",
    "gpt --dtype bf16 --create-graph",
    "lstm",
    "gru",
    "gcn --learn-edges",
    "vae",
];
/// Smaller ones, for a device that takes this long for one small product.
const SLOW: Duration = Duration::from_millis(1);
const SMALL_MODELS: [(&str, &str); 5] = [
    ("gpt", "--width 8 --heads 2 --layers 1 --batch 1 --length 4"),
    ("lstm", "--width 4 --batch 2 --length 2"),
    ("gru", "--width 4 --batch 2 --length 2"),
    ("gcn", "--members 3 --edges 2 --width 4"),
    ("vae", "--width 4 --batch 2 --length 2"),
];
/// A speed is measured at the largest size that takes less than this.
const LONGEST_TIMING: Duration = Duration::from_millis(100);

/// The digest of each parameter after some steps.
fn trained(words: &str, device: &Device) -> Result<Vec<u64>> {
    let Command::Train(model) = Cli::try_parse_from(["gradtape", "train"].into_iter().chain(words.split(' ')))?.command
    else {
        bail!("{words} is no model");
    };
    device.seed(0);
    let mut training = model.parts().1.start(device)?;
    (0..STEPS).try_for_each(|number| training.step(number).map(drop))?;
    Ok(training
        .module()
        .parameters()
        .iter()
        .map(|parameter| raw::measure(parameter).map(|stats| stats.digest))
        .collect::<Result<_, _>>()?)
}

fn model(words: &str, device: &Device) -> Result<String> {
    let (found, expected) = (trained(words, device)?, trained(words, &Device::cpu())?);
    let differing = found.iter().zip(&expected).filter(|(found, expected)| found != expected).count();
    ensure!(differing == 0, "{differing} of {} parameters differ from the CPU's after {STEPS} steps", found.len());
    Ok(format!("all {} parameters have the CPU's bits after {STEPS} steps", found.len()))
}

type Work = fn(&Tensor) -> gradtape_engine::Result<()>;

/// The fastest of three runs on a square matrix.
fn time(device: &Device, size: i64, work: Work) -> Result<Duration> {
    let matrix = Tensor::ones(&[size, size], DType::F32, device)?;
    (0..3).try_fold(Duration::MAX, |fastest, _| {
        device.synchronize()?;
        let start = Instant::now();
        work(&matrix).and_then(|()| device.synchronize())?;
        Ok(fastest.min(start.elapsed()))
    })
}

/// `amount` is the work for a size, in the unit's billionths.
fn speed(device: &Device, work: Work, amount: fn(f64) -> f64, unit: &str) -> Result<String> {
    let mut size = 64;
    loop {
        let taken = time(device, size, work)?;
        if size >= 4096 || taken * 8 > LONGEST_TIMING {
            return Ok(format!("{:.2} {unit} at {size} by {size}", amount(size as f64) / taken.as_secs_f64() / 1e9));
        }
        size *= 2;
    }
}

/// This comes last, since the device is lost to the process afterwards.
fn provoked_error(name: &str) -> Result<String> {
    let mut gpu = gradtape_gpu::open_untested(name)?;
    let Some(queued) = gpu.provoke_fault() else {
        return Ok("not tried: OpenCL does not confine a stray write".to_owned());
    };
    match queued.and_then(|()| gpu.wait()) {
        Err(DeviceError::Fault(fault)) if fault.sticky => Ok(format!("reported as sticky: {fault}")),
        other => bail!("a stray write gave {other:?}, and no sticky fault"),
    }
}

/// Returns whether all went well.
fn check(name: &str) -> Result<bool> {
    let mut passes = true;
    let mut report = |what: &str, outcome: Result<String>| {
        passes &= outcome.is_ok();
        let _ = render::checked(name, what, &outcome).write_to(io::stdout());
    };
    let primitives = gradtape_gpu::self_test(&mut gradtape_gpu::open_untested(name)?, PRIMITIVES_SIZE);
    report("primitives", primitives.map(|()| "all have the CPU's bits".to_owned()).map_err(anyhow::Error::msg));
    let (device, product): (_, Work) = (Device::open(name)?, |matrix| matrix.mm(matrix).map(drop));
    let is_slow = time(&device, 128, product)? > SLOW;
    for words in MODELS {
        let smaller = SMALL_MODELS.iter().find(|(kind, _)| is_slow && words.starts_with(kind));
        report(words, model(&smaller.map_or(words.to_owned(), |(_, sizes)| format!("{words} {sizes}")), &device));
    }
    report("f32 matmul", speed(&device, product, |size| 2.0 * size.powi(3), "GFLOP/s"));
    report("add", speed(&device, |matrix| matrix.add(1).map(drop), |size| 8.0 * size * size, "GB/s"));
    report("sum", speed(&device, |matrix| matrix.sum().map(drop), |size| 4.0 * size * size, "GB/s"));
    report("statistics", speed(&device, |matrix| raw::measure(matrix).map(drop), |size| 4.0 * size * size, "GB/s"));
    drop(device);
    report("a provoked error", provoked_error(name));
    Ok(passes)
}

pub fn run(survey: &Survey, only: Option<&str>) -> Result<i32> {
    let gpus = survey.devices.iter().map(|device| device.name.as_str()).filter(|name| *name != "cpu");
    let names: Vec<&str> = only.map_or_else(|| gpus.collect(), |name| vec![name]);
    ensure!(!names.is_empty(), "there is no GPU to check");
    let mut passes = true;
    for name in names {
        let _ = render::Page::blank_line().write_to(io::stdout());
        passes &= check(name).unwrap_or_else(|error| {
            let _ = render::checked(name, "opening it", &Err(error)).write_to(io::stdout());
            false
        });
    }
    Ok(if passes { 0 } else { FINDING })
}
