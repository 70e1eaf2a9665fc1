//! Saving what matters most before a large keyframe, which may take minutes while the job is being killed.
//!
//! The op that gave a new non-finite value gets a *spare* keyframe of its own inputs, and a harm that is only
//! suspected. Both count only in a trace that breaks off before the whole keyframe is there.

use super::Context;
use super::store::{Need, Source, Store};
use crate::format::{EventId, Harm, HarmKind, KeyframeStart, Stream, Summary, Tensor};
use crate::record::{Call, size};

pub fn write(call: &Call, op: EventId, store: &mut Store, cx: &mut Context) {
    let mut outputs = call.op.outputs.iter();
    let Some(bad) = outputs.find(|output| output.is_non_finite()) else { return };
    let (kind, value) = (HarmKind::Suspected, Tensor { writer: Some(op), ..bad.tensor.clone() });
    cx.journal.summarise(Summary::Harm(Harm { kind, op, site: call.op.site, value, origin: None }));
    let (first_record, settings) = (cx.journal.writer().next_id(Stream::Keyframes), cx.memory.settings());
    let start = KeyframeStart { first_event: op, first_record, reason: "guilty op".to_owned(), settings, spare: true };
    cx.journal.summarise(Summary::KeyframeStart(start));
    cx.journal.writer().flush();

    write_inputs(call, op, store, cx);
    let end_record = cx.journal.writer().next_id(Stream::Keyframes);
    cx.journal.summarise(Summary::KeyframeEnd { end_event: EventId(op.0 + 1), end_record, runs_on: false });
}

/// With these, an op replays whatever becomes of those before it.
pub fn write_inputs(call: &Call, op: EventId, store: &mut Store, cx: &mut Context) {
    let intact = call.reads().filter(|(_, storage)| call.writes().all(|(_, written)| written != *storage));
    // Weights are in the whole keyframe too, and are stored once.
    let extra = intact.clone().filter(|(_, storage)| !cx.storages[*storage].is_state());
    if extra.map(|(input, _)| size(&input.tensor.layout.span())).sum::<u64>() <= cx.journal.space().share.unused_bytes()
    {
        for (input, storage) in intact {
            let need = Need { before: op, storage: Some(input.tensor.storage), range: input.tensor.layout.span() };
            store.write(&need, Source::Storage(storage), cx);
        }
        if !call.generator.is_empty() {
            store.write(&Need::generator(op, &call.generator), Source::Bytes(&call.generator), cx);
        }
    }
}
