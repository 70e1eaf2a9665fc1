//! Every string of a record, found in its encoded form, so that no field can be forgotten.

use super::Record;
use rmpv::Value;

fn encoded(record: &impl Record) -> Option<Value> {
    let mut bytes = Vec::new();
    record.encode(&mut bytes).ok()?;
    rmpv::decode::read_value(&mut &bytes[..]).ok()
}

/// Returns whether anything was replaced.
fn replace(value: &mut Value, field: &str, new: &mut impl FnMut(&str, &str) -> Option<String>) -> bool {
    match value {
        Value::String(text) => text.as_str().and_then(|text| new(field, text)).map(|new| *text = new.into()).is_some(),
        Value::Array(items) => items.iter_mut().fold(false, |any, item| replace(item, field, new) | any),
        Value::Map(fields) => {
            fields.iter_mut().fold(false, |any, (name, item)| replace(item, name.as_str().unwrap_or(field), new) | any)
        }
        _ => false,
    }
}

/// The record with other strings, unless there are none. `new` is given the name of each one's field, and the string.
pub(crate) fn with_texts<R: Record>(record: &R, mut new: impl FnMut(&str, &str) -> Option<String>) -> Option<R> {
    let (mut value, mut bytes) = (encoded(record)?, Vec::new());
    replace(&mut value, "", &mut new).then_some(())?;
    rmpv::encode::write_value(&mut bytes, &value).ok()?;
    R::decode(&bytes).ok()
}

/// In order, and without the names of the fields.
pub fn texts_of(record: &impl Record) -> Vec<String> {
    let mut texts = Vec::new();
    with_texts(record, |_, text| {
        texts.push(text.to_owned());
        None
    });
    texts
}
