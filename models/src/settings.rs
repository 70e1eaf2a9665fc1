//! Parsers for the numbers that flags take.

/// Far above any real model, and low enough that products of sizes do not overflow.
const LARGEST_SIZE: i64 = 1 << 24;

pub fn size(text: &str) -> Result<i64, String> {
    let size = text.trim().replace('_', "").parse().ok().filter(|size| (1..=LARGEST_SIZE).contains(size));
    size.ok_or_else(|| format!("expected a whole number from 1 to {LARGEST_SIZE}"))
}

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate| (0.0..f64::INFINITY).contains(rate));
    rate.ok_or_else(|| "expected a number such as 0.001 or 1e-3".to_owned())
}

pub fn chance(text: &str) -> Result<f64, String> {
    rate(text).ok().filter(|&chance| chance < 1.0).ok_or_else(|| "expected a number from 0 to below 1".to_owned())
}
