//! Running a sample of ops a second time. The engine always gives the same bits, so any difference is a fault.

use crate::context::unobserved;
use crate::dispatch::{Args, Value};
use crate::{Device, Result, raw};
use std::hash::{BuildHasher, RandomState};

/// Picks other ops in every run, and leaves the program's random numbers alone.
#[derive(Default)]
pub(super) struct Sampler {
    pub share: f64,
    seed: RandomState,
    ops: u64,
}

impl Sampler {
    fn picks_next(&mut self) -> bool {
        self.ops += 1;
        self.share > 0.0 && self.seed.hash_one(self.ops) as f64 <= self.share * u64::MAX as f64
    }
}

/// A share of ops, as `--recheck` takes it.
pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a share from 0 to 1, such as 0.01")
}

fn digests(result: &Value) -> Option<Vec<u64>> {
    result.tensors().map(|tensor| Some(raw::measure(tensor).ok()?.digest)).collect()
}

impl Device {
    /// Call once the op is recorded. A second run that fails, as for want of memory, proves nothing.
    pub(crate) fn recheck(&self, args: &Args, result: &Value, run: impl Fn() -> Result<Value>) -> Option<()> {
        self.record(|locked| locked.recorder.rechecks.picks_next()).filter(|&is_picked| is_picked)?;
        if args.op.is_view || args.accesses().any(|(_, access)| access.writes()) {
            return None;
        }
        let rerun = || digests(&unobserved(&run).ok()?);
        let (first, second) = (digests(result)?, rerun()?);
        let output = first.iter().zip(&second).position(|(first, second)| first != second)?;
        let outvoted = rerun().is_some_and(|third| third == second);
        self.record(|locked| locked.with_host(|recording, host| recording.mismatch(first[output], outvoted, host)))
    }
}
