//! Telling what is behind an exception: a non-finite value, or a device.
//!
//! An `assert` or a `raise` is no op, and the trace has only its message and its stack. So it is tied to the value that
//! the program read last by the message's words, or by lying a few lines below that read in the same function. No
//! source text is read.

use crate::Node;
use crate::diagnose::origin::cause::Cause;
use crate::diagnose::origin::walk::Walker;
use gradtape_gpu::{is_device_error, sticky_code};
use gradtape_recorder::format::{EventId, Frame, Raised, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

/// A check is the last thing to run before it raises, but for formatting its message.
const MOST_EVENTS_SINCE_CHECK: u64 = 256;
/// With the word in the message, the value may have been read much earlier in the step.
const MOST_EVENTS_SINCE_READ: u64 = 100_000;
const MOST_LINES_FROM_CHECK_TO_RAISE: u32 = 12;
const MOST_OPS_IN_CHECK: u32 = 12;

/// Whether every later call of the device fails too.
pub fn is_sticky(raised: &Raised) -> bool {
    raised.device.as_ref().map_or_else(|| sticky_code(&raised.message).is_some(), |fault| fault.sticky)
}

pub fn is_from_device(raised: &Raised) -> bool {
    raised.device.is_some() || is_device_error(&raised.message)
}

fn speaks_of_non_finite(message: &str) -> bool {
    let words = ["nan", "nans", "inf", "infs", "infinite", "infinity", "finite", "nonfinite"];
    // Autograd's errors end with a hint that has `check_nan` in it.
    let message = message.replace("check_nan", "");
    message.split(|letter: char| !letter.is_alphanumeric()).any(|word| words.contains(&word.to_lowercase().as_str()))
}

/// The non-finite tensors that an op was given, or that the tests and counts that it was given were made from.
///
/// `seen` has the least depth at which each op was met. Without it, the work grows with the number of paths to an op.
fn suspects(node: &Node, depth: u32, seen: &mut FxHashMap<EventId, u32>, found: &mut Vec<Tensor>) {
    if seen.get(&node.id).is_some_and(|&earlier| earlier <= depth) {
        return;
    }
    seen.insert(node.id, depth);
    for (index, input) in node.inputs.iter().enumerate().filter(|(_, input)| input.access.reads()) {
        if input.tensor.layout.dtype.is_float() {
            if node.input_stats(index).is_none_or(|stats| !stats.is_finite()) {
                found.push(input.tensor.clone());
            }
        } else if depth < MOST_OPS_IN_CHECK
            && let Some((writer, _)) = node.writers_of(&input.tensor).next()
        {
            suspects(&writer, depth + 1, seen, found);
        }
    }
}

fn is_beside(check: &Node, raiser: &Frame) -> bool {
    check.rank.names.site_frames(check.site).any(|frame| {
        let lines = raiser.line.checked_sub(frame.line);
        (&frame.file, &frame.function) == (&raiser.file, &raiser.function)
            && lines.is_some_and(|lines| lines <= MOST_LINES_FROM_CHECK_TO_RAISE)
    })
}

pub fn cause(walker: &Walker, rank: &Rank, raised: &Raised) -> Option<Cause> {
    let names_it = speaks_of_non_finite(&raised.message);
    let behind = |node: &Node| {
        let mut tensors = Vec::new();
        suspects(node, 0, &mut FxHashMap::default(), &mut tensors);
        // A mask is to blame only if the error says so, and unwritten memory only if it was seen to be bad.
        let causes = tensors.iter().filter_map(|tensor| walker.cause_of(tensor));
        causes.filter(|cause| !cause.origin.harmless).find(|cause| {
            let stats = Node::get(rank, cause.last().op).and_then(|node| node.outputs.get(cause.last().output)?.stats);
            let was_seen = stats.is_some_and(|stats| !stats.is_finite());
            names_it || (was_seen && !cause.origin.deliberate)
        })
    };
    if let Some(op) = raised.op {
        // Shapes and dtypes are checked before values are looked at.
        let is_structural = ["shape", "size", "dtype", "device", "dimension", "memory"]
            .iter()
            .any(|word| raised.message.contains(word));
        return behind(&Node::get(rank, op)?).filter(|_| names_it || !is_structural);
    }
    let raiser = raised.stack.and_then(|stack| rank.names.frames(stack).next());
    let reach = if names_it { MOST_EVENTS_SINCE_READ } else { MOST_EVENTS_SINCE_CHECK };
    let recent = Node::before(rank, raised.before, reach).rev();
    let mut checks = recent.filter(Node::reads_out).take(MOST_EVENTS_SINCE_CHECK as usize);
    if names_it {
        return checks.find_map(|check| behind(&check));
    }
    let is_assertion =
        !matches!(raised.class.as_str(), "AttributeError" | "KeyError" | "NameError" | "TypeError" | "IndexError");
    checks
        .next()
        .filter(|check| is_assertion && raiser.is_some_and(|raiser| is_beside(check, raiser)))
        .and_then(|check| behind(&check))
}
