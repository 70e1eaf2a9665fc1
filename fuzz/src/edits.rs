//! One change to a trace. Most keep a value's type, so that its record still decodes and gets further.

use crate::records::Records;
use arbitrary::{Result, Unstructured};
use gradtape_recorder::format::Stream::{self, *};
use rmpv::Value;

const STREAMS: [Stream; 8] = [Events, Events, Events, Summary, Summary, Names, Keyframes, Blocks];
const COUNTS: [u64; 12] = [0, 1, 2, 7, 255, 1 << 16, 1 << 31, u32::MAX as u64, 1 << 40, 1 << 62, !0 >> 1, !0];
const REALS: [f64; 7] = [0.0, -1.0, 1e-320, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
const TEXTS: [&str; 6] = ["", ".", "é.ü", "a..0.b", "aten.", "\u{1b}[2J\n\"'`\\"];

/// A value and all within it, but for the keys of maps.
fn parts<'v>(value: &'v Value, found: &mut Vec<&'v Value>) {
    found.push(value);
    match value {
        Value::Array(items) => items.iter().for_each(|item| parts(item, found)),
        Value::Map(entries) => entries.iter().for_each(|(_, item)| parts(item, found)),
        _ => {}
    }
}

/// Counts as `parts` does.
fn part_mut<'v>(value: &'v mut Value, left: &mut usize) -> Option<&'v mut Value> {
    let Some(fewer) = left.checked_sub(1) else { return Some(value) };
    *left = fewer;
    match value {
        Value::Array(items) => items.iter_mut().find_map(|item| part_mut(item, left)),
        Value::Map(entries) => entries.iter_mut().find_map(|(_, item)| part_mut(item, left)),
        _ => None,
    }
}

fn resize<T: Clone>(items: &mut Vec<T>, choices: &mut Unstructured) -> Result<()> {
    let Ok(at) = choices.choose_index(items.len()) else { return Ok(()) };
    match choices.int_in_range(0..=2)? {
        0 => drop(items.remove(at)),
        1 => items.insert(at, items[at].clone()),
        _ => items.truncate(at),
    }
    Ok(())
}

fn changed_count(count: u64, choices: &mut Unstructured) -> Result<u64> {
    Ok(match choices.arbitrary()? {
        true => *choices.choose(&COUNTS)?,
        false => count.wrapping_add_signed(choices.int_in_range(-4..=4)?),
    })
}

fn change(value: &mut Value, choices: &mut Unstructured) -> Result<()> {
    match value {
        Value::Nil => *value = changed_count(0, choices)?.into(),
        Value::Boolean(flag) => *flag = !*flag,
        Value::Integer(number) => {
            let bits = changed_count(number.as_u64().unwrap_or(!0), choices)?;
            *value = if choices.ratio(1, 4)? { (bits as i64).wrapping_neg().into() } else { bits.into() };
        }
        Value::F32(_) | Value::F64(_) => *value = (*choices.choose(&REALS)?).into(),
        Value::String(_) => *value = (*choices.choose(&TEXTS)?).into(),
        Value::Binary(bytes) | Value::Ext(_, bytes) => resize(bytes, choices)?,
        Value::Array(items) => resize(items, choices)?,
        Value::Map(entries) => resize(entries, choices)?,
    }
    Ok(())
}

pub fn apply(trace: &mut Records, choices: &mut Unstructured) -> Result<()> {
    let places = trace.places(*choices.choose(&STREAMS)?);
    let Ok(&(chunk, record)) = choices.choose(&places) else { return Ok(()) };
    let mut own = Vec::new();
    parts(&trace.0[chunk].records[record], &mut own);
    let mut position = choices.choose_index(own.len())?;
    let mut value = own[position].clone();
    match choices.int_in_range(0..=31)? {
        0 => return changed_count(trace.0[chunk].header.first, choices).map(|id| trace.0[chunk].header.first = id),
        1 => return resize(&mut trace.0[chunk].records, choices),
        // A value of the same type from another record: some other op's name, shape or storage.
        2..=11 => {
            let (&(chunk, record), mut others) = (choices.choose(&places)?, Vec::new());
            parts(&trace.0[chunk].records[record], &mut others);
            others.retain(|other| std::mem::discriminant(*other) == std::mem::discriminant(&value));
            value = choices.choose(&others).map_or(Value::Nil, |&other| other.clone());
        }
        _ => change(&mut value, choices)?,
    }
    *part_mut(&mut trace.0[chunk].records[record], &mut position).unwrap() = value;
    Ok(())
}
