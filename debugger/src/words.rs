//! Numbers and lists as people read them.

use gradtape_kernels::Stats;
use gradtape_recorder::semantics::Kind;
use std::cell::Cell;
use std::fmt::Display;

const MOST_RANGES: usize = 12;

/// How a face should colour a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    Dim,
    Good,
    Warning,
    Bad,
}

/// Whether a terminal may obey it: a control code, a line separator, or a change of writing direction.
pub fn is_obeyed(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that a terminal only shows.
pub fn as_text(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '\t' => shown += "    ",
            _ if is_obeyed(letter) => shown.extend(letter.escape_default()),
            _ => shown.push(letter),
        }
    }
    shown
}

/// The significant digits to which a report gives the run's numbers.
pub(crate) const SHARED_DIGITS: u32 = 2;

thread_local! {
    static IS_ROUNDING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn to_digits(value: f64, digits: u32) -> f64 {
    let rounded = format!("{value:.*e}", digits as usize - 1).parse().unwrap_or(value);
    if rounded.is_finite() { rounded } else { value }
}

/// A number of the run's, as a report has it.
pub fn nearest(value: f64) -> f64 {
    to_digits(value, SHARED_DIGITS)
}

/// The least round number that is no less.
pub(crate) fn round_up(value: f64) -> f64 {
    let (near, unit) = (nearest(value), 10f64.powf(value.abs().log10().floor() - f64::from(SHARED_DIGITS - 1)));
    if near < value { nearest(near + unit) } else { near }
}

/// While `work` runs, words have the run's numbers only as a report would. The analysis still has them exactly.
pub(crate) fn rounded<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_ROUNDING.set(self.0);
        }
    }
    let _restore = Restore(IS_ROUNDING.replace(true));
    work()
}

pub(crate) fn is_rounding() -> bool {
    IS_ROUNDING.get()
}

/// One of the run's values, to about four significant digits.
pub fn number(value: f64) -> String {
    constant(if is_rounding() { nearest(value) } else { value })
}

/// One that is too large or too small, so that rounding must not bring it back.
pub(crate) fn extreme(value: f64) -> f64 {
    if is_rounding() { round_up(value.abs()).copysign(value) } else { value }
}

/// A limit or a setting, which says nothing of the run's data.
pub(crate) fn constant(value: f64) -> String {
    let size = value.abs();
    match Kind::of(value) {
        Some(kind) => kind.name().to_owned(),
        None if size == 0.0 => "0".to_owned(),
        None if (1e-3..1e6).contains(&size) => {
            let decimals = (3.0 - size.log10().floor()).max(0.0) as usize;
            let text = format!("{value:.decimals$}");
            if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
        }
        None => format!("{value:.2e}").replace(".00e", "e").replace("0e", "e"),
    }
}

/// `1,234`.
pub fn grouped(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 step`, `1,234 steps`, `2 passes`.
pub fn counted(count: u64, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with('s') || noun.ends_with("ch") {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", grouped(count))
}

/// `a, b and c`.
pub fn series<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        only => only.unwrap_or_default(),
    }
}

/// `0 to 40, 52 and 53`, of ascending numbers.
pub fn ranges(numbers: &[u64]) -> String {
    let mut parts = Vec::new();
    for run in numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
        match run {
            [first, _, .., last] => parts.push(format!("{first} to {last}")),
            _ => parts.extend(run.iter().map(u64::to_string)),
        }
    }
    if parts.len() > MOST_RANGES {
        parts.splice(MOST_RANGES - 2..parts.len() - 1, ["...".to_owned()]);
    }
    series(parts)
}

/// `rank 1`, `ranks 0 and 2 to 7`, of ascending numbers.
pub(crate) fn ranks(numbers: &[u32]) -> String {
    let wide = Vec::from_iter(numbers.iter().map(|&number| u64::from(number)));
    format!("rank{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(&wide))
}

pub(crate) fn capitalised(text: &str) -> String {
    text.chars().take(1).flat_map(char::to_uppercase).chain(text.chars().skip(1)).collect()
}

/// `2 NaN and 1 Inf`.
pub fn non_finite(stats: &Stats) -> String {
    series(Kind::among(Some(stats)).map(|kind| format!("{} {}", grouped(kind.count(Some(stats))), kind.name())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_about_four_digits() {
        let values = [0.0, 1.0, 100.0, 65504.0, -0.012345, 1e-8, 2.5e7, 3.4028e38, f64::NEG_INFINITY];
        assert_eq!(values.map(number), ["0", "1", "100", "65504", "-0.01235", "1e-8", "2.5e7", "3.4e38", "-Inf"]);
    }

    #[test]
    fn rounding_spares_constants_and_ends_with_its_work() {
        let words = || [number(7172.0), number(extreme(-50257.0)), constant(65504.0)];
        assert_eq!([rounded(words), words()], [["7200", "-51000", "65504"], ["7172", "-50257", "65504"]]);
    }

    #[test]
    fn counts_and_lists_read_as_english() {
        assert_eq!(
            [counted(1, "op"), counted(1234567, "op"), counted(0, "pass")],
            ["1 op", "1,234,567 ops", "0 passes"]
        );
        assert_eq!([ranges(&[0, 3]), ranges(&[0, 1, 2, 5, 6])], ["0 and 3", "0 to 2, 5 and 6"]);
        assert!(ranges(&Vec::from_iter((0..100).step_by(2))).ends_with("16, 18, ... and 98"));
        assert_eq!([series([1]), series([1, 2]), series([1, 2, 3])], ["1", "1 and 2", "1, 2 and 3"]);
    }
}
