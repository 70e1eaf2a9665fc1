//! Putting data, styles and scripts in one file.
//!
//! Every text stands once, in plain JSON, so that anyone can read or search what a page discloses. The rest is numbers, and is
//! compressed.

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use gradtape_debugger::STAMP;
use gradtape_debugger::words::as_text;
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::{Serialize, Serializer};
use serde_json::Value;
use std::cell::RefCell;
use std::io::Write;

const LONGEST_TEXT: usize = 4000;
const STYLES: &str = include_str!("../assets/page.css");
const SCRIPTS: &str = concat!(
    include_str!("../assets/dom.js"),
    include_str!("../assets/answer.js"),
    include_str!("../assets/graph.js"),
    include_str!("../assets/inspector.js"),
    include_str!("../assets/search.js"),
    include_str!("../assets/explorer.js"),
    include_str!("../assets/timeline.js"),
    include_str!("../assets/layers.js"),
    include_str!("../assets/memory.js"),
    include_str!("../assets/main.js"),
);

/// Each string is written as its index in `texts`, and stays a string.
struct Interned<'v, 't> {
    value: &'v Value,
    texts: &'t RefCell<IndexSet<&'v str, FxBuildHasher>>,
}

impl Serialize for Interned<'_, '_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let interned = |value| Interned { value, ..*self };
        match self.value {
            Value::String(text) => serializer.collect_str(&self.texts.borrow_mut().insert_full(text).0),
            Value::Array(items) => serializer.collect_seq(items.iter().map(interned)),
            Value::Object(fields) => serializer.collect_map(fields.iter().map(|(key, it)| (key, interned(it)))),
            other => other.serialize(serializer),
        }
    }
}

/// A change of writing direction would reorder the words around it too.
fn harmless(text: &str) -> String {
    let cut = text.char_indices().nth(LONGEST_TEXT).map(|(at, _)| format!("{}…", &text[..at]));
    Vec::from_iter(cut.as_deref().unwrap_or(text).lines().map(as_text)).join("\n")
}

pub(crate) fn html(data: &Value, boxes: &[Value], pictures: &impl Serialize) -> String {
    let texts = RefCell::default();
    let interned = |value| Interned { value, texts: &texts };
    let whole = (interned(data), Vec::from_iter(boxes.iter().map(interned)), pictures);
    let mut packer = GzEncoder::new(Vec::new(), Compression::new(3));
    let packed = serde_json::to_vec(&whole).map_err(Into::into).and_then(|json| packer.write_all(&json));
    let numbers = BASE64_STANDARD.encode(packed.and_then(|()| packer.finish()).expect("it is written to memory"));
    // With no `<` in it, nothing can end its element.
    let texts = Value::from_iter(texts.borrow().iter().map(|text| harmless(text))).to_string().replace('<', "\\u003c");
    format!(include_str!("../assets/page.html"), STAMP, STYLES, texts, numbers, SCRIPTS)
}
