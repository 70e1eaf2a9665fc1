//! Saving what matters most before a large keyframe, which may take minutes while the job is being killed.
//!
//! The op that gave a new non-finite value gets a *spare* keyframe of its own inputs, and a harm that is only
//! suspected. Both count only in a trace that breaks off before the whole keyframe is there.

use super::size;
use super::store::{Need, Source};
use crate::format::{EventId, Harm, HarmKind, KeyframeStart, Stream, Summary, Tensor};
use crate::record::{Call, Host, Ledger};

impl Ledger {
    pub(super) fn write_spare(&mut self, call: &Call, id: EventId, host: &mut dyn Host) {
        let mut outputs = call.op.outputs.iter();
        let Some(bad) = outputs.find(|output| output.stats.is_some_and(|stats| !stats.is_finite())) else { return };
        let value = Tensor { writer: Some(id), ..bad.tensor.clone() };
        self.summarise(Summary::Harm(Harm {
            kind: HarmKind::Suspected,
            op: id,
            site: call.op.site,
            value,
            origin: None,
        }));
        let (first_record, reason, settings) =
            (self.writer.next_id(Stream::Keyframes), "guilty op".to_owned(), host.settings());
        self.summarise(Summary::KeyframeStart(KeyframeStart {
            first_event: id,
            first_record,
            reason,
            settings,
            spare: true,
        }));
        self.writer.flush();

        let inputs = || call.op.inputs.iter().zip(&call.inputs);
        let is_intact = |handle| !inputs().any(|(input, other)| other == handle && input.access.writes());
        let read: Vec<_> = inputs().filter(|(input, handle)| input.access.reads() && is_intact(*handle)).collect();
        // Weights are in the whole keyframe too, and are stored once.
        let extra = read.iter().filter(|(_, handle)| !self.storages[**handle].is_state());
        if extra.map(|(input, _)| size(&input.tensor.layout.span())).sum::<u64>() <= self.space.share.unused_bytes() {
            for (input, &handle) in read {
                let need = Need { before: id, storage: Some(input.tensor.storage), range: input.tensor.layout.span() };
                self.store.write(&need, Source::Storage(handle), &mut self.writer, host);
            }
            if !call.generator.is_empty() {
                let (need, state) = (Need::generator(id, &call.generator), Source::Bytes(&call.generator));
                self.store.write(&need, state, &mut self.writer, host);
            }
        }
        let end_record = self.writer.next_id(Stream::Keyframes);
        self.summarise(Summary::KeyframeEnd { end_event: EventId(id.0 + 1), end_record, runs_on: false });
    }
}
