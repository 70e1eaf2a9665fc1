//! The diagnosis, in words.

use crate::place::{place, source};
use gradtape_debugger::diagnose::{Diagnosis, Failure, Hop, Remark, Spike};
use gradtape_debugger::report::Redactor;
use gradtape_debugger::words::counted;
use serde_json::{Value, json};

const MOST_HOPS_AT_EACH_END: usize = 150;
const MOST_LISTED: usize = 50;

fn path(failure: &Failure, rank: u32) -> Value {
    let hop = |hop: &Hop| {
        let (holds, tone) = hop.badge();
        json!({"place": place(&hop.place, failure.rank == rank), "holds": holds, "tone": tone})
    };
    let (first, rest) = failure.path.split_at(failure.path.len().min(MOST_HOPS_AT_EACH_END));
    let (left_out, last) = rest.split_at(rest.len().saturating_sub(MOST_HOPS_AT_EACH_END));
    let gap = (!left_out.is_empty()).then(|| json!({"gap": counted(left_out.len() as u64, "more line")}));
    first.iter().map(hop).chain(gap).chain(last.iter().map(hop)).collect()
}

fn evidence(failure: &Failure) -> Vec<String> {
    let element = failure.elements.first().filter(|element| !element.is_empty());
    let element = element.map(|element| format!("The first bad element is {element:?}."));
    let rows = failure.rows.as_ref().map(|rows| format!("It comes from {}.", rows.text()));
    element.into_iter().chain(rows).collect()
}

/// Each row has a `text`, a `place` with its `role`, or both.
fn lists(diagnosis: &Diagnosis, rank: u32, words: &impl Fn(&str) -> String) -> Value {
    let remark =
        |it: &Remark| json!({"role": "In", "place": place(&it.place, it.rank == rank), "text": words(&it.text)});
    let spike = |it: &Spike| {
        let rows = it.rows.as_ref().map(|rows| format!(" It is mostly from {}.", rows.text())).unwrap_or_default();
        let began = it.began.as_ref().map(|began| place(began, it.rank == rank));
        json!({"role": "Grew first in", "place": began, "text": format!("At step {}, {}.{rows}", it.step, it.text)})
    };
    let others = diagnosis.failures.iter().filter(|listed| !listed.shown).take(MOST_LISTED).map(|listed| {
        let role = format!("#{}", listed.number);
        json!({"role": role, "place": place(&listed.place, listed.rank == rank), "text": words(&listed.harm)})
    });
    let waiting = diagnosis.failure.iter().flat_map(|failure| &failure.waiting).filter_map(|waiting| {
        let first = *waiting.ranks.first()?;
        Some(json!({"role": format!("Rank {first} waited in"), "place": place(&waiting.place, first == rank)}))
    });
    let lists: [(&str, Vec<Value>); 5] = [
        ("Other ranks", waiting.collect()),
        ("Near misses", diagnosis.near_misses.iter().take(MOST_LISTED).map(remark).collect()),
        ("NaN and Inf that did no harm", diagnosis.harmless.iter().take(MOST_LISTED).map(remark).collect()),
        ("Spikes", diagnosis.spikes.iter().map(spike).collect()),
        ("Other failures", others.collect()),
    ];
    lists.into_iter().filter(|(_, rows)| !rows.is_empty()).map(|list| json!(list)).collect()
}

pub(crate) fn answer(diagnosis: &Diagnosis, redactor: &Redactor, rank: u32) -> Value {
    let (words, coverage) = (|text: &str| redactor.words(text, diagnosis.verdict), &diagnosis.coverage);
    let messages = |texts: &[String]| Vec::from_iter(texts.iter().take(MOST_LISTED).map(|it| redactor.message(it)));
    let mut answer = match &diagnosis.failure {
        Some(failure) => json!({
            "headline": words(&failure.harm),
            "role": failure.role(),
            "place": place(&failure.place, failure.rank == rank),
            "sources": Vec::from_iter([&failure.place].into_iter().chain(&failure.library).map(|it| source(it, redactor))),
            "explanation": words(&failure.explanation),
            "evidence": evidence(failure),
            "advice": failure.advice.as_deref().map(words),
            "path": path(failure, rank),
        }),
        None => {
            json!({"headline": diagnosis.clean_bill(), "explanation": coverage.harmless_extent(), "evidence": coverage.losses().as_slice()})
        }
    };
    answer["unfinished"] = json!(coverage.unfinished.as_deref().map(|why| redactor.message(why)));
    answer["lists"] = lists(diagnosis, rank, &|text| redactor.message(text));
    answer["missing"] = json!(messages(&diagnosis.missing));
    answer["notes"] = json!(messages(&diagnosis.notes));
    answer
}
