//! Errors from a GPU's driver and libraries: which op is to blame, and what the hardware reported.

use super::error;
use super::index::OutOfRange;
use crate::Node;
use crate::diagnose::search::exceptions::is_from_device;
use gradtape_gpu::{is_immediate, sticky_code};
use gradtape_recorder::format::{Effect, EventId, OpDef, Output, Raised};
use gradtape_recorder::read::Rank;

const ASSERT: i64 = 710;
/// How far back to look for a bad index. A driver's queue holds far fewer launches.
const MOST_EVENTS_IN_FLIGHT: u64 = 50_000;

pub struct DeviceError<'r> {
    pub raised: &'r Raised,
    pub suspect: Suspect<'r>,
    pub trouble: Vec<Trouble<'r>>,
}

/// The op to blame, by how that is known.
pub enum Suspect<'r> {
    BadIndex(OutOfRange<'r>),
    Running(Node<'r>),
    /// The call was refused before anything of it ran.
    Refused(Option<Node<'r>>),
    OneOf {
        first: Node<'r>,
        last: Node<'r>,
        count: usize,
    },
    /// The op that raised, where the trace does not say how far the device had got.
    Reporter(Option<Node<'r>>),
    /// Likewise, where every op had finished.
    NoOp(Option<Node<'r>>),
}

/// What NVML saw during the run that is no program's doing.
pub enum Trouble<'r> {
    Xids { gpu: &'r str, codes: &'r str },
    MemoryErrors { gpu: &'r str, count: &'r str },
}

fn hardware_trouble(rank: &Rank) -> impl Iterator<Item = Trouble<'_>> {
    const HARDWARE_XIDS: [&str; 7] = ["48", "63", "64", "74", "79", "94", "95"];
    rank.environment.iter().filter_map(|(name, value)| match name.rsplit_once('.')? {
        (gpu, "xids") if value.split(", ").any(|xid| HARDWARE_XIDS.contains(&xid)) => {
            Some(Trouble::Xids { gpu, codes: value })
        }
        (gpu, "ecc_uncorrected_in_run") if value != "0" => Some(Trouble::MemoryErrors { gpu, count: value }),
        _ => None,
    })
}

/// The op that was running, or else the last that may have been.
fn running<'r>(rank: &'r Rank, raised: &Raised) -> Suspect<'r> {
    let reporter = error::raising_op(rank, raised);
    let Some(fault) = &raised.device else { return Suspect::Reporter(reporter) };
    let after = fault.last_finished.map_or(0, |op| op.0.saturating_add(1));
    let first = EventId(after.max(raised.before.0.saturating_sub(MOST_EVENTS_IN_FLIGHT)));
    let computes = |output: &Output| matches!(output.effect, Effect::New | Effect::Written);
    let is_kernel = |node: &Node| !node.def().is_observation() || node.def().name == OpDef::OPAQUE;
    let launches = |node: &Node| node.error.is_some() || (is_kernel(node) && node.outputs.iter().any(computes));
    let window: Vec<_> = Node::all_in(rank, first..raised.before).filter(launches).collect();
    let is_lost =
        |node: &&Node| node.outputs.iter().filter(|output| computes(output)).all(|output| output.stats.is_none());
    match (window.iter().find(is_lost).filter(|_| fault.sticky), &window[..]) {
        (Some(node), _) | (None, [node]) => Suspect::Running(node.clone()),
        (None, [first, .., last]) => Suspect::OneOf { first: first.clone(), last: last.clone(), count: window.len() },
        (None, []) => Suspect::NoOp(reporter),
    }
}

fn bad_index<'r>(rank: &'r Rank, raised: &Raised) -> Option<OutOfRange<'r>> {
    // An assert leaves cuBLAS and cuDNN with nothing to say but that they failed.
    let may_be_assert = sticky_code(&raised.message).is_none_or(|code| code == ASSERT);
    let recent = may_be_assert.then(|| Node::before(rank, raised.before, MOST_EVENTS_IN_FLIGHT))?;
    recent.filter(|node| node.error.is_none() || Some(node.id) == raised.op).find_map(|node| OutOfRange::of(&node))
}

pub fn find<'r>(rank: &'r Rank, raised: &'r Raised) -> Option<DeviceError<'r>> {
    is_from_device(raised).then(|| {
        let suspect = match raised.device.is_none() && is_immediate(&raised.message) {
            true => Suspect::Refused(error::raising_op(rank, raised)),
            false => bad_index(rank, raised).map_or_else(|| running(rank, raised), Suspect::BadIndex),
        };
        DeviceError { raised, suspect, trouble: hardware_trouble(rank).collect() }
    })
}

impl<'r> DeviceError<'r> {
    pub fn op(&self) -> Option<&Node<'r>> {
        match &self.suspect {
            Suspect::BadIndex(OutOfRange { node, .. }) | Suspect::Running(node) | Suspect::OneOf { last: node, .. } => {
                Some(node)
            }
            Suspect::Refused(node) | Suspect::Reporter(node) | Suspect::NoOp(node) => node.as_ref(),
        }
    }
}
