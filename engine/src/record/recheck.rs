//! Running a sample of ops a second time. The engine always gives the same bits, so any difference is a fault.

use crate::context::unobserved;
use crate::dispatch::{Args, Value};
use crate::{Device, Result};

fn digests(result: &Value) -> Option<Vec<u64>> {
    result.tensors().map(|tensor| Some(tensor.measure().ok()?.digest)).collect()
}

impl Device {
    /// Call once the op is recorded. A second run that fails, as for want of memory, proves nothing.
    pub(crate) fn recheck(&self, args: &Args, result: &Value, run: impl Fn() -> Result<Value>) -> Option<()> {
        self.record(|locked| locked.picks_for_recheck()).filter(|&is_picked| is_picked)?;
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
