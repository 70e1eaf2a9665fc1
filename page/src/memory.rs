//! What fills the peak.

use crate::place::{place, source};
use bytesize::ByteSize;
use gradtape_debugger::diagnose::{Diagnosis, Memory};
use gradtape_debugger::memory::{Cause, Holder};
use gradtape_debugger::report::Redactor;
use serde_json::{Value, json};

const MOST_ROWS: usize = 8;

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// `null` if there is no more to say than the timeline does.
pub(crate) fn memory(diagnosis: &Diagnosis, redactor: &Redactor, rank: u32) -> Value {
    let is_telling = |it: &&Memory| !it.account.kinds.is_empty() || it.account.leak.is_some();
    let Some(Memory { account, remedies, warning }) = diagnosis.memory.as_ref().filter(is_telling) else {
        return Value::Null;
    };
    // A limit far above would flatten the bars.
    let limit = account.room_bytes().filter(|room| room / 2 <= account.peak_bytes);
    let share = |bytes: u64| bytes as f64 / account.peak_bytes.max(limit.unwrap_or(1)).max(1) as f64;
    let holder = |it: &Holder| {
        let more = if it.tensors > 1 { format!(" and {} more", it.tensors - 1) } else { String::new() };
        json!({
            "size": size(it.bytes),
            "share": share(it.bytes),
            "kind": it.kind.index(),
            "place": place(&it.place, account.rank == rank),
            "source": source(&it.place, redactor)["source"],
            "tensors": it.shape.as_ref().map(|shape| format!("{shape}{more}")),
        })
    };
    let holders = |holders: &[Holder]| Vec::from_iter(holders.iter().take(MOST_ROWS).map(holder));
    let modules = account.modules.iter().take(MOST_ROWS).map(|it| {
        let name = if it.name.is_empty() { "in no submodule" } else { &it.name };
        json!({"size": size(it.bytes), "share": share(it.bytes), "name": name})
    });
    let (leak, pieces) = (account.leak.as_ref(), account.fragmentation.as_ref());
    let cause = diagnosis.failure.as_ref().and_then(|failure| failure.cause);
    let is_fragmented = cause == Some(Cause::Fragmentation);
    let lists = [
        ("The tensor that is kept", Vec::from_iter(leak.map(|leak| holder(&leak.kept)))),
        (
            "What it keeps alive",
            leak.filter(|leak| leak.pins.len() > 1).map(|it| holders(&it.pins)).unwrap_or_default(),
        ),
        ("What pins the free memory", pieces.filter(|_| is_fragmented).map(|it| holders(&it.pins)).unwrap_or_default()),
        ("By line", if cause == Some(Cause::Leak) { Vec::new() } else { holders(&account.lines) }),
        ("By module", modules.filter(|_| account.modules.iter().any(|it| !it.name.is_empty())).collect()),
    ];
    let kinds = account.kinds.iter().map(
        |it| json!({"name": it.name.name(), "kind": it.name.index(), "size": size(it.bytes), "share": share(it.bytes)}),
    );
    let remedies = remedies.iter().map(|it| {
        let fits = account.room_bytes().is_none_or(|room| it.estimated_peak_bytes <= room);
        json!({"size": size(it.estimated_peak_bytes), "change": redactor.code(&it.change), "fits": fits})
    });
    let refused = account.requested_bytes.map(|it| format!(", with the {} that was refused", size(it)));
    json!({
        "about": format!("{} on {} in step {}{}", size(account.peak_bytes), account.device, account.step, refused.unwrap_or_default()),
        "limit": limit.map(|it| json!([share(it), size(it)])),
        "warning": warning.as_deref().map(|text| redactor.code(text)),
        "kinds": Vec::from_iter(kinds),
        "lists": Vec::from_iter(lists.into_iter().filter(|(_, rows)| !rows.is_empty())),
        "remedies": Vec::from_iter(remedies),
    })
}
