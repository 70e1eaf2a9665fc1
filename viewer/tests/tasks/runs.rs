//! Recorded runs with known faults.

use crate::window::PATIENCE;
use gradtape_debugger::Run;
use gradtape_engine::nn::{Linear, Module};
use gradtape_engine::optim::{Optimizer, Sgd};
use gradtape_engine::{DType, Device, Flags, Reduction, Result, Tensor};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const HIDDEN: [i64; 2] = [8, 16];
pub const BAD_STEP: u64 = 3;
/// Where the root is taken of 0 in that step.
pub const BAD_ELEMENTS: [[i64; 2]; 2] = [[2, 3], [5, 11]];

/// The number of the line of this file that ends with `// {marker}`.
pub fn line(marker: &str) -> usize {
    include_str!("runs.rs").lines().position(|text| text.ends_with(&format!("// {marker}"))).unwrap() + 1
}

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../traces/{name}.tape"))
}

pub struct Model {
    root: Module,
    encoder: Module,
    up: Linear,
    head: Linear,
    optimizer: Sgd,
    /// Of the batches.
    scale: f64,
}

impl Model {
    pub fn new(device: &Device, rate: f64) -> Result<Model> {
        let root = Module::root(device);
        let encoder = root.child("encoder");
        let (up, head) =
            (Linear::new(encoder.child("up"), 4, HIDDEN[1])?, Linear::new(root.child("head"), HIDDEN[1], 4)?);
        Ok(Model { optimizer: Sgd::new(root.parameters(), rate), root, encoder, up, head, scale: 1.0 })
    }

    fn encode(&self, x: &Tensor, zeros: &[[i64; 2]]) -> Result<Tensor> {
        let _inside = self.encoder.enter::<Self>();
        let keeps = |at: i64| f32::from(!zeros.contains(&[at / HIDDEN[1], at % HIDDEN[1]]));
        let mask = Tensor::from_slice(&Vec::from_iter((0..HIDDEN[0] * HIDDEN[1]).map(keeps)), &HIDDEN, x.device())?;
        let squared = self.up.forward(x)?.sigmoid()?.mul(mask)?;
        squared.sqrt() // root
    }

    pub fn train(&mut self, steps: Range<u64>, is_broken: bool) -> Result<()> {
        for step in steps {
            let x = Tensor::randn(&[HIDDEN[0], 4], DType::F32, self.root.device())?.mul(self.scale)?;
            let code = self.encode(&x, if is_broken && step == BAD_STEP { &BAD_ELEMENTS } else { &[] })?;
            let loss = self.head.forward(&code)?.mse_loss(&x, Reduction::Mean)?;
            self.optimizer.zero_grad();
            loss.backward()?;
            self.optimizer.step()?;
        }
        Ok(())
    }
}

/// A trace in a folder of its own.
pub struct Tape(pub TempDir);

impl Tape {
    pub fn begin() -> (Tape, Device) {
        let (tape, mut flags) = (Tape(tempfile::tempdir().unwrap()), Flags::default());
        (flags.record, flags.threads) = (Some(tape.path()), Some(1));
        (tape, flags.open().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.beside("run.tape")
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Until a run that goes on has this many on the disk.
    #[track_caller]
    pub fn wait_for_steps(&self, count: u64) {
        let start = Instant::now();
        while !Run::open(self.path(), None).is_ok_and(|run| run.step_count() == count) {
            assert!(start.elapsed() < PATIENCE, "the trace never had {count} steps");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub fn healthy(rate: f64) -> Tape {
        let (tape, device) = Tape::begin();
        Model::new(&device, rate).unwrap().train(0..6, false).unwrap();
        tape
    }

    pub fn with_nan() -> Tape {
        let (tape, device) = Tape::begin();
        Model::new(&device, 0.1).unwrap().train(0..BAD_STEP + 1, true).unwrap();
        tape
    }

    /// The batch of step 60 is far larger than the rest.
    pub fn with_spike() -> Tape {
        let (tape, device) = Tape::begin();
        let mut model = Model::new(&device, 1e-4).unwrap();
        for (steps, scale) in [(0..60, 1.0), (60..61, 100.0), (61..64, 1.0)] {
            model.scale = scale;
            model.train(steps, false).unwrap();
        }
        tape
    }

    /// It keeps 256 KiB at each step, and runs out of memory at a line that keeps nothing.
    pub fn with_leak() -> Tape {
        let (tape, device) = Tape::begin();
        device.set_memory_limit(6 << 20);
        let (mut model, mut kept) = (Model::new(&device, 0.1).unwrap(), Vec::new());
        let step = |step| {
            let scratch = Tensor::zeros(&[1 << 17], DType::F32, &device)?; // innocent
            drop(scratch);
            kept.push(Tensor::ones(&[1 << 16], DType::F32, &device)?); // leak
            model.train(step..step + 1, false)
        };
        (0..100).try_for_each(step).unwrap_err();
        tape
    }
}
