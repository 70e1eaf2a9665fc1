//! The most memory that a trace may ask of a replay.

use crate::node::dense_bytes;
use crate::{Error, Node, unanswerable};
use bytesize::ByteSize;
use gradtape_engine::raw::parse_size;
use std::sync::LazyLock;

const VARIABLE: &str = "GRADTAPE_REPLAY_MEMORY";
const MOST_TENSOR_BYTES: u64 = 64 << 30;

/// What the user has allowed, if anything.
pub(super) fn chosen_bytes() -> Result<Option<u64>, Error> {
    static CHOSEN: LazyLock<Result<Option<u64>, String>> = LazyLock::new(|| {
        let text = std::env::var(VARIABLE).ok().filter(|text| !text.trim().is_empty());
        text.map(|text| parse_size(&text)).transpose()
    });
    CHOSEN.clone().or_else(|reason| unanswerable(format!("{VARIABLE}: {reason}")))
}

/// A broadcast counts as if it were dense: it takes no memory, but as much time.
pub(crate) fn check_tensors(node: &Node) -> Result<(), Error> {
    let most = chosen_bytes()?.unwrap_or(MOST_TENSOR_BYTES);
    let read = node.inputs.iter().filter(|input| input.access.reads()).map(|input| &input.tensor);
    let written = node.writes().map(|output| &output.tensor);
    for layout in read.chain(written).map(|tensor| &tensor.layout) {
        if dense_bytes(layout).max(layout.span().end) > most {
            let (name, most) = (&node.def().name, ByteSize(most));
            return unanswerable(format!("{name} has a {layout}, past the limit of {most} that {VARIABLE} sets"));
        }
    }
    Ok(())
}
