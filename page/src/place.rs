//! A place that the page names, and can lead to.

use gradtape_debugger::Place;
use gradtape_debugger::graph::short_name;
use gradtape_debugger::report::Redactor;
use serde_json::{Value, json};

/// Ids of other ranks mean nothing in this one's graph.
pub(crate) fn place(place: &Place, is_on_this_rank: bool) -> Value {
    json!({
        "op": is_on_this_rank.then_some(place.event.0),
        "name": place.op.as_deref().map(short_name),
        "line": place.short_line(),
        "module": place.module,
        "step": place.step,
    })
}

/// `null` if it has no line.
pub(crate) fn source(place: &Place, redactor: &Redactor) -> Value {
    let Place { file, line, function, source, .. } = redactor.place(place);
    json!(file.map(
        |file| json!({"file": file, "line": line, "function": function, "source": source.as_deref().map(str::trim)})
    ))
}
